/* A rank that does what each line of its input says, and answers "done" or the failure. It checks
 * each result that it waits for, and a wrong one ends it with status 1.
 *
 *   join NAME      join that group, as the environment's rank
 *   leave, split, abort REASON, recv RANK
 *   sum COUNT      a blocking allreduce of that many floats
 *   sums COUNT     so many of them, of 1 float, 2 floats and so on
 *   barrier MS     with that timeout
 *   start COUNT    one that it does not wait for
 *   lag MS         sum for ever, and sleep so long before each
 *   alloc BYTES    allocate host memory; gpu BYTES does so on GPU 0
 *   free           free the last of those
 *   enrol NAME     become a member, one of the world's size
 *                  with the options TEST_QUORUM, TEST_DEADLINE_MS and TEST_BATCH
 *   await          until a gradient is wanted
 *   submit, take
 */
#include <gradbus.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "tests/support/require.h"

enum { MOST_REQUESTS = 1024, MOST_FLOATS = 1 << 18, GRADIENT_FLOATS = 256 };

static gradbus_client *client;
static gradbus_group *group;
static gradbus_accumulator *accumulator;
static void *buffer;
static gradbus_request *requests[MOST_REQUESTS];
static size_t request_count;

static float pattern(size_t index, uint64_t factor) {
    return (float)(factor * (1 + index % 251));
}

static void fill(float *floats, size_t count, uint64_t factor) {
    for (size_t index = 0; index < count; index++)
        floats[index] = pattern(index, factor);
}

static void verify(const float *floats, size_t count, uint64_t factor) {
    for (size_t index = 0; index < count; index++)
        REQUIRE_THAT(floats[index] == pattern(index, factor), "wrong result at element %zu", index);
}

static int sum(size_t count) {
    static void *floats;
    int status =
        floats ? 0 : gradbus_alloc(client, MOST_FLOATS * sizeof(float), GRADBUS_HOST, &floats);
    if (status < 0)
        return status;
    fill(floats, count, (uint64_t)gradbus_rank(group) + 1);
    status = gradbus_allreduce(group, floats, floats, count, GRADBUS_F32, GRADBUS_SUM, NULL);
    uint64_t size = (uint64_t)gradbus_size(group);
    if (status == 0)
        verify(floats, count, size * (size + 1) / 2);
    return status;
}

/* All such calls share one input that never changes, so a peer's `sum` can check its result. */
static int start_sum(size_t count) {
    static float *input;
    if (!input) {
        int status =
            gradbus_alloc(client, sizeof(float[2][MOST_FLOATS]), GRADBUS_HOST, (void **)&input);
        if (status < 0)
            return status;
        fill(input, MOST_FLOATS, (uint64_t)gradbus_rank(group) + 1);
    }
    return gradbus_allreduce(group, input, input + MOST_FLOATS, count, GRADBUS_F32, GRADBUS_SUM,
                             &(gradbus_call){.request = &requests[request_count++]});
}

static int sum_often(size_t times) {
    int status = 0;
    for (size_t count = 1; status == 0 && count <= times; count++)
        status = sum(count);
    return status;
}

static int barrier(size_t ms) {
    return gradbus_barrier(group, &(gradbus_call){.timeout_ms = ms});
}

static int allocate(size_t bytes, int device) {
    void *fresh;
    int status = gradbus_alloc(client, bytes, device, &fresh);
    buffer = status == 0 ? fresh : buffer;
    return status;
}

static int lag(size_t ms) {
    int status = 0;
    for (; status == 0; status = sum(1024))
        usleep((useconds_t)ms * 1000);
    return status;
}

static double setting(const char *name) {
    const char *text = getenv(name);
    return text ? strtod(text, NULL) : 0;
}

static int enrol(const char *member) {
    const char *size = getenv("GRADBUS_WORLD_SIZE");
    gradbus_accumulator_options options = {.member = member,
                                           .divide_by = GRADBUS_DIVIDE_BY_NOTHING,
                                           .quorum = setting("TEST_QUORUM"),
                                           .deadline_ms = (uint64_t)setting("TEST_DEADLINE_MS"),
                                           .batch_size = (uint64_t)setting("TEST_BATCH"),
                                           .first_members = size ? strtoul(size, NULL, 10) : 1};
    return gradbus_accumulator_join(NULL, GRADIENT_FLOATS, GRADBUS_F32, &options, &accumulator);
}

/* It has no model to give or take. */
static int await_round(void) {
    uint32_t events = 0;
    int status = 0;
    while (status == 0 && !(events & GRADBUS_EVENT_WANTS_GRADIENT)) {
        status = gradbus_accumulator_wait(accumulator, GRADBUS_EVENTS_TO_ACT_ON, &events, NULL);
        if (status == 0 && (events & GRADBUS_EVENT_WANTS_STATE))
            status = gradbus_accumulator_give_state(accumulator, NULL, 0, NULL);
        if (status == 0 && (events & GRADBUS_EVENT_HAS_STATE))
            status = gradbus_accumulator_take_state(accumulator, NULL, 0, NULL);
    }
    return status;
}

static int submit(void) {
    int status = await_round();
    void *slot;
    if (status == 0)
        status = gradbus_accumulator_slot(accumulator, &slot, NULL);
    if (status != 0)
        return status;
    fill(slot, GRADIENT_FLOATS, 1);
    return gradbus_accumulator_submit(accumulator, 1, NULL);
}

static int take(void) {
    uint32_t events;
    int status = gradbus_accumulator_wait(accumulator, GRADBUS_EVENT_HAS_RESULT, &events, NULL);
    gradbus_receipt receipt = {sizeof receipt};
    if (status == 0)
        status = gradbus_accumulator_take(accumulator, &receipt, NULL);
    if (status < 0)
        return status;
    REQUIRE(receipt.gradient);
    verify(receipt.gradient, GRADIENT_FLOATS, receipt.gradients);
    return gradbus_accumulator_release(accumulator, NULL);
}

static int act(const char *verb, const char *word) {
    size_t number = strtoul(word, NULL, 10);
    gradbus_group *child;
    if (strcmp(verb, "join") == 0)
        return gradbus_join(client, &(gradbus_join_options){.name = word}, &group);
    if (strcmp(verb, "leave") == 0)
        return gradbus_leave(group), 0;
    if (strcmp(verb, "abort") == 0)
        return gradbus_abort(group, word);
    if (strcmp(verb, "split") == 0)
        return gradbus_split(group, 0, 0, &child, NULL);
    if (strcmp(verb, "sum") == 0)
        return sum(number);
    if (strcmp(verb, "start") == 0 && request_count < MOST_REQUESTS)
        return start_sum(number);
    if (strcmp(verb, "sums") == 0)
        return sum_often(number);
    if (strcmp(verb, "barrier") == 0)
        return barrier(number);
    if (strcmp(verb, "lag") == 0)
        return lag(number);
    if (strcmp(verb, "recv") == 0)
        return gradbus_recv(group, &(float){0}, 1, GRADBUS_F32, (int)number, NULL);
    if (strcmp(verb, "alloc") == 0 || strcmp(verb, "gpu") == 0)
        return allocate(number, *verb == 'g' ? 0 : GRADBUS_HOST);
    if (strcmp(verb, "free") == 0)
        return gradbus_free(client, buffer);
    if (strcmp(verb, "enrol") == 0)
        return enrol(word);
    if (strcmp(verb, "await") == 0)
        return await_round();
    if (strcmp(verb, "submit") != 0 && strcmp(verb, "take") != 0)
        abort();
    return *verb == 's' ? submit() : take();
}

static int report(int status) {
    if (status < 0)
        printf("%s: %s\n", gradbus_status_name(status), gradbus_last_error());
    else
        puts("done");
    fflush(stdout);
    return status;
}

int main(void) {
    if (report(gradbus_connect(NULL, &client)) < 0)
        return 1;
    for (char line[512]; fgets(line, sizeof line, stdin);) {
        line[strcspn(line, "\n")] = '\0';
        char *word = line + strcspn(line, " ");
        if (*word)
            *word++ = '\0';
        report(act(line, word));
    }
    gradbus_accumulator_leave(accumulator);
    gradbus_disconnect(client);
    while (request_count--)
        if (requests[request_count])
            gradbus_wait(requests[request_count]);
    return 0;
}
