/* All that only a GPU can run. tests/cudasim/kernels.cc defines the same names for the host. */
#pragma once

#include <stdint.h>

#define DEVICE __device__ __forceinline__
#define UNROLLED _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")

using vector = uint4;

/* Each line is touched once, so loads and stores mark it as the first to leave the cache. */
template <typename Unit> DEVICE Unit global_load(const char *from) {
    return __ldcs(reinterpret_cast<const Unit *>(from));
}

template <typename Unit> DEVICE void global_store(char *to, Unit unit) {
    __stcs(reinterpret_cast<Unit *>(to), unit);
}

DEVICE float half_to_float(uint16_t bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

DEVICE uint16_t float_to_half(float value) {
    uint16_t bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}
