#include "gpu_worker/internode_channel.h"

#include <stdlib.h>

#include "base/clock.h"
#include "base/hash.h"
#include "gpu_worker/chunk.h"
#include "gpu_worker/report.h"
#include "gpu_worker/turns.h"
#include "shm/doorbell.h"

/* NCCL may be the first to notice a dead node, but the daemon can say which it was. */
#define NCCL_ERROR_DELAY_NS (500 * NS_PER_MS)

enum { CHUNKS = STAGING_SLOTS };

/* The phase of the round that is next to be exchanged. */
enum phase {
    PHASE_UNPLANNED, /* once for each operation, the nodes compare their GPUs */
    PHASE_PLANNING,
    PHASE_AWAITS_PACKING,
    PHASE_ASKED_IF_READY,
    PHASE_ASKED_FOR_TIME,
    PHASE_AWAITS_TURN,
    PHASE_ASKED_FOR_IDS, /* from here on the channel holds the turn */
    PHASE_BUILDING,
    PHASE_EXCHANGING,
    PHASE_SPREADING,
    PHASE_FINISHING,
};

struct internode_channel {
    struct worker_channel *channel;
    struct placement placement;
    struct gpu_mailbox *mailbox;
    uint64_t asked;
    struct nccl_communicators *communicators;
    struct host_relay relay; /* in their place, if it has parcels */
    struct turn turn;

    struct chunk_setup setup;
    uint64_t layout;
    enum phase phase;
    uint32_t launched;          /* the number of rails launched in this phase */
    uint64_t packed, exchanged; /* numbers of rounds; the worker channel counts those delivered */
    bool is_delivering;
    struct chunk chunks[CHUNKS];

    int failure;
    uint64_t failure_due_ns;
    struct error_copy reason;
};

static struct list communicator_sets = {&communicator_sets, &communicator_sets};

/* Communicators are costly, and only one launch is under way, so a group's channels share them. */
static struct nccl_communicators *find_or_add_communicators(uint64_t group_id) {
    LIST_FOR_EACH_OF (struct nccl_communicators, existing, &communicator_sets)
        if (existing->group_id == group_id)
            return existing;
    struct nccl_communicators *communicators = calloc(1, sizeof *communicators);
    if (communicators) {
        communicators->group_id = group_id;
        list_append(&communicator_sets, &communicators->link);
    }
    return communicators;
}

int internode_channel_new(struct worker_channel *channel, const struct order_message *order,
                          struct internode_channel **created) {
    struct internode_channel *internode = calloc(1, sizeof *internode);
    struct nccl_communicators *communicators =
        internode ? find_or_add_communicators(order->channel.group_id) : NULL;
    if (!communicators) {
        free(internode);
        return ERROR_NO_MEMORY();
    }
    communicators->references++;
    internode->channel = channel;
    internode->placement = order->channel.placement;
    internode->mailbox = gpu_mailbox_of(channel->signals, channel->group_page.size);
    internode->communicators = communicators;
    internode->turn =
        (struct turn){.group_id = communicators->group_id, .channel = channel->map.index};
    internode->setup = (struct chunk_setup){&channel->round, order->channel.options};
    if (order->channel.avoids_nccl) {
        internode->relay.nodes = internode->placement.nodes;
        internode->relay.parcels = parcels_of(internode->mailbox, internode->placement.nodes);
        /* Which leaves only sends and receives. */
        internode->setup.options |= GRADBUS_JOIN_REPRODUCIBLE;
    }
    channel->round.placement = &internode->placement;
    *created = internode;
    return 0;
}

void internode_channel_free(struct internode_channel *internode) {
    struct nccl_communicators *communicators = internode->communicators;
    bool holds_turn = internode->turn.is_held;
    if (--communicators->references == 0 || holds_turn)
        nccl_communicators_abort(communicators);
    turns_end(&internode->turn);
    exit_on_fault(devices_drain(holds_turn));
    for (size_t index = 0; index < CHUNKS; index++)
        chunk_deinit(&internode->chunks[index]);
    if (!communicators->references) {
        list_remove(&communicators->link);
        free(communicators);
    }
    free(internode);
}

void internode_channel_begin(struct internode_channel *internode) {
    internode->phase = PHASE_UNPLANNED;
    internode->packed = internode->exchanged = 0;
}

/* Posts two words and `ids` NCCL ids to all nodes, through the mailbox and the daemon. The channel
 * goes on in phase `next` once every node has posted its own. */
static int ask_nodes(struct internode_channel *internode, enum phase next, uint64_t first,
                     uint64_t second, size_t ids) {
    struct gpu_mailbox *mailbox = internode->mailbox;
    mailbox->own.words[0] = first;
    mailbox->own.words[1] = second;
    mailbox->own_bytes = (uint32_t)(sizeof mailbox->own.words + ids * RAIL_ID_BYTES);
    atomic_store_explicit(&mailbox->asked, ++internode->asked, memory_order_release);
    doorbell_call_engine(&internode->channel->map, internode->channel->operation.sequence);
    internode->phase = next;
    return 1;
}

static bool is_answered(const struct internode_channel *internode) {
    return atomic_load_explicit(&internode->mailbox->answered, memory_order_acquire) ==
           internode->asked;
}

static int offer_gpus(struct internode_channel *internode) {
    struct round *round = &internode->channel->round;
    int status = internode->relay.parcels ? 0 : nccl_communicators_load();
    if (status == 0)
        status = round_bind(round);
    if (status != 0)
        return MIN(status, 0);
    uint64_t hash = HASH_SEED;
    for (uint32_t index = 0; index < MIN(round->device_count, (uint32_t)MAX_RAILS); index++) {
        internode->setup.devices[index] = round->devices[index];
        hash = hash_bytes(hash, &round->devices[index]->gpu->id, sizeof(struct gpu_id));
    }
    return ask_nodes(internode, PHASE_PLANNING, round->device_count, hash, 0);
}

static int plan_rails(struct internode_channel *internode) {
    const struct notice *all = internode->mailbox->all;
    uint32_t own = internode->channel->round.device_count;
    internode->setup.rails = MIN(own, (uint32_t)MAX_RAILS);
    internode->layout = HASH_SEED;
    for (uint32_t node = 0; node < internode->placement.nodes; node++) {
        if (all[node].words[0] != own || internode->relay.parcels)
            internode->setup.rails = 1;
        internode->layout = hash_bytes(internode->layout, all[node].words, sizeof all->words) | 1;
    }
    internode->phase = PHASE_AWAITS_PACKING;
    return 1;
}

static bool is_scratch_charged(struct internode_channel *internode, const struct chunk *growing) {
    struct scratch_budget *budget = &internode->mailbox->scratch;
    uint64_t total = 0;
    for (const struct chunk *chunk = internode->chunks; chunk < internode->chunks + CHUNKS; chunk++)
        total += chunk == growing ? chunk_scratch_planned(chunk, &internode->setup)
                                  : chunk_scratch_held(chunk);
    if (scratch_budget_covers(budget, total))
        return true;
    doorbell_call_engine(&internode->channel->map, internode->channel->operation.sequence);
    return false;
}

static int pack_round(struct internode_channel *internode) {
    struct worker_channel *channel = internode->channel;
    struct chunk *chunk = &internode->chunks[internode->packed % CHUNKS];
    if (internode->phase < PHASE_AWAITS_PACKING ||
        internode->packed == MIN(channel->plan.rounds, channel->round.number + CHUNKS) ||
        !worker_channel_is_ready(channel, internode->packed))
        return 0;
    int status = round_bind(&channel->round);
    if (status == 0 && chunk_plan(chunk, &internode->setup, internode->packed)) {
        if (!is_scratch_charged(internode, chunk) || turns_hold_gpus())
            return 0;
        status = chunk_get_scratch(chunk, &internode->setup);
    }
    if (status != 0)
        return MIN(status, 0);
    exit_on_fault(chunk_enqueue(chunk, &internode->setup, ROUTE_PACK));
    exit_on_fault(chunk_record_events(chunk, false));
    internode->packed++;
    return 1;
}

/* Launches one rail at a time, since an abort cannot interrupt NCCL while it connects another rail
 * of the same group. Each rail is polled before the next, which keeps their order. */
static int launch_next_rail(struct internode_channel *internode, const struct chunk *chunk,
                            enum phase phase) {
    internode->launched = internode->phase == phase ? internode->launched : 0;
    internode->phase = phase;
    int status = chunk_enqueue_slice(chunk, &internode->setup,
                                     phase == PHASE_EXCHANGING ? ROUTE_EXCHANGE : ROUTE_SPREAD,
                                     internode->launched++, internode->communicators);
    return status < 0 ? status : 1;
}

static int end_exchange(struct internode_channel *internode) {
    turns_end(&internode->turn);
    internode->exchanged++;
    internode->phase = PHASE_AWAITS_PACKING;
    return 1;
}

static int relay_parcel(struct internode_channel *internode, enum phase phase) {
    bool has_more = exit_on_fault(host_relay_pack(&internode->relay));
    return ask_nodes(internode, phase, has_more, 0, 0);
}

/* Every node goes on for as long as any has parcels left. */
static int continue_relay(struct internode_channel *internode, const struct chunk *chunk) {
    if (internode->phase == PHASE_FINISHING)
        return exit_on_fault(chunk_has_finished(chunk)) ? end_exchange(internode) : 0;
    exit_on_fault(host_relay_unpack(&internode->relay));
    for (uint32_t node = 0; node < internode->placement.nodes; node++)
        if (internode->mailbox->all[node].words[0])
            return relay_parcel(internode, internode->phase);
    if (internode->phase == PHASE_EXCHANGING && chunk_has_spread_step(chunk, &internode->setup)) {
        exit_on_fault(chunk_enqueue(chunk, &internode->setup, ROUTE_COMBINE));
        chunk_list_messages(chunk, ROUTE_SPREAD, &internode->relay);
        return relay_parcel(internode, PHASE_SPREADING);
    }
    exit_on_fault(chunk_record_events(chunk, true));
    internode->phase = PHASE_FINISHING;
    return 1;
}

/* All nodes take their turns in the same order, so all find the same set of communicators here. */
static int begin_exchange(struct internode_channel *internode, const struct chunk *chunk) {
    struct nccl_communicators *communicators = internode->communicators;
    if (internode->relay.parcels) {
        chunk_list_messages(chunk, ROUTE_EXCHANGE, &internode->relay);
        return relay_parcel(internode, PHASE_EXCHANGING);
    }
    if (communicators->layout == internode->layout)
        return launch_next_rail(internode, chunk, PHASE_EXCHANGING);
    uint32_t ids = internode->placement.own == 0 ? internode->setup.rails : 0;
    internode->phase = PHASE_ASKED_FOR_IDS;
    int status = nccl_communicators_make_ids(&internode->mailbox->own, ids);
    return status < 0 ? status : ask_nodes(internode, PHASE_ASKED_FOR_IDS, 0, 0, ids);
}

/* Every node has answered from within this turn, so none still needs the old communicators. */
static int rebuild_communicators(struct internode_channel *internode) {
    struct nccl_communicators *communicators = internode->communicators;
    nccl_communicators_abort(communicators);
    communicators->layout = internode->layout;
    communicators->rails = internode->setup.rails;
    for (uint32_t rail = 0; rail < communicators->rails; rail++)
        communicators->devices[rail] = internode->setup.devices[rail];
    internode->phase = PHASE_BUILDING;
    int status = nccl_communicators_build(communicators, &internode->mailbox->all[0],
                                          internode->placement.nodes, internode->placement.own);
    return status < 0 ? status : 1;
}

static int settle_time(struct internode_channel *internode) {
    uint64_t latest = internode->turn.time;
    for (uint32_t node = 0; node < internode->placement.nodes; node++)
        latest = MAX(latest, internode->mailbox->all[node].words[0]);
    turns_settle(&internode->turn, latest);
    internode->phase = PHASE_AWAITS_TURN;
    return 1;
}

/* Nothing that depends on a launch may be enqueued until NCCL says that the launch was made. */
static int continue_exchange(struct internode_channel *internode, const struct chunk *chunk) {
    int is_launched = nccl_communicators_poll(internode->communicators);
    if (is_launched <= 0)
        return is_launched;
    if (internode->phase == PHASE_BUILDING)
        return launch_next_rail(internode, chunk, PHASE_EXCHANGING);
    if (internode->launched < chunk->slice_count)
        return launch_next_rail(internode, chunk, internode->phase);
    if (internode->phase == PHASE_EXCHANGING && chunk_has_spread_step(chunk, &internode->setup)) {
        exit_on_fault(chunk_enqueue(chunk, &internode->setup, ROUTE_COMBINE));
        return launch_next_rail(internode, chunk, PHASE_SPREADING);
    }
    if (internode->phase != PHASE_FINISHING) {
        exit_on_fault(chunk_record_events(chunk, true));
        internode->phase = PHASE_FINISHING;
        return 1;
    }
    if (!exit_on_fault(chunk_has_finished(chunk)))
        return 0;
    /* A kernel may also end because of an error. */
    is_launched = nccl_communicators_poll(internode->communicators);
    return is_launched <= 0 ? is_launched : end_exchange(internode);
}

static int advance_exchange(struct internode_channel *internode) {
    const struct chunk *chunk = &internode->chunks[internode->exchanged % CHUNKS];
    if (!is_answered(internode))
        return 0;
    switch (internode->phase) {
    case PHASE_UNPLANNED:
        return offer_gpus(internode);
    case PHASE_PLANNING:
        return plan_rails(internode);
    case PHASE_AWAITS_PACKING:
        if (internode->exchanged == internode->packed || !exit_on_fault(chunk_has_finished(chunk)))
            return 0;
        /* A rank that has seen a failure may have reused its input, which must then not reach other
         * nodes. The fence orders the check that packing has ended before the check for a
         * failure. */
        atomic_thread_fence(memory_order_acquire);
        if (group_page_has_failed(&internode->channel->group_page))
            return 0;
        return ask_nodes(internode, PHASE_ASKED_IF_READY, 0, 0, 0);
    case PHASE_ASKED_IF_READY:
        return ask_nodes(internode, PHASE_ASKED_FOR_TIME, turns_propose(&internode->turn), 0, 0);
    case PHASE_ASKED_FOR_TIME:
        return settle_time(internode);
    case PHASE_AWAITS_TURN:
        return turns_take(&internode->turn) ? begin_exchange(internode, chunk) : 0;
    case PHASE_ASKED_FOR_IDS:
        return rebuild_communicators(internode);
    default:
        return internode->relay.parcels ? continue_relay(internode, chunk)
                                        : continue_exchange(internode, chunk);
    }
}

static int end_delivery(struct internode_channel *internode) {
    struct worker_channel *channel = internode->channel;
    uint64_t sequence = channel->operation.sequence;
    if (!exit_on_fault(chunk_has_finished(&internode->chunks[channel->round.number % CHUNKS])))
        return 0;
    internode->is_delivering = false;
    /* Store this before any rank can see the end and leave, which makes the daemon read it. */
    if (channel->round.number + 1 == channel->plan.rounds)
        atomic_store_explicit(&internode->mailbox->finished_until, sequence + 1,
                              memory_order_release);
    worker_channel_commit(channel);
    if (channel->operation.sequence != sequence) {
        atomic_store_explicit(&internode->mailbox->ended_until, sequence + 1, memory_order_release);
        doorbell_call_engine(&channel->map, sequence);
    }
    return 1;
}

static int deliver_round(struct internode_channel *internode) {
    struct worker_channel *channel = internode->channel;
    const struct chunk *chunk = &internode->chunks[channel->round.number % CHUNKS];
    if (internode->is_delivering)
        return end_delivery(internode);
    if (channel->round.number == internode->exchanged)
        return 0;
    int status = round_bind(&channel->round);
    if (status == 0)
        status = worker_channel_claim(channel);
    if (status != 0)
        return MIN(status, 0);
    exit_on_fault(chunk_enqueue(chunk, &internode->setup, ROUTE_DELIVER));
    exit_on_fault(chunk_record_events(chunk, false));
    internode->is_delivering = true;
    return 1;
}

static int defer_failure(struct internode_channel *internode, int status) {
    internode->failure = status;
    internode->reason = error_save();
    internode->failure_due_ns =
        clock_now_ns() + (status == GRADBUS_EDEVICE ? NCCL_ERROR_DELAY_NS : 0);
    return WORKER_CHANNEL_MOVED;
}

int internode_channel_step(struct internode_channel *internode) {
    if (internode->failure) {
        error_restore(&internode->reason);
        return clock_now_ns() < internode->failure_due_ns ? WORKER_CHANNEL_AWAITS_RANKS
                                                          : internode->failure;
    }
    int packed = pack_round(internode);
    int advanced = packed < 0 ? packed : advance_exchange(internode);
    if (advanced < 0)
        return defer_failure(internode, advanced);
    int delivered = deliver_round(internode);
    if (delivered < 0)
        return delivered;
    return packed || advanced || delivered ? WORKER_CHANNEL_MOVED : WORKER_CHANNEL_AWAITS_GPU;
}

enum worker_channel_state internode_channel_shut_down(struct internode_channel *internode) {
    bool holds_turn = internode->turn.is_held;
    if (!holds_turn)
        turns_end(&internode->turn);
    if (internode->is_delivering)
        return end_delivery(internode) ? WORKER_CHANNEL_MOVED : WORKER_CHANNEL_AWAITS_GPU;
    if (!atomic_load_explicit(&internode->mailbox->is_closed, memory_order_acquire))
        return holds_turn ? WORKER_CHANNEL_AWAITS_RANKS : WORKER_CHANNEL_IDLE;
    return turns_hold_gpus() && !holds_turn ? WORKER_CHANNEL_AWAITS_RANKS : WORKER_CHANNEL_CLOSED;
}
