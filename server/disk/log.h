/* The log's files: a pool of pre-written segments, reused in any order. A group says where in the
 * stream it belongs, so changing segments takes no header, rename or directory sync.
 *
 * It has no lock of its own. The disk's mutex guards it, except where a call says otherwise. */
#ifndef RKV_SERVER_DISK_LOG_H
#define RKV_SERVER_DISK_LOG_H

#include "server/disk/files.h"
#include "server/disk/format.h"
#include "server/disk/writer.h"

#define RKV_SEGMENT_BYTES_MIN (128 * RKV_KIB)
#define RKV_WITNESS_FILE "synced"

struct rkv_segment {
    int fd;
    struct rkv_inode inode;
    uint32_t bytes; /* 0 if the slot has no file */
    uint64_t end;   /* the position after its last group; 0 when it is free */
    bool direct;
};

struct rkv_log {
    const struct rkv_folder *folder;
    uint64_t boot, salt;
    uint32_t segment_bytes, slots;
    struct rkv_segment segments[RKV_SEGMENTS_MAX];
    uint32_t slot, offset;  /* where the next group goes */
    uint64_t file_bytes;    /* of all segments */
    uint64_t free_bytes;    /* of those, what can be written now */
    uint64_t written_bytes; /* since it was opened */
    int witness_fd;
    char *buffer; /* the group being written */
};

struct rkv_group {
    uint64_t position;
    uint32_t payload_bytes, slot, previous_slot;
    struct rkv_write write;
};

struct rkv_segment_name {
    char text[16];
};

struct rkv_segment_name rkv_segment_name(uint32_t slot);

/* Starts an empty log in whatever files are there. Close it even after a failure. */
enum rkv_status rkv_log_open(struct rkv_log *log, const struct rkv_folder *folder,
                             uint64_t bytes_max, const struct rkv_tree_state *state,
                             struct rkv_error *error);

/* A killed server may have left a new segment, or its name, in the page cache alone. */
enum rkv_status rkv_log_sync_files(const struct rkv_log *log, struct rkv_error *error);

/* Accepts a log that is all zeros. */
void rkv_log_close(struct rkv_log *log);

/* How many more bytes of the stream surely fit. */
uint64_t rkv_log_room(const struct rkv_log *log);

/* Takes the place for a group that holds up to `bytes` of the stream, which must fit. */
struct rkv_group rkv_log_place(struct rkv_log *log, uint64_t position, uint64_t bytes);

/* Builds the group's bytes. Needs no lock. */
void rkv_log_fill(struct rkv_log *log, const struct rkv_group *group, const void *payload);

/* Frees the segments that hold nothing past `folded`. */
void rkv_log_release(struct rkv_log *log, uint64_t folded);

/* Finds a slot with no file, if the log may still grow. */
bool rkv_log_vacancy(const struct rkv_log *log, uint32_t *slot);

/* Waits, and needs no lock: readies a slot's file. rkv_log_add() then puts it to use. */
enum rkv_status rkv_log_prepare(const struct rkv_log *log, uint32_t slot,
                                struct rkv_segment *segment, struct rkv_error *error);
void rkv_log_add(struct rkv_log *log, uint32_t slot, struct rkv_segment segment);

/* Notes that the stream is durable up to `position`. Needs no lock. */
void rkv_log_witness(const struct rkv_log *log, uint64_t position, uint32_t slot);

#endif
