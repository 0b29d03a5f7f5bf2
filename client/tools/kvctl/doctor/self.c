/* A connection from a port to itself, for READs where there is no server yet. All that it exposes
 * is a block of zeros, and it accepts one connection. */
#include <errno.h>

#include "client/tools/kvctl/doctor/doctor.h"
#include "common/base/clock.h"
#include "common/base/util.h"
#include "common/verbs/queue_pair.h"
#include "common/verbs/region.h"

#define QUEUE_DEPTH 2

struct circuit {
    uint64_t timeout_ns;
    struct rdma_event_channel *events;
    struct rdma_cm_id *listener, *reader_id, *source_id;
    struct rkv_domain *domain;
    struct rkv_channel *channel;
    struct rkv_cq *cq;
    struct rkv_queue_pair *reader, *source;
    struct rkv_region *landing, *exposed;
    unsigned connected_ends;
};

static enum rkv_status handle(struct circuit *self, const struct rdma_cm_event *event,
                              struct rkv_error *error)
{
    struct rkv_queue_pair_options options = {.sends = QUEUE_DEPTH, .receives = QUEUE_DEPTH};
    const struct rkv_bytes nothing = {0};
    enum rkv_status status;
    switch (event->event) {
    case RDMA_CM_EVENT_ADDR_RESOLVED:
        return rdma_resolve_route(event->id,
                                  (int)rkv_min(self->timeout_ns / RKV_NS_PER_MS, INT32_MAX))
                   ? rkv_fail_errno(error, RKV_IO, errno, "resolve the route")
                   : RKV_OK;
    case RDMA_CM_EVENT_ROUTE_RESOLVED:
        status = rkv_queue_pair_open(self->cq, event->id, &options, &self->reader, error);
        return status ? status : rkv_queue_pair_connect(self->reader, event->id, nothing, error);
    case RDMA_CM_EVENT_CONNECT_REQUEST:
        if (self->source_id)
            return rkv_fail(error, RKV_BUSY, "something else connected to the test's port");
        self->source_id = event->id;
        options.remote_access = IBV_ACCESS_REMOTE_READ;
        status = rkv_queue_pair_open(self->cq, event->id, &options, &self->source, error);
        return status ? status : rkv_queue_pair_accept(self->source, event->id, 1, nothing, error);
    case RDMA_CM_EVENT_CONNECT_RESPONSE:
        self->connected_ends++;
        return rkv_queue_pair_establish(self->reader, event->id, error);
    case RDMA_CM_EVENT_ESTABLISHED:
        self->connected_ends++;
        return RKV_OK;
    default:
        return rkv_fail(error, RKV_UNAVAILABLE, "%s (%d)", rdma_event_str(event->event),
                        event->status);
    }
}

static enum rkv_status connect_ends(struct circuit *self, const struct rkv_device_address *port,
                                    struct rkv_error *error)
{
    struct sockaddr_storage address = port->address;
    uint64_t deadline_ns = rkv_now_ns() + self->timeout_ns;
    if (rdma_create_id(self->events, &self->listener, NULL, RDMA_PS_TCP) ||
        rdma_create_id(self->events, &self->reader_id, NULL, RDMA_PS_TCP) ||
        rdma_bind_addr(self->listener, (struct sockaddr *)&address) ||
        rdma_listen(self->listener, 1) ||
        rdma_resolve_addr(self->reader_id, (struct sockaddr *)&address,
                          rdma_get_local_addr(self->listener),
                          (int)rkv_min(self->timeout_ns / RKV_NS_PER_MS, INT32_MAX)))
        return rkv_fail_errno(error, RKV_IO, errno, "begin the connection");
    enum rkv_status status = RKV_OK;
    while (status == RKV_OK && self->connected_ends < 2) {
        struct rdma_cm_event *event;
        status = rkv_cm_next_event(self->events, &event, error);
        if (status == RKV_OK) {
            status = handle(self, event, error);
            (void)rdma_ack_cm_event(event);
        } else if (status == RKV_NOT_FOUND) {
            status = rkv_doctor_wait(self->events->fd, deadline_ns)
                         ? RKV_OK
                         : rkv_fail(error, RKV_TIMEOUT, "no answer came in time");
        }
    }
    return status;
}

static enum rkv_status build(struct circuit *self, const struct rkv_device_address *port,
                             struct rkv_error *error)
{
    enum rkv_status status = rkv_cm_open(&self->events, error);
    if (status == RKV_OK)
        status = rkv_domain_open(port->device, &self->domain, error);
    if (status == RKV_OK)
        status = rkv_channel_open(self->domain, &self->channel, error);
    if (status == RKV_OK)
        status = rkv_cq_open(self->channel, 4 * QUEUE_DEPTH, 0, &self->cq, error);
    if (status == RKV_OK)
        status = rkv_region_allocate(self->domain, RKV_DOCTOR_LARGE_BYTES, RKV_REGION_LANDING,
                                     &self->landing, error);
    if (status == RKV_OK)
        status = rkv_region_allocate(self->domain, RKV_DOCTOR_LARGE_BYTES, RKV_REGION_EXPOSED,
                                     &self->exposed, error);
    return status == RKV_OK ? connect_ends(self, port, error) : status;
}

static void destroy_id(struct rdma_cm_id *id)
{
    if (id)
        (void)rdma_destroy_id(id);
}

static void dismantle(struct circuit *self)
{
    rkv_queue_pair_close(self->reader);
    rkv_queue_pair_close(self->source);
    destroy_id(self->reader_id);
    destroy_id(self->source_id);
    destroy_id(self->listener);
    rkv_region_close(self->landing);
    rkv_region_close(self->exposed);
    rkv_cq_close(self->cq);
    rkv_channel_close(self->channel);
    rkv_domain_close(self->domain);
    if (self->events)
        rdma_destroy_event_channel(self->events);
}

static enum rkv_status read_zeros(void *context, void *into, uint32_t bytes,
                                  struct rkv_error *error)
{
    struct circuit *self = context;
    struct ibv_sge piece = {(uintptr_t)into, bytes, self->landing->mr->lkey};
    struct ibv_send_wr request = {
        .sg_list = &piece,
        .num_sge = 1,
        .opcode = IBV_WR_RDMA_READ,
        .send_flags = IBV_SEND_SIGNALED,
        .wr.rdma = {(uintptr_t)self->exposed->memory, self->exposed->mr->rkey},
    };
    uint64_t deadline_ns = rkv_now_ns() + self->timeout_ns;
    struct rkv_completions found = {0};
    enum rkv_status status = rkv_queue_pair_send(self->reader, &request, error);
    while (status == RKV_OK && (status = rkv_cq_poll(self->cq, &found, error)) == RKV_OK &&
           !found.count) {
        if (rkv_now_ns() >= deadline_ns)
            return rkv_fail(error, RKV_TIMEOUT, "no answer came in time");
        struct timespec pause = rkv_timespec(RKV_NS_PER_MS);
        (void)nanosleep(&pause, NULL);
    }
    if (status == RKV_OK && found.entries[0].status != IBV_WC_SUCCESS)
        return rkv_fail(error, RKV_IO, "%s", ibv_wc_status_str(found.entries[0].status));
    return status;
}

void rkv_doctor_check_self(struct rkv_doctor *doctor, const struct rkv_device_address *port)
{
    struct circuit circuit = {.timeout_ns = doctor->timeout_ns};
    struct rkv_error error;
    if (build(&circuit, port, &error) == RKV_OK) {
        rkv_doctor_check_reads(doctor, port, "this process", read_zeros, &circuit,
                               (uint64_t *)(void *)circuit.landing->memory);
    } else {
        rkv_doctor_say(doctor, RKV_FAILED, "read", "%s cannot connect to itself: %s",
                       ibv_get_device_name(port->device), error.text);
        rkv_doctor_prescribe(doctor, RKV_FIX_FABRIC, port->interface);
    }
    dismantle(&circuit);
}
