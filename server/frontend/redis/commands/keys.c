/* Commands about keys, whatever their values. */
#include "common/base/clock.h"
#include "server/frontend/deletions.h"
#include "server/frontend/redis/commands/commands.h"

void rkv_run_del(struct rkv_command *command)
{
    int64_t deleted = 0;
    for (size_t i = 1; i < command->count; i++) {
        struct rkv_transaction_key *key = rkv_command_find(command, i);
        if (key)
            rkv_key_delete(key);
        deleted += key != NULL;
    }
    rkv_reply_integer(command->out, deleted);
}

static void answer_del(struct rkv_resp_call *call, struct rkv_output *out)
{
    rkv_reply_integer(out, call->transaction.request.status == RKV_OK);
}

bool rkv_quick_del(struct rkv_command *command)
{
    if (command->count > 2 || !rkv_key_fits(command->words[1]))
        return false;
    struct rkv_resp_call *call =
        rkv_resp_call_open(command->client, RKV_REQUEST_DELETE, command->words[1]);
    if (call) {
        call->answer = answer_del;
        rkv_resp_call_start(call);
    }
    return true;
}

void rkv_run_exists(struct rkv_command *command)
{
    int64_t found = 0;
    for (size_t i = 1; i < command->count; i++)
        found += rkv_command_find(command, i) != NULL;
    rkv_reply_integer(command->out, found);
}

void rkv_run_type(struct rkv_command *command)
{
    const struct rkv_transaction_key *key = rkv_command_find(command, 1);
    rkv_reply_status(command->out, !key                               ? "none"
                                   : key->value.type == RKV_TYPE_HASH ? "hash"
                                                                      : "string");
}

/* For RENAME too. The destination's value is only overwritten. */
enum rkv_need rkv_need_of_copy(const struct rkv_command *command, size_t index)
{
    (void)command;
    return index == 1 ? RKV_NEED_VALUE : RKV_NEED_STATE;
}

void rkv_run_rename(struct rkv_command *command)
{
    bool only_new = command->spec->flags & RKV_COMMAND_IF_NEW;
    struct rkv_transaction_key *from = rkv_command_find(command, 1);
    struct rkv_transaction_key *to = rkv_command_key(command, 2);
    if (!from) {
        rkv_reply_error(command->out, "ERR no such key");
        return;
    }
    bool moves = from != to && !(only_new && to->exists);
    if (moves) {
        command->status = rkv_key_copy(&command->call->transaction, from, to);
        rkv_key_delete(from);
    }
    if (only_new)
        rkv_reply_integer(command->out, moves);
    else
        rkv_reply_ok(command->out);
}

void rkv_run_copy(struct rkv_command *command)
{
    bool replaces = false;
    for (size_t i = 3; i < command->count; i++) {
        if (rkv_word_is(command->words[i], "replace")) {
            replaces = true;
        } else if (!rkv_word_is(command->words[i], "db") || ++i == command->count) {
            rkv_reply_error(command->out, RKV_SYNTAX_ERROR);
            return;
        } else if (!rkv_command_database(command, i)) {
            return;
        }
    }
    if (rkv_bytes_equal(command->words[1], command->words[2])) {
        rkv_reply_error(command->out, "ERR source and destination objects are the same");
        return;
    }
    const struct rkv_transaction_key *from = rkv_command_find(command, 1);
    struct rkv_transaction_key *to = rkv_command_key(command, 2);
    bool copies = from && (replaces || !to->exists);
    if (copies)
        command->status = rkv_key_copy(&command->call->transaction, from, to);
    rkv_reply_integer(command->out, copies);
}

static bool read_flush(struct rkv_command *command)
{
    if (command->count == 1 || (command->count == 2 && (rkv_word_is(command->words[1], "sync") ||
                                                        rkv_word_is(command->words[1], "async"))))
        return true;
    rkv_reply_error(command->out, RKV_SYNTAX_ERROR);
    return false;
}

void rkv_run_flush(struct rkv_command *command)
{
    if (!read_flush(command))
        return;
    rkv_transaction_flush(&command->call->transaction);
    rkv_reply_ok(command->out);
}

/* Where a flush would reach other namespaces, this port's keys are deleted one by one. */
static enum rkv_step step_deletion(struct rkv_resp_call *call)
{
    struct rkv_request *request = &call->transaction.request;
    struct rkv_worker_context *context = call->client->base.context;
    struct rkv_deletion_report report = {0};
    request->status =
        rkv_client_is_draining(call->client)
            ? rkv_fail(&request->error, RKV_OUTCOME_UNKNOWN, RKV_SHUTTING_DOWN)
            : rkv_deletions_ask(context, request->version, (struct rkv_bytes){0},
                                rkv_route_epoch(context->service), &report, &request->error);
    /* It pauses by saying that it is busy, which is no reason to give up. */
    call->busy_since_tick = 0;
    return request->status != RKV_OK || report.ended ? RKV_STEP_DONE : RKV_STEP_BUSY;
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
    request->version = rkv_now_ns() * RKV_WORKERS_MAX + request->lane; /* the deletion's id */
    call->step = step_deletion;
    return step_deletion(call);
}

static void answer_flush(struct rkv_resp_call *call, struct rkv_output *out)
{
    (void)call;
    rkv_reply_ok(out);
}

bool rkv_quick_flush(struct rkv_command *command)
{
    if (!read_flush(command))
        return true;
    struct rkv_resp_call *call =
        rkv_resp_call_open(command->client, RKV_REQUEST_FLUSH, (struct rkv_bytes){0});
    if (call) {
        call->writes = true;
        call->step = step_flush;
        call->answer = answer_flush;
        rkv_resp_call_start(call);
    }
    return true;
}
