#include "daemon/bootstrap/join_registry.h"

#include <stdlib.h>

#include "base/random.h"
#include "daemon/bootstrap/join.h"
#include "daemon/cluster/cluster.h"

struct joining_node {
    struct list link;
    struct node node;
    uint64_t join_id, gpu_staging_bytes;
    struct waiters waiters;
    uint32_t number; /* in the rank table, plus 1 */
};

struct entry {
    struct join_registry *registry;
    struct list link;
    struct join_key key;
    uint32_t size, options;
    struct list joiners;

    /* For a join that has failed. Its joiners are then the nodes that have been told. */
    int status;
    char text[ERROR_TEXT_BYTES];

    struct loop_timer expiry;

    struct {
        struct joining_node *joiner;
        int32_t pid;
    } ranks[];
};

void join_registry_init(struct join_registry *registry, struct core *core) {
    registry->core = core;
    list_init(&registry->entries);
}

static void remove_joining_node(struct entry *entry, struct joining_node *joiner) {
    for (uint32_t rank = 0; rank < entry->size; rank++)
        if (entry->ranks[rank].joiner == joiner)
            entry->ranks[rank].joiner = NULL;
    list_remove(&joiner->link);
    free(joiner);
}

static void free_entry(struct entry *entry) {
    for (struct list *link; (link = list_pop(&entry->joiners));)
        free(CONTAINER_OF(link, struct joining_node, link));
    loop_timer_stop(&entry->expiry);
    list_remove(&entry->link);
    free(entry);
}

static void on_expiry(struct loop_timer *timer) {
    free_entry(CONTAINER_OF(timer, struct entry, expiry));
}

/* With this thread's last error. */
static void refuse(struct join_registry *registry, uint64_t node, uint64_t join_id,
                   const struct join_key *key, int status) {
    struct refusal_message refusal = {{MESSAGE_REFUSAL, 0, join_id}, *key, status};
    text_copy(refusal.text, error_text(), sizeof refusal.text);
    cluster_tell_node(registry->core->cluster, node, &refusal, sizeof refusal);
}

static void fail(struct entry *entry, int status) {
    entry->status = status;
    text_copy(entry->text, error_text(), sizeof entry->text);
    LIST_FOR_EACH_OF (const struct joining_node, joiner, &entry->joiners)
        refuse(entry->registry, joiner->node.id, joiner->join_id, &entry->key, status);
    loop_timer_start(entry->registry->core->loop, &entry->expiry,
                     status == GRADBUS_ETIMEOUT ? 0 : JOIN_FAILURE_MEMORY_NS);
}

static void conclude(struct entry *entry) {
    size_t node_count = 0;
    for (uint32_t rank = 0; rank < entry->size; rank++)
        if (!entry->ranks[rank].joiner->number)
            entry->ranks[rank].joiner->number = (uint32_t)++node_count;
    size_t bytes = sizeof(struct rank_table_message) + node_count * sizeof(struct node) +
                   entry->size * sizeof(struct rank_table_rank);
    struct rank_table_message *rank_table = calloc(1, bytes);
    if (!rank_table) {
        fail(entry, ERROR_SYSTEM(errno, "the coordinator cannot form the group"));
        return;
    }
    *rank_table = (struct rank_table_message){{MESSAGE_RANK_TABLE, (uint32_t)node_count},
                                              random_id(),
                                              UINT64_MAX,
                                              entry->key,
                                              entry->size,
                                              entry->options};
    struct rank_table_rank *ranks = (struct rank_table_rank *)&rank_table->nodes[node_count];
    for (uint32_t rank = 0; rank < entry->size; rank++) {
        const struct joining_node *joiner = entry->ranks[rank].joiner;
        ranks[rank] = (struct rank_table_rank){joiner->number - 1, entry->ranks[rank].pid};
        rank_table->nodes[joiner->number - 1] = joiner->node;
        rank_table->gpu_staging_bytes =
            MIN(rank_table->gpu_staging_bytes, joiner->gpu_staging_bytes);
    }
    LIST_FOR_EACH_OF (const struct joining_node, joiner, &entry->joiners) {
        rank_table->head.id = joiner->join_id;
        cluster_tell_node(entry->registry->core->cluster, joiner->node.id, rank_table, bytes);
    }
    free(rank_table);
    free_entry(entry);
}

static struct entry *find_entry(const struct join_registry *registry, const struct join_key *key) {
    LIST_FOR_EACH_OF (struct entry, entry, &registry->entries)
        if (join_keys_match(&entry->key, key))
            return entry;
    return NULL;
}

static struct joining_node *find_joining_node(const struct entry *entry, uint64_t node) {
    LIST_FOR_EACH_OF (struct joining_node, joiner, &entry->joiners)
        if (joiner->node.id == node)
            return joiner;
    return NULL;
}

static struct entry *new_entry(struct join_registry *registry,
                               const struct arrival_report *report) {
    struct entry *entry = calloc(1, sizeof *entry + report->size * sizeof *entry->ranks);
    if (!entry)
        return NULL;
    *entry = (struct entry){registry, .key = report->key, .size = report->size,
                            .options = report->options};
    list_init(&entry->joiners);
    loop_timer_init(&entry->expiry, on_expiry);
    list_append(&registry->entries, &entry->link);
    return entry;
}

static int check_against_others(const struct entry *entry, const struct node *from,
                                const struct arrival_report *report) {
    uint32_t other = 0;
    while (!entry->ranks[other].joiner)
        other++;
    const struct arrived_rank *arrived = report->local_ranks;
    if (report->size != entry->size || report->options != entry->options) {
        bool is_size = report->size != entry->size;
        int status =
            ERROR(GRADBUS_EMISMATCH,
                  "rank %u (pid %d on node %s) gave %s %u, rank %u (pid %d on node %s) %s %u",
                  arrived->rank, arrived->pid, from->name, is_size ? "a size of" : "the flags",
                  is_size ? report->size : report->options, other, entry->ranks[other].pid,
                  entry->ranks[other].joiner->node.name, is_size ? "a size of" : "the flags",
                  is_size ? entry->size : entry->options);
        const struct sides sides = {2,
                                    {arrived->rank, other},
                                    {waiters_site_of(&report->waiters, arrived->rank),
                                     waiters_site_of(&entry->ranks[other].joiner->waiters, other)}};
        return join_explain_sites(status, &sides);
    }
    for (; arrived < report->local_ranks + report->head.count; arrived++)
        if (entry->ranks[arrived->rank].joiner)
            return ERROR(
                GRADBUS_EINVAL,
                "duplicate rank: pid %d on node %s and pid %d on node %s both claim rank %u",
                entry->ranks[arrived->rank].pid, entry->ranks[arrived->rank].joiner->node.name,
                arrived->pid, from->name, arrived->rank);
    return 0;
}

static struct joining_node *new_joining_node(const struct node *from,
                                             const struct arrival_report *report) {
    struct joining_node *joiner = malloc(sizeof *joiner);
    if (joiner)
        *joiner = (struct joining_node){.node = *from,
                                        .join_id = report->head.id,
                                        .waiters = report->waiters,
                                        .gpu_staging_bytes = report->gpu_staging_bytes};
    return joiner;
}

static void refuse_late_node(struct entry *failed, const struct node *from,
                             const struct arrival_report *report) {
    struct joining_node *joiner = new_joining_node(from, report);
    if (joiner)
        list_append(&failed->joiners, &joiner->link);
    refuse(failed->registry, from->id, report->head.id, &report->key,
           ERROR(failed->status, "%s", failed->text));
}

static struct rank_set absent_from(const struct entry *entry) {
    struct rank_set absent = {0};
    for (uint32_t rank = 0; entry && rank < entry->size; rank++)
        if (!entry->ranks[rank].joiner)
            rank_set_add(&absent, rank);
    return absent;
}

static void time_out(struct entry *entry, const struct rank_set *absent, uint64_t timeout_ns) {
    struct waiters waiters = {0};
    LIST_FOR_EACH_OF (const struct joining_node, joiner, &entry->joiners)
        waiters_merge(&waiters, &joiner->waiters);
    fail(entry, join_explain_timeout(timeout_ns, absent, entry->size, &waiters, entry->key.job,
                                     "user and coordinator"));
}

static void enrol(struct join_registry *registry, struct entry *entry, const struct node *from,
                  const struct arrival_report *report) {
    int status = entry ? check_against_others(entry, from, report) : 0;
    if (status < 0) {
        fail(entry, status);
        refuse_late_node(entry, from, report);
        return;
    }
    struct joining_node *joiner = new_joining_node(from, report);
    if (joiner && !entry)
        entry = new_entry(registry, report);
    if (!joiner || !entry) {
        free(joiner);
        refuse(registry, from->id, report->head.id, &report->key, ERROR_NO_MEMORY());
        return;
    }
    list_append(&entry->joiners, &joiner->link);
    for (const struct arrived_rank *arrived = report->local_ranks;
         arrived < report->local_ranks + report->head.count; arrived++) {
        entry->ranks[arrived->rank].joiner = joiner;
        entry->ranks[arrived->rank].pid = arrived->pid;
    }
    struct rank_set absent = absent_from(entry);
    if (!rank_set_count(&absent))
        conclude(entry);
    else if (report->state == ARRIVAL_REPORT_EXPIRED)
        time_out(entry, &absent, report->timeout_ns);
}

static bool is_sound(struct arrival_report *report, size_t bytes) {
    if (!message_fits(&report->head, bytes, sizeof *report, sizeof *report->local_ranks) ||
        report->size > MAX_RANKS ||
        (report->state <= ARRIVAL_REPORT_EXPIRED && !report->head.count))
        return false;
    report->key.job[NAME_BYTES - 1] = report->key.name[NAME_BYTES - 1] = '\0';
    report->text[sizeof report->text - 1] = '\0';
    for (uint32_t index = 0; index < report->head.count; index++)
        if (report->local_ranks[index].rank >= report->size)
            return false;
    return true;
}

void join_registry_take_arrival_report(struct join_registry *registry, const struct node *from,
                                       struct arrival_report *report, size_t bytes) {
    if (!is_sound(report, bytes))
        return;
    struct entry *entry = find_entry(registry, &report->key);
    struct joining_node *joiner = entry ? find_joining_node(entry, from->id) : NULL;
    bool is_known = joiner && joiner->join_id == report->head.id;
    bool has_failed = entry && entry->status < 0;
    if (has_failed ? is_known || report->state > ARRIVAL_REPORT_EXPIRED
                   : !is_known && report->state > ARRIVAL_REPORT_EXPIRED)
        return;
    if (report->state == ARRIVAL_REPORT_FAILED) {
        fail(entry, ERROR(MIN(report->status, -1), "%s, on node %s", report->text, from->name));
        return;
    }
    if (has_failed && !joiner && entry->status != GRADBUS_ETIMEOUT) {
        refuse_late_node(entry, from, report);
        return;
    }
    if (joiner)
        remove_joining_node(entry, joiner);
    /* A node that has been told of a failure remembers it, so its next join is a new attempt. */
    if (entry && (has_failed || list_is_empty(&entry->joiners))) {
        free_entry(entry);
        entry = NULL;
    }
    if (report->state <= ARRIVAL_REPORT_EXPIRED)
        enrol(registry, entry, from, report);
}

void join_registry_name_absentees(struct join_registry *registry, const struct node *from,
                                  struct absentees_message *message, size_t bytes) {
    if (bytes != sizeof *message)
        return;
    message->key.job[NAME_BYTES - 1] = message->key.name[NAME_BYTES - 1] = '\0';
    message->absent = absent_from(find_entry(registry, &message->key));
    cluster_tell_node(registry->core->cluster, from->id, message, bytes);
}

void join_registry_lose_node(struct join_registry *registry, uint64_t id) {
    LIST_FOR_EACH_OF (struct entry, entry, &registry->entries) {
        const struct joining_node *joiner = find_joining_node(entry, id);
        if (joiner && !entry->status)
            fail(entry,
                 ERROR(GRADBUS_EPEER_LOST, "the coordinator has lost node %s", joiner->node.name));
    }
}

void join_registry_clear(struct join_registry *registry) {
    LIST_FOR_EACH_OF (struct entry, entry, &registry->entries)
        free_entry(entry);
}
