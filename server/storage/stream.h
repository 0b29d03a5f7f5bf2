/* This boot's stream of records: it gives each change a position and a version, and keeps it in a
 * memtable until a checkpoint has put it in LMDB.
 *
 * An append takes no lock but its lane's. It claims its bytes and versions with one atomic
 * operation, out of a credit that was checked against every limit beforehand, and then copies its
 * records beside those of other threads. When the credit runs out, the next append takes the
 * stream's mutex, waits for the copies in progress, and asks for a new one. */
#ifndef RKV_SERVER_DISK_STREAM_H
#define RKV_SERVER_DISK_STREAM_H

#include "server/storage/log.h"
#include "server/storage/memtable.h"

enum rkv_status rkv_stream_open(struct rkv_disk *disk, struct rkv_error *error);
void rkv_stream_close(struct rkv_log_stream *stream);

/* After the checkpoint that ends recovery: begins again at position 0. */
void rkv_stream_restart(struct rkv_log_stream *stream, uint64_t version);

/* Exact, as of a moment when no append was in progress. */
struct rkv_stream_state {
    uint64_t appended, changes;
    struct rkv_record_tally active, frozen; /* of the two memtables */
    bool checkpointing;                     /* there is a frozen one */
    uint64_t fill;                          /* of the active one, against memtable_bytes_max */
    uint64_t horizon_ms;                    /* keys that expired by then may be gone from LMDB */
    uint64_t horizon_max_ms;                /* see rkv_stream_horizon_max_ms() */
    uint64_t used_bytes;                    /* see rkv_disk_used_bytes() */
    uint64_t removals, blob_bytes;          /* since the start */
    struct rkv_log_state log;
};

/* Revokes the credit, so whatever the caller changed beforehand counts for the next append. */
struct rkv_stream_state rkv_stream_state(struct rkv_log_stream *stream);

/* ---- Appending */

struct rkv_append {
    const struct rkv_change *changes;
    size_t count;
    struct rkv_ticket *ticket; /* NULL for the member's own changes, which are not screened */
    uint64_t bytes, puts;
    uint64_t charge;        /* against a budget, if there is one */
    uint64_t old_expiry_ms; /* the first among keys whose expiry it changes, or UINT64_MAX */
    bool keeps_versions, has_blob;
    bool keeps_values;     /* in the log's segments */
    uint64_t end, version; /* set by the stream; `end` stays 0 until it has a place */
};

/* What may be appended without asking again. */
struct rkv_append_credit {
    uint64_t bytes, changes;
    uint64_t until_ns; /* by CLOCK_MONOTONIC_COARSE; 0 for no end */
};

/* Under the stream's mutex: refuses an append, or admits it and says what may follow it. */
typedef enum rkv_status rkv_admit(struct rkv_disk *disk, const struct rkv_append *append,
                                  const struct rkv_stream_state *state,
                                  struct rkv_append_credit *credit, struct rkv_error *error);

/* What a change takes of the stream. */
uint64_t rkv_change_bytes(const struct rkv_change *change);

enum rkv_status rkv_stream_append(struct rkv_log_stream *stream, struct rkv_append *append,
                                  rkv_admit *admit, struct rkv_error *error);

/* ---- Reading */

struct rkv_stream_tail {
    uint64_t claimed; /* records before it may still be being copied */
    uint16_t tickets; /* how many appends have had one; it wraps */
};

/* These two take no lock. All records before the watermark are whole. */
struct rkv_stream_tail rkv_stream_tail(const struct rkv_log_stream *stream);
uint64_t rkv_stream_watermark(const struct rkv_log_stream *stream);

/* Waits for the appends that have been screened. Returns the position after them, up to which all
 * is whole, and gives the version there unless that is NULL. */
uint64_t rkv_stream_settle(struct rkv_log_stream *stream, uint64_t *version);

/* The bytes between two positions, or up to the end of the first's memtable. They last until the
 * checkpointer retires that. */
struct rkv_bytes rkv_stream_bytes(struct rkv_log_stream *stream, uint64_t from, uint64_t until);

/* Guards the memtables' indexes, and keeps a memtable from being frozen or retired. */
pthread_mutex_t *rkv_stream_index_mutex(struct rkv_log_stream *stream);

/* Under that mutex: indexes the memtables up to `visible`, and adds them to the view. */
enum rkv_status rkv_stream_view(struct rkv_log_stream *stream, uint64_t visible,
                                struct rkv_view *view, struct rkv_error *error);

/* ---- Checkpoints */

/* Checkpoints remove no key that expires after this; see rkv_disk_allow_reaping(). */
uint64_t rkv_stream_horizon_max_ms(struct rkv_log_stream *stream);

/* Starts a new memtable, and gives the one before, which lasts until it is retired. Moves the
 * horizon on to now, as far as it may go. */
enum rkv_status rkv_stream_freeze(struct rkv_log_stream *stream, struct rkv_memtable **frozen,
                                  struct rkv_error *error);

/* Drops the frozen memtable, if any. The keys in the index are now charged `stored_bytes`. */
void rkv_stream_retire(struct rkv_log_stream *stream, uint64_t stored_bytes);

#endif
