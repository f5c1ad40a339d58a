/* What all of a daemon's jobs and clients share. */
#pragma once

#include "daemon/cluster/cluster.h"
#include "daemon/memory/pager.h"
#include "daemon/memory/user.h"

struct channel;
struct core;
struct group;
struct job;
struct rank_table;

/* The core knows nothing of the layers above it. Through these, its owner attaches them to each new
 * object, to whose events they then subscribe. A failure fails the object's creation. */
struct core_hooks {
    int (*job_created)(struct job *job);
    /* For a group with ranks on other nodes, before it has any memory. Sets its placement. */
    int (*group_spans_nodes)(struct group *group, const struct rank_table *rank_table);
    /* Sets its runner. */
    int (*channel_created)(struct channel *channel);
    /* A client, a job or anything else that keeps the daemon from being idle has come or gone. */
    void (*activity_changed)(struct core *core);
};

struct core {
    const struct core_hooks *hooks;
    const struct options *options; /* only for the loop's thread, since a reload changes them */
    struct loop *loop;
    struct pager pager;
    struct pager urgent_pager; /* for rounds and channels, which must not wait for buffers */
    struct users users;
    struct list clients, jobs;
    struct cluster *cluster; /* NULL on a node that stands alone */
    /* Ranks that sleep in io_uring poll its read end. A socket would tell them of this process's
     * death some milliseconds later, once the kernel has taken the loop's io_uring apart. Both ends
     * are -1 where futexes cannot be awaited through io_uring. */
    int exit_pipe[2];
    uint64_t began_ns;
    bool is_stopping; /* the clients live on, and keep what is in their buffers */
};

void core_init(struct core *core, const struct core_hooks *hooks, const struct options *options,
               struct loop *loop);

const char *core_node_name(const struct core *core);
/* Why this node cannot reach the coordinator. NULL if it can, or is in no cluster. */
const char *core_cluster_trouble(const struct core *core);

static inline bool core_waits_in_io_uring(const struct core *core) {
    return core->exit_pipe[0] >= 0;
}

static inline void core_note_activity(struct core *core) {
    core->hooks->activity_changed(core);
}
