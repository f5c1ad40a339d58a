/* The timing of a question that this daemon puts to another for the monitor. Nobody waits for the
 * answer: the monitor is told that a question is out, and looks again. */
#pragma once

#include "base/clock.h"

#define REMOTE_QUERY_REPEAT_NS (300 * NS_PER_MS)
#define REMOTE_QUERY_PATIENCE_NS (700 * NS_PER_MS)
#define ANSWER_LIFE_NS (1500 * NS_PER_MS)

/* Starts zeroed. */
struct remote_query {
    uint64_t asked_ns; /* first, since the last answer; 0 if it is not out */
    uint64_t sent_ns, heard_ns;
};

static inline void remote_query_ask(struct remote_query *remote_query, uint64_t now_ns) {
    remote_query->asked_ns = remote_query->asked_ns ? remote_query->asked_ns : now_ns;
    remote_query->sent_ns = now_ns;
}

/* Whether to send it now. */
static inline bool remote_query_is_due(struct remote_query *remote_query, uint64_t now_ns) {
    uint64_t last_ns = remote_query->asked_ns ? remote_query->sent_ns : remote_query->heard_ns;
    if (last_ns && now_ns < last_ns + REMOTE_QUERY_REPEAT_NS)
        return false;
    remote_query_ask(remote_query, now_ns);
    return true;
}

static inline bool remote_query_is_worth_awaiting(const struct remote_query *remote_query,
                                                  uint64_t now_ns) {
    return remote_query->asked_ns && now_ns < remote_query->asked_ns + REMOTE_QUERY_PATIENCE_NS;
}

static inline bool remote_query_has_answer(const struct remote_query *remote_query,
                                           uint64_t now_ns) {
    return remote_query->heard_ns && now_ns < remote_query->heard_ns + ANSWER_LIFE_NS;
}

static inline void remote_query_hear(struct remote_query *remote_query) {
    *remote_query = (struct remote_query){.heard_ns = clock_now_ns()};
}
