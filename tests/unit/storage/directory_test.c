/* Whose directory it is, backups, and the directories that every release must open. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "server/storage/segment.h"
#include "server/storage/slots.h"
#include "tests/support/fixtures/contents.h"
#include "tests/unit/storage/model.h"

static void expect_refused_untouched(struct rkv_rig *rig, enum rkv_status status, const char *why)
{
    uint64_t before = rkv_survey(rig->data.text).digest;
    RKV_EXPECT(rig, rkv_rig_open(rig), status);
    rkv_expect_text(rig->error.text, why);
    rkv_expect_text(rig->error.text, rig->data.text);
    RKV_EXPECT(rig, rkv_rig_check(rig), status);
    assert_int_equal(rkv_survey(rig->data.text).digest, before);
}

static void a_foreign_directory_is_refused_untouched(void **state)
{
    struct rkv_rig *rig = *state;
    const char *names[] = {"notes.txt", "data.mdb", "MANIFEST", "FORMAT", ".hidden"};
    for (size_t i = 0; i < RKV_COUNT(names); i++) {
        assert_int_equal(mkdir(rig->data.text, 0700), 0);
        rkv_write_file(rkv_join(rig->data.text, names[i]).text, 0, rkv_text("someone else's"));
        expect_refused_untouched(rig, RKV_INVALID, "is not an rdmakv data directory");
        rkv_remove_tree(rig->data.text);
    }
}

static void a_newer_directory_is_refused_untouched(void **state)
{
    struct rkv_rig *rig = *state;
    RKV_DO(rig, rkv_rig_open(rig));
    RKV_DO(rig, rkv_rig_close(rig));
    rkv_write_file(rkv_join(rig->data.text, "FORMAT").text, 0,
                   rkv_text("rdmakv data directory, format 3\n"));
    expect_refused_untouched(rig, RKV_UNSUPPORTED, "has format 3, which is newer");
}

static void an_absent_or_empty_directory_is_made_ready(void **state)
{
    struct rkv_rig *rig = *state;
    assert_int_equal(mkdir(rig->data.text, 0700), 0);
    assert_int_equal(mkdir(rkv_join(rig->data.text, "lost+found").text, 0700), 0);
    RKV_DO(rig, rkv_rig_open(rig));
    RKV_DO(rig, rkv_rig_close(rig));
    rig->data = rkv_join(rig->root.text, "several/new/levels/");
    RKV_EXPECT(rig, rkv_rig_check(rig), RKV_IO);
    rig->options.log_bytes_max = 1000;
    RKV_EXPECT(rig, rkv_rig_open(rig), RKV_INVALID);
    rkv_expect_text(rig->error.text, "--log-size");
    rig->options.log_bytes_max = 0;
    RKV_DO(rig, rkv_rig_open(rig));
    RKV_DO(rig, rkv_rig_put(rig, "key", 1, 0, 0));
}

static void a_directory_in_use_is_locked(void **state)
{
    struct rkv_rig *rig = *state;
    RKV_DO(rig, rkv_rig_open(rig));
    struct rkv_disk *second;
    RKV_EXPECT(rig, rkv_disk_open(&rig->options, &second, &rig->error), RKV_BUSY);
    rkv_expect_text(rig->error.text, "in use by another kvserver");
    RKV_EXPECT(rig, rkv_rig_check(rig), RKV_BUSY);
    RKV_DO(rig, rkv_rig_put(rig, "key", 1, 0, 0));
    rkv_rig_reopen(rig);
}

static void drives_may_be_added_and_reordered_but_not_left_out_or_mixed_up(void **state)
{
    struct rkv_rig *rig = *state;
    rig->options.log_bytes_max = RKV_SMALL_LOG;
    for (unsigned drives = 1; drives <= 3; drives++) {
        rkv_rig_use_drives(rig, drives);
        RKV_DO(rig, rkv_rig_open(rig));
        for (uint64_t i = 0; i < 6; i++)
            RKV_DO(rig, rkv_rig_put(rig, rkv_numbered(6 * drives + i).text, RKV_MIB, i, 0));
        RKV_DO(rig, rkv_rig_close(rig));
    }
    assert_true(rkv_survey(rig->drives[1].text).bytes > RKV_MIB);
    const char *first = rig->drives[0].text, *second = rig->drives[1].text;
    struct rkv_path other = rkv_join(rig->root.text, "other");
    const struct {
        const char *directory, *more[4], *why;
    } mistakes[] = {
        {rig->data.text, {second}, "on 3 drives, and only 2"},
        {rig->data.text, {first, other.text}, "on 3 drives, and only 2"},
        {rig->data.text, {first, second, first}, "twice"},
        {first, {rig->data.text, second}, "is a further drive"},
        {other.text, {first}, "is a further drive"},
    };
    for (size_t i = 0; i < RKV_COUNT(mistakes); i++) {
        rig->options.directory = mistakes[i].directory;
        rig->options.more_directories = mistakes[i].more;
        RKV_EXPECT(rig, rkv_rig_open(rig), RKV_INVALID);
        rkv_expect_text(rig->error.text, mistakes[i].why);
    }
    rig->options.directory = rig->data.text;
    rig->options.more_directories = (const char *[]){second, first, NULL};
    RKV_DO(rig, rkv_rig_check(rig));
    RKV_DO(rig, rkv_rig_open(rig));
    for (uint64_t i = 6; i < 24; i++)
        RKV_DO(rig, rkv_rig_verify(rig, rkv_numbered(i).text, RKV_MIB, i % 6));
}

static void the_check_changes_nothing_even_after_a_crash(void **state)
{
    struct rkv_rig *rig = *state;
    RKV_DO(rig, rkv_rig_open(rig));
    RKV_DO(rig, rkv_rig_put(rig, "long", RKV_MIB, 0, 0));
    rkv_rig_crash(rig, RKV_KILL);
    uint64_t before = rkv_survey(rig->data.text).digest;
    RKV_DO(rig, rkv_rig_check(rig));
    assert_int_equal(rkv_survey(rig->data.text).digest, before);
}

static bool backup_is(struct rkv_rig *rig, const char *state)
{
    return strcmp(rkv_rig_stat_text(rig, "backup_state").text, state) == 0;
}

static void a_backup_under_writes_is_one_moment_and_survives_a_power_cut(void **state)
{
    struct rkv_rig *rig = *state;
    struct rkv_path parent = rkv_join(rig->root.text, "copies");
    struct rkv_model *model = rkv_model_create(rig, rkv_test_seed(), 200, 4000);
    model->blob_one_in = 30;
    model->flush_one_in = UINT64_MAX;
    rig->options.backup_directory = parent.text;
    rig->options.trees = 3;
    rkv_rig_use_drives(rig, 2);
    rig->options.log_bytes_max = RKV_MIB;
    RKV_DO(rig, rkv_rig_open(rig));
    while (model->count < 600)
        rkv_model_change(model);
    size_t least = model->committed;
    char path[RKV_PATH_BYTES];
    char second[RKV_PATH_BYTES];
    rkv_sim_hold("partial/FORMAT");
    RKV_DO(rig, rkv_disk_backup(rig->disk, path, &rig->error));
    RKV_EXPECT(rig, rkv_disk_backup(rig->disk, second, &rig->error), RKV_BUSY);

    /* While the copy is stuck, writers go through several checkpoints and drop all its blobs. */
    RKV_AWAIT(rig, rkv_sim_is_holding());
    size_t most = model->count;
    uint64_t moment_ms = rkv_test_ms;
    uint64_t checkpoints = rkv_rig_stat(rig, "checkpoints");
    while (rkv_rig_stat(rig, "checkpoints") < checkpoints + 3)
        rkv_model_change(model);
    rkv_model_settle(model);
    RKV_DO(rig, rkv_rig_change(rig, &(struct rkv_change){.kind = RKV_CHANGE_FLUSH}));
    RKV_DO(rig, rkv_rig_checkpoint(rig));
    assert_int_equal(access(path, F_OK), -1);
    rkv_sim_hold(NULL);
    RKV_AWAIT(rig, !backup_is(rig, "running"));
    assert_true(backup_is(rig, "done"));
    assert_string_equal(rkv_rig_stat_text(rig, "backup_path").text, path);
    RKV_DO(rig, rkv_rig_checkpoint(rig));
    /* But for the segments that long values and the collector are filling. */
    RKV_AWAIT(rig, rkv_rig_stat(rig, "disk_segment_bytes") <=
                       rkv_rig_stat(rig, "log_file_bytes") + 4 * RKV_SEGMENT_BYTES_MIN);

    uint64_t highest = rig->version;
    rkv_rig_crash(rig, RKV_POWER_CUT_KEEPING_NOTHING);
    rig->options.directory = path;
    rig->options.more_directories = NULL;
    RKV_DO(rig, rkv_rig_check(rig));
    rkv_test_ms = moment_ms;
    RKV_DO(rig, rkv_rig_open(rig));
    uint64_t digest;
    RKV_DO(rig, rkv_rig_digest(rig, &digest));
    uint64_t *digests = rkv_model_digests(model);
    while (least <= most && digests[least] != digest)
        least++;
    free(digests);
    assert_true(least <= most);
    RKV_DO(rig, rkv_rig_put(rig, "key", 1, 0, 0));
    assert_true(rig->version > highest);
    rkv_model_destroy(model);
}

static void a_failed_backup_leaves_nothing_and_the_next_one_works(void **state)
{
    struct rkv_rig *rig = *state;
    char path[RKV_PATH_BYTES];
    RKV_DO(rig, rkv_rig_open(rig));
    RKV_DO(rig, rkv_rig_put(rig, "long", RKV_MIB, 1, 0));
    rkv_sim_fail(RKV_SIM_WRITE, ".val", ENOSPC);
    RKV_DO(rig, rkv_disk_backup(rig->disk, path, &rig->error));
    RKV_AWAIT(rig, !backup_is(rig, "running"));
    rkv_expect_text(rkv_rig_stat_text(rig, "backup_error").text, "the disk is full");
    assert_int_equal(rkv_survey(rkv_join(rig->data.text, "backups").text).files, 0);
    rkv_sim_fail(RKV_SIM_WRITE, NULL, 0);
    RKV_DO(rig, rkv_disk_backup(rig->disk, path, &rig->error));
    RKV_AWAIT(rig, !backup_is(rig, "running"));
    RKV_DO(rig, rkv_rig_close(rig));
    rig->options.directory = path;
    RKV_DO(rig, rkv_rig_open(rig));
    RKV_DO(rig, rkv_rig_verify(rig, "long", RKV_MIB, 1));
}

/* tests/support/fixtures/make_directory.c says how each came to hold what it does. */
static void open_fixture(struct rkv_rig *rig, const char *name, uint64_t replayed, uint64_t keys)
{
    rkv_copy_tree(rkv_join(RKV_FIXTURES, name).text, rig->data.text);
    RKV_DO(rig, rkv_rig_check(rig));
    RKV_DO(rig, rkv_rig_open(rig));
    assert_int_equal(rkv_rig_stat(rig, "log_replayed_changes"), replayed);
    assert_int_equal(rkv_disk_keys(rig->disk), keys);
}

static struct rkv_found expect_key(struct rkv_rig *rig, const char *key, uint64_t version,
                                   uint64_t expiry_ms)
{
    struct rkv_found found;
    RKV_DO(rig, rkv_rig_get(rig, rkv_text(key), &found));
    assert_int_equal(found.version, version);
    assert_int_equal(found.expiry_ms, expiry_ms);
    return found;
}

static void expect_pattern(struct rkv_found found, size_t bytes)
{
    char *value = rkv_pattern(bytes);
    uint64_t sum = rkv_checksum(value, bytes, 0);
    free(value);
    assert_int_equal(found.bytes, bytes);
    assert_int_equal(found.sum, sum);
}

static void the_fixture_of_format_1_opens(void **state)
{
    struct rkv_rig *rig = *state;
    open_fixture(rig, "format-1", 0, 8); /* the migration has taken in its log */
    RKV_DO(rig, rkv_rig_verify(rig, "folded", 100, 1));
    RKV_DO(rig, rkv_rig_verify(rig, "empty", 0, 0));
    RKV_DO(rig, rkv_rig_verify(rig, "pieces", 5000, 2));
    RKV_DO(rig, rkv_rig_verify(rig, "blob", RKV_INLINE_BYTES_MAX + 1, 3));
    RKV_DO(rig, rkv_rig_verify(rig, "overwritten", 20, 8));
    RKV_DO(rig, rkv_rig_verify(rig, "logged", 5000, 9));
    RKV_DO(rig, rkv_rig_verify(rig, "retimed", 10, 5));
    RKV_DO(rig, rkv_rig_verify(rig, "expiring", 10, 4));
    RKV_EXPECT(rig, rkv_rig_verify(rig, "deleted", 10, 6), RKV_NOT_FOUND);
    expect_key(rig, "folded", 0xd226202be374941, 0);
    expect_key(rig, "empty", 0xd226202be374942, 0);
    expect_key(rig, "pieces", 0xd226202be374943, 0);
    expect_key(rig, "blob", 0xd226202be374944, 0);
    expect_key(rig, "expiring", 0xd226202be374945, 4102444800000);
    expect_key(rig, "retimed", 0xd226202be374949, 4102444800001);
    expect_key(rig, "overwritten", 0xd226202be37494b, 0);
    struct rkv_found last = expect_key(rig, "logged", 0xd226202be37494c, 0);
    RKV_DO(rig, rkv_rig_put(rig, "new", 1, 0, 0));
    assert_true(rig->version > last.version);
    rkv_test_ms = 4102444800001;
    RKV_DO(rig, rkv_rig_checkpoint(rig));
    assert_int_equal(rkv_disk_keys(rig->disk), 7);
}

static void the_long_log_of_format_1_is_replayed(void **state)
{
    struct rkv_rig *rig = *state;
    open_fixture(rig, "format-1-long-log", 0, 5);
    RKV_EXPECT(rig, rkv_rig_get(rig, rkv_text("flushed"), &(struct rkv_found){0}), RKV_NOT_FOUND);
    expect_pattern(expect_key(rig, "long", 0xd28c10fc8bff6a7, 4102444800000), 65537);
    expect_pattern(expect_key(rig, "whole", 0xd28c10fc8bff6a8, 0), 65536);
    expect_pattern(expect_key(rig, "cut", 0xd28c10fc8bff6a9, 0), 50000);
    expect_pattern(expect_key(rig, "first", 0xd28c10fc8bff6aa, 0), 10);
    expect_pattern(expect_key(rig, "second", 0xd28c10fc8bff6ab, 0), 20);
    RKV_DO(rig, rkv_rig_close(rig));
    RKV_DO(rig, rkv_rig_check(rig));
}

static void expect_slots(struct rkv_rig *rig)
{
    static struct rkv_membership cluster;
    RKV_DO(rig, rkv_map_parse(RKV_FIXTURE_SHARDS, &cluster.map, &rig->error));
    RKV_DO(rig, rkv_disk_claim_slots(rig->disk, rig->data.text, &cluster, &rig->error));
    RKV_EXPECT(rig, rkv_disk_claim_slots(rig->disk, rig->data.text, NULL, &rig->error),
               RKV_INVALID);
    rkv_expect_text(rig->error.text, "holds the keys of slots 0-99 5000 8192-16383,");
}

static void the_stopped_shard_of_format_1_opens_with_its_slots(void **state)
{
    struct rkv_rig *rig = *state;
    open_fixture(rig, "format-1-stopped", 0, 2);
    expect_slots(rig);
    expect_pattern(expect_key(rig, "{a}short", 0xd28c087258cf775, 4102444800000), 100);
    expect_pattern(expect_key(rig, "{a}blocks", 0xd28c087258cf776, 0), 263144);
}

static void the_fixture_of_format_2_opens(void **state)
{
    struct rkv_rig *rig = *state;
    const uint64_t first = 0xd2ac6731d41c0dd;
    open_fixture(rig, "format-2", 5, 9);
    const struct {
        const char *key;
        uint64_t bytes, seed, change, expiry_ms;
    } keys[] = {
        {"inline", 100, 1, 0, 0},
        {"empty", 0, 0, 1, 0},
        {"extent", 5000, 2, 2, 0},
        {"expiring", 10, 4, 5, 4102444800000},
        {rkv_fixture_long_key(), 10, 10, 9, 4102444800000},
        {"new expiry", 10, 5, 10, 4102444800001},
        {"overwritten", 20, 8, 12, 0},
        {"blob", 65537 + 5100, 3, 13, 0},
        {"logged", 5000, 9, 14, 0},
    };
    for (size_t i = 0; i < RKV_COUNT(keys); i++) {
        RKV_DO(rig, rkv_rig_verify(rig, keys[i].key, keys[i].bytes, keys[i].seed));
        expect_key(rig, keys[i].key, first + keys[i].change, keys[i].expiry_ms);
    }
    RKV_DO(rig, rkv_rig_put(rig, "new", 1, 0, 0));
    assert_true(rig->version > first + 14);
    rkv_test_ms = 4102444800001;
    RKV_DO(rig, rkv_rig_checkpoint(rig));
    assert_int_equal(rkv_disk_keys(rig->disk), 7);
}

static void the_long_log_of_format_2_is_replayed(void **state)
{
    struct rkv_rig *rig = *state;
    const uint64_t first = 0xd2ac60aea1c6bff;
    open_fixture(rig, "format-2-long-log", 5, 4);
    expect_pattern(expect_key(rig, "long", first, 4102444800000), 65537);
    expect_pattern(expect_key(rig, "whole", first + 1, 0), 65536);
    expect_pattern(expect_key(rig, "first", first + 2, 0), 10);
    expect_pattern(expect_key(rig, "second", first + 3, 0), 50000);
    RKV_DO(rig, rkv_rig_close(rig));
    RKV_DO(rig, rkv_rig_check(rig));
}

static void the_stopped_shard_of_format_2_opens_with_its_slots(void **state)
{
    struct rkv_rig *rig = *state;
    const uint64_t first = 0xd2ac60c02de1b39;
    open_fixture(rig, "format-2-stopped", 0, 2);
    expect_slots(rig);
    expect_pattern(expect_key(rig, "{a}short", first, 4102444800000), 100);
    expect_pattern(expect_key(rig, "{a}blocks", first + 1, 0), 66536);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        RKV_REAL(a_foreign_directory_is_refused_untouched),
        RKV_REAL(a_newer_directory_is_refused_untouched),
        RKV_REAL(an_absent_or_empty_directory_is_made_ready),
        RKV_REAL(a_directory_in_use_is_locked),
        RKV_IN_MEMORY(drives_may_be_added_and_reordered_but_not_left_out_or_mixed_up),
        RKV_SIMULATED(the_check_changes_nothing_even_after_a_crash),
        RKV_SIMULATED(a_backup_under_writes_is_one_moment_and_survives_a_power_cut),
        RKV_SIMULATED(a_failed_backup_leaves_nothing_and_the_next_one_works),
        RKV_REAL(the_fixture_of_format_1_opens),
        RKV_REAL(the_long_log_of_format_1_is_replayed),
        RKV_REAL(the_stopped_shard_of_format_1_opens_with_its_slots),
        RKV_REAL(the_fixture_of_format_2_opens),
        RKV_REAL(the_long_log_of_format_2_is_replayed),
        RKV_REAL(the_stopped_shard_of_format_2_opens_with_its_slots),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
