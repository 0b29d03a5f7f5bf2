/* One group is written at a time, so the head of any later group proves that a group was synced.
 * So does the sync marker. A bad group with neither is a torn tail. */
#include "server/storage/replay.h"

#include <errno.h>
#include <stdlib.h>

#include "server/runtime/report.h"
#include "server/storage/log.h"

struct found_group {
    struct rkv_group_head head;
    uint32_t slot;
    uint64_t offset;
};

struct log_replay {
    const struct rkv_folder *folder;
    const struct rkv_tree_state *state;
    struct rkv_sync_marker marker;
    int fds[RKV_SEGMENTS_MAX];
    uint64_t sizes[RKV_SEGMENTS_MAX];
    struct found_group *groups;
    size_t count, capacity;
    uint64_t payload_bytes;
    char buffer[RKV_GROUP_BYTES_MAX];
};

static struct rkv_sync_marker read_marker(const struct rkv_folder *folder)
{
    struct rkv_sync_marker marker = {0};
    int fd;
    bool sound = rkv_file_open(folder, RKV_SYNC_MARKER_FILE, O_RDONLY, &fd) == 0 &&
                 rkv_file_read(fd, &marker, sizeof marker, 0) == 0 &&
                 marker.sum == rkv_sum_of_rest(&marker, sizeof marker, 0);
    rkv_file_close(&fd);
    return sound ? marker : (struct rkv_sync_marker){0};
}

static int note_block(struct log_replay *replay, const char *block, uint32_t slot, uint64_t offset)
{
    struct rkv_group_head head;
    memcpy(&head, block, sizeof head);
    /* A group that ends just at `checkpointed` is kept, since it says where the next one starts. */
    if (head.magic != RKV_GROUP_MAGIC ||
        head.head_sum != rkv_sum_of_rest(&head, sizeof head, replay->state->salt) ||
        head.payload_bytes > RKV_GROUP_BYTES_MAX ||
        head.position + head.payload_bytes < replay->state->checkpointed)
        return 0;
    if (replay->count == replay->capacity) {
        size_t capacity = rkv_max(64, 2 * replay->capacity);
        struct found_group *groups = realloc(replay->groups, capacity * sizeof *groups);
        if (!groups)
            return ENOMEM;
        replay->groups = groups;
        replay->capacity = capacity;
    }
    replay->groups[replay->count++] = (struct found_group){head, slot, offset};
    replay->payload_bytes += head.payload_bytes;
    return 0;
}

static enum rkv_status find_groups(struct log_replay *replay, uint32_t slot,
                                   struct rkv_error *error)
{
    struct rkv_segment_name name = rkv_segment_name(slot);
    int code = rkv_file_open(replay->folder, name.text, O_RDONLY, &replay->fds[slot]);
    if (code == ENOENT)
        return RKV_OK;
    if (!code)
        code = rkv_file_size(replay->fds[slot], &replay->sizes[slot]);
    for (uint64_t at = 0; !code && at < replay->sizes[slot]; at += sizeof replay->buffer) {
        size_t bytes = rkv_min(sizeof replay->buffer, replay->sizes[slot] - at);
        code = rkv_file_read(replay->fds[slot], replay->buffer, bytes, at);
        for (size_t i = 0; !code && i + sizeof(struct rkv_group_head) <= bytes;
             i += RKV_LOG_BLOCK_BYTES)
            code = note_block(replay, replay->buffer + i, slot, at + i);
    }
    return code ? rkv_file_fail(error, code, "read", replay->folder, name.text) : RKV_OK;
}

static int by_position(const void *left, const void *right)
{
    uint64_t a = ((const struct found_group *)left)->head.position;
    uint64_t b = ((const struct found_group *)right)->head.position;
    return (a > b) - (a < b);
}

static enum rkv_status damaged(const struct log_replay *replay, uint64_t slot, uint64_t offset,
                               const char *what, struct rkv_error *error)
{
    return rkv_fail(error, RKV_CORRUPT,
                    "%s/%s is damaged at offset %lu: %s; restore the directory from a backup",
                    replay->folder->path, rkv_segment_name((uint32_t)slot).text, offset, what);
}

/* Names the place of a group whose head is lost, which belongs just before groups[next]. */
static enum rkv_status missing(const struct log_replay *replay, size_t next,
                               struct rkv_error *error)
{
    const char *what = "a group of changes that was synced is missing or unreadable";
    uint64_t slot = replay->marker.slot;
    if (next < replay->count)
        slot = replay->groups[next].head.previous_slot;
    if (next > 0) {
        const struct found_group *before = &replay->groups[next - 1];
        uint64_t end =
            before->offset +
            rkv_round_up(sizeof before->head + before->head.payload_bytes, RKV_LOG_BLOCK_BYTES);
        if (end < replay->sizes[before->slot] || slot == before->slot)
            return damaged(replay, before->slot, end, what, error);
    }
    return damaged(replay, slot, 0, what, error);
}

/* Counts into the memtable each whole transaction among its first `bytes`. */
static bool take_records(struct rkv_memtable *memtable, uint64_t bytes)
{
    struct rkv_record_tally *tally = &memtable->tally;
    for (uint64_t at = tally->bytes; at + sizeof(struct rkv_logged) <= bytes;) {
        const struct rkv_logged *record = rkv_memtable_record(memtable, at);
        if (!rkv_logged_is_well_formed(record))
            return false;
        at += rkv_logged_bytes(record);
        if (at > bytes || record->flags & RKV_LOGGED_CONTINUED)
            continue;
        while (tally->bytes < at)
            rkv_tally_record(tally, rkv_memtable_record(memtable, tally->bytes));
        memtable->version = record->version;
    }
    return true;
}

static enum rkv_status read_groups(struct log_replay *replay, struct rkv_memtable *memtable,
                                   struct rkv_error *error)
{
    uint64_t position = memtable->start;
    for (size_t i = 0; i < replay->count; i++) {
        const struct found_group *group = &replay->groups[i];
        const struct rkv_group_head *head = &group->head;
        uint64_t end = head->position + head->payload_bytes;
        if (head->position > position)
            return missing(replay, i, error);
        if (end <= position)
            continue;
        struct rkv_segment_name name = rkv_segment_name(group->slot);
        int code = rkv_file_read(replay->fds[group->slot], replay->buffer, head->payload_bytes,
                                 group->offset + sizeof *head);
        if (code && code != ENODATA)
            return rkv_file_fail(error, code, "read", replay->folder, name.text);
        if (code || head->payload_sum !=
                        rkv_checksum(replay->buffer, head->payload_bytes, replay->state->salt)) {
            if (i + 1 < replay->count || head->position < position ||
                replay->marker.position > position)
                return damaged(replay, group->slot, group->offset,
                               "a group of changes that was synced fails its checksum", error);
            rkv_report(RKV_WARNING,
                       "%s/%s ends in an unfinished write at offset %lu; leaving it out",
                       replay->folder->path, name.text, group->offset);
            return RKV_OK;
        }
        memcpy(memtable->bytes + (position - memtable->start),
               replay->buffer + (position - head->position), end - position);
        position = end;
        if (!take_records(memtable, position - memtable->start))
            return damaged(replay, group->slot, group->offset, "a record makes no sense", error);
    }
    return replay->marker.position > position ? missing(replay, replay->count, error) : RKV_OK;
}

enum rkv_status rkv_replay(const struct rkv_directory *directory,
                           const struct rkv_tree_state *state, struct rkv_memtable **memtable,
                           struct rkv_error *error)
{
    struct rkv_sync_marker marker = read_marker(&directory->log);
    if (marker.boot > state->boot)
        return rkv_fail(
            error, RKV_CORRUPT,
            "%s/" RKV_TREE_FILE " is older than the log: it was replaced, or is damaged "
            "at offset 0, in its two meta pages; restore the whole directory from a backup",
            directory->root.path);
    struct log_replay *replay = calloc(1, sizeof *replay);
    if (!replay)
        return rkv_fail(error, RKV_NO_RESOURCES, "no memory to replay the log");
    replay->folder = &directory->log;
    replay->state = state;
    if (marker.boot == state->boot)
        replay->marker = marker;

    enum rkv_status status = RKV_OK;
    uint32_t opened = 0;
    while (!state->clean && opened < RKV_SEGMENTS_MAX && status == RKV_OK)
        status = find_groups(replay, opened++, error);
    if (replay->count)
        qsort(replay->groups, replay->count, sizeof *replay->groups, by_position);
    struct rkv_memtable *made = NULL;
    if (status == RKV_OK)
        status = rkv_memtable_create(replay->payload_bytes, &made, error);
    if (status == RKV_OK) {
        made->start = state->checkpointed;
        status = read_groups(replay, made, error);
    }
    if (status == RKV_OK)
        *memtable = made;
    else
        rkv_memtable_release(made);
    while (opened > 0)
        rkv_file_close(&replay->fds[--opened]);
    free(replay->groups);
    free(replay);
    return status;
}
