/* Sums a buffer across ranks. Try: gradbus run -n 4 -- build/examples/allreduce */
#include <gradbus.h>
#include <stdio.h>
#include <stdlib.h>

static void check(int status) {
    if (status < 0) {
        fprintf(stderr, "%s\n", gradbus_last_error());
        exit(1);
    }
}

int main(void) {
    enum { COUNT = 1 << 20 };
    gradbus_client *client;
    gradbus_group *group;
    float *data;
    check(gradbus_connect(NULL, &client));
    check(gradbus_join(client, NULL, &group));
    check(gradbus_alloc(client, COUNT * sizeof *data, GRADBUS_HOST, (void **)&data));

    for (int i = 0; i < COUNT; i++)
        data[i] = (float)gradbus_rank(group) + 1;
    check(gradbus_allreduce(group, data, data, COUNT, GRADBUS_F32, GRADBUS_SUM, NULL));
    printf("rank %d of %d: the sum is %g\n", gradbus_rank(group), gradbus_size(group), data[0]);

    gradbus_leave(group);
    gradbus_disconnect(client);
    return 0;
}
