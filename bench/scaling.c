/* Makes COUNT things of one KIND, uses them and frees them. scaling.py measures what that costs.
 *
 *   scaling KIND COUNT
 *
 * When all of them exist it prints a line, and waits for one.
 */
#include <gradbus.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

enum { PAGE_BYTES = 4096, FLOATS = 1024, PAIRING_RANKS = 64 };

static int count;

static void must(int status) {
    if (status >= 0)
        return;
    fprintf(stderr, "%s\n", gradbus_last_error());
    exit(EXIT_FAILURE);
}

static void *pointers(void) {
    void *array = calloc((size_t)count, sizeof(void *));
    if (!array)
        abort();
    return array;
}

static void show_peak(void) {
    puts("peak");
    fflush(stdout);
    getchar();
}

static gradbus_client *connect_to(const char *job) {
    gradbus_client *client;
    must(gradbus_connect(&(gradbus_connect_options){.job = job}, &client));
    return client;
}

static gradbus_group *join(gradbus_client *client, const char *name, int rank, int size) {
    gradbus_join_options options = {
        .flags = GRADBUS_JOIN_RANK, .name = name, .rank = rank, .world_size = size};
    gradbus_group *group;
    must(gradbus_join(client, &options, &group));
    return group;
}

static void *allocate(gradbus_client *client, size_t bytes) {
    void *buffer;
    must(gradbus_alloc(client, bytes, GRADBUS_HOST, &buffer));
    return buffer;
}

static void sum(gradbus_group *group, void *floats, const gradbus_call *call) {
    must(gradbus_allreduce(group, floats, floats, FLOATS, GRADBUS_F32, GRADBUS_SUM, call));
}

static void run_ranks(int size, void (*use)(gradbus_group *group, void *floats)) {
    int rank = size - 1;
    for (pid_t child; rank > 0 && (child = fork()) != 0; rank--)
        if (child < 0)
            abort();
    gradbus_client *client = connect_to("scaling");
    gradbus_group *group = join(client, "world", rank, size);
    use(group, allocate(client, PAGE_BYTES));
    must(gradbus_barrier(group, NULL));
    if (rank == 0)
        show_peak();
    must(gradbus_barrier(group, NULL));
    gradbus_disconnect(client);
    for (int status; wait(&status) > 0;)
        if (status)
            exit(EXIT_FAILURE);
}

static void sum_once(gradbus_group *group, void *floats) {
    sum(group, floats, NULL);
}

/* All go through the pairs in one order, so that blocking transfers cannot deadlock. */
static void transfer_in_pairs(gradbus_group *group, void *floats) {
    int rank = gradbus_rank(group);
    int left = count;
    for (int high = 1; high < PAIRING_RANKS; high++) {
        for (int low = 0; low < high && left > 0; low++, left--) {
            if (rank == low)
                must(gradbus_send(group, floats, 1, GRADBUS_F32, high, NULL));
            if (rank == high)
                must(gradbus_recv(group, floats, 1, GRADBUS_F32, low, NULL));
        }
    }
}

static void make_ranks(void) {
    run_ranks(count, sum_once);
}

static void make_pairs(void) {
    run_ranks(PAIRING_RANKS, transfer_in_pairs);
}

/* Every other one is replaced by a larger one, which fits none of the holes. */
static void make_buffers(void) {
    gradbus_client *client = connect_to("scaling");
    void **buffers = pointers();
    for (int index = 0; index < count; index++)
        buffers[index] = allocate(client, PAGE_BYTES);
    for (int index = 0; index < count; index += 2)
        must(gradbus_free(client, buffers[index]));
    for (int index = 0; index < count; index += 2)
        buffers[index] = allocate(client, 2 * PAGE_BYTES);
    show_peak();
    for (int index = 0; index < count; index++)
        must(gradbus_free(client, buffers[index]));
    gradbus_disconnect(client);
    free(buffers);
}

static void make_groups(void) {
    gradbus_client *client = connect_to("scaling");
    gradbus_group **groups = pointers();
    void *floats = allocate(client, PAGE_BYTES);
    for (int index = 0; index < count; index++) {
        char name[32];
        snprintf(name, sizeof name, "group %d", index);
        groups[index] = join(client, name, 0, 1);
        sum(groups[index], floats, NULL);
    }
    show_peak();
    for (int index = count; index--;)
        gradbus_leave(groups[index]);
    gradbus_disconnect(client);
    free(groups);
}

static void make_jobs(void) {
    gradbus_client **clients = pointers();
    for (int index = 0; index < count; index++) {
        char name[32];
        snprintf(name, sizeof name, "job %d", index);
        clients[index] = connect_to(name);
        sum(join(clients[index], "world", 0, 1), allocate(clients[index], PAGE_BYTES), NULL);
    }
    show_peak();
    for (int index = 0; index < count; index++)
        gradbus_disconnect(clients[index]);
    free(clients);
}

/* Rank 1 starts none until rank 0 has started all, on two channels. */
static void make_operations(void) {
    gradbus_client *client = connect_to("scaling");
    gradbus_group *groups[2];
    gradbus_request *joining;
    must(gradbus_join_start(client,
                            &(gradbus_join_options){.flags = GRADBUS_JOIN_RANK, .world_size = 2},
                            &groups[0], &joining));
    groups[1] = join(client, "world", 1, 2);
    must(gradbus_wait(joining));
    gradbus_request **requests[2] = {pointers(), pointers()};
    for (int rank = 0; rank < 2; rank++) {
        float *floats = allocate(client, (size_t)count * sizeof *floats);
        for (int index = 0; index < count; index++)
            must(gradbus_allreduce(groups[rank], floats + index, floats + index, 1, GRADBUS_F32,
                                   GRADBUS_SUM,
                                   &(gradbus_call){.channel = (uint32_t)index % 2,
                                                   .request = &requests[rank][index]}));
    }
    show_peak();
    for (int index = 0; index < 2 * count; index++)
        must(gradbus_wait(requests[index % 2][index / 2]));
    gradbus_disconnect(client);
    free(requests[0]);
    free(requests[1]);
}

static void make_tensors(void) {
    gradbus_client *client = connect_to("scaling");
    gradbus_set *set;
    must(gradbus_set_new(join(client, "world", 0, 1), NULL, &set));
    char name[32];
    for (int index = 0; index < count; index++) {
        snprintf(name, sizeof name, "tensor %d", index);
        must(gradbus_set_declare(set, name, GRADBUS_F32, &(size_t){16}, 1, GRADBUS_ROLE_PARAMETER));
    }
    must(gradbus_set_commit(set, NULL));
    for (int index = 0; index < count; index++) {
        snprintf(name, sizeof name, "tensor %d", index);
        must(gradbus_set_ready(set, name, NULL));
    }
    must(gradbus_set_finish(set, NULL));
    show_peak();
    gradbus_set_free(set);
    gradbus_disconnect(client);
}

int main(int argc, char **argv) {
    static const struct {
        const char *name;
        void (*make)(void);
    } kinds[] = {
        {"ranks", make_ranks},     {"pairs", make_pairs}, {"buffers", make_buffers},
        {"groups", make_groups},   {"jobs", make_jobs},   {"operations", make_operations},
        {"tensors", make_tensors},
    };
    count = argc == 3 ? atoi(argv[2]) : 0;
    for (size_t index = 0; count > 0 && index < sizeof kinds / sizeof *kinds; index++) {
        if (strcmp(argv[1], kinds[index].name) == 0) {
            kinds[index].make();
            return EXIT_SUCCESS;
        }
    }
    fputs("Usage: scaling KIND COUNT\n", stderr);
    return EXIT_FAILURE;
}
