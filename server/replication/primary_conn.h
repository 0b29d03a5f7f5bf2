/* A follower's connection to the primary that it copies from, its source. It has a window of
 * requests out at a time, and pings beside them. A repair takes one too, to any member. */
#ifndef RKV_SERVER_REPLICATION_PRIMARY_CONN_H
#define RKV_SERVER_REPLICATION_PRIMARY_CONN_H

#include "common/transport/handshake.h"
#include "server/replication/job.h"

#define RKV_CALLS_MAX (RKV_WINDOW_VALUES + 1) /* the last is for a batch */

/* A request and its reply. */
struct rkv_primary_call {
    /* Set by the caller; the rest starts as zeros. */
    size_t bytes_max;
    bool has_digest; /* the reply is a value, as stream.h describes */
    /* For the reply's data. It is replaced if it is too small, and is for the caller to free. */
    struct rkv_buffer memory;

    bool awaited;
    struct rkv_frame_header header; /* its type is 0 until the reply begins */
    size_t bytes, digested_bytes;
    uint64_t digest;
};

struct rkv_primary_conn {
    /* Set by the caller. */
    struct rkv_repl_run *run;
    /* Optional. Whether there is a position to acknowledge; it is asked on every wait. */
    bool (*next_ack)(struct rkv_primary_conn *conn, uint64_t *position);
    bool adopts_clock;       /* steps the store's clock to the source's; only for a known primary */
    uint64_t unstored_bytes; /* of long values that were asked for; acknowledgements tell of it */

    /* Without `adopts_clock`: how far this server's clock is known to be ahead of the source's. */
    int64_t clock_lead_ms;

    struct rkv_transport *transport;
    struct rkv_secrets secrets;
    bool greeted, pinging, acking, said_stopping;
    uint64_t heard_ns, pinged_ns, pinged_clock_ms, ack;
    uint64_t promise_ns; /* by the source's clock, of one that is made but not sent; or 0 */
    struct rkv_primary_call *calls[RKV_CALLS_MAX]; /* those awaited, by their ids */
    struct rkv_handshake handshake;
};

/* Dials the job's source, and greets it. From then on every wait of the job polls it. */
enum rkv_status rkv_primary_conn_open(struct rkv_primary_conn *conn, struct rkv_error *error);

/* Harmless if it is not open. It forgets the calls that are awaited. */
void rkv_primary_conn_close(struct rkv_primary_conn *conn);

/* The source read its clock between `asked_ms` and now, by the store's. */
enum rkv_status rkv_primary_conn_compare_clocks(struct rkv_primary_conn *conn, uint64_t asked_ms,
                                                int64_t source_ms, struct rkv_error *error);

/* Queues a request, unless the link has no room just now. The call must last while it is `awaited`,
 * which some later wait ends. */
bool rkv_primary_conn_send(struct rkv_primary_conn *conn, const struct rkv_frame *request,
                           struct rkv_primary_call *call);

/* One wait, for at most `ms`, and never for so long that a ping is late. */
enum rkv_status rkv_primary_conn_wait(struct rkv_primary_conn *conn, uint64_t ms,
                                      struct rkv_error *error);

/* Of a call that has had its reply. */
enum rkv_status rkv_primary_call_status(const struct rkv_primary_call *call,
                                        struct rkv_error *error);

/* All three. If the call is still `awaited` on return, the connection must be closed. */
enum rkv_status rkv_primary_conn_call(struct rkv_primary_conn *conn,
                                      const struct rkv_frame *request,
                                      struct rkv_primary_call *call, struct rkv_error *error);

#endif
