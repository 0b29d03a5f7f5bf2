/* A full disk, and giving space back. */
#include <errno.h>
#include <fcntl.h>
#include <sched.h>
#include <stdlib.h>
#include <sys/mount.h>
#include <unistd.h>

#include "server/storage/segment.h"
#include "tests/unit/storage/rig.h"

#define SMALL_DISK_BYTES (8 * RKV_MIB)
#define BLOB_BYTES (300 * RKV_KIB)

static uint64_t size_of(uint64_t number)
{
    return number % 50 == 0 ? 30000 : number % 7 * 150;
}

/* Scattered, so that every checkpoint copies many pages. */
static struct rkv_path key_of(uint64_t number)
{
    return rkv_numbered(number * 7919 % 1000003);
}

static uint64_t fill_up(struct rkv_rig *rig, uint64_t number)
{
    enum rkv_status status;
    while ((status = rkv_rig_put(rig, key_of(number).text, size_of(number), number, 0)) == RKV_OK)
        number++;
    RKV_EXPECT(rig, status, RKV_FULL);
    rkv_expect_text(rig->error.text, "the disk is full");
    return number;
}

static void verify_some(struct rkv_rig *rig, uint64_t from, uint64_t to)
{
    for (uint64_t i = to; i > from; i -= rkv_min(i - from, 25))
        RKV_DO(rig, rkv_rig_verify(rig, key_of(i - 1).text, size_of(i - 1), i - 1));
}

/* squeeze() has another program take all of the disk that is free, or give it back. */
static void live_on_a_small_disk(struct rkv_rig *rig, void (*squeeze)(struct rkv_rig *, bool))
{
    rig->options.sync = false;
    rig->options.log_bytes_max = RKV_MIB;
    RKV_DO(rig, rkv_rig_open(rig));
    RKV_DO(rig, rkv_rig_put(rig, "long", BLOB_BYTES, 1, 0));
    for (uint64_t i = 0; i < 1000; i++)
        RKV_DO(rig, rkv_rig_put(rig, key_of(i).text, size_of(i), i, 0));

    squeeze(rig, true);
    uint64_t count = fill_up(rig, 1000);
    RKV_AWAIT(rig, strcmp(rkv_rig_stat_text(rig, "disk_state").text, "full") == 0 ||
                       (count = fill_up(rig, count), squeeze(rig, true), false));
    RKV_EXPECT(rig, rkv_rig_put(rig, "other", BLOB_BYTES, 2, 0), RKV_FULL);
    rkv_expect_text(rig->error.text, "the disk is full");
    verify_some(rig, 0, count);
    rkv_rig_reopen(rig);
    assert_int_equal(rkv_disk_keys(rig->disk), count + 1);

    squeeze(rig, false);
    RKV_AWAIT(rig, rkv_rig_put(rig, key_of(count).text, size_of(count), count, 0) == RKV_OK);
    uint64_t most = fill_up(rig, count + 1);
    assert_true(rkv_disk_used_bytes(rig->disk) > SMALL_DISK_BYTES / 2);

    /* Deletes all over the tree, with no room at all outside the directory. */
    squeeze(rig, true);
    for (uint64_t i = 0; i < most / 2; i++)
        RKV_DO(rig, rkv_rig_delete(rig, key_of(i).text));
    uint64_t again = fill_up(rig, most);
    assert_true(again - most > most / 4);
    verify_some(rig, most / 2, again);

    RKV_DO(rig, rkv_rig_change(rig, &(struct rkv_change){.kind = RKV_CHANGE_FLUSH}));
    RKV_DO(rig, rkv_rig_put(rig, "other", BLOB_BYTES / 2, 2, 0));
    assert_true(fill_up(rig, 0) > most * 3 / 4);
    RKV_DO(rig, rkv_rig_close(rig));
    RKV_DO(rig, rkv_rig_check(rig));
}

static void squeeze_simulated(struct rkv_rig *rig, bool tight)
{
    rkv_sim_set_room(tight ? 0 : SMALL_DISK_BYTES - rkv_survey(rig->data.text).bytes);
}

static void a_full_simulated_disk_refuses_puts_and_recovers(void **state)
{
    live_on_a_small_disk(*state, squeeze_simulated);
}

static void squeeze_real(struct rkv_rig *rig, bool tight)
{
    static const char block[4096];
    struct rkv_path path = rkv_join(rig->root.text, "other");
    int fd = open(path.text, O_WRONLY | O_CREAT | O_CLOEXEC | (tight ? O_APPEND : O_TRUNC), 0600);
    assert_true(fd >= 0);
    for (uint64_t i = 0; tight && write(fd, block, sizeof block) > 0; i++)
        assert_true(i < 2 * SMALL_DISK_BYTES / sizeof block);
    assert_int_equal(close(fd), 0);
}

static void a_full_tmpfs_refuses_puts_and_recovers(void **state)
{
    struct rkv_rig *rig = *state;
    /* In a mount namespace of our own, which takes privilege. */
    if (unshare(CLONE_NEWNS) != 0 || mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL) != 0 ||
        mount("tmpfs", rig->root.text, "tmpfs", 0, "size=8m") != 0)
        skip();
    live_on_a_small_disk(rig, squeeze_real);
    assert_int_equal(umount(rig->root.text), 0);
}

static uint64_t fill_with(struct rkv_rig *rig, uint64_t number, uint64_t bytes, const char *why)
{
    enum rkv_status status;
    while ((status = rkv_rig_put(rig, key_of(number).text, bytes, number, 0)) == RKV_OK)
        number++;
    RKV_EXPECT(rig, status, RKV_FULL);
    rkv_expect_text(rig->error.text, why);
    return number;
}

/* No segment empties by itself, so the collector has to work with no room to spare. */
static void scattered_deletes_make_room_on_a_full_disk(void **state)
{
    struct rkv_rig *rig = *state;
    const uint64_t sizes[] = {1000, 20000, RKV_INLINE_BYTES_MAX + 1};
    rig->options.log_bytes_max = 2 * RKV_MIB;
    rig->options.trees = 2;
    for (const uint64_t *bytes = sizes; bytes < sizes + RKV_COUNT(sizes); bytes++) {
        rig->options.sync = *bytes > 1000;
        rkv_trace_free(rkv_sim_stop());
        rkv_sim_start(rig->root.text);
        rkv_sim_set_room(2 * SMALL_DISK_BYTES);
        RKV_DO(rig, rkv_rig_open(rig));
        uint64_t count = fill_with(rig, 0, *bytes, "the disk is full");
        assert_in_range(count * *bytes, SMALL_DISK_BYTES, 2 * SMALL_DISK_BYTES);
        for (uint64_t i = 0; i < count; i += 2)
            RKV_DO(rig, rkv_rig_delete(rig, key_of(i).text));
        uint64_t again = fill_with(rig, count, *bytes, "the disk is full");
        assert_in_range(again - count, count / 3, count);
        for (uint64_t i = 1; i < again; i += 2)
            RKV_DO(rig, rkv_rig_verify(rig, key_of(i).text, *bytes, i));
        RKV_DO(rig, rkv_rig_close(rig));
        RKV_DO(rig, rkv_rig_check(rig));
    }
}

static void a_crashed_server_recovers_on_a_disk_with_no_room(void **state)
{
    struct rkv_rig *rig = *state;
    RKV_DO(rig, rkv_rig_open(rig));
    for (uint64_t i = 0; i < 100; i++)
        RKV_DO(rig, rkv_rig_put(rig, key_of(i).text, 9000, i, 0));
    rkv_rig_crash(rig, RKV_KILL);
    rkv_sim_set_room(0);
    RKV_DO(rig, rkv_rig_open(rig));
    assert_int_equal(rkv_rig_stat(rig, "log_replayed_changes"), 100);
    RKV_DO(rig, rkv_rig_verify(rig, key_of(99).text, 9000, 99));
    RKV_DO(rig, rkv_rig_delete(rig, key_of(99).text));
}

/* Keys that were loaded in order fill their pages, so each one added between them takes a page. */
static void room_is_held_for_puts_that_each_split_a_page(void **state)
{
    struct rkv_rig *rig = *state;
    const uint64_t keys = 40000;
    rig->options.sync = false;
    rig->options.log_bytes_max = RKV_MIB;
    RKV_DO(rig, rkv_rig_open(rig));
    for (uint64_t i = 0; i < keys; i++)
        RKV_DO(rig, rkv_rig_put(rig, rkv_numbered(2 * i).text, 100, i, 0));
    RKV_DO(rig, rkv_rig_checkpoint(rig));
    /* Which is more than the first map, so that has had to grow. */
    assert_true(rkv_rig_stat(rig, "disk_lmdb_bytes") > 4 * rig->options.log_bytes_max);
    rkv_sim_set_room(RKV_MIB);
    enum rkv_status status = RKV_OK;
    for (uint64_t i = 0; i < keys && status == RKV_OK; i += 30)
        status = rkv_rig_put(rig, rkv_numbered(2 * i + 1).text, RKV_INDEXED_BYTES_MAX, i, 0);
    RKV_DO(rig, rkv_rig_checkpoint(rig));
    RKV_EXPECT(rig, status, RKV_FULL);
}

/* As on a file system that copies on write, where reserved space guarantees nothing. */
static void a_checkpoint_that_finds_no_room_waits_and_loses_nothing(void **state)
{
    struct rkv_rig *rig = *state;
    RKV_DO(rig, rkv_rig_open(rig));
    RKV_DO(rig, rkv_rig_put(rig, "kept", 10, 1, 0));
    RKV_DO(rig, rkv_rig_put(rig, "deleted", 10, 1, 0));
    rkv_sim_fail(RKV_SIM_WRITE, ".mdb", ENOSPC);
    RKV_EXPECT(rig, rkv_rig_checkpoint(rig), RKV_FULL);
    RKV_EXPECT(rig, rkv_rig_put(rig, "new", 10, 1, 0), RKV_FULL);
    RKV_DO(rig, rkv_rig_delete(rig, "deleted"));
    RKV_DO(rig, rkv_rig_verify(rig, "kept", 10, 1));
    rkv_sim_fail(RKV_SIM_WRITE, NULL, 0);
    RKV_AWAIT(rig, rkv_rig_put(rig, "new", 10, 1, 0) == RKV_OK);
    rkv_rig_reopen(rig);
    assert_int_equal(rkv_disk_keys(rig->disk), 2);
    RKV_DO(rig, rkv_rig_verify(rig, "kept", 10, 1));
}

static void twenty_overwrites_leave_disk_use_level(void **state)
{
    struct rkv_rig *rig = *state;
    const uint64_t keys = 4000;
    rig->options.sync = false;
    /* In a smaller log, the spare segments and the pool alone can come to more than its size. */
    rig->options.log_bytes_max = 16 * RKV_SEGMENT_BYTES_MIN;
    RKV_DO(rig, rkv_rig_open(rig));
    uint64_t early_bytes = 0;
    for (uint64_t round = 0; round <= 20; round++) {
        for (uint64_t i = 0; i < keys; i++)
            RKV_DO(rig,
                   rkv_rig_put(rig, key_of(i).text, size_of(i + round), round, i % 3 * 1000000));
        RKV_DO(rig, rkv_rig_put(rig, "long", BLOB_BYTES, round, 0));
        RKV_DO(rig, rkv_rig_checkpoint(rig));
        if (round == 2)
            early_bytes = rkv_survey(rig->data.text).bytes;
    }
    assert_in_range(rkv_survey(rig->data.text).bytes, 1, early_bytes + early_bytes / 8);
    assert_in_range(rkv_rig_stat(rig, "log_file_bytes"), 1, rig->options.log_bytes_max);
    RKV_DO(rig, rkv_rig_verify(rig, key_of(30).text, size_of(50), 20));
}

/* What the files take, the log and its pool aside. */
static uint64_t value_file_bytes(struct rkv_rig *rig)
{
    uint64_t all = rkv_rig_stat(rig, "disk_segment_bytes");
    return rkv_minus(all, rkv_rig_stat(rig, "log_file_bytes"));
}

static uint64_t stored_bytes(struct rkv_rig *rig)
{
    return value_file_bytes(rig) + rkv_rig_stat(rig, "disk_lmdb_bytes");
}

static void churn_of_ten_times_the_data_in_mixed_sizes_leaves_disk_use_level(void **state)
{
    struct rkv_rig *rig = *state;
    static uint64_t sizes[2000], seeds[RKV_COUNT(sizes)];
    uint64_t random = rkv_test_seed(), data_bytes = 0;
    rig->options.sync = false;
    rig->options.log_bytes_max = 2 * RKV_MIB;
    rig->options.trees = 2;
    rkv_sim_stop_time(false);
    RKV_DO(rig, rkv_rig_open(rig));
    for (uint64_t i = 0; i < 11 * RKV_COUNT(sizes); i++) {
        uint64_t key = i < RKV_COUNT(sizes) ? i : rkv_random(&random) % RKV_COUNT(sizes);
        uint64_t seed = seeds[key] = rkv_random(&random);
        data_bytes -= sizes[key];
        data_bytes += sizes[key] = 1000 + (seed >> 32) % (seed % 32 ? 8000 : 200000);
        RKV_DO(rig, rkv_rig_put(rig, key_of(key).text, sizes[key], seed, 0));
        if (i + 1 == RKV_COUNT(sizes)) {
            RKV_DO(rig, rkv_rig_checkpoint(rig));
            assert_in_range(stored_bytes(rig), 1, data_bytes * 13 / 10);
        }
        if (i % 100 == 0)
            assert_in_range(stored_bytes(rig), 0,
                            data_bytes * 16 / 10 + rig->options.log_bytes_max);
    }
    assert_true(rkv_rig_stat(rig, "collector_moved_bytes") > data_bytes);
    for (uint64_t key = 0; key < RKV_COUNT(sizes); key++)
        RKV_DO(rig, rkv_rig_verify(rig, key_of(key).text, sizes[key], seeds[key]));
    RKV_DO(rig, rkv_rig_close(rig));
    RKV_DO(rig, rkv_rig_check(rig));
}

static uint64_t fill_budget(struct rkv_rig *rig, uint64_t number, uint64_t bytes)
{
    number = fill_with(rig, number, bytes, "disk budget");
    uint64_t budget = rig->options.budget_bytes;
    uint64_t charge = rkv_disk_charge(strlen(key_of(0).text), bytes, false);
    assert_in_range(rkv_disk_used_bytes(rig->disk), budget - charge + 1, budget);
    /* The collector may leave a sixteenth, and has a segment open, as long values do. */
    RKV_AWAIT(rig, stored_bytes(rig) <= budget + budget / 16 + 2 * RKV_SEGMENT_BYTES_MIN);
    return number;
}

static void the_budget_holds_at_every_size_and_a_delete_makes_room_at_once(void **state)
{
    struct rkv_rig *rig = *state;
    const uint64_t sizes[] = {1,    RKV_INDEXED_BYTES_MAX, RKV_INDEXED_BYTES_MAX + 1, 1000,
                              4096, RKV_INLINE_BYTES_MAX,  RKV_INLINE_BYTES_MAX + 1,  BLOB_BYTES};
    rig->options.sync = false;
    rig->options.budget_bytes = 4 * RKV_MIB;
    for (const uint64_t *bytes = sizes; bytes < sizes + RKV_COUNT(sizes); bytes++) {
        RKV_DO(rig, rkv_rig_open(rig));
        uint64_t count = fill_budget(rig, 0, *bytes);
        assert_true(*bytes < 1000 || count * *bytes > rig->options.budget_bytes * 3 / 4);
        for (uint64_t i = 0; i < count; i += 2) {
            RKV_DO(rig, rkv_rig_delete(rig, key_of(i).text));
            if (i < 6)
                RKV_DO(rig, rkv_rig_put(rig, key_of(count + i / 2).text, *bytes, 0, 0));
        }
        assert_int_equal(fill_budget(rig, count + 3, *bytes), count + (count + 1) / 2);
        RKV_EXPECT(rig, rkv_rig_put(rig, "huge", rig->options.budget_bytes, 0, 0), RKV_TOO_LARGE);
        RKV_DO(rig, rkv_rig_verify(rig, key_of(1).text, *bytes, 1));
        RKV_DO(rig, rkv_rig_close(rig));
        rkv_remove_tree(rig->data.text);
    }
}

static bool count_key(struct rkv_disk_job *job, const struct rkv_disk_item *item)
{
    (void)item;
    ++*(uint64_t *)RKV_CONTAINER(job, struct rkv_test_job, job)->context;
    return true;
}

/* The least of several tries, since only that says nothing of the machine's other work. */
static uint64_t time_scan_ns(struct rkv_rig *rig, const char *before)
{
    uint64_t least_ns = UINT64_MAX;
    for (int i = 0; i < 9; i++) {
        uint64_t count = 0, began_ns = rkv_clock_ns(CLOCK_PROCESS_CPUTIME_ID);
        struct rkv_test_job scan = {.job = {.kind = RKV_JOB_SCAN,
                                            .key = rkv_text("j"),
                                            .before = rkv_text(before),
                                            .visit = count_key},
                                    .context = &count};
        RKV_DO(rig, rkv_rig_run(rig, &scan));
        assert_int_equal(count, 1);
        least_ns = rkv_min(least_ns, rkv_clock_ns(CLOCK_PROCESS_CPUTIME_ID) - began_ns);
    }
    return least_ns;
}

static void a_scan_with_an_end_does_not_walk_the_deleted_keys_beyond_it(void **state)
{
    struct rkv_rig *rig = *state;
    rig->options.sync = false;
    rig->options.log_bytes_max = 64 * RKV_MIB;
    RKV_DO(rig, rkv_rig_open(rig));
    RKV_DO(rig, rkv_rig_put(rig, "just one", 1, 0, 0));
    for (uint64_t i = 0; i < 150000; i++)
        RKV_DO(rig, rkv_rig_delete(rig, rkv_numbered(i).text));
    uint64_t whole_ns = time_scan_ns(rig, "");
    assert_in_range(time_scan_ns(rig, "k"), 0, whole_ns / 4);
}

static void quiet_brings_a_checkpoint_and_expired_keys_go_untouched(void **state)
{
    struct rkv_rig *rig = *state;
    rkv_sim_stop_time(false);
    RKV_DO(rig, rkv_rig_open(rig));
    RKV_DO(rig, rkv_rig_put(rig, "short", 10, 1, 2000));
    RKV_DO(rig, rkv_rig_put(rig, "pieces", 9000, 1, 2000));
    RKV_DO(rig, rkv_rig_put(rig, "long", BLOB_BYTES, 1, 2000));
    RKV_DO(rig, rkv_rig_put(rig, "later", 10, 1, 2001));
    RKV_AWAIT(rig, rkv_disk_keys(rig->disk) == 4);
    rkv_rig_reopen(rig);
    rkv_test_ms = 2000;
    RKV_AWAIT(rig, rkv_disk_keys(rig->disk) == 1 && value_file_bytes(rig) == 0);
    RKV_AWAIT(rig, rkv_disk_used_bytes(rig->disk) == rkv_disk_charge(strlen("later"), 10, true));
    RKV_DO(rig, rkv_rig_verify(rig, "later", 10, 1));

    /* A clock that steps back must not let a change of expiry through for a key that is gone. */
    rkv_test_ms = 1500;
    struct rkv_change expire = {RKV_CHANGE_EXPIRY, rkv_text("short"), .old_expiry_ms = 2000};
    RKV_EXPECT(rig, rkv_rig_change(rig, &expire), RKV_NOT_FOUND);
}

static void a_blob_lasts_as_long_as_its_key_its_writer_or_a_reader(void **state)
{
    struct rkv_rig *rig = *state;
    RKV_DO(rig, rkv_rig_open(rig));
    struct rkv_change put = {.kind = RKV_CHANGE_PUT, .key = rkv_text("long")};
    RKV_DO(rig, rkv_rig_write_blob(rig, put.key, BLOB_BYTES, 1, &put.blob));
    rkv_blob_release(put.blob);
    RKV_AWAIT(rig, value_file_bytes(rig) == 0);

    RKV_DO(rig, rkv_rig_write_blob(rig, put.key, BLOB_BYTES, 1, &put.blob));
    RKV_DO(rig, rkv_rig_change(rig, &put));
    RKV_EXPECT(rig, rkv_rig_change(rig, &put), RKV_INVALID);
    rkv_blob_release(put.blob);
    struct rkv_found found;
    RKV_DO(rig, rkv_rig_get(rig, put.key, &found));
    assert_int_equal(found.sum, rkv_fill_sum(BLOB_BYTES, 1));
    struct rkv_test_job get = {
        .job = {.kind = RKV_JOB_GET, .key = put.key, .keeps_blob = true, .visit = count_key},
        .context = &(uint64_t){0}};
    RKV_DO(rig, rkv_rig_run(rig, &get));
    RKV_DO(rig, rkv_rig_delete(rig, "long"));
    RKV_DO(rig, rkv_rig_checkpoint(rig));
    RKV_DO(rig, rkv_rig_read_blob(rig, put.key, &found));
    assert_int_equal(found.sum, rkv_fill_sum(BLOB_BYTES, 1));
    rkv_blob_release(get.job.blob);
    RKV_AWAIT(rig, value_file_bytes(rig) == 0);
    /* A reader that comes too late is sent back to the key, and not told of damage. */
    RKV_EXPECT(rig, rkv_rig_read_blob(rig, put.key, &found), RKV_NOT_FOUND);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        RKV_SIMULATED(a_full_simulated_disk_refuses_puts_and_recovers),
        RKV_REAL(a_full_tmpfs_refuses_puts_and_recovers),
        RKV_SIMULATED(scattered_deletes_make_room_on_a_full_disk),
        RKV_SIMULATED(a_crashed_server_recovers_on_a_disk_with_no_room),
        RKV_SIMULATED(room_is_held_for_puts_that_each_split_a_page),
        RKV_SIMULATED(a_checkpoint_that_finds_no_room_waits_and_loses_nothing),
        RKV_IN_MEMORY(twenty_overwrites_leave_disk_use_level),
        RKV_IN_MEMORY(churn_of_ten_times_the_data_in_mixed_sizes_leaves_disk_use_level),
        RKV_IN_MEMORY(the_budget_holds_at_every_size_and_a_delete_makes_room_at_once),
        RKV_IN_MEMORY(a_scan_with_an_end_does_not_walk_the_deleted_keys_beyond_it),
        RKV_REAL(quiet_brings_a_checkpoint_and_expired_keys_go_untouched),
        RKV_REAL(a_blob_lasts_as_long_as_its_key_its_writer_or_a_reader),
    };
    rkv_test_filter();
    return cmocka_run_group_tests(tests, NULL, NULL);
}
