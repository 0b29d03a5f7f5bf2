/* The parts of the library that need no server. */
#include <math.h>

#include "client/connect/url.h"
#include "client/node/copy.h"
#include "client/reader/expiry.h"
#include "client/reader/tokens.h"
#include "common/base/util.h"
#include "tests/integration/client/fixture.h"

TEST(urls_are_taken_apart)
{
    const struct {
        const char *text, *place;
        enum rkv_scheme scheme;
        int port;
    } cases[] = {
        {"rkv://cache-1.example", "cache-1.example", RKV_SCHEME_BEST, RKV_DEFAULT_PORT},
        {"RDMA://192.0.2.1:65535/", "192.0.2.1", RKV_SCHEME_RDMA, 65535},
        {"tcp://[::1]", "::1", RKV_SCHEME_TCP, RKV_DEFAULT_PORT},
        {"tcp://[fe80::1%eth0]:1", "fe80::1%eth0", RKV_SCHEME_TCP, 1},
        {"local:///run/a,b:c", "/run/a,b:c", RKV_SCHEME_LOCAL, 0},
    };
    for (size_t i = 0; i < RKV_COUNT(cases); i++) {
        struct rkv_url url;
        EXPECT(RKV_OK, rkv_url_parse(cases[i].text, &url, NULL));
        assert_string_equal(url.place, cases[i].place);
        assert_int_equal(url.scheme, cases[i].scheme);
        assert_int_equal(url.port, cases[i].port);
    }
}

TEST(bad_urls_are_refused_with_the_fix)
{
    char long_path[200];
    char long_host[400];
    snprintf(long_path, sizeof long_path, "local:///%0107d", 0);
    snprintf(long_host, sizeof long_host, "tcp://%0256d", 0);
    const char *cases[][2] = {
        {"", "must begin with"},        {"host:7477", "must begin with"},
        {"tcp://", "host has 0"},       {"tcp://:1", "host has 0"},
        {"tcp://h:", "port"},           {"tcp://h:0", "port"},
        {"tcp://h:65536", "port"},      {"tcp://h:000000000001", "port"},
        {"tcp://h:1 ", "port"},         {"tcp://h:1/db", "only :PORT"},
        {"tcp://::1", "brackets"},      {"tcp://[::1", "closing bracket"},
        {"tcp://[::1]1", "only :PORT"}, {"tcp://user@h", "'@'"},
        {"local://run/s", "absolute"},  {long_path, "limit is 107"},
        {long_host, "256 bytes"},       {"rkv://a:1,b:2", "list of servers"},
    };
    for (size_t i = 0; i < RKV_COUNT(cases); i++) {
        struct rkv_url url;
        struct rkv_error error;
        EXPECT(strchr(cases[i][0], ',') ? RKV_UNSUPPORTED : RKV_INVALID,
               rkv_url_parse(cases[i][0], &url, &error));
        if (!strstr(error.text, cases[i][1]))
            fail_msg("%s", error.text);
    }
}

TEST(a_list_of_servers_shares_its_scheme)
{
    struct rkv_url_list list = {0};
    EXPECT(RKV_OK, rkv_url_list_parse("rdma://a:1, [::1]:2,c/", &list, NULL));
    assert_true(list.count == 3 && !list.alone && list.urls[2].port == RKV_DEFAULT_PORT);
    assert_string_equal(list.urls[1].text, "rdma://[::1]:2");
    free(list.urls);
    const char *alone[] = {"tcp://a:1/alone", "local:///a,b"};
    for (size_t i = 0; i < RKV_COUNT(alone); i++) {
        list = (struct rkv_url_list){0};
        EXPECT(RKV_OK, rkv_url_list_parse(alone[i], &list, NULL));
        assert_true(list.count == 1 && list.alone);
        free(list.urls);
    }
}

TEST(bad_lists_are_refused_with_the_fix)
{
    char many[80] = "rkv://";
    memset(many + strlen(many), ',', RKV_SHARDS_MAX);
    const char *cases[][2] = {
        {"rkv://a:1,", "host has 0"},      {"rkv://a:1,rkv://b:2", "scheme once"},
        {"rkv://a,b/alone", "one server"}, {"rkv://a:1/lone", "/alone"},
        {"a:1,b:2", "must begin with"},    {many, "limit is 64"},
    };
    for (size_t i = 0; i < RKV_COUNT(cases); i++) {
        struct rkv_url_list list = {0};
        struct rkv_error error;
        EXPECT(RKV_INVALID, rkv_url_list_parse(cases[i][0], &list, &error));
        free(list.urls);
        if (!strstr(error.text, cases[i][1]))
            fail_msg("%s", error.text);
    }
}

TEST(the_token_cache_comes_near_the_ideal_hit_ratio_and_follows_a_change)
{
    enum {
        KEYS = 100000,
        READS = 400000
    };
    static double sums[KEYS];
    double sum = 0;
    for (size_t i = 0; i < KEYS; i++)
        sums[i] = sum += pow((double)i + 1, -0.99);
    double ideal = sums[KEYS / 10 - 1] / sum;
    struct rkv_tokens *tokens = rkv_tokens_open(KEYS / 10);
    assert_non_null(tokens);
    for (uint64_t round = 0; round < 4; round++) {
        size_t hits = 0;
        for (uint64_t read = 0; read < READS; read++) {
            double pick = ldexp((double)rkv_checksum(&read, sizeof read, round), -64) * sum;
            uint64_t rank = 0;
            for (uint64_t step = 65536; step > 0; step /= 2)
                rank += rank + step < KEYS && sums[rank + step - 1] < pick ? step : 0;
            /* After two rounds, other keys are the popular ones. */
            uint64_t hash = rkv_checksum(&rank, sizeof rank, 10 + round / 2);
            struct rkv_entry token;
            if (rkv_tokens_find(tokens, hash, &token))
                hits += token.seal == rank;
            else
                rkv_tokens_keep(tokens, hash, (struct rkv_entry){rank, 1});
        }
        double ratio = (double)hits / READS;
        print_message("hit ratio %.3f, ideal %.3f\n", ratio, ideal);
        assert_true(ratio < ideal + 0.01 && (round % 2 == 0 || ratio > ideal - 0.04));
    }
    rkv_tokens_close(tokens);
}

TEST(a_value_near_its_expiry_is_in_doubt_the_more_the_older_the_bound)
{
    struct rkv_clock_bound bound = {5000, 70 * RKV_NS_PER_S};
    assert_int_equal(rkv_expiry_left_ms(bound, 5001, bound.asked_ns), 0);
    assert_int_equal(rkv_expiry_left_ms(bound, 5002, bound.asked_ns), 1);
    uint64_t later_ns = bound.asked_ns + 1000 * RKV_NS_PER_S;
    assert_int_equal(rkv_expiry_left_ms(bound, 1006500, later_ns), 0);
    assert_int_equal(rkv_expiry_left_ms(bound, 1008001, later_ns), 3000);

    rkv_clock_tighten(&bound, (struct rkv_clock_bound){1030000, later_ns}); /* answered late */
    assert_int_equal(bound.server_ms, 5000);
    rkv_clock_tighten(&bound, (struct rkv_clock_bound){1005000, later_ns});
    assert_int_equal(rkv_expiry_left_ms(bound, 1006500, later_ns), 1499);
}

TEST(the_mapped_copy_moves_just_its_bytes_at_every_length)
{
    uint8_t source[1400];
    uint8_t target[1400];
    for (size_t i = 0; i < sizeof source; i++)
        source[i] = (uint8_t)(1 + i % 251);
    for (size_t bytes = 0; bytes < 1300; bytes++) {
        memset(target, 0, sizeof target);
        rkv_copy_mapped(target + 3, source + bytes % 64, bytes);
        assert_true(memcmp(target + 3, source + bytes % 64, bytes) == 0);
        assert_true(target[2] == 0 && target[3 + bytes] == 0);
    }
}

TEST(the_summing_copy_moves_just_its_bytes_and_gives_their_checksum)
{
    static uint8_t source[RKV_CHUNK_BYTES + 64], target[RKV_CHUNK_BYTES + 4];
    for (size_t i = 0; i < sizeof source; i++)
        source[i] = (uint8_t)(1 + i % 251);
    /* Every length through four pieces, then the longest ones. */
    for (size_t bytes = 0; bytes <= RKV_CHUNK_BYTES; bytes++) {
        if (bytes == 4200)
            bytes = RKV_CHUNK_BYTES - 65;
        const uint8_t *from = source + bytes % 64;
        uint64_t seed = bytes % 3 * 0x9e3779b97f4a7c15;
        memset(target, 0, bytes + 4);
        assert_int_equal(rkv_checksum_copy(target + 3, from, bytes, seed),
                         rkv_checksum(from, bytes, seed));
        assert_true(memcmp(target + 3, from, bytes) == 0);
        assert_true(target[2] == 0 && target[3 + bytes] == 0);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(urls_are_taken_apart),
        cmocka_unit_test(bad_urls_are_refused_with_the_fix),
        cmocka_unit_test(a_list_of_servers_shares_its_scheme),
        cmocka_unit_test(bad_lists_are_refused_with_the_fix),
        cmocka_unit_test(the_token_cache_comes_near_the_ideal_hit_ratio_and_follows_a_change),
        cmocka_unit_test(a_value_near_its_expiry_is_in_doubt_the_more_the_older_the_bound),
        cmocka_unit_test(the_mapped_copy_moves_just_its_bytes_at_every_length),
        cmocka_unit_test(the_summing_copy_moves_just_its_bytes_and_gives_their_checksum),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
