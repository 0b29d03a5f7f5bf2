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

/* Renews the presence, and stores it again if there is news. With `urgent`, a new version is news,
 * since other servers wait for it to choose a primary. */
void rkv_announcer_keep(struct rkv_announcer *announcer, struct rkv_turn *turn, const char *state,
                        bool stranger, bool urgent);

#endif
