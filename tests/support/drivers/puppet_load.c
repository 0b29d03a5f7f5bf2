/* Commands on runs of keys. PREFIX and an index make a key, and the key and SEED make its value. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "common/base/clock.h"
#include "tests/support/drivers/pattern.h"
#include "tests/support/drivers/puppet.h"

#define KEY_BYTES 96

/* A load that nobody interrupts ends after this long. */
#define LOAD_NS (600 * RKV_NS_PER_S)

struct run {
    const char *prefix;
    uint64_t first, count, value_bytes, seed, batch;
};

struct outcome {
    uint64_t done, missing, wrong;
};

/* PREFIX FIRST COUNT VALUE_BYTES SEED BATCH */
static struct run parse_run(void)
{
    struct run run = {.prefix = puppet_word()};
    run.first = puppet_number();
    run.count = puppet_number();
    run.value_bytes = puppet_number();
    run.seed = puppet_number();
    run.batch = puppet_number();
    RKV_ASSERT(run.batch > 0);
    return run;
}

static struct rkv_bytes name_key(char *text, const char *prefix, uint64_t index)
{
    int length = snprintf(text, KEY_BYTES, "%s%" PRIu64, prefix, index);
    RKV_ASSERT(length > 0 && length < KEY_BYTES);
    return (struct rkv_bytes){text, (size_t)length};
}

static void judge(const struct rkv_op *op, const struct run *run, struct outcome *outcome)
{
    struct rkv_bytes value = op->result.value;
    if (op->result.status == RKV_NOT_FOUND)
        outcome->missing++;
    else if (op->result.status != RKV_OK)
        return;
    else if (op->kind != RKV_OP_GET ||
             (value.size == run->value_bytes &&
              pattern_matches(value.data, value.size, pattern_seed(op->key, run->seed))))
        outcome->done++;
    else
        outcome->wrong++;
}

/* Stops after the first batch with an error. */
static enum rkv_status apply(struct rkv_client *client, enum rkv_op_kind kind, struct run run,
                             struct outcome *outcome)
{
    size_t batch = rkv_min(run.batch, run.count);
    struct rkv_op *ops = puppet_allocate(batch * sizeof *ops);
    char *keys = puppet_allocate(batch * KEY_BYTES);
    uint8_t *values = puppet_allocate(kind == RKV_OP_PUT ? batch * run.value_bytes : 0);
    enum rkv_status status = RKV_OK;
    for (uint64_t at = 0; at < run.count && status == RKV_OK; at += batch) {
        size_t count = rkv_min(batch, run.count - at);
        for (size_t i = 0; i < count; i++) {
            ops[i] = (struct rkv_op){.size = sizeof *ops, .kind = kind};
            ops[i].result.status = RKV_CANCELLED;
            ops[i].key = name_key(keys + i * KEY_BYTES, run.prefix, run.first + at + i);
            if (kind == RKV_OP_PUT) {
                uint8_t *value = values + i * run.value_bytes;
                pattern_fill(value, run.value_bytes, pattern_seed(ops[i].key, run.seed));
                ops[i].value = (struct rkv_bytes){value, run.value_bytes};
            }
        }
        status = rkv_run(client, ops, count);
        for (size_t i = 0; i < count; i++)
            judge(&ops[i], &run, outcome);
    }
    free(values);
    free(keys);
    free(ops);
    return status;
}

static enum rkv_status tell(enum rkv_status status, const struct outcome *outcome)
{
    puppet_field("done", outcome->done);
    puppet_field("missing", outcome->missing);
    puppet_field("wrong", outcome->wrong);
    return status;
}

static enum rkv_status apply_once(struct rkv_client *client, enum rkv_op_kind kind)
{
    struct outcome outcome = {0};
    return tell(apply(client, kind, parse_run(), &outcome), &outcome);
}

enum rkv_status puppet_fill(struct rkv_client *client)
{
    return apply_once(client, RKV_OP_PUT);
}

enum rkv_status puppet_check(struct rkv_client *client)
{
    return apply_once(client, RKV_OP_GET);
}

enum rkv_status puppet_erase(struct rkv_client *client)
{
    return apply_once(client, RKV_OP_DELETE);
}

/* Puts and gets a run until interrupted. It prints "busy" once the first puts are through. */
enum rkv_status puppet_flood(struct rkv_client *client)
{
    struct run run = parse_run();
    struct outcome outcome = {0};
    uint64_t end_ns = rkv_now_ns() + LOAD_NS;
    enum rkv_status status = apply(client, RKV_OP_PUT, run, &outcome);
    RKV_ASSERT(puts("busy") >= 0 && fflush(stdout) == 0);
    while (status == RKV_OK && !puppet_interrupted() && rkv_now_ns() < end_ns) {
        status = apply(client, RKV_OP_PUT, run, &outcome);
        if (status == RKV_OK)
            status = apply(client, RKV_OP_GET, run, &outcome);
    }
    return tell(status, &outcome);
}

/* A batch's tag points to a flag, which this clears. RKV_OK also if none ended for a while. */
static enum rkv_status reap_one(struct rkv_client *client)
{
    struct rkv_completion completion;
    size_t reaped;
    RKV_ASSERT(rkv_reap(client, 100, &completion, 1, &reaped) == RKV_OK);
    if (!reaped)
        return RKV_OK;
    *(bool *)completion.tag = false;
    return completion.status;
}

/* KEY BATCHES PAIRS VALUE_BYTES: until interrupted, keeps that many batches in flight, each of that
 * many increments of KEY and puts beside it. With VALUE_BYTES of 0 there are no puts. Each sum must
 * be one more than the last, so a write that is lost, repeated or overtaken counts as wrong. */
enum rkv_status puppet_count(struct rkv_client *client)
{
    const char *name = puppet_word();
    uint64_t batches = puppet_number(), pairs = puppet_number(), value_bytes = puppet_number();
    uint64_t stride = value_bytes ? 2 : 1, count = pairs * stride, end_ns = rkv_now_ns() + LOAD_NS;
    RKV_ASSERT(batches > 0);
    char beside[KEY_BYTES];
    struct rkv_bytes key = {name, strlen(name)};
    void *value = puppet_allocate(value_bytes);
    struct rkv_op *ops = puppet_allocate(batches * count * sizeof *ops);
    bool *flying = puppet_allocate(batches * sizeof *flying);
    for (uint64_t i = 0; i < batches * count; i++) {
        ops[i] =
            (struct rkv_op){.size = sizeof *ops, .kind = RKV_OP_INCREMENT, .key = key, .delta = 1};
        if (i % stride)
            ops[i] = (struct rkv_op){.size = sizeof *ops,
                                     .kind = RKV_OP_PUT,
                                     .key = name_key(beside, name, 0),
                                     .value = {value, value_bytes}};
    }
    struct outcome outcome = {0};
    enum rkv_status status = RKV_OK;
    bool ending = false;
    for (uint64_t begun = 0, ended = 0; status == RKV_OK && (!ending || ended < begun);) {
        for (; !ending && begun - ended < batches; begun++) {
            flying[begun % batches] = true;
            RKV_ASSERT(rkv_submit(client, ops + begun % batches * count, count,
                                  &flying[begun % batches]) == RKV_OK);
        }
        status = reap_one(client);
        for (; status == RKV_OK && ended < begun && !flying[ended % batches]; ended++) {
            for (uint64_t i = 0; i < count; i += stride)
                outcome.wrong +=
                    ops[ended % batches * count + i].result.counter != (int64_t)++outcome.done;
            if (ended == 0)
                RKV_ASSERT(puts("busy") >= 0 && fflush(stdout) == 0);
        }
        ending = ending || puppet_interrupted() || rkv_now_ns() >= end_ns;
    }
    for (uint64_t i = 0; i < batches; i++)
        while (flying[i])
            (void)reap_one(client); /* The first failure is the one to tell. */
    free(flying);
    free(ops);
    free(value);
    return tell(status, &outcome);
}

/* BYTES: until interrupted, writes that much in values of one size, deletes most of them, and goes
 * on to another size. The sparse pages that this leaves force the server to move records. A full or
 * absent server only delays it. */
enum rkv_status puppet_churn(struct rkv_client *client)
{
    static const uint64_t sizes[] = {900, 14000, 3100, 30000, 6500};
    uint64_t bytes = puppet_number(), end_ns = rkv_now_ns() + LOAD_NS;
    struct outcome outcome = {0};
    RKV_ASSERT(puts("busy") >= 0 && fflush(stdout) == 0);
    for (uint64_t phase = 0; !puppet_interrupted() && rkv_now_ns() < end_ns; phase++) {
        uint64_t size = sizes[phase % RKV_COUNT(sizes)];
        char prefix[KEY_BYTES];
        name_key(prefix, "churn:", size * 10);
        struct run run = {prefix, 0, bytes / size, size, 0, 32};
        if (apply(client, RKV_OP_PUT, run, &outcome) == RKV_UNAVAILABLE)
            nanosleep(&(struct timespec){.tv_nsec = 10 * RKV_NS_PER_MS}, NULL);
        apply(client, RKV_OP_GET, run, &outcome);
        for (run.count = 15; run.first < bytes / size; run.first += 16)
            if (apply(client, RKV_OP_DELETE, run, &outcome) != RKV_OK)
                break;
    }
    return tell(RKV_OK, &outcome);
}

/* ROUNDS SEED: single puts and gets, each after a gap of up to 8 ms. The gaps are spread evenly
 * over their logarithm, so that many end just as a poller gives up and goes to sleep. */
enum rkv_status puppet_dawdle(struct rkv_client *client)
{
    uint64_t rounds = puppet_number(), random = puppet_number(), slowest_ns = 0;
    struct outcome outcome = {0};
    enum rkv_status status = RKV_OK;
    char prefix[KEY_BYTES];
    name_key(prefix, "dawdle:", random);
    for (uint64_t round = 0; round < rounds && status == RKV_OK; round++) {
        uint64_t limit_ns = 8 * RKV_NS_PER_MS >> pattern_next(&random) % 12;
        struct timespec gap = rkv_timespec(pattern_next(&random) % limit_ns);
        nanosleep(&gap, NULL);
        uint64_t began_ns = rkv_now_ns();
        status = apply(client, round % 3 == 2 ? RKV_OP_GET : RKV_OP_PUT,
                       (struct run){prefix, 0, 1, 64, round / 3, 1}, &outcome);
        slowest_ns = rkv_max(slowest_ns, rkv_now_ns() - began_ns);
    }
    puppet_field("slowest_ms", slowest_ns / RKV_NS_PER_MS);
    return tell(status, &outcome);
}
