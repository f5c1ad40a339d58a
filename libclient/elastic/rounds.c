/* The calls by which a member submits gradients and reads results. */
#include <inttypes.h>
#include <string.h>

#include "libclient/core/sites.h"
#include "libclient/elastic/accumulator.h"
#include "libclient/gpu/gpu.h"

enum { RECEIPT_BYTES_0_1 = 80 };

static int begin(const gradbus_accumulator *accumulator, const gradbus_call *given,
                 gradbus_call *call) {
    int status = accumulator_begin(accumulator, given, call);
    if (status == 0 && call->flags && accumulator->device == GRADBUS_HOST)
        return ERROR(GRADBUS_EUNSUPPORTED,
                     "the accumulator is in host memory, and a CUDA stream orders only GPU memory");
    return status;
}

/* Waits for the default stream, or checks the call's own. */
static int follow_stream(const gradbus_accumulator *accumulator, const gradbus_call *call) {
    return accumulator->device == GRADBUS_HOST
               ? 0
               : gpu_follow(accumulator->device, call->stream, !call->flags);
}

/* Returns REQUEST_UNANSWERED if there is none yet. */
static int pick_slot(gradbus_accumulator *accumulator, char **address) {
    struct standing *standing = &accumulator->standing;
    int32_t slot = standing_find_slot(standing);
    if (accumulator->has_slot && (slot == NO_SLOT || slot != standing->slot)) {
        accumulator->has_slot = false;
        standing->slot = NO_SLOT;
        return ERROR(GRADBUS_ELATE, "what was written to the slot has been lost, at an eviction or "
                                    "with the daemon; ask again for a new one");
    }
    if (slot == NO_SLOT && standing->reading && standing->view.stage >= STAGE_ADRIFT)
        return ERROR(GRADBUS_ELATE, "this member gets no slot until it has released its result");
    if (slot == NO_SLOT)
        return REQUEST_UNANSWERED;
    /* The slot counts as the member's from here on, so that the daemon does not zero it
     * meanwhile. */
    standing->slot = slot;
    int status = accumulator_map(accumulator, standing->view.slots[slot], true, address);
    accumulator->has_slot = status == 0;
    if (status != 0) {
        standing->slot = NO_SLOT;
        return status == GRADBUS_ELATE ? REQUEST_UNANSWERED : status;
    }
    bool was_stale = accumulator->slot_buffer != 0;
    for (uint32_t index = 0; index < MAX_SLOTS; index++)
        was_stale &= standing->view.slots[index] != accumulator->slot_buffer;
    accumulator->has_stale_mappings |= was_stale;
    accumulator->slot_buffer = standing->view.slots[slot];
    struct session *last = accumulator->slot_session;
    accumulator->slot_session = session_ref(accumulator->session);
    session_unref(&last);
    return 0;
}

int gradbus_accumulator_slot(gradbus_accumulator *accumulator, void **gradient,
                             const gradbus_call *given) {
    gradbus_call call;
    int status = begin(accumulator, given, &call);
    if (status != 0)
        return status;
    if (!gradient)
        return ERROR(GRADBUS_EINVAL, "there is nowhere to store the slot");
    uint64_t deadline_ns = accumulator_deadline(accumulator, &call);
    char *address = NULL;
    status = accumulator_refresh(accumulator, false);
    while (status == 0 && (status = pick_slot(accumulator, &address)) == REQUEST_UNANSWERED) {
        status = accumulator_look_for_slot(accumulator);
        if (status == 0 && standing_find_slot(&accumulator->standing) == NO_SLOT)
            status = accumulator_sleep(accumulator, deadline_ns, "a slot");
    }
    *gradient = status == 0 ? address : NULL;
    return accumulator_end(accumulator, status);
}

static int claim_want(gradbus_accumulator *accumulator) {
    if (standing_claim(&accumulator->standing, GRADBUS_EVENT_WANTS_GRADIENT))
        return 0;
    return ERROR(GRADBUS_EINVAL,
                 "no gradient is wanted from this member; wait for GRADBUS_EVENT_WANTS_GRADIENT");
}

/* The view is refreshed only where it matters, since that would delay a round's last submission. */
static int prepare_answer(gradbus_accumulator *accumulator, const gradbus_call *call) {
    const struct standing *standing = &accumulator->standing;
    if (standing->offers & GRADBUS_EVENT_WANTS_GRADIENT && !standing_is_deferring(standing))
        return 0;
    return accumulator_settle(accumulator, accumulator_deadline(accumulator, call));
}

static int submit(gradbus_accumulator *accumulator, uint64_t batch_size, const gradbus_call *call) {
    struct standing *standing = &accumulator->standing;
    int status = prepare_answer(accumulator, call);
    if (status == 0)
        status = follow_stream(accumulator, call);
    if (status == 0)
        status = claim_want(accumulator);
    if (status < 0)
        return status;
    if (standing->slot == NO_SLOT) {
        standing_lose_gradient(standing);
        status = REQUEST_UNANSWERED;
    } else {
        status = accumulator_request_after(accumulator, VERB_SUBMIT, batch_size, call);
    }
    accumulator->has_slot = standing->slot != NO_SLOT;
    return status == REQUEST_UNANSWERED
               ? ERROR(GRADBUS_ELATE, "the gradient has been lost with the daemon")
               : status;
}

int gradbus_accumulator_submit(gradbus_accumulator *accumulator, uint64_t batch_size,
                               const gradbus_call *given) {
    SITE_SCOPE();
    gradbus_call call;
    int status = begin(accumulator, given, &call);
    if (status != 0)
        return status;
    if (!batch_size || batch_size > MAX_BATCH_SIZE)
        return ERROR(GRADBUS_EINVAL,
                     "the batch size is %" PRIu64
                     ", but must be from 1 to %u; with nothing to give, skip",
                     batch_size, MAX_BATCH_SIZE);
    if (!accumulator->has_slot)
        return ERROR(GRADBUS_EINVAL,
                     "there is no gradient to submit; call gradbus_accumulator_slot first");
    return accumulator_end(accumulator, submit(accumulator, batch_size, &call));
}

int gradbus_accumulator_skip(gradbus_accumulator *accumulator, const gradbus_call *given) {
    SITE_SCOPE();
    gradbus_call call;
    int status = begin(accumulator, given, &call);
    if (status != 0)
        return status;
    status = prepare_answer(accumulator, &call);
    if (status == 0)
        status = claim_want(accumulator);
    if (status == 0)
        status = accumulator_request(accumulator, VERB_SKIP, 0);
    return accumulator_end(accumulator, status);
}

static int take(gradbus_accumulator *accumulator, char **address, const gradbus_call *call) {
    struct standing *standing = &accumulator->standing;
    int status = accumulator_claim(accumulator, GRADBUS_EVENT_HAS_RESULT, "result", call);
    if (status != 0)
        return status;
    const struct receipt *receipt = &accumulator->last_reply->reply.receipt;
    memcpy(accumulator->receipt, receipt, receipt_bytes(receipt->share_count));
    standing_begin_reading(standing, receipt);
    if (standing->view.result)
        status = accumulator_map(accumulator, standing->view.result, false, address);
    if (status == 0) {
        accumulator->reading_session = session_ref(accumulator->session);
        return 0;
    }
    standing->reading = READS_NOTHING;
    return status < 0 ? status : ERROR(GRADBUS_ELATE, "the result was lost with the daemon");
}

int gradbus_accumulator_take(gradbus_accumulator *accumulator, gradbus_receipt *taken,
                             const gradbus_call *given) {
    gradbus_call call;
    int status = begin(accumulator, given, &call);
    if (status != 0)
        return status;
    _Static_assert(sizeof *taken == RECEIPT_BYTES_0_1,
                   "fill in only what the caller has space for");
    if (!taken || (taken->size && taken->size < RECEIPT_BYTES_0_1))
        return ERROR(GRADBUS_EINVAL,
                     "pass a gradbus_receipt whose size is sizeof(gradbus_receipt)");
    char *address = NULL;
    status = take(accumulator, &address, &call);
    const struct receipt *receipt = accumulator->receipt;
    if (status == 0)
        *taken = (gradbus_receipt){sizeof *taken,
                                   address,
                                   receipt->position.version,
                                   receipt->position.round,
                                   receipt->gradients,
                                   receipt->skips,
                                   receipt->samples,
                                   (int32_t)receipt->outcome,
                                   receipt->members,
                                   receipt->shares,
                                   receipt->share_count};
    return accumulator_end(accumulator, status);
}

int gradbus_accumulator_release(gradbus_accumulator *accumulator, const gradbus_call *given) {
    SITE_SCOPE();
    gradbus_call call;
    int status = begin(accumulator, given, &call);
    if (status != 0)
        return status;
    const struct standing *standing = &accumulator->standing;
    if (!standing->reading)
        return ERROR(GRADBUS_EINVAL, "this member holds no result; was it released already?");
    if (standing_is_deferring(standing))
        status = accumulator_settle(accumulator, accumulator_deadline(accumulator, &call));
    if (status == 0)
        status = follow_stream(accumulator, &call);
    if (status == 0)
        status = accumulator_finish_reading(accumulator, VERB_RELEASE, 0, &call);
    return accumulator_end(accumulator, status);
}
