/* A connection on the native port, and the calls that it has under way. */
#ifndef RKV_SERVER_NATIVE_CALL_H
#define RKV_SERVER_NATIVE_CALL_H

#include "server/frontend/context.h"
#include "server/net/peer.h"

#define RKV_FENCED "an earlier write was refused, and the map has not been asked for since"

/* A put whose pieces are arriving. */
struct rkv_upload {
    bool active;
    bool begun;            /* the engine has admitted it */
    struct rkv_call *call; /* NULL once it is refused: then its pieces are dropped */
    uint32_t id;
    enum rkv_frame_type next_type; /* PUT while its first frame is still unconsumed */
    uint64_t bytes_left;
    size_t frame_bytes_taken; /* of the frame that parked the connection */
};

struct rkv_native_connection {
    struct rkv_connection base;
    struct rkv_peer *peer; /* this and the link are gone once it is closed */
    struct rkv_link *link;
    enum rkv_access access;
    bool challenged, greeted;
    bool awaits_rings;        /* which become its link once the greeting has gone */
    bool parked;              /* its first frame waits, as an upload's does for room */
    struct rkv_call *blocker; /* its first frame is this call's, which later ones must follow */
    bool fenced; /* it takes no write until it asks for the map, so that retries stay in order */
    bool fetching;
    bool said_goodbye;
    bool leaving;         /* it winds down, since its namespace's name is changing */
    uint64_t answered_ns; /* while it winds down: when its last reply was ready */
    uint64_t shared_ns;   /* when a local client got its rings, and with them the arena */
    struct rkv_binding binding;
    uint32_t namespaces_stamp; /* when that was last found to hold */
    uint64_t held_until_ns;    /* its greeting waits no longer for a swap */
    struct rkv_sender *sender; /* if it is another server's, which copies from this one */
    uint64_t hot_position;     /* of the next keys in use to tell that one of */
    struct rkv_upload upload;
    struct rkv_native_watch *watch; /* or NULL */
    struct rkv_stages *stages;      /* NULL until the first */
    struct rkv_list replies;        /* the streams are last */
    struct rkv_list reading;        /* streams that await the next part of their value */
    struct rkv_list line;           /* see order.h */
    unsigned calls, gets, lined_up;
    /* A stream is a get's reply in several frames. Other replies and requests go between those. */
    unsigned streams;
    uint64_t stream_bytes; /* of the values that they pin */
    bool read_last;        /* so a stream's frame is next */
    /* Each count of bytes is since its count of ticks was 0. The second pair is for the values of
     * puts alone, or other requests could keep a stalled one's memory for good. */
    uint64_t moved_bytes, uploaded_bytes;
    unsigned stalled_ticks, upload_stalled_ticks, idle_ticks;
    uint32_t admitted_frame_bytes_max;
    struct rkv_challenge challenge;
    struct rkv_namespace_name namespace_name;
};

/* A request from its frame to the last byte of its reply. */
struct rkv_call {
    struct rkv_list node; /* in its connection's `replies` or `reading` */
    struct rkv_list in_line;
    struct rkv_task task;
    struct rkv_native_connection *connection;
    struct rkv_worker_context *context;
    struct rkv_frame_header reply; /* type and id from the start */
    struct rkv_timing timing;
    bool has_request;
    bool in_engine; /* it is under way there, and not just to be tried again */
    bool awaited;   /* it is in line, and its task is to run */
    bool counts_as_read;
    void (*answer)(struct rkv_call *call); /* after a success, unless the reply is the usual one */
    uint32_t epoch;                        /* of the map that a scan or flush relies on, or 0 */
    uint64_t busy_since_tick;              /* 0 unless it is busy */

    /* The reply's data: bytes `offset` to `end` of `text`, or if that is NULL of the value got. */
    const uint8_t *text;
    uint64_t offset, end;
    bool is_stream;
    uint64_t overtaken_bytes;   /* by shorter streams */
    bool replying;              /* its first frame has gone */
    void *memory, *more_memory; /* freed with the call */

    struct rkv_request request;
};

static inline bool rkv_frame_writes_key(unsigned type)
{
    return (type >= RKV_FRAME_PUT && type <= RKV_FRAME_EXPIRE) || type == RKV_FRAME_PIN;
}

static inline bool rkv_frame_writes(unsigned type)
{
    return rkv_frame_writes_key(type) || type == RKV_FRAME_FLUSH;
}

/* Whether it takes no more requests, and is to be closed once those that have begun are answered.
 */
static inline bool rkv_is_winding_down(const struct rkv_native_connection *connection)
{
    return connection->leaving || connection->base.service->draining[RKV_PORT_NATIVE];
}

/* Frees a closed connection whose last call has ended. */
void rkv_native_reap(struct rkv_native_connection *connection);

/* NULL when memory has run out. */
struct rkv_call *rkv_call_open(struct rkv_native_connection *connection,
                               const struct rkv_frame *frame);
struct rkv_request *rkv_call_begin_request(struct rkv_call *call, enum rkv_request_kind kind,
                                           struct rkv_bytes key);
void rkv_call_close(struct rkv_call *call);

/* Steps a new request. A write that has no place in the order yet becomes the blocker. */
void rkv_call_start(struct rkv_call *call);

/* Steps its request, and queues the reply if it has ended. Returns whether later frames may be
 * read; unless it has ended, its task runs next. The second is the usual such task. */
bool rkv_call_advance(struct rkv_call *call);
void rkv_call_resume(struct rkv_task *task);

/* Each queues the reply. `text` lasts as long as the call; a failure's is in request.error. */
void rkv_call_reply(struct rkv_call *call, struct rkv_bytes text);
void rkv_call_fail(struct rkv_call *call, enum rkv_status status);

/* rkv_call_reply() or rkv_call_fail(), for a call that has waited for something other than the
 * engine. */
void rkv_call_reply_late(struct rkv_call *call, enum rkv_status status, struct rkv_bytes text,
                         const struct rkv_error *error);

/* RKV_WRONG_SHARD, described in request.error, if the map has another epoch than it relies on. */
enum rkv_status rkv_call_check_epoch(struct rkv_call *call);

/* Whether the call has been busy for too long. */
bool rkv_call_gives_up(struct rkv_call *call);

/* Ends the stream with this id at its next frame, if there is one. */
void rkv_cancel_stream(struct rkv_native_connection *connection, uint32_t id);

/* Puts the next frame of the first reply on the link, and returns its bytes; 0 if it has no room.
 */
size_t rkv_send_reply_frame(struct rkv_native_connection *connection);

#endif
