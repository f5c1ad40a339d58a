/* The calls on a group as a whole: entering and leaving it, aborting it, and asking about it. */
#pragma once

#include "libclient/core/group.h"

/* Makes a group from the daemon's reply to a join, split, shrink or first transfer, and opens its
 * channel 0. After a failure the rank has left. */
int group_enter(gradbus_client *client, const struct wire_reply *reply, int group_page_fd,
                uint64_t timeout_ns, gradbus_group **group);
/* Before leaving: waits for the graphs that have been launched. No call could wait for those that
 * have not begun, and leaving would fail them unseen. */
void group_finish_replays(gradbus_group *group);
