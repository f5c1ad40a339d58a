#include "daemon/monitor/straggler.h"

#include "base/cleanup.h"
#include "daemon/monitor/json.h"
#include "daemon/monitor/recorder.h"

/* A straggler has been last so often, has most of all lag, and costs this much. The longest few
 * lags are left out, since a start or a checkpoint says nothing of a rank's pace. */
enum { LEAST_TIMES_LAST = 16, LEAST_LAG_US = 10000, LAGS_LEFT_OUT = 2 };
#define LEAST_SHARE_OF_LAG 0.75
#define LEAST_COST_SHARE 0.05

#define REPEAT_NS NS_PER_S
#define FINDING_LIFE_NS (3 * NS_PER_S)

/* The operations of one channel, from the one before `end` back. */
struct window {
    const struct group *group;
    uint64_t end;
    uint32_t channel, count;
    uint32_t first, last; /* every node that has answered has those from `first` to before `last` */
    struct rank_set answered;
    struct last_waits waits[RECORDED_OPERATIONS];
    uint64_t began_ns[RECORDED_OPERATIONS], ended_ns[RECORDED_OPERATIONS];
};

/* For a group between nodes. */
struct survey {
    struct group_subscription subscription;
    struct window *window; /* NULL unless a question is out */
    uint64_t asked_ns, found_ns, found_end;
    struct straggler found;
};

static uint32_t wait_us(const struct recorded_operation *recorded, uint64_t from_ns) {
    return (uint32_t)MIN((recorded->agreed_ns - MIN(from_ns, recorded->agreed_ns)) / NS_PER_US,
                         UINT32_MAX - 1);
}

static void add_operation(const struct recorded_operation *recorded, uint64_t since_ns,
                          void *context) {
    struct window *window = context;
    window->began_ns[window->count] = since_ns ? since_ns : recorded->first_ns;
    window->ended_ns[window->count] = recorded->ended_ns;
    window->waits[window->count++] = (struct last_waits){
        window->group->members[recorded->last_local_rank].rank,
        wait_us(recorded, MAX(recorded->last_ns, since_ns)),
        recorded->second_last_ns ? wait_us(recorded, MAX(recorded->second_last_ns, since_ns))
                                 : UINT32_MAX};
}

static struct window *window_take(const struct group *group, uint32_t index) {
    struct window *window = calloc(1, sizeof *window);
    struct channel *channel = group->channels[index];
    if (!window)
        return NULL;
    window->group = group;
    window->channel = index;
    window->end = FIRST_SEQUENCE + (channel ? recorder_count_past(channel) : 0);
    if (channel)
        recorder_walk_past(channel, window->end, RECORDED_OPERATIONS, add_operation, window);
    window->last = window->count;
    return window;
}

static uint32_t lag_us(const struct last_waits *waits) {
    return waits->second_us - MIN(waits->last_us, waits->second_us);
}

/* Returns its lag. */
static uint32_t leave_longest_out(struct window *window) {
    struct last_waits *longest = &window->waits[window->first];
    for (uint32_t index = window->first; index < window->last; index++)
        longest = lag_us(&window->waits[index]) > lag_us(longest) ? &window->waits[index] : longest;
    uint32_t us = lag_us(longest);
    longest->second_us = longest->last_us;
    return us;
}

static struct straggler judge(struct window *window) {
    if (window->last < window->first + LEAST_TIMES_LAST)
        return (struct straggler){0};
    double span_us =
        ((double)window->ended_ns[window->first] - (double)window->began_ns[window->last - 1]) /
        NS_PER_US;
    uint32_t times_last[MAX_RANKS] = {0};
    for (uint32_t index = window->first; index < window->last; index++)
        times_last[window->waits[index].last_rank] += lag_us(&window->waits[index]) > 0;
    for (int count = 0; count < LAGS_LEFT_OUT; count++)
        span_us -= leave_longest_out(window);
    double lags_us[MAX_RANKS] = {0};
    double total_us = 0;
    uint32_t worst = 0;
    for (uint32_t index = window->first; index < window->last; index++) {
        const struct last_waits *waits = &window->waits[index];
        total_us += lag_us(waits);
        lags_us[waits->last_rank] += lag_us(waits);
        worst = lags_us[waits->last_rank] > lags_us[worst] ? waits->last_rank : worst;
    }
    if (times_last[worst] < LEAST_TIMES_LAST || lags_us[worst] < LEAST_LAG_US ||
        lags_us[worst] < LEAST_SHARE_OF_LAG * total_us ||
        lags_us[worst] < LEAST_COST_SHARE * span_us)
        return (struct straggler){0};
    return (struct straggler){window->last - window->first, worst, times_last[worst],
                              lags_us[worst] / MAX(span_us, lags_us[worst])};
}

static void survey_free(struct group_subscription *subscription) {
    struct survey *survey = CONTAINER_OF(subscription, struct survey, subscription);
    list_remove(&subscription->link);
    free(survey->window);
    free(survey);
}

static const struct group_events events = {.freeing = survey_free};

static struct survey *survey_of(const struct group *group) {
    struct group_subscription *subscription = group_find_subscription(group, &events);
    return subscription ? CONTAINER_OF(subscription, struct survey, subscription) : NULL;
}

static struct straggler ask_nodes(struct group *group, uint32_t channel, bool *is_awaiting) {
    struct survey *survey = survey_of(group);
    if (!survey && (survey = calloc(1, sizeof *survey)))
        group_subscribe(group, &survey->subscription, &events);
    if (!survey)
        return (struct straggler){0};
    uint64_t now_ns = clock_now_ns();
    if (now_ns >= survey->asked_ns + REPEAT_NS &&
        survey->found_end != FIRST_SEQUENCE + recorder_count_past(group->channels[channel])) {
        free(survey->window);
        survey->window = window_take(group, channel);
        survey->asked_ns = now_ns;
        internode_tell_all(internode_of(group), &(struct message){MESSAGE_WAITS_REQUEST, channel},
                           sizeof(struct message));
    }
    *is_awaiting |= survey->window && now_ns >= survey->found_ns + FINDING_LIFE_NS &&
                    now_ns < survey->asked_ns + REMOTE_QUERY_PATIENCE_NS;
    return survey->found;
}

struct straggler straggler_find(struct group *group, bool *is_awaiting) {
    uint32_t busiest = 0;
    uint64_t most = 0;
    for (uint32_t index = 0; index < MAX_CHANNELS; index++) {
        uint64_t count = group->channels[index] ? recorder_count_past(group->channels[index]) : 0;
        busiest = count > most ? index : busiest;
        most = MAX(most, count);
    }
    /* A receiver always waits for its sender. */
    if (most < LEAST_TIMES_LAST || group->size < 2 || group->group_page.pair.is_one ||
        group_has_failed(group))
        return (struct straggler){0};
    if (group->placement)
        return ask_nodes(group, busiest, is_awaiting);
    CLEANUP_FREE struct window *window = window_take(group, busiest);
    return window ? judge(window) : (struct straggler){0};
}

json_t *straggler_describe(const struct group *group, const struct straggler *straggler) {
    if (!straggler->operations)
        return json_null();
    const char *node =
        group->placement
            ? internode_of(group)->peers[group->placement->node_of[straggler->rank]].node.name
            : core_node_name(group->job->core);
    struct text text = {0};
    text_append(&text,
                "rank %u (on node %s) was last in %u of the last %u operations of group \"%s\", "
                "which costs the job up to %.0f%% of its time",
                straggler->rank, node, straggler->times_last, straggler->operations,
                group->group_page.name, 100 * straggler->cost_share);
    return json_pack("{s:o, s:i, s:o, s:f, s:f}", "text", json_of_text(text.chars), "rank",
                     straggler->rank, "node", json_of_text(node), "last_share",
                     (double)straggler->times_last / straggler->operations, "cost_share",
                     straggler->cost_share);
}

static void answer(struct internode_peer *peer, uint32_t channel) {
    struct window *window = window_take(peer->internode->group, channel);
    struct waits_message *message =
        window ? calloc(1, sizeof *message + sizeof window->waits) : NULL;
    if (message) {
        *message = (struct waits_message){{MESSAGE_WAITS, window->count}, window->end, channel};
        size_t bytes = window->count * sizeof *window->waits;
        memcpy(message->operations, window->waits, bytes);
        internode_tell(peer, &message->head, offsetof(struct waits_message, operations) + bytes);
    }
    free(message);
    free(window);
}

/* The rank that came last is the one that waited least. */
static void merge(struct window *window, const struct waits_message *message) {
    uint32_t first = window->last;
    uint32_t last = 0;
    for (uint32_t index = window->first; index < window->last; index++) {
        uint64_t place = message->end - window->end + index;
        if (place >= message->head.count)
            continue;
        first = MIN(first, index);
        last = index + 1;
        const struct last_waits other = message->operations[place];
        struct last_waits *waits = &window->waits[index];
        uint32_t second_us =
            MIN(MAX(waits->last_us, other.last_us), MIN(waits->second_us, other.second_us));
        if (other.last_us < waits->last_us && other.last_rank < window->group->size)
            *waits = other;
        waits->second_us = second_us;
    }
    window->first = first;
    window->last = last;
}

void straggler_take_message(struct internode *internode, uint32_t node,
                            const struct message *message, size_t bytes) {
    if (message->type == MESSAGE_WAITS_REQUEST) {
        answer(&internode->peers[node], message->count % MAX_CHANNELS);
        return;
    }
    const struct waits_message *waits = (const struct waits_message *)message;
    struct survey *survey = survey_of(internode->group);
    struct window *window = survey ? survey->window : NULL;
    if (!window ||
        !message_fits(message, bytes, offsetof(struct waits_message, operations),
                      sizeof *waits->operations) ||
        waits->channel != window->channel || rank_set_has(&window->answered, node))
        return;
    merge(window, waits);
    rank_set_add(&window->answered, node);
    if (rank_set_count(&window->answered) + 1 < internode->placement.nodes)
        return;
    survey->found = judge(window);
    survey->found_ns = clock_now_ns();
    /* A node that had yet to retire the newest operations is asked again. */
    survey->found_end = window->end - window->first;
    free(window);
    survey->window = NULL;
}
