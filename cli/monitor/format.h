/* Figures and names as the monitor shows them. */
#pragma once

#include "base/text.h"
#include "cli/monitor/fields.h"

/* Each result lives to the end of the full expression. These take at most 5 columns. */
struct size_text format_count(double count); /* "12.3k" */
struct size_text format_bytes(double bytes); /* "1.5G" */
/* "850us", "1.2ms", "3.4s", "12min", "5h" */
struct size_text format_time(double seconds);
/* "1.5G of 8G", for a field with "used" and "limit". */
struct size_text format_use(const json_t *owner, const char *key);

/* What a process is doing, as far as its record tells. */
static inline const char *process_activity(const json_t *process) {
    return text_at(process, has_field(process, "activity") ? "activity" : "state");
}

/* `world`, or for a pair of its ranks `world 0-2`. */
struct text group_title(const json_t *group);
