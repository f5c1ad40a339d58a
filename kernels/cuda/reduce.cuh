/* Reduces or copies a task's arrays with the threads that thread_index() numbers.
 *
 * A unit is what one instruction loads: a vector in the body of the arrays, and an element at their
 * edges. Neighbouring threads take neighbouring units, so every access is coalesced. A unit belongs
 * to one thread, which reads it from all sources before it writes it anywhere; that is why a
 * destination may be a source. Threads never communicate, so this file also runs as host code.
 *
 * In a conversion, units and offsets are those of the narrow side. For a 16-bit type, the f32 side
 * has two units for each, at twice the offset.
 */
#pragma once

#include <type_traits>

#include "kernels/cuda/arithmetic.cuh"
#include "kernels/cuda/launch.h"
#include "kernels/cuda/parameters.h"

/* Memory is kept busy by the bytes in flight. A thread issues the loads of this many sources before
 * it uses any, which with 1024 threads makes 64 KiB for each multiprocessor. */
constexpr uint32_t SOURCES_AT_ONCE = 2;
constexpr size_t UNITS_AT_ONCE = CUDA_THREAD_VECTORS;
/* The body starts on a cache line, so that a warp writes whole lines. */
constexpr size_t LINE_BYTES = 128;

static_assert(sizeof(vector) == CUDA_VECTOR_BYTES);

/* The bytes [start, start + bytes) of every array. */
struct span {
    size_t start, bytes;
};

/* Units that are numbered without a gap, but lie on both sides of one. */
struct units {
    size_t bytes;
    span gap;
};

/* How many units a source and a destination have for each unit of the narrower of the two. */
template <size_t Source, size_t Destination> struct scales {
    static constexpr size_t SOURCE = Source, DESTINATION = Destination;
};

using unscaled = scales<1, 1>;

template <typename Type, size_t from = sizeof(typename Type::bits),
          size_t to = sizeof(typename Type::result::bits)>
using scales_of = scales<(from > to ? from / to : 1), (to > from ? to / from : 1)>;

template <typename Whole, typename Part>
constexpr size_t parts_in = sizeof(Whole) / sizeof(Part); // NOLINT(bugprone-sizeof-expression)

/* The array that places the body. It is a narrow one, since those align at the fewest elements. */
template <typename Scale> static DEVICE uintptr_t anchor(const cuda_parameters &task) {
    return reinterpret_cast<uintptr_t>(Scale::DESTINATION == 1 ? task.destinations[0]
                                                               : task.sources[0]);
}

/* The bits in which the addresses differ. Arrays can share a unit whose size is below them all. */
template <typename Scale> static DEVICE uintptr_t address_differences(const cuda_parameters &task) {
    uintptr_t first = anchor<Scale>(task);
    uintptr_t differences = 0;
    ROLLED
    for (uint32_t index = 0; index < task.source_count; index++)
        differences |= (first * Scale::SOURCE) ^ reinterpret_cast<uintptr_t>(task.sources[index]);
    ROLLED
    for (uint32_t index = Scale::DESTINATION == 1 ? 1 : 0; index < task.destination_count; index++)
        differences |=
            (first * Scale::DESTINATION) ^ reinterpret_cast<uintptr_t>(task.destinations[index]);
    return differences;
}

static DEVICE span body_of(uintptr_t address, size_t bytes, size_t unit_bytes) {
    size_t head = -address % LINE_BYTES;
    return {head, head < bytes ? (bytes - head) & -unit_bytes : 0};
}

/* One thread's share of one turn of the loop. */
struct turn {
    size_t offsets[UNITS_AT_ONCE];
    bool exists[UNITS_AT_ONCE];
};

/* The elements of a unit. Shifting them in and out of whole registers compiles to fewer
 * instructions than an array of narrow integers does. */
template <typename Bits, typename Unit> struct packed {
    using word =
        std::conditional_t<sizeof(Unit) == sizeof(Bits) || sizeof(Bits) >= 4, Bits, uint32_t>;
    static constexpr size_t PER_WORD = parts_in<word, Bits>;

    DEVICE Bits get(size_t lane) const {
        return static_cast<Bits>(words[lane / PER_WORD] >> lane % PER_WORD * 8 * sizeof(Bits));
    }

    /* The lane must be zero. */
    DEVICE void put(size_t lane, word bits) {
        words[lane / PER_WORD] |= static_cast<word>(bits << lane % PER_WORD * 8 * sizeof(Bits));
    }

  private:
    word words[parts_in<Unit, word>];
};

/* The accesses that one side of a task makes for a unit. An element is never split. */
template <typename Bits, typename Unit, size_t scale> struct side {
    using piece = std::conditional_t<(sizeof(Unit) < sizeof(Bits)), Bits, Unit>;
    using lanes = packed<Bits, piece>;

    static constexpr size_t LANES = parts_in<piece, Bits>;
    static constexpr size_t PER_UNIT = scale * sizeof(Unit) / sizeof(piece);
    static constexpr size_t PIECES = UNITS_AT_ONCE * PER_UNIT; /* in a turn */

    static DEVICE bool exists(const turn &turn, size_t index) {
        return turn.exists[index / PER_UNIT];
    }

    static DEVICE size_t offset(const turn &turn, size_t index) {
        return turn.offsets[index / PER_UNIT] * scale + index % PER_UNIT * sizeof(piece);
    }
};

template <typename Unit> struct copier {
    using unit = Unit;
    using output = side<unit, unit, 1>;

    static DEVICE void compute(const cuda_parameters &task, const turn &turn, unit *results) {
        UNROLLED
        for (size_t u = 0; u < UNITS_AT_ONCE; u++)
            results[u] =
                turn.exists[u] ? global_load<unit>(task.sources[0] + turn.offsets[u]) : unit{};
    }
};

template <typename Type, operation op, typename Unit> struct reducer {
    using unit = Unit;
    using value = typename Type::value;
    using input = side<typename Type::bits, unit, scales_of<Type>::SOURCE>;
    using output = side<typename Type::result::bits, unit, scales_of<Type>::DESTINATION>;
    using piece = typename input::piece;

    static constexpr size_t TOTALS = input::PIECES * input::LANES;
    /* A wide source has as many bytes in flight as two narrow ones, and takes as many registers. */
    static constexpr uint32_t SOURCES = SOURCES_AT_ONCE / input::PER_UNIT;
    static constexpr typename Type::bits IDENTITY = Type::template identity<op>;

    /* The identity stands in for what lies past the last source or the last unit. With no branch
     * around the arithmetic, the compiler keeps the loads together. */
    static DEVICE void load(const cuda_parameters &task, uint32_t source, const turn &turn,
                            piece *loaded) {
        typename input::lanes neutral = {};
        UNROLLED
        for (size_t lane = 0; lane < input::LANES; lane++)
            neutral.put(lane, IDENTITY);
        UNROLLED
        for (size_t p = 0; p < input::PIECES; p++) {
            loaded[p] = bit_cast<piece>(neutral);
            if (source < task.source_count && input::exists(turn, p))
                loaded[p] = global_load<piece>(task.sources[source] + input::offset(turn, p));
        }
    }

    /* Past the last source it is one, so that the identity stays what it is. */
    static DEVICE value weight_of(const cuda_parameters &task, uint32_t source) {
        return Type::widen(op == operation::weighted && source < task.source_count
                               ? static_cast<typename Type::bits>(task.weights[source])
                               : Type::template identity<operation::prod>);
    }

    static DEVICE void accumulate(value *totals, const piece *loaded, value weight) {
        UNROLLED
        for (size_t index = 0; index < TOTALS; index++) {
            auto lanes = bit_cast<typename input::lanes>(loaded[index / input::LANES]);
            value next = Type::widen(lanes.get(index % input::LANES));
            if constexpr (op == operation::weighted)
                next = Type::template combine<operation::prod>(next, weight);
            totals[index] = Type::template combine<op>(totals[index], next);
        }
    }

    static DEVICE typename output::piece pack(const value *totals) {
        typename output::lanes result = {};
        UNROLLED
        for (size_t lane = 0; lane < output::LANES; lane++)
            result.put(lane, Type::result::narrow(totals[lane]));
        return bit_cast<typename output::piece>(result);
    }

    static DEVICE void compute(const cuda_parameters &task, const turn &turn,
                               typename output::piece *results) {
        value totals[TOTALS];
        UNROLLED
        for (value &total : totals)
            total = Type::widen(IDENTITY);
        uint32_t source = 0;
        ROLLED
        do {
            piece loaded[SOURCES][input::PIECES];
            UNROLLED
            for (piece *next : loaded)
                load(task, source++, turn, next);
            UNROLLED
            for (uint32_t index = 0; index < SOURCES; index++)
                accumulate(totals, loaded[index], weight_of(task, source - SOURCES + index));
        } while (source < task.source_count);
        if constexpr (op == operation::avg)
            Type::average(totals, task);
        UNROLLED
        for (size_t p = 0; p < output::PIECES; p++)
            results[p] = pack(totals + p * output::LANES);
    }
};

/* A block takes one range. The grid covers the vectors in one turn, and elements in several. */
template <typename Work> static DEVICE void sweep(const cuda_parameters &task, units range) {
    using unit = typename Work::unit;
    using output = typename Work::output;
    constexpr size_t stride = CUDA_BLOCK_THREADS * sizeof(unit);
    size_t in_block = thread_index() % CUDA_BLOCK_THREADS;
    size_t first = (thread_index() - in_block) * UNITS_AT_ONCE + in_block;
    ROLLED
    for (size_t at = first * sizeof(unit); at < range.bytes;
         at += thread_count() * UNITS_AT_ONCE * sizeof(unit)) {
        turn turn;
        UNROLLED
        for (size_t u = 0; u < UNITS_AT_ONCE; u++) {
            size_t place = at + u * stride;
            turn.offsets[u] = place < range.gap.start ? place : place + range.gap.bytes;
            turn.exists[u] = place < range.bytes;
        }
        typename output::piece results[output::PIECES];
        Work::compute(task, turn, results);
        ROLLED
        for (uint32_t index = 0; index < task.destination_count; index++) {
            UNROLLED
            for (size_t p = 0; p < output::PIECES; p++)
                if (output::exists(turn, p))
                    global_store(task.destinations[index] + output::offset(turn, p), results[p]);
        }
    }
}

static DEVICE units inside(span body) {
    return {body.bytes, {0, body.start}};
}

static DEVICE units outside(span body, size_t bytes) {
    return {bytes - body.bytes, body};
}

/* Arrays that are misaligned differently have no body, and go element by element. So do
 * conversions of the 8-bit floats, whose vectors would not fit the registers. */
template <typename Type, operation op> static DEVICE void reduce(const cuda_parameters &task) {
    using scale = scales_of<Type>;
    using element =
        std::conditional_t<scale::SOURCE == 1, typename Type::bits, typename Type::result::bits>;
    size_t bytes = task.count * sizeof(element);
    span body = body_of(anchor<scale>(task), bytes, sizeof(vector));
    constexpr bool has_body = scale::SOURCE * scale::DESTINATION <= 2;
    if (!has_body || address_differences<scale>(task) % sizeof(vector))
        body.bytes = 0;
    if constexpr (has_body)
        sweep<reducer<Type, op, vector>>(task, inside(body));
    sweep<reducer<Type, op, element>>(task, outside(body, bytes));
}

/* Copies the body in the first of these units that all arrays can share, and returns it. */
template <typename Unit, typename... Narrower>
static DEVICE span copy_body(const cuda_parameters &task, uintptr_t differences) {
    if constexpr (sizeof...(Narrower) > 0)
        if (differences % sizeof(Unit))
            return copy_body<Narrower...>(task, differences);
    span body = body_of(anchor<unscaled>(task), task.count, sizeof(Unit));
    sweep<copier<Unit>>(task, inside(body));
    return body;
}

static DEVICE void copy_bytes(const cuda_parameters &task) {
    span body = copy_body<vector, uint64_t, uint32_t, uint16_t, uint8_t>(
        task, address_differences<unscaled>(task));
    sweep<copier<uint8_t>>(task, outside(body, task.count));
}
