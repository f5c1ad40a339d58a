#include "libclient/hazards.h"

#include "libclient/progress.h"

/* A blocking call in another thread has no order with this one. */
static struct channel *if_busy(const gradbus_group *group, uint32_t index) {
    struct channel *channel = atomic_load_explicit(&group->channels[index], memory_order_acquire);
    return channel && atomic_load_explicit(&channel->left_behind, memory_order_acquire) ? channel
                                                                                        : NULL;
}

NOINLINE int hazards_search(struct collective *collective, uint32_t channels) {
    const struct channel *own = collective->channel;
    for (; channels; channels &= channels - 1) {
        uint32_t index = (uint32_t)__builtin_ctz(channels);
        struct channel *other = if_busy(own->group, index);
        if (!other)
            continue;
        struct footprint footprint = footprint_of(collective);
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
    for (uint32_t index = 0; index < MAX_CHANNELS; index++) {
        struct channel *channel = if_busy(group, index);
        uint64_t number = 0;
        int status =
            channel ? progress_find_conflict(channel, &(struct footprint){range}, NULL, &number)
                    : 0;
        if (status < 0)
            return status;
        if (number)
            progress_wait_until(channel, FIRST_SEQUENCE + number, timeout_ns);
    }
    return 0;
}
