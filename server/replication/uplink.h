/* A follower's connection to its source. It has one request out at a time, and pings beside it. */
#ifndef RKV_SERVER_CLUSTER_UPLINK_H
#define RKV_SERVER_CLUSTER_UPLINK_H

#include "common/transport/handshake.h"
#include "server/replication/chores.h"

struct rkv_reply {
    struct rkv_frame_header header;
    char *data; /* for the caller to free */
    size_t bytes;
};

struct rkv_uplink {
    /* Set by the caller. */
    struct rkv_labour *labour;
    /* Optional. Whether there is a position to acknowledge; it is asked on every wait. */
    bool (*next_ack)(struct rkv_uplink *uplink, uint64_t *position);
    bool adopts_clock; /* steps the store's clock to the source's; only for a known primary */

    /* How far the store's clock is ahead of the source's, for certain, if it does not. */
    int64_t clock_lead_ms;

    struct rkv_transport *transport;
    struct rkv_secrets secrets;
    bool serves_rdma, greeted, pinging, awaiting, acking;
    uint64_t heard_ns, pinged_ns, pinged_clock_ms, ack;
    struct rkv_reply reply;
    size_t reply_bytes_max;
    struct rkv_handshake handshake;
};

/* Dials the chore's source, and greets it. From then on the labour's waits tend it. */
enum rkv_status rkv_uplink_open(struct rkv_uplink *uplink, struct rkv_error *error);

/* Harmless if it is not open. */
void rkv_uplink_close(struct rkv_uplink *uplink);

/* The source read its clock between `asked_ms` and now, by the store's. */
enum rkv_status rkv_uplink_compare_clocks(struct rkv_uplink *uplink, uint64_t asked_ms,
                                          int64_t source_ms, struct rkv_error *error);

/* Sends a request and waits for its reply, whose status it returns. */
enum rkv_status rkv_uplink_call(struct rkv_uplink *uplink, const struct rkv_frame *request,
                                size_t reply_bytes_max, struct rkv_reply *reply,
                                struct rkv_error *error);

#endif
