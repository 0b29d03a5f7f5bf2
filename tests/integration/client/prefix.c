/* Deleting by prefix, and renewing what was read. */
#include "tests/integration/client/fixture.h"

#define KEYS 700 /* more than two of the server's rounds */
#define HOUR_MS 3600000

static void fill(const char *prefix)
{
    static char names[KEYS][32];
    static struct rkv_op ops[KEYS];
    for (int i = 0; i < KEYS; i++) {
        assert_true(snprintf(names[i], sizeof names[i], "%s%d", prefix, i) > 0);
        ops[i] = OP(PUT, text(names[i]), .value = text("v"));
    }
    EXPECT(RKV_OK, rkv_run(rkv_client, ops, KEYS));
}

static int serve(void **state)
{
    (void)state;
    rkv_fixture_serve("--memory 16M");
    return 0;
}

TEST(a_deletion_is_begun_by_one_client_and_awaited_by_another)
{
    fill("a/");
    fill("b/");
    EXPECT_VALUE(text("a/7"), text("v"));
    struct rkv_deletion deletion = RKV_DELETION_INIT;
    deletion.prefix = text("a/");
    struct rkv_client *other = rkv_fixture_connect(0);
    EXPECT_ERROR(RKV_BUSY, "goes on", rkv_delete_prefix(other, &deletion, 0));
    rkv_close(other);
    EXPECT(RKV_OK, rkv_delete_prefix(rkv_client, &deletion, PATIENCE_MS));
    assert_int_equal(deletion.deleted, KEYS);
    EXPECT_MISS(text("a/7"));
    EXPECT_VALUE(text("b/7"), text("v"));
    assert_int_equal(rkv_fixture_server_count("keys"), KEYS);

    /* Once it has ended, it touches nothing more. */
    EXPECT(RKV_OK, rkv_put(rkv_client, text("a/7"), text("new")));
    EXPECT(RKV_OK, rkv_delete_prefix(rkv_client, &deletion, PATIENCE_MS));
    EXPECT_VALUE(text("a/7"), text("new"));
    deletion.prefix = text("b/");
    EXPECT_ERROR(RKV_INVALID, "another prefix", rkv_delete_prefix(rkv_client, &deletion, 0));
}

TEST(a_bad_deletion_is_refused)
{
    struct rkv_deletion deletion = RKV_DELETION_INIT;
    EXPECT_ERROR(RKV_INVALID, "empty", rkv_delete_prefix(rkv_client, &deletion, 0));
    deletion.prefix = (struct rkv_bytes){NULL, 1};
    EXPECT_ERROR(RKV_INVALID, "NULL", rkv_delete_prefix(rkv_client, &deletion, 0));
    deletion.prefix = (struct rkv_bytes){"a", RKV_KEY_BYTES_MAX + 1};
    EXPECT_ERROR(RKV_INVALID, "4097 bytes", rkv_delete_prefix(rkv_client, &deletion, 0));
    deletion.size = 8;
    EXPECT_ERROR(RKV_INVALID, "RKV_DELETION_INIT", rkv_delete_prefix(rkv_client, &deletion, 0));
    EXPECT(RKV_INVALID, rkv_delete_prefix(rkv_client, NULL, 0));
}

TEST(a_renewal_leaves_alone_what_was_written_since_the_read)
{
    run(OP(PUT, text("old"), .value = text("v"), .ttl_ms = HOUR_MS));
    run(OP(PUT, text("rewritten"), .value = text("v"), .ttl_ms = HOUR_MS));
    struct rkv_op reads[] = {OP(GET, text("old")), OP(EXISTS, text("rewritten"))}, renewals[2];
    size_t count;
    EXPECT(RKV_OK, rkv_run(rkv_client, reads, 2));
    EXPECT(RKV_OK, rkv_plan_renewals(reads, 2, 10ULL * HOUR_MS, 0, renewals, &count));
    assert_int_equal(count, 2);
    assert_true(same(reads[0].result.value, text("v")));
    EXPECT(RKV_OK, rkv_put(rkv_client, text("rewritten"), text("for ever")));
    EXPECT(RKV_OK, rkv_run(rkv_client, renewals, count));
    assert_int_equal(renewals[1].result.status, RKV_CONDITION_FAILED);
    assert_true(run(OP(EXISTS, text("old"))).ttl_ms > 9ULL * HOUR_MS);
    assert_int_equal(run(OP(EXISTS, text("rewritten"))).ttl_ms, 0);
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup(a_deletion_is_begun_by_one_client_and_awaited_by_another, serve),
        cmocka_unit_test_setup(a_bad_deletion_is_refused, serve),
        cmocka_unit_test_setup(a_renewal_leaves_alone_what_was_written_since_the_read, serve),
    };
    rkv_fixture_init(argc, argv);
    return cmocka_run_group_tests(tests, NULL, rkv_fixture_end);
}
