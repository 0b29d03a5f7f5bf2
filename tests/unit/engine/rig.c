#include "tests/unit/engine/rig.h"

#include <sched.h>
#include <stdlib.h>

#include "common/base/clock.h"
#include "common/base/text.h"
#include "server/runtime/report.h"
#include "tests/support/scratch.h"

#define PATIENCE_NS (120 * RKV_NS_PER_S)

struct rkv_engine *engine;
static struct rkv_scratch folder;

static void start(struct rkv_engine_options options)
{
    struct rkv_error error;
    options.slice_bytes = RKV_GIB;
    options.directory = folder.path;
    options.lanes = options.lanes ? options.lanes : 1;
    struct rkv_disk_options disk = {.directory = folder.path,
                                    .sync = true,
                                    .lanes = options.lanes,
                                    .log_bytes_max = 32 * RKV_MIB,
                                    .now_ms = rkv_server_ms};
    if (options.sync)
        assert_int_equal(rkv_disk_open(&disk, &options.disk, &error), RKV_OK);
    assert_int_equal(rkv_engine_open(&options, &engine, &error), RKV_OK);
}

static void stop(void)
{
    struct rkv_error error;
    struct rkv_disk *disk = engine->options.disk;
    rkv_engine_close(engine);
    if (disk)
        assert_int_equal(rkv_disk_close(disk, &error), RKV_OK);
}

void open_engine(struct rkv_engine_options options)
{
    rkv_report_from(RKV_WARNING);
    rkv_scratch_open(&folder);
    start(options);
}

void reopen_engine(struct rkv_engine_options options)
{
    stop();
    start(options);
}

int close_engine(void **state)
{
    (void)state;
    stop();
    rkv_scratch_close(&folder);
    return 0;
}

struct rkv_bytes text(const char *string)
{
    return (struct rkv_bytes){string, strlen(string)};
}

struct rkv_bytes key_of(const char *prefix, unsigned number)
{
    static _Thread_local char key[64];
    return (struct rkv_bytes){key, rkv_format(key, sizeof key, "%s%u", prefix, number)};
}

static void notify(struct rkv_request *request)
{
    RKV_CONTAINER(request, struct call, request)->notified = true;
}

struct rkv_request *begin(struct call *call, enum rkv_request_kind kind, unsigned lane,
                          struct rkv_bytes key)
{
    rkv_request_begin(&call->request, engine, kind, key);
    call->request.lane = lane;
    call->request.notify = notify;
    call->notified = false;
    return &call->request;
}

void await(unsigned lane, atomic_bool *flag)
{
    for (uint64_t until_ns = rkv_now_ns() + PATIENCE_NS; !atomic_exchange(flag, false);) {
        RKV_ASSERT(rkv_now_ns() < until_ns);
        rkv_engine_poll(engine, lane);
        sched_yield();
    }
}

enum rkv_status run(struct call *call)
{
    uint64_t until_ns = rkv_now_ns() + PATIENCE_NS;
    for (enum rkv_step step; (step = rkv_request_step(&call->request)) != RKV_STEP_DONE;) {
        RKV_ASSERT(rkv_now_ns() < until_ns);
        if (step == RKV_STEP_BUSY)
            rkv_engine_poll(engine, call->request.lane);
        else
            await(call->request.lane, &call->notified);
    }
    return call->request.status;
}

enum rkv_status put(struct rkv_bytes key, size_t bytes, uint64_t ttl_ms)
{
    static const char zeros[RKV_INLINE_BYTES_MAX];
    struct call call;
    begin(&call, RKV_REQUEST_PUT, 0, key)->ttl_ms = ttl_ms;
    enum rkv_status status = rkv_upload_begin(&call.request, bytes);
    while (bytes && (status == RKV_OK || (status == RKV_BUSY && call.request.pin))) {
        struct rkv_bytes piece = {zeros, rkv_min(bytes, sizeof zeros)};
        bytes -= piece.size;
        status = rkv_upload_add(&call.request, &piece);
        bytes += piece.size;
    }
    if (status == RKV_OK)
        status = run(&call);
    rkv_request_finish(&call.request);
    return status;
}

enum rkv_status ask(enum rkv_request_kind kind, struct rkv_bytes key)
{
    struct call call;
    begin(&call, kind, 0, key);
    enum rkv_status status = run(&call);
    rkv_request_finish(&call.request);
    return status;
}

static bool look(struct rkv_bytes key, char *value, size_t capacity)
{
    uint64_t hash = rkv_engine_hash(engine, key);
    struct rkv_cursor cursor;
    struct rkv_partition *partition = rkv_partition_lock(&engine->cache, hash);
    bool found = rkv_cursor_find(&engine->cache, hash, key, &cursor);
    rkv_format(value, capacity, "%.*s", found ? (int)cursor.record.body.size : 0,
               found ? (const char *)cursor.record.body.data : "");
    rkv_partition_unlock(partition);
    return found;
}

const char *cached(struct rkv_bytes key)
{
    static char value[64];
    look(key, value, sizeof value);
    return value;
}

bool is_cached(struct rkv_bytes key)
{
    char value[1];
    return look(key, value, sizeof value);
}

uint64_t stat_of(const char *name)
{
    char lines[2048] = "\n", start_of_line[64];
    rkv_engine_stats(engine, lines + 1, sizeof lines - 1);
    size_t length = rkv_format(start_of_line, sizeof start_of_line, "\n%s ", name);
    const char *line = strstr(lines, start_of_line);
    RKV_ASSERT(line);
    return strtoull(line + length, NULL, 10);
}

void rest(unsigned lane)
{
    for (unsigned polls = 0; rkv_engine_poll(engine, lane); polls++)
        assert_in_range(polls, 0, 1000000);
}

void sweep(void)
{
    while (rkv_sweep_some(engine->sweeper))
        continue;
}
