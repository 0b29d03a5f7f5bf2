#include "server/frontend/redis/script/scripts.h"

#include <inttypes.h>
#include <stdlib.h>

#include "common/base/clock.h"
#include "common/base/text.h"
#include "server/runtime/report.h"

#define ON_WORKER_NS (5 * RKV_NS_PER_MS) /* for one script, and for a client's turn of them */
#define EXEC_ON_WORKER_NS (100 * RKV_NS_PER_MS) /* for all those of a transaction */
#define COMPILING_NS RKV_NS_PER_S               /* for SCRIPT LOAD, which has no runner */
#define STOPPING_NS RKV_NS_PER_S                /* that a server which is stopping gives a script */

/* A worker starts a script again for each key that it must first fetch, which is quadratic. */
#define RESTARTS_ON_WORKER_MAX 2

#define NOTHING_APPLIED ", and nothing that it wrote was applied"

/* A run on a runner. Meanwhile the worker leaves its transaction and its reply alone. */
struct slow_run {
    struct rkv_script_run run;
    struct rkv_command command;
    struct rkv_task task;
    struct rkv_runner_job job;
    const atomic_bool *killed;
    uint64_t submitted_ns;
    uint32_t epoch; /* of the map, when it was handed over */
    bool was_quick;
};

struct rkv_scripts *rkv_scripts_open(uint64_t seed)
{
    struct rkv_scripts *scripts = aligned_alloc(_Alignof(struct rkv_scripts), sizeof *scripts);
    if (!scripts)
        return NULL;
    *scripts =
        (struct rkv_scripts){.cache = rkv_script_cache_open(), .runners = rkv_runners_open()};
    for (uint64_t i = 0; i < RKV_WORKERS_MAX; i++)
        scripts->workers[i].seed = seed + (i << 56);
    if (scripts->cache && scripts->runners)
        return scripts;
    rkv_scripts_close(scripts);
    return NULL;
}

void rkv_scripts_close(struct rkv_scripts *scripts)
{
    if (!scripts)
        return;
    rkv_runners_close(scripts->runners);
    for (size_t i = 0; i < RKV_WORKERS_MAX; i++)
        rkv_interpreter_close(scripts->workers[i].interpreter);
    rkv_script_cache_close(scripts->cache);
    free(scripts);
}

static struct rkv_worker_scripts *worker_of(const struct rkv_resp_client *client)
{
    return &client->resp->scripts->workers[client->base.context->lane];
}

static uint64_t bytes_max(const struct rkv_resp_client *client)
{
    return rkv_min(client->base.service->script_bytes_max, rkv_client_allowance(client));
}

static enum rkv_status fail_for_memory(const struct rkv_resp_client *client,
                                       struct rkv_error *error)
{
    if (bytes_max(client) < client->base.service->script_bytes_max)
        return rkv_fail(error, RKV_TOO_LARGE,
                        "the script needed more memory than %s" NOTHING_APPLIED,
                        rkv_resp_request_limit(&client->resp->memory).text);
    return rkv_fail(error, RKV_TOO_LARGE,
                    "the script passed its memory limit of %s (--script-memory)" NOTHING_APPLIED,
                    rkv_size_text(bytes_max(client)).text);
}

/* ---- On a runner */

static bool is_interrupted(void *context)
{
    const struct slow_run *slow = RKV_CONTAINER(context, struct slow_run, run);
    return *slow->killed || (rkv_client_is_draining(slow->command.client) &&
                             rkv_now_ns() - slow->submitted_ns > STOPPING_NS);
}

static enum rkv_status explain(const struct slow_run *slow, enum rkv_vm_stop stop)
{
    const struct rkv_resp_client *client = slow->command.client;
    struct rkv_error *error = &slow->command.call->transaction.request.error;
    if (stop == RKV_VM_OUT_OF_MEMORY)
        return fail_for_memory(client, error);
    if (stop == RKV_VM_INTERRUPTED)
        return rkv_fail(error, RKV_CANCELLED, "%s",
                        *slow->killed
                            ? "Script killed by user with SCRIPT KILL..."
                            : "the script was ended since " RKV_SHUTTING_DOWN NOTHING_APPLIED);
    if (stop != RKV_VM_OUT_OF_TIME)
        return slow->command.status;
    rkv_report(RKV_WARNING, "ended the script %.40s of redis://%s at its time limit",
               slow->run.id.hex, client->address);
    return rkv_fail(error, RKV_TIMEOUT,
                    "the script passed its time limit of %" PRIu64
                    " ms (--script-timeout-ms)" NOTHING_APPLIED,
                    (uint64_t)client->base.service->script_ms_max);
}

static void work(struct rkv_runner_job *job, struct rkv_interpreter **interpreter,
                 const atomic_bool *killed)
{
    struct slow_run *slow = RKV_CONTAINER(job, struct slow_run, job);
    struct rkv_resp_call *call = slow->command.call;
    const struct rkv_service *service = call->client->base.service;
    uint64_t started_ns = rkv_now_ns(), ns_max = service->script_ms_max * RKV_NS_PER_MS;
    if ((started_ns - slow->submitted_ns) / (RKV_TICK_MS * RKV_NS_PER_MS) > service->stall_ticks) {
        slow->command.status =
            rkv_fail(&call->transaction.request.error, RKV_TIMEOUT,
                     "the script was not run: it waited too long behind other slow scripts");
        return;
    }
    slow->killed = killed;
    struct rkv_vm_limits limits = {.ns = ns_max - rkv_min(call->script.ns, ns_max),
                                   .bytes = bytes_max(call->client),
                                   .is_interrupted = is_interrupted,
                                   .context = &slow->run};
    enum rkv_vm_stop stop =
        limits.ns ? rkv_interpreter_run(interpreter, &limits).stop : RKV_VM_OUT_OF_TIME;
    slow->command.status = explain(slow, stop);
    uint64_t ns = rkv_now_ns() - started_ns;
    slow->was_quick = ns < ON_WORKER_NS / 2 && !slow->run.waited;
    call->script.ns += ns;
}

static void resume(struct rkv_runner_job *job)
{
    rkv_transaction_resume(&RKV_CONTAINER(job, struct slow_run, job)->command.call->transaction);
}

static void submit(struct rkv_task *task)
{
    struct slow_run *slow = RKV_CONTAINER(task, struct slow_run, task);
    struct rkv_resp_call *call = slow->command.call;
    slow->submitted_ns = rkv_now_ns();
    enum rkv_status status = rkv_runners_submit(call->client->resp->scripts->runners, &slow->job,
                                                &call->transaction.request.error);
    if (status == RKV_OK)
        return;
    slow->command.status = status;
    resume(&slow->job);
}

/* The worker still looks at the call in this turn, so the runner gets it only after that. */
static enum rkv_status hand_to_runner(const struct rkv_script_run *run)
{
    struct rkv_resp_call *call = run->command->call;
    struct slow_run *slow = malloc(sizeof *slow);
    if (!slow)
        return rkv_fail_no_memory(&call->transaction.request.error);
    *slow = (struct slow_run){.run = *run,
                              .command = *run->command,
                              .task.run = submit,
                              .job = {.work = work, .done = resume}};
    slow->run.command = &slow->command;
    slow->run.may_wait = true;
    slow->epoch = rkv_route_epoch(call->client->base.service);
    call->script.slow_run = slow;
    rkv_transaction_pause(&call->transaction);
    rkv_worker_post(call->client->base.context->worker, &slow->task);
    return RKV_OK;
}

static enum rkv_status take_from_runner(struct rkv_resp_call *call)
{
    struct slow_run *slow = call->script.slow_run;
    struct rkv_script_id *noted = &worker_of(call->client)->slow;
    enum rkv_status status = slow->command.status;
    /* Its keys may have gone to another server and come back, with writes that it did not see. */
    if (status == RKV_OK && slow->epoch != rkv_route_epoch(call->client->base.service))
        status = RKV_NOT_FOUND;
    if (!slow->was_quick && !slow->run.waited)
        *noted = slow->run.id;
    else if (memcmp(noted, &slow->run.id, sizeof *noted) == 0)
        *noted = (struct rkv_script_id){0};
    free(slow);
    call->script.slow_run = NULL;
    return status;
}

/* ---- On the worker */

static enum rkv_status restart_on_runner(struct rkv_resp_call *call)
{
    call->script.is_slow = call->transaction.contended = true;
    return RKV_NOT_FOUND;
}

/* A pipeline of scripts lets other clients have their turns. */
static void count_worker_time(const struct rkv_command *command, uint64_t ns)
{
    struct rkv_resp_client *client = command->client;
    if (command->call)
        command->call->script.worker_ns += ns;
    if (ns && rkv_now_ns() - rkv_worker_turn_ns(client->base.context->worker) > ON_WORKER_NS)
        client->parking = true;
}

static enum rkv_status run_on_worker(struct rkv_script_run *run)
{
    struct rkv_resp_call *call = run->command->call;
    struct rkv_resp_client *client = call->client;
    struct rkv_worker_scripts *own = worker_of(client);
    if (memcmp(&own->slow, &run->id, sizeof run->id) == 0 ||
        call->script.worker_ns > EXEC_ON_WORKER_NS)
        return restart_on_runner(call);
    struct rkv_vm_limits limits = {.ns = ON_WORKER_NS, .bytes = bytes_max(client), .context = run};
    struct rkv_script_outcome outcome = rkv_interpreter_run(&own->interpreter, &limits);
    count_worker_time(run->command, outcome.ns);
    if (outcome.stop == RKV_VM_OUT_OF_MEMORY)
        return fail_for_memory(client, &call->transaction.request.error);
    if (outcome.stop == RKV_VM_OUT_OF_TIME ||
        (run->command->status == RKV_NOT_FOUND && ++call->script.restarts > RESTARTS_ON_WORKER_MAX))
        return restart_on_runner(call);
    return run->command->status;
}

/* SplitMix64. */
static uint64_t next_seed(uint64_t *state)
{
    uint64_t bits = *state += 0x9e3779b97f4a7c15;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
    return bits ^ bits >> 31;
}

static void begin(struct rkv_script_run *run)
{
    const struct rkv_command *command = run->command;
    run->cache = command->client->resp->scripts->cache;
    run->database = command->database;
    run->slot = RKV_NO_SLOT;
}

void rkv_scripts_run(struct rkv_script_run *run)
{
    struct rkv_command *command = run->command;
    struct rkv_resp_call *call = command->call;
    begin(run);
    /* Each try draws the same numbers, and so mostly wants the same keys. */
    if (!call->script.seed)
        call->script.seed = next_seed(&worker_of(call->client)->seed);
    run->seed = next_seed(&(uint64_t){call->script.seed + (uintptr_t)command->words});
    command->status = call->script.slow_run  ? take_from_runner(call)
                      : call->script.is_slow ? hand_to_runner(run)
                                             : run_on_worker(run);
}

void rkv_scripts_load(struct rkv_script_run *run)
{
    struct rkv_resp_client *client = run->command->client;
    const struct rkv_resp_call *call = run->command->call;
    struct rkv_vm_limits limits = {.ns = COMPILING_NS, .bytes = bytes_max(client), .context = run};
    struct rkv_script_outcome outcome = {.stop = RKV_VM_OUT_OF_TIME};
    begin(run);
    if (!call || call->script.worker_ns < COMPILING_NS)
        outcome = rkv_interpreter_load(&worker_of(client)->interpreter, &limits);
    count_worker_time(run->command, outcome.ns);
    enum rkv_vm_stop stop = outcome.stop;
    if (stop != RKV_VM_RAN)
        rkv_reply_error(run->command->out, "ERR Error compiling script (new function): it takes %s",
                        stop == RKV_VM_OUT_OF_TIME ? "over a second"
                                                   : "more memory than a script may have");
}
