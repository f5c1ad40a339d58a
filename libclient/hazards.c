#include "libclient/hazards.h"

#include "libclient/progress.h"

NOINLINE int hazards_search(struct collective *collective, uint32_t channels) {
    const struct channel *own = collective->channel;
    const struct footprint footprint = footprint_of(collective);
    for (; channels; channels &= channels - 1) {
        uint32_t index = (uint32_t)__builtin_ctz(channels);
        struct channel *other = group_open_channel(own->group, index);
        uint64_t number;
        int status = progress_find_conflict(other, &footprint, own, &number);
        if (status < 0)
            return status;
        if (!number)
            continue;
        if (!collective->blockers)
            collective->blockers = calloc(1, sizeof *collective->blockers);
        if (!collective->blockers)
            return ERROR_NO_MEMORY();
        collective->blockers->channels |= 1U << index;
        collective->blockers->until[index] = FIRST_SEQUENCE + number;
    }
    return 0;
}

int hazards_await_writers(gradbus_group *group, struct range range, uint64_t timeout_ns) {
    for (uint32_t left = atomic_load_explicit(&group->busy_channels, memory_order_acquire); left;
         left &= left - 1) {
        struct channel *channel = group_open_channel(group, (uint32_t)__builtin_ctz(left));
        uint64_t number;
        int status = progress_find_conflict(channel, &(struct footprint){range}, NULL, &number);
        if (status < 0)
            return status;
        if (number)
            progress_wait_until(channel, FIRST_SEQUENCE + number, timeout_ns);
    }
    return 0;
}
