/* FNV-1a, for names. It does not resist chosen input. */
#pragma once

#include <stdint.h>

#define HASH_SEED UINT64_C(0xcbf29ce484222325)

/* The terminator counts, so that a chain of strings hashes by its parts. */
static inline uint64_t hash_text(uint64_t hash, const char *text) {
    do
        hash = (hash ^ (unsigned char)*text) * UINT64_C(0x100000001b3);
    while (*text++);
    return hash;
}
