/* Data-parallel training on Fashion-MNIST: gradbus run -n 4 -- build/examples/train_mlp
 *
 * Each rank takes its share of every batch and adds up its gradient in a daemon buffer. One
 * allreduce sums the buffers in place, and every rank then makes the same update.
 */
#include <getopt.h>
#include <gradbus.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "model.h"

enum { BATCH = 128, REPORT_STEPS = 200, EXIT_USAGE = 2 };
static const float first_rate = 0.1F;
static const float momentum = 0.9F;

struct trainer {
    gradbus_client *client;
    gradbus_group *group;
    size_t rank, ranks;
    struct model *weights, *gradient, *velocity;
};

static void check(int status) {
    if (status < 0) {
        fprintf(stderr, "train_mlp: %s\n", gradbus_last_error());
        exit(EXIT_FAILURE);
    }
}

static void *allocate(const struct trainer *trainer, size_t bytes) {
    void *buffer;
    check(gradbus_alloc(trainer->client, bytes, GRADBUS_HOST, &buffer));
    return buffer;
}

/* Every rank shuffles alike, since all start from the same state. */
static void shuffle(uint32_t *order, size_t count, uint64_t *state) {
    for (uint32_t index = 0; index < count; index++) {
        uint32_t other = random_next(state) % (index + 1);
        order[index] = order[other];
        order[other] = index;
    }
}

/* Returns the loss of this rank's examples. */
static float take_step(const struct trainer *trainer, const struct dataset *data,
                       const uint32_t *batch, size_t batch_size, float rate) {
    float loss = 0;
    memset(trainer->gradient, 0, sizeof *trainer->gradient);
    for (size_t index = trainer->rank; index < batch_size; index += trainer->ranks)
        loss += model_learn(trainer->weights, data->images + (size_t)batch[index] * PIXELS,
                            data->labels[batch[index]], trainer->gradient);

    float *gradient = (float *)trainer->gradient;
    check(gradbus_allreduce(trainer->group, gradient, gradient, MODEL_FLOATS, GRADBUS_F32,
                            GRADBUS_SUM, NULL));

    float *velocity = (float *)trainer->velocity;
    float *weights = (float *)trainer->weights;
    for (size_t index = 0; index < MODEL_FLOATS; index++) {
        /* The tiny term keeps a dead unit's velocity from decaying into slow subnormals. */
        velocity[index] = momentum * velocity[index] + gradient[index] / (float)batch_size + 1e-20F;
        weights[index] -= rate * velocity[index];
    }
    return loss;
}

static void train(const struct trainer *trainer, const struct dataset *data, size_t steps) {
    uint32_t *order = allocate(trainer, data->count * sizeof *order);
    uint64_t state = 1;
    size_t batch_size = data->count < BATCH ? data->count : BATCH;
    size_t batches = data->count / batch_size;
    float loss = 0;
    for (size_t step = 0; step < steps; step++) {
        if (step % batches == 0)
            shuffle(order, data->count, &state);
        float rate = first_rate * (1 - (float)step / (float)steps);
        loss += take_step(trainer, data, order + step % batches * batch_size, batch_size, rate);
        if ((step + 1) % REPORT_STEPS && step + 1 < steps)
            continue;
        check(gradbus_reduce(trainer->group, &loss, &loss, 1, GRADBUS_F32, GRADBUS_SUM, 0, NULL));
        if (trainer->rank == 0)
            printf("step %5zu of %zu  loss %.4f\n", step + 1, steps,
                   loss / (float)((step % REPORT_STEPS + 1) * batch_size));
        loss = 0;
    }
    check(gradbus_free(trainer->client, order));
}

static void report_accuracy(const struct trainer *trainer, const struct dataset *data) {
    uint32_t right = 0;
    for (size_t index = trainer->rank; index < data->count; index += trainer->ranks)
        right +=
            model_predict(trainer->weights, data->images + index * PIXELS) == data->labels[index];
    check(gradbus_reduce(trainer->group, &right, &right, 1, GRADBUS_U32, GRADBUS_SUM, 0, NULL));
    if (trainer->rank == 0)
        printf("test accuracy %.2f%% (%" PRIu32 " of %zu)\n", 100.0 * right / (double)data->count,
               right, data->count);
}

/* Each rank compares its weights with rank 0's, bit for bit, and prints a digest of its own. */
static bool report_agreement(const struct trainer *trainer) {
    const uint8_t *own = (const uint8_t *)trainer->weights;
    uint8_t *first = (uint8_t *)trainer->gradient;
    check(gradbus_broadcast(trainer->group, own, first, sizeof(struct model), GRADBUS_U8, 0, NULL));
    uint32_t agreeing = memcmp(own, first, sizeof(struct model)) == 0;
    check(
        gradbus_allreduce(trainer->group, &agreeing, &agreeing, 1, GRADBUS_U32, GRADBUS_SUM, NULL));
    if (trainer->rank == 0)
        printf("%" PRIu32 " of %zu ranks hold the same weights, bit for bit\n", agreeing,
               trainer->ranks);
    uint64_t digest = UINT64_C(0xcbf29ce484222325);
    for (size_t index = 0; index < sizeof(struct model); index++)
        digest = (digest ^ own[index]) * UINT64_C(0x100000001b3);
    check(gradbus_barrier(trainer->group, NULL));
    printf("weights %016" PRIx64 "\n", digest);
    return agreeing == trainer->ranks;
}

static bool run(const struct dataset *training, const struct dataset *test, size_t steps) {
    struct trainer trainer;
    check(gradbus_connect(NULL, &trainer.client));
    check(gradbus_join(trainer.client, NULL, &trainer.group));
    trainer.rank = (size_t)gradbus_rank(trainer.group);
    trainer.ranks = (size_t)gradbus_size(trainer.group);
    trainer.weights = allocate(&trainer, sizeof(struct model));
    trainer.gradient = allocate(&trainer, sizeof(struct model));
    trainer.velocity = allocate(&trainer, sizeof(struct model));
    if (trainer.rank == 0)
        model_randomise(trainer.weights, 1);
    check(gradbus_broadcast(trainer.group, trainer.weights, trainer.weights, MODEL_FLOATS,
                            GRADBUS_F32, 0, NULL));
    train(&trainer, training, steps);
    report_accuracy(&trainer, test);
    bool agree = report_agreement(&trainer);
    gradbus_disconnect(trainer.client);
    return agree;
}

int main(int argc, char **argv) {
    static const struct option flags[] = {
        {"data", required_argument, NULL, 'd'}, {"steps", required_argument, NULL, 's'}, {0}};
    const char *directory = "/usr/share/datasets/fashion-mnist";
    long steps = 2000;
    bool is_valid = true;
    for (int flag; (flag = getopt_long(argc, argv, "", flags, NULL)) >= 0;) {
        char *rest = "";
        if (flag == 'd')
            directory = optarg;
        if (flag == 's')
            steps = strtol(optarg, &rest, 10);
        is_valid &= flag != '?' && !*rest && steps > 0;
    }
    if (!is_valid || optind < argc) {
        fputs("Usage: train_mlp [--steps COUNT] [--data DIRECTORY]\n", stderr);
        return EXIT_USAGE;
    }
    setvbuf(stdout, NULL, _IOLBF, 0);
    struct dataset training = {0};
    struct dataset test = {0};
    bool succeeded = dataset_load(&training, directory, "train") &&
                     dataset_load(&test, directory, "t10k") && run(&training, &test, (size_t)steps);
    dataset_free(&training);
    dataset_free(&test);
    return succeeded ? EXIT_SUCCESS : EXIT_FAILURE;
}
