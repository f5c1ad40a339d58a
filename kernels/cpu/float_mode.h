/* Keeps a caller's rounding mode, flush-to-zero and traps away from the kernels. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#if defined(__x86_64__)

typedef uint32_t float_mode;
enum { MXCSR_DEFAULT = 0x1f80, MXCSR_FLAGS = 0x3f };

static inline bool float_mode_is_default(float_mode mode) {
    return (mode & ~(uint32_t)MXCSR_FLAGS) == MXCSR_DEFAULT;
}

/* Returns the mode to restore. */
static inline float_mode float_mode_enter(void) {
    float_mode mode = __builtin_ia32_stmxcsr();
    if (!float_mode_is_default(mode))
        __builtin_ia32_ldmxcsr(MXCSR_DEFAULT);
    return mode;
}

static inline void float_mode_restore(float_mode mode) {
    if (!float_mode_is_default(mode))
        __builtin_ia32_ldmxcsr(mode);
}

#elif defined(__aarch64__)

typedef uint64_t float_mode;

static inline float_mode float_mode_enter(void) {
    float_mode mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    if (mode)
        __asm__ volatile("msr fpcr, xzr" : : : "memory");
    return mode;
}

static inline void float_mode_restore(float_mode mode) {
    if (mode)
        __asm__ volatile("msr fpcr, %0" : : "r"(mode) : "memory");
}

#else
#error "gradbus runs on x86-64 and AArch64"
#endif
