/* Remembers a number from 1 to 65535 for each key, for any thread and with no lock. Only the lower
 * 48 bits of a key count. A crowded cache forgets. It starts zeroed. */
#pragma once

#include <stdatomic.h>
#include <stdint.h>

enum { SITE_CACHE_BITS = 12, SITE_CACHE_PROBES = 8 };

struct site_cache {
    _Atomic uint64_t words[(1 << SITE_CACHE_BITS) + SITE_CACHE_PROBES];
};

static inline _Atomic uint64_t *site_cache_home(struct site_cache *cache, uint64_t key) {
    return &cache->words[key * UINT64_C(0x9e3779b97f4a7c15) >> (64 - SITE_CACHE_BITS)];
}

/* 0 if it is not there. Acquires what was written before the number was added. */
static inline uint32_t site_cache_find(struct site_cache *cache, uint64_t key) {
    _Atomic uint64_t *home = site_cache_home(cache, key);
    for (int probe = 0; probe < SITE_CACHE_PROBES; probe++) {
        uint64_t word = atomic_load_explicit(&home[probe], memory_order_acquire);
        if (!((word ^ key << 16) >> 16) || !word)
            return (uint16_t)word;
    }
    return 0;
}

static inline void site_cache_add(struct site_cache *cache, uint64_t key, uint32_t number) {
    _Atomic uint64_t *word = site_cache_home(cache, key);
    for (int probe = 1; probe < SITE_CACHE_PROBES; probe++)
        word += atomic_load_explicit(word, memory_order_relaxed) != 0;
    atomic_store_explicit(word, key << 16 | (uint16_t)number, memory_order_release);
}
