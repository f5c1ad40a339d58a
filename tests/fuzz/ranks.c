#include "tests/fuzz/ranks.h"

#include <sys/eventfd.h>

#include "collective/lane.h"
#include "daemon/core/channel.h"
#include "shm/doorbell.h"
#include "shm/gpu_mailbox.h"
#include "shm/past_calls.h"
#include "tests/fuzz/clients.h"
#include "tests/fuzz/corruption.h"
#include "tests/fuzz/fibers.h"

/* Of the first entry that the rank has not published. */
static uint64_t next_sequence(const struct channel_map *map, uint32_t local_rank) {
    uint64_t first = ring_retired(map, local_rank);
    uint64_t sequence = first;
    while (sequence - first < RING_ENTRIES &&
           ring_entry_holds(ring_entry(map, local_rank, sequence), sequence))
        sequence++;
    return sequence;
}

static void publish(const struct channel_map *map, uint32_t local_rank, uint32_t client,
                    const struct script_step *step) {
    struct descriptor call = {
        .count = step->value,
        .tag = step->c & DESCRIPTOR_STREAM ? TAG_GPU : 0,
        .send = client_place(client, 0),
        .recv = client_place(client, 1),
        .root = step->a / 16,
        .kind = step->a % 16,
        .dtype = (uint8_t)step->at,
        .op = (uint8_t)(step->at >> 8),
        .flags = step->c,
    };
    corruptions_apply(CORRUPT_CALL, &(struct corruptible){(void *)&call, sizeof call, sizeof call});
    uint64_t sequence = next_sequence(map, local_rank);
    struct ring_entry *entry = ring_entry(map, local_rank, sequence);
    memcpy(entry->payload, &(struct signal_note){0}, sizeof(struct signal_note));
    entry->lane = lane_make(sequence, 0);
    entry->staged_rounds = call.flags & DESCRIPTOR_STAGED ? STAGING_SLOTS : 0;
    entry->verdict = VERDICT_NONE;
    entry->submitted_ticks = fake_ticks();
    map->page->delegated_until = sequence + 1;
    ring_entry_publish(entry, sequence, &call);
}

static void scribble(const struct channel *channel, uint32_t local_rank,
                     const struct script_step *step) {
    const struct channel_map *map = &channel->map;
    struct group_page_layout *group_page = map->group_page->shared;
    uint64_t next = next_sequence(map, local_rank);
    struct ring_entry *last = ring_entry(map, local_rank, next - 1);
    const size_t call_bytes = offsetof(struct ring_entry, payload) + sizeof(struct signal_note);
    bool has_gpu_mailbox = channel->signal_page && channel->group->placement;
    const struct {
        void *start;
        size_t bytes;
    } regions[REGION_COUNT] = {
        [REGION_PAGE] = {map->page, 2 * sizeof(uint64_t)},
        [REGION_RING] = {&map->page->rings[local_rank], offsetof(struct ring, blocked_kind) + 4},
        [REGION_CALL] = {last, call_bytes},
        [REGION_LANE] = {(void *)&last->lane, 7 * sizeof(uint64_t)},
        [REGION_NEXT_CALL] = {ring_entry(map, local_rank, next), sizeof *last},
        [REGION_PAST_CALL] =
            {&channel_area(map, local_rank)->past[sequence_number(next - 1) % PAST_CALLS],
             sizeof(struct past_call)},
        [REGION_GROUP_PAGE] = {group_page, sizeof *group_page},
        [REGION_LOCAL_RANK] = {&group_page->local_ranks[local_rank],
                               sizeof *group_page->local_ranks},
        [REGION_GPU_MAILBOX] = {has_gpu_mailbox
                                    ? gpu_mailbox_of(channel->signal_page, map->group_page->size)
                                    : NULL,
                                has_gpu_mailbox ? offsetof(struct gpu_mailbox, own) : 0},
    };
    size_t bytes = regions[step->a % REGION_COUNT].bytes;
    if (bytes)
        corrupt(&(struct corruptible){regions[step->a % REGION_COUNT].start, bytes, bytes}, step);
}

void rank_act(uint32_t client, const struct script_step *step) {
    const struct member *member = client_member(client, step->b % 4);
    const struct channel *channel =
        member ? member->group->channels[step->b / 4 % MAX_CHANNELS] : NULL;
    if (!channel)
        return;
    const struct channel_map *map = &channel->map;
    uint32_t local_rank = (uint32_t)(member - member->group->members);
    uint64_t last = next_sequence(map, local_rank) - 1;
    if (step->action == CALL) {
        publish(map, local_rank, client, step);
    } else if (step->action == STAGE) {
        ring_entry(map, local_rank, last)->staged_rounds = step->value;
    } else if (step->action == RETIRE) {
        ring_entry(map, local_rank, last)->finished_ticks = fake_ticks();
        struct descriptor call;
        ring_entry_copy(ring_entry(map, local_rank, last), &call);
        past_call_begin(channel_area(map, local_rank), last, &call, step->c, fake_ticks());
        map->page->rings[local_rank].retired = last + 1;
    } else if (step->action == FAIL) {
        group_page_fail(map->group_page, local_rank, -step->a, "it has given up",
                        &(struct rank_set){{step->c}});
    } else {
        scribble(channel, local_rank, step);
    }
    eventfd_write(channel->doorbell, 1);
}
