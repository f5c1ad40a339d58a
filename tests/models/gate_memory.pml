/* The memory of gate.pml, which is weaker than that of memory.pml. The steps are the same.
 *
 * A block is one thread here, since its barriers order its own threads. One of its stores waits in
 * a buffer until a fence or any earlier moment, and both its loads and its later stores pass that.
 * With STALE_LOADS, one block at a time may also go on seeing a word's old value, until it fences
 * or acquires. Hosts see memory as it is.
 */
#define STEP timeout
#define AWAIT(condition) (timeout && (condition))

/* Word 0 stands for none. */
byte memory[WORDS];
byte buffered_word[THREADS], buffered_value[THREADS];
byte stale_thread, stale_word, stale_value;
byte address, datum, reader; /* 0 at each step */

#define IS_STALE(word) (stale_word == (word) && stale_thread == self)
#define LOAD(word)                                         \
    (buffered_word[self] == (word) -> buffered_value[self] \
                                    : (IS_STALE(word) -> stale_value : memory[word]))

inline forget_stale() {
    stale_thread = 0;
    stale_word = 0;
    stale_value = 0
}

/* `writer` is NOBODY for a host. */
inline write(writer, word, value) {
    if
    :: stale_word == word && stale_thread == writer -> forget_stale()
    :: else
    fi;
#ifdef STALE_LOADS
    if
    :: !stale_word && memory[word] != value ->
        select (reader : 0 .. THREADS - 1);
        if
        :: reader != writer && is_running[reader] && STALE_LOADS(reader, word) ->
            stale_thread = reader;
            stale_word = word;
            stale_value = memory[word]
        :: else
        fi;
        reader = 0
    :: true
    fi;
#endif
    memory[word] = value
}

inline drain(thread) {
    if
    :: buffered_word[thread] ->
        write(thread, buffered_word[thread], buffered_value[thread]);
        buffered_word[thread] = 0;
        buffered_value[thread] = 0
    :: else
    fi
}

inline acquire() {
    if
    :: stale_thread == self -> forget_stale()
    :: else
    fi
}

/* No other thread can tell when a store enters the buffer, so that takes no step. */
inline await_turn_to_store() {
    if
    :: buffered_word[self] -> STEP
    :: else
    fi
}

inline fence() {
    await_turn_to_store();
    drain(self);
    acquire()
}

inline buffer_or_write() {
    if
    :: buffered_word[self] && buffered_word[self] != address -> write(self, address, datum)
    :: else ->
        drain(self);
        buffered_word[self] = address;
        buffered_value[self] = datum
    fi;
    address = 0;
    datum = 0
}

/* A macro, since spin cuts an inline's long arguments short. */
#define store(word, value) \
    await_turn_to_store(); \
    address = word;        \
    datum = value;         \
    buffer_or_write()

proctype store_buffer(byte thread) {
end:
    do
    :: atomic { AWAIT(buffered_word[thread]) -> drain(thread) }
    od
}
