#include "common/transport/rdma.h"

#include <stdlib.h>

#include "common/base/util.h"
#include "common/link/rdma_link.h"

struct rkv_landing {
    struct rkv_list node;
    struct rkv_region *region;
    uint32_t lkey;
};

struct rdma_transport {
    struct rkv_transport transport;
    struct rkv_link *link; /* from when the route is known; the engine sees it once connected */
    struct rkv_token *tokens;
    unsigned slice_shift;
    struct rkv_rdma_connection connection;
    struct rkv_list landings;
    struct rkv_rdma_counters counters;
    enum rkv_status status; /* a failure before it was connected */
    struct rkv_error failure;
    struct rkv_devices own_devices; /* if it was given none */
};

static struct rdma_transport *from_transport(struct rkv_transport *transport)
{
    return RKV_CONTAINER(transport, struct rdma_transport, transport);
}

static enum rkv_status current_status(const struct rdma_transport *self, struct rkv_error *error)
{
    if (self->transport.link)
        return rkv_rdma_link_status(self->link, error);
    return self->status == RKV_OK ? RKV_OK
                                  : rkv_fail(error, self->status, "%s", self->failure.text);
}

/* Returns whether there were any. */
static bool take_completions(struct rdma_transport *self, bool arm)
{
    struct rkv_completions found;
    struct rkv_error error;
    bool any = false;
    do {
        enum rkv_status status = arm ? rkv_cq_arm(self->connection.cq, &found, &error)
                                     : rkv_cq_poll(self->connection.cq, &found, &error);
        if (status != RKV_OK)
            rkv_rdma_link_fail(self->link, RKV_UNAVAILABLE, error.text);
        for (unsigned i = 0; i < found.count; i++)
            rkv_rdma_link_complete(self->link, &found.entries[i]);
        any |= found.count > 0;
    } while (found.count == RKV_POLL_BATCH);
    return any;
}

static void fail(struct rdma_transport *self, enum rkv_status status, const struct rkv_error *error)
{
    if (self->transport.link) {
        take_completions(self, false); /* what came before the end still counts */
        rkv_rdma_link_fail(self->link, status, error->text);
    } else if (self->status == RKV_OK) {
        self->status = rkv_fail(&self->failure, status, "%s", error->text);
    }
}

static void take_events(struct rdma_transport *self)
{
    struct rkv_error error;
    self->connection.secret = self->transport.secret;
    enum rkv_status status = rkv_rdma_connection_take_events(&self->connection, &error);
    if (self->connection.connected && !self->transport.link) {
        rkv_rdma_link_agree(self->link, &self->connection.accepted.terms);
        self->transport.link = self->link;
    }
    if (status != RKV_OK)
        fail(self, status, &error);
}

/* ---- The operations */

static enum rkv_status progress(struct rkv_transport *transport, bool woken,
                                struct rkv_error *error)
{
    struct rdma_transport *self = from_transport(transport);
    if (woken && self->status == RKV_OK)
        take_events(self);
    if (transport->link)
        take_completions(self, false);
    return current_status(self, error);
}

static enum rkv_status arm(struct rkv_transport *transport, bool *idle, struct rkv_error *error)
{
    struct rdma_transport *self = from_transport(transport);
    *idle = !transport->link || !take_completions(self, true);
    return current_status(self, error);
}

enum rkv_status rkv_check_tokens(const struct rkv_geometry *geometry, struct rkv_bytes tokens,
                                 struct rkv_error *error)
{
    if (geometry->slice_count == 0 || geometry->slice_count > RKV_SLICES_MAX ||
        geometry->slice_shift >= 64 || tokens.size != rkv_tokens_bytes(geometry))
        return rkv_fail(error, RKV_PROTOCOL, "the server sent %zu bytes of tokens for %u slices",
                        tokens.size, geometry->slice_count);
    uint64_t left = geometry->arena_bytes;
    for (uint32_t i = 0; i < geometry->slice_count; i++) {
        struct rkv_token token;
        memcpy(&token, (const uint8_t *)tokens.data + i * sizeof token, sizeof token);
        uint64_t bytes = rkv_min(left, (uint64_t)1 << geometry->slice_shift);
        if (bytes == 0 || token.bytes != bytes || token.address > UINT64_MAX - bytes)
            return rkv_fail(error, RKV_PROTOCOL, "the token of slice %u does not fit the arena", i);
        left -= bytes;
    }
    return left ? rkv_fail(error, RKV_PROTOCOL, "the tokens do not cover the arena") : RKV_OK;
}

static enum rkv_status attach(struct rkv_transport *transport, const struct rkv_geometry *geometry,
                              struct rkv_bytes tokens, struct rkv_error *error)
{
    struct rdma_transport *self = from_transport(transport);
    enum rkv_status status = rkv_check_tokens(geometry, tokens, error);
    if (status != RKV_OK)
        return status;
    struct rkv_token *copy = malloc(tokens.size);
    if (!copy)
        return rkv_fail(error, RKV_NO_RESOURCES, "out of memory for the arena's tokens");
    free(self->tokens);
    self->tokens = memcpy(copy, tokens.data, tokens.size);
    self->slice_shift = geometry->slice_shift;
    return RKV_OK;
}

static inline struct rkv_rdma_read address_read(const struct rdma_transport *self,
                                                const struct rkv_read *read)
{
    const struct rkv_token *token = &self->tokens[read->location >> self->slice_shift];
    return (struct rkv_rdma_read){
        .address = token->address + rkv_low_bits(read->location, self->slice_shift),
        .rkey = token->rkey,
        .bytes = read->bytes,
        .into = read->into,
        .lkey = read->landing->lkey,
        .context = read->context,
    };
}

static bool queue_read(struct rkv_transport *transport, const struct rkv_read *read)
{
    struct rdma_transport *self = from_transport(transport);
    struct rkv_rdma_read request = address_read(self, read);
    return rkv_rdma_link_read(self->link, &request);
}

static bool read_alone(struct rkv_transport *transport, const struct rkv_read *read)
{
    struct rdma_transport *self = from_transport(transport);
    struct rkv_rdma_read request = address_read(self, read);
    return rkv_rdma_link_read_alone(self->link, self->connection.cq, &request);
}

static enum rkv_status ring(struct rkv_transport *transport, struct rkv_error *error)
{
    return transport->link ? rkv_rdma_link_ring(transport->link, error) : RKV_OK;
}

static size_t reap(struct rkv_transport *transport, void **contexts, size_t capacity)
{
    return transport->link ? rkv_rdma_link_reap(transport->link, contexts, capacity) : 0;
}

static enum rkv_status pin(struct rkv_transport *transport, void *memory, size_t bytes,
                           struct rkv_landing **landing, struct rkv_error *error)
{
    struct rdma_transport *self = from_transport(transport);
    if (!transport->link)
        return rkv_fail(error, RKV_UNAVAILABLE, "cannot register memory before connecting");
    struct rkv_landing *made = malloc(sizeof *made);
    if (!made)
        return rkv_fail(error, RKV_NO_RESOURCES, "out of memory for a registration");
    enum rkv_status status = rkv_region_borrow(self->connection.device->domain, memory, bytes,
                                               RKV_REGION_LANDING, &made->region, error);
    if (status != RKV_OK) {
        free(made);
        return status;
    }
    made->lkey = rkv_region_whole(made->region).lkey;
    rkv_list_append(&self->landings, &made->node);
    *landing = made;
    return RKV_OK;
}

static enum rkv_status open_link(struct rkv_rdma_connection *connection, struct rkv_error *error)
{
    struct rdma_transport *self = RKV_CONTAINER(connection, struct rdma_transport, connection);
    struct rkv_rdma_link_options options = {
        .cq = connection->cq, .id = connection->id, .client = true, .counters = &self->counters};
    enum rkv_status status = rkv_rdma_link_open(&options, &self->link, error);
    if (status == RKV_OK)
        connection->pair = rkv_rdma_link_pair(self->link);
    return status;
}

static void close_link(struct rkv_rdma_connection *connection, bool inherited)
{
    struct rdma_transport *self = RKV_CONTAINER(connection, struct rdma_transport, connection);
    (inherited ? rkv_rdma_link_abandon : rkv_rdma_link_close)(self->link);
    self->link = NULL;
    for (struct rkv_list *node; (node = rkv_list_take(&self->landings));) {
        struct rkv_landing *landing = RKV_CONTAINER(node, struct rkv_landing, node);
        (inherited ? rkv_region_abandon : rkv_region_close)(landing->region);
        free(landing);
    }
}

static void close_transport(struct rkv_transport *transport, bool inherited)
{
    struct rdma_transport *self = from_transport(transport);
    rkv_rdma_connection_close(&self->connection, inherited);
    rkv_devices_close(&self->own_devices, inherited);
    free(self->tokens);
    free(self);
}

static const struct rkv_transport_ops ops = {
    .progress = progress,
    .arm = arm,
    .attach = attach,
    .close = close_transport,
    .read = queue_read,
    .ring = ring,
    .reap = reap,
    .read_alone = read_alone,
    .pin = pin,
};

enum rkv_status rkv_rdma_transport_open(const struct sockaddr *server, uint64_t deadline_ns,
                                        struct rkv_devices *devices,
                                        struct rkv_transport **transport, struct rkv_error *error)
{
    struct rdma_transport *self = calloc(1, sizeof *self);
    if (!self)
        return rkv_fail(error, RKV_NO_RESOURCES, "out of memory for an RDMA connection");
    rkv_list_init(&self->landings);
    self->connection = (struct rkv_rdma_connection){
        .devices = devices ? devices : &self->own_devices,
        .completions = RKV_RDMA_CLIENT_COMPLETIONS,
        .deadline_ns = deadline_ns,
        .open_pair = open_link,
        .close_pair = close_link,
    };
    enum rkv_status status = rkv_rdma_connection_open(&self->connection, server, error);
    if (status != RKV_OK) {
        close_transport(&self->transport, false);
        return status;
    }
    self->transport =
        (struct rkv_transport){.ops = &ops, .name = "rdma", .fd = self->connection.fd};
    *transport = &self->transport;
    return RKV_OK;
}

struct rkv_rdma_connection *rkv_rdma_transport_connection(struct rkv_transport *transport)
{
    return &from_transport(transport)->connection;
}
