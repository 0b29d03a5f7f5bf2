/* An open disk. Each part is owned by the file of its name, and calls only parts listed below it:
 *
 *   append        checks a change, and admits it or says what it must wait for
 *   jobs          the threads that run gets (get.c) and scans (scan.c), and move long values
 *   backup        copies a snapshot
 *   maintenance   keeps room ahead of the writers, and decides when to checkpoint
 *   collector     moves what is live out of segments that are mostly garbage
 *   checkpointer  freezes the memtable, and has checkpoint.c apply it to the index
 *   log_writer    writes the stream to the log in groups, and says how much is committed
 *   blobs         writes long values, which do not go through the log
 *   archive       keeps on disk what leaves the backlog while a replica needs it
 *   backlog       the newest part of the stream, for replicas
 *   space         room in the index's files
 *   stream        gives changes their order, and holds them in memtables
 *   log           the log's segments
 *   health        whether the disk has failed
 *   lanes         the tickets of writes that wait to be committed
 *   store         what is on the disk: the manifest, the index and the segments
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
#include "server/storage/store.h"

/* What may be appended and not yet durable. Without `sync`, this is what a crash can lose. */
#define RKV_UNSYNCED_BYTES_MAX (8 * RKV_MIB)
#define RKV_UNSYNCED_MS_MAX 1000

/* For what threads write side by side: a pair of cache lines, since processors fetch both. */
#define RKV_APART _Alignas(128)

/* The settings, but for the budget, and the pointers do not change once it is open. */
struct rkv_disk {
    struct rkv_disk_options
        options;            /* with defaults filled in; its paths last only while opening */
    uint64_t working_bytes; /* of the log: less than its limit, where a budget is small */
    uint64_t memtable_bytes_max, append_bytes_max;
    uint64_t txn_bytes; /* about how many bytes of pages an LMDB transaction may change */

    struct rkv_disk_jobs *jobs;
    struct rkv_backup *backup;
    struct rkv_maintenance *maintenance;
    struct rkv_collector *collector;
    struct rkv_checkpointer *checkpointer;
    struct rkv_log_writer *log_writer;
    struct rkv_blobs *blobs;
    struct rkv_archive *archive; /* both are NULL outside a cluster */
    struct rkv_backlog *backlog;
    struct rkv_space *space;
    struct rkv_log_stream *stream;
    struct rkv_log *log;
    struct rkv_disk_health *health;
    struct rkv_lanes *lanes;

    struct rkv_directory directory;
    struct rkv_store store;
    struct {
        _Atomic uint64_t busy_refusals, full_refusals, damaged_reads, replayed_changes;
        _Atomic uint64_t checkpoints, checkpoint_ns, expired_keys, moved_bytes, collector_ns;
        _Atomic uint64_t wanted_bytes; /* see struct rkv_disk_use */
    } counts;                          /* for stats.c */
};

/* See sharing.damaged(). */
static inline bool rkv_disk_tell_of_damage(const struct rkv_disk *disk, struct rkv_bytes key,
                                           struct rkv_disk_job *job, const char *cause)
{
    const struct rkv_disk_sharing *sharing = &disk->options.sharing;
    return sharing->damaged && sharing->damaged(sharing->context, key, job, cause);
}

/* Zeroed, and aligned for RKV_APART. NULL, with the error set, if there is no memory. */
static inline void *rkv_part_allocate(size_t bytes, struct rkv_error *error)
{
    void *part = aligned_alloc(128, rkv_round_up(bytes, 128));
    if (!part)
        rkv_fail(error, RKV_NO_RESOURCES, "no memory to open the data directory");
    return part ? memset(part, 0, bytes) : NULL;
}

/* How many threads there are for gets and scans, and as many again for long values. Any of them may
 * hold one of a tree's 126 readers. */
#define RKV_POOL_THREADS_MAX 56

static inline unsigned rkv_pool_threads(unsigned lanes)
{
    return (unsigned)rkv_min(rkv_max(lanes, 4), RKV_POOL_THREADS_MAX);
}

#endif
