/* The daemons' threads as fibers that take turns in a fixed order, on a clock of their own. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* Every fiber must have ended. */
void fibers_reset(void);

/* Gives each fiber that can run one turn. False if none could. */
bool fibers_pass(void);

void fibers_let_time_pass(uint64_t ns);

/* On a fiber: ends its turn. */
void fiber_yield(void);
/* The same until the descriptor can be read. */
void fiber_await(int fd);

/* A word that a fiber inherits from the one that starts it. */
extern void *fiber_family;

/* In place of the CPU's counter. */
unsigned long long fake_ticks(void);
