/* Accounts for shared memory. Reserved pages are charged to the daemon's cgroup, where an overrun
 * kills instead of failing, so the daemon refuses first. */
#pragma once

#include "shm/segment.h"

struct quota {
    uint64_t limit_bytes, used_bytes;
};

/* Lives inside the thing that it pays for. */
struct charge {
    struct quota *quota;
    uint64_t bytes;
};

/* A limit of 0 is three quarters of the machine's memory or of the cgroup's limit. */
void quota_init(struct quota *quota, uint64_t limit_bytes);
int quota_charge(struct quota *quota, uint64_t bytes, struct charge *charge);
void charge_release(struct charge *charge);

/* Fails if the machine or the cgroup lacks that much right now. For any thread. */
int quota_check_room(uint64_t bytes);

/* A segment of a group's own, with all its pages. */
struct paid_segment {
    struct segment segment;
    struct charge charge;
};

int paid_segment_init(struct paid_segment *paid, struct quota *quota, const char *label,
                      size_t bytes, gradbus_backing backing);
void paid_segment_deinit(struct paid_segment *paid);
