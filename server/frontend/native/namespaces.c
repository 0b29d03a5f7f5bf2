#include "server/frontend/native/namespaces.h"

#include <stdlib.h>

#include "common/base/clock.h"
#include "server/cluster/member.h"
#include "server/frontend/native/handlers.h"
#include "server/frontend/renamer.h"
#include "server/frontend/route.h"
#include "server/frontend/stats.h"
#include "server/shards/check.h"

/* How long a greeting waits for a swap to end on the other shards. A client gives a server two
 * seconds by default. */
#define SWAP_WAIT_NS (1500 * RKV_NS_PER_MS)

/* ---- The connection's name */

static enum rkv_status read_name(const struct rkv_frame *frame, struct rkv_namespace_name *name,
                                 struct rkv_error *error)
{
    struct rkv_hello hello = {0};
    rkv_copy(&hello, (struct rkv_bytes){frame->data.data, rkv_min(frame->data.size, sizeof hello)});
    struct rkv_bytes text = {hello.namespace_name.text,
                             strnlen(hello.namespace_name.text, sizeof hello.namespace_name)};
    return text.size ? rkv_namespace_name_parse(text, name, error) : RKV_OK;
}

enum rkv_status rkv_bind_namespace(struct rkv_native_connection *connection,
                                   const struct rkv_frame *hello, struct rkv_error *error)
{
    const struct rkv_service *service = connection->base.service;
    if (read_name(hello, &connection->namespace_name, error) != RKV_OK)
        return RKV_PROTOCOL;
    if (!*connection->namespace_name.text)
        return RKV_OK;
    uint32_t stamp = rkv_namespaces_stamp(service->engine);
    struct rkv_binding binding =
        rkv_namespaces_look_up(service->engine, &connection->namespace_name);
    uint64_t now_ns = rkv_now_ns();
    if (!connection->held_until_ns)
        connection->held_until_ns = now_ns + SWAP_WAIT_NS;
    /* A static shard with no disk learns the namespaces from the others as it starts. */
    connection->parked =
        binding.announced || rkv_shard_check_is_starting(service->shard_check) ||
        (binding.naming == RKV_NAMING_SWAPPING && now_ns < connection->held_until_ns);
    if (connection->parked)
        return RKV_OK;
    connection->binding = binding;
    connection->namespaces_stamp = stamp;
    rkv_lock(&connection->base.context->mutex);
    connection->base.namespace_number = rkv_namespace_number(binding.id);
    rkv_unlock(&connection->base.context->mutex);
    return RKV_OK;
}

bool rkv_connection_is_renamed(struct rkv_connection *base)
{
    struct rkv_native_connection *connection =
        RKV_CONTAINER(base, struct rkv_native_connection, base);
    struct rkv_engine *engine = base->service->engine;
    uint32_t stamp = rkv_namespaces_stamp(engine);
    if (!rkv_has_namespace(connection) || connection->leaving ||
        stamp == connection->namespaces_stamp)
        return connection->leaving;
    struct rkv_binding now = rkv_namespaces_look_up(engine, &connection->namespace_name);
    connection->namespaces_stamp = stamp;
    connection->leaving = now.announced || now.naming != connection->binding.naming ||
                          now.id != connection->binding.id;
    return connection->leaving;
}

enum rkv_status rkv_check_binding(const struct rkv_native_connection *connection,
                                  struct rkv_error *error)
{
    const char *name = connection->namespace_name.text;
    if (connection->binding.naming <= RKV_NAMING_FOUND)
        return RKV_OK;
    /* A member that is no primary need not know the namespaces, and its client must ask another. */
    enum rkv_status status =
        rkv_route_check_serving(connection->base.service, (struct rkv_bytes){0}, error);
    if (status != RKV_OK)
        return status;
    if (connection->binding.naming == RKV_NAMING_UNKNOWN)
        return rkv_fail_no_namespace(error, name);
    return rkv_fail(error, RKV_BUSY,
                    "a swap of the namespace \"%s\" has not reached every shard; if it was "
                    "interrupted, run that `kvctl namespace swap` again",
                    name);
}

enum rkv_status rkv_store_prefix(const struct rkv_native_connection *connection,
                                 struct rkv_bytes prefix, struct rkv_stored_key *space,
                                 struct rkv_bytes *stored, struct rkv_error *error)
{
    bool named = rkv_has_namespace(connection);
    enum rkv_status status = rkv_check_key_in_namespace(named, prefix, error);
    if (status == RKV_OK)
        *stored = named ? rkv_key_store(connection->binding.id, prefix, space) : prefix;
    return status;
}

/* ---- The frame that lists and changes them */

static enum rkv_status offer(struct rkv_call *call, struct rkv_bytes bytes,
                             struct rkv_catalog *catalog)
{
    struct rkv_error *error = &call->request.error;
    if (call->connection->access != RKV_ACCESS_WRITE)
        return rkv_fail(error, RKV_DENIED,
                        "this client's secret is read-only; changing the namespaces needs one from "
                        "the server's --secret-file");
    if (!rkv_catalog_decode(bytes, catalog))
        return rkv_fail(error, RKV_PROTOCOL, "a catalog of namespaces is malformed");
    enum rkv_status status = rkv_renamer_offer(call->context->service->renamer, catalog, error);
    /* The client offers it again, to whichever server is the primary by then. */
    return status == RKV_OUTCOME_UNKNOWN ? RKV_UNAVAILABLE : status;
}

struct catalog_listing {
    struct rkv_catalog catalog;
    struct rkv_namespace_counts counts[RKV_NAMESPACE_NUMBERS];
    struct rkv_catalog_bytes encoded;
    uint8_t reply[sizeof(struct rkv_catalog_report) + RKV_CATALOG_BYTES_MAX +
                  RKV_NAMESPACE_NUMBERS * sizeof(struct rkv_namespace_counts)];
};

static size_t write_reply(struct rkv_service *service, struct catalog_listing *listing)
{
    rkv_stats_count_namespaces(service, &listing->catalog, listing->counts);
    struct rkv_bytes catalog = rkv_catalog_encode(&listing->catalog, &listing->encoded);
    struct rkv_catalog_report report = {.room_bytes = rkv_namespaces_room_bytes(service->engine),
                                        .catalog_bytes = (uint32_t)catalog.size};
    if (service->member)
        report.refusal = rkv_authority_check_write(rkv_member_authority(service->member),
                                                   rkv_catalog_key(), NULL);
    memcpy(listing->reply, &report, sizeof report);
    rkv_copy(listing->reply + sizeof report, catalog);
    size_t used = sizeof report + catalog.size;
    for (unsigned number = 0; number <= RKV_NAMESPACES_MAX; number++) {
        const struct rkv_catalog_entry *entry = &listing->catalog.entries[number];
        if (!rkv_catalog_counts(&listing->catalog, number))
            continue;
        struct rkv_namespace_counts *counts = &listing->counts[number];
        if (entry->state == RKV_CATALOG_DROPPED)
            counts->emptied = rkv_renamer_has_emptied(service->renamer, entry->id);
        else if (number && entry->state == RKV_CATALOG_UNUSED)
            counts->emptied =
                !(rkv_namespaces_homes_in_use(service->engine) >> rkv_database_at(number) & 1);
        memcpy(listing->reply + used, counts, sizeof *counts);
        used += sizeof *counts;
    }
    return used;
}

enum rkv_status rkv_handle_namespaces(struct rkv_call *call, const struct rkv_frame *frame)
{
    struct rkv_service *service = call->context->service;
    struct rkv_error *error = &call->request.error;
    call->epoch = service->member ? frame->header.epoch : 0;
    enum rkv_status status = rkv_call_check_epoch(call);
    /* With an epoch, the client counts on this member as its shard's primary. */
    if (status == RKV_OK && (call->epoch || frame->data.size))
        status = rkv_route_check_serving(service, (struct rkv_bytes){0}, error);
    if (status != RKV_OK)
        return status;
    struct catalog_listing *listing = call->memory = malloc(sizeof *listing);
    if (!listing)
        return rkv_fail_no_memory(error);
    if (frame->data.size && (status = offer(call, frame->data, &listing->catalog)) != RKV_OK)
        return status;
    rkv_call_reply(call, (struct rkv_bytes){listing->reply, write_reply(service, listing)});
    return RKV_OK;
}
