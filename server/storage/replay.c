/* One group is written at a time, so the head of any later group proves that a group was synced.
 * So does the sync marker. A bad group with neither is a torn tail. */
#include "server/storage/replay.h"

#include <errno.h>
#include <stdlib.h>

#include "common/base/text.h"
#include "server/runtime/report.h"
#include "server/storage/record.h"

struct found_group {
    struct rkv_group_head head;
    const struct rkv_log_file *file;
    uint64_t offset;
};

struct log_replay {
    struct rkv_log_search *search;
    struct found_group *groups;
    size_t count, capacity;
    uint64_t payload_bytes;
    const struct rkv_log_file *open_file;
    int fd;
    char buffer[RKV_GROUP_BYTES_MAX];
};

struct rkv_sync_marker rkv_read_marker(const struct rkv_folder *folder, const char *name)
{
    struct rkv_sync_marker marker = {0};
    size_t bytes = sizeof marker;
    bool sound = rkv_file_load(folder, name, &marker, &bytes) == 0 &&
                 marker.sum == rkv_sum_of_rest(&marker, sizeof marker, 0);
    return sound ? marker : (struct rkv_sync_marker){0};
}

static int open_file(struct log_replay *replay, const struct rkv_log_file *file)
{
    if (replay->open_file == file && replay->fd >= 0)
        return 0;
    rkv_file_close(&replay->fd);
    replay->open_file = file;
    return rkv_file_open(file->folder, file->name.text, O_RDONLY, &replay->fd);
}

static int note_block(struct log_replay *replay, const char *block, uint64_t offset)
{
    struct rkv_group_head head;
    memcpy(&head, block, sizeof head);
    /* A group that ends just at `from` is kept, since it says where the next one starts. */
    if (head.magic != RKV_GROUP_MAGIC ||
        head.head_sum != rkv_sum_of_rest(&head, sizeof head, replay->open_file->seed) ||
        head.payload_bytes > RKV_GROUP_BYTES_MAX ||
        head.position + head.payload_bytes < replay->search->from)
        return 0;
    if (replay->count == replay->capacity) {
        size_t capacity = rkv_max(64, 2 * replay->capacity);
        struct found_group *groups = realloc(replay->groups, capacity * sizeof *groups);
        if (!groups)
            return ENOMEM;
        replay->groups = groups;
        replay->capacity = capacity;
    }
    replay->groups[replay->count++] = (struct found_group){head, replay->open_file, offset};
    replay->payload_bytes += head.payload_bytes;
    return 0;
}

static enum rkv_status find_groups(struct log_replay *replay, const struct rkv_log_file *file,
                                   struct rkv_error *error)
{
    uint64_t size = 0;
    int code = open_file(replay, file);
    if (code == ENOENT)
        return RKV_OK;
    if (!code)
        code = rkv_file_size(replay->fd, &size);
    for (uint64_t at = 0; !code && at < size; at += sizeof replay->buffer) {
        size_t bytes = rkv_min(sizeof replay->buffer, size - at);
        code = rkv_file_read(replay->fd, replay->buffer, bytes, at);
        for (size_t i = 0; !code && i + sizeof(struct rkv_group_head) <= bytes;
             i += RKV_LOG_BLOCK_BYTES)
            code = note_block(replay, replay->buffer + i, at + i);
        code = code == EIO && replay->search->salvages ? 0 : code;
    }
    return code ? rkv_file_fail(error, code, "read", file->folder, file->name.text) : RKV_OK;
}

static int by_position(const void *left, const void *right)
{
    uint64_t a = ((const struct found_group *)left)->head.position;
    uint64_t b = ((const struct found_group *)right)->head.position;
    return (a > b) - (a < b);
}

static enum rkv_status damaged(struct log_replay *replay, const struct rkv_log_file *file,
                               uint64_t offset, const char *what, struct rkv_error *error)
{
    if (replay->search->damaged) /* it salvages, and `error` names the first place */
        return RKV_OK;
    char text[RKV_ERROR_BYTES];
    rkv_format(text, sizeof text, "%s%s", what, replay->search->salvages ? "" : RKV_SALVAGE);
    if (file)
        rkv_file_damaged(error, file->folder, file->name.text, offset, text);
    else
        rkv_fail(error, RKV_CORRUPT, "%s", text);
    replay->search->sound_bytes = replay->search->bytes;
    replay->search->damaged = true;
    return replay->search->salvages ? RKV_OK : RKV_CORRUPT;
}

/* Names the place of a group whose head is lost, which belongs just before groups[next]. */
static enum rkv_status missing(struct log_replay *replay, size_t next, struct rkv_error *error)
{
    struct rkv_log_search *search = replay->search;
    const char *what = "a group of changes that was synced is missing or unreadable";
    uint32_t id = next < replay->count ? replay->groups[next].head.previous_segment
                                       : (uint32_t)search->marker.segment;
    search->has_gap = true;
    search->gap_end = search->bytes;
    const struct found_group *before = next ? &replay->groups[next - 1] : NULL;
    if (before && (uint32_t)before->file->id == id)
        return damaged(
            replay, before->file,
            before->offset +
                rkv_round_up(sizeof before->head + before->head.payload_bytes, RKV_LOG_BLOCK_BYTES),
            what, error);
    const struct rkv_log_file *file = NULL;
    for (size_t i = 0; i < search->file_count; i++)
        file = (uint32_t)search->files[i].id == id ? &search->files[i] : file;
    char gone[128];
    rkv_format(gone, sizeof gone, "a segment of the log whose name ends in %08x.log is gone", id);
    return damaged(replay, file, 0, file ? what : gone, error);
}

static enum rkv_status read_groups(struct log_replay *replay, struct rkv_error *error)
{
    struct rkv_log_search *search = replay->search;
    struct rkv_memtable *found = search->found;
    uint64_t position = search->from;
    enum rkv_status status = RKV_OK;
    for (size_t i = 0; i < replay->count && status == RKV_OK; i++) {
        const struct found_group *group = &replay->groups[i];
        const struct rkv_group_head *head = &group->head;
        const struct rkv_log_file *file = group->file;
        uint64_t end = head->position + head->payload_bytes;
        if (head->position > position && (status = missing(replay, i, error)) == RKV_OK)
            position = head->position;
        if (end <= position || status != RKV_OK)
            continue;
        memset(replay->buffer, 0, head->payload_bytes);
        int code = open_file(replay, file);
        if (!code)
            code = rkv_file_read(replay->fd, replay->buffer, head->payload_bytes,
                                 group->offset + sizeof *head);
        if (code && code != ENODATA && !(code == EIO && search->salvages))
            return rkv_file_fail(error, code, "read", file->folder, file->name.text);
        bool sound =
            head->payload_sum == rkv_checksum(replay->buffer, head->payload_bytes, file->seed);
        if (!sound && i + 1 == replay->count && head->position == position &&
            search->marker.position <= position) {
            rkv_report(RKV_WARNING,
                       "%s/%s ends in an unfinished write at offset %lu; leaving it out",
                       file->folder->path, file->name.text, group->offset);
            return RKV_OK;
        }
        if (!sound || code)
            status = damaged(replay, file, group->offset,
                             "a group of changes that was synced fails its checksum", error);
        found->placements[found->placement_count++] =
            (struct rkv_group_place){head->position, file->id, group->offset + sizeof *head};
        memcpy(found->bytes + search->bytes, replay->buffer + (position - head->position),
               end - position);
        search->bytes += end - position;
        position = end;
    }
    return status == RKV_OK && search->marker.position > position
               ? missing(replay, replay->count, error)
               : status;
}

enum rkv_status rkv_log_search(struct rkv_log_search *search, struct rkv_error *error)
{
    struct log_replay *replay = calloc(1, sizeof *replay);
    if (!replay)
        return rkv_fail(error, RKV_NO_RESOURCES, "no memory to replay the log");
    replay->search = search;
    replay->fd = -1;
    enum rkv_status status = RKV_OK;
    for (size_t i = 0; i < search->file_count && status == RKV_OK; i++)
        status = find_groups(replay, &search->files[i], error);
    if (replay->count)
        qsort(replay->groups, replay->count, sizeof *replay->groups, by_position);
    if (status == RKV_OK)
        status = rkv_memtable_create(replay->payload_bytes, &search->found, error);
    if (status == RKV_OK) {
        search->found->start = search->from;
        search->found->placements = calloc(replay->count + 1, sizeof(struct rkv_group_place));
        status = search->found->placements
                     ? read_groups(replay, error)
                     : rkv_fail(error, RKV_NO_RESOURCES, "no memory to replay the log");
    }
    rkv_file_close(&replay->fd);
    free(replay->groups);
    free(replay);
    return status;
}

enum rkv_status rkv_log_search_in(const struct rkv_directory *directory,
                                  const struct rkv_manifest *manifest,
                                  struct rkv_segment_set *segments, struct rkv_log_search *search,
                                  struct rkv_error *error)
{
    const struct rkv_folder *root = rkv_directory_root(directory);
    struct rkv_sync_marker marker = rkv_read_marker(root, RKV_SYNC_MARKER_FILE);
    bool outdated = marker.boot > manifest->boot;
    if (outdated)
        rkv_fail(error, RKV_CORRUPT,
                 "%s/" RKV_MANIFEST_FILE " is older than the log: it was replaced" RKV_SALVAGE,
                 root->path);
    if (outdated && !search->salvages)
        return RKV_CORRUPT;
    search->marker = marker.boot == manifest->boot ? marker : (struct rkv_sync_marker){0};
    search->from = manifest->checkpointed;

    struct rkv_log_file *files = NULL;
    struct rkv_segment *segment;
    bool listed = true;
    for (uint64_t id = manifest->log_segment; listed && !manifest->clean && !outdated &&
                                              (segment = rkv_segment_hold_next(segments, id));) {
        struct rkv_log_file *more =
            segment->is_log ? reallocarray(files, search->file_count + 1, sizeof *more) : NULL;
        listed = more || !segment->is_log;
        if (more)
            (files = more)[search->file_count++] =
                (struct rkv_log_file){segment->folder, rkv_segment_name(segment), segment->id,
                                      rkv_segment_seed(manifest->salt, segment->id)};
        id = segment->id + 1;
        rkv_segment_release(segment);
    }
    search->files = files;
    enum rkv_status status = listed
                                 ? rkv_log_search(search, error)
                                 : rkv_fail(error, RKV_NO_RESOURCES, "no memory to replay the log");
    search->damaged |= outdated;
    search->has_gap |= outdated;
    search->files = NULL;
    free(files);
    return status;
}

enum rkv_status rkv_replay(const struct rkv_directory *directory,
                           const struct rkv_manifest *manifest, struct rkv_segment_set *segments,
                           struct rkv_memtable **memtable, struct rkv_error *error)
{
    struct rkv_log_search search = {0};
    enum rkv_status status = rkv_log_search_in(directory, manifest, segments, &search, error);
    struct rkv_memtable *found = *memtable = search.found;
    for (uint64_t at = 0; status == RKV_OK && at < search.bytes;) {
        const struct rkv_logged *record = rkv_memtable_record(found, at);
        if (!rkv_logged_is_whole(record, search.bytes - at))
            return rkv_fail(error, RKV_CORRUPT,
                            "a record in the log of %s makes no sense" RKV_SALVAGE,
                            rkv_directory_root(directory)->path);
        at += rkv_logged_bytes(record);
        if (record->flags & RKV_LOGGED_CONTINUED)
            continue;
        while (found->tally.bytes < at)
            rkv_tally_record(&found->tally, rkv_memtable_record(found, found->tally.bytes));
        found->version = record->version;
    }
    return status;
}
