/* A server's life, and its member's thread, as server/cluster/member.c. */
#include <stdlib.h>

#include "tests/unit/simulator/etcd.h"
#include "tests/unit/simulator/stream.h"

#define FINISH_NS (500 * MS)

static void promised(void *context, uint64_t since_ns)
{
    const struct server *server = context;
    rkv_ownership_note_promises(&server->process->decider.ownership, since_ns);
}

void process_alert(void *server)
{
    struct process *process = ((struct server *)server)->process;
    process->alerted = true;
    if (process->action->kind == RKV_ACTION_SLEEP)
        schedule(server, MEMBER, true_ns(server, process->action->earliest_ns));
}

void process_start(struct server *server)
{
    struct process *process = server->process = calloc(1, sizeof *process);
    RKV_ASSERT(process);
    trace("%s starts", server->address);
    world.self = server;
    process->store.log[0] = server->directory.state;
    process->store.last_version = server->directory.state.version;
    process->store.watermark = RKV_NO_WATERMARK;
    process->follower.report.ended = true;
    struct rkv_decider *decider = &process->decider;
    rkv_decider_init(decider, &world.settings, server->address, random_below(UINT64_MAX) | 1);
    rkv_assignment_load(&decider->assignment, &decider->turn, &server->directory.identity);
    struct rkv_progress_listener listener = {process_alert, promised, server};
    RKV_ASSERT(rkv_progress_open(NULL, listener, &decider->turn.progress, NULL) == RKV_OK);
    process->action = &decider->action;
    schedule(server, MEMBER, world.now_ns);
}

void process_kill(struct server *server, bool power_cut, uint64_t down_ns)
{
    struct process *process = server->process;
    struct store *store = &process->store;
    uint64_t unsynced = store->failed ? 0 : store->appended - store->synced;
    /* Some records that were not yet synced may survive. Recovery syncs them, so they are copies.
     */
    store_sync_to(server, store->synced + random_below(unsynced + 1));
    for (struct stream *stream = streams; stream < streams + STREAMS; stream++)
        for (enum side side = AT_FOLLOWER; side <= AT_SOURCE; side++)
            if (stream->ends[side].server == server) {
                stream->severed |= power_cut;
                stream_close(stream, side);
            }
    rkv_progress_close(process->decider.turn.progress);
    free(process);
    server->process = NULL;
    memset(server->stalled_until_ns, 0, sizeof server->stalled_until_ns);
    memset(world.due_ns[server->id], 0xff, sizeof *world.due_ns);
    schedule(server, SUPERVISOR, world.now_ns + down_ns);
}

void process_terminate(struct server *server, uint64_t down_ns)
{
    server->down_ns = down_ns;
    server->process->decider.turn.stopping = true;
    process_alert(server);
}

/* Starts a server that is down, and sees one out whose member's thread has ended. */
void supervisor_run(struct server *server)
{
    struct process *process = server->process;
    if (!process) {
        process_start(server);
        return;
    }
    const struct follower *follower = &process->follower;
    bool follows = follower->job.kind == RKV_REPL_FOLLOW && follower->report.connected;
    if (world.now_ns < process->exit_ns &&
        (follows || process->store.committed < process->store.appended)) {
        schedule(server, SUPERVISOR, world.now_ns + MS);
        return;
    }
    rkv_primary_stand_down(&process->decider.primary);
    log_writer_run(server);
    etcd_withdraw(server);
    trace("%s exits", server->address);
    process_kill(server, false, server->down_ns);
}

static void retire(struct server *server)
{
    struct process *process = server->process;
    rkv_ownership_stop_serving(&process->decider.ownership);
    process->exit_ns = world.now_ns + FINISH_NS;
    process->follower.stopping = true;
    schedule(server, FOLLOWER, world.now_ns);
    schedule(server, SUPERVISOR, world.now_ns);
}

static void take_answer(struct process *process)
{
    struct rkv_cluster_view *view = &process->decider.turn.view;
    const struct rkv_cluster_view *answer = &process->answer;
    if (view->revision != answer->revision)
        view->config = answer->config;
    view->revision = answer->revision;
    view->asked_ns = answer->asked_ns;
    view->count = answer->count;
    memcpy(view->presences, answer->presences, answer->count * sizeof *answer->presences);
}

void member_run(struct server *server)
{
    static const struct rkv_error error = {"no answer"};
    struct process *process = server->process;
    if (process->action->kind == RKV_ACTION_SLEEP)
        process->alerted = false;
    if (process->action->kind == RKV_ACTION_READ && process->outcome == RKV_OK)
        take_answer(process);
    const struct rkv_member_action *action =
        rkv_decide(&process->decider, process->outcome, &error);
    process->outcome = RKV_OK;
    process->call++;
    world.due_ns[server->id][MEMBER] = NEVER;
    switch (action->kind) {
    case RKV_ACTION_SLEEP:
        schedule(server, MEMBER,
                 true_ns(server, process->alerted ? action->earliest_ns : action->due_ns));
        break;
    case RKV_ACTION_SAVE_IDENTITY:
        if (process->store.failed)
            process->outcome = RKV_IO;
        else
            server->directory.identity = action->identity;
        schedule(server, MEMBER, world.now_ns + random_span(100 * US, 3 * MS));
        break;
    case RKV_ACTION_STOP:
        retire(server);
        break;
    default:
        process->outcome = RKV_UNAVAILABLE;
        schedule(server, MEMBER, world.now_ns + action->timeout_ms * MS);
        etcd_call(server);
    }
}

/* Notes from when a primary asks a new replica for promises. */
void __real_rkv_progress_update(struct rkv_replica_progress *progress, uint64_t cluster,
                                uint32_t epoch, const struct rkv_replica_group *group,
                                uint64_t attempt, const bool slots[RKV_SLOTS]);
__typeof__(__real_rkv_progress_update) __wrap_rkv_progress_update;
void __wrap_rkv_progress_update(struct rkv_replica_progress *progress, uint64_t cluster,
                                uint32_t epoch, const struct rkv_replica_group *group,
                                uint64_t attempt, const bool slots[RKV_SLOTS])
{
    world.self->process->tracked_revision = world.self->process->decider.turn.view.revision;
    __real_rkv_progress_update(progress, cluster, epoch, group, attempt, slots);
}
