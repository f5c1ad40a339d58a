/* collective/lane.h, with one bit of the sequence number, so that it soon comes round. */
#ifdef NO_SEQUENCE_IN_LANE
#define SEQUENCE_BITS(sequence) 0
#else
#define SEQUENCE_BITS(sequence) ((sequence) % 2)
#endif

#define LANE_MAKE(sequence, rounds) ((SEQUENCE_BITS(sequence) * 8 + (rounds)) * 8)
#define LANE_HELD_BY(word, worker) ((word) + (worker) + 1)
#define LANE_IS_HELD(word) ((word) % 8 != 0)
#define LANE_HOLDER(word) ((word) % 8 - 1)
#define LANE_ROUNDS_DONE(word, sequence) (((word) + 128 - LANE_MAKE(sequence, 0)) % 128 / 8)
