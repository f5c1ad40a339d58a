/* Disjoint ranges of 64-bit numbers, in order. Each range lives inside the object it describes,
 * and must not change while it is in the map. The calls take logarithmic time. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct range {
    uint64_t start, length;
};

struct range_map {
    struct range_node *root;
    size_t count;
};

/* Whether `length` numbers from `start` all lie in the range. */
static inline bool range_holds(const struct range *range, uint64_t start, uint64_t length) {
    uint64_t offset = start - range->start;
    return offset < range->length && length <= range->length - offset;
}

void range_map_deinit(struct range_map *map);
int range_map_insert(struct range_map *map, struct range *range);
void range_map_remove(struct range_map *map, const struct range *range);
/* The range that holds `point`, or NULL. */
struct range *range_map_find(const struct range_map *map, uint64_t point);
/* The lowest range that starts at or after `point`, or NULL. */
struct range *range_map_first_from(const struct range_map *map, uint64_t point);
/* Finds an aligned stretch that no range touches, below a `limit` that no range exceeds. */
bool range_map_find_gap(const struct range_map *map, uint64_t length, uint64_t alignment,
                        uint64_t limit, uint64_t *start);
