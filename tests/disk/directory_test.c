/* Whose directory it is, backups, and the directory that every release must open. */
#include <errno.h>
#include <glob.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "tests/disk/model.h"

static void expect_refused_untouched(struct rkv_rig *rig, enum rkv_status status, const char *why)
{
    uint64_t before = rkv_survey(rig->data.text).digest;
    RKV_EXPECT(rig, rkv_rig_open(rig), status);
    rkv_expect_text(rig->error.text, why);
    rkv_expect_text(rig->error.text, rig->data.text);
    RKV_EXPECT(rig, rkv_disk_check(rig->data.text, &rig->error), status);
    assert_int_equal(rkv_survey(rig->data.text).digest, before);
}

static void a_foreign_directory_is_refused_untouched(void **state)
{
    struct rkv_rig *rig = *state;
    const char *names[] = {"notes.txt", "data.mdb", "FORMAT", ".hidden"};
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
                   rkv_text("rdmakv data directory, format 2\n"));
    expect_refused_untouched(rig, RKV_UNSUPPORTED, "has format 2, which is newer");
}

static void an_absent_or_empty_directory_is_made_ready(void **state)
{
    struct rkv_rig *rig = *state;
    assert_int_equal(mkdir(rig->data.text, 0700), 0);
    assert_int_equal(mkdir(rkv_join(rig->data.text, "lost+found").text, 0700), 0);
    RKV_DO(rig, rkv_rig_open(rig));
    RKV_DO(rig, rkv_rig_close(rig));
    rig->data = rkv_join(rig->root.text, "several/new/levels/");
    RKV_EXPECT(rig, rkv_disk_check(rig->data.text, &rig->error), RKV_IO);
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
    RKV_EXPECT(rig, rkv_disk_check(rig->data.text, &rig->error), RKV_BUSY);
    RKV_DO(rig, rkv_rig_put(rig, "key", 1, 0, 0));
    rkv_rig_reopen(rig);
}

static void the_check_changes_nothing_even_after_a_crash(void **state)
{
    struct rkv_rig *rig = *state;
    RKV_DO(rig, rkv_rig_open(rig));
    RKV_DO(rig, rkv_rig_put(rig, "long", RKV_MIB, 0, 0));
    rkv_rig_crash(rig, RKV_KILL);
    uint64_t before = rkv_survey(rig->data.text).digest;
    RKV_DO(rig, rkv_disk_check(rig->data.text, &rig->error));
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
    rig->options.log_bytes_max = RKV_MIB;
    RKV_DO(rig, rkv_rig_open(rig));
    while (model->count < 600)
        rkv_model_change(model);
    size_t least = model->committed;
    char path[RKV_PATH_BYTES];
    char second[RKV_PATH_BYTES];
    rkv_sim_hold("partial/data.mdb");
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
    RKV_AWAIT(rig, rkv_survey(rkv_join(rig->data.text, "blobs").text).files == 0);

    uint64_t highest = rig->version;
    rkv_rig_crash(rig, RKV_POWER_CUT_KEEPING_NOTHING);
    RKV_DO(rig, rkv_disk_check(path, &rig->error));
    rig->options.directory = path;
    rkv_test_ms = moment_ms;
    RKV_DO(rig, rkv_rig_open(rig));
    uint64_t digest;
    uint64_t blobs;
    RKV_DO(rig, rkv_rig_digest(rig, &digest, &blobs));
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
    rkv_sim_fail(RKV_SIM_WRITE, "blobs/", ENOSPC);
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

static void copy_fixture(const char *from, const char *to)
{
    size_t bytes;
    struct stat facts;
    assert_int_equal(stat(from, &facts), 0);
    if (S_ISREG(facts.st_mode)) {
        char *contents = rkv_read_file(from, &bytes);
        rkv_write_file(to, 0, (struct rkv_bytes){contents, bytes});
        free(contents);
        return;
    }
    glob_t found;
    assert_int_equal(mkdir(to, 0700), 0);
    assert_int_equal(glob(rkv_join(from, "*").text, 0, NULL, &found), 0);
    for (size_t i = 0; i < found.gl_pathc; i++)
        copy_fixture(found.gl_pathv[i], rkv_join(to, strrchr(found.gl_pathv[i], '/') + 1).text);
    globfree(&found);
}

/* tests/fixtures/make_directory.c says how it came to hold this. */
static void the_fixture_of_format_1_opens(void **state)
{
    struct rkv_rig *rig = *state;
    copy_fixture(RKV_FIXTURES "/format-1", rig->data.text);
    RKV_DO(rig, rkv_disk_check(rig->data.text, &rig->error));
    RKV_DO(rig, rkv_rig_open(rig));
    assert_int_equal(rkv_rig_stat(rig, "log_replayed_changes"), 4);
    assert_int_equal(rkv_disk_keys(rig->disk), 8);
    RKV_DO(rig, rkv_rig_verify(rig, "folded", 100, 1));
    RKV_DO(rig, rkv_rig_verify(rig, "empty", 0, 0));
    RKV_DO(rig, rkv_rig_verify(rig, "pieces", 5000, 2));
    RKV_DO(rig, rkv_rig_verify(rig, "blob", RKV_INLINE_BYTES_MAX + 1, 3));
    RKV_DO(rig, rkv_rig_verify(rig, "overwritten", 20, 8));
    RKV_DO(rig, rkv_rig_verify(rig, "logged", 5000, 9));
    RKV_DO(rig, rkv_rig_verify(rig, "retimed", 10, 5));
    RKV_EXPECT(rig, rkv_rig_verify(rig, "deleted", 10, 6), RKV_NOT_FOUND);
    struct rkv_found found;
    RKV_DO(rig, rkv_rig_get(rig, rkv_text("expiring"), &found));
    assert_int_equal(found.expiry_ms, 4102444800000);
    RKV_DO(rig, rkv_rig_get(rig, rkv_text("retimed"), &found));
    assert_int_equal(found.expiry_ms, 4102444800001);
    RKV_DO(rig, rkv_rig_put(rig, "new", 1, 0, 0));
    assert_true(rig->version > found.version);
    rkv_test_ms = found.expiry_ms;
    RKV_DO(rig, rkv_rig_checkpoint(rig));
    assert_int_equal(rkv_disk_keys(rig->disk), 7);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        RKV_REAL(a_foreign_directory_is_refused_untouched),
        RKV_REAL(a_newer_directory_is_refused_untouched),
        RKV_REAL(an_absent_or_empty_directory_is_made_ready),
        RKV_REAL(a_directory_in_use_is_locked),
        RKV_SIMULATED(the_check_changes_nothing_even_after_a_crash),
        RKV_SIMULATED(a_backup_under_writes_is_one_moment_and_survives_a_power_cut),
        RKV_SIMULATED(a_failed_backup_leaves_nothing_and_the_next_one_works),
        RKV_REAL(the_fixture_of_format_1_opens),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
