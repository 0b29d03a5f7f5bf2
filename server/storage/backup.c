/* Online backup: a snapshot taken between two checkpoints, verified and copied to a new directory.
 * Writers go on meanwhile. Their cost is that the snapshot's pages and segments cannot be reused.
 *
 * A member of a cluster leaves out the keys of slots that its shard does not own: a move has yet to
 * delete them, or to finish copying them, and their owner may have changed them since. */
#include "server/storage/backup.h"

#include <errno.h>
#include <unistd.h>

#include "common/base/clock.h"
#include "common/base/text.h"
#include "common/cluster/slot.h"
#include "common/format/namespace.h"
#include "server/runtime/report.h"
#include "server/runtime/thread.h"
#include "server/storage/builder.h"
#include "server/storage/checkpointer.h"
#include "server/storage/scan.h"
#include "server/storage/space.h"

#define SPARE_MAP_BYTES (64 * RKV_GIB)

struct rkv_backup {
    struct rkv_disk *disk;
    char parent[RKV_PATH_BYTES]; /* absolute */
    _Atomic bool stopping;
    _Atomic uint64_t bytes, damaged_keys;

    /* Of the one that is running. */
    char name[64];
    bool slots[RKV_SLOTS]; /* whose keys it holds */
    struct rkv_disk_job checkpoint;
    struct rkv_thread thread;
    struct rkv_disk_snapshot snapshot; /* of the index alone */
    uint64_t keys, boot, version;      /* the snapshot's */

    pthread_mutex_t mutex; /* guards the report */
    struct rkv_backup_report report;
};

struct backup_copy {
    struct rkv_disk_job scan;
    struct rkv_backup *backup;
    struct rkv_directory directory;
    struct rkv_builder *builder;
    struct rkv_scanner scanner;
    struct rkv_range_reader reader, long_reader;
    uint64_t keys;
    enum rkv_status status;
    struct rkv_error *error;
};

static enum rkv_status may_go_on(const struct rkv_backup *backup, struct rkv_error *error)
{
    const struct rkv_store *store = &backup->disk->store;
    if (backup->stopping)
        return rkv_fail(error, RKV_CANCELLED, "the server is stopping");
    for (unsigned i = 0; i < store->manifest.trees; i++)
        if (store->trees[i].crowded)
            return rkv_fail(error, RKV_FULL,
                            "writes needed the space that its snapshot was holding; make room, or "
                            "try again when there are fewer");
    return RKV_OK;
}

static enum rkv_status read_long(void *context, const struct rkv_disk_item *item, uint64_t offset,
                                 struct rkv_buffer into, struct rkv_error *error)
{
    struct backup_copy *copy = context;
    struct rkv_disk_snapshot *snapshot = &copy->backup->snapshot;
    struct rkv_resolved value = {.stored.reference = item->reference};
    struct rkv_piece_source pieces = rkv_disk_snapshot_pieces(snapshot, item->key);
    enum rkv_status status = may_go_on(copy->backup, error);
    return status != RKV_OK
               ? status
               : rkv_resolved_read(&copy->long_reader, snapshot->store->segments, &snapshot->view,
                                   &value, &pieces, offset, into, error);
}

/* A value that is damaged already is no reason to have no backup of the others. It is marked so in
 * the copy, where a miss would pass for the truth. */
static bool copy_item(struct rkv_disk_job *job, const struct rkv_disk_item *item)
{
    struct backup_copy *copy = RKV_CONTAINER(job, struct backup_copy, scan);
    struct rkv_backup *backup = copy->backup;
    copy->keys++;
    backup->bytes += rkv_disk_charge(item->key.size, item->value_bytes, item->expiry_ms);
    copy->status = may_go_on(backup, copy->error);
    if (copy->status != RKV_OK ||
        (backup->disk->options.sharing.backup_slots && !backup->slots[rkv_slot_of(item->key)] &&
         !rkv_is_catalog_key(item->key)))
        return copy->status == RKV_OK;
    bool damaged;
    copy->status = rkv_builder_add(copy->builder, item, read_long, copy, &damaged, copy->error);
    if (copy->status == RKV_OK && damaged) {
        backup->damaged_keys++;
        rkv_report(RKV_WARNING, "backup: %s", copy->error->text);
        rkv_disk_tell_of_damage(backup->disk, item->key, NULL, copy->error->text);
    }
    return copy->status == RKV_OK;
}

static enum rkv_status copy_keys(struct backup_copy *copy, struct rkv_error *error)
{
    struct rkv_backup *backup = copy->backup;
    bool try_io_uring = backup->disk->options.try_io_uring;
    copy->scan =
        (struct rkv_disk_job){.with_values = true, .with_expired = true, .visit = copy_item};
    enum rkv_status status = rkv_range_reader_open(&copy->reader, try_io_uring, error);
    if (status == RKV_OK)
        status = rkv_range_reader_open(&copy->long_reader, try_io_uring, error);
    if (status == RKV_OK)
        status =
            rkv_scan_snapshot(&copy->scanner, &copy->reader, &backup->snapshot, &copy->scan, error);
    rkv_range_reader_close(&copy->reader);
    rkv_range_reader_close(&copy->long_reader);
    if (status == RKV_OK && copy->status == RKV_OK && copy->keys != backup->keys)
        return rkv_fail(error, RKV_CORRUPT, "%s is damaged: keys have been lost" RKV_SALVAGE,
                        backup->disk->directory.index.path);
    return status == RKV_OK ? copy->status : status;
}

static enum rkv_status fill(struct rkv_backup *backup, const char *path, struct rkv_error *error)
{
    struct rkv_disk *disk = backup->disk;
    struct backup_copy *copy = calloc(1, sizeof *copy);
    if (!copy)
        return rkv_fail(error, RKV_NO_RESOURCES, "no memory for a backup");
    copy->backup = backup;
    copy->error = error;
    struct rkv_build_plan plan = {.trees = disk->store.manifest.trees,
                                  .log_bytes = disk->working_bytes,
                                  .try_io_uring = disk->options.try_io_uring,
                                  .boot = backup->boot,
                                  .version = backup->version};
    enum rkv_status status = rkv_directory_open(&copy->directory, path, NULL, true, error);
    if (status == RKV_OK)
        status = rkv_builder_open(&copy->directory, plan, &copy->builder, error);
    if (status == RKV_OK)
        status = copy_keys(copy, error);
    rkv_disk_snapshot_release(&backup->snapshot);
    if (status == RKV_OK)
        status = rkv_builder_finish(copy->builder, error);
    rkv_builder_close(copy->builder);
    rkv_directory_close(&copy->directory);
    free(copy);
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
    rkv_disk_snapshot_release(&backup->snapshot);
    rkv_segment_set_keep_all(backup->disk->store.segments, false);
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
    if (!backup->disk->store.manifest.version)
        return rkv_fail(error, RKV_UNAVAILABLE, "this server has no whole copy of its shard yet");
    for (unsigned slot = 0; slot < RKV_SLOTS; slot++)
        if (backup->slots[slot] && !slots[slot])
            return rkv_fail(error, RKV_UNAVAILABLE,
                            "slots moved to another shard just as it began; back up again");
    return RKV_OK;
}

static enum rkv_status take_snapshot(struct rkv_backup *backup, struct rkv_error *error)
{
    struct rkv_store *store = &backup->disk->store;
    struct rkv_space_state space = rkv_space_state(backup->disk->space);
    /* A map cannot grow under a snapshot, so it grows now. If there is no address space for that,
     * the backup still runs, and gives way should the map fill. */
    for (unsigned i = 0; i < store->manifest.trees; i++)
        (void)rkv_tree_grow(&store->trees[i], 4 * space.trees[i].end_bytes + SPARE_MAP_BYTES, NULL);
    rkv_segment_set_keep_all(store->segments, true);
    enum rkv_status status =
        rkv_disk_snapshot_of_index(store, RKV_ALL_TREES, &backup->snapshot, error);
    if (status != RKV_OK)
        return status;
    for (unsigned i = 0; i < store->manifest.trees; i++)
        rkv_txn_make_long(&backup->snapshot.txns[i]);
    backup->keys = space.usage.keys;
    backup->boot = store->manifest.boot;
    backup->version = store->manifest.version;
    rkv_lock(&backup->mutex);
    backup->report.bytes_total = space.usage.charge;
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
        report->bytes_total = usage.charge;
        backup->bytes = backup->damaged_keys = 0;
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
    report.damaged_keys = backup->damaged_keys;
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
