#include "server/cluster/admin/admin.h"

#include <sodium.h>
#include <stdlib.h>

#include "server/cluster/admin/status.h"
#include "server/runtime/thread.h"

#define REQUESTS_MAX 32
#define READ_TIMEOUT_MS 2500 /* enough for etcd to elect a leader */
#define ALARM_TIMEOUT_MS 1000
#define SWAP_TIMEOUT_MS 4000
#define CONFLICTS_MAX 20

struct rkv_admin {
    struct rkv_registry *registry;
    struct rkv_thread thread;
    pthread_mutex_t mutex;
    pthread_cond_t wanted;
    struct rkv_list requests;
    unsigned waiting;
    bool closing;

    /* The thread's. */
    struct rkv_admin_command command;
    struct rkv_cluster_view view;
    struct rkv_plan plan;
};

/* RKV_CONDITION_FAILED proves that nothing was stored, so only then may it be tried again. */
static enum rkv_status try_once(struct rkv_admin *admin, struct rkv_admin_request *request)
{
    struct rkv_error *error = &request->error;
    uint64_t random;
    randombytes_buf(&random, sizeof random);
    enum rkv_status status =
        rkv_registry_read(admin->registry, NULL, 0, READ_TIMEOUT_MS, &admin->view, error);
    if (status != RKV_OK)
        return status;
    /* Before the plan, which would blame servers that a full etcd could not register. */
    if (rkv_registry_has_alarm(admin->registry, ALARM_TIMEOUT_MS, &request->etcd_fault) &&
        admin->command.action != RKV_ADMIN_STATUS)
        return rkv_fail(error, RKV_FULL, "%s", request->etcd_fault.text);
    status = rkv_plan_make(&admin->view, &admin->command, random | 1, &admin->plan, error);
    if (status != RKV_OK || !admin->plan.changes)
        return status;
    status = rkv_registry_swap(admin->registry, &admin->view, &admin->plan.config, SWAP_TIMEOUT_MS,
                               error);
    /* etcd may store the very write that fills it. */
    if (status == RKV_UNAVAILABLE || status == RKV_FULL)
        return rkv_fail_within(error, RKV_OUTCOME_UNKNOWN,
                               "the change may or may not take effect; see `status`");
    return status;
}

static enum rkv_status carry_out(struct rkv_admin *admin, struct rkv_admin_request *request)
{
    struct rkv_error *error = &request->error;
    enum rkv_status status = rkv_admin_command_parse(request->command, &admin->command, error);
    if (status != RKV_OK)
        return status;
    if (admin->command.action != RKV_ADMIN_STATUS && !request->may_change)
        return rkv_fail(error, RKV_DENIED, "a read-only client may not change the cluster");
    for (unsigned tries = 1; (status = try_once(admin, request)) == RKV_CONDITION_FAILED; tries++)
        if (tries == CONFLICTS_MAX)
            return rkv_fail(error, RKV_BUSY, "the cluster keeps changing; try again");
    if (status != RKV_OK)
        return status;
    request->answer = rkv_status_report(&admin->view, &admin->plan, request->etcd_fault.text);
    if (request->answer)
        return RKV_OK;
    return rkv_fail(error, admin->plan.changes ? RKV_OUTCOME_UNKNOWN : RKV_NO_RESOURCES,
                    "no memory for the answer");
}

/* NULL once it is closing. */
static struct rkv_admin_request *take_request(struct rkv_admin *admin)
{
    rkv_lock(&admin->mutex);
    while (!admin->waiting && !admin->closing)
        rkv_wait(&admin->wanted, &admin->mutex);
    struct rkv_list *node = rkv_list_take(&admin->requests);
    admin->waiting -= node != NULL;
    rkv_unlock(&admin->mutex);
    return node ? RKV_CONTAINER(node, struct rkv_admin_request, node) : NULL;
}

/* Otherwise requests would pile up while etcd is away, and run long after their clients gave up. */
static void turn_away_waiting(struct rkv_admin *admin, const struct rkv_error *why)
{
    struct rkv_list requests;
    rkv_list_init(&requests);
    rkv_lock(&admin->mutex);
    rkv_list_splice(&requests, &admin->requests);
    admin->waiting = 0;
    rkv_unlock(&admin->mutex);
    for (struct rkv_list *node; (node = rkv_list_take(&requests));) {
        struct rkv_admin_request *request = RKV_CONTAINER(node, struct rkv_admin_request, node);
        request->status = RKV_UNAVAILABLE;
        request->error = *why;
        request->done(request);
    }
}

static void *serve(void *argument)
{
    struct rkv_admin *admin = argument;
    for (struct rkv_admin_request *request; (request = take_request(admin));) {
        request->status = carry_out(admin, request);
        if (request->status == RKV_UNAVAILABLE)
            turn_away_waiting(admin, &request->error);
        request->done(request);
    }
    return NULL;
}

enum rkv_status rkv_admin_open(const struct rkv_registry_options *options, struct rkv_admin **admin,
                               struct rkv_error *error)
{
    struct rkv_admin *made = calloc(1, sizeof *made);
    if (!made)
        return rkv_fail(error, RKV_NO_RESOURCES, "no memory for the cluster's commands");
    rkv_mutex_init(&made->mutex);
    rkv_condition_init(&made->wanted);
    rkv_list_init(&made->requests);
    enum rkv_status status = rkv_registry_open(options, &made->registry, error);
    if (status == RKV_OK)
        status = rkv_thread_start(&made->thread, "rkv-admin", serve, made, error);
    if (status == RKV_OK)
        *admin = made;
    else
        rkv_admin_close(made);
    return status;
}

enum rkv_status rkv_admin_start(struct rkv_admin *admin, struct rkv_admin_request *request,
                                struct rkv_error *error)
{
    request->answer = NULL;
    rkv_lock(&admin->mutex);
    bool room = admin->waiting < REQUESTS_MAX;
    if (room) {
        rkv_list_append(&admin->requests, &request->node);
        admin->waiting++;
        rkv_wake_one(&admin->wanted);
    }
    rkv_unlock(&admin->mutex);
    return room ? RKV_OK : rkv_fail(error, RKV_BUSY, "%d cluster commands wait", REQUESTS_MAX);
}

void rkv_admin_close(struct rkv_admin *admin)
{
    if (!admin)
        return;
    rkv_lock(&admin->mutex);
    admin->closing = true;
    rkv_wake_one(&admin->wanted);
    rkv_unlock(&admin->mutex);
    rkv_thread_join(&admin->thread);
    rkv_registry_close(admin->registry);
    free(admin);
}
