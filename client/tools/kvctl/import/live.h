/* Importing from a running Redis, Valkey or Redis Cluster, once or until the user stops it. */
#ifndef RKV_KVCTL_IMPORT_LIVE_H
#define RKV_KVCTL_IMPORT_LIVE_H

#include "client/tools/kvctl/import/address.h"
#include "client/tools/kvctl/import/target.h"

/* It ends early once rkv_import_must_stop(), and still gives RKV_OK. With --follow it gives
 * RKV_CONDITION_FAILED if it was stopped while the source was still being written. */
enum rkv_status rkv_import_live(struct rkv_import_target *target,
                                const struct rkv_redis_address *address);

#endif
