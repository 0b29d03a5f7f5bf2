/* libibverbs: devices, regions and queues. */
#include <errno.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "tests/support/model/parts.h"

/* The header wraps these in macros. */
#undef ibv_query_port
#undef ibv_reg_mr
#undef ibv_get_device_list

#define REGIONS_MAX 65536
#define ECE_VENDOR 0x123456

struct channel {
    struct ibv_comp_channel verbs;
    struct model_events events;
};

struct async_event {
    struct rkv_list node;
    struct ibv_async_event verbs;
};

pthread_mutex_t model_mutex = PTHREAD_MUTEX_INITIALIZER;
struct ibv_device model_devices[MODEL_RAILS] = {{.name = "model0"}, {.name = "model1"}};

static struct model_mr *regions[REGIONS_MAX]; /* by key */
static uint32_t region_count, qp_count;
static struct rkv_list qps = {&qps, &qps};
static unsigned unacked_async_events;

void *model_allocate(size_t bytes)
{
    void *memory = calloc(1, bytes);
    RKV_ASSERT(memory);
    return memory;
}

/* ---- Queues of events */

void model_events_open(struct model_events *events)
{
    events->fd = eventfd(0, EFD_NONBLOCK | EFD_SEMAPHORE | EFD_CLOEXEC);
    RKV_ASSERT(events->fd >= 0);
    rkv_list_init(&events->queue);
}

void model_events_add(struct model_events *events, struct rkv_list *node)
{
    rkv_list_append(&events->queue, node);
    RKV_ASSERT(eventfd_write(events->fd, 1) == 0);
}

void model_events_remove(struct model_events *events, struct rkv_list *node)
{
    eventfd_t one;
    rkv_list_remove(node);
    RKV_ASSERT(eventfd_read(events->fd, &one) == 0);
}

struct rkv_list *model_events_take(struct model_events *events)
{
    struct rkv_list *node = rkv_list_empty(&events->queue) ? NULL : events->queue.next;
    if (node)
        model_events_remove(events, node);
    errno = EAGAIN;
    return node;
}

/* ---- Completions */

static void notify(struct model_cq *cq)
{
    if (!cq->armed || rkv_list_empty(&cq->pending))
        return;
    cq->armed = false;
    if (rkv_list_empty(&cq->event))
        model_events_add(&((struct channel *)cq->verbs.channel)->events, &cq->event);
}

/* A sleeper is woken at once, and its clock then jumps to when the completion is due. */
void model_complete(struct ibv_cq *verbs, double due_ns, struct ibv_wc wc)
{
    struct model_cq *cq = (struct model_cq *)verbs;
    struct model_completion *made = model_allocate(sizeof *made);
    *made = (struct model_completion){.due_ns = due_ns, .wc = wc};
    struct rkv_list *later = &cq->pending;
    while (later->previous != &cq->pending &&
           RKV_CONTAINER(later->previous, struct model_completion, node)->due_ns > due_ns)
        later = later->previous;
    rkv_list_append(later, &made->node);
    notify(cq);
}

static int poll_cq(struct ibv_cq *verbs, int capacity, struct ibv_wc *out)
{
    struct model_cq *cq = (struct model_cq *)verbs;
    struct model_thread *self = model_arrive();
    double until_ns = model_poll(self, cq);
    int count = 0;
    RKV_LIST_EACH (node, &cq->pending) {
        struct model_completion *next = RKV_CONTAINER(node, struct model_completion, node);
        if (count == capacity || next->due_ns > until_ns)
            break;
        out[count++] = next->wc;
        rkv_list_remove(node);
        free(next);
        self->empty_polls = 0;
    }
    model_depart(self);
    return count;
}

static int arm_cq(struct ibv_cq *verbs, int solicited_only)
{
    (void)solicited_only;
    struct model_thread *self = model_arrive();
    ((struct model_cq *)verbs)->armed = true;
    notify((struct model_cq *)verbs);
    model_rest(self);
    model_depart(self);
    return 0;
}

MODEL_API struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context)
{
    struct channel *made = model_allocate(sizeof *made);
    model_events_open(&made->events);
    made->verbs = (struct ibv_comp_channel){.context = context, .fd = made->events.fd};
    return &made->verbs;
}

MODEL_API int ibv_destroy_comp_channel(struct ibv_comp_channel *channel)
{
    close(channel->fd);
    free(channel);
    return 0;
}

MODEL_API struct ibv_cq *ibv_create_cq(struct ibv_context *context, int cqe, void *cq_context,
                                       struct ibv_comp_channel *channel, int comp_vector)
{
    (void)comp_vector;
    struct model_cq *made = model_allocate(sizeof *made);
    made->verbs = (struct ibv_cq){
        .context = context, .channel = channel, .cq_context = cq_context, .cqe = cqe};
    rkv_list_init(&made->node);
    rkv_list_init(&made->event);
    rkv_list_init(&made->pending);
    return &made->verbs;
}

MODEL_API int ibv_destroy_cq(struct ibv_cq *cq)
{
    struct model_cq *self = (struct model_cq *)cq;
    rkv_lock(&model_mutex);
    RKV_ASSERT(rkv_list_empty(&self->pending)); /* they went with their queue pairs */
    rkv_list_remove(&self->node);
    if (!rkv_list_empty(&self->event))
        model_events_remove(&((struct channel *)cq->channel)->events, &self->event);
    rkv_unlock(&model_mutex);
    free(self);
    return 0;
}

MODEL_API int ibv_get_cq_event(struct ibv_comp_channel *channel, struct ibv_cq **cq,
                               void **cq_context)
{
    rkv_lock(&model_mutex);
    struct rkv_list *node = model_events_take(&((struct channel *)channel)->events);
    rkv_unlock(&model_mutex);
    if (!node)
        return -1;
    *cq = &RKV_CONTAINER(node, struct model_cq, event)->verbs;
    *cq_context = (*cq)->cq_context;
    return 0;
}

MODEL_API void ibv_ack_cq_events(struct ibv_cq *cq, unsigned int nevents)
{
    (void)cq, (void)nevents;
}

/* ---- Queue pairs */

static int add_receives(struct rkv_list *receives, const struct ibv_recv_wr *chain)
{
    struct model_thread *self = model_arrive();
    for (; chain; chain = chain->next) {
        struct model_receive *made = model_allocate(sizeof *made);
        RKV_ASSERT(chain->num_sge <= MODEL_SGES_MAX);
        made->id = chain->wr_id;
        made->piece_count = chain->num_sge;
        memcpy(made->pieces, chain->sg_list, (size_t)chain->num_sge * sizeof *made->pieces);
        rkv_list_append(receives, &made->node);
    }
    model_depart(self);
    return 0;
}

static int post_recv(struct ibv_qp *qp, struct ibv_recv_wr *chain, struct ibv_recv_wr **refused)
{
    (void)refused;
    return add_receives(&((struct model_qp *)qp)->receives, chain);
}

static int post_srq_recv(struct ibv_srq *srq, struct ibv_recv_wr *chain,
                         struct ibv_recv_wr **refused)
{
    (void)refused;
    return add_receives(&((struct model_srq *)srq)->receives, chain);
}

MODEL_API struct ibv_srq *ibv_create_srq(struct ibv_pd *pd, struct ibv_srq_init_attr *srq_init_attr)
{
    (void)srq_init_attr;
    struct model_srq *made = model_allocate(sizeof *made);
    made->verbs = (struct ibv_srq){.context = pd->context, .pd = pd};
    rkv_list_init(&made->receives);
    return &made->verbs;
}

MODEL_API int ibv_destroy_srq(struct ibv_srq *srq)
{
    for (struct rkv_list *node; (node = rkv_list_take(&((struct model_srq *)srq)->receives));)
        free(RKV_CONTAINER(node, struct model_receive, node));
    free(srq);
    return 0;
}

struct model_qp *model_find_qp(uint32_t number)
{
    RKV_LIST_EACH (node, &qps)
        if (RKV_CONTAINER(node, struct model_qp, node)->verbs.qp_num == number)
            return RKV_CONTAINER(node, struct model_qp, node);
    return NULL;
}

void model_break(struct model_qp *qp)
{
    if (qp->verbs.state == IBV_QPS_ERR)
        return;
    qp->verbs.state = IBV_QPS_ERR;
    double after_ns = qp->peer ? qp->peer->done_ns : 0;
    for (struct rkv_list *node; (node = rkv_list_take(&qp->receives));) {
        struct model_receive *receive = RKV_CONTAINER(node, struct model_receive, node);
        model_complete(qp->verbs.recv_cq, after_ns,
                       (struct ibv_wc){.wr_id = receive->id,
                                       .status = IBV_WC_WR_FLUSH_ERR,
                                       .qp_num = qp->verbs.qp_num});
        free(receive);
    }
    if (!qp->verbs.srq)
        return;
    struct async_event *event = model_allocate(sizeof *event);
    event->verbs.event_type = IBV_EVENT_QP_LAST_WQE_REACHED;
    event->verbs.element.qp = &qp->verbs;
    model_events_add(&((struct model_context *)qp->verbs.context)->events, &event->node);
}

MODEL_API struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *qp_init_attr)
{
    struct model_qp *made = model_allocate(sizeof *made);
    made->verbs = (struct ibv_qp){.context = pd->context,
                                  .qp_context = qp_init_attr->qp_context,
                                  .pd = pd,
                                  .send_cq = qp_init_attr->send_cq,
                                  .recv_cq = qp_init_attr->recv_cq,
                                  .srq = qp_init_attr->srq};
    made->rail = (unsigned)(pd->context->device - model_devices);
    rkv_list_init(&made->receives);
    rkv_lock(&model_mutex);
    made->verbs.qp_num = ++qp_count;
    /* Each has options of its own, so that two are equal only if they were agreed. */
    made->ece_options = made->verbs.qp_num;
    rkv_list_append(&qps, &made->node);
    rkv_unlock(&model_mutex);
    return &made->verbs;
}

MODEL_API int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int attr_mask)
{
    (void)attr_mask;
    struct model_qp *self = (struct model_qp *)qp;
    rkv_lock(&model_mutex);
    if (attr->qp_state == IBV_QPS_ERR)
        model_break(self);
    else
        qp->state = attr->qp_state;
    model_totals.ece_agreements +=
        attr->qp_state == IBV_QPS_RTR && self->peer && self->peer->ece_options == self->ece_options;
    rkv_unlock(&model_mutex);
    return 0;
}

MODEL_API int ibv_query_ece(struct ibv_qp *qp, struct ibv_ece *ece)
{
    *ece = (struct ibv_ece){ECE_VENDOR, ((struct model_qp *)qp)->ece_options, 0};
    return 0;
}

/* Like an adapter, it takes the peer's options only before it is ready, and may narrow them. */
MODEL_API int ibv_set_ece(struct ibv_qp *qp, struct ibv_ece *ece)
{
    RKV_ASSERT(qp->state < IBV_QPS_RTR && ece->vendor_id == ECE_VENDOR);
    ((struct model_qp *)qp)->ece_options = ece->options | 1U << 31;
    return 0;
}

/* As with mlx5, its completions that were not yet polled vanish with it. */
MODEL_API int ibv_destroy_qp(struct ibv_qp *qp)
{
    struct model_qp *self = (struct model_qp *)qp;
    struct model_events *events = &((struct model_context *)qp->context)->events;
    rkv_lock(&model_mutex);
    while (unacked_async_events) {
        rkv_unlock(&model_mutex);
        usleep(100);
        rkv_lock(&model_mutex);
    }
    RKV_LIST_EACH (node, &events->queue) {
        struct async_event *event = RKV_CONTAINER(node, struct async_event, node);
        if (event->verbs.element.qp == qp) {
            model_events_remove(events, node);
            free(event);
        }
    }
    RKV_LIST_EACH (node, &((struct model_cq *)qp->recv_cq)->pending) {
        struct model_completion *each = RKV_CONTAINER(node, struct model_completion, node);
        if (each->wc.qp_num == qp->qp_num) {
            rkv_list_remove(node);
            free(each);
        }
    }
    for (struct rkv_list *node; (node = rkv_list_take(&self->receives));)
        free(RKV_CONTAINER(node, struct model_receive, node));
    if (self->peer)
        self->peer->peer = NULL;
    rkv_list_remove(&self->node);
    rkv_unlock(&model_mutex);
    free(self);
    return 0;
}

/* ---- Regions */

const struct model_mr *model_find_mr(const struct ibv_pd *pd, uint32_t key, uint64_t address,
                                     uint64_t bytes)
{
    const struct model_mr *mr = key < REGIONS_MAX ? regions[key] : NULL;
    uint64_t offset = mr ? address - (uintptr_t)mr->verbs.addr : 0;
    return mr && mr->verbs.pd == pd && offset <= mr->verbs.length &&
                   bytes <= mr->verbs.length - offset
               ? mr
               : NULL;
}

MODEL_API struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *addr, size_t length,
                                          uint64_t iova, unsigned int access)
{
    (void)iova;
    /* Pinning brings every page in. */
    for (size_t at = 0; at < length; at += 4096)
        __atomic_fetch_or((uint8_t *)addr + at, 0, __ATOMIC_RELAXED);
    struct model_mr *made = model_allocate(sizeof *made);
    rkv_lock(&model_mutex);
    uint32_t key = ++region_count;
    RKV_ASSERT(key < REGIONS_MAX);
    *made = (struct model_mr){{pd->context, pd, addr, length, 0, key, key}, access};
    regions[key] = made;
    model_totals.registrations += model_is_watched((uintptr_t)addr);
    rkv_unlock(&model_mutex);
    return &made->verbs;
}

MODEL_API struct ibv_mr *ibv_reg_mr(struct ibv_pd *pd, void *addr, size_t length, int access)
{
    return ibv_reg_mr_iova2(pd, addr, length, (uintptr_t)addr, (unsigned)access);
}

MODEL_API int ibv_dereg_mr(struct ibv_mr *mr)
{
    rkv_lock(&model_mutex);
    regions[mr->lkey] = NULL;
    rkv_unlock(&model_mutex);
    free(mr);
    return 0;
}

/* ---- Devices */

MODEL_API struct ibv_device **ibv_get_device_list(int *num_devices)
{
    static struct ibv_device *list[MODEL_RAILS + 1] = {&model_devices[0], &model_devices[1]};
    if (num_devices)
        *num_devices = MODEL_RAILS;
    return list;
}

MODEL_API void ibv_free_device_list(struct ibv_device **list)
{
    (void)list;
}

MODEL_API struct ibv_context *ibv_open_device(struct ibv_device *device)
{
    struct model_context *made = model_allocate(sizeof *made);
    model_events_open(&made->events);
    made->verbs = (struct ibv_context){.device = device,
                                       .async_fd = made->events.fd,
                                       .ops = {.poll_cq = poll_cq,
                                               .req_notify_cq = arm_cq,
                                               .post_send = model_post_send,
                                               .post_recv = post_recv,
                                               .post_srq_recv = post_srq_recv}};
    return &made->verbs;
}

MODEL_API int ibv_close_device(struct ibv_context *context)
{
    close(context->async_fd);
    free(context);
    return 0;
}

MODEL_API int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *device_attr)
{
    (void)context;
    *device_attr = (struct ibv_device_attr){.max_mr_size = UINT64_MAX,
                                            .max_qp_wr = 32768,
                                            .max_sge = MODEL_SGES_MAX,
                                            .max_cqe = 1 << 22,
                                            .max_qp_rd_atom = (int)model_link.read_depth,
                                            .max_qp_init_rd_atom = (int)model_link.read_depth,
                                            .max_srq = 1024,
                                            .max_srq_wr = 32767};
    return 0;
}

MODEL_API int ibv_query_port(struct ibv_context *context, uint8_t port_num,
                             struct _compat_ibv_port_attr *port_attr)
{
    (void)context, (void)port_num;
    ((struct ibv_port_attr *)(void *)port_attr)->state = IBV_PORT_ACTIVE;
    return 0;
}

MODEL_API struct ibv_pd *ibv_alloc_pd(struct ibv_context *context)
{
    struct ibv_pd *made = model_allocate(sizeof *made);
    made->context = context;
    return made;
}

MODEL_API int ibv_dealloc_pd(struct ibv_pd *pd)
{
    free(pd);
    return 0;
}

MODEL_API int ibv_get_async_event(struct ibv_context *context, struct ibv_async_event *event)
{
    rkv_lock(&model_mutex);
    struct rkv_list *node = model_events_take(&((struct model_context *)context)->events);
    unacked_async_events += node != NULL;
    rkv_unlock(&model_mutex);
    if (!node)
        return -1;
    *event = RKV_CONTAINER(node, struct async_event, node)->verbs;
    free(RKV_CONTAINER(node, struct async_event, node));
    return 0;
}

MODEL_API void ibv_ack_async_event(struct ibv_async_event *event)
{
    (void)event;
    rkv_lock(&model_mutex);
    unacked_async_events--;
    rkv_unlock(&model_mutex);
}

MODEL_API enum ibv_fork_status ibv_is_fork_initialized(void)
{
    return IBV_FORK_UNNEEDED;
}
