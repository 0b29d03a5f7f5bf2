/* A rail: a further queue pair to a server, which moves only the chunks of long values, straight
 * between the arena and the caller's registered memory. Short calls never wait behind them, and
 * closing it stops the adapter without costing the connection. No call waits. */
#ifndef RKV_CLIENT_RAIL_H
#define RKV_CLIENT_RAIL_H

#include "common/format/layout.h"
#include "common/transport/rdma_connection.h"

/* Chunks in flight. At 100 Gb/s these keep the wire busy for 180 us. */
#define RKV_RAIL_READS 16
#define RKV_RAIL_SENDS (2 * RKV_RAIL_RECEIVES)
/* Buffers that one chunk may be scattered over, or gathered from. */
#define RKV_RAIL_READ_PIECES 8
#define RKV_RAIL_SEND_PIECES 16

enum rkv_rail_state {
    RKV_RAIL_CLOSED,
    RKV_RAIL_CONNECTING,
    RKV_RAIL_AWAITS_TOKENS,
    RKV_RAIL_READY,
};

struct rkv_rail {
    enum rkv_rail_state state;
    uint32_t generation; /* rises when it is closed, with whatever was in flight */
    /* Chunks since it was opened. Each kind completes in order. */
    uint32_t reads_posted, reads_done, sends_posted, sends_done;
    struct rkv_rdma_connection connection;
    const struct rkv_geometry *geometry;
    struct rkv_region *tokens;

    /* What a send cannot take from where it is, such as a header, is copied here. */
    struct rkv_region *bounce;
    size_t bounce_used;
    uint32_t bounce_until; /* the count of sends after which all of it is free */
};

/* A rail of `main`, whose descriptor then covers it too. Close it after a failure too. `secret`,
 * which may be NULL, and `geometry` outlive it. */
enum rkv_status rkv_rail_open(struct rkv_rail *rail, struct rkv_rdma_connection *main,
                              const struct sockaddr *address, const struct rkv_secret *secret,
                              const struct rkv_geometry *geometry, struct rkv_error *error);

/* On return the adapter touches none of the caller's memory. */
void rkv_rail_close(struct rkv_rail *rail, struct rkv_rdma_connection *main, bool inherited);

/* Takes in completions, and with `woken` events too. With `arms`, the next completion will make the
 * descriptor readable. Sets *moved if anything came. After a failure, close it. */
enum rkv_status rkv_rail_progress(struct rkv_rail *rail, bool woken, bool arms, bool *moved,
                                  struct rkv_error *error);

static inline bool rkv_rail_is_busy(const struct rkv_rail *rail)
{
    return rail->reads_posted != rail->reads_done || rail->sends_posted != rail->sends_done;
}

/* The server's name for it. */
static inline uint32_t rkv_rail_number(const struct rkv_rail *rail)
{
    return rail->connection.accepted.terms.number;
}

/* Reads a chunk, which the caller has found to be within one slice, into registered memory. */
enum rkv_status rkv_rail_read(struct rkv_rail *rail, uint64_t location,
                              const struct rkv_buffer *pieces, size_t count,
                              struct rkv_error *error);

/* A place in a value that is given as pieces. */
struct rkv_piece_cursor {
    const struct rkv_bytes *piece;
    size_t offset;
};

/* What has been sent of a value. */
struct rkv_outgoing {
    struct rkv_piece_cursor cursor;
    uint64_t direct_bytes; /* that were not copied */
    uint64_t digest;       /* of its chunks' checksums */
};

/* Sends the value's next chunk, of `bytes`. RKV_BUSY until earlier sends have completed. */
enum rkv_status rkv_rail_send(struct rkv_rail *rail, struct rkv_outgoing *value, size_t bytes,
                              struct rkv_error *error);

#endif
