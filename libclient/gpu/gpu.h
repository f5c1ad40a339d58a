/* All that the library asks of CUDA. In a build without the toolkit, off.c implements it.
 *
 * Only the program's own threads call these. A driver call can wait for a stream, so a thread that
 * may have to release streams must never make one. */
#pragma once

#include "libclient/core/request.h"

struct gpu;

/* Opens the driver if there is one, without starting it. Returns whether there is. */
bool gpu_load_driver(void);
/* Whether the host must not touch the address. */
bool gpu_owns(const void *address);

int gpu_alloc(gradbus_client *client, size_t bytes, int ordinal, struct buffer **buffer);
/* Gives back the GPU buffers that nothing refers to any more, once their GPU has finished its work.
 */
void gpu_free_unused(gradbus_client *client);

/* For a client that has disconnected. What could not be collected stays mapped. */
void gpu_abandon_buffers(gradbus_client *client);

/* False if work may still be queued, as when a stream is being captured. */
bool gpu_await_work(const struct gpu *gpu);

/* Where a call's buffers are. */
struct gpu_location {
    const struct gpu *gpu; /* NULL until a buffer has been checked */
    enum refusal refusal;  /* what the other ranks are told of a failure */
    int status;            /* of the last side that was checked */
    bool is_captured;      /* the call's stream is being captured in a CUDA graph */
};

/* Holds one side's buffer if it is the daemon's, and checks that both sides are on one GPU. */
int gpu_check_side(struct collective *collective, enum side side, struct gpu_location *location);
/* Checks the call's stream against the buffers. With no buffers, the stream gives the GPU. */
int gpu_find_stream(const gradbus_call *call, struct gpu_location *location);
/* Submits a described collective and enqueues its part on a stream. If it fails with
 * location->refusal set, it has taken no place in the channel and still holds its buffers. */
int gpu_submit(struct collective *collective, const gradbus_call *call,
               struct gpu_location *location);

/* Makes the channel's own stream wait for the work on `stream` so far. */
int gpu_sync_compute(struct channel *channel, void *stream);
/* Makes `stream` wait for the channel's collectives so far. */
int gpu_sync_channel(struct channel *channel, void *stream);
/* The same, where a default stream is that of the GPU of the channel's latest collective. */
int gpu_await_latest(struct channel *channel, void *stream);
/* Frees the channel's CUDA resources once its collectives have ended. It waits for the GPUs. */
void gpu_close_port(struct channel *channel);

/* For the engines that run on the ranks' own streams. The caller holds the channel's gpu_lock. */

struct gpu_facts {
    struct gpu_id id;
    uint32_t has_mps, multiprocessors;
    uint64_t nccl_host; /* NCCL lets ranks that differ in this share a GPU */
};

enum { NCCL_ID_BYTES = 128 };

void gpu_describe(const struct gpu *gpu, struct gpu_facts *facts);
/* The steps of the set-up. Each needs all ranks to have taken the one before. The first gives the
 * block of this rank's scratch. The second fails with GRADBUS_EUNSUPPORTED if another's is out of
 * reach. The third gives the first rank whose known sum is wrong, or the group's size. */
int gpu_gate_open(struct channel *channel, const struct gpu *gpu, uint32_t *block);
int gpu_gate_connect(struct channel *channel, const uint32_t *blocks, uint32_t most_lanes);
int gpu_gate_check(struct channel *channel, uint32_t *wrong_rank);
/* The same for NCCL. The first gives rank 0 the id that all pass to the second, and fails with
 * GRADBUS_EUNSUPPORTED if there is no NCCL. The second tries a known sum; any failure but a
 * timeout is the group's. */
int gpu_nccl_open(struct channel *channel, const struct gpu *gpu, char *id);
int gpu_nccl_connect(struct channel *channel, const char *id, uint64_t timeout_ns, bool *is_right);
/* Undoes a set-up that has failed on any rank. */
void gpu_gate_abandon(struct channel *channel);
/* Launches the call's kernels into the capture. All ranks have made it at that position. */
int gpu_capture(const struct collective *collective, uint64_t position, void *stream);
/* Sets this thread's mode of capture, and gives the earlier one. With -1, it may make any call. */
int gpu_swap_capture_mode(int mode);

/* From here on, a null stream is the GPU's default one. */

/* Checks that the stream can be used, and if it `waits`, waits for the stream's work. */
int gpu_follow(int ordinal, void *stream, bool waits);
/* Copies after the stream's work, and waits for that. `on_gpu` is one of the two sides. */
int gpu_copy(void *to, const void *from, size_t bytes, const void *on_gpu, void *stream);

/* A stream marker orders the collectives on one range of a GPU's memory with the caller's streams.
 * Its owner makes one call on it at a time. */
struct stream_marker;

int gpu_stream_marker_new(int ordinal, struct stream_marker **marker);
void gpu_stream_marker_free(struct stream_marker *marker);
/* The stream writes a part of the input. With `is_last`, all of that work has been enqueued. */
int gpu_stream_marker_add(struct stream_marker *marker, void *stream, bool is_last);
/* Call these before and after submitting the collective on the channel's own stream. */
int gpu_stream_marker_precede(struct stream_marker *marker, struct channel *channel);
void gpu_stream_marker_follow(struct stream_marker *marker, struct channel *channel);
/* Makes the stream wait for the latest collective. */
int gpu_stream_marker_await(const struct stream_marker *marker, void *stream);
/* The same, and then zeroes the bytes there. */
int gpu_stream_marker_zero(const struct stream_marker *marker, void *address, size_t bytes,
                           void *stream);

/* For accumulators. */

struct gpu_block;

int gpu_identify(int ordinal, struct gpu_id *id);
/* Maps a block of the daemon's. The descriptor stays the caller's. */
int gpu_import_new(int ordinal, const struct gpu_share *share, int fd, bool is_writable,
                   struct gpu_block **import, char **address);
/* It waits for the GPU's work. `import` may be NULL. */
void gpu_import_free(struct gpu_block *import);

/* A request that a stream sends once it has got there, even if this has been freed by then. */
struct gpu_dispatch;

int gpu_dispatch_new(int ordinal, void *stream, int socket, const struct wire_request *request,
                     struct gpu_dispatch **dispatch);
/* Fails if a GPU fault means that the request will never be sent. `dispatch` may be NULL. */
int gpu_dispatch_check(const struct gpu_dispatch *dispatch);
/* Sets *dispatch to NULL, which it may be already. */
void gpu_dispatch_free(struct gpu_dispatch **dispatch);
