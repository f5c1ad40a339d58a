#include "daemon/elastic/round_coordinator/attempt.h"

#include <stdlib.h>

#include "daemon/elastic/receipt.h"
#include "daemon/elastic/round_coordinator/closing.h"
#include "daemon/elastic/round_coordinator/model_history.h"

void attempt_abandon(struct round_coordinator *coordinator) {
    memset(&coordinator->attempt, 0, sizeof coordinator->attempt);
    FOR_EACH_NODE_RECORD (record, coordinator) {
        record->takes_part = false;
        free(record->part);
        record->part = NULL;
    }
}

static bool is_needed(const struct node_record *record) {
    return record->node_status.holders || node_record_has_gradients(record);
}

/* A node whose members are all still seeking the model is not waited for. */
static bool is_chosen(const struct node_record *record) {
    return is_needed(record) || (record->node_status.seekers && record->address);
}

void attempt_begin(struct round_coordinator *coordinator) {
    if (coordinator->attempt.ballot || coordinator->closed_through == coordinator->head.round ||
        !closing_has_current_nodes(coordinator))
        return;
    uint32_t size = 0;
    bool is_linked = true;
    FOR_EACH_NODE_RECORD (record, coordinator) {
        if (!is_chosen(record))
            continue;
        if (record->node_status.ceiling <= coordinator->head.round)
            return;
        size++;
        is_linked &= record->address != NULL;
    }
    if (!size || (size > 1 && !is_linked))
        return;
    coordinator->attempt.ballot = ++coordinator->last_ballot;
    coordinator->attempt.stamp = round_coordinator_new_id(coordinator);
    coordinator->attempt.node_count = size;
    FOR_EACH_NODE_RECORD (record, coordinator)
        record->takes_part = is_chosen(record);
}

void attempt_receive_sum(struct round_coordinator *coordinator, struct node_record *record,
                         const struct summed_message *message, size_t bytes) {
    if (!message_ends_with(&message->head, bytes, &message->receipt) || !record->takes_part ||
        message->ballot != coordinator->attempt.ballot || record->part)
        return;
    record->part = receipt_copy(&message->receipt);
    if (!record->part)
        attempt_abandon(coordinator);
}

static const gradbus_share *first_counted(const struct receipt *part) {
    for (uint32_t index = 0; index < part->share_count; index++)
        if (part->shares[index].gradients)
            return &part->shares[index];
    return NULL;
}

static int compare_nodes(const void *a, const void *b) {
    const gradbus_share *x = first_counted((*(const struct node_record *const *)a)->part);
    const gradbus_share *y = first_counted((*(const struct node_record *const *)b)->part);
    return x && y ? share_order(x, y) : !x - !y;
}

static int compare_shares(const void *a, const void *b) {
    return share_order(a, b);
}

static gradbus_outcome decide_outcome(const struct round_coordinator *coordinator,
                                      const struct receipt *receipt) {
    if (!receipt->gradients)
        return receipt->rejected ? GRADBUS_VOID_REJECTED : GRADBUS_VOID_LOST;
    if (coordinator->clocks->has_expired &&
        receipt->gradients < coordinator->terms.min_contributions)
        return GRADBUS_VOID_TOO_FEW;
    return GRADBUS_VALID;
}

static struct position make_next_position(const struct round_coordinator *coordinator,
                                          bool is_valid) {
    struct position next = coordinator->head;
    next.round++;
    next.version += is_valid;
    next.stamp = coordinator->attempt.stamp;
    if (!coordinator->may_extend_branch) {
        memmove(next.branches + 1, next.branches, sizeof next.branches - sizeof *next.branches);
        next.branches[0] = (struct branch){next.stamp, coordinator->head.version};
    }
    return next;
}

static void write_order(const struct round_coordinator *coordinator,
                        struct node_record *const *nodes, size_t capacity,
                        struct exchange_message *order) {
    struct receipt *receipt = &order->receipt;
    order->ballot = coordinator->attempt.ballot;
    order->nodes.count = coordinator->attempt.node_count;
    for (uint32_t node = 0; node < order->nodes.count; node++) {
        const struct receipt *part = nodes[node]->part;
        order->nodes.numbers[node] = (uint16_t)nodes[node]->number;
        order->nodes.sum_count += first_counted(part) != NULL;
        receipt->members += part->members;
        for (uint32_t index = 0; index < part->share_count; index++)
            receipt_add(receipt, capacity, &part->shares[index]);
    }
    qsort(receipt->shares, receipt->share_count, sizeof *receipt->shares, compare_shares);
    receipt->outcome = decide_outcome(coordinator, receipt);
    receipt->position = make_next_position(coordinator, receipt->outcome == GRADBUS_VALID);
    order->head = (struct message){MESSAGE_EXCHANGE, receipt->share_count};
}

static void order_exchange(struct round_coordinator *coordinator) {
    struct node_record *nodes[MAX_PARTICIPANTS];
    size_t size = 0;
    size_t shares = 0;
    FOR_EACH_NODE_RECORD (record, coordinator) {
        if (!record->takes_part)
            continue;
        if (!record->part)
            return;
        nodes[size++] = record;
        shares = MIN(shares + record->part->share_count, MAX_MEMBERS);
    }
    size_t bytes = offsetof(struct exchange_message, receipt) + receipt_bytes(shares);
    struct exchange_message *order = calloc(1, bytes);
    if (!order) {
        attempt_abandon(coordinator);
        return;
    }
    qsort(nodes, size, sizeof(struct node_record *), compare_nodes);
    write_order(coordinator, nodes, shares, order);
    coordinator->attempt.result = order->receipt.position;
    coordinator->may_extend_branch = false;
    for (size_t node = 0; node < size; node++)
        round_coordinator_send(coordinator, nodes[node], &order->head, bytes);
    free(order);
}

static void commit(struct round_coordinator *coordinator) {
    FOR_EACH_NODE_RECORD (record, coordinator)
        if (record->takes_part && record->node_status.held.stamp != coordinator->attempt.stamp)
            return;
    /* A node that has returned during the attempt would lose its gradients, and need a snapshot. */
    FOR_EACH_NODE_RECORD (record, coordinator) {
        if (!record->takes_part && is_needed(record) &&
            node_record_is_current(coordinator, record)) {
            attempt_abandon(coordinator);
            return;
        }
    }
    if (attempt_is_exchanging(coordinator) &&
        coordinator->attempt.result.version != coordinator->head.version) {
        coordinator->failures = 0;
        FOR_EACH_NODE_RECORD (record, coordinator)
            record->has_exchanged |= record->takes_part;
    }
    model_history_record(coordinator, coordinator->attempt.result);
    coordinator->may_extend_branch = true;
    memmove(coordinator->clocks, coordinator->clocks + 1,
            sizeof coordinator->clocks - sizeof *coordinator->clocks);
    coordinator->clocks[ROUND_WINDOW - 1] = (struct round_clock){0};

    attempt_abandon(coordinator);
}

void attempt_conclude(struct round_coordinator *coordinator) {
    if (coordinator->attempt.result.stamp)
        commit(coordinator);
    else if (coordinator->attempt.ballot)
        order_exchange(coordinator);
}
