/* The replication worker and its three jobs, as in server/replication/. */
#include "tests/unit/simulator/stream.h"

#define ASKS_MAX 45
#define PINGS_PER_LEASE 5
#define BACK_OFF_NS_MIN (50 * MS)

static struct follower *own(void)
{
    return &world.self->process->follower;
}

static struct store *store(void)
{
    return &world.self->process->store;
}

static struct rkv_repl_report afresh(void)
{
    return (struct rkv_repl_report){.snapshots = own()->report.snapshots};
}

void rkv_repl_worker_assign(struct rkv_repl_worker *worker, const struct rkv_repl_job *job)
{
    (void)worker;
    static const struct rkv_repl_job none;
    job = job ? job : &none;
    if (rkv_bytes_equal((struct rkv_bytes){job, sizeof *job},
                        (struct rkv_bytes){&own()->next, sizeof *job}))
        return;
    memcpy(&own()->next, job, sizeof *job);
    own()->cancelled = true;
    schedule(world.self, FOLLOWER, world.now_ns + random_span(10 * US, MS));
}

struct rkv_repl_report rkv_repl_worker_report(struct rkv_repl_worker *worker)
{
    (void)worker;
    return own()->cancelled ? afresh() : own()->report;
}

/* ---- The connection */

static void tell(enum message_kind kind, uint64_t number)
{
    stream_send(own()->stream, AT_FOLLOWER, (struct message){.kind = kind, .number = number});
}

static void hang_up(struct follower *follower)
{
    if (follower->stream)
        stream_close(follower->stream, AT_FOLLOWER);
    follower->stream = NULL;
    follower->accepted = follower->pinging = follower->said_stopping = false;
    follower->asks = follower->unacked_count = 0;
}

static void end_job(struct follower *follower, const char *fault)
{
    hang_up(follower);
    follower->report.ended = true;
    rkv_fail(&follower->report.fault, RKV_OK, "%s", fault);
    process_alert(world.self);
}

static void fail(struct follower *follower, bool unanswered)
{
    if (follower->job.kind == RKV_REPL_IMPORT && follower->accepted) {
        end_job(follower, "the copy has failed");
        return;
    }
    if (follower->report.connected || follower->report.unanswered != unanswered)
        process_alert(world.self);
    if (follower->report.connected)
        follower->back_off_ns = BACK_OFF_NS_MIN;
    hang_up(follower);
    follower->report.connected = false;
    follower->report.unanswered = unanswered;
    follower->retry_ns = world.now_ns + follower->back_off_ns;
    follower->back_off_ns = rkv_min(2 * follower->back_off_ns, SECONDS);
}

static void ask_to_follow(struct follower *follower)
{
    struct message message = {.kind = FOLLOW, .follow = follower->job.follow};
    if (follower->job.kind == RKV_REPL_FOLLOW)
        message.follow.version = rkv_disk_positions(NULL).version;
    if (!follower->stream) {
        follower->stream = stream_open(world.self, server_at(follower->job.source));
        follower->heard_ns = follower->pinged_ns = world.now_ns;
    }
    follower->retry_ns = NEVER;
    if (follower->stream)
        stream_send(follower->stream, AT_FOLLOWER, message);
    else
        fail(follower, true);
}

/* ---- What comes over it */

static void note_progress(struct follower *follower, bool whole, uint64_t position)
{
    if (!follower->report.connected || follower->report.copying == whole)
        process_alert(world.self);
    follower->report.connected = true;
    follower->report.copying = !whole;
    if (!whole)
        return;
    follower->unacked_count += follower->unacked_count < UNACKED_MAX;
    follower->unacked[follower->unacked_count - 1].end = store()->appended;
    follower->unacked[follower->unacked_count - 1].position = position;
}

/* A move's keys take versions of this shard's; a replica's copy has none until it is whole. */
static void take_snapshot(const struct follower *follower, const struct record *state)
{
    bool moves = follower->job.kind == RKV_REPL_IMPORT;
    for (unsigned key = 0; key < KEYS; key++)
        if (state->values[key] && (!moves || follower->job.slots[key]))
            store_append(
                (struct record){.kind = RKV_CHANGE_PUT, .key = key, .value = state->values[key]},
                !moves);
    if (!moves)
        store_append((struct record){.kind = RKV_CHANGE_MARK, .version = state->version}, true);
}

static void take_record(const struct follower *follower, struct record record)
{
    record.from_client = record.awaited = false;
    if (follower->job.kind == RKV_REPL_FOLLOW)
        store_append(record, true);
    else if (record.kind != RKV_CHANGE_MARK && follower->job.slots[record.key])
        store_append(record, false);
}

static void take(struct follower *follower, const struct message *message)
{
    bool follows = follower->job.kind == RKV_REPL_FOLLOW;
    follower->heard_ns = world.now_ns;
    switch (message->kind) {
    case ACCEPT:
        follower->accepted = true;
        follower->report.unanswered = false;
        break;
    case BUSY:
        if (follower->accepted || ++follower->asks == ASKS_MAX)
            fail(follower, false);
        else
            follower->retry_ns = world.now_ns + follower->asks * MS;
        break;
    case SNAPSHOT_BEGIN:
        trace("%s begins a snapshot from %s", world.self->address, follower->job.source);
        follower->report.snapshots += follows;
        if (follows)
            store_append((struct record){.kind = RKV_CHANGE_FLUSH}, true);
        note_progress(follower, false, 0);
        break;
    case SNAPSHOT:
        take_snapshot(follower, &message->record);
        note_progress(follower, true, message->number);
        break;
    case RECORD:
        take_record(follower, message->record);
        note_progress(follower, true, message->number);
        break;
    case POSITION:
        note_progress(follower, true, message->number);
        break;
    case PONG:
        follower->pinging = false;
        if (follows && follower->accepted && message->number &&
            rkv_promises_make(&world.self->process->decider.turn.promises,
                              follower->job.follow.term))
            tell(PROMISE, message->number);
        break;
    default:
        fail(follower, true);
    }
}

static bool may_take(const struct follower *follower, const struct message *message)
{
    if (message->kind == SNAPSHOT_BEGIN && follower->job.kind == RKV_REPL_FOLLOW)
        return store_takes_copy(RKV_CHANGE_FLUSH);
    if (message->kind == RECORD)
        return store_takes_copy(message->record.kind);
    return message->kind != SNAPSHOT || store_takes_copy(RKV_CHANGE_PUT);
}

static void take_messages(struct follower *follower)
{
    for (const struct message *message; follower->stream && store_has_room(store(), KEYS + 1) &&
                                        (message = stream_peek(follower->stream, AT_FOLLOWER));) {
        if (!may_take(follower, message)) {
            schedule(world.self, FOLLOWER, world.now_ns + MS);
            /* The real one goes on hearing its primary's pongs. */
            follower->heard_ns = world.now_ns;
            return;
        }
        stream_consume(follower->stream, AT_FOLLOWER);
        take(follower, message);
    }
}

static void acknowledge(struct follower *follower)
{
    unsigned done = 0;
    while (done < follower->unacked_count && follower->unacked[done].end <= store()->committed)
        done++;
    if (done)
        tell(ACK, follower->unacked[done - 1].position);
    follower->unacked_count -= done;
    memmove(follower->unacked, follower->unacked + done,
            follower->unacked_count * sizeof *follower->unacked);
}

static void keep_alive(struct follower *follower)
{
    uint64_t lease_ns = follower->job.lease_ms * MS;
    if (follower->stopping && follower->accepted && !follower->said_stopping) {
        follower->said_stopping = true;
        tell(STOPPING, 0);
    }
    if (!follower->pinging && world.now_ns >= follower->pinged_ns + lease_ns / PINGS_PER_LEASE) {
        follower->pinging = true;
        follower->pinged_ns = world.now_ns;
        tell(PING, 0);
    }
    uint64_t limit_ns =
        rkv_max(follower->heard_ns, follower->pinged_ns) + rkv_patience_ns(lease_ns);
    if (world.now_ns >= limit_ns)
        fail(follower, true);
    else
        schedule(world.self, FOLLOWER,
                 follower->pinging ? limit_ns : follower->pinged_ns + lease_ns / PINGS_PER_LEASE);
}

/* ---- Jobs */

static void take_job(struct follower *follower)
{
    /* It may be within a batch when it is cancelled. */
    if (one_in(2))
        take_messages(follower);
    hang_up(follower);
    follower->report = afresh();
    follower->job = follower->next;
    follower->cancelled = false;
    follower->deleted = follower->job.kind == RKV_REPL_FOLLOW;
    follower->retry_ns = 0;
    follower->back_off_ns = BACK_OFF_NS_MIN;
    if (follower->job.kind == RKV_REPL_NONE)
        end_job(follower, "");
}

static bool delete_slots(struct follower *follower)
{
    if (follower->deleted || store()->committed < store()->appended)
        return follower->deleted;
    if (!store_takes_copy(RKV_CHANGE_DELETE)) {
        schedule(world.self, FOLLOWER, world.now_ns + MS);
        return false;
    }
    for (unsigned key = 0; key < KEYS; key++)
        if (follower->job.slots[key] && record_at(store(), store()->appended)->values[key])
            store_append((struct record){.kind = RKV_CHANGE_DELETE, .key = key}, false);
    return follower->deleted = true;
}

static void copy(struct follower *follower)
{
    if (world.now_ns >= follower->retry_ns)
        ask_to_follow(follower);
    take_messages(follower);
    if (follower->stream) {
        acknowledge(follower);
        keep_alive(follower);
    }
    if (!follower->report.ended)
        schedule(world.self, FOLLOWER, follower->retry_ns);
}

void follower_run(struct server *server)
{
    struct follower *follower = &server->process->follower;
    if (follower->cancelled)
        take_job(follower);
    if (!follower->report.ended && store()->failed)
        end_job(follower, "the disk has failed");
    if (follower->report.ended || !delete_slots(follower))
        return;
    if (follower->job.kind != RKV_REPL_PURGE)
        copy(follower);
    else if (store()->committed == store()->appended)
        end_job(follower, "");
}
