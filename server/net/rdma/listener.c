#include "server/net/rdma/listener.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>

#include "common/base/clock.h"
#include "common/base/text.h"
#include "common/base/util.h"
#include "common/verbs/discovery.h"
#include "common/verbs/memlock.h"
#include "server/auth/challenges.h"
#include "server/net/rdma/endpoint.h"
#include "server/runtime/report.h"

#define DEVICES_MAX 64
#define BACKLOG 1024
/* Closing waits this long for last messages to arrive. */
#define CLOSE_ROUNDS 50
#define CLOSE_ROUND_NS (2 * RKV_NS_PER_MS)

struct rkv_rdma_listener {
    struct rkv_rdma_options options;
    struct rkv_worker *const *workers;
    struct rdma_event_channel *events;
    struct rkv_watch *watch;
    struct rdma_cm_id **ids; /* that listen; their context is NULL */
    _Atomic unsigned id_count;
    struct rkv_device *devices[DEVICES_MAX]; /* never removed while it is open */
    _Atomic unsigned device_count;
    _Atomic unsigned endpoint_count;
    unsigned next_worker;
    struct rkv_challenges *challenges; /* with an authenticator */
};

/* Something for a worker to do on behalf of the thread that opens or closes the listener. */
struct worker_call {
    struct rkv_rdma_listener *listener;
    unsigned worker;
    enum rkv_status status;
    struct rkv_error *error;
};

static struct rkv_device *find_device(const struct rkv_rdma_listener *self,
                                      const struct ibv_device *verbs)
{
    for (unsigned i = 0; i < self->device_count; i++)
        if (self->devices[i]->domain->context->device == verbs)
            return self->devices[i];
    return NULL;
}

/* With a `loop`, it also handles the device's events there from now on. */
static enum rkv_status add_device(struct rkv_rdma_listener *self, struct ibv_device *verbs,
                                  struct rkv_loop *loop, struct rkv_error *error)
{
    if (find_device(self, verbs))
        return RKV_OK;
    if (self->device_count == DEVICES_MAX)
        return rkv_fail(error, RKV_NO_RESOURCES, "cannot serve more than %d RDMA devices",
                        DEVICES_MAX);
    struct rkv_device *device = NULL;
    enum rkv_status status = rkv_device_open(verbs, &self->options.devices, &device, error);
    if (status == RKV_OK && loop)
        status = rkv_device_watch(device, loop, error);
    if (status != RKV_OK) {
        rkv_device_close(device);
        return status;
    }
    self->devices[self->device_count] = device;
    self->device_count++;
    return RKV_OK;
}

/* ---- Connection events, on the first worker */

/* For an offer that rkv_rdma_answer() has accepted. RKV_NOT_FOUND if it answers no challenge. */
static enum rkv_status authenticate(struct rkv_rdma_listener *self,
                                    const struct rdma_cm_event *event,
                                    struct rkv_endpoint_request *request, struct rkv_error *error)
{
    request->access = RKV_ACCESS_WRITE;
    if (!rkv_authenticator_required(self->options.authenticator))
        return RKV_OK;
    struct rkv_rdma_terms offer;
    memcpy(&offer, event->param.conn.private_data, sizeof offer);
    if (offer.serial == 0)
        return RKV_NOT_FOUND;
    struct rkv_challenge challenge;
    if (!rkv_challenges_recall(self->challenges, offer.serial,
                               rkv_cm_name(rdma_get_peer_addr(event->id)).host, rkv_now_ns(),
                               &challenge))
        return rkv_fail(error, RKV_TIMEOUT, "the challenge has expired or been used; connect anew");
    request->access = rkv_authenticator_check_proof(self->options.authenticator, "rdma", &challenge,
                                                    &offer.proof, &request->secret);
    if (request->access == RKV_ACCESS_NONE)
        return rkv_fail(error, RKV_DENIED, RKV_WRONG_SECRET);
    rkv_challenges_spend(self->challenges, offer.serial);
    return RKV_OK;
}

static void send_challenge(struct rkv_rdma_listener *self, struct rdma_cm_id *id)
{
    struct rkv_rdma_challenge asked;
    asked.serial = rkv_challenges_issue(self->challenges, rkv_cm_name(rdma_get_peer_addr(id)).host,
                                        rkv_now_ns(), &asked.challenge);
    struct rkv_rdma_refusal refusal = rkv_rdma_challenge(&asked);
    (void)rdma_reject(id, &refusal, sizeof refusal); /* fails if the client has given up */
    (void)rdma_destroy_id(id);
}

/* No queue pair exists for a peer, and so no key is of use to it, until it has passed this. */
static enum rkv_status admit(struct rkv_rdma_listener *self, const struct rdma_cm_event *event,
                             struct rkv_error *error)
{
    struct rkv_endpoint_request request = {
        .id = event->id,
        .reads_asked = event->param.conn.responder_resources,
        .frontend = self->options.frontend,
        .heartbeat_ticks = (unsigned)rkv_max(self->options.heartbeat_ticks, 1),
        .endpoint_count = &self->endpoint_count,
    };
    enum rkv_status status = rkv_rdma_answer(rkv_cm_private_data(event), &request.terms, error);
    if (status == RKV_OK)
        status = authenticate(self, event, &request, error);
    if (status != RKV_OK)
        return status;
    if (self->endpoint_count >= self->options.connections_max)
        return rkv_fail(error, RKV_BUSY,
                        "it is at its limit of %u connections; raise --max-connections",
                        self->options.connections_max);
    /* A wildcard also brings requests from a device that had no address at the start. */
    status = add_device(self, event->id->verbs->device, rkv_worker_loop(self->workers[0]), error);
    if (status != RKV_OK)
        return status;
    struct rkv_device *device = find_device(self, event->id->verbs->device);
    request.lane = &device->lanes[self->next_worker++ % device->lane_count];
    request.tokens = device->tokens;
    return rkv_endpoint_begin(&request, error);
}

static void stop_listening(struct rkv_rdma_listener *self, struct rdma_cm_id *id)
{
    rkv_report(RKV_ERROR, "no longer serving rdma://%s: its device was removed",
               rkv_cm_name(rdma_get_local_addr(id)).text);
    unsigned position = 0;
    while (self->ids[position] != id)
        position++;
    self->ids[position] = self->ids[--self->id_count];
    (void)rdma_destroy_id(id);
}

/* Why the event ends its connection, or NULL if it does not. */
static const char *loss_reason(enum rdma_cm_event_type type)
{
    switch (type) {
    case RDMA_CM_EVENT_DISCONNECTED:
        return "the peer closed the connection";
    case RDMA_CM_EVENT_REJECTED:
    case RDMA_CM_EVENT_UNREACHABLE:
    case RDMA_CM_EVENT_CONNECT_ERROR:
        return "the peer did not finish connecting";
    case RDMA_CM_EVENT_DEVICE_REMOVAL:
        return "the RDMA device was removed";
    default:
        return NULL;
    }
}

static void handle_event(struct rkv_rdma_listener *self, struct rdma_cm_event *event)
{
    struct rdma_cm_id *id = event->id;
    struct rkv_error error;
    enum rkv_status admission = RKV_OK;
    bool removed = false;
    if (event->event == RDMA_CM_EVENT_CONNECT_REQUEST)
        admission = admit(self, event, &error);
    else if (!id->context)
        removed = event->event == RDMA_CM_EVENT_DEVICE_REMOVAL;
    else if (loss_reason(event->event))
        rkv_endpoint_lose(id->context, loss_reason(event->event));
    /* Destroying an id waits for this. */
    (void)rdma_ack_cm_event(event);
    if (admission == RKV_NOT_FOUND && self->challenges)
        send_challenge(self, id);
    else if (admission != RKV_OK)
        rkv_endpoint_refuse(id, admission, error.text);
    if (removed)
        stop_listening(self, id);
}

static void on_events(void *context, uint32_t events)
{
    (void)events;
    struct rkv_rdma_listener *self = context;
    struct rdma_cm_event *event;
    struct rkv_error error;
    enum rkv_status status;
    while ((status = rkv_cm_next_event(self->events, &event, &error)) == RKV_OK)
        handle_event(self, event);
    if (status != RKV_NOT_FOUND)
        rkv_report(RKV_WARNING, "%s", error.text);
}

static void start_watching(void *context)
{
    struct worker_call *call = context;
    struct rkv_rdma_listener *self = call->listener;
    struct rkv_loop *loop = rkv_worker_loop(self->workers[0]);
    for (unsigned i = 0; i < self->device_count && call->status == RKV_OK; i++)
        call->status = rkv_device_watch(self->devices[i], loop, call->error);
    if (call->status == RKV_OK)
        call->status = rkv_loop_watch(loop, self->events->fd, POLLIN, on_events, self, &self->watch,
                                      call->error);
}

/* ---- Opening */

static enum rkv_status explain_bind(const struct sockaddr *address, int code,
                                    struct rkv_error *error)
{
    struct rkv_cm_name name = rkv_cm_name(address);
    if (code == EADDRINUSE)
        return rkv_fail(error, RKV_UNAVAILABLE,
                        "cannot listen on rdma://%s: the port is in use; stop the other server "
                        "(see `rdma resource show cm_id`) or choose another --port",
                        name.text);
    if (code != ENODEV && code != EADDRNOTAVAIL && code != EAFNOSUPPORT)
        return rkv_fail_errno(error, RKV_UNAVAILABLE, code, "cannot listen on rdma://%s",
                              name.text);
    rkv_report(RKV_WARNING, "not serving RDMA on %s: no RDMA device has that address", name.host);
    return RKV_OK;
}

static enum rkv_status listen_on(struct rkv_rdma_listener *self, const struct sockaddr *address,
                                 struct rkv_error *error)
{
    /* The kernel takes a loopback address for a wildcard, and would let other hosts in. */
    if (rkv_cm_is_loopback(address)) {
        rkv_report(RKV_INFO, "not serving RDMA on %s: a loopback address has no RDMA device",
                   rkv_cm_name(address).host);
        return RKV_OK;
    }
    struct rdma_cm_id *id;
    if (rdma_create_id(self->events, &id, NULL, RDMA_PS_TCP) != 0)
        return rkv_fail_errno(error, RKV_NO_RESOURCES, errno, "cannot make an RDMA listener");
    int own_family_only = 1;
    int code = 0;
    if (rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_AFONLY, &own_family_only,
                        sizeof own_family_only) != 0 ||
        rkv_cm_set_traffic_class(id, self->options.devices.traffic_class) != 0 ||
        rdma_bind_addr(id, (struct sockaddr *)address) != 0)
        code = errno;
    else if (!id->verbs && !rkv_cm_is_wildcard(address))
        code = ENODEV; /* another that the kernel takes for a wildcard */
    if (code == 0 && rdma_listen(id, BACKLOG) != 0)
        code = errno;
    if (code != 0) {
        (void)rdma_destroy_id(id);
        return explain_bind(address, code, error);
    }
    self->ids[self->id_count++] = id;
    return RKV_OK;
}

static bool listens_on(const struct rkv_rdma_listener *self, const struct rkv_device_address *found)
{
    const struct sockaddr *address = (const struct sockaddr *)&found->address;
    for (unsigned i = 0; i < self->id_count; i++) {
        const struct sockaddr *bound = rdma_get_local_addr(self->ids[i]);
        if (bound->sa_family == address->sa_family &&
            (rkv_cm_is_wildcard(bound) ||
             strcmp(rkv_cm_name(bound).host, rkv_cm_name(address).host) == 0))
            return true;
    }
    return false;
}

static bool leads_to(const struct rkv_rdma_listener *self, const struct rkv_discovery *discovery,
                     const struct ibv_device *device)
{
    for (unsigned i = 0; i < self->id_count; i++)
        if (self->ids[i]->verbs && self->ids[i]->verbs->device == device)
            return true;
    for (unsigned i = 0; i < discovery->count; i++)
        if (discovery->found[i].device == device && listens_on(self, &discovery->found[i]))
            return true;
    return false;
}

/* A server that could register its arena but no connection would start, and serve no one. */
static enum rkv_status check_headroom(const struct rkv_rdma_listener *self, struct rkv_error *error)
{
    struct rkv_region *trial = NULL;
    enum rkv_status status = rkv_region_allocate(self->devices[0]->domain, RKV_RDMA_LINK_BYTES,
                                                 RKV_REGION_MESSAGES, &trial, error);
    rkv_region_close(trial);
    return status;
}

static enum rkv_status register_devices(struct rkv_rdma_listener *self,
                                        const struct rkv_discovery *discovery,
                                        struct rkv_error *error)
{
    enum rkv_status status = RKV_OK;
    unsigned needed = 0;
    for (struct ibv_device **device = discovery->devices; *device; device++) {
        if (!leads_to(self, discovery, *device))
            continue;
        needed++;
        if (status == RKV_OK)
            status = add_device(self, *device, NULL, error);
    }
    if (status == RKV_OK && needed > 0)
        status = check_headroom(self, error);
    /* The failure names one slice's need; the operator wants the whole. */
    if (status == RKV_NO_RESOURCES &&
        rkv_memlock_check(
            needed * self->options.devices.geometry->arena_bytes + RKV_RDMA_LINK_BYTES, error) !=
            RKV_OK)
        return rkv_fail_within(error, status,
                               "cannot register the arena (--memory %s, on %u RDMA device%s) and "
                               "%s for each connection",
                               rkv_size_text(self->options.devices.geometry->arena_bytes).text,
                               needed, needed == 1 ? "" : "s",
                               rkv_size_text(RKV_RDMA_LINK_BYTES).text);
    return status;
}

static void report_device(const struct rkv_rdma_listener *self,
                          const struct rkv_device_address *found)
{
    const char *device = ibv_get_device_name(found->device);
    const char *guard =
        self->options.authenticator ? "" : " --insecure (or, safer, --secret-file FILE)";
    if (found->address.ss_family == AF_UNSPEC) {
        rkv_report(RKV_INFO,
                   "RDMA device %s has no IP address; to serve it, give its interface one, and "
                   "add: --bind ADDRESS%s",
                   device, guard);
        return;
    }
    const char *state = found->active ? "" : ", which is down";
    struct rkv_cm_name name = rkv_cm_name((const struct sockaddr *)&found->address);
    if (listens_on(self, found))
        rkv_report(RKV_INFO, "%s leads to RDMA device %s port %u (%s)%s", name.host, device,
                   found->port, found->interface, state);
    else
        rkv_report(RKV_INFO, "to serve RDMA on %s port %u (%s)%s, add: --bind %s%s", device,
                   found->port, found->interface, state, name.host, guard);
}

static enum rkv_status serve(struct rkv_rdma_listener *self, const struct rkv_rdma_options *options,
                             struct rkv_error *error)
{
    struct rkv_discovery *discovery = NULL;
    enum rkv_status status = rkv_discover(self->events, &discovery, error);
    if (status == RKV_OK && rkv_authenticator_required(options->authenticator))
        status = rkv_challenges_open(&self->challenges, error);
    for (unsigned i = 0; i < options->address_count && status == RKV_OK; i++)
        status = listen_on(self, (const struct sockaddr *)&options->addresses[i], error);
    if (status == RKV_OK)
        status = register_devices(self, discovery, error);
    if (status == RKV_OK) {
        for (unsigned i = 0; i < self->id_count; i++)
            rkv_report(RKV_INFO, "serving rdma://%s",
                       rkv_cm_name(rdma_get_local_addr(self->ids[i])).text);
        for (unsigned i = 0; i < discovery->count; i++)
            report_device(self, &discovery->found[i]);
    }
    rkv_discovery_free(discovery);
    return status;
}

enum rkv_status rkv_rdma_listener_open(const struct rkv_rdma_options *options,
                                       struct rkv_rdma_listener **listener, struct rkv_error *error)
{
    struct rkv_rdma_listener *self = calloc(1, sizeof *self);
    if (self)
        self->ids = calloc(options->address_count + 1, sizeof(struct rdma_cm_id *));
    if (!self || !self->ids) {
        free(self);
        return rkv_fail(error, RKV_NO_RESOURCES, "out of memory for the RDMA listener");
    }
    self->options = *options;
    self->workers = options->devices.workers;

    struct rkv_error cause;
    enum rkv_status status = rkv_cm_open(&self->events, &cause);
    if (status == RKV_OK) {
        status = serve(self, options, &cause);
    } else if (status == RKV_UNSUPPORTED) {
        rkv_report(RKV_INFO, "not serving RDMA: %s", cause.text);
        status = RKV_OK;
    }
    if (status != RKV_OK) {
        rkv_rdma_listener_close(self);
        return rkv_fail(error, status, "%s", cause.text);
    }
    *listener = self;
    return RKV_OK;
}

enum rkv_status rkv_rdma_listener_start(struct rkv_rdma_listener *listener, struct rkv_error *error)
{
    struct worker_call call = {.listener = listener, .error = error};
    if (listener->events)
        rkv_worker_call(listener->workers[0], start_watching, &call);
    return call.status;
}

/* ---- Closing */

static void stop_watching(void *context)
{
    struct rkv_rdma_listener *self = context;
    rkv_loop_unwatch(rkv_worker_loop(self->workers[0]), self->watch);
    for (unsigned i = 0; i < self->device_count; i++)
        rkv_device_unwatch(self->devices[i]);
}

static void fail_lanes(void *context)
{
    const struct worker_call *call = context;
    for (unsigned i = 0; i < call->listener->device_count; i++)
        rkv_lane_fail_all(&call->listener->devices[i]->lanes[call->worker],
                          "the server is stopping");
}

static void stop_lanes(void *context)
{
    const struct worker_call *call = context;
    for (unsigned i = 0; i < call->listener->device_count; i++)
        rkv_lane_stop(&call->listener->devices[i]->lanes[call->worker]);
}

static void on_each_worker(struct rkv_rdma_listener *self, void (*function)(void *context))
{
    for (unsigned i = 0; i < self->options.devices.worker_count; i++)
        rkv_worker_call(self->workers[i], function,
                        &(struct worker_call){.listener = self, .worker = i});
}

void rkv_rdma_listener_close(struct rkv_rdma_listener *listener)
{
    if (!listener)
        return;
    rkv_worker_call(listener->workers[0], stop_watching, listener);
    for (unsigned round = 0; listener->endpoint_count > 0; round++) {
        if (round >= CLOSE_ROUNDS)
            on_each_worker(listener, fail_lanes);
        struct timespec pause = rkv_timespec(CLOSE_ROUND_NS);
        (void)nanosleep(&pause, NULL);
    }
    on_each_worker(listener, stop_lanes);
    for (unsigned i = 0; i < listener->device_count; i++)
        rkv_device_close(listener->devices[i]);
    /* The ports go last, so that no successor starts while this arena can still be read. */
    for (unsigned i = 0; i < listener->id_count; i++)
        (void)rdma_destroy_id(listener->ids[i]);
    if (listener->events)
        rdma_destroy_event_channel(listener->events);
    free(listener->challenges);
    free(listener->ids);
    free(listener);
}

bool rkv_rdma_listener_serves(const struct rkv_rdma_listener *listener)
{
    return listener && listener->id_count > 0;
}

size_t rkv_rdma_listener_stats(const struct rkv_rdma_listener *listener, char *out, size_t capacity)
{
    static const struct {
        const char *name;
        size_t offset; /* of a counter in each lane */
    } counters[] = {
        {"queue_pairs", offsetof(struct rkv_lane, members)},
        {"messages_in", offsetof(struct rkv_lane, counters.messages_in)},
        {"messages_out", offsetof(struct rkv_lane, counters.messages_out)},
        {"doorbells", offsetof(struct rkv_lane, counters.doorbells)},
        {"inline_sends", offsetof(struct rkv_lane, counters.inline_sends)},
        {"signalled_sends", offsetof(struct rkv_lane, counters.signalled_sends)},
        {"heartbeats", offsetof(struct rkv_lane, counters.heartbeats)},
        {"completion_errors", offsetof(struct rkv_lane, counters.completion_errors)},
    };
    unsigned devices = listener ? listener->device_count : 0;
    size_t used = rkv_format(out, capacity, "rdma_devices %u\n", devices);
    for (size_t i = 0; i < RKV_COUNT(counters); i++) {
        uint64_t sum = 0;
        for (unsigned device = 0; device < devices; device++)
            for (unsigned worker = 0; worker < listener->options.devices.worker_count; worker++) {
                char *lane = (char *)&listener->devices[device]->lanes[worker];
                sum += *(_Atomic uint64_t *)(void *)(lane + counters[i].offset);
            }
        used +=
            rkv_format(out + used, capacity - used, "rdma_%s %" PRIu64 "\n", counters[i].name, sum);
    }
    uint64_t events = 0;
    for (unsigned device = 0; device < devices; device++)
        events += listener->devices[device]->async_events;
    return used +
           rkv_format(out + used, capacity - used, "rdma_async_events %" PRIu64 "\n", events);
}
