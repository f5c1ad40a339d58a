/* One channel of a group on one node, in host memory. `scenarios` lists the settings with which it
 * is checked. An inline that has the name of a C function mirrors it, and changes along with it.
 */

/* How a rank makes each call; given several, it chooses anew each time. */
#define BLOCKS 1
#define WAITS 2   /* a non-blocking call, and then gradbus_wait */
#define GOES_ON 4 /* a non-blocking call with no wait; it needs an entry for each operation */
#define LAGS 8    /* the same, and then a wait for the call before */
/* And how it makes all of them. */
#define STAGES 16    /* on ordinary memory; with BLOCKS or WAITS */
#define NO_ASSIST 32 /* GRADBUS_ASSIST=0 */

/* What may happen, at any step. At most one process dies. */
#define RANK_DIES 1
#define DAEMON_DIES 2
#define RANK_ABORTS 4
#define RANK_LEAVES 8 /* after its last call */

#if defined RANK2
#define RANKS 3
#elif defined RANK1
#define RANKS 2
#define RANK2 0
#else
#define RANKS 1
#define RANK1 0
#define RANK2 0
#endif
#ifndef ENGINES
#define ENGINES 0
#endif
#ifndef OPERATIONS
#define OPERATIONS 1
#endif
#ifndef RING_ENTRIES
#define RING_ENTRIES OPERATIONS
#endif
#ifndef LANES
#define LANES 1
#endif
#ifndef ROUNDS
#define ROUNDS 1
#endif
#ifndef FAULTS
#define FAULTS 0
#endif
/* IO_URING, if defined, has ranks and the home engine sleep in io_uring. */
#define STAGING_SLOTS 2

#define HAS(rank, behaviour) (((RANK0) | (RANK1) << 8 | (RANK2) << 16) >> 8 * (rank) & (behaviour))

#define DAEMON RANKS
#define NOBODY 255
byte victim = NOBODY;

#include "memory.pml"
#include "lane.pml"
#include "doorbell.pml"
#include "failure.pml"
#include "properties.pml"
#include "operation.pml"
#include "rank.pml"
#include "daemon.pml"

init {
    byte worker;
    atomic {
        memory[ENGINE_ASLEEP] = ENGINE_ON_DOORBELL;
        for (worker : 0 .. WORKERS - 1) {
            run store_buffer(worker);
            if
            :: worker < RANKS -> run rank(worker)
#if ENGINES
            :: else -> run engine(worker)
#endif
            fi
        };
        run loop();
#if (FAULTS) & RANK_ABORTS
        run aborter();
#endif
        /* The last choice spares all, so that no death comes to the rescue of a lost wake-up. */
end_killer:
        if
        :: AWAIT((FAULTS) & RANK_DIES) -> select (victim : 0 .. RANKS - 1)
        :: AWAIT((FAULTS) & DAEMON_DIES) -> victim = DAEMON
        :: AWAIT((FAULTS) & (RANK_DIES | DAEMON_DIES))
        fi
    };
end:
    false
}
