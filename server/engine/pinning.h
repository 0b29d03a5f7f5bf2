/* Requests that pin a key against eviction, or unpin it. A pin is neither logged nor replicated. */
#ifndef RKV_SERVER_PINNING_H
#define RKV_SERVER_PINNING_H

#include "server/engine/request.h"

/* Pins for `ttl_ms`, or with 0 unpins. A key that is only on disk is first brought into memory. */
enum rkv_step rkv_step_pin(struct rkv_request *request);

/* For the janitor: gives back the room of pins that have run out, or whose slots have gone. */
void rkv_pinning_prune(struct rkv_engine *engine);

#endif
