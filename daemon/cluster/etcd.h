/* A client of etcd's JSON gateway. Its calls block, and one thread makes them all. */
#pragma once

#include <jansson.h>
#include <stdatomic.h>

#include "daemon/config/options.h"

struct etcd;

/* Loads libcurl. A call is cut short, within a second, while *is_cancelled is set. */
int etcd_new(const struct etcd_options *options, uint64_t timeout_ns,
             const atomic_bool *is_cancelled, struct etcd **etcd);
void etcd_free(struct etcd *etcd);

/* Posts the request to /v3/METHOD at each URL in turn, from the last that answered, so it may take
 * effect twice. Takes the request, which is NULL if memory was short. The caller frees *reply. */
int etcd_call(struct etcd *etcd, const char *method, json_t *request, json_t **reply);
/* This machine's end of the last connection that gave a reply. */
const char *etcd_local_ip(const struct etcd *etcd);

/* The gateway has keys and values in base64, and 64-bit numbers as strings. It leaves out zeros. */
json_t *etcd_encode(const char *text);
/* The text is empty if it does not fit. */
void etcd_decode(const json_t *object, const char *field, char *text, size_t capacity);
int64_t etcd_number(const json_t *object, const char *field);
