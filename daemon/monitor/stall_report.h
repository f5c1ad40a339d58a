/* Makes this node's report of which ranks hold a group up, and exchanges it with the group's other
 * nodes. */
#pragma once

#include "daemon/internode/internode.h"

/* An operation that has waited this long counts as stalled. */
#define STALL_NS NS_PER_S

/* The caller frees it. NULL if memory is short. The local ranks' processes are as last looked at.
 */
struct stall_report *stall_report_take(struct group *group);
uint64_t stall_report_longest_wait_ns(const struct stall_report *stall_report);

/* Asks the nodes that have not been heard lately, also where their late ranks are.
 * Returns whether an answer is worth awaiting. */
bool stall_reports_request(struct internode *internode, const struct stall_report *own);
void stall_reports_take_message(struct internode *internode, uint32_t node, struct message *message,
                                size_t bytes);
