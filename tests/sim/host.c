/* Simulates a participant's memory and transport. Work takes a random time, and reads and writes
 * its buffers only at the end. */
#include <inttypes.h>

#include "daemon/elastic/precedence.h"
#include "tests/sim/simulation.h"

#define WORK_NS (200 * NS_PER_US)

struct job {
    struct list link;
    struct work *work; /* NULL once the work has ended */
    struct host *host;
    struct transfer *transfer;
    bool has_memory; /* for the buffer that the job prepares */
};

/* What the nodes of one transfer have put on the transport. */
struct transfer {
    struct transfer *next;
    uint64_t serial, topology;
    uint64_t joined; /* a bit for each node's number */
    struct job *jobs[64];
    struct content sent[MOST_NODES * 4];
};

static struct transfer *transfers;

static struct host *host_of(const struct participant *participant) {
    return CONTAINER_OF(participant, struct host, participant);
}

static struct content *content_of(const struct round_buffer *buffer) {
    CHECK(buffer->backing, "a buffer is used before it has been prepared");
    return buffer->backing;
}

static void add(struct content *sum, const struct content *term, double weight) {
    CHECK(sum->count + term->count <= MOST_TERMS, "a sum has too many gradients");
    memcpy(sum->gradients + sum->count, term->gradients, term->count * sizeof *term->gradients);
    sum->count += term->count;
    sum->formula = random_mix(sum->formula, random_mix(term->formula, (uint64_t)weight));
    sum->has_nan |= term->has_nan;
    sum->is_junk |= term->is_junk;
}

static bool weighted_sum(const struct work *work) {
    struct content sum = {.divisor = work->divisor};
    for (uint32_t index = 0; index < work->source_count; index++)
        add(&sum, content_of(work->sources[index].buffer), work->sources[index].weight);
    if (work->to)
        *content_of(work->to) = sum;
    counters[COUNTER_FOLD] += work->to == work->sources->buffer;
    return !sum.has_nan;
}

static void exchange(const struct job *job) {
    const struct work *work = job->work;
    struct content sum = {.divisor = work->divisor};
    for (uint32_t index = 0; index < work->nodes.sum_count; index++)
        add(&sum, &job->transfer->sent[work->nodes.numbers[index]], 1);
    CHECK(work->source_count == 1 || content_of(work->sources[1].buffer)->formula ==
                                         job->transfer->sent[work->participant->number].formula,
          "a sum changed while it was being sent");
    *content_of(work->to) = sum;
}

/* Returns whether the outcome is finite. */
static bool do_work(const struct job *job) {
    const struct work *work = job->work;
    CHECK(work->kind < WORK_EXCHANGE || job->transfer, "a transfer ends without its peers");
    if (work->kind == WORK_PREPARE && !work->to->backing) {
        work->to->backing = allocate_for_seed(sizeof(struct content));
        job->host->buffers++;
    }
    if (work->kind == WORK_PREPARE || work->kind == WORK_ZERO)
        *content_of(work->to) = (struct content){0};
    else if (work->kind == WORK_COPY)
        *content_of(work->to) = *content_of(work->sources->buffer);
    else if (work->kind == WORK_RECEIVE)
        *content_of(work->to) = job->transfer->sent[work->peer];
    else if (work->kind == WORK_EXCHANGE)
        exchange(job);
    return work->kind != WORK_WEIGHTED_SUM || weighted_sum(work);
}

static void end_job(struct job *job, int status) {
    struct work *work = job->work;
    bool is_finite = status == 0 && do_work(job);
    if (status < 0 && work->kind == WORK_PREPARE)
        job->host->daemon->memory[work->to->site] -= job->has_memory;
    if (status < 0 && work->to && work->to->backing)
        content_of(work->to)->is_junk = true;
    job->work = NULL;
    list_remove(&job->link);
    work_finish(work, status < 0 ? ERROR(status, "simulated") : 0, is_finite);
}

static void finish(void *subject, uint64_t has_failed) {
    struct job *job = subject;
    if (!job->work || daemon_defers(job->host->daemon, finish, subject, has_failed))
        return;
    bool is_cancelled = job->transfer && job->work->topology != job->host->topology;
    end_job(job, !has_failed && !is_cancelled ? 0
                 : job->transfer              ? GRADBUS_EPEER_LOST
                                              : GRADBUS_ENOMEM);
    host_advance(job->host);
}

static uint64_t nodes_of(const struct work *work) {
    uint64_t numbers = UINT64_C(1) << work->participant->number;
    if (work->kind != WORK_EXCHANGE)
        return numbers | UINT64_C(1) << work->peer;
    for (uint32_t index = 0; index < work->nodes.count; index++)
        numbers |= UINT64_C(1) << work->nodes.numbers[index];
    return numbers;
}

static struct transfer *find_transfer(const struct work *work) {
    for (struct transfer *transfer = transfers; transfer; transfer = transfer->next)
        if (transfer->serial == work->serial && transfer->topology == work->topology)
            return transfer;
    struct transfer *transfer = allocate_for_seed(sizeof *transfer);
    *transfer = (struct transfer){transfers, work->serial, work->topology};
    return transfers = transfer;
}

/* Once all nodes have joined the transfer, each may succeed, fail or hang, independently of the
 * others. */
static void join_transfer(struct job *job) {
    const struct work *work = job->work;
    uint32_t number = work->participant->number;
    uint64_t nodes = nodes_of(work);
    struct transfer *transfer = job->transfer = find_transfer(work);
    CHECK(number < ARRAY_LENGTH(transfer->sent), "numbers are not being reused");
    CHECK((job->host->connected | UINT64_C(1) << number) == (job->host->connected | nodes),
          "a transfer needs a node that is not connected");
    if (work->source_count > (work->kind == WORK_EXCHANGE))
        transfer->sent[number] = *content_of(work->sources[work->source_count - 1].buffer);
    transfer->jobs[number] = job;
    transfer->joined |= UINT64_C(1) << number;
    counters[COUNTER_SNAPSHOT_TRANSFER] += work->kind == WORK_SEND;
    bool has_fault = !sim.have_faults_stopped && draw(100) == 0;
    for (number = 0; transfer->joined == nodes && number < 64; number++)
        if (nodes >> number & 1 && !(has_fault && draw(8) == 0))
            schedule(delay(4 * sim.latency_ns), finish, transfer->jobs[number],
                     has_fault && draw(2));
}

/* With no limit, an allocation fails now and then at random. */
static bool take_memory(struct job *job) {
    uint32_t *used = &job->host->daemon->memory[job->work->to->site];
    job->has_memory =
        sim.memory_limit ? *used < sim.memory_limit : sim.have_faults_stopped || draw(40);
    *used += job->has_memory;
    return job->has_memory;
}

static void start(struct work *work) {
    struct job *job = allocate_for_seed(sizeof *job);
    *job = (struct job){.work = work, .host = host_of(work->participant)};
    list_append(&job->host->jobs, &job->link);
    if (work->kind >= WORK_EXCHANGE)
        join_transfer(job);
    else
        schedule(delay(WORK_NS), finish, job, work->kind == WORK_PREPARE && !take_memory(job));
}

static bool empty(struct participant *participant, struct round_buffer *buffer) {
    host_of(participant)->daemon->memory[buffer->site] -= buffer->has_pages;
    *content_of(buffer) = (struct content){.is_junk = true};
    return true;
}

static void destroy(struct participant *participant, struct round_buffer *buffer) {
    struct host *host = host_of(participant);
    host->buffers -= buffer->backing != NULL;
    if (buffer->backing && host->daemon->is_alive)
        empty(participant, buffer);
}

static void on_opened(void *subject, uint64_t topology) {
    struct host *host = subject;
    if (host->has_ended || daemon_defers(host->daemon, on_opened, subject, topology))
        return;
    participant_open_transport(&host->participant, topology, "address", sizeof "address");
    host_advance(host);
}

static void set_topology(struct participant *participant, uint64_t topology,
                         UNUSED uint32_t number) {
    struct host *host = host_of(participant);
    host->topology = topology;
    host->connected = 0;
    LIST_FOR_EACH_OF (struct job, job, &host->jobs)
        if (job->transfer)
            schedule(delay(WORK_NS), finish, job, true);
    if (topology)
        schedule(delay(5 * WORK_NS), on_opened, host, topology);
}

static void connect_to(struct participant *participant, uint32_t number, UNUSED const void *address,
                       UNUSED size_t bytes) {
    struct host *host = host_of(participant);
    CHECK(!(host->connected >> number & 1) && number != participant->number, "a second connection");
    host->connected |= UINT64_C(1) << number;
}

static void tell(struct participant *participant, const struct message *message, size_t bytes) {
    tell_round_coordinator(host_of(participant)->daemon, message, bytes);
}

static void ring(struct contributor *contributor) {
    trainer_wake(contributor->owner);
}

static void revoke_memory(const struct contributor *contributor) {
    struct trainer *trainer = contributor->owner;
    trainer->standing.may_be_spoiled = true;
}

static void evicted(const struct contributor *contributor) {
    const struct trainer *trainer = contributor->owner;
    trace("%s is evicted", contributor->identity.name);
    /* A short pause of the daemon counts, though it holds up the copy of a result to a GPU. */
    bool was_paused = trainer->host->daemon->paused_until_ns + sim.terms.eviction_ns > sim.now_ns;
    CHECK(!trainer->is_asleep || trainer->is_notified || trainer->deferred || was_paused ||
              trainer->stalled_until_ns > sim.now_ns ||
              !participant_is_current(contributor->participant) ||
              trainer->host->daemon->link->far_end->coordinator.alarm_ns != NEVER_NS,
          "%s was evicted with nothing to do", contributor->identity.name);
    /* A little of each suspension counts. */
    CHECK(sim.now_ns - trainer->acted_ns >= sim.terms.eviction_ns * 3 / 4,
          "%s was evicted for time in which the job was suspended", contributor->identity.name);
    counters[COUNTER_EVICTION]++;
}

struct host *host_find(struct daemon *daemon) {
    static const struct participant_port port = {tell,  ring,    revoke_memory, evicted,   start,
                                                 empty, destroy, set_topology,  connect_to};
    if (daemon->host && !daemon->host->has_ended && participant_is_open(&daemon->host->participant))
        return daemon->host;
    struct host *host = daemon->host = allocate_for_seed(sizeof *host);
    host->daemon = daemon;
    list_init(&host->jobs);
    list_append(&sim.hosts, &host->link);
    participant_init(&host->participant, &port, draw(UINT64_MAX), &(struct join_key){0},
                     &sim.terms);
    host->participant.may_span_nodes = sim.node_count > 1;
    participant_link(&host->participant, daemon->epoch != 0);
    return host;
}

void host_end(struct host *host) {
    LIST_FOR_EACH_OF (struct job, job, &host->jobs)
        end_job(job, GRADBUS_EPEER_LOST);
    LIST_FOR_EACH_OF (struct contributor, contributor, &host->participant.contributors) {
        struct trainer *trainer = contributor->owner;
        if (trainer) {
            trainer->contributor = NULL;
            trainer_wake(trainer);
        }
    }
    participant_deinit(&host->participant);
    CHECK(host->buffers == 0, "%u buffers have leaked", host->buffers);
    host->has_ended = true;
    list_remove(&host->link);
}

static void on_alarm(void *subject, uint64_t time_ns) {
    struct host *host = subject;
    if (!host->has_ended && host->alarm_ns == time_ns &&
        !daemon_defers(host->daemon, on_alarm, subject, time_ns)) {
        host->alarm_ns = 0;
        host_advance(host);
    }
}

/* A bound: slots and sums for each member, the backlog and a few more at each site, and states. */
static uint64_t most_buffers(const struct participant *participant) {
    uint64_t rounds = 3 + (participant->terms.staleness > 0);
    return MOST_TRAINERS / 2 * (2 * rounds + 3) +
           (participant->terms.backlog + 8) * participant->site_count;
}

/* Under a fixed limit, members that are training must never run out: their memory is reserved. */
static void advance_within_limit(struct participant *participant, uint64_t now_ns) {
    const struct contributor *trainers[MAX_CONTRIBUTORS];
    size_t count = 0;
    bool is_outranked = false;
    FOR_EACH_CONTRIBUTOR (contributor, participant) {
        is_outranked |= position_outranks(contributor->position, participant->head);
        if (contributor->stage == STAGE_IN_STEP)
            trainers[count++] = contributor;
    }
    participant_advance(participant, now_ns);
    if (!sim.memory_limit || is_outranked)
        return;
    CHECK(participant->failure != GRADBUS_ENOMEM, "a node has run out of memory");
    for (size_t index = 0; index < count; index++)
        CHECK(trainers[index]->failure != GRADBUS_ENOMEM, "%s has run out of memory as it trained",
              trainers[index]->identity.name);
}

void host_advance(struct host *host) {
    struct participant *participant = &host->participant;
    advance_within_limit(participant, running_clock_read(&host->clock, real_ns()));
    uint64_t alarm_ns = plan_alarm(&host->clock, participant->due_ns);
    invariants_check_participant(participant);
    host->daemon->disconnections += participant->failure != 0;
    CHECK(host->buffers <= most_buffers(participant), "a node has %u buffers", host->buffers);
    if (participant->attempt.phase == PHASE_HELD)
        invariants_check_held(participant);
    if (participant_is_over(participant)) {
        host_end(host);
    } else if (alarm_ns != NEVER_NS && (!host->alarm_ns || alarm_ns < host->alarm_ns)) {
        host->alarm_ns = alarm_ns;
        schedule(alarm_ns - sim.now_ns, on_alarm, host, alarm_ns);
    }
}

void hosts_clear(void) {
    transfers = NULL;
}
