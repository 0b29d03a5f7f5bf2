/* What is promised between an append and its ticket, with each of the two writers. */
#include <errno.h>
#include <sys/epoll.h>
#include <unistd.h>

#include "server/runtime/thread.h"
#include "server/storage/parts.h"
#include "tests/unit/storage/rig.h"

struct counted {
    struct rkv_ticket ticket;
    _Atomic int calls;
    enum rkv_status status;
};

static struct rkv_ticket_place count_call(struct rkv_ticket *ticket, enum rkv_status status,
                                          const char *cause)
{
    struct counted *counted = RKV_CONTAINER(ticket, struct counted, ticket);
    RKV_ASSERT((status == RKV_OK) == (*cause == '\0'));
    counted->status = status;
    counted->calls++;
    return (struct rkv_ticket_place){0};
}

static enum rkv_status append(struct rkv_rig *rig, uint64_t number, uint64_t bytes,
                              struct counted *counted)
{
    static char value[RKV_INLINE_BYTES_MAX + 1];
    struct rkv_path key = rkv_numbered(number);
    rkv_fill(value, bytes, number);
    *counted = (struct counted){.ticket.committed = count_call};
    struct rkv_change change = {RKV_CHANGE_PUT, rkv_text(key.text), .value = {value, bytes}};
    return rkv_disk_append(rig->disk, &change, &counted->ticket, &rig->error);
}

static enum rkv_status verify(struct rkv_rig *rig, uint64_t number, uint64_t bytes)
{
    return rkv_rig_verify(rig, rkv_numbered(number).text, bytes, number);
}

static void nothing_is_acknowledged_or_seen_before_its_sync(void **state)
{
    struct rkv_rig *rig = *state;
    for (uint64_t io_uring = 0; io_uring < 2; io_uring++) {
        rig->options.try_io_uring = io_uring;
        RKV_DO(rig, rkv_rig_open(rig));
        struct counted put;
        rkv_sim_hold(".log");
        RKV_DO(rig, append(rig, io_uring, 10, &put));
        RKV_AWAIT(rig, rkv_sim_is_holding());
        RKV_EXPECT(rig, verify(rig, io_uring, 10), RKV_NOT_FOUND);
        assert_int_equal(put.calls, 0);
        rkv_sim_hold(NULL);
        RKV_AWAIT(rig, put.calls == 1);
        RKV_DO(rig, verify(rig, io_uring, 10));
        RKV_DO(rig, rkv_rig_close(rig));
    }
}

static void one_sync_serves_a_group_and_a_bad_change_fails_alone(void **state)
{
    struct rkv_rig *rig = *state;
    RKV_DO(rig, rkv_rig_open(rig));
    static const char long_key[RKV_KEY_BYTES_MAX + 1];
    struct counted good[3];
    struct counted bad = {.ticket.committed = count_call};
    struct counted pointless = bad;
    RKV_DO(rig, append(rig, 0, 10, &good[0]));
    RKV_EXPECT(rig, append(rig, 9, RKV_INLINE_BYTES_MAX + 1, &bad), RKV_TOO_LARGE);
    const struct rkv_change refused[] = {
        {.kind = RKV_CHANGE_PUT},
        {.kind = RKV_CHANGE_DELETE, .key = {long_key, sizeof long_key}},
        {.kind = 0, .key = {"k", 1}},
        {.kind = RKV_CHANGE_APPEND, .key = {"k", 1}, .offset = RKV_INLINE_BYTES_MAX},
        {RKV_CHANGE_APPEND, {"k", 1}, {"v", 1}, .offset = RKV_VALUE_BYTES_MAX},
    };
    for (size_t i = 0; i < RKV_COUNT(refused); i++)
        RKV_EXPECT(rig, rkv_rig_append(rig, &refused[i], &bad.ticket), RKV_INVALID);
    RKV_DO(rig, append(rig, 1, 10, &good[1]));
    struct rkv_change expire = {RKV_CHANGE_EXPIRY, rkv_text("absent"),
                                .old_expiry_ms = rkv_test_ms};
    RKV_EXPECT(rig, rkv_rig_append(rig, &expire, &bad.ticket), RKV_NOT_FOUND);
    expire.old_expiry_ms = 0;
    RKV_DO(rig, rkv_rig_append(rig, &expire, &pointless.ticket));
    RKV_DO(rig, append(rig, 2, 10, &good[2]));
    RKV_AWAIT(rig, good[2].calls);
    assert_int_equal(rkv_rig_stat(rig, "log_syncs"), 1);
    assert_int_equal(bad.calls, 0);

    rkv_rig_crash(rig, RKV_POWER_CUT_KEEPING_NOTHING);
    RKV_DO(rig, rkv_rig_open(rig));
    assert_int_equal(rkv_disk_keys(rig->disk), 3);
    for (uint64_t i = 0; i < 3; i++) {
        assert_true(good[i].calls == 1 && good[i].status == RKV_OK);
        RKV_DO(rig, verify(rig, i, 10));
    }
}

static void expect_failed(struct rkv_rig *rig, const char *file)
{
    struct rkv_blob *blob;
    rkv_sim_fail(RKV_SIM_SYNC, NULL, 0); /* a second try would succeed, and mean nothing */
    RKV_EXPECT(rig, rkv_rig_put(rig, "later", 10, 0, 0), RKV_IO);
    rkv_expect_text(rig->error.text, file);
    RKV_EXPECT(rig, rkv_rig_delete(rig, "before"), RKV_IO);
    RKV_EXPECT(rig, rkv_rig_write_blob(rig, rkv_text("long"), RKV_MIB, 0, &blob), RKV_IO);
    RKV_EXPECT(rig, rkv_rig_checkpoint(rig), RKV_IO);
    assert_string_equal(rkv_rig_stat_text(rig, "disk_state").text, "failed");
    RKV_DO(rig, rkv_rig_verify(rig, "before", 10, 0));
    RKV_EXPECT(rig, rkv_rig_close(rig), RKV_IO);
    rkv_rig_crash(rig, RKV_POWER_CUT);
    RKV_DO(rig, rkv_rig_open(rig));
    RKV_DO(rig, rkv_rig_verify(rig, "before", 10, 0));
    RKV_DO(rig, rkv_rig_put(rig, "later", 10, 0, 0));
    RKV_DO(rig, rkv_rig_close(rig));
}

static void after_a_failed_log_sync_nothing_is_accepted_or_acknowledged(void **state)
{
    struct rkv_rig *rig = *state;
    for (uint64_t io_uring = 0; io_uring < 2; io_uring++) {
        rig->options.try_io_uring = io_uring;
        RKV_DO(rig, rkv_rig_open(rig));
        RKV_DO(rig, rkv_rig_put(rig, "before", 10, 0, 0));
        struct counted writing;
        struct counted queued;
        rkv_sim_hold(".log");
        RKV_DO(rig, append(rig, 10 + io_uring, 10, &writing));
        RKV_AWAIT(rig, rkv_sim_is_holding());
        RKV_DO(rig, append(rig, 2, 10, &queued));
        rkv_sim_fail(RKV_SIM_SYNC, ".log", EIO);
        rkv_sim_hold(NULL);
        RKV_AWAIT(rig, writing.calls && queued.calls);
        assert_int_equal(writing.status, RKV_OUTCOME_UNKNOWN);
        assert_int_equal(queued.status, RKV_OUTCOME_UNKNOWN);
        RKV_EXPECT(rig, verify(rig, 10 + io_uring, 10), RKV_NOT_FOUND);
        expect_failed(rig, ".log");
    }
}

static void so_too_after_a_failed_sync_of_lmdb_the_manifest_a_blob_or_an_async_log(void **state)
{
    struct rkv_rig *rig = *state;
    RKV_DO(rig, rkv_rig_open(rig));
    RKV_DO(rig, rkv_rig_put(rig, "before", 10, 0, 0));
    rkv_sim_fail(RKV_SIM_SYNC, ".mdb", EIO);
    RKV_EXPECT(rig, rkv_rig_checkpoint(rig), RKV_IO);
    expect_failed(rig, ".mdb");

    RKV_DO(rig, rkv_rig_open(rig));
    RKV_DO(rig, rkv_rig_put(rig, "before", 10, 0, 0));
    rkv_sim_fail(RKV_SIM_SYNC, "MANIFEST", EIO);
    RKV_EXPECT(rig, rkv_rig_checkpoint(rig), RKV_IO);
    expect_failed(rig, "MANIFEST");

    RKV_DO(rig, rkv_rig_open(rig));
    rkv_sim_fail(RKV_SIM_SYNC, ".val", EIO);
    RKV_EXPECT(rig, rkv_rig_put(rig, "long", RKV_MIB, 0, 0), RKV_IO);
    expect_failed(rig, ".val");

    rig->options.sync = false;
    RKV_DO(rig, rkv_rig_open(rig));
    rkv_sim_hold(".log");
    RKV_DO(rig, rkv_rig_put(rig, "doomed", 10, 0, 0));
    rkv_sim_fail(RKV_SIM_SYNC, ".log", EIO);
    rkv_sim_hold(NULL);
    RKV_AWAIT(rig, strcmp(rkv_rig_stat_text(rig, "disk_state").text, "failed") == 0);
    expect_failed(rig, ".log");
}

static void a_ring_that_is_denied_refuses_or_stops_short_loses_nothing(void **state)
{
    struct rkv_rig *rig = *state;
    for (enum rkv_sim_ring ring = RKV_RING_STOPS_SHORT; ring <= RKV_RING_IS_DENIED; ring++) {
        rkv_sim_set_ring(ring);
        RKV_DO(rig, rkv_rig_open(rig));
        RKV_DO(rig, rkv_rig_put(rig, "first", 60000, ring, 0));
        RKV_DO(rig, rkv_rig_put(rig, "second", 60000, ring, 0));
        RKV_DO(rig, rkv_rig_put(rig, "long", 3 * RKV_MIB, ring, 0));
        if (ring != RKV_RING_STOPS_SHORT)
            assert_string_equal(rkv_rig_stat_text(rig, "log_writer").text, "thread");
        rkv_rig_crash(rig, RKV_POWER_CUT_KEEPING_NOTHING);
        rkv_sim_set_ring(ring);
        RKV_DO(rig, rkv_rig_open(rig));
        RKV_DO(rig, rkv_rig_verify(rig, "long", 3 * RKV_MIB, ring));
        RKV_DO(rig, rkv_rig_verify(rig, "first", 60000, ring));
        RKV_DO(rig, rkv_rig_verify(rig, "second", 60000, ring));
        RKV_DO(rig, rkv_rig_close(rig));
    }
}

struct submitter {
    struct rkv_disk *disk;
    int pipe[2];
    _Atomic bool submitted;
    bool exits;
};

static void *submit_and_sleep(void *argument)
{
    struct submitter *submitter = argument;
    char byte;
    rkv_disk_poll(submitter->disk, 0);
    submitter->submitted = true;
    if (!submitter->exits)
        RKV_ASSERT(read(submitter->pipe[0], &byte, 1) == 1);
    return NULL;
}

static void the_descriptor_fires_though_the_submitter_sleeps_or_exits(void **state)
{
    struct rkv_rig *rig = *state;
    for (int mode = 0; mode < 4; mode++) {
        rig->options.try_io_uring = mode % 2;
        RKV_DO(rig, rkv_rig_open(rig));
        int watcher = epoll_create1(EPOLL_CLOEXEC);
        struct epoll_event event = {.events = EPOLLIN | EPOLLET};
        assert_int_equal(
            epoll_ctl(watcher, EPOLL_CTL_ADD, rkv_disk_descriptor(rig->disk, 0), &event), 0);
        for (uint64_t i = 0; i < 10; i++) {
            struct counted put;
            struct submitter submitter = {.disk = rig->disk, .exits = mode >= 2};
            struct rkv_thread thread = {0};
            assert_int_equal(pipe(submitter.pipe), 0);
            RKV_DO(rig, append(rig, i, 10, &put));
            RKV_DO(rig, rkv_thread_start(&thread, "submit", submit_and_sleep, &submitter, NULL));
            while (!submitter.submitted)
                usleep(100);
            while (!put.calls) {
                assert_int_not_equal(epoll_wait(watcher, &event, 1, 60000), 0);
                rkv_disk_poll(rig->disk, 0);
            }
            assert_int_equal(put.status, RKV_OK);
            assert_int_equal(write(submitter.pipe[1], "", 1), 1);
            rkv_thread_join(&thread);
            assert_true(close(submitter.pipe[0]) == 0 && close(submitter.pipe[1]) == 0);
        }
        assert_int_equal(close(watcher), 0);
        RKV_DO(rig, rkv_rig_close(rig));
    }
}

static void async_refuses_changes_once_its_unsynced_tail_is_too_old(void **state)
{
    struct rkv_rig *rig = *state;
    rig->options.sync = false;
    RKV_DO(rig, rkv_rig_open(rig));
    struct counted put;
    rkv_sim_hold(".log");
    RKV_DO(rig, append(rig, 0, 10, &put));
    RKV_DO(rig, verify(rig, 0, 10));
    usleep((RKV_UNSYNCED_MS_MAX + 100) * 1000);
    RKV_EXPECT(rig, append(rig, 1, 10, &put), RKV_BUSY);
    rkv_expect_text(rig->error.text, "syncs lag");
    rkv_sim_hold(NULL);
    RKV_AWAIT(rig, append(rig, 1, 10, &put) == RKV_OK);
}

static void async_refuses_changes_once_its_unsynced_tail_is_too_long(void **state)
{
    struct rkv_rig *rig = *state;
    rig->options.sync = false;
    rig->options.log_bytes_max = 64 * RKV_MIB;
    RKV_DO(rig, rkv_rig_open(rig));
    struct counted put;
    rkv_sim_hold(".log");
    uint64_t number = 0;
    RKV_AWAIT(rig, append(rig, number++, RKV_INLINE_BYTES_MAX, &put) == RKV_BUSY &&
                       strstr(rig->error.text, "syncs lag"));
    assert_in_range(rkv_rig_stat(rig, "log_unsynced_bytes"), 1, RKV_UNSYNCED_BYTES_MAX);
}

static void writers_wait_in_bounded_memory_while_a_checkpoint_is_stuck(void **state)
{
    struct rkv_rig *rig = *state;
    rig->options.sync = false;
    rig->options.log_bytes_max = RKV_MIB;
    RKV_DO(rig, rkv_rig_open(rig));
    rkv_sim_hold(".mdb");
    struct counted put;
    uint64_t count = 0;
    for (bool stuck = false; !stuck;) {
        enum rkv_status status = append(rig, count, 100, &put);
        assert_true(status == RKV_OK || status == RKV_BUSY);
        count += status == RKV_OK;
        stuck = status == RKV_BUSY && rkv_sim_is_holding();
        assert_true(rkv_rig_stat(rig, "checkpoint_memory_bytes") <= RKV_MIB);
        if (status == RKV_BUSY)
            usleep(200);
    }
    RKV_DO(rig, verify(rig, 0, 100));
    RKV_DO(rig, verify(rig, count - 1, 100));
    rkv_sim_hold(NULL);
    RKV_AWAIT(rig, append(rig, count, 100, &put) == RKV_OK);
    RKV_DO(rig, rkv_rig_checkpoint(rig));
    assert_int_equal(rkv_disk_keys(rig->disk), count + 1);
}

static void expect_higher_version(struct rkv_rig *rig, uint64_t *highest)
{
    RKV_DO(rig, rkv_rig_put(rig, "key", 10, 0, 0));
    assert_in_range(rig->version, *highest + 1, INT64_MAX);
    *highest = rig->version;
}

static void versions_rise_across_restarts_and_lost_tails_whatever_the_clock_does(void **state)
{
    struct rkv_rig *rig = *state;
    const int64_t year_s = 31557600;
    const int64_t shifts[] = {0, -year_s, 200 * year_s, -30 * year_s};
    uint64_t highest = 0;
    rig->options.sync = false;
    for (size_t i = 0; i < RKV_COUNT(shifts); i++) {
        rkv_sim_shift_calendar(shifts[i]);
        RKV_DO(rig, rkv_rig_open(rig));
        expect_higher_version(rig, &highest);
        rkv_rig_reopen(rig);
        rkv_sim_hold(".log");
        expect_higher_version(rig, &highest);
        rkv_rig_crash(rig, RKV_POWER_CUT_KEEPING_NOTHING);
    }
    RKV_DO(rig, rkv_rig_open(rig));
    struct rkv_found found;
    RKV_DO(rig, rkv_rig_get(rig, rkv_text("key"), &found));
    assert_true(found.version < highest);
    expect_higher_version(rig, &highest);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        RKV_SIMULATED(nothing_is_acknowledged_or_seen_before_its_sync),
        RKV_SIMULATED(one_sync_serves_a_group_and_a_bad_change_fails_alone),
        RKV_SIMULATED(after_a_failed_log_sync_nothing_is_accepted_or_acknowledged),
        RKV_SIMULATED(so_too_after_a_failed_sync_of_lmdb_the_manifest_a_blob_or_an_async_log),
        RKV_SIMULATED(a_ring_that_is_denied_refuses_or_stops_short_loses_nothing),
        RKV_REAL(the_descriptor_fires_though_the_submitter_sleeps_or_exits),
        RKV_SIMULATED(async_refuses_changes_once_its_unsynced_tail_is_too_old),
        RKV_SIMULATED(async_refuses_changes_once_its_unsynced_tail_is_too_long),
        RKV_SIMULATED(writers_wait_in_bounded_memory_while_a_checkpoint_is_stuck),
        RKV_SIMULATED(versions_rise_across_restarts_and_lost_tails_whatever_the_clock_does),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
