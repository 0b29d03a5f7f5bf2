/* FLUSHDB, FLUSHALL and SWAPDB: the commands that change whole databases. */
#include "common/base/clock.h"
#include "server/frontend/deletions.h"
#include "server/frontend/redis/commands/handlers.h"
#include "server/frontend/redis/databases.h"
#include "server/frontend/renamer.h"

/* ---- Flushes */

/* The databases to empty, with a bit for each; 0 once it has replied with an error. */
static unsigned read_flush(struct rkv_command *command)
{
    if (command->count > 2 || (command->count == 2 && !rkv_word_is(command->words[1], "sync") &&
                               !rkv_word_is(command->words[1], "async"))) {
        rkv_reply_error(command->out, RKV_SYNTAX_ERROR);
        return 0;
    }
    return strcmp(command->spec->name, "flushall") == 0 ? RKV_ALL_DATABASES
                                                        : 1U << command->database;
}

/* The engine knows of the keys that are committed, and not of those that this has just set. */
static bool has_keys_outside(const struct rkv_transaction *transaction, unsigned databases)
{
    for (size_t i = 0; i < transaction->key_count; i++) {
        const struct rkv_transaction_key *key = &transaction->keys[i];
        if (key->exists && !(databases >> rkv_database_at(rkv_namespace_of(key->name)) & 1))
            return true;
    }
    return false;
}

void rkv_run_flush(struct rkv_command *command)
{
    struct rkv_transaction *transaction = &command->call->transaction;
    struct rkv_request *request = &transaction->request;
    unsigned databases = read_flush(command);
    if (!databases)
        return;
    if (has_keys_outside(transaction, databases)) {
        command->status = rkv_fail(&request->error, RKV_UNSUPPORTED, RKV_FLUSH_IS_GRADUAL);
        return;
    }
    request->flushed_databases =
        databases | (transaction->flushes ? request->flushed_databases : 0);
    rkv_transaction_flush(transaction);
    rkv_reply_ok(command->out);
}

/* Where the engine's flush would reach other keys too, the databases' are deleted one by one. */
struct gradual_flush {
    struct rkv_service *service; /* NULL until it is among the `gradual_flushes` */
    uint64_t deletion_id;
    bool begun; /* the deletion of the last that is left, which must then be seen to its end */
    unsigned left;
    uint32_t ids[RKV_DATABASES];
};

static enum rkv_status delete_some(struct rkv_worker_context *context, struct gradual_flush *flush,
                                   struct rkv_error *error)
{
    enum rkv_status status =
        rkv_route_check_serving(context->service, (struct rkv_bytes){0}, error);
    for (; status == RKV_OK && flush->left; flush->left--) {
        uint32_t id = flush->ids[flush->left - 1];
        struct rkv_stored_key space;
        struct rkv_bytes none = {0}, prefix = id ? rkv_key_store(id, none, &space) : none;
        struct rkv_deletion_report report = {.ended = true};
        /* RDMA readers find flushed keys until they are swept, which a deletion waits for. */
        flush->begun |= !rkv_database_is_unused(context->engine, id) ||
                        rkv_sweep_is_running(context->engine->sweeper);
        if (flush->begun)
            status = rkv_deletions_ask(context, flush->deletion_id, prefix,
                                       rkv_route_epoch(context->service), &report, error);
        if (!report.ended)
            break;
        flush->begun = false;
    }
    return status;
}

static void release_flush(void *memory)
{
    struct gradual_flush *flush = memory;
    if (flush->service)
        flush->service->gradual_flushes--;
    free(flush);
}

static enum rkv_step step_deletion(struct rkv_resp_call *call)
{
    struct rkv_request *request = &call->transaction.request;
    struct gradual_flush *flush = call->memory;
    request->status = rkv_client_is_draining(call->client)
                          ? rkv_fail(&request->error, RKV_OUTCOME_UNKNOWN, RKV_SHUTTING_DOWN)
                          : delete_some(call->client->base.context, flush, &request->error);
    /* It pauses by saying that it is busy, which is no reason to give up. */
    call->busy_since_tick = 0;
    return request->status != RKV_OK || !flush->left ? RKV_STEP_DONE : RKV_STEP_BUSY;
}

/* Later commands wait for all of it: until the log has it, reads do not see it. */
static enum rkv_step step_flush(struct rkv_resp_call *call)
{
    struct rkv_request *request = &call->transaction.request;
    enum rkv_step step = rkv_request_step(request);
    if (step != RKV_STEP_DONE || request->status != RKV_UNSUPPORTED)
        return step == RKV_STEP_ORDERED ? RKV_STEP_WAITING : step;
    /* A deletion does not see writes that are still waiting for the log. */
    if (call->client->call_count && call->client->calls.next != &call->node)
        return RKV_STEP_BUSY;
    struct gradual_flush *flush = call->memory;
    flush->deletion_id = rkv_now_ns() * RKV_WORKERS_MAX + request->lane;
    flush->service = call->client->base.service;
    flush->service->gradual_flushes++;
    call->outlasts_swaps = true;
    call->step = step_deletion;
    return step_deletion(call);
}

static void answer_ok(struct rkv_resp_call *call, struct rkv_output *out)
{
    (void)call;
    rkv_reply_ok(out);
}

bool rkv_quick_flush(struct rkv_command *command)
{
    struct gradual_flush flush = {0};
    unsigned databases = read_flush(command);
    for (unsigned database = 0; database < RKV_DATABASES; database++)
        if (databases >> database & 1 &&
            !rkv_command_find_database(command, database, &flush.ids[flush.left++]))
            return true;
    struct rkv_resp_call *call =
        databases ? rkv_resp_call_open(command->client, RKV_REQUEST_FLUSH, (struct rkv_bytes){0})
                  : NULL;
    if (!call)
        return true;
    struct rkv_request *request = &call->transaction.request;
    if (!(call->memory = malloc(sizeof flush))) {
        rkv_resp_call_fail(call, rkv_fail_no_memory(&request->error));
        return true;
    }
    memcpy(call->memory, &flush, sizeof flush);
    request->flushed_databases = databases;
    call->release = release_flush;
    call->writes = true;
    call->step = step_flush;
    call->answer = answer_ok;
    rkv_resp_call_start(call);
    return true;
}

/* ---- SWAPDB. The call's `from` and `to` are the databases, and its request's version is the
 * number of its change. */

static enum rkv_step await_swap(struct rkv_resp_call *call)
{
    struct rkv_request *request = &call->transaction.request;
    call->busy_since_tick = 0;
    if (!rkv_renamer_has_ended(call->client->base.service->renamer, request->version,
                               &request->status, &request->error))
        return RKV_STEP_BUSY;
    return RKV_STEP_DONE;
}

static enum rkv_step begin_swap(struct rkv_resp_call *call)
{
    const struct rkv_service *service = call->client->base.service;
    struct rkv_request *request = &call->transaction.request;
    enum rkv_status status =
        rkv_route_check_serving(service, (struct rkv_bytes){0}, &request->error);
    if (status == RKV_OK && call->from == call->to)
        return RKV_STEP_DONE;
    if (status == RKV_OK)
        status = rkv_renamer_swap(service->renamer, (unsigned)call->from, (unsigned)call->to,
                                  &request->version, &request->error);
    if (status == RKV_OK)
        call->step = await_swap;
    else if (status != RKV_BUSY)
        request->status = status;
    return request->status == RKV_OK ? RKV_STEP_BUSY : RKV_STEP_DONE;
}

/* NULL, or the error. */
static const char *read_swap(const struct rkv_command *command, unsigned databases[2])
{
    const struct rkv_service *service = command->client->base.service;
    if (rkv_is_clustered(service) && rkv_shard_count(service) > 1)
        return "ERR SWAPDB is not allowed in cluster mode; use `kvctl namespace swap`";
    for (size_t i = 1; i <= 2; i++) {
        int64_t number;
        if (!rkv_parse_integer(command->words[i], &number) || number < INT32_MIN ||
            number > INT32_MAX)
            return i == 1 ? "ERR invalid first DB index" : "ERR invalid second DB index";
    }
    if (!rkv_parse_database(command->words[1], &databases[0]) ||
        !rkv_parse_database(command->words[2], &databases[1]))
        return RKV_NO_DATABASE;
    if (databases[0] != databases[1] && !(databases[0] && databases[1]))
        return "ERR database 0 is the default namespace, which cannot be swapped; use two of the "
               "databases 1 to 15";
    return NULL;
}

void rkv_run_swapdb(struct rkv_command *command)
{
    unsigned databases[2];
    const char *why = read_swap(command, databases);
    if (why) {
        rkv_reply_error(command->out, "%s", why);
        return;
    }
    struct rkv_resp_call *call =
        rkv_resp_call_open(command->client, RKV_REQUEST_FLUSH, (struct rkv_bytes){0});
    if (!call)
        return;
    call->from = databases[0];
    call->to = databases[1];
    call->writes = call->outlasts_swaps = true;
    call->step = begin_swap;
    call->answer = answer_ok;
    rkv_resp_call_start(call);
}
