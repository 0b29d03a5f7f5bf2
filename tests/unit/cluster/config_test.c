/* The cluster config's JSON, its map, and settling. */
#include <stdlib.h>

#include "common/format/wire.h"
#include "tests/unit/cluster/scene.h"

static struct rkv_cluster_config edited;
static struct rkv_membership membership;
static struct rkv_error error;

static const char sample[] =
    "{'format':1,'cluster':'77','epoch':3,'lease_ms':1500,'era':'9','last_id':2,'shards':["
    "{'id':1,'term':'4','seats':[{'address':'a:1','resp_port':5,'boot':'18446744073709551615'},"
    "{'address':'[::1]:2','resp_port':0,'boot':'0'}],'primary':0,'successor':1,'leaving':false,"
    "'slots':[[0,99],[200,16383]],'goal':[[0,9],[200,16383]]},"
    "{'id':2,'term':'1','seats':[{'address':'c:1','resp_port':0,'boot':'8'}],'primary':0,"
    "'successor':null,'leaving':true,'slots':[[100,199]],'goal':[[10,199]]}],"
    "'move':{'phase':'copying','from':1,'to':2,'attempt':'9','slots':[[10,99]]}}";

static const char sample_presence[] =
    "{'format':1,'address':'[::1]:2','resp_port':6,'boot':'18446744073709551615','stranger':false,"
    "'whole':true,'keys':'7','version':'68719476737','state':'copying','done':'3','total':'4',"
    "'trouble':'slow'}";

/* With one replacement, and real quotes. */
static struct rkv_bytes json_with(const char *json, const char *old, const char *new)
{
    static char text[2 * sizeof sample];
    const char *at = strstr(json, old);
    assert_non_null(at);
    size_t size =
        rkv_format(text, sizeof text, "%.*s%s%s", (int)(at - json), json, new, at + strlen(old));
    for (char *quote; (quote = strchr(text, '\''));)
        *quote = '"';
    return (struct rkv_bytes){text, size};
}

static struct rkv_bytes sample_with(const char *old, const char *new)
{
    return json_with(sample, old, new);
}

static void the_stored_form_is_read_and_written_exactly(void **state)
{
    (void)state;
    struct rkv_bytes text = sample_with("", "");
    assert_int_equal(rkv_cluster_config_parse(text, &edited, &error), RKV_OK);
    assert_true(edited.groups[0].replicas[0].boot == UINT64_MAX);
    assert_int_equal(edited.groups[1].successor, -1);
    assert_int_equal(rkv_slots_count(edited.goals, 2), 190);
    char *written = rkv_cluster_config_format(&edited);
    assert_string_equal(written, text.data);
    free(written);
    assert_int_equal(
        rkv_cluster_config_parse(sample_with("'era'", "'new':[],'era'"), &edited, &error), RKV_OK);
}

static void each_flaw_is_named(void **state)
{
    (void)state;
    static const char *const flaws[][3] = {
        {"{", "[", "not JSON"},
        {"'era'", "'epoch':3,'era'", "not JSON"},
        {"'format':1,", "", "format"},
        {"'cluster':'77'", "'cluster':'0'", "id or epoch"},
        {"'epoch':3", "'epoch':4294967296", "\"epoch\""},
        {"'epoch':3", "'epoch':-1", "\"epoch\""},
        {"'epoch':3", "'epoch':3.0", "\"epoch\""},
        {"1500", "199", "lease"},
        {"'last_id':2", "'last_id':1", "shard 2: its id"},
        {"'id':2", "'id':1", "used twice"},
        {"'term':'4'", "'term':'4x'", "\"term\""},
        {"'term':'4'", "'term':'0'", "no primary"},
        {"551615", "551616", "\"boot\""},
        {"'primary':0", "'primary':1", "no primary"},
        {"'primary':0", "'primary':2", "no primary"},
        {"'successor':1", "'successor':0", "successor"},
        {"'successor':1", "'successor':2", "successor"},
        {"'c:1'", "'A:1'", "listed twice"},
        {"'c:1'", "'c'", "HOST:PORT"},
        {"'c:1'", "'c:1 slots 5'", "HOST:PORT"},
        {"[{'address':'c:1','resp_port':0,'boot':'8'}]", "[]", "no members"},
        {"[{'address':'c:1'", "[1,2,3,4,5,{'address':'c:1'", "\"seats\""},
        {"'resp_port':5", "'resp_port':65536", "\"resp_port\""},
        {"'leaving':false", "'leaving':0", "\"leaving\""},
        {"[[100,199]]", "[[101,199]]", "slot 100 has no owner"},
        {"[[100,199]]", "[[99,199]]", "\"slots\""},
        {"[[100,199]]", "[[199,100]]", "\"slots\""},
        {"[200,16383]", "[200,16384]", "\"slots\""},
        {"[0,99]", "[-1,99]", "\"slots\""},
        {"[[10,199]]", "[[11,199]]", "slot 10 has no owner, or no goal"},
        {"'move'", "'moved'", "\"move\""},
        {"copying", "none", "\"phase\""},
        {"copying", "cleaning", "does not suit"},
        {"'to':2", "'to':3", "between two"},
        {"[[10,99]]", "[]", "no slots"},
    };
    for (size_t i = 0; i < RKV_COUNT(flaws); i++) {
        if (rkv_cluster_config_parse(sample_with(flaws[i][0], flaws[i][1]), &edited, &error) !=
            RKV_CORRUPT)
            fail_msg("%s was taken", flaws[i][1]);
        assert_says(&error, flaws[i][2]);
    }
    assert_int_equal(
        rkv_cluster_config_parse(sample_with("'format':1", "'format':2"), &edited, &error),
        RKV_UNSUPPORTED);
}

static void whatever_parses_gives_a_map_that_clients_take(void **state)
{
    (void)state;
    static struct rkv_map parsed;
    static char text[RKV_MAP_TEXT_BYTES];
    unsigned taken = 0;
    for (size_t at = 0; at < strlen(sample); at++) {
        assert_int_equal(rkv_cluster_config_parse((struct rkv_bytes){sample_with("", "").data, at},
                                                  &edited, NULL),
                         RKV_CORRUPT);
        for (const char *byte = "02 ,"; *byte; byte++) {
            struct rkv_bytes json = sample_with("", "");
            ((char *)json.data)[at] = *byte;
            if (rkv_cluster_config_parse(json, &edited, NULL) != RKV_OK)
                continue;
            rkv_cluster_map(&edited, "a:1", 1, &membership);
            rkv_map_format(&membership.map, text, sizeof text);
            assert_int_equal(rkv_map_parse(text, &parsed, NULL), RKV_OK);
            parsed.epoch = edited.epoch;
            assert_true(rkv_map_equal(&parsed, &membership.map));
            taken++;
        }
    }
    assert_true(taken > 20);
}

static void only_the_named_run_of_a_primary_has_a_shard(void **state)
{
    (void)state;
    char text[200];
    assert_int_equal(rkv_cluster_config_parse(sample_with("", ""), &edited, &error), RKV_OK);
    rkv_cluster_map(&edited, "c:1", 8, &membership);
    assert_int_equal(membership.self, 1);
    assert_int_equal(membership.map.epoch, 3);
    rkv_map_format(&membership.map, text, sizeof text);
    assert_string_equal(text, "a:1 resp 5 slots 0-99 200-16383 replica [::1]:2, c:1 slots 100-199");
    rkv_cluster_map(&edited, "c:1", 9, &membership);
    assert_int_equal(membership.self, RKV_NO_SHARD);
    rkv_cluster_map(&edited, "[::1]:2", 0, &membership);
    assert_int_equal(membership.self, RKV_NO_SHARD);
}

static void a_stored_presence_is_read_and_written_exactly(void **state)
{
    (void)state;
    struct rkv_presence read;
    struct rkv_bytes text = json_with(sample_presence, "", "");
    assert_int_equal(rkv_presence_parse(text, &read, &error), RKV_OK);
    assert_string_equal(read.address, "[::1]:2");
    assert_true(read.resp_port == 6 && read.boot == UINT64_MAX && !read.stranger && read.whole);
    assert_true(read.keys == 7 && read.version == 68719476737 && read.done == 3 && read.total == 4);
    assert_string_equal(read.state, "copying");
    assert_string_equal(read.trouble, "slow");
    char *written = rkv_presence_format(&read);
    assert_string_equal(written, text.data);
    free(written);
    text = json_with(sample_presence, "'keys'", "'new':[],'keys'");
    assert_int_equal(rkv_presence_parse(text, &read, &error), RKV_OK);
    text = json_with(sample_presence, "'format':1", "'format':2");
    assert_int_equal(rkv_presence_parse(text, &read, &error), RKV_UNSUPPORTED);
    text = json_with(sample_presence, "'slow'", "5");
    assert_int_equal(rkv_presence_parse(text, &read, &error), RKV_CORRUPT);
}

static void long_words_in_a_presence_are_cut_between_characters(void **state)
{
    (void)state;
    struct rkv_presence read;
    struct rkv_bytes text = json_with(sample_presence, "copying", "copying-from-a-distant-shard");
    assert_int_equal(rkv_presence_parse(text, &read, &error), RKV_OK);
    assert_string_equal(read.state, "copying-from-a-distant-");

    char trouble[301] = "";
    for (size_t at = 0; at < 300; at += 2)
        rkv_format(trouble + at, 3, "\xc3\xa9");
    text = json_with(sample_presence, "slow", trouble);
    assert_int_equal(rkv_presence_parse(text, &read, &error), RKV_OK);
    trouble[198] = '\0';
    assert_string_equal(read.trouble, trouble);
}

static void a_presence_survives_any_words_of_trouble(void **state)
{
    (void)state;
    struct rkv_presence read, said = {"a:1",
                                      6,
                                      UINT64_MAX,
                                      true,
                                      false,
                                      1,
                                      2,
                                      "copying",
                                      3,
                                      4,
                                      "caf\xc3\xa9 \"\x1b[2J cut \xc3",
                                      3,
                                      "rack-1"};
    char *text = rkv_presence_format(&said);
    assert_int_equal(rkv_presence_parse((struct rkv_bytes){text, strlen(text)}, &read, &error),
                     RKV_OK);
    assert_string_equal(read.trouble, "caf\xc3\xa9 \"?[2J cut ?");
    assert_true(read.boot == UINT64_MAX && read.resp_port == 6 && read.stranger && !read.whole);
    assert_true(read.keys == 1 && read.version == 2 && read.done == 3 && read.total == 4);
    assert_int_equal(read.min_copies, 3);
    assert_string_equal(read.zone, "rack-1");
    free(text);
    assert_int_equal(rkv_presence_parse((struct rkv_bytes){"{\"format\":1}", 12}, &read, &error),
                     RKV_CORRUPT);
    assert_says(&error, "\"address\"");
}

/* By how much the edit raises the epoch. */
static uint32_t settle(void)
{
    assert_int_equal(rkv_cluster_config_settle(&scene.config, &edited, &error), RKV_OK);
    uint32_t rise = edited.epoch - scene.config.epoch;
    scene.config = edited;
    return rise;
}

static void the_epoch_rises_only_for_what_clients_must_notice(void **state)
{
    (void)state;
    scene_begin("a:1 b:1 c:1 d:1");
    scene_order("create --replicas 1");
    assert_int_equal(scene.config.epoch, 1);
    edited = scene.config;
    edited.groups[0].replicas[1].boot = 5;
    edited.groups[0].successor = 1;
    edited.era++;
    edited.goals[0] = 2;
    assert_int_equal(settle(), 0);
    assert_int_equal(edited.move.phase, RKV_MOVE_COPYING);
    edited.owners[0] = 2;
    edited.move.phase = RKV_MOVE_CLEANING;
    assert_int_equal(settle(), 1);
    edited.move.phase = RKV_MOVE_NONE;
    assert_int_equal(settle(), 0);
    edited.groups[1].term++;
    assert_int_equal(settle(), 1);
    edited.groups[1].replicas[1].resp_port = 9;
    assert_int_equal(settle(), 1);
    edited.groups[1].count = 1;
    assert_int_equal(settle(), 1);
}

static void settling_refuses_what_could_not_be_read_or_sent(void **state)
{
    (void)state;
    scene_begin("a:1 b:1");
    scene_order("create --replicas 0");
    edited = scene.config;
    edited.groups[0].replicas[0].boot = 0;
    assert_int_equal(rkv_cluster_config_settle(&scene.config, &edited, &error), RKV_INVALID);
    edited = scene.config;
    for (unsigned slot = 0; slot < RKV_SLOTS; slot++)
        edited.goals[slot] = 1 + slot % 2;
    assert_int_equal(rkv_cluster_config_settle(&scene.config, &edited, &error), RKV_TOO_LARGE);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_stored_form_is_read_and_written_exactly),
        cmocka_unit_test(each_flaw_is_named),
        cmocka_unit_test(whatever_parses_gives_a_map_that_clients_take),
        cmocka_unit_test(only_the_named_run_of_a_primary_has_a_shard),
        cmocka_unit_test(a_stored_presence_is_read_and_written_exactly),
        cmocka_unit_test(long_words_in_a_presence_are_cut_between_characters),
        cmocka_unit_test(a_presence_survives_any_words_of_trouble),
        cmocka_unit_test(the_epoch_rises_only_for_what_clients_must_notice),
        cmocka_unit_test(settling_refuses_what_could_not_be_read_or_sent),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
