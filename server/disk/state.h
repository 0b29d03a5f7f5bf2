/* An open disk, as its parts share it:
 *
 *   append.c      admits changes, and gives them their order
 *   commit.c      writes them to the log in groups, and calls their tickets
 *   copies.c      what replication needs of the log
 *   checkpoint.c  freezes the table of changes, and folds it into LMDB
 *   upkeep.c      keeps room ahead in the log and in LMDB, and decides when to fold
 *   missing.c     notices files that have been deleted or replaced
 *   read.c        gets and scans, over the tables and LMDB
 *   jobs.c        the threads that run jobs
 *   backup.c      copies a snapshot
 *
 * A position is a count of bytes in this boot's stream of records. Locks are taken in the order
 * index_mutex or space_mutex, then mutex. No one waits for the disk while holding `mutex`. */
#ifndef RKV_SERVER_DISK_STATE_H
#define RKV_SERVER_DISK_STATE_H

#include "common/cluster/slot.h"
#include "server/disk/backlog.h"
#include "server/disk/copies.h"
#include "server/disk/directory.h"
#include "server/disk/log.h"
#include "server/disk/table.h"
#include "server/disk/thread.h"
#include "server/disk/tree.h"
#include "server/metrics/histogram.h"

#define RKV_POOL_THREADS 4

/* What may be appended and not yet durable. Without `sync`, this is what a crash can lose. */
#define RKV_UNSYNCED_BYTES_MAX (8 * RKV_MIB)
#define RKV_UNSYNCED_MS_MAX 1000

struct rkv_pool {
    struct rkv_disk *disk;
    pthread_mutex_t mutex;
    pthread_cond_t work;
    struct rkv_list jobs, released_blobs;
    bool stopping;
    struct rkv_thread threads[RKV_POOL_THREADS];
};

enum rkv_backup_state {
    RKV_BACKUP_NONE,
    RKV_BACKUP_RUNNING,
    RKV_BACKUP_DONE,
    RKV_BACKUP_FAILED,
};

struct rkv_backup {
    char parent[RKV_PATH_BYTES]; /* absolute */
    char name[64];
    enum rkv_backup_state state;
    bool requested; /* and the next checkpoint is to give it a snapshot */
    bool copying;   /* from that snapshot */
    struct rkv_txn snapshot;
    struct rkv_tree_state tree_state; /* the snapshot's */
    uint64_t tree_bytes;
    bool slots[RKV_SLOTS]; /* whose keys it holds */
    struct rkv_thread thread;
    _Atomic uint64_t bytes;
    uint64_t bytes_total;
    struct rkv_error error;
};

/* Whoever holds `busy` writes the log: a worker, or without `sync` a thread of the disk's. */
struct rkv_pump {
    _Atomic bool busy, writing;
    _Atomic uint64_t cut;   /* the position up to which groups have been started */
    struct rkv_group group; /* the last of them */
    uint64_t whole;         /* the end of the last transaction that they complete */
    uint64_t took_ns;       /* to write the last */
    uint64_t started_ns;
    _Atomic uint64_t awaited_changes, linger_until_ns; /* see lingering() in commit.c */
};

struct rkv_disk {
    /* Set when it is opened. */
    bool sync;
    uint64_t (*now_ms)(void);
    uint64_t log_bytes_max, table_bytes_max, txn_bytes, append_bytes_max;
    struct rkv_disk_sharing sharing;
    int signal_fd, watch_fd;
    struct rkv_directory directory;
    struct rkv_tree tree;
    struct rkv_inode tree_inode, blobs_inode;
    struct rkv_writer *writer;
    struct rkv_thread flusher, checkpointer, keeper;
    struct rkv_pool readers, blob_workers;
    struct rkv_pump pump;
    _Atomic uint64_t next_blob_id;

    /* Guards the tables' runs. Changing which tables there are takes both this and `mutex`. */
    pthread_mutex_t index_mutex;
    struct rkv_table *active, *frozen;

    /* Held while LMDB's file is extended or trimmed. */
    pthread_mutex_t space_mutex;

    /* Guards all the rest. What is atomic may be read without it. */
    pthread_mutex_t mutex;
    pthread_cond_t progress, flusher_work, checkpoint_work, keeper_work;
    struct rkv_log log;
    struct rkv_list tickets;
    uint64_t version;       /* of the last record */
    uint64_t version_floor; /* none lower is issued */
    _Atomic uint64_t changes, appended;
    _Atomic uint64_t announced; /* `appended`, when sharing.moved() was last called for it */
    _Atomic uint64_t synced;    /* the end of the last transaction that is durable */
    _Atomic uint64_t gate;      /* nothing past it is committed */
    struct rkv_backlog backlog;
    uint64_t horizon_max_ms;
    _Atomic uint64_t visible; /* committed: gets see this much */
    _Atomic uint64_t settled; /* durable, and its tickets have returned */
    uint64_t durable;
    uint32_t durable_slot;
    uint64_t unsynced_since_ns, uncut_since_ns; /* without `sync`: of the oldest such change */
    uint64_t horizon_ms;                        /* keys that expired by then may have been reaped */
    uint64_t log_mark;                          /* log.written_bytes when `active` was new */

    struct rkv_tree_usage usage;
    uint64_t reserved_bytes; /* how much of LMDB's file has disk space behind it */
    uint64_t refused_bytes;  /* what a transaction that waits for room needs of it */
    uint64_t unlogged_bytes; /* the largest transaction that waits for room in the log */
    uint64_t grace_until_ns; /* see refuse_for_space() in append.c */
    bool cramped;            /* the disk would not give LMDB's file the room that it needs */
    bool log_cramped;        /* nor the log another segment */
    bool fold_blocked;       /* a checkpoint is waiting for room */
    bool reported_full;

    struct rkv_list checkpoint_jobs;
    bool checkpoint_wanted;
    uint64_t checkpoints_started, checkpoints_ended, checkpoint_awaited;
    _Atomic unsigned fold_progress;
    bool keeper_wanted, keeper_idle;
    struct rkv_backup backup;

    _Atomic bool stopping, failed;
    struct rkv_error failure; /* constant once `failed` is set */

    struct {
        uint64_t syncs, busy, full, checkpoints, checkpoint_ns, reaped, replayed;
    } counts;
    struct rkv_durations sync_durations;
    _Atomic uint64_t damaged_reads;
};

/* Those marked "locked" need `mutex`. */

/* disk.c. From now on nothing is accepted or acknowledged. */
void rkv_disk_fail(struct rkv_disk *disk, const struct rkv_error *cause);

/* commit.c */
void *rkv_flusher_run(void *argument);
void rkv_tickets_abandon(struct rkv_disk *disk, const char *cause); /* holding the pump */

/* append.c. Without a ticket the changes are not screened. Sets *end to the position after them. */
enum rkv_status rkv_append(struct rkv_disk *disk, const struct rkv_change *changes, size_t count,
                           struct rkv_ticket *ticket, uint64_t *end, struct rkv_error *error);
uint64_t rkv_active_fill(const struct rkv_disk *disk); /* locked; against table_bytes_max */

/* checkpoint.c */
void *rkv_checkpointer_run(void *argument);
uint64_t rkv_horizon_now(const struct rkv_disk *disk); /* locked; what a fold might reap up to */
void rkv_checkpoint_request(struct rkv_disk *disk);    /* locked */
void rkv_checkpoint_await(struct rkv_disk *disk);      /* one that starts from now on */
enum rkv_status rkv_checkpoint_freeze(struct rkv_disk *disk, struct rkv_error *error);
enum rkv_status rkv_checkpoint_fold(struct rkv_disk *disk, struct rkv_error *error);
enum rkv_status rkv_checkpoint_collect(struct rkv_disk *disk, struct rkv_error *error);

/* upkeep.c */
void *rkv_keeper_run(void *argument);
void rkv_keeper_wake(struct rkv_disk *disk);              /* locked */
uint64_t rkv_space_owed(const struct rkv_disk *disk);     /* locked; to unfolded changes */
bool rkv_space_admits_a_put(const struct rkv_disk *disk); /* locked */
bool rkv_space_admits(struct rkv_disk *disk, uint64_t puts, uint64_t logged_bytes); /* locked */
void rkv_space_extend(struct rkv_disk *disk);
void rkv_space_trim(struct rkv_disk *disk);

/* missing.c. The checks fail the disk. The first is cheap unless a name in the directory has gone.
 */
enum rkv_status rkv_missing_prepare(struct rkv_disk *disk, struct rkv_error *error);
void rkv_missing_check_if_changed(struct rkv_disk *disk);
void rkv_missing_check_all(struct rkv_disk *disk);

/* read.c. `buffer` has RKV_INLINE_BYTES_MAX. */
enum rkv_status rkv_read_job(struct rkv_disk *disk, struct rkv_disk_job *job, char *buffer,
                             struct rkv_error *error);

/* jobs.c */
void rkv_pool_init(struct rkv_pool *pool, struct rkv_disk *disk);
enum rkv_status rkv_pool_start(struct rkv_pool *pool, const char *name, struct rkv_error *error);
void rkv_pool_stop(struct rkv_pool *pool);

/* backup.c. For the checkpointer, after the checkpoint that a backup asked for, with its outcome.
 */
void rkv_backup_launch(struct rkv_disk *disk, enum rkv_status status, struct rkv_error *error);

#endif
