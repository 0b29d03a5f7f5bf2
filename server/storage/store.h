/* What a data directory holds, open for writing: the manifest, the index's trees, the segments. */
#ifndef RKV_SERVER_DISK_STORE_H
#define RKV_SERVER_DISK_STORE_H

#include "server/storage/segment.h"
#include "server/storage/tree.h"

#define RKV_LOG_BYTES_DEFAULT (256 * RKV_MIB)

struct rkv_store {
    const struct rkv_directory *directory; /* NULL until it is opened */
    /* For the one thread that commits. Its salt and its count of trees never change. */
    struct rkv_manifest manifest;
    int manifest_fd;
    struct rkv_tree trees[RKV_TREES_MAX];
    struct rkv_segment_set *segments;
};

/* How many trees a new directory gets. That many can be checkpointed side by side, and each needs a
 * reserve of disk space. */
unsigned rkv_trees_for(uint64_t log_bytes, unsigned workers);

/* The directory has been entered. Close it even after a failure. */
enum rkv_status rkv_store_open(struct rkv_store *store, const struct rkv_directory *directory,
                               const struct rkv_manifest *manifest, uint64_t log_bytes,
                               struct rkv_error *error);

/* Accepts one that is all zeros. */
void rkv_store_close(struct rkv_store *store);

/* After a crash, when what was read may be in the page cache alone: makes all of it durable. */
enum rkv_status rkv_store_sync(struct rkv_store *store, struct rkv_error *error);

/* Writes the manifest, with the trees as they are. */
enum rkv_status rkv_store_commit(struct rkv_store *store, struct rkv_error *error);

/* Tells the segments what the index refers to, now that the batch `moves` has been applied. */
enum rkv_status rkv_store_count(struct rkv_store *store, uint64_t moves, struct rkv_error *error);

#endif
