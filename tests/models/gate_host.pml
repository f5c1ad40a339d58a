/* What the hosts do about the kernels of gate.pml, as follow_gate in libclient/core/gpu_steps.c and
 * settle_if_failed do, and what must hold. Each program queues all of its calls at once.
 */
#define BY_FAULT 1
#define BY_LEAVING 2

/* The program has been told that the operation has failed. */
bool is_released[RANKS * OPERATIONS];
/* Some rank saw it succeed before the group failed. */
bool has_succeeded[OPERATIONS];

/* Named, so that a failed assertion says what was broken. */
hidden byte has_right_result, succeeds_everywhere, waits_for_release, counts_each_replay,
    knows_the_call;
hidden byte lane;

#define IS_RIGHT(rank, operation) \
    (memory[RESULT(rank, 0, operation)] && memory[RESULT(rank, BLOCKS - 1, operation)])
#define HAS_PASSED(rank, operation) \
    (memory[READY(rank, operation)] == LEFT && memory[PASSED(rank, operation)])
#define ANY_HAS_SUCCEEDED(operation)                                           \
    (memory[PASSED(0, operation)] || memory[PASSED(RANKS / 2, operation)] || \
     memory[PASSED(RANKS - 1, operation)])
/* A rank that dies between its keys lets one of the others pass, and not the next. */
#define MAY_LACK_A_KEY (RANKS > 2 && victim != NOBODY)

inline step_if_group_may_fail() {
#if FAULTS || ORDER == GRAPHS
    STEP
#else
    skip
#endif
}

/* The work behind the kernel runs once its last block has exited. */
inline check_later_work() {
    has_right_result = !is_last || has_given_up || IS_RIGHT(rank, operation);
    assert(has_right_result);
    waits_for_release = blocks_exited[KERNEL(rank, operation)] < BLOCKS ||
                        IS_RIGHT(rank, operation) || is_released[KERNEL(rank, operation)];
    assert(waits_for_release)
}

inline fail_group(cause) {
    if
    :: !memory[FAILED_BY] -> write(NOBODY, FAILED_BY, cause)
    :: else
    fi
}

inline reuse_buffers(rank) {
    for (lane : 0 .. BLOCKS - 1) {
        memory[BUFFER(rank, lane, 0)] = JUNK;
        memory[BUFFER(rank, lane, 1)] = JUNK
    }
}

inline stream_release(operation) {
    is_released[KERNEL(rank, operation)] = true;
    memory[DONE(rank, operation)] = true
}

inline unwind_gate() {
    memory[CANCELLED(rank, operation)] = true;
    AWAIT(memory[READY(rank, operation)] == LEFT);
    stream_release(operation)
}

inline channel_fail_all() {
    succeeds_everywhere = !has_succeeded[operation] || MAY_LACK_A_KEY;
    assert(succeeds_everywhere);
    STEP;
    for (lane : operation .. OPERATIONS - 1) {
        memory[CANCELLED(rank, lane)] = true
    };
    STEP;
    for (lane : operation .. OPERATIONS - 1) {
        stream_release(lane)
    };
    reuse_buffers(rank);
    operation = OPERATIONS
}

#ifdef NO_LOOK_AT_OTHER_RANKS
#define IS_ABOUT_TO_SUCCEED false
#else
#define IS_ABOUT_TO_SUCCEED (ANY_HAS_SUCCEEDED(operation) && !MAY_LACK_A_KEY)
#endif

#ifdef NO_LOOK_AT_OVERLAP_IN_GATE
#define SEES_OVERLAP (memory[SLOT_OVERLAP(rank)] && !memory[READY(rank, operation)])
#else
#define SEES_OVERLAP memory[SLOT_OVERLAP(rank)]
#endif

/* Another stream waits for `done` alone, so a result must be whole by then. */
#define HAS_EARLY_DONE(operation)                                                   \
    (memory[DONE(rank, operation)] && !is_released[KERNEL(rank, operation)] && \
     !IS_RIGHT(rank, operation))
#define HAS_UNKNOWN_SITE(operation) \
    (ORDER == GRAPHS && memory[READY(rank, operation)] && !memory[SITE(rank, operation)])

inline follow_gate() {
    if
    :: AWAIT(HAS_PASSED(rank, operation) || HAS_EARLY_DONE(operation)) ->
        has_right_result = IS_RIGHT(rank, operation) && !HAS(operation, DIFFERS);
        assert(has_right_result);
        has_succeeded[operation] = has_succeeded[operation] || !memory[FAILED_BY];
        operation++
    :: AWAIT(HAS(operation, DIFFERS)) ->
        unwind_gate();
        operation++
    :: AWAIT(memory[FAILED_BY] && !HAS_PASSED(rank, operation) && !IS_ABOUT_TO_SUCCEED) ->
        channel_fail_all()
    :: AWAIT(SEES_OVERLAP && !memory[FAILED_BY]) -> fail_group(BY_FAULT)
    :: AWAIT(HAS_UNKNOWN_SITE(operation)) ->
        knows_the_call = false;
        assert(knows_the_call)
    fi
}

proctype host(byte rank) {
    byte operation;
    atomic {
        {
            do
            :: operation < OPERATIONS -> follow_gate()
            :: else -> break
            od;
#if (FAULTS) & RANK_LEAVES
            STEP;
            fail_group(BY_LEAVING)
#endif
        } unless {
            victim == rank
        };
        operation = 0
    };
end:
    false
}

/* The daemon records a death, and only then gives the rank's memory to another. The last choice
 * spares all, so that no fault comes to the rescue of a wait without end. */
inline inject_fault() {
    if
    :: (FAULTS) & RANK_DIES ->
        STEP;
        victim = RANKS - 1;
        STEP;
        fail_group(BY_FAULT);
        STEP;
        reuse_buffers(victim)
    :: (FAULTS) & RANK_ABORTS ->
        STEP;
        fail_group(BY_FAULT)
    :: true
    fi
}
