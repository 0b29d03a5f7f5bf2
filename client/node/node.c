#include "client/node/node.h"

#include <stdio.h>
#include <stdlib.h>

#include "client/connect/descriptors.h"
#include "client/connect/tls_options.h"
#include "client/node/replies.h"
#include "client/node/requests.h"
#include "client/node/staging.h"

#define BACKOFF_NS_MIN (10 * RKV_NS_PER_MS)
#define BACKOFF_NS_MAX RKV_NS_PER_S
#define REDIAL_NS_MIN (10 * RKV_NS_PER_S) /* a dial may outlast the calls that wait for it */
#define PATIENCE_NS_MIN RKV_NS_PER_S
#define IDLE_NS RKV_NS_PER_MS
#define DRAIN_NS (200 * RKV_NS_PER_MS)
#define CHECK_INTERVAL_NS (100 * RKV_NS_PER_MS)

/* In an etcd cluster, which promises service within seconds of a server's or a link's return. */
#define MEMBER_BACKOFF_NS_MAX (400 * RKV_NS_PER_MS)
#define MEMBER_DIAL_NS (2500 * RKV_NS_PER_MS) /* with no answer; the kernel's retries grow rare */

void rkv_node_init(struct rkv_node *node, const struct rkv_url *url,
                   const struct rkv_options *options, struct rkv_devices *devices,
                   struct rkv_client_namespace *own_namespace)
{
    node->own_namespace = own_namespace;
    node->dial.namespace_name = &own_namespace->name;
    node->devices = node->dial.devices = devices;
    node->url = *url;
    node->options = *options;
    node->fails_fast = options->flags & RKV_FAIL_FAST;
    node->dial.secret_file = options->secret_file;
    node->dial.tls = rkv_tls_files_of(options);
    node->stats.transport = "none";
    node->stats.reason = "not yet connected";
    rkv_list_init(&node->lookups);
    rkv_list_init(&node->asks);
    rkv_list_init(&node->writes);
    rkv_list_init(&node->failover.refused);
}

void rkv_node_follow(struct rkv_node *node, bool alone)
{
    node->failover.on = true;
    node->failover.alone = alone;
    node->failover.shard = RKV_NO_SHARD;
    node->lease.counts_ticks = rkv_ticks_are_steady();
    rkv_failover_reset(node);
}

/* Forgets all that was learnt from this boot of the server. */
static void drop_connection(struct rkv_node *node, bool inherited)
{
    /* First, since until then the adapter may write to the landings. */
    rkv_rails_close(node->rails, inherited);
    node->rails = NULL;
    rkv_session_close(&node->session, inherited);
    rkv_staging_close(node);
    rkv_driver_close(node, inherited);
    rkv_reader_close(&node->reader);
    free(node->requests.map_text);
    memset(&node->requests, 0, sizeof node->requests);
    memset(&node->use, 0, sizeof node->use);
}

static void set_detour(struct rkv_node *node, const struct sockaddr *address, bool from_tcp)
{
    rkv_detour_close(node->detour, false);
    /* Without the memory for it, the node does without. */
    node->detour = address ? rkv_detour_open(&node->dial, &node->url, address,
                                             node->session.welcome.boot_id, from_tcp)
                           : NULL;
}

void rkv_node_close(struct rkv_node *node, bool inherited)
{
    rkv_detour_close(node->detour, inherited);
    drop_connection(node, inherited);
    rkv_dial_close(&node->dial, inherited);
}

static void queue_read(struct rkv_node *node, struct rkv_client_task *task)
{
    bool keyed = task->type == RKV_FRAME_GET || task->probing;
    rkv_list_append(keyed ? &node->lookups : &node->asks, &task->link);
}

/* ---- Losing and making the connection */

static void back_off(struct rkv_node *node, enum rkv_status status, const struct rkv_error *why)
{
    uint64_t now_ns = rkv_now_ns();
    node->trouble = status;
    node->trouble_text = *why;
    /* Jitter keeps the clients of a restarted server from all coming back at once. */
    uint64_t chance = rkv_checksum(&now_ns, sizeof now_ns, (uintptr_t)node);
    node->redial_ns = now_ns + node->backoff_ns / 2 + chance % (node->backoff_ns / 2 + 1);
    node->backoff_ns = rkv_next_backoff(node->backoff_ns, BACKOFF_NS_MIN,
                                        node->failover.on ? MEMBER_BACKOFF_NS_MAX : BACKOFF_NS_MAX);
    if (node->failover.on)
        rkv_failover_reset(node);
    node->moved = true;
}

static void recall_requests(struct rkv_node *node, enum rkv_status status,
                            const struct rkv_error *why)
{
    struct rkv_error unknown;
    rkv_fail(&unknown, status, "the write was sent, but its reply was lost: %s", why->text);
    for (uint32_t i = 0; i < node->requests.used; i++) {
        struct rkv_client_task *task = node->requests.slots[i].task;
        if (!task)
            continue;
        bool sent_write = rkv_requests_forget(&node->requests, task);
        if (sent_write && node->requests.closed_cleanly) {
            rkv_node_queue_write_again(node, task);
        } else if (sent_write) {
            task->group->lost_write = true;
            rkv_task_end(task, RKV_OUTCOME_UNKNOWN, &unknown);
        } else if (status == RKV_PROTOCOL) {
            rkv_task_end(task, status, why); /* Asking again would go the same way. */
        } else if (task->probing || !rkv_task_writes(task)) {
            queue_read(node, task);
        }
    }
    struct rkv_error unsent;
    rkv_fail(&unsent, status, "not sent, since an earlier write's reply was lost: %s", why->text);
    RKV_LIST_EACH (link, &node->writes) {
        struct rkv_client_task *task = RKV_CONTAINER(link, struct rkv_client_task, order);
        if (task->group->lost_write)
            rkv_task_end(task, RKV_UNAVAILABLE, &unsent);
    }
}

void rkv_node_disconnect(struct rkv_node *node, enum rkv_status status, struct rkv_error *why)
{
    rkv_fail_within(why, status, "%s", node->url.text);
    bool may_be_cut_off = node->rails && !node->requests.closed_cleanly;
    set_detour(node, may_be_cut_off ? rkv_rails_other_address(node->rails) : NULL, false);
    rkv_staging_reset(node);
    rkv_driver_recall(node);
    recall_requests(node, status, why);
    drop_connection(node, false);
    /* A server that greets and then hangs up must not be dialled in a tight loop. Nor must a member
     * that answers first, since its maps, pongs and refusals end no call. */
    if ((node->proven && !node->failover.on) || rkv_now_ns() > node->connected_ns + BACKOFF_NS_MAX)
        node->backoff_ns = 0;
    back_off(node, status, why);
}

static enum rkv_status open_reading(struct rkv_node *node, struct rkv_error *error)
{
    struct rkv_transport *transport = node->session.transport;
    const struct rkv_welcome *welcome = &node->session.welcome;
    if (!transport->arena && !transport->ops->read)
        return RKV_OK;
    /* In a mapping, a token would cost the same cache miss as the bucket that it saves. */
    bool cached = !transport->arena && !(node->options.flags & RKV_NO_TOKEN_CACHE);
    enum rkv_status status = rkv_reader_open(&node->reader, &welcome->geometry, welcome->depth,
                                             cached ? node->options.token_cache_keys : 0, error);
    if (status != RKV_OK)
        return status;
    node->reader.naming = welcome->naming;
    node->reader.namespace_id = welcome->namespace_id;
    bool has_rings = transport->features & RKV_FEATURE_RINGS;
    rkv_use_start(&node->use, welcome, has_rings ? transport->link : NULL);
    status = rkv_driver_open(node, error);
    return status == RKV_OK && node->remote ? rkv_rails_open(&node->session, &node->rails, error)
                                            : status;
}

static void warn(const struct rkv_node *node, const struct rkv_error *message)
{
    if (node->options.warn)
        node->options.warn(node->options.warn_context, message->text);
    else
        (void)fprintf(stderr, "rdmakv: warning: %s\n", message->text);
}

static void warn_of_fallback(struct rkv_node *node)
{
    struct rkv_error message;
    rkv_fail(&message, RKV_OK, "%s falls back to TCP: %s", node->url.text, node->dial.reason.text);
    node->warned = true;
    warn(node, &message);
}

/* For a device that was opened after rkv_register(), or that carries only rails. */
static void warn_of_unpinned_memory(struct rkv_node *node)
{
    struct rkv_error message = node->devices->warning;
    node->devices->warning.text[0] = '\0';
    rkv_fail_within(&message, RKV_OK,
                    "an RDMA device cannot use the registered memory, so long values are copied, "
                    "or take another");
    warn(node, &message);
}

static bool has_tasks(const struct rkv_node *node)
{
    return !rkv_list_empty(&node->lookups) || !rkv_list_empty(&node->asks) ||
           !rkv_list_empty(&node->writes);
}

static bool needs_connection(const struct rkv_node *node)
{
    return has_tasks(node) || node->wanted || node->failover.wants_map;
}

uint64_t rkv_node_patience_ns(const struct rkv_node *node)
{
    uint64_t patience_ns = rkv_max(node->options.timeout_ms * RKV_NS_PER_MS / 5, PATIENCE_NS_MIN);
    return node->down ? patience_ns / 4 : patience_ns;
}

void rkv_node_dial(struct rkv_node *node, uint64_t deadline_ns)
{
    rkv_dial_start_by_name(&node->dial, &node->url, deadline_ns);
    node->failover.dialled_ns = node->dial_moved_ns = rkv_now_ns();
    node->gives_up_ns = rkv_now_ns() + rkv_node_patience_ns(node);
    node->dial_progress = 0;
    node->unfinished = true;
}

/* Any answer renews the patience. With TCP in hand, the dial is sure to end in a connection. */
static void note_dial_progress(struct rkv_node *node, uint64_t now_ns)
{
    struct rkv_dial *dial = &node->dial;
    unsigned progress = (unsigned)dial->address * 2 + dial->trying.handshake.hello_sent;
    if (dial->fallback.transport)
        node->gives_up_ns = dial->deadline_ns;
    else if (progress != node->dial_progress)
        node->gives_up_ns = now_ns + rkv_node_patience_ns(node);
    if (progress != node->dial_progress)
        node->dial_moved_ns = now_ns;
    node->dial_progress = progress;
    if (node->failover.on && !dial->fallback.transport)
        dial->try_deadline_ns = rkv_min(dial->deadline_ns, node->dial_moved_ns + MEMBER_DIAL_NS);
}

static enum rkv_status check_greeting(struct rkv_node *node, struct rkv_error *error)
{
    struct rkv_session *session = &node->session;
    if (node->failover.on && !session->welcome.leased)
        return rkv_fail(error, RKV_UNAVAILABLE, "it is no longer a member of an etcd cluster");
    if (!node->assignment.known)
        return RKV_OK;
    if (session->welcome.leased)
        return rkv_fail(error, RKV_WRONG_SHARD, "it has joined an etcd cluster; connect anew");
    enum rkv_status status =
        rkv_assignment_check(&node->assignment, session->cluster, !node->connected_ns, error);
    free(session->cluster);
    session->cluster = NULL;
    return status;
}

/* After a dial: `status` is its own, and on RKV_OK the node has its session. */
static void end_dial(struct rkv_node *node, enum rkv_status status, struct rkv_error *why,
                     uint64_t now_ns)
{
    if (status == RKV_OK) {
        status = check_greeting(node, why);
        if (status == RKV_OK)
            status = open_reading(node, why);
        if (status != RKV_OK) {
            rkv_fail_within(why, status, "connect to %s", node->url.text);
            drop_connection(node, false);
        }
    }
    node->down = status != RKV_OK;
    node->denied = status == RKV_DENIED;
    if (node->down) {
        back_off(node, status, why);
        return;
    }
    /* A replica that is behind may not know of the last swap. */
    if (!node->failover.is_replica)
        rkv_node_note_namespace(node);
    node->stats.reconnects += node->connected_ns != 0;
    node->stats.transport = node->session.transport->name;
    node->stats.reason = node->dial.reason.text;
    node->connected_ns = node->checked_ns = now_ns;
    node->proven = node->unconfirmed_use = false;
    node->moved = true;
    if (node->failover.on)
        rkv_failover_reset(node);
    bool fell_back = node->url.scheme == RKV_SCHEME_BEST && !node->driver;
    bool may_return = fell_back && node->session.welcome.serves_rdma != RKV_RDMA_NOT_SERVED;
    set_detour(node, may_return ? &node->url.addresses[node->dial.address].any : NULL, true);
    if (fell_back && !node->warned)
        warn_of_fallback(node);
}

static void step_dial(struct rkv_node *node, uint64_t now_ns)
{
    /* One that no call has moved on since long before its end says nothing about the present. */
    if (node->fails_fast && node->dial.url && now_ns > node->dial.deadline_ns + BACKOFF_NS_MAX)
        rkv_dial_stop(&node->dial, false);
    if (!node->dial.url) {
        if (!needs_connection(node) || now_ns < node->redial_ns)
            return;
        rkv_node_dial(node,
                      now_ns + rkv_max(node->options.timeout_ms * RKV_NS_PER_MS, REDIAL_NS_MIN));
    }
    struct rkv_error why;
    rkv_fill_closed_streams();
    enum rkv_status status = rkv_dial_step(&node->dial, now_ns, &node->session, &why);
    if (status == RKV_OK && !rkv_node_connected(node))
        note_dial_progress(node, now_ns);
    else
        end_dial(node, status, &why, now_ns);
}

/* A connection is changed for the detour's only with no request out, so no write is in doubt. */
static void step_detour(struct rkv_node *node, uint64_t now_ns)
{
    struct rkv_detour *detour = node->detour;
    struct rkv_requests *requests = &node->requests;
    if (!detour->dial.url && now_ns >= detour->retry_ns)
        rkv_fill_closed_streams();
    if (!rkv_detour_step(detour, now_ns))
        return;
    if (requests->taken > 0 || requests->upload_id) {
        requests->draining = now_ns < detour->greeted_ns + DRAIN_NS;
        if (!requests->draining)
            rkv_detour_put_off(detour, now_ns);
        return;
    }
    rkv_fail(&node->dial.reason, RKV_OK, "%s",
             detour->from_tcp ? "RDMA works again" : "RDMA works at another of its addresses");
    rkv_dial_stop(&node->dial, false);
    drop_connection(node, false);
    node->session = detour->session;
    detour->session = (struct rkv_session){0};
    set_detour(node, NULL, false);
    struct rkv_error why;
    end_dial(node, RKV_OK, &why, now_ns);
}

/* With no connection: ends the tasks, unless they should wait for one. */
static void fail_fast(struct rkv_node *node, uint64_t now_ns)
{
    bool misplaced = node->down && node->trouble == RKV_WRONG_SHARD;
    if (!(rkv_node_gives_up(node, now_ns) || misplaced || node->denied) || !has_tasks(node))
        return;
    if (node->dial.url ? now_ns < node->gives_up_ns : !node->down)
        return;
    struct rkv_error why = node->trouble_text;
    if (!node->down)
        rkv_fail(&why, RKV_UNAVAILABLE, "connect to %s: no answer yet", node->url.text);
    bool refused = misplaced || (node->down && node->trouble == RKV_DENIED);
    rkv_list_splice(&node->asks, &node->lookups);
    rkv_node_fail_queued(node, &node->asks, refused ? node->trouble : RKV_UNAVAILABLE, &why);
}

/* ---- Tasks */

void rkv_node_start(struct rkv_node *node, struct rkv_client_task *task)
{
    const struct rkv_op *op = task->op;
    rkv_list_init(&task->link);
    rkv_list_init(&task->order);
    task->node = node;
    if (node->task_count++ == 0)
        node->failover.probe_ns = 0;
    node->unfinished = true;
    if (!rkv_task_writes(task)) {
        queue_read(node, task);
        return;
    }
    task->serial = node->write_count++;
    rkv_list_append(&node->writes, &task->order);
    if (op->key.size == 0)
        return;
    /* A probe runs ahead of the writes before it, so it may only if none could change its answer.
     */
    uint32_t *writes =
        &node->key_writes[rkv_checksum(op->key.data, op->key.size, 0) % RKV_KEY_WRITE_COUNTERS];
    if (!(op->flags & RKV_IF_ABSENT)) {
        task->key_writes = writes;
        ++*writes;
    } else if (task->value_bytes > RKV_INLINE_BYTES_MAX && *writes == 0) {
        task->probing = true;
        queue_read(node, task);
    }
}

/* The transport has failed, but its last frames may hold replies, or a better reason. */
static void lose_transport(struct rkv_node *node, enum rkv_status status, struct rkv_error *why)
{
    struct rkv_transport *transport = node->session.transport;
    struct rkv_error last;
    enum rkv_status said;
    (void)transport->ops->progress(transport, false, NULL);
    do {
        node->unfinished = false;
        said = rkv_replies_take(node, &last);
    } while (said == RKV_OK && node->unfinished);
    rkv_node_disconnect(node, said == RKV_OK ? status : said, said == RKV_OK ? why : &last);
}

/* With `may_begin` false, it only goes on with the reads that are under way. */
static enum rkv_status step_reads(struct rkv_node *node, bool may_begin, struct rkv_error *error)
{
    struct rkv_list waiting;
    rkv_list_init(&waiting);
    if (!may_begin)
        rkv_list_splice(&waiting, &node->lookups);
    enum rkv_status status = RKV_OK;
    if (node->driver)
        status = rkv_driver_step(node, error);
    else
        rkv_list_splice(&node->asks, &node->lookups);
    rkv_list_splice(&node->lookups, &waiting);
    return status;
}

static void step_connected(struct rkv_node *node, uint64_t now_ns, bool woken)
{
    struct rkv_transport *transport = node->session.transport;
    /* A write sent to a server that ended while we were idle would needlessly be in doubt. */
    woken |= now_ns > node->checked_ns + CHECK_INTERVAL_NS ||
             (now_ns > node->stepped_ns + IDLE_NS && !rkv_list_empty(&node->writes));
    node->stepped_ns = now_ns;
    if (woken)
        node->checked_ns = now_ns;

    struct rkv_error why;
    enum rkv_status status = transport->ops->progress(transport, woken, &why);
    if (status != RKV_OK) {
        lose_transport(node, status, &why);
        return;
    }
    status = rkv_replies_take(node, &why);
    if (status != RKV_OK) {
        rkv_node_disconnect(node, status, &why);
        return;
    }
    if (node->rails && rkv_rails_step(node->rails, now_ns, woken, NULL))
        node->moved = true;
    if (node->staging)
        rkv_staging_step(node);
    status = step_reads(node, !node->failover.on || rkv_failover_prepare(node, now_ns), &why);
    if (status == RKV_OK)
        status = rkv_requests_send(node, now_ns, &why);
    if (status != RKV_OK)
        lose_transport(node, status, &why);
}

void rkv_node_step(struct rkv_node *node, uint64_t now_ns, bool woken)
{
    node->moved = node->unfinished = node->denied = false;
    if (node->detour)
        step_detour(node, now_ns);
    if (!rkv_node_connected(node))
        step_dial(node, now_ns);
    bool connected = rkv_node_connected(node);
    if (connected)
        step_connected(node, now_ns, woken);
    const char *cause = node->failover.on ? rkv_failover_review(node, now_ns) : NULL;
    if (cause) {
        struct rkv_error why;
        rkv_node_disconnect(node, rkv_fail(&why, RKV_UNAVAILABLE, "%s", cause), &why);
    }
    if (!connected && !node->failover.is_replica)
        fail_fast(node, now_ns);
    if (node->devices->warning.text[0])
        warn_of_unpinned_memory(node);
    /* The last reply has come, and the detour is waiting. */
    node->unfinished |= node->requests.draining && node->requests.taken == 0;
}

bool rkv_node_arm(struct rkv_node *node, int watcher, int *fd, uint64_t *wake_ns)
{
    struct rkv_session *session = rkv_node_connected(node) ? &node->session : &node->dial.trying;
    struct rkv_transport *transport = session->transport;
    *fd = -1;
    *wake_ns = rkv_failover_wake_ns(node);
    if (node->unfinished)
        return false;
    if (node->detour && (node->task_count || (watcher >= 0 && node->detour->from_tcp)))
        *wake_ns = rkv_min(*wake_ns, rkv_detour_wake_ns(node->detour));
    if (node->dial.url) {
        *wake_ns = rkv_min(*wake_ns, rkv_dial_wake_ns(&node->dial));
        if (has_tasks(node) && rkv_node_gives_up(node, rkv_now_ns()))
            *wake_ns = rkv_min(*wake_ns, node->gives_up_ns);
    }
    if (!transport) {
        if (!node->dial.url && needs_connection(node))
            *wake_ns = rkv_min(*wake_ns, node->redial_ns);
        return true;
    }
    struct rkv_error why;
    bool idle = true;
    enum rkv_status status = transport->ops->arm(transport, &idle, &why);
    if (status == RKV_OK && watcher >= 0)
        status = rkv_session_watch(session, watcher, &why);
    if (status != RKV_OK) {
        if (rkv_node_connected(node)) {
            lose_transport(node, status, &why);
        } else {
            rkv_dial_stop(&node->dial, false);
            back_off(node, status, &why);
        }
        return false;
    }
    *fd = transport->fd;
    if (node->rails && rkv_rails_step(node->rails, rkv_now_ns(), false, wake_ns))
        idle = false;
    /* An event loop can wake an idle client, whose last counts would otherwise wait for a call. */
    if (watcher >= 0 && node->remote && rkv_use_pending(&node->use) && !node->requests.upload_id)
        *wake_ns = rkv_min(*wake_ns, node->use.reported_ns + RKV_USE_INTERVAL_NS_MAX);
    node->unfinished = !idle;
    return idle;
}

void rkv_node_abandon(struct rkv_node *node, struct rkv_client_task *task, enum rkv_status status,
                      const struct rkv_error *why)
{
    node->unfinished = true; /* It may have held up others, or owe the server an abort. */
    if (task->flight)
        rkv_driver_forget(node, task);
    if (task->way == RKV_PUT_STAGED)
        rkv_staging_reset(node);
    rkv_driver_probe(node);
    if (!rkv_requests_forget(&node->requests, task)) {
        rkv_task_end(task, status, why);
        return;
    }
    struct rkv_error unknown;
    rkv_fail(&unknown, status, "the write was sent, and may yet be applied: %s", why->text);
    rkv_task_end(task, RKV_OUTCOME_UNKNOWN, &unknown);
}

bool rkv_node_prepare_close(struct rkv_node *node)
{
    if (!rkv_node_connected(node) || node->requests.upload_id)
        return false;
    struct rkv_link *link = node->session.transport->link;
    if (rkv_use_pending(&node->use))
        node->unconfirmed_use |= rkv_use_report(&node->use, link, 0);
    /* A socket delivers what was written before its close. A queue pair may not. */
    if (!node->remote || !node->unconfirmed_use || node->requests.taken > 0) {
        (void)link->ops->flush(link, NULL);
        return false;
    }
    node->requests.wants_ping = true;
    node->requests.pinged_ns = 0;
    return true;
}
