/* librdmacm. Connecting takes no time on the model's clocks. */
#include <arpa/inet.h>
#include <errno.h>
#include <rdma/rdma_cma.h>
#include <stdlib.h>
#include <unistd.h>

#include "tests/support/model/parts.h"

#define PRIVATE_BYTES 196

struct channel {
    struct rdma_event_channel cm;
    struct model_events events;
};

struct id {
    struct rdma_cm_id cm;
    struct rkv_list node; /* in `listeners`, if it is one */
    struct id *peer;
    struct rdma_cm_id *listener; /* that a request came to */
    uint32_t qp_number;
    struct ibv_ece local_ece, remote_ece;
    unsigned unacked;
    bool connected;
};

struct event {
    struct rdma_cm_event cm;
    struct rkv_list node;
    uint8_t data[PRIVATE_BYTES];
};

static struct ibv_context contexts[MODEL_RAILS] = {{.device = &model_devices[0]},
                                                   {.device = &model_devices[1]}};
static struct rkv_list listeners = {&listeners, &listeners};

static struct model_events *events_of(const struct id *id)
{
    return &((struct channel *)id->cm.channel)->events;
}

static void tell(struct id *id, enum rdma_cm_event_type type, const void *data, uint8_t bytes)
{
    struct event *made = model_allocate(sizeof *made);
    RKV_ASSERT(bytes <= PRIVATE_BYTES);
    rkv_copy(made->data, (struct rkv_bytes){data, bytes});
    made->cm = (struct rdma_cm_event){.id = &id->cm,
                                      .listen_id = id->listener,
                                      .event = type,
                                      .param.conn = {.private_data = made->data,
                                                     .private_data_len = PRIVATE_BYTES,
                                                     .responder_resources = UINT8_MAX}};
    model_events_add(events_of(id), &made->node);
}

static int tell_own(struct rdma_cm_id *id, enum rdma_cm_event_type type)
{
    rkv_lock(&model_mutex);
    tell((struct id *)id, type, NULL, 0);
    rkv_unlock(&model_mutex);
    return 0;
}

static void part(struct id *id, const void *reason, uint8_t bytes)
{
    if (!id->peer)
        return;
    tell(id->peer, id->connected ? RDMA_CM_EVENT_DISCONNECTED : RDMA_CM_EVENT_REJECTED, reason,
         bytes);
    id->peer->peer = NULL;
    id->peer = NULL;
}

MODEL_API struct rdma_event_channel *rdma_create_event_channel(void)
{
    struct channel *made = model_allocate(sizeof *made);
    model_events_open(&made->events);
    made->cm.fd = made->events.fd;
    return &made->cm;
}

MODEL_API void rdma_destroy_event_channel(struct rdma_event_channel *channel)
{
    close(channel->fd);
    free(channel);
}

MODEL_API int rdma_get_cm_event(struct rdma_event_channel *channel, struct rdma_cm_event **event)
{
    rkv_lock(&model_mutex);
    struct rkv_list *node = model_events_take(&((struct channel *)channel)->events);
    if (node) {
        *event = &RKV_CONTAINER(node, struct event, node)->cm;
        ((struct id *)(*event)->id)->unacked++;
    }
    rkv_unlock(&model_mutex);
    return node ? 0 : -1;
}

MODEL_API int rdma_ack_cm_event(struct rdma_cm_event *event)
{
    rkv_lock(&model_mutex);
    ((struct id *)event->id)->unacked--;
    rkv_unlock(&model_mutex);
    free(event);
    return 0;
}

MODEL_API int rdma_create_id(struct rdma_event_channel *channel, struct rdma_cm_id **id,
                             void *context, enum rdma_port_space ps)
{
    struct id *made = model_allocate(sizeof *made);
    made->cm = (struct rdma_cm_id){.channel = channel, .context = context, .ps = ps, .port_num = 1};
    rkv_list_init(&made->node);
    *id = &made->cm;
    return 0;
}

MODEL_API int rdma_destroy_id(struct rdma_cm_id *id)
{
    struct id *self = (struct id *)id;
    rkv_lock(&model_mutex);
    while (self->unacked) {
        rkv_unlock(&model_mutex);
        usleep(100);
        rkv_lock(&model_mutex);
    }
    RKV_LIST_EACH (node, &events_of(self)->queue) {
        struct event *event = RKV_CONTAINER(node, struct event, node);
        if (event->cm.id == id) {
            model_events_remove(events_of(self), node);
            free(event);
        }
    }
    part(self, NULL, 0);
    rkv_list_remove(&self->node);
    rkv_unlock(&model_mutex);
    free(self);
    return 0;
}

MODEL_API int rdma_set_option(struct rdma_cm_id *id, int level, int optname, void *optval,
                              size_t optlen)
{
    (void)id, (void)level, (void)optname, (void)optval, (void)optlen;
    return 0;
}

MODEL_API int rdma_bind_addr(struct rdma_cm_id *id, struct sockaddr *addr)
{
    const struct sockaddr_in *address = (const void *)addr;
    for (unsigned rail = 0; rail < MODEL_RAILS; rail++)
        if (addr->sa_family == AF_INET &&
            address->sin_addr.s_addr == inet_addr(MODEL_ADDRESSES[rail])) {
            id->verbs = &contexts[rail];
            id->route.addr.src_sin = *address;
        }
    errno = ENODEV;
    return id->verbs ? 0 : -1;
}

MODEL_API __be16 rdma_get_src_port(struct rdma_cm_id *id)
{
    return id->route.addr.src_sin.sin_port;
}

MODEL_API int rdma_listen(struct rdma_cm_id *id, int backlog)
{
    (void)backlog;
    rkv_lock(&model_mutex);
    rkv_list_append(&listeners, &((struct id *)id)->node);
    rkv_unlock(&model_mutex);
    return 0;
}

MODEL_API int rdma_resolve_addr(struct rdma_cm_id *id, struct sockaddr *src_addr,
                                struct sockaddr *dst_addr, int timeout_ms)
{
    (void)src_addr, (void)timeout_ms;
    if (rdma_bind_addr(id, dst_addr) != 0)
        return -1;
    id->route.addr.dst_sin = id->route.addr.src_sin;
    return tell_own(id, RDMA_CM_EVENT_ADDR_RESOLVED);
}

MODEL_API int rdma_resolve_route(struct rdma_cm_id *id, int timeout_ms)
{
    (void)timeout_ms;
    return tell_own(id, RDMA_CM_EVENT_ROUTE_RESOLVED);
}

MODEL_API int rdma_init_qp_attr(struct rdma_cm_id *id, struct ibv_qp_attr *qp_attr,
                                int *qp_attr_mask)
{
    (void)id, (void)qp_attr;
    *qp_attr_mask = IBV_QP_STATE;
    return 0;
}

MODEL_API int rdma_connect(struct rdma_cm_id *id, struct rdma_conn_param *conn_param)
{
    struct id *self = (struct id *)id;
    rkv_lock(&model_mutex);
    self->qp_number = conn_param->qp_num;
    enum model_fault fault = model_fault_of((unsigned)(id->verbs - contexts));
    RKV_LIST_EACH (node, &listeners) {
        struct rdma_cm_id *listener = &RKV_CONTAINER(node, struct id, node)->cm;
        if (fault || listener->verbs != id->verbs ||
            listener->route.addr.src_sin.sin_port != id->route.addr.dst_sin.sin_port)
            continue;
        struct id *made = self->peer = model_allocate(sizeof *made);
        *made = (struct id){
            .cm = *listener, .peer = self, .listener = listener, .remote_ece = self->local_ece};
        made->cm.route = id->route;
        rkv_list_init(&made->node);
        tell(made, RDMA_CM_EVENT_CONNECT_REQUEST, conn_param->private_data,
             conn_param->private_data_len);
    }
    if (!self->peer && fault != MODEL_SILENT)
        tell(self, fault ? RDMA_CM_EVENT_UNREACHABLE : RDMA_CM_EVENT_REJECTED, NULL, 0);
    rkv_unlock(&model_mutex);
    return 0;
}

MODEL_API int rdma_accept(struct rdma_cm_id *id, struct rdma_conn_param *conn_param)
{
    struct id *self = (struct id *)id;
    rkv_lock(&model_mutex);
    struct model_qp *own = model_find_qp(conn_param->qp_num);
    struct model_qp *other = self->peer ? model_find_qp(self->peer->qp_number) : NULL;
    if (other) {
        own->peer = other;
        other->peer = own;
        own->accepted = self->connected = self->peer->connected = true;
        self->peer->remote_ece = self->local_ece;
        tell(self->peer, RDMA_CM_EVENT_CONNECT_RESPONSE, conn_param->private_data,
             conn_param->private_data_len);
    }
    rkv_unlock(&model_mutex);
    errno = ECONNRESET;
    return other ? 0 : -1;
}

MODEL_API int rdma_reject(struct rdma_cm_id *id, const void *private_data, uint8_t private_data_len)
{
    rkv_lock(&model_mutex);
    part((struct id *)id, private_data, private_data_len);
    rkv_unlock(&model_mutex);
    return 0;
}

MODEL_API int rdma_disconnect(struct rdma_cm_id *id)
{
    return rdma_reject(id, NULL, 0);
}

MODEL_API int rdma_establish(struct rdma_cm_id *id)
{
    (void)id;
    return 0;
}

MODEL_API int rdma_notify(struct rdma_cm_id *id, enum ibv_event_type event)
{
    (void)id, (void)event;
    return 0;
}

MODEL_API int rdma_set_local_ece(struct rdma_cm_id *id, struct ibv_ece *ece)
{
    ((struct id *)id)->local_ece = *ece;
    return 0;
}

MODEL_API int rdma_get_remote_ece(struct rdma_cm_id *id, struct ibv_ece *ece)
{
    *ece = ((struct id *)id)->remote_ece;
    return 0;
}
