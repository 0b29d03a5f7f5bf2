/* Long values over the model of a link, through the real client and server.
 *
 *   line_rate get|put GBIT_PER_S ROUND_TRIP_NS READ_DEPTH MESSAGES_PER_S RAILS THREADS BYTES BATCH
 *
 * Prints the bytes a second on the model's clock, and the share of them that a processor copied. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "common/base/text.h"
#include "common/base/util.h"
#include "tests/support/model/model.h"

#define PAYLOAD_SHARE 0.92 /* of a link's bits, with packets of 4 KiB */
#define THREADS_MAX 8
#define BYTES_PER_THREAD (512 * RKV_MIB)

struct stream {
    pthread_t thread;
    unsigned number;
    uint8_t *memory;
    double began_ns, ended_ns;
};

static enum rkv_op_kind timed_kind;
static size_t value_bytes, batch, rounds;
static pthread_barrier_t barrier;
static uint64_t direct_before;

static void check(enum rkv_status status)
{
    if (status == RKV_OK)
        return;
    (void)fprintf(stderr, "line_rate: %s: %s\n", rkv_status_text(status), rkv_last_error());
    exit(1);
}

static void run(struct stream *stream, struct rkv_client *client, enum rkv_op_kind kind)
{
    struct rkv_op *ops = calloc(batch, sizeof *ops);
    struct rkv_buffer *buffers = calloc(batch, sizeof *buffers);
    uint64_t *keys = calloc(batch, sizeof *keys);
    RKV_ASSERT(ops && buffers && keys);
    for (size_t i = 0; i < batch; i++) {
        keys[i] = i * THREADS_MAX + stream->number;
        buffers[i] = (struct rkv_buffer){stream->memory + i * value_bytes, value_bytes};
        ops[i] = (struct rkv_op){.size = sizeof *ops, .kind = kind, .key = {&keys[i], 8}};
        if (kind == RKV_OP_PUT)
            ops[i].value = (struct rkv_bytes){buffers[i].data, value_bytes};
        else
            ops[i].buffers = &buffers[i], ops[i].buffer_count = 1;
    }
    check(rkv_run(client, ops, batch));
    for (size_t i = 0; i < batch; i++)
        check(ops[i].result.status);
    free(keys);
    free(buffers);
    free(ops);
}

static uint8_t byte_at(size_t position)
{
    return (uint8_t)(position ^ position >> 8 ^ position >> 16 ^ position >> 24);
}

static void meet(void)
{
    int code = pthread_barrier_wait(&barrier);
    RKV_ASSERT(code == 0 || code == PTHREAD_BARRIER_SERIAL_THREAD);
}

static void *work(void *argument)
{
    struct stream *stream = argument;
    size_t bytes = batch * value_bytes;
    char url[64];
    rkv_format(url, sizeof url, "rdma://%s", MODEL_ADDRESSES[0]);
    /* The model's clock is slower than the real one, by which a wait would sleep too soon. */
    struct rkv_options options = {.size = sizeof options, .timeout_ms = 60000, .spin_us = 100000};
    struct rkv_client *client;
    check(rkv_connect(url, &options, &client));
    check(rkv_register(client, stream->memory, bytes));
    for (size_t i = 0; i < bytes; i++)
        stream->memory[i] = byte_at(i);
    run(stream, client, RKV_OP_PUT);
    run(stream, client, timed_kind);
    model_end();

    meet();
    if (stream->number == 0)
        direct_before = model_counts().direct_bytes;
    stream->began_ns = model_begin();
    meet();
    for (size_t round = 0; round < rounds; round++)
        run(stream, client, timed_kind);
    stream->ended_ns = model_end();
    meet();
    if (stream->number == 0)
        direct_before = model_counts().direct_bytes - direct_before;
    meet();

    memset(stream->memory, 0, bytes);
    run(stream, client, RKV_OP_GET);
    for (size_t i = 0; i < bytes; i++)
        RKV_ASSERT(stream->memory[i] == byte_at(i));
    rkv_close(client);
    model_end();
    return NULL;
}

int main(int argc, char **argv)
{
    uint64_t numbers[8];
    bool valid = argc == 10;
    for (int i = 0; valid && i < 8; i++)
        valid = rkv_parse_count(argv[i + 2], &numbers[i]) && numbers[i] > 0;
    if (!valid || numbers[2] > 128 || numbers[4] > MODEL_RAILS || numbers[5] > THREADS_MAX) {
        (void)fprintf(stderr, "line_rate: its source gives the arguments\n");
        return 2;
    }
    model_enter(argv, (struct model_link){.bytes_per_ns = (double)numbers[0] / 8 * PAYLOAD_SHARE,
                                          .round_trip_ns = (double)numbers[1],
                                          .read_depth = (unsigned)numbers[2],
                                          .messages_per_ns = (double)numbers[3] / 1e9});
    timed_kind = strcmp(argv[1], "put") == 0 ? RKV_OP_PUT : RKV_OP_GET;
    unsigned threads = (unsigned)numbers[5];
    value_bytes = numbers[6];
    batch = numbers[7];
    size_t bytes = batch * value_bytes;
    rounds = rkv_max(BYTES_PER_THREAD / bytes, 1);

    char flags[96];
    rkv_format(flags, sizeof flags, "--threads %u --poll-us 20000 --memory %zuM", threads,
               (size_t)(3 * threads * bytes / RKV_MIB + 16));
    model_serve((unsigned)numbers[4], flags);
    uint8_t *memory =
        mmap(NULL, threads * bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    RKV_ASSERT(memory != MAP_FAILED && pthread_barrier_init(&barrier, NULL, threads) == 0);
    (void)madvise(memory, threads * bytes, MADV_HUGEPAGE); /* as a serving host's pool has */
    model_watch(memory, threads * bytes);

    struct stream streams[THREADS_MAX];
    for (unsigned i = 0; i < threads; i++) {
        streams[i] = (struct stream){.number = i, .memory = memory + i * bytes};
        RKV_ASSERT(pthread_create(&streams[i].thread, NULL, work, &streams[i]) == 0);
    }
    double began_ns = INFINITY, ended_ns = 0, moved = (double)(threads * rounds * bytes);
    for (unsigned i = 0; i < threads; i++) {
        RKV_ASSERT(pthread_join(streams[i].thread, NULL) == 0);
        began_ns = fmin(began_ns, streams[i].began_ns);
        ended_ns = fmax(ended_ns, streams[i].ended_ns);
    }
    model_stop_serving();
    printf("{\"bytes_per_s\": %.0f, \"copied\": %.5f}\n", moved / (ended_ns - began_ns) * 1e9,
           1 - (double)direct_before / moved);
    return 0;
}
