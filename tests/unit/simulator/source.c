/* A primary's end of its streams, as server/replication/sender.c. A snapshot is one page. */
#include "tests/unit/simulator/stream.h"

static struct rkv_replica_progress *progress(void)
{
    return world.self->process->decider.turn.progress;
}

static void reply(struct stream *stream, enum message_kind kind, uint64_t number)
{
    stream_send(stream, AT_SOURCE, (struct message){.kind = kind, .number = number});
}

static void wake(struct rkv_follower *follower)
{
    struct stream *stream = RKV_CONTAINER(follower, struct stream, follower);
    if (stream->ends[AT_SOURCE].server)
        schedule(stream->ends[AT_SOURCE].server, SOURCE, world.now_ns);
}

static void hang_up(struct stream *stream)
{
    stream_close(stream, AT_SOURCE);
    if (stream->attached)
        rkv_progress_detach(progress(), &stream->follower);
}

static void take_follow(struct stream *stream, const struct rkv_follow *follow)
{
    const char *address = world.servers[stream->ends[AT_FOLLOWER].host].address;
    stream->follower = (struct rkv_follower){.wake = wake};
    stream->attached =
        rkv_progress_attach(progress(), follow, address, &stream->follower, NULL) == RKV_OK;
    stream->position = stream->follower.start;
    reply(stream, stream->attached ? ACCEPT : BUSY, 0);
}

static void take(struct stream *stream, const struct message *message)
{
    stream->follower.heard_ns = rkv_now_ns();
    switch (message->kind) {
    case FOLLOW:
        take_follow(stream, &message->follow);
        break;
    case ACK:
        rkv_progress_acknowledge(progress(), &stream->follower, message->number);
        break;
    case STOPPING:
        rkv_progress_note_stopping(progress(), &stream->follower);
        break;
    case PING:
        reply(stream, PONG, stream->attached ? rkv_now_ns() : 0);
        break;
    case PROMISE:
        rkv_progress_note_promise(progress(), &stream->follower, message->number);
        break;
    default:
        hang_up(stream);
    }
}

static void send_record(struct stream *stream, enum message_kind kind, uint64_t position)
{
    stream->position = position;
    stream_send(stream, AT_SOURCE,
                (struct message){.kind = kind,
                                 .number = position,
                                 .record = *record_at(&world.self->process->store, position)});
}

/* Returns whether the log may follow. */
static bool begin(struct stream *stream)
{
    struct store *store = &world.self->process->store;
    if (!stream->follower.needs_pages) {
        reply(stream, POSITION, stream->position);
        return true;
    }
    if (!stream->began) {
        reply(stream, SNAPSHOT_BEGIN, 0);
        stream->page_ns = world.now_ns + (one_in(4) ? random_span(20 * MS, 200 * MS) : 0);
    }
    stream->began = true;
    if (world.now_ns < stream->page_ns || store->committed < stream->position ||
        !record_at(store, store->committed)->version) {
        schedule(world.self, SOURCE, world.now_ns + 10 * MS);
        return false;
    }
    send_record(stream, SNAPSHOT, store->committed);
    return true;
}

static void send_log(struct stream *stream)
{
    if (!stream->tails && !(stream->tails = begin(stream)))
        return;
    while (!rkv_progress_park(progress(), &stream->follower, stream->position)) {
        if (stream->position < store_oldest(&world.self->process->store)) {
            hang_up(stream);
            return;
        }
        if (stream->ends[AT_FOLLOWER].count >= MESSAGES_MAX / 2) {
            schedule(world.self, SOURCE, world.now_ns + 10 * MS);
            return;
        }
        send_record(stream, RECORD, stream->position + 1);
    }
}

void source_run(struct server *server)
{
    for (struct stream *stream = streams; stream < streams + STREAMS; stream++) {
        struct server *const *open_at = &stream->ends[AT_SOURCE].server;
        for (const struct message *message;
             *open_at == server && (message = stream_peek(stream, AT_SOURCE));) {
            take(stream, message);
            stream_consume(stream, AT_SOURCE);
        }
        if (*open_at != server || !stream->attached)
            continue;
        if (stream->follower.dismissed) {
            reply(stream, BUSY, 0);
            hang_up(stream);
        } else {
            send_log(stream);
        }
    }
}
