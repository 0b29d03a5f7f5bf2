/* The member's thread takes turns: it reads etcd, acts on that view, and makes at most one edit of
 * the cluster config. This is what every part of a turn works with. All of it is for that thread.
 */
#ifndef RKV_SERVER_CLUSTER_MEMBER_TURN_H
#define RKV_SERVER_CLUSTER_MEMBER_TURN_H

#include "common/base/clock.h"
#include "server/cluster/config.h"
#include "server/replication/progress.h"
#include "server/replication/worker.h"

/* Safety holds while no clock runs more than one part in this faster than another. */
#define RKV_LEASE_DRIFT_PARTS 32

struct rkv_turn {
    /* This server. These do not change while the thread runs, so any thread may read them. */
    const struct rkv_config *settings;
    char address[RKV_SHARD_NAME_BYTES];
    uint64_t boot;
    struct rkv_disk *disk;
    struct rkv_engine *engine;
    struct rkv_replica_progress *progress;
    struct rkv_repl_worker *worker;

    /* Other threads change these. */
    struct rkv_promises promises;
    atomic_bool stopping; /* the server is, so a primary hands over */

    struct rkv_cluster_view view;
    struct rkv_replica_group watched; /* whose presences it reads */
    bool sees_group;                  /* the view has those of this server's group */
    uint32_t placed_epoch;    /* since which it has had its address in the cluster config, or 0 */
    bool sees_all, wants_all; /* it has every server's; the next one is to */
    struct rkv_replica_group *group; /* this server's, in the view; NULL if it takes no part */
    unsigned self;                   /* its index there */

    struct rkv_cluster_config draft;
    bool proposes;   /* this turn ends by storing the draft */
    int64_t doubted; /* the revision that its last edit was made on, and may yet replace */
    uint64_t next_ns;
    struct rkv_error trouble;    /* what went wrong in this turn, if anything */
    struct rkv_error etcd_fault; /* why etcd took no write in this turn, if it was asked to */
};

/* The addresses whose presences the next read must bring. Returns how many; 0 stands for all. */
unsigned rkv_turn_watched(const struct rkv_turn *turn, const char *addresses[RKV_COPIES_MAX + 1]);

/* After that read, with this server's group in the new view, or NULL. */
void rkv_turn_note_view(struct rkv_turn *turn, const struct rkv_replica_group *group);

/* Copies the view's config to the draft, and gives this server's group in that. */
struct rkv_replica_group *rkv_turn_draft(struct rkv_turn *turn);

/* Takes the draft's next era. False if there is none left. */
bool rkv_turn_draft_era(struct rkv_turn *turn);

/* Begins the next term of this group of the draft's, once no lease from before is left. */
void rkv_turn_draft_promotion(struct rkv_turn *turn, struct rkv_replica_group *group,
                              unsigned replica);

/* Has the draft stored once the turn has acted, and then takes the outcome. */
void rkv_turn_propose(struct rkv_turn *turn);
void rkv_turn_note_swap(struct rkv_turn *turn, enum rkv_status status,
                        const struct rkv_error *error);

/* Whether an edit of the view's cluster config has been sent, and so may be stored at any time. */
static inline bool rkv_turn_is_in_doubt(const struct rkv_turn *turn)
{
    return turn->doubted == turn->view.revision;
}

/* Fills in a job that copies from a group's primary, or with NULL from nobody. */
void rkv_turn_make_job(const struct rkv_turn *turn, enum rkv_repl_job_kind kind,
                       const struct rkv_replica_group *source, struct rkv_repl_job *job);

/* Whether the view has this very run of the server in the in-sync set; and as the primary. */
bool rkv_turn_is_in_sync(const struct rkv_turn *turn);
bool rkv_turn_is_primary(const struct rkv_turn *turn);

/* For a primary: whether its disk may hold keys of slots that are about to be its own. */
bool rkv_turn_is_importing(const struct rkv_turn *turn);

static inline uint64_t rkv_turn_lease_ns(const struct rkv_turn *turn)
{
    return (turn->view.revision ? turn->view.config.lease_ms : RKV_LEASE_MS_DEFAULT) *
           RKV_NS_PER_MS;
}

/* Of a call to etcd. A longer lease is how an operator allows for a slower etcd. */
static inline unsigned rkv_turn_timeout_ms(const struct rkv_turn *turn)
{
    return (unsigned)rkv_max(1000, rkv_turn_lease_ns(turn) / RKV_NS_PER_MS * 2 / 3);
}

/* When a lease has ended on every server's clock, if it began by `since_ns`. */
static inline uint64_t rkv_turn_lease_end_ns(const struct rkv_turn *turn, uint64_t since_ns)
{
    return since_ns + rkv_turn_lease_ns(turn) + rkv_turn_lease_ns(turn) / RKV_LEASE_DRIFT_PARTS;
}

/* Brings the next turn forward. */
static inline void rkv_turn_again_by(struct rkv_turn *turn, uint64_t ns)
{
    turn->next_ns = rkv_min(turn->next_ns, ns);
}

#endif
