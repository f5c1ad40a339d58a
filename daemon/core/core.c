#include "daemon/core/core.h"

#include "base/clock.h"

void core_init(struct core *core, const struct core_hooks *hooks, const struct options *options,
               struct loop *loop) {
    *core = (struct core){hooks,
                          options,
                          loop,
                          .users.options = options,
                          .exit_pipe = {-1, -1},
                          .began_ns = clock_now_ns()};
    pager_init(&core->pager, loop);
    pager_init(&core->urgent_pager, loop);
    list_init(&core->users.all);
    list_init(&core->clients);
    list_init(&core->jobs);
}

const char *core_node_name(const struct core *core) {
    return core->cluster ? cluster_self(core->cluster)->name : core->options->cluster.node;
}

const char *core_cluster_trouble(const struct core *core) {
    return core->cluster ? cluster_trouble(core->cluster) : NULL;
}
