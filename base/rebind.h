/* Undoes the interposition of a loaded library's own functions.
 *
 * RTLD_DEEPBIND would too, but it also takes the library past a preloaded malloc, so that it frees
 * libc's results with the wrong allocator. The sanitizers refuse it for that reason.
 */
#pragma once

struct link_map;

/* Makes the library's uses of the functions that it defines, and whose names start with `prefix`,
 * reach its own definitions. */
int rebind_to_itself(const struct link_map *library, const char *prefix);
