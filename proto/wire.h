/* The messages on the daemon's socket, which is of type SOCK_SEQPACKET.
 *
 * A client sends a request and, unless it is marked one-way, reads one reply. The daemon never
 * speaks unasked. A request that waits for other ranks is answered at once with a reply socket, on
 * which the real reply arrives later. */
#pragma once

#include <sched.h>
#include <stdbool.h>
#include <sys/types.h>

#include "base/error.h"
#include "base/gpu.h"
#include "base/site_text.h"
#include "proto/accumulator.h"

/* The version covers these messages, the layouts in shm/, and the way that collective/ cuts an
 * operation and uses a ring. A library and its daemon have the same one. */
enum { WIRE_VERSION = 12, WIRE_MAGIC = 0x73756267 };
enum { WIRE_MAX_FDS = 4 };

/* The first message and its reply have this layout in every version, so that each side can name the
 * other's. Only release 0.1 reads `version_copy` and `zero`, and finds from them that it differs.
 */
struct wire_hello {
    uint32_t magic, version_copy, version;
    char job[NAME_BYTES];
};

struct wire_welcome {
    uint32_t magic, version_copy, version, zero;
    int32_t status, pid;
    char text[ERROR_TEXT_BYTES];
};

/* In place of a greeting; a job's name or id picks that one. The welcome is followed by one JSON
 * document, in messages of at most WIRE_STATUS_REPORT_BYTES, and the daemon then closes the
 * connection. */
struct wire_query {
    struct wire_hello hello;
    uint32_t wants;
};

enum { QUERY_ENDED = 1 << 0, QUERY_RECORDS = 1 << 1 };

enum { WIRE_STATUS_REPORT_BYTES = 32 << 10 };

enum wire_type {
    WIRE_ALLOC = 1,   /* reply: a place */
    WIRE_FREE,        /* one-way */
    WIRE_ARENA,       /* reply: a size and a segment */
    WIRE_JOIN,        /* reply: a member's id, and a reply socket for the membership */
    WIRE_SPLIT,       /* the same */
    WIRE_SHRINK,      /* the same */
    WIRE_CHANNEL,     /* reply: a segment and a doorbell */
    WIRE_LEAVE,       /* one-way */
    WIRE_FAILED,      /* one-way: the group page now holds a failure */
    WIRE_STALLED,     /* one-way: a warning for the log */
    WIRE_GPU_ALLOC,   /* reply: a place, a share, and unless that is an IPC handle a descriptor */
    WIRE_GPU_FREE,    /* one-way. A client unmaps a block before it frees its last buffer there. */
    WIRE_GPU_CHANNEL, /* reply: the bytes in a slot of staging, the signals and a doorbell */
    WIRE_OVERDUE,     /* one-way: an operation between nodes is not moving */
    WIRE_WAIT_REPORT, /* one-way: the rank holds operations back until another channel moves */
    WIRE_ENROL,       /* reply: an accumulator_reply, and a socket that serves as a doorbell */
    WIRE_MEMBER_REQUEST, /* reply: an accumulator_reply, unless the request is deferred */
    WIRE_PAIR, /* reply: a membership and the group page's segment. It waits for no other rank. */
    WIRE_ABORTED,   /* one-way: the rank makes no more transfers, for the reason in the text */
    WIRE_WITHDRAW,  /* one-way: the client gives up the join that the text names, or that member */
    WIRE_GPU_BLOCK, /* reply: a share and a descriptor, for the block whose number is `arena` */
    WIRE_RESPOND,   /* reply: a socket on which the client answers each byte with a wire_stack */
    WIRE_LOCATE,    /* one-way: the daemon is to say in the rank's ring where late ranks are */
    WIRE_TYPE_END
};

/* The flags of a join on which all ranks must agree. */
#define GROUP_OPTIONS (GRADBUS_JOIN_REPRODUCIBLE | GRADBUS_JOIN_F32_PARTIALS)

struct overdue {
    uint64_t sequence, waited_ns;
    uint32_t channel;
    uint8_t kind, has_timed_out;
};

/* An error has room to say where so many of the late ranks are. */
enum { MOST_LOCATED = 2 };

struct locate {
    uint32_t channel, serial, count;
    uint32_t local_ranks[MOST_LOCATED];
};

enum { WIRE_STACK_BYTES = 12 << 10 };

struct wire_stack {
    uint32_t state;              /* an enum process_state */
    char text[WIRE_STACK_BYTES]; /* from a gradbus_stack_reader; only its length travels */
};

enum wait_report_cause {
    /* The operations have been called, and need the other channel's bytes. */
    WAIT_REPORT_OVERLAP,
    /* They have not been called, and the only thread that could call them is blocked. */
    WAIT_REPORT_PROCESS_WAITS,
    /* Another thread may yet call them, so this report alone proves no deadlock. */
    WAIT_REPORT_THREAD_WAITS,
};

enum { WAIT_REPORT_CHANNELS = 32 };

/* Operations go by their numbers, from 1. */
struct wait_report {
    uint64_t head;    /* the awaited channel's first that has not ended on this rank */
    uint64_t awaited; /* the one that the rank waits for there */
    uint64_t held[WAIT_REPORT_CHANNELS]; /* the first that it holds back on each channel, or 0 */
    uint32_t channel, rank;              /* the daemon fills in the rank */
    uint32_t cause, has_timed_out;
};

/* A GPU worker that takes this long to answer is killed, which fails the requests that wait. */
enum { GPU_ANSWER_S = 60 };

#define GPU_BLOCK_UNIT_BYTES (2 * MIB)

/* How to import a block of GPU memory. */
struct gpu_share {
    uint64_t bytes;
    uint32_t is_ipc;
    char ipc_handle[64];
};

struct wire_request {
    uint32_t type;
    uint32_t member;       /* which of the client's memberships, for requests about a group */
    struct site_text site; /* of a join, a split, a shrink, or a member's request that acts */
    union {
        struct {
            uint64_t bytes;
            int32_t device, numa_node;
            uint32_t backing, flags;
        } alloc;
        struct {
            uint64_t bytes;
            struct gpu_id gpu;
            uint32_t is_alone; /* no other buffer ever gets its block */
        } gpu_alloc;
        struct {
            uint64_t place;
            uint32_t quarantined;
        } free;
        uint32_t arena;
        uint32_t peer;
        uint32_t channel;
        struct {
            uint64_t timeout_ns;
            int32_t rank, size;    /* join */
            int32_t color, key;    /* split */
            char name[NAME_BYTES]; /* join */
            uint32_t cpu_quota;
            cpu_set_t cpus;
            uint32_t options; /* GROUP_OPTIONS for a join, GRADBUS_CALL_MINORITY for a shrink */
        } meet;
        struct overdue overdue;
        struct locate locate;
        struct wait_report wait_report;
        struct enrolment enrolment;
        struct member_request request;
        char text[ERROR_TEXT_BYTES];
    };
};

struct wire_reply {
    int32_t status;
    union {
        char text[ERROR_TEXT_BYTES]; /* if the status is not 0 */
        uint64_t place;
        uint64_t bytes;
        struct {
            uint64_t place;
            struct gpu_share share;
        } gpu_buffer;
        struct {
            uint32_t member, rank, size; /* a size of 0: no group */
            char name[NAME_BYTES];
            /* On this node. Both are 0 unless the group spans nodes. */
            uint32_t local_rank, local_ranks;
            uint32_t options;        /* GROUP_OPTIONS */
            uint32_t shares_process; /* only between nodes: two ranks on any are in one process */
            uint32_t avoids_nccl;    /* its data would cross a public network unsealed */
        } group;
    };
};

/* A request to map a buffer fills in the head's `gpu_buffer.share`, and may bring a descriptor. The
 * receipt is there only with GRADBUS_EVENT_HAS_RESULT. */
struct accumulator_reply {
    struct wire_reply head;
    struct view view;
    char trouble[ERROR_TEXT_BYTES / 2]; /* why the coordinator cannot be reached */
    struct receipt receipt;
};

union accumulator_room {
    struct accumulator_reply reply;
    char bytes[sizeof(struct accumulator_reply) + MAX_MEMBERS * sizeof(gradbus_share)];
};

struct wire_fds {
    int fds[WIRE_MAX_FDS];
    uint32_t count;
    bool truncated; /* some did not fit in this process's descriptor table */
};

void wire_fds_close(struct wire_fds *fds);
#define CLEANUP_FDS __attribute__((cleanup(wire_fds_close)))

/* Neither call blocks. Both return a negative errno on failure. */
int wire_send(int socket, const void *message, size_t bytes, const struct wire_fds *fds);
/* Returns the message's full length, or 0 once the peer has gone. With no `fds`, any are dropped.
 */
ssize_t wire_receive(int socket, void *message, size_t capacity, struct wire_fds *fds);
