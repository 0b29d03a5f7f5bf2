/* After a repair every key is right, or the list owns up to it: a key that is missing is "lost" or
 * within a "gap", and one that has an older value, or had been deleted, is "doubtful". */
#include <errno.h>
#include <glob.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "server/runtime/report.h"
#include "server/storage/pages.h"
#include "tests/unit/storage/rig.h"

#define KEYS 240
#define LONG_KEY_BYTES 1000
#define ROUNDS 3
#define BLOCK RKV_LOG_BLOCK_BYTES

struct known_key {
    char name[LONG_KEY_BYTES + 1];
    struct rkv_found found; /* version 0: it has been deleted */
};

static struct known_key known[KEYS];
static size_t known_count;

struct salvage {
    uint64_t right, lost, doubtful, in_gaps; /* keys; one that is right may be doubtful too */
    uint64_t lines;
};

static struct rkv_path file(const struct rkv_rig *rig, const char *name)
{
    return rkv_join(rig->data.text, name);
}

static uint64_t seed_of(uint64_t key, uint64_t round)
{
    return 1000 * (round + 1) + key;
}

static uint64_t size_of(uint64_t key)
{
    return key % 60 == 7 ? RKV_INLINE_BYTES_MAX + 1 : key % 2 ? 700 : 100;
}

static void learn(struct rkv_rig *rig, size_t count)
{
    for (known_count = 0; known_count < count; known_count++) {
        struct known_key *key = &known[known_count];
        assert_in_range(rkv_rig_get(rig, rkv_text(key->name), &key->found), RKV_OK, RKV_NOT_FOUND);
    }
}

/* Round 0 writes every key, and each later one changes some. Every long value is appended to. */
static void write_round(struct rkv_rig *rig, uint64_t round)
{
    for (uint64_t i = 0; i < KEYS; i++) {
        char *name = known[i].name;
        size_t length =
            rkv_format(name, sizeof known->name, "%s", rkv_numbered(i - (i % 16 == 1)).text);
        if (i % 16 < 2) /* pairs that differ only in their last part */
            rkv_format(name + length, sizeof known->name - length, "%0*lu",
                       (int)(LONG_KEY_BYTES - length), i);
        uint64_t bytes = size_of(i);
        if (round && bytes > RKV_INLINE_BYTES_MAX)
            RKV_DO(rig, rkv_rig_extend(rig, name, bytes + 3000 * (round - 1), bytes + 3000 * round,
                                       seed_of(i, 0)));
        else if (round && i % 11 == round)
            RKV_DO(rig, rkv_rig_delete(rig, name));
        else if (!round || i % 7 == round)
            RKV_DO(rig, rkv_rig_put(rig, name, bytes, seed_of(i, round), i % 5 ? 0 : 5000 + round));
    }
}

/* Leaves the last round in the log. */
static void write_history(struct rkv_rig *rig)
{
    RKV_DO(rig, rkv_rig_open(rig));
    for (uint64_t round = 0; round < ROUNDS; round++) {
        RKV_DO(rig, rkv_rig_checkpoint(rig));
        write_round(rig, round);
    }
    learn(rig, KEYS);
    rkv_rig_kill_marked(rig);
}

static bool is_listed(const char *list, const char *word, const char *key)
{
    char line[LONG_KEY_BYTES + 32];
    rkv_format(line, sizeof line, "%s \"%s\"\n", word, key);
    return strstr(list, line);
}

/* The keys here need no escapes, and a gap ends only at sound ones. */
static bool is_in_gap(const char *list, const char *key)
{
    for (const char *at = list; (at = strstr(at, "gap \""));) {
        struct rkv_bytes after = {at += strlen("gap \""), 0};
        at += after.size = strcspn(at, "\"");
        struct rkv_bytes before = {at += strlen("\" \""), 0};
        before.size = strcspn(at, "\"");
        if (rkv_bytes_compare(after, rkv_text(key)) < 0 &&
            (!before.size || rkv_bytes_compare(rkv_text(key), before) < 0))
            return true;
    }
    return false;
}

static struct salvage compare(struct rkv_rig *rig, const char *list)
{
    struct salvage salvage = {0};
    uint64_t present = 0;
    for (const struct known_key *key = known; key < known + known_count; key++) {
        struct rkv_found found;
        enum rkv_status status = rkv_rig_get(rig, rkv_text(key->name), &found);
        if (status != RKV_NOT_FOUND)
            RKV_DO(rig, status);
        present += status == RKV_OK;
        bool doubtful = is_listed(list, "doubtful", key->name);
        salvage.doubtful += doubtful;
        if (memcmp(&found, &key->found, RKV_FOUND_PREDICTED_BYTES) == 0)
            salvage.right++;
        else if (status == RKV_OK && !doubtful)
            fail_msg("%.12s has an older value in silence. The list:\n%.300s", key->name, list);
        else if (status != RKV_OK && is_listed(list, "lost", key->name))
            salvage.lost++;
        else if (status != RKV_OK && is_in_gap(list, key->name))
            salvage.in_gaps++;
        else if (status != RKV_OK)
            fail_msg("%.12s is lost in silence. The list:\n%.300s", key->name, list);
    }
    assert_int_equal(rkv_disk_keys(rig->disk), present);
    for (const char *at = list; (at = strchr(at, '\n')); at++)
        salvage.lines++;
    return salvage;
}

static struct salvage repair(struct rkv_rig *rig)
{
    struct rkv_path target = rkv_join(rig->root.text, "repaired");
    char *list = NULL;
    size_t list_bytes;
    FILE *stream = open_memstream(&list, &list_bytes);
    assert_non_null(stream);
    RKV_DO(rig, rkv_disk_repair(&rig->options, target.text, stream, &rig->error));
    assert_int_equal(fclose(stream), 0);

    struct rkv_disk_options damaged = rig->options;
    rig->options.directory = target.text;
    rig->options.more_directories = NULL;
    RKV_DO(rig, rkv_rig_check(rig));
    RKV_DO(rig, rkv_rig_open(rig));
    struct salvage salvage = compare(rig, list);
    RKV_DO(rig, rkv_rig_close(rig));
    rig->options = damaged;
    rkv_remove_tree(target.text);
    free(list);
    return salvage;
}

static struct salvage check_and_repair(struct rkv_rig *rig)
{
    uint64_t before = rkv_survey(rig->data.text).digest;
    RKV_EXPECT(rig, rkv_rig_check(rig), RKV_CORRUPT);
    struct salvage salvage = repair(rig);
    assert_int_equal(rkv_survey(rig->data.text).digest, before);
    return salvage;
}

/* Flips a bit of the value, in every copy that files have of it. */
static void damage_value(const struct rkv_rig *rig, const char *files, uint64_t seed)
{
    char start[8];
    rkv_fill(start, sizeof start, seed);
    glob_t found;
    assert_int_equal(glob(file(rig, files).text, 0, NULL, &found), 0);
    for (size_t i = 0; i < found.gl_pathc; i++) {
        size_t bytes = 0;
        char *contents = rkv_read_file(found.gl_pathv[i], &bytes);
        for (const char *at = contents;
             (at = memmem(at, bytes - (size_t)(at - contents), start, sizeof start)); at++)
            rkv_flip_bit(found.gl_pathv[i], (uint64_t)(at - contents) + 9, 0);
        free(contents);
    }
    globfree(&found);
}

/* Zeros every page of a tree that has this value, the pages that are free too. */
static void zero_pages(const char *path, uint64_t seed)
{
    static const char zeros[BLOCK];
    char start[8];
    rkv_fill(start, sizeof start, seed);
    uint64_t page_bytes = (uint64_t)sysconf(_SC_PAGESIZE);
    size_t bytes = 0;
    char *contents = rkv_read_file(path, &bytes);
    for (uint64_t at = 0; at < bytes; at += page_bytes)
        if (memmem(contents + at, rkv_min(page_bytes, bytes - at), start, sizeof start))
            rkv_write_file(path, at, (struct rkv_bytes){zeros, sizeof zeros});
    free(contents);
}

static void a_sound_directory_is_copied_whole_and_no_target_is_overwritten(void **state)
{
    struct rkv_rig *rig = *state;
    rig->options.trees = 3;
    rkv_rig_use_drives(rig, 2);
    write_history(rig);
    struct salvage salvage = repair(rig);
    assert_true(salvage.right == KEYS && salvage.lines == 0);

    struct rkv_path target = rkv_join(rig->root.text, "taken");
    RKV_DO(rig, rkv_disk_repair(&rig->options, target.text, stdout, &rig->error));
    uint64_t before = rkv_survey(target.text).digest;
    RKV_EXPECT(rig, rkv_disk_repair(&rig->options, target.text, stdout, &rig->error), RKV_INVALID);
    assert_int_equal(rkv_survey(target.text).digest, before);
}

static void a_damaged_value_of_any_size_costs_its_key_alone(void **state)
{
    struct rkv_rig *rig = *state;
    write_history(rig);
    damage_value(rig, "index/*.mdb", seed_of(8, 1));
    damage_value(rig, "segments/*", seed_of(15, 1));
    damage_value(rig, "segments/*", seed_of(67, 0));
    struct salvage salvage = check_and_repair(rig);
    assert_true(salvage.right == KEYS - 3 && salvage.lost == 3 && salvage.lines == 3);
}

static void a_damaged_page_costs_its_keys_and_the_segments_name_some(void **state)
{
    struct rkv_rig *rig = *state;
    write_history(rig);
    zero_pages(file(rig, "index/0.mdb").text, seed_of(104, 0));
    struct salvage salvage = check_and_repair(rig);
    assert_true(salvage.lost > 0 && salvage.in_gaps > 0 && salvage.doubtful == 0);
    assert_in_range(salvage.lost + salvage.in_gaps, 1, (uint64_t)sysconf(_SC_PAGESIZE) / 64);
}

/* The long keys of its links are found, and must not be taken for the end of the loss. */
static void a_page_that_has_lost_its_last_keys_is_a_gap_to_its_end(void **state)
{
    struct rkv_rig *rig = *state;
    RKV_DO(rig, rkv_rig_open(rig));
    write_round(rig, 0);
    learn(rig, KEYS);
    RKV_DO(rig, rkv_rig_close(rig));
    uint64_t page_bytes = (uint64_t)sysconf(_SC_PAGESIZE), lost = 0;
    for (uint64_t key = 2; key < KEYS; key += 32) {
        struct rkv_file_place place =
            rkv_find_value(file(rig, "index/0.mdb").text, seed_of(key, 0));
        uint64_t at =
            place.offset / page_bytes * page_bytes + 12; /* where its table of items ends */
        size_t bytes;
        char *contents = rkv_read_file(place.path.text, &bytes);
        uint16_t lower;
        memcpy(&lower, contents + at, sizeof lower);
        rkv_write_file(place.path.text, at, (struct rkv_bytes){&(uint16_t){lower - 4}, 2});
        lost += KEYS - check_and_repair(rig).right;
        rkv_write_file(place.path.text, at, (struct rkv_bytes){&lower, sizeof lower});
        free(contents);
    }
    assert_true(lost > 0);
}

static void a_deleted_tree_costs_none_of_the_others_keys(void **state)
{
    struct rkv_rig *rig = *state;
    rig->options.trees = 3;
    write_history(rig);
    assert_int_equal(unlink(file(rig, "index/1.mdb").text), 0);
    uint64_t others = 0;
    for (size_t i = 0; i < KEYS; i++)
        others += rkv_tree_of(rkv_text(known[i].name), 3) != 1;
    struct salvage salvage = check_and_repair(rig);
    assert_true(salvage.right >= others && salvage.lost > 0 && salvage.doubtful == 0);
}

static void damage_in_the_log_costs_a_value_or_makes_what_is_older_doubtful(void **state)
{
    static const char zeros[BLOCK];
    struct rkv_rig *rig = *state;
    write_history(rig);
    struct rkv_file_place place = rkv_find_value(file(rig, "segments/*").text, seed_of(100, 2));
    rkv_flip_bit(place.path.text, place.offset, 0);
    struct salvage salvage = check_and_repair(rig);
    assert_true(salvage.right == KEYS - 1 && salvage.lost == 1 && salvage.lines == 1);

    /* Its key, and then its whole group. Only keys that were put after it are beyond doubt. */
    for (int whole = 0; whole < 2; whole++) {
        if (whole)
            rkv_write_file(place.path.text, place.offset / BLOCK * BLOCK,
                           (struct rkv_bytes){zeros, sizeof zeros});
        else
            rkv_flip_bit(place.path.text, place.offset - 1, 0);
        salvage = check_and_repair(rig);
        assert_int_equal(salvage.right, KEYS - 1);
        assert_in_range(salvage.doubtful, 1, KEYS - KEYS / 5);
    }
    assert_int_equal(unlink(place.path.text), 0);
    assert_true(check_and_repair(rig).doubtful > 0);
}

static void without_the_manifest_the_index_is_kept_and_doubted(void **state)
{
    struct rkv_rig *rig = *state;
    rig->options.trees = 3;
    rkv_rig_use_drives(rig, 2);
    write_history(rig);
    assert_int_equal(unlink(file(rig, "MANIFEST").text), 0);
    struct salvage salvage = check_and_repair(rig);
    assert_true(salvage.right > KEYS * 2 / 3 && salvage.lost == 0);
}

static void a_missing_drive_costs_the_values_that_it_held(void **state)
{
    struct rkv_rig *rig = *state;
    rig->options.log_bytes_max = RKV_MIB;
    rkv_rig_use_drives(rig, 2);
    write_history(rig);
    rkv_rig_use_drives(rig, 1);
    assert_true(check_and_repair(rig).lost > 0);

    /* After a clean stop, nothing of the log is missed. */
    rkv_rig_use_drives(rig, 2);
    RKV_DO(rig, rkv_rig_open(rig));
    RKV_DO(rig, rkv_rig_close(rig));
    rkv_rig_use_drives(rig, 1);
    struct salvage salvage = check_and_repair(rig);
    assert_true(salvage.lost > 0 && salvage.right > KEYS / 2 && salvage.lines == salvage.lost);
}

/* The sync marker may lag, so the end of the log can be on the missing drive with no trace here. */
static void a_missing_drive_may_have_held_the_end_of_the_log(void **state)
{
    struct rkv_rig *rig = *state;
    rig->options.log_bytes_max = RKV_MIB;
    rkv_rig_use_drives(rig, 2);
    RKV_DO(rig, rkv_rig_open(rig));
    rkv_format(known->name, sizeof known->name, "key");
    for (uint64_t i = 0; i < 40; i++) /* a block each, of which a segment has 32 */
        RKV_DO(rig, rkv_rig_put(rig, known->name, 100, i, 0));
    learn(rig, 1);
    rkv_rig_crash(rig, RKV_KILL);
    assert_int_equal(unlink(file(rig, "SYNCED").text), 0);
    rkv_rig_use_drives(rig, 1);
    struct salvage salvage = check_and_repair(rig);
    assert_true(salvage.right == 0 && salvage.doubtful == 1);
}

/* ---- Any damage */

/* Damages a byte that is not zero, or its block. Returns whether it has. */
static bool damage_at_random(const char *path, const char *contents, size_t bytes, uint64_t *random)
{
    uint64_t at = 0;
    for (unsigned tries = 0; tries < 1000 && !contents[at = rkv_random(random) % bytes]; tries++)
        continue;
    char noise[BLOCK] = {0};
    uint64_t how = rkv_random(random) % 8;
    if (how == 0)
        rkv_fill(noise, sizeof noise, rkv_random(random));
    uint64_t start = at - at % BLOCK;
    if (contents[at] && how < 2)
        rkv_write_file(path, start, (struct rkv_bytes){noise, rkv_min(BLOCK, bytes - start)});
    else if (contents[at])
        rkv_flip_bit(path, at, rkv_random(random) % 8);
    return contents[at];
}

static void damage_anywhere(struct rkv_rig *rig, const char *const *patterns, uint64_t count)
{
    uint64_t random = rkv_test_seed(), noticed = 0;
    for (uint64_t i = 0; i < count * rkv_test_rounds(1);) {
        glob_t found;
        assert_int_equal(glob(file(rig, patterns[i % 2]).text, 0, NULL, &found), 0);
        const char *path = found.gl_pathv[rkv_random(&random) % found.gl_pathc];
        size_t bytes = 0;
        char *contents = rkv_read_file(path, &bytes);
        if (damage_at_random(path, contents, bytes, &random)) {
            bool sound = rkv_rig_check(rig) == RKV_OK;
            struct salvage salvage = repair(rig);
            assert_true(!sound || (salvage.right == known_count && salvage.lines == 0));
            rkv_write_file(path, 0, (struct rkv_bytes){contents, bytes});
            noticed += !sound;
            i++;
        }
        free(contents);
        globfree(&found);
    }
    assert_true(noticed > 0);
}

static void damage_anywhere_is_harmless_or_is_found_and_owned_up_to(void **state)
{
    struct rkv_rig *rig = *state;
    rig->options.trees = 2;
    write_history(rig);
    rkv_trace_free(rkv_sim_stop());
    damage_anywhere(rig, (const char *[]){"index/*.mdb", "segments/*"}, 100);
}

/* ---- LMDB's list of free pages */

struct free_list {
    struct rkv_page_walk walk;
    uint64_t offsets[64]; /* of the numbers of the pages */
    size_t count;
};

static bool note_free_pages(struct rkv_page_walk *walk, struct rkv_bytes key, struct rkv_bytes data)
{
    (void)key;
    struct free_list *list = RKV_CONTAINER(walk, struct free_list, walk);
    uint64_t count, offset = (uint64_t)((const char *)data.data - walk->pages->map);
    memcpy(&count, data.data, sizeof count);
    for (uint64_t i = 1; i <= count && list->count < RKV_COUNT(list->offsets); i++)
        list->offsets[list->count++] = offset + i * sizeof count;
    return true;
}

static struct free_list find_free_pages(const char *path)
{
    size_t bytes = 0;
    char *contents = rkv_read_file(path, &bytes);
    struct rkv_pages pages = {contents, (uint64_t)sysconf(_SC_PAGESIZE), 0};
    pages.count = bytes / pages.page_bytes;
    struct rkv_meta meta = rkv_pages_meta(&pages, rkv_pages_newest_meta(&pages));
    struct free_list list = {.walk = {.pages = &pages, .item = note_free_pages}};
    assert_true(rkv_pages_walk(&list.walk, &meta.free) && list.count > 0);
    free(contents);
    list.walk.pages = NULL;
    return list;
}

static void flip_free_pages(struct rkv_rig *rig)
{
    struct rkv_path tree = file(rig, "index/0.mdb"), saved = rkv_join(rig->root.text, "saved");
    struct free_list list = find_free_pages(tree.text);
    uint64_t random = rkv_test_seed();
    rkv_trace_free(rkv_sim_stop());
    rkv_copy_tree(rig->data.text, saved.text);
    for (unsigned round = 0; round < 6 * rkv_test_rounds(1); round++) {
        rkv_flip_bit(tree.text, list.offsets[rkv_random(&random) % list.count], round % 6);
        RKV_EXPECT(rig, rkv_rig_check(rig), RKV_CORRUPT);
        rkv_expect_text(rig->error.text, "0.mdb is damaged");

        /* A write may be logged, but must never reach the tree. */
        struct rkv_found before = known->found;
        enum rkv_status status = rkv_rig_open(rig);
        if (status == RKV_OK) {
            RKV_DO(rig, rkv_rig_put(rig, known->name, 100, round, 0));
            RKV_EXPECT(rig, rkv_rig_checkpoint(rig), RKV_CORRUPT);
            RKV_EXPECT(rig, rkv_rig_put(rig, known->name, 100, round, 0), RKV_IO);
            learn(rig, 1);
            known_count = KEYS;
            assert_int_equal(compare(rig, "").right, KEYS);
            RKV_EXPECT(rig, rkv_rig_close(rig), RKV_IO);
        } else {
            RKV_EXPECT(rig, status, RKV_CORRUPT);
        }
        rkv_expect_text(rig->error.text, "--repair");
        struct salvage salvage = repair(rig);
        assert_true(salvage.right == KEYS && salvage.lines == 0);
        known->found = before;
        rkv_remove_tree(rig->data.text);
        rkv_copy_tree(saved.text, rig->data.text);
    }
}

static void a_flipped_bit_among_the_free_pages_is_found_and_never_written_by(void **state)
{
    struct rkv_rig *rig = *state;
    write_history(rig);
    RKV_DO(rig, rkv_rig_open(rig));
    RKV_DO(rig, rkv_rig_close(rig));
    flip_free_pages(rig);
}

/* Then the manifest has no sum of them. */
static void so_too_after_a_crash_within_a_checkpoint(void **state)
{
    struct rkv_rig *rig = *state;
    write_history(rig);
    rkv_sim_fail(RKV_SIM_WRITE, "MANIFEST", EIO);
    RKV_EXPECT(rig, rkv_rig_open(rig), RKV_IO);
    flip_free_pages(rig);
}

/* ---- Format 1 */

static void place_fixture(struct rkv_rig *rig)
{
    const char *names[] = {"folded",  "empty",   "pieces",      "blob",  "expiring",
                           "retimed", "deleted", "overwritten", "logged"};
    for (size_t i = 0; i < RKV_COUNT(names); i++)
        rkv_format(known[i].name, sizeof known->name, "%s", names[i]);
    rkv_copy_tree(RKV_FIXTURES "/format-1", rig->data.text);
    RKV_DO(rig, rkv_rig_open(rig));
    learn(rig, RKV_COUNT(names));
    RKV_DO(rig, rkv_rig_close(rig));
    rkv_remove_tree(rig->data.text);
    rkv_copy_tree(RKV_FIXTURES "/format-1", rig->data.text);
}

static void format_1_is_repaired_into_the_present_format(void **state)
{
    struct rkv_rig *rig = *state;
    place_fixture(rig);
    assert_int_equal(repair(rig).right, known_count);
    damage_value(rig, "data.mdb", 1);
    damage_value(rig, "data.mdb", 2);
    damage_value(rig, "blobs/*", 3);
    struct salvage salvage = check_and_repair(rig);
    assert_true(salvage.right == known_count - 3 && salvage.lost == 3 && salvage.lines == 3);

    damage_value(rig, "log/*.log", 8);
    assert_true(check_and_repair(rig).doubtful > 0);
    zero_pages(file(rig, "data.mdb").text, 4);
    assert_true(check_and_repair(rig).in_gaps > 0);
    assert_int_equal(unlink(file(rig, "data.mdb").text), 0);
    assert_true(check_and_repair(rig).in_gaps > 0);
}

static void damage_anywhere_in_its_tree_is_owned_up_to(void **state)
{
    place_fixture(*state);
    damage_anywhere(*state, (const char *[]){"data.mdb", "data.mdb"}, 50);
}

static int setup(void **state)
{
    rkv_rig_setup_simulated(state);
    rkv_report_from(RKV_ERROR + 1); /* each fault is an error, and there are thousands */
    return 0;
}

#define RKV_QUIET(test) cmocka_unit_test_setup_teardown(test, setup, rkv_rig_teardown)

int main(void)
{
    const struct CMUnitTest tests[] = {
        RKV_QUIET(a_sound_directory_is_copied_whole_and_no_target_is_overwritten),
        RKV_QUIET(a_damaged_value_of_any_size_costs_its_key_alone),
        RKV_QUIET(a_damaged_page_costs_its_keys_and_the_segments_name_some),
        RKV_QUIET(a_page_that_has_lost_its_last_keys_is_a_gap_to_its_end),
        RKV_QUIET(a_deleted_tree_costs_none_of_the_others_keys),
        RKV_QUIET(damage_in_the_log_costs_a_value_or_makes_what_is_older_doubtful),
        RKV_QUIET(without_the_manifest_the_index_is_kept_and_doubted),
        RKV_QUIET(a_missing_drive_costs_the_values_that_it_held),
        RKV_QUIET(a_missing_drive_may_have_held_the_end_of_the_log),
        RKV_QUIET(damage_anywhere_is_harmless_or_is_found_and_owned_up_to),
        RKV_QUIET(a_flipped_bit_among_the_free_pages_is_found_and_never_written_by),
        RKV_QUIET(so_too_after_a_crash_within_a_checkpoint),
        RKV_QUIET(format_1_is_repaired_into_the_present_format),
        RKV_QUIET(damage_anywhere_in_its_tree_is_owned_up_to),
    };
    rkv_test_filter();
    return cmocka_run_group_tests(tests, NULL, NULL);
}
