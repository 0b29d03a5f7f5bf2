/* What the port's files share. A client and its calls belong to one worker's thread. */
#ifndef RKV_SERVER_RESP_INTERNAL_H
#define RKV_SERVER_RESP_INTERNAL_H

#include "common/base/util.h"
#include "server/frontend/redis/memory.h"
#include "server/frontend/redis/port.h"
#include "server/frontend/redis/protocol/output.h"
#include "server/frontend/redis/protocol/parser.h"

#define RKV_RESP_READ_BYTES (128 * RKV_KIB)
#define RKV_RESP_LABEL_BYTES 256
#define RKV_NO_SLOT (-1)
#define RKV_SEVERAL_SLOTS (-2)

enum rkv_resp_counter {
    RKV_RESP_CONNECTIONS,
    RKV_RESP_CLOSED,
    RKV_RESP_COMMANDS,
    RKV_RESP_PROTOCOL_ERRORS,
    RKV_RESP_STALLS,
    RKV_RESP_COUNTERS,
};

/* One worker's share of the port. */
struct rkv_resp_desk {
    _Alignas(64) struct rkv_resp *resp;
    struct rkv_worker *worker;
    struct rkv_engine *engine;
    struct rkv_meter *meter;
    struct rkv_poller poller;
    struct rkv_list woken, parked; /* clients to serve now, and at retry_ns */
    struct rkv_list spare_calls;
    unsigned spare_count;
    uint64_t retry_ns, ticks;
    /* Lent to each client for its turn, so that an idle one has no buffers. */
    uint8_t *read_buffer;
    struct rkv_part *spare_part;
    _Atomic uint64_t counters[RKV_RESP_COUNTERS];

    pthread_mutex_t mutex; /* for changing the list or its clients' labels, or reading from afar */
    struct rkv_list clients;
};

struct rkv_resp {
    struct rkv_service *service;
    struct rkv_service_options options;
    unsigned port;
    uint64_t started_ms, run_id;
    struct rkv_resp_memory memory;
    _Atomic uint64_t last_id;
    atomic_bool draining;
    struct rkv_cursors *cursors;
    struct rkv_resp_desk *desks;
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
    bool starved;  /* they hold no whole command */
    bool readable; /* the socket may have more */
    bool begun, hung_up, ended;

    /* A long value on its way into the arena. */
    struct rkv_resp_call *upload;
    uint64_t upload_bytes_left;

    enum rkv_refusal refusal;
    uint64_t refused_commands; /* whose errors are not yet among the replies */
};

/* Commands that run as one. */
struct rkv_script {
    struct rkv_queued *first, *last;
    size_t count, keys;
    uint64_t bytes;
    bool writes;
    bool copies_values; /* so that a short request may take much heap */
    struct rkv_watched *watched;
    size_t watched_count;
    uint32_t watched_epoch; /* of the map, when the first key was watched */
};

enum rkv_label {
    RKV_LABEL_NAME,
    RKV_LABEL_LIBRARY,
    RKV_LABEL_VERSION,
    RKV_LABELS,
};

struct rkv_resp_client {
    struct rkv_list node;
    struct rkv_list turn; /* in its desk's woken or parked */
    struct rkv_task start;
    struct rkv_resp_desk *desk;
    int fd; /* -1 once closed; then it only waits for its calls */
    struct rkv_watch *watch;
    bool watching_room;
    bool send_blocked; /* the socket took none of its replies in the last turn */
    bool leaving;      /* it runs no more commands, and is shut once its replies are out */
    bool shut;         /* the kernel has them all, and the end of the stream */
    bool parked;       /* its turn is in `parked` */
    bool parking;      /* the store has said RKV_BUSY in this turn */
    bool resp3;
    enum rkv_access access;

    struct rkv_timing timing; /* of the command that is being dispatched, until a call takes it */
    int slot;                 /* of that command's keys, in a cluster */
    struct rkv_input in;
    struct rkv_output out;
    struct rkv_list calls;         /* whose replies are not yet in `out`, oldest first */
    struct rkv_resp_call *blocker; /* the last of them, if later commands must wait for it */
    unsigned call_count;
    uint64_t call_bytes, counted_bytes;

    bool in_multi, multi_failed;
    int multi_slot; /* of its keys, in a cluster; perhaps RKV_SEVERAL_SLOTS */
    struct rkv_script multi;

    uint64_t moved_bytes;          /* since stalled_ticks was 0 */
    uint64_t sent_ns, received_ns; /* when a byte last went, and came */
    unsigned stalled_ticks, stranger_ticks, closing_ticks;

    /* What other workers may read, under the desk's mutex. */
    uint64_t id, opened_ms;
    char address[64];
    char *labels[RKV_LABELS];
    atomic_bool killed;
};

/* A command that waits for the store, or may have to. */
struct rkv_resp_call {
    struct rkv_list node;
    struct rkv_task task;
    struct rkv_resp_client *client;
    enum rkv_step (*step)(struct rkv_resp_call *call);
    void (*answer)(struct rkv_resp_call *call, struct rkv_output *out); /* after a success */
    enum {
        RKV_CALL_READY, /* to be stepped */
        RKV_CALL_NOTIFIED_LATER,
        RKV_CALL_ENDED,
    } state;
    bool resp3, is_transaction, is_exec;
    bool in_engine; /* it is under way there, and not just to be tried again */
    int slot;
    uint64_t busy_since_tick, bytes;
    uint64_t hits, misses; /* of its transaction's latest try */
    struct rkv_timing timing;
    struct rkv_output reply; /* as far as it is known */
    struct rkv_output after; /* of later commands that did not have to wait */
    struct rkv_script script;
    struct rkv_pin *upload; /* the value of its script's only command */
    uint64_t upload_bytes;
    void *memory; /* freed with the call */
    void (*release)(void *memory);
    struct rkv_transaction transaction; /* or only its request */
};

struct rkv_verb;

/* A command as it runs. */
struct rkv_command {
    struct rkv_resp_client *client;
    const struct rkv_verb *verb;
    const struct rkv_bytes *words; /* the first is its name */
    size_t count;
    struct rkv_output *out;
    uint64_t hash;              /* of its second word, or 0 if that is yet to be worked out */
    struct rkv_resp_call *call; /* of its transaction; or of its value, if that was uploaded */
    enum rkv_status status;     /* a failure undoes the whole transaction */
};

static inline void rkv_resp_count(struct rkv_resp_desk *desk, enum rkv_resp_counter counter)
{
    uint64_t count = atomic_load_explicit(&desk->counters[counter], memory_order_relaxed);
    atomic_store_explicit(&desk->counters[counter], count + 1, memory_order_relaxed);
}

static inline bool rkv_key_fits(struct rkv_bytes key)
{
    return key.size >= 1 && key.size <= RKV_KEY_BYTES_MAX;
}

/* ---- port.c */

uint64_t rkv_resp_total(const struct rkv_resp *resp, enum rkv_resp_counter counter);

/* ---- client.c */

void rkv_client_wake(struct rkv_resp_client *client);
void rkv_client_serve(struct rkv_resp_client *client);
void rkv_client_count_heap(struct rkv_resp_client *client);

/* Drops the commands that have not begun. The others are answered, and then it is closed. Not while
 * it is being served. */
void rkv_client_dismiss(struct rkv_resp_client *client);

/* The client may be freed on return from any of these. The first stops watching for room that it
 * no longer needs. */
void rkv_client_rest(struct rkv_resp_client *client);
void rkv_client_close(struct rkv_resp_client *client, const char *why);
void rkv_client_reap(struct rkv_resp_client *client);

/* Whether it may start another command, and if not, whether that is for its unread replies. */
bool rkv_client_may_run(const struct rkv_resp_client *client);
bool rkv_client_is_backlogged(const struct rkv_resp_client *client);

/* The most heap that one of its requests may take. */
uint64_t rkv_client_allowance(const struct rkv_resp_client *client);

/* Where its next reply goes. */
struct rkv_output *rkv_client_output(struct rkv_resp_client *client);

/* ---- deadlines.c */

/* The client may be freed on return. */
void rkv_client_tick(struct rkv_resp_client *client);

/* Whether it is shut, and closing its socket can no longer cost it a reply. */
bool rkv_client_has_left(const struct rkv_resp_client *client);

/* ---- receive.c */

enum rkv_read_plan {
    RKV_READ_NOTHING, /* until something wakes the client */
    RKV_READ_LATER,   /* ask again in a millisecond */
    RKV_READ_COMMANDS,
    RKV_READ_AHEAD,
    RKV_READ_AND_DROP,
    RKV_READ_TOO_MUCH, /* its pipeline is at the limit, and it still does not read */
};

enum rkv_read_plan rkv_receive_plan(const struct rkv_resp_client *client);

/* The worker's, of RKV_RESP_READ_BYTES. NULL, and the client is doomed, when memory has run out. */
uint8_t *rkv_receive_buffer(struct rkv_resp_client *client);

/* Gives its next bytes, from what was read ahead or else from the socket. Perhaps none. */
size_t rkv_receive(struct rkv_resp_client *client, uint8_t *into, size_t room);

/* For RKV_READ_AHEAD and RKV_READ_AND_DROP. It uses the worker's buffer. */
void rkv_receive_ahead(struct rkv_resp_client *client);

/* Whether its long value waits for room in the arena, and more of it is wanted meanwhile. */
bool rkv_receive_awaits_value(const struct rkv_resp_client *client);

/* ---- input.c */

/* Reads once, and runs what there is. */
void rkv_input_run(struct rkv_resp_client *client);

/* Whether that could do more at once with what has been read. */
bool rkv_input_has_work(const struct rkv_resp_client *client);

/* Each command that has not begun gets an error, and the connection ends after the last. */
void rkv_input_refuse_rest(struct rkv_resp_client *client, enum rkv_refusal refusal);

void rkv_input_release(struct rkv_resp_client *client);

/* ---- dispatch.c */

/* Answers the command, queues it or starts its call, which then owns command->call. */
void rkv_resp_dispatch(struct rkv_command *command);

/* The key, if the next argument of a command that starts so may go straight into the arena. */
const struct rkv_bytes *rkv_resp_upload_key(const struct rkv_resp_client *client,
                                            const struct rkv_bytes *words, size_t count);

/* ---- call.c */

/* With a request that is begun. NULL, and the client is doomed, when memory has run out. */
struct rkv_resp_call *rkv_resp_call_open(struct rkv_resp_client *client, enum rkv_request_kind kind,
                                         struct rkv_bytes key);
void rkv_resp_call_close(struct rkv_resp_call *call);

/* Steps a new call, and answers it or queues it. */
void rkv_resp_call_start(struct rkv_resp_call *call);

/* The same for one whose request has failed already. */
void rkv_resp_call_fail(struct rkv_resp_call *call, enum rkv_status status);

/* Whether its step must say RKV_STEP_BUSY, since its slot is in transit. That
 * lasts a lease, which is longer than most clients would retry. */
bool rkv_resp_call_awaits_slot(struct rkv_resp_call *call);

/* The same, for one that may take much heap while other clients have it all. */
bool rkv_resp_call_awaits_heap(struct rkv_resp_call *call);

/* Whether it has been busy for too long. */
bool rkv_resp_call_gives_up(struct rkv_resp_call *call);

/* Steps the blocker if it is ready, and answers the calls whose turn has come. */
void rkv_resp_calls_advance(struct rkv_resp_client *client);

/* Of a closed client: drops those that the store is not working on. */
void rkv_resp_calls_abandon(struct rkv_resp_client *client);

/* ---- transact.c */

/* Adds a copy of the command. False if there is no memory for it. */
bool rkv_script_add(struct rkv_script *script, const struct rkv_command *command);
bool rkv_script_watch(struct rkv_script *script, struct rkv_engine *engine, struct rkv_bytes key);
void rkv_script_unwatch(struct rkv_script *script, struct rkv_engine *engine);
void rkv_script_clear(struct rkv_script *script, struct rkv_engine *engine);

/* Runs one command as a transaction, with `upload` (or NULL) as its value. */
void rkv_transact_command(struct rkv_command *command, struct rkv_pin *upload);

/* Runs what the client has queued, if none of the keys that it watches has changed. */
void rkv_transact_multi(struct rkv_resp_client *client);

/* Within a WATCH: notes whether the newly watched keys exist. */
void rkv_script_note_watched(struct rkv_script *script, struct rkv_transaction *transaction);

#endif
