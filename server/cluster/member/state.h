/* What the member's files share. Unless it says otherwise, all is for the member's own thread,
 * which takes turns: it reads etcd, acts on that view, and makes at most one edit. */
#ifndef RKV_SERVER_CLUSTER_MEMBER_STATE_H
#define RKV_SERVER_CLUSTER_MEMBER_STATE_H

#include "common/base/clock.h"
#include "server/cluster/identity.h"
#include "server/cluster/member.h"
#include "server/replication/worker.h"
#include "server/runtime/thread.h"
#include "server/storage/copies.h"

/* Safety holds while no clock runs more than one part in this faster than another. */
#define RKV_LEASE_DRIFT_PARTS 32

/* One term as a primary. It is all zeros otherwise. */
struct rkv_primary {
    uint32_t group;
    uint64_t term;
    uint64_t era;      /* 0 until it has one */
    uint64_t mark_end; /* 0 until its first record is in the log */
    bool shown;        /* the authority has its slots */
    bool serving;
    bool lapsed, lacked_copies; /* as the log was last told */

    /* Until then, another server's readers may hold a lease for: */
    uint64_t inherited_ns; /* any slot */
    uint64_t gained_ns;    /* the slots in `gained` */
    bool gained[RKV_SLOTS];
    /* And until then, this one's may hold one for slots that it has lost. */
    uint64_t lost_ns;

    uint64_t sealed;            /* the attempt for which the moving slots take no writes */
    uint64_t sealed_end;        /* the position of their last */
    struct rkv_repl_job import; /* for the latest attempt that it has made */
    uint64_t retry_ns;          /* before which no failed job runs again */
};

/* What this server has told etcd of itself. */
struct rkv_announcer {
    struct rkv_presence said;
    uint64_t since_ns; /* since when etcd has had it without a gap; 0 if it may not */
    uint64_t said_ns, renewed_ns;
    unsigned ttl_s;
    bool urgent; /* others are waiting for its version */
};

struct rkv_member {
    const struct rkv_config *settings;
    char address[RKV_SHARD_NAME_BYTES];
    uint64_t boot;
    struct rkv_disk *disk;
    struct rkv_engine *engine;
    struct rkv_registry *registry;
    struct rkv_admin *admin;
    struct rkv_replica_progress *progress;
    struct rkv_repl_worker *worker;
    struct rkv_thread thread;
    struct rkv_authority authority;

    /* For any thread. The authority's slots and lease change under it too. */
    pthread_mutex_t mutex;
    pthread_cond_t alerted;
    bool wanted, stopping;
    struct rkv_membership membership; /* with epoch 0 while there is no cluster */
    struct rkv_standing {
        enum rkv_role role;
        const char *state;
        uint64_t term;
        unsigned copies, copies_required;
        bool reaches_etcd, registered;
        uint64_t fresh_until_ns; /* a lease after the latest view of etcd */
        struct rkv_error trouble, etcd_fault;
    } standing;
    bool in_sync;                /* or the primary */
    bool shard_slots[RKV_SLOTS]; /* those of its shard */

    struct rkv_cluster_view view;
    int64_t published; /* the revision of `membership` */
    struct rkv_membership next;
    struct rkv_replica_group watched; /* whose presences it reads */
    struct rkv_replica_group
        *group; /* in the view; NULL unless it has a replica that it can fill */
    unsigned self;
    struct rkv_cluster_config draft;
    int64_t doubted; /* the revision that its last edit was made on, and may yet replace */
    uint64_t next_turn_ns;

    struct rkv_node_identity identity;
    bool boot_recorded;
    bool has_keys; /* perhaps */
    bool stranger;
    struct rkv_error trouble, reported;
    uint64_t reported_ns;
    struct rkv_error etcd_fault; /* why etcd took no write in this turn, if it was asked to */
    struct rkv_announcer announcer;
    struct rkv_primary primary;
    struct rkv_repl_job job;
    uint64_t vacant_ns; /* since when the primary has been gone, or 0 */
};

static inline uint64_t rkv_lease_ns(const struct rkv_member *member)
{
    uint32_t ms = member->view.revision ? member->view.config.lease_ms : RKV_LEASE_MS_DEFAULT;
    return ms * RKV_NS_PER_MS;
}

/* A longer lease is how an operator allows for a slower etcd. */
static inline unsigned rkv_etcd_timeout_ms(const struct rkv_member *member)
{
    return (unsigned)rkv_max(1000, rkv_lease_ns(member) / RKV_NS_PER_MS * 2 / 3);
}

/* When every lease has ended that rests on an older cluster config than the view's. */
static inline uint64_t rkv_leases_end_ns(const struct rkv_member *member)
{
    return rkv_now_ns() + rkv_lease_ns(member) + rkv_lease_ns(member) / RKV_LEASE_DRIFT_PARTS;
}

static inline void rkv_look_again_by(struct rkv_member *member, uint64_t ns)
{
    member->next_turn_ns = rkv_min(member->next_turn_ns, ns);
}

/* ---- turn.c */

void *rkv_member_run(void *argument);

/* Copies the view's cluster config to the draft, and gives this server's replica group in that. */
struct rkv_replica_group *rkv_member_draft(struct rkv_member *member);

/* Whether the draft is known to have been stored. */
bool rkv_member_swap(struct rkv_member *member);

/* Points member->job, which it clears first, at a replica group's primary. */
void rkv_member_aim(struct rkv_member *member, enum rkv_repl_job_kind kind,
                    const struct rkv_replica_group *source);

/* ---- replica.c */

/* Sets `group`, `replica` and `stranger` from the view, and keeps the node identity. */
void rkv_find_placement(struct rkv_member *member);

/* ---- presence.c */

/* Also sets `standing`. */
void rkv_keep_presence(struct rkv_member *member);

/* ---- health.c */

/* Logs when a primary starts refusing requests for want of a lease or of copies, and when it stops.
 */
void rkv_report_refusals(struct rkv_member *member);

/* Why it is not ready, or refuses writes, or else what it last failed to do. With
 * none of these it leaves *trouble alone. For any thread. */
void rkv_member_find_trouble(struct rkv_member *member, struct rkv_error *trouble);

/* ---- succession.c: for a server with a replica that is not the primary */

void rkv_follow_or_claim(struct rkv_member *member);

/* ---- reign.c */

void rkv_lead(struct rkv_member *member);

/* Shows the view's map, with the slots and the lease that go with it. */
void rkv_publish(struct rkv_member *member);

/* Harmless unless it is a primary. */
void rkv_resign(struct rkv_member *member);

/* Stops answering and storing, without emptying the arena. For any thread once this one has ended.
 */
void rkv_stand_down(struct rkv_member *member);

/* Takes the draft's next era. False if there is none left. */
bool rkv_draft_era(struct rkv_member *member);

/* ---- moves.c: for a primary that serves */

/* Assigns the job that the move needs of it. Returns whether it has edited the draft. */
bool rkv_keep_move(struct rkv_member *member);

/* The draft that rkv_keep_move() gave a new attempt is stored. */
void rkv_begin_import(struct rkv_member *member);

/* Whether the disk may hold keys of slots that are about to be its own. */
bool rkv_is_importing(const struct rkv_member *member);

#endif
