/* The writer, and the scenarios. Built with MUTANT, from sources that lack one check, it must find
 * a violation instead. */
#include <inttypes.h>
#include <sched.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>

#include <cmocka.h>

#include "common/base/clock.h"
#include "common/base/text.h"
#include "server/cache/compact.h"
#include "server/engine/engine.h"
#include "server/runtime/report.h"
#include "tests/support/scratch.h"
#include "tests/unit/hostile/hostile.h"

struct scenario {
    unsigned writes;
    uint32_t value_bytes;      /* most are up to this long */
    unsigned long_per_100;     /* puts of chunked values */
    unsigned expiring_per_100; /* writes with a TTL */
    bool evicts, durable;
    bool shrinks; /* most keys are deleted now and then, so that the index merges segments */
};

static struct scenario scenario;
static struct rkv_engine *engine;
static struct key *written; /* the key of the write in progress */
static bool missed_while_written;
static atomic_bool notified;
static int64_t stamps;
static struct rkv_cache_counts totals;
static uint64_t splits, merges, flushes;
static bool deleting;

static bool is_indexed(const struct key *key)
{
    struct rkv_cursor cursor;
    return rkv_cursor_find(&engine->cache,
                           rkv_key_hash(&engine->cache.arena.geometry, name_of(key)), name_of(key),
                           &cursor);
}

static void add_visible_state(struct key *key, struct state state)
{
    add_state(key, state);
    key->visible = key->count;
}

static void note_gone(struct key *key)
{
    add_visible_state(key, (struct state){0});
    key->floor = key->count - 1;
}

/* Taken on trust for now, and checked when the write has ended. */
static void unexplained_miss(struct key *key)
{
    if (!scenario.evicts) {
        violation(key, "a false miss");
    } else if (key == written) {
        missed_while_written = true;
    } else {
        key->said_evicted = true;
        note_gone(key);
    }
}

static void check_said_evictions(void)
{
    for (struct key *key = keys; scenario.evicts && key < keys + KEYS; key++) {
        if (key->said_evicted && is_indexed(key))
            violation(key, "a false miss");
        key->said_evicted = false;
    }
}

static void notify(struct rkv_request *request)
{
    (void)request;
    notified = true;
}

/* A logged write may be seen only from when this lets the log call back. */
static enum rkv_status run(struct rkv_request *request)
{
    request->notify = notify;
    for (enum rkv_step step; (step = rkv_request_step(request)) != RKV_STEP_DONE;) {
        for (int i = 0; step == RKV_STEP_ORDERED && i < 20; i++)
            run_readers();
        for (size_t i = 0; step == RKV_STEP_ORDERED && i < KEYS; i++)
            keys[i].visible = keys[i].count;
        do {
            if (!rkv_engine_poll(engine, 0) && !rkv_sweep_some(engine->sweeper))
                sched_yield();
        } while (step != RKV_STEP_BUSY && !atomic_exchange(&notified, false));
    }
    rkv_request_finish(request);
    return request->status;
}

static enum rkv_status put(struct rkv_request *request, const struct state *state)
{
    static uint8_t value[VALUE_BYTES_MAX];
    struct rkv_bytes bytes = value_of(state);
    rkv_copy(value, bytes);
    bytes.data = value;
    enum rkv_status status = rkv_upload_begin(request, bytes.size);
    if (status == RKV_OK)
        status = rkv_upload_add(request, &bytes);
    if (status == RKV_OK)
        return run(request);
    rkv_request_finish(request);
    return status;
}

static uint32_t pick_value_bytes(void)
{
    if (pick(100) < scenario.long_per_100)
        return (uint32_t)(RKV_INLINE_BYTES_MAX + 1 + pick(VALUE_BYTES_MAX - RKV_INLINE_BYTES_MAX));
    /* Equal sizes take each other's places exactly. */
    return pick(2) ? 24 : (uint32_t)pick(scenario.value_bytes);
}

/* Chooses a write, and works out what the key holds after it. */
static enum rkv_request_kind plan(struct state before, uint64_t ttl_ms, struct state *after)
{
    uint64_t expiry_ms = ttl_ms ? rkv_server_ms() + ttl_ms : 0, dice = pick(100);
    *after = before;
    if (dice < 25 || deleting) {
        *after = (struct state){0};
        return RKV_REQUEST_DELETE;
    }
    if (dice < 35 && before.exists) {
        after->expiry_ms = expiry_ms;
        return RKV_REQUEST_EXPIRE;
    }
    if (dice < 55 && !scenario.evicts && (before.is_counter || !before.exists)) {
        *after = (struct state){.exists = true,
                                .is_counter = true,
                                .stamp = ++stamps,
                                .expiry_ms = before.exists ? before.expiry_ms : expiry_ms};
        return RKV_REQUEST_ADD;
    }
    *after = (struct state){
        .exists = true, .bytes = pick_value_bytes(), .stamp = ++stamps, .expiry_ms = expiry_ms};
    return RKV_REQUEST_PUT;
}

static void write_key(struct key *key)
{
    if (scenario.evicts && !is_indexed(key))
        note_gone(key);
    struct state before = current_state(key), after;
    uint64_t ttl_ms = pick(100) < scenario.expiring_per_100 ? 1 + pick(40) : 0;
    uint64_t evictions = engine->cache.partitions[0].counts.evictions;
    struct rkv_request request;
    rkv_request_begin(&request, engine, plan(before, ttl_ms, &after), name_of(key));
    request.ttl_ms = ttl_ms;
    request.counter = after.stamp - before.stamp;

    written = key;
    missed_while_written = false;
    attract_readers(key);
    add_state(key, after);
    if (!scenario.durable)
        key->visible = key->count;
    enum rkv_status status =
        request.kind == RKV_REQUEST_PUT ? put(&request, &after) : run(&request);
    written = NULL;

    bool evicted_some = engine->cache.partitions[0].counts.evictions > evictions;
    if (missed_while_written && !evicted_some)
        violation(key, "a false miss");
    if (status == RKV_NOT_FOUND) {
        assert_true(!before.exists || (scenario.evicts && evicted_some));
        key->states[key->count - 1] = (struct state){0};
    } else if (status == RKV_FULL && !scenario.evicts && !scenario.durable) {
        key->states[key->count - 1] = before;
    } else {
        assert_int_equal(status, RKV_OK);
    }
    key->visible = key->count;
    key->floor = key->count - 1;
}

static void flush(void)
{
    for (struct key *key = keys; key < keys + KEYS; key++) {
        add_state(key, (struct state){0});
        if (!scenario.durable)
            key->visible = key->count;
    }
    struct rkv_request request;
    rkv_request_begin(&request, engine, RKV_REQUEST_FLUSH, (struct rkv_bytes){0});
    assert_int_equal(run(&request), RKV_OK);
    for (struct key *key = keys; key < keys + KEYS; key++)
        key->floor = key->count - 1;
    flushes++;
}

/* The server's own get, which brings a key back from the disk. */
static void get(struct key *key)
{
    struct rkv_request request;
    rkv_request_begin(&request, engine, RKV_REQUEST_GET, name_of(key));
    request.wants_value = true;
    attract_readers(key);
    assert_int_equal(run(&request), current_state(key).exists ? RKV_OK : RKV_NOT_FOUND);
}

/* Readers keep their directories, which soon name segments whose memory has been used again. */
static void shrink(void)
{
    for (struct key *key = keys; key < keys + KEYS; key++)
        write_key(key);
    deleting = true;
    for (struct key *key = keys + HOT_KEYS; key < keys + KEYS; key++)
        if (pick(16) && current_state(key).exists)
            write_key(key);
    deleting = false;
    rkv_sweep_some(engine->sweeper);
}

static void act(unsigned number)
{
    uint64_t dice = pick(1000);
    struct key *key = &keys[pick(pick(2) ? HOT_KEYS : KEYS)];
    if (number == scenario.writes * 7 / 8) {
        flush();
    } else if (scenario.shrinks && number % 2000 == 1999) {
        shrink();
    } else if (dice < 2) {
        struct rkv_compaction compaction = {0};
        rkv_heap_begin_round(engine->cache.heap);
        for (rkv_compaction_begin(&engine->cache, &compaction, 8); compaction.from;)
            rkv_compaction_step(&engine->cache, &compaction);
    } else if (dice < 20) {
        rkv_reclaim_expired(engine->reclaimer);
    } else if (dice < 200 && scenario.durable) {
        get(key);
    } else {
        write_key(key);
    }
    check_said_evictions();
    pass_time(pick(300 * RKV_NS_PER_US));
    run_readers();
    check_said_evictions();
}

/* Half of the hot keys share one chain, however the index grows. */
static void crowd_hot_keys(void)
{
    for (unsigned tried = 0, found = 0; found < HOT_KEYS / 2; tried++) {
        struct key *key = &keys[found];
        rkv_format(key->name, sizeof key->name, "crowded-%u", tried);
        uint64_t hash = rkv_key_hash(&engine->cache.arena.geometry, name_of(key));
        found += rkv_hash_bucket(0, hash) == 0 && rkv_low_bits(hash, 4) == 15;
    }
}

static void play(uint64_t seed)
{
    seed_world(seed, scenario.durable);
    struct rkv_engine_options options = {.memory_bytes = 5 * RKV_MIB,
                                         .slice_bytes = RKV_MIB,
                                         .lanes = 1,
                                         .sync = scenario.durable,
                                         .evict = scenario.evicts};
    struct rkv_scratch folder;
    struct rkv_error error;
    if (scenario.durable) {
        rkv_scratch_open(&folder);
        struct rkv_disk_options disk = {.directory = folder.path,
                                        .sync = true,
                                        .log_bytes_max = 8 * RKV_MIB,
                                        .now_ms = rkv_server_ms};
        assert_int_equal(rkv_disk_open(&disk, &options.disk, &error), RKV_OK);
        options.directory = folder.path;
    }
    assert_int_equal(rkv_engine_open(&options, &engine, &error), RKV_OK);
    rkv_engine_expect_remote_readers(engine);
    open_oracle();
    crowd_hot_keys();
    open_readers(&engine->cache.arena, unexplained_miss);
    for (unsigned i = 0; i < scenario.writes && !violations; i++)
        act(i);
    close_readers();
    close_oracle();

    splits += rkv_index_stats(engine->cache.index).splits;
    merges += rkv_index_stats(engine->cache.index).merges;
    totals.moves += engine->cache.partitions[0].counts.moves;
    totals.evictions += engine->cache.partitions[0].counts.evictions;
    totals.expirations += engine->cache.partitions[0].counts.expirations;
    totals.loads += engine->cache.partitions[0].counts.loads;
    rkv_engine_close(engine);
    if (scenario.durable) {
        assert_int_equal(rkv_disk_close(options.disk, &error), RKV_OK);
        rkv_scratch_close(&folder);
    }
}

static const struct scenario small = {.writes = 12000, .value_bytes = 120};
static const struct scenario shrinking = {.writes = 7000, .value_bytes = 120, .shrinks = true};
static const struct scenario chunked = {
    .writes = 1500, .value_bytes = 2000, .long_per_100 = 8, .expiring_per_100 = 20};

#ifdef MUTANT

static void a_missing_check_is_caught(void **state)
{
    (void)state;
    for (uint64_t seed = 1; seed <= 60 && !violations; seed++) {
        scenario = seed % 3 == 1 ? small : seed % 3 == 2 ? chunked : shrinking;
        play(seed);
    }
    assert_true(violations > 0);
}

static const struct CMUnitTest tests[] = {cmocka_unit_test(a_missing_check_is_caught)};

#else

static void play_rounds(struct scenario chosen)
{
    uint64_t seed = rkv_test_number("RKV_SEED", 1), rounds = rkv_test_number("RKV_ROUNDS", 1);
    print_message("RKV_SEED=%" PRIu64 "\n", seed);
    scenario = chosen;
    totals = (struct rkv_cache_counts){0};
    reader_counts = (struct reader_counts){0};
    violations = 0;
    splits = merges = flushes = 0;
    for (uint64_t round = 0; round < rounds && !violations; round++)
        play(seed + round);
    assert_int_equal(violations, 0);
    /* Or the readers could pass by never answering. */
    assert_true(reader_counts.hits > scenario.writes / 4 && reader_counts.misses > 0);
    assert_true(reader_counts.warm_hits > 0 && reader_counts.retries > 0 && flushes > 0);
}

static void overwrites_deletes_counters_reuse_and_splits(void **state)
{
    (void)state;
    play_rounds(small);
    assert_true(splits > 0 && reader_counts.detours > 0 && reader_counts.overflow_reads > 0);
    assert_true(reader_counts.asks < reader_counts.hits / 20);
}

static void merges_and_the_reuse_of_segments(void **state)
{
    (void)state;
    play_rounds(shrinking);
    assert_true(merges > 3 && splits > merges / 2);
    assert_true(reader_counts.asks < reader_counts.hits / 20);
}

static void chunks_moves_and_expiry(void **state)
{
    (void)state;
    struct scenario longer = chunked;
    longer.writes *= 2;
    play_rounds(longer);
    assert_true(reader_counts.long_hits > 0 && totals.moves > 0 && totals.expirations > 0);
}

static void eviction(void **state)
{
    (void)state;
    play_rounds((struct scenario){.writes = 3000,
                                  .value_bytes = 20000,
                                  .long_per_100 = 3,
                                  .expiring_per_100 = 5,
                                  .evicts = true});
    assert_true(totals.evictions > 0);
}

static void uncommitted_writes_and_keys_on_disk(void **state)
{
    (void)state;
    play_rounds((struct scenario){
        .writes = 1200, .value_bytes = 60000, .long_per_100 = 3, .durable = true});
    assert_true(totals.evictions > 0 && totals.loads > 0 && reader_counts.asks > 0);
}

static const struct CMUnitTest tests[] = {
    cmocka_unit_test(overwrites_deletes_counters_reuse_and_splits),
    cmocka_unit_test(merges_and_the_reuse_of_segments),
    cmocka_unit_test(chunks_moves_and_expiry),
    cmocka_unit_test(eviction),
    cmocka_unit_test(uncommitted_writes_and_keys_on_disk),
};

#endif

int main(void)
{
    rkv_report_from(RKV_WARNING);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
