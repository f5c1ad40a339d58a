/* Steps, and shared memory behind store buffers.
 *
 * Every thread is one atomic sequence that pauses at each STEP, where `timeout` holds once all
 * others have paused too. So threads interleave at every shared access and system call, and no
 * state is kept for the private work between them.
 *
 * A worker's latest store waits in its buffer until its next one, a fence, or any earlier moment.
 * That lets its loads pass it, as x86 and Arm both do. Loads keep their order.
 */
#define STEP timeout
#define AWAIT(condition) (timeout && (condition))

#define WORKERS (RANKS + ENGINES)

/* The words that are stored to. Those that only change atomically are plain variables. */
#define ENGINE_ASLEEP 1
#define RING(rank) (2 + (rank) * (2 + 3 * RING_ENTRIES))
#define RETIRED(rank) RING(rank)
#define ATTENDED(rank) (RING(rank) + 1)
#define STAMP(rank, sequence) (RING(rank) + 2 + (sequence) % RING_ENTRIES * 3)
#define LANE(rank, sequence) (STAMP(rank, sequence) + 1)
#define STAGED_ROUNDS(rank, sequence) (STAMP(rank, sequence) + 2)

byte memory[RING(RANKS)];
byte buffered_word[WORKERS], buffered_value[WORKERS];

/* What the last inline returned. It never lasts over a step. */
hidden byte yes;

#define LOAD(word) (buffered_word[self] == (word) -> buffered_value[self] : memory[word])

/* Word 0 stands for none. */
inline drain(worker) {
    d_step {
        memory[buffered_word[worker]] = buffered_value[worker];
        buffered_word[worker] = 0;
        buffered_value[worker] = 0
    }
}

inline fence() {
    drain(self)
}

#define store(word, value)      \
    STEP;                       \
    drain(self);                \
    buffered_word[self] = word; \
    buffered_value[self] = value

/* Sequentially consistent. */
#define compare_exchange(word, expected, desired) \
    STEP;                                         \
    drain(self);                                  \
    yes = memory[word] == expected;               \
    memory[word] = (yes -> desired : memory[word])

/* Whether a condition holds for `each` rank or lane in turn. Each look is a step, unless no other
 * thread can change what it sees. */
#define holds_for_all(may_change, condition) \
    do                                       \
    :: each == RANKS -> yes = true; break    \
    :: else ->                               \
        if                                   \
        :: (may_change) -> STEP              \
        :: else                              \
        fi;                                  \
        if                                   \
        :: (condition) -> each++             \
        :: else -> yes = false; break        \
        fi                                   \
    od;                                      \
    each = 0

proctype store_buffer(byte worker) {
end:
    do
    :: atomic { AWAIT(buffered_word[worker]) -> drain(worker) }
    od
}
