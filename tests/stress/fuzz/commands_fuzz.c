/* The native front end and a real store, fed by a link that plays back the input's frames. Whatever
 * they say, replies must be well formed, the connection must end, and the next must be served. */
#include <semaphore.h>
#include <stdlib.h>

#include "common/base/util.h"
#include "server/frontend/deletions.h"
#include "server/frontend/native/port.h"
#include "server/frontend/renamer.h"
#include "server/frontend/tuning.h"
#include "server/runtime/report.h"
#include "tests/stress/fuzz/fuzz.h"

#define FRAME_BYTES_MAX (80 * 1024)
#define REPLIES_UNFLUSHED_MAX 3 /* so that the server often finds no room */

struct playback {
    struct rkv_link link;
    struct rkv_peer peer;
    struct rkv_connection *connection;
    struct rkv_bytes input;
    /* Each frame has an allocation of its own, so that ASan sees any access past it or after it. */
    void *request;
    struct rkv_buffer replies[REPLIES_UNFLUSHED_MAX];
    size_t reply_count;
    uint64_t successes;
    uint64_t awaited; /* replies, before which the peer does not hang up */
};

static struct rkv_worker *worker;
static struct rkv_service service;
static struct rkv_frontend native;
static sem_t released;

static struct playback *playback_of(struct rkv_link *link)
{
    return RKV_CONTAINER(link, struct playback, link);
}

static enum rkv_status peek(struct rkv_link *link, struct rkv_frame *frame, struct rkv_error *error)
{
    struct playback *playback = playback_of(link);
    if (playback->input.size == 0 && playback->awaited)
        return RKV_NOT_FOUND;
    if (playback->input.size == 0)
        return rkv_fail(error, RKV_UNAVAILABLE, "the input is at its end");
    enum rkv_status status = rkv_frame_parse(playback->input, frame, error);
    if (status != RKV_OK)
        return status;
    size_t bytes = frame->header.bytes;
    if (bytes > link->frame_bytes_max)
        return rkv_fail(error, RKV_PROTOCOL, "a frame is too long");
    free(playback->request);
    playback->request = malloc(bytes);
    RKV_ASSERT(playback->request);
    memcpy(playback->request, playback->input.data, bytes);
    return rkv_frame_parse((struct rkv_bytes){playback->request, bytes}, frame, error);
}

static void consume(struct rkv_link *link)
{
    struct playback *playback = playback_of(link);
    RKV_ASSERT(playback->request);
    size_t bytes = ((const struct rkv_frame_header *)playback->request)->bytes;
    playback->input.data = (const uint8_t *)playback->input.data + bytes;
    playback->input.size -= bytes;
    free(playback->request);
    playback->request = NULL;
}

static void *append(struct rkv_link *link, size_t bytes)
{
    struct playback *playback = playback_of(link);
    RKV_ASSERT(bytes <= link->frame_bytes_max);
    if (playback->reply_count == REPLIES_UNFLUSHED_MAX)
        return NULL;
    void *reply = malloc(bytes);
    RKV_ASSERT(reply);
    playback->replies[playback->reply_count++] = (struct rkv_buffer){reply, bytes};
    return reply;
}

static enum rkv_status flush(struct rkv_link *link, struct rkv_error *error)
{
    struct playback *playback = playback_of(link);
    for (size_t i = 0; i < playback->reply_count; i++) {
        struct rkv_buffer reply = playback->replies[i];
        struct rkv_frame frame;
        RKV_ASSERT(rkv_frame_parse((struct rkv_bytes){reply.data, reply.size}, &frame, error) ==
                   RKV_OK);
        RKV_ASSERT(frame.header.bytes == reply.size);
        playback->successes += frame.header.status == RKV_OK;
        free(reply.data);
        if (playback->awaited && --playback->awaited == 0)
            native.wake(playback->connection);
    }
    playback->reply_count = 0;
    return RKV_OK;
}

static bool backlogged(const struct rkv_link *link)
{
    (void)link;
    return false;
}

static void release(struct rkv_peer *peer)
{
    struct playback *playback = RKV_CONTAINER(peer, struct playback, peer);
    RKV_ASSERT(playback->reply_count == 0);
    free(playback->request);
    RKV_ASSERT(sem_post(&released) == 0);
}

static void open_connection(void *context)
{
    struct playback *playback = context;
    struct rkv_error error;
    RKV_ASSERT(native.open(&native, worker, &playback->peer, &playback->connection, &error) ==
               RKV_OK);
}

/* Returns how many replies told of success. */
static uint64_t play(const uint8_t *data, size_t size, uint64_t awaited)
{
    static const struct rkv_link_ops ops = {.peek = peek,
                                            .consume = consume,
                                            .append = append,
                                            .flush = flush,
                                            .backlogged = backlogged};
    struct playback playback = {
        .link = {&ops, FRAME_BYTES_MAX}, .input = {data, size}, .awaited = awaited};
    playback.peer = (struct rkv_peer){
        .via = RKV_VIA_TCP, .name = "the fuzzer", .link = &playback.link, .release = release};
    rkv_worker_call(worker, open_connection, &playback);
    while (sem_wait(&released) != 0)
        continue;
    return playback.successes;
}

static void start_server(void)
{
    static struct rkv_engine *store;
    struct rkv_error error;
    rkv_report_from(RKV_ERROR);
    RKV_ASSERT(sem_init(&released, 0, 0) == 0);
    struct rkv_engine_options memory = {
        .memory_bytes = 4 * RKV_MIB, .slice_bytes = RKV_MIB, .lanes = 1, .evict = true};
    RKV_ASSERT(rkv_engine_open(&memory, &store, &error) == RKV_OK);
    RKV_ASSERT(rkv_worker_start(0, false, 0, &worker, &error) == RKV_OK);
    service = (struct rkv_service){
        .engine = store,
        .workers = &worker,
        .worker_count = 1,
        .connections_max = 1,
        .stall_ticks = 40,
        .socket_path = "",
        .durability = "none",
        .deletions = rkv_deletions_open(),
    };
    RKV_ASSERT(service.deletions);
    RKV_ASSERT(rkv_contexts_open(&service, &error) == RKV_OK);
    static const struct rkv_config config = {.log_level = RKV_ERROR,
                                             .slowlog_entries = 4,
                                             .max_connections = 1,
                                             .stall_timeout_ms = 10000};
    RKV_ASSERT(rkv_tuning_open(&service, &config, &error) == RKV_OK);
    native = rkv_native_frontend(&service);
    RKV_ASSERT(rkv_engine_start_janitor(store, &error) == RKV_OK);
    RKV_ASSERT(rkv_renamer_open(&service, &error) == RKV_OK);
}

static uint8_t *add_frame(uint8_t *out, struct rkv_frame_header header, struct rkv_bytes key,
                          struct rkv_bytes data)
{
    out = rkv_frame_begin(out, header, key, data.size);
    rkv_copy(out, data);
    return out + data.size;
}

static uint8_t *add_greeting(uint8_t *out)
{
    struct rkv_hello hello = {.magic = RKV_PROTOCOL_MAGIC,
                              .version_min = RKV_PROTOCOL_VERSION,
                              .version_max = RKV_PROTOCOL_VERSION};
    return add_frame(out, (struct rkv_frame_header){.type = RKV_FRAME_HELLO}, (struct rkv_bytes){0},
                     (struct rkv_bytes){&hello, sizeof hello});
}

/* The next client must be served as ever. Its flush gives each input an empty store. */
static void check_and_reset(void)
{
    uint8_t script[3 * sizeof(struct rkv_frame_header) + sizeof(struct rkv_hello) + 8];
    uint8_t *end = add_greeting(script);
    struct rkv_bytes key = {"key", 3}, none = {0};
    end = add_frame(end, (struct rkv_frame_header){.type = RKV_FRAME_PUT, .size = 3}, key, key);
    end = add_frame(end, (struct rkv_frame_header){.type = RKV_FRAME_FLUSH}, none, none);
    /* The flush alone may be refused, while one that the input began is still running. */
    uint64_t successes;
    while ((successes = play(script, (size_t)(end - script), 3)) < 3)
        RKV_ASSERT(successes == 2);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    if (!service.engine)
        start_server();
    /* An input with no greeting of its own is given one. */
    size_t type_at = offsetof(struct rkv_frame_header, type);
    uint8_t *script = malloc(sizeof(struct rkv_frame_header) + sizeof(struct rkv_hello) + size);
    RKV_ASSERT(script);
    uint8_t *end =
        size > type_at && data[type_at] == RKV_FRAME_HELLO ? script : add_greeting(script);
    rkv_copy(end, (struct rkv_bytes){data, size});
    play(script, (size_t)(end - script) + size, 0);
    free(script);
    rkv_deletions_await(service.deletions); /* One could take the next check's key. */
    check_and_reset();
    return 0;
}
