#include "server/frontend/redis/port.h"

#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

#include "common/base/text.h"
#include "server/frontend/redis/carry.h"
#include "server/frontend/redis/commands/commands.h"
#include "server/frontend/redis/databases.h"
#include "server/frontend/redis/deadlines.h"
#include "server/frontend/redis/script/scripts.h"
#include "server/frontend/stats.h"
#include "server/runtime/report.h"

static void refuse(int fd, enum rkv_status status, const char *why)
{
    (void)status;
    char line[RKV_ERROR_BYTES];
    size_t length = rkv_format(line, sizeof line, "-ERR %s\r\n", why);
    (void)send(fd, line, length, MSG_NOSIGNAL); /* a courtesy, to a peer that may be gone */
    close(fd);
}

/* If not, it has been freed. */
static bool is_admitted(struct rkv_resp_client *client)
{
    static const struct rkv_connection_ops ops = {RKV_PORT_RESP, rkv_client_serve, rkv_client_tick,
                                                  rkv_client_wind_down, rkv_client_delays_swap};
    struct rkv_error error;
    struct rkv_certificate *certificate = client->resp->service->certificate;
    enum rkv_status status =
        rkv_certificate_accept(certificate, client->fd, RKV_SPEAKS_REDIS, 0, &client->tls, &error);
    if (status == RKV_OK)
        status = rkv_connection_admit(&client->base, &ops, client->base.context, &error);
    if (status == RKV_OK)
        return true;
    rkv_report(RKV_WARNING, "refusing redis://%s: %s", client->address, error.text);
    refuse(client->fd, status, status == RKV_BUSY ? "max number of clients reached" : error.text);
    rkv_certificate_release(certificate, client->tls);
    free(client);
    return false;
}

static void admit(struct rkv_task *task)
{
    struct rkv_resp_client *client = RKV_CONTAINER(task, struct rkv_resp_client, base.turn);
    if (is_admitted(client))
        rkv_client_watch(client, false);
}

/* NULL if it had to be refused. */
static struct rkv_resp_client *make_client(struct rkv_resp *resp, unsigned number, int fd)
{
    struct rkv_resp_client *client = malloc(sizeof *client);
    if (!client) {
        refuse(fd, RKV_NO_RESOURCES, "the server is out of memory");
        return NULL;
    }
    *client = (struct rkv_resp_client){
        .base = {.turn.run = admit, .context = &resp->service->contexts[number]},
        .resp = resp,
        .buffers = &resp->buffers[number],
        .fd = fd,
        .access = rkv_first_access(resp->service),
        .slot = RKV_NO_SLOT,
        .in.starved = true,
        .out.spare = &resp->buffers[number].output,
        .id = ++resp->last_id,
        .opened_ms = rkv_server_ms()};
    rkv_list_init(&client->calls);
    return client;
}

static void accept_client(const struct rkv_frontend *frontend, struct rkv_worker *worker, int fd,
                          enum rkv_transport_kind via, const char *name)
{
    (void)via;
    struct rkv_resp_client *client = make_client(frontend->context, rkv_worker_number(worker), fd);
    if (!client)
        return;
    rkv_format(client->address, sizeof client->address, "%s", name + strlen("redis://"));
    rkv_worker_post(worker, &client->base.turn);
}

struct adoption {
    struct rkv_resp *resp;
    struct rkv_image *image;
    struct rkv_bytes records;
    size_t cursor, left;
    unsigned worker;
};

static void adopt_share(void *context)
{
    struct adoption *adoption = context;
    size_t share = adoption->left / (adoption->resp->service->worker_count - adoption->worker);
    adoption->left -= share;
    for (struct rkv_bytes record; share-- && rkv_client_next_record(&adoption->records, &record);) {
        int fd = rkv_image_take_next(adoption->image, RKV_KEPT_CONNECTION, &adoption->cursor);
        /* Only clients in the clear are handed over. */
        if (fd >= 0 && adoption->resp->service->certificate) {
            refuse(fd, RKV_DENIED, "this port of kvserver now needs TLS");
            continue;
        }
        struct rkv_resp_client *client =
            fd < 0 ? NULL : make_client(adoption->resp, adoption->worker, fd);
        if (client)
            rkv_format(client->address, sizeof client->address, "(taken over)");
        if (client && is_admitted(client))
            rkv_client_restore(client, record);
    }
}

void rkv_resp_adopt(const struct rkv_frontend *frontend, struct rkv_image *image)
{
    struct adoption adoption = {frontend->context, image,
                                .records = rkv_image_find(image, RKV_RESP_CLIENTS_SECTION)};
    for (struct rkv_bytes rest = adoption.records, record; rkv_client_next_record(&rest, &record);)
        adoption.left++;
    for (; adoption.resp && adoption.left; adoption.worker++)
        rkv_worker_call(adoption.resp->service->workers[adoption.worker], adopt_share, &adoption);
}

void rkv_resp_carry(const struct rkv_frontend *frontend, struct rkv_image *image)
{
    struct rkv_resp *resp = frontend->context;
    if (resp && rkv_image_has(image, "redis.last_id"))
        RKV_CARRY(image, "redis.last_id", resp->last_id);
    if (resp)
        rkv_script_cache_carry(resp->scripts->cache, image);
}

static void measure_rate(struct rkv_command_rate *rate, const struct rkv_service *service)
{
    uint64_t now_ns = rkv_now_ns(), ms = (now_ns - rate->since_ns) / RKV_NS_PER_MS;
    if (ms < 1000)
        return;
    uint64_t commands = rkv_stats_count(service, RKV_PORT_RESP, RKV_COUNT_COMMANDS);
    rate->per_second = (commands - rate->commands_then) * 1000 / ms;
    rate->commands_then = commands;
    rate->since_ns = now_ns;
}

static void tick(struct rkv_poller *poller)
{
    struct rkv_resp *resp = RKV_CONTAINER(poller, struct rkv_resp, memory_poller);
    rkv_resp_memory_tick(&resp->memory);
    measure_rate(&resp->rate, resp->service);
}

static void start_ticking(void *context)
{
    struct rkv_resp *resp = context;
    rkv_worker_add_poller(resp->service->workers[0], &resp->memory_poller);
}

static void stop_ticking(void *context)
{
    rkv_worker_remove_poller(&((struct rkv_resp *)context)->memory_poller);
}

enum rkv_status rkv_resp_open(struct rkv_service *service, unsigned port, uint64_t memory_bytes,
                              struct rkv_frontend *frontend, struct rkv_error *error)
{
    struct rkv_resp *resp = aligned_alloc(_Alignof(struct rkv_resp), sizeof *resp);
    struct rkv_cursors *cursors = rkv_cursors_open(service->boot_id);
    struct rkv_scripts *scripts = rkv_scripts_open(service->boot_id);
    if (!resp || !cursors || !scripts) {
        rkv_scripts_close(scripts);
        rkv_cursors_close(cursors);
        free(resp);
        return rkv_fail(error, RKV_NO_RESOURCES, "no memory for the Redis port");
    }
    rkv_commands_install();
    *resp = (struct rkv_resp){.service = service,
                              .port = port,
                              .memory_poller.tick = tick,
                              .rate.since_ns = rkv_now_ns(),
                              .cursors = cursors,
                              .scripts = scripts};
    rkv_resp_memory_init(&resp->memory, memory_bytes,
                         rkv_engine_arena(service->engine)->geometry.arena_bytes);
    rkv_worker_call(service->workers[0], start_ticking, resp);
    *frontend = (struct rkv_frontend){.context = resp,
                                      .scheme = "redis",
                                      .refusals = &service->refusals,
                                      .accept = accept_client,
                                      .refuse = refuse};
    return RKV_OK;
}

void rkv_resp_close(struct rkv_frontend *frontend)
{
    struct rkv_resp *resp = frontend->context;
    if (!resp)
        return;
    rkv_worker_call(resp->service->workers[0], stop_ticking, resp);
    for (unsigned i = 0; i < resp->service->worker_count; i++) {
        free(resp->buffers[i].input);
        free(resp->buffers[i].output);
    }
    rkv_scripts_close(resp->scripts);
    rkv_cursors_close(resp->cursors);
    free(resp);
}
