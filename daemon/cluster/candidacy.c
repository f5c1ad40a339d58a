#include "daemon/cluster/candidacy.h"

#include <inttypes.h>
#include <sodium.h>
#include <string.h>

#include "base/cleanup.h"
#include "daemon/cluster/node.h"

enum { RECORD_BYTES = 1024, ID_DIGITS = 16, FINGERPRINT_DIGITS = 32 };

#define MOST_LEASE_S (7 * 24 * 3600)

void candidacy_init(struct candidacy *candidacy, struct etcd *etcd,
                    const struct cluster_options *options, uint64_t id, uint64_t lease_ns) {
    static const uint8_t purpose[] = "gradbus: the key's fingerprint in etcd";
    *candidacy = (struct candidacy){etcd, options, id, lease_ns};
    uint8_t hash[FINGERPRINT_DIGITS / 2];
    char fingerprint[FINGERPRINT_DIGITS + 1];
    crypto_generichash(hash, sizeof hash, purpose, sizeof purpose, options->key.bytes, KEY_BYTES);
    sodium_bin2hex(fingerprint, sizeof fingerprint, hash, sizeof hash);
    text_append(&candidacy->terms, "%s-v%d-%s", fingerprint, CLUSTER_VERSION,
                options->is_trusted ? "trusted" : "sealed");
}

void candidacy_deinit(struct candidacy *candidacy) {
    free(candidacy->findings.listed);
}

static json_t *coordinator_key(const struct candidacy *candidacy) {
    struct text key = {0};
    text_append(&key, "/gradbus/%s/coordinator", candidacy->options->etcd.cluster_name);
    return etcd_encode(key.chars);
}

/* As '0' follows '/', a range from "x/" to "x0" is all that lies under x. */
static json_t *node_key(const struct candidacy *candidacy, bool has_terms, const char *end) {
    struct text key = {0};
    text_append(&key, "/gradbus/%s/nodes%s%s%s", candidacy->options->etcd.cluster_name,
                has_terms ? "/" : "", has_terms ? candidacy->terms.chars : "", end);
    return etcd_encode(key.chars);
}

static json_t *own_key(const struct candidacy *candidacy) {
    struct text id = {0};
    text_append(&id, "/%0*" PRIx64, ID_DIGITS, candidacy->id);
    return node_key(candidacy, true, id.chars);
}

static json_t *lease_of(const struct candidacy *candidacy) {
    return json_sprintf("%" PRId64, candidacy->lease);
}

static json_t *put_under_lease(const struct candidacy *candidacy, json_t *key, const char *value) {
    return json_pack("{s:{s:o, s:o, s:o}}", "request_put", "key", key, "value", etcd_encode(value),
                     "lease", lease_of(candidacy));
}

/* A condition: that there is no such key or, with `end`, none in that range. */
static json_t *is_absent(json_t *key, json_t *end) {
    return json_pack("{s:o, s:o, s:s, s:s, s:s}", "key", key, "range_end", end, "target", "CREATE",
                     "result", "EQUAL", "create_revision", "0");
}

/* The lease runs from some time after the question, so counting from the question is safe. */
static bool note_lease(struct candidacy *candidacy, const json_t *reply, uint64_t asked_ns) {
    int64_t seconds = MIN(etcd_number(reply, "TTL"), MOST_LEASE_S);
    candidacy->lease = seconds > 0 ? etcd_number(reply, "ID") : 0;
    candidacy->is_listed &= candidacy->lease != 0;
    candidacy->renewed_ns = asked_ns;
    candidacy->findings.lease_end_ns = asked_ns + (uint64_t)MAX(seconds, 0) * NS_PER_S;
    return candidacy->lease != 0;
}

static int grant_lease(struct candidacy *candidacy) {
    json_auto_t *reply = NULL;
    uint64_t asked_ns = clock_now_ns();
    json_int_t seconds = (json_int_t)((candidacy->lease_ns + NS_PER_S - 1) / NS_PER_S);
    int status =
        etcd_call(candidacy->etcd, "lease/grant", json_pack("{s:I}", "TTL", seconds), &reply);
    if (status == 0 && !note_lease(candidacy, reply, asked_ns))
        return ERROR(GRADBUS_EPROTOCOL, "cannot use etcd: it grants no lease");
    return status;
}

static int keep_lease(struct candidacy *candidacy) {
    uint64_t asked_ns = clock_now_ns();
    if (!candidacy->lease)
        return grant_lease(candidacy);
    if (asked_ns - candidacy->renewed_ns < candidacy->lease_ns / 4)
        return 0;
    json_auto_t *reply = NULL;
    int status = etcd_call(candidacy->etcd, "lease/keepalive",
                           json_pack("{s:o}", "ID", lease_of(candidacy)), &reply);
    return status < 0 || note_lease(candidacy, reply, asked_ns) ? status : grant_lease(candidacy);
}

/* `reply` has the key of a listed node. */
static int explain_exclusion(const struct candidacy *candidacy, const json_t *reply) {
    const json_t *response = json_array_get(json_object_get(reply, "responses"), 0);
    const json_t *entries = json_object_get(json_object_get(response, "response_range"), "kvs");
    char key[ERROR_TEXT_BYTES];
    etcd_decode(json_array_get(entries, 0), "key", key, sizeof key);
    const char *own = candidacy->terms.chars;
    const char *cause =
        !memmem(key, strlen(key), own, FINGERPRINT_DIGITS)
            ? "it has a different key; copy the key that its nodes have"
        : !memmem(key, strlen(key), own, (size_t)(strrchr(own, '-') + 1 - own))
            ? "it speaks another cluster protocol; upgrade all nodes together"
            : "its nodes differ from this one in --trusted-network or GRADBUS_TRUSTED_NETWORK; "
              "give that to all or to none";
    return ERROR(GRADBUS_EDENIED,
                 "cannot join the cluster \"%s\" in etcd: %s, or give this node another "
                 "cluster-name (GRADBUS_CLUSTER_NAME)",
                 candidacy->options->etcd.cluster_name, cause);
}

/* Only while no node with other terms is listed. Otherwise one node with a wrong key could win an
 * election, and shut out all the others. */
static int enter_list(struct candidacy *candidacy) {
    if (candidacy->is_listed)
        return 0;
    candidacy->may_be_listed = true;
    json_t *request = json_pack(
        "{s:[o, o], s:[o], s:[{s:{s:o, s:o, s:i}}]}", "compare",
        is_absent(node_key(candidacy, false, "/"), node_key(candidacy, true, "/")),
        is_absent(node_key(candidacy, true, "0"), node_key(candidacy, false, "0")), "success",
        put_under_lease(candidacy, own_key(candidacy), candidacy->options->node), "failure",
        "request_range", "key", node_key(candidacy, false, "/"), "range_end",
        node_key(candidacy, false, "0"), "limit", 1);
    json_auto_t *reply = NULL;
    int status = etcd_call(candidacy->etcd, "kv/txn", request, &reply);
    candidacy->is_listed = json_is_true(json_object_get(reply, "succeeded"));
    return status < 0 || candidacy->is_listed ? status : explain_exclusion(candidacy, reply);
}

/* The lease stays, since the elected daemon too may find its name taken. */
static int leave_list(struct candidacy *candidacy) {
    if (!candidacy->may_be_listed)
        return 0;
    json_auto_t *reply = NULL;
    int status = etcd_call(candidacy->etcd, "kv/deleterange",
                           json_pack("{s:o}", "key", own_key(candidacy)), &reply);
    candidacy->is_listed = false;
    candidacy->may_be_listed = status < 0;
    return status;
}

static char *write_record(const struct candidacy *candidacy, const struct addresses *addresses) {
    json_t *list = json_array();
    for (uint32_t index = 0; index < addresses->count; index++)
        json_array_append_new(list, json_string(address_text(&addresses->each[index]).chars));
    json_auto_t *record =
        json_pack("{s:o, s:s, s:o}", "id", json_sprintf("%0*" PRIx64, ID_DIGITS, candidacy->id),
                  "node", candidacy->options->node, "addresses", list);
    return json_array_size(json_object_get(record, "addresses")) == addresses->count
               ? json_dumps(record, JSON_COMPACT)
               : NULL;
}

static bool read_record(const json_t *entry, struct elected *elected) {
    char text[RECORD_BYTES];
    etcd_decode(entry, "value", text, sizeof text);
    json_auto_t *record = json_loads(text, 0, NULL);
    const char *id;
    const char *name;
    json_t *list;
    if (json_unpack(record, "{s:s, s:s, s:o}", "id", &id, "node", &name, "addresses", &list) < 0)
        return false;
    elected->revision = (uint64_t)etcd_number(entry, "create_revision");
    elected->id = strtoull(id, NULL, 16);
    text_defuse(elected->name, name, sizeof elected->name);
    struct addresses *addresses = &elected->addresses;
    for (size_t index = 0; index < MIN(json_array_size(list), MOST_ADDRESSES); index++) {
        const char *address = json_string_value(json_array_get(list, index));
        addresses->count += address && address_parse(address, &addresses->each[addresses->count]);
    }
    return elected->revision && elected->id && addresses->count;
}

/* etcd answers this only with the consent of most of its members, so it is never out of date. */
static int read_coordinator(struct candidacy *candidacy) {
    json_auto_t *reply = NULL;
    int status = etcd_call(candidacy->etcd, "kv/range",
                           json_pack("{s:o}", "key", coordinator_key(candidacy)), &reply);
    const json_t *entry = json_array_get(json_object_get(reply, "kvs"), 0);
    candidacy->findings.elected = (struct elected){0};
    if (entry && !read_record(entry, &candidacy->findings.elected))
        return ERROR(
            GRADBUS_EPROTOCOL,
            "cannot read etcd's key /gradbus/%s/coordinator: no daemon wrote it; delete it",
            candidacy->options->etcd.cluster_name);
    return status;
}

static int stand(struct candidacy *candidacy, const struct addresses *addresses) {
    int status = enter_list(candidacy);
    if (status < 0)
        return status;
    CLEANUP_FREE char *record = write_record(candidacy, addresses);
    if (!record)
        return ERROR_NO_MEMORY();
    json_t *request = json_pack("{s:[o], s:[o]}", "compare",
                                is_absent(coordinator_key(candidacy), json_string("")), "success",
                                put_under_lease(candidacy, coordinator_key(candidacy), record));
    json_auto_t *reply = NULL;
    status = etcd_call(candidacy->etcd, "kv/txn", request, &reply);
    return status < 0 ? status : read_coordinator(candidacy);
}

static int read_list(struct candidacy *candidacy) {
    json_t *request = json_pack("{s:o, s:o, s:b}", "key", node_key(candidacy, true, "/"),
                                "range_end", node_key(candidacy, true, "0"), "keys_only", true);
    json_auto_t *reply = NULL;
    int status = etcd_call(candidacy->etcd, "kv/range", request, &reply);
    if (status < 0)
        return status;
    const json_t *entries = json_object_get(reply, "kvs");
    struct findings *findings = &candidacy->findings;
    free(findings->listed);
    findings->listed_count = 0;
    findings->listed = calloc(json_array_size(entries) + 1, sizeof *findings->listed);
    if (!findings->listed)
        return ERROR_NO_MEMORY();
    for (size_t index = 0; index < json_array_size(entries); index++) {
        char key[ERROR_TEXT_BYTES];
        etcd_decode(json_array_get(entries, index), "key", key, sizeof key);
        const char *slash = strrchr(key, '/');
        if (slash)
            findings->listed[findings->listed_count++] = strtoull(slash + 1, NULL, 16);
    }
    return 0;
}

int candidacy_visit(struct candidacy *candidacy, const struct addresses *addresses) {
    struct findings *findings = &candidacy->findings;
    findings->asked_ns = clock_now_ns();
    int status = keep_lease(candidacy);
    if (status == 0)
        status = candidacy->is_name_taken ? leave_list(candidacy) : enter_list(candidacy);
    if (status == 0)
        status = read_coordinator(candidacy);
    if (status == 0 && !findings->elected.revision && addresses)
        status = stand(candidacy, addresses);
    if (status == 0 && findings->elected.id == candidacy->id)
        status = read_list(candidacy);
    /* The lease may be gone. */
    if (status < 0)
        candidacy->renewed_ns = 0;
    return status;
}

void candidacy_withdraw(struct candidacy *candidacy) {
    json_auto_t *reply = NULL;
    if (candidacy->lease)
        etcd_call(candidacy->etcd, "lease/revoke", json_pack("{s:o}", "ID", lease_of(candidacy)),
                  &reply);
}
