#include "daemon/internode/pipeline.h"

#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "collective/assist.h"
#include "daemon/memory/headroom.h"
#include "kernels/cpu/cpu.h"
#include "shm/doorbell.h"

struct host_carrier {
    struct carrier carrier;
    struct pipeline *pipeline;
    struct pipeline_slot *slot;
    struct transport *transport;
};

static struct host_carrier *host_of(struct carrier *carrier) {
    return CONTAINER_OF(carrier, struct host_carrier, carrier);
}

static void run(struct carrier *carrier, const struct task *task) {
    uint64_t began = clock_ticks();
    cpu_run(task);
    host_of(carrier)->pipeline->work_ticks += clock_ticks() - began;
}

static uint64_t tag_of(const struct host_carrier *host) {
    return leg_tag(host->pipeline->operation,
                   host->slot->next == ROUTE_SPREAD ? LEG_SPREAD : LEG_EXCHANGE, host->slot->round);
}

/* Empty messages go too. They keep a node that only sends from running ahead without bound. */
static void send(struct carrier *carrier, uint32_t node, const char *data, uint64_t bytes) {
    const struct host_carrier *host = host_of(carrier);
    transport_send(host->transport, node, tag_of(host), data, bytes, &host->slot->batch);
}

static void receive(struct carrier *carrier, uint32_t node, char *data, uint64_t bytes) {
    const struct host_carrier *host = host_of(carrier);
    transport_receive(host->transport, node, tag_of(host), data, bytes, NULL, &host->slot->batch);
}

static char *locate(struct carrier *carrier, enum side side, uint32_t local_rank, uint32_t cell) {
    const struct host_carrier *host = host_of(carrier);
    const struct operation *operation = host->pipeline->operation;
    const struct cut *cut = &host->pipeline->cut;
    if (side_is_staged(&operation->descriptors[local_rank], side))
        return channel_network_staging(operation->map, local_rank) +
               cut_staged_offset(cut, cell, host->slot->round);
    return operation->buffers[side][local_rank] + cut_offset(cut, side, cell, host->slot->round);
}

static struct host_carrier carrier_for(struct pipeline *pipeline, struct pipeline_slot *slot,
                                       struct transport *transport) {
    const struct operation *operation = pipeline->operation;
    return (struct host_carrier){{run, send, receive, locate, pipeline->sources,
                                  operation->destinations, operation->weights,
                                  operation->descriptors},
                                 pipeline,
                                 slot,
                                 transport};
}

static void take_step(struct pipeline *pipeline, struct pipeline_slot *slot,
                      struct transport *transport) {
    struct host_carrier host = carrier_for(pipeline, slot, transport);
    route_take(&slot->route, slot->next, &host.carrier);
}

static struct pipeline_slot *slot_of(struct pipeline *pipeline, uint64_t round) {
    return &pipeline->slots[round % NETWORK_SLOTS];
}

void pipeline_deinit(struct pipeline *pipeline) {
    for (size_t index = 0; index < NETWORK_SLOTS; index++)
        free(pipeline->slots[index].scratch);
    free(pipeline->sources);
}

void pipeline_begin(struct pipeline *pipeline) {
    cut_for_network(&pipeline->cut, pipeline->operation->descriptors, pipeline->placement->ranks);
    pipeline->opened = pipeline->packed = pipeline->delivered = 0;
}

static bool have_ranks_prepared(const struct pipeline *pipeline, uint64_t rounds) {
    const struct operation *operation = pipeline->operation;
    if (pipeline->is_assisted)
        return assist_rounds(operation->map, operation->sequence).packed >= rounds;
    for (uint32_t local_rank = 0; local_rank < operation->ranks; local_rank++)
        if ((operation->descriptors[local_rank].flags & DESCRIPTOR_STAGED) &&
            atomic_load_explicit(&operation_entry(operation, local_rank)->staged_rounds,
                                 memory_order_acquire) < rounds)
            return false;
    return true;
}

/* Returns 1 once the slot has scratch for its route, and 0 until that has been charged. */
static int get_scratch(struct pipeline *pipeline, struct pipeline_slot *slot,
                       struct transport *transport) {
    if (slot->scratch_bytes >= slot->route.scratch_bytes)
        return 1;
    uint64_t bytes = round_up(slot->route.scratch_bytes, NETWORK_SLOT_BYTES);
    uint64_t total = bytes - slot->scratch_bytes;
    for (size_t index = 0; index < NETWORK_SLOTS; index++)
        total += pipeline->slots[index].scratch_bytes;
    if (!scratch_budget_covers(&pipeline->budget, total))
        return 0;
    transport_unregister(transport, slot->scratch);
    free(slot->scratch);
    int status = headroom_claim(bytes);
    slot->scratch = status == 0 ? aligned_alloc(4 * KIB, bytes) : NULL;
    slot->scratch_bytes = slot->scratch ? bytes : 0;
    if (slot->scratch) {
        explicit_bzero(slot->scratch, bytes); /* so that it has its pages */
        transport_register(transport, slot->scratch, bytes);
    }
    if (status == 0)
        headroom_settle(bytes);
    if (status < 0)
        return ERROR(status, "the daemon cannot get scratch: %s", error_text());
    return slot->scratch ? 1 : ERROR(GRADBUS_ENOMEM, "the daemon is out of memory");
}

static void use_outbox(struct pipeline *pipeline, struct route *route,
                       struct transport *transport) {
    char *outbox = channel_network_outbox(pipeline->operation->map);
    if (!pipeline->has_registered_outbox)
        transport_register(transport, outbox, (size_t)NETWORK_SLOTS * NETWORK_SLOT_BYTES);
    pipeline->has_registered_outbox = true;
    route_use_outbox(route, outbox + cut_staged_offset(&pipeline->cut, 0, pipeline->opened));
}

/* Gives the next round its slot. Returns 1 if it has, and 0 if it cannot yet. */
static int open_round(struct pipeline *pipeline, struct transport *transport) {
    uint64_t round = pipeline->opened;
    if (round == MIN(pipeline->cut.rounds, pipeline->delivered + NETWORK_SLOTS))
        return 0;
    struct pipeline_slot *slot = slot_of(pipeline, round);
    route_init(&slot->route, pipeline->placement, pipeline->operation->descriptors,
               cut_round_bytes(&pipeline->cut, round), pipeline->is_wide);
    if (pipeline->is_assisted)
        use_outbox(pipeline, &slot->route, transport);
    int has_scratch = get_scratch(pipeline, slot, transport);
    if (has_scratch <= 0)
        return has_scratch;
    slot->route.scratch = slot->scratch;
    slot->round = round;
    slot->next = ROUTE_PACK;
    pipeline->opened++;
    return 1;
}

static bool pack_round(struct pipeline *pipeline) {
    if (pipeline->packed == pipeline->opened ||
        !have_ranks_prepared(pipeline, pipeline->packed + 1))
        return false;
    struct pipeline_slot *slot = slot_of(pipeline, pipeline->packed);
    if (!pipeline->is_assisted)
        take_step(pipeline, slot, NULL);
    /* A rank that has seen a failure may have reused its input. That must not reach other nodes. */
    atomic_thread_fence(memory_order_acquire);
    if (group_page_has_failed(pipeline->operation->map->group_page))
        return false;
    slot->next = ROUTE_COMBINE;
    pipeline->packed++;
    return true;
}

int pipeline_pack_only_round(struct pipeline *pipeline, struct transport *transport) {
    int status = open_round(pipeline, transport);
    return status < 0 ? status : pack_round(pipeline);
}

bool pipeline_commit(struct pipeline *pipeline, struct pipeline_slot *slot) {
    const struct operation *operation = pipeline->operation;
    if (!operation_claim(operation, 0, pipeline->delivered))
        return false;
    if (slot)
        take_step(pipeline, slot, NULL);
    /* Before any rank can see the end and leave, which makes the loop read it. */
    bool is_last = pipeline->delivered + 1 == pipeline->cut.rounds;
    if (is_last)
        atomic_store_explicit(&pipeline->finished_until, operation->sequence + 1,
                              memory_order_release);
    if (!operation_commit(operation, 0, pipeline->delivered))
        return false;
    pipeline->delivered++;
    if ((is_last || pipeline->is_assisted || (operation_flags(operation) & DESCRIPTOR_STAGED)) &&
        doorbell_has_listeners(operation->map, operation->sequence))
        doorbell_ring(operation->map, operation->sequence);
    return true;
}

static bool advance_slot(struct pipeline *pipeline, struct pipeline_slot *slot,
                         struct transport *transport) {
    bool has_moved = false;
    for (; slot->next < ROUTE_DELIVER && !slot->batch.pending; slot->next++) {
        take_step(pipeline, slot, transport);
        has_moved = true;
    }
    if (slot->next == ROUTE_DELIVER && !slot->batch.pending && slot->round == pipeline->delivered)
        has_moved |= pipeline_commit(pipeline, slot);
    return has_moved;
}

int pipeline_advance(struct pipeline *pipeline, struct transport *transport) {
    bool has_moved = false;
    for (uint64_t round = pipeline->delivered; round < pipeline->packed; round++)
        has_moved |= advance_slot(pipeline, slot_of(pipeline, round), transport);
    /* As early as can be, since a message that comes before its receive costs one more copy. */
    int opened;
    while ((opened = open_round(pipeline, transport)) > 0) {
        struct host_carrier host =
            carrier_for(pipeline, slot_of(pipeline, pipeline->opened - 1), transport);
        route_post_receives(&host.slot->route, &host.carrier);
        has_moved = true;
    }
    if (opened < 0 || !pack_round(pipeline))
        return opened < 0 ? opened : has_moved;
    struct host_carrier host =
        carrier_for(pipeline, slot_of(pipeline, pipeline->packed - 1), transport);
    route_post_sends(&host.slot->route, &host.carrier);
    return 1;
}
