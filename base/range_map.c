#include "base/range_map.h"

#include <stdlib.h>
#include <string.h>

#include "base/error.h"

void range_map_deinit(struct range_map *map) {
    free(map->ranges);
    *map = (struct range_map){0};
}

/* How many ranges start at or before `point`. */
static size_t count_up_to(const struct range_map *map, uint64_t point) {
    size_t low = 0;
    size_t high = map->count;
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if (map->ranges[middle]->start <= point)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

int range_map_insert(struct range_map *map, struct range *range) {
    if (map->count == map->capacity) {
        size_t capacity = MAX(2 * map->capacity, 16);
        struct range **ranges = reallocarray(map->ranges, capacity, sizeof(struct range *));
        if (!ranges)
            return ERROR_NO_MEMORY();
        map->ranges = ranges;
        map->capacity = capacity;
    }
    size_t index = count_up_to(map, range->start);
    memmove(map->ranges + index + 1, map->ranges + index,
            (map->count - index) * sizeof(struct range *));
    map->ranges[index] = range;
    map->count++;
    return 0;
}

void range_map_remove(struct range_map *map, const struct range *range) {
    size_t after = count_up_to(map, range->start);
    memmove(map->ranges + after - 1, map->ranges + after,
            (map->count - after) * sizeof(struct range *));
    map->count--;
}

struct range *range_map_find(const struct range_map *map, uint64_t point) {
    size_t after = count_up_to(map, point);
    return after && range_holds(map->ranges[after - 1], point, 1) ? map->ranges[after - 1] : NULL;
}

bool range_map_find_gap(const struct range_map *map, uint64_t length, uint64_t alignment,
                        uint64_t limit, uint64_t *start) {
    /* From the top down, since the gap after the last range nearly always fits. */
    uint64_t gap_end = limit;
    for (size_t index = map->count;; index--) {
        const struct range *below = index ? map->ranges[index - 1] : NULL;
        *start = below ? round_up(below->start + below->length, alignment) : 0;
        if (*start <= gap_end && length <= gap_end - *start)
            return true;
        if (!below)
            return false;
        gap_end = below->start;
    }
}
