/* A link over a reliable-connected queue pair, the same at both ends. Its owner polls the
 * completion queue, which many links may share, and hands each completion to its link.
 * docs/internals/rdma.md gives the rules for credits and signalling. */
#ifndef RKV_COMMON_RDMA_LINK_H
#define RKV_COMMON_RDMA_LINK_H

#include <stdatomic.h>

#include "common/link/link.h"
#include "common/link/rdma_receives.h"

#define RKV_RDMA_SEND_BUFFERS 12
/* For messages and probes; READs have their own. A server has few, since they cost memory. */
#define RKV_RDMA_SEND_SLOTS 32
#define RKV_RDMA_SERVER_SEND_SLOTS 15
#define RKV_RDMA_READS_MAX 128 /* queued, in flight or not yet reaped */

/* The room that a link needs in its completion queue. */
#define RKV_RDMA_CLIENT_COMPLETIONS (RKV_RDMA_RECEIVES + RKV_RDMA_SEND_SLOTS + RKV_RDMA_READS_MAX)
#define RKV_RDMA_SERVER_COMPLETIONS (RKV_RDMA_RECEIVES + RKV_RDMA_SERVER_SEND_SLOTS)

/* The buffers of a link that has its own, and the most that any link takes. */
#define RKV_RDMA_LINK_BUFFERS (RKV_RDMA_RECEIVES + RKV_RDMA_SEND_BUFFERS)
#define RKV_RDMA_LINK_BYTES ((size_t)RKV_RDMA_LINK_BUFFERS * RKV_RDMA_MESSAGE_BYTES)

/* One thread writes them, and any may read. */
struct rkv_rdma_counters {
    _Atomic uint64_t messages_in, messages_out, doorbells, inline_sends, signalled_sends;
    _Atomic uint64_t heartbeats, completion_errors;
};

struct rkv_rdma_link_options {
    struct rkv_cq *cq;
    struct rdma_cm_id *id;         /* with a resolved route, or a connection request */
    bool client;                   /* a client READs and is probed; a server is READ and probes */
    struct rkv_buffer_pool *pool;  /* NULL for one of its own */
    struct rkv_receives *receives; /* a shared queue, of that pool's buffers; or NULL */
    void *context;                 /* qp_context in async events */
    struct rkv_rdma_counters *counters;
};

/* Makes the queue pair and posts its receives. The caller then connects or accepts. */
enum rkv_status rkv_rdma_link_open(const struct rkv_rdma_link_options *options,
                                   struct rkv_link **link, struct rkv_error *error);

/* On return the adapter touches no buffer of the link or its READs. Accepts NULL. */
void rkv_rdma_link_close(struct rkv_link *link);
void rkv_rdma_link_abandon(struct rkv_link *link);

struct rkv_queue_pair *rkv_rdma_link_pair(struct rkv_link *link);

/* Call it once, with checked terms, before any other use. */
void rkv_rdma_link_agree(struct rkv_link *link, const struct rkv_rdma_terms *terms);

/* For a server: the client has sent nothing for well over RKV_RDMA_LAPSE_MS, so a shared queue need
 * not keep receives for the credits that it will give up. */
void rkv_rdma_link_rest(struct rkv_link *link);

/* Afterwards the link may have frames, room, finished READs or a failure. */
void rkv_rdma_link_complete(struct rkv_link *link, const struct ibv_wc *completion);

/* Tells the link that its connection is over. The first failure is the one that it reports. */
void rkv_rdma_link_fail(struct rkv_link *link, enum rkv_status status, const char *reason);

/* RKV_OK, or the link's failure. */
enum rkv_status rkv_rdma_link_status(const struct rkv_link *link, struct rkv_error *error);

/* Makes sure that a completion will come, and fail if the peer's host is dead. The peer's adapter
 * answers by itself. Does nothing before the peer's first message. Returns whether it posted one.
 */
bool rkv_rdma_link_probe(struct rkv_link *link);

/* Whether any message has come from the peer. */
bool rkv_rdma_link_heard(const struct rkv_link *link);

/* Whether everything posted is known to have arrived, or never will. A probe brings that about. */
bool rkv_rdma_link_settled(const struct rkv_link *link);

struct rkv_rdma_read {
    uint64_t address;
    uint32_t rkey;
    uint32_t bytes;
    void *into;
    uint32_t lkey;
    void *context;
};

/* For a client. Queues a READ, or returns false at RKV_RDMA_READS_MAX. */
bool rkv_rdma_link_read(struct rkv_link *link, const struct rkv_rdma_read *read);

/* Posts the queued READs with one doorbell. They finish together. */
enum rkv_status rkv_rdma_link_ring(struct rkv_link *link, struct rkv_error *error);

/* Gives the contexts of READs that succeeded, oldest first. */
size_t rkv_rdma_link_reap(struct rkv_link *link, void **contexts, size_t capacity);

/* Queues, rings, polls `cq` for a moment and reaps, in one call. No other READ may be unreaped, and
 * no other link may use `cq`. After false, the READ is in flight like any other. */
bool rkv_rdma_link_read_alone(struct rkv_link *link, struct rkv_cq *cq,
                              const struct rkv_rdma_read *read);

#endif
