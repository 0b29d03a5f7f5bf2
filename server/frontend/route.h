/* Where a slot belongs, on a static shard or on a member of an etcd cluster. Any thread may ask.
 * The engine checks again as it runs a request, since both map and lease may change. */
#ifndef RKV_SERVER_ROUTE_H
#define RKV_SERVER_ROUTE_H

#include "server/frontend/service.h"

#define RKV_NO_SLOT (-1) /* of a request with no key */

static inline bool rkv_is_clustered(const struct rkv_service *service)
{
    return service->cluster || service->member;
}

/* NULL while there is no cluster. Unlock it soon, in either case. */
const struct rkv_membership *rkv_route_lock_map(const struct rkv_service *service);
void rkv_route_unlock_map(const struct rkv_service *service);

/* 0 unless the map can change. */
uint32_t rkv_route_epoch(const struct rkv_service *service);

/* RKV_OK if the map gives the slot to this server; RKV_WRONG_SHARD, and *owner unless that is NULL,
 * if to another; RKV_UNAVAILABLE while there is no map. */
enum rkv_status rkv_route_find(const struct rkv_service *service, int slot,
                               struct rkv_shard *owner);

/* Whether that is this member's address. The map may then name an earlier run of it. */
bool rkv_route_is_self(const struct rkv_service *service, const struct rkv_shard *server);

/* Whether the map lists this server as a replica, and if so of which primary. */
bool rkv_route_is_replica(const struct rkv_service *service, struct rkv_shard *primary);

/* RKV_UNAVAILABLE and the cause, if etcd does not answer this member, or another static shard
 * claims its slots. Not with the map locked. */
enum rkv_status rkv_route_check_cluster(const struct rkv_service *service, struct rkv_error *why);

/* As the engine will say of a read. An empty key stands for the whole shard. */
enum rkv_status rkv_route_check_serving(const struct rkv_service *service, struct rkv_bytes key,
                                        struct rkv_error *error);

/* The same for a client that takes an answer from a replica too. */
enum rkv_status rkv_route_check_replica_read(const struct rkv_service *service,
                                             struct rkv_bytes key, struct rkv_error *error);

/* ---- These are false outside an etcd cluster */

/* Whether this server has taken the slot over. Its lease may have lapsed since. */
bool rkv_slot_is_taken_over(const struct rkv_service *service, int slot);

/* Whether this server has yet to take the slot over, or may have given it up to one that has yet to
 * hear so, and would send a client straight back. */
bool rkv_slot_is_in_transit(const struct rkv_service *service, int slot);

/* Whether writes to the slot, or with RKV_NO_SLOT flushes, are waiting for a change of owner. */
bool rkv_slot_is_changing_hands(const struct rkv_service *service, int slot);

#endif
