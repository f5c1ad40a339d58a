#include "libclient/gpu/peer_blocks.h"

#include "shm/block_offers.h"

struct peer_block {
    struct gpu_block block;
    struct list link;
    CUevent unused; /* once withdrawn: passes after the kernels that may have read it */
};

struct peer_blocks {
    gradbus_client *client;
    const struct gpu *gpu;
    uint32_t rank, ranks;
    struct offer_table *tables[MOST_OFFERING_RANKS];
    uint64_t offers[MOST_OFFERS]; /* this rank's */
    uint64_t unmappings_seen;
    struct list withdrawn;
    struct peer {
        uint64_t changes_seen;
        uint64_t offers[MOST_OFFERS];
        struct peer_block *mapped[MOST_OFFERS];
    } peers[];
};

int peer_blocks_new(const struct channel *channel, const struct gpu *gpu,
                    struct peer_blocks **created) {
    const gradbus_group *group = channel->group;
    struct peer_blocks *blocks = calloc(1, sizeof *blocks + group->size * sizeof *blocks->peers);
    if (!blocks)
        return ERROR_NO_MEMORY();
    *blocks = (struct peer_blocks){group->client, gpu, group->rank, group->size};
    for (uint32_t rank = 0; rank < group->size; rank++)
        blocks->tables[rank] = offer_table_of(channel->streams.signals, group->size, rank);
    list_init(&blocks->withdrawn);
    *created = blocks;
    return 0;
}

static void drop(struct peer_block *mapped, bool unmaps) {
    if (unmaps && mapped->unused)
        driver.cuEventDestroy(mapped->unused);
    if (unmaps)
        gpu_block_deinit(&mapped->block);
    list_remove(&mapped->link);
    free(mapped);
}

void peer_blocks_free(struct peer_blocks *blocks, bool unmaps) {
    if (!blocks)
        return;
    LIST_FOR_EACH_OF (struct peer_block, mapped, &blocks->withdrawn)
        drop(mapped, unmaps);
    for (uint32_t rank = 0; rank < blocks->ranks; rank++)
        for (size_t index = 0; index < MOST_OFFERS; index++)
            if (blocks->peers[rank].mapped[index])
                drop(blocks->peers[rank].mapped[index], unmaps);
    free(blocks);
}

static void set_offer(struct peer_blocks *blocks, size_t index, uint64_t offer) {
    struct offer_table *own = blocks->tables[blocks->rank];
    blocks->offers[index] = offer;
    atomic_store_explicit(&own->offers[index], offer, memory_order_relaxed);
    atomic_fetch_add_explicit(&own->changes, 1, memory_order_release);
}

static void withdraw_freed(struct peer_blocks *blocks) {
    struct buffers *buffers = &blocks->client->buffers;
    uint64_t unmappings = atomic_load_explicit(&buffers->gpu_unmappings, memory_order_acquire);
    for (size_t index = 0; unmappings != blocks->unmappings_seen && index < MOST_OFFERS; index++)
        if (blocks->offers[index] && !gpu_offer_is_mapped(buffers, blocks->offers[index]))
            set_offer(blocks, index, 0);
    blocks->unmappings_seen = unmappings;
}

/* Without an event, it stays mapped until the channel closes. */
static void retire(struct peer_blocks *blocks, struct peer_block *mapped, CUstream stream) {
    if (driver.cuEventCreate(&mapped->unused, CU_EVENT_DISABLE_TIMING) == CUDA_SUCCESS &&
        driver.cuEventRecord(mapped->unused, stream) != CUDA_SUCCESS) {
        driver.cuEventDestroy(mapped->unused);
        mapped->unused = NULL;
    }
    list_append(&blocks->withdrawn, &mapped->link);
}

/* If the number has passed to another block meanwhile, the offer is gone and is never used. */
static struct peer_block *map(const struct peer_blocks *blocks, uint64_t offer) {
    struct peer_block *mapped = calloc(1, sizeof *mapped);
    if (mapped &&
        gpu_map_block(blocks->client, offer_block(offer), blocks->gpu, &mapped->block) == 0) {
        list_init(&mapped->link);
        return mapped;
    }
    free(mapped);
    return NULL;
}

static void follow_offers(struct peer_blocks *blocks, uint32_t rank, CUstream stream) {
    struct peer *peer = &blocks->peers[rank];
    const struct offer_table *table = blocks->tables[rank];
    uint64_t changes = atomic_load_explicit(&table->changes, memory_order_acquire);
    for (size_t index = 0; changes != peer->changes_seen && index < MOST_OFFERS; index++) {
        uint64_t offer = atomic_load_explicit(&table->offers[index], memory_order_relaxed);
        if (offer == peer->offers[index])
            continue;
        if (peer->mapped[index])
            retire(blocks, peer->mapped[index], stream);
        peer->offers[index] = offer;
        peer->mapped[index] = offer ? map(blocks, offer) : NULL;
        if (!peer->mapped[index])
            continue;
        struct offer_mapping *mapping = &blocks->tables[blocks->rank]->mappings[rank][index];
        atomic_store_explicit(&mapping->address, (uintptr_t)peer->mapped[index]->block.base,
                              memory_order_relaxed);
        atomic_store_explicit(&mapping->offer, offer, memory_order_release);
    }
    peer->changes_seen = changes;
}

static bool has_news(const struct peer_blocks *blocks) {
    bool has_changes = false;
    for (uint32_t rank = 0; rank < blocks->ranks; rank++)
        has_changes |= rank != blocks->rank &&
                       atomic_load_explicit(&blocks->tables[rank]->changes, memory_order_relaxed) !=
                           blocks->peers[rank].changes_seen;
    return has_changes || !list_is_empty(&blocks->withdrawn);
}

void peer_blocks_update(struct peer_blocks *blocks, CUstream stream) {
    withdraw_freed(blocks);
    if (!has_news(blocks))
        return;
    int mode = gpu_swap_capture_mode(-1); /* another thread may be capturing */
    LIST_FOR_EACH_OF (struct peer_block, mapped, &blocks->withdrawn)
        if (mapped->unused && driver.cuEventQuery(mapped->unused) == CUDA_SUCCESS)
            drop(mapped, true);
    for (uint32_t rank = 0; rank < blocks->ranks; rank++)
        if (rank != blocks->rank)
            follow_offers(blocks, rank, stream);
    gpu_swap_capture_mode(mode);
}

static size_t find_offer(const struct peer_blocks *blocks, uint64_t offer) {
    size_t index = 0;
    while (index < MOST_OFFERS && blocks->offers[index] != offer)
        index++;
    return index;
}

void peer_blocks_expose(struct peer_blocks *blocks, const struct buffer *buffer, char *address,
                        char **addresses) {
    uint64_t offer = gpu_offer_of(buffer);
    size_t index = find_offer(blocks, offer);
    if (index == MOST_OFFERS) {
        index = find_offer(blocks, 0);
        if (index == MOST_OFFERS)
            return;
        set_offer(blocks, index, offer);
    }
    uint64_t offset = place_offset(buffer->place) + ((uintptr_t)address - buffer->range.start);
    char *found[MOST_OFFERING_RANKS];
    for (uint32_t rank = 0; rank < blocks->ranks; rank++) {
        const struct offer_mapping *mapping = &blocks->tables[rank]->mappings[blocks->rank][index];
        if (rank != blocks->rank &&
            atomic_load_explicit(&mapping->offer, memory_order_acquire) != offer)
            return;
        found[rank] =
            pointer_of(atomic_load_explicit(&mapping->address, memory_order_relaxed) + offset);
    }
    found[blocks->rank] = address;
    memcpy(addresses, found, blocks->ranks * sizeof *found);
}
