/* The keys: an arena that clients read, in front of the disk if there is one. Any thread may run
 * any request, and none ever waits for the disk. */
#ifndef RKV_SERVER_STORE_H
#define RKV_SERVER_STORE_H

#include "server/disk/disk.h"
#include "server/engine/authority.h"
#include "server/cache/arena.h"

struct rkv_engine;

/* A chunked value that is kept whole and in place: being uploaded, logged, loaded or sent. */
struct rkv_pin;

struct rkv_engine_options {
    uint64_t memory_bytes, slice_bytes;
    enum rkv_huge_pages huge_pages;
    unsigned lanes;             /* threads that should not contend for memory */
    struct rkv_disk *disk;      /* NULL for none; it outlives the store */
    bool sync;                  /* as the disk was opened */
    bool evict;                 /* with no disk: make room by dropping keys, instead of refusing */
    uint64_t disk_budget_bytes; /* 0 for none */
    bool evict_from_disk;
    const struct rkv_authority *authority; /* NULL outside an etcd cluster */
};

/* The server's clock: Unix time at the first call, and never stepping while it serves. */
uint64_t rkv_server_ms(void);

/* For a member of a cluster that is no primary. */
void rkv_server_clock_step(int64_t ms);

/* The same thread opens and closes a store; see rkv_arena_open(). */
enum rkv_status rkv_engine_open(const struct rkv_engine_options *options, struct rkv_engine **engine,
                               struct rkv_error *error);

/* Starts and stops the thread that expires, warms, flushes and keeps the disk budget. With a disk,
 * some other thread must be calling rkv_engine_poll() meanwhile. */
enum rkv_status rkv_engine_start_janitor(struct rkv_engine *engine, struct rkv_error *error);
void rkv_engine_stop_janitor(struct rkv_engine *engine);

/* Accepts NULL. No request may be outstanding. */
void rkv_engine_close(struct rkv_engine *engine);

const struct rkv_arena *rkv_engine_arena(const struct rkv_engine *engine);

/* Moves the log on. Call it after a round of requests, and when the disk's descriptor signals. */
bool rkv_engine_poll(struct rkv_engine *engine);

/* ---- Requests */

enum rkv_request_kind {
    RKV_REQUEST_GET,
    RKV_REQUEST_PUT,
    RKV_REQUEST_DELETE,
    RKV_REQUEST_ADD,
    RKV_REQUEST_EXPIRE,
    RKV_REQUEST_FLUSH,
    RKV_REQUEST_SCAN,
};

enum rkv_step {
    RKV_STEP_DONE,
    /* Its place among the writes is fixed and its value copied, so later ones may start. Step it
     * again after notify(). */
    RKV_STEP_ORDERED,
    RKV_STEP_WAITING, /* step it again after notify() */
    RKV_STEP_BUSY,    /* nothing has changed; step it again in a millisecond, or finish it */
};

/* What a key holds at some moment. */
struct rkv_key_state {
    bool exists;
    uint64_t version, expiry_ms, value_bytes;
    struct rkv_bytes body; /* the value, or its list of chunks; NULL if that is only on disk */
};

struct rkv_scan_page {
    struct rkv_bytes from, before; /* empty for no bound */
    bool any_order, with_values;
    /* Returns whether the page has room for more. It may run on any thread, and be given up to one
     * segment's keys after it has said no. Values come only where they are at hand. */
    bool (*add)(struct rkv_scan_page *page, const struct rkv_disk_item *item);
    size_t cursor_bytes; /* in and out; 0 at the start, and at the end */
    uint8_t cursor[RKV_KEY_BYTES_MAX];
};

struct rkv_request {
    /* Set by the caller, after rkv_request_begin(). */
    uint32_t flags;         /* enum rkv_op_flag */
    struct rkv_bytes value; /* put, up to RKV_INLINE_BYTES_MAX; get: the result, if no longer */
    struct rkv_pin *pin;  /* a longer one, likewise; the request owns it */
    uint64_t version;       /* of a condition; then the result's */
    uint64_t ttl_ms;        /* to set; get: what is left */
    uint64_t expiry_ms;     /* to set, in place of ttl_ms: a time on the server's clock */
    int64_t counter;        /* add: the delta, then the sum; 0 if the value is no number */
    bool wants_value;       /* get */
    struct rkv_scan_page *page;
    unsigned lane;
    void (*notify)(
        struct rkv_request *request); /* from any thread, perhaps under the store's locks */

    enum rkv_status status;
    uint64_t value_bytes; /* get */

    /* The store's own. */
    struct rkv_engine *engine;
    enum rkv_request_kind kind;
    enum {
        RKV_STAGE_NEW,
        RKV_STAGE_WRITING_BLOB,
        RKV_STAGE_LOADING,      /* the key's state, from the disk */
        RKV_STAGE_FINDING_ROOM, /* for a long value that is on disk */
        RKV_STAGE_READING_BLOB,
        RKV_STAGE_COMMITTING, /* logged: `state` will be the key's */
        RKV_STAGE_ENDED,
    } stage;
    struct rkv_bytes key;
    uint64_t hash;
    struct rkv_list node;    /* in its bin's writes or loads, or in another's waiters */
    struct rkv_list waiters; /* whose answers rest on this write */
    struct rkv_key_state state;
    bool warms;             /* the janitor's, which needs no lease */
    bool loading, outdated; /* in its bin's loads; and overtaken by a write since */
    struct rkv_pin *pinned;
    uint64_t record; /* the location of the one that it will publish, or 0 */
    struct rkv_blob *blob;
    struct iovec *pieces;
    uint8_t *buffer, *loaded;
    struct rkv_ticket ticket;
    struct rkv_disk_job job;

    /* Last, because rkv_request_begin() does not clear them. */
    struct rkv_error error;
    uint8_t key_space[RKV_KEY_BYTES_MAX];
};

/* Copies the key, whose length the caller has checked. */
void rkv_request_begin(struct rkv_request *request, struct rkv_engine *engine,
                       enum rkv_request_kind kind, struct rkv_bytes key);

enum rkv_step rkv_request_step(struct rkv_request *request);

/* Frees what it holds, its result included. Not while it awaits notify(). */
void rkv_request_finish(struct rkv_request *request);

/* The value that a get found, from `offset` to its end or to the end of a chunk. */
struct rkv_bytes rkv_request_value_at(const struct rkv_request *request, uint64_t offset);

/* What a reply says of a key that was found alive. */
uint64_t rkv_ttl_left_ms(uint64_t expiry_ms);

/* ---- Gets with no request, for a caller that has many small ones */

uint64_t rkv_engine_hash(const struct rkv_engine *engine, struct rkv_bytes key);

/* Asks the processor for the memory that requests for these keys are about to need. */
void rkv_engine_prefetch(const struct rkv_engine *engine, const uint64_t *hashes, size_t count);

/* Shows the value to `visit`, under the key's lock, or returns RKV_NOT_FOUND. RKV_BUSY if it takes
 * a request: the value is long or may be on disk, or, with `after_writes`, a write of it is
 * pending. */
enum rkv_status rkv_engine_peek(struct rkv_engine *engine, uint64_t hash, struct rkv_bytes key,
                               bool after_writes, void (*visit)(void *, struct rkv_bytes),
                               void *context);

/* ---- Holds that outlive their request */

struct rkv_pin *rkv_hold_retain(struct rkv_engine *engine, struct rkv_pin *pin);

/* Accepts NULL. */
void rkv_hold_release(struct rkv_engine *engine, struct rkv_pin *pin);

/* From `offset` to the end of a chunk. */
struct rkv_bytes rkv_hold_bytes_at(const struct rkv_engine *engine, const struct rkv_pin *pin,
                                   uint64_t offset);

/* ---- Uploads: a put whose value arrives in pieces. RKV_BUSY means try again in a millisecond. */

enum rkv_status rkv_upload_begin(struct rkv_request *request, uint64_t value_bytes);

/* Takes what it can from the front of *piece, which must not run past the value's length. */
enum rkv_status rkv_upload_add(struct rkv_request *request, struct rkv_bytes *piece);

/* Whether someone has lately waited for memory that uploads and sends were holding. */
bool rkv_engine_contended(const struct rkv_engine *engine);

/* ---- For a member of an etcd cluster. Its arena holds keys of its own slots alone, so those of
 * other slots may be changed on the disk directly. It starts cooled. */

/* Waits for the round of warming that is under way, and starts no other. */
void rkv_engine_stop_warming(struct rkv_engine *engine);

/* Waits: the same, then drops the keys of foreign slots, and sends every miss to the disk. Flushes
 * must be refused meanwhile. The slots that the disk has by now may then be taken. */
void rkv_engine_cool(struct rkv_engine *engine);

/* Warms it from the first key, if it was cooled or its warming was stopped. */
void rkv_engine_warm(struct rkv_engine *engine);

/* Waits: drops the keys of foreign slots, which no reader may still hold a lease for. */
void rkv_engine_drop_foreign(struct rkv_engine *engine);

/* ---- The rest */

/* A client has read the key with this hash. */
void rkv_engine_note_use(struct rkv_engine *engine, uint64_t hash);

/* Whether anything depends on rkv_engine_note_use(). */
bool rkv_engine_wants_use(const struct rkv_engine *engine);

/* Counts the keys in memory, with any that have lately expired. Returns whether that is all. */
bool rkv_engine_count_keys(struct rkv_engine *engine, uint64_t *keys);

uint64_t rkv_engine_value_bytes_max(const struct rkv_engine *engine);
unsigned rkv_engine_depth(const struct rkv_engine *engine);

/* Writes lines of "name value" and returns their length. */
size_t rkv_engine_stats(struct rkv_engine *engine, char *out, size_t capacity);

#endif
