#include "cli/monitor/stacks.h"

#include <string.h>

#include "base/rank_set.h"
#include "cli/monitor/format.h"

enum { MOST_LAST_CALLS = 3 };

typedef bool likeness(const json_t *a, const json_t *b);

static bool agree_on(const json_t *a, const json_t *b, const char *key) {
    const json_t *first = json_object_get(a, key);
    const json_t *second = json_object_get(b, key);
    return first == second || json_equal(first, second);
}

static bool have_one_last_call(const json_t *a, const json_t *b) {
    return agree_on(a, b, "last_call");
}

static bool have_one_stack(const json_t *a, const json_t *b) {
    return agree_on(a, b, "stack") && agree_on(a, b, "activity");
}

/* Names the processes that are like that one. False if an earlier one is, which has named them. */
static bool name_alike(const json_t *stall, size_t index, likeness *is_alike, struct text *names) {
    const json_t *first = json_array_get(json_object_get(stall, "waits_for"), index);
    struct rank_set ranks = {0};
    FOR_EACH_AT (other, stall, "waits_for") {
        if (!is_alike(first, other))
            continue;
        if (other_index < index)
            return false;
        if (has_field(other, "member"))
            text_append(names, "%smember \"%s\"", names->length ? ", " : "",
                        text_at(other, "member"));
        else
            rank_set_add(&ranks, (uint32_t)((uint64_t)integer_at(other, "rank") % MAX_RANKS));
    }
    if (rank_set_count(&ranks))
        rank_set_describe(&ranks, names);
    return true;
}

void stacks_show_calls(const json_t *stall, stack_printer *print, void *context) {
    struct text line = {0};
    text_append(&line, "the call that waits is at %s", text_at(stall, "site"));
    if (has_field(stall, "site"))
        print(context, 0, line.chars);
    int shown = 0;
    FOR_EACH_AT (process, stall, "waits_for") {
        line = (struct text){0};
        text_append(&line, "the last call of ");
        struct text names = {0};
        if (!has_field(process, "last_call") ||
            !name_alike(stall, process_index, have_one_last_call, &names) ||
            shown++ >= MOST_LAST_CALLS)
            continue;
        text_append(&line, "%s was %s", names.chars, text_at(process, "last_call"));
        print(context, 0, line.chars);
    }
}

void stacks_show(const json_t *stall, stack_printer *print, void *context) {
    FOR_EACH_AT (process, stall, "waits_for") {
        struct text line = {0};
        if (!name_alike(stall, process_index, have_one_stack, &line))
            continue;
        text_append(&line, ", %s%s", process_activity(process),
                    !count_at(process, "stack")         ? ": no stack can be had"
                    : has_field(process, "from_py_spy") ? ", from py-spy, the innermost call first:"
                                                        : ", the innermost call first:");
        print(context, 0, line.chars);
        FOR_EACH_AT (frame, process, "stack")
            print(context, 1, json_is_string(frame) ? json_string_value(frame) : "");
    }
    json_int_t count = integer_at(stall, "waits_for_count");
    json_int_t listed = (json_int_t)count_at(stall, "waits_for");
    if (count > listed) {
        struct text line = {0};
        text_append(&line, "and %lld more, which were not asked", count - listed);
        print(context, 0, line.chars);
    }
}
