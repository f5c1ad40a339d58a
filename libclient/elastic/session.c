#include "libclient/elastic/session.h"

#include <poll.h>
#include <sys/socket.h>

#include "base/cleanup.h"
#include "libclient/core/sites.h"
#include "libclient/gpu/gpu.h"
#include "proto/socket.h"

static int exchange(struct session *session, const struct wire_request *request,
                    union accumulator_room *answer, struct wire_fds *fds) {
    struct connection *connection = &session->client->connection;
    ssize_t bytes = connection_exchange(connection, request, connection->timeout_ns,
                                        &answer->reply.head, sizeof *answer, fds);
    if (bytes < 0)
        return (int)bytes;
    const struct accumulator_reply *reply = &answer->reply;
    size_t expected = offsetof(struct accumulator_reply, receipt);
    if ((size_t)bytes == sizeof reply->head && reply->head.status < 0)
        return connection_outcome(&reply->head, fds);
    if ((size_t)bytes > expected && reply->view.events & GRADBUS_EVENT_HAS_RESULT)
        expected += receipt_bytes(reply->receipt.share_count);
    if ((size_t)bytes != expected || reply->view.free_slots >> MAX_SLOTS)
        return ERROR(GRADBUS_EPROTOCOL, "the daemon sent a view of %zd bytes", bytes);
    return 0;
}

static int enrol(struct session *session, const struct enrolment *enrolment,
                 union accumulator_room *answer) {
    struct wire_request request = {.type = WIRE_ENROL, .text = ""};
    request.enrolment = *enrolment;
    CLEANUP_FDS struct wire_fds fds = {.fds = {-1}};
    int status = exchange(session, &request, answer, &fds);
    if (status == 0)
        status = connection_outcome(&answer->reply.head, &fds);
    session->doorbell = fd_take(&fds.fds[0]);
    return status;
}

int session_new(const struct client_settings *settings, const struct enrolment *enrolment,
                struct list *closed_sessions, union accumulator_room *answer,
                struct session **created) {
    struct session *session = malloc(sizeof *session);
    if (!session)
        return ERROR_NO_MEMORY();
    *session =
        (struct session){.references = 1, .doorbell = -1, .closed_sessions = closed_sessions};
    int status = client_connect(settings, &session->client);
    if (status == 0)
        status = enrol(session, enrolment, answer);
    if (status < 0)
        session_unref(&session);
    *created = session;
    return status;
}

struct session *session_ref(struct session *session) {
    session->references++;
    return session;
}

void session_unref(struct session **holder) {
    struct session *session = *holder;
    *holder = NULL;
    if (!session || --session->references)
        return;
    ERROR_KEEP();
    /* First, since the daemon takes the end of the connection to mean that they are unmapped. */
    for (size_t index = 0; index < session->mapping_count; index++) {
        gpu_import_free(session->mappings[index].import);
        segment_disown(&session->mappings[index].segment);
    }
    gradbus_disconnect(session->client);
    fd_close(&session->doorbell);
    if (session->mappings)
        list_append(session->closed_sessions, &session->link);
    else
        free(session);
}

void session_free_closed(struct list *closed_sessions) {
    LIST_FOR_EACH_OF (struct session, session, closed_sessions) {
        for (size_t index = 0; index < session->mapping_count; index++)
            segment_deinit(&session->mappings[index].segment);
        free(session->mappings);
        free(session);
    }
}

bool session_drain_doorbell(const struct session *session) {
    bool has_revocation = false;
    for (char signal; recv(session->doorbell, &signal, sizeof signal, MSG_DONTWAIT) > 0;)
        has_revocation |= signal == DOORBELL_REVOCATION;
    return has_revocation;
}

struct wire_request session_message(const struct member_request *request) {
    struct wire_request message = {.type = WIRE_MEMBER_REQUEST, .text = ""};
    message.request = *request;
    if (verb_call_name(request->verb))
        message.site = sites_text_of_scope();
    return message;
}

int session_request(struct session *session, const struct member_request *request,
                    union accumulator_room *answer, struct wire_fds *fds) {
    const struct wire_request message = session_message(request);
    return exchange(session, &message, answer, fds);
}

bool session_await(const struct session *session, uint64_t deadline_ns) {
    return socket_await(session->doorbell, POLLIN, deadline_ns);
}

char *session_find(const struct session *session, uint64_t id) {
    for (size_t index = 0; index < session->mapping_count; index++)
        if (session->mappings[index].id == id)
            return session->mappings[index].address;
    return NULL;
}

void session_unmap_all_but(struct session *session, const uint64_t *ids, size_t count) {
    ERROR_KEEP();
    for (size_t at = session->mapping_count; at--;) {
        struct buffer_mapping *mapping = &session->mappings[at];
        bool is_kept = !mapping->import;
        for (size_t index = 0; index < count; index++)
            is_kept |= ids[index] == mapping->id;
        if (!is_kept) {
            gpu_import_free(mapping->import);
            *mapping = session->mappings[--session->mapping_count];
        }
    }
}

int session_map(struct session *session, uint64_t id, int device, const struct gpu_share *share,
                int fd, bool is_writable) {
    struct buffer_mapping *mappings =
        reallocarray(session->mappings, session->mapping_count + 1, sizeof *mappings);
    if (!mappings)
        return ERROR_NO_MEMORY();
    session->mappings = mappings;
    struct buffer_mapping mapping = {id, .segment = SEGMENT_NONE};
    int status = device == GRADBUS_HOST ? segment_attach(&mapping.segment, fd, share->bytes)
                                        : gpu_import_new(device, share, fd, is_writable,
                                                         &mapping.import, &mapping.address);
    if (status < 0)
        return status;
    if (device == GRADBUS_HOST) {
        mapping.address = mapping.segment.base;
        if (!is_writable)
            segment_protect(&mapping.segment);
    }
    mappings[session->mapping_count++] = mapping;
    return 0;
}
