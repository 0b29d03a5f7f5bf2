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

static void serve_some_keys(void)
{
    name_primary(1, turn.boot, RKV_LEASE_MS_MAX);
    await_serving(1);
    for (unsigned i = 0; i < KEYS; i++)
        assert_int_equal(put(key_of("key", i), 10, 0), RKV_OK);
}

static void depose(void)
{
    name_primary(2, turn.boot + 1, RKV_LEASE_MS_MAX);
    take_turn();
}

static enum rkv_status apply(struct rkv_change change)
{
    uint64_t end;
    struct rkv_error error;
    return rkv_engine_apply(engine, &change, 1, &end, &error);
}

static void a_demoted_primary_keeps_its_cache_and_serves_none_of_it(void **state)
{
    (void)state;
    serve_some_keys();
    depose();
    uint32_t epoch;
    assert_int_equal(rkv_ownership_grant_lease_ms(&ownership, &epoch), 0);
    assert_int_equal(epoch, 2);
    assert_int_equal(ask(RKV_REQUEST_GET, text("key0")), RKV_WRONG_SHARD);
    assert_int_equal(cached_keys(), KEYS);
}

/* Only `failover --force` deposes a primary whose readers still have leases. */
static void a_demoted_primary_copies_nothing_while_its_readers_have_leases(void **state)
{
    (void)state;
    serve_some_keys();
    uint32_t epoch;
    assert_true(rkv_ownership_grant_lease_ms(&ownership, &epoch) > 0);
    depose();
    while (apply((struct rkv_change){.kind = RKV_CHANGE_DELETE, .key = text("key0")}) == RKV_BUSY) {
        assert_true(is_cached(text("key0")));
        rkv_nap();
    }
    assert_true(rkv_now_ns() >= ownership.readers_ns);
    assert_false(is_cached(text("key0")));
}

static void a_write_that_was_abandoned_is_read_from_the_log_in_the_next_term(void **state)
{
    (void)state;
    serve_some_keys();
    struct call write, get;
    begin(&write, RKV_REQUEST_PUT, 0, text("key0"))->value = text("abandoned");
    assert_int_equal(rkv_request_step(&write.request), RKV_STEP_ORDERED);
    depose();
    assert_int_equal(write.request.status, RKV_OUTCOME_UNKNOWN);
    rkv_request_finish(&write.request);
    assert_int_equal(cached_keys(), KEYS - 1);

    name_primary(3, turn.boot, RKV_LEASE_MS_MIN);
    take_turn();
    await_serving(2);
    begin(&get, RKV_REQUEST_GET, 0, text("key0"))->wants_value = true;
    assert_int_equal(run(&get), RKV_OK);
    assert_true(rkv_bytes_equal(get.request.value, text("abandoned")));
    rkv_request_finish(&get.request);
}

static void the_next_term_serves_only_once_a_flush_has_left_the_cache(void **state)
{
    (void)state;
    serve_some_keys();
    depose();
    assert_int_equal(apply((struct rkv_change){.kind = RKV_CHANGE_FLUSH}), RKV_OK);
    name_primary(3, turn.boot, RKV_LEASE_MS_MIN);
    turn.group->released = true;
    take_turn();
    primary.term.era = 2;
    rkv_disk_raise_versions(turn.disk, primary.term.era << RKV_ERA_SHIFT);
    while (!primary.term.mark_end ||
           rkv_disk_positions(turn.disk).committed < primary.term.mark_end) {
        take_turn();
        rkv_engine_poll(engine, 0);
    }
    take_turn();
    assert_false(primary.term.serving);

    struct rkv_error error;
    assert_int_equal(rkv_engine_start_janitor(engine, &error), RKV_OK);
    await_serving(2);
    assert_int_equal(cached_keys(), 0);
    assert_int_equal(ask(RKV_REQUEST_GET, text("key0")), RKV_NOT_FOUND);
}

/* The disk would give the value from before. */
static void a_key_is_not_loaded_while_its_copied_change_is_uncommitted(void **state)
{
    (void)state;
    serve_some_keys();
    depose();
    assert_int_equal(apply((struct rkv_change){.kind = RKV_CHANGE_PUT,
                                               .key = text("key0"),
                                               .damaged = true,
                                               .keeps_version = true,
                                               .version = (uint64_t)2 << RKV_ERA_SHIFT}),
                     RKV_OK);
    struct call get;
    begin(&get, RKV_REQUEST_GET, 0, text("key0"))->warms = true;
    assert_int_equal(rkv_request_step(&get.request), RKV_STEP_BUSY);
    assert_int_equal(run(&get), RKV_CORRUPT);
    rkv_request_finish(&get.request);
}

#define SERVER_TEST(test) cmocka_unit_test_setup_teardown(test, start_server, stop_server)

int main(void)
{
    const struct CMUnitTest tests[] = {
        SERVER_TEST(a_demoted_primary_keeps_its_cache_and_serves_none_of_it),
        SERVER_TEST(a_demoted_primary_copies_nothing_while_its_readers_have_leases),
        SERVER_TEST(a_write_that_was_abandoned_is_read_from_the_log_in_the_next_term),
        SERVER_TEST(a_key_is_not_loaded_while_its_copied_change_is_uncommitted),
        SERVER_TEST(the_next_term_serves_only_once_a_flush_has_left_the_cache),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
