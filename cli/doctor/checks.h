/* The doctor's checks. Each reports one finding or more. */
#pragma once

#include "base/macros.h"
#include "cli/monitor/fields.h"

enum health { HEALTH_OK, HEALTH_SKIP, HEALTH_WARN, HEALTH_FAIL };

void print_finding(enum health health, const char *topic, const char *format, ...)
    PRINTF_LIKE(3, 4);
/* Says what to do about the warnings and failures since the last remedy, if there were any. */
void print_remedy(const char *format, ...) PRINTF_LIKE(1, 2);
/* For a topic's findings, which come together. */
bool has_finding_on(const char *topic);

void check_daemons(const json_t *report);
void check_io_uring(const json_t *report);
void check_huge_pages(void);
void check_limits(const json_t *report);
void check_cpu_quota(const json_t *report);
/* The driver, peer access, MPS, NCCL and the engine. */
void check_gpus(const json_t *report, bool is_in_cluster);
/* Returns whether any data goes between nodes unsealed. */
bool check_sealing(const json_t *report);
void check_ucx(bool is_trusted);
void check_coordinator(const json_t *report);

/* Declares `name` for each daemon that has answered. */
#define FOR_EACH_DAEMON(name, report)     \
    FOR_EACH_AT (name, report, "daemons") \
        if (!has_field(name, "error"))
