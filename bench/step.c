/* One rank of step.py: step tensors [ORDINAL] | overlap work|sleep | hazards
 *
 * Each figure is the slowest rank's median, and the things that are compared take turns.
 */
#include <gradbus.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { MOST_TENSORS = 1000, MOST_TURNS = 400 };

static gradbus_client *client;
static gradbus_group *group;

static void check(int status) {
    if (status < 0) {
        fprintf(stderr, "%s\n", gradbus_last_error());
        exit(EXIT_FAILURE);
    }
}

static double clock_us(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return (double)now.tv_sec * 1e6 + (double)now.tv_nsec / 1e3;
}

static double now_us(void) {
    return clock_us(CLOCK_MONOTONIC);
}

static double start_together(void) {
    check(gradbus_barrier(group, NULL));
    return now_us();
}

static int ascending(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static double slowest_median(double *times_us, size_t count) {
    qsort(times_us, count, sizeof *times_us, ascending);
    double median = times_us[count / 2];
    check(gradbus_allreduce(group, &median, &median, 1, GRADBUS_F64, GRADBUS_MAX, NULL));
    return median;
}

static void report(const char *name, double *times_us, size_t count) {
    double median = slowest_median(times_us, count);
    if (gradbus_rank(group) == 0)
        printf("result %s %.4f\n", name, median);
}

/* A set of equal tensors, and one plain buffer as large as all of them. */
struct model {
    gradbus_set *set;
    size_t tensors, floats; /* in each */
    int device;
    char names[MOST_TENSORS][48];
    float *gradients[MOST_TENSORS], *plain;
};

static void model_init(struct model *model, size_t tensors, size_t floats, int device) {
    *model = (struct model){NULL, tensors, floats, device};
    gradbus_set_options options = {sizeof options, GRADBUS_SET_DEVICE, device};
    check(gradbus_set_new(group, &options, &model->set));
    for (size_t index = 0; index < tensors; index++) {
        snprintf(model->names[index], sizeof model->names[index],
                 "encoder.layers.%zu.attention.weight", index);
        check(gradbus_set_declare(model->set, model->names[index], GRADBUS_F32, &floats, 1,
                                  GRADBUS_ROLE_GRADIENT));
    }
    check(gradbus_set_commit(model->set, NULL));
    for (size_t index = 0; index < tensors; index++) {
        gradbus_tensor tensor = {sizeof tensor};
        check(gradbus_set_find(model->set, model->names[index], &tensor));
        model->gradients[index] = tensor.gradient;
    }
    check(gradbus_alloc(client, tensors * floats * sizeof(float), device, (void **)&model->plain));
}

/* On the host, as a backward pass would. Otherwise the sums stay in one core's cache. */
static void rewrite(const struct model *model, float *floats) {
    float value = (float)gradbus_rank(group);
    for (size_t at = 0; model->device == GRADBUS_HOST && at < model->floats; at++)
        floats[at] = value;
}

static double time_plain(const struct model *model) {
    for (size_t index = 0; index < model->tensors; index++)
        rewrite(model, model->plain + index * model->floats);
    double began_us = start_together();
    check(gradbus_allreduce(group, model->plain, model->plain, model->tensors * model->floats,
                            GRADBUS_F32, GRADBUS_SUM, NULL));
    return now_us() - began_us;
}

static double time_step(const struct model *model, void (*compute)(void)) {
    for (size_t index = model->tensors; index--;)
        rewrite(model, model->gradients[index]);
    double began_us = start_together();
    for (size_t index = model->tensors; index--;) {
        if (compute)
            compute();
        check(gradbus_set_ready(model->set, model->names[index], NULL));
    }
    check(gradbus_set_finish(model->set, NULL));
    double time_us = now_us() - began_us;
    for (size_t index = 0; model->device == GRADBUS_HOST && index < model->tensors; index++) {
        if (model->gradients[index][model->floats - 1] != (float)(gradbus_size(group) - 1) / 2) {
            fputs("wrong average\n", stderr);
            exit(EXIT_FAILURE);
        }
    }
    return time_us;
}

static void measure_tensors(int device) {
    static struct model model;
    static double plain_us[MOST_TURNS];
    static double step_us[MOST_TURNS];
    model_init(&model, MOST_TENSORS, 1024, device);
    for (size_t turn = 0; turn < MOST_TURNS; turn++) {
        plain_us[turn] = time_plain(&model);
        step_us[turn] = time_step(&model, NULL);
    }
    report("allreduce", plain_us, MOST_TURNS);
    report("step", step_us, MOST_TURNS);
}

/* A tensor's share of the backward pass: time on a CPU, or the wait for an accelerator. */
static double share_us;

static void work(void) {
    double until_us = clock_us(CLOCK_THREAD_CPUTIME_ID) + share_us;
    volatile double value = 1;
    while (clock_us(CLOCK_THREAD_CPUTIME_ID) < until_us)
        for (int count = 0; count < 1000; count++)
            value = value * 0.5 + 1;
}

static void sleep_instead(void) {
    nanosleep(&(struct timespec){(long)(share_us / 1e6), (long)(share_us * 1e3) % 1000000000},
              NULL);
}

static double time_backward(const struct model *model, void (*compute)(void)) {
    double began_us = start_together();
    for (size_t index = 0; index < model->tensors; index++)
        compute();
    return now_us() - began_us;
}

static void measure_overlap(void (*compute)(void)) {
    enum { TURNS = 5 };
    static struct model model;
    double plain_us[TURNS];
    double backward_us[TURNS];
    double step_us[TURNS];
    model_init(&model, 100, 1 << 18, GRADBUS_HOST);
    time_plain(&model);
    plain_us[0] = time_plain(&model);
    share_us = slowest_median(plain_us, 1) / (double)model.tensors;
    for (size_t turn = 0; turn < TURNS; turn++) {
        plain_us[turn] = time_plain(&model);
        backward_us[turn] = time_backward(&model, compute);
        step_us[turn] = time_step(&model, compute);
    }
    report("allreduce", plain_us, TURNS);
    report("backward", backward_us, TURNS);
    report("step", step_us, TURNS);
}

/* Rank 0 makes all its calls before the others make any, so that every one is outstanding. */
static void measure_outstanding(size_t calls) {
    enum { CHANNELS = 4, FLOATS = 16 };
    gradbus_request **requests = calloc(calls, sizeof(void *));
    float *floats;
    check(requests ? gradbus_alloc(client, (calls + 1) * FLOATS * sizeof *floats, GRADBUS_HOST,
                                   (void **)&floats)
                   : GRADBUS_ENOMEM);
    const gradbus_call aside = {sizeof aside, .channel = CHANNELS};
    if (gradbus_rank(group))
        check(gradbus_barrier(group, &aside));
    unsigned seed = 1;
    double began_us = now_us();
    for (size_t index = 0; index < calls; index++) {
        float *own = floats + (size_t)rand_r(&seed) % (calls * FLOATS);
        gradbus_call call = {sizeof call, .channel = index % CHANNELS, .request = &requests[index]};
        check(gradbus_allreduce(group, own, own, FLOATS, GRADBUS_F32, GRADBUS_SUM, &call));
    }
    if (gradbus_rank(group) == 0) {
        printf("result %zu %.4f\n", calls, (now_us() - began_us) / (double)calls);
        check(gradbus_barrier(group, &aside));
    }
    for (size_t index = 0; index < calls; index++)
        check(gradbus_wait(requests[index]));
    check(gradbus_free(client, floats));
    free(requests);
}

static double time_lone_calls(gradbus_group *on) {
    enum { CALLS = 2000 };
    float value = 0;
    double began_us = start_together();
    for (int count = 0; count < CALLS; count++)
        check(gradbus_allreduce(on, &value, &value, 1, GRADBUS_F32, GRADBUS_SUM, NULL));
    return (now_us() - began_us) / CALLS;
}

static void measure_hazards(void) {
    static double alone_us[MOST_TURNS];
    static double beside_us[MOST_TURNS];
    gradbus_group *bare;
    check(gradbus_split(group, 0, 0, &bare, NULL));
    for (uint32_t channel = 0; channel < 5; channel++)
        check(gradbus_barrier(group, &(gradbus_call){sizeof(gradbus_call), .channel = channel}));
    for (size_t turn = 0; turn < MOST_TURNS; turn++) {
        alone_us[turn] = time_lone_calls(bare);
        beside_us[turn] = time_lone_calls(group);
    }
    report("alone", alone_us, MOST_TURNS);
    report("beside", beside_us, MOST_TURNS);
    for (size_t calls = 1000; calls <= 100000; calls *= 10)
        measure_outstanding(calls);
}

int main(int argc, char **argv) {
    check(gradbus_connect(NULL, &client));
    check(gradbus_join(client, NULL, &group));
    if (argc > 1 && strcmp(argv[1], "tensors") == 0)
        measure_tensors(argc > 2 ? (int)strtol(argv[2], NULL, 10) : GRADBUS_HOST);
    else if (argc > 2 && strcmp(argv[1], "overlap") == 0)
        measure_overlap(strcmp(argv[2], "sleep") == 0 ? sleep_instead : work);
    else
        measure_hazards();
    gradbus_disconnect(client);
    return EXIT_SUCCESS;
}
