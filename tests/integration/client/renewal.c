/* Which reads are due for a new TTL, with no server. */
#include "tests/integration/client/fixture.h"

#define TTL_MS 6400
#define KEYS_MAX 48
#define ABSENT UINT64_MAX

/* Replaces each key's time left by what its renewal gives. Returns how many there were. */
static size_t renew(uint64_t *left_ms, size_t count, uint32_t flags)
{
    struct rkv_op reads[KEYS_MAX], renewals[KEYS_MAX];
    for (size_t i = 0; i < count; i++) {
        reads[i] = OP(EXISTS, text("k"));
        reads[i].result = left_ms[i] == ABSENT
                              ? (struct rkv_result){.status = RKV_NOT_FOUND}
                              : (struct rkv_result){.version = i + 1, .ttl_ms = left_ms[i]};
    }
    size_t planned;
    EXPECT(RKV_OK, rkv_plan_renewals(reads, count, TTL_MS, flags, renewals, &planned));
    for (size_t i = 0; i < planned; i++) {
        assert_int_equal(renewals[i].kind, RKV_OP_EXPIRE);
        assert_int_equal(renewals[i].flags, RKV_IF_VERSION);
        assert_true(renewals[i].ttl_ms > left_ms[renewals[i].version - 1]);
        assert_true(!flags || i == 0 || renewals[i].version < renewals[i - 1].version);
        left_ms[renewals[i].version - 1] = renewals[i].ttl_ms;
    }
    return planned;
}

TEST(only_hits_with_under_half_left_are_due)
{
    uint64_t left_ms[] = {3200, 3199, 0, ABSENT, 1, 99999};
    const uint64_t expected[] = {3200, TTL_MS, 0, ABSENT, TTL_MS, 99999};
    assert_int_equal(renew(left_ms, 6, 0), 2);
    assert_memory_equal(left_ms, expected, sizeof expected);
}

TEST(a_chain_takes_nearly_due_keys_along_and_never_passes_a_kept_one)
{
    uint64_t left_ms[] = {6100, 0, 5000, 3300, 100, 3300};
    const uint64_t expected[] = {6100, 0, 6075, 6075, 6075, 3300};
    assert_int_equal(renew(left_ms, 6, RKV_RENEW_CHAIN), 3);
    assert_memory_equal(left_ms, expected, sizeof expected);
    assert_int_equal(renew(left_ms, 6, RKV_RENEW_CHAIN), 0);

    uint64_t fresh_head_ms[] = {5000, 100};
    assert_int_equal(renew(fresh_head_ms, 2, RKV_RENEW_CHAIN), 1);
    assert_int_equal(fresh_head_ms[1], 4975);
}

/* As the back ends do it: a tail is stored with 2/5 of the TTL that renewals give. */
TEST(a_growing_chain_expires_from_its_tail_at_any_pace)
{
    const uint64_t stored_ms = TTL_MS * 2 / 5;
    for (uint64_t gap_ms = 1; gap_ms < stored_ms; gap_ms += 7) {
        uint64_t left_ms[KEYS_MAX];
        size_t writes = 0;
        for (size_t count = 0; count < KEYS_MAX; count++) {
            writes += renew(left_ms, count, RKV_RENEW_CHAIN);
            left_ms[count] = stored_ms;
            for (size_t i = 0; i <= count; i++)
                assert_true(left_ms[i] >= stored_ms && (i == 0 || left_ms[i] <= left_ms[i - 1]));
            for (size_t i = 0; i <= count; i++)
                left_ms[i] -= gap_ms;
        }
        /* One for each key's first use, and one for each eighth of the TTL at the very most. */
        assert_true(writes <= KEYS_MAX * (2 + KEYS_MAX * gap_ms / (TTL_MS / 8)));
    }
}

TEST(bad_arguments_are_refused)
{
    struct rkv_op read = OP(GET, text("k")), renewal;
    size_t count;
    EXPECT(RKV_OK, rkv_plan_renewals(NULL, 0, 1, 0, NULL, &count));
    EXPECT_ERROR(RKV_INVALID, "NULL", rkv_plan_renewals(&read, 1, 1, 0, NULL, &count));
    EXPECT_ERROR(RKV_INVALID, "TTL", rkv_plan_renewals(&read, 1, 0, 0, &renewal, &count));
    EXPECT_ERROR(RKV_INVALID, "flags", rkv_plan_renewals(&read, 1, 1, 2, &renewal, &count));
    read.size = 0;
    EXPECT_ERROR(RKV_INVALID, "RKV_OP_INIT", rkv_plan_renewals(&read, 1, 1, 0, &renewal, &count));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(only_hits_with_under_half_left_are_due),
        cmocka_unit_test(a_chain_takes_nearly_due_keys_along_and_never_passes_a_kept_one),
        cmocka_unit_test(a_growing_chain_expires_from_its_tail_at_any_pace),
        cmocka_unit_test(bad_arguments_are_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
