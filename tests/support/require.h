/* Checks for code that runs where cmocka's cannot: in a forked rank, a thread, or on another
 * architecture. A failure ends the process. */
#pragma once

#include <stdio.h>
#include <unistd.h>

#define REQUIRE_THAT(condition, ...)                                       \
    ((condition) ? (void)0                                                 \
                 : (dprintf(STDERR_FILENO, "%s:%d: ", __FILE__, __LINE__), \
                    dprintf(STDERR_FILENO, __VA_ARGS__), dprintf(STDERR_FILENO, "\n"), _exit(1)))

#define REQUIRE(condition) REQUIRE_THAT(condition, "%s", #condition)
