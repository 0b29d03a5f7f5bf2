/* Torn tails heal. Damage is named, and never served or skipped. */
#include <fcntl.h>
#include <glob.h>
#include <stdlib.h>
#include <unistd.h>

#include "tests/unit/storage/model.h"

#define VALUE_BYTES 100
#define BLOCK RKV_LOG_BLOCK_BYTES
#define PAGE_KEYS 400

static const char zeros[2 * BLOCK];

static struct rkv_path file(const struct rkv_rig *rig, const char *name)
{
    return rkv_join(rig->data.text, name);
}

static void flip(const char *path, uint64_t offset, unsigned bit)
{
    unsigned char byte = 0;
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    RKV_ASSERT(fd >= 0 && pread(fd, &byte, 1, (off_t)offset) == 1 && close(fd) == 0);
    byte ^= (unsigned char)(1 << bit);
    rkv_write_file(path, offset, (struct rkv_bytes){&byte, 1});
}

/* A split leaves dead copies of what it moved in the free middle of an LMDB page. */
static bool is_free_in_page(const char *contents, uint64_t offset)
{
    uint64_t within = offset % (uint64_t)sysconf(_SC_PAGESIZE);
    uint16_t upper; /* where the page's items start */
    memcpy(&upper, contents + offset - within + 14, sizeof upper);
    return within < upper;
}

static uint64_t offset_of_value(const char *path, uint64_t seed)
{
    char start[16];
    rkv_fill(start, sizeof start, seed);
    size_t bytes = 0;
    char *contents = rkv_read_file(path, &bytes);
    RKV_ASSERT(contents);
    bool is_tree = strstr(path, "data.mdb");
    uint64_t offset = 0;
    do {
        const char *found = memmem(contents + offset + 1, bytes - offset - 1, start, sizeof start);
        RKV_ASSERT(found);
        offset = (uint64_t)(found - contents);
    } while (is_tree && is_free_in_page(contents, offset));
    free(contents);
    return offset;
}

static void expect_named(const struct rkv_rig *rig, const char *name, uint64_t offset)
{
    char place[128];
    rkv_format(place, sizeof place, "%s is damaged at offset %lu:", name, offset);
    rkv_expect_text(rig->error.text, place);
}

static void expect_refused(struct rkv_rig *rig, const char *name, uint64_t offset)
{
    uint64_t before = rkv_survey(file(rig, "log").text).digest;
    RKV_EXPECT(rig, rkv_disk_check(rig->data.text, &rig->error), RKV_CORRUPT);
    expect_named(rig, name, offset);
    RKV_EXPECT(rig, rkv_rig_open(rig), RKV_CORRUPT);
    expect_named(rig, name, offset);
    assert_int_equal(rkv_survey(file(rig, "log").text).digest, before);
}

static uint64_t marked_position(const struct rkv_rig *rig)
{
    struct rkv_sync_marker marker = {0};
    size_t bytes = 0;
    char *contents = rkv_read_file(file(rig, "log/synced").text, &bytes);
    rkv_copy(&marker, (struct rkv_bytes){contents, rkv_min(bytes, sizeof marker)});
    free(contents);
    return marker.position;
}

/* Key N is alone in group N, which is block N of the log. A segment has 32 blocks. */
static void log_groups_and_die(struct rkv_rig *rig, uint64_t count, bool with_marker)
{
    RKV_DO(rig, rkv_rig_open(rig));
    for (uint64_t i = 0; i < count; i++)
        RKV_DO(rig, rkv_rig_put(rig, rkv_numbered(i).text, VALUE_BYTES, i, 0));
    RKV_AWAIT(rig, marked_position(rig) == rkv_rig_stat(rig, "checkpoint_lag_bytes"));
    rkv_rig_crash(rig, RKV_KILL);
    if (!with_marker)
        assert_int_equal(unlink(file(rig, "log/synced").text), 0);
}

static void a_torn_tail_is_left_out_and_never_comes_back(void **state)
{
    struct rkv_rig *rig = *state;
    struct rkv_path log = file(rig, "log/00.log");
    log_groups_and_die(rig, 5, false);
    uint64_t torn = offset_of_value(log.text, 4);
    flip(log.text, torn, 0);
    RKV_DO(rig, rkv_disk_check(rig->data.text, &rig->error));
    RKV_DO(rig, rkv_rig_open(rig));
    assert_int_equal(rkv_disk_keys(rig->disk), 4);

    /* The new boot logs just as much, so the old tail lies exactly where its next group would. */
    for (uint64_t i = 0; i < 4; i++)
        RKV_DO(rig, rkv_rig_put(rig, rkv_numbered(i).text, VALUE_BYTES, 10 + i, 0));
    rkv_rig_crash(rig, RKV_KILL);
    assert_int_equal(offset_of_value(log.text, 4), torn); /* the crash has made it whole again */
    RKV_DO(rig, rkv_rig_open(rig));
    RKV_DO(rig, rkv_rig_verify(rig, rkv_numbered(3).text, VALUE_BYTES, 13));
    RKV_EXPECT(rig, rkv_rig_verify(rig, rkv_numbered(4).text, VALUE_BYTES, 4), RKV_NOT_FOUND);
}

static void damage_before_the_last_group_is_named(void **state)
{
    struct rkv_rig *rig = *state;
    log_groups_and_die(rig, 40, false);
    const uint64_t groups[] = {0, 7, 31, 32, 38};
    const uint64_t places[] = {0, 17, 33, 45, 100}; /* in its head, and in its payload */
    for (size_t i = 0; i < RKV_COUNT(groups); i++) {
        const char *name = groups[i] < 32 ? "log/00.log" : "log/01.log";
        uint64_t start = groups[i] % 32 * BLOCK;
        for (size_t j = 0; j < RKV_COUNT(places); j++) {
            flip(file(rig, name).text, start + places[j], 1);
            expect_refused(rig, name, start);
            flip(file(rig, name).text, start + places[j], 1);
        }
    }
    assert_int_equal(unlink(file(rig, "log/00.log").text), 0);
    expect_refused(rig, "log/00.log", 0);
}

static void the_sync_marker_tells_damage_in_the_last_groups_from_a_torn_tail(void **state)
{
    struct rkv_rig *rig = *state;
    struct rkv_path log = file(rig, "log/00.log");
    log_groups_and_die(rig, 5, true);
    flip(log.text, offset_of_value(log.text, 4), 0);
    expect_refused(rig, "log/00.log", 4 * BLOCK);
    rkv_write_file(log.text, 3 * BLOCK, (struct rkv_bytes){zeros, sizeof zeros});
    expect_refused(rig, "log/00.log", 3 * BLOCK);
    assert_int_equal(truncate(log.text, BLOCK + 60), 0);
    expect_refused(rig, "log/00.log", BLOCK);
}

static void a_missing_or_older_tree_is_refused(void **state)
{
    struct rkv_rig *rig = *state;
    struct rkv_path tree = file(rig, "data.mdb");
    RKV_DO(rig, rkv_rig_open(rig));
    RKV_DO(rig, rkv_rig_close(rig));
    size_t bytes;
    char *older = rkv_read_file(tree.text, &bytes);
    RKV_DO(rig, rkv_rig_open(rig));
    RKV_DO(rig, rkv_rig_put(rig, "key", 1, 0, 0));
    RKV_DO(rig, rkv_rig_close(rig));
    rkv_write_file(tree.text, 0, (struct rkv_bytes){older, bytes});
    free(older);
    RKV_EXPECT(rig, rkv_rig_open(rig), RKV_CORRUPT);
    rkv_expect_text(rig->error.text, "older than the log");
    rkv_write_file(tree.text, 0, (struct rkv_bytes){zeros, sizeof zeros});
    expect_refused(rig, "data.mdb", 0);
    assert_int_equal(unlink(tree.text), 0);
    expect_refused(rig, "data.mdb", 0);
}

/* In one transaction, so that the file has one copy of each. */
static void store_keys(struct rkv_rig *rig)
{
    rig->options.sync = false;
    RKV_DO(rig, rkv_rig_open(rig));
    for (uint64_t i = 0; i < PAGE_KEYS; i++)
        RKV_DO(rig, rkv_rig_put(rig, rkv_numbered(i).text, VALUE_BYTES, i, 0));
    RKV_DO(rig, rkv_rig_close(rig));
}

static enum rkv_status verify(struct rkv_rig *rig, uint64_t number)
{
    return rkv_rig_verify(rig, rkv_numbered(number).text, VALUE_BYTES, number);
}

static void a_damaged_value_is_named_and_can_be_overwritten(void **state)
{
    struct rkv_rig *rig = *state;
    struct rkv_path tree = file(rig, "data.mdb");
    store_keys(rig);
    uint64_t offset = offset_of_value(tree.text, 200);
    flip(tree.text, offset + 50, 3);
    RKV_EXPECT(rig, rkv_disk_check(rig->data.text, &rig->error), RKV_CORRUPT);
    expect_named(rig, "data.mdb", offset);
    RKV_DO(rig, rkv_rig_open(rig));
    RKV_EXPECT(rig, verify(rig, 200), RKV_CORRUPT);
    expect_named(rig, "data.mdb", offset);
    uint64_t digest;
    uint64_t blobs;
    RKV_EXPECT(rig, rkv_rig_digest(rig, &digest, &blobs), RKV_CORRUPT);
    RKV_DO(rig, verify(rig, 199));

    char path[RKV_PATH_BYTES];
    RKV_DO(rig, rkv_disk_backup(rig->disk, path, &rig->error));
    RKV_AWAIT(rig, strcmp(rkv_rig_stat_text(rig, "backup_state").text, "running") != 0);
    rkv_expect_text(rkv_rig_stat_text(rig, "backup_error").text, "is damaged at offset");
    assert_int_equal(rkv_survey(file(rig, "backups").text).files, 0);

    RKV_DO(rig, rkv_rig_put(rig, rkv_numbered(200).text, VALUE_BYTES, 200, 0));
    RKV_DO(rig, rkv_rig_close(rig));
    RKV_DO(rig, rkv_disk_check(rig->data.text, &rig->error));
}

/* Returns how many of the keys gave an error. None may be wrong or missing. */
static uint64_t count_unreadable(struct rkv_rig *rig, uint64_t from, uint64_t to)
{
    uint64_t count = 0;
    for (uint64_t i = from; i < to; i++) {
        enum rkv_status status = verify(rig, i);
        if (status != RKV_OK)
            RKV_EXPECT(rig, status, RKV_CORRUPT);
        count += status != RKV_OK;
    }
    return count;
}

static void a_flipped_bit_in_a_record_is_never_a_miss_or_a_wrong_value(void **state)
{
    struct rkv_rig *rig = *state;
    struct rkv_path tree = file(rig, "data.mdb");
    uint64_t random = rkv_test_seed();
    store_keys(rig);
    RKV_DO(rig, rkv_rig_open(rig));
    size_t key_bytes = strlen(rkv_numbered(0).text);
    for (uint64_t round = 0; round < 3 * rkv_test_rounds(1); round++) {
        uint64_t number = 30 + rkv_random(&random) % (PAGE_KEYS - 60);
        uint64_t value = offset_of_value(tree.text, number);
        /* From LMDB's own 8 bytes of lengths and flags, through the key, to the value's start. */
        for (uint64_t at = value - sizeof(struct rkv_stored_head) - key_bytes - 8; at <= value;
             at++) {
            unsigned bit = rkv_random(&random) % 8;
            flip(tree.text, at, bit);
            count_unreadable(rig, number - 8, number + 8);
            flip(tree.text, at, bit);
        }
        flip(tree.text, value - sizeof(struct rkv_stored_head) - 1, 6);
        RKV_EXPECT(rig, verify(rig, number), RKV_CORRUPT);
        expect_named(rig, "data.mdb", value - sizeof(struct rkv_stored_head) - key_bytes);
        flip(tree.text, value - sizeof(struct rkv_stored_head) - 1, 6);
    }
}

static void a_page_of_zeros_or_noise_is_named_and_the_rest_is_served(void **state)
{
    struct rkv_rig *rig = *state;
    struct rkv_path tree = file(rig, "data.mdb");
    uint64_t random = rkv_test_seed();
    store_keys(rig);
    uint64_t page_bytes = (uint64_t)sysconf(_SC_PAGESIZE);
    uint64_t page = offset_of_value(tree.text, 200) / page_bytes * page_bytes;
    for (uint64_t round = 0; round <= 4 * rkv_test_rounds(1); round++) {
        char noise[BLOCK] = {0};
        if (round)
            rkv_fill(noise, sizeof noise, rkv_random(&random));
        rkv_write_file(tree.text, page, (struct rkv_bytes){noise, sizeof noise});
        RKV_EXPECT(rig, rkv_disk_check(rig->data.text, &rig->error), RKV_CORRUPT);
        expect_named(rig, "data.mdb", page);
        RKV_DO(rig, rkv_rig_open(rig));
        RKV_EXPECT(rig, verify(rig, 200), RKV_CORRUPT);
        if (!round)
            expect_named(rig, "data.mdb", page);
        assert_in_range(count_unreadable(rig, 100, 300), 1, page_bytes / VALUE_BYTES);
        uint64_t digest;
        uint64_t blobs;
        RKV_EXPECT(rig, rkv_rig_digest(rig, &digest, &blobs), RKV_CORRUPT);
        RKV_DO(rig, rkv_rig_close(rig));
    }
}

static void the_check_notices_a_key_that_a_page_has_lost(void **state)
{
    struct rkv_rig *rig = *state;
    struct rkv_path tree = file(rig, "data.mdb");
    store_keys(rig);
    uint64_t page_bytes = (uint64_t)sysconf(_SC_PAGESIZE);
    uint64_t page = offset_of_value(tree.text, 200) / page_bytes * page_bytes;
    size_t bytes;
    char *contents = rkv_read_file(tree.text, &bytes);
    uint16_t lower; /* where LMDB's table of the page's items ends */
    memcpy(&lower, contents + page + 12, sizeof lower);
    free(contents);
    lower -= 2;
    rkv_write_file(tree.text, page + 12, (struct rkv_bytes){&lower, sizeof lower});
    RKV_EXPECT(rig, rkv_disk_check(rig->data.text, &rig->error), RKV_CORRUPT);
    expect_named(rig, "data.mdb", page);
    rkv_expect_text(rig->error.text, "2 faults"); /* the page, and the count of keys */
}

static void a_damaged_short_or_missing_blob_is_named(void **state)
{
    struct rkv_rig *rig = *state;
    RKV_DO(rig, rkv_rig_open(rig));
    RKV_DO(rig, rkv_rig_put(rig, "long", RKV_MIB, 0, 0));
    glob_t found;
    assert_int_equal(glob(file(rig, "blobs/*").text, 0, NULL, &found), 0);
    const char *path = found.gl_pathv[0];
    assert_int_equal(truncate(path, 3 * RKV_BLOB_BLOCK_BYTES + 5), 0);
    RKV_EXPECT(rig, rkv_rig_verify(rig, "long", RKV_MIB, 0), RKV_CORRUPT);
    expect_named(rig, strrchr(path, '/'), 3 * RKV_BLOB_BLOCK_BYTES);
    flip(path, RKV_BLOB_BLOCK_BYTES + 5, 0);
    RKV_EXPECT(rig, rkv_rig_verify(rig, "long", RKV_MIB, 0), RKV_CORRUPT);
    expect_named(rig, strrchr(path, '/'), RKV_BLOB_BLOCK_BYTES);
    assert_int_equal(unlink(path), 0);
    RKV_EXPECT(rig, rkv_rig_verify(rig, "long", RKV_MIB, 0), RKV_CORRUPT);
    rkv_expect_text(rig->error.text, path);
    RKV_DO(rig, rkv_rig_close(rig));
    RKV_EXPECT(rig, rkv_disk_check(rig->data.text, &rig->error), RKV_CORRUPT);
    rkv_expect_text(rig->error.text, path);
    globfree(&found);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        RKV_SIMULATED(a_torn_tail_is_left_out_and_never_comes_back),
        RKV_SIMULATED(damage_before_the_last_group_is_named),
        RKV_SIMULATED(the_sync_marker_tells_damage_in_the_last_groups_from_a_torn_tail),
        RKV_SIMULATED(a_missing_or_older_tree_is_refused),
        RKV_SIMULATED(a_damaged_value_is_named_and_can_be_overwritten),
        RKV_SIMULATED(a_flipped_bit_in_a_record_is_never_a_miss_or_a_wrong_value),
        RKV_SIMULATED(a_page_of_zeros_or_noise_is_named_and_the_rest_is_served),
        RKV_SIMULATED(the_check_notices_a_key_that_a_page_has_lost),
        RKV_SIMULATED(a_damaged_short_or_missing_blob_is_named),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
