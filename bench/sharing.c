/* Times allreduces one by one, for sharing.py: sharing BYTES PAUSE_US COUNT
 *
 * Rank 0 prints "ready", and at the end each call's time in nanoseconds, counted from the later
 * rank's start. A count of 0 has no end.
 */
#include <gradbus.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

static void check(int status) {
    if (status < 0) {
        fprintf(stderr, "%s\n", gradbus_last_error());
        exit(1);
    }
}

static int64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

int main(int argc, char **argv) {
    if (argc != 4)
        return 2;
    size_t bytes = strtoul(argv[1], NULL, 10);
    useconds_t pause_us = (useconds_t)strtoul(argv[2], NULL, 10);
    size_t count = strtoul(argv[3], NULL, 10);
    gradbus_client *client;
    gradbus_group *group;
    void *buffer;
    int64_t(*times)[2];
    check(gradbus_connect(NULL, &client));
    check(gradbus_join(client, NULL, &group));
    check(gradbus_alloc(client, bytes, GRADBUS_HOST, &buffer));
    check(gradbus_alloc(client, (count + 1) * sizeof *times, GRADBUS_HOST, (void **)&times));
    check(gradbus_barrier(group, NULL));
    if (gradbus_rank(group) == 0)
        dprintf(STDOUT_FILENO, "ready\n");
    for (size_t call = 0; call < count || !count; call += count > 0) {
        if (pause_us)
            usleep(pause_us);
        times[call][0] = now_ns();
        check(gradbus_allreduce(group, buffer, buffer, bytes / 4, GRADBUS_F32, GRADBUS_SUM, NULL));
        times[call][1] = now_ns();
    }
    check(gradbus_allreduce(group, times, times, 2 * count, GRADBUS_I64, GRADBUS_MAX, NULL));
    for (size_t call = 0; call < count && gradbus_rank(group) == 0; call++)
        printf("%lld\n", (long long)(times[call][1] - times[call][0]));
    gradbus_disconnect(client);
    return 0;
}
