/* One daemon's records in etcd: its lease, its entry in the list of nodes, and the coordinator's
 * record if it has won that. README.md here has the keys. These calls block. */
#pragma once

#include "base/text.h"
#include "daemon/cluster/etcd.h"

/* The coordinator, as etcd names it. */
struct elected {
    uint64_t revision; /* at which its record was made; 0 if there is none */
    uint64_t id;
    char name[NODE_NAME_BYTES];
    struct addresses addresses;
};

/* What one visit to etcd has found. All of it was true at some time after `asked_ns`. */
struct findings {
    uint64_t asked_ns;
    uint64_t lease_end_ns; /* this daemon's lease lasts at least until then */
    struct elected elected;
    uint64_t *listed; /* the ids of all nodes, if this daemon is the elected one */
    size_t listed_count;
};

struct candidacy {
    struct etcd *etcd;
    const struct cluster_options *options;
    uint64_t id;
    uint64_t lease_ns; /* as it is asked for */
    struct text terms; /* what all nodes must agree on: "FINGERPRINT-vVERSION-sealed" */
    /* Set by the owner. Such a node leaves the list, or the coordinator would wait for it. */
    bool is_name_taken;

    int64_t lease; /* 0 for none */
    uint64_t renewed_ns;
    bool is_listed, may_be_listed; /* they differ after a call whose outcome is unknown */
    struct findings findings;
};

void candidacy_init(struct candidacy *candidacy, struct etcd *etcd,
                    const struct cluster_options *options, uint64_t id, uint64_t lease_ns);
void candidacy_deinit(struct candidacy *candidacy);

/* Renews the lease, and fills in the findings. If there is no coordinator and `addresses` is given,
 * it tries to become the coordinator, at those. */
int candidacy_visit(struct candidacy *candidacy, const struct addresses *addresses);
/* Removes the records, so that nobody has to wait for the lease's end. */
void candidacy_withdraw(struct candidacy *candidacy);
