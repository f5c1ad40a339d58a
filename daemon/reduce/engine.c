#include "daemon/reduce/engine.h"

#include <stdlib.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/thread.h"
#include "collective/backoff.h"
#include "daemon/reduce/engine_waits.h"
#include "shm/doorbell.h"

/* Long enough for the whole of a small operation. */
#define QUANTUM_NS (50 * NS_PER_US)
#define LONG_YIELD_NS NS_PER_MS
/* So that one job's sums cannot keep another's slots from being zeroed. */
enum { URGENT_CLAIMS_IN_A_ROW = 15 };

struct engine {
    struct engines *engines;
    uint32_t index;
    struct list round; /* of cursors; only for its own thread */
    uint64_t turn_began_ns, keeps_cpu_until_ns;

    pthread_mutex_t lock;
    struct engine_waits waits;
    struct list inbox;
    _Atomic bool has_news; /* saves taking the lock to find that there is none */
    bool is_started, is_ending, is_confined;
    pthread_t thread;
};

struct engines {
    uint32_t count, next_home;
    bool use_io_uring;
    _Atomic bool is_shared;

    pthread_mutex_t work_lock;
    struct list work[2]; /* by urgency; work items with unclaimed pieces */
    _Atomic uint32_t waiting_work;
    uint32_t claims;

    struct engine engines[];
};

int engines_new(uint32_t count, bool use_io_uring, struct engines **created) {
    struct engines *engines = calloc(1, sizeof *engines + count * sizeof *engines->engines);
    if (!engines)
        return ERROR_NO_MEMORY();
    engines->count = count;
    engines->use_io_uring = use_io_uring;
    pthread_mutex_init(&engines->work_lock, NULL);
    list_init(&engines->work[false]);
    list_init(&engines->work[true]);
    for (uint32_t index = 0; index < count; index++) {
        struct engine *engine = &engines->engines[index];
        engine->engines = engines;
        engine->index = index;
        pthread_mutex_init(&engine->lock, NULL);
        list_init(&engine->round);
        list_init(&engine->inbox);
    }
    *created = engines;
    return 0;
}

void engines_free(struct engines *engines) {
    /* All are told first, so that none starts another that has been passed already. */
    for (struct engine *engine = engines->engines; engine < engines->engines + engines->count;
         engine++) {
        pthread_mutex_lock(&engine->lock);
        engine->is_ending = true;
        engine_waits_wake(&engine->waits);
        pthread_mutex_unlock(&engine->lock);
    }
    for (uint32_t index = 0; index < engines->count; index++)
        if (engines->engines[index].is_started)
            pthread_join(engines->engines[index].thread, NULL);
    free(engines);
}

void engines_set_shared(struct engines *engines, bool is_shared) {
    atomic_store_explicit(&engines->is_shared, is_shared, memory_order_relaxed);
}

/* The main thread's, which is what an administrator would change. */
static bool read_allowed_cpus(cpu_set_t *cpus) {
    return sched_getaffinity(getpid(), sizeof *cpus, cpus) == 0;
}

/* The scheduler likes to wake a thread on its waker's CPU, and leaves it there for longer than an
 * operation takes. So each helper is given a share of the other CPUs, until it next sleeps. */
static void confine(struct engine *helper, uint32_t place, uint32_t helpers) {
    cpu_set_t cpus;
    int own_cpu = sched_getcpu();
    if (own_cpu < 0 || !read_allowed_cpus(&cpus))
        return;
    CPU_CLR((size_t)own_cpu, &cpus);
    uint32_t left = (uint32_t)CPU_COUNT(&cpus);
    if (left < helpers)
        return;
    for (size_t cpu = 0; left; cpu++)
        if (CPU_ISSET(cpu, &cpus) && --left % helpers != place)
            CPU_CLR(cpu, &cpus);
    pthread_mutex_lock(&helper->lock);
    if (helper->is_started && !helper->is_ending)
        helper->is_confined |= pthread_setaffinity_np(helper->thread, sizeof cpus, &cpus) == 0;
    pthread_mutex_unlock(&helper->lock);
}

/* Has that engine look at the channel. The caller holds a reference to its group. */
static int call_engine(struct engines *engines, struct channel *channel, uint32_t index);

static void call_helpers(struct engines *engines, struct channel *channel, uint32_t lanes) {
    uint32_t helpers = MIN(engines->count, lanes) - 1;
    for (uint32_t place = 0; place < helpers; place++) {
        uint32_t index = (engine_channel_of(channel)->home + 1 + place) % engines->count;
        confine(&engines->engines[index], place, helpers);
        /* A helper that cannot be had only costs time. */
        call_engine(engines, channel, index);
    }
}

/* The engine's lock is held. */
static void sleep_until_called(struct engine *engine) {
    cpu_set_t cpus;
    if (engine->is_confined && read_allowed_cpus(&cpus))
        sched_setaffinity(0, sizeof cpus, &cpus);
    engine->is_confined = false;
    engine_waits_sleep(&engine->waits, &engine->lock);
}

static bool has_work(const struct engine *engine) {
    return !list_is_empty(&engine->round) ||
           atomic_load_explicit(&engine->engines->waiting_work, memory_order_relaxed);
}

/* For a cursor that the engine has. Its lock is held. */
static void note_call(struct engine *engine, struct engine_cursor *cursor) {
    cursor->was_called = !cursor->is_parked;
    if (!cursor->is_parked)
        return;
    cursor->is_parked = false;
    list_append(&engine->inbox, &cursor->link);
    atomic_store_explicit(&engine->has_news, true, memory_order_relaxed);
}

/* The engine's lock is held. Returns whether it has anything to do. */
static bool take_news(struct engine *engine, struct engine_cursor *woken) {
    for (; woken; woken = engine_waits_next(&engine->waits))
        note_call(engine, woken);
    /* Those that have been idle go first. */
    list_move_all(engine->round.next, &engine->inbox);
    atomic_store_explicit(&engine->has_news, false, memory_order_relaxed);
    return has_work(engine);
}

/* Moves new cursors into the round, and waits for work if there is none. False at the end. */
static bool collect(struct engine *engine) {
    struct engine_waits *waits = &engine->waits;
    bool is_busy = has_work(engine);
    if (is_busy)
        engine_waits_poll(waits);
    struct engine_cursor *woken = engine_waits_next(waits);
    if (is_busy && !woken && !atomic_load_explicit(&engine->has_news, memory_order_relaxed))
        return true;
    pthread_mutex_lock(&engine->lock);
    while (!(is_busy = take_news(engine, woken)) && (!engine->is_ending || waits->watched)) {
        sleep_until_called(engine);
        woken = engine_waits_next(waits);
    }
    pthread_mutex_unlock(&engine->lock);
    return is_busy;
}

static enum step step(struct engine *engine, struct engine_cursor *cursor) {
    struct channel *channel = cursor->channel;
    enum step result = engine_channel_step(cursor);
    if (result == STEP_BEGAN_LARGE && engine->index == engine_channel_of(channel)->home)
        call_helpers(engine->engines, channel, cursor->operation.plan.lanes);
    if (result >= STEP_MOVED)
        cursor->idle_since_ns = 0;
    return result;
}

static void leave(struct engine *engine, struct engine_cursor *cursor) {
    struct channel *channel = cursor->channel;
    struct engine_waits *waits = &engine->waits;
    bool has_failed = group_has_failed(channel->group);
    if (has_failed && cursor->is_watched) {
        if (!engine_waits_has_room(waits))
            return;
        engine_waits_cancel(waits, cursor);
    } else if (!has_failed && engine->index == engine_channel_of(channel)->home) {
        bool watches = cursor->is_watched || engine_waits_has_room(waits);
        doorbell_set_engine_asleep(&channel->map, watches ? ENGINE_ON_FUTEX : ENGINE_ON_DOORBELL);
        if (step(engine, cursor) >= STEP_MOVED) {
            doorbell_set_engine_asleep(&channel->map, ENGINE_AWAKE);
            return;
        }
        if (watches && !cursor->is_watched)
            engine_waits_watch(waits, cursor);
    }
    cursor->idle_since_ns = 0;
    pthread_mutex_lock(&engine->lock);
    if (!cursor->was_called)
        list_remove(&cursor->link);
    cursor->is_parked = !cursor->was_called && cursor->is_watched;
    bool is_kept = cursor->is_assigned = cursor->was_called || cursor->is_watched;
    cursor->was_called = false;
    pthread_mutex_unlock(&engine->lock);
    if (!is_kept)
        group_unref(channel->group);
}

static void linger(struct engine *engine, struct engine_cursor *cursor) {
    uint64_t now_ns = clock_now_ns();
    if (!cursor->idle_since_ns)
        cursor->idle_since_ns = now_ns;
    if (now_ns - cursor->idle_since_ns >=
        patience_for(cursor->channel->group->crowding, 1).yield_ns)
        leave(engine, cursor);
}

static void *run(void *argument);

/* The engine's lock is held. */
static int start(struct engine *engine) {
    int status =
        engine->is_started ? 0 : thread_start(&engine->thread, "gradbus-engine", run, engine);
    engine->is_started = status == 0;
    return status;
}

static int wake(struct engine *engine) {
    pthread_mutex_lock(&engine->lock);
    int status = engine->is_ending ? 0 : start(engine);
    pthread_mutex_unlock(&engine->lock);
    engine_waits_wake(&engine->waits);
    return status;
}

static struct engine_work *claim_piece(struct engines *engines, uint64_t *piece) {
    if (!atomic_load_explicit(&engines->waiting_work, memory_order_relaxed))
        return NULL;
    pthread_mutex_lock(&engines->work_lock);
    bool is_urgent = ++engines->claims % (URGENT_CLAIMS_IN_A_ROW + 1) != 0;
    struct list *queue = &engines->work[is_urgent != list_is_empty(&engines->work[is_urgent])];
    struct list *link = list_pop(queue);
    struct engine_work *work = link ? CONTAINER_OF(link, struct engine_work, link) : NULL;
    if (work) {
        *piece = work->claimed++;
        /* To the back, so that a large one does not hold up a small one. */
        if (work->claimed < work->count)
            list_append(queue, link);
        else
            engines->waiting_work--;
    }
    pthread_mutex_unlock(&engines->work_lock);
    return work;
}

static bool run_engine_work(const struct engine *engine) {
    struct engines *engines = engine->engines;
    uint64_t piece;
    struct engine_work *work = claim_piece(engines, &piece);
    if (!work)
        return false;
    uint64_t count = work->count;
    uint32_t helpers = piece == 0 && work->is_urgent ? (uint32_t)MIN(engines->count, count) - 1 : 0;
    for (uint32_t place = 0; place < helpers; place++) {
        struct engine *helper = &engines->engines[(engine->index + 1 + place) % engines->count];
        confine(helper, place, helpers);
        wake(helper);
    }
    work->run(work, piece);
    /* The last to finish has acquired every piece, and the loop's lock passes that on. */
    if (atomic_fetch_add_explicit(&work->finished, 1, memory_order_acq_rel) + 1 == count)
        loop_post(work->loop, &work->done);
    return true;
}

/* Works on a channel for a quantum, or for one task if that takes longer. Returns whether it moved.
 */
static bool take_turn(struct engine *engine, struct engine_cursor *cursor) {
    enum step result = step(engine, cursor);
    if (result == STEP_NOT_NEEDED)
        leave(engine, cursor);
    else if (result == STEP_IDLE)
        linger(engine, cursor);
    if (result < STEP_MOVED)
        return false;
    uint64_t now_ns;
    while ((now_ns = clock_now_ns()) < engine->turn_began_ns + QUANTUM_NS &&
           step(engine, cursor) >= STEP_MOVED) {
    }
    struct meter *meter = cursor->channel->group->job->payer.user->meter;
    atomic_fetch_add_explicit(&meter->engine_ns, now_ns - engine->turn_began_ns,
                              memory_order_relaxed);
    engine->turn_began_ns = now_ns;
    return true;
}

static const struct job *job_of(const struct engine_cursor *cursor) {
    return cursor->channel->group->job;
}

/* Each user gets one turn in a pass, however many jobs and channels they have. The job that has had
 * it goes to the back, and that channel behind the job's others. */
static bool make_pass(struct engine *engine) {
    struct list passed;
    list_init(&passed);
    bool has_moved = false;
    engine->turn_began_ns = clock_now_ns();
    for (struct list *link; (link = list_pop(&engine->round));) {
        struct engine_cursor *cursor = CONTAINER_OF(link, struct engine_cursor, link);
        list_append(&passed, link);
        if (!take_turn(engine, cursor))
            continue;
        has_moved = true;
        const struct job *job = job_of(cursor);
        LIST_FOR_EACH_OF (struct engine_cursor, other, &engine->round)
            if (job_of(other)->payer.user == job->payer.user)
                list_move(&passed, &other->link);
        struct list own;
        list_init(&own);
        LIST_FOR_EACH_OF (struct engine_cursor, other, &passed)
            if (job_of(other) == job && other != cursor)
                list_move(&own, &other->link);
        list_move(&own, link);
        list_move_all(&passed, &own);
    }
    list_move_all(&engine->round, &passed);
    return has_moved;
}

/* Another job's rank that has yielded its CPU to an engine, or the loop with that rank's doorbell,
 * would otherwise wait for the kernel's next tick. A thread that computes keeps the CPU for a whole
 * time slice, so after a long yield the engine makes up for it. */
static void give_way(struct engine *engine) {
    if (!atomic_load_explicit(&engine->engines->is_shared, memory_order_relaxed))
        return;
    uint64_t began_ns = clock_now_ns();
    if (began_ns < engine->keeps_cpu_until_ns)
        return;
    sched_yield();
    uint64_t now_ns = clock_now_ns();
    engine->keeps_cpu_until_ns =
        now_ns + (now_ns - began_ns > LONG_YIELD_NS ? now_ns - began_ns : QUANTUM_NS);
}

static void *run(void *argument) {
    struct engine *engine = argument;
    engine_waits_init(&engine->waits, engine->engines->use_io_uring);
    while (collect(engine)) {
        bool has_moved = run_engine_work(engine);
        has_moved |= make_pass(engine);
        if (has_moved)
            give_way(engine);
        else if (!list_is_empty(&engine->round))
            sched_yield();
    }
    engine_waits_deinit(&engine->waits);
    return NULL;
}

/* The engine's lock is held. */
static int assign(struct engine *engine, struct engine_cursor *cursor) {
    struct channel *channel = cursor->channel;
    uint32_t count = engine->engines->count;
    int status = 0;
    if (!cursor->operation.map) {
        /* Engines start on lanes far apart, and so do not take each other's. */
        uint32_t place = (engine->index + count - engine_channel_of(channel)->home) % count;
        uint32_t ranks = channel->group->group_page.size;
        status = operation_init(&cursor->operation, &channel->map, WORKER_ENGINE,
                                place * MAX(ranks / count, 1));
    }
    if (status == 0)
        status = start(engine);
    if (status < 0)
        return status;
    cursor->is_assigned = true;
    group_ref(channel->group);
    list_append(&engine->inbox, &cursor->link);
    atomic_store_explicit(&engine->has_news, true, memory_order_relaxed);
    return 0;
}

static int call_engine(struct engines *engines, struct channel *channel, uint32_t index) {
    struct engine *engine = &engines->engines[index];
    struct engine_cursor *cursor = &engine_channel_of(channel)->cursors[index];
    int status = 0;
    pthread_mutex_lock(&engine->lock);
    if (cursor->is_assigned)
        note_call(engine, cursor);
    else if (!engine->is_ending)
        status = assign(engine, cursor);
    pthread_mutex_unlock(&engine->lock);
    engine_waits_wake(&engine->waits);
    return status;
}

static void on_doorbell(struct loop_watch *watch) {
    struct engine_channel *own = CONTAINER_OF(watch, struct engine_channel, doorbell);
    struct group *group = own->channel->group;
    /* A failed group needs no engine, and may have no reference left to share with one. */
    if (group_has_failed(group))
        return;
    int status = call_engine(own->engines, own->channel, own->home);
    if (status < 0)
        group_fail(group, status, error_text(), NULL);
}

/* A parked cursor holds a reference to the group, which its engine must now give up. */
static void on_group_failed(struct group_subscription *subscription,
                            UNUSED const struct failure *failure) {
    struct engine_channel *own = CONTAINER_OF(subscription, struct engine_channel, subscription);
    struct engine *engine = &own->engines->engines[own->home];
    pthread_mutex_lock(&engine->lock);
    bool is_assigned = own->cursors[own->home].is_assigned;
    if (is_assigned)
        note_call(engine, &own->cursors[own->home]);
    pthread_mutex_unlock(&engine->lock);
    if (is_assigned)
        engine_waits_wake(&engine->waits);
}

int engines_add_channel(struct engines *engines, struct channel *channel) {
    struct engine_channel *own = engine_channel_new(channel, engines->count);
    if (!own)
        return ERROR_NO_MEMORY();
    static const struct group_events events = {.failed = on_group_failed};
    group_subscribe(channel->group, &own->subscription, &events);
    own->engines = engines;
    own->home = engines->next_home++ % engines->count;
    own->doorbell =
        (struct loop_watch){.fd = channel->doorbell, .edge = true, .ready = on_doorbell};
    return loop_watch(channel->group->job->core->loop, &own->doorbell);
}

/* The first engine begins every work item, so that those that are not urgent take one CPU in all.
 */
int engines_send(struct engines *engines, struct engine_work *engine_work) {
    struct engine *first = engines->engines;
    pthread_mutex_lock(&first->lock);
    int status = start(first);
    if (status == 0) {
        pthread_mutex_lock(&engines->work_lock);
        list_append(&engines->work[engine_work->is_urgent], &engine_work->link);
        engines->waiting_work++;
        pthread_mutex_unlock(&engines->work_lock);
    }
    pthread_mutex_unlock(&first->lock);
    engine_waits_wake(&first->waits);
    return status;
}
