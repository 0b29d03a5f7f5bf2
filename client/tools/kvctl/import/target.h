/* The rdmakv side of an import: which namespace a database goes to, what it cannot hold, and
 * writing to it in batches. */
#ifndef RKV_KVCTL_IMPORT_TARGET_H
#define RKV_KVCTL_IMPORT_TARGET_H

#include "client/tools/kvctl/command.h"
#include "client/tools/kvctl/import/tally.h"
#include "common/rdb/value.h"

#define RKV_IMPORT_DATABASES 16
#define RKV_IMPORT_BATCH_KEYS 1024
#define RKV_IMPORT_BATCH_BYTES (4 * RKV_MIB)
#define RKV_IMPORT_ALL_DATABASES UINT64_MAX
#define RKV_IMPORT_NO_TTL INT64_MAX

struct rkv_import_target {
    struct rkv_ctl *ctl;
    uint64_t only_database; /* of the source, or RKV_IMPORT_ALL_DATABASES */
    bool skips;             /* keys that it cannot hold do not stop the import */
    bool mirrors;           /* a key that the source lacks, or that is skipped, is deleted */

    uint64_t stored, updated, expired, deleted;
    bool has_written;
    struct rkv_import_tally refused;

    /* The rest is its own. */
    bool names_namespace, forgets_in_restart;
    uint64_t value_bytes_max, evictions, reconnects;
    struct rkv_client *clients[RKV_IMPORT_DATABASES];

    uint64_t database; /* of the batch that is being gathered */
    size_t count;
    struct rkv_import_buffer bytes;
    struct rkv_op ops[RKV_IMPORT_BATCH_KEYS];
    int64_t deadlines_ms[RKV_IMPORT_BATCH_KEYS];
};

/* For one that is zeroed but for its first four members. All failures are in ctl->error. */
enum rkv_status rkv_import_target_open(struct rkv_import_target *target);
void rkv_import_target_close(struct rkv_import_target *target);

/* Whether the user wants this database of the source. */
bool rkv_import_wants(const struct rkv_import_target *target, uint64_t database);

/* Whether it is wanted and has a namespace to go to. */
bool rkv_import_has_place(const struct rkv_import_target *target, uint64_t database);

/* The client of a database that has a place. It stays connected until it is released. */
enum rkv_status rkv_import_client(struct rkv_import_target *target, uint64_t database,
                                  struct rkv_client **client);
bool rkv_import_is_connected(const struct rkv_import_target *target, uint64_t database);
void rkv_import_release(struct rkv_import_target *target, uint64_t database);

/* Whether the server can hold this key. If not, it is added to `refused`. */
bool rkv_import_admits(struct rkv_import_target *target, uint64_t database, struct rkv_bytes key,
                       struct rkv_rdb_value value);

/* Whether keys were refused, and the user did not choose to skip them. */
bool rkv_import_must_stop(const struct rkv_import_target *target);

/* These two copy their arguments into a batch, and send it when it is full. A put is of what was
 * admitted; if its time is up by then, it deletes the key. One with no time left need not have
 * been admitted, and is only counted if it would not be. */
enum rkv_status rkv_import_put(struct rkv_import_target *target, uint64_t database,
                               struct rkv_bytes key, struct rkv_rdb_value value, int64_t ttl_ms);
enum rkv_status rkv_import_delete(struct rkv_import_target *target, uint64_t database,
                                  struct rkv_bytes key);
enum rkv_status rkv_import_flush(struct rkv_import_target *target);

/* RKV_FULL if the server has evicted keys for good since it was opened. Sets *restarted if it may
 * have restarted and forgotten keys since the last call. */
enum rkv_status rkv_import_target_check(struct rkv_import_target *target, bool *restarted);

#endif
