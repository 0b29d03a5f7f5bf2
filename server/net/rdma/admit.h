/* Answers requests to connect: the terms, the secret, and which worker takes the new queue pair. */
#ifndef RKV_SERVER_RDMA_ADMIT_H
#define RKV_SERVER_RDMA_ADMIT_H

#include "server/auth/challenges.h"
#include "server/net/peer.h"
#include "server/net/rdma/survey.h"

struct rkv_rdma_admission {
    const struct rkv_frontend *frontend;
    struct rkv_authenticator *authenticator; /* NULL if clients need no secret */
    struct rkv_challenges *challenges;       /* if they do */
    _Atomic unsigned connections_max;
    unsigned heartbeat_ticks;
    unsigned next_worker;
    _Atomic unsigned connections;
};

/* For an RDMA_CM_EVENT_CONNECT_REQUEST, which it acknowledges. */
void rkv_rdma_admit(struct rkv_rdma_admission *admission, struct rkv_survey *survey,
                    struct rdma_cm_event *event);

#endif
