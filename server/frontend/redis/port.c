#include "server/frontend/redis/port.h"

#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

#include "common/base/text.h"
#include "server/frontend/redis/commands/commands.h"
#include "server/frontend/redis/deadlines.h"
#include "server/runtime/report.h"

static void refuse(int fd, enum rkv_status status, const char *why)
{
    (void)status;
    char line[RKV_ERROR_BYTES];
    size_t length = rkv_format(line, sizeof line, "-ERR %s\r\n", why);
    (void)send(fd, line, length, MSG_NOSIGNAL); /* a courtesy, to a peer that may be gone */
    close(fd);
}

static void admit(struct rkv_task *task)
{
    static const struct rkv_connection_ops ops = {RKV_PORT_RESP, rkv_client_serve, rkv_client_tick,
                                                  rkv_client_wind_down, NULL};
    struct rkv_resp_client *client = RKV_CONTAINER(task, struct rkv_resp_client, base.turn);
    struct rkv_error error;
    struct rkv_certificate *certificate = client->resp->service->certificate;
    enum rkv_status status =
        rkv_certificate_accept(certificate, client->fd, RKV_SPEAKS_REDIS, 0, &client->tls, &error);
    if (status == RKV_OK)
        status = rkv_connection_admit(&client->base, &ops, client->base.context, &error);
    if (status == RKV_OK) {
        rkv_client_watch(client, false);
        return;
    }
    rkv_report(RKV_WARNING, "refusing redis://%s: %s", client->address, error.text);
    refuse(client->fd, status, status == RKV_BUSY ? "max number of clients reached" : error.text);
    rkv_certificate_release(certificate, client->tls);
    free(client);
}

static void accept_client(const struct rkv_frontend *frontend, struct rkv_worker *worker, int fd,
                          enum rkv_transport_kind via, const char *name)
{
    (void)via;
    struct rkv_resp *resp = frontend->context;
    struct rkv_resp_client *client = malloc(sizeof *client);
    if (!client) {
        refuse(fd, RKV_NO_RESOURCES, "the server is out of memory");
        return;
    }
    unsigned number = rkv_worker_number(worker);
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
    rkv_format(client->address, sizeof client->address, "%s", name + strlen("redis://"));
    rkv_worker_post(worker, &client->base.turn);
}

static void tick(struct rkv_poller *poller)
{
    rkv_resp_memory_tick(&RKV_CONTAINER(poller, struct rkv_resp, memory_poller)->memory);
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
    if (!resp || !cursors) {
        rkv_cursors_close(cursors);
        free(resp);
        return rkv_fail(error, RKV_NO_RESOURCES, "no memory for the Redis port");
    }
    *resp = (struct rkv_resp){
        .service = service, .port = port, .memory_poller.tick = tick, .cursors = cursors};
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
    rkv_cursors_close(resp->cursors);
    free(resp);
}
