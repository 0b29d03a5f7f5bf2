/* Nothing in a reply is believed until it has been checked against its request. */
#include "client/node/replies.h"

#include <stdlib.h>

#include "client/node/failover.h"
#include "client/node/requests.h"
#include "client/node/staging.h"

#define TEXT_BYTES_MAX RKV_MIB

static enum rkv_status broken(struct rkv_error *error, const struct rkv_frame *frame,
                              const char *how)
{
    return rkv_fail(error, RKV_PROTOCOL, "the server's frame of type %u and id %u %s",
                    frame->header.type, frame->header.id, how);
}

static void end_task(struct rkv_requests *requests, struct rkv_slot *slot, enum rkv_status status,
                     const struct rkv_error *why)
{
    struct rkv_client_task *task = slot->task;
    if (!task)
        return;
    rkv_requests_forget(requests, task);
    rkv_task_end_read(task, status, why);
}

static void free_slot(struct rkv_requests *requests, struct rkv_slot *slot)
{
    slot->id = 0;
    requests->to_cancel -= slot->interest == RKV_SLOT_TO_CANCEL;
    slot->interest = RKV_SLOT_WANTED;
    requests->free_slots[requests->used - requests->taken] = (uint16_t)(slot - requests->slots);
    requests->taken--;
    requests->out[slot->type]--;
}

static enum rkv_status begin_map(struct rkv_requests *requests, const struct rkv_frame *frame,
                                 struct rkv_error *error)
{
    if (frame->header.status != RKV_OK || frame->header.size >= RKV_MAP_TEXT_BYTES)
        return broken(error, frame, "is no map");
    requests->map_header = frame->header;
    requests->map_text = malloc(frame->header.size + 1);
    return requests->map_text
               ? RKV_OK
               : rkv_fail(error, RKV_NO_RESOURCES, "no memory for the cluster's map");
}

static enum rkv_status end_map(struct rkv_node *node, struct rkv_error *error)
{
    struct rkv_requests *requests = &node->requests;
    const struct rkv_frame_header *header = &requests->map_header;
    enum rkv_status status =
        rkv_session_read_map(&node->session, (struct rkv_bytes){requests->map_text, header->size},
                             header->epoch, header->slot, error);
    free(requests->map_text);
    requests->map_text = NULL;
    node->failover.has_map = node->failover.unsorted = true;
    return status;
}

static enum rkv_status take_data(struct rkv_node *node, struct rkv_slot *slot,
                                 const struct rkv_frame *frame, uint64_t done, uint64_t bytes,
                                 struct rkv_error *error)
{
    struct rkv_requests *requests = &node->requests;
    bool more = frame->header.flags & RKV_FRAME_MORE;
    bool is_map = slot->type == RKV_FRAME_MAP;
    if (more && frame->data.size == 0)
        return broken(error, frame, "is an empty piece");
    if (frame->data.size > bytes - done ||
        ((slot->task || is_map) && !more && frame->data.size < bytes - done))
        return broken(error, frame, "has not the length that its reply must have");
    if (slot->task && frame->data.size > 0)
        rkv_sink_write(&slot->task->sink, done, frame->data);
    if (is_map)
        rkv_copy(requests->map_text + done, frame->data);
    if (more) {
        slot->in_pieces = true;
        slot->bytes_done = (uint32_t)(done + frame->data.size);
        slot->bytes = (uint32_t)bytes;
        if (!slot->task && slot->type == RKV_FRAME_GET && slot->interest == RKV_SLOT_WANTED) {
            slot->interest = RKV_SLOT_TO_CANCEL;
            requests->to_cancel++;
        }
        return RKV_OK;
    }
    end_task(requests, slot, RKV_OK, NULL);
    free_slot(requests, slot);
    return is_map ? end_map(node, error) : RKV_OK;
}

/* Whether the request could end so, short of failing. */
static bool outcome_fits(const struct rkv_client_task *task, enum rkv_frame_type type,
                         enum rkv_status status)
{
    bool changes_key =
        type == RKV_FRAME_PUT || type == RKV_FRAME_DELETE || type == RKV_FRAME_EXPIRE;
    if (status == RKV_NOT_FOUND)
        return changes_key || type == RKV_FRAME_GET || type == RKV_FRAME_PIN;
    if (status == RKV_CONDITION_FAILED)
        return changes_key && task->op->flags & (RKV_IF_ABSENT | RKV_IF_PRESENT | RKV_IF_VERSION);
    if (status == RKV_UNCHANGED)
        return type == RKV_FRAME_GET && task->op->flags & RKV_IF_CHANGED;
    return true;
}

/* Fills in the task's result, and says how much data the reply has in all. */
static enum rkv_status read_header(const struct rkv_slot *slot, const struct rkv_frame *frame,
                                   uint64_t *data_bytes, struct rkv_error *error)
{
    const struct rkv_frame_header *header = &frame->header;
    const struct rkv_client_task *task = slot->task;
    struct rkv_result result = {.version = header->version};
    *data_bytes = 0;
    if (!outcome_fits(task, slot->type, header->status))
        return broken(error, frame, "has a status that its request cannot have");
    if (slot->type == RKV_FRAME_GET && header->status != RKV_NOT_FOUND) {
        if (header->size > RKV_VALUE_BYTES_MAX || header->number < 0 || header->version == 0)
            return broken(error, frame, "has an impossible size, TTL or version");
        result.type = header->flags & RKV_HASH ? RKV_TYPE_HASH : RKV_TYPE_STRING;
        if (!rkv_op_takes(task->op, result.type))
            return broken(error, frame, "has a value of the wrong type");
        result.value_size = header->size;
        result.ttl_ms = (uint64_t)header->number;
        if (header->status == RKV_OK)
            *data_bytes =
                rkv_min(rkv_request_read_bytes(task), rkv_op_bytes(task->op, header->size));
    } else if (slot->type == RKV_FRAME_DELETE_PREFIX) {
        if (header->version > 1 || header->number < 0)
            return broken(error, frame, "has an impossible state or count");
        result.counter = header->number;
    } else if (slot->type == RKV_FRAME_ADD) {
        result.counter = header->number;
    } else if (slot->type == RKV_FRAME_WATCH) {
        if (header->size > RKV_WATCH_PAGE_BYTES_MAX)
            return broken(error, frame, "claims too many bytes");
        *data_bytes = header->size;
    } else if (slot->type == RKV_FRAME_SCAN || slot->type == RKV_FRAME_STATS ||
               slot->type == RKV_FRAME_BACKUP || rkv_request_is_admin(slot->type) ||
               slot->type == RKV_FRAME_NAMESPACES) {
        if (header->size >
            (slot->type == RKV_FRAME_SCAN ? RKV_SCAN_PAGE_BYTES_MAX : TEXT_BYTES_MAX))
            return broken(error, frame, "claims too many bytes");
        *data_bytes = header->size;
    }
    task->op->result = result;
    return RKV_OK;
}

static bool wants_bytes(const struct rkv_slot *slot)
{
    if (slot->type == RKV_FRAME_GET)
        return slot->task->op->kind == RKV_OP_GET;
    return slot->type == RKV_FRAME_SCAN || slot->type == RKV_FRAME_STATS ||
           slot->type == RKV_FRAME_BACKUP || rkv_request_is_admin(slot->type) ||
           slot->type == RKV_FRAME_WATCH || slot->type == RKV_FRAME_NAMESPACES;
}

/* Ends a call with the failure that a reply, or its last piece, carries. */
static enum rkv_status take_failure(struct rkv_node *node, struct rkv_slot *slot,
                                    const struct rkv_frame *frame, struct rkv_error *error)
{
    struct rkv_error why;
    enum rkv_status status = rkv_frame_failure(frame, &why);
    if (status != frame->header.status)
        return rkv_fail(error, RKV_PROTOCOL, "%s", why.text);
    if (node->fails_fast || (node->failover.on && !rkv_request_is_admin(slot->type)))
        rkv_fail_within(&why, status, "%s", node->url.text); /* one of several */
    /* A request whose reply has begun was not refused, so it is not sent again. */
    if (slot->in_pieces || !node->failover.on ||
        !rkv_failover_take_refusal(node, slot, status, &why))
        end_task(&node->requests, slot, status, &why);
    free_slot(&node->requests, slot);
    return RKV_OK;
}

static enum rkv_status take_reply(struct rkv_node *node, struct rkv_slot *slot,
                                  const struct rkv_frame *frame, struct rkv_error *error)
{
    struct rkv_requests *requests = &node->requests;
    const struct rkv_frame_header *header = &frame->header;
    struct rkv_error why;
    if (header->flags & RKV_FRAME_MORE && header->status != RKV_OK)
        return broken(error, frame, "may not come in pieces");
    if (header->status == RKV_OK && header->id == requests->upload_id)
        return broken(error, frame, "accepts a value that was not yet sent");
    if (rkv_status_is_failure(header->status))
        return take_failure(node, slot, frame, error);
    if (slot->type == RKV_FRAME_PING) {
        if ((uint64_t)header->number > RKV_CLOCK_MS_MAX)
            return broken(error, frame, "has an impossible time");
        if (node->failover.on)
            rkv_failover_take_lease(node, header, slot->sent_ns);
        else
            rkv_clock_tighten(&node->session.clock,
                              (struct rkv_clock_bound){(uint64_t)header->number, slot->sent_ns});
    } else if (slot->type == RKV_FRAME_MAP) {
        enum rkv_status status = begin_map(requests, frame, error);
        return status == RKV_OK ? take_data(node, slot, frame, 0, header->size, error) : status;
    } else {
        node->failover.failing_since_ns = 0;
    }

    struct rkv_client_task *task = slot->task;
    uint64_t bytes = RKV_VALUE_BYTES_MAX; /* to be dropped, if nobody waits */
    if (task) {
        enum rkv_status status = read_header(slot, frame, &bytes, error);
        if (status != RKV_OK)
            return status;
    }
    if (header->status != RKV_OK) {
        end_task(requests, slot, header->status, NULL);
        free_slot(requests, slot);
        return RKV_OK;
    }
    if (task && wants_bytes(slot)) {
        enum rkv_status status =
            rkv_sink_open(&task->sink, task->op, header->size, &task->group->pool, &why);
        if (status != RKV_OK)
            end_task(requests, slot, status, &why);
    }
    return take_data(node, slot, frame, 0, bytes, error);
}

static enum rkv_status take_frame(struct rkv_node *node, const struct rkv_frame *frame,
                                  struct rkv_error *error)
{
    struct rkv_requests *requests = &node->requests;
    const struct rkv_frame_header *header = &frame->header;
    if (header->type == RKV_FRAME_GOODBYE) {
        requests->closed_cleanly =
            header->flags & RKV_FRAME_CLEAN && header->status == RKV_UNAVAILABLE;
        return rkv_fail_within(error, rkv_frame_failure(frame, error),
                               "the server closed the connection");
    }
    if (header->type == RKV_FRAME_STAGE)
        return rkv_staging_take_reply(node, frame, error);
    struct rkv_slot *slot = &requests->slots[header->id % RKV_REQUEST_SLOTS];
    if (header->id == 0 || header->id != slot->id)
        return broken(error, frame, "answers no request");
    if (header->type != (slot->in_pieces ? RKV_FRAME_PIECE : slot->type))
        return broken(error, frame, "is not the type that was due");
    if (!slot->in_pieces)
        return take_reply(node, slot, frame, error);
    bool ends = !(header->flags & (RKV_FRAME_MORE | RKV_FRAME_ABORT));
    if (rkv_status_is_failure(header->status) && ends && slot->type != RKV_FRAME_MAP)
        return take_failure(node, slot, frame, error);
    if (header->status != RKV_OK || header->flags & RKV_FRAME_ABORT)
        return broken(error, frame, "breaks off a reply");
    return take_data(node, slot, frame, slot->bytes_done, slot->bytes, error);
}

enum rkv_status rkv_replies_take(struct rkv_node *node, struct rkv_error *error)
{
    struct rkv_link *link = node->session.transport->link;
    for (size_t bytes = 0; bytes < RKV_STEP_BYTES;) {
        struct rkv_frame frame;
        enum rkv_status status = link->ops->peek(link, &frame, error);
        if (status == RKV_NOT_FOUND)
            return RKV_OK;
        if (status == RKV_OK)
            status = take_frame(node, &frame, error);
        if (status != RKV_OK)
            return status;
        link->ops->consume(link);
        bytes += frame.header.bytes;
        node->moved = true;
        node->proven = true;
        node->requests.heard = true;
    }
    node->unfinished = true;
    return RKV_OK;
}
