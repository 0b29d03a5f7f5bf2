/* The store of record: a log whose segments also keep the values, and an index of them in LMDB.
 *
 * It is a whole ordered map by itself. Gets and scans see committed changes whether or not a
 * checkpoint has moved them into LMDB, so the arena is only a cache of it and may drop any key at
 * any time. Unless it says otherwise, a call is for any thread and never waits for the disk. */
#ifndef RKV_SERVER_DISK_H
#define RKV_SERVER_DISK_H

#include <stdbool.h>
#include <stdio.h>
#include <sys/uio.h>

#include "common/base/error.h"
#include "common/base/list.h"

#define RKV_DRIVES_MAX 16

struct rkv_disk;
struct rkv_disk_job;

/* Where a value lies in a segment. `bytes` leaves out the checksums among a long one's. */
struct rkv_extent {
    uint64_t segment;
    uint32_t offset, bytes;
};

/* Names a long value. The collector may move its extent, but its id stays. Appends make it longer
 * than its extent. */
struct rkv_reference {
    uint64_t id, bytes;
    struct rkv_extent extent;
};

/* Keeps a long value on the disk: one just written, for a put to refer to, or one being read. */
struct rkv_blob;

/* The most descriptors that an open disk adds, however many requests wait for it. */
uint64_t rkv_disk_descriptors_max(unsigned lanes);

/* What a member of an etcd cluster adds; see server/storage/copies.h. */
struct rkv_disk_sharing {
    uint64_t backlog_bytes;
    void *context;
    /* May refuse a change, from many threads at once; see rkv_disk_positions(). A flush has an
     * empty key. */
    enum rkv_status (*screen)(void *context, struct rkv_bytes key, struct rkv_error *error);
    /* From rkv_disk_poll(), with no lock held: more has been appended, or committed. */
    void (*moved)(void *context);
    /* With no lock held: sets, for each of RKV_SLOTS, whether a backup made now holds its keys. It
     * may refuse the backup. NULL keeps them all. */
    enum rkv_status (*backup_slots)(void *context, bool *slots, struct rkv_error *error);
    /* The most that the archive may take of the disk, or 0 for none. It needs first_needed(), which
     * gives the earliest position that a follower may yet ask for, or UINT64_MAX. The log before
     * `earliest` is lost. */
    uint64_t archive_bytes;
    uint64_t (*first_needed)(void *context, uint64_t earliest);
    /* Optional; from the disk's threads, with no lock held. The key's value is damaged, as `cause`
     * says. `job` is NULL, or the get or read that met it. By returning true, the callee takes that
     * job over: it must start it again with `unaided` set, or call its done(). */
    bool (*damaged)(void *context, struct rkv_bytes key, struct rkv_disk_job *job,
                    const char *cause);
};

struct rkv_disk_options {
    const char *directory;               /* created if absent, and locked */
    const char *const *more_directories; /* one for each further drive, up to a NULL; or NULL */
    const char *backup_directory;        /* NULL if rkv_disk_backup() will not be called */
    bool sync; /* false: a change is committed as soon as it is appended */
    bool try_io_uring;
    /* Queues of tickets: one for each worker, and a last one for background threads; 0 means 1. Any
     * thread may use any lane, but it is fastest when each has its own. */
    unsigned lanes;
    uint64_t log_bytes_max;        /* 0 for the default; also bounds the memory of the memtables */
    _Atomic uint64_t budget_bytes; /* bounds rkv_disk_used_bytes(); 0 for no bound */
    _Atomic bool evicts;      /* someone deletes keys to keep the budget, so puts wait for that */
    unsigned trees;           /* that a new directory's index is divided into; 0 for the default */
    uint64_t (*now_ms)(void); /* the clock of expiry times */
    struct rkv_disk_sharing sharing; /* all zeros outside a cluster; it needs `sync` */
    /* Optional. A stamp names a directory with one set of keys. These give the stamp that it has
     * and the one that it is about to get with no key changed: after recovery, and once it has been
     * closed cleanly. */
    void (*stamped)(void *context, uint64_t stamp, uint64_t next);
    void *stamp_context;
};

/* Waits: migrates an older format, replays the log, and makes what it replayed durable. */
enum rkv_status rkv_disk_open(const struct rkv_disk_options *options, struct rkv_disk **disk,
                              struct rkv_error *error);

/* Waits: syncs and checkpoints everything, so that the next start has nothing to replay. No ticket
 * or job may be outstanding. It frees the disk even when it fails. */
enum rkv_status rkv_disk_close(struct rkv_disk *disk, struct rkv_error *error);

/* These two wait, are for directories that no server is using, and change nothing in them. Of the
 * options they take the directories alone. */

/* Verifies everything, and reports each fault. */
enum rkv_status rkv_disk_check(const struct rkv_disk_options *options, struct rkv_error *error);

/* Copies all that is sound to the new directory `target`. Writes a line to `list` for each key that
 * is lost, or that may hold an older value than its last. */
enum rkv_status rkv_disk_repair(const struct rkv_disk_options *options, const char *target,
                                FILE *list, struct rkv_error *error);

/* ---- Changes */

enum rkv_change_kind {
    RKV_CHANGE_PUT = 1,
    RKV_CHANGE_DELETE = 2,
    RKV_CHANGE_EXPIRY = 3, /* an existing key keeps its value, under a new expiry and version */
    RKV_CHANGE_FLUSH = 4,
    RKV_CHANGE_MARK = 5,   /* changes no key, and only carries a version */
    RKV_CHANGE_APPEND = 6, /* as a change of expiry, and adds to the end of a long value */
};

struct rkv_change {
    enum rkv_change_kind kind;
    struct rkv_bytes key;
    struct rkv_bytes value; /* put: up to RKV_INLINE_BYTES_MAX; append: what it adds; copied */
    struct rkv_blob
        *blob;          /* put: in place of `value`, from RKV_JOB_WRITE_BLOB; still the caller's */
    bool damaged;       /* put: in place of either; reads of the key fail */
    uint64_t offset;    /* append: the value's length until now */
    uint64_t expiry_ms; /* 0 for never */
    uint64_t old_expiry_ms; /* change of expiry, append: the key's expiry until now */
    bool keeps_version;     /* it was made on another server, as `version` */
    uint64_t version;
    enum rkv_type type; /* put; any other change keeps the key's */
};

/* A lane, and a position in the log such as a ticket's `end`. */
struct rkv_ticket_place {
    unsigned lane;
    uint64_t end;
};

/* How the disk tells a writer that its change is committed. */
struct rkv_ticket {
    struct rkv_list node; /* the disk's */
    unsigned lane;        /* set by the caller */
    /* Set by rkv_disk_append(): the position in the log after its changes, and the first's version.
     * Both are set before the ticket can be called. */
    uint64_t end, version;
    /* The caller clears it. Set before the call if the change commits with too few copies: it takes
     * effect, but must be answered with RKV_OUTCOME_UNKNOWN and this cause. */
    const char *unconfirmed;
    /* Called with RKV_OK, or RKV_OUTCOME_UNKNOWN and its cause, with no lock held that an append or
     * a job needs. A lane's tickets are called one at a time in log order, and different lanes side
     * by side. Another thread may call it before rkv_disk_append() has returned.
     *
     * It returns zeros when it is done, and the disk never touches the ticket again. Or it names an
     * earlier place, such as that of an earlier write of its key. The disk then runs that lane
     * until its tickets up to there have returned, and calls this ticket again. */
    struct rkv_ticket_place (*committed)(struct rkv_ticket *ticket, enum rkv_status status,
                                         const char *cause);
};

/* Gives the change the next version, higher than any this directory has issued, and queues it.
 * Without `sync` it is committed on return, and the ticket is not kept. A refusal changes nothing:
 *   RKV_BUSY       checkpoints, syncs or the making of room lag; try again in a millisecond
 *   RKV_FULL       no room on the disk or in the budget; deletes and flushes draw on a reserve
 *   RKV_NOT_FOUND  a change of expiry came too late: the key has expired by now_ms()
 *   RKV_IO         a write or sync has failed, and nothing more is accepted */
enum rkv_status rkv_disk_append(struct rkv_disk *disk, const struct rkv_change *change,
                                struct rkv_ticket *ticket, struct rkv_error *error);

/* The same for several changes, at least one, which take consecutive versions from the ticket's.
 * They are all or nothing: in a refusal, to gets and scans, and across a crash. RKV_TOO_LARGE if,
 * with 32 B each, they come to over 1/16 of the log or 8 MiB. A long value counts as 32 B. */
enum rkv_status rkv_disk_append_all(struct rkv_disk *disk, const struct rkv_change *changes,
                                    size_t count, struct rkv_ticket *ticket,
                                    struct rkv_error *error);

/* The most that one append may add. */
uint64_t rkv_disk_append_bytes_max(const struct rkv_disk *disk);

/* Moves the log on, and calls the committed tickets of `lane`; lane 0 also serves the last lane.
 * Each worker calls it on every turn of its loop, so it is cheap when there is nothing to do.
 * Returns whether it did anything, or is about to: after true, call it again before sleeping. The
 * thread that started a write is interrupted when it ends, so its waits may return EINTR. */
bool rkv_disk_poll(struct rkv_disk *disk, unsigned lane);

/* Signals, edge-triggered, that rkv_disk_poll() has work for `lane`. The lane's worker watches it,
 * and never reads it. Lane 0's must be watched; the last lane's need not be. */
int rkv_disk_descriptor(const struct rkv_disk *disk, unsigned lane);

/* ---- Jobs, which the disk's own threads run */

struct rkv_disk_item {
    struct rkv_bytes key;
    struct rkv_bytes value; /* verified; empty for a long value, and if it was not asked for */
    uint64_t value_bytes;   /* over RKV_INLINE_BYTES_MAX for a long value */
    uint64_t version, expiry_ms;
    enum rkv_type type;
    struct rkv_reference reference; /* of a long value */
    const char *damage; /* scan: if not NULL, why the value cannot be had; it names the key */
};

enum rkv_job_kind {
    /* Visits `key`, or ends RKV_NOT_FOUND. */
    RKV_JOB_GET,
    /* Visits keys in order from `key` (or the first, if it is empty) until visit() says stop. */
    RKV_JOB_SCAN,
    /* Writes `pieces`, a long value of `key`, and sets `blob`. The value is durable before any put
     * that refers to it. RKV_BUSY if room is being made. */
    RKV_JOB_WRITE_BLOB,
    /* Fills `pieces` from `offset` of the long value `reference`, which `key` had. RKV_NOT_FOUND if
     * that is gone, since the key has changed. */
    RKV_JOB_READ_BLOB,
    /* Ends once all that was committed before it is in LMDB, and the space that frees is counted.
     */
    RKV_JOB_CHECKPOINT,
    /* Is part of a struct rkv_log_read; see copies.h. */
    RKV_JOB_READ_LOG,
};

/* A get or scan sees no change that is uncommitted, and no expired key. It sees every change whose
 * ticket had been called, or was being called, when it was started (without `sync`: every change
 * appended by then). It is not done until the tickets of all the changes it saw have returned. */
struct rkv_disk_job {
    struct rkv_list node; /* the disk's */
    enum rkv_job_kind kind;
    struct rkv_bytes key;
    struct rkv_bytes before; /* scan: unless it is empty, the end of the range */
    bool after_key;          /* scan: leave out `key` itself */
    bool with_values;        /* scan */
    bool head_only;          /* get: do not read the value */
    bool with_expired;       /* also visit keys that have expired and are not yet reaped */
    bool keeps_blob;         /* get: if the value is long, set `blob` */
    bool impatient;          /* it does not wait while damage that it meets is repaired */
    bool unaided;            /* damage that it meets is not passed to sharing.damaged() */
    struct rkv_reference reference;
    uint64_t offset;
    const struct iovec *pieces;
    size_t piece_count;
    struct rkv_blob *blob;
    /* Both run on a thread of the disk's. visit() may take the store's locks; its item lasts for
     * the call, and it returns whether to go on. done() is the disk's last touch of the job. */
    bool (*visit)(struct rkv_disk_job *job, const struct rkv_disk_item *item);
    void (*done)(struct rkv_disk_job *job, enum rkv_status status, const char *cause);
};

/* Callers bound how many they have outstanding. Blobs and checkpoints do not hold up gets. */
void rkv_disk_start(struct rkv_disk *disk, struct rkv_disk_job *job);

/* Accepts NULL. */
void rkv_blob_release(struct rkv_blob *blob);

/* ---- Backups and counts */

#define RKV_PATH_BYTES 4096

/* Starts copying all that is committed to a new directory, whose path it gives. The directory takes
 * that name only when it is complete and durable. RKV_BUSY while a backup is running. */
enum rkv_status rkv_disk_backup(struct rkv_disk *disk, char path[RKV_PATH_BYTES],
                                struct rkv_error *error);

/* What a key counts for against the budget: the most that it takes of the disk for long. */
uint64_t rkv_disk_charge(size_t key_bytes, uint64_t value_bytes, bool expires);

struct rkv_disk_use {
    uint64_t bytes;        /* charged; a checkpoint takes off what was overwritten or deleted */
    uint64_t wanted_bytes; /* the largest charge that the budget has refused since the last look */
    uint64_t removals;     /* keys deleted or expired since the start */
};

struct rkv_disk_use rkv_disk_use(struct rkv_disk *disk);
uint64_t rkv_disk_used_bytes(struct rkv_disk *disk);

/* For appends that begin from now on. The size of the log stays as it was opened. */
void rkv_disk_set_budget(struct rkv_disk *disk, uint64_t bytes, bool evicts);

/* As an append with this charge would be judged by the budget. */
enum rkv_status rkv_disk_check_budget(struct rkv_disk *disk, uint64_t charge,
                                      struct rkv_error *error);

/* Keys in LMDB, as of the last checkpoint. Straight after rkv_disk_open(), that is all of them. */
uint64_t rkv_disk_keys(struct rkv_disk *disk);

/* Whether it refuses every write until a restart. */
bool rkv_disk_has_failed(struct rkv_disk *disk);

/* Of the log's groups, as they go on being counted. */
const struct rkv_durations *rkv_disk_sync_durations(const struct rkv_disk *disk);

/* Writes lines of "name value" and returns their length. Among them: backup_state (none, running,
 * done or failed), backup_path, backup_bytes, backup_size_bytes and, if it failed, backup_error.
 */
size_t rkv_disk_stats(struct rkv_disk *disk, char *out, size_t capacity);

#endif
