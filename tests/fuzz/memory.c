#include "tests/fuzz/memory.h"

#include <sanitizer/asan_interface.h>
#include <unistd.h>

#include "kernels/cpu/copy.h"
#include "kernels/cpu/cpu.h"
#include "shm/gpu_mailbox.h"
#include "shm/ring.h"
#include "shm/segment.h"
#include "tests/fuzz/corruption.h"
#include "tests/fuzz/fake.h"
#include "tests/fuzz/fibers.h"

enum { MOST_AREAS = 2048, RECENT_LOADS = 16 };

/* The ranges of a larger task are checked all the same. */
#define MOST_COMPUTED_BYTES (8 * KIB)

struct area {
    const char *start;
    size_t bytes;
    /* Buffers stay, since the daemon may go on using one that a client has freed too early. */
    enum area_kind { ARENA, BUFFER, STORE, CHANNEL, PARCELS, CONTROL } kind;
};

struct memory_counts memory_counts;
static struct area areas[MOST_AREAS];
static size_t area_count;
static const void *recent_loads[RECENT_LOADS];
static size_t load_count;

void memory_reset(void) {
    CHECK(!area_count, "a segment has been left behind");
    memory_counts = (struct memory_counts){0};
    memset(recent_loads, 0, sizeof recent_loads);
    load_count = 0;
}

static bool holds(const char *start, size_t bytes, const char *part, size_t part_bytes) {
    size_t offset = (uintptr_t)part - (uintptr_t)start;
    return offset < bytes && part_bytes <= bytes - offset;
}

static void add(const char *start, size_t bytes, enum area_kind kind) {
    CHECK(area_count < MOST_AREAS, "there are too many segments");
    areas[area_count++] = (struct area){start, bytes, kind};
}

static size_t slack_of(const struct segment *segment) {
    return round_up(segment->bytes, (size_t)getpagesize()) - segment->bytes;
}

WRAP(int, segment_create)
(struct segment *segment, const char *label, size_t bytes, gradbus_backing backing) {
    int status = __real_segment_create(segment, label, bytes, backing);
    if (status < 0)
        return status;
    add(segment->base, bytes,
        strstr(label, "arena")                                       ? ARENA
        : strstr(label, "round")                                     ? STORE
        : strstr(label, "channel")                                   ? CHANNEL
        : strstr(label, "signals") && bytes > sizeof(struct parcels) ? PARCELS
                                                                     : CONTROL);
    memory_counts.group_pages += strstr(label, "gradbus-group") != NULL;
    __asan_poison_memory_region(segment->base + bytes, slack_of(segment));
    return 0;
}

WRAP(void, segment_deinit)(struct segment *segment) {
    if (segment->base)
        __asan_unpoison_memory_region(segment->base + segment->bytes, slack_of(segment));
    for (size_t index = area_count; index--;)
        if (holds(segment->base, segment->bytes, areas[index].start, 1))
            areas[index] = areas[--area_count];
    __real_segment_deinit(segment);
}

/* Pages come when they are touched, which most never are. */
WRAP(int, segment_reserve)(const struct segment *segment, size_t offset, size_t bytes) {
    CHECK(holds(segment->base, segment->bytes, segment->base + offset, bytes),
          "pages are reserved outside their segment");
    for (size_t index = area_count; index--;)
        if (areas[index].start == segment->base && areas[index].kind == ARENA)
            add(segment->base + offset, bytes, BUFFER);
    return 0;
}

WRAP(bool, segment_prefer_huge_pages)
(UNUSED const struct segment *segment, UNUSED size_t offset, UNUSED size_t bytes) {
    return false;
}

/* The size tells whether the channel has staging and an outbox for the network. */
static bool is_in_staging(const struct area *channel, const char *start, size_t bytes) {
    uint32_t local_ranks = 1;
    while (channel_bytes(local_ranks) < channel->bytes &&
           channel_network_bytes(local_ranks) != channel->bytes)
        local_ranks++;
    bool spans_nodes = channel_network_bytes(local_ranks) == channel->bytes;
    size_t slots = spans_nodes ? NETWORK_SLOTS : STAGING_SLOTS;
    for (size_t index = 0; index < (local_ranks + spans_nodes) * slots; index++)
        if (spans_nodes
                ? holds(channel->start + channel_bytes(local_ranks) + index * NETWORK_SLOT_BYTES,
                        NETWORK_SLOT_BYTES, start, bytes)
                : holds(
                      channel->start + channel_area_offset(local_ranks, (uint32_t)(index / slots)) +
                          offsetof(struct rank_area, staging) + index % slots * STAGING_SLOT_BYTES,
                      STAGING_SLOT_BYTES, start, bytes))
            return true;
    return false;
}

void memory_check(const void *start, size_t bytes) {
    if (!bytes)
        return;
    for (const struct area *area = areas; area < areas + area_count; area++)
        if (holds(area->start, area->bytes, start, bytes) &&
            (area->kind == BUFFER || area->kind == STORE || area->kind == PARCELS ||
             (area->kind == CHANNEL && is_in_staging(area, start, bytes))))
            return;
    void *block = NULL;
    size_t block_bytes = 0;
    const char *kind = __asan_locate_address((void *)start, NULL, 0, &block, &block_bytes);
    bool is_own = strcmp(kind, "stack") == 0 || holds(block, block_bytes, start, bytes);
    CHECK(is_own && !__asan_region_is_poisoned((void *)start, bytes),
          "%zu bytes at %p are out of bounds", bytes, start);
}

/* Other threads get a turn in the middle of a task. */
static bool begin_task(size_t bytes) {
    memory_counts.tasks++;
    fiber_yield();
    return bytes <= MOST_COMPUTED_BYTES;
}

WRAP(void, cpu_run)(const struct task *task) {
    size_t bytes = task->count * dtype_size(task->dtype);
    bool computes = begin_task(bytes);
    CHECK(task->source_count && task->destination_count, "a task lacks a side");
    for (uint32_t index = 0; index < task->source_count; index++)
        memory_check(task->sources[index], task->count * task_source_size(task));
    for (uint32_t index = 0; index < task->destination_count; index++)
        memory_check(task->destinations[index], task->count * task_destination_size(task));
    if (computes)
        __real_cpu_run(task);
}

WRAP(void, cpu_copy)(void *to, const void *from, size_t bytes) {
    bool computes = begin_task(bytes);
    memory_check(to, bytes);
    memory_check(from, bytes);
    if (computes)
        __real_cpu_copy(to, from, bytes);
}

WRAP(bool, cpu_weighted_sum)
(const struct cpu_kernel *kernel, const struct weighted_sum *weighted_sum) {
    memory_counts.tasks++;
    for (uint32_t index = 0; index < weighted_sum->source_count; index++)
        memory_check(weighted_sum->sources[index].data,
                     weighted_sum->count *
                         weighted_sum_element_size(weighted_sum->dtype,
                                                   weighted_sum->sources[index].is_wide));
    size_t bytes =
        weighted_sum->count * weighted_sum_element_size(weighted_sum->dtype, weighted_sum->is_wide);
    memory_check(weighted_sum->to, weighted_sum->to ? bytes : 0);
    return bytes > MOST_COMPUTED_BYTES || __real_cpu_weighted_sum(kernel, weighted_sum);
}

static void before_load(void *word, size_t bytes) {
    if (!corruptions_await(CORRUPT_LOAD) && !corruptions_await(CORRUPT_RELOAD))
        return;
    const struct area *area = areas;
    while (area < areas + area_count &&
           (area->kind < CHANNEL || !holds(area->start, area->bytes, word, bytes)))
        area++;
    if (area == areas + area_count)
        return;
    bool is_recent = false;
    for (size_t index = 0; index < RECENT_LOADS; index++)
        is_recent |= recent_loads[index] == word;
    recent_loads[load_count++ % RECENT_LOADS] = word;
    uint32_t topic = (uint32_t)((const char *)word - area->start);
    corruptions_apply(CORRUPT_LOAD, &(struct corruptible){word, bytes, bytes, .topic = topic});
    if (is_recent)
        corruptions_apply(CORRUPT_RELOAD,
                          &(struct corruptible){word, bytes, bytes, .topic = topic});
}

/* The compiler calls these before each load in the files that read shared memory. */
#define ON_LOAD(bytes)                             \
    void __sanitizer_cov_load##bytes(void *word);  \
    void __sanitizer_cov_load##bytes(void *word) { \
        before_load(word, bytes);                  \
    }
ON_LOAD(1)
ON_LOAD(2)
ON_LOAD(4)
ON_LOAD(8)
ON_LOAD(16)
