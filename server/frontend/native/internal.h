/* What the command layer's files share. All of it belongs to one worker's thread. */
#ifndef RKV_SERVER_COMMAND_INTERNAL_H
#define RKV_SERVER_COMMAND_INTERNAL_H

#include <stdatomic.h>

#include "common/base/util.h"
#include "server/frontend/native/service.h"

/* A connection's frames are left unread while it is at either limit. */
#define RKV_CALLS_PER_CONNECTION_MAX 1024
#define RKV_GETS_PER_CONNECTION_MAX 32

enum rkv_counter {
    RKV_COUNT_CONNECTIONS,
    RKV_COUNT_PROTOCOL_ERRORS,
    RKV_COUNT_STALLS,
    RKV_COUNTERS,
};

/* One worker's share of the service. */
struct rkv_desk {
    _Alignas(64) struct rkv_service *service;
    struct rkv_worker *worker;
    struct rkv_poller poller;
    struct rkv_watch *disk_watch;
    struct rkv_list connections, woken;
    struct rkv_list busy_calls, parked; /* calls and connections to try again at retry_ns */
    struct rkv_list spare_calls;
    unsigned spare_count;
    uint64_t retry_ns, ticks;
    _Atomic uint64_t counters[RKV_COUNTERS];
    struct rkv_read_counts reported; /* by clients, in USE frames */
    struct rkv_meter meter;
};

struct rkv_service {
    struct rkv_service_options options;
    uint64_t boot_id, started_ns;
    const struct rkv_rdma_listener *_Atomic rdma;
    _Atomic unsigned connections;
    _Atomic uint64_t refusals;
    atomic_bool draining;
    struct rkv_desk *desks;

    /* Local clients count their reads in memory that they share with the server. */
    pthread_mutex_t local_mutex;
    struct rkv_list local_connections;
    struct rkv_read_counts local_closed; /* of those that have left that list */
};

/* A request from its frame to the last byte of its reply. */
struct rkv_call {
    struct rkv_list node; /* in its connection's replies, or its desk's busy or spare calls */
    struct rkv_task task;
    struct rkv_connection *connection;
    struct rkv_frame_header reply; /* type and id from the start */
    struct rkv_timing timing;
    bool has_request;
    bool counts_as_read;
    uint32_t epoch;           /* of the map that a scan or flush relies on, or 0 */
    uint64_t busy_since_tick; /* 0 unless it is busy */

    /* The reply's data: bytes `offset` to `end` of `text`, or if that is NULL of the value got. */
    const uint8_t *text;
    uint64_t offset, end;
    bool replying;              /* its first frame has gone */
    void *memory, *more_memory; /* freed with the call */

    struct rkv_request request;
};

/* A put whose pieces are arriving. */
struct rkv_upload {
    bool active;
    bool begun;            /* the store has admitted it */
    struct rkv_call *call; /* NULL once it is refused: then its pieces are dropped */
    uint32_t id;
    enum rkv_frame_type next_type; /* PUT while its first frame is still unconsumed */
    uint64_t bytes_left;
    size_t frame_bytes_taken; /* of the frame that parked the connection */
};

struct rkv_connection {
    struct rkv_list node;
    struct rkv_list turn; /* in its desk's woken or parked */
    struct rkv_desk *desk;
    struct rkv_peer *peer; /* NULL once closed; then it only waits for its calls */
    struct rkv_link *link;
    enum rkv_access access;
    bool challenged, greeted;
    bool awaits_rings;        /* which become its link once the greeting has gone */
    bool parked;              /* its first frame waits, as an upload's does for room */
    struct rkv_call *blocker; /* its first frame is this call's, which later ones must follow */
    bool fenced;              /* a write was sent elsewhere, and later ones must follow it */
    bool fetching;
    bool said_goodbye;
    uint64_t answered_ns;  /* while the server stops: when its last reply was ready */
    struct rkv_list local; /* in the service's local_connections, if it has read_counts */
    const struct rkv_read_counts *read_counts;
    struct rkv_sender *sender; /* if it is another server's, which copies from this one */
    struct rkv_upload upload;
    struct rkv_list replies;
    unsigned calls, gets;
    uint64_t moved_bytes; /* since stalled_ticks was 0 */
    unsigned stalled_ticks, idle_ticks;
    uint32_t admitted_frame_bytes_max;
    struct rkv_challenge challenge;
};

static inline void rkv_count(struct rkv_desk *desk, unsigned counter, uint64_t amount)
{
    rkv_bump(&desk->counters[counter], amount);
}

/* ---- service.c */

/* From when its link is a pair of rings, until just before they are closed. */
void rkv_watch_local_reads(struct rkv_connection *connection);
void rkv_unwatch_local_reads(struct rkv_connection *connection);

/* ---- connection.c */

void rkv_connection_wake(struct rkv_connection *connection);
void rkv_connection_serve(struct rkv_connection *connection);
void rkv_connection_tick(struct rkv_connection *connection);

/* Tells the peer why, if it can. The connection may be freed on return. */
void rkv_connection_close(struct rkv_connection *connection, enum rkv_status status,
                          const char *why);

/* While the server stops, again and again until this has closed the connection. */
void rkv_connection_wind_down(struct rkv_connection *connection);

/* Frees a closed connection whose last call has ended. */
void rkv_connection_reap(struct rkv_connection *connection);

/* ---- admission.c */

void rkv_admission_begin(struct rkv_connection *connection);

/* For each frame until the connection has some access. The one that gains it is the greeting. */
enum rkv_status rkv_admission_take(struct rkv_connection *connection, const struct rkv_frame *frame,
                                   struct rkv_error *error);

/* ---- call.c */

/* NULL when memory has run out. */
struct rkv_call *rkv_call_open(struct rkv_connection *connection, const struct rkv_frame *frame);
struct rkv_request *rkv_call_begin_request(struct rkv_call *call, enum rkv_request_kind kind,
                                           struct rkv_bytes key);
void rkv_call_close(struct rkv_call *call);

/* Steps a new request. A write that has no place in the order yet becomes the blocker. */
void rkv_call_start(struct rkv_call *call);
void rkv_call_resume(struct rkv_call *call);

/* Each queues the reply. `text` lasts as long as the call; a failure's is in request.error. */
void rkv_call_reply(struct rkv_call *call, struct rkv_bytes text);
void rkv_call_fail(struct rkv_call *call, enum rkv_status status);

/* For a call that was waiting. Returns whether its connection had ended. */
bool rkv_call_close_if_orphaned(struct rkv_call *call);

/* Whether the call has been busy for too long. */
bool rkv_call_gives_up(struct rkv_call *call);

/* Puts the next frame of the oldest reply on the link, and returns its bytes; 0 if it has no room.
 */
size_t rkv_send_reply_frame(struct rkv_connection *connection);

/* ---- dispatch.c and the handlers. A failure ends the connection. */

enum rkv_status rkv_dispatch(struct rkv_connection *connection, const struct rkv_frame *frame,
                             struct rkv_error *error);

/* NULL for a type that no client sends. */
const char *rkv_frame_name(unsigned type);

typedef enum rkv_status rkv_handler(struct rkv_call *call, const struct rkv_frame *frame,
                                    struct rkv_error *error);
rkv_handler rkv_handle_hello, rkv_handle_stats, rkv_handle_backup, rkv_handle_scan;
rkv_handler rkv_handle_map, rkv_handle_cluster, rkv_handle_follow, rkv_handle_fetch;

enum rkv_status rkv_take_ack(struct rkv_connection *connection, const struct rkv_frame *frame,
                             struct rkv_error *error);

/* Fails the call, and gives NULL, outside an etcd cluster. */
struct rkv_member *rkv_call_need_member(struct rkv_call *call);

/* Returns the length of the text, which is 0 for a server with no map. */
size_t rkv_service_map(const struct rkv_service *service, char text[RKV_MAP_TEXT_BYTES],
                       uint32_t *epoch, uint16_t *shard);

/* Fails the call for lack of memory unless it sets call->memory. */
bool rkv_call_allocate(struct rkv_call *call, size_t bytes);

/* Replies to a scan whose request has succeeded. */
void rkv_scan_reply(struct rkv_call *call);

/* ---- owner.c */

enum rkv_status rkv_check_owner(struct rkv_call *call, const struct rkv_frame *frame,
                                struct rkv_error *error);

/* Returns whether it has failed the call, since the map has another epoch than it relies on. */
bool rkv_call_fail_if_outdated(struct rkv_call *call);

/* Whether it is a write whose key is changing hands. That is refused as RKV_UNAVAILABLE, so that
 * the client sends it again, in order. */
bool rkv_call_awaits_new_owner(const struct rkv_call *call);

/* Completes a reply of RKV_WRONG_SHARD or RKV_UNAVAILABLE. */
void rkv_call_redirect(struct rkv_call *call);

/* ---- upload.c */

/* `call` is NULL for a put that is refused already. */
void rkv_upload_open(struct rkv_connection *connection, struct rkv_call *call,
                     const struct rkv_frame *frame);
enum rkv_status rkv_upload_take(struct rkv_connection *connection, const struct rkv_frame *frame,
                                struct rkv_error *error);

/* Answers the put now, with the message in its request.error, and drops the rest of its pieces. */
void rkv_upload_refuse(struct rkv_connection *connection, enum rkv_status status);

#endif
