/* The files that hold the log and the values. A segment is written once, from front to back. It is
 * dropped when the index no longer refers to it, the log no longer needs it, and no one holds it.
 * Some dropped files wait in a pool to be renamed and written again, which is cheaper than making
 * new ones, and works on a full disk.
 *
 * A call is for any thread. Only those that say so wait for the disk. */
#ifndef RKV_SERVER_DISK_SEGMENT_H
#define RKV_SERVER_DISK_SEGMENT_H

#include "server/storage/directory.h"

#define RKV_SEGMENT_BYTES_MIN (128 * RKV_KIB)

struct rkv_segment_set;

struct rkv_segment {
    /* These do not change while it is held, but for its writer shortening it. */
    struct rkv_segment_set *set;
    uint64_t id;
    _Atomic uint64_t bytes;
    const struct rkv_folder *folder;
    bool is_log;
    bool missing; /* the index refers to it, but it has no file */
    bool reused;  /* its file was in the pool */

    /* The set's own. */
    uint64_t live_bytes;
    uint64_t needed_until; /* a position in the log, of the last put that refers to it */
    uint64_t moves;        /* the batch of the collector's moves that it awaits */
    uint64_t tried_bytes;  /* what was live when the collector last went through it, or 0 */
    unsigned readers, writers, users; /* the last, of `fd` */
    int fd;
    uint32_t alignment;
    struct rkv_inode inode; /* of one made since the start */
    struct rkv_list node;   /* among the idle descriptors, or in the pool */
};

struct rkv_segment_name {
    char text[24];
};

struct rkv_segment_name rkv_segment_name(const struct rkv_segment *segment);

bool rkv_is_segment_name(const char *name);

/* How many descriptors a set keeps open. Each thread that reads may add one. */
uint64_t rkv_segment_files_max(void);

/* Waits: lists the files. Segments are a fraction of `log_bytes`, which also bounds the pool. None
 * is dropped until rkv_segment_set_count() has been called. */
enum rkv_status rkv_segment_set_open(const struct rkv_directory *directory, bool writable,
                                     uint64_t log_bytes, uint64_t first_id,
                                     struct rkv_segment_set **set, struct rkv_error *error);

/* Accepts NULL. */
void rkv_segment_set_close(struct rkv_segment_set *set);

/* ---- Writing */

/* Who may take from the pool, as it runs low on a full disk. */
enum rkv_segment_claim {
    RKV_CLAIM_LAST = 0, /* what makes room: the collector, and the log for deletes */
    RKV_CLAIM_LOG = 1,
    RKV_CLAIM_VALUES = 3,
};

struct rkv_segment_wish {
    bool is_log;
    enum rkv_segment_claim claim;
    uint64_t bytes, bytes_min;
    unsigned drive; /* counted round; if it is full, another serves */
};

/* Waits: gives a segment whose space is allocated and whose name is durable, held for writing. */
enum rkv_status rkv_segment_create(struct rkv_segment_set *set, struct rkv_segment_wish wish,
                                   struct rkv_segment **segment, struct rkv_error *error);

/* One more hold for writing, by someone who has one. */
void rkv_segment_share(struct rkv_segment *segment);

/* Ends such a hold. The segment then lasts at least until the log is checkpointed up to `position`,
 * and the batch `moves` has been applied. */
void rkv_segment_seal(struct rkv_segment *segment, uint64_t position, uint64_t moves);

/* Waits: gives back the space past `bytes`, where nothing has been or will be written. */
void rkv_segment_shorten(struct rkv_segment *segment, uint64_t bytes);

/* ---- Reading */

/* NULL if it has been dropped. The second gives the first from `id` on. */
struct rkv_segment *rkv_segment_hold(struct rkv_segment_set *set, uint64_t id);
struct rkv_segment *rkv_segment_hold_next(struct rkv_segment_set *set, uint64_t id);

/* Accepts NULL. */
void rkv_segment_release(struct rkv_segment *segment);

/* Waits: keeps `fd` and `alignment` of a held segment valid until the matching close. RKV_BUSY if
 * all descriptors are in use and the caller `has_others`, which it must close first. */
enum rkv_status rkv_segment_open_file(struct rkv_segment *segment, bool has_others,
                                      struct rkv_error *error);
void rkv_segment_close_file(struct rkv_segment *segment);

/* Waits: syncs the data of a held segment. */
enum rkv_status rkv_segment_sync(struct rkv_segment *segment, struct rkv_error *error);

/* ---- Space */

/* After a checkpoint: `usage`, in order of segments, is all that the index refers to. */
enum rkv_status rkv_segment_set_count(struct rkv_segment_set *set, const struct rkv_usage *usage,
                                      size_t count, uint64_t checkpointed, uint64_t moves,
                                      struct rkv_error *error);

/* Waits: drops the segments that are no longer needed. With `short_of_room`, also removes all of
 * the pool but its reserve. */
void rkv_segment_set_sweep(struct rkv_segment_set *set, bool short_of_room);

/* Waits: sees that the pool has a file for the collector, should the disk fill. */
void rkv_segment_set_stock(struct rkv_segment_set *set);

/* While it is set nothing is dropped or collected, so that a backup can read its snapshot. */
void rkv_segment_set_keep_all(struct rkv_segment_set *set, bool keep);

/* Holds the segment with the largest share of garbage, if that is at least 1/`parts`, or is NULL.
 */
struct rkv_segment *rkv_segment_hold_sparsest(struct rkv_segment_set *set, unsigned parts);

/* The collector has moved values out of it in the batch `moves`: if `wholly`, all that it could. */
void rkv_segment_note_collected(struct rkv_segment *segment, uint64_t moves, bool wholly);

struct rkv_segment_figures {
    uint64_t next_id, usual_bytes; /* of a new one */
    uint64_t file_bytes;           /* of all, the pool included */
    uint64_t log_bytes;            /* of those that the log holds, and the pool */
    uint64_t live_bytes;
    uint64_t garbage_bytes;   /* in those that the collector may take */
    uint64_t collected_bytes; /* of those that it has emptied, which await a checkpoint */
    uint64_t changes;         /* rises whenever room may have appeared */
    uint64_t read_bytes;
    bool has_sparse; /* one of them is at least an eighth garbage */
};

struct rkv_segment_figures rkv_segment_figures(struct rkv_segment_set *set);
void rkv_segment_note_read(struct rkv_segment *segment, uint64_t bytes);

/* Waits: finds a segment that a start would need for the log, and whose file is gone. With `name`,
 * looks only at that one. RKV_NOT_FOUND if all is well, or else RKV_OK and its path. */
enum rkv_status rkv_segment_find_lost(struct rkv_segment_set *set, const char *name,
                                      char path[RKV_PATH_BYTES]);

#endif
