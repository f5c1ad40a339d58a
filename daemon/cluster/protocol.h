/* What travels on a link, in little-endian order. README.md here gives the sequence. */
#pragma once

#include "daemon/cluster/node.h"

#define GREETING_MAGIC "gradbus\n"

enum { FRAME_ALIGNMENT = 8, FRAME_TAG_BYTES = 16 };

/* The same in every version. */
struct greeting {
    char magic[8];
    uint32_t version_copy, version; /* only release 0.1 reads the copy */
    uint8_t challenge[32];
};

enum frame_kind {
    FRAME_PROOF = 1, /* struct proof */
    FRAME_HEARTBEAT,
    FRAME_JOIN,    /* struct join_frame */
    FRAME_ADMIT,   /* struct node, as others will know it; again if its address changes */
    FRAME_REFUSE,  /* the reason, as text */
    FRAME_PEER,    /* the caller is a peer */
    FRAME_GOODBYE, /* from a peer that has no more to say, and back as the receipt */
    FRAME_MESSAGE,
    FRAME_WAIT,     /* from an elected coordinator that may not serve: the admission has ended */
    FRAME_REPORTED, /* to an elected coordinator: the node has sent its joins and accumulators */
};

/* In a refusal's `epoch`. */
enum admission_refusal { REFUSAL_OTHER, REFUSAL_NAME_TAKEN };

/* Followed by the payload, padding to FRAME_ALIGNMENT, and the tag. */
struct frame {
    uint32_t bytes;
    uint32_t kind;
    uint64_t epoch; /* 0 except between a node and the coordinator; in a join, the revision */
};

struct proof {
    uint64_t id;
    uint64_t heartbeat_limit_ns;
};

enum {
    JOIN_ON_EVERY_ADDRESS = 1, /* it listens on a wildcard */
    JOIN_UNDER_ANY_NAME = 2,   /* nobody chose its name */
    JOIN_WAS_REFUSED_NAME = 4, /* by any coordinator, since it was last admitted */
    JOIN_TRUSTS_NETWORK = 1 << 8,
};

struct join_frame {
    struct node node;
    uint64_t flags;
};

_Static_assert(sizeof(struct greeting) == 48 && sizeof(struct frame) == 16 &&
                   sizeof(struct proof) == 16 && sizeof(struct join_frame) == 104,
               "a change of layout needs a new CLUSTER_VERSION");
