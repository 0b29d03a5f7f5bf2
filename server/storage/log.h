/* The log's segments: a few spare ones, the one being written, and those that await a checkpoint. A
 * group says where in the stream it belongs, so changing segments takes no header and no sync.
 *
 * A segment that holds values does not come back when it has been checkpointed. So the last two
 * spare ones are kept for changes that leave none there, such as deletes on a full disk.
 *
 * A call is for any thread unless it says otherwise. */
#ifndef RKV_SERVER_DISK_LOG_H
#define RKV_SERVER_DISK_LOG_H

#include "server/storage/log_io.h"
#include "server/storage/memtable.h"
#include "server/storage/parts.h"

#define RKV_LOG_SPARES_MAX 16

struct rkv_log_group {
    uint64_t position;
    uint32_t payload_bytes;
    const struct rkv_segment *segment;
    struct rkv_log_write write;
};

enum rkv_status rkv_log_open(struct rkv_disk *disk, struct rkv_error *error);
void rkv_log_close(struct rkv_log *log);

/* After recovery, starts an empty log; and after the last checkpoint, gives back its unused end. */
enum rkv_status rkv_log_begin(struct rkv_log *log, struct rkv_error *error);
void rkv_log_end(struct rkv_log *log);

struct rkv_log_state {
    uint64_t started, durable; /* the positions up to which groups have been started, and ended */
    uint64_t limit;            /* the position up to which the stream surely fits */
    uint64_t values_limit;     /* the same without the reserve */
    uint64_t segment_bytes;    /* of the newest */
    uint64_t written_bytes;    /* since it was opened */
    bool wants_more;           /* it is short of spare segments, and the disk may have room */
    bool was_refused;          /* the disk had no room for the last that it asked for */
    bool direct;
};

struct rkv_log_state rkv_log_state(struct rkv_log *log);

/* For the log writer: builds a group from as many of `records`, the next of the stream, as one can
 * hold. Its buffer is in use until rkv_log_end_group() says that the group is durable. */
struct rkv_log_group rkv_log_start_group(struct rkv_log *log, struct rkv_bytes records);
void rkv_log_end_group(struct rkv_log *log);

/* Gives a memtable that is all durable its placements. */
enum rkv_status rkv_log_place(struct rkv_log *log, struct rkv_memtable *memtable,
                              struct rkv_error *error);

/* The first segment that may hold anything past `checkpointed`, or 0 if it has none yet. The second
 * lets go of those before it. */
uint64_t rkv_log_first_needed(struct rkv_log *log, uint64_t checkpointed);
void rkv_log_release(struct rkv_log *log, uint64_t checkpointed);

/* Whether the stream fits up to `appended` + `bytes`. If not, the log will grow until it does. */
bool rkv_log_admits(struct rkv_log *log, uint64_t appended, uint64_t bytes, bool keeps_values);

/* Whether the disk has refused it a segment, and no room has appeared since. */
bool rkv_log_is_short_of_room(struct rkv_log *log);

/* The rest wait for the disk, and are for the thread that does maintenance. */

/* Adds a segment if it is short of spare ones, of which it keeps more while it is `busy`.
 * RKV_NOT_FOUND if none is due, or RKV_FULL. */
enum rkv_status rkv_log_grow(struct rkv_log *log, uint64_t appended, bool busy);

/* Notes how far the stream is durable. */
void rkv_log_write_marker(struct rkv_log *log);

#endif
