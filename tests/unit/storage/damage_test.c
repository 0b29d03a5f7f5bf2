/* Torn tails heal. Damage is named, and never served or skipped. */
#include <stdlib.h>
#include <unistd.h>

#include "server/storage/segment.h"
#include "tests/unit/storage/model.h"

#define VALUE_BYTES 100
#define BLOCK RKV_LOG_BLOCK_BYTES
#define PAGE_KEYS 400
#define TREE "index/0.mdb"

static const char zeros[2 * BLOCK];

static struct rkv_path file(const struct rkv_rig *rig, const char *name)
{
    return rkv_join(rig->data.text, name);
}

static uint64_t offset_of_value(const char *path, uint64_t seed)
{
    return rkv_find_value(path, seed).offset;
}

static struct rkv_file_place in_segments(const struct rkv_rig *rig, uint64_t seed)
{
    return rkv_find_value(file(rig, "segments/*").text, seed);
}

static void expect_named(const struct rkv_rig *rig, const char *name, uint64_t offset)
{
    char place[sizeof(struct rkv_path) + 64];
    rkv_format(place, sizeof place, "%s is damaged at offset %lu:", name, offset);
    rkv_expect_text(rig->error.text, place);
}

static void expect_refused(struct rkv_rig *rig, const char *name, uint64_t offset)
{
    uint64_t before = rkv_survey(file(rig, "segments").text).digest;
    RKV_EXPECT(rig, rkv_rig_check(rig), RKV_CORRUPT);
    expect_named(rig, name, offset);
    RKV_EXPECT(rig, rkv_rig_open(rig), RKV_CORRUPT);
    expect_named(rig, name, offset);
    assert_int_equal(rkv_survey(file(rig, "segments").text).digest, before);
}

/* Key N is alone in group N, which is block N of the log. A segment has 32 blocks. */
static void log_groups_and_die(struct rkv_rig *rig, uint64_t count, bool with_marker)
{
    RKV_DO(rig, rkv_rig_open(rig));
    for (uint64_t i = 0; i < count; i++)
        RKV_DO(rig, rkv_rig_put(rig, rkv_numbered(i).text, VALUE_BYTES, i, 0));
    rkv_rig_kill_marked(rig);
    if (!with_marker)
        assert_int_equal(unlink(file(rig, "SYNCED").text), 0);
}

static void a_torn_tail_is_left_out_and_never_comes_back(void **state)
{
    struct rkv_rig *rig = *state;
    log_groups_and_die(rig, 5, false);
    struct rkv_path log = in_segments(rig, 4).path;
    uint64_t torn = offset_of_value(log.text, 4);
    rkv_flip_bit(log.text, torn, 0);
    RKV_DO(rig, rkv_rig_check(rig));
    RKV_DO(rig, rkv_rig_open(rig));
    assert_int_equal(rkv_disk_keys(rig->disk), 4);

    /* The new boot logs just as much, so the old tail lies exactly where its next group would. */
    for (uint64_t i = 0; i < 4; i++)
        RKV_DO(rig, rkv_rig_put(rig, rkv_numbered(i).text, VALUE_BYTES, 10 + i, 0));
    rkv_rig_crash(rig, RKV_KILL);
    assert_int_equal(in_segments(rig, 4).offset, torn); /* the crash has made it whole again */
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
        struct rkv_path log = in_segments(rig, groups[i]).path;
        uint64_t start = groups[i] % 32 * BLOCK;
        for (size_t j = 0; j < RKV_COUNT(places); j++) {
            rkv_flip_bit(log.text, start + places[j], 1);
            expect_refused(rig, log.text, start);
            rkv_flip_bit(log.text, start + places[j], 1);
        }
    }
    struct rkv_path first = in_segments(rig, 0).path;
    assert_int_equal(unlink(first.text), 0);
    RKV_EXPECT(rig, rkv_rig_check(rig), RKV_CORRUPT);
    rkv_expect_text(rig->error.text, strrchr(first.text, '/') + 9);
    RKV_EXPECT(rig, rkv_rig_open(rig), RKV_CORRUPT);
    rkv_expect_text(rig->error.text, strrchr(first.text, '/') + 9);
}

static void the_sync_marker_tells_damage_in_the_last_groups_from_a_torn_tail(void **state)
{
    struct rkv_rig *rig = *state;
    log_groups_and_die(rig, 5, true);
    struct rkv_path log = in_segments(rig, 4).path;
    rkv_flip_bit(log.text, offset_of_value(log.text, 4), 0);
    expect_refused(rig, log.text, 4 * BLOCK);
    rkv_write_file(log.text, 3 * BLOCK, (struct rkv_bytes){zeros, sizeof zeros});
    expect_refused(rig, log.text, 3 * BLOCK);
    assert_int_equal(truncate(log.text, BLOCK + 60), 0);
    expect_refused(rig, log.text, BLOCK);
}

static void a_missing_or_older_tree_is_refused(void **state)
{
    struct rkv_rig *rig = *state;
    struct rkv_path tree = file(rig, TREE);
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
    rkv_expect_text(rig->error.text, "older than the manifest");
    rkv_write_file(tree.text, 0, (struct rkv_bytes){zeros, sizeof zeros});
    expect_refused(rig, TREE, 0);
    assert_int_equal(unlink(tree.text), 0);
    expect_refused(rig, TREE, 0);
}

static void one_copy_of_the_manifest_is_enough_and_an_older_one_is_refused(void **state)
{
    struct rkv_rig *rig = *state;
    struct rkv_path manifest = file(rig, "MANIFEST");
    RKV_DO(rig, rkv_rig_open(rig));
    RKV_DO(rig, rkv_rig_put(rig, "key", 1, 0, 0));
    RKV_DO(rig, rkv_rig_close(rig));
    size_t bytes;
    char *older = rkv_read_file(manifest.text, &bytes);
    for (uint64_t copy = 0; copy < 2; copy++) {
        rkv_flip_bit(manifest.text, copy * BLOCK + 40, 0);
        RKV_DO(rig, rkv_rig_open(rig));
        RKV_DO(rig, rkv_rig_verify(rig, "key", 1, 0));
        RKV_DO(rig, rkv_rig_close(rig));
    }
    rkv_write_file(manifest.text, 0, (struct rkv_bytes){older, bytes});
    free(older);
    RKV_EXPECT(rig, rkv_rig_open(rig), RKV_CORRUPT);
    rkv_expect_text(rig->error.text, "older than the log");
    rkv_write_file(manifest.text, 0, (struct rkv_bytes){zeros, sizeof zeros});
    expect_refused(rig, "MANIFEST", 0);
    assert_int_equal(unlink(manifest.text), 0);
    expect_refused(rig, "MANIFEST", 0);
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

struct damage_count {
    uint64_t sound, damaged;
};

static bool count_item(struct rkv_disk_job *job, const struct rkv_disk_item *item)
{
    struct damage_count *count = RKV_CONTAINER(job, struct rkv_test_job, job)->context;
    count->sound += !item->damage;
    count->damaged += item->damage && strstr(item->damage, "\"damaged\"") && !item->value.size;
    return true;
}

static void expect_one_damaged(struct rkv_rig *rig, uint64_t bytes, bool scan_notices)
{
    RKV_EXPECT(rig, rkv_rig_verify(rig, "damaged", bytes, 1000), RKV_CORRUPT);
    rkv_expect_text(rig->error.text, "key \"damaged\"");
    RKV_DO(rig, rkv_rig_verify(rig, "sound", bytes, 1001));
    struct damage_count count = {0};
    struct rkv_test_job scan = {
        .job = {.kind = RKV_JOB_SCAN, .with_values = true, .visit = count_item}, .context = &count};
    RKV_DO(rig, rkv_rig_run(rig, &scan));
    assert_int_equal(count.damaged, scan_notices);
    assert_int_equal(count.sound + count.damaged, 2);
}

static void a_damaged_value_is_named_stops_no_scan_or_backup_and_can_be_overwritten(void **state)
{
    struct rkv_rig *rig = *state;
    const uint64_t sizes[] = {VALUE_BYTES, 5000, 2 * RKV_INLINE_BYTES_MAX};
    for (const uint64_t *bytes = sizes; bytes < sizes + RKV_COUNT(sizes); bytes++) {
        bool indexed = *bytes <= RKV_INDEXED_BYTES_MAX;
        RKV_DO(rig, rkv_rig_open(rig));
        RKV_DO(rig, rkv_rig_put(rig, "damaged", *bytes, 1000, 0));
        RKV_DO(rig, rkv_rig_put(rig, "sound", *bytes, 1001, 0));
        RKV_DO(rig, rkv_rig_close(rig));
        struct rkv_file_place place =
            indexed ? rkv_find_value(file(rig, TREE).text, 1000) : in_segments(rig, 1000);
        rkv_flip_bit(place.path.text, place.offset + 50, 3);
        RKV_EXPECT(rig, rkv_rig_check(rig), RKV_CORRUPT);
        expect_named(rig, place.path.text, place.offset);
        rkv_expect_text(rig->error.text, "key \"damaged\"");
        RKV_DO(rig, rkv_rig_open(rig));
        RKV_EXPECT(rig, rkv_rig_verify(rig, "damaged", *bytes, 1000), RKV_CORRUPT);
        expect_named(rig, place.path.text, place.offset);
        expect_one_damaged(rig, *bytes, *bytes <= RKV_INLINE_BYTES_MAX);

        char path[RKV_PATH_BYTES];
        RKV_DO(rig, rkv_disk_backup(rig->disk, path, &rig->error));
        RKV_AWAIT(rig, strcmp(rkv_rig_stat_text(rig, "backup_state").text, "running") != 0);
        assert_string_equal(rkv_rig_stat_text(rig, "backup_state").text, "done");
        assert_int_equal(rkv_rig_stat(rig, "backup_damaged_keys"), 1);

        /* The backup has the key as damaged, since a miss would pass for the truth. */
        const char *directories[] = {rig->data.text, path};
        for (size_t i = 0; i < RKV_COUNT(directories); i++) {
            rig->options.directory = directories[i];
            if (i) {
                RKV_DO(rig, rkv_rig_open(rig));
                expect_one_damaged(rig, *bytes, true);
            }
            RKV_DO(rig, rkv_rig_put(rig, "damaged", *bytes, 1002, 0));
            RKV_DO(rig, rkv_rig_verify(rig, "damaged", *bytes, 1002));
            RKV_DO(rig, rkv_rig_close(rig));
            RKV_DO(rig, rkv_rig_check(rig));
        }
        rig->options.directory = rig->data.text;
        rkv_remove_tree(rig->data.text);
    }
}

/* It must neither copy the value under a new checksum, nor drop the segment that has it. */
static void the_collector_leaves_a_damaged_value_damaged_and_moves_the_rest(void **state)
{
    struct rkv_rig *rig = *state;
    const uint64_t keys = 400, bytes = 3000;
    rig->options.sync = false;
    rig->options.log_bytes_max = RKV_SMALL_LOG;
    RKV_DO(rig, rkv_rig_open(rig));
    for (uint64_t i = 0; i < keys; i++)
        RKV_DO(rig, rkv_rig_put(rig, rkv_numbered(i).text, bytes, i, 0));
    RKV_DO(rig, rkv_rig_close(rig));
    struct rkv_file_place place = in_segments(rig, 200);
    rkv_flip_bit(place.path.text, place.offset + 50, 3);
    RKV_DO(rig, rkv_rig_open(rig));
    for (uint64_t i = 0; i < keys; i++)
        if (i % 20)
            RKV_DO(rig, rkv_rig_delete(rig, rkv_numbered(i).text));
    RKV_DO(rig, rkv_rig_checkpoint(rig));
    RKV_AWAIT(rig, rkv_rig_stat(rig, "disk_garbage_bytes") < RKV_SEGMENT_BYTES_MIN);
    RKV_DO(rig, rkv_rig_checkpoint(rig));
    assert_true(rkv_rig_stat(rig, "collector_moved_bytes") > 0);
    for (uint64_t i = 0; i < keys; i += 20)
        RKV_EXPECT(rig, rkv_rig_verify(rig, rkv_numbered(i).text, bytes, i),
                   i == 200 ? RKV_CORRUPT : RKV_OK);
    expect_named(rig, place.path.text, place.offset);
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
    struct rkv_path tree = file(rig, TREE);
    uint64_t random = rkv_test_seed();
    store_keys(rig);
    RKV_DO(rig, rkv_rig_open(rig));
    size_t key_bytes = sizeof(uint16_t) + strlen(rkv_numbered(0).text); /* with its namespace */
    for (uint64_t round = 0; round < 3 * rkv_test_rounds(1); round++) {
        uint64_t number = 30 + rkv_random(&random) % (PAGE_KEYS - 60);
        uint64_t value = offset_of_value(tree.text, number);
        /* From LMDB's own 8 bytes of lengths and flags, through the key, to the value's start. */
        for (uint64_t at = value - sizeof(struct rkv_stored_head) - key_bytes - 8; at <= value;
             at++) {
            unsigned bit = rkv_random(&random) % 8;
            rkv_flip_bit(tree.text, at, bit);
            count_unreadable(rig, number - 8, number + 8);
            rkv_flip_bit(tree.text, at, bit);
        }
        rkv_flip_bit(tree.text, value - sizeof(struct rkv_stored_head) - 1, 6);
        RKV_EXPECT(rig, verify(rig, number), RKV_CORRUPT);
        expect_named(rig, TREE, value - sizeof(struct rkv_stored_head) - key_bytes);
        rkv_flip_bit(tree.text, value - sizeof(struct rkv_stored_head) - 1, 6);
    }
}

static void a_page_of_zeros_or_noise_is_named_and_the_rest_is_served(void **state)
{
    struct rkv_rig *rig = *state;
    struct rkv_path tree = file(rig, TREE);
    uint64_t random = rkv_test_seed();
    store_keys(rig);
    uint64_t page_bytes = (uint64_t)sysconf(_SC_PAGESIZE);
    uint64_t page = offset_of_value(tree.text, 200) / page_bytes * page_bytes;
    for (uint64_t round = 0; round <= 4 * rkv_test_rounds(1); round++) {
        char noise[BLOCK] = {0};
        if (round)
            rkv_fill(noise, sizeof noise, rkv_random(&random));
        rkv_write_file(tree.text, page, (struct rkv_bytes){noise, sizeof noise});
        RKV_EXPECT(rig, rkv_rig_check(rig), RKV_CORRUPT);
        expect_named(rig, TREE, page);
        RKV_DO(rig, rkv_rig_open(rig));
        RKV_EXPECT(rig, verify(rig, 200), RKV_CORRUPT);
        if (!round)
            expect_named(rig, TREE, page);
        assert_in_range(count_unreadable(rig, 100, 300), 1, page_bytes / VALUE_BYTES);
        uint64_t digest;
        RKV_EXPECT(rig, rkv_rig_digest(rig, &digest), RKV_CORRUPT);
        RKV_DO(rig, rkv_rig_close(rig));
    }
}

static void the_check_notices_a_key_that_a_page_has_lost(void **state)
{
    struct rkv_rig *rig = *state;
    struct rkv_path tree = file(rig, TREE);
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
    RKV_EXPECT(rig, rkv_rig_check(rig), RKV_CORRUPT);
    expect_named(rig, TREE, page);
}

static void a_damaged_short_or_missing_blob_is_named(void **state)
{
    struct rkv_rig *rig = *state;
    RKV_DO(rig, rkv_rig_open(rig));
    RKV_DO(rig, rkv_rig_put(rig, "long", RKV_MIB, 0, 0));
    RKV_DO(rig, rkv_rig_checkpoint(rig));
    struct rkv_file_place value = in_segments(rig, 0);
    const char *path = value.path.text;
    assert_int_equal(truncate(path, (off_t)(value.offset + 20 * RKV_BLOCK_BYTES + 5)), 0);
    RKV_EXPECT(rig, rkv_rig_verify(rig, "long", RKV_MIB, 0), RKV_CORRUPT);
    expect_named(rig, path, value.offset + 16 * RKV_BLOCK_BYTES); /* where that read began */
    rkv_expect_text(rig->error.text, "cut short");
    rkv_flip_bit(path, value.offset + RKV_BLOCK_BYTES + 5, 0);
    RKV_DO(rig, rkv_rig_close(rig));
    assert_int_equal(truncate(path, 2 * RKV_MIB), 0);
    RKV_DO(rig, rkv_rig_open(rig));
    RKV_EXPECT(rig, rkv_rig_verify(rig, "long", RKV_MIB, 0), RKV_CORRUPT);
    rkv_expect_text(rig->error.text, "a block fails its checksum");
    RKV_DO(rig, rkv_rig_close(rig));
    RKV_EXPECT(rig, rkv_rig_check(rig), RKV_CORRUPT);
    expect_named(rig, path, value.offset + RKV_BLOCK_BYTES);

    char id[17];
    rkv_format(id, sizeof id, "%.16s", strrchr(path, '/') + 1);
    assert_int_equal(unlink(path), 0);
    RKV_EXPECT(rig, rkv_rig_check(rig), RKV_CORRUPT);
    rkv_expect_text(rig->error.text, id);
    RKV_DO(rig, rkv_rig_open(rig));
    RKV_EXPECT(rig, rkv_rig_verify(rig, "long", RKV_MIB, 0), RKV_CORRUPT);
    rkv_expect_text(rig->error.text, id);
    RKV_DO(rig, rkv_rig_delete(rig, "long"));
    RKV_DO(rig, rkv_rig_close(rig));
    RKV_DO(rig, rkv_rig_check(rig));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        RKV_SIMULATED(a_torn_tail_is_left_out_and_never_comes_back),
        RKV_SIMULATED(damage_before_the_last_group_is_named),
        RKV_SIMULATED(the_sync_marker_tells_damage_in_the_last_groups_from_a_torn_tail),
        RKV_SIMULATED(a_missing_or_older_tree_is_refused),
        RKV_SIMULATED(one_copy_of_the_manifest_is_enough_and_an_older_one_is_refused),
        RKV_SIMULATED(a_damaged_value_is_named_stops_no_scan_or_backup_and_can_be_overwritten),
        RKV_SIMULATED(the_collector_leaves_a_damaged_value_damaged_and_moves_the_rest),
        RKV_SIMULATED(a_flipped_bit_in_a_record_is_never_a_miss_or_a_wrong_value),
        RKV_SIMULATED(a_page_of_zeros_or_noise_is_named_and_the_rest_is_served),
        RKV_SIMULATED(the_check_notices_a_key_that_a_page_has_lost),
        RKV_SIMULATED(a_damaged_short_or_missing_blob_is_named),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
