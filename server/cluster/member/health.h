/* Whether this server does its part, for /readyz, ping, the stats and the log. */
#ifndef RKV_SERVER_CLUSTER_MEMBER_HEALTH_H
#define RKV_SERVER_CLUSTER_MEMBER_HEALTH_H

#include "server/cluster/member/turn.h"

struct rkv_health_report {
    enum rkv_role role;
    const char *state;
    uint64_t term;
    unsigned copies, copies_required;
    bool reaches_etcd, registered;
    uint64_t fresh_until_ns; /* until then, etcd counts as answering */
    uint64_t view_until_ns;  /* a lease after the latest read of etcd */
    struct rkv_error trouble, etcd_fault;
};

struct rkv_health {
    pthread_mutex_t mutex;
    struct rkv_health_report report;
    struct rkv_error logged; /* the trouble of the last turn */
    uint64_t logged_ns;
};

/* ---- For the member's thread */

/* It starts as zeros. */
void rkv_health_init(struct rkv_health *health);

/* Once a turn has acted on a new view. */
void rkv_health_note_view(struct rkv_health *health, const struct rkv_turn *turn,
                          const char *state);

/* After a turn that had no view, since the state changes with the link to the primary too. */
void rkv_health_note_state(struct rkv_health *health, const char *state);

/* At the end of every turn. It logs trouble that is new. */
void rkv_health_note_turn(struct rkv_health *health, const struct rkv_turn *turn, bool reached_etcd,
                          bool registered);

/* ---- For any thread */

struct rkv_health_report rkv_health_get(struct rkv_health *health);

/* As rkv_member_check_ready(). */
enum rkv_status rkv_health_check_ready(struct rkv_health *health,
                                       const struct rkv_authority *authority,
                                       struct rkv_error *why);

#endif
