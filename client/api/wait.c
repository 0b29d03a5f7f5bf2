/* Waiting: inside a call, and through the descriptor between calls. */
#include <errno.h>
#include <poll.h>
#include <sched.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/timerfd.h>
#include <unistd.h>

#include "client/api/client.h"
#include "client/connect/descriptors.h"

#define YIELD_AFTER_NS (10 * RKV_NS_PER_US)
#define SHARED_YIELD_AFTER_NS (3 * RKV_NS_PER_US)
#define SHARED_YIELDS_MIN 8
#define SWITCH_NS 1500 /* a yield that takes longer has let another thread run */
#define SLOW_YIELD_NS (700 * RKV_NS_PER_US) /* on average, which means whole time slices */
#define TURN_NS (100 * RKV_NS_PER_US)       /* more is allowed, for each other client's turn */
#define WAITS_WITHOUT_YIELD 256
#define MEMBER_PATIENCE_NS (100 * RKV_NS_PER_MS) /* with one, before others are asked too */
#define INTERRUPT_CHECK_NS (50 * RKV_NS_PER_MS)

static uint64_t first_deadline(const struct rkv_client *client)
{
    return rkv_list_empty(&client->running) ? UINT64_MAX
                                            : rkv_batch_of(client->running.next)->group.deadline_ns;
}

/* Returns whether it slept. After a signal or a failure, the caller simply looks again. */
static bool sleep_until(struct rkv_client *client, uint64_t now_ns, uint64_t until_ns)
{
    struct pollfd waited[RKV_ROUTER_NODES_MAX];
    nfds_t count;
    uint64_t wake_ns;
    if (!rkv_router_arm(&client->router, -1, waited, &count, &wake_ns))
        return false;
    wake_ns = rkv_min(rkv_min(wake_ns, until_ns), first_deadline(client));
    struct timespec span = rkv_timespec(wake_ns - rkv_min(now_ns, wake_ns));
    (void)ppoll(waited, count, wake_ns == UINT64_MAX ? NULL : &span, NULL);
    return true;
}

static uint64_t slow_yield_ns(const struct rkv_router *router)
{
    uint64_t others = 0;
    for (unsigned i = 0; i < router->count; i++) {
        const struct rkv_transport *transport = router->nodes[i]->session.transport;
        if (transport && transport->busy_clients > 1)
            others = rkv_max(others, transport->busy_clients - 1);
    }
    return SLOW_YIELD_NS + others * TURN_NS;
}

/* The server or another client may be waiting for this core, so a spin yields. But where the core
 * keeps going to a busy thread for a whole time slice, a sleeper is woken sooner: stop yielding. */
static uint64_t yield_core(struct rkv_client *client, uint64_t now_ns)
{
    struct rkv_spin *spin = &client->spin;
    sched_yield();
    uint64_t back_ns = rkv_now_ns(), away_ns = back_ns - now_ns;
    spin->shares_core = away_ns > SWITCH_NS;
    if (!spin->shares_core)
        return back_ns;
    uint64_t slow_ns = slow_yield_ns(&client->router);
    spin->mean_away_ns = (7 * spin->mean_away_ns + rkv_min(away_ns, 4 * slow_ns)) / 8;
    if (spin->mean_away_ns > slow_ns && away_ns > slow_ns)
        spin->waits_without_yield = WAITS_WITHOUT_YIELD;
    return back_ns;
}

enum pause {
    PAUSE_SPIN,
    PAUSE_YIELD,
    PAUSE_SLEEP
};

/* `waited_ns` and `yields` count from when anything last moved. */
static enum pause choose_pause(const struct rkv_client *client, uint64_t waited_ns, unsigned yields)
{
    const struct rkv_spin *spin = &client->spin;
    /* On a shared core, the time passes while other threads run. To sleep for that reason would
     * cost the server a system call for each reply, just when it has the most to do. */
    bool kept_off = spin->shares_core && yields < SHARED_YIELDS_MIN;
    if (!client->router.connected || (waited_ns >= spin->limit_ns && !kept_off))
        return PAUSE_SLEEP;
    if (!client->router.peer_needs_core &&
        waited_ns <= (spin->shares_core ? SHARED_YIELD_AFTER_NS : YIELD_AFTER_NS))
        return PAUSE_SPIN;
    return spin->waits_without_yield ? PAUSE_SLEEP : PAUSE_YIELD;
}

void rkv_drive(struct rkv_client *client, bool (*done)(const struct rkv_client *),
               uint64_t until_ns, bool woken)
{
    struct rkv_router *router = &client->router;
    uint64_t now_ns = rkv_now_ns();
    struct rkv_spin *spin = &client->spin;
    uint64_t moved_ns = now_ns;
    for (unsigned yields = 0;;) {
        rkv_router_step(router, now_ns, woken);
        woken = false;
        if (first_deadline(client) <= now_ns) {
            rkv_expire_batches(client, now_ns);
            if (router->connected)
                rkv_router_step(router, now_ns, false); /* An upload's abort should not wait. */
        }
        if (done(client) || now_ns >= until_ns)
            return;
        now_ns = rkv_now_ns();
        if (router->moved) {
            moved_ns = now_ns;
            yields = 0;
        }
        if (router->unfinished)
            continue;
        enum pause next = choose_pause(client, now_ns - moved_ns, yields);
        if (next == PAUSE_YIELD) {
            now_ns = yield_core(client, now_ns);
            yields++;
        }
        if (next != PAUSE_SLEEP)
            continue;
        spin->waits_without_yield -= spin->waits_without_yield > 0;
        woken = sleep_until(client, now_ns, until_ns);
        /* Arming may have found the connection broken, and so ended what was waited for. */
        if (!woken && done(client))
            return;
        now_ns = rkv_now_ns();
    }
}

bool rkv_drive_call(struct rkv_client *client, bool (*done)(const struct rkv_client *),
                    uint64_t until_ns)
{
    for (;;) {
        uint64_t check_ns = client->interrupted ? rkv_now_ns() + INTERRUPT_CHECK_NS : UINT64_MAX;
        rkv_drive(client, done, rkv_min(until_ns, check_ns), false);
        if (!client->interrupted || done(client) || until_ns <= check_ns)
            return true;
        if (client->interrupted(client->interrupted_context)) {
            rkv_fail(rkv_thread_error(), RKV_CANCELLED, "the call was interrupted");
            return false;
        }
    }
}

static bool search_ended(const struct rkv_client *client)
{
    return !client->router.seeking;
}

enum rkv_status rkv_await_nodes(struct rkv_client *client, uint64_t deadline_ns)
{
    struct rkv_router *router = &client->router;
    if (rkv_router_settled(router))
        return RKV_OK;
    router->seeking = true;
    bool interrupted = !rkv_drive_call(client, search_ended, deadline_ns);
    bool timed_out = router->seeking;
    router->seeking = false;
    rkv_watch_update(client);
    if (interrupted)
        return RKV_CANCELLED;
    if (timed_out)
        return rkv_router_explain_timeout(router, NULL, client->timeout_ms, rkv_thread_error());
    if (router->trouble)
        *rkv_thread_error() = router->trouble_text;
    return router->trouble;
}

static bool owners_known(const struct rkv_client *client)
{
    return client->router.map && !client->router.holds_writes;
}

static bool member_heard(const struct rkv_client *client)
{
    return rkv_search_heard(&client->router, client->asked_ns);
}

/* After `patience_ns`, the router asks around. */
static enum rkv_status search(struct rkv_client *client, bool (*done)(const struct rkv_client *),
                              uint64_t patience_ns, uint64_t deadline_ns)
{
    struct rkv_router *router = &client->router;
    router->search.wanted_ns = rkv_now_ns() + patience_ns;
    bool interrupted = !rkv_drive_call(client, done, deadline_ns);
    router->search.wanted_ns = 0;
    if (!interrupted && done(client))
        return RKV_OK;
    rkv_watch_update(client);
    return interrupted
               ? RKV_CANCELLED
               : rkv_router_explain_timeout(router, NULL, client->timeout_ms, rkv_thread_error());
}

enum rkv_status rkv_await_owners(struct rkv_client *client, uint64_t deadline_ns)
{
    enum rkv_status status = rkv_await_nodes(client, deadline_ns);
    if (status != RKV_OK || !client->router.follows || client->router.alone || owners_known(client))
        return status;
    return search(client, owners_known, 0, deadline_ns);
}

enum rkv_status rkv_await_member(struct rkv_client *client, uint64_t deadline_ns,
                                 struct rkv_node **node)
{
    struct rkv_router *router = &client->router;
    enum rkv_status status = rkv_await_nodes(client, deadline_ns);
    *node = router->nodes[0];
    if (status != RKV_OK || !router->follows || router->alone)
        return status;
    client->asked_ns = rkv_now_ns();
    struct rkv_node *likely = rkv_search_heard(router, 0);
    if (likely)
        likely->failover.wants_map = true;
    status = search(client, member_heard, likely ? MEMBER_PATIENCE_NS : 0, deadline_ns);
    *node = rkv_search_heard(router, client->asked_ns);
    return status;
}

/* ---- The descriptor */

static void set_bell(struct rkv_client_watch *watch, bool rung)
{
    eventfd_t count;
    if (rung != watch->rung)
        RKV_ASSERT((rung ? eventfd_write(watch->bell, 1) : eventfd_read(watch->bell, &count)) == 0);
    watch->rung = rung;
}

/* Setting it also silences it. One that is set too early is left, to save a system call a batch.
 */
static void set_timer(struct rkv_client_watch *watch, uint64_t wake_ns)
{
    if (wake_ns == watch->timer_ns ||
        (wake_ns > watch->timer_ns && wake_ns != UINT64_MAX && watch->timer_ns > rkv_now_ns()))
        return;
    struct itimerspec when = {0};
    if (wake_ns != UINT64_MAX)
        when.it_value = rkv_timespec(rkv_max(wake_ns, 1));
    RKV_ASSERT(timerfd_settime(watch->timer, TFD_TIMER_ABSTIME, &when, NULL) == 0);
    watch->timer_ns = wake_ns;
}

void rkv_watch_update(struct rkv_client *client)
{
    struct rkv_client_watch *watch = &client->watch;
    if (watch->poller < 0)
        return;
    struct pollfd waited[RKV_ROUTER_NODES_MAX];
    nfds_t count;
    uint64_t wake_ns;
    bool idle = rkv_list_empty(&client->ended) &&
                rkv_router_arm(&client->router, watch->poller, waited, &count, &wake_ns);
    set_bell(watch, !idle);
    if (idle && client->alarm_ns)
        wake_ns = rkv_min(wake_ns, client->alarm_ns);
    if (idle)
        set_timer(watch, rkv_min(wake_ns, first_deadline(client)));
}

void rkv_watch_close(struct rkv_client_watch *watch)
{
    int *fds[] = {&watch->poller, &watch->bell, &watch->timer};
    for (size_t i = 0; i < RKV_COUNT(fds); i++) {
        if (*fds[i] >= 0)
            close(*fds[i]);
        *fds[i] = -1;
    }
}

static bool open_watch(struct rkv_client_watch *watch)
{
    struct epoll_event readable = {.events = EPOLLIN};
    rkv_fill_closed_streams();
    watch->poller = epoll_create1(EPOLL_CLOEXEC);
    if (watch->poller < 0)
        return false;
    watch->bell = eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC);
    if (watch->bell < 0)
        return false;
    watch->timer = timerfd_create(CLOCK_BOOTTIME, TFD_NONBLOCK | TFD_CLOEXEC);
    return watch->timer >= 0 &&
           epoll_ctl(watch->poller, EPOLL_CTL_ADD, watch->bell, &readable) == 0 &&
           epoll_ctl(watch->poller, EPOLL_CTL_ADD, watch->timer, &readable) == 0;
}

int rkv_descriptor(struct rkv_client *client)
{
    if (!rkv_usable(client)) {
        rkv_refuse_client(client);
        return -1;
    }
    if (client->watch.poller >= 0)
        return client->watch.poller;
    if (!open_watch(&client->watch)) {
        rkv_fail_errno(rkv_thread_error(), RKV_NO_RESOURCES, errno, "open the client's descriptor");
        rkv_watch_close(&client->watch);
        return -1;
    }
    rkv_watch_update(client);
    return client->watch.poller;
}

static bool never(const struct rkv_client *client)
{
    (void)client;
    return false;
}

enum rkv_status rkv_pause_call(struct rkv_client *client, uint64_t until_ns)
{
    rkv_drive(client, never, until_ns, false);
    rkv_watch_update(client);
    if (client->interrupted && client->interrupted(client->interrupted_context))
        return rkv_fail(rkv_thread_error(), RKV_CANCELLED, "the call was interrupted");
    return RKV_OK;
}
