#include "tests/cudasim/access.h"

#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "tests/cudasim/call.h"
#include "tests/cudasim/kernels.h"
#include "tests/cudasim/settings.h"

static _Thread_local struct footprint *running;

void footprint_begin(struct footprint *footprint, const struct context *context, uint64_t serial) {
    footprint->context = context;
    footprint->serial = serial;
    footprint->held_count = 0;
    memset(footprint->recent, 0, sizeof footprint->recent);
    running = footprint;
}

void footprint_end(struct footprint *footprint) {
    for (size_t i = 0; i < footprint->held_count; i++)
        footprint->held[i]->users--;
    running = NULL;
}

static void hold(struct range *range) {
    CHECK(range->serial < running->serial,
          "memory at %#lx was released, and its address reused, under stream work", range->start);
    for (size_t i = 0; i < running->held_count; i++)
        if (running->held[i] == range)
            return;
    CHECK(running->held_count < MOST_HELD_RANGES, "touching so many ranges is not simulated");
    running->held[running->held_count++] = range;
    range->users++;
}

bool host_is_mapped(const void *start, size_t bytes) {
    size_t skew = (uintptr_t)start % (size_t)getpagesize();
    return msync(as_pointer((uintptr_t)start - skew), skew + bytes, MS_ASYNC) == 0;
}

bool access_is_allowed(const struct range *range, const struct context *context, bool writes) {
    if (range->kind == RANGE_ALLOCATED && context->peers >> range->context->device & 1)
        return true;
    return (writes ? range->writers : range->readers) >> context->device & 1;
}

static void check_access(struct range *range, const struct context *context, bool writes) {
    if (running)
        hold(range);
    CHECK(!range->context || range->serial > range->context->reset_serial,
          "memory at %#lx went with its context", range->start);
    CHECK(access_is_allowed(range, context, writes), "GPU %d has no right to %s at %#lx: %s",
          context->device, writes ? "write" : "read", range->start,
          range->kind == RANGE_MAPPED      ? "cuMemSetAccess has not granted it"
          : range->kind == RANGE_ALLOCATED ? "peer access is not enabled"
                                           : "it was opened or registered for other use");
    if (range_is_host(range))
        CHECK(host_is_mapped(range->contents, range->bytes),
              "host memory at %p was unmapped while registered", (void *)range->contents);
}

/* Gives the first range. Only the mappings of one reservation may be crossed. */
static struct range *check_span(const struct context *context, uintptr_t address, size_t bytes,
                                bool writes) {
    struct range *first = range_find(address, 1);
    for (struct range *range = first;;) {
        CHECK(range, "%s of %zu bytes at %#lx is out of bounds, or the memory was released",
              writes ? "write" : "read", bytes, address);
        check_access(range, context, writes);
        uintptr_t end = range->start + range->bytes;
        if (end - address >= bytes)
            return first;
        range = range->kind == RANGE_MAPPED ? range_find(end, 1) : NULL;
    }
}

static const struct range *check_device_span(const struct context *context, uintptr_t address,
                                             size_t bytes, bool writes) {
    const struct range *range = check_span(context, address, bytes, writes);
    CHECK(range->kind != RANGE_REGISTERED,
          "%#lx is a host address; use the one from cuMemHostGetDevicePointer", address);
    return range;
}

void *access_by_copy(const struct context *context, uintptr_t address, size_t bytes, bool writes) {
    const struct range *range = check_span(context, address, bytes, writes);
    return range->contents + (address - range->start);
}

void *access_by_device(const struct context *context, uintptr_t address, size_t bytes,
                       bool writes) {
    const struct range *range = check_device_span(context, address, bytes, writes);
    return range->contents + (address - range->start);
}

static NOINLINE const struct range *check_kernel(uintptr_t address, size_t bytes, bool writes) {
    CHECK(address % bytes == 0, "%s of %zu bytes at %#lx is misaligned", writes ? "write" : "read",
          bytes, address);
    pthread_mutex_lock(&sim_lock);
    const struct range *range = check_device_span(running->context, address, bytes, writes);
    pthread_mutex_unlock(&sim_lock);
    return range;
}

/* Runs without the lock: a held range stays, and its bounds never change. */
void *sim_kernel_access(uintptr_t address, size_t bytes, bool writes) {
    size_t slot =
        (address / GRANULE_BYTES * UINT64_C(0x9e3779b97f4a7c15) >> 32) % ACCESS_CACHE_SLOTS;
    const struct range *range = running->recent[writes][slot];
    if (!range || address & (bytes - 1) || address - range->start >= range->bytes ||
        address - range->start + bytes > range->bytes)
        range = running->recent[writes][slot] = check_kernel(address, bytes, writes);
    if (writes && settings.peers == PEERS_FAULTY && range->memory &&
        range->memory->device != running->context->device) {
        static _Thread_local max_align_t nowhere;
        return &nowhere;
    }
    return range->contents + (address - range->start);
}
