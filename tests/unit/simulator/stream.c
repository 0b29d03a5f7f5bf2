#include "tests/unit/simulator/stream.h"

struct stream streams[STREAMS];

static const enum actor actors[] = {[AT_FOLLOWER] = FOLLOWER, [AT_SOURCE] = SOURCE};

void streams_begin(void)
{
    for (struct stream *stream = streams; stream < streams + STREAMS; stream++)
        stream->ends[AT_FOLLOWER].server = stream->ends[AT_SOURCE].server = NULL;
}

struct stream *stream_open(struct server *follower, struct server *source)
{
    struct stream *stream = streams;
    while (stream->ends[AT_FOLLOWER].server || (stream->ends[AT_SOURCE].server && stream->attached))
        if (++stream == streams + STREAMS)
            return NULL;
    for (enum side side = AT_FOLLOWER; side <= AT_SOURCE; side++) {
        struct end *end = &stream->ends[side];
        end->server = side == AT_SOURCE ? source : follower;
        end->host = end->server->id;
        end->first = end->count = 0;
    }
    stream->severed = stream->attached = stream->began = stream->tails = false;
    if (!source->process) {
        stream->severed = one_in(4);
        stream_close(stream, AT_SOURCE);
    }
    return stream;
}

void stream_send(struct stream *stream, enum side from, struct message message)
{
    struct end *to = &stream->ends[!from];
    stream->severed |= to->count == MESSAGES_MAX;
    if (stream->severed || !to->server)
        return;
    message.arrives_ns = world.now_ns + network_delay();
    to->inbox[(to->first + to->count++) % MESSAGES_MAX] = message;
    if (to->count == 1)
        schedule(to->server, actors[!from], message.arrives_ns);
}

void stream_close(struct stream *stream, enum side side)
{
    stream_send(stream, side, (struct message){.kind = CLOSE});
    stream->ends[side].server = NULL;
}

const struct message *stream_peek(struct stream *stream, enum side side)
{
    struct end *end = &stream->ends[side];
    if (!end->count)
        return NULL;
    const struct message *message = &end->inbox[end->first];
    uint64_t due_ns =
        rkv_max(message->arrives_ns, world.cut_until_ns[stream->ends[!side].host][end->host]);
    if (due_ns <= world.now_ns)
        return message;
    schedule(end->server, actors[side], due_ns);
    return NULL;
}

void stream_consume(struct stream *stream, enum side side)
{
    struct end *end = &stream->ends[side];
    end->first = (end->first + 1) % MESSAGES_MAX;
    end->count--;
}
