/* The log's files: a pool of pre-written segments, reused in any order. A group says where in the
 * stream it belongs, so changing segments takes no header, rename or directory sync.
 *
 * A call is for any thread unless it says otherwise. */
#ifndef RKV_SERVER_DISK_LOG_H
#define RKV_SERVER_DISK_LOG_H

#include "server/storage/log_io.h"
#include "server/storage/parts.h"

#define RKV_SEGMENT_BYTES_MIN (128 * RKV_KIB)
#define RKV_SYNC_MARKER_FILE "synced"

struct rkv_log_group {
    uint64_t position;
    uint32_t payload_bytes, slot, previous_slot;
    struct rkv_log_write write;
};

struct rkv_segment_name {
    char text[16];
};

struct rkv_segment_name rkv_segment_name(uint32_t slot);

enum rkv_status rkv_log_open(struct rkv_disk *disk, struct rkv_error *error);
void rkv_log_close(struct rkv_log *log);

/* After recovery: starts an empty log in whatever files are there. After a crash it syncs them, as
 * a new segment, or its name, may be in the page cache alone. */
enum rkv_status rkv_log_begin(struct rkv_log *log, bool after_crash, struct rkv_error *error);

struct rkv_log_state {
    uint64_t started, durable; /* the positions up to which groups have been started, and ended */
    uint64_t limit;            /* the position up to which the stream surely fits */
    uint64_t segment_bytes;
    uint64_t file_bytes;    /* of all segments */
    uint64_t free_bytes;    /* of those, what can be written now */
    uint64_t written_bytes; /* since it was opened */
    bool can_grow;          /* it lacks a segment, and the disk has not refused the last */
    bool direct;
};

struct rkv_log_state rkv_log_state(struct rkv_log *log);

/* For the log writer: builds a group from as much of `records`, the next bytes of the stream, as
 * one can hold. Its buffer is in use until rkv_log_end_group() says that the group is durable. */
struct rkv_log_group rkv_log_start_group(struct rkv_log *log, struct rkv_bytes records);
void rkv_log_end_group(struct rkv_log *log);

/* Frees the segments that hold nothing past `checkpointed`. */
void rkv_log_release(struct rkv_log *log, uint64_t checkpointed);

/* Whether the stream fits up to `appended` + `bytes`. If not, the log will grow until it does. */
bool rkv_log_admits(struct rkv_log *log, uint64_t appended, uint64_t bytes);

/* May wait: fails the disk if any file that a start needs has been deleted, moved or replaced. */
void rkv_log_check_files(struct rkv_log *log);

/* The rest wait for the disk, and are for the thread that does maintenance. */

/* Adds a segment if it is short of spare ones. RKV_NOT_FOUND if none is due, or RKV_FULL. */
enum rkv_status rkv_log_grow(struct rkv_log *log, uint64_t appended);

/* Notes how far the stream is durable. */
void rkv_log_write_marker(struct rkv_log *log);

#endif
