#include "daemon/elastic/participant/summing.h"

#include <stdlib.h>

#include "daemon/elastic/participant/results.h"
#include "daemon/elastic/participant/slots.h"
#include "daemon/elastic/receipt.h"
#include "kernels/weighted_sum.h"

void summing_abandon(struct participant *participant) {
    results_take_back(participant, &participant->attempt.result);
    free(participant->attempt.receipt);
    participant->attempt = (struct attempt){0};
}

void summing_trim(struct participant *participant) {
    replica_set_deinit(participant, &participant->sum);
    participant->sum.filled = 0;
    round_buffer_drop(participant, &participant->scratch);
}

/* Room for each node's version of one piece. Pieces are rounded up. */
uint64_t summing_scratch_bytes(const struct terms *terms) {
    return gradient_bytes(terms, true) + MAX_PARTICIPANTS * WEIGHTED_SUM_UNIT * sizeof(double);
}

void summing_begin(struct participant *participant, const struct cluster_status *cluster_status) {
    bool follows_order = participant->attempt.receipt || participant->attempt.follows_order;
    summing_abandon(participant);
    participant->attempt =
        (struct attempt){PHASE_GATHERING, cluster_status->ballot, cluster_status->stamp,
                         cluster_status->is_alone, follows_order};
}

void summing_lose_transport(struct participant *participant) {
    if (participant->attempt.phase == PHASE_ORDERED && !participant->attempt.is_alone)
        participant->attempt.phase = PHASE_BROKEN;
}

/* `part` has room for MAX_CONTRIBUTORS shares. */
static void write_partial_receipt(const struct participant *participant, struct receipt *part) {
    *part = (struct receipt){0};
    uint64_t last_member = 0;
    FOR_EACH_CONTRIBUTOR (contributor, participant) {
        const struct contribution *contribution = contributor->contributions;
        gradbus_share share = slots_share(contributor);
        /* A member that has reconnected has two records in a row, and counts once. */
        if ((contribution->was_member || contribution_has_answered(contribution)) &&
            share.id != last_member) {
            last_member = share.id;
            part->members++;
        }
        if (contribution_is_listed(contribution))
            receipt_add(part, MAX_CONTRIBUTORS, &share);
    }
}

union summed_storage {
    struct summed_message message;
    char bytes[sizeof(struct summed_message) + MAX_CONTRIBUTORS * sizeof(gradbus_share)];
};

static void report_sum(struct participant *participant) {
    union summed_storage storage;
    struct summed_message *message = &storage.message;
    write_partial_receipt(participant, &message->receipt);
    message->head = (struct message){MESSAGE_SUMMED, message->receipt.share_count};
    message->ballot = participant->attempt.ballot;
    participant->attempt.phase = PHASE_SUMMED;
    participant_send(participant, &message->head,
                     offsetof(struct summed_message, receipt) + receipt_bytes(message->head.count));
}

static void start_sum(struct participant *participant) {
    struct attempt *attempt = &participant->attempt;
    struct work_source sources[MAX_CONTRIBUTORS + 1];
    struct work work = {WORK_WEIGHTED_SUM, .is_wide = !attempt->is_alone, .divisor = 1};
    FOR_EACH_CONTRIBUTOR (contributor, participant) {
        if (!slots_source(contributor, &sources[work.source_count]))
            return;
        work.source_count += sources[work.source_count].buffer != NULL;
    }
    if (!work.source_count) {
        report_sum(participant);
        return;
    }
    attempt->site = sources->buffer->site;
    if (attempt->is_alone) {
        union summed_storage storage;
        write_partial_receipt(participant, &storage.message.receipt);
        work.divisor = receipt_divisor(&storage.message.receipt, &participant->terms);
        work.to = results_get_destination(participant, &attempt->result, attempt->site);
    } else {
        work.to = replica_set_get_destination(participant, &participant->sum, attempt->site);
    }
    if (!work.to)
        return;
    attempt->phase = PHASE_SUMMING;
    work_start(participant, &work, sources);
}

static bool review_sum(struct participant *participant) {
    struct attempt *attempt = &participant->attempt;
    const struct round_buffer *sum =
        replica_set_at(attempt->is_alone ? attempt->result : &participant->sum, attempt->site);
    if (sum && sum->is_flawed && !slots_are_screened(participant)) {
        attempt->phase = PHASE_GATHERING;
        attempt->screens_each = true;
        return true;
    }
    if (sum && (attempt->is_alone || replica_set_fetch(participant, &participant->sum, HOST_SITE)))
        report_sum(participant);
    return false;
}

static bool are_nodes_valid(const struct participant *participant,
                            const struct exchange_nodes *nodes) {
    bool is_in = false;
    if (nodes->count > MAX_PARTICIPANTS || nodes->sum_count > nodes->count)
        return false;
    for (uint32_t index = 0; index < nodes->count; index++) {
        if (nodes->numbers[index] > MAX_PARTICIPANTS)
            return false;
        is_in |= nodes->numbers[index] == participant->number;
    }
    return is_in;
}

void summing_take_order(struct participant *participant, const struct exchange_message *order,
                        size_t bytes) {
    struct attempt *attempt = &participant->attempt;
    if (!message_ends_with(&order->head, bytes, &order->receipt) ||
        attempt->phase != PHASE_SUMMED || order->receipt.position.stamp != attempt->stamp ||
        order->receipt.position.round != participant->head.round + 1 ||
        !(attempt->is_alone || are_nodes_valid(participant, &order->nodes)))
        return;
    attempt->nodes = order->nodes;
    attempt->receipt = receipt_copy(&order->receipt);
    if (!attempt->receipt) {
        participant_fail(participant, ERROR_NO_MEMORY());
        return;
    }
    bool is_void = order->receipt.outcome != GRADBUS_VALID;
    if (is_void)
        results_take_back(participant, &attempt->result);
    attempt->phase = is_void || attempt->is_alone ? PHASE_HELD : PHASE_ORDERED;
}

static bool has_sum(const struct participant *participant) {
    const struct exchange_nodes *nodes = &participant->attempt.nodes;
    for (uint32_t index = 0; index < nodes->sum_count; index++)
        if (nodes->numbers[index] == participant->number)
            return true;
    return false;
}

static void start_exchange(struct participant *participant) {
    struct attempt *attempt = &participant->attempt;
    bool is_ready = round_buffer_need(participant, &participant->scratch, HOST_SITE,
                                      summing_scratch_bytes(&participant->terms));
    struct work_source sources[] = {{participant->scratch},
                                    {replica_set_at(&participant->sum, HOST_SITE)}};
    struct work work = {
        WORK_EXCHANGE,
        .to = results_get_destination(participant, &attempt->result, HOST_SITE),
        .divisor = receipt_divisor(attempt->receipt, &participant->terms),
        .serial = attempt->stamp,
        .nodes = attempt->nodes,
        .source_count = 1 + has_sum(participant),
    };
    if (!is_ready || !work.to || !sources[work.source_count - 1].buffer)
        return;
    attempt->phase = PHASE_EXCHANGING;
    work_start(participant, &work, sources);
}

bool summing_advance(struct participant *participant) {
    struct attempt *attempt = &participant->attempt;
    if (participant->failure)
        return false;
    if (attempt->phase == PHASE_SUMMING)
        return review_sum(participant);
    if (attempt->phase == PHASE_GATHERING) {
        start_sum(participant);
    } else if (attempt->phase == PHASE_ORDERED) {
        start_exchange(participant);
    } else if (attempt->phase == PHASE_EXCHANGING) {
        const struct round_buffer *result = replica_set_at(attempt->result, HOST_SITE);
        if (result)
            attempt->phase = result->is_flawed ? PHASE_BROKEN : PHASE_HELD;
    }
    return false;
}
