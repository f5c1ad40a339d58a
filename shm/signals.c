#include "shm/signals.h"

#include <sys/eventfd.h>

#include "shm/doorbell.h"

void signal_raise(_Atomic uint32_t *word, uint32_t tick) {
    uint32_t seen = atomic_load_explicit(word, memory_order_relaxed);
    while ((int32_t)(seen - tick) < 0 &&
           !atomic_compare_exchange_weak_explicit(word, &seen, tick, memory_order_release,
                                                  memory_order_relaxed)) {
    }
}

void signals_call_worker(struct signal_page *page, int doorbell, uint64_t sequence) {
    sequence_raise(&page->wanted_until, sequence + 1);
    doorbell_fence();
    if (atomic_load_explicit(&page->worker_asleep, memory_order_relaxed) &&
        atomic_exchange_explicit(&page->worker_asleep, 0, memory_order_relaxed))
        eventfd_write(doorbell, 1);
}

uint64_t signals_last_passed(const struct signal_page *page, uint32_t ranks) {
    uint64_t last = 0;
    for (uint32_t rank = 0; rank < ranks; rank++) {
        for (uint32_t slot = 0; slot < SIGNAL_SLOTS; slot++) {
            uint64_t passed =
                atomic_load_explicit(&page->slots[rank][slot].passed, memory_order_relaxed);
            last = MAX(last, passed);
        }
    }
    return last;
}
