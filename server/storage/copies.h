/* What replication needs of a disk that was opened with `sharing`. All of it is for any thread.
 *
 * A position counts the bytes logged since this start, and is always the end of a transaction. The
 * version of a transaction's last record names the whole history up to it, since no two servers
 * issue the same one. Version 0 marks a copy that is not whole. */
#ifndef RKV_SERVER_DISK_COPIES_H
#define RKV_SERVER_DISK_COPIES_H

#include "server/storage/format.h"

/* A commit watermark that holds nothing back. */
#define RKV_NO_WATERMARK UINT64_MAX

/* Twice what may be uncommitted, so that a replica which commits wait for is never overrun. */
#define RKV_BACKLOG_BYTES_MIN (16 * RKV_MIB)

struct rkv_positions {
    uint64_t appended, synced, committed;
    uint64_t version; /* at `appended` */
};

/* `appended` covers every change that had passed sharing.screen(). So once the screen refuses some
 * writes, none of them can appear past it. */
struct rkv_positions rkv_disk_positions(struct rkv_disk *disk);

/* `synced` alone, which takes no lock. */
uint64_t rkv_disk_synced(const struct rkv_disk *disk);

/* Sets the commit watermark: nothing past it is committed until it is raised. Returns what is
 * committed already. */
uint64_t rkv_disk_set_watermark(struct rkv_disk *disk, uint64_t position);

/* Has a worker call rkv_disk_poll(), for a thread that will not. Without `sync`, wakes the thread
 * that writes the log. */
void rkv_disk_signal(struct rkv_disk *disk);

/* Calls every ticket; those not yet committed get RKV_OUTCOME_UNKNOWN. Their changes stay in the
 * log. */
void rkv_disk_abandon(struct rkv_disk *disk, const char *cause);

/* Sets `unconfirmed` in every ticket that is not yet committed. `cause` outlives them. */
void rkv_disk_unconfirm(struct rkv_disk *disk, const char *cause);

/* No lower version is issued from now on. */
void rkv_disk_raise_versions(struct rkv_disk *disk, uint64_t first);

/* Lets checkpoints drop keys that expired by then. At first they drop none, because a change of
 * expiry that another server accepted in time may be on its way. */
void rkv_disk_allow_reaping(struct rkv_disk *disk, uint64_t until_ms);

/* Takes that back, before the clock is stepped. */
void rkv_disk_forbid_reaping(struct rkv_disk *disk);

/* As rkv_disk_append_all(), but unscreened and with no ticket. Sets *end to the position after. */
enum rkv_status rkv_disk_append_own(struct rkv_disk *disk, const struct rkv_change *changes,
                                    size_t count, uint64_t *end, struct rkv_error *error);

/* The most that one transaction may take. Any record fits, with a mark after it. */
uint64_t rkv_disk_transaction_bytes_max(const struct rkv_disk *disk);

/* Whether the backlog holds all that follows the transaction with this version. */
bool rkv_disk_find_version(struct rkv_disk *disk, uint64_t version, uint64_t *position);

struct rkv_cut {
    uint64_t from, until; /* `until` may lie past the end */
    size_t bytes_wanted;  /* it stops at the first transaction's end past this */
    size_t room_before;

    char *memory; /* for the caller to free: `room_before`, and then the records */
    uint64_t end;
    uint64_t version;       /* at `end`; 0 if there are no records, and later ones exist */
    uint64_t reap_until_ms; /* for a copy that has reached `end`; 0 unless that is all there is */
};

/* Copies whole transactions. RKV_NOT_FOUND, with no message, if the backlog has lost the first. */
enum rkv_status rkv_disk_cut(struct rkv_disk *disk, struct rkv_cut *cut, struct rkv_error *error);

/* An RKV_JOB_READ_LOG: the same from the archive, which keeps on disk what has left the backlog and
 * a follower needs. It may give a few MiB more than is wanted. It ends with RKV_NOT_FOUND if the
 * archive lacks the first transaction, or with RKV_CORRUPT, after which it does. */
struct rkv_log_read {
    struct rkv_disk_job job;
    uint64_t after_version; /* if not 0, the job sets cut.from to the end of that transaction */
    struct rkv_cut cut;
};

/* Whether such a job is worth a try. A version of another history may pass. */
bool rkv_disk_may_have_archived(struct rkv_disk *disk, uint64_t version);

#endif
