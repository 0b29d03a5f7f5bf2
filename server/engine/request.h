/* A request: a state machine that never waits. When it needs the disk or room it says so, and its
 * worker steps it again later. */
#ifndef RKV_SERVER_REQUEST_H
#define RKV_SERVER_REQUEST_H

#include "server/engine/commit.h"

enum rkv_request_kind {
    RKV_REQUEST_GET,
    RKV_REQUEST_PUT,
    RKV_REQUEST_DELETE,
    RKV_REQUEST_ADD,
    RKV_REQUEST_EXPIRE,
    RKV_REQUEST_FLUSH,
    RKV_REQUEST_SCAN,
    RKV_REQUEST_PIN,
};

enum rkv_step {
    RKV_STEP_DONE,
    /* Its place among the writes is fixed and its value copied, so later ones may start. Step it
     * again after notify(). */
    RKV_STEP_ORDERED,
    RKV_STEP_WAITING, /* step it again after notify() */
    RKV_STEP_BUSY,    /* nothing has changed; step it again in a millisecond, or finish it */
};

struct rkv_scan_page {
    struct rkv_bytes from, before; /* empty for no bound */
    bool any_order, with_values;
    /* From a disk, also other shards' keys, and expired ones, which a pending write may extend. */
    bool with_hidden;
    bool with_marked;    /* also the keys of named namespaces, to which the bounds then keep */
    unsigned chains_max; /* of buckets to walk, with no disk; 0 for the default */
    /* Returns whether the page has room for more. It may run on any thread, and be given up to one
     * chain's keys after it has said no. Values come only where they are at hand. */
    bool (*add)(struct rkv_scan_page *page, const struct rkv_disk_item *item);
    size_t cursor_bytes; /* in and out; 0 at the start, and at the end */
    uint8_t cursor[RKV_KEY_BYTES_MAX];
};

struct rkv_byte_range {
    uint64_t start, end;
};

struct rkv_request {
    /* Set by the caller, after rkv_request_begin(). */
    uint32_t flags;         /* enum rkv_op_flag */
    struct rkv_bytes value; /* put, up to RKV_INLINE_BYTES_MAX; get: the result, if no longer */
    struct rkv_pin *pin;    /* a longer one, likewise; the request owns it */
    uint64_t version;       /* of a condition; then the result's */
    uint64_t ttl_ms;        /* to set; get: what is left */
    uint64_t expiry_ms;     /* to set, in place of ttl_ms: a time on the server's clock */
    int64_t counter;        /* add: the delta, then the sum; 0 if the value is no number */
    bool wants_value;       /* get */
    bool checks_type;       /* get: RKV_WRONG_TYPE unless the key's is `type` */
    enum rkv_type type;     /* put; get: the result's. A packed hash must have been checked. */
    /* Get: which bytes the caller needs. It may then be given them in parts; see read.h. */
    struct rkv_byte_range (*range_of)(const struct rkv_request *request, uint64_t value_bytes);
    struct rkv_scan_page *page;
    unsigned flushed_databases; /* flush: as for rkv_namespaces_allow_flush() */
    unsigned lane;
    void (*notify)(
        struct rkv_request *request); /* from any thread, perhaps under a partition's lock */

    enum rkv_status status;
    uint64_t value_bytes; /* get */
    uint64_t value_start; /* get: where in the value its pin begins */

    /* The engine's own. */
    struct rkv_engine *engine;
    enum rkv_request_kind kind;
    enum {
        RKV_STAGE_NEW,
        RKV_STAGE_WRITING_BLOB,
        RKV_STAGE_LOADING,      /* the key's state, from the disk */
        RKV_STAGE_FINDING_ROOM, /* for a long value that is on disk */
        RKV_STAGE_READING_BLOB,
        RKV_STAGE_COMMITTING,
        RKV_STAGE_ENDED,
    } stage;
    struct rkv_bytes key;
    uint64_t hash;
    bool warms;           /* the janitor's, which needs no lease */
    bool evicts;          /* the janitor's delete, whose condition fails if the key is pinned */
    bool awaited_write;   /* a pin that has let one pending write go first */
    bool in_parts;        /* a get whose value is not brought into memory */
    bool loading;         /* `observer` is attached */
    struct rkv_pin *kept; /* chunks that a change of TTL takes over */
    struct rkv_blob *blob;
    struct iovec *pieces;
    uint8_t *buffer, *loaded_value;

    /* Last, because rkv_request_begin() does not clear them. */
    struct rkv_error error;
    struct rkv_observer observer;
    struct rkv_key_state loaded;
    struct rkv_reference reference; /* of a long value that was loaded */
    struct rkv_disk_job job;
    struct rkv_waiter waiter;
    struct rkv_write write;
    struct rkv_commit commit;
    uint8_t key_space[RKV_KEY_BYTES_MAX];
};

/* Copies the key, whose length the caller has checked. */
void rkv_request_begin(struct rkv_request *request, struct rkv_engine *engine,
                       enum rkv_request_kind kind, struct rkv_bytes key);

/* Frees what it holds, its result included. Not while it awaits notify(). */
void rkv_request_finish(struct rkv_request *request);

/* RKV_WRONG_TYPE, for a key that holds a value of the type `found`. */
enum rkv_status rkv_fail_type(struct rkv_error *error, enum rkv_type found);

/* What a reply says of a key that was found alive. */
uint64_t rkv_ttl_left_ms(uint64_t expiry_ms);

/* ---- For the engine's own files */

/* With RKV_BUSY it does not end. */
enum rkv_step rkv_request_end(struct rkv_request *request, enum rkv_status status);

/* Starts the request's job. It is notified when that has ended, with its status set. */
enum rkv_step rkv_request_start_job(struct rkv_request *request, enum rkv_job_kind kind);

/* The same, to move its pin's bytes to or from the disk. */
enum rkv_step rkv_request_start_blob_job(struct rkv_request *request, enum rkv_job_kind kind);

/* Begins the request's commit. Once rkv_commit() has taken that, the second gives the next step. */
struct rkv_commit *rkv_request_begin_commit(struct rkv_request *request);
enum rkv_step rkv_request_committed(struct rkv_request *request);

/* Notifies it when a pending write has ended. If the request has ended, its answer rests on that
 * write, and fails with it. The partition is locked. */
void rkv_request_await(struct rkv_request *request, const struct rkv_write *pending);

/* For an answer that rested on a write which failed. */
void rkv_request_lose_ground(struct rkv_request *request, enum rkv_status status,
                             const char *cause);

/* Stops its load from observing the key, whose partition is locked. */
void rkv_request_forget_load(struct rkv_request *request);

/* Runs some of the janitor's own side by side, to their ends. The caller finishes them. */
struct rkv_janitor_request {
    struct rkv_request request;
    atomic_bool ready;
    enum rkv_step step;
};
void rkv_requests_run(struct rkv_janitor_request *requests, size_t count,
                      enum rkv_step (*step)(struct rkv_request *));

#endif
