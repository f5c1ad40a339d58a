#include "tests/cudasim/settings.h"

#include <stdio.h>
#include <string.h>

#include "base/environment.h"
#include "tests/cudasim/violation.h"

struct settings settings;

uint64_t setting_number(const char *name, uint64_t fallback, uint64_t most) {
    const char *text = environment_text(name);
    if (!text)
        return fallback;
    char *end;
    uint64_t value = strtoull(text, &end, 10);
    CHECK(!*end && value <= most, "%s cannot be \"%s\"", name, text);
    return value;
}

static void read_text(const char *name, char *text, size_t bytes) {
    const char *value = environment_text(name);
    CHECK((size_t)snprintf(text, bytes, "%s", value ? value : "") < bytes, "%s is too long", name);
}

/* As in the driver, the list ends at the first entry that names no further GPU. */
static void read_visible(void) {
    int count = (int)setting_number("CUDASIM_GPUS", 2, MOST_GPUS);
    const char *list = getenv("CUDA_VISIBLE_DEVICES");
    for (int i = 0; i < count; i++)
        settings.physical[i] = i;
    settings.visible_count = list ? 0 : count;
    for (unsigned seen = 0; list;) {
        char *end;
        long index = strtol(list, &end, 10);
        if (end == list || index < 0 || index >= count || seen >> index & 1)
            break;
        seen |= 1U << index;
        settings.physical[settings.visible_count++] = (int)index;
        list = *end == ',' ? end + 1 : NULL;
    }
}

static enum peers read_peers(void) {
    const char *text = environment_text("CUDASIM_PEERS");
    if (!text || strcmp(text, "all") == 0)
        return PEERS_ALL;
    if (strcmp(text, "none") == 0)
        return PEERS_NONE;
    if (strcmp(text, "faulty") == 0)
        return PEERS_FAULTY;
    CHECK(strcmp(text, "oneway") == 0, "CUDASIM_PEERS cannot be \"%s\"", text);
    return PEERS_ONE_WAY;
}

static void read_failure(void) {
    read_text("CUDASIM_FAIL", settings.failing, sizeof settings.failing);
    char *name_end = strchrnul(settings.failing, ':'), *rest = name_end;
    settings.failing_call = *rest == ':' ? strtoull(rest + 1, &rest, 10) : 1;
    settings.failure = *rest == ':' ? (CUresult)strtol(rest + 1, &rest, 10) : CUDA_ERROR_UNKNOWN;
    CHECK(!*rest && settings.failing_call && settings.failure, "CUDASIM_FAIL cannot be \"%s\"",
          settings.failing);
    *name_end = '\0';
}

void settings_read(void) {
    read_visible();
    settings.peers = read_peers();
    settings.has_vmm = setting_number("CUDASIM_VMM", 1, 1);
    settings.has_mps = setting_number("CUDASIM_MPS", 0, 1);
    settings.memory_bytes = setting_number("CUDASIM_MEMORY", 4 * GIB, INT64_MAX);
    settings.seed = setting_number("CUDASIM_SEED", 1, UINT64_MAX);
    settings.delay_us = setting_number("CUDASIM_DELAY_US", 200, UINT32_MAX);
    settings.queues = setting_number("CUDASIM_QUEUES", 0, MOST_QUEUES);
    settings.queue_depth = setting_number("CUDASIM_QUEUE_DEPTH", 1024, UINT32_MAX);
    CHECK(settings.queue_depth, "CUDASIM_QUEUE_DEPTH cannot be 0");
    read_failure();
    read_text("CUDASIM_SKIP", settings.skipped, sizeof settings.skipped);
    read_text("CUDASIM_STALL", settings.stall_path, sizeof settings.stall_path);
    read_text("CUDASIM_CALLS", settings.calls_path, sizeof settings.calls_path);
}
