#include "client/tools/kvbench/batch.h"

#include <stdlib.h>

#include "common/base/text.h"
#include "common/base/util.h"

#define KEY_PREFIX "bench:"
#define COUNTER_PREFIX "bench#"
#define SCAN_KEYS_MAX 100
#define PAGE_BYTES 4096

static size_t value_bytes(const struct rkv_bench_plan *plan, uint64_t key)
{
    return plan->workload->varied_sizes ? plan->sizes[rkv_scramble(key) % RKV_SIZE_CLASSES]
                                        : plan->value_bytes;
}

enum rkv_status rkv_batch_create(struct rkv_stream *stream, size_t capacity,
                                 struct rkv_bench_batch *batch, struct rkv_error *error)
{
    size_t room = rkv_round_up(stream->plan->sizes[RKV_SIZE_CLASSES - 1] + 1, 64);
    size_t total = rkv_round_up(room * capacity, PAGE_BYTES);
    size_t key_bytes = stream->plan->key_bytes;
    *batch = (struct rkv_bench_batch){
        .ops = calloc(capacity, sizeof *batch->ops),
        .steps = calloc(capacity, sizeof *batch->steps),
        .names = calloc(capacity, key_bytes),
        .values = aligned_alloc(PAGE_BYTES, total),
    };
    if (!batch->ops || !batch->steps || !batch->names || !batch->values)
        return rkv_fail(error, RKV_NO_RESOURCES, "no memory for a batch of %s",
                        rkv_size_text(total).text);
    for (size_t i = 0; i < capacity; i++) {
        batch->steps[i].value = (struct rkv_buffer){batch->values + i * room, room};
        batch->steps[i].name = memset(batch->names + i * key_bytes, '.', key_bytes);
    }
    if (!stream->plan->registered || stream->loading)
        return RKV_OK;
    memset(batch->values, 0, total);
    enum rkv_status status = rkv_register(stream->client, batch->values, total);
    return status == RKV_OK ? RKV_OK : rkv_fail(error, status, "%s", rkv_last_error());
}

void rkv_batch_destroy(struct rkv_bench_batch *batch)
{
    free(batch->ops);
    free(batch->steps);
    free(batch->names);
    free(batch->values);
    *batch = (struct rkv_bench_batch){0};
}

/* Each client inserts keys of its own, and so knows which of them exist. */
static uint64_t inserted_key(const struct rkv_stream *stream, uint64_t ordinal)
{
    return stream->plan->popularity.keys + ordinal * stream->plan->clients + stream->number;
}

static uint64_t choose_key(struct rkv_stream *stream, enum rkv_step_kind kind)
{
    const struct rkv_popularity *popularity = &stream->plan->popularity;
    if (stream->loading)
        return stream->keys_loaded++ * stream->plan->clients + stream->number;
    if (kind == RKV_STEP_INSERT)
        return inserted_key(stream, stream->inserts_begun++);
    if (kind != RKV_STEP_READ_LATEST)
        return rkv_popularity_key(popularity, &stream->random);
    uint64_t age = rkv_popularity_rank(popularity, &stream->random);
    return age < stream->inserts_done ? inserted_key(stream, stream->inserts_done - 1 - age)
                                      : popularity->keys - 1 - (age - stream->inserts_done);
}

static void make_op(struct rkv_stream *stream, struct rkv_bench_step *step, struct rkv_op *op)
{
    static const enum rkv_op_kind kinds[RKV_STEP_KINDS] = {
        [RKV_STEP_READ] = RKV_OP_GET,          [RKV_STEP_READ_LATEST] = RKV_OP_GET,
        [RKV_STEP_UPDATE] = RKV_OP_PUT,        [RKV_STEP_INSERT] = RKV_OP_PUT,
        [RKV_STEP_SCAN] = RKV_OP_GET,          [RKV_STEP_MODIFY] = RKV_OP_GET,
        [RKV_STEP_PUT_IF_ABSENT] = RKV_OP_PUT, [RKV_STEP_COUNT] = RKV_OP_INCREMENT,
        [RKV_STEP_DELETE] = RKV_OP_DELETE,
    };
    const struct rkv_bench_plan *plan = stream->plan;
    rkv_key_name(step->name, step->kind == RKV_STEP_COUNT ? COUNTER_PREFIX : KEY_PREFIX, step->key);
    /* Only the fields that some step uses: clearing the whole operation shows in a fast GET. */
    op->size = sizeof *op;
    op->kind = kinds[step->kind];
    op->key = (struct rkv_bytes){step->name, plan->key_bytes};
    op->flags = step->kind == RKV_STEP_PUT_IF_ABSENT ? RKV_IF_ABSENT : 0;
    op->delta = op->kind == RKV_OP_INCREMENT;
    op->ttl_ms = op->kind == RKV_OP_PUT || op->kind == RKV_OP_INCREMENT ? plan->ttl_ms : 0;
    op->buffer_count = op->kind == RKV_OP_GET && plan->registered;
    op->buffers = op->buffer_count ? &step->value : NULL;
    op->version = 0;
    op->value = (struct rkv_bytes){0};
    if (op->kind == RKV_OP_PUT) {
        op->value = (struct rkv_bytes){step->value.data, value_bytes(plan, step->key)};
        rkv_value_fill(step->value.data, op->value.size, step->key,
                       rkv_random_next(&stream->random));
    }
}

void rkv_batch_choose(struct rkv_stream *stream, struct rkv_bench_batch *batch, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        struct rkv_bench_step *step = &batch->steps[i];
        step->kind = stream->loading ? RKV_STEP_UPDATE
                                     : stream->plan->steps[rkv_random_below(&stream->random, 100)];
        step->key = choose_key(stream, step->kind);
        make_op(stream, step, &batch->ops[i]);
    }
    batch->count = count;
    stream->tally.ops += count;
}

void rkv_stream_failure(struct rkv_stream *stream, enum rkv_status status)
{
    rkv_tally_failure(&stream->tally, status);
    bool no_server =
        status == RKV_TIMEOUT || status == RKV_UNAVAILABLE || status == RKV_OUTCOME_UNKNOWN;
    stream->lost |=
        stream->loading || status == RKV_UNSUPPORTED || (no_server && !stream->plan->keep_going);
}

static void judge_op(struct rkv_stream *stream, const struct rkv_bench_step *step,
                     const struct rkv_op *op)
{
    struct rkv_tally *tally = &stream->tally;
    enum rkv_status status = op->result.status;
    if (status != RKV_OK && status != RKV_NOT_FOUND && status != RKV_CONDITION_FAILED) {
        rkv_stream_failure(stream, status);
    } else if (op->kind != RKV_OP_GET) {
        tally->writes++;
        tally->conflicts += status == RKV_CONDITION_FAILED;
        tally->bytes += status == RKV_OK ? op->value.size : 0;
        stream->inserts_done += step->kind == RKV_STEP_INSERT;
    } else {
        tally->reads++;
        if (status != RKV_OK)
            return;
        tally->hits++;
        struct rkv_bytes value = op->result.value;
        if (op->buffers)
            value.data = step->value.data;
        rkv_tally_value(tally, value, step->key, value_bytes(stream->plan, step->key));
    }
}

void rkv_batch_judge(struct rkv_stream *stream, struct rkv_bench_batch *batch)
{
    size_t following = 0;
    for (size_t i = 0; i < batch->count; i++) {
        judge_op(stream, &batch->steps[i], &batch->ops[i]);
        if (batch->steps[i].kind != RKV_STEP_MODIFY || batch->ops[i].result.status != RKV_OK)
            continue;
        uint64_t version = batch->ops[i].result.version;
        struct rkv_bench_step *step = &batch->steps[following];
        struct rkv_op *op = &batch->ops[following++];
        step->key = batch->steps[i].key;
        step->kind = RKV_STEP_UPDATE;
        make_op(stream, step, op);
        op->flags = RKV_IF_VERSION;
        op->version = version;
    }
    batch->count = following;
}

void rkv_batch_scan(struct rkv_stream *stream, struct rkv_bench_batch *batch)
{
    struct rkv_scan_options options = RKV_SCAN_OPTIONS_INIT;
    options.page_items = 1 + (uint32_t)rkv_random_below(&stream->random, SCAN_KEYS_MAX);
    options.prefix = (struct rkv_bytes){KEY_PREFIX, RKV_KEY_PREFIX_BYTES};
    options.from = batch->ops[0].key;

    struct rkv_scan *scan = NULL;
    enum rkv_status status = rkv_scan_open(stream->client, &options, &scan);
    for (uint32_t i = 0; status == RKV_OK && i < options.page_items; i++) {
        struct rkv_bytes name;
        struct rkv_result item;
        uint64_t key;
        status = rkv_scan_next(scan, &name, &item);
        /* An earlier run may have inserted keys with values of another size. */
        if (status == RKV_OK && name.size == stream->plan->key_bytes && rkv_key_number(name, &key))
            rkv_tally_value(&stream->tally, item.value, key,
                            key < stream->plan->popularity.keys ? value_bytes(stream->plan, key)
                                                                : item.value.size);
        stream->tally.hits += status == RKV_OK && i == 0;
    }
    if (status == RKV_OK || status == RKV_NOT_FOUND)
        stream->tally.reads++;
    else
        rkv_stream_failure(stream, status);
    rkv_scan_close(scan);
    batch->count = 0;
}
