/* A member's connection to one daemon, and the buffers that it has mapped from there. It lasts for
 * as long as the caller may be using one of them. */
#pragma once

#include "libclient/api/client.h"

struct buffer_mapping {
    uint64_t id;
    char *address;
    struct segment segment;
    struct gpu_block *import; /* NULL for host memory */
};

struct session {
    size_t references;
    gradbus_client *client;
    int doorbell;
    struct list link, *closed_sessions;
    struct buffer_mapping *mappings;
    size_t mapping_count;
};

/* The reply to the enrolment goes to `answer`. When the session ends, private memory takes the
 * place of its host buffers and it is put on `closed_sessions`, so that a caller's old pointer does
 * no harm. */
int session_new(const struct client_settings *settings, const struct enrolment *enrolment,
                struct list *closed_sessions, union accumulator_room *answer,
                struct session **session);
struct session *session_ref(struct session *session);
/* Sets *session to NULL, which it may be already. */
void session_unref(struct session **session);
void session_free_closed(struct list *closed_sessions);

/* Returns whether it held a DOORBELL_REVOCATION. */
bool session_drain_doorbell(const struct session *session);
/* The request as it is sent, with the site of the call that it stands for. */
struct wire_request session_message(const struct member_request *request);
/* Fails only if there is no answer. `fds` may be NULL. */
int session_request(struct session *session, const struct member_request *request,
                    union accumulator_room *answer, struct wire_fds *fds);
/* Whether the doorbell rings by then, or the daemon goes. */
bool session_await(const struct session *session, uint64_t deadline_ns);

/* NULL if it has not been mapped. */
char *session_find(const struct session *session, uint64_t id);
/* Unmaps the GPU buffers that have none of those ids. */
void session_unmap_all_but(struct session *session, const uint64_t *ids, size_t count);
/* Maps the buffer that a reply has shared. */
int session_map(struct session *session, uint64_t id, int device, const struct gpu_share *share,
                int fd, bool is_writable);
