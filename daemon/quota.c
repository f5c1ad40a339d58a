#include "daemon/quota.h"

#include "base/resources.h"
#include "base/text.h"

void quota_init(struct quota *quota, uint64_t limit_bytes) {
    uint64_t machine = resources_machine_memory().limit_bytes;
    uint64_t cgroup = resources_cgroup_memory().limit_bytes;
    *quota =
        (struct quota){.limit_bytes = limit_bytes ? limit_bytes : MIN(machine, cgroup) / 4 * 3};
}

int quota_charge(struct quota *quota, uint64_t bytes, struct charge *charge) {
    if (bytes > quota->limit_bytes - quota->used_bytes)
        return ERROR(GRADBUS_ENOMEM,
                     "%s were asked for, but the daemon's memory limit is %s and %s are in use "
                     "(see gradbusd --memory-limit)",
                     text_of_size(bytes).chars, text_of_size(quota->limit_bytes).chars,
                     text_of_size(quota->used_bytes).chars);
    quota->used_bytes += bytes;
    *charge = (struct charge){quota, bytes};
    return 0;
}

void charge_release(struct charge *charge) {
    if (charge->quota)
        charge->quota->used_bytes -= charge->bytes;
    *charge = (struct charge){0};
}

static int check(uint64_t bytes, struct memory_room room, const char *whose) {
    /* Page tables, and the processes themselves, need some too. */
    uint64_t margin = MIN(room.limit_bytes / 16, 256 * MIB);
    if (bytes + margin <= room.available_bytes)
        return 0;
    return ERROR(GRADBUS_ENOMEM, "%s were asked for, but only %s of %s of %s can be spared",
                 text_of_size(bytes).chars,
                 text_of_size(room.available_bytes - MIN(margin, room.available_bytes)).chars,
                 whose, text_of_size(room.limit_bytes).chars);
}

int quota_check_room(uint64_t bytes) {
    int status = check(bytes, resources_cgroup_memory(), "the daemon's cgroup memory limit");
    return status < 0 ? status : check(bytes, resources_machine_memory(), "the machine's memory");
}

int paid_segment_init(struct paid_segment *paid, struct quota *quota, const char *label,
                      size_t bytes, gradbus_backing backing) {
    *paid = (struct paid_segment){.segment = SEGMENT_NONE};
    int status = quota_charge(quota, bytes, &paid->charge);
    if (status == 0)
        status = quota_check_room(bytes);
    if (status == 0)
        status = segment_create(&paid->segment, label, bytes, backing);
    if (status == 0)
        status = segment_reserve(&paid->segment, 0, bytes);
    if (status < 0)
        paid_segment_deinit(paid);
    return status;
}

void paid_segment_deinit(struct paid_segment *paid) {
    segment_deinit(&paid->segment);
    charge_release(&paid->charge);
}
