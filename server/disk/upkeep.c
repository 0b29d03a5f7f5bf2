/* The keeper does ahead of time whatever would make a worker wait.
 *
 * A change is accepted only if the disk space to log it and to fold it is already ours: segments
 * are pre-written, and LMDB's file is allocated past its end. So whatever else fills the disk, what
 * was accepted can be folded, deletes can follow it, and the server can start again. */
#include <errno.h>

#include "common/base/clock.h"
#include "server/disk/state.h"
#include "server/report.h"

#define TICK_MS 10
#define CRAMPED_TICK_MS 50
#define IDLE_TICK_MS 500
#define QUIET_MS 1000     /* with no change for this long, fold */
#define UNFOLDED_MS 15000 /* or when the oldest is this old */
#define REAP_EVERY_MS 1000
#define CHECK_FILES_EVERY_MS 250
#define INDEX_BACKLOG_BYTES (256 * RKV_KIB)
#define SPARE_SEGMENTS 2
#define RESERVE_STEP_MIN (64 * RKV_KIB)

void rkv_keeper_wake(struct rkv_disk *disk)
{
    if (!disk->keeper_wanted)
        rkv_wake_one(&disk->keeper_work);
    disk->keeper_wanted = true;
    disk->keeper_idle = false;
}

/* ---- Room in LMDB's file */

uint64_t rkv_space_owed(const struct rkv_disk *disk)
{
    const struct rkv_table *frozen = disk->frozen;
    uint64_t bytes = disk->active->tree_bytes + (frozen ? frozen->tree_bytes : 0);
    uint64_t items = disk->active->tree_items + (frozen ? frozen->tree_items : 0);
    /* However small, an item can split a page that was full. */
    return bytes + rkv_min(items * disk->tree.page_bytes, disk->usage.used_bytes);
}

/* To take one more put. Beyond the data it counts the reserve that deletes draw on: copies of pages
 * for the transactions before LMDB reuses any, and the list of pages that a flush frees. */
static uint64_t needed_bytes(const struct rkv_disk *disk)
{
    uint64_t data = disk->usage.used_bytes + rkv_space_owed(disk) + RKV_TREE_BYTES_PER_RECORD_MAX;
    return data + 4 * rkv_min(disk->txn_bytes, data) + data / 128 + 256 * RKV_KIB;
}

bool rkv_space_admits_a_put(const struct rkv_disk *disk)
{
    return needed_bytes(disk) <= disk->reserved_bytes;
}

bool rkv_space_admits(struct rkv_disk *disk, uint64_t puts, uint64_t logged_bytes)
{
    if (puts == 1)
        return rkv_space_admits_a_put(disk);
    /* As rkv_space_owed() will count them, if each has an expiry. */
    uint64_t more =
        logged_bytes * 9 / 2 + rkv_min(2 * puts * disk->tree.page_bytes, disk->usage.used_bytes);
    bool admitted = needed_bytes(disk) + more <= disk->reserved_bytes;
    disk->refused_bytes = admitted ? 0 : more;
    return admitted;
}

/* With `margins` times as much to spare as lasts writers until the keeper's next turn. */
static uint64_t wanted_bytes(const struct rkv_disk *disk, uint64_t margins)
{
    uint64_t margin =
        rkv_min(disk->log_bytes_max / 128 + rkv_space_owed(disk) / 4, disk->log_bytes_max / 8);
    uint64_t fresh_end = disk->usage.end_bytes + disk->usage.used_bytes / 256 + 128 * RKV_KIB;
    return rkv_round_up(
        rkv_max(needed_bytes(disk) + disk->refused_bytes + margins * margin, fresh_end),
        RESERVE_STEP_MIN);
}

static int reserve(const struct rkv_disk *disk, uint64_t from, uint64_t bytes)
{
    int code = rkv_file_reserve(disk->tree.fd, from, bytes);
    if (code != EOPNOTSUPP)
        return code;
    /* Space cannot be held on this file system. The next best is to see that it is there. */
    uint64_t file_bytes;
    uint64_t total_bytes = 0;
    uint64_t free_bytes = 0;
    code = rkv_file_size(disk->tree.fd, &file_bytes);
    if (!code)
        code = rkv_folder_space(&disk->directory.root, &total_bytes, &free_bytes);
    return code ? code : from + bytes > file_bytes + free_bytes ? ENOSPC : 0;
}

void rkv_space_extend(struct rkv_disk *disk)
{
    rkv_lock(&disk->space_mutex);
    rkv_lock(&disk->mutex);
    uint64_t reserved = rkv_max(disk->reserved_bytes, disk->usage.end_bytes);
    uint64_t wanted = reserved < wanted_bytes(disk, 1) ? wanted_bytes(disk, 2) : reserved;
    rkv_unlock(&disk->mutex);

    int code = 0;
    for (uint64_t step = wanted - reserved; reserved < wanted;) {
        step = rkv_min(step, wanted - reserved);
        code = reserve(disk, reserved, step);
        if (!code)
            reserved += step;
        else if (step <= RESERVE_STEP_MIN)
            break;
        else
            step = rkv_round_up(step / 2, RESERVE_STEP_MIN);
    }

    rkv_lock(&disk->mutex);
    disk->reserved_bytes = reserved;
    disk->cramped = code != 0;
    bool was_full = disk->reported_full;
    if (rkv_space_admits_a_put(disk))
        disk->reported_full = false;
    else if (code && !rkv_space_owed(disk))
        disk->reported_full = true;
    bool is_full = disk->reported_full;
    rkv_unlock(&disk->mutex);
    rkv_unlock(&disk->space_mutex);

    if (is_full && !was_full) {
        struct rkv_error why;
        rkv_file_fail(&why, code, "extend", &disk->directory.root, RKV_TREE_FILE);
        rkv_report(RKV_WARNING, "%s; puts are refused until there is room", why.text);
    } else if (was_full && !is_full) {
        rkv_report(RKV_INFO, "the disk has room again");
    }
}

/* For the thread that folds, between transactions: only it knows where LMDB's pages end. */
void rkv_space_trim(struct rkv_disk *disk)
{
    rkv_lock(&disk->space_mutex);
    rkv_lock(&disk->mutex);
    uint64_t kept = wanted_bytes(disk, 2);
    bool due = !disk->active->used && disk->reserved_bytes > kept;
    rkv_unlock(&disk->mutex);
    struct rkv_tree_usage usage;
    uint64_t file_bytes;
    due = due && rkv_tree_measure(&disk->tree, &usage, NULL) == RKV_OK && usage.end_bytes <= kept &&
          rkv_file_size(disk->tree.fd, &file_bytes) == 0 && file_bytes > kept;

    rkv_lock(&disk->mutex);
    due = due && !disk->active->used;
    if (due)
        disk->reserved_bytes = kept;
    rkv_unlock(&disk->mutex);
    if (due)
        (void)rkv_file_truncate(disk->tree.fd, kept); /* if it fails, the file is merely larger */
    rkv_unlock(&disk->space_mutex);
}

/* ---- The rest of a turn */

/* Returns whether it did. */
static bool grow_log(struct rkv_disk *disk)
{
    uint32_t slot;
    rkv_lock(&disk->mutex);
    uint64_t waiting = disk->appended - disk->pump.cut + disk->unlogged_bytes;
    uint64_t spare = (uint64_t)SPARE_SEGMENTS * disk->log.segment_bytes;
    bool due =
        disk->log.free_bytes < waiting + spare - spare / 4 && rkv_log_vacancy(&disk->log, &slot);
    uint64_t log_bytes = disk->log.file_bytes;
    rkv_unlock(&disk->mutex);
    if (!due)
        return false;

    /* A segment is never given back, so the last of the disk is left for data. */
    uint64_t total_bytes;
    uint64_t free_bytes;
    struct rkv_segment segment;
    bool grown = (rkv_folder_space(&disk->directory.log, &total_bytes, &free_bytes) != 0 ||
                  !total_bytes || free_bytes > 2 * log_bytes) &&
                 rkv_log_prepare(&disk->log, slot, &segment, NULL) == RKV_OK;
    rkv_lock(&disk->mutex);
    if (grown)
        rkv_log_add(&disk->log, slot, segment);
    else if (disk->log.free_bytes < disk->log.file_bytes / 2 && disk->active->used)
        rkv_checkpoint_request(disk);
    disk->log_cramped = !grown;
    rkv_unlock(&disk->mutex);
    return grown;
}

/* So that no get has much to sort before it can look. */
static void index_backlog(struct rkv_disk *disk)
{
    rkv_lock(&disk->index_mutex);
    struct rkv_table *table = disk->active;
    uint64_t visible = disk->visible;
    /* Whoever needs the index tries again, and reports a failure. */
    if (visible > table->start + table->indexed + INDEX_BACKLOG_BYTES)
        (void)rkv_table_index(table, visible - table->start, NULL);
    rkv_unlock(&disk->index_mutex);
}

struct watch {
    uint64_t appended, changed_ms; /* when it last moved */
    uint64_t start, filling_ms;    /* since when the active table has held something */
    uint64_t reaped_ms, checked_ms, witnessed, cut;
};

static bool checkpoint_is_due(const struct rkv_disk *disk, struct watch *watch)
{
    const struct rkv_table *table = disk->active;
    uint64_t now_ms = rkv_now_ns() / RKV_NS_PER_MS;
    if (watch->appended != disk->appended)
        watch->changed_ms = now_ms;
    if (watch->start != table->start || watch->appended == table->start)
        watch->filling_ms = now_ms;
    watch->appended = disk->appended;
    watch->start = table->start;
    if (disk->frozen || disk->failed)
        return false;
    if (rkv_active_fill(disk) >= disk->table_bytes_max / 8 * 7)
        return true;
    /* Overwritten blobs keep their space until a checkpoint. */
    if (table->used)
        return now_ms - watch->changed_ms >= QUIET_MS ||
               now_ms - watch->filling_ms >= UNFOLDED_MS ||
               table->blob_bytes >= 2 * disk->log_bytes_max || (disk->cramped && table->removals);
    if (now_ms - watch->reaped_ms < REAP_EVERY_MS ||
        disk->usage.next_expiry_ms > rkv_horizon_now(disk))
        return false;
    watch->reaped_ms = now_ms;
    return true;
}

void *rkv_keeper_run(void *argument)
{
    struct rkv_disk *disk = argument;
    struct watch watch = {0};
    rkv_lock(&disk->mutex);
    while (!disk->stopping) {
        disk->keeper_wanted = disk->keeper_idle = false;
        if (checkpoint_is_due(disk, &watch))
            rkv_checkpoint_request(disk);
        uint64_t durable = disk->durable;
        uint32_t slot = disk->durable_slot;
        /* A worker may have gone to sleep while a group lingered. */
        bool stranded = disk->sync && !disk->pump.writing && disk->appended != disk->pump.cut &&
                        watch.cut == disk->pump.cut;
        watch.cut = disk->pump.cut;
        rkv_unlock(&disk->mutex);

        if (stranded)
            rkv_disk_signal(disk);
        if (durable != watch.witnessed)
            rkv_log_witness(&disk->log, durable, slot);
        watch.witnessed = durable;
        uint64_t now_ms = rkv_now_ns() / RKV_NS_PER_MS;
        if (now_ms - watch.checked_ms >= CHECK_FILES_EVERY_MS && !disk->failed) {
            watch.checked_ms = now_ms;
            rkv_missing_check_all(disk);
        }
        bool grew = false;
        if (!disk->failed) {
            rkv_space_extend(disk);
            grew = grow_log(disk);
        }
        index_backlog(disk);

        rkv_lock(&disk->mutex);
        if (grew || disk->keeper_wanted || disk->stopping)
            continue;
        disk->keeper_idle = disk->failed || (!disk->active->used && !disk->frozen);
        rkv_wait_ms(&disk->keeper_work, &disk->mutex,
                    !disk->keeper_idle ? TICK_MS
                    : disk->cramped    ? CRAMPED_TICK_MS
                                       : IDLE_TICK_MS);
    }
    rkv_unlock(&disk->mutex);
    return NULL;
}
