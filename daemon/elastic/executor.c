#include "daemon/elastic/executor.h"

#include <stdlib.h>

#include "daemon/elastic/backing.h"
#include "daemon/elastic/instance.h"
#include "daemon/gpu/job_gpu.h"
#include "daemon/gpu/worker_supervisor.h"
#include "kernels/cpu/cpu.h"

/* Of one array. Between pieces an engine turns to other jobs. */
#define PIECE_BYTES (256 * KIB)
/* Less than this, of all arrays, takes the loop less time than waking an engine. */
#define MOST_BYTES_ON_LOOP (256 * KIB)

struct execution {
    struct work *work;
    gradbus_backing backing;
    int status;
    struct error_copy reason;
    atomic_bool is_flawed;
    bool may_repeat;
    struct weighted_sum weighted_sum;
    struct weighted_sum_source sources[WEIGHTED_SUM_MOST_SOURCES];
    struct loop_call done;
    union {
        struct pager_work pager_work;
        struct engine_work engine_work;
        struct order order;
        struct proxy_transfer transfer;
    };
};

static struct job *job_of(const struct work *work) {
    return instance_of(work->participant)->job;
}

static void finish(struct execution *execution) {
    struct work *work = execution->work;
    struct instance *instance = instance_of(work->participant);
    if (work->kind == WORK_PREPARE && execution->status < 0 && work->to->backing)
        charge_release(&backing_of(work->to)->charge);
    if (execution->status < 0)
        error_restore(&execution->reason);
    /* Each member has a slot zeroed in each round. A stopped loop would never get to the batch. */
    bool can_wait =
        work->kind == WORK_ZERO && execution->status == 0 && !instance->registry->core->is_stopping;
    work_finish(work, execution->status, !execution->is_flawed);
    free(execution);
    if (can_wait)
        instance_advance_soon(instance, NULL);
    else
        instance_advance_and_deliver(instance);
}

static int start_on_gpu(struct execution *execution);

/* A GPU's memory outlives a worker that dies, so the next can do the same work again. */
static void on_done(struct loop_call *call) {
    struct execution *execution = CONTAINER_OF(call, struct execution, done);
    bool repeats = execution->status == GRADBUS_EDEVICE && execution->may_repeat &&
                   !execution->work->participant->failure;
    execution->may_repeat = false;
    if (!repeats || start_on_gpu(execution) < 0)
        finish(execution);
}

static void record(struct execution *execution, int status) {
    execution->status = status;
    if (status < 0)
        execution->reason = error_save();
}

/* Through the loop, since the participant may be in the middle of a step. */
static void finish_soon(struct execution *execution, int status) {
    record(execution, status);
    execution->done.run = on_done;
    loop_post(job_of(execution->work)->core->loop, &execution->done);
}

static void fill(struct pager_work *pager_work) {
    struct execution *execution = CONTAINER_OF(pager_work, struct execution, pager_work);
    record(execution, backing_fill(execution->work->to, execution->backing));
}

static void on_filled(struct loop_call *call) {
    finish(CONTAINER_OF(call, struct execution, pager_work.done));
}

static void run_piece(struct engine_work *engine_work, uint64_t piece) {
    struct execution *execution = CONTAINER_OF(engine_work, struct execution, engine_work);
    const struct weighted_sum *whole = &execution->weighted_sum;
    size_t most = dtype_count(whole->dtype, PIECE_BYTES);
    struct weighted_sum_source sources[WEIGHTED_SUM_MOST_SOURCES];
    struct weighted_sum weighted_sum =
        weighted_sum_slice(whole, piece * most, MIN(most, whole->count - piece * most), sources);
    if (!weighted_sum.source_count)
        memset(weighted_sum.to, 0, weighted_sum.count * dtype_size(weighted_sum.dtype));
    else if (!cpu_weighted_sum(cpu_selected(), &weighted_sum))
        atomic_store_explicit(&execution->is_flawed, true, memory_order_relaxed);
}

static void on_engine_work_done(struct loop_call *call) {
    finish(CONTAINER_OF(call, struct execution, engine_work.done));
}

static struct weighted_sum weighted_sum_of(const struct work *work) {
    const struct terms *terms = &work->participant->terms;
    return (struct weighted_sum){.source_count = work->source_count,
                                 .dtype = terms->dtype,
                                 .is_wide = work->is_wide,
                                 .divisor = work->divisor,
                                 .count = gradient_count(terms)};
}

/* Zeroing is a weighted sum of no sources. */
static int start_on_host(struct execution *execution) {
    const struct work *work = execution->work;
    struct registry *registry = instance_of(work->participant)->registry;
    execution->weighted_sum = weighted_sum_of(work);
    execution->weighted_sum.sources = execution->sources;
    execution->weighted_sum.to = work->to ? backing_address(work->to) : NULL;
    for (uint32_t index = 0; index < work->source_count; index++) {
        const struct work_source *source = &work->sources[index];
        execution->sources[index] = (struct weighted_sum_source){backing_address(source->buffer),
                                                                 source->weight, source->is_wide};
    }
    uint64_t bytes = gradient_bytes(&work->participant->terms, false);
    execution->engine_work = (struct engine_work){run_piece,
                                                  divide_up(bytes, PIECE_BYTES),
                                                  work->kind != WORK_ZERO,
                                                  registry->core->loop,
                                                  {on_engine_work_done}};
    if (bytes * (work->source_count + 1) > MOST_BYTES_ON_LOOP)
        return engines_send(registry->engines, &execution->engine_work);
    run_piece(&execution->engine_work, 0);
    finish_soon(execution, 0);
    return 0;
}

static void on_report(struct order *order, const struct report *report, struct wire_fds *fds) {
    struct execution *execution = CONTAINER_OF(order, struct execution, order);
    const struct work *work = execution->work;
    execution->is_flawed = report->is_flawed;
    if (order->message.type == ORDER_ALLOCATE)
        finish_soon(execution, lease_settle(&backing_of(work->to)->lease, report, fds));
    else
        finish_soon(execution, report->status < 0 ? ERROR(report->status, "%s", report->text) : 0);
}

static uint64_t place_of(const struct round_buffer *buffer) {
    return buffer && buffer->site != HOST_SITE ? lease_place(&backing_of(buffer)->lease) : NO_PLACE;
}

static void write_order(const struct work *work, struct order *order) {
    struct order_message *message = &order->message;
    if (work->kind == WORK_PREPARE || work->kind == WORK_ZERO) {
        *message = lease_order(&backing_of(work->to)->lease);
        return;
    }
    message->type = work->kind == WORK_COPY ? ORDER_COPY : ORDER_WEIGHTED_SUM;
    message->weighted_sum.shape = weighted_sum_of(work);
    message->weighted_sum.to = place_of(work->to);
    for (uint32_t index = 0; index < work->source_count; index++) {
        const struct work_source *source = &work->sources[index];
        message->weighted_sum.sources[index] =
            (struct order_source){place_of(source->buffer), source->weight, source->is_wide};
    }
    if (work->kind != WORK_COPY)
        return;
    message->weighted_sum.copy_bytes = work->to->bytes;
    const struct round_buffer *host =
        work->to->site == HOST_SITE ? work->to : work->sources->buffer;
    if (host->site == HOST_SITE)
        order->fds = (struct wire_fds){{backing_of(host)->segment.fd}, 1};
}

static int start_on_gpu(struct execution *execution) {
    struct job *job = job_of(execution->work);
    int status = worker_supervisor_start(job);
    if (status < 0)
        return status;
    execution->order = (struct order){.done = on_report};
    write_order(execution->work, &execution->order);
    worker_supervisor_queue(job_gpu_of(job)->supervisor, &execution->order);
    return 0;
}

static void on_proxy_transfer_done(struct loop_call *call) {
    struct execution *execution = CONTAINER_OF(call, struct execution, transfer.done);
    execution->status = execution->transfer.status;
    execution->reason = execution->transfer.reason;
    finish(execution);
}

static const struct round_buffer *first_buffer(const struct work *work) {
    return work->source_count ? work->sources->buffer : work->to;
}

static int start_proxy_transfer(struct execution *execution) {
    const struct work *work = execution->work;
    struct round_proxy *proxy = instance_of(work->participant)->proxy;
    if (!proxy)
        return ERROR(GRADBUS_EPROTOCOL, "there is no transport");
    const struct round_buffer *first = first_buffer(work);
    execution->transfer = (struct proxy_transfer){
        .work = work,
        .number = work->participant->number,
        .weighted_sum = weighted_sum_of(work),
        .data = backing_address(first),
        .bytes = first->bytes,
        .sum = work->source_count > 1 ? backing_address(work->sources[1].buffer) : NULL,
        .done.run = on_proxy_transfer_done,
    };
    execution->transfer.weighted_sum.to = work->to ? backing_address(work->to) : NULL;
    round_proxy_send(proxy, &execution->transfer);
    return 0;
}

static int start(struct execution *execution) {
    const struct work *work = execution->work;
    if (work->kind >= WORK_EXCHANGE)
        return start_proxy_transfer(execution);
    int status = work->kind == WORK_PREPARE ? backing_claim(work->participant, work->to) : 0;
    if (status < 0)
        return status;
    if (first_buffer(work)->site != HOST_SITE ||
        (work->kind == WORK_COPY && work->to->site != HOST_SITE))
        return start_on_gpu(execution);
    if (work->kind != WORK_PREPARE)
        return start_on_host(execution);
    execution->backing = job_of(work)->backing;
    execution->pager_work = (struct pager_work){.run = fill, .done.run = on_filled};
    pager_queue(backing_pager(work->participant, work->to), &execution->pager_work);
    return 0;
}

void executor_start(struct work *work) {
    struct execution *execution = malloc(sizeof *execution);
    if (!execution) {
        participant_fail(work->participant, ERROR_NO_MEMORY());
        work_finish(work, GRADBUS_ENOMEM, false);
        return;
    }
    execution->work = work;
    execution->status = 0;
    execution->may_repeat = !work->source_count || work->sources->buffer != work->to;
    atomic_init(&execution->is_flawed, false);
    int status = start(execution);
    if (status < 0)
        finish_soon(execution, status);
}
