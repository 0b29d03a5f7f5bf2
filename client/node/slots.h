/* The requests that a connection has sent, and whose replies it awaits. */
#ifndef RKV_CLIENT_SLOTS_H
#define RKV_CLIENT_SLOTS_H

#include "common/base/util.h"
#include "common/format/wire.h"

#define RKV_REQUEST_SLOTS 1024 /* requests that may await replies */

/* Bytes that one step moves in each direction, so that deadlines are looked at in between. */
#define RKV_STEP_BYTES (4 * RKV_MIB)

struct rkv_client_task;

/* Taken from a request's first frame to its reply's last, even if its task gives up meanwhile. */
struct rkv_slot {
    uint32_t id; /* 0 if free; the slot's index modulo RKV_REQUEST_SLOTS */
    enum rkv_frame_type type;
    struct rkv_client_task *task; /* NULL if nobody waits */
    uint64_t sent_ns;
    /* While its reply comes in pieces. */
    bool in_pieces;
    enum {
        RKV_SLOT_WANTED,
        RKV_SLOT_TO_CANCEL,
        RKV_SLOT_CANCELLED
    } interest;
    uint32_t bytes_done, bytes;
};

/* All zeros is a new connection's. */
struct rkv_requests {
    uint32_t sequence;
    uint32_t taken;
    uint16_t out[RKV_FRAME_CONTROL + 1];    /* those taken, by type */
    uint32_t used;                          /* slots that have ever been taken */
    uint16_t free_slots[RKV_REQUEST_SLOTS]; /* used - taken of them */
    struct rkv_slot slots[RKV_REQUEST_SLOTS];

    /* The put whose pieces are going out. If its task is gone, the server is owed an abort. */
    uint32_t upload_id;
    struct rkv_client_task *upload;
    size_t upload_left, upload_piece, upload_piece_done;

    uint32_t to_cancel; /* replies in pieces that nobody waits for, as the server has yet to hear */
    bool draining;      /* no request begins, so that the connection can be changed for another */

    /* A MAP's reply, while it arrives. */
    struct rkv_frame_header map_header;
    char *map_text;

    bool heard;          /* a frame has come, or the link has taken more of an upload */
    bool closed_cleanly; /* the server has said that it applied none of those still unanswered */
    bool wants_ping;
    uint64_t pinged_ns;
};

/* An operator's command, which any member takes whatever its role, and which is never sent again.
 */
static inline bool rkv_request_is_admin(enum rkv_frame_type type)
{
    return type == RKV_FRAME_CLUSTER || type == RKV_FRAME_CONTROL;
}

/* A DELETE_PREFIX or NAMESPACES may be repeated, so it is sent as a read is. */
static inline bool rkv_request_writes(enum rkv_frame_type type)
{
    return type != RKV_FRAME_GET && type != RKV_FRAME_PING && type != RKV_FRAME_SCAN &&
           type != RKV_FRAME_STATS && type != RKV_FRAME_MAP && type != RKV_FRAME_WATCH &&
           type != RKV_FRAME_DELETE_PREFIX && type != RKV_FRAME_NAMESPACES;
}

static inline unsigned rkv_requests_writes_out(const struct rkv_requests *requests)
{
    unsigned count = 0;
    for (unsigned type = 0; type < RKV_COUNT(requests->out); type++)
        count += rkv_request_writes(type) ? requests->out[type] : 0;
    return count;
}

#endif
