#include "libclient/gpu/nccl_lease.h"

#include <unistd.h>

#include "base/clock.h"
#include "kernels/cuda/gate_parameters.h"

#define LEASE_NS (3 * NS_PER_S)
/* For clocks that differ in rate or are coarse. */
#define MARGIN_NS (500 * NS_PER_MS)

/* The GPU's clock is taken to run slower than the host's by at most one part in this many. */
enum { DRIFT_DIVISOR = 1000, POLL_US = 200 };

static void request(struct nccl_lease *lease) {
    lease->requested_ns = clock_now_ns();
    lease->request =
        atomic_fetch_add_explicit(&lease->page->lease_requested, 1, memory_order_release) + 1;
}

void nccl_lease_init(struct nccl_lease *lease, struct group_page_layout *page,
                     struct signal_slot *slot) {
    *lease = (struct nccl_lease){page, slot};
    request(lease);
}

/* Errs on the early side. A gate that waits publishes new readings, which correct that. */
static void publish(struct nccl_lease *lease) {
    uint32_t gpu_clock = atomic_load_explicit(&lease->slot->gpu_clock, memory_order_acquire);
    if (gpu_clock != lease->gpu_clock) {
        lease->gpu_clock = gpu_clock;
        lease->reading_ns = clock_now_ns();
    }
    uint32_t end = 0;
    if (gpu_clock && lease->end_ns > lease->reading_ns) {
        uint64_t left_ns = lease->end_ns - lease->reading_ns;
        end = gpu_clock + (uint32_t)((left_ns - left_ns / DRIFT_DIVISOR) >> GATE_CLOCK_SHIFT);
    }
    atomic_store_explicit(&lease->slot->lease_end, end, memory_order_relaxed);
}

void nccl_lease_renew(struct nccl_lease *lease) {
    if (signal_has_reached(&lease->page->lease_granted, lease->request)) {
        lease->end_ns = lease->requested_ns + LEASE_NS;
        request(lease);
    }
    publish(lease);
}

/* It waits even if no lease is out, since a node may need one for a call that has succeeded here.
 */
void nccl_lease_await_other_nodes(const struct nccl_lease *lease) {
    _Atomic uint64_t *leases_given = &lease->page->leases_given;
    uint64_t seen = 0, seen_ns = clock_now_ns();
    while (!atomic_load_explicit(&lease->page->has_failed_everywhere, memory_order_acquire)) {
        uint64_t given = atomic_load_explicit(leases_given, memory_order_acquire);
        if (given >= LEASES_CLOSED)
            return;
        if (given != seen) {
            seen = given;
            seen_ns = clock_now_ns();
        } else if (clock_now_ns() - seen_ns >= LEASE_NS + MARGIN_NS) {
            atomic_compare_exchange_strong_explicit(leases_given, &given, given + LEASES_CLOSED,
                                                    memory_order_acq_rel, memory_order_relaxed);
        }
        usleep(POLL_US);
    }
}
