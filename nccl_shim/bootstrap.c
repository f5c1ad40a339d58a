#include "nccl_shim/bootstrap.h"

#include <inttypes.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <sys/random.h>

#include "base/clock.h"
#include "base/environment.h"
#include "base/hash.h"
#include "base/text.h"
#include "nccl_shim/result.h"
#include "proto/cluster_request.h"
#include "proto/lookup/identity.h"
#include "proto/lookup/service.h"

enum { ID_OF_JOB = 0x32646267, ID_OF_MAKER = 0x33646267, CLUSTER_KEY_BYTES = 32 };

struct id {
    uint64_t kind, number;
    uint64_t sole_daemon;
    union {
        char job[ID_JOB_BYTES];
        struct admission_contact maker;
    };
};

_Static_assert(sizeof(struct id) <= NCCL_ID_BYTES, "it must fit");

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct list bootstraps = {&bootstraps, &bootstraps};
static struct bootstrap *own; /* the one that this process has made for its ids */

static int randomise(void *bytes, size_t count) {
    return getrandom(bytes, count, 0) == (ssize_t)count
               ? 0
               : ERROR_SYSTEM(errno, "cannot get random bytes");
}

static int connect_to(const struct job_access *access, gradbus_client **client) {
    gradbus_connect_options options = {sizeof options, .job = access->job};
    if (*access->coordinator) {
        options.flags = GRADBUS_CONNECT_EMBEDDED;
        options.coordinator = access->coordinator;
        options.key = access->key;
    }
    return relay(gradbus_connect(&options, client));
}

/* A connection is of no more use in a forked child, or once its daemon has gone. */
static bool is_usable(const struct bootstrap *bootstrap) {
    void *buffer;
    if (gradbus_alloc(bootstrap->client, 1, GRADBUS_HOST, &buffer) == 0)
        return gradbus_free(bootstrap->client, buffer) == 0;
    return false;
}

/* A rank on any other daemon would wait for the rest for ever. */
static int check_daemon(uint64_t sole_daemon) {
    struct service service;
    int status = service_of_environment(&service);
    if (status < 0 || (status == 0 && service.info.instance == sole_daemon))
        return status;
    return ERROR(GRADBUS_EINVAL,
                 "the unique id's maker uses a daemon that is in no cluster, and this rank does "
                 "not use that daemon; put the daemons in a cluster, or for all ranks unset "
                 "GRADBUS_SOCKET and set GRADBUS_EMBEDDED=1");
}

static int enter(const struct bootstrap *wanted, struct bootstrap **entered) {
    LIST_FOR_EACH_OF (struct bootstrap, bootstrap, &bootstraps) {
        if (memcmp(&bootstrap->access, &wanted->access, sizeof bootstrap->access) == 0 &&
            is_usable(bootstrap)) {
            *entered = bootstrap;
            return 0;
        }
    }
    int status = wanted->sole_daemon ? check_daemon(wanted->sole_daemon) : 0;
    if (status < 0)
        return status;
    struct bootstrap *bootstrap = malloc(sizeof *bootstrap);
    if (!bootstrap)
        return ERROR_NO_MEMORY();
    *bootstrap = *wanted;
    status = connect_to(&bootstrap->access, &bootstrap->client);
    if (status < 0) {
        free(bootstrap);
        return status;
    }
    list_append(&bootstraps, &bootstrap->link);
    *entered = bootstrap;
    return 0;
}

/* SERVICE_NONE if nothing says where the ranks' daemons are. */
static int find_daemons(bool is_local, uint64_t *sole_daemon) {
    if (is_local || identity_is_on_one_machine() || cluster_request_is_in_environment())
        return 0;
    int is_embedded = 0;
    environment_switch("GRADBUS_EMBEDDED", &is_embedded);
    struct service service;
    int status = is_embedded ? SERVICE_NONE : service_of_environment(&service);
    if (status == 0 && !*service.info.coordinator_host)
        *sole_daemon = service.info.instance;
    return status;
}

/* The port stays reserved for as long as this process lives. */
static int plan_cluster(struct job_access *access) {
    union interface_address address = interface_choose();
    int fd = endpoint_reserve_port(&address.any, sizeof address);
    if (fd < 0)
        return ERROR_SYSTEM(-fd, "cannot get a port for the job's coordinator");
    text_copy(access->coordinator, interface_text(&address).chars, sizeof access->coordinator);
    uint8_t bytes[CLUSTER_KEY_BYTES];
    int status = randomise(bytes, sizeof bytes);
    char *end = stpcpy(access->key, "gradbus-key-1:");
    for (size_t at = 0; status == 0 && at < sizeof bytes; at++)
        end += sprintf(end, "%02x", bytes[at]);
    return status;
}

static int plan(bool is_local, struct bootstrap *bootstrap) {
    struct job_access *access = &bootstrap->access;
    int status = find_daemons(is_local, &bootstrap->sole_daemon);
    if (status < 0)
        return status;
    char job[NAME_BYTES];
    bool is_arranged = status == 0;
    bool is_named = is_arranged && identity_job(job) == 0;
    if (is_named && strlen(job) < sizeof access->job) {
        text_copy(access->job, job, sizeof access->job);
        return 0;
    }
    uint64_t number = is_named ? hash_text(HASH_SEED, job) : 0;
    status = is_named ? 0 : randomise(&number, sizeof number);
    snprintf(access->job, sizeof access->job, "nccl-%016" PRIx64, number);
    return status < 0 || is_arranged ? status : plan_cluster(access);
}

int bootstrap_choose(struct bootstrap *working, bool is_local, struct bootstrap **bootstrap) {
    struct bootstrap wanted = {0};
    pthread_mutex_lock(&lock);
    *bootstrap = working ? working : own && is_usable(own) ? own : NULL;
    int status = *bootstrap ? 0 : plan(is_local, &wanted);
    if (status == 0 && !*bootstrap) {
        status = enter(&wanted, bootstrap);
        own = status == 0 && !is_local ? *bootstrap : NULL;
    }
    pthread_mutex_unlock(&lock);
    return status;
}

int bootstrap_write_id(const struct bootstrap *bootstrap, struct nccl_id *written) {
    struct id id = {*bootstrap->access.key ? ID_OF_MAKER : ID_OF_JOB, 0, bootstrap->sole_daemon,
                    .job = ""};
    int status = randomise(&id.number, sizeof id.number);
    if (id.kind == ID_OF_JOB)
        text_copy(id.job, bootstrap->access.job, sizeof id.job);
    else if (status == 0)
        status = admission_open(id.number, &bootstrap->access, &id.maker);
    *written = (struct nccl_id){0};
    memcpy(written, &id, sizeof id);
    return status;
}

static int ask_maker(const struct id *id, int rank, int size, struct job_access *access) {
    uint64_t timeout_ns = ms_to_ns(UINT64_MAX);
    int status = environment_timeout(&timeout_ns);
    return status < 0 ? status : admission_ask(&id->maker, rank, size, timeout_ns, access);
}

int bootstrap_read_id(const struct nccl_id *given, int rank, int size, struct bootstrap **bootstrap,
                      uint64_t *number) {
    struct id id;
    memcpy(&id, given, sizeof id);
    struct bootstrap wanted = {.sole_daemon = id.sole_daemon};
    int status = 0;
    char asked[ERROR_TEXT_BYTES] = "";
    cluster_request_read_environment(asked, sizeof asked);
    if (*asked && (id.kind == ID_OF_MAKER || (id.kind == ID_OF_JOB && id.sole_daemon)))
        status = ERROR(GRADBUS_EINVAL,
                       "this rank asks for the cluster %s%s, and the unique id's "
                       "maker did not; give all ranks the same %s",
                       cluster_request_is_for_etcd(asked) ? "" : "of the coordinator ", asked,
                       cluster_request_variable(asked));
    else if (id.kind == ID_OF_JOB)
        text_copy(wanted.access.job, id.job, sizeof id.job);
    else if (id.kind == ID_OF_MAKER)
        status = ask_maker(&id, rank, size, &wanted.access);
    else
        status = ERROR(GRADBUS_EINVAL, "the unique id is not from gradbus's ncclGetUniqueId; every "
                                       "rank needs the preload, of the same release");
    if (status < 0)
        return status;
    *number = id.number;
    pthread_mutex_lock(&lock);
    status = enter(&wanted, bootstrap);
    pthread_mutex_unlock(&lock);
    return status;
}

void bootstrap_drop_id(const struct nccl_id *given) {
    struct id id;
    memcpy(&id, given, sizeof id);
    admission_close(id.number);
}

/* Bootstraps are only ever added, and freeing may wait for a GPU, so it is done without the lock.
 */
int bootstraps_free(void *buffer) {
    int status = GRADBUS_EINVAL;
    for (const struct list *link = &bootstraps; status == GRADBUS_EINVAL;) {
        pthread_mutex_lock(&lock);
        link = link->next;
        pthread_mutex_unlock(&lock);
        if (link == &bootstraps)
            return ERROR(GRADBUS_EINVAL, "%p is not from ncclMemAlloc", buffer);
        status = gradbus_free(CONTAINER_OF(link, struct bootstrap, link)->client, buffer);
    }
    return relay(status);
}
