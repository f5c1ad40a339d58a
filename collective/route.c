#include "collective/route.h"

/* What a node would send in all, up to which one exchange is quicker than two smaller ones. */
#define DIRECT_BYTES (64 * KIB)
enum { PIECE_UNIT = 64, AREA_UNIT_BYTES = 256 };

struct element_range {
    uint64_t offset, length;
};

static bool is_sliced(const struct route *route) {
    return shapes[route->call.kind].layout[SEND] == LAYOUT_SLICED;
}

/* An 8-bit float's partial would saturate and an integer's would wrap, and nothing would show it.
 */
bool route_has_wide_partials(const struct descriptor *call, bool is_wide) {
    if (!shapes[call->kind].reduces)
        return false;
    if (dtype_is_integer(call->dtype))
        return call->op == GRADBUS_AVG;
    return dtype_is_f8(call->dtype) || (is_wide && dtype_is_narrow_float(call->dtype));
}

void route_init(struct route *route, const struct placement *placement,
                const struct descriptor *call, uint64_t bytes, bool is_wide) {
    uint32_t size = (uint32_t)dtype_size(call->dtype);
    *route = (struct route){
        placement, *call, dtype_count(call->dtype, bytes), size,
        route_has_wide_partials(call, is_wide) ? (uint32_t)dtype_wide_size(call->dtype) : size};
    uint64_t nodes = placement->nodes;
    uint64_t local_ranks = placement_count(placement, placement->own);
    uint64_t packed = route->count * route->packed_size;
    uint64_t outbox = placement->ranks * packed;
    uint64_t inbox = nodes * local_ranks * packed;
    if (is_sliced(route)) {
        /* Between two nodes, going directly sends no more. */
        if (nodes > 2 &&
            (nodes - 1) * packed >
                (packed <= ROUTE_MESSAGE_COST_BYTES ? ROUTE_MOST_DIRECT_BYTES : DIRECT_BYTES))
            route->piece_count = round_up(divide_up(route->count, nodes), PIECE_UNIT);
        outbox = packed;
        inbox = nodes * (route->piece_count ? route->piece_count * route->packed_size : packed);
    } else if (call->kind == KIND_ALLTOALL) {
        inbox = outbox *= local_ranks;
    } else if (call->kind != KIND_REDUCE_SCATTER) {
        inbox = 0;
    }
    route->inbox = round_up(outbox, AREA_UNIT_BYTES);
    route->spread = route->inbox + round_up(inbox, AREA_UNIT_BYTES);
    route->scratch_bytes = route->spread + (route->piece_count ? bytes : 0);
}

void route_use_outbox(struct route *route, char *outbox) {
    route->outbox = outbox;
    route->scratch_bytes = route->spread - route->inbox;
    route->inbox = 0;
}

static char *outbox_of(const struct route *route) {
    return route->outbox ? route->outbox : route->scratch;
}

static bool node_uses(const struct route *route, enum side side, uint32_t node) {
    return !shapes[route->call.kind].root_only[side] ||
           route->placement->node_of[route->call.root] == node;
}

/* The last nodes' pieces may be short, or empty. */
static struct element_range piece_of(const struct route *route, uint32_t node) {
    if (!route->piece_count)
        return (struct element_range){0, route->count};
    uint64_t start = MIN(node * route->piece_count, route->count);
    return (struct element_range){start, MIN(route->piece_count, route->count - start)};
}

/* The part of `from`'s outbox that goes to `to` in the first exchange. */
static struct element_range outbox_part(const struct route *route, uint32_t from, uint32_t to) {
    const struct placement *placement = route->placement;
    bool is_wanted =
        node_uses(route, SEND, from) && (route->piece_count || node_uses(route, RECV, to));
    if (!is_wanted)
        return (struct element_range){0};
    if (is_sliced(route))
        return piece_of(route, to);
    uint32_t owner = shapes[route->call.kind].layout[SEND] == LAYOUT_OWN_CELL ? from : to;
    uint64_t count =
        route->count * (route->call.kind == KIND_ALLTOALL ? placement_count(placement, from) : 1);
    return (struct element_range){placement->first[owner] * count,
                                  placement_count(placement, owner) * count};
}

/* Where that node's data for this one is after the exchange. What is only copied goes to the same
 * place in the outbox that it came from. */
static char *arrival(const struct route *route, uint32_t from) {
    const struct placement *placement = route->placement;
    struct element_range part = outbox_part(route, from, placement->own);
    uint64_t offset = part.offset * route->packed_size;
    if (from != placement->own && shapes[route->call.kind].reduces)
        offset = route->inbox + from * part.length * route->packed_size;
    else if (from != placement->own && route->call.kind == KIND_ALLTOALL)
        offset = route->inbox + (uint64_t)placement->first[from] *
                                    placement_count(placement, placement->own) * route->count *
                                    route->size;
    return (from == placement->own ? outbox_of(route) : route->scratch) + offset;
}

/* In elements. */
static uint64_t contribution_count(const struct route *route, uint64_t local_ranks) {
    if (is_sliced(route))
        return route->count;
    if (shapes[route->call.kind].layout[SEND] == LAYOUT_OWN_CELL)
        return route->count * local_ranks;
    return route->count * route->placement->ranks *
           (route->call.kind == KIND_ALLTOALL ? local_ranks : 1);
}

struct contribution route_contribution(const struct route *route, uint32_t node) {
    if (!node_uses(route, SEND, node))
        return (struct contribution){0};
    bool is_own_cell = shapes[route->call.kind].layout[SEND] == LAYOUT_OWN_CELL;
    return (struct contribution){
        is_own_cell ? route->placement->first[node] * route->count * route->packed_size : 0,
        contribution_count(route, placement_count(route->placement, node)) * route->packed_size};
}

uint64_t route_largest_contribution(const struct route *route) {
    return contribution_count(route, route->placement->most_local) * route->packed_size;
}

void route_take_contribution(const struct route *route, uint32_t node, const char *data) {
    struct element_range part = outbox_part(route, node, route->placement->own);
    if (part.length)
        memcpy(arrival(route, node),
               data + (part.offset * route->packed_size - route_contribution(route, node).offset),
               part.length * route->packed_size);
}

static struct task copy_task(const struct route *route, struct carrier *carrier, const char *from) {
    carrier->sources[0] = from;
    return (struct task){
        carrier->sources, carrier->destinations, route->count, 1, 0, route->call.dtype, TASK_COPY};
}

/* A narrow partial of an average is made smaller before it is rounded, lest it overflow. */
static bool divides_early(const struct descriptor *call, bool has_wide_partials) {
    double factor = shape_factor(call);
    return dtype_is_narrow_float(call->dtype) && !has_wide_partials && factor > -1 && factor < 1;
}

/* Makes the operation's task the first or the second of its two reductions. */
static struct task split_task(struct task task, const struct descriptor *call, uint32_t ranks,
                              bool has_wide_partials, bool is_first) {
    task.divisor = ranks;
    if (task.op == GRADBUS_AVG && divides_early(call, has_wide_partials) != is_first)
        task.op = GRADBUS_SUM;
    if (has_wide_partials)
        task.conversion = is_first ? TASK_TO_WIDE : TASK_FROM_WIDE;
    return task;
}

static struct task reduce_task(const struct route *route, struct carrier *carrier, bool is_first) {
    return split_task(
        shape_task(&route->call, route->count, carrier->sources, carrier->destinations),
        &route->call, route->placement->ranks, route->packed_size != route->size, is_first);
}

struct task route_packing_task(const struct descriptor *call, uint32_t ranks, uint64_t count,
                               const char *const *sources, char *const *destinations) {
    return split_task(shape_task(call, count, sources, destinations), call, ranks, false, true);
}

static void run_into(struct carrier *carrier, struct task task, char *to) {
    carrier->destinations[0] = to;
    task.destination_count = 1;
    if (task.count)
        carrier->run(carrier, &task);
}

static void pack_cell(const struct route *route, struct carrier *carrier, uint32_t cell,
                      uint64_t position) {
    const struct placement *placement = route->placement;
    uint32_t local_ranks = placement_count(placement, placement->own);
    uint64_t bytes = route->count * route->packed_size;
    if (shapes[route->call.kind].reduces) {
        struct task task = reduce_task(route, carrier, true);
        for (; task.source_count < local_ranks; task.source_count++)
            carrier->sources[task.source_count] =
                carrier->locate(carrier, SEND, task.source_count, cell);
        shape_weigh(&task, carrier->local_ranks, carrier->weights);
        run_into(carrier, task, route->scratch + position * bytes);
        return;
    }
    bool is_own_cell = shapes[route->call.kind].layout[SEND] == LAYOUT_OWN_CELL;
    for (uint32_t local_rank = 0; local_rank < local_ranks; local_rank++) {
        uint32_t rank = placement_rank(placement, placement->own, local_rank);
        if (!shape_uses(&route->call, SEND, rank) || (is_own_cell && rank != cell))
            continue;
        uint64_t index =
            route->call.kind == KIND_ALLTOALL ? position * local_ranks + local_rank : position;
        run_into(carrier,
                 copy_task(route, carrier, carrier->locate(carrier, SEND, local_rank, cell)),
                 route->scratch + index * bytes);
    }
}

static void pack(const struct route *route, struct carrier *carrier) {
    if (is_sliced(route)) {
        pack_cell(route, carrier, 0, 0);
        return;
    }
    for (uint32_t position = 0; position < route->placement->ranks; position++)
        pack_cell(route, carrier, route->placement->by_node[position], position);
}

void route_post_receives(const struct route *route, struct carrier *carrier) {
    FOR_EACH_OTHER_NODE (node, route->placement)
        carrier->receive(carrier, node, arrival(route, node),
                         outbox_part(route, node, route->placement->own).length *
                             route->packed_size);
}

void route_post_sends(const struct route *route, struct carrier *carrier) {
    FOR_EACH_OTHER_NODE (node, route->placement) {
        struct element_range part = outbox_part(route, route->placement->own, node);
        carrier->send(carrier, node, outbox_of(route) + part.offset * route->packed_size,
                      part.length * route->packed_size);
    }
}

static void exchange(const struct route *route, struct carrier *carrier) {
    route_post_receives(route, carrier);
    route_post_sends(route, carrier);
}

/* Combines what every node sent for this one, from that element on. */
static struct task combination(const struct route *route, struct carrier *carrier, uint64_t start) {
    struct task task = reduce_task(route, carrier, false);
    for (; task.source_count < route->placement->nodes; task.source_count++)
        carrier->sources[task.source_count] =
            arrival(route, task.source_count) + start * route->packed_size;
    return task;
}

/* A broadcast's pieces stay in the outbox, and so do those that are delivered there. */
static char *spread_area(const struct route *route) {
    return shapes[route->call.kind].reduces && !route->outbox ? route->scratch + route->spread
                                                              : outbox_of(route);
}

static void combine(const struct route *route, struct carrier *carrier) {
    struct element_range piece = piece_of(route, route->placement->own);
    struct task task = combination(route, carrier, 0);
    task.count = piece.length;
    run_into(carrier, task, spread_area(route) + piece.offset * route->size);
}

static bool needs_pieces(const struct route *route, uint32_t node) {
    return route->call.kind == KIND_BROADCAST ? !node_uses(route, SEND, node)
                                              : node_uses(route, RECV, node);
}

static void spread(const struct route *route, struct carrier *carrier) {
    const struct placement *placement = route->placement;
    struct element_range own = piece_of(route, placement->own);
    FOR_EACH_OTHER_NODE (node, placement) {
        struct element_range piece = piece_of(route, node);
        if (piece.length && needs_pieces(route, placement->own))
            carrier->receive(carrier, node, spread_area(route) + piece.offset * route->size,
                             piece.length * route->size);
    }
    FOR_EACH_OTHER_NODE (node, placement)
        if (own.length && needs_pieces(route, node))
            carrier->send(carrier, node, spread_area(route) + own.offset * route->size,
                          own.length * route->size);
}

static void deliver_to_all(const struct route *route, struct carrier *carrier, struct task task,
                           uint32_t cell) {
    const struct placement *placement = route->placement;
    if (route->outbox) {
        run_into(carrier, task, route->outbox);
        return;
    }
    for (uint32_t local_rank = 0; local_rank < placement_count(placement, placement->own);
         local_rank++)
        if (shape_uses(&route->call, RECV, placement_rank(placement, placement->own, local_rank)))
            carrier->destinations[task.destination_count++] =
                carrier->locate(carrier, RECV, local_rank, cell);
    if (task.destination_count)
        carrier->run(carrier, &task);
}

static void deliver_to_local_rank(const struct route *route, struct carrier *carrier,
                                  uint32_t local_rank) {
    const struct placement *placement = route->placement;
    uint32_t rank = placement_rank(placement, placement->own, local_rank);
    uint64_t bytes = route->count * route->size;
    if (route->call.kind != KIND_ALLTOALL) {
        uint32_t root_node = placement->node_of[route->call.root];
        run_into(carrier,
                 shapes[route->call.kind].reduces
                     ? combination(route, carrier, local_rank * route->count)
                     : copy_task(route, carrier, arrival(route, root_node) + local_rank * bytes),
                 carrier->locate(carrier, RECV, local_rank, rank));
        return;
    }
    for (uint32_t node = 0; node < placement->nodes; node++) {
        uint32_t senders = placement_count(placement, node);
        const char *from = arrival(route, node) + (uint64_t)local_rank * senders * bytes;
        for (uint32_t sender = 0; sender < senders; sender++, from += bytes)
            run_into(carrier, copy_task(route, carrier, from),
                     carrier->locate(carrier, RECV, local_rank,
                                     placement_rank(placement, node, sender)));
    }
}

static void deliver(const struct route *route, struct carrier *carrier) {
    const struct placement *placement = route->placement;
    const struct shape *shape = &shapes[route->call.kind];
    if (is_sliced(route)) {
        deliver_to_all(route, carrier,
                       shape->reduces && !route->piece_count
                           ? combination(route, carrier, 0)
                           : copy_task(route, carrier, spread_area(route)),
                       0);
    } else if (shape->layout[SEND] == LAYOUT_OWN_CELL) {
        for (uint64_t position = 0; position < placement->ranks; position++)
            deliver_to_all(
                route, carrier,
                copy_task(route, carrier, route->scratch + position * route->count * route->size),
                placement->by_node[position]);
    } else {
        for (uint32_t local_rank = 0; local_rank < placement_count(placement, placement->own);
             local_rank++)
            deliver_to_local_rank(route, carrier, local_rank);
    }
}

void route_take(const struct route *route, enum route_step step, struct carrier *carrier) {
    if (step == ROUTE_PACK)
        pack(route, carrier);
    else if (step == ROUTE_EXCHANGE)
        exchange(route, carrier);
    else if (step == ROUTE_DELIVER)
        deliver(route, carrier);
    else if (route->piece_count && step == ROUTE_SPREAD)
        spread(route, carrier);
    else if (route->piece_count && shapes[route->call.kind].reduces)
        combine(route, carrier);
}

void route_deliver_outbox(const struct route *route, struct carrier *carrier) {
    struct task task = reduce_task(route, carrier, false);
    carrier->sources[task.source_count++] = route->scratch;
    deliver_to_all(route, carrier, task, 0);
}
