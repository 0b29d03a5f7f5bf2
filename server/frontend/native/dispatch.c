#include "server/frontend/native/dispatch.h"

#include "server/frontend/native/namespaces.h"
#include "server/frontend/native/order.h"
#include "server/frontend/native/stages.h"
#include "server/frontend/native/watch.h"
#include "server/frontend/route.h"
#include "server/shards/check.h"

#define CONDITIONS (RKV_IF_ABSENT | RKV_IF_PRESENT | RKV_IF_VERSION)
#define USES_PER_FRAME_MAX 16384

static struct rkv_request *begin(struct rkv_call *call, const struct rkv_frame *frame,
                                 enum rkv_request_kind kind)
{
    struct rkv_request *request = rkv_call_begin_request(call, kind, frame->key);
    request->flags =
        frame->header.flags & (CONDITIONS | RKV_IF_CHANGED | RKV_KEEP_TTL | RKV_FRAME_FROM_REPLICA);
    request->type = frame->header.flags & RKV_HASH ? RKV_TYPE_HASH : RKV_TYPE_STRING;
    request->version = frame->header.version;
    return request;
}

static struct rkv_byte_range range_of(const struct rkv_request *request, uint64_t value_bytes)
{
    const struct rkv_call *call = RKV_CONTAINER(request, const struct rkv_call, request);
    uint64_t end = rkv_min(call->end, value_bytes);
    return (struct rkv_byte_range){rkv_min(call->offset, end), end};
}

static enum rkv_status handle_get(struct rkv_call *call, const struct rkv_frame *frame)
{
    call->offset = rkv_min((uint64_t)frame->header.number, RKV_VALUE_BYTES_MAX);
    call->end = call->offset + rkv_min(frame->header.size, RKV_VALUE_BYTES_MAX);
    call->counts_as_read = !(frame->header.flags & RKV_FRAME_PROBE);
    begin(call, frame, RKV_REQUEST_GET)->wants_value = frame->header.size > 0;
    call->request.checks_type = !(frame->header.flags & (RKV_ANY_TYPE | RKV_FRAME_PROBE));
    call->request.range_of = range_of;
    rkv_call_start(call);
    return RKV_OK;
}

static uint64_t ttl_of(const struct rkv_frame_header *header)
{
    if (header->type == RKV_FRAME_PUT || header->type == RKV_FRAME_EXPIRE)
        return (uint64_t)header->number;
    return header->type == RKV_FRAME_ADD ? header->size : 0;
}

static enum rkv_status handle_put(struct rkv_call *call, const struct rkv_frame *frame)
{
    const struct rkv_frame_header *header = &frame->header;
    struct rkv_request *request = begin(call, frame, RKV_REQUEST_PUT);
    request->ttl_ms = ttl_of(header);
    if ((header->flags & RKV_FRAME_MORE) || header->size != frame->data.size ||
        header->size > RKV_INLINE_BYTES_MAX) {
        rkv_meter_note_wait(&call->timing, call->context->worker);
        rkv_upload_open(call->connection, call, frame);
        return RKV_OK;
    }
    request->value = frame->data;
    rkv_order_start(call);
    return RKV_OK;
}

/* It takes the pin, which is NULL if the value did not arrive. */
static enum rkv_status handle_staged_put(struct rkv_call *call, const struct rkv_frame *frame,
                                         struct rkv_pin *pin)
{
    struct rkv_request *request = begin(call, frame, RKV_REQUEST_PUT);
    if (!pin)
        return rkv_fail(&request->error, RKV_UNAVAILABLE,
                        "the put came too long after its value, and nothing was stored");
    request->ttl_ms = ttl_of(&frame->header);
    request->pin = pin;
    rkv_order_start(call);
    return RKV_OK;
}

static enum rkv_status handle_change(struct rkv_call *call, const struct rkv_frame *frame)
{
    static const enum rkv_request_kind kinds[] = {[RKV_FRAME_DELETE] = RKV_REQUEST_DELETE,
                                                  [RKV_FRAME_ADD] = RKV_REQUEST_ADD,
                                                  [RKV_FRAME_EXPIRE] = RKV_REQUEST_EXPIRE,
                                                  [RKV_FRAME_FLUSH] = RKV_REQUEST_FLUSH};
    struct rkv_request *request = begin(call, frame, kinds[frame->header.type]);
    request->ttl_ms = ttl_of(&frame->header);
    request->counter = frame->header.type == RKV_FRAME_ADD ? frame->header.number : 0;
    if (frame->header.type == RKV_FRAME_FLUSH)
        request->flushed_databases = 1U << rkv_database_at(call->connection->base.namespace_number);
    rkv_order_start(call);
    return RKV_OK;
}

static enum rkv_status handle_pin(struct rkv_call *call, const struct rkv_frame *frame)
{
    struct rkv_request *request = begin(call, frame, RKV_REQUEST_PIN);
    request->ttl_ms = (uint64_t)frame->header.number;
    if (request->ttl_ms > RKV_PIN_MS_MAX)
        return rkv_fail(&request->error, RKV_INVALID,
                        "a pin may last for 24 hours at most; pin the key again before then");
    rkv_order_start(call);
    return RKV_OK;
}

static enum rkv_status take_use(struct rkv_native_connection *connection, struct rkv_bytes data,
                                struct rkv_error *error)
{
    struct rkv_use use;
    if (data.size < sizeof use || data.size % 8 || data.size / 8 > USES_PER_FRAME_MAX)
        return rkv_fail(error, RKV_PROTOCOL, "a report of use has %zu bytes", data.size);
    struct rkv_worker_context *context = connection->base.context;
    memcpy(&use, data.data, sizeof use);
    if (use.hits > use.reads)
        return rkv_fail(error, RKV_PROTOCOL, "a report of use has more hits than reads");
    rkv_read_counts_add(&context->reads, &(struct rkv_read_counts){.hits = use.hits,
                                                                   .misses = use.reads - use.hits,
                                                                   .retries = use.retries});
    rkv_bump(&connection->base.own_reads.hits, use.hits);
    rkv_bump(&connection->base.own_reads.misses, use.reads - use.hits);
    for (size_t at = sizeof use; at < data.size; at += 8) {
        uint64_t hash;
        memcpy(&hash, (const uint8_t *)data.data + at, sizeof hash);
        rkv_engine_note_use(context->engine, hash);
    }
    return RKV_OK;
}

static const struct rule {
    const char *name;
    bool has_key, has_data;
    uint16_t flags;
    rkv_handler *handle;
} rules[] = {
    [RKV_FRAME_HELLO] = {"hello", false, true, 0, rkv_handle_hello},
    [RKV_FRAME_PING] = {"ping", false, false, RKV_FRAME_IF_READY | RKV_FRAME_FROM_REPLICA,
                        rkv_handle_ping},
    [RKV_FRAME_GET] = {"get", true, false,
                       RKV_IF_CHANGED | RKV_HASH | RKV_ANY_TYPE | RKV_FRAME_PROBE |
                           RKV_FRAME_FROM_REPLICA,
                       handle_get},
    [RKV_FRAME_PUT] = {"put", true, true,
                       CONDITIONS | RKV_KEEP_TTL | RKV_HASH | RKV_FRAME_MORE | RKV_FRAME_STAGED,
                       handle_put},
    [RKV_FRAME_DELETE] = {"delete", true, false, RKV_IF_VERSION, handle_change},
    [RKV_FRAME_ADD] = {"increment", true, false, 0, handle_change},
    [RKV_FRAME_EXPIRE] = {"expire", true, false, RKV_IF_VERSION, handle_change},
    [RKV_FRAME_PIECE] = {"piece", false, true, RKV_FRAME_MORE | RKV_FRAME_ABORT, NULL},
    [RKV_FRAME_SCAN] = {"scan", false, true, RKV_SCAN_ANY_ORDER | RKV_SCAN_KEYS_ONLY,
                        rkv_handle_scan},
    [RKV_FRAME_FLUSH] = {"flush", false, false, 0, handle_change},
    [RKV_FRAME_STATS] = {"stats", false, false, 0, rkv_handle_stats},
    [RKV_FRAME_BACKUP] = {"backup", false, false, 0, rkv_handle_backup},
    [RKV_FRAME_USE] = {"use", false, true, 0, NULL},
    [RKV_FRAME_MAP] = {"map", false, false, 0, rkv_handle_map},
    [RKV_FRAME_CLUSTER] = {"cluster", false, true, 0, rkv_handle_cluster},
    [RKV_FRAME_FOLLOW] = {"follow", false, true, 0, rkv_handle_follow},
    [RKV_FRAME_FETCH] = {"fetch", true, true, 0, rkv_handle_fetch},
    [RKV_FRAME_ACK] = {"ack", false, false, 0, NULL},
    [RKV_FRAME_STAGE] = {"stage", true, true, RKV_FRAME_ABORT, NULL},
    [RKV_FRAME_CANCEL] = {"cancel", false, false, 0, NULL},
    [RKV_FRAME_WATCH] = {"watch", false, true, 0, rkv_handle_watch},
    [RKV_FRAME_PIN] = {"pin", true, false, 0, handle_pin},
    [RKV_FRAME_DELETE_PREFIX] = {"delete_prefix", false, true, RKV_FRAME_EVERY_KEY,
                                 rkv_handle_delete_prefix},
    [RKV_FRAME_NAMESPACES] = {"namespaces", false, true, 0, rkv_handle_namespaces},
    [RKV_FRAME_CONTROL] = {"control", false, true, 0, rkv_handle_control},
    [RKV_FRAME_COPY] = {"copy", true, true, 0, rkv_handle_copy},
    [RKV_FRAME_REPAIR] = {"repair", true, true, 0, rkv_handle_repair},
};

const char *rkv_frame_name(unsigned type)
{
    return type < RKV_COUNT(rules) ? rules[type].name : NULL;
}

static bool is_next_piece(const struct rkv_native_connection *connection,
                          const struct rkv_frame_header *header)
{
    return connection->upload.active && header->id == connection->upload.id &&
           header->type == connection->upload.next_type;
}

static enum rkv_status check_form(const struct rkv_native_connection *connection,
                                  const struct rkv_frame *frame, struct rkv_error *error)
{
    const struct rkv_frame_header *header = &frame->header;
    if (!rkv_frame_name(header->type))
        return rkv_fail(error, RKV_PROTOCOL, "a frame has the unknown type %u", header->type);
    const struct rule *rule = &rules[header->type];
    if (connection->greeted == (header->type == RKV_FRAME_HELLO))
        return rkv_fail(error, RKV_PROTOCOL, "a connection must greet first, and only once");
    if (header->flags & ~rule->flags)
        return rkv_fail(error, RKV_PROTOCOL, "a %s frame has the flags %#x", rule->name,
                        header->flags);
    if ((frame->key.size && !rule->has_key) || (frame->data.size && !rule->has_data))
        return rkv_fail(error, RKV_PROTOCOL, "a %s frame has a key or data that it does not take",
                        rule->name);
    if (is_next_piece(connection, header))
        return RKV_OK;
    if (connection->upload.active && rkv_frame_writes(header->type))
        return rkv_fail(error, RKV_PROTOCOL, "a %s frame came in the middle of a value",
                        rule->name);
    if (header->type == RKV_FRAME_PIECE)
        return rkv_fail(error, RKV_PROTOCOL, "a piece belongs to no value");
    return RKV_OK;
}

/* It lists what is allowed, so that a new type of frame is refused until it is added. */
static enum rkv_status check_access(const struct rkv_native_connection *connection, unsigned type,
                                    struct rkv_error *error)
{
    if (connection->access == RKV_ACCESS_WRITE || type == RKV_FRAME_HELLO ||
        type == RKV_FRAME_PING || type == RKV_FRAME_GET || type == RKV_FRAME_SCAN ||
        type == RKV_FRAME_STATS || type == RKV_FRAME_MAP || type == RKV_FRAME_CLUSTER ||
        type == RKV_FRAME_WATCH || type == RKV_FRAME_NAMESPACES || type == RKV_FRAME_CONTROL)
        return RKV_OK;
    return rkv_fail(error, RKV_DENIED,
                    "this client's secret is read-only; %s needs one from the server's "
                    "--secret-file",
                    rules[type].name);
}

/* Whether the frame's key is one of the connection's namespace. */
static bool has_own_key(unsigned type)
{
    return rules[type].has_key && type != RKV_FRAME_FETCH && type != RKV_FRAME_COPY &&
           type != RKV_FRAME_REPAIR;
}

static enum rkv_status check_arguments(const struct rkv_native_connection *connection,
                                       const struct rkv_frame *frame, struct rkv_error *error)
{
    unsigned type = frame->header.type;
    if (ttl_of(&frame->header) > RKV_TTL_MS_MAX)
        return rkv_fail(error, RKV_INVALID, "the TTL is over the limit of 2^53 ms");
    bool named = rkv_has_namespace(connection);
    enum rkv_status status = RKV_OK;
    if (named && (has_own_key(type) || type == RKV_FRAME_SCAN || type == RKV_FRAME_FLUSH ||
                  type == RKV_FRAME_WATCH || type == RKV_FRAME_DELETE_PREFIX))
        status = rkv_check_binding(connection, error);
    if (status != RKV_OK || !has_own_key(type))
        return status;
    struct rkv_bytes key = named ? rkv_key_shown(frame->key) : frame->key;
    status = rkv_check_key(key.size, error);
    return status == RKV_OK && (named || rkv_key_is_marked(key))
               ? rkv_check_key_in_namespace(named, key, error)
               : status;
}

static enum rkv_status check_member(struct rkv_call *call, const struct rkv_frame *frame,
                                    struct rkv_error *error)
{
    unsigned type = frame->header.type;
    if (type == RKV_FRAME_SCAN || type == RKV_FRAME_FLUSH || type == RKV_FRAME_BACKUP)
        call->epoch = frame->header.epoch;
    if (rkv_frame_writes(type) && call->connection->fenced)
        return rkv_fail(error, RKV_UNAVAILABLE, RKV_FENCED);
    /* The engine checks every request. This only spares a long value its upload. */
    if (type != RKV_FRAME_PUT || frame->header.size == frame->data.size)
        return RKV_OK;
    enum rkv_status status = rkv_route_check_serving(call->context->service, frame->key, error);
    if (status == RKV_WRONG_SHARD)
        call->reply.slot = (uint16_t)rkv_slot_of(frame->key);
    return status;
}

/* Refuses what belongs to another shard. */
static enum rkv_status check_owner(struct rkv_call *call, const struct rkv_frame *frame,
                                   struct rkv_error *error)
{
    const struct rkv_service *service = call->context->service;
    if (service->member)
        return check_member(call, frame, error);
    if (!service->cluster || !frame->key.size)
        return RKV_OK;
    unsigned slot = rkv_slot_of(frame->key);
    struct rkv_shard owner;
    if (rkv_route_find(service, (int)slot, &owner) == RKV_WRONG_SHARD) {
        call->reply.slot = (uint16_t)slot;
        return rkv_fail(error, RKV_WRONG_SHARD, "slot %u belongs to %s", slot, owner.name);
    }
    return rkv_frame_writes_key(frame->header.type)
               ? rkv_shard_check_slot(service->shard_check, slot, error)
               : RKV_OK;
}

static enum rkv_status dispatch(struct rkv_native_connection *connection,
                                const struct rkv_frame *frame, struct rkv_error *error)
{
    enum rkv_status status = check_form(connection, frame, error);
    if (status != RKV_OK)
        return status;
    if (is_next_piece(connection, &frame->header))
        return rkv_upload_take(connection, frame, error);
    if (frame->header.type == RKV_FRAME_HELLO &&
        ((status = rkv_bind_namespace(connection, frame, error)) != RKV_OK || connection->parked))
        return status;
    /* A static shard takes no write until it has compared its map with the others'. */
    struct rkv_shard_check *shard_check = connection->base.service->shard_check;
    if ((shard_check && rkv_frame_writes_key(frame->header.type) &&
         rkv_shard_check_is_starting(shard_check)) ||
        (connection->lined_up && rkv_order_holds_back(connection, frame))) {
        connection->parked = true;
        return RKV_OK;
    }
    bool staged = frame->header.flags & RKV_FRAME_STAGED;
    struct rkv_pin *pin = NULL;
    if (staged && (status = rkv_stages_claim(connection, frame, &pin, error)) != RKV_OK)
        return status;
    struct rkv_timing timing = rkv_meter_begin(&connection->base.context->meter, RKV_PORT_NATIVE,
                                               frame->header.type, rules[frame->header.type].name);
    if (frame->header.type == RKV_FRAME_USE)
        return take_use(connection, frame->data, error);
    if (frame->header.type == RKV_FRAME_ACK)
        return rkv_take_ack(connection, frame, error);
    if (frame->header.type == RKV_FRAME_STAGE)
        return rkv_stages_take_frame(connection, frame, error);
    if (frame->header.type == RKV_FRAME_CANCEL) {
        rkv_cancel_stream(connection, frame->header.id);
        return RKV_OK;
    }

    struct rkv_call *call = rkv_call_open(connection, frame);
    if (!call) {
        rkv_pin_release(pin);
        return rkv_fail_no_memory(error);
    }
    call->timing = timing;
    status = check_access(connection, frame->header.type, &call->request.error);
    if (status == RKV_OK)
        status = check_arguments(connection, frame, &call->request.error);
    if (status == RKV_OK)
        status = check_owner(call, frame, &call->request.error);
    if (status == RKV_OK)
        status = staged ? handle_staged_put(call, frame, pin)
                        : rules[frame->header.type].handle(call, frame);
    else
        rkv_pin_release(pin);
    if (status == RKV_PROTOCOL) {
        *error = call->request.error;
        rkv_call_close(call);
        return status;
    }
    if (status != RKV_OK)
        rkv_call_fail(call, status);
    if (frame->header.type != RKV_FRAME_PUT || staged)
        return RKV_OK;
    if (status != RKV_OK)
        rkv_upload_open(connection, NULL, frame);
    return connection->upload.active ? rkv_upload_take(connection, frame, error) : RKV_OK;
}

/* From here on, the frame has its key as it is stored. */
static enum rkv_status dispatch_in_namespace(struct rkv_native_connection *connection,
                                             const struct rkv_frame *frame, struct rkv_error *error)
{
    struct rkv_stored_key stored;
    struct rkv_frame changed = *frame;
    if (rkv_frame_name(frame->header.type) && has_own_key(frame->header.type) &&
        frame->key.size - 1 < RKV_KEY_BYTES_MAX)
        changed.key = rkv_key_store(connection->binding.id, frame->key, &stored);
    return dispatch(connection, &changed, error);
}

enum rkv_status rkv_dispatch(struct rkv_native_connection *connection,
                             const struct rkv_frame *frame, struct rkv_error *error)
{
    if (rkv_has_namespace(connection))
        return dispatch_in_namespace(connection, frame, error);
    /* A greeting that was parked comes again, with its proof. */
    bool admitted = connection->access != RKV_ACCESS_NONE;
    if (admitted && (connection->greeted || frame->header.type != RKV_FRAME_HELLO))
        return dispatch(connection, frame, error);
    enum rkv_status status = admitted ? RKV_OK : rkv_admission_take(connection, frame, error);
    if (status != RKV_OK || connection->access == RKV_ACCESS_NONE)
        return status;
    return dispatch(connection, &(struct rkv_frame){.header = frame->header, .data = frame->data},
                    error);
}
