/* Requests about the server or the cluster as a whole. */
#include <stdlib.h>

#include "common/base/clock.h"
#include "common/base/text.h"
#include "server/cluster/member.h"
#include "server/engine/hot_share.h"
#include "server/frontend/native/handlers.h"
#include "server/frontend/route.h"
#include "server/frontend/stats.h"
#include "server/net/rdma/listener.h"

/* Returns the length of the text, which is 0 for a server with no map. */
static size_t write_map(const struct rkv_service *service, char text[RKV_MAP_TEXT_BYTES],
                        uint32_t *epoch, uint16_t *shard)
{
    const struct rkv_membership *cluster = rkv_route_lock_map(service);
    size_t bytes = cluster ? rkv_map_format(&cluster->map, text, RKV_MAP_TEXT_BYTES) : 0;
    *epoch = cluster ? cluster->map.epoch : 0;
    *shard = cluster ? (uint16_t)cluster->self : service->member ? RKV_NO_SHARD : 0;
    rkv_route_unlock_map(service);
    return bytes;
}

enum rkv_status rkv_handle_map(struct rkv_call *call, const struct rkv_frame *frame)
{
    (void)frame;
    call->connection->fenced = false;
    if (!(call->memory = calloc(1, RKV_MAP_TEXT_BYTES)))
        return rkv_fail_no_memory(&call->request.error);
    size_t bytes =
        write_map(call->context->service, call->memory, &call->reply.epoch, &call->reply.slot);
    rkv_call_reply(call, (struct rkv_bytes){call->memory, bytes});
    return RKV_OK;
}

enum rkv_status rkv_handle_hello(struct rkv_call *call, const struct rkv_frame *frame)
{
    struct rkv_native_connection *connection = call->connection;
    const struct rkv_service *service = connection->base.service;
    struct rkv_engine *engine = service->engine;
    const struct rkv_arena *arena = rkv_engine_arena(engine);
    struct rkv_hello hello; /* admission.c has checked its magic and versions */
    if (frame->data.size < offsetof(struct rkv_hello, namespace_name))
        return rkv_fail(&call->request.error, RKV_PROTOCOL, "the greeting is cut short");
    memcpy(&hello, frame->data.data, offsetof(struct rkv_hello, namespace_name));

    struct rkv_bytes path = {service->socket_path, strlen(service->socket_path)};
    struct rkv_bytes tokens = {connection->peer->tokens, 0};
    if (connection->peer->via == RKV_VIA_RDMA)
        tokens.size = arena->geometry.slice_count * sizeof(struct rkv_token);
    struct rkv_welcome welcome = {
        .magic = RKV_PROTOCOL_MAGIC,
        .version = RKV_PROTOCOL_VERSION,
        .welcome_bytes = sizeof welcome,
        .boot_id = service->boot_id,
        .clock_ms = rkv_server_ms(),
        .value_bytes_max = rkv_engine_value_bytes_max(engine),
        .geometry = arena->geometry,
        .socket_path_bytes = (uint16_t)path.size,
        .depth = (uint8_t)rkv_engine_depth(engine),
        .wants_use = rkv_engine_wants_use(engine),
        .serves_rdma = (uint8_t)rkv_rdma_listener_service(service->rdma),
        .leased = service->member != NULL,
        .naming = (uint8_t)connection->binding.naming,
        .namespace_id = connection->binding.id,
        .naming_word = *rkv_arena_naming_word(arena, rkv_namespace_number(connection->binding.id)),
    };
    char map_text[RKV_MAP_TEXT_BYTES];
    struct rkv_bytes map = {map_text, write_map(service, map_text, &welcome.epoch, &welcome.shard)};
    welcome.map_bytes = (uint16_t)map.size;
    size_t bytes = sizeof welcome + path.size + map.size + tokens.size;
    if (!(call->memory = calloc(1, bytes)))
        return rkv_fail_no_memory(&call->request.error);
    uint8_t *out = call->memory;
    if (connection->peer->share)
        connection->awaits_rings = connection->peer->share(
            connection->peer, arena->fds, arena->fd_count, hello.features & RKV_FEATURE_RINGS);
    welcome.features |= connection->awaits_rings ? RKV_FEATURE_RINGS : 0;
    welcome.features |= hello.features & RKV_FEATURE_WATCH;
    memcpy(out, &welcome, sizeof welcome);
    rkv_copy(out + sizeof welcome, path);
    rkv_copy(out + sizeof welcome + path.size, map);
    rkv_copy(out + sizeof welcome + path.size + map.size, tokens);
    connection->greeted = true;
    rkv_call_reply(call, (struct rkv_bytes){out, bytes});
    return RKV_OK;
}

/* For a follower, in one frame. */
static struct rkv_bytes list_hot_keys(struct rkv_call *call)
{
    struct rkv_native_connection *connection = call->connection;
    struct rkv_hot_list list = {0};
    rkv_hot_share_list(
        call->context->engine, &connection->hot_position,
        rkv_min(RKV_HOT_SHARE_BYTES_MAX, connection->link->frame_bytes_max - sizeof call->reply),
        &list);
    call->memory = list.data;
    return (struct rkv_bytes){list.data, list.bytes};
}

static void grant_replica_lease(struct rkv_member *member, struct rkv_frame_header *reply)
{
    struct rkv_replica_lease lease = rkv_member_grant_replica_lease(member);
    reply->lease_ms = lease.ms;
    reply->epoch = lease.epoch;
    reply->slot = (uint16_t)lease.shard;
}

enum rkv_status rkv_handle_ping(struct rkv_call *call, const struct rkv_frame *frame)
{
    const struct rkv_service *service = call->context->service;
    struct rkv_error *why = &call->request.error;
    if (frame->header.flags & RKV_FRAME_IF_READY && rkv_service_check_ready(service, why) != RKV_OK)
        return rkv_fail_within(why, RKV_UNAVAILABLE, "the server is not ready");
    struct rkv_member *member = service->member;
    struct rkv_bytes hot_keys = {0};
    if (call->connection->sender) {
        hot_keys = list_hot_keys(call);
        call->reply.version = rkv_now_ns(); /* for the follower's promise */
    } else if (member && frame->header.flags & RKV_FRAME_FROM_REPLICA) {
        grant_replica_lease(member, &call->reply);
    } else if (member) {
        call->reply.lease_ms = rkv_member_grant_lease_ms(member, &call->reply.epoch);
    }
    call->reply.number = (int64_t)rkv_server_ms();
    rkv_call_reply(call, hot_keys);
    return RKV_OK;
}

enum rkv_status rkv_handle_stats(struct rkv_call *call, const struct rkv_frame *frame)
{
    (void)frame;
    if (!(call->memory = calloc(1, RKV_STATS_BYTES_MAX)))
        return rkv_fail_no_memory(&call->request.error);
    size_t bytes = rkv_stats_write(call->context->service, call->memory);
    rkv_call_reply(call, (struct rkv_bytes){call->memory, bytes});
    return RKV_OK;
}

enum rkv_status rkv_handle_backup(struct rkv_call *call, const struct rkv_frame *frame)
{
    (void)frame;
    struct rkv_disk *disk = call->context->service->disk;
    char path[RKV_PATH_BYTES];
    /* Backups that begin under one map hold each slot once. */
    if (rkv_call_check_epoch(call) != RKV_OK)
        return RKV_WRONG_SHARD;
    if (!disk)
        return rkv_fail(&call->request.error, RKV_UNSUPPORTED,
                        "a server with --durability none has no files to back up; use kvctl dump");
    if (!(call->memory = calloc(1, RKV_PATH_BYTES)))
        return rkv_fail_no_memory(&call->request.error);
    enum rkv_status status = rkv_disk_backup(disk, path, &call->request.error);
    if (status != RKV_OK)
        return status;
    /* As in the stats. A cluster's client gives each shard's path a line. */
    size_t bytes = rkv_escape(call->memory, RKV_PATH_BYTES, (struct rkv_bytes){path, strlen(path)});
    rkv_call_reply(call, (struct rkv_bytes){call->memory, bytes});
    return RKV_OK;
}

/* ---- A command of `kvctl cluster`, which runs on a thread of its own */

struct cluster_command {
    struct rkv_admin_request request;
    struct rkv_call *call;
};

static void answer_command(struct rkv_task *task)
{
    struct rkv_call *call = RKV_CONTAINER(task, struct rkv_call, task);
    const struct rkv_admin_request *request = &((struct cluster_command *)call->memory)->request;
    struct rkv_bytes text = {request->answer,
                             request->status == RKV_OK ? strlen(request->answer) : 0};
    call->more_memory = request->answer;
    rkv_call_reply_late(call, request->status, text, &request->error);
}

static void end_command(struct rkv_admin_request *request)
{
    struct rkv_call *call = RKV_CONTAINER(request, struct cluster_command, request)->call;
    rkv_worker_post(call->context->worker, &call->task);
}

enum rkv_status rkv_handle_cluster(struct rkv_call *call, const struct rkv_frame *frame)
{
    struct rkv_member *member = call->context->service->member;
    struct rkv_error *error = &call->request.error;
    struct rkv_bytes words = frame->data;
    if (!member)
        return rkv_fail(error, RKV_UNSUPPORTED, RKV_NO_ETCD);
    if (words.size > RKV_ADMIN_COMMAND_BYTES_MAX ||
        (words.size && memchr(words.data, 0, words.size)))
        return rkv_fail(error, RKV_INVALID, "a command is text of up to %d bytes",
                        RKV_ADMIN_COMMAND_BYTES_MAX);
    struct cluster_command *command = call->memory = calloc(1, sizeof *command);
    if (!command)
        return rkv_fail_no_memory(error);
    rkv_copy(command->request.command, words);
    command->request.may_change = call->connection->access == RKV_ACCESS_WRITE;
    command->request.etcd_fault = rkv_member_etcd_fault(member);
    command->request.done = end_command;
    command->call = call;
    call->task.run = answer_command;
    return rkv_admin_start(rkv_member_admin(member), &command->request, error);
}
