/* Sending a node's requests. */
#ifndef RKV_CLIENT_REQUESTS_H
#define RKV_CLIENT_REQUESTS_H

#include "client/node/state.h"
#include "client/node/task.h"

/* Sends what the slots and the link have room for. */
enum rkv_status rkv_requests_send(struct rkv_node *node, uint64_t now_ns, struct rkv_error *error);

/* Parts a task from its slot. Returns whether it is a write that the server may apply. */
bool rkv_requests_forget(struct rkv_requests *requests, struct rkv_client_task *task);

/* How many bytes of a value a read request asks for. */
uint64_t rkv_request_read_bytes(const struct rkv_client_task *task);

#endif
