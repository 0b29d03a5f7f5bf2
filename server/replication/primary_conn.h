/* A follower's connection to the primary that it copies from, its source. It has one request out at
 * a time, and pings beside it. */
#ifndef RKV_SERVER_REPLICATION_PRIMARY_CONN_H
#define RKV_SERVER_REPLICATION_PRIMARY_CONN_H

#include "common/transport/handshake.h"
#include "server/replication/job.h"

struct rkv_primary_reply {
    struct rkv_frame_header header;
    char *data; /* for the caller to free */
    size_t bytes;
};

struct rkv_primary_conn {
    /* Set by the caller. */
    struct rkv_repl_run *run;
    /* Optional. Whether there is a position to acknowledge; it is asked on every wait. */
    bool (*next_ack)(struct rkv_primary_conn *conn, uint64_t *position);
    bool adopts_clock; /* steps the store's clock to the source's; only for a known primary */

    /* Otherwise: how far this server's clock is known to be ahead of the source's. */
    int64_t clock_lead_ms;

    struct rkv_transport *transport;
    struct rkv_secrets secrets;
    bool greeted, pinging, awaiting, acking, said_stopping;
    uint64_t heard_ns, pinged_ns, pinged_clock_ms, ack;
    uint64_t promise_ns; /* by the source's clock, of one that is made but not sent; or 0 */
    struct rkv_primary_reply reply;
    size_t reply_bytes_max;
    struct rkv_handshake handshake;
};

/* Dials the job's source, and greets it. From then on every wait of the job polls it. */
enum rkv_status rkv_primary_conn_open(struct rkv_primary_conn *conn, struct rkv_error *error);

/* Harmless if it is not open. */
void rkv_primary_conn_close(struct rkv_primary_conn *conn);

/* The source read its clock between `asked_ms` and now, by the store's. */
enum rkv_status rkv_primary_conn_compare_clocks(struct rkv_primary_conn *conn, uint64_t asked_ms,
                                                int64_t source_ms, struct rkv_error *error);

/* Sends a request and waits for its reply, whose status it returns. */
enum rkv_status rkv_primary_conn_call(struct rkv_primary_conn *conn,
                                      const struct rkv_frame *request, size_t reply_bytes_max,
                                      struct rkv_primary_reply *reply, struct rkv_error *error);

#endif
