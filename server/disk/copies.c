#include "server/disk/copies.h"

#include <sched.h>
#include <stdlib.h>

#include "server/disk/state.h"

_Static_assert(RKV_BACKLOG_BYTES_MIN >= 2 * RKV_UNSYNCED_BYTES_MAX, "too small a backlog");

struct rkv_positions rkv_disk_positions(struct rkv_disk *disk)
{
    rkv_lock(&disk->mutex);
    struct rkv_positions positions = {disk->appended, disk->synced, disk->visible, disk->version};
    rkv_unlock(&disk->mutex);
    return positions;
}

uint64_t rkv_disk_set_gate(struct rkv_disk *disk, uint64_t position)
{
    rkv_lock(&disk->mutex);
    disk->gate = position;
    uint64_t committed = disk->visible;
    rkv_unlock(&disk->mutex);
    return committed;
}

void rkv_disk_abandon(struct rkv_disk *disk, const char *cause)
{
    while (atomic_exchange(&disk->pump.busy, true))
        sched_yield();
    rkv_tickets_abandon(disk, cause);
    disk->pump.busy = false;
    rkv_disk_signal(disk);
}

void rkv_disk_unconfirm(struct rkv_disk *disk, const char *cause)
{
    rkv_lock(&disk->mutex);
    for (struct rkv_list *node = disk->tickets.next; node != &disk->tickets; node = node->next)
        RKV_CONTAINER(node, struct rkv_ticket, node)->unconfirmed = cause;
    rkv_unlock(&disk->mutex);
}

void rkv_disk_raise_versions(struct rkv_disk *disk, uint64_t first)
{
    rkv_lock(&disk->mutex);
    disk->version_floor = rkv_max(disk->version_floor, first);
    rkv_unlock(&disk->mutex);
}

void rkv_disk_allow_reaping(struct rkv_disk *disk, uint64_t until_ms)
{
    rkv_lock(&disk->mutex);
    disk->horizon_max_ms = rkv_max(disk->horizon_max_ms, until_ms);
    rkv_unlock(&disk->mutex);
}

void rkv_disk_forbid_reaping(struct rkv_disk *disk)
{
    rkv_lock(&disk->mutex);
    disk->horizon_ms = disk->horizon_max_ms = 0;
    rkv_unlock(&disk->mutex);
}

enum rkv_status rkv_disk_append_own(struct rkv_disk *disk, const struct rkv_change *changes,
                                    size_t count, uint64_t *end, struct rkv_error *error)
{
    return rkv_append(disk, changes, count, NULL, end, error);
}

uint64_t rkv_disk_transaction_bytes_max(const struct rkv_disk *disk)
{
    return disk->append_bytes_max;
}

bool rkv_disk_find_version(struct rkv_disk *disk, uint64_t version, uint64_t *position)
{
    const struct rkv_backlog *backlog = &disk->backlog;
    rkv_lock(&disk->mutex);
    bool is_last = version == disk->version;
    uint64_t found = is_last ? version : backlog->oldest_version;
    *position = is_last ? backlog->end : backlog->oldest;
    while (found < version && *position < backlog->end)
        *position = rkv_backlog_skip(backlog, *position, &found);
    rkv_unlock(&disk->mutex);
    return version && found == version;
}

static enum rkv_status cut_locked(struct rkv_disk *disk, struct rkv_cut *cut,
                                  struct rkv_error *error)
{
    const struct rkv_backlog *backlog = &disk->backlog;
    if (cut->from < backlog->oldest)
        return rkv_fail(error, RKV_NOT_FOUND,
                        "writes have outrun the copy; a larger --backlog-size would help");
    uint64_t until = rkv_max(rkv_min(cut->until, backlog->end), cut->from);
    cut->version = cut->reap_until_ms = 0;
    if (until == backlog->end && until - cut->from <= cut->bytes_wanted) {
        cut->end = until;
        cut->version = disk->version;
        cut->reap_until_ms = disk->horizon_max_ms;
    } else {
        for (cut->end = cut->from; cut->end < until && cut->end - cut->from < cut->bytes_wanted;)
            cut->end = rkv_backlog_skip(backlog, cut->end, &cut->version);
    }
    cut->memory = malloc(cut->room_before + (cut->end - cut->from));
    if (!cut->memory)
        return rkv_fail(error, RKV_NO_RESOURCES, "the server is out of memory");
    rkv_backlog_copy(backlog, cut->from, cut->memory + cut->room_before, cut->end - cut->from);
    return RKV_OK;
}

enum rkv_status rkv_disk_cut(struct rkv_disk *disk, struct rkv_cut *cut, struct rkv_error *error)
{
    rkv_lock(&disk->mutex);
    enum rkv_status status = cut_locked(disk, cut, error);
    rkv_unlock(&disk->mutex);
    return status;
}
