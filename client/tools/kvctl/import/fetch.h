/* Looking at a batch of keys on one server of the source, and copying what they hold now. */
#ifndef RKV_KVCTL_IMPORT_FETCH_H
#define RKV_KVCTL_IMPORT_FETCH_H

#include "client/tools/kvctl/import/source.h"
#include "client/tools/kvctl/import/target.h"

struct rkv_import_fetch {
    struct rkv_import_target *target;
    struct rkv_redis_server *server;
    bool in_cluster;
    uint64_t database;

    size_t count;
    struct rkv_import_item {
        struct rkv_bytes key; /* the caller's; the rest is found */
        bool exists;
        enum rkv_rdb_kind kind;
        uint64_t bytes; /* roughly */
    } items[RKV_IMPORT_BATCH_KEYS];

    uint64_t asked_ns;               /* from when the TTLs that are being read count */
    struct rkv_import_buffer fields; /* of a hash */
    struct rkv_buffer packed;
};

/* Each of these takes the batch, whose `count` the caller then sets anew. */
typedef enum rkv_status rkv_import_fetch_fn(struct rkv_import_fetch *fetch);

/* Sets `exists` of each item. */
rkv_import_fetch_fn rkv_import_look;

/* Writes nothing, but has the target count the keys that it would refuse. */
rkv_import_fetch_fn rkv_import_survey;

/* Adds the writes to the target's batch. Each has a value and a TTL of one moment. */
rkv_import_fetch_fn rkv_import_copy;

void rkv_import_fetch_free(struct rkv_import_fetch *fetch);

#endif
