/* Refusing what belongs to another shard, and telling the client where to look. */
#include "server/cluster/member.h"
#include "server/frontend/native/internal.h"

static bool is_write(unsigned type)
{
    return (type >= RKV_FRAME_PUT && type <= RKV_FRAME_EXPIRE) || type == RKV_FRAME_FLUSH;
}

static uint32_t epoch_of(struct rkv_member *member)
{
    uint32_t epoch;
    rkv_member_lease_ms(member, &epoch);
    return epoch;
}

static enum rkv_status check_member(struct rkv_call *call, const struct rkv_frame *frame,
                                    struct rkv_member *member, struct rkv_error *error)
{
    unsigned type = frame->header.type;
    if (type == RKV_FRAME_SCAN || type == RKV_FRAME_FLUSH)
        call->epoch = frame->header.epoch;
    /* Backups that begin under one map hold each slot once. */
    if (type == RKV_FRAME_BACKUP && frame->header.epoch && frame->header.epoch != epoch_of(member))
        return rkv_fail(error, RKV_WRONG_SHARD, "the client's map of slots is not this server's");
    if (is_write(type) && call->connection->fenced)
        return rkv_fail(error, RKV_UNAVAILABLE,
                        "an earlier write was refused, and the map has not been asked for since");
    /* The store checks every request. This only spares a long value its upload. */
    if (type != RKV_FRAME_PUT || frame->header.size == frame->data.size)
        return RKV_OK;
    enum rkv_status status = rkv_authority_check(rkv_member_authority(member), frame->key, error);
    if (status == RKV_WRONG_SHARD)
        call->reply.slot = (uint16_t)rkv_slot_of(frame->key);
    return status;
}

enum rkv_status rkv_check_owner(struct rkv_call *call, const struct rkv_frame *frame,
                                struct rkv_error *error)
{
    const struct rkv_service_options *options = &call->connection->desk->service->options;
    const struct rkv_membership *cluster = options->cluster;
    if (options->member)
        return check_member(call, frame, options->member, error);
    if (!cluster || !frame->key.size)
        return RKV_OK;
    unsigned slot = rkv_slot_of(frame->key), owner = cluster->map.owners[slot];
    if (owner == cluster->self)
        return RKV_OK;
    call->reply.slot = (uint16_t)slot;
    return rkv_fail(error, RKV_WRONG_SHARD, "slot %u belongs to %s", slot,
                    cluster->map.shards[owner].name);
}

bool rkv_call_fail_if_outdated(struct rkv_call *call)
{
    if (!call->epoch || call->epoch == epoch_of(call->connection->desk->service->options.member))
        return false;
    rkv_call_fail(call, rkv_fail(&call->request.error, RKV_WRONG_SHARD,
                                 "the client's map of slots is not this server's"));
    return true;
}

bool rkv_call_awaits_new_owner(const struct rkv_call *call)
{
    const struct rkv_member *member = call->connection->desk->service->options.member;
    return member && is_write(call->reply.type) && call->request.key.size > 0 &&
           rkv_authority_check_write(rkv_member_authority(member), call->request.key, NULL) !=
               RKV_OK;
}

void rkv_call_redirect(struct rkv_call *call)
{
    struct rkv_member *member = call->connection->desk->service->options.member;
    if (!member)
        return;
    call->reply.epoch = epoch_of(member);
    if (call->reply.status == RKV_WRONG_SHARD && call->has_request && call->request.key.size)
        call->reply.slot = (uint16_t)rkv_slot_of(call->request.key);
    call->connection->fenced |= is_write(call->reply.type);
}
