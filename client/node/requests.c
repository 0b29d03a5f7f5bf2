#include "client/node/requests.h"

#include <inttypes.h>

#include "client/node/copy.h"
#include "client/node/staging.h"
#include "common/base/text.h"

#define HEADER_BYTES sizeof(struct rkv_frame_header)
#define PING_INTERVAL_NS (100 * RKV_NS_PER_MS)

/* One round of appending. */
struct sending {
    struct rkv_node *node;
    struct rkv_requests *requests;
    struct rkv_link *link;
    uint64_t now_ns;
    size_t bytes;
    bool blocked; /* by the link */
};

/* Returns where the data goes, or NULL if the link has no room. */
static uint8_t *append(struct sending *sending, struct rkv_frame_header header,
                       struct rkv_bytes key, size_t data_bytes)
{
    size_t bytes = HEADER_BYTES + key.size + data_bytes;
    void *out = sending->link->ops->append(sending->link, bytes);
    if (!out) {
        sending->blocked = true;
        return NULL;
    }
    sending->bytes += bytes;
    return rkv_frame_begin(out, header, key, data_bytes);
}

/* The same for a request's first frame, which takes a slot. One must be free. */
static uint8_t *begin_request(struct sending *sending, struct rkv_client_task *task,
                              struct rkv_frame_header header, size_t data_bytes)
{
    struct rkv_requests *requests = sending->requests;
    uint32_t spare = requests->used - requests->taken;
    uint32_t index = spare ? requests->free_slots[spare - 1] : requests->used;
    requests->sequence = requests->sequence % (UINT32_MAX / RKV_REQUEST_SLOTS) + 1;
    header.id = requests->sequence * RKV_REQUEST_SLOTS + index;
    uint8_t *data =
        append(sending, header, task ? task->op->key : (struct rkv_bytes){0}, data_bytes);
    if (!data)
        return NULL;
    requests->used += !spare;
    requests->taken++;
    requests->out[header.type]++;
    requests->slots[index] = (struct rkv_slot){
        .id = header.id, .type = header.type, .task = task, .sent_ns = sending->now_ns};
    if (task) {
        task->slot = &requests->slots[index];
        sending->node->stats.requests++;
        sending->node->stats.round_trips++;
    }
    return data;
}

uint64_t rkv_request_read_bytes(const struct rkv_client_task *task)
{
    if (task->op->kind != RKV_OP_GET)
        return 0;
    return rkv_op_room(task->op, rkv_op_bytes(task->op, RKV_VALUE_BYTES_MAX));
}

static uint16_t replica_flag(const struct rkv_node *node)
{
    return node->failover.is_replica ? RKV_FRAME_FROM_REPLICA : 0;
}

static bool refuse_watch(struct rkv_node *node, struct rkv_client_task *task)
{
    struct rkv_error why;
    rkv_fail(&why, RKV_UNSUPPORTED, "%s cannot be watched; upgrade the server", node->url.text);
    rkv_task_end(task, RKV_UNSUPPORTED, &why);
    node->moved = true;
    return true;
}

static bool send_read(struct sending *sending, struct rkv_client_task *task)
{
    const struct rkv_op *op = task->op;
    struct rkv_frame_header header = {.type = task->probing ? RKV_FRAME_GET : (uint8_t)task->type};
    struct rkv_bytes body = {0};
    if (task->type == RKV_FRAME_GET) {
        header.flags = op->kind == RKV_OP_GET
                           ? op->flags & (RKV_IF_CHANGED | RKV_HASH | RKV_ANY_TYPE)
                           : RKV_ANY_TYPE;
        header.flags |= replica_flag(sending->node);
        header.version = op->flags & RKV_IF_CHANGED ? op->version : 0;
        header.size = rkv_request_read_bytes(task);
        header.number = (int64_t)rkv_op_offset(op, RKV_VALUE_BYTES_MAX);
    } else if (task->type == RKV_FRAME_SCAN) {
        header.flags = (uint16_t)op->flags;
        header.epoch = task->epoch;
        header.number = op->delta;
        body = op->value;
    } else if (task->type == RKV_FRAME_WATCH || task->type == RKV_FRAME_DELETE_PREFIX ||
               task->type == RKV_FRAME_NAMESPACES) {
        if (task->type == RKV_FRAME_WATCH &&
            !(sending->node->session.welcome.features & RKV_FEATURE_WATCH))
            return refuse_watch(sending->node, task);
        header.epoch = task->epoch;
        header.flags = (uint16_t)op->flags;
        header.version = op->version;
        header.size = op->length;
        body = op->value;
    } else if (task->type == RKV_FRAME_PING) {
        header.flags = RKV_FRAME_IF_READY;
    } else if (task->probing) {
        header.flags = RKV_FRAME_PROBE;
    }
    uint8_t *data = begin_request(sending, task, header, body.size);
    if (!data)
        return false;
    rkv_copy(data, body);
    rkv_list_remove(&task->link);
    return true;
}

/* Copies the upload's next bytes, and ends it if they are its last. */
static void fill_piece(struct rkv_node *node, uint8_t *out, size_t bytes)
{
    struct rkv_requests *requests = &node->requests;
    struct rkv_client_task *task = requests->upload;
    const struct rkv_bytes *pieces = rkv_op_pieces(task->op);
    requests->upload_left -= bytes;
    while (bytes > 0) {
        struct rkv_bytes piece = pieces[requests->upload_piece];
        size_t part = rkv_min(bytes, piece.size - requests->upload_piece_done);
        if (part >= RKV_COPY_LONG_BYTES && node->remote)
            rkv_copy_long(out, (const uint8_t *)piece.data + requests->upload_piece_done, part);
        else if (part > 0)
            memcpy(out, (const uint8_t *)piece.data + requests->upload_piece_done, part);
        out += part;
        bytes -= part;
        requests->upload_piece_done += part;
        if (requests->upload_piece_done == piece.size) {
            requests->upload_piece++;
            requests->upload_piece_done = 0;
        }
    }
    if (requests->upload_left == 0) {
        rkv_list_remove(&task->order);
        requests->upload = NULL;
        requests->upload_id = 0;
    }
}

static bool send_piece(struct sending *sending)
{
    struct rkv_requests *requests = sending->requests;
    struct rkv_frame_header header = {.type = RKV_FRAME_PIECE, .id = requests->upload_id};
    size_t bytes = 0;
    if (requests->upload) {
        bytes = rkv_min(requests->upload_left, sending->link->frame_bytes_max - HEADER_BYTES);
        header.flags = bytes < requests->upload_left ? RKV_FRAME_MORE : 0;
    } else {
        header.flags = RKV_FRAME_ABORT;
    }
    uint8_t *data = append(sending, header, (struct rkv_bytes){0}, bytes);
    if (!data)
        return false;
    requests->heard |= bytes > 0;
    if (requests->upload)
        fill_piece(sending->node, data, bytes);
    else
        requests->upload_id = 0;
    return true;
}

static void refuse_long_value(struct rkv_client_task *task, const struct rkv_welcome *welcome)
{
    /* The index and the chunks' headers take a little of the arena. */
    uint64_t enough_mib = 16;
    while (enough_mib * RKV_MIB < task->value_bytes + task->value_bytes / 16 + 4 * RKV_MIB ||
           enough_mib * RKV_MIB <= welcome->geometry.arena_bytes)
        enough_mib *= 2;
    struct rkv_error why;
    rkv_fail(&why, RKV_TOO_LARGE,
             "the value has %u bytes, and a server whose --memory is %s can hold at most %" PRIu64
             "; start kvserver with more, such as --memory %" PRIu64 "M",
             task->value_bytes, rkv_size_text(welcome->geometry.arena_bytes).text,
             welcome->value_bytes_max, enough_mib);
    rkv_task_end(task, RKV_TOO_LARGE, &why);
}

static bool send_staged_put(struct sending *sending, struct rkv_client_task *task,
                            struct rkv_frame_header header)
{
    uint32_t id;
    header.flags |= RKV_FRAME_STAGED;
    uint8_t *data = rkv_staging_is_whole(sending->node)
                        ? begin_request(sending, task, header, sizeof id)
                        : NULL;
    if (!data)
        return false;
    id = rkv_staging_claim(sending->node);
    memcpy(data, &id, sizeof id);
    rkv_list_remove(&task->order);
    return true;
}

static bool send_write(struct sending *sending, struct rkv_client_task *task)
{
    struct rkv_requests *requests = sending->requests;
    const struct rkv_op *op = task->op;
    const struct rkv_welcome *welcome = &sending->node->session.welcome;
    if (task->value_bytes > welcome->value_bytes_max) {
        refuse_long_value(task, welcome);
        sending->node->moved = true;
        return true;
    }
    struct rkv_frame_header header = {
        .type = (uint8_t)task->type,
        .flags = (uint16_t)op->flags,
        .epoch = task->type == RKV_FRAME_FLUSH || task->type == RKV_FRAME_BACKUP ? task->epoch : 0,
        .version = op->flags & RKV_IF_VERSION ? op->version : 0,
        .size = task->type == RKV_FRAME_ADD ? op->ttl_ms : task->value_bytes,
    };
    if (task->type == RKV_FRAME_ADD)
        header.number = op->delta;
    else if (task->type == RKV_FRAME_PUT || task->type == RKV_FRAME_EXPIRE ||
             task->type == RKV_FRAME_PIN)
        header.number = (int64_t)op->ttl_ms;
    if (task->way > RKV_PUT_IN_PIECES && sending->node->staging)
        return send_staged_put(sending, task, header);
    size_t bytes =
        rkv_min(task->value_bytes, sending->link->frame_bytes_max - HEADER_BYTES - op->key.size);
    if (bytes < task->value_bytes)
        header.flags |= RKV_FRAME_MORE;
    uint8_t *data = begin_request(sending, task, header, bytes);
    if (!data)
        return false;
    requests->upload_id = task->slot->id;
    requests->upload = task;
    requests->upload_left = task->value_bytes;
    requests->upload_piece = requests->upload_piece_done = 0;
    fill_piece(sending->node, data, bytes);
    return true;
}

static bool send_ping(struct sending *sending)
{
    struct rkv_requests *requests = sending->requests;
    if (sending->now_ns >= requests->pinged_ns + PING_INTERVAL_NS) {
        struct rkv_frame_header header = {.type = RKV_FRAME_PING,
                                          .flags = replica_flag(sending->node)};
        if (!begin_request(sending, NULL, header, 0))
            return false;
        requests->pinged_ns = sending->now_ns;
    }
    requests->wants_ping = false;
    return true;
}

/* It lets the server take writes again, so it may not follow one that might yet be refused. */
static bool map_is_due(const struct rkv_node *node)
{
    return node->failover.wants_map && node->requests.out[RKV_FRAME_MAP] == 0 &&
           rkv_requests_writes_out(&node->requests) == 0;
}

static bool send_map(struct sending *sending)
{
    if (!begin_request(sending, NULL, (struct rkv_frame_header){.type = RKV_FRAME_MAP}, 0))
        return false;
    sending->node->failover.wants_map = false;
    return true;
}

static bool holds_writes(const struct rkv_node_failover *failover)
{
    return failover->needs_ping || failover->paused || failover->stale || failover->wants_map;
}

static bool send_cancel(struct sending *sending)
{
    struct rkv_slot *slot = sending->requests->slots;
    while (slot->interest != RKV_SLOT_TO_CANCEL)
        slot++;
    if (!append(sending, (struct rkv_frame_header){.type = RKV_FRAME_CANCEL, .id = slot->id},
                (struct rkv_bytes){0}, 0))
        return false;
    slot->interest = RKV_SLOT_CANCELLED;
    sending->requests->to_cancel--;
    return true;
}

static bool send_stage(struct sending *sending, const struct rkv_frame *frame)
{
    uint8_t *data = append(sending, frame->header, frame->key, frame->data.size);
    if (!data)
        return false;
    rkv_copy(data, frame->data);
    rkv_staging_frame_sent(sending->node);
    return true;
}

/* False once nothing more can go. Only other writes wait for the pieces of a long one. */
static bool send_next(struct sending *sending)
{
    struct rkv_node *node = sending->node;
    struct rkv_requests *requests = sending->requests;
    if (requests->upload_id && !requests->upload)
        return send_piece(sending);
    if (requests->to_cancel)
        return send_cancel(sending);
    bool may_begin = requests->taken < RKV_REQUEST_SLOTS && !requests->draining;
    if (may_begin && !requests->upload_id && map_is_due(node))
        return send_map(sending);
    if (may_begin && requests->wants_ping)
        return send_ping(sending);
    if (may_begin && !rkv_list_empty(&node->asks))
        return send_read(sending, RKV_CONTAINER(node->asks.next, struct rkv_client_task, link));
    if (requests->upload_id)
        return send_piece(sending);

    struct rkv_client_task *task =
        may_begin && !rkv_list_empty(&node->writes) && !holds_writes(&node->failover)
            ? RKV_CONTAINER(node->writes.next, struct rkv_client_task, order)
            : NULL;
    struct rkv_frame stage;
    if ((node->staging || (task && task->value_bytes > RKV_INLINE_BYTES_MAX)) &&
        rkv_staging_next_frame(node, task, sending->now_ns, &stage))
        return send_stage(sending, &stage);
    return task && !task->probing && send_write(sending, task);
}

enum rkv_status rkv_requests_send(struct rkv_node *node, uint64_t now_ns, struct rkv_error *error)
{
    struct rkv_link *link = node->session.transport->link;
    struct sending sending = {node, &node->requests, link, now_ns, 0, false};
    /* Ahead of a request, the report costs no system call. It also informs the eviction that a
     * write may cause, and the stats that this client may be asking for. */
    if (rkv_use_pending(&node->use) && !node->requests.upload_id &&
        ((node->task_count ? rkv_use_due_under_way : rkv_use_due_at_rest)(&node->use, now_ns) ||
         !rkv_list_empty(&node->writes) || !rkv_list_empty(&node->asks)))
        node->unconfirmed_use |= rkv_use_report(&node->use, link, now_ns);

    /* It is safe to sleep only if the link was still full after the last flush. */
    for (bool flushed = false;; flushed = true) {
        size_t before = sending.bytes;
        sending.blocked = false;
        while (sending.bytes < RKV_STEP_BYTES && send_next(&sending))
            continue;
        if (flushed && sending.bytes == before)
            break;
        enum rkv_status status = link->ops->flush(link, error);
        if (status != RKV_OK)
            return status;
        if (!sending.blocked)
            break;
    }
    node->moved |= sending.bytes > 0;
    node->unfinished |= sending.bytes >= RKV_STEP_BYTES;
    return RKV_OK;
}

bool rkv_requests_forget(struct rkv_requests *requests, struct rkv_client_task *task)
{
    if (!task->slot)
        return false;
    task->slot->task = NULL;
    task->slot = NULL;
    if (requests->upload != task)
        return rkv_task_writes(task) && !task->probing;
    requests->upload = NULL;
    return false;
}
