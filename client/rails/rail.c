#include "client/rails/rail.h"

#include "common/base/clock.h"
#include "common/base/util.h"
#include "common/link/rdma_receives.h"
#include "common/transport/rdma.h"

#define SEND_SLOTS (RKV_RAIL_READS * RKV_RAIL_READ_PIECES + 2 * RKV_RAIL_SENDS)
#define BOUNCE_BYTES (2 * RKV_CHUNK_BYTES)
#define CONNECT_NS (5 * RKV_NS_PER_S)

static struct rkv_rail *rail_of(struct rkv_rdma_connection *connection)
{
    return RKV_CONTAINER(connection, struct rkv_rail, connection);
}

/* ---- Its life */

static enum rkv_status open_pair(struct rkv_rdma_connection *connection, struct rkv_error *error)
{
    struct rkv_queue_pair_options shape = {
        .sends = SEND_SLOTS, .receives = 1, .send_pieces = RKV_RAIL_SEND_PIECES};
    return rkv_queue_pair_open(connection->cq, connection->id, &shape, &connection->pair, error);
}

static void close_pair(struct rkv_rdma_connection *connection, bool inherited)
{
    struct rkv_rail *rail = rail_of(connection);
    (inherited ? rkv_queue_pair_abandon : rkv_queue_pair_close)(connection->pair);
    (inherited ? rkv_region_abandon : rkv_region_close)(rail->tokens);
    (inherited ? rkv_region_abandon : rkv_region_close)(rail->bounce);
    rail->tokens = rail->bounce = NULL;
}

enum rkv_status rkv_rail_open(struct rkv_rail *rail, struct rkv_rdma_connection *main,
                              const struct sockaddr *address, const struct rkv_secret *secret,
                              const struct rkv_geometry *geometry, struct rkv_error *error)
{
    *rail = (struct rkv_rail){
        .state = RKV_RAIL_CONNECTING,
        .generation = rail->generation,
        .connection = {.devices = main->devices,
                       .secret = secret,
                       .rail_of = main->accepted.terms.number,
                       .completions = SEND_SLOTS + 1,
                       .deadline_ns = rkv_now_ns() + CONNECT_NS,
                       .open_pair = open_pair,
                       .close_pair = close_pair},
        .geometry = geometry,
    };
    enum rkv_status status = rkv_rdma_connection_open(&rail->connection, address, error);
    return status == RKV_OK ? rkv_rdma_connection_watch(main, rail->connection.fd, error) : status;
}

void rkv_rail_close(struct rkv_rail *rail, struct rkv_rdma_connection *main, bool inherited)
{
    if (rail->state == RKV_RAIL_CLOSED)
        return;
    if (!inherited)
        rkv_rdma_connection_unwatch(main, rail->connection.fd);
    rkv_rdma_connection_close(&rail->connection, inherited);
    *rail = (struct rkv_rail){.generation = rail->generation + 1};
}

static struct ibv_send_wr read_of_tokens(const struct rkv_rail *rail, struct ibv_sge *into,
                                         uint64_t work_id)
{
    const struct rkv_rdma_acceptance *accepted = &rail->connection.accepted;
    return (struct ibv_send_wr){.wr_id = work_id,
                                .sg_list = into,
                                .num_sge = 1,
                                .opcode = IBV_WR_RDMA_READ,
                                .send_flags = IBV_SEND_SIGNALED,
                                .wr.rdma = {accepted->tokens_address, accepted->tokens_rkey}};
}

/* Each of the server's devices has keys of its own. The byte after them is for post_chunk(). */
static enum rkv_status fetch_tokens(struct rkv_rail *rail, struct rkv_error *error)
{
    const struct rkv_rdma_connection *connection = &rail->connection;
    size_t bytes = rkv_tokens_bytes(rail->geometry);
    enum rkv_status status = rkv_region_allocate(connection->device->domain, bytes + 1,
                                                 RKV_REGION_LANDING, &rail->tokens, error);
    if (status != RKV_OK)
        return status;
    struct ibv_sge piece = {(uintptr_t)rail->tokens->memory, (uint32_t)bytes,
                            rail->tokens->mr->lkey};
    struct ibv_send_wr request = read_of_tokens(rail, &piece, rkv_work_id(RKV_WORK_READ, 0));
    rail->state = RKV_RAIL_AWAITS_TOKENS;
    return rkv_queue_pair_send(connection->pair, &request, error);
}

static enum rkv_status complete(struct rkv_rail *rail, const struct ibv_wc *completion,
                                struct rkv_error *error)
{
    if (completion->status != IBV_WC_SUCCESS)
        return rkv_fail(error, RKV_UNAVAILABLE, "%s", ibv_wc_status_str(completion->status));
    *(rkv_work_kind(completion) == RKV_WORK_READ ? &rail->reads_done : &rail->sends_done) =
        rkv_work_number(completion);
    if (rail->state == RKV_RAIL_READY)
        return RKV_OK;
    rail->state = RKV_RAIL_READY;
    struct rkv_bytes tokens = {rail->tokens->memory, rkv_tokens_bytes(rail->geometry)};
    return rkv_check_tokens(rail->geometry, tokens, error);
}

enum rkv_status rkv_rail_progress(struct rkv_rail *rail, bool woken, bool arms, bool *moved,
                                  struct rkv_error *error)
{
    struct rkv_rdma_connection *connection = &rail->connection;
    enum rkv_status status = woken ? rkv_rdma_connection_take_events(connection, error) : RKV_OK;
    if (status == RKV_OK && rail->state == RKV_RAIL_CONNECTING && connection->connected)
        status = fetch_tokens(rail, error);
    struct rkv_completions found;
    found.count = RKV_POLL_BATCH;
    while (status == RKV_OK && found.count == RKV_POLL_BATCH &&
           (rail->state == RKV_RAIL_AWAITS_TOKENS || rkv_rail_is_busy(rail))) {
        status = (arms ? rkv_cq_arm : rkv_cq_poll)(connection->cq, &found, error);
        for (unsigned i = 0; status == RKV_OK && i < found.count; i++)
            status = complete(rail, &found.entries[i], error);
        *moved |= found.count > 0;
    }
    if (status == RKV_OK && rail->state != RKV_RAIL_READY && rkv_now_ns() > connection->deadline_ns)
        return rkv_fail(error, RKV_TIMEOUT, "no answer came in time");
    return status;
}

/* ---- Chunks */

/* NULL unless the bytes are registered with the rail's device. */
static const struct rkv_region *region_of(const struct rkv_rail *rail, struct rkv_bytes bytes)
{
    size_t index = rkv_devices_find(rail->connection.devices, bytes);
    return index < RKV_REGIONS_MAX ? rail->connection.device->regions[index] : NULL;
}

enum rkv_status rkv_rail_read(struct rkv_rail *rail, uint64_t location,
                              const struct rkv_buffer *pieces, size_t count,
                              struct rkv_error *error)
{
    unsigned shift = rail->geometry->slice_shift;
    const struct rkv_token *token =
        (const struct rkv_token *)(const void *)rail->tokens->memory + (location >> shift);
    uint64_t address = token->address + rkv_low_bits(location, shift);
    /* A READ for each piece, since many adapters scatter none. */
    struct ibv_sge targets[RKV_RAIL_READ_PIECES];
    struct ibv_send_wr requests[RKV_RAIL_READ_PIECES];
    RKV_ASSERT(count > 0 && count <= RKV_RAIL_READ_PIECES);
    rail->reads_posted++;
    for (size_t i = 0; i < count; address += pieces[i++].size) {
        const struct rkv_region *region =
            region_of(rail, (struct rkv_bytes){pieces[i].data, pieces[i].size});
        RKV_ASSERT(region);
        targets[i] =
            (struct ibv_sge){(uintptr_t)pieces[i].data, (uint32_t)pieces[i].size, region->mr->lkey};
        requests[i] = (struct ibv_send_wr){.wr_id = rkv_work_id(RKV_WORK_READ, rail->reads_posted),
                                           .next = i + 1 < count ? &requests[i + 1] : NULL,
                                           .sg_list = &targets[i],
                                           .num_sge = 1,
                                           .opcode = IBV_WR_RDMA_READ,
                                           .send_flags = i + 1 < count ? 0 : IBV_SEND_SIGNALED,
                                           .wr.rdma = {address, token->rkey}};
    }
    return rkv_queue_pair_send(rail->connection.pair, requests, error);
}

/* The next bytes that lie side by side: at least one, and at most `bytes`. */
static struct rkv_bytes take_run(struct rkv_piece_cursor *cursor, size_t bytes)
{
    while (cursor->offset == cursor->piece->size)
        *cursor = (struct rkv_piece_cursor){cursor->piece + 1, 0};
    struct rkv_bytes run = {(const uint8_t *)cursor->piece->data + cursor->offset,
                            rkv_min(bytes, cursor->piece->size - cursor->offset)};
    cursor->offset += run.size;
    return run;
}

/* Lists a chunk's buffers. Runs that are not registered go through the bounce buffer, and so do all
 * that are left for the last place in the list. Returns how many bytes that is; with `request`
 * NULL, it only counts them. */
static size_t gather(struct rkv_rail *rail, struct rkv_piece_cursor *cursor, size_t bytes,
                     struct ibv_send_wr *request)
{
    uint32_t places = (uint32_t)rkv_min(rail->connection.pair->granted.max_send_sge,
                                        RKV_RAIL_SEND_PIECES),
             count = 0;
    size_t copied = 0;
    for (bool copying = false; bytes > 0;) {
        struct rkv_bytes run = take_run(cursor, bytes);
        bytes -= run.size;
        const struct rkv_region *region =
            count + 1 + (bytes > 0) <= places ? region_of(rail, run) : NULL;
        bool extends = copying && !region;
        count += !extends;
        copying = !region;
        if (request && copying) {
            run.data =
                memcpy(rail->bounce->memory + rail->bounce_used + copied, run.data, run.size);
            region = rail->bounce;
        }
        if (request && extends)
            request->sg_list[count - 1].length += (uint32_t)run.size;
        else if (request)
            request->sg_list[count - 1] =
                (struct ibv_sge){(uintptr_t)run.data, (uint32_t)run.size, region->mr->lkey};
        copied += copying ? run.size : 0;
    }
    if (request)
        request->num_sge = (int)count;
    return copied;
}

static enum rkv_status make_bounce_room(struct rkv_rail *rail, size_t bytes,
                                        struct rkv_error *error)
{
    if (!rail->bounce)
        return rkv_region_allocate(rail->connection.device->domain, BOUNCE_BYTES,
                                   RKV_REGION_MESSAGES, &rail->bounce, error);
    if ((int32_t)(rail->sends_done - rail->bounce_until) >= 0 ||
        rail->sends_done == rail->sends_posted)
        rail->bounce_used = 0;
    return rail->bounce_used + bytes <= BOUNCE_BYTES ? RKV_OK : RKV_BUSY;
}

/* An iWARP send completes once TCP has it, so a cut cable would go unnoticed. There the completion
 * is that of a READ behind it. */
static enum rkv_status post_chunk(struct rkv_rail *rail, struct ibv_send_wr *send,
                                  struct rkv_error *error)
{
    const struct rkv_rdma_connection *connection = &rail->connection;
    size_t tokens_bytes = rkv_tokens_bytes(rail->geometry);
    struct ibv_sge byte = {(uintptr_t)rail->tokens->memory + tokens_bytes, 1,
                           rail->tokens->mr->lkey};
    struct ibv_send_wr request = *send, read = read_of_tokens(rail, &byte, send->wr_id);
    if (connection->device->domain->iwarp) {
        request.send_flags = 0;
        request.next = &read;
    }
    return rkv_queue_pair_send(connection->pair, &request, error);
}

static uint64_t checksum_of(const struct rkv_rail *rail, const struct ibv_send_wr *send)
{
    struct rkv_buffer pieces[RKV_RAIL_SEND_PIECES];
    for (int i = 0; i < send->num_sge; i++)
        /* NOLINTNEXTLINE(performance-no-int-to-ptr): verbs carry addresses as numbers */
        pieces[i] = (struct rkv_buffer){(void *)send->sg_list[i].addr, send->sg_list[i].length};
    return rkv_checksum_pieces(pieces, (size_t)send->num_sge, rail->geometry->seal_seed);
}

enum rkv_status rkv_rail_send(struct rkv_rail *rail, struct rkv_outgoing *value, size_t bytes,
                              struct rkv_error *error)
{
    if (rail->sends_posted - rail->sends_done == RKV_RAIL_SENDS)
        return RKV_BUSY;
    struct rkv_piece_cursor trial = value->cursor;
    size_t copied = gather(rail, &trial, bytes, NULL);
    enum rkv_status status = copied ? make_bounce_room(rail, copied, error) : RKV_OK;
    if (status != RKV_OK)
        return status;
    struct ibv_sge pieces[RKV_RAIL_SEND_PIECES];
    struct ibv_send_wr request = {.wr_id = rkv_work_id(RKV_WORK_SEND, ++rail->sends_posted),
                                  .sg_list = pieces,
                                  .opcode = IBV_WR_SEND,
                                  .send_flags = IBV_SEND_SIGNALED};
    rail->bounce_used += gather(rail, &value->cursor, bytes, &request);
    if (copied)
        rail->bounce_until = rail->sends_posted;
    value->direct_bytes += bytes - copied;
    status = post_chunk(rail, &request, error);
    /* While the adapter sends it. */
    value->digest = rkv_digest_add(value->digest, checksum_of(rail, &request));
    return status;
}
