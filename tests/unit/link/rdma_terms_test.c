#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "common/link/rdma_terms.h"

#define BYTES(object) ((struct rkv_bytes){&(object), sizeof(object)})

static void a_newer_and_larger_offer_is_met_with_our_terms(void **state)
{
    (void)state;
    struct rkv_rdma_terms ours = rkv_rdma_offer();
    struct rkv_rdma_terms offer = {.magic = RKV_RDMA_MAGIC,
                                   .version = 9,
                                   .receives = UINT16_MAX,
                                   .message_bytes = UINT32_MAX,
                                   .serial = 1};
    struct rkv_rdma_terms answer;
    assert_int_equal(rkv_rdma_answer(BYTES(offer), &answer, NULL), RKV_OK);
    assert_memory_equal(&answer, &ours, sizeof ours);
}

static void an_offer_of_the_first_version_is_answered_in_that_version(void **state)
{
    (void)state;
    struct rkv_rdma_terms answer, offer = rkv_rdma_offer();
    offer.version = 1;
    assert_int_equal(rkv_rdma_answer(BYTES(offer), &answer, NULL), RKV_OK);
    assert_int_equal(answer.version, 1);
}

static void terms_out_of_bounds_are_refused(void **state)
{
    (void)state;
    struct rkv_rdma_terms wrong[7];
    struct rkv_rdma_terms terms = rkv_rdma_offer();
    for (int i = 0; i < 7; i++)
        wrong[i] = terms;
    wrong[0].magic++;
    wrong[1].version = 0;
    wrong[2].receives = 3;
    wrong[3].message_bytes = RKV_FRAME_BYTES_MIN;
    wrong[4].version++;
    wrong[5].receives++;
    wrong[6].message_bytes++;
    struct rkv_rdma_acceptance accepted, too_many = {.terms = terms, .other_count = RKV_RAILS_MAX};
    assert_int_equal(rkv_rdma_check_answer(BYTES(too_many), &accepted, NULL), RKV_PROTOCOL);
    for (int i = 0; i < 7; i++) {
        assert_int_equal(rkv_rdma_check_answer(BYTES(wrong[i]), &accepted, NULL), RKV_PROTOCOL);
        assert_int_equal(rkv_rdma_answer(BYTES(wrong[i]), &terms, NULL),
                         i < 4 ? RKV_PROTOCOL : RKV_OK);
    }
    assert_int_equal(rkv_rdma_answer((struct rkv_bytes){&wrong[6], 55}, &terms, NULL),
                     RKV_PROTOCOL);
    assert_int_equal(rkv_rdma_answer((struct rkv_bytes){NULL, 0}, &terms, NULL), RKV_PROTOCOL);
}

static void a_refusal_shows_its_reason_as_plain_text(void **state)
{
    (void)state;
    struct rkv_error error;
    struct rkv_rdma_refusal refusal = rkv_rdma_refuse(RKV_BUSY, "too many\033[2J");
    assert_int_equal(rkv_rdma_read_refusal(BYTES(refusal), &error), RKV_BUSY);
    assert_string_equal(error.text, "the server refused the connection: too many?[2J");

    refusal.status = RKV_OK;
    memset(refusal.detail, 'x', sizeof refusal.detail);
    assert_int_equal(rkv_rdma_read_refusal(BYTES(refusal), &error), RKV_UNAVAILABLE);
    refusal.kind++;
    assert_int_equal(rkv_rdma_read_refusal(BYTES(refusal), &error), RKV_DENIED);
    refusal.magic = 0;
    assert_int_equal(rkv_rdma_read_refusal(BYTES(refusal), &error), RKV_NOT_FOUND);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_newer_and_larger_offer_is_met_with_our_terms),
        cmocka_unit_test(an_offer_of_the_first_version_is_answered_in_that_version),
        cmocka_unit_test(terms_out_of_bounds_are_refused),
        cmocka_unit_test(a_refusal_shows_its_reason_as_plain_text),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
