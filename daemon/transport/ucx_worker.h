/* The part of a transport that goes through UCX. Each call is like its namesake in transport.h. */
#pragma once

#include "daemon/transport/transport.h"

struct ucx_worker;

int ucx_worker_new(const struct net_address *own, uint32_t own_node, uint32_t node_count,
                   struct ucx_worker **worker);
void ucx_worker_free(struct ucx_worker *worker);

const void *ucx_worker_address(const struct ucx_worker *worker, size_t *bytes);
int ucx_worker_connect(struct ucx_worker *worker, uint32_t node, const void *address);

void ucx_worker_register(struct ucx_worker *worker, void *data, size_t bytes);
void ucx_worker_unregister(struct ucx_worker *worker, const void *data);

void ucx_worker_send(struct ucx_worker *worker, uint32_t node, uint64_t tag, const void *data,
                     size_t bytes, struct transport_batch *batch);
void ucx_worker_receive(struct ucx_worker *worker, uint32_t node, uint64_t tag, void *data,
                        size_t bytes, size_t *received, struct transport_batch *batch);

bool ucx_worker_progress(struct ucx_worker *worker);
int ucx_worker_failure(const struct ucx_worker *worker, uint32_t *node);
int ucx_worker_fd(const struct ucx_worker *worker);
bool ucx_worker_arm(struct ucx_worker *worker);
