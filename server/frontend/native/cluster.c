/* Frames about the cluster: its map, and the commands of `kvctl cluster`. */
#include "server/cluster/member.h"
#include "server/frontend/native/internal.h"

struct order {
    struct rkv_admin_request order;
    struct rkv_call *call;
};

size_t rkv_service_map(const struct rkv_service *service, char text[RKV_MAP_TEXT_BYTES],
                       uint32_t *epoch, uint16_t *shard)
{
    struct rkv_member *member = service->options.member;
    const struct rkv_membership *cluster =
        member ? rkv_member_lock_map(member) : service->options.cluster;
    size_t bytes = cluster ? rkv_map_format(&cluster->map, text, RKV_MAP_TEXT_BYTES) : 0;
    *epoch = cluster ? cluster->map.epoch : 0;
    *shard = cluster ? (uint16_t)cluster->self : member ? RKV_NO_SHARD : 0;
    if (member)
        rkv_member_unlock_map(member);
    return bytes;
}

enum rkv_status rkv_handle_map(struct rkv_call *call, const struct rkv_frame *frame,
                               struct rkv_error *error)
{
    (void)frame, (void)error;
    call->connection->fenced = false;
    if (!rkv_call_allocate(call, RKV_MAP_TEXT_BYTES))
        return RKV_OK;
    size_t bytes = rkv_service_map(call->connection->desk->service, call->memory,
                                   &call->reply.epoch, &call->reply.slot);
    rkv_call_reply(call, (struct rkv_bytes){call->memory, bytes});
    return RKV_OK;
}

struct rkv_member *rkv_call_need_member(struct rkv_call *call)
{
    struct rkv_member *member = call->connection->desk->service->options.member;
    if (!member)
        rkv_call_fail(call, rkv_fail(&call->request.error, RKV_UNSUPPORTED,
                                     "this server is in no etcd cluster; start it with --etcd"));
    return member;
}

static void answer_order(struct rkv_task *task)
{
    struct rkv_call *call = RKV_CONTAINER(task, struct rkv_call, task);
    const struct rkv_admin_request *order = &((struct order *)call->memory)->order;
    call->more_memory = order->answer;
    if (rkv_call_close_if_orphaned(call))
        return;
    if (order->status == RKV_OK)
        rkv_call_reply(call, (struct rkv_bytes){order->answer, strlen(order->answer)});
    else
        rkv_call_fail(call, rkv_fail(&call->request.error, order->status, "%s", order->error.text));
    rkv_connection_wake(call->connection);
}

static void end_order(struct rkv_admin_request *order)
{
    struct rkv_call *call = RKV_CONTAINER(order, struct order, order)->call;
    rkv_worker_post(call->connection->desk->worker, &call->task);
}

enum rkv_status rkv_handle_cluster(struct rkv_call *call, const struct rkv_frame *frame,
                                   struct rkv_error *error)
{
    (void)error;
    struct rkv_member *member = rkv_call_need_member(call);
    if (!member || !rkv_call_allocate(call, sizeof(struct order)))
        return RKV_OK;
    struct order *order = call->memory;
    struct rkv_bytes words = frame->data;
    enum rkv_status status;
    if (words.size > RKV_ADMIN_COMMAND_BYTES_MAX ||
        (words.size && memchr(words.data, 0, words.size))) {
        status = rkv_fail(&call->request.error, RKV_INVALID, "a command is text of up to %d bytes",
                          RKV_ADMIN_COMMAND_BYTES_MAX);
    } else {
        rkv_copy(order->order.command, words);
        order->order.may_change = call->connection->access == RKV_ACCESS_WRITE;
        order->order.etcd_fault = rkv_member_etcd_fault(member);
        order->order.done = end_order;
        order->call = call;
        call->task.run = answer_order;
        status = rkv_admin_start(rkv_member_admin(member), &order->order, &call->request.error);
    }
    if (status != RKV_OK)
        rkv_call_fail(call, status);
    return RKV_OK;
}
