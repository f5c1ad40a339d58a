#include "daemon/bootstrap/rendezvous.h"

#include <sys/socket.h>

#include "base/cleanup.h"
#include "base/clock.h"
#include "base/hash.h"
#include "daemon/internode/internode.h"

enum { MAX_GROUPS_PER_CLIENT = 4096 };

void rendezvous_init(struct rendezvous *rendezvous, struct job *job, enum wire_type type,
                     uint32_t size) {
    *rendezvous = (struct rendezvous){type, job, clock_now_ns(), size};
}

static void on_deadline(struct loop_timer *timer) {
    const struct applicant *applicant = CONTAINER_OF(timer, struct applicant, deadline);
    applicant->rendezvous->overdue(applicant->rendezvous, applicant->timeout_ns);
}

int applicant_new(struct client *client, const struct wire_request *request,
                  struct applicant **created, int *reply_socket) {
    if (client->group_count >= MAX_GROUPS_PER_CLIENT)
        return ERROR(GRADBUS_ELIMIT, "a client can be in at most %d groups", MAX_GROUPS_PER_CLIENT);
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) < 0)
        return ERROR_SYSTEM(errno, "the daemon cannot create a socket");
    *reply_socket = ends[0];
    CLEANUP_CLOSE int own_end = ends[1];
    shutdown(own_end, SHUT_RD);
    struct applicant *applicant = malloc(sizeof *applicant);
    if (!applicant)
        return ERROR_NO_MEMORY();
    *applicant = (struct applicant){.client = client,
                                    .site = call_site_defuse(&request->site),
                                    .reply_socket = fd_take(&own_end),
                                    .timeout_ns = request->meet.timeout_ns,
                                    .member_id = ++client->last_member_id};
    loop_timer_init(&applicant->deadline, on_deadline);
    list_init(&applicant->subscription.link);
    struct job *job = client->job;
    int status = charge_add(&applicant->charge, &job->payer, RESOURCE_DESCRIPTORS, 1);
    if (status < 0) {
        applicant_free(applicant);
        return status;
    }
    CPU_OR(&job->cpus, &job->cpus, &request->meet.cpus);
    job->cpu_quota = MAX(job->cpu_quota, request->meet.cpu_quota);
    *created = applicant;
    return 0;
}

void applicant_free(struct applicant *applicant) {
    charge_release(&applicant->charge);
    close(applicant->reply_socket);
    free(applicant);
}

void rendezvous_place(struct rendezvous *rendezvous, struct applicant *applicant, uint32_t rank) {
    struct client *client = applicant->client;
    applicant->rendezvous = rendezvous;
    applicant->rank = rank;
    list_append(&client->applicants, &applicant->link);
    client->group_count++;
    loop_timer_start(client->core->loop, &applicant->deadline, applicant->timeout_ns);
    rendezvous->applicants[rank] = applicant;
    rank_set_add(&rendezvous->accounted_for, rank);
}

struct rank_set rendezvous_awaited(const struct rendezvous *rendezvous) {
    struct rank_set awaited = {0};
    for (uint32_t rank = 0; rank < rendezvous->size; rank++)
        if (!rank_set_has(&rendezvous->accounted_for, rank))
            rank_set_add(&awaited, rank);
    return awaited;
}

struct waiters rendezvous_waiters(const struct rendezvous *rendezvous) {
    struct waiters waiters = {0};
    for (uint32_t rank = 0; rank < rendezvous->size; rank++)
        if (rendezvous->applicants[rank])
            waiters_add(&waiters, rendezvous->applicants[rank]->site, rank);
    return waiters;
}

bool rendezvous_is_attended(const struct rendezvous *rendezvous) {
    for (uint32_t rank = 0; rank < rendezvous->size; rank++)
        if (rendezvous->applicants[rank])
            return true;
    return false;
}

/* Once it has been sent its one reply. */
static void dismiss(struct applicant *applicant) {
    loop_timer_stop(&applicant->deadline);
    list_remove(&applicant->link);
    list_remove(&applicant->subscription.link);
    applicant->client->group_count--;
    applicant->rendezvous->applicants[applicant->rank] = NULL;
    applicant_free(applicant);
}

void rendezvous_answer(struct rendezvous *rendezvous, uint32_t rank, int status) {
    struct applicant *applicant = rendezvous->applicants[rank];
    if (!applicant)
        return;
    ERROR_KEEP();
    client_send(applicant->reply_socket, &(struct wire_reply){.status = status, .text = ""},
                sizeof(struct wire_reply), NULL);
    dismiss(applicant);
}

/* A rank that does not get its group could never leave it, and the others would wait for it. */
static void admit(struct applicant *applicant, struct member *member) {
    member->id = applicant->member_id;
    struct wire_reply reply = member_reply(member);
    int result =
        wire_send(applicant->reply_socket, &reply, sizeof reply,
                  &(struct wire_fds){.fds = {member->group->memory.segment.fd}, .count = 1});
    if (result == 0) {
        dismiss(applicant);
        return;
    }
    rendezvous_answer(applicant->rendezvous, applicant->rank,
                      ERROR_SYSTEM(-result, "the daemon cannot send the group"));
    member_depart(member, FATE_NEVER_CAME);
}

void rendezvous_refuse_all(struct rendezvous *rendezvous, int status) {
    if (status < 0 && rendezvous->type == WIRE_JOIN && rendezvous_is_attended(rendezvous))
        JOB_TELL(rendezvous->job, group_refused, status, error_text());
    for (uint32_t rank = 0; rank < rendezvous->size; rank++)
        rendezvous_answer(rendezvous, rank, status);
}

void rendezvous_form(struct rendezvous *rendezvous, struct rank_table *rank_table,
                     const uint32_t *ranks) {
    for (uint32_t rank = 0; rank < rank_table->size; rank++) {
        const struct applicant *applicant = rendezvous->applicants[ranks[rank]];
        struct rank_table_entry *entry = &rank_table->ranks[rank];
        entry->client = applicant && !entry->node ? applicant->client : NULL;
        entry->pid = entry->client ? entry->client->pid : entry->pid;
    }
    struct group *group = NULL;
    int status = group_new(rendezvous->job, rank_table, &group);
    if (status < 0) {
        JOB_TELL(rendezvous->job, group_refused, status, error_text());
        for (uint32_t rank = 0; rank < rank_table->size; rank++)
            rendezvous_answer(rendezvous, ranks[rank], status);
        return;
    }
    for (struct member *member = group->members; member < group->members + group->group_page.size;
         member++)
        if (member->client)
            admit(rendezvous->applicants[ranks[member->rank]], member);
    group_unref(group);
}

void rendezvous_form_from(struct rendezvous *rendezvous, const struct group *parent,
                          const char *name, const uint32_t *ranks, uint32_t size) {
    struct rank_table rank_table = {"", size, parent->options, 0, parent->gpu_staging_bytes};
    text_copy(rank_table.name, name, sizeof rank_table.name);
    bool has_own = false;
    for (uint32_t rank = 0; rank < size; rank++) {
        if (parent->placement)
            rank_table.ranks[rank] = internode_rank_entry(internode_of(parent), ranks[rank]);
        rank_table.ranks[rank].parent_rank = (int32_t)ranks[rank];
        has_own |= !rank_table.ranks[rank].node;
    }
    /* Groups of different members differ in their ids too. */
    if (parent->placement) {
        const uint64_t origin[] = {parent->id,
                                   rendezvous->type == WIRE_SHRINK ? UINT64_MAX : parent->splits};
        rank_table.id =
            hash_bytes(hash_bytes(HASH_SEED, origin, sizeof origin), ranks, size * sizeof *ranks);
    }
    if (has_own)
        rendezvous_form(rendezvous, &rank_table, ranks);
}
