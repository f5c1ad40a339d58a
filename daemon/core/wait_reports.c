#include "daemon/core/wait_reports.h"

#include <stdlib.h>

#include "collective/deadlock.h"
#include "daemon/core/whereabouts.h"

/* A pair's ranks and channels are not the ones that people know. */
static const char *explain(const struct group *group, struct text *cycle) {
    const struct pair *pair = &group->group_page.pair;
    if (pair->is_one) {
        *cycle = (struct text){0};
        text_append(cycle,
                    "each of ranks %u and %u waits for a transfer that the other has yet to "
                    "start; use requests or a batch",
                    pair->ranks[0], pair->ranks[1]);
    }
    return cycle->chars;
}

static void add_places(const struct group *group, struct text *text) {
    struct waiters waiters = {0};
    for (uint32_t local_rank = 0; local_rank < group->group_page.size; local_rank++) {
        const struct member *member = &group->members[local_rank];
        const struct last_call last =
            member->client ? whereabouts_last_call(member->client) : (struct last_call){0};
        if (last.map && !sequence_before(last.sequence, ring_retired(last.map, last.local_rank)))
            waiters_add(&waiters, call_site_of(last.map, last.local_rank, last.sequence),
                        group_page_title(&group->group_page, member->rank));
    }
    waiters_describe(&waiters, text);
}

void wait_reports_take(struct group *group, const struct wait_report *wait_report, bool is_local) {
    if (group_has_failed(group))
        return;
    if (!group->wait_reports)
        group->wait_reports = calloc(1, sizeof *group->wait_reports);
    if (!group->wait_reports)
        return;
    bool is_news = deadlock_add(group->wait_reports, wait_report);
    /* A cycle has one wait for channel 0 at most, and that wait's node hears of all the others. So
     * a slow job that uses no other channel sends nothing. */
    if (is_local && ((is_news && wait_report->channel) || wait_report->has_timed_out))
        GROUP_TELL(group, wait_reported, wait_report);
    struct text cycle = {0};
    struct text text = {0};
    if (is_news && deadlock_find(group->wait_reports, &cycle)) {
        text_append(&text, "the ranks are deadlocked: %s", explain(group, &cycle));
        add_places(group, &text);
        group_fail(group, GRADBUS_EDEADLOCK, text.chars, NULL);
    } else if (wait_report->has_timed_out &&
               deadlock_suspect(group->wait_reports, wait_report->channel, &cycle)) {
        text_append(&text, "the ranks timed out waiting for each other: %s",
                    explain(group, &cycle));
        add_places(group, &text);
        group_fail(group, GRADBUS_ETIMEOUT, text.chars, NULL);
    }
}
