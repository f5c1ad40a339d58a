/* A rank: channel.c, channel_failure.c, progress.c and publishing.c in libclient/core, and
 * collective/staging.c.
 *
 * Spins and yields are left out, since a look that finds nothing changes nothing.
 */

inline fill_round() {
    store(STAGED_ROUNDS(self, sequence), filled + 1);
    filled++
}

inline staging_fill() {
    if
    :: filled < ROUNDS && filled < drained + STAGING_SLOTS ->
        fill_round();
#ifndef NO_FENCE_AFTER_STAGING
        fence();
#endif
        doorbell_has_listeners(sequence);
        if
        :: yes -> operation_has_staged(filled)
        :: else
        fi;
        if
        :: yes -> doorbell_ring(sequence)
        :: else
        fi;
        has_moved = true
    :: else
    fi
}

inline staging_drain() {
    if
    :: drained < filled ->
        operation_has_done(drained + 1);
        drained = drained + yes;
        has_moved = has_moved || yes
    :: else
    fi
}

inline publish() {
    store(LANE(self, next_sequence), LANE_MAKE(next_sequence, 0));
    if
    :: HAS(self, STAGES) -> store(STAGED_ROUNDS(self, next_sequence), 0)
    :: else
    fi;
    if
    :: HAS(self, NO_ASSIST) || (call != BLOCKS && !HAS(self, STAGES)) ->
        doorbell_delegate(next_sequence)
    :: else
    fi;
    if
    :: HAS(self, STAGES) && call == BLOCKS && next_sequence == sequence -> fill_round()
    :: else
    fi;
    store(STAMP(self, next_sequence), next_sequence + 1);
#ifndef NO_FENCE_AFTER_PUBLISHING
    fence();
#endif
    doorbell_has_listeners(next_sequence);
    if
    :: yes -> holds_for_all(each != self, RING_ENTRY_HOLDS(each, next_sequence))
    :: else
    fi;
    if
    :: yes -> doorbell_announce(next_sequence)
    :: else
    fi;
    next_sequence++
}

#define HAS_FREED(rank) (next_sequence < LOAD(RETIRED((rank) % RANKS)) + RING_ENTRIES)

/* A free entry wakes nobody, so the rank sleeps briefly until there is one. */
inline publish_waiting() {
#if RING_ENTRIES < OPERATIONS
    AWAIT((HAS_FREED(0) && HAS_FREED(1) && HAS_FREED(2)) || failed_by || victim == DAEMON);
    group_watch_daemon();
#endif
    group_page_has_failed();
    if
    :: !yes -> publish()
    :: else
    fi
}

inline channel_retire() {
    check_success();
#if ENGINES || RING_ENTRIES < OPERATIONS
    store(RETIRED(self), sequence + 1);
#endif
    sequence++;
    is_bound = false;
    filled = 0;
    drained = 0
}

inline run_tasks() {
    if
    :: HAS(self, STAGES) -> staging_fill()
    :: else
    fi;
    if
    :: !HAS(self, NO_ASSIST) && ROUNDS -> operation_work(); has_moved = has_moved || yes
    :: else
    fi;
    if
    :: HAS(self, STAGES) -> staging_drain(); yes = drained == ROUNDS
    :: else -> operation_has_done(ROUNDS)
    fi;
    if
    :: yes -> channel_retire(); yes = true
    :: else -> yes = has_moved
    fi;
    has_moved = false
}

inline channel_advance() {
    if
    :: sequence == next_sequence -> yes = false
    :: sequence < next_sequence && is_bound -> run_tasks()
    :: else -> operation_gather(); is_bound = yes
    fi
}

inline group_watch_daemon() {
#if (FAULTS) & DAEMON_DIES
    if
    :: victim == DAEMON -> group_fail(BY_FAULT)
    :: else
    fi
#else
    skip
#endif
}

/* The rest of settle_if_failed. The grace for late workers may end at any time, so only the last
 * look at them is taken. */
inline settle() {
    forget_armed_copy();
#ifndef NO_END_OF_WHAT_SUCCEEDED
    do
    :: channel_advance();
        if
        :: !yes -> break
        :: else
        fi
    od;
#endif
    if
    :: sequence < end_sequence ->
        check_failure();
        stall_has_claimants();
        reuse_buffers(yes);
        goto ended
    :: else
    fi
}

/* Returns whether the group has failed. */
inline sleep_once() {
    doorbell_arm();
#ifdef NO_LOOK_AFTER_ARMING
    yes = false;
#else
    channel_advance();
#endif
    if
    :: yes -> forget_armed_copy(); yes = false
    :: else ->
        group_watch_daemon();
#ifdef NO_FAILURE_LOOK_AFTER_ARMING
        yes = false;
#else
        group_page_has_failed();
#endif
        if
        :: !yes -> doorbell_sleep(); yes = false
        :: else
        fi
    fi
}

inline drive() {
    do
    :: sequence < goal ->
        channel_advance();
        if
        :: !yes ->
            group_page_has_failed();
            if
            :: !yes -> sleep_once()
            :: else
            fi;
#if FAULTS
            if
            :: yes -> settle()
            :: else
            fi
#endif
        :: else
        fi
    :: else -> break
    od;
    goal = 0
}

inline progress_wait_until() {
    if
    :: !HAS(self, NO_ASSIST) && goal -> store(ATTENDED(self), goal)
    :: else
    fi
}

#define ALL_TASKS ((1 << TASK(OPERATIONS, 0, 0)) - 1)

/* progress_submit, for each call in turn. */
proctype rank(byte self) {
    byte sequence, next_sequence, end_sequence, goal, call, filled, drained;
    byte each, last, lane, round, slot;
    bool is_bound, has_moved;
    atomic {
        {
            do
            :: end_sequence < OPERATIONS ->
                if
                :: HAS(self, BLOCKS) -> call = BLOCKS; goal = end_sequence + 1
                :: HAS(self, WAITS) -> call = WAITS; goal = end_sequence + 1
                :: HAS(self, GOES_ON) -> call = GOES_ON
                :: HAS(self, LAGS) -> call = LAGS; goal = end_sequence
                fi;
                end_sequence++;
                publish_waiting();
                if
                :: call == WAITS || call == LAGS -> progress_wait_until()
                :: else
                fi;
                call = 0;
                drive()
            /* What it has left behind must end with no help from it. */
            :: end_sequence == OPERATIONS && sequence < OPERATIONS ->
                AWAIT(written == ALL_TASKS || failed_by || victim == DAEMON);
                goal = OPERATIONS;
                drive()
            :: else -> break
            od;
#if (FAULTS) & RANK_LEAVES
            group_fail(BY_LEAVING);
#endif
ended:
            skip
        } unless { victim == self };
        /* So that all ways to end come to one state. */
        d_step {
            sequence = 0; next_sequence = 0; end_sequence = 0; goal = 0; call = 0; filled = 0;
            drained = 0; each = 0; last = 0; lane = 0; round = 0; slot = 0; is_bound = 0;
            has_moved = 0;
            forget_armed_copy();
            loaded_copies = loaded_copies & ~SELF;
            futex_queue = futex_queue & ~SELF;
            drain(self)
        }
    };
end:
    false
}

/* gradbus_abort, or a timeout, in another thread of rank 0. */
proctype aborter() {
    atomic { { group_fail(BY_FAULT) } unless { victim == 0 } };
end:
    false
}
