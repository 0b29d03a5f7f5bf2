/* What common/link/link.h promises, whatever carries the frames. */
#include <sched.h>
#include <stdlib.h>

#include "common/base/clock.h"
#include "common/base/util.h"
#include "tests/unit/link/pair.h"

#define HEADER_BYTES ((uint32_t)sizeof(struct rkv_frame_header))

static struct rkv_link *links[2];
static uint32_t appended[2], taken[2];
static uint64_t deadline_ns;
static struct rkv_error error;

static int open_pair(void **state)
{
    (void)state;
    rkv_pair_open(links);
    appended[0] = appended[1] = taken[0] = taken[1] = 0;
    deadline_ns = rkv_now_ns() + 120 * RKV_NS_PER_S;
    return 0;
}

static int close_pair(void **state)
{
    (void)state;
    rkv_pair_close(0);
    rkv_pair_close(1);
    return 0;
}

static void wake(int end)
{
    assert_true(rkv_now_ns() < deadline_ns);
    rkv_pair_wake(end);
    sched_yield();
}

static void turn(int end)
{
    wake(end);
    if (links[end]->ops->flush(links[end], &error) != RKV_OK)
        fail_msg("flush: %s", error.text);
}

static uint8_t pattern(uint32_t id, size_t offset)
{
    return (uint8_t)(id * 31 + offset + (offset >> 8));
}

static uint8_t *append(int end, uint32_t bytes)
{
    uint8_t *frame = links[end]->ops->append(links[end], bytes);
    if (!frame)
        return NULL;
    struct rkv_frame_header header = {.id = appended[end]++, .size = bytes};
    uint8_t *data = rkv_frame_begin(frame, header, (struct rkv_bytes){0}, bytes - HEADER_BYTES);
    for (size_t i = 0; i < bytes - HEADER_BYTES; i++)
        data[i] = pattern(header.id, i);
    return frame;
}

static enum rkv_status peek(int end, struct rkv_frame *frame)
{
    return links[end]->ops->peek(links[end], frame, &error);
}

static void check(int end, const struct rkv_frame *frame)
{
    assert_int_equal(frame->header.id, taken[end]);
    assert_int_equal(frame->header.size, HEADER_BYTES + frame->data.size);
    const uint8_t *data = frame->data.data;
    for (size_t i = 0; i < frame->data.size; i++)
        if (data[i] != pattern(taken[end], i))
            fail_msg("byte %zu of frame %u is wrong", i, taken[end]);
}

static enum rkv_status take(int end)
{
    struct rkv_frame frame;
    enum rkv_status status = peek(end, &frame);
    if (status == RKV_OK) {
        check(end, &frame);
        links[end]->ops->consume(links[end]);
        taken[end]++;
    }
    return status;
}

static void deliver_all(void)
{
    while (taken[0] < appended[1] || taken[1] < appended[0]) {
        for (int end = 0; end < 2; end++) {
            enum rkv_status status;
            while ((status = take(end)) == RKV_OK)
                continue;
            assert_int_equal(status, RKV_NOT_FOUND);
            turn(end);
        }
    }
}

/* Appends until there is no room while the link waits for its peer. */
static void fill(int end, uint32_t bytes)
{
    do
        turn(end);
    while (append(end, bytes) || !links[end]->ops->backlogged(links[end]));
}

static enum rkv_status take_until_failure(int end)
{
    enum rkv_status status;
    while ((status = take(end)) == RKV_OK || status == RKV_NOT_FOUND)
        wake(end);
    return status;
}

static void a_new_link_is_empty_and_carries_the_least_frame(void **state)
{
    (void)state;
    for (int end = 0; end < 2; end++) {
        turn(end);
        assert_int_equal(take(end), RKV_NOT_FOUND);
        assert_false(links[end]->ops->backlogged(links[end]));
        assert_true(links[end]->frame_bytes_max >= RKV_FRAME_BYTES_MIN);
    }
    assert_int_equal(links[0]->frame_bytes_max, links[1]->frame_bytes_max);
}

static void frames_of_every_edge_size_arrive_whole(void **state)
{
    (void)state;
    uint32_t longest = links[0]->frame_bytes_max;
    const uint32_t sizes[] = {HEADER_BYTES, 49,   56,   57,   248,         249,    1016,
                              1017,         4088, 4089, 4096, longest - 1, longest};
    for (size_t i = 0; i < RKV_COUNT(sizes); i++) {
        for (int end = 0; end < 2; end++) {
            while (!append(end, sizes[i]))
                turn(end);
            deliver_all();
        }
    }
    assert_int_equal(taken[0], RKV_COUNT(sizes));
}

static void a_frame_stays_until_it_is_consumed(void **state)
{
    (void)state;
    struct rkv_frame frame;
    assert_non_null(append(0, 1000));
    while (peek(1, &frame) == RKV_NOT_FOUND) {
        turn(0);
        turn(1);
    }
    fill(0, 3000);
    assert_non_null(append(1, 500));
    turn(1);
    check(1, &frame);
    assert_int_equal(peek(1, &frame), RKV_OK);
    check(1, &frame);
    deliver_all();
}

static void a_reader_that_stops_holds_back_its_peer(void **state)
{
    (void)state;
    for (int i = 0; i < 200; i++) {
        fill(0, RKV_FRAME_BYTES_MIN);
        turn(1);
    }
    assert_true(appended[0] * (uint64_t)RKV_FRAME_BYTES_MIN < 4 * RKV_MIB);
    deliver_all();
    assert_false(links[0]->ops->backlogged(links[0]));
}

static void both_ends_full_is_no_deadlock(void **state)
{
    (void)state;
    for (uint32_t bytes = 100; bytes <= links[0]->frame_bytes_max; bytes *= 12) {
        fill(0, bytes);
        fill(1, bytes);
        deliver_all();
    }
}

static void frames_survive_any_order_of_calls(void **state)
{
    (void)state;
    const char *seed = getenv("RKV_SEED");
    unsigned random = seed ? (unsigned)strtoul(seed, NULL, 10) : 1;
    print_message("RKV_SEED=%u\n", random);
    assert_non_null(append(0, HEADER_BYTES));
    deliver_all();
    while (taken[0] + taken[1] < 3000) {
        int end = rand_r(&random) % 2;
        int action = rand_r(&random) % 4;
        for (int times = 1 + rand_r(&random) % 20; times > 0; times--) {
            uint32_t range = rand_r(&random) % 8 ? 400 : links[0]->frame_bytes_max - HEADER_BYTES;
            if (action <= 1)
                append(end, HEADER_BYTES + (uint32_t)rand_r(&random) % (range + 1));
            else
                assert_in_range(take(end), RKV_OK, RKV_NOT_FOUND);
            if (action % 2 == 1)
                turn(end);
        }
    }
    deliver_all();
}

static void frames_that_arrived_come_before_the_failure(void **state)
{
    (void)state;
    struct rkv_frame frame;
    for (int i = 0; i < 5; i++)
        assert_non_null(append(0, 100));
    while (peek(1, &frame) == RKV_NOT_FOUND) {
        turn(0);
        turn(1);
    }
    rkv_pair_close(0);
    assert_int_equal(take_until_failure(1), RKV_UNAVAILABLE);
    assert_int_equal(taken[1], 5);
    assert_int_equal(take(1), RKV_UNAVAILABLE);
    append(1, 100);
    assert_int_equal(links[1]->ops->flush(links[1], &error), RKV_UNAVAILABLE);
}

static void a_malformed_frame_fails_the_link_for_good(void **state)
{
    const struct rkv_frame_header lies[] = {
        {.bytes = 0}, {.bytes = 47}, {.bytes = UINT32_MAX}, {.bytes = 100, .key_bytes = 53}};
    for (size_t i = 0; i < RKV_COUNT(lies); i++) {
        close_pair(state);
        open_pair(state);
        assert_non_null(append(0, 100));
        uint8_t *frame = append(0, 100);
        RKV_ASSERT(frame);
        memcpy(frame, &lies[i], sizeof lies[i]);
        assert_non_null(append(0, 100));
        turn(0);
        assert_int_equal(take_until_failure(1), RKV_PROTOCOL);
        assert_int_equal(taken[1], 1);
        assert_int_equal(take(1), RKV_PROTOCOL);

        /* The peer can still be told why. */
        assert_non_null(append(1, 100));
        links[1]->ops->flush(links[1], NULL);
        while (take(0) != RKV_OK)
            wake(0);
    }
}

#define CASE(name) cmocka_unit_test_setup_teardown(name, open_pair, close_pair)

int main(void)
{
    const struct CMUnitTest tests[] = {
        CASE(a_new_link_is_empty_and_carries_the_least_frame),
        CASE(frames_of_every_edge_size_arrive_whole),
        CASE(a_frame_stays_until_it_is_consumed),
        CASE(a_reader_that_stops_holds_back_its_peer),
        CASE(both_ends_full_is_no_deadlock),
        CASE(frames_survive_any_order_of_calls),
        CASE(frames_that_arrived_come_before_the_failure),
        CASE(a_malformed_frame_fails_the_link_for_good),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
