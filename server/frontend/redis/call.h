/* A command's way through the engine. A client's calls are answered in order. One whose place among
 * the writes is fixed lets later commands start, so that a pipeline's writes share a sync. */
#ifndef RKV_SERVER_RESP_CALL_H
#define RKV_SERVER_RESP_CALL_H

#include "server/frontend/redis/client.h"

/* What the scripts of a transaction keep from one of its tries to the next. */
struct rkv_script_tries {
    void *slow_run;         /* while its decision is paused */
    uint64_t seed;          /* of math.random */
    uint64_t ns, worker_ns; /* the time that they have had on runners, and on the worker */
    unsigned restarts;
    bool is_slow;
};

/* A command that waits for the engine, or may have to. */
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
    bool writes;         /* of a transaction or a flush, for the error that a replica gives */
    bool in_engine;      /* it is under way there, and not just to be tried again */
    bool in_line;        /* behind the blocker, and not yet stepped */
    bool mid_reply;      /* part of its reply is out, so no error can follow */
    bool outlasts_swaps; /* SWAPDB need not wait for it */
    bool selects;        /* its transaction's latest try has run a SELECT, of `database` */
    unsigned database;
    int slot;
    int64_t from, to; /* the bytes of a value that it reads, as GETRANGE counts them */
    uint64_t busy_since_tick, bytes;
    uint64_t hits, misses; /* of its transaction's latest try */
    struct rkv_timing timing;
    struct rkv_output reply; /* as far as it is known */
    struct rkv_output after; /* of later commands that did not have to wait */
    struct rkv_command_queue queue;
    const struct rkv_queued *paused_at;
    void *reply_room; /* in its transaction, or NULL */
    struct rkv_script_tries script;
    struct rkv_pin *upload; /* the value of its only command */
    uint64_t upload_bytes;
    void *memory; /* freed with the call */
    void (*release)(void *memory);
    struct rkv_transaction transaction; /* or only its request */
};

/* Begins its request too. NULL when memory has run out, which ends the connection. */
struct rkv_resp_call *rkv_resp_call_open(struct rkv_resp_client *client, enum rkv_request_kind kind,
                                         struct rkv_bytes key);

/* Begins the request again, once it has ended. */
void rkv_resp_call_renew(struct rkv_resp_call *call, enum rkv_request_kind kind);
void rkv_resp_call_close(struct rkv_resp_call *call);

/* Steps a new call, and answers it or queues it. */
void rkv_resp_call_start(struct rkv_resp_call *call);

/* The same for one whose request has failed already. */
void rkv_resp_call_fail(struct rkv_resp_call *call, enum rkv_status status);

/* Whether its step must say RKV_STEP_BUSY, since its slot is in transit. The server waits in the
 * client's place, because a move lasts a lease, which is longer than most clients would retry. */
bool rkv_resp_call_awaits_slot(struct rkv_resp_call *call);

/* The same, for one that may take much heap while other clients have it all. */
bool rkv_resp_call_awaits_heap(struct rkv_resp_call *call);

/* Whether it has been busy for too long. */
bool rkv_resp_call_gives_up(struct rkv_resp_call *call);

/* Steps the blocker if it is ready, and answers the calls whose turn has come. */
void rkv_resp_calls_advance(struct rkv_resp_client *client);

/* Where the client's next reply goes. */
struct rkv_output *rkv_client_output(struct rkv_resp_client *client);

/* Of a closed client: drops the calls that the engine is not working on, and with the last of them
 * frees the client. */
void rkv_client_reap(struct rkv_resp_client *client);

#endif
