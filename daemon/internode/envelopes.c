#include "daemon/internode/envelopes.h"

#include <stdlib.h>
#include <string.h>

#include "base/error.h"

static size_t padded_size(size_t bytes) {
    return sizeof(struct envelope) + round_up(bytes, sizeof(uint64_t));
}

int envelopes_init(struct envelopes *envelopes, const struct placement *placement,
                   size_t most_bytes) {
    size_t stride = padded_size(most_bytes);
    *envelopes = (struct envelopes){placement, stride, malloc(placement->nodes * stride),
                                    calloc(placement->nodes, sizeof(struct envelope *))};
    if (!envelopes->memory || !envelopes->by_distance)
        return ERROR_NO_MEMORY();
    envelopes->by_distance[0] = (struct envelope *)envelopes->memory;
    return 0;
}

void envelopes_deinit(struct envelopes *envelopes) {
    free(envelopes->memory);
    free(envelopes->by_distance);
}

/* The size of the first `count` together. */
static size_t bytes_of(const struct envelopes *envelopes, uint32_t count) {
    const struct envelope *last = envelopes->by_distance[count - 1];
    return (size_t)((const char *)last - envelopes->memory) + padded_size(last->bytes);
}

static uint32_t count_in_step(const struct envelopes *envelopes) {
    return MIN(envelopes->held, envelopes->placement->nodes - envelopes->held);
}

/* No distance comes twice, so one tag serves all steps. */
static void begin_step(struct envelopes *envelopes, struct transport *transport) {
    uint32_t own = envelopes->placement->own, nodes = envelopes->placement->nodes;
    uint32_t held = envelopes->held, count = count_in_step(envelopes);
    transport_send(transport, (own + nodes - held) % nodes, envelopes->tag, envelopes->memory,
                   bytes_of(envelopes, count), &envelopes->batch);
    transport_receive(transport, (own + held) % nodes, envelopes->tag,
                      envelopes->memory + bytes_of(envelopes, held), count * envelopes->stride,
                      &envelopes->received, &envelopes->batch);
}

void envelopes_send(struct envelopes *envelopes, struct transport *transport, uint64_t tag) {
    struct envelope *own = envelopes->by_distance[0];
    memset(own->data + own->bytes, 0, padded_size(own->bytes) - sizeof *own - own->bytes);
    envelopes->held = 1;
    envelopes->tag = tag;
    begin_step(envelopes, transport);
}

static bool take_message(struct envelopes *envelopes) {
    size_t left = envelopes->received;
    for (uint32_t count = count_in_step(envelopes); count--;) {
        struct envelope *envelope =
            (struct envelope *)(envelopes->memory + bytes_of(envelopes, envelopes->held));
        if (left < sizeof *envelope || envelope->bytes > envelopes->stride - sizeof *envelope ||
            padded_size(envelope->bytes) > left)
            return false;
        envelopes->by_distance[envelopes->held++] = envelope;
        left -= padded_size(envelope->bytes);
    }
    return left == 0;
}

enum envelopes_state envelopes_advance(struct envelopes *envelopes, struct transport *transport) {
    if (envelopes->batch.pending)
        return ENVELOPES_WAIT;
    if (!take_message(envelopes))
        return ENVELOPES_GARBLED;
    if (envelopes->held == envelopes->placement->nodes)
        return ENVELOPES_ARRIVED;
    begin_step(envelopes, transport);
    return ENVELOPES_MOVED;
}
