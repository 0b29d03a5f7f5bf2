/* What each command of `kvctl cluster` makes of the cluster config, and what it refuses. */
#include <jansson.h>
#include <stdlib.h>

#include "server/cluster/admin/status.h"
#include "tests/unit/cluster/scene.h"

static struct rkv_cluster_config *const config = &scene.config;
static struct rkv_replica_group *const first = &scene.config.groups[0];

static unsigned owned(uint32_t id)
{
    return rkv_slots_count(config->owners, id);
}

/* Returns how many slots have changed hands, each time counted. */
static unsigned finish_moves(void)
{
    unsigned moved = 0;
    while (config->move.phase != RKV_MOVE_NONE) {
        for (unsigned slot = 0; slot < RKV_SLOTS; slot++)
            moved += config->move.phase == RKV_MOVE_COPYING && config->move.slots[slot];
        scene_end_move();
    }
    assert_memory_equal(config->owners, config->goals, sizeof config->goals);
    return moved;
}

static bool status_says(const char *flag)
{
    scene_order("status");
    char *text = rkv_status_report(&scene, &scene_plan, "");
    json_t *report = json_loads(text, 0, NULL);
    assert_true(json_is_boolean(json_object_get(report, flag)));
    bool said = json_is_true(json_object_get(report, flag));
    json_decref(report);
    free(text);
    return said;
}

static bool is_settled(void)
{
    return status_says("settled");
}

static void mistakes_in_the_words_are_named(void **state)
{
    (void)state;
    scene_begin("a:1");
    scene_refuse("", "is not create, status");
    scene_refuse("destroy", "\"destroy\" is not");
    scene_refuse("status a:1", "write `status`");
    scene_refuse("add", "`add ADDR...` or `add --to SHARD ADDR`");
    scene_refuse("add --to 1 a:1 b:1", "add --to SHARD ADDR");
    scene_refuse("add --to a:1 b:1", "a shard's number");
    scene_refuse("add --to", "needs a value");
    scene_refuse("add a:7477 A", "named twice");
    scene_refuse("add tcp://a:1", "not HOST:PORT");
    scene_refuse("create --replicas 5", "from 0 to 4");
    scene_refuse("create --lease-ms=199", "from 200 to 60000");
    scene_refuse("create --replicas 1 --replicas 1", "given twice");
    scene_refuse("create --fast", "no option --fast");
    scene_refuse("failover a:1 --force=no", "takes no value");
    scene_refuse("remove a:1 --shard 1", "write `remove ADDR [--replicas 0]` or");
    scene_refuse("rebalance --slots 1-2", "--slots A-B --to SHARD");
    scene_refuse("rebalance --slots 5-4 --to 1", "FIRST-LAST");
    scene_refuse("rebalance --slots 0-16384 --to 1", "FIRST-LAST");
    scene_refuse("rebalance", "no cluster yet");
}

static void create_takes_named_servers_in_order(void **state)
{
    (void)state;
    scene_begin("");
    scene_refuse("create", "no server");
    scene_begin("a:1 b:1 c:1 d:1 e:1");
    scene_start("s:1")->stranger = true;
    scene_refuse("create --replicas 1", "5 servers cannot be divided into shards of 2");
    scene_refuse("create a:1 x:1", "x:1 is not registered");
    scene_refuse("create a:1 s:1", "keys from outside");
    scene_order("create --lease-ms 700 --replicas 1 d:1 c:1 B:1 a:1");
    assert_int_equal(config->lease_ms, 700);
    assert_string_equal(first->replicas[0].address, "d:1");
    assert_string_equal(config->groups[1].replicas[0].address, "b:1");
    assert_non_null(rkv_cluster_in_sync(&scene, &first->replicas[0]));
    assert_int_equal(first->replicas[1].boot, 0);
    assert_true(config->owners[8191] == 1 && config->owners[8192] == 2);
    scene_refuse("create e:1", "exists already");
}

static void create_spreads_copies_and_primaries_over_hosts(void **state)
{
    (void)state;
    scene_begin("a:1 a:2 b:1 b:2 c:1 c:2");
    scene_order("create --replicas 1");
    unsigned primaries = 0;
    for (const struct rkv_replica_group *group = first; group < first + 3; group++) {
        assert_int_not_equal(group->replicas[0].address[0], group->replicas[1].address[0]);
        primaries |= 1U << (group->replicas[0].address[0] - 'a');
    }
    assert_int_equal(primaries, 7);
}

static void create_spreads_copies_over_zones(void **state)
{
    (void)state;
    scene_begin("a:1 b:1 c:1 d:1 e:1 f:1");
    for (unsigned i = 0; i < scene.count; i++)
        scene.presences[i].zone[0] = (char)('0' + i / 2);
    scene_order("create --replicas 2");
    for (const struct rkv_replica_group *group = first; group < first + 2; group++) {
        unsigned zones = 0;
        for (unsigned i = 0; i < group->count; i++)
            zones |= 1U << (group->replicas[i].address[0] - 'a') / 2;
        assert_int_equal(zones, 7);
    }
}

static void add_takes_only_running_spares(void **state)
{
    (void)state;
    scene_begin("a:1 b:1 c:1 d:1 e:1 f:1 g:1");
    scene_order("create a:1");
    scene_refuse("add a:1", "in shard 1 already");
    scene_refuse("add --to 2 b:1", "no shard 2");
    scene_refuse("add b:1 c:1 d:1 e:1 f:1 g:1", "at most 5");
    scene_order("add b:1 c:1");
    assert_int_equal(owned(2), 0);
    scene_order("remove --shard 2");
    assert_int_equal(config->count, 1);
    scene_order("add b:1");
    assert_int_equal(config->groups[1].id, 3);
    scene_order("add --to 1 c:1");
    assert_true(first->count == 2 && first->replicas[1].boot == 0);
}

static void a_primary_hands_over_before_it_is_removed(void **state)
{
    (void)state;
    scene_begin("a:1 b:1 c:1 d:1");
    scene_order("create --replicas 3");
    scene_refuse("remove x:1", "in no shard");
    scene_refuse("remove a:1", "no running replica is in sync");
    scene_sync();
    scene_kill("b:1");
    scene_order("remove a:1");
    assert_true(scene_plan.again && first->count == 4 && first->successor == 2);
    scene_order("remove a:1");
    assert_true(scene_plan.again && !scene_plan.changes);
    first->primary = 2;
    first->successor = 3;
    scene_order("remove a:1");
    assert_false(scene_plan.again);
    assert_string_equal(first->replicas[first->primary].address, "c:1");
    assert_string_equal(first->replicas[first->successor].address, "d:1");
    scene_refuse("remove d:1", "one copy in sync");
    scene_order("remove d:1 --replicas 0");
    assert_int_equal(first->successor, -1);
    scene_order("remove b:1 --replicas 0");
    scene_refuse("remove c:1", "remove --shard 1");
}

static void the_last_good_copy_is_never_removed(void **state)
{
    (void)state;
    scene_begin("a:1 b:1");
    scene_order("create --replicas 1");
    scene_sync();
    scene_start("a:1");
    scene_refuse("remove b:1", "last copy");
    scene_kill("b:1");
    scene_refuse("remove b:1", "last copy");
}

static void failover_needs_the_very_run_that_is_in_sync(void **state)
{
    (void)state;
    scene_begin("a:1 b:1");
    scene_order("create --replicas 1");
    scene_refuse("failover b:1", "wait until it has caught up");
    scene_sync();
    scene_order("failover b:1");
    assert_true(first->successor == 1 && first->primary == 0 && first->term == 1);
    scene_order("failover a:1");
    assert_int_equal(first->successor, -1);
    scene_kill("b:1");
    scene_refuse("failover b:1", "not running");
    scene_start("b:1");
    scene_refuse("failover b:1", "not in sync");
}

static void force_is_only_for_a_shard_with_no_good_copy(void **state)
{
    (void)state;
    scene_begin("a:1 b:1 c:1");
    scene_order("create --replicas 2");
    scene_sync();
    scene_start("c:1");
    scene_refuse("failover c:1 --force", "a:1 is running and in sync");
    scene_kill("a:1");
    scene_refuse("failover c:1 --force", "b:1 is running and in sync");
    scene_kill("b:1");
    scene_refuse("failover c:1", "--force");
    scene_refuse("failover b:1 --force", "not registered");
    scene_start("c:1")->whole = false;
    scene_refuse("failover c:1 --force", "half-made");
    uint64_t boot = scene_start("c:1")->boot;
    scene_order("failover c:1 --force");
    assert_true(first->primary == 2 && first->term == 2 && config->epoch == 2);
    assert_true(!first->replicas[0].boot && !first->replicas[1].boot &&
                first->replicas[2].boot == boot);
}

static void growing_moves_only_the_new_shards_share(void **state)
{
    (void)state;
    scene_begin("a:1");
    scene_order("create");
    for (unsigned count = 2; count <= 12; count++) {
        char command[32];
        rkv_format(command, sizeof command, "add a:%u", count);
        scene_start(command + strlen("add "));
        scene_order(command);
        scene_order("rebalance");
        assert_int_equal(finish_moves(), RKV_SLOTS / count);
        for (uint32_t id = 1; id <= count; id++)
            assert_in_range(owned(id), RKV_SLOTS / count, RKV_SLOTS / count + 1);
        scene_order("rebalance");
        assert_false(scene_plan.changes);
    }
}

static void a_removed_shard_fills_the_smallest(void **state)
{
    (void)state;
    scene_begin("a:1 b:1 c:1 d:1");
    scene_order("create --replicas 0");
    scene_order("rebalance --slots 4096-6143 --to 1");
    assert_int_equal(finish_moves(), 2048);
    scene_order("remove --shard 4");
    scene_refuse("rebalance --slots 0 --to 4", "being removed");
    assert_int_equal(finish_moves(), 4096);
    assert_true(config->count == 3 && owned(1) == 6144 && owned(2) == 5120 && owned(3) == 5120);
    scene_order("remove --shard 3");
    scene_order("remove --shard 2");
    scene_refuse("remove --shard 1", "is the last");
    finish_moves();
    assert_true(config->count == 1 && owned(1) == RKV_SLOTS);
}

static void cancel_undoes_a_copy_but_not_a_handover(void **state)
{
    (void)state;
    scene_begin("a:1 b:1");
    scene_order("create --replicas 0");
    scene_order("remove --shard 2");
    scene_order("rebalance --cancel");
    assert_int_equal(config->move.phase, RKV_MOVE_UNDOING);
    assert_int_equal(finish_moves(), 0);
    assert_false(config->groups[1].leaving);

    scene_order("remove --shard 2");
    memcpy(config->owners, config->goals, sizeof config->goals);
    config->move.phase = RKV_MOVE_CLEANING;
    scene_order("rebalance --cancel");
    assert_true(config->move.phase == RKV_MOVE_CLEANING && config->count == 2);
    finish_moves();
    assert_int_equal(config->count, 1);
}

static void slots_are_not_sent_to_a_dead_shard(void **state)
{
    (void)state;
    scene_begin("a:1 b:1 c:1");
    scene_order("create --replicas 0");
    scene_kill("c:1");
    scene_refuse("rebalance --slots 0 --to 3", "shard 3: none of its servers");
    scene_refuse("remove --shard 3", "shard 3: none of its servers");
    scene_order("rebalance --slots 0 --to 2");
    assert_int_equal(finish_moves(), 1);
}

static void settled_means_that_nothing_is_left_to_do(void **state)
{
    (void)state;
    scene_begin("a:1 b:1 c:1");
    assert_false(is_settled());
    scene_order("create --replicas 1 a:1 b:1");
    assert_false(is_settled());
    scene_kill("b:1");
    assert_true(is_settled());
    struct rkv_presence *replica = scene_start("b:1");
    scene_sync();
    rkv_format(replica->state, sizeof replica->state, "catching-up");
    assert_false(is_settled());
    rkv_format(replica->state, sizeof replica->state, "following");
    assert_true(is_settled());
    scene_order("failover b:1");
    assert_false(is_settled());
    scene_order("failover a:1");
    scene_order("add c:1");
    scene_order("rebalance --replicas 0");
    assert_false(is_settled());
    finish_moves();
    assert_true(is_settled());
    struct rkv_presence *again = scene_start("a:1");
    assert_false(is_settled());
    scene_sync();
    rkv_format(again->state, sizeof again->state, "taking-over");
    assert_false(is_settled());
}

static void a_plain_create_makes_replicas(void **state)
{
    (void)state;
    static const struct {
        const char *servers;
        unsigned shards, in_last;
    } cases[] = {{"a:1", 1, 1},
                 {"a:1 b:1", 1, 2},
                 {"a:1 b:1 c:1", 1, 3},
                 {"a:1 b:1 c:1 d:1", 2, 2},
                 {"a:1 b:1 c:1 d:1 e:1 f:1 g:1", 3, 3}};
    for (size_t i = 0; i < RKV_COUNT(cases); i++) {
        scene_begin(cases[i].servers);
        scene_order("create");
        assert_int_equal(config->count, cases[i].shards);
        for (unsigned shard = 0; shard < config->count; shard++)
            assert_int_equal(config->groups[shard].count,
                             shard + 1 < config->count ? 2 : cases[i].in_last);
        assert_int_equal(rkv_group_copies_required(first, 0), i ? 2 : 1);
    }
}

static void slots_lose_copies_only_when_the_operator_says_so(void **state)
{
    (void)state;
    scene_begin("a:1 b:1 c:1 d:1 e:1 f:1");
    scene_order("create --replicas 2 a:1 b:1 c:1");
    scene_order("add d:1");
    assert_non_null(strstr(scene_plan.message, "needs 2 replicas"));
    scene_refuse("rebalance", "shard 2, which has 0");
    scene_refuse("rebalance --slots 0 --to 2", "--replicas 0");
    scene_refuse("remove --shard 1", "--replicas 0");
    scene_refuse("rebalance --replicas 1", "--replicas 0");
    scene_order("add --to 2 e:1");
    scene_refuse("rebalance", "--replicas 1");
    scene_order("rebalance --slots 0 --to 2 --replicas 1");
    assert_int_equal(finish_moves(), 1);
    scene_order("rebalance");
    finish_moves();

    scene_order("add f:1");
    scene_order("rebalance --slots 1-2 --to 3 --replicas 0");
    assert_int_equal(finish_moves(), 2);
    scene_refuse("rebalance", "shard 3, which has 0");
    scene_order("remove --shard 3");
}

static void the_last_replica_goes_only_when_the_operator_says_so(void **state)
{
    (void)state;
    scene_begin("a:1 b:1 c:1");
    scene_order("create a:1 b:1");
    scene_sync();
    scene_refuse("remove a:1", "would have no replica");
    scene_refuse("remove b:1", "would have no replica");
    scene_refuse("remove b:1 --replicas 1", "fewer than 1 replica");
    scene_order("add --to 1 c:1");
    scene_refuse("remove b:1", "one copy in sync");
    scene_sync();
    scene_order("remove b:1");
    assert_int_equal(rkv_group_copies_required(first, 0), 2);
    scene_order("remove c:1 --replicas 0");
    assert_int_equal(rkv_group_copies_required(first, 0), 1);
}

static void a_first_replica_is_needed_once_it_has_been_in_sync(void **state)
{
    (void)state;
    scene_begin("a:1 b:1");
    scene_order("create a:1");
    scene_order("add --to 1 b:1");
    assert_int_equal(rkv_group_copies_required(first, 0), 1);
    scene_order("remove b:1");
    assert_false(first->seeding);
    scene_order("add --to 1 b:1");
    scene_sync();
    scene_order("failover b:1");
    first->replicas[1].boot = 0;
    assert_int_equal(rkv_group_copies_required(first, 0), 2);
    assert_int_equal(rkv_group_copies_required(first, 1), 1);
}

static void healthy_means_that_every_server_is_in_sync(void **state)
{
    (void)state;
    scene_begin("a:1 b:1 c:1");
    scene_order("create");
    scene_sync();
    assert_true(status_says("healthy"));
    scene_kill("c:1");
    assert_true(is_settled() && !status_says("healthy"));
    scene_order("remove c:1");
    assert_true(status_says("healthy"));
    scene_start("a:1")->min_copies = 3;
    scene_sync();
    assert_true(is_settled() && !status_says("healthy"));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(mistakes_in_the_words_are_named),
        cmocka_unit_test(create_takes_named_servers_in_order),
        cmocka_unit_test(create_spreads_copies_and_primaries_over_hosts),
        cmocka_unit_test(create_spreads_copies_over_zones),
        cmocka_unit_test(add_takes_only_running_spares),
        cmocka_unit_test(a_primary_hands_over_before_it_is_removed),
        cmocka_unit_test(the_last_good_copy_is_never_removed),
        cmocka_unit_test(failover_needs_the_very_run_that_is_in_sync),
        cmocka_unit_test(force_is_only_for_a_shard_with_no_good_copy),
        cmocka_unit_test(growing_moves_only_the_new_shards_share),
        cmocka_unit_test(a_removed_shard_fills_the_smallest),
        cmocka_unit_test(cancel_undoes_a_copy_but_not_a_handover),
        cmocka_unit_test(slots_are_not_sent_to_a_dead_shard),
        cmocka_unit_test(settled_means_that_nothing_is_left_to_do),
        cmocka_unit_test(a_plain_create_makes_replicas),
        cmocka_unit_test(slots_lose_copies_only_when_the_operator_says_so),
        cmocka_unit_test(the_last_replica_goes_only_when_the_operator_says_so),
        cmocka_unit_test(a_first_replica_is_needed_once_it_has_been_in_sync),
        cmocka_unit_test(healthy_means_that_every_server_is_in_sync),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
