#include "client/node/upkeep.h"

#include "client/node/queues.h"
#include "client/node/requests.h"

#define PAUSE_NS_MIN (2 * RKV_NS_PER_MS)
#define PAUSE_NS_MAX (100 * RKV_NS_PER_MS)
#define STUBBORN_PAUSE_NS (16 * RKV_NS_PER_MS) /* more than a map's spreading explains */
#define REFUSING_NS (250 * RKV_NS_PER_MS)

#define LEASE_MS_MAX 60000
#define LEASE_MISSES_MAX 2               /* then reads stop waiting for one */
#define DENIED_NS (50 * RKV_NS_PER_MS)   /* until it is asked for again */
#define PONG_POLL_NS (2 * RKV_NS_PER_MS) /* how often direct reads make way for a step */
#define TICK_NS (50 * RKV_NS_PER_MS)     /* of a node with tasks */
#define NUDGE_NS (100 * RKV_NS_PER_MS)   /* tells a slow request from a silent server */
#define SUSPECT_NS (250 * RKV_NS_PER_MS) /* of silence, before others are asked */
#define LEAVE_NS (500 * RKV_NS_PER_MS)   /* for the last replies of a former owner */
#define IDLE_NS RKV_NS_PER_S             /* after which a write waits for a sign of life */
#define DEAD_NS (5 * RKV_NS_PER_S)       /* TCP's own retries would from now on be too rare */
#define LOOK_UP_AGAIN_NS RKV_NS_PER_S    /* after which a server that fails may have moved */

/* ---- The lease */

static void drop_lease(struct rkv_node *node)
{
    node->lease =
        (struct rkv_lease){.needed = node->upkeep.on, .counts_ticks = node->lease.counts_ticks};
    node->upkeep.lease_misses = 0;
    node->upkeep.renew_ns = 0;
}

void rkv_upkeep_place(struct rkv_node *node, uint32_t epoch, unsigned shard, uint64_t now_ns)
{
    struct rkv_upkeep *upkeep = &node->upkeep;
    if (shard != RKV_NO_SHARD)
        upkeep->leave_by_ns = 0;
    else if (upkeep->shard != RKV_NO_SHARD && !upkeep->alone)
        upkeep->leave_by_ns = now_ns + LEAVE_NS;
    if (shard != RKV_NO_SHARD && upkeep->shard == RKV_NO_SHARD)
        node->redial_ns = 0;
    upkeep->epoch = epoch;
    upkeep->shard = shard;
    upkeep->confirmed = false;
    upkeep->unsorted = true;
    drop_lease(node);
}

void rkv_upkeep_confirm(struct rkv_node *node, bool agrees)
{
    if (agrees != node->upkeep.confirmed)
        drop_lease(node);
    node->upkeep.confirmed = agrees;
}

void rkv_upkeep_take_lease(struct rkv_node *node, const struct rkv_frame_header *pong,
                           uint64_t sent_ns)
{
    struct rkv_upkeep *upkeep = &node->upkeep;
    uint64_t now_ns = rkv_now_ns();
    bool offered = pong->lease_ms > 0 && pong->epoch == upkeep->epoch;
    upkeep->wants_map |= pong->epoch > upkeep->epoch || (offered && !upkeep->confirmed);
    if (!offered || !upkeep->confirmed) {
        drop_lease(node);
        upkeep->lease_misses = LEASE_MISSES_MAX;
        upkeep->renew_ns = now_ns + DENIED_NS;
        upkeep->distressed |= !offered && rkv_requests_writes_out(&node->requests) > 0;
        return;
    }
    uint64_t span_ns = rkv_min(pong->lease_ms, LEASE_MS_MAX) * RKV_NS_PER_MS;
    node->lease.epoch = pong->epoch;
    node->lease.sure_ticks = 0; /* The new lease may be the shorter. */
    node->lease.until_ns = sent_ns + span_ns - span_ns / RKV_READER_DRIFT_PARTS;
    /* Its clock may have been stepped while it was no primary, so no earlier bound is kept. */
    node->session.clock = (struct rkv_clock_bound){(uint64_t)pong->number, sent_ns};
    upkeep->renew_ns = sent_ns + span_ns / 2;
    upkeep->lease_misses = now_ns < node->lease.until_ns ? 0 : upkeep->lease_misses + 1;
    upkeep->failing_since_ns = 0;
}

static void ping(struct rkv_node *node)
{
    if (node->requests.out[RKV_FRAME_PING] > 0)
        return;
    node->requests.wants_ping = true;
    node->requests.pinged_ns = 0;
}

static bool prepare_lookups(struct rkv_node *node, uint64_t now_ns)
{
    struct rkv_upkeep *upkeep = &node->upkeep;
    struct rkv_lease *lease = &node->lease;
    if (!node->driver)
        return true;
    if (now_ns >= upkeep->renew_ns && !rkv_list_empty(&node->lookups))
        ping(node);
    bool renewing = node->requests.wants_ping || node->requests.out[RKV_FRAME_PING] > 0;
    lease->direct_until_ns =
        rkv_min(lease->until_ns, renewing ? now_ns + PONG_POLL_NS : upkeep->renew_ns);
    if (rkv_lease_covers(lease, lease->epoch, lease->until_ns, now_ns))
        return true;
    if (upkeep->lease_misses >= LEASE_MISSES_MAX)
        rkv_list_splice(&node->asks, &node->lookups);
    return false;
}

/* ---- Refusals */

bool rkv_upkeep_refusing(const struct rkv_upkeep *upkeep, uint64_t now_ns)
{
    return upkeep->paused || (upkeep->retry_ns && now_ns < upkeep->retry_ns + REFUSING_NS);
}

static void start_pause(struct rkv_upkeep *upkeep)
{
    uint64_t now_ns = rkv_now_ns();
    upkeep->pause_ns = rkv_upkeep_refusing(upkeep, now_ns)
                           ? rkv_min(upkeep->pause_ns * 2, PAUSE_NS_MAX)
                           : PAUSE_NS_MIN;
    upkeep->retry_ns = now_ns + upkeep->pause_ns;
    upkeep->paused = upkeep->wants_map = true;
    upkeep->distressed |= upkeep->pause_ns >= STUBBORN_PAUSE_NS;
}

bool rkv_upkeep_take_refusal(struct rkv_node *node, struct rkv_slot *slot, enum rkv_status status,
                             const struct rkv_error *why)
{
    struct rkv_upkeep *upkeep = &node->upkeep;
    struct rkv_client_task *task = slot->task;
    if (slot->type == RKV_FRAME_PING && !task) {
        upkeep->lease_misses = LEASE_MISSES_MAX;
        upkeep->renew_ns = rkv_now_ns() + DENIED_NS;
    }
    if ((status != RKV_WRONG_SHARD && status != RKV_UNAVAILABLE) || slot->type == RKV_FRAME_MAP)
        return false;
    /* Even if nobody waits: the server now refuses every write until it is asked for the map. */
    upkeep->wants_map |= rkv_frame_writes(slot->type);
    if (!task || task->probing || slot->type == RKV_FRAME_CLUSTER)
        return false;
    if (upkeep->alone && status == RKV_WRONG_SHARD) {
        upkeep->wants_map |= task->epoch != 0;
        return false;
    }
    if (!upkeep->paused)
        start_pause(upkeep);
    upkeep->refusal = *why;
    rkv_requests_forget(&node->requests, task);
    task->refused = true;
    if (rkv_task_writes(task))
        rkv_node_queue_write_again(node, task);
    else
        rkv_list_append(&upkeep->refused, &task->link);
    return true;
}

/* Once the router has seen the server's map, and has left the tasks here all the same. */
static void end_pause(struct rkv_node *node, uint64_t now_ns)
{
    struct rkv_upkeep *upkeep = &node->upkeep;
    if (now_ns < upkeep->retry_ns || upkeep->wants_map || node->requests.out[RKV_FRAME_MAP] > 0 ||
        upkeep->unsorted)
        return;
    /* A write that is out at its deadline ends as unknown, which one more try is not worth. */
    if (upkeep->pause_ns >= STUBBORN_PAUSE_NS && !rkv_list_empty(&node->writes)) {
        const struct rkv_client_task *next =
            RKV_CONTAINER(node->writes.next, struct rkv_client_task, order);
        if (next->refused && next->group->deadline_ns < now_ns + upkeep->pause_ns) {
            upkeep->retry_ns = next->group->deadline_ns;
            return;
        }
    }
    upkeep->paused = false;
    rkv_list_splice(&node->asks, &upkeep->refused);
}

/* ---- Steps */

void rkv_upkeep_reset(struct rkv_node *node)
{
    struct rkv_upkeep *upkeep = &node->upkeep;
    drop_lease(node);
    upkeep->news = rkv_node_connected(node);
    upkeep->active_ns = rkv_now_ns();
    upkeep->unsorted = true;
    upkeep->confirmed = upkeep->doubted = upkeep->paused = upkeep->wants_map = false;
    upkeep->quiet_since_ns = upkeep->leave_by_ns = 0;
    rkv_list_splice(&node->asks, &upkeep->refused);
}

/* The server may have fallen silent and been replaced meanwhile. A write that went there would
 * needlessly end as unknown, so a ping goes first. */
static void doubt_if_idle(struct rkv_node *node, uint64_t now_ns)
{
    struct rkv_upkeep *upkeep = &node->upkeep;
    /* A frame that is found after a long absence may be as old. */
    if (node->requests.heard && (upkeep->doubted || now_ns < upkeep->stepped_ns + IDLE_NS))
        upkeep->active_ns = now_ns;
    upkeep->doubted = now_ns > upkeep->active_ns + IDLE_NS && !rkv_list_empty(&node->writes);
    if (upkeep->doubted)
        ping(node);
}

bool rkv_upkeep_prepare(struct rkv_node *node, uint64_t now_ns)
{
    struct rkv_upkeep *upkeep = &node->upkeep;
    struct rkv_link *link = node->session.transport->link;
    if (node->requests.heard) {
        upkeep->quiet_since_ns = upkeep->nudge_ns = 0;
    } else if (upkeep->quiet_since_ns && now_ns > upkeep->stepped_ns + SUSPECT_NS &&
               link->ops->backlogged(link)) {
        upkeep->quiet_since_ns += now_ns - upkeep->stepped_ns; /* It was we who kept it waiting. */
    }
    doubt_if_idle(node, now_ns);
    node->requests.heard = false;
    if (!upkeep->nudge_ns)
        upkeep->nudge_ns = now_ns + NUDGE_NS;
    if (node->task_count > 0 && now_ns >= upkeep->nudge_ns)
        ping(node);
    if (upkeep->paused)
        end_pause(node, now_ns);
    if (upkeep->paused && upkeep->pause_ns >= STUBBORN_PAUSE_NS && rkv_node_gives_up(node, now_ns))
        rkv_node_fail_queued(node, &upkeep->refused, RKV_UNAVAILABLE, &upkeep->refusal);
    return prepare_lookups(node, now_ns);
}

static const char *review_connection(struct rkv_node *node, uint64_t now_ns)
{
    struct rkv_upkeep *upkeep = &node->upkeep;
    const struct rkv_requests *requests = &node->requests;
    bool owed = requests->taken > 0 || requests->wants_ping || upkeep->wants_map;
    if (!owed || requests->heard)
        upkeep->quiet_since_ns = 0;
    if (owed && !upkeep->quiet_since_ns)
        upkeep->quiet_since_ns = now_ns;
    uint64_t quiet_ns = owed ? now_ns - rkv_min(now_ns, upkeep->quiet_since_ns) : 0;
    upkeep->distressed |= quiet_ns >= SUSPECT_NS;

    bool deposed = upkeep->leave_by_ns && requests->out[RKV_FRAME_CLUSTER] == 0;
    bool overdue = deposed && now_ns >= upkeep->leave_by_ns && node->task_count && !node->moved;
    if (overdue || ((deposed || upkeep->stale) && quiet_ns >= LEAVE_NS))
        return "its keys have gone to another server, and it has not answered";
    return quiet_ns >= DEAD_NS ? "it has been silent for 5 s" : NULL;
}

const char *rkv_upkeep_review(struct rkv_node *node, uint64_t now_ns)
{
    struct rkv_upkeep *upkeep = &node->upkeep;
    upkeep->stepped_ns = now_ns;
    const char *cause = NULL;
    if (rkv_node_connected(node))
        cause = review_connection(node, now_ns);
    else if (node->task_count > 0)
        upkeep->distressed |= node->down || now_ns >= upkeep->dialled_ns + SUSPECT_NS;
    upkeep->distressed &= upkeep->shard != RKV_NO_SHARD || upkeep->alone;
    if (!upkeep->distressed)
        return cause;
    if (!upkeep->failing_since_ns)
        upkeep->failing_since_ns = now_ns;
    /* A server that comes back, in a container above all, may have another address. */
    if (!cause && rkv_node_connected(node) &&
        now_ns >= upkeep->failing_since_ns + LOOK_UP_AGAIN_NS &&
        rkv_dial_name_has_moved(&node->dial, &node->url, now_ns))
        return "its name now stands for another address";
    return cause;
}

uint64_t rkv_upkeep_wake_ns(const struct rkv_node *node)
{
    const struct rkv_upkeep *upkeep = &node->upkeep;
    if (!upkeep->on || node->task_count == 0)
        return UINT64_MAX;
    uint64_t tick_ns = upkeep->stepped_ns + TICK_NS;
    return upkeep->paused && upkeep->retry_ns > upkeep->stepped_ns
               ? rkv_min(tick_ns, upkeep->retry_ns)
               : tick_ns;
}
