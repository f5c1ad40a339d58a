/* A treap of boundaries. Each gives the stamp from its address up to the next boundary. */
#include "base/stamp_map.h"

#include <stdlib.h>

#include "base/error.h"

enum { NONE, FIRST_CAPACITY = 64 }; /* node 0 stands for no node, and has no stamp */

struct stamp_node {
    uint64_t address, stamp;
    uint64_t greatest; /* in the subtree */
    uint32_t left, right;
};

struct halves {
    uint32_t below, rest;
};

void stamp_map_deinit(struct stamp_map *map) {
    free(map->nodes);
    *map = (struct stamp_map){0};
}

void stamp_map_clear(struct stamp_map *map) {
    map->root = map->count = 0;
}

static uint32_t priority(uint32_t node) {
    node = (node ^ node >> 16) * 0x9e3779b1;
    node = (node ^ node >> 15) * 0x85ebca77;
    return node ^ node >> 13;
}

static uint32_t refresh(struct stamp_node *nodes, uint32_t node) {
    struct stamp_node *own = &nodes[node];
    own->greatest = MAX(own->stamp, MAX(nodes[own->left].greatest, nodes[own->right].greatest));
    return node;
}

// NOLINTNEXTLINE(misc-no-recursion): the depth is logarithmic
static struct halves split(struct stamp_node *nodes, uint32_t node, uint64_t address) {
    if (node == NONE)
        return (struct halves){NONE, NONE};
    bool is_below = nodes[node].address < address;
    struct halves halves = split(nodes, is_below ? nodes[node].right : nodes[node].left, address);
    if (is_below) {
        nodes[node].right = halves.below;
        return (struct halves){refresh(nodes, node), halves.rest};
    }
    nodes[node].left = halves.rest;
    return (struct halves){halves.below, refresh(nodes, node)};
}

// NOLINTNEXTLINE(misc-no-recursion): the same
static uint32_t join(struct stamp_node *nodes, uint32_t low, uint32_t high) {
    if (low == NONE || high == NONE)
        return low == NONE ? high : low;
    if (priority(low) > priority(high)) {
        nodes[low].right = join(nodes, nodes[low].right, high);
        return refresh(nodes, low);
    }
    nodes[high].left = join(nodes, low, nodes[high].left);
    return refresh(nodes, high);
}

static uint64_t stamp_at(const struct stamp_map *map, uint64_t address) {
    uint64_t stamp = 0;
    for (uint32_t node = map->root; node != NONE;) {
        const struct stamp_node *own = &map->nodes[node];
        stamp = own->address <= address ? own->stamp : stamp;
        node = own->address <= address ? own->right : own->left;
    }
    return stamp;
}

static uint32_t add(struct stamp_map *map, uint64_t address, uint64_t stamp) {
    map->nodes[++map->count] = (struct stamp_node){address, stamp, stamp};
    return map->count;
}

int stamp_map_put(struct stamp_map *map, struct range range, uint64_t stamp) {
    if (!range.length)
        return 0;
    if (map->count + 2 >= map->capacity) {
        uint32_t capacity = map->capacity ? 2 * map->capacity : FIRST_CAPACITY;
        struct stamp_node *grown =
            capacity ? reallocarray(map->nodes, capacity, sizeof *grown) : NULL;
        if (!grown)
            return ERROR_NO_MEMORY();
        grown[NONE] = (struct stamp_node){0};
        map->nodes = grown;
        map->capacity = capacity;
    }
    struct stamp_node *nodes = map->nodes;
    uint64_t end = range.start + range.length;
    uint32_t last = add(map, end, stamp_at(map, end));
    struct halves halves = split(nodes, map->root, range.start);
    uint32_t beyond = end == UINT64_MAX ? NONE : split(nodes, halves.rest, end + 1).rest;
    map->root = join(nodes, join(nodes, halves.below, add(map, range.start, stamp)),
                     join(nodes, last, beyond));
    return 0;
}

uint64_t stamp_map_greatest(const struct stamp_map *map, struct range range) {
    if (!range.length)
        return 0;
    const struct stamp_node *nodes = map->nodes;
    uint64_t greatest = stamp_at(map, range.start);
    uint32_t top = map->root;
    while (top != NONE && !range_holds(&range, nodes[top].address, 1))
        top = nodes[top].address < range.start ? nodes[top].right : nodes[top].left;
    if (top == NONE)
        return greatest;
    /* The paths from there to both ends of the range pass all its subtrees. */
    greatest = MAX(greatest, nodes[top].stamp);
    for (int is_left = 0; is_left < 2; is_left++) {
        for (uint32_t node = is_left ? nodes[top].left : nodes[top].right; node != NONE;) {
            const struct stamp_node *own = &nodes[node];
            uint32_t inward = is_left ? own->right : own->left;
            bool is_within = range_holds(&range, own->address, 1);
            if (is_within)
                greatest = MAX(greatest, MAX(own->stamp, nodes[inward].greatest));
            node = !is_within ? inward : is_left ? own->left : own->right;
        }
    }
    return greatest;
}
