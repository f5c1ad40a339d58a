/* Asks a client's responder thread where its program is, and keeps the last answer. */
#pragma once

#include "daemon/event/loop.h"
#include "proto/wire.h"

struct client;

struct stack_query {
    struct loop_watch socket; /* its fd is -1 if the client has no responder */
    uint64_t asked_ns;        /* 0 unless a question is out */
    uint64_t heard_ns;
    struct wire_stack *answer;
};

/* Answers WIRE_RESPOND. */
int stack_query_open(struct client *client);
void stack_query_close(struct client *client);

/* Asks, unless there is a fresh answer. Returns whether one is worth awaiting. */
bool stack_query_ask(struct client *client);
/* NULL unless it has answered lately. Its text is terminated. */
const struct wire_stack *stack_query_answer(const struct client *client);
