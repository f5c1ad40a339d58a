/* Where the ranks of a stall are, as lines of text for `status` and `top`. */
#pragma once

#include "cli/monitor/fields.h"

/* A frame has a depth of 1, and anything else 0. */
typedef void stack_printer(void *context, int depth, const char *text);

/* The site of the waiting call, and the last calls of the first few late ranks. `stall` may be
 * NULL. */
void stacks_show_calls(const json_t *stall, stack_printer *print, void *context);
/* Each stack once, under the ranks that have it. */
void stacks_show(const json_t *stall, stack_printer *print, void *context);
