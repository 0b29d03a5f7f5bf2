/* Who follows a primary, how far each has got, and so how far the log may commit. Workers report
 * what followers say. Only the member's thread decides which of them commits wait for. */
#ifndef RKV_SERVER_REPLICATION_PROGRESS_H
#define RKV_SERVER_REPLICATION_PROGRESS_H

#include <stdatomic.h>

#include "server/replication/group.h"
#include "server/replication/stream.h"

struct rkv_replica_progress;

/* One connection from a replica, or from the target of a move. Its sender sets wake(), and this
 * file the rest. */
struct rkv_follower {
    /* Once after each rkv_progress_park() that succeeded, from any thread, under a lock.
     */
    void (*wake)(struct rkv_follower *follower);
    bool moving;           /* it takes slots, and is no replica */
    bool slots[RKV_SLOTS]; /* which */
    bool needs_pages;      /* it needs a snapshot, as well as the log from `start` */
    uint64_t start;

    /* Its sender's: no log before this will be sent. It is 0 until that is known. */
    _Atomic uint64_t cursor;
    atomic_bool takes_snapshot; /* likewise */
    _Atomic uint64_t heard_ns;
    atomic_bool dismissed;
    bool parked;
    uint64_t position;                /* while parked: of all that it has been sent */
    struct rkv_progress_entry *entry; /* NULL once dismissed */
};

/* Both are called from any thread. */
struct rkv_progress_listener {
    void (*alert)(void *context); /* asks the member's thread to look soon */
    /* Under a lock: every replica, in sync or not, has made a promise since then. UINT64_MAX if
     * there is no replica. */
    void (*promised)(void *context, uint64_t since_ns);
    void *context;
};

enum rkv_status rkv_progress_open(struct rkv_disk *disk, struct rkv_progress_listener listener,
                                  struct rkv_replica_progress **progress, struct rkv_error *error);

/* Accepts NULL. */
void rkv_progress_close(struct rkv_replica_progress *progress);

/* ---- For workers */

enum rkv_status rkv_progress_attach(struct rkv_replica_progress *progress,
                                    const struct rkv_follow *follow, const char *address,
                                    struct rkv_follower *follower, struct rkv_error *error);

/* Dismisses it: it is sent nothing more, and is woken if it is parked. Harmless the second time. */
void rkv_progress_detach(struct rkv_replica_progress *progress, struct rkv_follower *follower);

/* Asks for wake() once there is more to send than `position`. False if there is already, or if it
 * has been dismissed. */
bool rkv_progress_park(struct rkv_replica_progress *progress, struct rkv_follower *follower,
                       uint64_t position);

void rkv_progress_acknowledge(struct rkv_replica_progress *progress, struct rkv_follower *follower,
                              uint64_t position);

/* It will not serve the shard within a lease of this time, by this server's clock. */
void rkv_progress_note_promise(struct rkv_replica_progress *progress, struct rkv_follower *follower,
                               uint64_t since_ns);

/* The replica is about to stop. It is dismissed once it has left the in-sync set. */
void rkv_progress_note_stopping(struct rkv_replica_progress *progress,
                                struct rkv_follower *follower);

/* It has this much of long values still to store, and gets time for that from now. */
void rkv_progress_allow_for(struct rkv_replica_progress *progress, struct rkv_follower *follower,
                            uint64_t bytes);

/* Whether etcd may promote it. */
bool rkv_progress_is_in_sync(struct rkv_replica_progress *progress,
                             const struct rkv_follower *follower);

/* The log has grown, or committed. */
void rkv_progress_notice(struct rkv_replica_progress *progress);

/* ---- For any thread */

/* The earliest position that a follower may yet ask for; UINT64_MAX if there is none. A replica
 * that is away counts, unless it is known to lack some of the log before `earliest`. */
uint64_t rkv_progress_first_needed(struct rkv_replica_progress *progress, uint64_t earliest);

/* A shard, and the other servers that have all its acknowledged writes. */
struct rkv_sound_copies {
    struct rkv_shard_identity shard;
    unsigned count;
    char addresses[RKV_COPIES_MAX][RKV_SHARD_NAME_BYTES];
};

/* Gives the replicas that are in sync and connected. False unless this server is a primary. */
bool rkv_progress_sound_copies(struct rkv_replica_progress *progress,
                               struct rkv_sound_copies *copies);

/* ---- For the member's thread */

/* Takes in what etcd has decided about the group that this server leads, and about a move of its
 * slots to another shard: `attempt` is 0 if none is being copied. No edit may be in doubt. */
void rkv_progress_update(struct rkv_replica_progress *progress, uint64_t cluster, uint32_t epoch,
                         const struct rkv_replica_group *group, uint64_t attempt,
                         const bool slots[RKV_SLOTS]);

/* Dismisses everyone, and leaves the commit watermark where it is. */
void rkv_progress_clear(struct rkv_replica_progress *progress);

/* Edits the replica group: replicas that have failed leave the in-sync set, and those that have
 * caught up join it. Returns whether it changed anything. */
bool rkv_progress_review(struct rkv_replica_progress *progress, struct rkv_replica_group *draft,
                         uint64_t lease_ns);

/* Whether a replica that commits wait for said within the last lease that it is stopping, and is
 * still connected. */
bool rkv_progress_has_stopping(struct rkv_replica_progress *progress, uint64_t lease_ns);

/* Whether this replica is in sync, connected, and not stopping. */
bool rkv_progress_is_fit(struct rkv_replica_progress *progress, const char *address);

/* Whether every replica that commits wait for has this much. */
bool rkv_progress_all_have(struct rkv_replica_progress *progress, uint64_t position);

/* Whether the move's target has a complete copy and keeps up; if so, how much it has. */
bool rkv_progress_target_is_ready(struct rkv_replica_progress *progress, uint64_t lease_ns,
                                  uint64_t *position);

#endif
