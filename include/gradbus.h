/* gradbus: collectives through a node's daemon. docs/api.md is the reference.
 *
 * Calls return 0 or a negative gradbus_status, and gradbus_last_error() explains the failure.
 *
 * Each options struct starts with its own size. Zero it, set `size = sizeof` and the fields that
 * you need; a zero field, or a null pointer to the struct, means the default.
 */
#ifndef GRADBUS_H
#define GRADBUS_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define GRADBUS_VERSION_MAJOR 0
#define GRADBUS_VERSION_MINOR 1
#define GRADBUS_VERSION_PATCH 0

typedef struct gradbus_client gradbus_client;
typedef struct gradbus_group gradbus_group;
typedef struct gradbus_request gradbus_request;
typedef struct gradbus_batch gradbus_batch;
typedef struct gradbus_set gradbus_set;
typedef struct gradbus_accumulator gradbus_accumulator;

typedef enum gradbus_status {
    GRADBUS_OK = 0,
    GRADBUS_EINVAL = -1,        /* a bad argument or setting */
    GRADBUS_EMISMATCH = -2,     /* the ranks disagree about an operation or a group */
    GRADBUS_EPEER_LOST = -3,    /* a rank died or left */
    GRADBUS_ETIMEOUT = -4,      /* a live rank did not take part in time */
    GRADBUS_ENOMEM = -5,        /* not enough memory */
    GRADBUS_EDAEMON_LOST = -6,  /* the daemon is unreachable, dead or silent */
    GRADBUS_EDENIED = -7,       /* this user may not do that */
    GRADBUS_EUNSUPPORTED = -8,  /* this library or daemon cannot do that */
    GRADBUS_EDEVICE = -9,       /* a GPU failed */
    GRADBUS_EABORTED = -10,     /* a rank aborted the group */
    GRADBUS_EQUARANTINED = -11, /* a late rank may write to the buffer: see gradbus_reclaim */
    GRADBUS_ELIMIT = -12,       /* a documented limit, or one of the system's, was reached */
    GRADBUS_EPROTOCOL = -13,    /* a corrupt message or ring */
    GRADBUS_ESYSTEM = -14,      /* any other failure of a system call */
    GRADBUS_EDEADLOCK = -15,    /* the ranks wait for each other across channels */
    GRADBUS_ELATE = -16,        /* an accumulator has gone on without this; the member carries on */
    GRADBUS_ENOMODEL = -17,     /* the same, but its model is corrupt until it has taken a state */
    GRADBUS_EMINORITY = -18,    /* too few ranks came to a shrink; the others may have gone on */
    GRADBUS_EMODEL_LOST = -19   /* nobody holds the accumulator's model; load a checkpoint */
} gradbus_status;

typedef enum gradbus_dtype {
    GRADBUS_F16 = 0,
    GRADBUS_BF16 = 1,
    GRADBUS_F32 = 2,
    GRADBUS_F64 = 3,
    GRADBUS_I8 = 4,
    GRADBUS_U8 = 5,
    GRADBUS_I32 = 6,
    GRADBUS_U32 = 7,
    GRADBUS_I64 = 8,
    GRADBUS_U64 = 9,
    GRADBUS_F8E4M3 = 10, /* with no infinity, as NCCL's and PyTorch's float8_e4m3fn */
    GRADBUS_F8E5M2 = 11
} gradbus_dtype;

typedef enum gradbus_op {
    GRADBUS_SUM = 0,
    GRADBUS_PROD = 1,
    GRADBUS_MIN = 2,
    GRADBUS_MAX = 3,
    GRADBUS_AVG = 4
} gradbus_op;

/* This thread's last failure: what, which rank, what to do. */
const char *gradbus_last_error(void);
/* The name of a status, such as "GRADBUS_ETIMEOUT". */
const char *gradbus_status_name(int status);
/* The loaded library's version, such as "0.1.0". */
const char *gradbus_version(void);
/* Bytes in one element, or 0 for an unknown type. */
size_t gradbus_dtype_size(gradbus_dtype dtype);
/* This thread's long waits for other ranks ask `interrupts` about every 20 ms, and end with
 * GRADBUS_EABORTED once it returns other than 0. It may be NULL. */
void gradbus_interrupt_if(int (*interrupts)(void *context), void *context);
/* For a watchdog: while `keeps` is not 0, a failure that is returned to this thread does not count
 * as told to the program, and releases no CUDA stream. */
void gradbus_keep_streams_held(int keeps);

/* Call sites. Errors and the monitor say where each call was made. A program need do nothing for
 * that: these are for wrappers and for other languages, whose callers are elsewhere. */

/* Until it is called with NULL, this thread's calls count as made where that address returns to. */
void gradbus_call_from(const void *return_address);
/* The number, never 0, of a site such as "train.py:88". NULL gives that of an unknown site. */
uint32_t gradbus_site(const char *text);
/* Runs in the thread of each call, and must not block. Returns such a number, or 0 for a C caller.
 */
typedef uint32_t (*gradbus_site_finder)(void);
/* Runs in a thread of the library's when others wait for this process. Writes where the program is
 * and then its frames, the innermost first, a line for each. Returns that thread's id, or 0. */
typedef int (*gradbus_stack_reader)(char *text, size_t capacity, int *awaits_gpu);
/* For the whole process, before it connects. Either may be NULL. */
void gradbus_locate_with(gradbus_site_finder find_site, gradbus_stack_reader read_stack);

/* Connecting */

#define GRADBUS_CONNECT_NO_ASSIST 0x1u /* as GRADBUS_ASSIST=0 */
#define GRADBUS_CONNECT_EMBEDDED 0x2u  /* as GRADBUS_EMBEDDED=1 */

typedef struct gradbus_connect_options {
    size_t size;
    uint64_t flags;
    const char *socket;  /* a path or "@name"; default: GRADBUS_SOCKET, a service, an own daemon */
    const char *job;     /* default: GRADBUS_JOB, then the launcher's */
    uint64_t timeout_ms; /* default: GRADBUS_TIMEOUT, then 600 s */
    /* The cluster that the job asks for, in place of GRADBUS_COORDINATOR and GRADBUS_KEY. */
    const char *coordinator, *key;
    /* For a binding: what an error tells the user to raise after a timeout. */
    const char *timeout_name;
} gradbus_connect_options;

int gradbus_connect(const gradbus_connect_options *options, gradbus_client **client);
/* Leaves the client's remaining groups and frees its remaining buffers. */
void gradbus_disconnect(gradbus_client *client);

/* Buffers */

#define GRADBUS_HOST (-1)

#define GRADBUS_ALLOC_NUMA_NODE 0x1u   /* `numa_node` is set */
#define GRADBUS_ALLOC_SMALL_PAGES 0x2u /* do not ask for huge pages */

typedef enum gradbus_backing {
    GRADBUS_BACKING_DEFAULT = 0, /* the daemon's choice */
    GRADBUS_BACKING_MEMFD = 1,
    GRADBUS_BACKING_POSIX = 2
} gradbus_backing;

typedef struct gradbus_alloc_options {
    size_t size;
    uint64_t flags;
    int32_t numa_node; /* default: the node that the caller runs on */
    int32_t backing;   /* a gradbus_backing */
} gradbus_alloc_options;

/* Zeroed, page-aligned memory that collectives use with no copy. `device` is GRADBUS_HOST or a
 * CUDA ordinal. */
int gradbus_alloc(gradbus_client *client, size_t bytes, int device, void **buffer);
int gradbus_alloc_with(gradbus_client *client, size_t bytes, int device,
                       const gradbus_alloc_options *options, void **buffer);
/* The memory lives on until the operations that use it have ended. */
int gradbus_free(gradbus_client *client, void *buffer);
/* Ends a buffer's quarantine if no late rank can write to it any more. Fill it again afterwards. */
int gradbus_reclaim(gradbus_client *client, void *buffer);

/* Calls and requests */

#define GRADBUS_CALL_STREAM 0x1u         /* `stream` is set */
#define GRADBUS_CALL_CHANNEL_STREAM 0x2u /* on the channel's own stream, after `stream` if set */
#define GRADBUS_CALL_MINORITY 0x4u       /* a shrink may succeed although another may do so too */

typedef struct gradbus_call {
    size_t size;
    uint32_t flags;
    uint32_t channel;          /* between channels, only operations on the same bytes are ordered */
    void *stream;              /* a CUDA stream, for GPU memory */
    uint64_t timeout_ms;       /* default: the group's */
    gradbus_request **request; /* if set, the call returns at once and stores a request here */
    const void *weight; /* for a sum: one element on the host, which multiplies this rank's input */
    gradbus_batch *batch; /* if set, the call is only noted there */
} gradbus_call;

/* Never blocks. Once it sets *done, it returns the outcome and the request is gone. */
int gradbus_test(gradbus_request *request, int *done);
/* Returns the outcome. The request is gone afterwards. */
int gradbus_wait(gradbus_request *request);
/* For an event loop. It stores the client's one descriptor, which is readable while any request
 * that was passed here has ended and is not yet gone, and now and then for a join, split or shrink
 * that has not. Poll it and then test those requests; do not read or close it. It lasts until the
 * client has disconnected and its requests are gone. */
int gradbus_watch(gradbus_request *request, int *fd);

/* Makes the channel's own stream wait for the work that is now on the call's stream. */
int gradbus_sync_compute(gradbus_group *group, const gradbus_call *call);
/* Makes the call's stream wait for the channel's operations so far; with no stream, waits for them
 * here. Returns the first failure of those that were left on a stream with no request. */
int gradbus_sync_channel(gradbus_group *group, const gradbus_call *call);

/* The first failure that gradbus_sync_channel would give, so far. It never waits for a call. */
int gradbus_channel_status(gradbus_group *group, uint32_t channel);

/* Groups */

#define GRADBUS_JOIN_RANK 0x1u         /* `rank` is set */
#define GRADBUS_JOIN_REPRODUCIBLE 0x2u /* between GPU nodes, sum in node order, not in NCCL's */
#define GRADBUS_JOIN_F32_PARTIALS 0x4u /* between nodes, send sums of f16 and bf16 as f32 */
#define GRADBUS_NO_COLOR (-1)

typedef struct gradbus_join_options {
    size_t size;
    uint64_t flags;
    const char *name;    /* default: "world" */
    int32_t rank;        /* default: GRADBUS_RANK, then the launcher's */
    int32_t world_size;  /* default: GRADBUS_WORLD_SIZE, then the launcher's */
    uint64_t timeout_ms; /* for the join and the group's operations; default: the client's */
} gradbus_join_options;

int gradbus_join(gradbus_client *client, const gradbus_join_options *options,
                 gradbus_group **group);
/* Returns at once. The test or wait that ends the request sets *group. */
int gradbus_join_start(gradbus_client *client, const gradbus_join_options *options,
                       gradbus_group **group, gradbus_request **request);
/* Ranks of one colour form a group, ordered by key and then by rank. GRADBUS_NO_COLOR gets NULL. */
int gradbus_split(gradbus_group *parent, int color, int key, gradbus_group **group,
                  const gradbus_call *call);
/* The survivors form a group, in their old order. The parent is aborted if it has not failed. They
 * must be most of the ranks that are not known to be gone, so that only one such group goes on. */
int gradbus_shrink(gradbus_group *parent, gradbus_group **group, const gradbus_call *call);
/* Fails the group on every rank. Other threads may be inside calls on it. `reason` may be NULL. */
int gradbus_abort(gradbus_group *group, const char *reason);
/* Frees the handle. It needs no help from other ranks. */
void gradbus_leave(gradbus_group *group);

int gradbus_rank(const gradbus_group *group);
int gradbus_size(const gradbus_group *group);
/* What `rank` was in the group that this one was split or shrunk from. */
int gradbus_parent_rank(const gradbus_group *group, int rank);
/* 0 while the group is sound, otherwise its failure. */
int gradbus_group_status(gradbus_group *group);

/* Collectives. Argument order, counts and the meaning of "in place" follow NCCL. */

int gradbus_allreduce(gradbus_group *group, const void *send, void *recv, size_t count,
                      gradbus_dtype dtype, gradbus_op op, const gradbus_call *call);
int gradbus_reduce(gradbus_group *group, const void *send, void *recv, size_t count,
                   gradbus_dtype dtype, gradbus_op op, int root, const gradbus_call *call);
int gradbus_broadcast(gradbus_group *group, const void *send, void *recv, size_t count,
                      gradbus_dtype dtype, int root, const gradbus_call *call);
int gradbus_allgather(gradbus_group *group, const void *send, void *recv, size_t send_count,
                      gradbus_dtype dtype, const gradbus_call *call);
int gradbus_reduce_scatter(gradbus_group *group, const void *send, void *recv, size_t recv_count,
                           gradbus_dtype dtype, gradbus_op op, const gradbus_call *call);
/* `count` elements go from each rank to each rank. */
int gradbus_alltoall(gradbus_group *group, const void *send, void *recv, size_t count,
                     gradbus_dtype dtype, const gradbus_call *call);
int gradbus_gather(gradbus_group *group, const void *send, void *recv, size_t send_count,
                   gradbus_dtype dtype, int root, const gradbus_call *call);
int gradbus_scatter(gradbus_group *group, const void *send, void *recv, size_t recv_count,
                    gradbus_dtype dtype, int root, const gradbus_call *call);
int gradbus_barrier(gradbus_group *group, const gradbus_call *call);

typedef enum gradbus_refusal {
    GRADBUS_REFUSE_ARGUMENTS = 0,
    GRADBUS_REFUSE_TYPE = 1,
    GRADBUS_REFUSE_OP = 2,
    GRADBUS_REFUSE_SPARSE = 3,
    GRADBUS_REFUSE_SHAPE = 4
} gradbus_refusal;

/* Takes the place of a collective that this rank cannot make, and tells the others why. */
int gradbus_refuse(gradbus_group *group, gradbus_refusal reason, const gradbus_call *call);

/* Transfers. Those from one rank to another on one channel are matched in order. */

int gradbus_send(gradbus_group *group, const void *send, size_t count, gradbus_dtype dtype,
                 int peer, const gradbus_call *call);
int gradbus_recv(gradbus_group *group, void *recv, size_t count, gradbus_dtype dtype, int peer,
                 const gradbus_call *call);

/* A batch makes collectives and transfers of any groups at once, so that none waits for another.
 * Running it leaves it empty, and returns the first failure of a group, or else the first of a
 * call. It is for one thread at a time. */
int gradbus_batch_new(gradbus_batch **batch);
int gradbus_batch_run(gradbus_batch *batch);
void gradbus_batch_free(gradbus_batch *batch);

/* Gradient sets. docs/training.md is the guide. */

#define GRADBUS_MAX_DIMENSIONS 8
#define GRADBUS_OWNERS (-1)       /* as a root: each parameter's owner */
#define GRADBUS_SET_DEVICE 0x1u   /* `device` is set */
#define GRADBUS_FETCH_JOINED 0x1u /* all ranks' tensors, joined along the first dimension */

typedef enum gradbus_strategy {
    GRADBUS_STRATEGY_ALLREDUCE = 0, /* every rank gets every gradient */
    GRADBUS_STRATEGY_REDUCE = 1     /* only a tensor's owner gets its gradient */
} gradbus_strategy;

typedef enum gradbus_role {
    GRADBUS_ROLE_PARAMETER = 0, /* a value and a gradient */
    GRADBUS_ROLE_GRADIENT = 1,  /* a gradient, for a parameter that is kept elsewhere */
    GRADBUS_ROLE_STATE = 2,     /* a value that is broadcast with the parameters */
    GRADBUS_ROLE_LOCAL = 3      /* a value of each rank's own, such as its loss */
} gradbus_role;

typedef struct gradbus_set_options {
    size_t size;
    uint32_t flags;
    int32_t device;        /* GRADBUS_HOST (default) or a CUDA ordinal */
    int32_t strategy;      /* a gradbus_strategy */
    uint32_t channels;     /* how many the buckets are spread over; default: 2 */
    uint64_t bucket_bytes; /* default: 4 MiB on the host, 32 MiB on a GPU */
    double scale;          /* of the gradients' sum; default: 1 / ranks */
} gradbus_set_options;

/* Filled in by gradbus_set_find. Set `size` first. */
typedef struct gradbus_tensor {
    size_t size;
    void *value, *gradient; /* NULL where its role has none */
    size_t count;           /* elements */
    size_t shape[GRADBUS_MAX_DIMENSIONS];
    uint32_t dimensions;
    int32_t dtype;  /* a gradbus_dtype */
    int32_t owner;  /* the rank that updates it: with GRADBUS_STRATEGY_ALLREDUCE, the caller */
    int32_t bucket; /* the same for gradients that are reduced together; -1 if it has none */
} gradbus_tensor;

typedef struct gradbus_fetch {
    const char *name; /* "w" for a value, "w@GRAD" for a gradient */
    void *copy;       /* host memory */
    size_t bytes;     /* that there is room for */
} gradbus_fetch;

int gradbus_set_new(gradbus_group *group, const gradbus_set_options *options, gradbus_set **set);
int gradbus_set_declare(gradbus_set *set, const char *name, gradbus_dtype dtype,
                        const size_t *shape, size_t dimensions, gradbus_role role);
/* Every rank calls it. It compares their declarations, and gives the tensors zeroed memory. */
int gradbus_set_commit(gradbus_set *set, const gradbus_call *call);
int gradbus_set_find(gradbus_set *set, const char *name, gradbus_tensor *tensor);
/* Frees the tensors too. Every set needs this, even once its group or client has gone. */
void gradbus_set_free(gradbus_set *set);

/* Gives every rank the root's parameters and state, or with GRADBUS_OWNERS the owners' updates. */
int gradbus_set_broadcast(gradbus_set *set, int root, const gradbus_call *call);
/* The gradient has been written, or is zero in this step. Neither waits for another rank. */
int gradbus_set_ready(gradbus_set *set, const char *name, const gradbus_call *call);
int gradbus_set_skip(gradbus_set *set, const char *name, const gradbus_call *call);
/* Waits for a tensor's reduced gradient, or with NULL for every bucket that this rank has filled.
 */
int gradbus_set_wait(gradbus_set *set, const char *name, const gradbus_call *call);
/* Skips the tensors that have not been marked, waits for every gradient, and ends the step. */
int gradbus_set_finish(gradbus_set *set, const gradbus_call *call);

/* Every rank calls it. It waits for all that feeds the tensors, and copies them to the host. */
int gradbus_set_fetch(gradbus_set *set, const gradbus_fetch *fetches, size_t count, uint32_t flags,
                      const gradbus_call *call);
/* The output's first dimension is the input's times, or divided by, the number of ranks. An output
 * that the set does not have is added to it. */
int gradbus_set_allgather(gradbus_set *set, const char *input, const char *output,
                          const gradbus_call *call);
int gradbus_set_reduce_scatter(gradbus_set *set, const char *input, const char *output,
                               gradbus_op op, const gradbus_call *call);

/* Accumulators: members come and go, and sum gradients in rounds. docs/elastic.md is the guide.
 * A handle is for one thread at a time. */

#define GRADBUS_MEMBER_NAME_BYTES 64

#define GRADBUS_ACCUMULATOR_DEVICE 0x1u       /* `device` is set */
#define GRADBUS_ACCUMULATOR_NO_SCREENING 0x2u /* count gradients with NaN or infinity too */
#define GRADBUS_ACCUMULATOR_NO_ZEROING 0x4u   /* this member overwrites its slots */

typedef enum gradbus_divisor {
    GRADBUS_DIVIDE_BY_CONTRIBUTIONS = 0,
    GRADBUS_DIVIDE_BY_MEMBERS = 1,
    GRADBUS_DIVIDE_BY_NOTHING = 2,
    GRADBUS_DIVIDE_BY_SAMPLES = 3 /* the average, weighted by batch size */
} gradbus_divisor;

typedef struct gradbus_accumulator_options {
    size_t size;
    uint64_t flags;
    const char *name;    /* default: "model" */
    const char *member;  /* default: "rank 3" under a launcher, otherwise the host and pid */
    uint64_t version;    /* of the model that this member brings */
    uint64_t timeout_ms; /* for the join; default: the connection's */
    int32_t device;      /* GRADBUS_HOST (default) or a CUDA ordinal */

    /* All members must agree on the rest, on screening, and on whether they use GPUs. */
    int32_t divide_by;          /* a gradbus_divisor */
    const char *layout;         /* any text that describes the gradient's tensors */
    uint64_t batch_size;        /* the samples that a round needs; default: 1 */
    double quorum;              /* the share of the members that must answer; default: 1 */
    uint64_t deadline_ms;       /* from a round's first gradient; default: none */
    uint64_t eviction_ms;       /* for a member that holds others up; default: 60 s */
    uint32_t min_contributions; /* with fewer, a round is void at its deadline; default: 1 */
    uint32_t staleness;         /* by how many rounds a gradient may be late, and still count */
    uint32_t parallel;          /* rounds in flight; default: 1 */
    uint32_t backlog;           /* results kept for a slow member; default: 256 MiB, 4 to 256 */
    uint64_t first_members;     /* that the first round waits for; default: 1 */
} gradbus_accumulator_options;

/* These hold until the member acts on them. */
#define GRADBUS_EVENT_WANTS_GRADIENT 0x1u
#define GRADBUS_EVENT_HAS_RESULT 0x2u
#define GRADBUS_EVENT_WANTS_STATE 0x4u
#define GRADBUS_EVENT_HAS_STATE 0x8u
#define GRADBUS_EVENTS_TO_ACT_ON 0xfu
/* These are reported once. */
#define GRADBUS_EVENT_ROUND_STARTED 0x10u /* by its first contribution */
#define GRADBUS_EVENT_ROUND_CLOSED 0x20u
#define GRADBUS_EVENT_MEMBERS_CHANGED 0x40u

typedef enum gradbus_outcome {
    GRADBUS_VALID = 0,
    GRADBUS_VOID_TOO_FEW = 1,  /* at the deadline */
    GRADBUS_VOID_REJECTED = 2, /* every gradient held NaN or infinity */
    GRADBUS_VOID_LOST = 3      /* every gradient was lost with its node */
} gradbus_outcome;

/* One member's part in a round. With no gradient, skip or rejection, it had not answered. */
typedef struct gradbus_share {
    char member[GRADBUS_MEMBER_NAME_BYTES];
    uint64_t id;                 /* the same for as long as its handle lives */
    uint64_t gradients, samples; /* without the rejected */
    uint64_t skips, rejected;
    uint64_t late; /* its gradients that were refused while this round was open */
    uint64_t reserved[2];
} gradbus_share;

/* Filled in by gradbus_accumulator_take. Set `size` first. Its pointers last until the release. */
typedef struct gradbus_receipt {
    size_t size;
    const void *gradient; /* read-only; NULL if the round is void */
    uint64_t version;     /* of the model after this round; a void one leaves it as it was */
    uint64_t round;
    uint64_t gradients, skips, samples;
    int32_t outcome; /* a gradbus_outcome */
    uint32_t members;
    const gradbus_share *shares;
    size_t share_count;
} gradbus_receipt;

#define GRADBUS_STANDING_CONNECTED 0x1u /* it has the common model, and takes part in rounds */
#define GRADBUS_STANDING_LEADER 0x2u
#define GRADBUS_STANDING_NO_MODEL 0x4u /* what it last read may have been overwritten */

/* Filled in by gradbus_accumulator_inspect. Set `size` first. */
typedef struct gradbus_standing {
    size_t size;
    uint32_t flags;
    uint32_t members;
    uint64_t version, newest_version; /* this member's, and the accumulator's */
    /* Its gradients so far, and what became of them. The rest are still in a round. */
    uint64_t submitted, counted, late, rejected, voided, lost;
    uint64_t id;
    char member[GRADBUS_MEMBER_NAME_BYTES], leader[GRADBUS_MEMBER_NAME_BYTES];
    uint64_t lost_versions; /* that the accumulator has gone back on while it was a member */
} gradbus_standing;

#define GRADBUS_ANY_SIZE ((size_t)-1)

/* A piece of a model's state, in host or GPU memory. */
typedef struct gradbus_part {
    void *data;
    size_t bytes;
} gradbus_part;

/* A gradient is `count` floats of that type. The member makes its own connection to the daemon. */
int gradbus_accumulator_join(const gradbus_connect_options *connect, size_t count,
                             gradbus_dtype dtype, const gradbus_accumulator_options *options,
                             gradbus_accumulator **accumulator);
/* What it has submitted still counts. */
void gradbus_accumulator_leave(gradbus_accumulator *accumulator);

/* Gives the events that hold now. It waits for no other member. This and the next return
 * GRADBUS_ELATE once if versions have been lost, and GRADBUS_EMODEL_LOST while the model is. */
int gradbus_accumulator_poll(gradbus_accumulator *accumulator, uint32_t *events);
/* Waits for one of `awaited`, and then gives all that hold. */
int gradbus_accumulator_wait(gradbus_accumulator *accumulator, uint32_t awaited, uint32_t *events,
                             const gradbus_call *call);
/* A descriptor that is readable when it is time to poll again. It stays the accumulator's. */
int gradbus_accumulator_fd(gradbus_accumulator *accumulator);
/* As of the last call that heard from the daemon. */
int gradbus_accumulator_inspect(const gradbus_accumulator *accumulator, gradbus_standing *standing);

/* Where the next gradient is to be written. It stays the same until it has been submitted. If what
 * was written there has been lost, this gives GRADBUS_ELATE once, and then a new slot. */
int gradbus_accumulator_slot(gradbus_accumulator *accumulator, void **gradient,
                             const gradbus_call *call);
int gradbus_accumulator_submit(gradbus_accumulator *accumulator, uint64_t batch_size,
                               const gradbus_call *call);
int gradbus_accumulator_skip(gradbus_accumulator *accumulator, const gradbus_call *call);

/* The next round's result. Apply it, and release it, which raises the member's version. */
int gradbus_accumulator_take(gradbus_accumulator *accumulator, gradbus_receipt *receipt,
                             const gradbus_call *call);
int gradbus_accumulator_release(gradbus_accumulator *accumulator, const gradbus_call *call);

/* The leader copies out what a newcomer needs, and the newcomer copies it in. A part of
 * GRADBUS_ANY_SIZE gets the leader's size, and memory from malloc, which the newcomer frees. */
int gradbus_accumulator_give_state(gradbus_accumulator *accumulator, const gradbus_part *parts,
                                   size_t count, const gradbus_call *call);
int gradbus_accumulator_take_state(gradbus_accumulator *accumulator, gradbus_part *parts,
                                   size_t count, const gradbus_call *call);
/* The member has loaded a model of its own. If that is the newest, all others will get it. */
int gradbus_accumulator_set_version(gradbus_accumulator *accumulator, uint64_t version,
                                    const gradbus_call *call);

/* Each changes that setting for all members. A newcomer still joins with the first one. */
int gradbus_accumulator_set_batch_size(gradbus_accumulator *accumulator, uint64_t batch_size);
int gradbus_accumulator_set_parallel(gradbus_accumulator *accumulator, uint32_t rounds);

#ifdef __cplusplus
}
#endif

#endif
