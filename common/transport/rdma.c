/* The rdma:// transport. Its descriptor is an epoll set over connection events, completion events
 * and the device's async events. */
#include <errno.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <unistd.h>

#include "common/base/clock.h"
#include "common/base/list.h"
#include "common/base/text.h"
#include "common/base/util.h"
#include "common/link/rdma_link.h"
#include "common/transport/transport.h"
#include "common/verbs/cm.h"
#include "common/verbs/region.h"

#define RESOLVE_MS_MAX 5000

enum source {
    SOURCE_CONNECTION,
    SOURCE_COMPLETIONS,
    SOURCE_DEVICE,
    SOURCE_COUNT,
};

struct rkv_landing {
    struct rkv_list node;
    struct rkv_region *region;
    uint32_t lkey;
};

struct rdma_transport {
    struct rkv_transport transport;
    struct rkv_link *link; /* from when the route is known; the engine sees it once connected */
    struct rkv_cq *cq;
    struct rkv_token *tokens;
    unsigned slice_shift;
    struct rkv_channel *channel;
    struct rkv_domain *domain;
    struct rdma_event_channel *events;
    struct rdma_cm_id *id;
    struct rkv_list landings;
    struct rkv_rdma_counters counters;
    struct rkv_cm_name server;
    uint64_t deadline_ns;
    struct rkv_rdma_terms offer;
    bool challenged;        /* the offer has the answer, and needs a new id to carry it */
    enum rkv_status status; /* a failure before it was connected */
    struct rkv_error failure;
};

/* librdmacm and libibverbs take process-wide locks while a connection is made or ended. A child
 * forked at that moment by another thread could never connect, so fork() waits for this one. */
static pthread_mutex_t setup_lock = PTHREAD_MUTEX_INITIALIZER;
static bool guards_forks;

static void lock_setup(void)
{
    rkv_lock(&setup_lock);
}

static void unlock_setup(void)
{
    rkv_unlock(&setup_lock);
}

static void guard_forks(void)
{
    guards_forks = pthread_atfork(lock_setup, unlock_setup, unlock_setup) == 0;
}

static struct rdma_transport *from_transport(struct rkv_transport *transport)
{
    return RKV_CONTAINER(transport, struct rdma_transport, transport);
}

static enum rkv_status current_status(const struct rdma_transport *self, struct rkv_error *error)
{
    if (self->transport.link)
        return rkv_rdma_link_status(self->link, error);
    return self->status == RKV_OK ? RKV_OK
                                  : rkv_fail(error, self->status, "%s", self->failure.text);
}

/* Returns whether there were any. */
static bool take_completions(struct rdma_transport *self, bool arm)
{
    struct rkv_completions found;
    struct rkv_error error;
    bool any = false;
    do {
        enum rkv_status status =
            arm ? rkv_cq_arm(self->cq, &found, &error) : rkv_cq_poll(self->cq, &found, &error);
        if (status != RKV_OK)
            rkv_rdma_link_fail(self->link, RKV_UNAVAILABLE, error.text);
        for (unsigned i = 0; i < found.count; i++)
            rkv_rdma_link_complete(self->link, &found.entries[i]);
        any |= found.count > 0;
    } while (found.count == RKV_POLL_BATCH);
    return any;
}

static void fail(struct rdma_transport *self, enum rkv_status status, const struct rkv_error *error)
{
    if (self->transport.link) {
        take_completions(self, false); /* what came before the end still counts */
        rkv_rdma_link_fail(self->link, status, error->text);
    } else if (self->status == RKV_OK) {
        self->status = rkv_fail(&self->failure, status, "%s", error->text);
    }
}

/* ---- Connecting */

static enum rkv_status watch(struct rdma_transport *self, int fd, enum source source,
                             struct rkv_error *error)
{
    struct epoll_event event = {.events = EPOLLIN, .data.u32 = source};
    if (epoll_ctl(self->transport.fd, EPOLL_CTL_ADD, fd, &event) != 0)
        return rkv_fail_errno(error, RKV_NO_RESOURCES, errno, "cannot watch an RDMA descriptor");
    return RKV_OK;
}

static int resolve_ms(const struct rdma_transport *self)
{
    uint64_t now_ns = rkv_now_ns();
    uint64_t left_ms =
        self->deadline_ns > now_ns ? (self->deadline_ns - now_ns) / RKV_NS_PER_MS : 0;
    return (int)rkv_min(left_ms + 1, RESOLVE_MS_MAX);
}

static enum rkv_status no_route(const struct rdma_transport *self, int code,
                                struct rkv_error *error)
{
    if (code == ENODEV)
        return rkv_fail(error, RKV_UNSUPPORTED,
                        "the route to %s uses an interface with no RDMA device (compare `ip route "
                        "get %s` with `rdma link`); use the server's address on the RDMA network, "
                        "or tcp://",
                        self->server.host, self->server.host);
    return rkv_fail_errno(error, RKV_UNAVAILABLE, code,
                          "no RDMA route to %s (check that the host is up, and that `ip route get "
                          "%s` names an interface in `rdma link`)",
                          self->server.host, self->server.host);
}

/* From the environment: it is the fabric's operator who knows the class, not the program. */
static enum rkv_status choose_traffic_class(struct rdma_transport *self, struct rkv_error *error)
{
    const char *text = getenv("RDMAKV_TRAFFIC_CLASS");
    uint64_t number = 0;
    if (text && *text && (!rkv_parse_count(text, &number) || number > UINT8_MAX))
        return rkv_fail(error, RKV_INVALID,
                        "RDMAKV_TRAFFIC_CLASS is \"%.20s\"; use a whole number from 0 to 255",
                        text);
    if (rkv_cm_set_traffic_class(self->id, (uint8_t)number) != 0)
        return rkv_fail_errno(error, RKV_IO, errno, "cannot set the traffic class");
    return RKV_OK;
}

static enum rkv_status find_route(struct rdma_transport *self, const struct sockaddr *server,
                                  struct rkv_error *error)
{
    if (rdma_create_id(self->events, &self->id, NULL, RDMA_PS_TCP) != 0)
        return rkv_fail_errno(error, RKV_NO_RESOURCES, errno, "cannot begin an RDMA connection");
    enum rkv_status status = choose_traffic_class(self, error);
    if (status != RKV_OK)
        return status;
    /* It does not write to the address. */
    if (rdma_resolve_addr(self->id, NULL, (struct sockaddr *)server, resolve_ms(self)) != 0)
        return no_route(self, errno, error);
    return RKV_OK;
}

static enum rkv_status open_device(struct rdma_transport *self, struct rkv_error *error)
{
    enum rkv_status status = rkv_domain_open(self->id->verbs->device, &self->domain, error);
    if (status == RKV_OK)
        status = rkv_channel_open(self->domain, &self->channel, error);
    if (status == RKV_OK)
        status = watch(self, self->channel->verbs->fd, SOURCE_COMPLETIONS, error);
    if (status == RKV_OK)
        status = watch(self, self->domain->context->async_fd, SOURCE_DEVICE, error);
    return status;
}

static enum rkv_status request_connection(struct rdma_transport *self, struct rkv_error *error)
{
    enum rkv_status status = self->domain ? RKV_OK : open_device(self, error);
    if (status == RKV_OK && self->domain->context->device != self->id->verbs->device)
        status = rkv_fail(error, RKV_UNAVAILABLE, "the route changed devices while connecting");
    if (status == RKV_OK)
        status = rkv_cq_open(self->channel, RKV_RDMA_LINK_COMPLETIONS + RKV_RDMA_READS_MAX,
                             (unsigned)gettid(), &self->cq, error);
    if (status != RKV_OK)
        return status;
    struct rkv_rdma_link_options options = {
        .cq = self->cq, .id = self->id, .client = true, .counters = &self->counters};
    status = rkv_rdma_link_open(&options, &self->link, error);
    if (status != RKV_OK)
        return status;
    return rkv_queue_pair_connect(rkv_rdma_link_pair(self->link), self->id,
                                  (struct rkv_bytes){&self->offer, sizeof self->offer}, error);
}

static enum rkv_status finish_connection(struct rdma_transport *self,
                                         const struct rdma_cm_event *event, struct rkv_error *error)
{
    if (self->transport.link)
        return RKV_OK;
    struct rkv_rdma_terms terms;
    enum rkv_status status = rkv_rdma_check_answer(rkv_cm_private_data(event), &terms, error);
    if (status == RKV_OK && event->event == RDMA_CM_EVENT_CONNECT_RESPONSE)
        status = rkv_queue_pair_establish(rkv_rdma_link_pair(self->link), self->id, error);
    if (status != RKV_OK)
        return status;
    rkv_rdma_link_agree(self->link, &terms);
    self->transport.link = self->link;
    return RKV_OK;
}

static enum rkv_status explain_reject(const struct rdma_transport *self,
                                      const struct rdma_cm_event *event, struct rkv_error *error)
{
    enum rkv_status status = rkv_rdma_read_refusal(rkv_cm_private_data(event), error);
    if (status != RKV_NOT_FOUND)
        return status;
    return rkv_fail(error, RKV_UNAVAILABLE,
                    "connection refused: no server accepts RDMA at %s (reason %d); start kvserver "
                    "there with `--bind %s`, and --secret-file or --insecure",
                    self->server.text, event->status, self->server.host);
}

static enum rkv_status take_reject(struct rdma_transport *self, const struct rdma_cm_event *event,
                                   struct rkv_error *error)
{
    struct rkv_rdma_challenge asked;
    if (self->transport.link) /* it closed before it heard the handshake's end */
        return rkv_fail(error, RKV_UNAVAILABLE, "the server closed the connection");
    if (!self->transport.secret || self->offer.serial ||
        !rkv_rdma_read_challenge(rkv_cm_private_data(event), &asked) || !asked.serial)
        return explain_reject(self, event, error);
    self->offer.serial = asked.serial;
    self->offer.proof = rkv_secret_prove(self->transport.secret, "rdma", &asked.challenge);
    self->challenged = true;
    return RKV_OK;
}

/* A rejected id and its queue pair cannot be used again, and their completion queue may hold the
 * flushed receives. */
static enum rkv_status connect_again(struct rdma_transport *self, struct rkv_error *error)
{
    struct sockaddr_storage server = self->id->route.addr.dst_storage;
    self->challenged = false;
    rkv_rdma_link_close(self->link);
    (void)rdma_destroy_id(self->id);
    rkv_cq_close(self->cq);
    self->link = NULL;
    self->id = NULL;
    self->cq = NULL;
    return find_route(self, (const struct sockaddr *)&server, error);
}

static enum rkv_status handle_event(struct rdma_transport *self, const struct rdma_cm_event *event,
                                    struct rkv_error *error)
{
    switch (event->event) {
    case RDMA_CM_EVENT_ADDR_RESOLVED:
        return rdma_resolve_route(self->id, resolve_ms(self)) == 0 ? RKV_OK
                                                                   : no_route(self, errno, error);
    case RDMA_CM_EVENT_ROUTE_RESOLVED: {
        /* RKV_DENIED would pass for the server's word, and keep rkv:// from falling back. */
        enum rkv_status status = request_connection(self, error);
        return status == RKV_DENIED ? RKV_UNSUPPORTED : status;
    }
    case RDMA_CM_EVENT_CONNECT_RESPONSE:
    case RDMA_CM_EVENT_ESTABLISHED:
        return finish_connection(self, event, error);
    case RDMA_CM_EVENT_ADDR_ERROR:
    case RDMA_CM_EVENT_ROUTE_ERROR:
        return no_route(self, abs(event->status), error);
    case RDMA_CM_EVENT_REJECTED:
        return take_reject(self, event, error);
    case RDMA_CM_EVENT_UNREACHABLE:
    case RDMA_CM_EVENT_CONNECT_ERROR:
        return rkv_fail(error, RKV_UNAVAILABLE,
                        "%s does not answer over RDMA; check that it has a device, or use tcp://",
                        self->server.text);
    case RDMA_CM_EVENT_DISCONNECTED:
        return rkv_fail(error, RKV_UNAVAILABLE, "the server closed the connection");
    case RDMA_CM_EVENT_DEVICE_REMOVAL:
        return rkv_fail(error, RKV_UNAVAILABLE, "the RDMA device was removed");
    default:
        return RKV_OK;
    }
}

static enum rkv_status take_connection_events(struct rdma_transport *self, struct rkv_error *error)
{
    struct rdma_cm_event *event;
    enum rkv_status status;
    lock_setup();
    do {
        status = rkv_cm_next_event(self->events, &event, error);
        if (status != RKV_OK)
            break;
        if (self->status == RKV_OK)
            status = handle_event(self, event, error);
        (void)rdma_ack_cm_event(event);
        if (self->challenged)
            status = connect_again(self, error);
    } while (status == RKV_OK);
    unlock_setup();
    return status == RKV_NOT_FOUND ? RKV_OK : status;
}

static enum rkv_status take_device_events(struct rdma_transport *self, struct rkv_error *error)
{
    struct ibv_async_event event;
    enum rkv_status status;
    while ((status = rkv_domain_next_event(self->domain, &event, error)) == RKV_OK) {
        enum ibv_event_type type = event.event_type;
        ibv_ack_async_event(&event);
        /* A port that goes down may come back before the retries run out. */
        if (type == IBV_EVENT_QP_FATAL || type == IBV_EVENT_QP_REQ_ERR ||
            type == IBV_EVENT_QP_ACCESS_ERR || type == IBV_EVENT_CQ_ERR ||
            type == IBV_EVENT_DEVICE_FATAL)
            return rkv_fail(error, RKV_UNAVAILABLE, "%s reports: %s", self->domain->name,
                            ibv_event_type_str(type));
    }
    return status == RKV_NOT_FOUND ? RKV_OK : RKV_UNAVAILABLE;
}

static void take_events(struct rdma_transport *self)
{
    struct epoll_event ready[SOURCE_COUNT];
    struct rkv_error error;
    int count = epoll_wait(self->transport.fd, ready, SOURCE_COUNT, 0);
    if (count < 0 && errno != EINTR)
        fail(self, rkv_fail_errno(&error, RKV_IO, errno, "cannot wait for RDMA events"), &error);
    for (int i = 0; i < count; i++) {
        enum rkv_status status;
        if (ready[i].data.u32 == SOURCE_COMPLETIONS)
            status = rkv_channel_drain(self->channel, &error) == RKV_OK ? RKV_OK : RKV_UNAVAILABLE;
        else if (ready[i].data.u32 == SOURCE_CONNECTION)
            status = take_connection_events(self, &error);
        else
            status = take_device_events(self, &error);
        if (status != RKV_OK)
            fail(self, status, &error);
    }
}

/* ---- The operations */

static enum rkv_status progress(struct rkv_transport *transport, bool woken,
                                struct rkv_error *error)
{
    struct rdma_transport *self = from_transport(transport);
    if (woken)
        take_events(self);
    if (transport->link)
        take_completions(self, false);
    return current_status(self, error);
}

static enum rkv_status arm(struct rkv_transport *transport, bool *idle, struct rkv_error *error)
{
    struct rdma_transport *self = from_transport(transport);
    *idle = !transport->link || !take_completions(self, true);
    return current_status(self, error);
}

static enum rkv_status check_tokens(const struct rkv_geometry *geometry,
                                    const struct rkv_token *tokens, struct rkv_error *error)
{
    uint64_t left = geometry->arena_bytes;
    for (uint32_t i = 0; i < geometry->slice_count; i++) {
        uint64_t bytes = rkv_min(left, (uint64_t)1 << geometry->slice_shift);
        if (bytes == 0 || tokens[i].bytes != bytes || tokens[i].address > UINT64_MAX - bytes)
            return rkv_fail(error, RKV_PROTOCOL, "the token of slice %u does not fit the arena", i);
        left -= bytes;
    }
    return left ? rkv_fail(error, RKV_PROTOCOL, "the tokens do not cover the arena") : RKV_OK;
}

static enum rkv_status attach(struct rkv_transport *transport, const struct rkv_geometry *geometry,
                              struct rkv_bytes tokens, struct rkv_error *error)
{
    struct rdma_transport *self = from_transport(transport);
    if (geometry->slice_count == 0 || geometry->slice_count > RKV_SLICES_MAX ||
        geometry->slice_shift >= 64 ||
        tokens.size != geometry->slice_count * sizeof(struct rkv_token))
        return rkv_fail(error, RKV_PROTOCOL, "the server sent %zu bytes of tokens for %u slices",
                        tokens.size, geometry->slice_count);
    struct rkv_token *copy = malloc(tokens.size);
    if (!copy)
        return rkv_fail(error, RKV_NO_RESOURCES, "out of memory for the arena's tokens");
    memcpy(copy, tokens.data, tokens.size);
    enum rkv_status status = check_tokens(geometry, copy, error);
    if (status != RKV_OK) {
        free(copy);
        return status;
    }
    free(self->tokens);
    self->tokens = copy;
    self->slice_shift = geometry->slice_shift;
    return RKV_OK;
}

static inline struct rkv_rdma_read address_read(const struct rdma_transport *self,
                                                const struct rkv_read *read)
{
    const struct rkv_token *token = &self->tokens[read->location >> self->slice_shift];
    return (struct rkv_rdma_read){
        .address = token->address + rkv_low_bits(read->location, self->slice_shift),
        .rkey = token->rkey,
        .bytes = read->bytes,
        .into = read->into,
        .lkey = read->landing->lkey,
        .context = read->context,
    };
}

static bool queue_read(struct rkv_transport *transport, const struct rkv_read *read)
{
    struct rdma_transport *self = from_transport(transport);
    struct rkv_rdma_read request = address_read(self, read);
    return rkv_rdma_link_read(self->link, &request);
}

static bool read_alone(struct rkv_transport *transport, const struct rkv_read *read)
{
    struct rdma_transport *self = from_transport(transport);
    struct rkv_rdma_read request = address_read(self, read);
    return rkv_rdma_link_read_alone(self->link, self->cq, &request);
}

static enum rkv_status ring(struct rkv_transport *transport, struct rkv_error *error)
{
    return transport->link ? rkv_rdma_link_ring(transport->link, error) : RKV_OK;
}

static size_t reap(struct rkv_transport *transport, void **contexts, size_t capacity)
{
    return transport->link ? rkv_rdma_link_reap(transport->link, contexts, capacity) : 0;
}

static enum rkv_status pin(struct rkv_transport *transport, void *memory, size_t bytes,
                           struct rkv_landing **landing, struct rkv_error *error)
{
    struct rdma_transport *self = from_transport(transport);
    if (!self->domain)
        return rkv_fail(error, RKV_UNAVAILABLE, "cannot register memory before connecting");
    struct rkv_landing *made = malloc(sizeof *made);
    if (!made)
        return rkv_fail(error, RKV_NO_RESOURCES, "out of memory for a registration");
    enum rkv_status status =
        rkv_region_borrow(self->domain, memory, bytes, RKV_REGION_LANDING, &made->region, error);
    if (status != RKV_OK) {
        free(made);
        return status;
    }
    made->lkey = rkv_region_whole(made->region).lkey;
    rkv_list_append(&self->landings, &made->node);
    *landing = made;
    return RKV_OK;
}

static void unpin(struct rkv_transport *transport, struct rkv_landing *landing)
{
    (void)transport;
    rkv_list_remove(&landing->node);
    rkv_region_close(landing->region);
    free(landing);
}

static void release(struct rdma_transport *self)
{
    lock_setup();
    /* This fails if the connection was never made. */
    if (self->id)
        (void)rdma_disconnect(self->id);
    rkv_rdma_link_close(self->link);
    if (self->id)
        (void)rdma_destroy_id(self->id);
    RKV_LIST_EACH (node, &self->landings)
        unpin(&self->transport, RKV_CONTAINER(node, struct rkv_landing, node));
    rkv_cq_close(self->cq);
    rkv_channel_close(self->channel);
    rkv_domain_close(self->domain);
    unlock_setup();
}

/* Destroying the id would end the parent's connection, so the libraries' records of it stay. */
static void abandon(struct rdma_transport *self)
{
    rkv_rdma_link_abandon(self->link);
    RKV_LIST_EACH (node, &self->landings) {
        struct rkv_landing *landing = RKV_CONTAINER(node, struct rkv_landing, node);
        rkv_region_abandon(landing->region);
        free(landing);
    }
    rkv_cq_abandon(self->cq);
    rkv_channel_abandon(self->channel);
    rkv_domain_abandon(self->domain);
}

static void close_transport(struct rkv_transport *transport, bool inherited)
{
    struct rdma_transport *self = from_transport(transport);
    if (inherited)
        abandon(self);
    else
        release(self);
    if (self->events)
        rdma_destroy_event_channel(self->events); /* only closes its descriptor */
    if (transport->fd >= 0)
        close(transport->fd);
    free(self->tokens);
    free(self);
}

static const struct rkv_transport_ops ops = {
    .progress = progress,
    .arm = arm,
    .attach = attach,
    .close = close_transport,
    .read = queue_read,
    .ring = ring,
    .reap = reap,
    .read_alone = read_alone,
    .pin = pin,
    .unpin = unpin,
};

static enum rkv_status resolve_address(struct rdma_transport *self, const struct sockaddr *server,
                                       struct rkv_error *error)
{
    enum rkv_status status = rkv_cm_open(&self->events, error);
    if (status != RKV_OK)
        return status;
    if (rkv_cm_is_loopback(server) || rkv_cm_is_wildcard(server))
        return rkv_fail(error, RKV_UNSUPPORTED,
                        "%s has no RDMA device; use the address of the server's device, which "
                        "kvserver prints as it starts, or rkv:// on the same host",
                        self->server.host);
    self->transport.fd = epoll_create1(EPOLL_CLOEXEC);
    if (self->transport.fd < 0)
        return rkv_fail_errno(error, RKV_NO_RESOURCES, errno, "cannot begin an RDMA connection");
    status = find_route(self, server, error);
    return status == RKV_OK ? watch(self, self->events->fd, SOURCE_CONNECTION, error) : status;
}

enum rkv_status rkv_rdma_transport_open(const struct sockaddr *server, uint64_t deadline_ns,
                                        struct rkv_transport **transport, struct rkv_error *error)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    RKV_ASSERT(pthread_once(&once, guard_forks) == 0);
    struct rdma_transport *self = guards_forks ? calloc(1, sizeof *self) : NULL;
    if (!self)
        return rkv_fail(error, RKV_NO_RESOURCES, "out of memory for an RDMA connection");
    self->transport = (struct rkv_transport){.ops = &ops, .name = "rdma", .fd = -1};
    self->server = rkv_cm_name(server);
    self->deadline_ns = deadline_ns;
    self->offer = rkv_rdma_offer();
    rkv_list_init(&self->landings);

    lock_setup();
    enum rkv_status status = resolve_address(self, server, error);
    unlock_setup();
    if (status != RKV_OK) {
        close_transport(&self->transport, false);
        return status;
    }
    *transport = &self->transport;
    return RKV_OK;
}
