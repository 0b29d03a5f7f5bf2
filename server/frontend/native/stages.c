#include "server/frontend/native/stages.h"

#include <stdlib.h>

#include "server/engine/upload.h"
#include "server/frontend/route.h"
#include "server/net/rdma/rail.h"

#define GRANT_CHUNKS_MIN 4 /* so that one frame asks for several */
#define GRANT_CHUNKS_MAX (RKV_RAILS_MAX * RKV_RAIL_RECEIVES)
/* Then the client sends the value in pieces, which wait for room as long as any put does. */
#define BUSY_TICKS_MAX (1000 / RKV_TICK_MS)

struct stage {
    struct rkv_list node;
    struct rkv_stages *stages;
    uint32_t id;
    uint32_t rails[RKV_RAILS_MAX];
    unsigned rail_count;
    uint64_t value_bytes, busy_since_tick;
    uint32_t asked, arrived; /* chunks */
    bool confirmed;          /* the client has been told that all have arrived */
    enum rkv_status refusal; /* to give in its turn */
    struct rkv_request request;
};

struct rkv_stages {
    struct rkv_native_connection *connection;
    struct rkv_list list; /* oldest first */
    unsigned count;
    bool refusing;         /* until the client has dropped them all */
    struct rkv_task retry; /* parked, while the arena has no room */

    /* The reply that has yet to find room on the link. */
    bool owes_reply;
    struct rkv_frame_header reply;
    size_t grant_count;
    uint8_t grants[GRANT_CHUNKS_MAX];
};

static struct stage *stage_of(struct rkv_list *node)
{
    return RKV_CONTAINER(node, struct stage, node);
}

static void free_stage(struct stage *stage)
{
    rkv_list_remove(&stage->node);
    stage->stages->count--;
    rkv_request_finish(&stage->request);
    free(stage);
}

static void free_all(struct rkv_stages *stages)
{
    RKV_LIST_EACH (node, &stages->list)
        free_stage(stage_of(node));
    rkv_list_remove(&stages->retry.node);
}

/* ---- Asking for chunks */

/* Returns whether no reply is left to send. */
static bool send_reply(struct rkv_stages *stages)
{
    struct rkv_link *link = stages->connection->link;
    if (!stages->owes_reply)
        return true;
    void *frame = link->ops->append(link, sizeof stages->reply + stages->grant_count);
    if (!frame)
        return false;
    memcpy(rkv_frame_begin(frame, stages->reply, (struct rkv_bytes){0}, stages->grant_count),
           stages->grants, stages->grant_count);
    stages->grant_count = 0;
    stages->owes_reply = false;
    return true;
}

/* The cause is not sent: the client then sends the value in pieces, and is told in the put's reply.
 */
static void refuse(struct rkv_stages *stages, uint32_t id, enum rkv_status status)
{
    stages->refusing = stages->owes_reply = true;
    stages->grant_count = 0;
    stages->reply =
        (struct rkv_frame_header){.type = RKV_FRAME_STAGE, .status = (uint8_t)status, .id = id};
}

/* With the digest, the client sees that its adapter sent what its memory holds. */
static void confirm(struct rkv_stages *stages, struct stage *stage)
{
    stage->confirmed = stages->owes_reply = true;
    stages->reply = (struct rkv_frame_header){.type = RKV_FRAME_STAGE, .id = stage->id};
    for (uint32_t i = 0; i < stage->arrived; i++)
        stages->reply.version =
            rkv_digest_add(stages->reply.version, stage->request.pin->chunks[i].checksum);
}

static void received(void *value, uint32_t chunk, bool whole)
{
    struct stage *stage = value;
    struct rkv_native_connection *connection = stage->stages->connection;
    if (whole)
        rkv_pin_seal_chunk(stage->request.pin, chunk);
    stage->arrived += whole;
    if (!whole)
        stage->refusal = RKV_TIMEOUT; /* after which the client stages it again */
    connection->uploaded_bytes += whole ? rkv_chunk_bytes(stage->value_bytes, chunk) : 0;
    rkv_worker_expect_more(connection->base.context->worker);
    rkv_connection_wake(&connection->base);
}

/* Gives each next chunk to the rail with the most room, so a faster rail gets more. */
static enum rkv_status post_receives(struct rkv_stages *stages, struct stage *stage)
{
    struct rkv_rail_set *set = stages->connection->peer->rails;
    uint32_t chunks = rkv_chunk_count(stage->value_bytes);
    int room[RKV_RAILS_MAX] = {0}, total = 0;
    for (unsigned i = 0; i < stage->rail_count; i++) {
        if ((room[i] = rkv_rail_room(set, stage->rails[i])) < 0)
            return RKV_UNAVAILABLE;
        total += room[i];
    }
    if ((uint32_t)total < rkv_min(chunks - stage->asked, GRANT_CHUNKS_MIN))
        return RKV_OK;
    enum rkv_status status =
        stage->request.pin ? RKV_OK : rkv_upload_begin(&stage->request, stage->value_bytes);
    stages->reply = (struct rkv_frame_header){.type = RKV_FRAME_STAGE, .id = stage->id};
    for (; status == RKV_OK && total > 0 && stage->asked < chunks; total--) {
        unsigned best = 0;
        for (unsigned i = 1; i < stage->rail_count; i++)
            best = room[i] > room[best] ? i : best;
        /* A rail that has just refused a receive is gone, and one may have been named twice. */
        if (rkv_rail_room(set, stage->rails[best]) <= 0)
            return RKV_UNAVAILABLE;
        if ((status = rkv_upload_add_chunk(&stage->request)) != RKV_OK)
            break;
        struct rkv_bytes place =
            rkv_pin_bytes_at(stage->request.pin, stage->asked * RKV_CHUNK_BYTES);
        rkv_rail_receive(set, stage->rails[best],
                         (struct rkv_buffer){(void *)place.data, place.size}, stage,
                         stage->asked++);
        stages->grants[stages->grant_count++] = (uint8_t)best;
        stages->owes_reply = true;
        stage->busy_since_tick = 0;
        room[best]--;
    }
    return status;
}

static void retry(struct rkv_task *task)
{
    rkv_connection_wake(&RKV_CONTAINER(task, struct rkv_stages, retry)->connection->base);
}

void rkv_stages_advance(struct rkv_native_connection *connection)
{
    struct rkv_stages *stages = connection->stages;
    struct rkv_worker_context *context = connection->base.context;
    if (rkv_is_winding_down(connection))
        return;
    for (struct rkv_list *node = stages->list.next;
         send_reply(stages) && !stages->refusing && node != &stages->list; node = node->next) {
        struct stage *stage = stage_of(node);
        uint32_t chunks = rkv_chunk_count(stage->value_bytes);
        enum rkv_status status = stage->refusal;
        if (status == RKV_OK && stage->asked < chunks)
            status = post_receives(stages, stage);
        else if (stage->arrived == chunks && !stage->confirmed)
            confirm(stages, stage);
        /* A later one may only be waiting for the room that an earlier one has. */
        if (status == RKV_BUSY &&
            (node != stages->list.next ||
             !rkv_context_gives_up(context, &stage->busy_since_tick, BUSY_TICKS_MAX))) {
            if (rkv_list_empty(&stages->retry.node))
                rkv_context_park(context, &stages->retry);
        } else if (status != RKV_OK) {
            refuse(stages, stage->id, status);
        }
        if (stage->asked < chunks) {
            (void)send_reply(stages); /* or else in a later turn */
            return;
        }
    }
}

/* ---- Frames */

/* NULL if there is no memory. */
static struct rkv_stages *open_stages(struct rkv_native_connection *connection)
{
    struct rkv_stages *made = calloc(1, sizeof *made);
    if (!made)
        return NULL;
    made->connection = connection;
    made->retry.run = retry;
    rkv_list_init(&made->list);
    rkv_list_init(&made->retry.node);
    connection->peer->rails->received = received;
    connection->stages = made;
    return made;
}

/* The put is checked in full when it comes. This only spares the upload of one that will fail. */
static enum rkv_status check_put(const struct rkv_native_connection *connection,
                                 struct rkv_bytes key)
{
    if (connection->access != RKV_ACCESS_WRITE)
        return RKV_DENIED;
    if (connection->fenced)
        return RKV_UNAVAILABLE;
    const struct rkv_service *service = connection->base.service;
    return service->member ? rkv_route_check_serving(service, key, NULL) : RKV_OK;
}

enum rkv_status rkv_stages_take_frame(struct rkv_native_connection *connection,
                                      const struct rkv_frame *frame, struct rkv_error *error)
{
    if (!connection->peer->rails)
        return rkv_fail(error, RKV_PROTOCOL, "only an RDMA connection has rails");
    struct rkv_stages *stages = connection->stages ? connection->stages : open_stages(connection);
    if (!stages)
        return rkv_fail_no_memory(error);
    if (frame->header.flags & RKV_FRAME_ABORT) {
        rkv_rail_set_cancel(connection->peer->rails);
        free_all(stages);
        stages->refusing = stages->owes_reply = false;
        stages->grant_count = 0;
        return RKV_OK;
    }
    size_t rail_count = frame->data.size / sizeof(uint32_t);
    if (frame->data.size % sizeof(uint32_t) || rail_count == 0 || rail_count > RKV_RAILS_MAX ||
        !rkv_is_long(frame->header.size) || frame->header.size > RKV_VALUE_BYTES_MAX ||
        rkv_check_key(frame->key.size, NULL) != RKV_OK || stages->count == RKV_STAGES_MAX)
        return rkv_fail(error, RKV_PROTOCOL, "a stage frame is malformed, or one too many");
    struct stage *stage = malloc(sizeof *stage);
    if (!stage)
        return rkv_fail_no_memory(error);
    memset(stage, 0, offsetof(struct stage, request));
    stage->stages = stages;
    stage->id = frame->header.id;
    stage->rail_count = (unsigned)rail_count;
    stage->value_bytes = frame->header.size;
    stage->refusal = check_put(connection, frame->key);
    rkv_copy(stage->rails, frame->data);
    rkv_context_begin_request(connection->base.context, &stage->request, RKV_REQUEST_PUT,
                              frame->key, NULL);
    rkv_list_append(&stages->list, &stage->node);
    stages->count++;
    return RKV_OK;
}

enum rkv_status rkv_stages_claim(struct rkv_native_connection *connection,
                                 const struct rkv_frame *frame, struct rkv_pin **pin,
                                 struct rkv_error *error)
{
    struct rkv_stages *stages = connection->stages;
    uint32_t id;
    *pin = NULL;
    if (!stages || frame->data.size != sizeof id || frame->header.flags & RKV_FRAME_MORE)
        return rkv_fail(error, RKV_PROTOCOL, "a put names no staged value");
    memcpy(&id, frame->data.data, sizeof id);
    if (stages->count == 0 || stage_of(stages->list.next)->id != id)
        return RKV_OK;
    struct stage *stage = stage_of(stages->list.next);
    if (frame->header.size != stage->value_bytes ||
        !rkv_bytes_equal(frame->key, stage->request.key) || !stage->confirmed)
        return rkv_fail(error, RKV_PROTOCOL, "a put does not match its staged value");
    *pin = stage->request.pin;
    stage->request.pin = NULL;
    free_stage(stage);
    connection->upload_stalled_ticks = 0;
    return RKV_OK;
}

/* ---- Ends */

bool rkv_stages_await_client(const struct rkv_native_connection *connection)
{
    const struct rkv_stages *stages = connection->stages;
    return stages && stages->count > 0 && stage_of(stages->list.next)->asked > 0;
}

void rkv_stages_drop(struct rkv_native_connection *connection)
{
    struct rkv_stages *stages = connection->stages;
    refuse(stages, stage_of(stages->list.previous)->id, RKV_TIMEOUT);
    rkv_rail_set_cancel(connection->peer->rails);
    free_all(stages);
}

void rkv_stages_close(struct rkv_native_connection *connection)
{
    if (connection->stages)
        free_all(connection->stages);
    free(connection->stages);
    connection->stages = NULL;
}
