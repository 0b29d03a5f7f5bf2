/* The layer behind the public calls: batches and their deadlines, waiting, and the memory lent to
 * the caller. Which server has a key is the router's concern, and one server a node's. */
#ifndef RKV_CLIENT_CLIENT_H
#define RKV_CLIENT_CLIENT_H

#include "client/router/router.h"

#define RKV_BATCHES_MAX 4096

struct rkv_client_batch {
    struct rkv_task_group group; /* its link is in the client's `running` or `ended` */
    void *tag;
    uint32_t timeout_ms;
    struct rkv_pool borrowed; /* the previous call's values, which may be arguments of this one */
    struct rkv_client_task *tasks; /* for the operations that could not be done at once */
    size_t task_count, task_capacity;
    /* Of one that only reads, in a namespace. It runs again if that is swapped under it. */
    struct rkv_op *reads;
    size_t read_count;
    uint32_t namespace_changes;
};

/* What stands behind rkv_descriptor(). Each is -1 until that is first called. */
struct rkv_client_watch {
    int poller, bell, timer;
    bool rung;
    uint64_t timer_ns; /* UINT64_MAX if it is not set */
};

/* How a wait polls before it sleeps, by what its yields have shown of other threads. */
struct rkv_spin {
    uint64_t limit_ns;
    bool shares_core;      /* the last yield let another thread run */
    uint64_t mean_away_ns; /* a moving average of how long such yields took */
    unsigned waits_without_yield;
};

struct rkv_client {
    unsigned forks; /* rkv_forks at its making */
    uint32_t timeout_ms;
    struct rkv_spin spin;
    int (*interrupted)(void *context);
    void *interrupted_context;
    uint64_t reads;
    struct rkv_pool lent; /* holds the values that the last call returned */
    struct rkv_block_cache block_cache;
    struct rkv_list running; /* by deadline */
    struct rkv_list ended;   /* submitted, and not yet reaped */
    size_t unreaped;
    struct rkv_client_watch watch;
    uint64_t alarm_ns;                /* if not 0, the descriptor is readable then too */
    struct rkv_client_batch blocking; /* of the call in progress */
    struct rkv_router router;
    uint64_t asked_ns; /* when rkv_await_member() began */
    bool sends_on_reap;
    char *url;             /* as given, or as rkv_current_url() last gave it */
    char *secret_file;     /* which the nodes' options point to */
    char *tls_settings[4]; /* likewise */
};

/* How many forks lie between the library's first use and this process. */
extern unsigned rkv_forks;

/* ---- errors.c */

/* This thread's rkv_last_error(). */
struct rkv_error *rkv_thread_error(void);

/* RKV_INVALID or RKV_FORKED, with the message. */
enum rkv_status rkv_refuse_client(const struct rkv_client *client);

static inline bool rkv_usable(const struct rkv_client *client)
{
    return client && client->forks == rkv_forks;
}

static inline bool rkv_in_namespace(const struct rkv_client *client)
{
    return *client->router.own_namespace.name.text;
}

/* After a read that was tried with no task. If it is `done`, lends its pool. Returns `done`. */
static inline bool rkv_end_direct_read(struct rkv_client *client, struct rkv_pool *pool, bool done)
{
    rkv_pool_clear(done ? &client->lent : pool);
    if (done) {
        client->reads++;
        client->lent = *pool;
    }
    return done;
}

/* ---- check.c */

/* For a struct that begins with its size, of which this release knows `known` bytes. */
enum rkv_status rkv_check_struct(const void *object, size_t known, const char *name,
                                 struct rkv_error *error);

/* Reads none of the bytes that `op` points to. Sets *value_bytes for a put. */
enum rkv_status rkv_check_op(const struct rkv_op *op, uint32_t *value_bytes,
                             struct rkv_error *error);

/* ---- calls.c */

static inline enum rkv_status rkv_fail_null(const char *call)
{
    return rkv_fail(rkv_thread_error(), RKV_INVALID, "%s() was given a NULL pointer", call);
}

/* Each gives the operation's own status. The second is quicker for a get. */
enum rkv_status rkv_run_one(struct rkv_client *client, struct rkv_op *op);
enum rkv_status rkv_read_one(struct rkv_client *client, struct rkv_op *op);

/* ---- batch.c */

/* Runs requests that have no key, each on its node, as one blocking call. struct rkv_client_task
 * says how `ops` are used. */
enum rkv_status rkv_run_commands(struct rkv_client *client, enum rkv_frame_type type,
                                 struct rkv_op *ops, struct rkv_node *const *nodes, size_t count,
                                 uint64_t deadline_ns);

/* The same for one such request, as a batch to be reaped. It is sent at the next step. */
enum rkv_status rkv_submit_command(struct rkv_client *client, enum rkv_frame_type type,
                                   struct rkv_op *op, struct rkv_node *node, uint64_t deadline_ns,
                                   void *tag);

/* rkv_run(), for a call that has begun already. With 0, it has the client's timeout. */
enum rkv_status rkv_run_until(struct rkv_client *client, struct rkv_op *ops, size_t count,
                              uint64_t deadline_ns);

/* Frees every batch. Close the router first. */
void rkv_free_batches(struct rkv_client *client);

static inline uint64_t rkv_deadline(const struct rkv_client *client)
{
    return rkv_now_ns() + client->timeout_ms * RKV_NS_PER_MS;
}

static inline struct rkv_client_batch *rkv_batch_of(struct rkv_list *link)
{
    return RKV_CONTAINER(link, struct rkv_client_batch, group.link);
}

/* ---- prefix.c */

/* rkv_delete_prefix() with no prefix. */
enum rkv_status rkv_delete_every_key(struct rkv_client *client, uint64_t deadline_ns);

/* ---- deadlines.c */

/* Ends the batches whose deadline has come. */
void rkv_expire_batches(struct rkv_client *client, uint64_t now_ns);

/* ---- wait.c */

/* Moves everything on, at least once, until `done` says so or `until_ns` has come. */
void rkv_drive(struct rkv_client *client, bool (*done)(const struct rkv_client *),
               uint64_t until_ns, bool woken);

/* The same for a blocking call. False, with the message, if the caller has interrupted it. */
bool rkv_drive_call(struct rkv_client *client, bool (*done)(const struct rkv_client *),
                    uint64_t until_ns);

/* Waits, while batches in flight move on. RKV_CANCELLED if the caller has interrupted it. */
enum rkv_status rkv_pause_call(struct rkv_client *client, uint64_t until_ns);

/* Waits until the router has settled, which only a lazy client's may not have. */
enum rkv_status rkv_await_nodes(struct rkv_client *client, uint64_t deadline_ns);

/* The same, and until an etcd cluster has a map, and the writes so far are with their owners. */
enum rkv_status rkv_await_owners(struct rkv_client *client, uint64_t deadline_ns);

/* The same as rkv_await_nodes(), and then finds a server: of an etcd cluster, one that has just
 * answered. Start its task before the next step. */
enum rkv_status rkv_await_member(struct rkv_client *client, uint64_t deadline_ns,
                                 struct rkv_node **node);

/* Brings the descriptor up to date, if there is one. Call it before returning to the caller. */
void rkv_watch_update(struct rkv_client *client);

void rkv_watch_close(struct rkv_client_watch *watch);

#endif
