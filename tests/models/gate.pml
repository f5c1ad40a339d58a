/* Kernels on the ranks' own streams. An inline that has the name of a function in
 * kernels/cuda/gate.cuh mirrors it, and changes along with it. gate_host.pml has the hosts' side.
 *
 * Each operation has a slot of its own, so the wait for a free one in begin_replay is left out.
 */

/* How CALL0, CALL1 and CALL2 move their data. */
#define SCRATCH 0
#define IN_PLACE 1   /* the others read the rank's buffer; the kernel `gate` comes first */
#define TWO_PHASES 2
#define DIFFERS 4    /* the last rank makes another call */

/* What may happen, at any step. */
#define RANK_DIES 1
#define RANK_ABORTS 2
#define RANK_LEAVES 4 /* after its last call */

/* What an operation's kernels wait for. */
#define ONE_STREAM 0 /* the end of the last one's */
#define STREAMS 1    /* its `ready`, as in follow_last_call */
#define GRAPHS 2     /* nothing: they are replays on streams of their own */

#if defined CALL2
#define OPERATIONS 3
#elif defined CALL1
#define OPERATIONS 2
#define CALL2 0
#else
#define OPERATIONS 1
#define CALL1 0
#define CALL2 0
#endif
#ifndef RANKS
#define RANKS 2
#endif
#ifndef BLOCKS
#define BLOCKS 1
#endif
#ifndef FAULTS
#define FAULTS 0
#endif
#ifndef ORDER
#define ORDER ONE_STREAM
#endif

#define HAS(operation, way) (((CALL0) | (CALL1) << 8 | (CALL2) << 16) >> 8 * (operation) & (way))
#define THREADS (RANKS * OPERATIONS * BLOCKS)
#define KERNEL(rank, operation) ((rank) * OPERATIONS + (operation))
#define NOBODY 255

/* The words: the group's, and each rank's page, slots and lanes. */
#define FAILED_BY 1
#define LANE_WORDS (6 + OPERATIONS + 4 * RANKS)
#define RANK_WORDS (6 + 5 * OPERATIONS + BLOCKS * LANE_WORDS)
#define PAGE(rank) (2 + (rank) * RANK_WORDS)
#define WORDS PAGE(RANKS)
#define REPLAYS(rank) PAGE(rank)
#define REPLAYING_SITE(rank) (PAGE(rank) + 1)
#define HAS_OVERLAPPED(rank) (PAGE(rank) + 2)
#define BLOCKS_ENDED(rank) (PAGE(rank) + 3)
#define HAS_GIVEN_UP(rank) (PAGE(rank) + 4)
#define SLOT_OVERLAP(rank) (PAGE(rank) + 5)
#define READY(rank, operation) (PAGE(rank) + 6 + 5 * (operation))
#define DONE(rank, operation) (READY(rank, operation) + 1)
#define CANCELLED(rank, operation) (READY(rank, operation) + 2)
#define PASSED(rank, operation) (READY(rank, operation) + 3)
#define SITE(rank, operation) (READY(rank, operation) + 4)
#define LANE(rank, block) (READY(rank, OPERATIONS) + (block) * LANE_WORDS)
#define EXCHANGES(rank, block) LANE(rank, block)
#define IS_BROKEN(rank, block) (LANE(rank, block) + 1)
#define BUFFER(rank, block, phase) (LANE(rank, block) + 2 + (phase))
#define RESULT(rank, block, operation) (LANE(rank, block) + 6 + (operation))
#ifdef ONE_HALF
#define HALF(rank, block, exchange) (LANE(rank, block) + 4)
#else
#define HALF(rank, block, exchange) (LANE(rank, block) + 4 + (exchange) % 2)
#endif
#ifdef ONE_FLAG
#define KEY(rank, writer) (RESULT(rank, block, OPERATIONS) + 4 * (writer))
#else
#define KEY(rank, writer) (RESULT(rank, block, OPERATIONS) + 4 * (writer) + exchanges % 2 * 2)
#endif
#define WEIGHT(rank, writer) (KEY(rank, writer) + 1)

/* The words that STALE_LOADS applies to. It leaves out those that the thread never loads. */
#define FAILURE_WORD(thread, word) ((word) == FAILED_BY)
#define ALL_WORDS(thread, word) \
    (FAILURE_WORD(thread, word) || (IS_OWN(thread, word) -> IS_STATE(word) : IS_DATA(word)))
#define IS_OWN(thread, word) (((word) - 2) / RANK_WORDS == (thread) / BLOCKS / OPERATIONS)
#define AS_RANK0(word) (((word) - 2) % RANK_WORDS + 2)
#define IN_LANE(word) ((AS_RANK0(word) - LANE(0, 0)) % LANE_WORDS)
#define IS_DATA(word) (AS_RANK0(word) >= LANE(0, 0) && IN_LANE(word) >= 2 && IN_LANE(word) < 6)
#define IS_STATE(word) \
    (AS_RANK0(word) < SLOT_OVERLAP(0) || AS_RANK0(word) >= LANE(0, 0) && !IS_DATA(word))

#define ARRIVED 1
#define LEFT 2

#define IS_ODD_ONE (HAS(operation, DIFFERS) && rank == RANKS - 1)
#ifdef NO_CALL_IN_KEY
#define KEY_OF_CALL 0
#else
#define KEY_OF_CALL (IS_ODD_ONE -> 16 : 0)
#endif
#ifdef NO_POSITION_IN_KEY
#define KEY_OF_POSITION 0
#else
#define KEY_OF_POSITION (32 * operation)
#endif
#ifdef NO_COUNT_IN_KEY
#define THIS_KEY (1 + KEY_OF_CALL + KEY_OF_POSITION)
#else
#define THIS_KEY (1 + KEY_OF_CALL + KEY_OF_POSITION + exchanges)
#endif

/* What a rank offers. Anything else makes the reader's result wrong. */
#define DATA(phase) (1 + (phase) + 2 * operation + (IS_ODD_ONE -> 8 : 0))
#define JUNK 99

byte victim = NOBODY;
bool is_running[THREADS];
byte blocks_exited[RANKS * OPERATIONS];
bool has_gate_ended[RANKS * OPERATIONS], has_taken_turn[RANKS * OPERATIONS];

#include "gate_memory.pml"
#include "gate_host.pml"

#define FOR_EACH_OTHER(step)       \
    for (other : 0 .. RANKS - 1) { \
        if                         \
        :: other != rank -> step   \
        :: else                    \
        fi                         \
    };                             \
    other = 0

#define MAY_TAKE_TURN \
    (!memory[REPLAYING_SITE(rank)] || memory[REPLAYING_SITE(rank)] == operation + 1)

inline take_turn() {
#ifndef NO_WAIT_FOR_TURN
    if
    :: !MAY_TAKE_TURN ->
        store(HAS_OVERLAPPED(rank), true);
#ifndef NO_NOTE_OF_OVERLAP
        store(SLOT_OVERLAP(rank), true);
#endif
        AWAIT(MAY_TAKE_TURN)
    :: else
    fi;
#endif
    memory[REPLAYING_SITE(rank)] = operation + 1;
    has_taken_turn[KERNEL(rank, operation)] = true;
#ifndef NO_FENCE_AFTER_TURN
    fence()
#endif
}

inline begin_replay() {
    take_turn();
    STEP;
    counts_each_replay = LOAD(REPLAYS(rank)) == operation;
    assert(counts_each_replay);
    has_given_up = LOAD(HAS_OVERLAPPED(rank));
    if
    :: block == 0 ->
        store(SITE(rank, operation), operation + 1);
#ifndef NO_FENCE_AFTER_SITE
        fence()
#endif
    :: else
    fi
}

inline gate_begin() {
    has_given_up = false;
#if ORDER == GRAPHS
    begin_replay();
#endif
    exchanges = LOAD(EXCHANGES(rank, block));
#ifndef NO_LOOK_AT_BROKEN
    has_given_up = has_given_up || LOAD(IS_BROKEN(rank, block));
#endif
    if
    :: block == 0 -> store(READY(rank, operation), ARRIVED)
    :: else
    fi
}

/* The weight stands for the addresses too. */
inline send_flags() {
    FOR_EACH_OTHER(store(WEIGHT(other, rank), operation + 1));
#ifndef NO_FENCE_BEFORE_KEYS
    fence();
#endif
#ifndef NO_LOOK_BEFORE_KEYS
    step_if_group_may_fail();
    has_given_up = LOAD(FAILED_BY) != 0;
#endif
    if
    :: !has_given_up -> FOR_EACH_OTHER(store(KEY(other, rank), THIS_KEY))
    :: else
    fi
}

inline await_flag() {
    if
    :: AWAIT(memory[KEY(rank, other)] == THIS_KEY) ->
#ifndef NO_ACQUIRE_OF_KEY
        acquire();
#endif
        is_spoilt = is_spoilt || LOAD(WEIGHT(rank, other)) != operation + 1
#ifndef NO_LOOK_AT_CANCELLED
    :: AWAIT(memory[CANCELLED(rank, operation)]) -> has_given_up = true
#endif
    fi
}

inline gate_exchange() {
    if
    :: !has_given_up ->
        send_flags();
        if
        :: !has_given_up -> FOR_EACH_OTHER(await_flag())
        :: else
        fi;
        if
        :: !has_given_up ->
            exchanges++;
            store(EXCHANGES(rank, block), exchanges)
        :: else ->
#ifndef NO_FENCE_BEFORE_BROKEN
            fence();
#endif
            step_if_group_may_fail();
            store(IS_BROKEN(rank, block), LOAD(FAILED_BY))
        fi
    :: else
    fi
}

inline count_block_out() {
#if BLOCKS == 1
    is_last = true
#else
    if
    :: has_given_up -> store(HAS_GIVEN_UP(rank), true)
    :: else
    fi;
#ifndef NO_FENCE_BEFORE_COUNT
    fence();
#endif
    STEP;
    memory[BLOCKS_ENDED(rank)]++;
    is_last = memory[BLOCKS_ENDED(rank)] == BLOCKS;
    if
    :: is_last ->
#ifndef NO_FENCE_AFTER_COUNT
        fence();
#endif
#ifndef NO_LOOK_AT_OTHER_BLOCKS
        has_given_up = LOAD(HAS_GIVEN_UP(rank));
#endif
        store(HAS_GIVEN_UP(rank), false);
        store(BLOCKS_ENDED(rank), 0)
    :: else
    fi
#endif
}

inline gate_end() {
    count_block_out();
    if
    :: is_last ->
#if ORDER == GRAPHS
        store(REPLAYS(rank), operation + 1);
#endif
#ifndef NO_FENCE_BEFORE_DONE
        fence();
#endif
#if ORDER == GRAPHS
        store(REPLAYING_SITE(rank), 0);
#endif
        if
        :: !has_given_up ->
            store(PASSED(rank, operation), true);
            store(DONE(rank, operation), true)
        :: else
        fi;
        store(READY(rank, operation), LEFT);
#ifndef NO_HOLD
        if
        :: has_given_up -> AWAIT(memory[DONE(rank, operation)])
        :: else
        fi
#endif
    :: else
    fi
}

#define PLACE(rank, phase, exchange) \
    (HAS(operation, IN_PLACE) -> BUFFER(rank, block, phase) : HALF(rank, block, exchange))

inline read_other(phase) {
    STEP;
    is_spoilt = is_spoilt || LOAD(PLACE(other, phase, exchanges - 1)) != DATA(phase)
}

/* Offers data, exchanges flags, and reads the others' data. */
inline run_phase(phase) {
    if
    :: !has_given_up && (phase || !HAS(operation, IN_PLACE)) ->
        store(PLACE(rank, phase, exchanges), (is_spoilt -> JUNK : DATA(phase)))
    :: else
    fi;
    gate_exchange();
    if
    :: !has_given_up -> FOR_EACH_OTHER(read_other(phase))
    :: else
    fi
}

/* collective_block::run in ranks_engine.cuh, for one round. */
inline run_block() {
    run_phase(0);
    if
    :: HAS(operation, TWO_PHASES) -> run_phase(1)
    :: else
    fi;
    if
    :: !has_given_up -> store(RESULT(rank, block, operation), !is_spoilt)
    :: else
    fi;
#ifndef NO_LAST_EXCHANGE
    if
    :: HAS(operation, IN_PLACE) -> gate_exchange()
    :: else
    fi
#endif
}

#if ORDER == ONE_STREAM
#define FOLLOWS(last) (blocks_exited[KERNEL(rank, last)] == BLOCKS)
#elif ORDER == STREAMS
#define FOLLOWS(last) (memory[READY(rank, last)] == LEFT)
#else
#define FOLLOWS(last) has_taken_turn[KERNEL(rank, last)]
#endif

/* The kernel `gate`, and before it the stream's work that writes the input. */
inline run_gate() {
    for (other : 0 .. BLOCKS - 1) {
        memory[BUFFER(rank, other, 0)] = DATA(0)
    };
    other = 0;
    gate_begin();
    gate_exchange();
    fence();
    has_gate_ended[KERNEL(rank, operation)] = true
}

proctype kernel_block(byte self, rank, operation, block) {
    byte exchanges, other;
    bool has_given_up, is_spoilt, is_last;
    atomic {
        {
            AWAIT((operation == 0 || FOLLOWS(operation - 1)) &&
                  (block == 0 || !HAS(operation, IN_PLACE) ||
                   has_gate_ended[KERNEL(rank, operation)]));
            is_running[self] = true;
            if
            :: block == 0 && HAS(operation, IN_PLACE) -> run_gate()
            :: else
            fi;
            gate_begin();
            run_block();
            gate_end();
            fence();
            blocks_exited[KERNEL(rank, operation)]++;
            check_later_work()
        } unless {
            victim == rank
        };
        is_running[self] = false;
        acquire();
        exchanges = 0;
        other = 0;
        has_given_up = false;
        is_spoilt = false;
        is_last = false
    };
end:
    false
}

init {
    byte thread;
    atomic {
        for (thread : 0 .. THREADS - 1) {
            run store_buffer(thread);
            run kernel_block(thread, thread / BLOCKS / OPERATIONS, thread / BLOCKS % OPERATIONS,
                             thread % BLOCKS)
        };
        for (thread : 0 .. RANKS - 1) {
            run host(thread)
        };
        inject_fault()
    };
end:
    false
}
