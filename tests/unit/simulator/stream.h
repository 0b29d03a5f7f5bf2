/* Connections between servers. Each keeps its messages in order, and a cut path holds them up. */
#ifndef RKV_TESTS_SIMULATOR_STREAM_H
#define RKV_TESTS_SIMULATOR_STREAM_H

#include "tests/unit/simulator/world.h"

#define STREAMS 24
#define MESSAGES_MAX 64

enum side {
    AT_FOLLOWER,
    AT_SOURCE
};

enum message_kind {
    CLOSE,
    /* To the source. */
    FOLLOW,
    ACK,
    STOPPING,
    PING,
    PROMISE,
    /* To the follower. */
    BUSY,
    ACCEPT,
    SNAPSHOT_BEGIN,
    SNAPSHOT, /* the record's values and version */
    RECORD,
    POSITION, /* an empty batch */
    PONG,
};

struct message {
    enum message_kind kind;
    uint64_t arrives_ns;
    uint64_t number; /* a position in the source's log, or a time on its clock */
    struct rkv_follow follow;
    struct record record;
};

struct stream {
    struct end {
        struct server *server; /* NULL once this end is closed */
        unsigned host;
        unsigned first, count;
        struct message inbox[MESSAGES_MAX];
    } ends[2];
    bool severed; /* it loses every message */

    /* The source's. */
    struct rkv_follower follower;
    bool attached, began, tails;
    uint64_t position;
    uint64_t page_ns; /* when a snapshot's page has been read */
};

extern struct stream streams[STREAMS];

void streams_begin(void);

/* NULL if there are too many. If the source is down, the answer is a CLOSE, or silence. */
struct stream *stream_open(struct server *follower, struct server *source);
void stream_send(struct stream *stream, enum side from, struct message message);
void stream_close(struct stream *stream, enum side side);

/* The first message, if it has arrived. If it is still on its way, the end is woken for it. */
const struct message *stream_peek(struct stream *stream, enum side side);
void stream_consume(struct stream *stream, enum side side);

/* ---- The actors at the ends: follower.c and source.c */

void follower_run(struct server *server);
void source_run(struct server *server);

#endif
