/* An open disk. Each part is owned by the file of its name, and calls only parts listed below it:
 *
 *   append        checks a change, and admits it or says what it must wait for
 *   jobs          the threads that run gets and scans (read.c), and move long values
 *   backup        copies a snapshot
 *   maintenance   keeps room ahead of the writers, and decides when to checkpoint
 *   checkpointer  freezes the memtable, and has checkpoint.c apply it to LMDB
 *   log_writer    writes the stream to the log in groups, and says how much is committed
 *   backlog       the newest part of the stream, for replicas
 *   space         room in LMDB's file
 *   stream        gives changes their order, and holds them in memtables
 *   log           the log's files
 *   health        whether the disk has failed
 *   lanes         the tickets of writes that wait to be committed
 *
 * Each also implements the calls of disk.h and copies.h that concern it.
 *
 * A position is a count of bytes in this boot's stream of records.
 *
 * rkv_PART_open() sets the part's member of the disk, and the part must be closed even if that
 * fails. rkv_PART_close() accepts NULL. A part with nothing else to release is just freed. */
#ifndef RKV_SERVER_DISK_PARTS_H
#define RKV_SERVER_DISK_PARTS_H

#include <stdlib.h>

#include "server/storage/copies.h"
#include "server/storage/directory.h"
#include "server/storage/tree.h"

/* What may be appended and not yet durable. Without `sync`, this is what a crash can lose. */
#define RKV_UNSYNCED_BYTES_MAX (8 * RKV_MIB)
#define RKV_UNSYNCED_MS_MAX 1000

/* For what threads write side by side: a pair of cache lines, since processors fetch both. */
#define RKV_APART _Alignas(128)

/* The settings and the pointers do not change once it is open. */
struct rkv_disk {
    struct rkv_disk_options
        options; /* with defaults filled in; its paths last only while opening */
    uint64_t memtable_bytes_max, append_bytes_max;
    uint64_t txn_bytes; /* about how many bytes of pages an LMDB transaction may change */

    struct rkv_disk_jobs *jobs;
    struct rkv_backup *backup;
    struct rkv_maintenance *maintenance;
    struct rkv_checkpointer *checkpointer;
    struct rkv_log_writer *log_writer;
    struct rkv_backlog *backlog; /* NULL outside a cluster */
    struct rkv_space *space;
    struct rkv_log_stream *stream;
    struct rkv_log *log;
    struct rkv_disk_health *health;
    struct rkv_lanes *lanes;

    struct rkv_directory directory;
    struct rkv_tree tree;
    struct {
        _Atomic uint64_t busy_refusals, full_refusals, damaged_reads, replayed_changes;
        _Atomic uint64_t checkpoints, checkpoint_ns, expired_keys;
    } counts; /* for stats.c */
};

/* Zeroed, and aligned for RKV_APART. NULL, with the error set, if there is no memory. */
static inline void *rkv_part_allocate(size_t bytes, struct rkv_error *error)
{
    void *part = aligned_alloc(128, rkv_round_up(bytes, 128));
    if (!part)
        rkv_fail(error, RKV_NO_RESOURCES, "no memory to open the data directory");
    return part ? memset(part, 0, bytes) : NULL;
}

/* a - b, or 0 if b is larger. */
static inline uint64_t rkv_minus(uint64_t a, uint64_t b)
{
    return a > b ? a - b : 0;
}

#endif
