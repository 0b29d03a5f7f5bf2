/* A shard of one server, over a real engine and disk. The test plays etcd, by writing the view. */
#include "server/cluster/member/primary.h"
#include "server/runtime/report.h"
#include "server/storage/copies.h"
#include "tests/support/scratch.h"
#include "tests/unit/engine/rig.h"

#define KEYS 200
#define PATIENCE_NS (120 * RKV_NS_PER_S)

static struct rkv_scratch folder;
static struct rkv_config settings;
static struct rkv_turn turn;
static struct rkv_ownership ownership;
static struct rkv_primary primary;

static void ignore(void *context)
{
    (void)context;
}

static void promised(void *context, uint64_t since_ns)
{
    rkv_ownership_note_promises(context, since_ns);
}

static enum rkv_status screen(void *context, struct rkv_bytes key, struct rkv_error *error)
{
    return rkv_authority_check_write(context, key, error);
}

static int start_server(void **state)
{
    (void)state;
    struct rkv_error error;
    rkv_report_from(RKV_WARNING);
    rkv_scratch_open(&folder);
    turn = (struct rkv_turn){.settings = &settings, .address = "127.0.0.1:7481", .boot = 7};
    ownership = (struct rkv_ownership){0};
    primary = (struct rkv_primary){.turn = &turn, .ownership = &ownership};
    rkv_ownership_init(&ownership, &settings);
    struct rkv_disk_options disk = {.directory = folder.path,
                                    .sync = true,
                                    .lanes = 2,
                                    .log_bytes_max = 32 * RKV_MIB,
                                    .now_ms = rkv_server_ms,
                                    .sharing = {.backlog_bytes = RKV_BACKLOG_BYTES_MIN,
                                                .context = &ownership.authority,
                                                .screen = screen,
                                                .moved = ignore}};
    assert_int_equal(rkv_disk_open(&disk, &turn.disk, &error), RKV_OK);
    struct rkv_engine_options options = {.memory_bytes = 64 * RKV_MIB,
                                         .slice_bytes = RKV_GIB,
                                         .lanes = 2,
                                         .disk = turn.disk,
                                         .directory = folder.path,
                                         .sync = true,
                                         .authority = &ownership.authority};
    assert_int_equal(rkv_engine_open(&options, &engine, &error), RKV_OK);
    turn.engine = engine;
    struct rkv_repl_worker_options worker = {&settings, turn.address, turn.disk,     engine,
                                             ignore,    NULL,         &turn.promises};
    assert_int_equal(rkv_repl_worker_open(&worker, &turn.worker, &error), RKV_OK);
    struct rkv_progress_listener listener = {ignore, promised, &ownership};
    assert_int_equal(rkv_progress_open(turn.disk, listener, &turn.progress, &error), RKV_OK);
    return 0;
}

static int stop_server(void **state)
{
    (void)state;
    struct rkv_error error;
    rkv_cooler_await(&primary.cooler);
    rkv_repl_worker_close(turn.worker);
    rkv_progress_close(turn.progress);
    rkv_engine_close(engine);
    assert_int_equal(rkv_disk_close(turn.disk, &error), RKV_OK);
    rkv_scratch_close(&folder);
    return 0;
}

/* Has etcd name this run of the server as the primary, or another. */
static void name_primary(uint64_t term, uint64_t boot, uint32_t lease_ms)
{
    struct rkv_cluster_config *config = &turn.view.config;
    turn.view.revision++;
    *config = (struct rkv_cluster_config){
        .cluster = 1, .epoch = (uint32_t)term, .lease_ms = lease_ms, .count = 1};
    turn.group = config->groups;
    *turn.group = (struct rkv_replica_group){.id = 1,
                                             .term = term,
                                             .count = 1,
                                             .replicas = {{"127.0.0.1:7481", 0, boot, boot}},
                                             .successor = -1};
    for (unsigned slot = 0; slot < RKV_SLOTS; slot++)
        config->owners[slot] = config->goals[slot] = 1;
}

static void take_turn(void)
{
    turn.view.asked_ns = rkv_now_ns();
    rkv_primary_step(&primary);
}

/* The era is given here, since there is no etcd to ask. */
static void await_serving(uint64_t era)
{
    primary.term.era = era;
    rkv_disk_raise_versions(turn.disk, era << RKV_ERA_SHIFT);
    for (uint64_t until_ns = rkv_now_ns() + PATIENCE_NS; !primary.term.serving; rkv_nap()) {
        assert_true(rkv_now_ns() < until_ns);
        take_turn();
        rkv_engine_poll(engine, 0);
    }
}

static unsigned cached_keys(void)
{
    unsigned count = 0;
    for (unsigned i = 0; i < KEYS; i++)
        count += is_cached(key_of("key", i));
    return count;
}

/* Returns a locked partition, which no sweep of the cache can pass. */
static struct rkv_partition *serve_and_block_sweeps(void)
{
    name_primary(1, turn.boot, RKV_LEASE_MS_MAX);
    await_serving(1);
    for (unsigned i = 0; i < KEYS; i++)
        assert_int_equal(put(key_of("key", i), 10, 0), RKV_OK);
    assert_int_equal(cached_keys(), KEYS);
    return rkv_partition_lock(&engine->cache, 0);
}

static void a_demoted_primary_takes_its_turns_while_its_cache_is_emptied(void **state)
{
    (void)state;
    struct rkv_partition *blocked = serve_and_block_sweeps();
    uint32_t epoch;
    for (uint64_t term = 2; term < 5; term++) {
        name_primary(term, turn.boot + 1, RKV_LEASE_MS_MAX);
        take_turn();
        assert_int_equal(rkv_ownership_grant_lease_ms(&ownership, &epoch), 0);
        assert_int_equal(epoch, term);
        assert_false(rkv_authority_owns(&ownership.authority, text("key0")));
    }
    rkv_partition_unlock(blocked);
    rkv_cooler_await(&primary.cooler);
    assert_int_equal(cached_keys(), 0);
}

/* Another primary may have changed any key between the two terms. */
static void the_next_term_takes_no_slot_until_the_cache_is_empty(void **state)
{
    (void)state;
    struct rkv_partition *blocked = serve_and_block_sweeps();
    name_primary(3, turn.boot, RKV_LEASE_MS_MIN);
    for (int turns = 0; turns < 3; turns++) {
        take_turn();
        assert_false(rkv_authority_owns(&ownership.authority, text("key0")));
    }
    rkv_partition_unlock(blocked);
    await_serving(2);
    assert_true(rkv_authority_owns(&ownership.authority, text("key0")));
    assert_int_equal(cached_keys(), 0);
}

#define SERVER_TEST(test) cmocka_unit_test_setup_teardown(test, start_server, stop_server)

int main(void)
{
    const struct CMUnitTest tests[] = {
        SERVER_TEST(a_demoted_primary_takes_its_turns_while_its_cache_is_emptied),
        SERVER_TEST(the_next_term_takes_no_slot_until_the_cache_is_empty),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
