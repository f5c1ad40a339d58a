#include "daemon/monitor/stall.h"

#include <string.h>

#include "base/cleanup.h"
#include "daemon/elastic/member_requests.h"
#include "daemon/internode/remote_whereabouts.h"

enum { MOST_NAMED = 3 };

/* Stopped and dead processes come first, since one that runs may only be waiting for them. */
void stall_blame(struct stall *stall, struct culprit culprit) {
    enum process_state state = culprit.process ? culprit.process->state : PROCESS_UNKNOWN;
    bool is_urgent = state == PROCESS_STOPPED || state == PROCESS_GONE;
    size_t place = is_urgent ? stall->urgent_count++ : stall->culprit_count;
    stall->culprit_count++;
    if (place >= MOST_CULPRITS)
        return;
    struct culprit *slot = &stall->culprits[place];
    memmove(slot + 1, slot, (MOST_CULPRITS - 1 - place) * sizeof *slot);
    *slot = culprit;
}

static void locate(const struct culprit *culprit, struct whereabouts *whereabouts) {
    enum process_state state = culprit->process ? culprit->process->state : PROCESS_UNKNOWN;
    if (culprit->client)
        whereabouts_take(culprit->client, whereabouts);
    else if (!culprit->group ||
             !whereabouts_of_rank(culprit->group, culprit->group_rank, whereabouts))
        *whereabouts = (struct whereabouts){state};
    if (state == PROCESS_GONE)
        whereabouts->state = state;
    if (culprit->member) {
        struct text last_call = {0};
        member_requests_describe_last_call(member_requests_contributor(culprit->client), "",
                                           &last_call);
        text_copy(whereabouts->last_call, last_call.chars, sizeof whereabouts->last_call);
    }
}

static json_t *json_of_known(const char *text) {
    return json_of_text(*text ? text : NULL);
}

static json_t *list_frames(char *stack) {
    json_t *frames = json_array();
    for (const char *frame; (frame = strsep(&stack, "\n")) && *frame;)
        json_array_append_new(frames, json_of_text(frame));
    return frames;
}

static json_t *json_of_culprit(const struct culprit *culprit) {
    struct whereabouts whereabouts;
    locate(culprit, &whereabouts);
    struct process process = culprit->process ? *culprit->process : (struct process){0};
    process.state = (enum process_state)whereabouts.state;
    json_t *object = json_of_process(&process, culprit->node);
    if (!culprit->process)
        json_object_update_new(object,
                               json_pack("{s:s, s:s}", "state", "absent", "activity", "absent"));
    json_object_update_new(object, json_pack("{s:o, s:o, s:o, s:o}", "line",
                                             json_of_known(whereabouts.line), "last_call",
                                             json_of_known(whereabouts.last_call), "inside",
                                             json_of_known(whereabouts.inside), "stack",
                                             list_frames(whereabouts.stack)));
    json_object_set_new(object, "rank",
                        culprit->member ? json_null() : json_integer(culprit->rank));
    return json_with(object, "member", json_of_text(culprit->member));
}

static void describe(const struct culprit *culprit, const struct stall *stall, FILE *sentence) {
    const struct process *process = culprit->process;
    if (culprit->member)
        fprintf(sentence, "member \"%s\"", culprit->member);
    else
        fprintf(sentence, "rank %u", culprit->rank);
    if (!process)
        return;
    fprintf(sentence, " (%.*s%s", (int)sizeof process->name - 1, process->name,
            *process->name ? ", " : "");
    if (process->pid > 0)
        fprintf(sentence, "pid %d, ", process->pid);
    fprintf(sentence, "on node %s)", culprit->node);
    struct whereabouts whereabouts;
    struct text place = {0};
    locate(culprit, &whereabouts);
    whereabouts_describe(&whereabouts, stall->subject.chars, &place);
    if (place.length)
        fprintf(sentence, ", which %s %s,", stall->is_past ? "was" : "is", place.chars);
}

static void name_culprits(const struct stall *stall, FILE *sentence) {
    size_t count = stall->culprit_count;
    for (size_t index = 0; index < MIN(count, MOST_NAMED); index++) {
        fputs(index ? " and " : "", sentence);
        describe(&stall->culprits[index], stall, sentence);
    }
    if (count > MOST_NAMED)
        fprintf(sentence, " and %zu more", count - MOST_NAMED);
    fprintf(sentence, " to %s", stall->awaited_action);
}

json_t *stall_finish(struct stall *stall, bool *is_awaiting) {
    for (size_t index = 0; !stall->is_past && index < MIN(stall->culprit_count, MOST_CULPRITS);
         index++)
        *is_awaiting |=
            stall->culprits[index].client && stack_query_ask(stall->culprits[index].client);
    char site[SITE_BYTES];
    text_copy(site, stall->site.chars, sizeof site);
    CLEANUP_FREE char *text = NULL;
    size_t bytes;
    FILE *sentence = open_memstream(&text, &bytes);
    if (sentence) {
        double seconds = ns_to_seconds(stall->waited_ns);
        fprintf(sentence, "%s %s waited %.*f s for ", stall->subject.chars,
                stall->is_past ? "had" : "has", seconds < 1 ? 3 : seconds < 100, seconds);
        if (stall->culprit_count)
            name_culprits(stall, sentence);
        else
            fputs(stall->cause.chars, sentence);
        fclose(sentence);
    }
    json_t *culprits = json_array();
    for (size_t index = 0; index < MIN(stall->culprit_count, MOST_CULPRITS); index++)
        json_array_append_new(culprits, json_of_culprit(&stall->culprits[index]));
    return json_pack(
        "{s:o, s:s, s:o, s:i, s:o, s:o, s:o, s:o, s:o}", "text", json_of_text(text), "operation",
        stall->operation, "group", json_of_text(stall->group), "channel", stall->channel, "number",
        stall->number ? json_of_count(stall->number) : json_null(), "waited_s",
        json_of_seconds(stall->waited_ns), "waits_for_count", json_of_count(stall->culprit_count),
        "waits_for", culprits, "site", json_of_known(site));
}
