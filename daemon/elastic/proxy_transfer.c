#include "daemon/elastic/proxy_transfer.h"

#include "kernels/cpu/cpu.h"

#define LEAST_CHUNK_BYTES (512 * KIB)

enum { CHUNKS_PER_CREDIT = 4 };

enum leg { LEG_SCATTER, LEG_SPREAD, LEG_CREDIT, LEG_COUNT };

struct element_range {
    size_t first, count;
};

_Static_assert((int)MAX_PARTICIPANTS <= (int)WEIGHTED_SUM_MOST_SOURCES,
               "one weighted sum takes them all");

static uint64_t tag_of(const struct proxy_transfer *transfer, enum leg leg, uint64_t chunk) {
    return (transfer->work->serial * LEG_COUNT + leg) * PROXY_TRANSFER_MOST_CHUNKS +
           chunk % PROXY_TRANSFER_MOST_CHUNKS;
}

static size_t wide_size(const struct proxy_transfer *transfer) {
    return weighted_sum_element_size(transfer->weighted_sum.dtype, true);
}

static size_t piece_count(const struct proxy_transfer *transfer) {
    return round_up(divide_up(transfer->weighted_sum.count, transfer->work->nodes.count),
                    WEIGHTED_SUM_UNIT);
}

static size_t chunk_count(const struct proxy_transfer *transfer) {
    return MAX(
        round_up(divide_up(piece_count(transfer), PROXY_TRANSFER_MOST_CHUNKS), WEIGHTED_SUM_UNIT),
        LEAST_CHUNK_BYTES / wide_size(transfer));
}

static uint64_t chunks_of(const struct proxy_transfer *transfer) {
    return divide_up(piece_count(transfer), chunk_count(transfer));
}

/* The elements in one chunk of the piece that that node adds up. There may be none. */
static struct element_range range_of(const struct proxy_transfer *transfer, uint32_t node,
                                     uint64_t chunk) {
    size_t end = MIN((node + 1) * piece_count(transfer), transfer->weighted_sum.count);
    size_t first = MIN(node * piece_count(transfer) + chunk * chunk_count(transfer), end);
    return (struct element_range){first, MIN(chunk_count(transfer), end - first)};
}

static uint32_t own_node(const struct proxy_transfer *transfer) {
    uint32_t node = 0;
    while (transfer->work->nodes.numbers[node] != transfer->number)
        node++;
    return node;
}

/* Where that node's sum arrives. */
static char *arrival_address(const struct proxy_transfer *transfer, uint32_t node, uint64_t chunk) {
    return transfer->data +
           (node * piece_count(transfer) + chunk * chunk_count(transfer)) * wide_size(transfer);
}

static void receive_chunk(struct proxy_transfer *transfer, struct transport *transport,
                          uint32_t node, uint64_t chunk) {
    uint32_t number = transfer->work->nodes.numbers[node];
    struct element_range own = range_of(transfer, own_node(transfer), chunk);
    struct element_range theirs = range_of(transfer, node, chunk);
    size_t size = dtype_size(transfer->weighted_sum.dtype);
    if (own.count && node < transfer->work->nodes.sum_count)
        transport_receive(transport, number, tag_of(transfer, LEG_SCATTER, chunk),
                          arrival_address(transfer, node, chunk), own.count * wide_size(transfer),
                          NULL, &transfer->arrivals[chunk]);
    if (theirs.count)
        transport_receive(transport, number, tag_of(transfer, LEG_SPREAD, chunk),
                          transfer->weighted_sum.to + theirs.first * size, theirs.count * size,
                          NULL, &transfer->rest);
}

static void scatter(struct proxy_transfer *transfer, struct transport *transport) {
    const struct exchange_nodes *nodes = &transfer->work->nodes;
    for (uint64_t chunk = 0; transfer->sum && chunk < chunks_of(transfer); chunk++) {
        for (uint32_t step = 1; step < nodes->count; step++) {
            uint32_t node = (own_node(transfer) + step) % nodes->count;
            struct element_range theirs = range_of(transfer, node, chunk);
            if (theirs.count)
                transport_send(transport, nodes->numbers[node],
                               tag_of(transfer, LEG_SCATTER, chunk),
                               transfer->sum + theirs.first * wide_size(transfer),
                               theirs.count * wide_size(transfer), &transfer->rest);
        }
    }
    transfer->has_credit = true;
}

/* A large sum is sent only once all nodes have said that they can take it. A node that is short of
 * memory begins late, and its transport would meanwhile keep all that arrives. */
void proxy_transfer_begin(struct proxy_transfer *transfer, struct transport *transport) {
    if (transfer->work->kind != WORK_EXCHANGE)
        return;
    const struct exchange_nodes *nodes = &transfer->work->nodes;
    bool needs_credit =
        transfer->weighted_sum.count * wide_size(transfer) > CHUNKS_PER_CREDIT * LEAST_CHUNK_BYTES;
    uint64_t tag = tag_of(transfer, LEG_CREDIT, 0);
    for (uint32_t step = 1; step < nodes->count; step++) {
        uint32_t node = (own_node(transfer) + step) % nodes->count;
        for (uint64_t chunk = 0; chunk < chunks_of(transfer); chunk++)
            receive_chunk(transfer, transport, node, chunk);
        if (!needs_credit)
            continue;
        transport_receive(transport, nodes->numbers[node], tag, transfer->data, 0, NULL,
                          &transfer->credits);
        transport_send(transport, nodes->numbers[node], tag, transfer->data, 0, &transfer->rest);
    }
}

static void spread(struct proxy_transfer *transfer, struct transport *transport, uint64_t chunk) {
    const struct exchange_nodes *nodes = &transfer->work->nodes;
    uint32_t own = own_node(transfer);
    struct element_range element_range = range_of(transfer, own, chunk);
    if (!element_range.count)
        return;
    struct weighted_sum_source sources[MAX_PARTICIPANTS];
    for (uint32_t node = 0; node < nodes->sum_count; node++)
        sources[node] = (struct weighted_sum_source){
            node == own ? transfer->sum + element_range.first * wide_size(transfer)
                        : arrival_address(transfer, node, chunk),
            1, true};
    struct weighted_sum weighted_sum = transfer->weighted_sum;
    weighted_sum.sources = sources;
    weighted_sum.source_count = nodes->sum_count;
    weighted_sum.to += element_range.first * dtype_size(weighted_sum.dtype);
    weighted_sum.count = element_range.count;
    cpu_weighted_sum(cpu_selected(), &weighted_sum);
    for (uint32_t step = 1; step < nodes->count; step++)
        transport_send(transport, nodes->numbers[(own + step) % nodes->count],
                       tag_of(transfer, LEG_SPREAD, chunk), weighted_sum.to,
                       weighted_sum.count * dtype_size(weighted_sum.dtype), &transfer->rest);
}

/* A chunk at a time, so that the rounds' messages get their turns on the same connection. The
 * receiver gives credit for a few, or the transport would queue the whole state until it has memory
 * for it.
 */
static enum proxy_transfer_state step_snapshot(struct proxy_transfer *transfer,
                                               struct transport *transport) {
    uint64_t at = transfer->next * LEAST_CHUNK_BYTES;
    if (transfer->rest.pending || at >= transfer->bytes)
        return transfer->rest.pending ? PROXY_TRANSFER_WAITS : PROXY_TRANSFER_ENDED;
    uint32_t peer = transfer->work->peer;
    bool sends = transfer->work->kind == WORK_SEND;
    if (transfer->next % CHUNKS_PER_CREDIT == 0 && !transfer->has_credit) {
        uint64_t tag = tag_of(transfer, LEG_CREDIT, transfer->next);
        if (sends)
            transport_receive(transport, peer, tag, transfer->data, 0, NULL, &transfer->rest);
        else
            transport_send(transport, peer, tag, transfer->data, 0, &transfer->rest);
        transfer->has_credit = true;
        return PROXY_TRANSFER_MOVED;
    }
    uint64_t tag = tag_of(transfer, LEG_SCATTER, transfer->next++);
    size_t bytes = MIN(LEAST_CHUNK_BYTES, transfer->bytes - at);
    transfer->has_credit = false;
    if (sends)
        transport_send(transport, peer, tag, transfer->data + at, bytes, &transfer->rest);
    else
        transport_receive(transport, peer, tag, transfer->data + at, bytes, NULL, &transfer->rest);
    return PROXY_TRANSFER_MOVED;
}

enum proxy_transfer_state proxy_transfer_step(struct proxy_transfer *transfer,
                                              struct transport *transport) {
    if (transfer->work->kind != WORK_EXCHANGE)
        return step_snapshot(transfer, transport);
    if (transfer->credits.pending)
        return PROXY_TRANSFER_WAITS;
    if (!transfer->has_credit) {
        scatter(transfer, transport);
        return PROXY_TRANSFER_MOVED;
    }
    if (transfer->next == chunks_of(transfer))
        return transfer->rest.pending ? PROXY_TRANSFER_WAITS : PROXY_TRANSFER_ENDED;
    if (transfer->arrivals[transfer->next].pending)
        return PROXY_TRANSFER_WAITS;
    spread(transfer, transport, transfer->next++);
    return PROXY_TRANSFER_MOVED;
}
