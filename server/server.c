#include "server/server.h"

#include <inttypes.h>
#include <signal.h>
#include <stdlib.h>

#include "common/base/clock.h"
#include "common/base/text.h"
#include "common/base/util.h"
#include "common/verbs/cm.h"
#include "server/cluster/identity.h"
#include "server/cluster/member.h"
#include "server/config/directories.h"
#include "server/config/namespaces.h"
#include "server/config/placement.h"
#include "server/config/resolve.h"
#include "server/config/shards.h"
#include "server/config/tls.h"
#include "server/frontend/deletions.h"
#include "server/frontend/native/port.h"
#include "server/frontend/redis/port.h"
#include "server/frontend/renamer.h"
#include "server/frontend/stats.h"
#include "server/frontend/tuning.h"
#include "server/metrics/monitor.h"
#include "server/net/descriptors.h"
#include "server/net/rdma/listener.h"
#include "server/net/sockets.h"
#include "server/runtime/report.h"
#include "server/shards/check.h"
#include "server/storage/settle.h"
#include "server/storage/slots.h"

/* An empty section, which spares a static shard the wait for the others' maps. */
#define SHARDS_AGREE "shards.agree"

/* A process that is dying has the data directory and the RDMA ports for a moment longer. */
#define DYING_NS (30 * RKV_NS_PER_S)
#define DYING_PAUSE_NS (20 * RKV_NS_PER_MS)

struct rkv_server {
    struct rkv_config *config;
    struct rkv_image *image; /* while it starts from one */
    enum rkv_start start;
    struct rkv_addresses addresses;
    struct rkv_placement placement;
    struct rkv_membership cluster;       /* if the configuration has shards */
    struct rkv_member *member;           /* if it has etcd */
    struct rkv_shard_check *shard_check; /* if it has shards */
    struct rkv_authenticator *authenticator;
    struct rkv_certificate *certificate;
    struct rkv_sockets *sockets;
    struct rkv_monitor *monitor;
    struct rkv_disk *disk;
    uint64_t stamp; /* of the disk, as it last said */
    struct rkv_engine *engine;
    struct rkv_engine *saved_engine; /* unmapping it takes long, so no client waits for that */
    struct rkv_worker *workers[RKV_WORKERS_MAX];
    struct rkv_service service;
    struct rkv_frontend native_port, resp_port;
    struct rkv_rdma_listener *rdma;
};

static const char *const durabilities[] = {"none", "async", "sync"};

static unsigned ticks(uint64_t ms)
{
    return (unsigned)((ms + RKV_TICK_MS - 1) / RKV_TICK_MS);
}

static enum rkv_status find_place(struct rkv_server *server, struct rkv_error *error)
{
    const struct rkv_config *config = server->config;
    if (*config->etcd) {
        char address[RKV_SHARD_NAME_BYTES];
        enum rkv_status status = rkv_config_advertised(config, address, error);
        return status == RKV_OK ? rkv_member_open(config, address, &server->member, error) : status;
    }
    enum rkv_status status =
        *config->shards ? rkv_config_membership(config, &server->cluster, error) : RKV_OK;
    if (status != RKV_OK || config->durability == RKV_DURABILITY_NONE)
        return status;
    return rkv_identity_check_absent(config->data_dir, error);
}

/* Early, so that a mistake in an address shows before a long recovery. */
static enum rkv_status claim_addresses(struct rkv_server *server, struct rkv_error *error)
{
    struct rkv_config *config = server->config;
    struct rkv_addresses *addresses = &server->addresses;
    enum rkv_status status = rkv_config_addresses(config, addresses, error);
    if (status == RKV_OK)
        status = rkv_config_resolve_socket(config, error);
    if (status == RKV_OK)
        status = rkv_sockets_open(config, server->image, &server->sockets, error);
    for (unsigned i = 0; status == RKV_OK && i < addresses->count; i++) {
        status = rkv_sockets_listen_tcp(server->sockets, &server->native_port, addresses->list[i],
                                        (uint16_t)config->port, "--port", error);
        /* The last of the default addresses is IPv6's, which a machine may lack. */
        if (status == RKV_UNSUPPORTED && !*config->bind && i > 0) {
            addresses->count--;
            status = RKV_OK;
        }
    }
    for (unsigned i = 0; status == RKV_OK && config->resp_port && i < addresses->count; i++)
        status = rkv_sockets_listen_tcp(server->sockets, &server->resp_port, addresses->list[i],
                                        (uint16_t)config->resp_port, "--resp-port", error);
    return status == RKV_OK ? rkv_sockets_listen_unix(server->sockets, &server->native_port,
                                                      config->socket, error)
                            : status;
}

static void drop_memory(struct rkv_server *server, const char *why)
{
    rkv_report(RKV_WARNING, "the last server's cache is not kept: %s", why);
    rkv_image_drop(server->image, RKV_KEPT_MEMORY);
}

static void note_stamp(void *context, uint64_t stamp, uint64_t next)
{
    struct rkv_server *server = context;
    server->stamp = next;
    if (!rkv_image_holds(server->image, RKV_KEPT_MEMORY))
        return;
    if (rkv_image_has_stamp(server->image, stamp))
        rkv_image_set_stamps(server->image, stamp, next); /* for whoever tries after a failure */
    else
        drop_memory(server, "the data directory has changed since, or was not closed cleanly");
}

static enum rkv_status open_engine(struct rkv_server *server, struct rkv_engine_options options,
                                   struct rkv_error *error)
{
    struct rkv_image *image = server->image;
    if (!rkv_image_holds(image, RKV_KEPT_MEMORY))
        return rkv_engine_open(&options, &server->engine, error);
    options.image = image;
    enum rkv_status status = rkv_engine_open(&options, &server->engine, error);
    if (status == RKV_OK || server->start == RKV_AFTER_PREDECESSOR)
        return status;
    drop_memory(server, error->text);
    options.image = NULL;
    return rkv_engine_open(&options, &server->engine, error);
}

static enum rkv_status open_data(struct rkv_server *server, struct rkv_error *error)
{
    const struct rkv_config *config = server->config;
    const char *more[RKV_PATHS_MAX];
    rkv_config_list_drives(config, more);
    bool durable = config->durability != RKV_DURABILITY_NONE;
    struct rkv_disk_options disk = {
        .directory = config->data_dir,
        .more_directories = more,
        .budget_bytes = durable ? config->disk_budget : 0,
        .evicts = durable && config->when_disk_full == RKV_WHEN_FULL_EVICT,
        .backup_directory = config->backup_dir,
        .sync = config->durability == RKV_DURABILITY_SYNC,
        .try_io_uring = config->io_uring == RKV_IO_URING_AUTO,
        .lanes = (unsigned)config->threads + 1,
        .log_bytes_max = config->log_size,
        .now_ms = rkv_server_ms,
        .stamped = note_stamp,
        .stamp_context = server,
    };
    if (server->member)
        disk.sharing = rkv_member_sharing(server->member);
    if (durable) {
        enum rkv_status status = rkv_disk_open(&disk, &server->disk, error);
        if (status == RKV_OK)
            status = rkv_disk_claim_slots(server->disk, config->data_dir,
                                          *config->shards ? &server->cluster : NULL, error);
        if (status != RKV_OK)
            return status;
    }
    struct rkv_engine_options engine = {
        .memory_bytes = config->memory,
        .slice_bytes = config->slice_size,
        .huge_pages = (enum rkv_huge_pages)config->huge_pages,
        .lanes = disk.lanes,
        .disk = server->disk,
        .directory = config->data_dir,
        .sync = disk.sync,
        .evict = config->when_full == RKV_WHEN_FULL_EVICT,
        .disk_budget_bytes = disk.budget_bytes,
        .evict_from_disk = disk.evicts,
        .pin_percent = (unsigned)config->pin_percent,
        .authority = server->member ? rkv_member_authority(server->member) : NULL,
    };
    enum rkv_status status = open_engine(server, engine, error);
    if (status != RKV_OK || !server->member)
        return status;
    return rkv_member_attach(server->member, server->disk, server->engine, error);
}

static enum rkv_status start_namespaces(struct rkv_server *server, struct rkv_error *error)
{
    struct rkv_catalog catalog;
    enum rkv_status status = rkv_config_namespaces(server->config, &catalog, error);
    if (status != RKV_OK)
        return status;
    if (*server->config->namespaces && !rkv_namespaces_generation(server->engine)) {
        rkv_namespaces_announce(server->engine, &catalog);
        rkv_namespaces_conclude(server->engine, true);
    }
    return rkv_renamer_open(&server->service, error);
}

/* A static shard that has no disk, or is back from a backup, lacks changes that the others have. */
static void learn_namespaces(void *argument, const struct rkv_catalog *catalog)
{
    struct rkv_server *server = argument;
    struct rkv_error error;
    uint64_t generation = rkv_namespaces_generation(server->engine);
    if (catalog->generation <= generation)
        return;
    if (!generation && *server->config->namespaces)
        rkv_report(RKV_WARNING,
                   "--namespaces has no effect, since `kvctl namespace` has changed the "
                   "other shards' and this one takes theirs");
    if (rkv_renamer_offer(server->service.renamer, catalog, &error) != RKV_OK)
        rkv_report(RKV_WARNING, "cannot take another shard's namespaces: %s", error.text);
    rkv_renamer_await(server->service.renamer);
}

static enum rkv_status start_workers(struct rkv_server *server, struct rkv_error *error)
{
    const struct rkv_config *config = server->config;
    enum rkv_status status = RKV_OK;
    for (unsigned i = 0; status == RKV_OK && i < config->threads; i++)
        status = rkv_worker_start(i, config->io_uring == RKV_IO_URING_AUTO,
                                  config->poll_us * RKV_NS_PER_US, &server->workers[i], error);
    if (status == RKV_OK)
        status = rkv_placement_pin(&server->placement, server->workers, (unsigned)config->threads,
                                   error);
    server->service = (struct rkv_service){
        .engine = server->engine,
        .disk = server->disk,
        .authenticator = server->authenticator,
        .certificate = server->certificate,
        .workers = server->workers,
        .worker_count = (unsigned)config->threads,
        .socket_path = config->socket,
        .durability = durabilities[config->durability],
        .cluster_name = config->cluster_name,
        .cluster = *config->shards ? &server->cluster : NULL,
        .member = server->member,
        .shard_check = server->shard_check,
    };
    if (status == RKV_OK && !(server->service.deletions = rkv_deletions_open()))
        status = rkv_fail_no_memory(error);
    if (status == RKV_OK)
        status = rkv_contexts_open(&server->service, error);
    if (status == RKV_OK)
        status = rkv_tuning_open(&server->service, config, error);
    if (status == RKV_OK && config->resp_port)
        status = rkv_resp_open(&server->service, (unsigned)config->resp_port, config->resp_memory,
                               &server->resp_port, error);
    return status;
}

static void describe(const struct rkv_server *server)
{
    const struct rkv_config *config = server->config;
    const struct rkv_geometry *geometry = &rkv_engine_arena(server->engine)->geometry;
    rkv_report(RKV_INFO, "rdmakv %s: an arena of %s in %u slice%s; %u worker%s, waiting in %s",
               rkv_version(), rkv_size_text(geometry->arena_bytes).text, geometry->slice_count,
               geometry->slice_count == 1 ? "" : "s", (unsigned)config->threads,
               config->threads == 1 ? "" : "s",
               rkv_loop_describe(rkv_worker_loop(server->workers[0])));
    if (server->disk)
        rkv_report(RKV_INFO, "durability %s, in %s", durabilities[config->durability],
                   config->data_dir);
    else
        rkv_report(RKV_INFO,
                   "durability none: the data ends with this process, and a full arena %s",
                   config->when_full == RKV_WHEN_FULL_EVICT ? "evicts" : "refuses writes");
    if (*config->shards) {
        const struct rkv_membership *cluster = &server->cluster;
        char slots[200];
        rkv_map_format_slots(&cluster->map, cluster->self, slots, sizeof slots);
        rkv_report(RKV_INFO, "shard %u of %u, known as %s, with the slots %s", cluster->self + 1,
                   cluster->map.count, cluster->map.shards[cluster->self].name, slots);
    }
    rkv_report(RKV_INFO, "serving local://%s", config->socket);
    for (unsigned i = 0; i < server->addresses.count; i++)
        rkv_report(RKV_INFO, "serving %s://%s", server->native_port.scheme,
                   rkv_cm_name((const struct sockaddr *)&server->addresses.list[i]).text);
    if (config->resp_port)
        rkv_report(RKV_INFO, "serving Redis clients on port %u of the same addresses",
                   (unsigned)config->resp_port);
    if (!rkv_config_serves_rdma(config))
        rkv_report(RKV_INFO, "not serving RDMA%s",
                   config->rdma ? ", which asks for no certificate; it needs a --secret-file"
                                : ", because of --rdma off");
}

static bool may_expose_arena(void *engine)
{
    return rkv_engine_expect_remote_readers(engine);
}

static enum rkv_status open_rdma(struct rkv_server *server, struct rkv_error *error)
{
    const struct rkv_config *config = server->config;
    const struct rkv_arena *arena = rkv_engine_arena(server->engine);
    struct rkv_rdma_options rdma = {
        .frontend = &server->native_port,
        .authenticator = server->authenticator,
        .workers = server->workers,
        .worker_count = (unsigned)config->threads,
        .arena = arena->base,
        .geometry = &arena->geometry,
        .may_expose = may_expose_arena,
        .context = server->engine,
        .iwarp_port = (uint16_t)config->iwarp_port,
        .traffic_class = (uint8_t)config->traffic_class,
        .addresses = server->addresses.list,
        .address_count = rkv_config_serves_rdma(config) ? server->addresses.count : 0,
        .connections_max = (unsigned)config->max_connections,
        .heartbeat_ticks = ticks(config->heartbeat_ms),
    };
    server->native_port = rkv_native_frontend(&server->service);
    describe(server);
    enum rkv_status status = rkv_rdma_listener_open(&rdma, &server->rdma, error);
    server->service.rdma = server->rdma;
    if (status == RKV_OK && server->certificate &&
        rkv_rdma_listener_service(server->rdma) == RKV_RDMA_SERVED)
        rkv_report(RKV_WARNING, "RDMA is not encrypted; --rdma off leaves only TLS on the network");
    return status;
}

/* The signal waits until the server runs, and would then end it. */
static bool is_told_to_stop(void)
{
    sigset_t pending;
    return !sigpending(&pending) &&
           (sigismember(&pending, SIGTERM) == 1 || sigismember(&pending, SIGINT) == 1);
}

/* Until here, the last server's memory and connections are as it left them. */
static enum rkv_status claim_image(struct rkv_server *server, struct rkv_error *error)
{
    struct rkv_image *image = server->image;
    rkv_resp_carry(&server->resp_port, image);
    if (rkv_image_holds(image, RKV_KEPT_MEMORY))
        rkv_namespace_reads_carry(&server->service, image);
    enum rkv_status status = rkv_image_check(image, error);
    if (status != RKV_OK)
        return status;
    if (server->start == RKV_AFTER_PREDECESSOR && is_told_to_stop())
        return rkv_fail(error, RKV_CANCELLED, "told to stop before it had taken over");
    if (!rkv_image_claim(image) && server->start != RKV_AFTER_FAILED_SUCCESSOR)
        return rkv_fail(error, RKV_UNAVAILABLE,
                        "the old server has stopped waiting for this one, and goes on");
    bool evicted;
    if (rkv_image_holds(image, RKV_KEPT_MEMORY))
        rkv_report(RKV_INFO, "kept the last server's cache, with %" PRIu64 " keys",
                   rkv_cache_count(&server->engine->cache, &evicted).keys);
    return RKV_OK;
}

static enum rkv_status begin_serving(struct rkv_server *server, struct rkv_error *error)
{
    struct rkv_image *image = server->image;
    enum rkv_status status = rkv_engine_start_janitor(server->engine, error);
    if (status == RKV_OK && rkv_image_holds(image, RKV_KEPT_MEMORY))
        rkv_deletions_resume(&server->service, image);
    if (status == RKV_OK)
        status = start_namespaces(server, error);
    if (status == RKV_OK && rkv_image_holds(image, RKV_KEPT_CONNECTION))
        rkv_resp_adopt(&server->resp_port, image);
    if (status == RKV_OK)
        status = rkv_rdma_listener_start(server->rdma, error);
    if (status == RKV_OK)
        status = rkv_sockets_start(server->sockets, server->workers,
                                   (unsigned)server->config->threads, error);
    if (status == RKV_OK && server->shard_check)
        status = rkv_shard_check_start(server->shard_check, server->service.boot_id,
                                       image && rkv_image_has(image, SHARDS_AGREE),
                                       learn_namespaces, server, error);
    return status == RKV_OK && server->member ? rkv_member_start(server->member, error) : status;
}

/* Halt it after a failure. */
static enum rkv_status run(struct rkv_server *server, struct rkv_error *error)
{
    struct rkv_config *config = server->config;
    struct rkv_image *image = server->image;
    /* In a short pause a probe waits for its answer, and is not told that no one is ready. */
    bool monitors_late =
        server->start != RKV_AFTER_STOP && server->start != RKV_AFTER_LOST_PREDECESSOR;
    if (rkv_image_holds(image, RKV_KEPT_MEMORY))
        rkv_server_clock_carry(image);
    enum rkv_status status = find_place(server, error);
    if (status == RKV_OK && *config->shards)
        status = rkv_shard_check_open(&server->cluster, config->secret_file,
                                      rkv_config_tls_files(config), &server->shard_check, error);
    if (status == RKV_OK && !server->authenticator)
        status = rkv_authenticator_open(config->secret_file, config->read_only_secret_file,
                                        &server->authenticator, error);
    if (status == RKV_OK && !server->certificate)
        status = rkv_certificate_open(config, &server->certificate, error);
    if (status == RKV_OK)
        status = claim_addresses(server, error);
    if (status == RKV_OK && config->metrics_port && !monitors_late)
        status = rkv_monitor_open(config, &server->addresses, image, NULL, &server->monitor, error);
    if (status == RKV_OK) {
        rkv_placement_choose(config, &server->addresses, &server->placement);
        status = open_data(server, error);
    }
    if (status == RKV_OK)
        status = start_workers(server, error);
    if (status == RKV_OK)
        status = open_rdma(server, error);
    if (status == RKV_OK)
        status = rkv_descriptors_check(config, error);
    if (status == RKV_OK && image)
        status = claim_image(server, error);
    if (status == RKV_OK)
        status = begin_serving(server, error);
    if (status == RKV_OK && config->metrics_port && monitors_late)
        status = rkv_monitor_open(config, &server->addresses, image, &server->service,
                                  &server->monitor, error);
    if (status == RKV_OK)
        rkv_monitor_serving(server->monitor, &server->service);
    server->image = NULL;
    return status;
}

void rkv_server_reload(struct rkv_server *server)
{
    rkv_authenticator_reload(server->authenticator);
    rkv_certificate_reload(server->certificate);
}

/* ---- Stopping */

/* `successor` is the image of a live take-over, or NULL. */
static void end_connections(struct rkv_server *server, struct rkv_image *successor)
{
    rkv_monitor_stopping(server->monitor);
    rkv_member_retire(server->member);
    rkv_sockets_stop(server->sockets);
    if (successor) {
        rkv_contexts_hand_over(&server->service, successor);
        rkv_resp_carry(&server->resp_port, successor);
    } else {
        rkv_contexts_drain(&server->service, RKV_PORT_RESP);
        rkv_contexts_drain(&server->service, RKV_PORT_NATIVE);
    }
}

/* Leaves only the settings, the secrets and a saved engine. `image` may be NULL. */
static enum rkv_status halt(struct rkv_server *server, struct rkv_image *image, bool live,
                            struct rkv_error *error)
{
    /* A member's cache is good only for the role that it gives up as it stops. */
    bool keeps_cache = image && !server->member;
    end_connections(server, live ? image : NULL);
    rkv_renamer_stop(server->service.renamer);
    unsigned unfinished = rkv_deletions_await(server->service.deletions);
    if (unfinished && !(keeps_cache && live))
        rkv_report(RKV_WARNING, "deletions by prefix that are left unfinished: %u", unfinished);
    rkv_rdma_listener_close(server->rdma);
    if (keeps_cache) {
        rkv_namespace_reads_carry(&server->service, image);
        rkv_engine_await_sweep(server->engine);
    }
    if (keeps_cache && live)
        rkv_engine_suspend_janitor(server->engine);
    else if (server->engine)
        rkv_engine_stop_janitor(server->engine);
    rkv_resp_close(&server->resp_port);
    rkv_contexts_close(&server->service);
    for (unsigned i = 0; i < RKV_WORKERS_MAX; i++)
        rkv_worker_stop(server->workers[i]);
    if (live && server->shard_check && rkv_shard_check_all(server->shard_check, NULL) == RKV_OK)
        rkv_image_append(image, SHARDS_AGREE, NULL, 0);
    rkv_shard_check_close(server->shard_check);
    rkv_renamer_close(server->service.renamer);
    /* The arena dies before the data directory and the addresses are free for a successor. */
    if (keeps_cache) {
        rkv_server_clock_carry(image);
        rkv_deletions_save(server->service.deletions, image);
        rkv_engine_save(server->engine, image);
        server->saved_engine = server->engine;
    } else {
        rkv_engine_close(server->engine);
    }
    enum rkv_status status = server->disk ? rkv_disk_close(server->disk, error) : RKV_OK;
    if (image && status == RKV_OK)
        rkv_image_set_stamps(image, server->stamp, server->stamp);
    if (image)
        rkv_sockets_save(server->sockets, image);
    if (image && !live)
        rkv_monitor_save(server->monitor, image);
    rkv_member_close(server->member);
    rkv_monitor_close(server->monitor);
    if (live) /* for the case that it goes on */
        rkv_tuning_copy(server->service.tuning, server->config);
    rkv_tuning_close(server->service.tuning);
    rkv_deletions_close(server->service.deletions);
    rkv_sockets_close(server->sockets);
    *server = (struct rkv_server){.config = server->config,
                                  .authenticator = server->authenticator,
                                  .certificate = server->certificate,
                                  .saved_engine = server->saved_engine};
    return status;
}

/* ---- Starting, and going on */

static enum rkv_status run_when_free(struct rkv_server *server, struct rkv_image *image,
                                     enum rkv_start start, struct rkv_error *error)
{
    bool waits = start == RKV_AFTER_LOST_PREDECESSOR || start == RKV_AFTER_FAILED_SUCCESSOR;
    for (uint64_t until_ns = rkv_now_ns() + DYING_NS;;) {
        server->image = image;
        server->start = start;
        /* A member steps it as it opens. */
        if (waits && *server->config->etcd)
            rkv_server_clock_reset();
        enum rkv_status status = run(server, error);
        if (status != RKV_BUSY || !waits || rkv_now_ns() > until_ns)
            return status;
        (void)halt(server, NULL, false, NULL);
        struct timespec pause = rkv_timespec(DYING_PAUSE_NS);
        (void)nanosleep(&pause, NULL); /* cut short, it only tries sooner */
    }
}

enum rkv_status rkv_server_start(struct rkv_config *config, struct rkv_image *image,
                                 enum rkv_start start, struct rkv_server **server,
                                 struct rkv_error *error)
{
    struct rkv_server *made = calloc(1, sizeof *made);
    if (!made)
        return rkv_fail(error, RKV_NO_RESOURCES, "out of memory");
    made->config = config;
    enum rkv_status status = run_when_free(made, image, start, error);
    if (status == RKV_OK)
        *server = made;
    else
        rkv_server_stop(made, NULL);
    return status;
}

enum rkv_status rkv_server_suspend(struct rkv_server *server, struct rkv_image *image, bool live,
                                   struct rkv_error *error)
{
    /* What can be done while clients are still served. */
    rkv_engine_await_sweep(server->engine);
    if (server->disk)
        rkv_disk_settle(server->disk);
    if (live)
        rkv_monitor_save(server->monitor, image);
    return halt(server, image, live, error);
}

static void close_saved_engine(struct rkv_server *server)
{
    rkv_engine_close(server->saved_engine);
    server->saved_engine = NULL;
}

enum rkv_status rkv_server_resume(struct rkv_server *server, struct rkv_image *image,
                                  struct rkv_error *error)
{
    /* There may be no room for two arenas. */
    if (!rkv_image_holds(image, RKV_KEPT_MEMORY))
        close_saved_engine(server);
    enum rkv_status status = run_when_free(server, image, RKV_AFTER_FAILED_SUCCESSOR, error);
    if (status == RKV_OK)
        close_saved_engine(server);
    return status;
}

enum rkv_status rkv_server_stop(struct rkv_server *server, struct rkv_error *error)
{
    enum rkv_status status = halt(server, NULL, false, error);
    close_saved_engine(server);
    rkv_certificate_close(server->certificate);
    rkv_authenticator_close(server->authenticator);
    free(server);
    return status;
}
