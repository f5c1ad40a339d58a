/* The nth operation of a kind towards a peer matches the peer's nth of the opposite kind. A rank
 * publishes its stamp and then reads its peers', in sequential consistency, so whichever launch
 * completes a misuse sees all of it. */
#include "tests/cudasim/nccl/agreement.h"

#include <unistd.h>

static const char *const kind_names[KIND_COUNT] = {"a collective", "ncclSend", "ncclRecv"};
static const enum kind opposites[KIND_COUNT] = {KIND_COLLECTIVE, KIND_RECEIVE, KIND_SEND};

/* Both ends of one kind of traffic with one peer, as far as their launches are logged in full. */
struct channel {
    struct log *ours, *theirs;
    uint64_t our_count, their_count;
};

static struct record *record_at(struct log *log, uint64_t index) {
    return &log->records[index % LOG_RECORDS];
}

static uint64_t count_until(struct log *log, uint64_t stamp) {
    uint64_t count = atomic_load(&log->count);
    while (count > 0 && record_at(log, count - 1)->stamp > stamp)
        count--;
    return count;
}

/* One reading of the peer's stamp serves all kinds, so that its groups are seen whole. */
static void channels_read(const struct ncclComm *comm, int peer, struct channel *channels) {
    uint64_t stamp = atomic_load(&comm->clique->members[peer].stamp);
    for (enum kind kind = 0; kind < KIND_COUNT; kind++) {
        struct log *ours = &comm->clique->logs[comm->rank][peer][kind];
        struct log *theirs = &comm->clique->logs[peer][comm->rank][opposites[kind]];
        channels[kind] =
            (struct channel){ours, theirs, atomic_load(&ours->count), count_until(theirs, stamp)};
    }
}

static void append(const struct operation *operation, int peer, uint64_t stamp) {
    const struct ncclComm *comm = operation->comm;
    struct log *ours = &comm->clique->logs[comm->rank][peer][operation->kind];
    const struct log *theirs = &comm->clique->logs[peer][comm->rank][opposites[operation->kind]];
    uint64_t count = atomic_load(&ours->count);
    CHECK(count < atomic_load(&theirs->count) + LOG_RECORDS / 2,
          "a lead of %d operations over a peer is not simulated", LOG_RECORDS / 2);
    *record_at(ours, count) = (struct record){stamp,
                                              operation->count,
                                              gettid(),
                                              (uint8_t)operation->type,
                                              (uint8_t)operation->op,
                                              (uint8_t)operation->form,
                                              (uint8_t)operation->root};
    atomic_store(&ours->count, count + 1);
}

/* If each waits for something that the other has not launched, neither order can come out right. */
static void check_kinds(const struct ncclComm *comm, int peer, const struct channel *channels) {
    for (enum kind ours = 0; ours < KIND_COUNT; ours++)
        for (enum kind theirs = 0; theirs < KIND_COUNT; theirs++)
            CHECK(channels[ours].our_count <= channels[ours].their_count ||
                      channels[theirs].their_count <= channels[theirs].our_count,
                  "ranks disagree on the kind of operation: rank %d calls %s, and rank %d %s",
                  comm->rank, kind_names[ours], peer, kind_names[opposites[theirs]]);
}

/* An operation that both ranks have launched. */
struct match {
    const struct ncclComm *comm;
    int peer;
    const struct record *ours, *theirs;
};

static struct match match_at(const struct ncclComm *comm, int peer, const struct channel *channel,
                             uint64_t index) {
    return (struct match){comm, peer, record_at(channel->ours, index),
                          record_at(channel->theirs, index)};
}

static void require_same(struct match match, const char *what, size_t ours, size_t theirs) {
    CHECK(ours == theirs, "ranks disagree on the %s: rank %d passes %zu, and rank %d %zu", what,
          match.comm->rank, ours, match.peer, theirs);
}

/* Launches by different threads on different GPUs have no order to keep. */
static bool are_ordered(struct match a, struct match b) {
    return (a.comm->context == b.comm->context || a.ours->thread == b.ours->thread) &&
           (a.comm->clique->members[a.peer].gpu == b.comm->clique->members[b.peer].gpu ||
            a.theirs->thread == b.theirs->thread);
}

/* Stamps only rise along a channel, so its last match before `latest` speaks for all. */
static void check_order_with(struct match latest, const struct ncclComm *other, int peer) {
    struct channel channels[KIND_COUNT];
    channels_read(other, peer, channels);
    for (const struct channel *channel = channels; channel < channels + KIND_COUNT; channel++) {
        uint64_t before = count_until(channel->ours, latest.ours->stamp - 1);
        uint64_t count = MIN(before, channel->their_count);
        if (count == 0)
            continue;
        struct match earlier = match_at(other, peer, channel, count - 1);
        CHECK(earlier.theirs->stamp <= latest.theirs->stamp || !are_ordered(earlier, latest),
              "this process and process %d launch on two communicators in different orders",
              other->clique->members[peer].pid);
    }
}

static void check_order(struct match latest) {
    const struct clique *clique = latest.comm->clique;
    for (const struct ncclComm *other = communicators; other; other = other->next) {
        if (!other->clique || !other->driver || other->clique->nonce == clique->nonce)
            continue;
        for (int peer = 0; peer < other->size; peer++)
            if (other->clique->members[peer].pid == clique->members[latest.peer].pid)
                check_order_with(latest, other, peer);
    }
}

static void check_peer(const struct ncclComm *comm, int peer, uint64_t stamp) {
    struct channel channels[KIND_COUNT];
    channels_read(comm, peer, channels);
    check_kinds(comm, peer, channels);
    for (const struct channel *channel = channels; channel < channels + KIND_COUNT; channel++) {
        uint64_t end = MIN(channel->our_count, channel->their_count);
        for (uint64_t index = count_until(channel->ours, stamp - 1); index < end; index++) {
            struct match match = match_at(comm, peer, channel, index);
            require_same(match, "collective", match.ours->form, match.theirs->form);
            require_same(match, "root", match.ours->root, match.theirs->root);
            require_same(match, "count", match.ours->count, match.theirs->count);
            require_same(match, "type", match.ours->type, match.theirs->type);
            require_same(match, "operator", match.ours->op, match.theirs->op);
            check_order(match);
        }
    }
}

void agreement_check(const struct list *operations) {
    static uint64_t stamp;
    stamp++;
    LIST_FOR_EACH (link, operations)
        for (int peer = 0; peer < OPERATION_AT(link)->comm->size; peer++)
            if (operation_involves(OPERATION_AT(link), peer))
                append(OPERATION_AT(link), peer, stamp);
    LIST_FOR_EACH (link, operations) {
        const struct ncclComm *comm = OPERATION_AT(link)->comm;
        if (atomic_exchange(&comm->clique->members[comm->rank].stamp, stamp) != stamp)
            for (int peer = 0; peer < comm->size; peer++)
                check_peer(comm, peer, stamp);
    }
}
