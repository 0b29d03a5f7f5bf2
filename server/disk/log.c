#include "server/disk/log.h"

#include <errno.h>
#include <stdlib.h>

#include "common/base/text.h"

#define HEAD_BYTES sizeof(struct rkv_group_head)
#define SEGMENTS_MIN 2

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
    uint64_t kept = rkv_min(*bytes, log->segment_bytes) / RKV_SEGMENT_BYTES_MIN;
    kept *= RKV_SEGMENT_BYTES_MIN;
    int code = write_zeros(fd, kept, log->segment_bytes);
    *bytes = code ? kept : log->segment_bytes;
    if (code && (!kept || (code != ENOSPC && code != EDQUOT)))
        return code;
    code = rkv_file_truncate(fd, *bytes);
    return code ? code : rkv_file_sync(fd);
}

enum rkv_status rkv_log_prepare(const struct rkv_log *log, uint32_t slot,
                                struct rkv_segment *segment, struct rkv_error *error)
{
    struct rkv_segment_name name = rkv_segment_name(slot);
    uint64_t bytes = 0;
    int fd;
    int code = rkv_file_open(log->folder, name.text, O_WRONLY | O_CREAT, &fd);
    if (!code)
        code = rkv_file_size(fd, &bytes);
    if (!code && bytes != log->segment_bytes) {
        code = resize(log, fd, &bytes);
        if (!code)
            code = rkv_folder_sync(log->folder);
        if (code)
            (void)rkv_file_remove(log->folder, name.text); /* a leftover is resized next time */
    }
    rkv_file_close(&fd);
    *segment = (struct rkv_segment){.bytes = (uint32_t)bytes};
    if (!code)
        code = rkv_file_open_durable(log->folder, name.text, &segment->fd, &segment->direct);
    if (!code && (code = rkv_file_inode(segment->fd, &segment->inode)))
        rkv_file_close(&segment->fd);
    return code ? rkv_file_fail(error, code, "prepare", log->folder, name.text) : RKV_OK;
}

void rkv_log_add(struct rkv_log *log, uint32_t slot, struct rkv_segment segment)
{
    log->segments[slot] = segment;
    log->file_bytes += segment.bytes;
    log->free_bytes += segment.bytes;
}

bool rkv_log_vacancy(const struct rkv_log *log, uint32_t *slot)
{
    for (*slot = 0; *slot < log->slots; ++*slot)
        if (!log->segments[*slot].bytes)
            return true;
    return false;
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
    struct rkv_segment segment;
    enum rkv_status status = rkv_log_prepare(log, slot, &segment, error);
    if (status == RKV_OK)
        rkv_log_add(log, slot, segment);
    return status == RKV_FULL && slot >= SEGMENTS_MIN ? RKV_OK : status;
}

enum rkv_status rkv_log_open(struct rkv_log *log, const struct rkv_folder *folder,
                             uint64_t bytes_max, const struct rkv_tree_state *state,
                             struct rkv_error *error)
{
    uint64_t segment_bytes = rkv_round_up(bytes_max / RKV_SEGMENTS_MAX, RKV_SEGMENT_BYTES_MIN);
    *log = (struct rkv_log){
        .folder = folder,
        .boot = state->boot,
        .salt = state->salt,
        .segment_bytes = (uint32_t)segment_bytes,
        .slots = (uint32_t)rkv_min(bytes_max / segment_bytes, RKV_SEGMENTS_MAX),
        .witness_fd = -1,
        .buffer = aligned_alloc(RKV_LOG_BLOCK_BYTES, RKV_GROUP_BYTES_MAX),
    };
    if (!log->buffer)
        return rkv_fail(error, RKV_NO_RESOURCES, "no memory for the log's buffer");
    int code = rkv_file_open(folder, RKV_WITNESS_FILE, O_WRONLY | O_CREAT, &log->witness_fd);
    if (code)
        return rkv_file_fail(error, code, "open", folder, RKV_WITNESS_FILE);
    rkv_log_witness(log, 0, 0);
    /* Downwards, so that the files of a larger log make room first. */
    for (uint32_t slot = RKV_SEGMENTS_MAX; slot-- > 0;) {
        enum rkv_status status = open_slot(log, slot, error);
        if (status != RKV_OK)
            return status;
    }
    return RKV_OK;
}

enum rkv_status rkv_log_sync_files(const struct rkv_log *log, struct rkv_error *error)
{
    int code = 0;
    for (uint32_t slot = 0; slot < log->slots && !code; slot++)
        if (log->segments[slot].bytes)
            code = rkv_file_sync(log->segments[slot].fd);
    if (!code)
        code = rkv_folder_sync(log->folder);
    return code ? rkv_file_fail(error, code, "sync", log->folder, "") : RKV_OK;
}

void rkv_log_close(struct rkv_log *log)
{
    if (!log->folder)
        return;
    for (uint32_t slot = 0; slot < log->slots; slot++)
        if (log->segments[slot].bytes)
            rkv_file_close(&log->segments[slot].fd);
    rkv_file_close(&log->witness_fd);
    free(log->buffer);
}

uint64_t rkv_log_room(const struct rkv_log *log)
{
    /* One block is held back for the extra group that a change of table can cause. */
    uint64_t blocks = log->free_bytes / RKV_LOG_BLOCK_BYTES;
    return blocks ? (blocks - 1) * (RKV_LOG_BLOCK_BYTES - HEAD_BYTES) : 0;
}

struct rkv_group rkv_log_place(struct rkv_log *log, uint64_t position, uint64_t bytes)
{
    struct rkv_group group = {.position = position, .previous_slot = log->slot};
    if (log->offset == log->segments[log->slot].bytes) {
        log->slot = log->offset = 0;
        while (!log->segments[log->slot].bytes || log->segments[log->slot].end)
            RKV_ASSERT(++log->slot < log->slots);
    }
    struct rkv_segment *segment = &log->segments[log->slot];
    uint64_t space = rkv_min(segment->bytes - log->offset, RKV_GROUP_BYTES_MAX);
    group.slot = log->slot;
    group.payload_bytes = (uint32_t)rkv_min(bytes, space - HEAD_BYTES);
    group.write = (struct rkv_write){
        .fd = segment->fd,
        .data = log->buffer,
        .bytes = (uint32_t)rkv_round_up(HEAD_BYTES + group.payload_bytes, RKV_LOG_BLOCK_BYTES),
        .offset = log->offset,
    };
    segment->end = position + group.payload_bytes;
    log->offset += group.write.bytes;
    log->free_bytes -= group.write.bytes;
    log->written_bytes += group.write.bytes;
    return group;
}

void rkv_log_fill(struct rkv_log *log, const struct rkv_group *group, const void *payload)
{
    struct rkv_group_head head = {
        .payload_sum = rkv_checksum(payload, group->payload_bytes, log->salt),
        .position = group->position,
        .payload_bytes = group->payload_bytes,
        .previous_slot = group->previous_slot,
        .magic = RKV_GROUP_MAGIC,
    };
    head.head_sum = rkv_sum_of_rest(&head, sizeof head, log->salt);
    size_t used = HEAD_BYTES + group->payload_bytes;
    memcpy(log->buffer, &head, HEAD_BYTES);
    memcpy(log->buffer + HEAD_BYTES, payload, group->payload_bytes);
    memset(log->buffer + used, 0, group->write.bytes - used);
}

void rkv_log_release(struct rkv_log *log, uint64_t folded)
{
    for (uint32_t slot = 0; slot < log->slots; slot++) {
        struct rkv_segment *segment = &log->segments[slot];
        if (slot != log->slot && segment->end && segment->end <= folded) {
            segment->end = 0;
            log->free_bytes += segment->bytes;
        }
    }
}

void rkv_log_witness(const struct rkv_log *log, uint64_t position, uint32_t slot)
{
    struct rkv_witness witness = {.boot = log->boot, .position = position, .slot = slot};
    witness.sum = rkv_sum_of_rest(&witness, sizeof witness, 0);
    /* Nothing that was acknowledged depends on it. */
    (void)rkv_file_write(log->witness_fd, &witness, sizeof witness, 0);
}
