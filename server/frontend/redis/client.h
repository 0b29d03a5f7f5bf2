/* A Redis client, and what it may do just now. It belongs to one worker's thread. */
#ifndef RKV_SERVER_RESP_CLIENT_H
#define RKV_SERVER_RESP_CLIENT_H

#include "server/frontend/context.h"
#include "server/frontend/redis/memory.h"
#include "server/frontend/redis/protocol/parser.h"
#include "server/frontend/redis/queue.h"
#include "server/frontend/route.h"

#define RKV_RESP_READ_BYTES (128 * RKV_KIB)
#define RKV_RESP_LABEL_BYTES 256
#define RKV_SEVERAL_SLOTS (-2)

/* A worker lends these to each client for its turn, so that an idle one has no buffers. */
struct rkv_resp_buffers {
    _Alignas(64) uint8_t *input; /* of RKV_RESP_READ_BYTES, or NULL until it is needed */
    struct rkv_part *output;
};

/* Of commands, over the last second that has ended. The first worker keeps it. */
struct rkv_command_rate {
    uint64_t since_ns, commands_then;
    _Atomic uint64_t per_second;
};

/* What all of the port's clients share. */
struct rkv_resp {
    struct rkv_service *service;
    unsigned port;
    struct rkv_resp_memory memory;
    struct rkv_poller memory_poller;
    struct rkv_command_rate rate;
    _Atomic uint64_t last_id;
    uint64_t carried_bytes; /* carry.c's */
    struct rkv_cursors *cursors;
    struct rkv_scripts *scripts;
    struct rkv_resp_buffers buffers[RKV_WORKERS_MAX];
};

/* Why the rest of a pipeline gets errors, and is not run. */
enum rkv_refusal {
    RKV_REFUSAL_NONE,
    RKV_REFUSAL_TOO_LONG,
    RKV_REFUSAL_SCARCE,
};

/* Bytes `start` to `end` are yet to be run, and after them those of `ahead`. */
struct rkv_input {
    uint8_t *data;
    size_t start, end, capacity;
    struct rkv_output ahead; /* only as a queue of bytes */
    struct rkv_parser parser;
    bool starved;  /* those bytes hold no whole command */
    bool readable; /* the socket may have more */
    bool begun, hung_up, ended;

    /* A long value on its way into the arena. */
    struct rkv_resp_call *upload;
    uint64_t upload_bytes_left;

    enum rkv_refusal refusal;
    uint64_t refused_commands; /* whose errors are not yet among the replies */
};

enum rkv_label {
    RKV_LABEL_NAME,
    RKV_LABEL_LIBRARY,
    RKV_LABEL_VERSION,
    RKV_LABELS,
};

struct rkv_resp_client {
    struct rkv_connection base;
    struct rkv_resp *resp;
    struct rkv_resp_buffers *buffers; /* its worker's */
    int fd;
    struct rkv_tls_stream *tls; /* or NULL */
    struct rkv_watch *watch;
    bool watching_room;
    bool send_blocked; /* the socket took none of its replies in the last turn */
    bool leaving;      /* it runs no more commands, and is shut once its replies are out */
    bool shut;         /* the kernel has them all, and the end of the stream */
    bool parked;       /* its turn is in `parked` */
    bool parking;      /* the engine has said RKV_BUSY in this turn */
    bool resp3;
    enum rkv_access access;

    _Atomic unsigned database;           /* other workers may read it */
    unsigned watched_databases;          /* a bit for each that its watched keys are in */
    uint64_t marked_hits, marked_misses; /* databases.c's */

    /* In a cluster of one shard, these decide how it is told of a failover; see redirect.h. */
    bool knows_slots;           /* it has sent a command that only cluster clients do */
    bool met_primary;           /* this server was the primary at one of its commands */
    bool allows_stale;          /* it has sent READONLY */
    bool from_replica;          /* its latest command with keys is one that this replica answers */
    uint64_t told_read_only_ns; /* the first time, or 0 */

    struct rkv_timing timing; /* of the command that is being dispatched, until a call takes it */
    int slot;                 /* of that command's keys, in a cluster */
    struct rkv_input in;
    struct rkv_output out;
    struct rkv_list calls;         /* whose replies are not yet in `out`, oldest first */
    struct rkv_resp_call *blocker; /* the first of them that later commands must wait for */
    /* The blocker's long value is on its way to the disk. SETs of long values may line up behind
     * it, so that theirs go there meanwhile. */
    bool takes_long_sets;
    unsigned call_count, lined_up;
    uint64_t call_bytes, counted_bytes;

    bool in_multi, multi_failed;
    int multi_slot; /* of its keys, in a cluster; perhaps RKV_SEVERAL_SLOTS */
    struct rkv_command_queue multi;

    uint64_t moved_bytes;          /* since stalled_ticks was 0 */
    uint64_t sent_ns, received_ns; /* when a byte last went, and came */
    unsigned stalled_ticks, unauthenticated_ticks, closing_ticks;

    /* What other workers may read, under the context's mutex. */
    uint64_t id, opened_ms;
    char address[64];
    char *labels[RKV_LABELS];
    atomic_bool killed;
};

static inline bool rkv_client_is_draining(const struct rkv_resp_client *client)
{
    return atomic_load_explicit(&client->base.service->draining[RKV_PORT_RESP],
                                memory_order_relaxed);
}

/* Whether a take-over is under way, and still has time for it. */
static inline bool rkv_client_is_awaited(const struct rkv_resp_client *client)
{
    const struct rkv_service *service = client->base.service;
    return service->successor && rkv_now_ns() < service->hand_over_by_ns;
}

/* What it may do before AUTH. */
static inline enum rkv_access rkv_first_access(const struct rkv_service *service)
{
    return rkv_authenticator_required(service->authenticator) ? RKV_ACCESS_NONE : RKV_ACCESS_WRITE;
}

void rkv_client_count_heap(struct rkv_resp_client *client);

/* The most heap that one of its requests may take. */
uint64_t rkv_client_allowance(const struct rkv_resp_client *client);

/* Whether it may start another command, and if not, whether that is for its unread replies. */
bool rkv_client_may_run(const struct rkv_resp_client *client);
bool rkv_client_is_backlogged(const struct rkv_resp_client *client);

/* Ends its MULTI, if any, and its watching of keys. */
void rkv_multi_discard(struct rkv_resp_client *client);

/* Logs why its connection is about to end. The second also counts that, and runs no more commands.
 */
void rkv_client_report_closing(const struct rkv_resp_client *client, const char *why);
void rkv_client_fail_protocol(struct rkv_resp_client *client, const char *why);

#endif
