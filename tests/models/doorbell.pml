/* shm/doorbell.h and shm/doorbell.c, with the kernel's futex, eventfd and io_uring. */

/* The futex word only rises, so it is kept as its low bit and the sets of workers whose copy of it
 * is still current: from doorbell_arm, and from the load in wake_sleepers. */
bool has_sleeper;
byte armed_copies, loaded_copies;

byte futex_queue; /* a set of ranks */
bool doorbell;    /* an edge that the loop has yet to see */
byte delegated_until;

/* The values of ENGINE_ASLEEP. */
#define ENGINE_AWAKE 0
#define ENGINE_ON_DOORBELL 1
#define ENGINE_ON_FUTEX 2

/* The home engine's wait for that word, in its io_uring. */
#define WATCH_NONE 0
#define WATCH_QUEUED 1
#define WATCH_WAITING 2
#define WATCH_ENDED 3
byte watch;

#define SELF (1 << self)

inline change_signal(low_bit) {
    has_sleeper = low_bit;
    armed_copies = 0;
    loaded_copies = 0
}

inline wake_all() {
    STEP;
    futex_queue = 0
}

inline is_attended_but_by(excused) {
    STEP;
    last = delegated_until;
    holds_for_all(each != self && HAS(each, WAITS + LAGS),
                  each == excused || LOAD(ATTENDED(each)) >= last);
    last = 0
}

inline doorbell_is_attended() {
    is_attended_but_by(RANKS)
}

/* The daemon has no doorbell. A scenario with no engine delegates nothing. */
inline doorbell_engine_listens(operation) {
#if ENGINES
    if
    :: self < RANKS -> STEP; yes = operation < delegated_until
    :: else -> yes = false
    fi;
    if
    :: yes -> STEP; yes = LOAD(ENGINE_ASLEEP) != ENGINE_AWAKE
    :: else
    fi;
    if
    :: yes -> doorbell_is_attended(); yes = !yes
    :: else
    fi
#else
    yes = false
#endif
}

/* Its fence is with the callers, so that a mutant can take it from one of them. */
inline doorbell_has_listeners(operation) {
    STEP;
    if
    :: has_sleeper -> yes = true
    :: else -> doorbell_engine_listens(operation)
    fi
}

inline wake_engine(operation) {
    doorbell_engine_listens(operation);
    if
    :: yes -> STEP; drain(self); yes = memory[ENGINE_ASLEEP]; memory[ENGINE_ASLEEP] = ENGINE_AWAKE
    :: else
    fi;
    if
    :: yes == ENGINE_ON_DOORBELL -> STEP; doorbell = true
    :: yes == ENGINE_ON_FUTEX -> STEP; watch = (watch == WATCH_WAITING -> WATCH_ENDED : watch)
    :: else
    fi
}

inline wake_sleepers() {
    STEP;
    if
    :: has_sleeper ->
        loaded_copies = loaded_copies | SELF;
        STEP;
        if
        :: loaded_copies & SELF -> change_signal(false); wake_all()
        :: else
        fi
    :: else
    fi
}

inline doorbell_call_ranks() {
    fence();
    wake_sleepers()
}

inline doorbell_ring(operation) {
#ifndef NO_DOORBELL_AFTER_ROUND
    wake_engine(operation);
#endif
    wake_sleepers()
}

inline doorbell_announce(operation) {
#if ENGINES
    is_attended_but_by(self);
    if
    :: RANKS == 1 || !yes -> wake_engine(operation)
    :: else
    fi;
#endif
    wake_sleepers()
}

inline doorbell_wake_ranks() {
#ifndef NO_CHANGE_OF_SIGNAL
    STEP;
    change_signal(has_sleeper);
#endif
    wake_all()
}

inline doorbell_delegate(operation) {
    STEP;
    delegated_until = (operation < delegated_until -> delegated_until : operation + 1)
}

inline doorbell_arm() {
    STEP;
    fence();
    has_sleeper = true;
    armed_copies = armed_copies | SELF
}

inline forget_armed_copy() {
    armed_copies = armed_copies & ~SELF
}

/* With IO_URING, the poll of sleep_in_ring ends a sleep when the daemon dies, and otherwise the
 * timeout does. Nothing else times out, so any lost wake-up is a deadlock. */
#if defined IO_URING && defined NO_POLL_OF_EXIT_PIPE
#define SLEEP_IS_CUT_SHORT false
#else
#define SLEEP_IS_CUT_SHORT (victim == DAEMON)
#endif

inline doorbell_sleep() {
    STEP;
    if
    :: armed_copies & SELF ->
        futex_queue = futex_queue | SELF;
        forget_armed_copy();
        AWAIT(!(futex_queue & SELF) || SLEEP_IS_CUT_SHORT);
        futex_queue = futex_queue & ~SELF
    :: else
    fi
}

inline doorbell_set_engine_asleep(asleep) {
    store(ENGINE_ASLEEP, asleep);
#ifndef NO_FENCE_AFTER_ENGINE_ASLEEP
    fence()
#endif
}
