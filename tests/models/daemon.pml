/* The daemon: daemon/reduce/, and a rank's departure in daemon/core/group.c.
 *
 * Engine 0 is the channel's home. It does not linger, since a look that finds nothing changes
 * nothing. What is done under an engine's lock is one step.
 */

#ifdef IO_URING
bool has_failed; /* the group, as the daemon knows */
#define WATCHES (ENGINE == 0)
#else
#define has_failed false
#define WATCHES false
#endif

#if ENGINES
/* An engine that is not serving and has a watch is parked. */
bool is_serving[ENGINES], was_called[ENGINES];

#define ENGINE (self - RANKS)

inline engines_call(index) {
    STEP;
#ifndef NO_NOTE_OF_CALL
    was_called[index] = is_serving[index];
#endif
    is_serving[index] = true
}

#define move_to(operation) sequence = operation; is_bound = false; yes = true

inline begin() {
    STEP;
    if
    :: sequence < delegated_until -> operation_gather()
    :: else -> yes = false
    fi;
    if
    :: yes ->
        STEP;
        if
        :: sequence < LOAD(RETIRED(0)) -> move_to(sequence + 1)
        :: else ->
            is_bound = true;
#if ENGINES > 1
            if
            :: ENGINE == 0 -> engines_call(1)
            :: else
            fi;
#endif
            yes = true
        fi
    :: else
    fi
}

#define RETURN_IF(condition, result) if :: condition -> yes = result; break :: else fi

/* Returns whether it moved. */
inline channel_step() {
    do
    :: group_page_has_failed();
        RETURN_IF(yes, false);
        doorbell_is_attended();
        RETURN_IF(yes, false);
        if
        :: is_bound ->
            operation_work();
            RETURN_IF(yes, true);
            operation_has_done(ROUNDS);
            if
            :: yes -> move_to(sequence + 1); break
            :: else
            fi
        :: else
        fi;
        STEP;
        if
        :: sequence < LOAD(RETIRED(0)) -> move_to(LOAD(RETIRED(0)))
        :: sequence >= LOAD(RETIRED(0)) && is_bound -> yes = false
        :: else -> begin()
        fi;
        break
    od
}

inline leave() {
    if
    :: WATCHES -> STEP
    :: else
    fi;
    if
    :: ENGINE == 0 && has_failed -> watch = (watch -> WATCH_ENDED : WATCH_NONE); yes = false
    :: ENGINE == 0 && !has_failed ->
        doorbell_set_engine_asleep((WATCHES -> ENGINE_ON_FUTEX : ENGINE_ON_DOORBELL));
#ifdef NO_LOOK_AFTER_ENGINE_ASLEEP
        yes = false;
#else
        channel_step();
#endif
        watch = (WATCHES && !yes && !watch -> WATCH_QUEUED : watch)
    :: else -> yes = false
    fi;
    if
    :: yes -> doorbell_set_engine_asleep(ENGINE_AWAKE)
    :: else ->
        STEP;
        is_serving[ENGINE] = was_called[ENGINE];
        was_called[ENGINE] = false
    fi
}

/* The kernel compares the word as it queues the wait. */
inline engine_waits_next() {
    if
    :: WATCHES && watch == WATCH_QUEUED ->
        STEP;
        drain(self);
#ifdef NO_COMPARISON_IN_WATCH
        watch = WATCH_WAITING
#else
        watch = (memory[ENGINE_ASLEEP] == ENGINE_ON_FUTEX -> WATCH_WAITING : WATCH_ENDED)
#endif
    :: WATCHES && watch == WATCH_ENDED ->
        watch = WATCH_NONE;
#ifndef NO_CALL_AFTER_WATCH
        engines_call(0)
#endif
    :: else
    fi
}

/* collect and take_turn. An end label is lost on the first statement of a block. */
proctype engine(byte self) {
    byte sequence, each, last, lane, round;
    bool is_bound;
    atomic {
        {
            skip;
end_asleep:
            do
            :: AWAIT(WATCHES && watch != WATCH_NONE && watch != WATCH_WAITING) -> engine_waits_next()
            :: AWAIT(is_serving[ENGINE]) ->
                do
                :: is_serving[ENGINE] ->
                    engine_waits_next();
                    channel_step();
                    if
                    :: !yes -> leave()
                    :: else
                    fi
                :: else -> break
                od
            od
        } unless { victim == DAEMON };
        d_step { sequence = 0; each = 0; last = 0; lane = 0; round = 0; is_bound = 0; drain(self) }
    };
end:
    false
}
#endif

/* What daemon/core/group.c does when a rank has gone, and then owned_memory_free_all. */
inline member_depart() {
    is_gone[victim] = true;
    group_page_fail(BY_FAULT);
#ifdef NO_DOORBELL_AFTER_SECOND_FAILURE
    if
    :: yes -> doorbell_wake_ranks()
    :: else
    fi;
#else
    doorbell_wake_ranks();
#endif
    stall_has_claimants();
    if
    :: !yes -> reuse_buffers(false)
    :: else
    fi;
#if defined IO_URING && ENGINES
    /* on_group_failed. The group is freed only once the engine has let go of it. */
    STEP;
    has_failed = true;
#ifndef NO_CALL_AFTER_FAILURE
    STEP;
    if
    :: is_serving[0] || watch -> was_called[0] = is_serving[0]; is_serving[0] = true
    :: else
    fi;
#endif
    AWAIT(!is_serving[0] && !watch)
#endif
}

/* on_doorbell, and the news of a death. */
proctype loop() {
    byte each, slot;
    atomic {
        {
            skip;
end_idle:
            do
#if ENGINES
            :: AWAIT(doorbell) -> doorbell = false; engines_call(0)
#endif
            :: AWAIT(victim < RANKS && !is_gone[victim]) -> member_depart()
            od
        } unless { victim == DAEMON }
    };
end:
    false
}
