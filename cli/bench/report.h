/* Prints the measurements, as nccl-tests' table or as JSON. */
#pragma once

#include <jansson.h>

#include "cli/bench/bench.h"

enum { REPORT_VERSION = 1 };

extern const char *const placement_names[PLACEMENT_COUNT]; /* in JSON */

struct report {
    const struct bench *bench;
    struct gpus_in_use gpus_in_use;
    uint32_t ranks;
    json_t *rows;
    double bandwidth_sum;
    uint64_t bandwidth_count, wrong;
};

void report_begin(struct report *report, const struct bench *bench,
                  const struct gpus_in_use *gpus_in_use, uint32_t ranks);
void report_row(struct report *report, const struct row *row);
/* Prints the lines that say what was measured. */
void report_print_title(const struct report *report);
/* Ends a report for JSON, and prints nothing. */
json_t *report_take_json(struct report *report);
void report_print_json(const json_t *document);
void report_end(struct report *report);
