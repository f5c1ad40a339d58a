#include <immintrin.h>

#define LANES(bytes) (32 / (bytes))
#include "kernels/cpu/vectors.h"

static inline halves pack_words(words low_halves) {
    __m256i both = (__m256i)low_halves;
    return (halves)_mm_packus_epi32(_mm256_castsi256_si128(both),
                                    _mm256_extracti128_si256(both, 1));
}

#define F16_WIDEN(stored) ((floats)_mm256_cvtph_ps((__m128i)(stored)))
#define F16_NARROW(value) ((halves)_mm256_cvtps_ph((__m256)(value), _MM_FROUND_TO_NEAREST_INT))
#define BF16_WIDEN(stored) ((floats)((words)_mm256_cvtepu16_epi32((__m128i)(stored)) << 16))
#define BF16_NARROW(value) pack_words(bf16_round(value))
#define REDUCERS reducers_avx2
#include "kernels/cpu/all_types.h"
