/* Hearing which keys of a server change. It uses the broadcasts that Redis 6 added for caches in
 * clients, which need no setting and no right to replicate. A notice names a key, but neither its
 * database nor what became of it. */
#ifndef RKV_KVCTL_IMPORT_NOTICES_H
#define RKV_KVCTL_IMPORT_NOTICES_H

#include "client/tools/kvctl/import/source.h"

/* The most that a server's `changed` may take. Past it they are dropped, as if it had flushed. */
#define RKV_NOTICE_BYTES_MAX (256 * RKV_MIB)

/* Every write from now on is told. RKV_UNSUPPORTED if the server refuses. */
enum rkv_status rkv_notices_open(struct rkv_redis_server *server,
                                 const struct rkv_redis_address *address);

/* What notices can say that is not about single keys. */
enum rkv_notice_gap {
    RKV_NOTICED_REMOVALS = 1 << 0, /* any keys may have gone */
    RKV_NOTICED_WRITES = 1 << 1,   /* any keys may have been written */
};

/* Adds those that have come to server->changed, and to *gaps. With `all`, it waits for the notices
 * of every write that the server had acknowledged before the call. */
enum rkv_status rkv_notices_take(struct rkv_redis_server *server, bool all, unsigned *gaps);

#endif
