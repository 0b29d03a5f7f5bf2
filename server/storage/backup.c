/* Online backup: a snapshot taken between two checkpoints, verified and copied to a new directory.
 * Writers go on meanwhile. Their cost is that LMDB cannot reuse the snapshot's pages.
 *
 * A member of a cluster leaves out the keys of slots that its shard does not own: a move has yet to
 * delete them, or to finish copying them, and their owner may have changed them since. */
#include "server/storage/backup.h"

#include <errno.h>
#include <unistd.h>

#include "common/base/clock.h"
#include "common/base/text.h"
#include "common/cluster/slot.h"
#include "server/runtime/report.h"
#include "server/runtime/thread.h"
#include "server/storage/blob.h"
#include "server/storage/checkpointer.h"
#include "server/storage/space.h"
#include "server/storage/stored.h"

#define BATCH_BYTES (4 * RKV_MIB)
#define SPARE_MAP_BYTES (64 * RKV_GIB)

struct rkv_backup {
    struct rkv_disk *disk;
    char parent[RKV_PATH_BYTES]; /* absolute */
    _Atomic bool stopping;
    _Atomic uint64_t bytes;

    /* Of the one that is running. */
    char name[64];
    bool slots[RKV_SLOTS]; /* whose keys it holds */
    struct rkv_disk_job checkpoint;
    struct rkv_thread thread;
    struct rkv_txn snapshot;
    struct rkv_tree_state tree_state; /* the snapshot's */
    uint64_t tree_bytes;

    pthread_mutex_t mutex; /* guards the report */
    struct rkv_backup_report report;
};

/* The ids of values that are stored apart from their keys. */
struct id_set {
    uint64_t *ids;
    size_t count, capacity;
};

struct backup_copy {
    struct rkv_backup *backup;
    struct rkv_directory directory;
    struct rkv_tree tree;
    struct rkv_tree_state state;
    struct rkv_txn *target;
    enum rkv_database database;
    MDB_cursor_op move;
    bool exhausted;
    uint64_t keys, digest;                       /* of those copied */
    struct id_set omitted_pieces, omitted_blobs; /* sorted once the keys are done */
    char buffer[RKV_INLINE_BYTES_MAX];
};

static enum rkv_status may_go_on(const struct rkv_backup *backup, struct rkv_error *error)
{
    if (backup->stopping)
        return rkv_fail(error, RKV_CANCELLED, "the server is stopping");
    if (backup->disk->tree.crowded)
        return rkv_fail(error, RKV_FULL,
                        "writes needed the space that its snapshot was holding; make room, or try "
                        "again when there are fewer");
    return RKV_OK;
}

static int compare_ids(const void *left, const void *right)
{
    uint64_t a = *(const uint64_t *)left, b = *(const uint64_t *)right;
    return (a > b) - (a < b);
}

static enum rkv_status add_id(struct id_set *set, uint64_t id, struct rkv_error *error)
{
    if (set->count == set->capacity) {
        size_t capacity = 2 * set->capacity + 64;
        uint64_t *larger = reallocarray(set->ids, capacity, sizeof *larger);
        if (!larger)
            return rkv_fail(error, RKV_NO_RESOURCES, "no memory for the values to leave out");
        set->ids = larger;
        set->capacity = capacity;
    }
    set->ids[set->count++] = id;
    return RKV_OK;
}

static void sort_ids(struct id_set *set)
{
    if (set->count)
        qsort(set->ids, set->count, sizeof *set->ids, compare_ids);
}

static bool has_id(const struct id_set *set, uint64_t id)
{
    return set->count && bsearch(&id, set->ids, set->count, sizeof id, compare_ids);
}

/* Whether the backup holds this item of the database that is being copied. */
static bool is_kept(const struct backup_copy *copy, MDB_val key)
{
    if (copy->database == RKV_DB_PIECES)
        return !has_id(&copy->omitted_pieces, rkv_leading_number(key));
    if (copy->database == RKV_DB_BLOBS)
        return !has_id(&copy->omitted_blobs, rkv_leading_number(key));
    size_t skip = copy->database == RKV_DB_EXPIRIES ? sizeof(uint64_t) : 0;
    if (!copy->backup->disk->options.sharing.backup_slots || key.mv_size <= skip)
        return true;
    struct rkv_bytes name = {(const char *)key.mv_data + skip, key.mv_size - skip};
    return copy->backup->slots[rkv_slot_of(name)];
}

static enum rkv_status omit_key(struct backup_copy *copy, const struct rkv_stored *stored,
                                struct rkv_error *error)
{
    copy->state.keys--;
    copy->state.digest -= rkv_checksum(stored->key.data, stored->key.size, 0);
    if (!stored->elsewhere)
        return RKV_OK;
    struct rkv_reference value = rkv_reference_in(stored->body);
    if (value.bytes <= RKV_INLINE_BYTES_MAX)
        return add_id(&copy->omitted_pieces, value.id, error);
    copy->state.blob_bytes -= value.bytes;
    return add_id(&copy->omitted_blobs, value.id, error);
}

static enum rkv_status verify_key(struct backup_copy *copy, struct rkv_txn *source, MDB_val key,
                                  MDB_val data, bool kept, struct rkv_error *error)
{
    struct rkv_stored stored;
    struct rkv_bytes value;
    enum rkv_status status = rkv_stored_decode(source, key, data, &stored, error);
    if (status != RKV_OK)
        return status;
    if (!kept)
        return omit_key(copy, &stored, error);
    copy->keys++;
    copy->digest += rkv_checksum(key.mv_data, key.mv_size, 0);
    if (rkv_stored_value_bytes(&stored) <= RKV_INLINE_BYTES_MAX)
        return rkv_stored_value(source, &stored, copy->buffer, &value, error);
    return RKV_OK;
}

static enum rkv_status copy_items(struct rkv_txn *source, void *context, struct rkv_error *error)
{
    struct backup_copy *copy = context;
    enum rkv_status status = may_go_on(copy->backup, error);
    for (uint64_t bytes = 0; bytes < BATCH_BYTES && status == RKV_OK; copy->move = MDB_NEXT) {
        MDB_val key;
        MDB_val data;
        status = rkv_txn_move(source, copy->database, copy->move, &key, &data, error);
        bool kept = status == RKV_OK && is_kept(copy, key);
        if (status == RKV_OK && copy->database == RKV_DB_KEYS)
            status = verify_key(copy, source, key, data, kept, error);
        if (status != RKV_OK)
            break;
        bytes += key.mv_size + data.mv_size;
        copy->backup->bytes += key.mv_size + data.mv_size;
        if (kept)
            status = rkv_txn_put(copy->target, copy->database, &key, &data, MDB_APPEND, error);
    }
    copy->exhausted = status == RKV_NOT_FOUND;
    return copy->exhausted ? RKV_OK : status;
}

static enum rkv_status copy_batch(struct rkv_txn *target, void *context, struct rkv_error *error)
{
    struct backup_copy *copy = context;
    copy->target = target;
    return rkv_txn_run(&copy->backup->snapshot, copy_items, copy, error);
}

static enum rkv_status copy_tree(struct backup_copy *copy, struct rkv_error *error)
{
    static const enum rkv_database databases[] = {RKV_DB_KEYS, RKV_DB_PIECES, RKV_DB_EXPIRIES,
                                                  RKV_DB_BLOBS};
    struct rkv_backup *backup = copy->backup;
    /* Packed, the copy is no larger than the original, so this map never has to grow. */
    enum rkv_status status = rkv_tree_open(&copy->tree, &copy->directory.root, RKV_TREE_CREATE,
                                           2 * backup->tree_bytes + 64 * RKV_MIB, error);
    copy->state = backup->tree_state;
    copy->state.clean = 1;
    for (size_t i = 0; i < RKV_COUNT(databases); i++) {
        copy->database = databases[i];
        copy->move = MDB_FIRST;
        for (copy->exhausted = false; status == RKV_OK && !copy->exhausted;)
            status = rkv_tree_write(&copy->tree, copy_batch, copy, &copy->state, error);
        if (copy->database == RKV_DB_KEYS) {
            sort_ids(&copy->omitted_pieces);
            sort_ids(&copy->omitted_blobs);
        }
    }
    free(copy->omitted_pieces.ids);
    free(copy->omitted_blobs.ids);
    if (status == RKV_OK && (copy->keys != copy->state.keys || copy->digest != copy->state.digest))
        status = rkv_txn_damaged(&backup->snapshot, NULL, "keys have been lost", error);
    return status;
}

/* Goes by the copy's own list, so that the snapshot can end first. */
static enum rkv_status copy_blobs(struct rkv_txn *txn, void *context, struct rkv_error *error)
{
    struct backup_copy *copy = context;
    uint64_t listed_bytes = 0;
    MDB_val key;
    MDB_val data;
    enum rkv_status status = rkv_txn_move(txn, RKV_DB_BLOBS, MDB_FIRST, &key, &data, error);
    while (status == RKV_OK) {
        struct rkv_reference blob = {.id = rkv_leading_number(key)};
        memcpy(&blob.bytes, data.mv_data, rkv_min(data.mv_size, sizeof blob.bytes));
        if (copy->backup->stopping)
            return may_go_on(copy->backup, error);
        status = rkv_blob_verify(&copy->backup->disk->directory.blobs, blob, &copy->directory.blobs,
                                 error);
        listed_bytes += blob.bytes;
        copy->backup->bytes += blob.bytes;
        if (status == RKV_OK)
            status = rkv_txn_move(txn, RKV_DB_BLOBS, MDB_NEXT, &key, &data, error);
    }
    if (status != RKV_NOT_FOUND)
        return status;
    if (listed_bytes != copy->state.blob_bytes)
        return rkv_fail(error, RKV_CORRUPT,
                        "the list of long values is damaged; run kvserver --check");
    int code = rkv_folder_sync(&copy->directory.blobs);
    return code ? rkv_file_fail(error, code, "sync", &copy->directory.blobs, "") : RKV_OK;
}

static enum rkv_status fill(struct rkv_backup *backup, const char *path, struct rkv_error *error)
{
    struct backup_copy copy = {.backup = backup};
    enum rkv_status status = rkv_directory_open(&copy.directory, path, true, error);
    if (status == RKV_OK)
        status = copy_tree(&copy, error);
    rkv_txn_end(&backup->snapshot);
    if (status == RKV_OK)
        status = rkv_tree_read(&copy.tree, copy_blobs, &copy, error);
    if (status == RKV_OK)
        status = rkv_directory_finish(&copy.directory, error);
    rkv_tree_close(&copy.tree);
    rkv_directory_close(&copy.directory);
    return status;
}

static enum rkv_status make_backup(struct rkv_backup *backup, struct rkv_error *error)
{
    struct rkv_folder parent;
    enum rkv_status status = rkv_folder_open(&parent, backup->parent, true, error);
    if (status != RKV_OK)
        return status;
    char partial[sizeof backup->name + 16];
    char path[RKV_PATH_BYTES];
    rkv_format(partial, sizeof partial, "%s.partial", backup->name);
    rkv_format(path, sizeof path, "%s/%s", parent.path, partial);
    status = fill(backup, path, error);
    if (status == RKV_OK) {
        int code = rkv_file_rename(&parent, partial, backup->name);
        if (!code)
            code = rkv_folder_sync(&parent);
        if (code)
            status = rkv_file_fail(error, code, "create", &parent, backup->name);
    }
    if (status != RKV_OK)
        (void)rkv_file_remove(&parent, partial); /* its name marks a leftover as useless */
    rkv_folder_close(&parent);
    return status;
}

static void end_backup(struct rkv_backup *backup, enum rkv_status status, const char *cause)
{
    struct rkv_backup_report *report = &backup->report;
    rkv_txn_end(&backup->snapshot);
    rkv_checkpointer_keep_blobs(backup->disk->checkpointer, false);
    if (status == RKV_OK)
        rkv_report(RKV_INFO, "backup %s is complete", report->path);
    else
        rkv_report(RKV_ERROR, "backup %s failed: %s", report->path, cause);
    rkv_lock(&backup->mutex);
    report->state = status == RKV_OK ? RKV_BACKUP_DONE : RKV_BACKUP_FAILED;
    if (status == RKV_OK)
        report->bytes_total = backup->bytes;
    else
        rkv_fail(&report->error, status, "%s", cause);
    rkv_unlock(&backup->mutex);
}

static void *run(void *argument)
{
    struct rkv_error error;
    end_backup(argument, make_backup(argument, &error), error.text);
    return NULL;
}

/* The snapshot's moment lies between the request and now, so the slots must be this server's at
 * both. */
static enum rkv_status confirm_slots(const struct rkv_backup *backup, struct rkv_error *error)
{
    const struct rkv_disk_sharing *sharing = &backup->disk->options.sharing;
    bool slots[RKV_SLOTS];
    enum rkv_status status = sharing->backup_slots(sharing->context, slots, error);
    if (status != RKV_OK)
        return status;
    if (!backup->disk->tree.state.version)
        return rkv_fail(error, RKV_UNAVAILABLE, "this server has no whole copy of its shard yet");
    for (unsigned slot = 0; slot < RKV_SLOTS; slot++)
        if (backup->slots[slot] && !slots[slot])
            return rkv_fail(error, RKV_UNAVAILABLE,
                            "slots moved to another shard just as it began; back up again");
    return RKV_OK;
}

static enum rkv_status take_snapshot(struct rkv_backup *backup, struct rkv_error *error)
{
    struct rkv_disk *disk = backup->disk;
    struct rkv_tree_usage usage = rkv_space_state(disk->space).usage;
    /* The map cannot grow under a snapshot, so it grows now. If there is no address space for that,
     * the backup still runs, and gives way should the map fill. */
    (void)rkv_tree_grow(&disk->tree, 4 * usage.end_bytes + SPARE_MAP_BYTES, NULL);
    enum rkv_status status = rkv_txn_begin(&disk->tree, &backup->snapshot, error);
    if (status != RKV_OK)
        return status;
    rkv_txn_make_long(&backup->snapshot);
    rkv_checkpointer_keep_blobs(disk->checkpointer, true);
    backup->tree_state = disk->tree.state;
    backup->tree_bytes = usage.used_bytes;
    rkv_lock(&backup->mutex);
    backup->report.bytes_total = usage.used_bytes + usage.blob_bytes;
    rkv_unlock(&backup->mutex);
    return RKV_OK;
}

/* On the checkpointer's thread, between the checkpoint that the backup asked for and the next. */
static void launch(struct rkv_disk_job *job, enum rkv_status status, const char *cause)
{
    struct rkv_backup *backup = RKV_CONTAINER(job, struct rkv_backup, checkpoint);
    struct rkv_error error;
    rkv_fail(&error, status, "%s", cause);
    rkv_thread_join(&backup->thread);
    if (status == RKV_OK && backup->disk->options.sharing.backup_slots)
        status = confirm_slots(backup, &error);
    if (status == RKV_OK)
        status = take_snapshot(backup, &error);
    if (status == RKV_OK)
        status = rkv_thread_start(&backup->thread, "rkv-backup", run, backup, &error);
    if (status != RKV_OK)
        end_backup(backup, status, error.text);
}

enum rkv_status rkv_disk_backup(struct rkv_disk *disk, char path[RKV_PATH_BYTES],
                                struct rkv_error *error)
{
    const struct rkv_disk_sharing *sharing = &disk->options.sharing;
    struct rkv_backup *backup = disk->backup;
    struct rkv_backup_report *report = &backup->report;
    bool slots[RKV_SLOTS] = {0};
    enum rkv_status status =
        sharing->backup_slots ? sharing->backup_slots(sharing->context, slots, error) : RKV_OK;
    if (status != RKV_OK)
        return status;
    struct rkv_tree_usage usage = rkv_space_state(disk->space).usage;
    rkv_lock(&backup->mutex);
    if (report->state == RKV_BACKUP_RUNNING) {
        status = rkv_fail(error, RKV_BUSY, "the backup %s is still running", report->path);
    } else {
        struct timespec now = rkv_timespec(rkv_clock_ns(CLOCK_REALTIME));
        struct tm parts;
        char stamp[32];
        if (!gmtime_r(&now.tv_sec, &parts) ||
            !strftime(stamp, sizeof stamp, "%Y%m%dT%H%M%S", &parts))
            stamp[0] = '\0';
        rkv_format(backup->name, sizeof backup->name, "%s.%06ldZ", stamp, now.tv_nsec / 1000);
        rkv_format(report->path, RKV_PATH_BYTES, "%s/%s", backup->parent, backup->name);
        memcpy(path, report->path, RKV_PATH_BYTES);
        memcpy(backup->slots, slots, sizeof slots);
        report->state = RKV_BACKUP_RUNNING;
        report->bytes_total = usage.used_bytes + usage.blob_bytes;
        backup->bytes = 0;
        rkv_checkpointer_request(disk->checkpointer, &backup->checkpoint);
    }
    rkv_unlock(&backup->mutex);
    return status;
}

struct rkv_backup_report rkv_backup_report(struct rkv_backup *backup)
{
    rkv_lock(&backup->mutex);
    struct rkv_backup_report report = backup->report;
    report.bytes = backup->bytes;
    rkv_unlock(&backup->mutex);
    return report;
}

enum rkv_status rkv_backup_open(struct rkv_disk *disk, struct rkv_error *error)
{
    struct rkv_backup *backup = disk->backup = rkv_part_allocate(sizeof *backup, error);
    if (!backup)
        return RKV_NO_RESOURCES;
    backup->disk = disk;
    backup->checkpoint.done = launch;
    rkv_mutex_init(&backup->mutex);
    /* Absolute, since the path is given to clients. */
    const char *parent = disk->options.backup_directory ? disk->options.backup_directory : "";
    char here[RKV_PATH_BYTES] = "";
    if (*parent && *parent != '/' && !getcwd(here, sizeof here))
        return rkv_fail_errno(error, RKV_IO, errno, "find the current directory");
    rkv_format(backup->parent, sizeof backup->parent, "%s%s%s", here, *here ? "/" : "", parent);
    return RKV_OK;
}

void rkv_backup_close(struct rkv_backup *backup)
{
    if (!backup)
        return;
    backup->stopping = true;
    rkv_thread_join(&backup->thread);
    free(backup);
}
