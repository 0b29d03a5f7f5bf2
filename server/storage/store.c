#include "server/storage/store.h"

#include <endian.h>
#include <stdlib.h>

#include "server/storage/manifest.h"

unsigned rkv_trees_for(uint64_t log_bytes, unsigned workers)
{
    return log_bytes < 64 * RKV_MIB ? 1 : (unsigned)rkv_min(rkv_max(workers, 4), RKV_TREES_MAX);
}

enum rkv_status rkv_store_open(struct rkv_store *store, const struct rkv_directory *directory,
                               const struct rkv_manifest *manifest, uint64_t log_bytes,
                               struct rkv_error *error)
{
    const struct rkv_folder *root = rkv_directory_root(directory);
    store->directory = directory;
    store->manifest = *manifest;
    int code = rkv_file_open(root, RKV_MANIFEST_FILE, O_RDWR | O_CREAT, &store->manifest_fd);
    enum rkv_status status =
        code ? rkv_file_fail(error, code, "open", root, RKV_MANIFEST_FILE) : RKV_OK;
    for (unsigned i = 0; i < manifest->trees && status == RKV_OK; i++)
        status = rkv_tree_open(&store->trees[i], &directory->index, manifest, i,
                               4 * log_bytes / manifest->trees, error);
    if (status == RKV_OK && !manifest->sequence && (code = rkv_folder_sync(&directory->index)))
        status = rkv_file_fail(error, code, "sync", &directory->index, "");
    return status == RKV_OK ? rkv_segment_set_open(directory, true, log_bytes,
                                                   manifest->log_segment, &store->segments, error)
                            : status;
}

void rkv_store_close(struct rkv_store *store)
{
    if (!store->directory)
        return;
    rkv_segment_set_close(store->segments);
    for (unsigned i = 0; i < store->manifest.trees; i++)
        rkv_tree_close(&store->trees[i]);
    rkv_file_close(&store->manifest_fd);
}

enum rkv_status rkv_store_sync(struct rkv_store *store, struct rkv_error *error)
{
    const struct rkv_directory *directory = store->directory;
    int code = rkv_file_sync(store->manifest_fd);
    /* A tree's next commit will reuse pages that its last one freed. */
    for (unsigned i = 0; i < store->manifest.trees && !code; i++)
        code = rkv_file_sync(store->trees[i].fd);
    for (unsigned i = 0; i < directory->entered_count && !code; i++)
        if (!(code = rkv_folder_sync(&directory->drives[i].segments)))
            code = rkv_folder_sync(&directory->drives[i].root);
    enum rkv_status status =
        code ? rkv_file_fail(error, code, "sync", rkv_directory_root(directory), "") : RKV_OK;
    /* The index is about to refer to values in the log. Long ones were synced before it. */
    struct rkv_segment *segment;
    for (uint64_t id = store->manifest.log_segment;
         status == RKV_OK && (segment = rkv_segment_hold_next(store->segments, id));) {
        status = segment->is_log ? rkv_segment_sync(segment, error) : RKV_OK;
        id = segment->id + 1;
        rkv_segment_release(segment);
    }
    return status == RKV_OUTCOME_UNKNOWN ? RKV_IO : status;
}

enum rkv_status rkv_store_commit(struct rkv_store *store, struct rkv_error *error)
{
    for (unsigned i = 0; i < store->manifest.trees; i++)
        store->manifest.seals[i] =
            (struct rkv_tree_seal){store->trees[i].state.sequence, store->trees[i].own_sum};
    return rkv_manifest_write(rkv_directory_root(store->directory), store->manifest_fd,
                              &store->manifest, error);
}

/* The trees so far, in order of segments. The next is merged with them into `merged`. */
struct usage_sum {
    struct rkv_usage *all, *merged;
    size_t count;
};

/* A wrong count could have a segment dropped with values in it, so they must add up. */
static enum rkv_status add_tree(struct rkv_txn *txn, void *context, struct rkv_error *error)
{
    struct usage_sum *sum = context;
    MDB_stat sizes = {0};
    bool sized = mdb_stat(txn->handle, txn->tree->databases[RKV_DB_USAGE], &sizes) == 0 &&
                 sizes.ms_entries <= txn->tree->state.keys;
    sum->merged = calloc(sum->count + (sized ? sizes.ms_entries : 0) + 1, sizeof *sum->merged);
    if (!sum->merged)
        return rkv_fail(error, RKV_NO_RESOURCES, "no memory for the list of segments");
    size_t taken = 0, count = 0;
    uint64_t digest = 0;
    enum rkv_status status = RKV_OK;
    for (size_t i = 0; sized && i < sizes.ms_entries && status == RKV_OK; i++) {
        MDB_val name, data;
        struct rkv_usage usage = {0};
        status = rkv_txn_move(txn, RKV_DB_USAGE, i ? MDB_NEXT : MDB_FIRST, &name, &data, error);
        if (status != RKV_OK || name.mv_size != sizeof(uint64_t) || data.mv_size != name.mv_size)
            break;
        memcpy(&usage.segment, name.mv_data, sizeof usage.segment);
        memcpy(&usage.bytes, data.mv_data, sizeof usage.bytes);
        usage.segment = be64toh(usage.segment);
        if (count && usage.segment <= sum->merged[count - 1].segment)
            break;
        digest += rkv_usage_sum(usage);
        while (taken < sum->count && sum->all[taken].segment < usage.segment)
            sum->merged[count++] = sum->all[taken++];
        if (taken < sum->count && sum->all[taken].segment == usage.segment)
            usage.bytes += sum->all[taken++].bytes;
        sum->merged[count++] = usage;
    }
    if (status != RKV_OK && status != RKV_NOT_FOUND)
        return status;
    if (digest != txn->tree->state.usage_digest)
        return rkv_txn_damaged(txn, NULL, "its list of segments fails its checksum", error);
    while (taken < sum->count)
        sum->merged[count++] = sum->all[taken++];
    free(sum->all);
    *sum = (struct usage_sum){sum->merged, NULL, count};
    return RKV_OK;
}

enum rkv_status rkv_store_count(struct rkv_store *store, uint64_t moves, struct rkv_error *error)
{
    struct usage_sum sum = {0};
    enum rkv_status status = RKV_OK;
    for (unsigned i = 0; i < store->manifest.trees && status == RKV_OK; i++)
        status = rkv_tree_read(&store->trees[i], add_tree, &sum, error);
    if (status == RKV_OK)
        status = rkv_segment_set_count(store->segments, sum.all, sum.count,
                                       store->manifest.checkpointed, moves, error);
    free(sum.all);
    free(sum.merged);
    return status;
}
