/* Names as people type them. Letter case does not count, and "_" and " " stand for "-". */
#pragma once

#include <stdbool.h>
#include <stddef.h>

bool spelling_matches(const char *typed, const char *name);
/* The index of the name that is the fewest edits away. Of several, the first. */
size_t spelling_nearest(const char *typed, const char *const *names, size_t count);
