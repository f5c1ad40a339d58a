/* Counts of times, in buckets from microseconds to minutes. It starts zeroed. */
#pragma once

#include <stddef.h>
#include <stdint.h>

/* The last bucket has no bound. */
enum { HISTOGRAM_BUCKETS = 17 };

struct histogram {
    uint64_t counts[HISTOGRAM_BUCKETS], count;
    double sum_ns;
};

/* 3 us, 10 us, 30 us, and so on to 100 s. */
static inline uint64_t histogram_bound_ns(size_t bucket) {
    uint64_t bound_ns = bucket % 2 ? 10000 : 3000;
    for (; bucket >= 2; bucket -= 2)
        bound_ns *= 10;
    return bound_ns;
}

static inline void histogram_add(struct histogram *histogram, uint64_t ns) {
    size_t bucket = 0;
    while (bucket < HISTOGRAM_BUCKETS - 1 && ns > histogram_bound_ns(bucket))
        bucket++;
    histogram->counts[bucket]++;
    histogram->count++;
    histogram->sum_ns += (double)ns;
}

/* Adds `count` times that are spread as those of the sample, which is not empty. */
static inline void histogram_add_like(struct histogram *histogram, const struct histogram *sample,
                                      uint64_t count) {
    double weight = (double)count / (double)sample->count;
    uint64_t sampled = 0;
    uint64_t added = 0;
    for (size_t bucket = 0; bucket < HISTOGRAM_BUCKETS; bucket++) {
        sampled += sample->counts[bucket];
        uint64_t due = sampled == sample->count ? count : (uint64_t)((double)sampled * weight);
        histogram->counts[bucket] += due - added;
        added = due;
    }
    histogram->count += count;
    histogram->sum_ns += sample->sum_ns * weight;
}
