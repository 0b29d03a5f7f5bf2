/* The slot rule, and the map's text. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "common/base/text.h"
#include "common/base/util.h"
#include "common/cluster/map.h"

#define TEST(name) static void name(__attribute__((unused)) void **state)

static struct rkv_map map, other;
static char text[2 * RKV_MAP_TEXT_BYTES];

static unsigned slot(const char *key)
{
    return rkv_slot_of((struct rkv_bytes){key, strlen(key)});
}

static const char *in_full(const char *given)
{
    static char full[RKV_MAP_TEXT_BYTES];
    struct rkv_error error;
    if (rkv_map_parse(given, &map, &error) != RKV_OK)
        fail_msg("%s: %s", given, error.text);
    rkv_map_format(&map, full, sizeof full);
    assert_int_equal(rkv_map_parse(full, &other, NULL), RKV_OK);
    assert_true(rkv_map_equal(&map, &other));
    return full;
}

static void expect_refusal(const char *given, const char *words)
{
    struct rkv_error error = {""};
    if (rkv_map_parse(given, &map, &error) != RKV_INVALID || !strstr(error.text, words))
        fail_msg("\"%.80s\" gives \"%s\", not \"%s\"", given, error.text, words);
}

TEST(keys_have_the_slots_that_redis_gives_them)
{
    assert_int_equal(slot("123456789"), 0x31c3);
    assert_int_equal(slot("foo"), 12182);
    assert_int_equal(slot("bar"), 5061);
    assert_int_equal(rkv_slot_of((struct rkv_bytes){0}), 0);
}

static unsigned slot_bit_by_bit(const uint8_t *bytes, size_t size)
{
    unsigned crc = 0;
    for (size_t i = 0; i < size; i++) {
        crc ^= (unsigned)bytes[i] << 8;
        for (int bit = 0; bit < 8; bit++)
            crc = (crc << 1 ^ (crc & 0x8000 ? 0x1021 : 0)) & 0xffff;
    }
    return crc % RKV_SLOTS;
}

TEST(any_byte_and_any_tag_count_at_any_place_of_any_key)
{
    uint8_t key[26];
    for (size_t size = 1; size <= sizeof key; size++) {
        for (size_t at = 0; at < size; at++) {
            memset(key, 'k', sizeof key);
            for (unsigned byte = 0; byte <= UINT8_MAX; byte++) {
                key[at] = (uint8_t)byte;
                assert_int_equal(rkv_slot_of((struct rkv_bytes){key, size}),
                                 slot_bit_by_bit(key, size));
            }
            key[at] = '{';
            key[size - 1] = '}';
            if (at + 2 < size)
                assert_int_equal(rkv_slot_of((struct rkv_bytes){key, size}),
                                 slot_bit_by_bit(key + at + 1, size - at - 2));
        }
    }
}

TEST(only_the_first_tag_counts_and_only_if_it_holds_something)
{
    assert_int_equal(slot("a{foo}b"), slot("foo"));
    assert_int_equal(slot("}{foo}{bar}"), slot("foo"));
    assert_int_equal(slot("a{{bar}}"), slot("{bar"));
    assert_int_equal(slot("foo{}{bar}"), 8363);
    assert_int_not_equal(slot("{foo"), slot("foo"));
    assert_int_equal(rkv_slot_of((struct rkv_bytes){"\0{foo}", 6}), slot("foo"));
}

TEST(shards_that_name_no_slots_share_them_evenly)
{
    assert_string_equal(in_full("a:1,b resp 6379 , [::1]:3,"),
                        "a:1 slots 0-5460, b:7477 resp 6379 slots 5461-10922, "
                        "[::1]:3 slots 10923-16383");
    assert_string_equal(map.shards[2].host, "::1");
    assert_string_equal(in_full("a:1"), "a:1 slots 0-16383");
}

TEST(the_order_of_shards_that_name_their_slots_does_not_matter)
{
    const char *full = "a:1 slots 0-9 11 101-200, b:2 resp 5 slots 10 201-16383, c:3 slots 12-100";
    assert_string_equal(in_full("c:3 slots 12-100, b:2 SLOTS 201-16383 10 resp 5,"
                                "a:1 slots 101-200 11 5-9 0-4"),
                        full);
    assert_string_equal(in_full(full), full);
    assert_int_equal(rkv_map_parse("a:1,b:2", &map, NULL), RKV_OK);
    assert_int_equal(rkv_map_parse("b:2,a:1", &other, NULL), RKV_OK);
    assert_false(rkv_map_equal(&map, &other));
}

TEST(replicas_stay_with_their_shard_and_have_their_own_ports)
{
    assert_string_equal(in_full("c:3 replica d:4 resp 40 slots 10-16383 REPLICA [::1]:5,"
                                "a:1 resp 10 slots 0-9 replica b:2"),
                        "a:1 resp 10 slots 0-9 replica b:2, "
                        "c:3 slots 10-16383 replica d:4 resp 40 replica [::1]:5");
    assert_true(rkv_map_has_replicas(&map));
    assert_int_equal(map.replicas[1].count, 2);
    other.replicas[1].servers[1].resp_port = 50;
    assert_false(rkv_map_equal(&map, &other));
    in_full("a:1,b:2");
    assert_false(rkv_map_has_replicas(&map));
}

TEST(the_largest_cluster_fits)
{
    size_t used = 0;
    for (int i = 0; i < RKV_SHARDS_MAX * RKV_COPIES_MAX; i++)
        used += rkv_format(text + used, sizeof text - used, "%s%0100d:65535 resp 65535",
                           i % RKV_COPIES_MAX ? " replica " : ",", i);
    assert_non_null(strstr(in_full(text), "0319:65535 resp 65535"));
}

TEST(each_mistake_is_named)
{
    static const char *const cases[][2] = {
        {" , ", "no shard is named"},
        {"a:1,A:1", "listed twice"},
        {"a:1 replica b:2, b:2", "listed twice"},
        {"a:1 replica a:1", "listed twice"},
        {"a:1 replica", "needs an address"},
        {"a:1 replica b:0", "not HOST:PORT"},
        {"a replica b replica c replica d replica e replica f", "more than 4 replicas"},
        {"a:0", "not HOST:PORT"},
        {"::1", "brackets"},
        {"[::1", "not HOST:PORT"},
        {"rkv://a:1", "not HOST:PORT"},
        {"a:1 b:2", "commas between shards"},
        {"a:1 resp", "needs a port"},
        {"a:1 slots", "needs a range"},
        {"a:1 slots 0-16384", "within 0-16383"},
        {"a:1 slots 9-3", "FIRST-LAST"},
        {"a:1 slots 0-9, b:2 slots 9-16383", "slot 9 is given twice: to a:1 and to b:2"},
        {"a:1 slots 0-9, b:2 slots 20-16383", "no shard has the slots 10-19"},
        {"a:1 slots 0-16383, b:2", "b:2 has no slots"},
    };
    for (size_t i = 0; i < RKV_COUNT(cases); i++)
        expect_refusal(cases[i][0], cases[i][1]);
}

TEST(the_limits_hold)
{
    size_t used = 0;
    for (int i = 1; i <= RKV_SHARDS_MAX; i++)
        used += rkv_format(text + used, sizeof text - used, "h:%d,", i);
    assert_non_null(strstr(in_full(text), "h:64 slots 16128-16383"));
    rkv_format(text + used, sizeof text - used, "h:65");
    expect_refusal(text, "more than 64");
    memset(text, ' ', sizeof text - 1);
    expect_refusal(text, "bytes long");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(keys_have_the_slots_that_redis_gives_them),
        cmocka_unit_test(any_byte_and_any_tag_count_at_any_place_of_any_key),
        cmocka_unit_test(only_the_first_tag_counts_and_only_if_it_holds_something),
        cmocka_unit_test(shards_that_name_no_slots_share_them_evenly),
        cmocka_unit_test(the_order_of_shards_that_name_their_slots_does_not_matter),
        cmocka_unit_test(replicas_stay_with_their_shard_and_have_their_own_ports),
        cmocka_unit_test(the_largest_cluster_fits),
        cmocka_unit_test(each_mistake_is_named),
        cmocka_unit_test(the_limits_hold),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
