#include "daemon/room.h"

#include "base/resources.h"
#include "base/text.h"

static int check(uint64_t bytes, struct memory_room room, const char *whose) {
    if (room.shortage)
        return ERROR_SYSTEM(room.shortage, "cannot tell how much of %s is free", whose);
    /* Page tables, and the processes themselves, need some too. */
    uint64_t margin = MIN(room.limit_bytes / 16, 256 * MIB);
    if (bytes + margin <= room.available_bytes)
        return 0;
    return ERROR(GRADBUS_ENOMEM, "%s were asked for, but only %s of %s of %s can be spared",
                 text_of_size(bytes).chars,
                 text_of_size(room.available_bytes - MIN(margin, room.available_bytes)).chars,
                 whose, text_of_size(room.limit_bytes).chars);
}

int room_check(uint64_t bytes) {
    int status = check(bytes, resources_cgroup_memory(), "the daemon's cgroup memory limit");
    return status < 0 ? status : check(bytes, resources_machine_memory(), "the machine's memory");
}

int paid_segment_init(struct paid_segment *paid, struct payer *payer, const char *label,
                      size_t bytes, gradbus_backing backing) {
    *paid = (struct paid_segment){.segment = SEGMENT_NONE};
    int status = payer ? charge_block(&paid->charge, payer, RESOURCE_MEMORY, bytes) : 0;
    if (status == 0)
        status = room_check(bytes);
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
