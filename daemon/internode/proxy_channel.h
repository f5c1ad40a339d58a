/* One channel of a group that spans nodes, as its proxy takes it through each operation.
 *
 * Once all of a node's ranks have called, every other node gets an envelope with their
 * descriptors, so all reach the same verdict. A small operation's data travels in the envelope. A
 * larger one's follows in rounds, of which several are in flight. The transport touches no rank's
 * buffers.
 */
#pragma once

#include "daemon/core/channel.h"
#include "daemon/transport/transport.h"

/* In order of urgency. */
enum proxy_channel_state { PROXY_CHANNEL_WAITS, PROXY_CHANNEL_POLLS, PROXY_CHANNEL_MOVED };

/* Makes one the channel's runner. */
int proxy_channel_new(struct channel *channel);
/* The channel's group must have ranks on other nodes. */
struct proxy_channel *proxy_channel_of(const struct channel *channel);

/* On the proxy's thread. Returns a proxy_channel_state, or a failure for the group. */
int proxy_channel_step(struct proxy_channel *proxy_channel, struct transport *transport);
/* Whether it has rounds of host data in flight while a rank computes. */
bool proxy_channel_overlaps(const struct proxy_channel *proxy_channel);
/* Whether it has come to wait for proxy_channel_charge_scratch since this was last asked. */
bool proxy_channel_wants_scratch(struct proxy_channel *proxy_channel);

/* On the loop's thread. Returns 1 if it has charged any, and fails for the group at a limit. */
int proxy_channel_charge_scratch(struct proxy_channel *proxy_channel);

/* The rest is for any thread. Operations before this have had all that they need from this node. */
uint64_t proxy_channel_finished_until(const struct proxy_channel *proxy_channel);
/* Those before this have also had their outcome here, which no failure can change. */
uint64_t proxy_channel_ended_until(const struct proxy_channel *proxy_channel);
/* The number of the last operation that has succeeded on a local rank's own stream, or 0. The proxy
 * only matches those, so the two above count them before they have run. `channel` may be NULL. */
uint64_t proxy_channel_last_passed(const struct channel *channel);

/* A rank that holds the operation back for another channel is reported as both. */
enum tardiness { TARDY_NOT, TARDY_ABSENT, TARDY_SLOW, TARDY_HELD = TARDY_ABSENT | TARDY_SLOW };
enum tardiness proxy_channel_assess(const struct channel *channel, uint32_t local_rank,
                                    uint64_t sequence);
