#include "daemon/core/whereabouts.h"

#include "daemon/core/channel.h"
#include "shm/signals.h"

struct unfinished {
    struct last_call slept_in;
    bool awaits_gpu;
};

static void examine(const struct channel *channel, uint32_t local_rank, struct unfinished *found) {
    uint64_t oldest = ring_retired(&channel->map, local_rank);
    const struct ring_entry *entry = ring_entry(&channel->map, local_rank, oldest);
    if (!ring_entry_holds(entry, oldest))
        return;
    uint64_t ticks = atomic_load_explicit(&entry->submitted_ticks, memory_order_relaxed);
    if (atomic_load_explicit(&channel->map.page->rings[local_rank].awaited, memory_order_relaxed) ==
            sequence_number(oldest) &&
        ticks >= found->slept_in.ticks)
        found->slept_in = (struct last_call){&channel->map, local_rank, oldest, ticks};
    struct descriptor call;
    ring_entry_copy(entry, &call);
    struct signal_page *signals = atomic_load_explicit(&channel->signal_page, memory_order_acquire);
    found->awaits_gpu |= signals && (call.flags & DESCRIPTOR_STREAM) &&
                         !signals_is_ready(signals, local_rank, signal_note_of(entry), 0, 0);
}

static struct unfinished find_unfinished(const struct client *client) {
    struct unfinished found = {0};
    LIST_FOR_EACH_OF (struct member, member, &client->members)
        for (uint32_t index = 0; !group_has_failed(member->group) && index < MAX_CHANNELS; index++)
            if (member->group->channels[index])
                examine(member->group->channels[index], member_local_rank(member), &found);
    return found;
}

static enum process_state refine(const struct unfinished *unfinished, enum process_state state) {
    if (!process_is_live(state))
        return state;
    if (unfinished->awaits_gpu)
        return PROCESS_ON_GPU;
    /* One that is busy has left the waiting to another of its threads. */
    return unfinished->slept_in.map && (state == PROCESS_SLEEPING || state == PROCESS_UNKNOWN)
               ? PROCESS_IN_COLLECTIVE
               : state;
}

enum process_state whereabouts_refine(const struct client *client, enum process_state state) {
    const struct unfinished unfinished = find_unfinished(client);
    return refine(&unfinished, state);
}

struct last_call whereabouts_last_call(const struct client *client) {
    struct last_call last = {0};
    LIST_FOR_EACH_OF (struct member, member, &client->members)
        for (uint32_t index = 0; index < MAX_CHANNELS; index++)
            if (member->group->channels[index])
                last_call_consider(&last, &member->group->channels[index]->map,
                                   member_local_rank(member));
    return last;
}

static void copy_call(const struct last_call *call, char to[static WHEREABOUTS_TEXT_BYTES]) {
    struct text text = {0};
    last_call_describe(call, "", &text);
    text_copy(to, text.chars, WHEREABOUTS_TEXT_BYTES);
}

void whereabouts_take(struct client *client, struct whereabouts *whereabouts) {
    memset(whereabouts, 0, sizeof *whereabouts);
    const struct unfinished unfinished = find_unfinished(client);
    const struct last_call last = whereabouts_last_call(client);
    enum process_state state = client_look(client)->state;
    const struct wire_stack *answer = process_is_live(state) ? stack_query_answer(client) : NULL;
    if (answer) {
        size_t length = strcspn(answer->text, "\n");
        text_copy(whereabouts->stack, answer->text, MIN(length + 1, sizeof whereabouts->line));
        text_defuse(whereabouts->line, whereabouts->stack, sizeof whereabouts->line);
        text_copy(whereabouts->stack, answer->text + length + (answer->text[length] != '\0'),
                  sizeof whereabouts->stack - length);
        /* It knows which of its threads matters. */
        if (answer->state && answer->state < PROCESS_IN_COLLECTIVE &&
            process_is_live(answer->state))
            state = (enum process_state)answer->state;
    }
    whereabouts->state = refine(&unfinished, state);
    copy_call(&last, whereabouts->last_call);
    if (whereabouts->state == PROCESS_IN_COLLECTIVE)
        copy_call(&unfinished.slept_in, whereabouts->inside);
}

static bool is_inside_another(const struct whereabouts *whereabouts, const char *operation) {
    return *whereabouts->inside && strncmp(whereabouts->inside, operation, strlen(operation)) != 0;
}

void whereabouts_describe(const struct whereabouts *whereabouts, const char *operation,
                          struct text *text) {
    struct text state = {0};
    if (is_inside_another(whereabouts, operation))
        text_append(&state, "inside another collective: %s", whereabouts->inside);
    else if (whereabouts->state != PROCESS_UNKNOWN)
        text_append(&state, "%s", process_state_name(whereabouts->state));
    if (*whereabouts->line)
        text_append(text, state.length ? "at %s (%s)" : "at %s%s", whereabouts->line, state.chars);
    else
        text_append(text, "%s", state.chars);
}

void whereabouts_explain(const struct whereabouts *whereabouts, uint32_t title,
                         const char *operation, struct text *text) {
    struct text place = {0};
    whereabouts_describe(whereabouts, operation, &place);
    bool is_in_last = is_inside_another(whereabouts, operation) &&
                      strcmp(whereabouts->inside, whereabouts->last_call) == 0;
    if (place.length)
        text_append(text, "; rank %u is %s%s", title, place.chars,
                    *whereabouts->line || is_in_last ? "" : ", at a line that cannot be had");
    else
        text_append(text, "; the present line of rank %u cannot be had", title);
    if (!*whereabouts->last_call)
        text_append(text, ", and it has made no call yet");
    else if (!is_in_last)
        text_append(text, ", and its last call was %s", whereabouts->last_call);
}
