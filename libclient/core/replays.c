#include "libclient/core/replays.h"

#include "kernels/cuda/gate_parameters.h"
#include "libclient/core/publishing.h"

static struct signal_slot *own_slots(const struct channel *channel) {
    return channel->streams.signals->slots[channel->group->local_rank];
}

static struct signal_note note_of(uint64_t index) {
    return (struct signal_note){0, index % SIGNAL_SLOTS, (uint32_t)index * GATE_TICK_LEFT};
}

int replays_add_site(struct channel *channel, const struct replay_site *site, uint32_t *number) {
    if (!channel->replays)
        channel->replays = calloc(1, sizeof *channel->replays);
    struct replays *replays = channel->replays;
    struct replay_site *sites =
        replays ? reallocarray(replays->sites, replays->site_count + 1, sizeof *sites) : NULL;
    if (!sites)
        return ERROR_NO_MEMORY();
    replays->sites = sites;
    sites[replays->site_count] = *site;
    *number = ++replays->site_count;
    return 0;
}

static bool take_next(struct channel *channel) {
    struct replays *replays = channel->replays;
    struct signal_note note = note_of(replays->taken);
    const struct signal_slot *slot = &own_slots(channel)[note.slot];
    if (!signal_has_reached(&slot->ready, note.base + GATE_TICK_ARRIVED) ||
        channel->hold->is_held[note.slot])
        return false;
    uint32_t number = atomic_load_explicit(&slot->site, memory_order_relaxed);
    if (number - 1 >= replays->site_count) {
        group_fail_here(channel->group, ERROR(GRADBUS_EPROTOCOL, "a signal slot is corrupt"));
        number = 1;
    }
    const struct replay_site *site = &replays->sites[number - 1];
    struct collective *record = &replays->records[note.slot];
    *record = (struct collective){.channel = channel,
                                  .mode = COLLECTIVE_STREAMED,
                                  .descriptor = site->call,
                                  .timeout_ns = site->timeout_ns,
                                  .site = site->call_site};
    streams_adopt(&channel->streams, channel->group->local_rank, &note, DESCRIPTOR_STAGED, 1,
                  &record->stream);
    record->stream.is_holdable = true;
    replays->taken++;
    replays->last_taken_ns = clock_now_ns();
    channel_enqueue(channel, record);
    return true;
}

void replays_check_overlap(struct channel *channel) {
    if (atomic_load_explicit(&own_slots(channel)->has_overlapped, memory_order_relaxed) &&
        !group_page_has_failed(channel->map.group_page)) {
        ERROR_KEEP();
        group_fail_here(channel->group,
                        ERROR(GRADBUS_EINVAL, "two CUDA graphs ran collectives of one channel at "
                                              "once; order their launches, or use two channels"));
    }
}

bool replays_take(struct channel *channel) {
    if (!channel->replays || !channel->replays->site_count || channel->is_closed)
        return false;
    replays_check_overlap(channel);
    bool has_taken = false;
    while (take_next(channel))
        has_taken = true;
    return has_taken;
}

void replays_close(struct channel *channel) {
    if (!channel->replays)
        return;
    uint32_t far_ahead = note_of(channel->replays->taken).base + INT32_MAX / 2;
    for (uint32_t index = 0; index < SIGNAL_SLOTS; index++) {
        signal_raise(&own_slots(channel)[index].cancelled, far_ahead);
        signal_raise(&own_slots(channel)[index].done, far_ahead);
    }
}
