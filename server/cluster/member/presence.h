/* Tells etcd that this server runs, and how it is getting on. etcd keeps every revision until it is
 * compacted, so figures that keep changing are told seldom. */
#ifndef RKV_SERVER_CLUSTER_MEMBER_PRESENCE_H
#define RKV_SERVER_CLUSTER_MEMBER_PRESENCE_H

#include "server/cluster/member/turn.h"

/* It starts as zeros. */
struct rkv_announcer {
    struct rkv_presence said;
    uint64_t since_ns; /* since when etcd has had it without a gap; 0 if it may not have it */
    uint64_t said_ns, renewed_ns;
    unsigned ttl_s;
};

/* Clears `since_ns` if the view lacks this server's presence. */
void rkv_announcer_check(struct rkv_announcer *announcer, const struct rkv_turn *turn);

/* The state that `kvctl cluster status` shows, such as "following". */
const char *rkv_presence_state(const struct rkv_turn *turn, bool stranger, bool serving);

void rkv_presence_describe(const struct rkv_turn *turn, const char *state, bool stranger,
                           struct rkv_presence *presence);

/* Of its lease in etcd. */
unsigned rkv_presence_ttl_s(const struct rkv_turn *turn);

/* Whether that lease is due for renewal, and how the renewal went. */
bool rkv_announcer_must_renew(const struct rkv_announcer *announcer, const struct rkv_turn *turn);
void rkv_announcer_note_renewal(struct rkv_announcer *announcer, struct rkv_turn *turn,
                                enum rkv_status status, const struct rkv_error *error);

/* Whether etcd must be told this presence, and how that went. */
bool rkv_announcer_has_news(const struct rkv_announcer *announcer, const struct rkv_turn *turn,
                            const struct rkv_presence *now);
void rkv_announcer_note_told(struct rkv_announcer *announcer, struct rkv_turn *turn,
                             const struct rkv_presence *told, enum rkv_status status,
                             const struct rkv_error *error);

#endif
