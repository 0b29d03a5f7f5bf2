/* A node's state, which the files of this folder share. node.h has its interface. */
#ifndef RKV_CLIENT_STATE_H
#define RKV_CLIENT_STATE_H

#include "client/connect/detour.h"
#include "client/node/assignment.h"
#include "client/node/lease.h"
#include "client/node/slots.h"
#include "client/node/use.h"
#include "client/rails/rails.h"
#include "client/reader/reader.h"
#include "common/base/list.h"

#define RKV_KEY_WRITE_COUNTERS 1024

/* Of a node whose server is a member of an etcd cluster; see failover.h. */
struct rkv_node_failover {
    /* The router sets these. */
    bool on;              /* its server is such a member */
    bool alone;           /* the URL ends in /alone, so another shard's key is an error */
    unsigned shard;       /* whose primary this is, or RKV_NO_SHARD */
    uint32_t epoch;       /* of the router's map */
    bool confirmed;       /* on this connection, the server has said the same of both */
    bool stale;           /* some of its writes are now another's, so it sends no more */
    uint64_t leave_by_ns; /* once deposed: when replies are no longer waited for; else 0 */
    bool wants_map;       /* and dials to fetch it, if need be */
    bool is_replica;      /* the client reads from it, for the shard `replicated_shard` */
    unsigned replicated_shard;
    uint64_t searched_until_ns; /* till then the router knows that the others have no newer map */

    /* The router clears these. */
    bool has_map;  /* the server has given its map, which is session.cluster */
    bool unsorted; /* its queues may hold another's tasks */
    bool suspect;  /* a primary is not serving, so another member may know better */

    bool serves_reads;       /* a replica that has granted a lease, and not failed since */
    bool needs_ping;         /* it has long been idle, so no write goes until the server is heard */
    bool paused;             /* by a refusal: no write goes until the map has come, and retry_ns */
    struct rkv_list refused; /* reads that wait for the same */
    uint64_t retry_ns, pause_ns;
    struct rkv_error refusal; /* the latest */

    unsigned lease_misses; /* pings in a row that brought none, a denial counting twice */
    uint64_t renew_ns;
    uint64_t probe_ns;       /* when to ping a server that keeps tasks waiting; 0 if not yet set */
    uint64_t quiet_since_ns; /* 0 unless it owes an answer */
    uint64_t heard_ns;       /* when it last gave its map */
    uint64_t active_ns;      /* when it last gave anything */
    uint64_t stepped_ns, dialled_ns;
    uint64_t failing_since_ns; /* 0 while it serves */
};

/* The namespace of a client's address, which its nodes share. */
struct rkv_client_namespace {
    struct rkv_namespace_name name; /* empty for the default one */
    uint32_t id;                    /* in the latest greeting that had one */
    uint32_t changes;               /* of that */
};

struct rkv_node {
    struct rkv_session session; /* has a transport only while connected */
    struct rkv_reader reader;   /* open, as is the driver, if that transport reads one-sidedly: */
    struct rkv_driver *driver;
    const uint8_t *mapped;         /* from this mapping of the arena, */
    struct rkv_read_queue *remote; /* or by these RDMA READs */
    struct rkv_rails *rails;       /* with those */
    struct rkv_staging *staging;   /* NULL until a put has used them */
    struct rkv_detour *detour;     /* or NULL */
    struct rkv_node *stand_in;     /* of a primary: the replica that takes its reads, or NULL */
    struct rkv_lease lease;
    struct rkv_client_stats stats;

    struct rkv_list lookups; /* reads not yet begun */
    struct rkv_list asks;    /* reads that need a request */
    struct rkv_list writes;  /* in the order given */
    size_t task_count;
    uint64_t write_count;

    bool moved;           /* the last step got something done */
    bool unfinished;      /* another step has work, whatever the transport says */
    bool proven;          /* this connection has answered a request */
    bool unconfirmed_use; /* a report of hits has been sent, and may not have arrived */
    bool warned;          /* of a fallback to TCP */
    bool denied; /* the last step's dial was denied, which ends the calls that waited for it */
    uint64_t stepped_ns, checked_ns, connected_ns;

    /* The router sets these three. */
    struct rkv_assignment assignment;
    bool wanted; /* it dials even with no task */
    /* Its tasks wait for one dial at most, so that a batch's other keys need not wait. */
    bool fails_fast;

    bool down;              /* the last dial failed */
    uint64_t gives_up_ns;   /* when those tasks stop waiting for the present dial */
    unsigned dial_progress; /* how far that dial had come at the last step */
    uint64_t dial_moved_ns; /* when that last changed */
    uint64_t redial_ns;
    uint64_t backoff_ns;
    enum rkv_status trouble; /* why there is no connection; RKV_OK before the first try ends */
    struct rkv_error trouble_text;

    struct rkv_node_failover failover;

    struct rkv_devices *devices;                /* the client's */
    struct rkv_client_namespace *own_namespace; /* likewise */

    struct rkv_options options; /* with the defaults filled in */
    struct rkv_url url;
    struct rkv_use_sample use;
    struct rkv_requests requests;
    struct rkv_dial dial;
    uint32_t key_writes[RKV_KEY_WRITE_COUNTERS]; /* by key hash: those that could remove a key */
};

static inline bool rkv_node_connected(const struct rkv_node *node)
{
    return node->session.transport != NULL;
}

/* Takes the id that a connected node's server has given the namespace. */
static inline void rkv_node_note_namespace(struct rkv_node *node)
{
    uint32_t id = node->session.welcome.namespace_id;
    if (id && id != node->own_namespace->id) {
        node->own_namespace->changes += node->own_namespace->id != 0;
        node->own_namespace->id = id;
    }
}

/* Whether tasks end as soon as the server is found not to serve. Those of an etcd cluster first
 * wait to hear if it has a successor. */
static inline bool rkv_node_gives_up(const struct rkv_node *node, uint64_t now_ns)
{
    return node->fails_fast && (!node->failover.on || node->failover.alone ||
                                now_ns < node->failover.searched_until_ns);
}

#endif
