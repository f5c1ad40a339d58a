#include "libclient/elastic/accumulator.h"

#include <inttypes.h>
#include <sys/epoll.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/text.h"
#include "libclient/api/options.h"
#include "libclient/elastic/events.h"
#include "libclient/gpu/gpu.h"

#define RETRY_NS (20 * NS_PER_MS)

int accumulator_begin(const gradbus_accumulator *accumulator, const gradbus_call *given,
                      gradbus_call *call) {
    *call = (gradbus_call){0};
    if (!accumulator)
        return ERROR(GRADBUS_EINVAL, "the accumulator is null");
    if (accumulator->pid != getpid())
        return ERROR(GRADBUS_EINVAL, "a forked child cannot use its parent's accumulator; call "
                                     "gradbus_accumulator_join in the child");
    return options_read_plain_call(given, call, "an accumulator");
}

int accumulator_end(gradbus_accumulator *accumulator, int status) {
    const struct standing *standing = &accumulator->standing;
    events_arm(accumulator, standing_events(standing) | standing->news);
    return MIN(status, 0);
}

uint64_t accumulator_deadline(gradbus_accumulator *accumulator, const gradbus_call *call) {
    return running_clock_read(&accumulator->clock, clock_now_ns()) +
           (call->timeout_ms ? ms_to_ns(call->timeout_ms)
                             : accumulator->settings.discovery.timeout_ns);
}

/* Closes the old connection, so that a daemon that is still alive stops waiting for the former
 * member and frees its memory. GPU memory must not be freed while it is mapped, so then the
 * connection stays open unless the daemon has stopped answering. */
static void close_old_connection(const gradbus_accumulator *accumulator) {
    struct connection *old =
        accumulator->slot_session ? &accumulator->slot_session->client->connection : NULL;
    if (old && (accumulator->device == GRADBUS_HOST || old->loss == LOSS_SILENT)) {
        ERROR_KEEP();
        connection_close(old);
    }
}

int accumulator_link(gradbus_accumulator *accumulator) {
    close_old_connection(accumulator);
    int status =
        session_new(&accumulator->settings, &accumulator->standing.enrolment,
                    &accumulator->closed_sessions, accumulator->last_reply, &accumulator->session);
    if (status != 0)
        return status;
    standing_absorb(&accumulator->standing, &accumulator->last_reply->reply.view);
    events_watch_doorbell(accumulator, EPOLL_CTL_ADD);
    return 0;
}

static void drain_doorbell(gradbus_accumulator *accumulator, const struct session *session) {
    if (session && session_drain_doorbell(session))
        accumulator->standing.may_be_spoiled = true;
}

static void unlink_from_daemon(gradbus_accumulator *accumulator) {
    uint64_t now_ns = clock_now_ns();
    events_watch_doorbell(accumulator, EPOLL_CTL_DEL);
    ERROR_KEEP();
    drain_doorbell(accumulator, accumulator->session);
    standing_unlink(&accumulator->standing);
    session_unref(&accumulator->session);
    accumulator->retry_ns = now_ns;
    accumulator->give_up_ns = now_ns + accumulator->settings.discovery.timeout_ns;
}

int accumulator_send(gradbus_accumulator *accumulator, struct member_request request,
                     struct wire_fds *fds) {
    const struct accumulator_reply *reply = &accumulator->last_reply->reply;
    if (!accumulator->session)
        return REQUEST_UNANSWERED;
    /* If the doorbell rings from now on, that may be about a change after the answer. */
    drain_doorbell(accumulator, accumulator->session);
    int status = session_request(accumulator->session, &request, accumulator->last_reply, fds);
    if (status == 0 && reply->view.stage != STAGE_GONE) {
        accumulator->has_stale_mappings |=
            reply->view.emptied_gpu_buffers != accumulator->standing.view.emptied_gpu_buffers;
        standing_absorb(&accumulator->standing, &reply->view);
        return connection_outcome(&reply->head, fds);
    }
    if (status == 0) {
        accumulator->standing.view.fates = reply->view.fates;
        status = connection_outcome(&reply->head, NULL);
    }
    /* A state, unlike a result, is not kept for a member whose membership has ended. */
    if (status != GRADBUS_EDAEMON_LOST && accumulator->standing.reading == READS_STATE)
        accumulator->standing.may_be_spoiled = true;
    /* A daemon that has stopped answering has used up the timeout already. */
    bool is_silent = accumulator->session->client->connection.loss == LOSS_SILENT;
    unlink_from_daemon(accumulator);
    if (status == GRADBUS_EDAEMON_LOST && !is_silent)
        return REQUEST_UNANSWERED;
    return ERROR(status, "accumulator \"%s\": %s", accumulator->standing.enrolment.name,
                 error_text());
}

int accumulator_request(gradbus_accumulator *accumulator, enum verb verb, uint64_t value) {
    return accumulator_send(
        accumulator, standing_make_request(&accumulator->standing, verb, value, false), NULL);
}

int accumulator_request_after(gradbus_accumulator *accumulator, enum verb verb, uint64_t value,
                              const gradbus_call *call) {
    if (!call->flags || !accumulator->session)
        return accumulator_request(accumulator, verb, value);
    struct standing after = accumulator->standing;
    const struct member_request deferred = standing_make_request(&after, verb, value, true);
    const struct wire_request request = session_message(&deferred);
    gpu_dispatch_free(&accumulator->dispatch);
    int status = gpu_dispatch_new(accumulator->device, call->stream,
                                  accumulator->session->client->connection.socket, &request,
                                  &accumulator->dispatch);
    if (status == 0)
        accumulator->standing = after;
    return status;
}

/* A member that is still reading does not know yet what model it will have. */
static int relink(gradbus_accumulator *accumulator) {
    if (accumulator->standing.reading || clock_now_ns() < accumulator->retry_ns)
        return 0;
    int status = accumulator_link(accumulator);
    uint64_t now_ns = clock_now_ns();
    accumulator->retry_ns = now_ns + RETRY_NS;
    if (status == 0 || (status == GRADBUS_EDAEMON_LOST && now_ns < accumulator->give_up_ns))
        return 0;
    accumulator->give_up_ns = now_ns + accumulator->settings.discovery.timeout_ns;
    return ERROR(status == GRADBUS_ETIMEOUT ? GRADBUS_EDAEMON_LOST : status,
                 "accumulator \"%s\" has lost its daemon, and cannot join again: %s",
                 accumulator->standing.enrolment.name, error_text());
}

/* The driver frees a GPU's memory only once nobody maps it. The caller may still use its last slot,
 * and results that are still there will be mapped again. */
static void unmap_stale(gradbus_accumulator *accumulator) {
    const struct standing *standing = &accumulator->standing;
    if (!accumulator->session || standing->reading || standing_is_deferring(standing))
        return;
    uint64_t kept[MAX_SLOTS + 1] = {accumulator->slot_buffer};
    memcpy(kept + 1, standing->view.slots, sizeof standing->view.slots);
    session_unmap_all_but(accumulator->session, kept, ARRAY_LENGTH(kept));
    accumulator->has_stale_mappings = false;
}

int accumulator_refresh(gradbus_accumulator *accumulator, bool insists) {
    int status = 0;
    if (accumulator->session && (insists || session_await(accumulator->session, 0)))
        status = accumulator_request(accumulator, VERB_LOOK, 0);
    if (status == 0 && standing_must_request(&accumulator->standing))
        status = accumulator_request(accumulator, VERB_LOOK, 0);
    if (status == 0 && standing_is_deferring(&accumulator->standing))
        status = gpu_dispatch_check(accumulator->dispatch);
    if (status == GRADBUS_EDEVICE && accumulator->session) {
        ERROR_KEEP();
        connection_close(&accumulator->session->client->connection);
        accumulator->standing.may_be_spoiled = true;
        unlink_from_daemon(accumulator);
    }
    if (accumulator->has_stale_mappings)
        unmap_stale(accumulator);
    return status >= 0 && !accumulator->session ? relink(accumulator) : status;
}

static void explain_wait(const gradbus_accumulator *accumulator, struct text *text) {
    const struct standing *standing = &accumulator->standing;
    const struct view *view = &standing->view;
    const struct accumulator_reply *reply = &accumulator->last_reply->reply;
    if (standing->reading)
        text_append(text, "this member has not released its last result");
    else if (!standing->is_linked)
        text_append(text, "no daemon answers at %s", accumulator->address);
    else if (standing_is_deferring(standing))
        text_append(text, "this member's stream has not got to its last call");
    else if (view->is_paused && *reply->trouble)
        text_append(text, "the daemon %.*s", (int)sizeof reply->trouble, reply->trouble);
    else if (view->is_paused)
        text_append(text, "the coordinator has not answered");
    else if (view->stage == STAGE_SEEKING && *view->holder)
        text_append(text,
                    "only \"%.*s\" has the newest model, and it has stalled; wake it or end it",
                    (int)sizeof view->holder, view->holder);
    else if (view->awaits_recovery)
        text_append(text, "members have yet to return after a restart");
    else if (!view->is_reserved)
        text_append(text, "the daemon is still getting its memory");
    else if (view->stage == STAGE_SEEKING && *view->leader)
        text_append(text, "the leader, \"%.*s\", has not given its state", (int)sizeof view->leader,
                    view->leader);
    else if (view->stage == STAGE_SEEKING)
        text_append(text, "the members with the newest model are cut off");
    else if (view->awaits_first_members)
        text_append(text, "%u of the first %u members have come", view->members,
                    standing->enrolment.terms.first_members);
    else if (standing_events(standing))
        text_append(text, "this member has the events %#x to act on", standing_events(standing));
    else
        text_append(text, "it has %u members, at version %" PRIu64, view->members,
                    view->newest_version);
}

int accumulator_time_out(const gradbus_accumulator *accumulator, const char *what) {
    struct text reason = {0};
    explain_wait(accumulator, &reason);
    return ERROR(GRADBUS_ETIMEOUT, "accumulator \"%s\" timed out waiting for %s: %s",
                 accumulator->standing.enrolment.name, what, reason.chars);
}

int accumulator_sleep(gradbus_accumulator *accumulator, uint64_t deadline_ns, const char *what) {
    uint64_t now_ns = running_clock_read(&accumulator->clock, clock_now_ns());
    if (now_ns >= deadline_ns)
        return accumulator_time_out(accumulator, what);
    /* Neither a GPU's fault nor a new daemon rings a doorbell. */
    if (!accumulator->session || standing_is_deferring(&accumulator->standing))
        deadline_ns = MIN(deadline_ns, now_ns + RETRY_NS);
    uint64_t until_ns = running_clock_plan_sleep(&accumulator->clock, deadline_ns);
    if (accumulator->session)
        session_await(accumulator->session, until_ns);
    else
        clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME,
                        (struct timespec[]){ns_to_timespec(until_ns)}, NULL);
    return 0;
}

int accumulator_settle(gradbus_accumulator *accumulator, uint64_t deadline_ns) {
    int status = accumulator_refresh(accumulator, false);
    while (status == 0 && standing_is_deferring(&accumulator->standing)) {
        status = accumulator_sleep(accumulator, deadline_ns, "a stream");
        if (status == 0)
            status = accumulator_refresh(accumulator, false);
    }
    return status;
}

int accumulator_map(gradbus_accumulator *accumulator, uint64_t id, bool is_writable,
                    char **address) {
    *address = session_find(accumulator->session, id);
    if (*address)
        return 0;
    CLEANUP_FDS struct wire_fds fds = {.fds = {-1}};
    int status = accumulator_send(
        accumulator, standing_make_request(&accumulator->standing, VERB_MAP, id, false), &fds);
    if (status == 0)
        status = session_map(accumulator->session, id, accumulator->device,
                             &accumulator->last_reply->reply.head.gpu_buffer.share, fds.fds[0],
                             is_writable);
    if (status == 0)
        *address = session_find(accumulator->session, id);
    return status;
}

int accumulator_look_for_slot(gradbus_accumulator *accumulator) {
    int status = accumulator->session ? 0 : relink(accumulator);
    struct member_request request =
        standing_make_request(&accumulator->standing, VERB_LOOK, 0, false);
    request.awaits_slot = true;
    if (status == 0)
        status = accumulator_send(accumulator, request, NULL);
    return MIN(status, 0);
}

int accumulator_check_not_reading(const gradbus_accumulator *accumulator) {
    return accumulator->standing.reading
               ? ERROR(GRADBUS_EINVAL, "this member holds a result; release it first")
               : 0;
}

int accumulator_claim(gradbus_accumulator *accumulator, uint32_t event, const char *thing,
                      const gradbus_call *call) {
    int status = accumulator_check_not_reading(accumulator);
    if (status == 0)
        status = accumulator_settle(accumulator, accumulator_deadline(accumulator, call));
    if (status != 0)
        return status;
    if (!standing_claim(&accumulator->standing, event))
        return ERROR(GRADBUS_EINVAL, "there is no %s for this member; wait for its event", thing);
    if (!(standing_events(&accumulator->standing) & event))
        return ERROR(GRADBUS_ELATE,
                     "the %s has been withdrawn: the daemon was lost, or the rounds have gone on "
                     "without this member",
                     thing);
    return 0;
}

int accumulator_finish_reading(gradbus_accumulator *accumulator, enum verb verb, uint64_t value,
                               const gradbus_call *call) {
    struct standing *standing = &accumulator->standing;
    int status = accumulator_request_after(accumulator, verb, value, call);
    if (!standing->is_linked) {
        drain_doorbell(accumulator, accumulator->reading_session);
        standing_finish_alone(standing);
    } else if (status < 0) {
        return status;
    }
    standing->reading = READS_NOTHING;
    session_unref(&accumulator->reading_session);
    if (status < 0 || standing->enrolment.position.stamp)
        return MIN(status, 0);
    return ERROR(GRADBUS_ENOMODEL, "this member stalled while it read, and may have read what was "
                                   "overwritten; it has no model until it takes a state");
}
