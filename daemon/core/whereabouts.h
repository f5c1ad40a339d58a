/* Where a process is: its state and line, and its calls as its rings show them. */
#pragma once

#include "base/process.h"
#include "collective/call_sites.h"
#include "proto/wire.h"

struct client;

enum { WHEREABOUTS_TEXT_BYTES = 192 };

/* It travels between daemons. A text is empty if it is not known. */
struct whereabouts {
    uint32_t state;                         /* an enum process_state */
    char line[WHEREABOUTS_TEXT_BYTES];      /* "data.py:31 in fetch_sample" */
    char last_call[WHEREABOUTS_TEXT_BYTES]; /* `allreduce #411 on group "train" at train.py:88` */
    char inside[WHEREABOUTS_TEXT_BYTES];    /* the same for the call that it sleeps in */
    char stack[WIRE_STACK_BYTES];           /* a line for each frame */
};

/* It has a line and a stack only if stack_query_ask has had an answer. */
void whereabouts_take(struct client *client, struct whereabouts *whereabouts);
/* What the rings add to the state that the kernel gives. */
enum process_state whereabouts_refine(const struct client *client, enum process_state state);
struct last_call whereabouts_last_call(const struct client *client);

/* Appends "at data.py:31 in fetch_sample (sleeping)", or only the state. `operation` is the name of
 * the one that waits for it. */
void whereabouts_describe(const struct whereabouts *whereabouts, const char *operation,
                          struct text *text);
/* For an error: appends "; rank 1 is at ..., and its last call was ...". */
void whereabouts_explain(const struct whereabouts *whereabouts, uint32_t title,
                         const char *operation, struct text *text);
