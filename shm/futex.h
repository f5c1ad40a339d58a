/* Futexes that may be shared between processes. */
#pragma once

#include <stdint.h>
#include <time.h>

/* It may return early. A null timeout is none. */
void futex_wait(_Atomic uint32_t *word, uint32_t value, const struct timespec *timeout);
void futex_wake_all(_Atomic uint32_t *word);
