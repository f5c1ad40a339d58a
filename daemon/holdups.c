#include "daemon/holdups.h"

#include <stdlib.h>

#include "collective/deadlock.h"
#include "daemon/span/span.h"

void holdups_take(struct group *group, const struct holdup *holdup, bool is_local) {
    if (group_has_failed(group))
        return;
    if (!group->holdups)
        group->holdups = calloc(1, sizeof *group->holdups);
    if (!group->holdups)
        return;
    bool is_news = deadlock_add(group->holdups, holdup);
    /* A cycle has one wait for channel 0 at most, and that wait's node hears of all the others. So
     * a slow job that uses no other channel sends nothing. */
    if (group->span && is_local && ((is_news && holdup->channel) || holdup->has_timed_out))
        span_tell_all(group->span, &(struct holdup_message){{MESSAGE_HOLDUP}, *holdup}.head,
                      sizeof(struct holdup_message));
    struct text cycle = {0};
    struct text text = {0};
    if (is_news && deadlock_find(group->holdups, &cycle)) {
        text_append(&text, "the ranks are deadlocked: %s", cycle.chars);
        group_fail(group, GRADBUS_EDEADLOCK, text.chars, NULL);
    } else if (holdup->has_timed_out && deadlock_suspect(group->holdups, holdup->channel, &cycle)) {
        text_append(&text, "the ranks timed out waiting for each other: %s", cycle.chars);
        group_fail(group, GRADBUS_ETIMEOUT, text.chars, NULL);
    }
}
