#include "common/transport/rdma_connection.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <unistd.h>

#include "common/base/clock.h"
#include "common/base/text.h"
#include "common/base/util.h"

#define RESOLVE_MS_MAX 5000
#define LOOK_NS RKV_NS_PER_S

enum source {
    SOURCE_CONNECTION,
    SOURCE_COMPLETIONS,
    SOURCE_DEVICE,
    SOURCE_OWNER,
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

static enum rkv_status begin_setup(struct rkv_error *error)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    RKV_ASSERT(pthread_once(&once, guard_forks) == 0);
    if (!guards_forks)
        return rkv_fail(error, RKV_NO_RESOURCES, "out of memory for an RDMA connection");
    lock_setup();
    return RKV_OK;
}

/* ---- Connecting */

static enum rkv_status watch(struct rkv_rdma_connection *self, int fd, enum source source,
                             struct rkv_error *error)
{
    struct epoll_event event = {.events = EPOLLIN, .data.u32 = source};
    if (epoll_ctl(self->fd, EPOLL_CTL_ADD, fd, &event) != 0)
        return rkv_fail_errno(error, RKV_NO_RESOURCES, errno, "cannot watch an RDMA descriptor");
    return RKV_OK;
}

static int resolve_ms(const struct rkv_rdma_connection *self)
{
    uint64_t now_ns = rkv_now_ns();
    uint64_t left_ms =
        self->deadline_ns > now_ns ? (self->deadline_ns - now_ns) / RKV_NS_PER_MS : 0;
    return (int)rkv_min(left_ms + 1, RESOLVE_MS_MAX);
}

static enum rkv_status no_route(const struct rkv_rdma_connection *self, int code,
                                struct rkv_error *error)
{
    if (code == ENODEV)
        return rkv_fail(error, RKV_UNSUPPORTED,
                        "the route to %s uses an interface with no RDMA device (compare `ip route "
                        "get %s` with `rdma link`); use the server's address on the RDMA network, "
                        "or tcp://",
                        self->name.host, self->name.host);
    return rkv_fail_errno(error, RKV_UNAVAILABLE, code,
                          "no RDMA route to %s (check that the host is up, and that `ip route get "
                          "%s` names an interface in `rdma link`)",
                          self->name.host, self->name.host);
}

static enum rkv_status no_listener(const struct rkv_rdma_connection *self, int reason,
                                   struct rkv_error *error)
{
    return rkv_fail(error, RKV_UNAVAILABLE,
                    "connection refused: no server accepts RDMA at %s (reason %d); start kvserver "
                    "there with `--bind %s`, and --secret-file or --insecure",
                    self->name.text, reason, self->name.host);
}

/* From the environment: it is the fabric's operator who knows the class, not the program. */
static enum rkv_status choose_traffic_class(struct rkv_rdma_connection *self,
                                            struct rkv_error *error)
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

static enum rkv_status find_route(struct rkv_rdma_connection *self, struct rkv_error *error)
{
    struct sockaddr_storage server = rkv_cm_with_port((struct sockaddr *)&self->server, self->port);
    if (rdma_create_id(self->events, &self->id, NULL, RDMA_PS_TCP) != 0)
        return rkv_fail_errno(error, RKV_NO_RESOURCES, errno, "cannot begin an RDMA connection");
    enum rkv_status status = choose_traffic_class(self, error);
    if (status != RKV_OK)
        return status;
    if (rdma_resolve_addr(self->id, NULL, (struct sockaddr *)&server, resolve_ms(self)) != 0)
        return no_route(self, errno, error);
    return RKV_OK;
}

static enum rkv_status open_device(struct rkv_rdma_connection *self, struct rkv_error *error)
{
    enum rkv_status status =
        rkv_devices_take(self->devices, self->id->verbs->device, &self->device, error);
    if (status == RKV_OK)
        status = rkv_channel_open(self->device->domain, &self->channel, error);
    if (status == RKV_OK)
        status = watch(self, self->channel->verbs->fd, SOURCE_COMPLETIONS, error);
    if (status == RKV_OK)
        status = watch(self, self->device->domain->context->async_fd, SOURCE_DEVICE, error);
    return status;
}

static enum rkv_status request_connection(struct rkv_rdma_connection *self, struct rkv_error *error)
{
    enum rkv_status status = self->device ? RKV_OK : open_device(self, error);
    if (status == RKV_OK && self->device->domain->context->device != self->id->verbs->device)
        status = rkv_fail(error, RKV_UNAVAILABLE, "the route changed devices while connecting");
    if (status == RKV_OK)
        status =
            rkv_cq_open(self->channel, self->completions, (unsigned)gettid(), &self->cq, error);
    if (status == RKV_OK)
        status = self->open_pair(self, error);
    if (status != RKV_OK)
        return status;
    status = rkv_queue_pair_connect(self->pair, self->id,
                                    (struct rkv_bytes){&self->offer, sizeof self->offer}, error);
    return status == RKV_NOT_FOUND ? no_listener(self, -ECONNREFUSED, error) : status;
}

static enum rkv_status finish_connection(struct rkv_rdma_connection *self,
                                         const struct rdma_cm_event *event, struct rkv_error *error)
{
    if (self->connected)
        return RKV_OK;
    enum rkv_status status =
        rkv_rdma_check_answer(rkv_cm_private_data(event), &self->accepted, error);
    self->pair->resends = self->accepted.shares_receives;
    if (status == RKV_OK && event->event == RDMA_CM_EVENT_CONNECT_RESPONSE)
        status = rkv_queue_pair_establish(self->pair, self->id, error);
    self->connected = status == RKV_OK;
    return status;
}

static enum rkv_status explain_reject(const struct rkv_rdma_connection *self,
                                      const struct rdma_cm_event *event, struct rkv_error *error)
{
    enum rkv_status status = rkv_rdma_read_refusal(rkv_cm_private_data(event), error);
    return status == RKV_NOT_FOUND ? no_listener(self, event->status, error) : status;
}

static enum rkv_status explain_silence(const struct rkv_rdma_connection *self,
                                       const struct rdma_cm_event *event, struct rkv_error *error)
{
    /* The server's TCP listener, which is the first that iWARP reaches, has refused it unread. */
    if (event->event == RDMA_CM_EVENT_CONNECT_ERROR && self->device && self->device->domain->iwarp)
        return rkv_fail(error, RKV_BUSY,
                        "%s turned an iWARP connection away, as it does at --max-connections; "
                        "tcp:// would be told the cause",
                        self->name.text);
    return rkv_fail(error, RKV_UNAVAILABLE,
                    "%s does not answer over RDMA; check that it has a device, or use tcp://",
                    self->name.text);
}

static enum rkv_status take_reject(struct rkv_rdma_connection *self,
                                   const struct rdma_cm_event *event, struct rkv_error *error)
{
    struct rkv_bytes said = rkv_cm_private_data(event);
    struct rkv_rdma_challenge asked;
    uint16_t port;
    if (self->connected) /* it closed before it heard the handshake's end */
        return rkv_fail(error, RKV_UNAVAILABLE, "the server closed the connection");
    if (self->port == rkv_cm_port((struct sockaddr *)&self->server) &&
        rkv_rdma_read_redirect(said, &port) && port != self->port) {
        self->port = port;
    } else if (self->secret && !self->offer.serial && rkv_rdma_read_challenge(said, &asked) &&
               asked.serial) {
        self->offer.serial = asked.serial;
        self->offer.proof = rkv_secret_prove(self->secret, "rdma", &asked.challenge);
    } else {
        return explain_reject(self, event, error);
    }
    self->tries_again = true;
    return RKV_OK;
}

static void end_try(struct rkv_rdma_connection *self)
{
    self->close_pair(self, false);
    if (self->id)
        (void)rdma_destroy_id(self->id);
    rkv_cq_close(self->cq);
    self->pair = NULL;
    self->id = NULL;
    self->cq = NULL;
}

static enum rkv_status handle_event(struct rkv_rdma_connection *self,
                                    const struct rdma_cm_event *event, struct rkv_error *error)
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
        return explain_silence(self, event, error);
    case RDMA_CM_EVENT_DISCONNECTED:
        return rkv_fail(error, RKV_UNAVAILABLE, "the server closed the connection");
    case RDMA_CM_EVENT_DEVICE_REMOVAL:
        return rkv_fail(error, RKV_UNAVAILABLE, "the RDMA device was removed");
    default:
        return RKV_OK;
    }
}

/* ---- Events */

/* With `acts` false, it only looks for word that the device is going. */
static enum rkv_status take_connection_events(struct rkv_rdma_connection *self, bool acts,
                                              struct rkv_error *error)
{
    struct rdma_cm_event *event;
    enum rkv_status status;
    while ((status = rkv_cm_next_event(self->events, &event, error)) == RKV_OK) {
        self->lost_device |= event->event == RDMA_CM_EVENT_DEVICE_REMOVAL;
        if (acts)
            status = handle_event(self, event, error);
        (void)rdma_ack_cm_event(event);
        /* A rejected id and its queue pair cannot be used again, and their completion queue may
         * hold the flushed receives. */
        if (self->tries_again) {
            self->tries_again = false;
            end_try(self);
            status = find_route(self, error);
        }
        if (status != RKV_OK)
            return status;
    }
    return status == RKV_NOT_FOUND ? RKV_OK : status;
}

/* They may be about any connection on the device. An error of one queue pair also fails its work,
 * by which its own connection learns of it. A port that goes down may come back before the retries
 * run out. */
static enum rkv_status take_device_events(struct rkv_open_device *device, struct rkv_error *error)
{
    struct ibv_async_event event;
    enum rkv_status status;
    while ((status = rkv_domain_next_event(device->domain, &event, error)) == RKV_OK) {
        enum ibv_event_type type = event.event_type;
        ibv_ack_async_event(&event);
        if (type == IBV_EVENT_CQ_ERR || type == IBV_EVENT_DEVICE_FATAL) {
            status = rkv_fail(error, RKV_UNAVAILABLE, "%s reports: %s", device->domain->name,
                              ibv_event_type_str(type));
            break;
        }
    }
    device->failed |= status != RKV_NOT_FOUND;
    return status == RKV_NOT_FOUND ? RKV_OK : RKV_UNAVAILABLE;
}

/* A software device that is being removed sends no event. It waits for its users to let go. */
static bool is_being_removed(struct rkv_open_device *device)
{
    uint64_t now_ns = rkv_now_ns();
    if (now_ns < device->looked_ns + LOOK_NS)
        return false;
    device->looked_ns = now_ns;
    /* Listing the devices is too slow to do every second. */
    const struct ibv_device *verbs = device->domain->context->device;
    if (access(verbs->dev_path, F_OK) == 0)
        return false;
    lock_setup();
    bool exists = rkv_cm_device_exists(verbs);
    unlock_setup();
    return !exists;
}

enum rkv_status rkv_rdma_connection_take_events(struct rkv_rdma_connection *connection,
                                                struct rkv_error *error)
{
    struct epoll_event ready[SOURCE_OWNER + RKV_RAILS_MAX];
    int count = epoll_wait(connection->fd, ready, RKV_COUNT(ready), 0);
    if (count < 0 && errno != EINTR)
        return rkv_fail_errno(error, RKV_IO, errno, "cannot wait for RDMA events");
    enum rkv_status status = RKV_OK;
    for (int i = 0; i < count && status == RKV_OK; i++) {
        if (ready[i].data.u32 == SOURCE_COMPLETIONS) {
            status =
                rkv_channel_drain(connection->channel, error) == RKV_OK ? RKV_OK : RKV_UNAVAILABLE;
        } else if (ready[i].data.u32 == SOURCE_CONNECTION) {
            lock_setup();
            status = take_connection_events(connection, true, error);
            unlock_setup();
        } else if (ready[i].data.u32 == SOURCE_DEVICE) {
            status = take_device_events(connection->device, error);
        }
    }
    if (status == RKV_OK && connection->device && is_being_removed(connection->device)) {
        connection->lost_device = connection->device->failed = true;
        return rkv_fail(error, RKV_UNAVAILABLE, "the RDMA device was removed");
    }
    if (status == RKV_OK && connection->device && connection->device->failed)
        return rkv_fail(error, RKV_UNAVAILABLE, "%s has failed", connection->device->domain->name);
    return status;
}

enum rkv_status rkv_rdma_connection_watch(struct rkv_rdma_connection *connection, int fd,
                                          struct rkv_error *error)
{
    return watch(connection, fd, SOURCE_OWNER, error);
}

void rkv_rdma_connection_unwatch(struct rkv_rdma_connection *connection, int fd)
{
    /* Closing is not enough while a forked child has a copy. This fails if it was not watched. */
    (void)epoll_ctl(connection->fd, EPOLL_CTL_DEL, fd, NULL);
}

/* ---- Opening and closing */

static enum rkv_status resolve_address(struct rkv_rdma_connection *self, struct rkv_error *error)
{
    const struct sockaddr *server = (struct sockaddr *)&self->server;
    rkv_devices_tidy(self->devices);
    enum rkv_status status = rkv_cm_open(&self->events, error);
    if (status != RKV_OK)
        return status;
    if (rkv_cm_is_loopback(server) || rkv_cm_is_wildcard(server))
        return rkv_fail(error, RKV_UNSUPPORTED,
                        "%s has no RDMA device; use the address of the server's device, which "
                        "kvserver prints as it starts, or rkv:// on the same host",
                        self->name.host);
    self->fd = epoll_create1(EPOLL_CLOEXEC);
    if (self->fd < 0)
        return rkv_fail_errno(error, RKV_NO_RESOURCES, errno, "cannot begin an RDMA connection");
    status = find_route(self, error);
    return status == RKV_OK ? watch(self, self->events->fd, SOURCE_CONNECTION, error) : status;
}

enum rkv_status rkv_rdma_connection_open(struct rkv_rdma_connection *connection,
                                         const struct sockaddr *server, struct rkv_error *error)
{
    connection->fd = -1;
    connection->port = rkv_cm_port(server);
    connection->server = rkv_cm_with_port(server, connection->port);
    connection->name = rkv_cm_name(server);
    connection->offer = rkv_rdma_offer();
    connection->offer.number = connection->rail_of;
    enum rkv_status status = begin_setup(error);
    if (status != RKV_OK)
        return status;
    status = resolve_address(connection, error);
    unlock_setup();
    return status;
}

static void release(struct rkv_rdma_connection *self)
{
    lock_setup();
    if (self->id) {
        (void)take_connection_events(self, false, NULL);
        if (self->lost_device)
            rkv_cm_let_go(self->id);
        (void)rdma_disconnect(self->id); /* fails if the connection was never made */
    }
    end_try(self);
    rkv_channel_close(self->channel);
    if (self->device) {
        self->device->failed |= self->lost_device;
        self->device->users--;
        rkv_devices_tidy(self->devices);
    }
    unlock_setup();
}

void rkv_rdma_connection_close(struct rkv_rdma_connection *connection, bool inherited)
{
    /* Destroying the id would end the parent's connection, so the libraries' records of it stay. */
    if (inherited) {
        connection->close_pair(connection, true);
        rkv_cq_abandon(connection->cq);
        rkv_channel_abandon(connection->channel);
    } else {
        release(connection);
    }
    if (connection->events)
        rdma_destroy_event_channel(connection->events); /* only closes its descriptor */
    if (connection->fd >= 0)
        close(connection->fd);
}

enum rkv_status rkv_rdma_route(const struct sockaddr *server, struct rkv_devices *devices,
                               struct rkv_open_device **device, uint8_t *port,
                               struct rkv_error *error)
{
    enum rkv_status status = begin_setup(error);
    if (status != RKV_OK)
        return status;
    /* A rail's device may have been removed since the rail failed. */
    rkv_devices_tidy(devices);
    struct rdma_event_channel *events;
    status = rkv_cm_open(&events, error);
    if (status == RKV_OK) {
        struct rkv_device_address through;
        status = rkv_locate_route(events, server, &through, error);
        if (status == RKV_OK) {
            *port = through.port;
            status = rkv_devices_take(devices, through.device, device, error);
        }
        rdma_destroy_event_channel(events);
    }
    unlock_setup();
    return status;
}
