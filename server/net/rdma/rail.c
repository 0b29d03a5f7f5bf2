#include "server/net/rdma/rail.h"

#include <stdlib.h>

#include "common/base/util.h"

/* With a cable cut, the server does not hear that its client has closed a rail. This is for
 * each device, so that one which flaps costs no other its rail. */
#define RAILS_KEPT_MAX (2 * RKV_RAILS_MAX)

struct awaited_chunk {
    void *value;
    uint32_t number, bytes;
};

struct inbound_rail {
    struct rkv_rdma_end end;
    struct rkv_list node; /* in its set */
    struct rkv_rail_set *set;
    const struct rkv_device *device;
    enum rkv_access access;
    uint32_t number;
    uint32_t posted, completed;
    struct awaited_chunk chunks[RKV_RAIL_RECEIVES];
};

static struct inbound_rail *from_end(struct rkv_rdma_end *end)
{
    return RKV_CONTAINER(end, struct inbound_rail, end);
}

static struct inbound_rail *from_node(struct rkv_list *node)
{
    return RKV_CONTAINER(node, struct inbound_rail, node);
}

static struct inbound_rail *find_rail(const struct rkv_rail_set *set, uint32_t number)
{
    RKV_LIST_EACH (node, &set->rails)
        if (from_node(node)->number == number && !from_node(node)->end.retiring)
            return from_node(node);
    return NULL;
}

/* ---- Receives */

int rkv_rail_room(const struct rkv_rail_set *set, uint32_t rail)
{
    const struct inbound_rail *self = find_rail(set, rail);
    return self ? (int)(RKV_RAIL_RECEIVES - (self->posted - self->completed)) : -1;
}

void rkv_rail_receive(struct rkv_rail_set *set, uint32_t rail, struct rkv_buffer into, void *value,
                      uint32_t chunk)
{
    struct inbound_rail *self = find_rail(set, rail);
    RKV_ASSERT(self && self->posted - self->completed < RKV_RAIL_RECEIVES);
    self->chunks[self->posted++ % RKV_RAIL_RECEIVES] =
        (struct awaited_chunk){value, chunk, (uint32_t)into.size};
    struct ibv_sge piece = {(uintptr_t)into.data, (uint32_t)into.size,
                            rkv_device_lkey(self->device, into.data)};
    struct ibv_recv_wr request = {
        .wr_id = rkv_work_id(RKV_WORK_RECEIVE, self->posted), .sg_list = &piece, .num_sge = 1};
    /* The chunk is then reported as lost, with the rail's others. */
    if (rkv_queue_pair_receive(self->end.pair, &request, NULL) != RKV_OK) {
        self->end.retiring = true;
        rkv_queue_pair_break(self->end.pair);
    }
}

static void report_oldest(struct inbound_rail *self, bool whole)
{
    struct awaited_chunk chunk = self->chunks[self->completed++ % RKV_RAIL_RECEIVES];
    rkv_bump(&self->end.request.lane->owner->rail_bytes, whole ? chunk.bytes : 0);
    self->set->received(chunk.value, chunk.number, whole);
}

static void complete(struct rkv_rdma_end *end, const struct ibv_wc *completion)
{
    struct inbound_rail *self = from_end(end);
    bool whole = completion->status == IBV_WC_SUCCESS && completion->opcode == IBV_WC_RECV &&
                 completion->byte_len == self->chunks[self->completed % RKV_RAIL_RECEIVES].bytes;
    report_oldest(self, whole);
    if (!whole && !end->retiring)
        rkv_end_retire(end);
}

/* ---- A rail's life */

static void drop(struct inbound_rail *self)
{
    self->completed = self->posted;
    rkv_end_destroy(&self->end);
}

static enum rkv_status find_set(struct inbound_rail *self, struct rkv_error *error)
{
    RKV_LIST_EACH (node, &self->end.request.lane->owner->rail_sets) {
        struct rkv_rail_set *set = RKV_CONTAINER(node, struct rkv_rail_set, node);
        if (set->number == self->end.request.answer.terms.number && set->access == self->access) {
            self->set = set;
            return RKV_OK;
        }
    }
    return rkv_fail(error, RKV_UNAVAILABLE, "the connection that wants this rail has ended");
}

static enum rkv_status open_rail(struct rkv_rdma_end *end, struct rkv_error *error)
{
    struct inbound_rail *self = from_end(end);
    struct rkv_queue_pair_options shape = {.sends = 1,
                                           .receives = RKV_RAIL_RECEIVES,
                                           .remote_access = IBV_ACCESS_REMOTE_READ,
                                           .context = end};
    enum rkv_status status = find_set(self, error);
    if (status == RKV_OK)
        status =
            rkv_queue_pair_open(end->member.queue->cq, end->request.id, &shape, &end->pair, error);
    if (status != RKV_OK)
        return status;
    unsigned count = 0;
    RKV_LIST_EACH (node, &self->set->rails)
        if (from_node(node)->device == self->device && ++count >= RAILS_KEPT_MAX)
            rkv_end_destroy(&from_node(node)->end);
    rkv_list_append(self->set->rails.next, &self->node); /* the newest first */
    self->number = end->request.answer.terms.number = rkv_end_number(end);
    rkv_bump(&end->request.lane->owner->rails, 1);
    return RKV_OK;
}

/* Chunks that have arrived still count: their put may be on its way. */
static void fail(struct rkv_rdma_end *end, const char *reason)
{
    (void)reason;
    if (from_end(end)->posted == from_end(end)->completed)
        rkv_end_destroy(end);
    else
        rkv_end_retire(end);
}

static void close_rail(struct rkv_rdma_end *end)
{
    struct inbound_rail *self = from_end(end);
    rkv_queue_pair_close(end->pair);
    while (self->completed != self->posted)
        report_oldest(self, false);
    rkv_list_remove(&self->node);
    if (self->number)
        rkv_bump(&end->request.lane->owner->rails, UINT64_MAX);
}

enum rkv_status rkv_rail_begin(const struct rkv_end_request *request, enum rkv_access access,
                               const struct rkv_device *device, struct rkv_error *error)
{
    static const struct rkv_end_ops ops = {open_rail, complete, fail, NULL, close_rail};
    struct inbound_rail *self = malloc(sizeof *self);
    if (!self)
        return rkv_fail(error, RKV_NO_RESOURCES, "out of memory for a rail");
    *self = (struct inbound_rail){.device = device, .access = access};
    rkv_list_init(&self->node);
    rkv_end_begin(&self->end, &ops, request);
    return RKV_OK;
}

/* ---- The set */

void rkv_rail_set_open(struct rkv_rail_set *set, struct rkv_rdma_worker *worker, uint32_t number,
                       enum rkv_access access)
{
    *set = (struct rkv_rail_set){.number = number, .access = access};
    rkv_list_init(&set->rails);
    rkv_list_append(worker->rail_sets.next, &set->node);
}

void rkv_rail_set_close(struct rkv_rail_set *set)
{
    RKV_LIST_EACH (node, &set->rails)
        drop(from_node(node));
    rkv_list_remove(&set->node);
}

void rkv_rail_set_cancel(struct rkv_rail_set *set)
{
    RKV_LIST_EACH (node, &set->rails)
        if (from_node(node)->posted != from_node(node)->completed)
            drop(from_node(node));
}
