#include "tests/cudasim/nccl/arithmetic.h"

#include <math.h>
#include <string.h>

#define LANES(bytes) 1
#include "kernels/cpu/vectors.h"

#define PLAIN_WIDEN(stored) (stored)
#define PLAIN_NARROW(value) (value)
#define F16_WIDEN(stored) f16_widen((halves){stored})[0]
#define F16_NARROW(value) f16_narrow((floats){value})[0]
#define BF16_WIDEN(stored) bf16_widen((halves){stored})[0]
#define BF16_NARROW(value) bf16_narrow((floats){value})[0]

/* X(type, in memory, as compared, as added and multiplied, conversion) */
#define TYPES(X)                                       \
    X(ncclInt8, int8_t, int8_t, uint8_t, PLAIN)        \
    X(ncclUint8, uint8_t, uint8_t, uint8_t, PLAIN)     \
    X(ncclInt32, int32_t, int32_t, uint32_t, PLAIN)    \
    X(ncclUint32, uint32_t, uint32_t, uint32_t, PLAIN) \
    X(ncclInt64, int64_t, int64_t, uint64_t, PLAIN)    \
    X(ncclUint64, uint64_t, uint64_t, uint64_t, PLAIN) \
    X(ncclFloat16, uint16_t, float, float, F16)        \
    X(ncclBfloat16, uint16_t, float, float, BF16)      \
    X(ncclFloat32, float, float, float, PLAIN)         \
    X(ncclFloat64, double, double, double, PLAIN)

#define DEFINE_FOLD(type, stored, value, wrapping, conversion)                                  \
    static void fold_##type(ncclRedOp_t op, char *totals, const char *operands, size_t bytes) { \
        for (size_t at = 0; at < bytes; at += sizeof(stored)) {                                 \
            stored total, operand;                                                              \
            memcpy(&total, totals + at, sizeof total);                                          \
            memcpy(&operand, operands + at, sizeof operand);                                    \
            value a = conversion##_WIDEN(total), b = conversion##_WIDEN(operand);               \
            if (op == ncclSum)                                                                  \
                a = (value)((wrapping)a + (wrapping)b);                                         \
            else if (op == ncclProd)                                                            \
                a = (value)((wrapping)a * (wrapping)b);                                         \
            else if (isnan((double)a) || (op == ncclMin ? b < a : b > a))                       \
                a = b;                                                                          \
            total = conversion##_NARROW(a);                                                     \
            memcpy(totals + at, &total, sizeof total);                                          \
        }                                                                                       \
    }
TYPES(DEFINE_FOLD)

#define DEFINE_SCALE(type, stored, value, wrapping, conversion)                                   \
    static void scale_##type(char *values, size_t bytes, int ranks) {                             \
        for (size_t at = 0; at < bytes; at += sizeof(stored)) {                                   \
            stored element;                                                                       \
            memcpy(&element, values + at, sizeof element);                                        \
            element =                                                                             \
                conversion##_NARROW((value)(conversion##_WIDEN(element) * (value)(1.0 / ranks))); \
            memcpy(values + at, &element, sizeof element);                                        \
        }                                                                                         \
    }
TYPES(DEFINE_SCALE)

#define DESCRIBE(type, stored, ...) [type] = {sizeof(stored), fold_##type, scale_##type},
static const struct {
    size_t size;
    void (*fold)(ncclRedOp_t op, char *totals, const char *operands, size_t bytes);
    void (*scale)(char *values, size_t bytes, int ranks);
} types[ncclNumTypes] = {TYPES(DESCRIBE)};

size_t arithmetic_size(ncclDataType_t type) {
    return (unsigned)type < ncclNumTypes ? types[type].size : 0;
}

void arithmetic_scale(ncclDataType_t type, char *values, size_t bytes, int ranks) {
    types[type].scale(values, bytes, ranks);
}

void arithmetic_fold(ncclDataType_t type, ncclRedOp_t op, char *totals, const char *operands,
                     size_t bytes) {
    types[type].fold(op == ncclAvg ? ncclSum : op, totals, operands, bytes);
}
