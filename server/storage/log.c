#include "server/storage/log.h"

#include <errno.h>
#include <stdlib.h>

#include "common/base/text.h"
#include "server/runtime/thread.h"
#include "server/storage/health.h"

#define HEAD_BYTES sizeof(struct rkv_group_head)
#define SEGMENTS_MIN 2
#define SPARE_SEGMENTS 2

/* A group is padded to a whole block. These are held back for groups that end before the stream
 * does: one at a change of memtable, and two that leave out appends still being copied. */
#define HELD_BLOCKS 3

struct log_segment {
    int fd;
    struct rkv_inode inode;
    uint32_t bytes; /* 0 if the slot has no file */
    uint64_t end;   /* the position after its last group; 0 when it is free */
    bool direct;
};

struct rkv_log {
    struct rkv_disk *disk;
    const struct rkv_folder *folder;
    uint64_t boot, salt;
    uint32_t slots;
    int marker_fd;
    uint64_t marked; /* the position in the sync marker */
    char *buffer;    /* the group being written */

    pthread_mutex_t mutex; /* guards the rest */
    struct rkv_log_state state;
    struct log_segment segments[RKV_SEGMENTS_MAX];
    uint32_t slot, offset;  /* where the next group goes */
    uint32_t durable_slot;  /* of the last group that ended */
    uint64_t refused_bytes; /* the largest transaction that waits for room */
};

struct rkv_segment_name rkv_segment_name(uint32_t slot)
{
    struct rkv_segment_name name;
    rkv_format(name.text, sizeof name.text, "%02u.log", slot);
    return name;
}

/* Real zeros, not fallocate(): a write into an unwritten extent would have to sync metadata too. */
static int write_zeros(int fd, uint64_t from, uint64_t to)
{
    char *zeros = calloc(1, RKV_SEGMENT_BYTES_MIN);
    int code = zeros ? 0 : ENOMEM;
    for (uint64_t at = from; at < to && !code; at += RKV_SEGMENT_BYTES_MIN)
        code = rkv_file_write(fd, zeros, rkv_min(RKV_SEGMENT_BYTES_MIN, to - at), at);
    free(zeros);
    return code;
}

/* Brings a file to the size of a segment. On a full disk, settles for what it had. */
static int resize(const struct rkv_log *log, int fd, uint64_t *bytes)
{
    uint64_t kept = rkv_min(*bytes, log->state.segment_bytes) / RKV_SEGMENT_BYTES_MIN;
    kept *= RKV_SEGMENT_BYTES_MIN;
    int code = write_zeros(fd, kept, log->state.segment_bytes);
    *bytes = code ? kept : log->state.segment_bytes;
    if (code && (!kept || (code != ENOSPC && code != EDQUOT)))
        return code;
    code = rkv_file_truncate(fd, *bytes);
    return code ? code : rkv_file_sync(fd);
}

/* Readies a slot's file, and puts it to use. */
static enum rkv_status add_segment(struct rkv_log *log, uint32_t slot, struct rkv_error *error)
{
    struct rkv_segment_name name = rkv_segment_name(slot);
    uint64_t bytes = 0;
    int fd;
    int code = rkv_file_open(log->folder, name.text, O_WRONLY | O_CREAT, &fd);
    if (!code)
        code = rkv_file_size(fd, &bytes);
    if (!code && bytes != log->state.segment_bytes) {
        code = resize(log, fd, &bytes);
        if (!code)
            code = rkv_folder_sync(log->folder);
        if (code)
            (void)rkv_file_remove(log->folder, name.text); /* a leftover is resized next time */
    }
    rkv_file_close(&fd);
    struct log_segment segment = {.bytes = (uint32_t)bytes};
    if (!code)
        code = rkv_file_open_durable(log->folder, name.text, &segment.fd, &segment.direct);
    if (!code && (code = rkv_file_inode(segment.fd, &segment.inode)))
        rkv_file_close(&segment.fd);
    if (code)
        return rkv_file_fail(error, code, "prepare", log->folder, name.text);
    rkv_lock(&log->mutex);
    log->segments[slot] = segment;
    log->state.file_bytes += bytes;
    log->state.free_bytes += bytes;
    log->state.direct = segment.direct;
    rkv_unlock(&log->mutex);
    return RKV_OK;
}

/* The first slot with no file, or log->slots. */
static uint32_t vacant_slot(const struct rkv_log *log)
{
    uint32_t slot = 0;
    while (slot < log->slots && log->segments[slot].bytes)
        slot++;
    return slot;
}

static enum rkv_status open_slot(struct rkv_log *log, uint32_t slot, struct rkv_error *error)
{
    struct rkv_segment_name name = rkv_segment_name(slot);
    if (slot >= log->slots) {
        int code = rkv_file_remove(log->folder, name.text);
        return code ? rkv_file_fail(error, code, "remove", log->folder, name.text) : RKV_OK;
    }
    if (slot >= SEGMENTS_MIN) {
        int fd;
        if (rkv_file_open(log->folder, name.text, O_RDONLY, &fd) == ENOENT)
            return RKV_OK;
        rkv_file_close(&fd);
    }
    enum rkv_status status = add_segment(log, slot, error);
    return status == RKV_FULL && slot >= SEGMENTS_MIN ? RKV_OK : status;
}

enum rkv_status rkv_log_open(struct rkv_disk *disk, struct rkv_error *error)
{
    struct rkv_log *log = disk->log = rkv_part_allocate(sizeof *log, error);
    if (!log)
        return RKV_NO_RESOURCES;
    uint64_t bytes_max = disk->options.log_bytes_max;
    log->disk = disk;
    log->folder = &disk->directory.log;
    log->state.segment_bytes = rkv_round_up(bytes_max / RKV_SEGMENTS_MAX, RKV_SEGMENT_BYTES_MIN);
    log->slots = (uint32_t)rkv_min(bytes_max / log->state.segment_bytes, RKV_SEGMENTS_MAX);
    log->marker_fd = -1;
    rkv_mutex_init(&log->mutex);
    log->buffer = aligned_alloc(RKV_LOG_BLOCK_BYTES, RKV_GROUP_BYTES_MAX);
    return log->buffer ? RKV_OK : rkv_fail(error, RKV_NO_RESOURCES, "no memory for the log");
}

void rkv_log_close(struct rkv_log *log)
{
    if (!log)
        return;
    for (uint32_t slot = 0; slot < log->slots; slot++)
        if (log->segments[slot].bytes)
            rkv_file_close(&log->segments[slot].fd);
    rkv_file_close(&log->marker_fd);
    free(log->buffer);
    free(log);
}

static void write_marker(struct rkv_log *log, uint64_t position, uint32_t slot)
{
    struct rkv_sync_marker marker = {.boot = log->boot, .position = position, .slot = slot};
    marker.sum = rkv_sum_of_rest(&marker, sizeof marker, 0);
    /* Nothing that was acknowledged depends on it. */
    (void)rkv_file_write(log->marker_fd, &marker, sizeof marker, 0);
    log->marked = position;
}

enum rkv_status rkv_log_begin(struct rkv_log *log, bool after_crash, struct rkv_error *error)
{
    log->boot = log->disk->tree.state.boot;
    log->salt = log->disk->tree.state.salt;
    int code =
        rkv_file_open(log->folder, RKV_SYNC_MARKER_FILE, O_WRONLY | O_CREAT, &log->marker_fd);
    if (code)
        return rkv_file_fail(error, code, "open", log->folder, RKV_SYNC_MARKER_FILE);
    write_marker(log, 0, 0);
    /* Downwards, so that the files of a larger log make room first. */
    for (uint32_t slot = RKV_SEGMENTS_MAX; slot-- > 0;) {
        enum rkv_status status = open_slot(log, slot, error);
        if (status != RKV_OK)
            return status;
    }
    log->state.can_grow = vacant_slot(log) < log->slots;
    for (uint32_t slot = 0; after_crash && slot < log->slots && !code; slot++)
        if (log->segments[slot].bytes)
            code = rkv_file_sync(log->segments[slot].fd);
    if (after_crash && !code)
        code = rkv_folder_sync(log->folder);
    return code ? rkv_file_fail(error, code, "sync", log->folder, "") : RKV_OK;
}

static uint64_t limit(const struct rkv_log *log)
{
    uint64_t blocks = rkv_minus(log->state.free_bytes / RKV_LOG_BLOCK_BYTES, HELD_BLOCKS);
    return log->state.started + blocks * (RKV_LOG_BLOCK_BYTES - HEAD_BYTES);
}

struct rkv_log_state rkv_log_state(struct rkv_log *log)
{
    rkv_lock(&log->mutex);
    struct rkv_log_state state = log->state;
    state.limit = limit(log);
    rkv_unlock(&log->mutex);
    return state;
}

static struct rkv_log_group place_group(struct rkv_log *log, uint64_t bytes)
{
    struct rkv_log_group group = {.position = log->state.started, .previous_slot = log->slot};
    if (log->offset == log->segments[log->slot].bytes) {
        log->slot = log->offset = 0;
        while (!log->segments[log->slot].bytes || log->segments[log->slot].end)
            RKV_ASSERT(++log->slot < log->slots);
    }
    struct log_segment *segment = &log->segments[log->slot];
    uint64_t space = rkv_min(segment->bytes - log->offset, RKV_GROUP_BYTES_MAX);
    group.slot = log->slot;
    group.payload_bytes = (uint32_t)rkv_min(bytes, space - HEAD_BYTES);
    group.write = (struct rkv_log_write){
        .fd = segment->fd,
        .data = log->buffer,
        .bytes = (uint32_t)rkv_round_up(HEAD_BYTES + group.payload_bytes, RKV_LOG_BLOCK_BYTES),
        .offset = log->offset,
    };
    segment->end = log->state.started += group.payload_bytes;
    log->offset += group.write.bytes;
    log->state.free_bytes -= group.write.bytes;
    log->state.written_bytes += group.write.bytes;
    return group;
}

struct rkv_log_group rkv_log_start_group(struct rkv_log *log, struct rkv_bytes records)
{
    rkv_lock(&log->mutex);
    struct rkv_log_group group = place_group(log, records.size);
    rkv_unlock(&log->mutex);
    struct rkv_group_head head = {
        .payload_sum = rkv_checksum(records.data, group.payload_bytes, log->salt),
        .position = group.position,
        .payload_bytes = group.payload_bytes,
        .previous_slot = group.previous_slot,
        .magic = RKV_GROUP_MAGIC,
    };
    head.head_sum = rkv_sum_of_rest(&head, sizeof head, log->salt);
    size_t used = HEAD_BYTES + group.payload_bytes;
    memcpy(log->buffer, &head, HEAD_BYTES);
    memcpy(log->buffer + HEAD_BYTES, records.data, group.payload_bytes);
    memset(log->buffer + used, 0, group.write.bytes - used);
    return group;
}

void rkv_log_end_group(struct rkv_log *log)
{
    rkv_lock(&log->mutex);
    log->state.durable = log->state.started;
    log->durable_slot = log->slot;
    rkv_unlock(&log->mutex);
}

void rkv_log_release(struct rkv_log *log, uint64_t checkpointed)
{
    rkv_lock(&log->mutex);
    for (uint32_t slot = 0; slot < log->slots; slot++) {
        struct log_segment *segment = &log->segments[slot];
        if (slot != log->slot && segment->end && segment->end <= checkpointed) {
            segment->end = 0;
            log->state.free_bytes += segment->bytes;
        }
    }
    rkv_unlock(&log->mutex);
}

bool rkv_log_admits(struct rkv_log *log, uint64_t appended, uint64_t bytes)
{
    rkv_lock(&log->mutex);
    bool fits = appended + bytes <= limit(log);
    if (bytes >= log->refused_bytes)
        log->refused_bytes = fits ? 0 : bytes;
    rkv_unlock(&log->mutex);
    return fits;
}

enum rkv_status rkv_log_grow(struct rkv_log *log, uint64_t appended)
{
    rkv_lock(&log->mutex);
    struct rkv_log_state state = log->state;
    uint64_t waiting = rkv_minus(appended, state.started) + log->refused_bytes;
    uint32_t slot = vacant_slot(log);
    rkv_unlock(&log->mutex);
    uint64_t spare = SPARE_SEGMENTS * state.segment_bytes;
    if (slot == log->slots || state.free_bytes >= waiting + spare - spare / 4)
        return RKV_NOT_FOUND;

    /* A segment is never given back, so the last of the disk is left for data. */
    uint64_t total_bytes;
    uint64_t free_bytes;
    bool grown = (rkv_folder_space(log->folder, &total_bytes, &free_bytes) != 0 || !total_bytes ||
                  free_bytes > 2 * state.file_bytes) &&
                 add_segment(log, slot, NULL) == RKV_OK;
    rkv_lock(&log->mutex);
    log->state.can_grow = grown && vacant_slot(log) < log->slots;
    rkv_unlock(&log->mutex);
    return grown ? RKV_OK : RKV_FULL;
}

void rkv_log_write_marker(struct rkv_log *log)
{
    rkv_lock(&log->mutex);
    uint64_t durable = log->state.durable;
    uint32_t slot = log->durable_slot;
    rkv_unlock(&log->mutex);
    if (durable != log->marked)
        write_marker(log, durable, slot);
}

void rkv_log_check_files(struct rkv_log *log)
{
    for (uint32_t slot = 0; slot < log->slots; slot++) {
        rkv_lock(&log->mutex);
        struct log_segment segment = log->segments[slot];
        rkv_unlock(&log->mutex);
        /* By its whole path, which vouches for the folders above it too. */
        char path[RKV_PATH_BYTES];
        struct rkv_segment_name name = rkv_segment_name(slot);
        rkv_format(path, sizeof path, "%s/%s", log->folder->path, name.text);
        if (segment.bytes && rkv_file_is_gone(NULL, path, &segment.inode))
            rkv_health_fail_for_file(log->disk->health, log->folder, name.text);
    }
    rkv_health_check_files(log->disk->health);
}
