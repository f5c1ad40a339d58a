/* Joining and leaving, and the settings that a member may change. */
#include <inttypes.h>

#include "base/cleanup.h"
#include "base/random.h"
#include "base/text.h"
#include "collective/terms.h"
#include "kernels/dtype.h"
#include "libclient/api/options.h"
#include "libclient/core/sites.h"
#include "libclient/elastic/accumulator.h"
#include "libclient/gpu/gpu.h"
#include "proto/lookup/identity.h"

#define DEFAULT_EVICTION_NS (60 * NS_PER_S)
#define DEFAULT_BACKLOG_BYTES (256 * MIB)
enum { LEAST_DEFAULT_BACKLOG = 4, MOST_DEFAULT_BACKLOG = 256, STANDING_BYTES_0_1 = 216 };

#define OR_ELSE(value, fallback) ((value) != 0 ? (value) : (fallback))

static struct terms terms_of(size_t count, gradbus_dtype dtype,
                             const gradbus_accumulator_options *options, int device) {
    uint64_t bytes = MIN(count, MAX_BUFFER_BYTES) * dtype_size(dtype);
    uint64_t backlog =
        DEFAULT_BACKLOG_BYTES / MAX(bytes, device == GRADBUS_HOST ? 1 : GPU_BLOCK_UNIT_BYTES);
    return (struct terms){
        .count = count,
        .layout = hash_text(HASH_SEED, options->layout ? options->layout : ""),
        .batch_size = OR_ELSE(options->batch_size, 1),
        .deadline_ns = ms_to_ns(options->deadline_ms),
        .eviction_ns = OR_ELSE(ms_to_ns(options->eviction_ms), DEFAULT_EVICTION_NS),
        .quorum = OR_ELSE(options->quorum, 1),
        .dtype = dtype,
        .divide_by = (uint32_t)options->divide_by,
        .min_contributions = OR_ELSE(options->min_contributions, 1),
        .staleness = options->staleness,
        .parallel = OR_ELSE(options->parallel, 1),
        .backlog = OR_ELSE(options->backlog, (uint32_t)MIN(MAX(backlog, LEAST_DEFAULT_BACKLOG),
                                                           MOST_DEFAULT_BACKLOG)),
        .first_members = (uint32_t)MIN(OR_ELSE(options->first_members, 1), UINT32_MAX),
        .screens = !(options->flags & GRADBUS_ACCUMULATOR_NO_SCREENING),
        .is_on_gpu = device != GRADBUS_HOST,
    };
}

static int name_member(const char *given, char name[static GRADBUS_MEMBER_NAME_BYTES]) {
    if (given)
        return options_copy_name("a member", given, name, GRADBUS_MEMBER_NAME_BYTES);
    int32_t rank;
    int32_t size;
    char host[HOST_NAME_MAX + 1] = "";
    gethostname(host, HOST_NAME_MAX);
    if (identity_rank(&rank, &size) == 0 && size > 1)
        snprintf(name, GRADBUS_MEMBER_NAME_BYTES, "rank %d", rank);
    else
        snprintf(name, GRADBUS_MEMBER_NAME_BYTES, "%.48s:%d", host, getpid());
    return 0;
}

static int check_version(uint64_t version) {
    return version <= MAX_VERSION
               ? 0
               : ERROR(GRADBUS_EINVAL, "the version is %" PRIu64 ", but must be at most %" PRIu64,
                       version, MAX_VERSION);
}

static int describe(gradbus_accumulator *accumulator, size_t count, gradbus_dtype dtype,
                    const gradbus_accumulator_options *options) {
    accumulator->device =
        options->flags & GRADBUS_ACCUMULATOR_DEVICE ? options->device : GRADBUS_HOST;
    unsigned node = 0;
    getcpu(NULL, &node);
    struct enrolment enrolment = {
        .terms = terms_of(count, dtype, options, accumulator->device),
        .identity.id = random_id(),
        .position = position_brought(options->version, random_id(), false),
        .numa_node = (int32_t)node,
        .wants_zeros = !(options->flags & GRADBUS_ACCUMULATOR_NO_ZEROING),
    };
    enrolment.tuning = (struct tuning){enrolment.terms.batch_size, enrolment.terms.parallel};
    int status = terms_check(&enrolment.terms);
    if (status == 0)
        status = check_version(options->version);
    if (status == 0)
        status = options_copy_name("an accumulator", options->name ? options->name : "model",
                                   enrolment.name, NAME_BYTES);
    if (status == 0)
        status = name_member(options->member, enrolment.identity.name);
    if (status == 0 && accumulator->device != GRADBUS_HOST)
        status = gpu_identify(accumulator->device, &enrolment.gpu);
    standing_init(&accumulator->standing, &enrolment);
    return status;
}

static int enter(gradbus_accumulator *accumulator, uint64_t timeout_ms) {
    uint64_t deadline_ns =
        accumulator_deadline(accumulator, &(gradbus_call){.timeout_ms = timeout_ms});
    int status = accumulator_link(accumulator);
    if (status != 0)
        return status;
    /* Searching again could split the members between a service and a daemon of their own. */
    text_copy(accumulator->address, accumulator->session->client->connection.address,
              ADDRESS_BYTES);
    accumulator->settings.discovery.socket = accumulator->address;
    accumulator->settings.discovery.is_reconnecting = true;
    while (status >= 0) {
        status = accumulator_look_for_slot(accumulator);
        if (status < 0 || accumulator->standing.view.is_reserved)
            break;
        status = accumulator_sleep(accumulator, deadline_ns, "its admission");
    }
    return MIN(status, 0);
}

int gradbus_accumulator_join(const gradbus_connect_options *connect, size_t count,
                             gradbus_dtype dtype, const gradbus_accumulator_options *given,
                             gradbus_accumulator **joined) {
    if (!joined)
        return ERROR(GRADBUS_EINVAL, "there is nowhere to store the accumulator");
    *joined = NULL;
    gradbus_accumulator *accumulator = malloc(sizeof *accumulator);
    if (!accumulator)
        return ERROR_NO_MEMORY();
    *accumulator = (gradbus_accumulator){.pid = getpid(),
                                         .poller = -1,
                                         .timer = -1,
                                         .last_reply = malloc(sizeof *accumulator->last_reply),
                                         .receipt = malloc(receipt_bytes(MAX_MEMBERS))};
    list_init(&accumulator->closed_sessions);
    gradbus_accumulator_options options;
    int status = accumulator->last_reply && accumulator->receipt
                     ? options_read_accumulator(given, &options)
                     : ERROR_NO_MEMORY();
    if (status == 0)
        status = client_read_settings(connect, &accumulator->settings);
    if (status == 0)
        status = describe(accumulator, count, dtype, &options);
    if (status == 0)
        status = enter(accumulator, options.timeout_ms);
    if (status == 0)
        *joined = accumulator;
    else
        gradbus_accumulator_leave(accumulator);
    return status;
}

void gradbus_accumulator_leave(gradbus_accumulator *accumulator) {
    if (!accumulator || accumulator->pid != getpid())
        return;
    session_unref(&accumulator->slot_session);
    session_unref(&accumulator->reading_session);
    session_unref(&accumulator->session);
    gpu_dispatch_free(&accumulator->dispatch);
    session_free_closed(&accumulator->closed_sessions);
    fd_close(&accumulator->poller);
    fd_close(&accumulator->timer);
    free(accumulator->last_reply);
    free(accumulator->receipt);
    free(accumulator);
}

int gradbus_accumulator_inspect(const gradbus_accumulator *accumulator, gradbus_standing *found) {
    gradbus_call call;
    int status = accumulator_begin(accumulator, NULL, &call);
    if (status != 0)
        return status;
    if (!found || (found->size && found->size < STANDING_BYTES_0_1))
        return ERROR(GRADBUS_EINVAL,
                     "pass a gradbus_standing whose size is sizeof(gradbus_standing)");
    const struct standing *standing = &accumulator->standing;
    const struct enrolment *own = &standing->enrolment;
    const struct view *view = &standing->view;
    struct fates fates = standing_fates(standing);
    gradbus_standing whole = {
        found->size < sizeof whole ? STANDING_BYTES_0_1 : sizeof whole,
        (standing->is_linked && view->stage == STAGE_IN_STEP && !view->is_paused
             ? GRADBUS_STANDING_CONNECTED
             : 0) |
            (view->is_leader ? GRADBUS_STANDING_LEADER : 0) |
            (own->position.stamp ? 0 : GRADBUS_STANDING_NO_MODEL),
        view->members,
        own->position.version,
        view->newest_version,
        standing->submitted,
        fates.counted,
        fates.late,
        fates.rejected,
        fates.voided,
        fates.lost,
        own->identity.id,
        .lost_versions = standing->lost_versions};
    text_copy(whole.member, own->identity.name, sizeof whole.member);
    text_copy(whole.leader, view->leader, sizeof whole.leader);
    memcpy(found, &whole, whole.size);
    return 0;
}

int gradbus_accumulator_set_version(gradbus_accumulator *accumulator, uint64_t version,
                                    const gradbus_call *given) {
    SITE_SCOPE();
    gradbus_call call;
    int status = accumulator_begin(accumulator, given, &call);
    if (status != 0)
        return status;
    status = accumulator_check_not_reading(accumulator);
    if (status == 0)
        status = check_version(version);
    if (status == 0)
        status = accumulator_settle(accumulator, accumulator_deadline(accumulator, &call));
    if (status == 0) {
        standing_restore(&accumulator->standing, version, random_id());
        status = accumulator_request(accumulator, VERB_RESTORE, version);
    }
    return accumulator_end(accumulator, status);
}

/* With no daemon, the change travels with the next enrolment. */
static int tune(gradbus_accumulator *accumulator, enum verb verb, uint64_t value) {
    gradbus_call call;
    int status = accumulator_begin(accumulator, NULL, &call);
    if (status != 0)
        return status;
    status = tuning_change(&accumulator->standing.enrolment.tuning, verb, value);
    return status < 0 ? status
                      : accumulator_end(accumulator, accumulator_request(accumulator, verb, value));
}

int gradbus_accumulator_set_batch_size(gradbus_accumulator *accumulator, uint64_t batch_size) {
    SITE_SCOPE();
    return tune(accumulator, VERB_BATCH_SIZE, batch_size);
}

int gradbus_accumulator_set_parallel(gradbus_accumulator *accumulator, uint32_t rounds) {
    SITE_SCOPE();
    return tune(accumulator, VERB_PARALLEL, rounds);
}
