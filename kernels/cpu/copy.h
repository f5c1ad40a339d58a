#pragma once

#include <stddef.h>

/* memcpy, tuned for lines that are in another core's cache. The ranges do not overlap. */
void cpu_copy(void *to, const void *from, size_t bytes);
