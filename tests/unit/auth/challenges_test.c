/* The challenges of RDMA connections, on a clock of the test's own. */
#include <setjmp.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdlib.h>

#include <cmocka.h>

#include "common/base/clock.h"
#include "server/auth/challenges.h"

#define HOST "192.0.2.1"
#define START_NS (1000 * RKV_NS_PER_S)

static struct rkv_challenges *challenges;
static struct rkv_challenge sent, recalled;
static uint64_t serial;

static int issue_one(void **state)
{
    (void)state;
    assert_int_equal(rkv_challenges_open(&challenges, NULL), RKV_OK);
    serial = rkv_challenges_issue(challenges, HOST, START_NS, &sent);
    return 0;
}

static int close_all(void **state)
{
    (void)state;
    free(challenges);
    return 0;
}

static bool recall(uint64_t claimed, const char *host, uint64_t later_s)
{
    return rkv_challenges_recall(challenges, claimed, host, START_NS + later_s * RKV_NS_PER_S,
                                 &recalled);
}

static void a_challenge_is_good_once(void **state)
{
    (void)state;
    assert_true(recall(serial, HOST, 0));
    assert_memory_equal(&recalled, &sent, sizeof sent);
    rkv_challenges_spend(challenges, serial);
    assert_false(recall(serial, HOST, 0));
    assert_false(recall(serial + 1, HOST, 0));
}

static void a_challenge_expires_and_cannot_be_redated(void **state)
{
    (void)state;
    assert_true(recall(serial, HOST, RKV_CHALLENGE_SECONDS));
    assert_false(recall(serial, HOST, RKV_CHALLENGE_SECONDS + 1));
    assert_true(recall(serial + ((uint64_t)60 << 32), HOST, 60));
    assert_memory_not_equal(&recalled, &sent, sizeof sent);
}

static void another_address_would_need_another_proof(void **state)
{
    (void)state;
    assert_true(recall(serial, "192.0.2.2", 0));
    assert_memory_not_equal(&recalled, &sent, sizeof sent);
}

static void many_others_neither_repeat_it_nor_push_it_out(void **state)
{
    (void)state;
    for (unsigned i = 0; i < 20000; i++) {
        uint64_t other = rkv_challenges_issue(challenges, HOST, START_NS, &recalled);
        assert_memory_not_equal(&recalled, &sent, sizeof sent);
        rkv_challenges_spend(challenges, other);
    }
    assert_true(recall(serial, HOST, 0));
    assert_memory_equal(&recalled, &sent, sizeof sent);
}

static void an_older_serial_is_not_revived_by_sharing_its_bit(void **state)
{
    (void)state;
    uint64_t older = (serial >> 32 << 32) | (uint32_t)(serial - RKV_CHALLENGES_OUT_MAX);
    assert_false(recall(older, HOST, 0));
}

#define CASE(name) cmocka_unit_test_setup_teardown(name, issue_one, close_all)

int main(void)
{
    const struct CMUnitTest tests[] = {
        CASE(a_challenge_is_good_once),
        CASE(a_challenge_expires_and_cannot_be_redated),
        CASE(another_address_would_need_another_proof),
        CASE(many_others_neither_repeat_it_nor_push_it_out),
        CASE(an_older_serial_is_not_revived_by_sharing_its_bit),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
