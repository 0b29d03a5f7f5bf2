/* Verifies a directory offline. It reads everything, and goes on past a fault where it can. */
#include <stdlib.h>

#include "common/base/text.h"
#include "server/runtime/report.h"
#include "server/storage/blob.h"
#include "server/storage/replay.h"
#include "server/storage/stored.h"

#define REPORTED_FAULTS_MAX 100

struct check {
    struct rkv_directory directory;
    struct rkv_tree tree;
    enum rkv_database database;
    bool flushing; /* a crash may have come while a checkpoint was applying a flush */
    uint64_t faults, logged_changes;
    struct rkv_error first;
    char buffer[RKV_INLINE_BYTES_MAX];
};

static void note(struct check *check, enum rkv_status status, const struct rkv_error *error)
{
    if (status == RKV_OK)
        return;
    if (check->faults == 0)
        check->first = *error;
    if (check->faults++ < REPORTED_FAULTS_MAX)
        rkv_report(RKV_ERROR, "%s", error->text);
}

static enum rkv_status check_pages(struct rkv_txn *txn, void *context, struct rkv_error *error)
{
    return rkv_txn_check_pages(txn, ((struct check *)context)->database, error);
}

static enum rkv_status check_key(struct check *check, struct rkv_txn *txn,
                                 const struct rkv_stored *stored, struct rkv_error *error)
{
    enum rkv_status status;
    const char *unlisted = "this key's long value is not listed";
    if (rkv_stored_value_bytes(stored) <= RKV_INLINE_BYTES_MAX) {
        struct rkv_bytes value;
        status = rkv_stored_value(txn, stored, check->buffer, &value, error);
    } else {
        struct rkv_reference blob = rkv_reference_in(stored->body);
        status = rkv_blob_verify(&check->directory.blobs, blob, NULL, error);
        if (status == RKV_OK && !check->flushing)
            status = rkv_blob_is_kept(txn, blob.id, error);
    }
    if (status == RKV_OK && stored->expiry_ms) {
        struct rkv_expiry_key name;
        rkv_expiry_key(stored->expiry_ms, stored->key, &name);
        MDB_val key = {name.size, name.bytes};
        unlisted = "this key's expiry is not listed";
        status = rkv_txn_move(txn, RKV_DB_EXPIRIES, MDB_SET, &key, NULL, error);
    }
    return status == RKV_NOT_FOUND ? rkv_txn_damaged(txn, stored->key.data, unlisted, error)
                                   : status;
}

static enum rkv_status check_keys(struct rkv_txn *txn, void *context, struct rkv_error *error)
{
    struct check *check = context;
    const struct rkv_tree_state *state = &check->tree.state;
    uint64_t keys = 0;
    uint64_t digest = 0;
    MDB_val key;
    MDB_val data;
    enum rkv_status status = rkv_txn_move(txn, RKV_DB_KEYS, MDB_FIRST, &key, &data, error);
    /* The count ends the walk if a damaged page has made a loop. */
    for (; status == RKV_OK && keys <= state->keys; keys++) {
        struct rkv_stored stored;
        status = rkv_stored_decode(txn, key, data, &stored, error);
        if (status == RKV_OK) {
            txn->near = stored.key;
            digest += rkv_checksum(key.mv_data, key.mv_size, 0);
            status = check_key(check, txn, &stored, error);
        }
        note(check, status, error);
        status = rkv_txn_move(txn, RKV_DB_KEYS, MDB_NEXT, &key, &data, error);
    }
    if (status != RKV_OK && status != RKV_NOT_FOUND)
        return status;
    if (keys == state->keys && (digest == state->digest || check->faults))
        return RKV_OK;
    char what[128];
    rkv_format(what, sizeof what, "the %lu keys found are not the %lu that were stored", keys,
               state->keys);
    return rkv_txn_damaged(txn, NULL, what, error);
}

static void check_log(struct check *check)
{
    struct rkv_error error;
    struct rkv_memtable *memtable = NULL;
    note(check, rkv_replay(&check->directory, &check->tree.state, &memtable, &error), &error);
    for (uint64_t at = 0; memtable && at < memtable->tally.bytes; check->logged_changes++) {
        const struct rkv_logged *record = rkv_memtable_record(memtable, at);
        at += rkv_logged_bytes(record);
        check->flushing = check->flushing || record->kind == RKV_CHANGE_FLUSH;
        if (record->flags & RKV_LOGGED_LONG) {
            struct rkv_reference blob = rkv_reference_in(rkv_logged_value(record));
            note(check, rkv_blob_verify(&check->directory.blobs, blob, NULL, &error), &error);
        }
    }
    rkv_memtable_release(memtable);
}

static enum rkv_status check_all(struct check *check, struct rkv_error *error)
{
    struct rkv_error fault;
    check_log(check);
    for (check->database = 0; check->database < RKV_DB_COUNT; check->database++)
        note(check, rkv_tree_read(&check->tree, check_pages, check, &fault), &fault);
    note(check, rkv_tree_read(&check->tree, check_keys, check, &fault), &fault);
    struct rkv_tree_usage usage;
    if (!check->faults)
        note(check, rkv_tree_measure(&check->tree, &usage, &fault), &fault);
    if (check->faults)
        return rkv_fail(error, RKV_CORRUPT, "%lu %s: %s", check->faults,
                        check->faults == 1 ? "fault" : "faults, of which the first",
                        check->first.text);
    rkv_report(RKV_INFO, "%s is sound: %lu keys, %s of long values, %lu changes in the log",
               check->directory.root.path, check->tree.state.keys,
               rkv_size_text(check->tree.state.blob_bytes).text, check->logged_changes);
    return RKV_OK;
}

enum rkv_status rkv_disk_check(const char *directory, struct rkv_error *error)
{
    struct check *check = calloc(1, sizeof *check);
    if (!check)
        return rkv_fail(error, RKV_NO_RESOURCES, "no memory to check %s", directory);
    enum rkv_status status = rkv_directory_open(&check->directory, directory, false, error);
    if (status == RKV_OK)
        status = rkv_tree_open(&check->tree, &check->directory.root, RKV_TREE_READ, 0, error);
    if (status == RKV_OK)
        status = check_all(check, error);
    rkv_tree_close(&check->tree);
    rkv_directory_close(&check->directory);
    free(check);
    return status;
}
