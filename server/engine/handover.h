/* For a member of an etcd cluster: how copies of other servers' changes come in.
 *
 * Its cache follows its log for every key, whoever serves that key. So a change of role or of slots
 * leaves the cache as it is, and the authority alone says who may read it. */
#ifndef RKV_SERVER_HANDOVER_H
#define RKV_SERVER_HANDOVER_H

#include "server/engine/discard.h"

/* Commits changes of slots that this server does not serve, all or nothing, and from one thread at
 * a time. Sets *end to the log's position after them. RKV_BUSY also while they must wait for the
 * leases of readers to end. */
enum rkv_status rkv_engine_apply(struct rkv_engine *engine, const struct rkv_change *changes,
                                 size_t count, uint64_t *end, struct rkv_error *error);

/* Before a change that leaves a replica's copy inexact: ask every millisecond until it says that no
 * client reads from this replica. */
bool rkv_engine_dismiss_readers(struct rkv_engine *engine);

#endif
