#include "collective/direct.h"

#include <sys/uio.h>

#include "base/random.h"
#include "kernels/cpu/copy.h"
#include "shm/doorbell.h"

/* Below this, the system call and pinning the pages cost more than a second copy. */
#define LEAST_BLOCK_BYTES (64 * KIB)
/* It bounds how long a failure waits for a rank that is reading. */
#define PIECE_BYTES (4 * MIB)

/* In an entry's payload. */
struct offer {
    char *send;
    uint64_t *proof_address;
    uint64_t proof;
    uint32_t pid;
};

/* In the others, staging lets two ranks share the work of a copy, or the sum needs one anyway. */
static bool gains(const struct descriptor *call, char *const addresses[SIDE_COUNT]) {
    return (call->kind == KIND_ALLGATHER ||
            (call->kind == KIND_ALLTOALL && addresses[SEND] != addresses[RECV])) &&
           (call->flags & DESCRIPTOR_STAGED) == DESCRIPTOR_STAGED &&
           call->count * dtype_size(call->dtype) >= LEAST_BLOCK_BYTES;
}

static void publish_state(struct direct *direct, const struct operation *operation,
                          uint32_t state) {
    direct->state = state;
    /* Releases this rank's reads of the others' inputs. */
    atomic_store_explicit(&operation_entry(operation, operation->worker)->direct, state,
                          memory_order_release);
}

bool direct_offer(struct direct *direct, const struct operation *operation,
                  const struct descriptor *call, char *const addresses[SIDE_COUNT]) {
    if (direct->was_refused || !gains(call, addresses))
        return false;
    if (!direct->pid) {
        direct->pid = (uint32_t)getpid();
        direct->proof = random_id();
    }
    /* A forked child has the same memory at the same addresses, but an older value. */
    direct->proof++;
    struct offer offer = {addresses[SEND], &direct->proof, direct->proof, direct->pid};
    memcpy(operation_entry(operation, operation->worker)->payload, &offer, sizeof offer);
    publish_state(direct, operation, DIRECT_READING);
    return true;
}

static uint32_t state_of(const struct operation *operation, uint32_t rank) {
    return atomic_load_explicit(&operation_entry(operation, rank)->direct, memory_order_acquire);
}

/* A set of states, in which DIRECT_READING stands for those above it too. */
static unsigned states_of_all(const struct operation *operation) {
    unsigned states = 0;
    for (uint32_t rank = 0; rank < operation->ranks; rank++) {
        uint32_t state = state_of(operation, rank);
        states |= 1U << MIN(state, DIRECT_READING);
    }
    return states;
}

static bool read_piece(const struct operation *operation, uint32_t peer, uint64_t offset,
                       uint64_t block_bytes) {
    uint32_t self = operation->worker;
    uint64_t bytes = MIN(PIECE_BYTES, block_bytes - offset);
    uint64_t cell = operation->descriptors[self].kind == KIND_ALLTOALL ? self : 0;
    char *to = operation->buffers[RECV][self] + peer * block_bytes + offset;
    if (peer == self) {
        const char *from = operation->buffers[SEND][self] + cell * block_bytes + offset;
        if (to != from)
            cpu_copy(to, from, bytes);
        return true;
    }
    struct offer offer;
    memcpy(&offer, operation_entry(operation, peer)->payload, sizeof offer);
    uint64_t proof = ~offer.proof;
    const struct iovec local[] = {{&proof, sizeof proof}, {to, bytes}};
    const struct iovec remote[] = {{offer.proof_address, sizeof proof},
                                   {offer.send + cell * block_bytes + offset, bytes}};
    return process_vm_readv((pid_t)offer.pid, local, 2, remote, 2, 0) ==
               (ssize_t)(sizeof proof + bytes) &&
           proof == offer.proof;
}

/* Each rank starts with its next neighbour, so that they do not all read one process at a time. */
static uint32_t read_next(const struct direct *direct, const struct operation *operation) {
    const struct descriptor *call = &operation->descriptors[operation->worker];
    uint64_t block_bytes = call->count * dtype_size(call->dtype);
    uint64_t pieces = MAX(divide_up(block_bytes, PIECE_BYTES), 1);
    uint64_t reads = direct->state - DIRECT_READING;
    uint32_t peer = (uint32_t)((operation->worker + 1 + reads / pieces) % operation->ranks);
    if (!read_piece(operation, peer, reads % pieces * PIECE_BYTES, block_bytes))
        return DIRECT_REFUSED;
    return reads + 1 < pieces * operation->ranks ? direct->state + 1 : DIRECT_DONE;
}

enum direct_step direct_advance(struct direct *direct, const struct operation *operation) {
    bool has_begun = direct->state != DIRECT_READING;
    if (!has_begun && (states_of_all(operation) & 1U << DIRECT_NOT_OFFERED))
        return DIRECT_STEP_MUST_STAGE;
    if (direct->state < DIRECT_READING) {
        unsigned states = states_of_all(operation);
        if (states & 1U << DIRECT_READING)
            return DIRECT_STEP_IDLE;
        direct->was_refused = states != 1U << DIRECT_DONE;
        return direct->was_refused ? DIRECT_STEP_MUST_STAGE : DIRECT_STEP_ENDED;
    }
    if (group_page_has_failed(operation->map->group_page))
        return DIRECT_STEP_IDLE;
    uint32_t state = read_next(direct, operation);
    /* A rank that has seen the failure may have reused its input while this one was reading it. The
     * fence keeps those reads before this look. */
    atomic_thread_fence(memory_order_acquire);
    if (group_page_has_failed(operation->map->group_page))
        return DIRECT_STEP_IDLE;
    publish_state(direct, operation, state);
    if (state < DIRECT_READING)
        doorbell_call_ranks(operation->map);
    return DIRECT_STEP_MOVED;
}

bool direct_blame(const struct operation *operation, struct rank_set *blamed) {
    unsigned states = states_of_all(operation);
    if ((states & 1U << DIRECT_NOT_OFFERED) || !(states & 1U << DIRECT_READING))
        return false;
    for (uint32_t rank = 0; rank < operation->ranks; rank++)
        if (state_of(operation, rank) >= DIRECT_READING)
            rank_set_add(blamed, rank);
    return true;
}
