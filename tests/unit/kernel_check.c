/* Checks the kernel that its argument names against the reference. It does without cmocka, so that
 * a cross compiler can build it. */
#include <fenv.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/macros.h"
#include "kernels/cpu/cpu.h"
#include "tests/support/reference.h"
#include "tests/support/require.h"

enum { EXIT_SKIPPED = 77, MOST_SOURCES = 300, DESTINATIONS = 3, GUARD = 0xa5, SLACK = 128 };

extern cpu_reducer *const reducers_wide[DTYPE_COUNT];

struct trial {
    gradbus_dtype dtype;
    gradbus_op op;
    uint32_t sources;
    size_t count;
    uint64_t seed;
    uint64_t (*input)(gradbus_dtype dtype, uint64_t seed, uint32_t rank, uint64_t index);
    bool is_in_place, has_hostile_mode;
};

static void flush_to_zero(void) {
#if defined(__x86_64__)
    __builtin_ia32_ldmxcsr(__builtin_ia32_stmxcsr() | 0x8040);
#else
    uint64_t mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    __asm__ volatile("msr fpcr, %0" : : "r"(mode | 1 << 24));
#endif
}

static void run(const struct cpu_kernel *kernel, const struct trial *trial,
                const struct task *task) {
    if (trial->has_hostile_mode) {
        fesetround(FE_UPWARD);
        flush_to_zero();
    }
    cpu_run_with(kernel, task);
    volatile float tiny = 0x1p-30F;
    volatile float sum = 1 + tiny;
    REQUIRE_THAT((sum > 1) == trial->has_hostile_mode, "the caller's rounding mode was changed");
    fesetenv(FE_DFL_ENV);
}

static void compare(const struct trial *trial, char *const *destinations) {
    for (size_t index = 0; index < trial->count; index++) {
        uint64_t inputs[MOST_SOURCES];
        for (uint32_t source = 0; source < trial->sources; source++)
            inputs[source] = trial->input(trial->dtype, trial->seed, source, index);
        uint64_t expected = reference_reduce(trial->dtype, trial->op, inputs, trial->sources);
        for (size_t to = 0; to < DESTINATIONS; to++) {
            uint64_t found = element_read(trial->dtype, destinations[to], index);
            REQUIRE_THAT(found == expected,
                         "%s of %u %s sources, seed %" PRIu64 ": element %zu of %zu is %#" PRIx64
                         ", not %#" PRIx64,
                         op_names[trial->op], trial->sources, dtype_names[trial->dtype],
                         trial->seed, index, trial->count, found, expected);
        }
    }
    for (size_t to = 0; to < DESTINATIONS; to++) {
        const unsigned char *bytes = (unsigned char *)destinations[to];
        REQUIRE(bytes[-1] == GUARD && bytes[trial->count * reference_size(trial->dtype)] == GUARD);
    }
}

static void check(const struct cpu_kernel *kernel, struct trial trial) {
    size_t size = reference_size(trial.dtype);
    size_t stride = round_up(trial.count * size, 8) + SLACK;
    size_t arrays = trial.sources + DESTINATIONS;
    char *memory = malloc(arrays * stride);
    REQUIRE(memory);
    memset(memory, GUARD, arrays * stride);
    char *starts[MOST_SOURCES + DESTINATIONS] = {0};
    for (uint32_t array = 0; array < arrays; array++) {
        starts[array] = memory + array * stride + (1 + random_mix(trial.seed, array) % 8) * size;
        for (size_t index = 0; array < trial.sources && index < trial.count; index++)
            element_write(trial.dtype, starts[array], index,
                          trial.input(trial.dtype, trial.seed, array, index));
    }
    char **destinations = starts + trial.sources;
    if (trial.is_in_place)
        destinations[trial.seed % DESTINATIONS] = starts[trial.seed % trial.sources];
    run(kernel, &trial,
        &(struct task){(const char *const *)starts, destinations, trial.count, trial.sources,
                       DESTINATIONS, trial.dtype, trial.op});
    compare(&trial, destinations);
    free(memory);
}

static void matches_the_reference_at_any_length_and_alignment(const struct cpu_kernel *kernel) {
    static const struct {
        uint32_t sources;
        size_t count;
    } sizes[] = {{1, 333}, {2, 0},   {2, 1},   {2, 7},    {2, 64},  {2, 9001},
                 {3, 515}, {5, 127}, {7, 400}, {8, 1025}, {300, 71}};
    uint64_t seed = 0;
    for (gradbus_dtype dtype = 0; dtype <= GRADBUS_U64; dtype++)
        for (gradbus_op op = 0; op <= GRADBUS_AVG; op++)
            for (size_t size = 0; size < ARRAY_LENGTH(sizes); size++)
                for (int variant = 0; variant < 4; variant++)
                    check(kernel,
                          (struct trial){dtype, op, sizes[size].sources, sizes[size].count, ++seed,
                                         reference_input, variant & 1, variant & 2});
}

static uint64_t every_value(gradbus_dtype dtype, uint64_t seed, uint32_t rank, uint64_t index) {
    (void)dtype;
    return rank == 0 ? index : random_mix(seed + rank, index) & 0xffff;
}

static void rounds_every_16_bit_value_correctly(const struct cpu_kernel *kernel) {
    for (gradbus_dtype dtype = GRADBUS_F16; dtype <= GRADBUS_BF16; dtype++)
        for (gradbus_op op = 0; op <= GRADBUS_AVG; op++)
            for (uint32_t sources = 1; sources <= 3; sources++)
                check(kernel, (struct trial){dtype, op, sources, 1 << 16, op, every_value});
}

/* Known answers, which hold the reference to account as well. */
static void gives_known_answers(const struct cpu_kernel *kernel) {
    static const struct {
        gradbus_dtype dtype;
        gradbus_op op;
        uint64_t inputs[3], result;
    } cases[] = {
        {GRADBUS_BF16,
         GRADBUS_SUM,
         {0x4380, 0x3f80, 0x3f80},
         0x4381}, /* 256 + 1 + 1: one rounding */
        {GRADBUS_F16, GRADBUS_AVG, {0x7bff, 0x7bff, 0x7bff}, 0x7bff}, /* no overflow on the way */
        {GRADBUS_F32, GRADBUS_SUM, {0x4b800000, 0x3f800000, 0x3f800000}, 0x4b800000}, /* in order */
        {GRADBUS_F32, GRADBUS_MAX, {0x3f800000, 0xffc12345, 0x7f800000}, 0x7fc00000},
        {GRADBUS_F32, GRADBUS_MIN, {0, 0x80000000, 0}, 0x80000000},
        {GRADBUS_I8, GRADBUS_AVG, {0xf9, 0, 0}, 0xfe}, /* -7 / 3 */
        {GRADBUS_U8, GRADBUS_SUM, {200, 100, 1}, 45},
    };
    for (size_t index = 0; index < ARRAY_LENGTH(cases); index++) {
        const uint64_t *inputs = cases[index].inputs;
        const char *sources[] = {(char *)inputs, (char *)(inputs + 1), (char *)(inputs + 2)};
        uint64_t result = 0;
        char *destination = (char *)&result;
        cpu_run_with(kernel, &(struct task){sources, &destination, 1, 3, 1, cases[index].dtype,
                                            cases[index].op});
        REQUIRE_THAT(result == cases[index].result, "case %zu gave %#" PRIx64, index, result);
        REQUIRE(reference_reduce(cases[index].dtype, cases[index].op, inputs, 3) == result);
    }
}

int main(int argc, char **argv) {
    REQUIRE_THAT(argc == 2, "name a kernel");
    static const struct cpu_kernel wide = {"wide", NULL, reducers_wide};
    const struct cpu_kernel *kernel = &wide;
    for (const struct cpu_kernel *const *next = cpu_kernels; strcmp(kernel->name, argv[1]) != 0;) {
        kernel = *next++;
        REQUIRE_THAT(kernel, "there is no kernel %s", argv[1]);
    }
    if (kernel->is_supported && !kernel->is_supported()) {
        printf("skipped: this CPU does not have %s\n", kernel->name);
        return EXIT_SKIPPED;
    }
    gives_known_answers(kernel);
    matches_the_reference_at_any_length_and_alignment(kernel);
    rounds_every_16_bit_value_correctly(kernel);
    return 0;
}
