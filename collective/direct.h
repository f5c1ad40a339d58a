/* Large blocking copies between ordinary memories: each rank has the kernel read its peers' inputs
 * straight into its own result, with process_vm_readv. That is one copy, where staging takes two.
 *
 * A rank writes only its own memory, so one that is stopped or dead can cause no late write. The
 * operation ends once every rank has read all, since until then a peer may need the input.
 *
 * It applies only if every rank offers it. The kernel may refuse any read: under Yama or seccomp,
 * across PID namespaces, or from a device's memory. All ranks then stage the same operation from
 * its start, and offer no more on that channel. A rank that has offered it publishes nothing more
 * until the operation has ended, because the daemon's engines do not follow it.
 */
#pragma once

#include "collective/operation.h"

/* In an entry's `direct`. The values above DIRECT_READING count the reads so far. */
enum direct_state { DIRECT_NOT_OFFERED, DIRECT_DONE, DIRECT_REFUSED, DIRECT_READING };

/* One rank's side, for a channel. */
struct direct {
    /* Peers read it along with each piece of the input, and so know that a pid is this process. */
    uint64_t proof;
    uint32_t pid;
    uint32_t state;
    bool was_refused;
};

/* Call before publishing the descriptor. Returns whether the call is one to offer it for. */
bool direct_offer(struct direct *direct, const struct operation *operation,
                  const struct descriptor *call, char *const addresses[SIDE_COUNT]);

enum direct_step { DIRECT_STEP_IDLE, DIRECT_STEP_MOVED, DIRECT_STEP_ENDED, DIRECT_STEP_MUST_STAGE };

/* Takes a step in an operation whose descriptors agree, with the worker's own buffers in it. */
enum direct_step direct_advance(struct direct *direct, const struct operation *operation);

/* The ranks that have yet to read, if the operation waits for any. */
bool direct_blame(const struct operation *operation, struct rank_set *blamed);
