/* The process's call sites: where the program made each call.
 *
 * A site's text is worked out once, and appended to one table, in which its offset is its number.
 * A channel copies the table to its ring as far as its calls need it, so that other ranks and the
 * daemon can read it even after this process has died. */
#pragma once

#include <stdint.h>

#include "shm/ring.h"

/* The site of a call to the library that returns to that address. Never 0. With no address, it is
 * the site of the SITE_SCOPE that this thread is in, if any. */
uint32_t sites_find(const void *return_address);
#define SITE_OF_CALLER() sites_find(__builtin_return_address(0))

/* For a public function that makes its collectives or requests further down. */
#define SITE_SCOPE()                                                  \
    __attribute__((cleanup(sites_leave))) const void *outer_caller_ = \
        sites_enter(__builtin_return_address(0))
const void *sites_enter(const void *return_address);
void sites_leave(const void **outer);

/* The site of the SITE_SCOPE that this thread is in, for a request on the daemon's socket. */
struct site_text sites_text_of_scope(void);

/* Copies the table from `*copied` to the end of that site, and moves `*copied` there. */
void sites_copy(uint32_t site, char table[static SITE_TABLE_BYTES], uint32_t *copied);

/* As given to gradbus_locate_with, or NULL. */
gradbus_stack_reader sites_stack_reader(void);
