/* The monitor's values in JSON. Each is NULL if memory is short, which spoils the whole document.
 */
#pragma once

#include <jansson.h>

#include "base/clock.h"
#include "base/process.h"
#include "base/text.h"
#include "daemon/monitor/timebase.h"

/* Every string that a client has had a say in goes through this. NULL gives null. */
static inline json_t *json_of_text(const char *text) {
    char inert[8 * ERROR_TEXT_BYTES];
    text_defuse(inert, text ? text : "", sizeof inert);
    return text ? json_string(inert) : json_null();
}

static inline json_t *json_of_count(uint64_t count) {
    return json_integer((json_int_t)(count & INT64_MAX));
}

static inline json_t *json_of_seconds(uint64_t ns) {
    return json_real(ns_to_seconds(ns));
}

/* Seconds since 1970, or null for 0. */
static inline json_t *json_of_time(const struct timebase *timebase, uint64_t ns) {
    return ns ? json_of_seconds(timebase_unix_ns(timebase, ns)) : json_null();
}

/* Nanoseconds since 1970, or 0 for 0. */
static inline json_t *json_of_instant(const struct timebase *timebase, uint64_t ns) {
    return json_of_count(ns ? timebase_unix_ns(timebase, ns) : 0);
}

/* `process` may come from another node. */
static inline json_t *json_of_process(const struct process *process, const char *node) {
    char name[sizeof process->name];
    text_copy(name, process->name, sizeof name);
    return json_pack("{s:o, s:o, s:o, s:s, s:s}", "name", json_of_text(*name ? name : NULL), "pid",
                     process->pid > 0 ? json_integer(process->pid) : json_null(), "node",
                     json_of_text(node), "state", process_coarse_state_name(process->state),
                     "activity", process_state_name(process->state));
}

/* Returns the object, having taken the value. */
static inline json_t *json_with(json_t *object, const char *key, json_t *value) {
    json_object_set_new(object, key, value);
    return object;
}
