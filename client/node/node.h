/* One server, as a client sees it: the connection and its remaking, the reader's state, and the
 * queues of tasks. No call waits. It knows nothing of batches or their deadlines. */
#ifndef RKV_CLIENT_NODE_H
#define RKV_CLIENT_NODE_H

#include "client/connect/dial.h"
#include "client/node/assignment.h"
#include "client/node/lease.h"
#include "client/node/requests.h"
#include "client/node/upkeep.h"
#include "client/node/use.h"
#include "client/reader/reader.h"

#define RKV_REGIONS_MAX 1024
#define RKV_KEY_WRITE_COUNTERS 1024

/* The caller's memory that READs may land in. */
struct rkv_user_region {
    uint8_t *memory;
    size_t bytes;
    struct rkv_landing *landing; /* NULL unless pinned on this connection */
};

struct rkv_node {
    struct rkv_session session; /* has a transport only while connected */
    struct rkv_reader reader;   /* open if that transport reads one-sidedly, by one of: */
    struct rkv_mapped *mapped;
    struct rkv_remote *remote;
    struct rkv_lease lease;
    struct rkv_client_stats stats;

    struct rkv_list lookups; /* reads not yet begun */
    struct rkv_list asks;    /* reads that need a request */
    struct rkv_list writes;  /* in the order given */
    size_t task_count;
    uint64_t write_count;

    bool moved;      /* the last step got something done */
    bool unfinished; /* another step has work, whatever the transport says */
    bool proven;     /* this connection has answered a request */
    bool unconfirmed_use;
    bool warned;
    bool denied; /* the last step's dial was, which ends the calls that waited for it */
    uint64_t stepped_ns, checked_ns, connected_ns;

    /* The router sets these three. */
    struct rkv_assignment assignment;
    bool wanted; /* it dials even with no task */
    bool
        fails_fast; /* its tasks wait for one dial at most, so that a batch's other keys need not */

    bool down;              /* the last dial failed */
    uint64_t gives_up_ns;   /* when those tasks stop waiting for the present dial */
    unsigned dial_progress; /* as of then */
    uint64_t dial_moved_ns; /* when that last changed */
    uint64_t redial_ns;
    uint64_t backoff_ns;
    enum rkv_status trouble; /* why there is no connection; RKV_OK before the first try ends */
    struct rkv_error trouble_text;

    struct rkv_upkeep upkeep;

    struct rkv_user_region *regions;
    size_t region_count;

    struct rkv_options options; /* with the defaults filled in */
    struct rkv_url url;
    struct rkv_use_sample use;
    struct rkv_requests requests;
    struct rkv_dial dial;
    uint32_t key_writes[RKV_KEY_WRITE_COUNTERS]; /* by key hash: those that could remove a key */
};

/* `node` starts as zeros, and may not move afterwards. It connects once it has a task. */
void rkv_node_init(struct rkv_node *node, const struct rkv_url *url,
                   const struct rkv_options *options);

/* Drops the connection, with no regard for tasks. */
void rkv_node_close(struct rkv_node *node, bool inherited);

/* From now on its server must be a member of an etcd cluster. It has no shard yet. */
void rkv_node_follow(struct rkv_node *node, bool alone);

/* Drops the connection, and queues its tasks again. Writes that were sent end as unknown instead,
 * unless the server has stopped cleanly. */
void rkv_node_disconnect(struct rkv_node *node, enum rkv_status status, struct rkv_error *why);

/* Puts a write that was sent, and is known not to have been applied, back in its place. */
void rkv_node_queue_write_again(struct rkv_node *node, struct rkv_client_task *task);

/* Ends the tasks of one queue of reads, and the writes of which nothing has been sent. */
void rkv_node_fail_queued(struct rkv_node *node, struct rkv_list *reads, enum rkv_status status,
                          const struct rkv_error *why);

/* Takes such a task away, so that it can be started on another node. */
void rkv_node_withdraw(struct rkv_node *node, struct rkv_client_task *task);

/* Starts connecting now. It waits for the resolver if the host's addresses are not yet known. */
void rkv_node_dial(struct rkv_node *node, uint64_t deadline_ns);

/* How long one of several servers may be silent before the rest go on without it. */
uint64_t rkv_node_patience_ns(const struct rkv_node *node);

/* Queues a task, which has been counted in its group. */
void rkv_node_start(struct rkv_node *node, struct rkv_client_task *task);

/* Does what can be done now, and sets `moved`. `woken` if the descriptor may be readable. */
void rkv_node_step(struct rkv_node *node, uint64_t now_ns, bool woken);

/* Before sleeping. False if a step has work now. Otherwise *fd, unless -1, is readable when it
 * has, or it has at *wake_ns. The descriptor is also put in `watcher`, unless that is -1. */
bool rkv_node_arm(struct rkv_node *node, int watcher, int *fd, uint64_t *wake_ns);

/* Ends a task now, with RKV_OUTCOME_UNKNOWN if it is a write that was sent. On return nothing
 * touches its buffers, which may cost the connection. */
void rkv_node_abandon(struct rkv_node *node, struct rkv_client_task *task, enum rkv_status status,
                      const struct rkv_error *why);

/* Before closing: sends the last use report. Returns whether to step on for a moment, until
 * requests.taken is 0, since closing this transport could lose it. */
bool rkv_node_part(struct rkv_node *node);

enum rkv_status rkv_node_register(struct rkv_node *node, void *memory, size_t bytes,
                                  struct rkv_error *error);

/* The region that begins there, or NULL. */
struct rkv_user_region *rkv_node_region(struct rkv_node *node, const void *memory);

/* No task may be reading into it. */
void rkv_node_unregister(struct rkv_node *node, struct rkv_user_region *region);

static inline bool rkv_node_connected(const struct rkv_node *node)
{
    return node->session.transport != NULL;
}

/* Whether tasks end as soon as the server is found not to serve. Those of an etcd cluster first
 * wait to hear if it has a successor. */
static inline bool rkv_node_gives_up(const struct rkv_node *node, uint64_t now_ns)
{
    return node->fails_fast &&
           (!node->upkeep.on || node->upkeep.alone || now_ns < node->upkeep.searched_until_ns);
}

static inline bool rkv_region_overlaps(const struct rkv_user_region *region, const void *memory,
                                       size_t bytes)
{
    uintptr_t start = (uintptr_t)region->memory;
    uintptr_t other = (uintptr_t)memory;
    return bytes > 0 && (other >= start ? other - start < region->bytes : start - other < bytes);
}

#endif
