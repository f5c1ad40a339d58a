/* counting_member INDEX EVICTION_MS: a member whose gradients are 1 at that index, so that the
 * model counts how many of each member's have gone into it. After each round it prints the version,
 * the members, how many gradients it has submitted, and the model. */
#include <gradbus.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "tests/support/require.h"

enum { COUNT = 4, PAUSE_US = 2000 };

static gradbus_accumulator *accumulator;
static double model[COUNT];
static uint64_t submitted;

static int contribute(long own) {
    void *slot;
    int status = gradbus_accumulator_slot(accumulator, &slot, NULL);
    if (status < 0)
        return status;
    for (long index = 0; index < COUNT; index++)
        ((double *)slot)[index] = index == own;
    usleep(PAUSE_US);
    submitted++;
    return gradbus_accumulator_submit(accumulator, 1, NULL);
}

static int apply(void) {
    gradbus_receipt receipt = {sizeof receipt};
    int status = gradbus_accumulator_take(accumulator, &receipt, NULL);
    if (status < 0)
        return status;
    for (size_t index = 0; receipt.gradient && index < COUNT; index++)
        model[index] += ((const double *)receipt.gradient)[index];
    printf("%" PRIu64 " %u %" PRIu64 " %.0f %.0f %.0f %.0f\n", receipt.version, receipt.members,
           submitted, model[0], model[1], model[2], model[3]);
    return gradbus_accumulator_release(accumulator, NULL);
}

static int act(long own) {
    uint32_t events;
    gradbus_part part = {model, sizeof model};
    int status = gradbus_accumulator_wait(accumulator, GRADBUS_EVENTS_TO_ACT_ON, &events, NULL);
    if (status < 0)
        return status;
    if (events & GRADBUS_EVENT_HAS_STATE)
        return gradbus_accumulator_take_state(accumulator, &part, 1, NULL);
    if (events & GRADBUS_EVENT_WANTS_STATE)
        return gradbus_accumulator_give_state(accumulator, &part, 1, NULL);
    return events & GRADBUS_EVENT_HAS_RESULT ? apply() : contribute(own);
}

int main(int argc, char **argv) {
    REQUIRE(argc == 3);
    setvbuf(stdout, NULL, _IOLBF, 0);
    gradbus_accumulator_options options = {
        sizeof options,
        .device = GRADBUS_HOST,
        .divide_by = GRADBUS_DIVIDE_BY_NOTHING,
        .eviction_ms = (uint32_t)strtoul(argv[2], NULL, 10),
    };
    REQUIRE(gradbus_accumulator_join(NULL, COUNT, GRADBUS_F64, &options, &accumulator) == 0);
    for (long own = strtol(argv[1], NULL, 10);;) {
        int status = act(own);
        if (status < 0) {
            printf("%s: %s\n", gradbus_status_name(status), gradbus_last_error());
            usleep(PAUSE_US);
        }
    }
}
