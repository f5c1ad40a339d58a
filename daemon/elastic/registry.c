#include "daemon/elastic/registry.h"

#include <stdlib.h>

#include "base/random.h"
#include "daemon/cluster/cluster.h"
#include "daemon/elastic/instance.h"
#include "daemon/elastic/round_coordinator/round_coordinator.h"

/* One accumulator whose rounds this daemon coordinates. */
struct registry_entry {
    struct round_coordinator coordinator;
    struct registry *registry;
    struct list link;
    struct join_key key;
    struct loop_timer timer;
};

struct queued_message {
    struct list link;
    bool is_for_round_coordinator;
    size_t bytes;
    struct message message[];
};

void registry_init(struct registry *registry, struct core *core) {
    *registry = (struct registry){core};
    list_init(&registry->instances);
    list_init(&registry->entries);
    list_init(&registry->queue);
}

static void enqueue(struct registry *registry, bool is_for_round_coordinator,
                    const struct message *message, size_t bytes) {
    struct queued_message *queued = malloc(sizeof *queued + bytes);
    registry->has_lost_message |= !queued;
    if (!queued)
        return;
    *queued = (struct queued_message){.is_for_round_coordinator = is_for_round_coordinator,
                                      .bytes = bytes};
    memcpy(queued->message, message, bytes);
    list_append(&registry->queue, &queued->link);
}

void registry_tell_round_coordinator(struct registry *registry, const struct message *message,
                                     size_t bytes) {
    if (registry->core->cluster)
        cluster_tell_coordinator(registry->core->cluster, message, bytes);
    else
        enqueue(registry, true, message, bytes);
}

static void tell_node(struct registry *registry, uint64_t node, const struct message *message,
                      size_t bytes) {
    if (registry->core->cluster)
        cluster_tell_node(registry->core->cluster, node, message, bytes);
    else
        enqueue(registry, false, message, bytes);
}

static void tell_participant(struct round_coordinator *coordinator, uint64_t node,
                             const struct message *message, size_t bytes) {
    tell_node(CONTAINER_OF(coordinator, struct registry_entry, coordinator)->registry, node,
              message, bytes);
}

static void free_entry(struct registry_entry *entry) {
    struct registry *registry = entry->registry;
    round_coordinator_deinit(&entry->coordinator);
    loop_timer_stop(&entry->timer);
    list_remove(&entry->link);
    free(entry);
    core_note_activity(registry->core);
}

static void advance_entry(struct registry_entry *entry) {
    uint64_t now_ns = loop_running_ns(entry->registry->core->loop);
    entry->coordinator.wall_offset_ns = clock_read_ns(CLOCK_REALTIME) - now_ns;
    if (entry->registry->core->cluster)
        entry->coordinator.attendance = cluster_attendance(entry->registry->core->cluster);
    round_coordinator_advance(&entry->coordinator, now_ns);
    if (entry->coordinator.node_record_count)
        loop_timer_set_running(entry->registry->core->loop, &entry->timer,
                               entry->coordinator.due_ns);
    else
        free_entry(entry);
}

static void on_due(struct loop_timer *timer) {
    struct registry_entry *entry = CONTAINER_OF(timer, struct registry_entry, timer);
    struct registry *registry = entry->registry;
    advance_entry(entry);
    registry_deliver(registry);
}

static struct registry_entry *entry_for(struct registry *registry, const struct join_key *key) {
    LIST_FOR_EACH_OF (struct registry_entry, entry, &registry->entries)
        if (join_keys_match(&entry->key, key))
            return entry;
    struct registry_entry *entry = malloc(sizeof *entry);
    if (!entry)
        return NULL;
    round_coordinator_init(&entry->coordinator, random_id(), tell_participant);
    entry->registry = registry;
    entry->key = *key;
    loop_timer_init(&entry->timer, on_due);
    list_append(&registry->entries, &entry->link);
    core_note_activity(registry->core);
    return entry;
}

void registry_to_round_coordinator(struct registry *registry, uint64_t node,
                                   struct message *message, size_t bytes) {
    struct registry_entry *found = NULL;
    LIST_FOR_EACH_OF (struct registry_entry, entry, &registry->entries)
        if (round_coordinator_find(&entry->coordinator, node, message->id))
            found = entry;
    if (!found && !round_coordinator_is_node_status(message, bytes))
        return;
    found = found ? found : entry_for(registry, &((struct node_status *)message)->key);
    /* A participant does not repeat itself, and would wait for ever. */
    if (!found) {
        const struct dismissal_message dismissal = {
            {MESSAGE_DISMISSAL, .id = message->id}, GRADBUS_ENOMEM, "the daemon is out of memory"};
        tell_node(registry, node, &dismissal.head, sizeof dismissal);
        return;
    }
    round_coordinator_receive(&found->coordinator, node, message, bytes);
    advance_entry(found);
}

void registry_lose_node(struct registry *registry, uint64_t node) {
    LIST_FOR_EACH_OF (struct registry_entry, entry, &registry->entries) {
        round_coordinator_lose_node(&entry->coordinator, node);
        advance_entry(entry);
    }
}

void registry_advance_rounds(struct registry *registry) {
    LIST_FOR_EACH_OF (struct registry_entry, entry, &registry->entries)
        advance_entry(entry);
}

void registry_forget_rounds(struct registry *registry) {
    LIST_FOR_EACH_OF (struct registry_entry, entry, &registry->entries)
        free_entry(entry);
}

void registry_to_participant(struct registry *registry, struct message *message, size_t bytes) {
    LIST_FOR_EACH_OF (struct instance, instance, &registry->instances) {
        if (instance->participant.id == message->id) {
            participant_receive(&instance->participant, message, bytes);
            instance_advance(instance);
            return;
        }
    }
}

void registry_link(struct registry *registry, bool is_up) {
    LIST_FOR_EACH_OF (struct instance, instance, &registry->instances) {
        participant_link(&instance->participant, is_up);
        instance_advance(instance);
    }
}

static void fail_all(struct registry *registry, int status) {
    LIST_FOR_EACH_OF (struct instance, instance, &registry->instances)
        participant_fail(&instance->participant, status);
    LIST_FOR_EACH_OF (struct instance, instance, &registry->instances)
        instance_advance(instance);
    registry_forget_rounds(registry);
    for (struct list *link; (link = list_pop(&registry->queue));)
        free(CONTAINER_OF(link, struct queued_message, link));
    registry->has_lost_message = false;
}

void registry_deliver(struct registry *registry) {
    for (struct list *link; (link = list_pop(&registry->queue));) {
        struct queued_message *queued = CONTAINER_OF(link, struct queued_message, link);
        if (queued->is_for_round_coordinator)
            registry_to_round_coordinator(registry, 0, queued->message, queued->bytes);
        else
            registry_to_participant(registry, queued->message, queued->bytes);
        free(queued);
    }
    if (registry->has_lost_message)
        fail_all(registry, ERROR(GRADBUS_ENOMEM, "the daemon is out of memory"));
}

void registry_stop(struct registry *registry) {
    ERROR_KEEP();
    fail_all(registry, ERROR(GRADBUS_EDAEMON_LOST, "the daemon was shut down"));
    LIST_FOR_EACH_OF (struct instance, instance, &registry->instances)
        round_proxy_stop(&instance->proxy);
}
