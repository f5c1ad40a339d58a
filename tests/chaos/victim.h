/* A process of a job into which tests/command/chaos.py injects faults. It works until it is killed,
 * and recovers from every failure that a fault can cause. Any other failure, or a wrong result,
 * ends it with status 1. */
#pragma once

#include <gradbus.h>
#include <stdatomic.h>
#include <stdbool.h>

#include "tests/support/reference.h"
#include "tests/support/require.h"

enum { MOST_JOB_RANKS = 8, TICKETS = 1 << 20, SUCCESSIONS = 1 << 16 };

/* A file that the job's processes share, and that outlasts them. chaos.py reads the counts. */
struct shared_state {
    _Atomic uint64_t checked[MOST_JOB_RANKS], checked_with_all[MOST_JOB_RANKS];
    /* How often gradients have begun to count in a model of another origin. */
    _Atomic uint64_t changes_of_model;
    _Atomic uint64_t live_origin, changed_at_ticket;
    _Atomic uint64_t checkpoint_version;
    _Atomic uint64_t last_ticket;
    /* One for each gradient. */
    struct ticket {
        _Atomic uint64_t is_offered;
        _Atomic uint64_t fate; /* the hash of the model that it was added to, or REFUSED */
    } tickets[TICKETS];
    /* Which model followed a model, and which process saw that first. */
    struct succession {
        _Atomic uint64_t halves; /* 32 bits of the hash before, and 32 of the one after */
        _Atomic int32_t pid;
    } successions[SUCCESSIONS];
};

struct victim {
    struct shared_state *shared;
    int job_rank, job_ranks, device;
    uint64_t rng;
};

_Noreturn void rank_run(struct victim *victim);
_Noreturn void member_run(struct victim *victim);
_Noreturn void hog_run(struct victim *victim);

/* Returns whether the status is 0. Any other must be one that a fault can explain. */
bool victim_survives(const struct victim *victim, int status);
void victim_count(const struct victim *victim, bool is_with_all);
void victim_sleep_randomly(struct victim *victim);

/* These are in host.c or gpu.c. A copy has finished when memory_copy returns. */
int memory_start(int job_rank);
void *memory_ordinary(size_t bytes);
void memory_copy(void *to, const void *from, size_t bytes);
/* On a GPU, puts the call on a stream now and then. */
void memory_vary(gradbus_call *call, uint64_t *rng);
