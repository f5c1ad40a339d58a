#include "cli/bench/gpu/engine.h"

#include <string.h>
#include <unistd.h>

#include "base/environment.h"
#include "base/text.h"
#include "cli/monitor/merged_report.h"
#include "shm/gpu_engine.h"

static bool has_this_process(const json_t *group) {
    FOR_EACH_AT (rank, group, "ranks")
        if (integer_at(rank, "pid") == getpid())
            return true;
    return false;
}

static const char *engine_in(const json_t *report) {
    FOR_EACH_AT (daemon, report, "daemons")
        FOR_EACH_AT (job, daemon, "jobs")
            FOR_EACH_AT (group, job, "groups")
                if (has_field(group, "gpu_engine") && has_this_process(group))
                    return text_at(json_object_get(group, "gpu_engine"), "name");
    return "unknown";
}

void engine_find(char *name, size_t capacity) {
    /* An engine that is asked for by name is never replaced by another. */
    const char *wish = environment_text("GRADBUS_GPU_ENGINE");
    if (wish && strcmp(wish, gpu_engine_name(GPU_ENGINE_ANY)) != 0) {
        text_copy(name, wish, capacity);
        return;
    }
    CLEANUP_JSON json_t *report =
        merged_report_collect(&(struct merged_report_options){.has_short_timeout = true});
    text_copy(name, engine_in(report), capacity);
}
