/* Changes that LMDB lacks: a stretch of the log's stream, kept in memory.
 *
 * Appending only copies a record. Whoever needs order sorts what is new into a run, and runs of
 * like size are merged. A run never changes, so a view of some runs is read with no lock. */
#ifndef RKV_SERVER_DISK_MEMTABLE_H
#define RKV_SERVER_DISK_MEMTABLE_H

#include <stdatomic.h>

#include "server/storage/format.h"

/* Each is over twice the size of the next. */
#define RKV_RUNS_MAX 32

/* What some records, taken together, do to one key. */
struct rkv_effect {
    uint64_t prefix[2];              /* of the key, so that few comparisons need the record */
    const struct rkv_logged *latest; /* gives the key, version and expiry, or deletes it */
    const struct rkv_logged *put;    /* gives the value; NULL if that is older than these records */
};

struct rkv_run;

/* Oldest first. */
struct rkv_runs {
    struct rkv_run *runs[RKV_RUNS_MAX];
    size_t count;
};

/* Where a group's first record lies. */
struct rkv_group_place {
    uint64_t position, segment, offset;
};

/* What some records add up to. */
struct rkv_record_tally {
    uint64_t bytes, records, removals, blob_bytes;
    uint64_t charge;      /* the most that they add to what counts against a budget */
    uint64_t tree_bytes;  /* what their items can take in LMDB, on pages that are half full */
    uint64_t piece_bytes; /* the part of that for appends, which may all be to one key */
    uint64_t tree_items;  /* how many places in LMDB those can go to */
};

/* Counts a record that has been placed in a memtable, by an append or by recovery. */
void rkv_tally_record(struct rkv_record_tally *tally, const struct rkv_logged *record);
void rkv_tally_add(struct rkv_record_tally *tally, const struct rkv_record_tally *more);

/* Its records, their index, and the copy of that which a merge makes. */
static inline uint64_t rkv_tally_memory(const struct rkv_record_tally *tally)
{
    return tally->bytes + tally->records * 2 * sizeof(struct rkv_effect);
}

struct rkv_memtable {
    _Atomic unsigned holders;
    char *bytes;
    uint64_t capacity;
    uint64_t start; /* its position in the stream */

    /* Final once it is frozen. Until then they are stream.c's, and lag behind the appends. */
    struct rkv_record_tally tally;
    uint64_t version; /* of its last record */

    /* Of its groups, in order, once all are written. It frees them. */
    struct rkv_group_place *placements;
    size_t placement_count;

    /* Under the index's lock. */
    uint64_t indexed;
    bool flushed; /* it hides all that is older */
    struct rkv_runs effects;
    struct rkv_runs appends; /* every one, by key and then in the order of the log */
};

enum rkv_status rkv_memtable_create(uint64_t capacity, struct rkv_memtable **memtable,
                                    struct rkv_error *error);

/* Accepts NULL. */
void rkv_memtable_release(struct rkv_memtable *memtable);

static inline struct rkv_logged *rkv_memtable_record(const struct rkv_memtable *memtable,
                                                     uint64_t offset)
{
    return (struct rkv_logged *)(void *)(memtable->bytes + offset);
}

/* Where a put that keeps its value has it. */
struct rkv_extent rkv_memtable_extent(const struct rkv_memtable *memtable,
                                      const struct rkv_logged *put);

/* The most that one record can add to LMDB. */
#define RKV_TREE_BYTES_PER_RECORD_MAX (3 * RKV_LOGGED_BYTES_MAX)

/* Indexes its first `bytes`, which end with a whole record. */
enum rkv_status rkv_memtable_index(struct rkv_memtable *memtable, uint64_t bytes,
                                   struct rkv_error *error);

/* What up to two memtables had indexed at one moment. It starts as all zeros. */
struct rkv_view {
    struct rkv_memtable *memtables[2];
    struct rkv_run *runs[2 * RKV_RUNS_MAX];    /* newest first */
    struct rkv_run *appends[2 * RKV_RUNS_MAX]; /* likewise */
    size_t memtable_count, run_count, append_count;
    uint64_t entries; /* a key in several runs counts for each */
    bool flushed;
};

/* Adds a memtable that is older than any it has, under the index's lock. */
void rkv_view_add(struct rkv_view *view, struct rkv_memtable *memtable);
void rkv_view_release(struct rkv_view *view);

bool rkv_view_find(const struct rkv_view *view, struct rkv_bytes key, struct rkv_effect *entry);

/* A place in a view's keys. It may be copied. */
struct rkv_view_cursor {
    const struct rkv_view *view;
    size_t next[2 * RKV_RUNS_MAX];
};

void rkv_view_seek(const struct rkv_view *view, struct rkv_bytes key,
                   struct rkv_view_cursor *cursor);
bool rkv_view_next(struct rkv_view_cursor *cursor, struct rkv_effect *entry);

/* The appends to one long value. An append counts only if the value has the length that it adds to,
 * so going over a stretch of the log again changes nothing. */
struct rkv_appends {
    const struct rkv_view *view;
    const struct rkv_effect *effect;
    size_t runs_left, next;
    uint64_t value_bytes; /* so far */
};

struct rkv_appends rkv_appends_begin(const struct rkv_view *view, const struct rkv_effect *effect,
                                     uint64_t value_bytes);
bool rkv_appends_next(struct rkv_appends *appends, struct rkv_bytes *added);

#endif
