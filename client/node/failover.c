#include "client/node/failover.h"

#include "client/node/queues.h"
#include "client/node/requests.h"

#define PAUSE_NS_MIN (2 * RKV_NS_PER_MS)
#define PAUSE_NS_MAX (100 * RKV_NS_PER_MS)
#define LONG_PAUSE_NS (16 * RKV_NS_PER_MS) /* too long to be a new map on its way */
#define REFUSING_NS (250 * RKV_NS_PER_MS)

#define LEASE_MS_MAX 60000
#define LEASE_MISSES_MAX 2               /* then reads stop waiting for one */
#define DENIED_NS (50 * RKV_NS_PER_MS)   /* until it is asked for again */
#define PONG_POLL_NS (2 * RKV_NS_PER_MS) /* how often reads with no task look for the reply */
#define TICK_NS (50 * RKV_NS_PER_MS)     /* of a node with tasks */
#define PROBE_NS (100 * RKV_NS_PER_MS)   /* then a ping tells a slow request from a dead server */
#define SUSPECT_NS (250 * RKV_NS_PER_MS) /* of silence, before others are asked */
#define LEAVE_NS (500 * RKV_NS_PER_MS)   /* for the last replies of a former owner */
#define IDLE_NS RKV_NS_PER_S             /* after which a write waits for a sign of life */
#define DEAD_NS (5 * RKV_NS_PER_S)       /* TCP's own retries would from now on be too rare */
#define LOOK_UP_AGAIN_NS RKV_NS_PER_S    /* after which a server that fails may have moved */

/* ---- The lease */

static void drop_lease(struct rkv_node *node)
{
    node->lease =
        (struct rkv_lease){.needed = node->failover.on, .counts_ticks = node->lease.counts_ticks};
    node->failover.lease_misses = 0;
    node->failover.renew_ns = 0;
    node->failover.serves_reads = false;
}

void rkv_failover_place(struct rkv_node *node, uint32_t epoch, unsigned shard, uint64_t now_ns)
{
    struct rkv_node_failover *failover = &node->failover;
    if (shard != RKV_NO_SHARD)
        failover->leave_by_ns = 0;
    else if ((failover->shard != RKV_NO_SHARD || failover->is_replica) && !failover->alone)
        failover->leave_by_ns = now_ns + LEAVE_NS;
    if (shard != RKV_NO_SHARD && failover->shard == RKV_NO_SHARD) {
        node->redial_ns = 0;
        rkv_node_note_namespace(node);
    }
    failover->epoch = epoch;
    failover->shard = shard;
    failover->confirmed = failover->is_replica = false;
    failover->unsorted = true;
    drop_lease(node);
}

void rkv_failover_place_as_replica(struct rkv_node *node, unsigned shard)
{
    node->failover.is_replica = true;
    node->failover.replicated_shard = shard;
    node->failover.leave_by_ns = 0;
}

void rkv_failover_confirm(struct rkv_node *node, bool agrees)
{
    if (agrees != node->failover.confirmed)
        drop_lease(node);
    node->failover.confirmed = agrees;
}

static bool has_wanted_keys(const struct rkv_node *replica, const struct rkv_frame_header *pong)
{
    return pong->slot == replica->failover.replicated_shard &&
           replica->session.welcome.namespace_id == replica->own_namespace->id;
}

void rkv_failover_take_lease(struct rkv_node *node, const struct rkv_frame_header *pong,
                             uint64_t sent_ns)
{
    struct rkv_node_failover *failover = &node->failover;
    uint64_t now_ns = rkv_now_ns();
    bool offered = pong->lease_ms > 0 && pong->epoch == failover->epoch &&
                   (!failover->is_replica || has_wanted_keys(node, pong));
    failover->wants_map |= pong->epoch > failover->epoch || (offered && !failover->confirmed);
    if (!offered || !failover->confirmed) {
        drop_lease(node);
        failover->lease_misses = LEASE_MISSES_MAX;
        failover->renew_ns = now_ns + DENIED_NS;
        failover->suspect |= !offered && rkv_requests_writes_out(&node->requests) > 0;
        return;
    }
    uint64_t span_ns = rkv_min(pong->lease_ms, LEASE_MS_MAX) * RKV_NS_PER_MS;
    node->lease.epoch = pong->epoch;
    node->lease.sure_ticks = 0; /* The new lease may be the shorter. */
    node->lease.until_ns = sent_ns + span_ns - span_ns / RKV_READER_DRIFT_PARTS;
    /* Its clock may have been stepped while it was no primary, so no earlier bound is kept. */
    node->session.clock = (struct rkv_clock_bound){(uint64_t)pong->number, sent_ns};
    failover->renew_ns = sent_ns + span_ns / 2;
    failover->lease_misses = now_ns < node->lease.until_ns ? 0 : failover->lease_misses + 1;
    failover->failing_since_ns = 0;
    failover->serves_reads = failover->is_replica;
}

static void ping(struct rkv_node *node)
{
    if (node->requests.out[RKV_FRAME_PING] > 0)
        return;
    node->requests.wants_ping = true;
    node->requests.pinged_ns = 0;
}

void rkv_failover_ask_replica(struct rkv_node *node, uint64_t now_ns)
{
    if (!rkv_node_connected(node))
        node->failover.wants_map = true;
    else if (now_ns >= node->failover.renew_ns)
        ping(node);
}

static bool prepare_lookups(struct rkv_node *node, uint64_t now_ns)
{
    struct rkv_node_failover *failover = &node->failover;
    struct rkv_lease *lease = &node->lease;
    if (!node->driver)
        return true;
    if (now_ns >= failover->renew_ns && !rkv_list_empty(&node->lookups))
        ping(node);
    bool renewing = node->requests.wants_ping || node->requests.out[RKV_FRAME_PING] > 0;
    lease->direct_until_ns =
        rkv_min(lease->until_ns, renewing ? now_ns + PONG_POLL_NS : failover->renew_ns);
    if (rkv_lease_covers(lease, lease->epoch, lease->until_ns, now_ns))
        return true;
    if (failover->lease_misses >= LEASE_MISSES_MAX)
        rkv_list_splice(&node->asks, &node->lookups);
    return false;
}

/* ---- Refusals */

bool rkv_failover_refusing(const struct rkv_node_failover *failover, uint64_t now_ns)
{
    return failover->paused || (failover->retry_ns && now_ns < failover->retry_ns + REFUSING_NS);
}

static void start_pause(struct rkv_node_failover *failover)
{
    uint64_t now_ns = rkv_now_ns();
    failover->pause_ns = rkv_failover_refusing(failover, now_ns)
                             ? rkv_min(failover->pause_ns * 2, PAUSE_NS_MAX)
                             : PAUSE_NS_MIN;
    failover->retry_ns = now_ns + failover->pause_ns;
    failover->paused = failover->wants_map = true;
    failover->suspect |= failover->pause_ns >= LONG_PAUSE_NS;
}

/* Whatever a replica could not read, the router takes to the primary. */
static void take_replica_failure(struct rkv_node *node, struct rkv_client_task *task,
                                 enum rkv_status status)
{
    if (status == RKV_WRONG_SHARD || status == RKV_UNAVAILABLE) {
        drop_lease(node);
        node->failover.renew_ns = rkv_now_ns() + DENIED_NS;
    }
    rkv_requests_forget(&node->requests, task);
    rkv_list_append(&node->failover.refused, &task->link);
}

bool rkv_failover_take_refusal(struct rkv_node *node, struct rkv_slot *slot, enum rkv_status status,
                               const struct rkv_error *why)
{
    struct rkv_node_failover *failover = &node->failover;
    struct rkv_client_task *task = slot->task;
    if (failover->is_replica && slot->type == RKV_FRAME_GET && task) {
        take_replica_failure(node, task, status);
        return true;
    }
    if (slot->type == RKV_FRAME_PING && !task) {
        failover->lease_misses = LEASE_MISSES_MAX;
        failover->renew_ns = rkv_now_ns() + DENIED_NS;
    }
    if ((status != RKV_WRONG_SHARD && status != RKV_UNAVAILABLE) || slot->type == RKV_FRAME_MAP)
        return false;
    /* Even if nobody waits: the server now refuses every write until it is asked for the map. */
    failover->wants_map |= rkv_request_writes(slot->type);
    if (!task || task->probing || rkv_request_is_admin(slot->type))
        return false;
    if (failover->alone && status == RKV_WRONG_SHARD) {
        failover->wants_map |= task->epoch != 0;
        return false;
    }
    if (!failover->paused)
        start_pause(failover);
    failover->refusal = *why;
    rkv_requests_forget(&node->requests, task);
    task->refused = true;
    if (rkv_task_writes(task))
        rkv_node_queue_write_again(node, task);
    else
        rkv_list_append(&failover->refused, &task->link);
    return true;
}

/* Once the router has seen the server's map, and has left the tasks here all the same. */
static void end_pause(struct rkv_node *node, uint64_t now_ns)
{
    struct rkv_node_failover *failover = &node->failover;
    if (now_ns < failover->retry_ns || failover->wants_map ||
        node->requests.out[RKV_FRAME_MAP] > 0 || failover->unsorted)
        return;
    /* A write that is out at its deadline ends as unknown, which one more try is not worth. */
    if (failover->pause_ns >= LONG_PAUSE_NS && !rkv_list_empty(&node->writes)) {
        const struct rkv_client_task *next =
            RKV_CONTAINER(node->writes.next, struct rkv_client_task, order);
        if (next->refused && next->group->deadline_ns < now_ns + failover->pause_ns) {
            failover->retry_ns = next->group->deadline_ns;
            return;
        }
    }
    failover->paused = false;
    rkv_list_splice(&node->asks, &failover->refused);
}

/* ---- Steps */

void rkv_failover_reset(struct rkv_node *node)
{
    struct rkv_node_failover *failover = &node->failover;
    drop_lease(node);
    failover->has_map = rkv_node_connected(node);
    failover->active_ns = rkv_now_ns();
    failover->unsorted = true;
    failover->confirmed = failover->needs_ping = failover->paused = failover->wants_map = false;
    failover->quiet_since_ns = failover->leave_by_ns = 0;
    rkv_list_splice(&node->asks, &failover->refused);
}

/* The server may have fallen silent and been replaced meanwhile. A write that went there would
 * needlessly end as unknown, so a ping goes first. */
static void ping_if_idle(struct rkv_node *node, uint64_t now_ns)
{
    struct rkv_node_failover *failover = &node->failover;
    /* A frame that is found after a long absence may be as old. */
    if (node->requests.heard && (failover->needs_ping || now_ns < failover->stepped_ns + IDLE_NS))
        failover->active_ns = now_ns;
    failover->needs_ping = now_ns > failover->active_ns + IDLE_NS && !rkv_list_empty(&node->writes);
    if (failover->needs_ping)
        ping(node);
}

bool rkv_failover_prepare(struct rkv_node *node, uint64_t now_ns)
{
    struct rkv_node_failover *failover = &node->failover;
    struct rkv_link *link = node->session.transport->link;
    if (node->requests.heard) {
        failover->quiet_since_ns = failover->probe_ns = 0;
    } else if (failover->quiet_since_ns && now_ns > failover->stepped_ns + SUSPECT_NS &&
               link->ops->backlogged(link)) {
        failover->quiet_since_ns +=
            now_ns - failover->stepped_ns; /* It was we who kept it waiting. */
    }
    ping_if_idle(node, now_ns);
    node->requests.heard = false;
    if (!failover->probe_ns)
        failover->probe_ns = now_ns + PROBE_NS;
    if (node->task_count > 0 && now_ns >= failover->probe_ns)
        ping(node);
    if (failover->paused)
        end_pause(node, now_ns);
    if (failover->paused && failover->pause_ns >= LONG_PAUSE_NS && rkv_node_gives_up(node, now_ns))
        rkv_node_fail_queued(node, &failover->refused, RKV_UNAVAILABLE, &failover->refusal);
    return prepare_lookups(node, now_ns);
}

static const char *review_connection(struct rkv_node *node, uint64_t now_ns)
{
    struct rkv_node_failover *failover = &node->failover;
    const struct rkv_requests *requests = &node->requests;
    bool owed = requests->taken > 0 || requests->wants_ping || failover->wants_map;
    if (!owed || requests->heard)
        failover->quiet_since_ns = 0;
    if (owed && !failover->quiet_since_ns)
        failover->quiet_since_ns = now_ns;
    uint64_t quiet_ns = owed ? now_ns - rkv_min(now_ns, failover->quiet_since_ns) : 0;
    failover->suspect |= quiet_ns >= SUSPECT_NS;

    if (failover->is_replica && node->task_count && quiet_ns >= SUSPECT_NS &&
        requests->out[RKV_FRAME_CLUSTER] == 0)
        return "the replica has not answered";
    bool deposed = failover->leave_by_ns && requests->out[RKV_FRAME_CLUSTER] == 0;
    bool overdue = deposed && now_ns >= failover->leave_by_ns && node->task_count && !node->moved;
    if (overdue || ((deposed || failover->stale) && quiet_ns >= LEAVE_NS))
        return "its keys have gone to another server, and it has not answered";
    return quiet_ns >= DEAD_NS ? "it has been silent for 5 s" : NULL;
}

const char *rkv_failover_review(struct rkv_node *node, uint64_t now_ns)
{
    struct rkv_node_failover *failover = &node->failover;
    failover->stepped_ns = now_ns;
    const char *cause = NULL;
    if (rkv_node_connected(node))
        cause = review_connection(node, now_ns);
    else if (node->task_count > 0)
        failover->suspect |= node->down || now_ns >= failover->dialled_ns + SUSPECT_NS;
    failover->suspect &= failover->shard != RKV_NO_SHARD || failover->alone;
    if (!failover->suspect)
        return cause;
    if (!failover->failing_since_ns)
        failover->failing_since_ns = now_ns;
    /* A server that comes back, in a container above all, may have another address. */
    if (!cause && rkv_node_connected(node) &&
        now_ns >= failover->failing_since_ns + LOOK_UP_AGAIN_NS &&
        rkv_dial_name_has_moved(&node->dial, &node->url, now_ns))
        return "its name now stands for another address";
    return cause;
}

uint64_t rkv_failover_wake_ns(const struct rkv_node *node)
{
    const struct rkv_node_failover *failover = &node->failover;
    if (!failover->on || node->task_count == 0)
        return UINT64_MAX;
    uint64_t tick_ns = failover->stepped_ns + TICK_NS;
    return failover->paused && failover->retry_ns > failover->stepped_ns
               ? rkv_min(tick_ns, failover->retry_ns)
               : tick_ns;
}
