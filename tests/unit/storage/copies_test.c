/* What replication needs of the disk: the commit watermark, the backlog, and versions from
 * elsewhere. */
#include "server/storage/copies.h"

#include <stdlib.h>

#include "tests/unit/storage/rig.h"

#define ERA ((uint64_t)1 << 36)

static void ignore(void *context)
{
    (void)context;
}

static struct rkv_rig *open_shared(void **state)
{
    struct rkv_rig *rig = *state;
    rig->options.sharing =
        (struct rkv_disk_sharing){.backlog_bytes = RKV_BACKLOG_BYTES_MIN, .moved = ignore};
    RKV_DO(rig, rkv_rig_open(rig));
    return rig;
}

struct noted_ticket {
    struct rkv_ticket ticket;
    atomic_bool called;
    enum rkv_status status;
};

static struct rkv_ticket_place note(struct rkv_ticket *ticket, enum rkv_status status,
                                    const char *cause)
{
    (void)cause;
    struct noted_ticket *outcome = RKV_CONTAINER(ticket, struct noted_ticket, ticket);
    outcome->status = status;
    outcome->called = true;
    return (struct rkv_ticket_place){0};
}

/* Returns its position, once it is synced. */
static uint64_t put_synced(struct rkv_rig *rig, const char *key, struct noted_ticket *outcome)
{
    *outcome = (struct noted_ticket){.ticket.committed = note};
    struct rkv_change put = {.kind = RKV_CHANGE_PUT, .key = rkv_text(key)};
    RKV_DO(rig, rkv_rig_append(rig, &put, &outcome->ticket));
    uint64_t end = rkv_disk_positions(rig->disk).appended;
    RKV_AWAIT(rig, rkv_disk_positions(rig->disk).synced == end);
    return end;
}

/* A put that keeps its version, and then a mark. */
static void copy_in(struct rkv_rig *rig, const char *key, uint64_t version, uint64_t mark)
{
    const struct rkv_change changes[] = {
        {.kind = RKV_CHANGE_PUT, .key = rkv_text(key), .keeps_version = true, .version = version},
        {.kind = RKV_CHANGE_MARK, .keeps_version = true, .version = mark},
    };
    uint64_t end;
    enum rkv_status status;
    RKV_AWAIT(rig,
              (status = rkv_disk_append_own(rig->disk, changes, 2, &end, &rig->error)) != RKV_BUSY);
    RKV_DO(rig, status);
    RKV_AWAIT(rig, rkv_disk_positions(rig->disk).committed == end);
}

static void
a_synced_write_is_neither_seen_nor_acknowledged_until_the_watermark_passes_it(void **state)
{
    struct rkv_rig *rig = open_shared(state);
    struct noted_ticket first, second;
    rkv_disk_set_watermark(rig->disk, 0);
    uint64_t between = put_synced(rig, "first", &first);
    put_synced(rig, "second", &second);
    RKV_EXPECT(rig, rkv_rig_verify(rig, "first", 0, 0), RKV_NOT_FOUND);
    assert_false(first.called);

    assert_int_equal(rkv_disk_set_watermark(rig->disk, between), 0);
    RKV_AWAIT(rig, first.called);
    RKV_DO(rig, first.status);
    RKV_DO(rig, rkv_rig_verify(rig, "first", 0, 0));
    RKV_EXPECT(rig, rkv_rig_verify(rig, "second", 0, 0), RKV_NOT_FOUND);
    assert_false(second.called);

    assert_int_equal(rkv_disk_set_watermark(rig->disk, 0), between);
    RKV_DO(rig, rkv_rig_verify(rig, "first", 0, 0));
    rkv_disk_abandon(rig->disk, "deposed");
    RKV_EXPECT(rig, second.status, RKV_OUTCOME_UNKNOWN);
    rkv_disk_set_watermark(rig->disk, RKV_NO_WATERMARK);
    RKV_AWAIT(rig, rkv_disk_positions(rig->disk).committed > between);
    RKV_DO(rig, rkv_rig_verify(rig, "second", 0, 0));
}

static void the_backlog_gives_the_newest_records_and_says_when_it_has_lost_older(void **state)
{
    struct rkv_rig *rig = open_shared(state);
    const uint64_t count = 400, bytes = 60001; /* over the backlog, and wrapping within a record */
    rkv_disk_raise_versions(rig->disk, ERA);
    for (uint64_t i = 0; i < count; i++)
        RKV_DO(rig, rkv_rig_put(rig, "key", bytes, i, 0));
    uint64_t position;
    assert_false(rkv_disk_find_version(rig->disk, ERA, &position));
    assert_false(rkv_disk_find_version(rig->disk, ERA + count, &position));
    assert_false(rkv_disk_find_version(rig->disk, 0, &position));
    RKV_EXPECT(rig, rkv_disk_cut(rig->disk, &(struct rkv_cut){0}, &rig->error), RKV_NOT_FOUND);

    assert_true(rkv_disk_find_version(rig->disk, ERA + count / 2 - 1, &position));
    for (uint64_t i = count / 2; i < count; i++) {
        struct rkv_cut cut = {.from = position, .until = UINT64_MAX, .bytes_wanted = 1};
        RKV_DO(rig, rkv_disk_cut(rig->disk, &cut, &rig->error));
        const struct rkv_logged *record = (const void *)cut.memory;
        assert_int_equal(cut.end - cut.from, rkv_logged_bytes(record));
        assert_int_equal(cut.version, ERA + i);
        assert_int_equal(rkv_checksum(rkv_logged_value(record).data, bytes, 0),
                         rkv_fill_sum(bytes, i));
        free(cut.memory);
        position = cut.end;
    }
    assert_int_equal(position, rkv_disk_positions(rig->disk).appended);
}

static void a_copy_keeps_its_versions_and_a_half_made_one_claims_none_after_a_crash(void **state)
{
    struct rkv_rig *rig = open_shared(state);
    const uint64_t marks[] = {3 * ERA, 0, 2 * ERA};
    for (size_t i = 0; i < RKV_COUNT(marks); i++) {
        uint64_t position;
        struct rkv_found found;
        copy_in(rig, rkv_numbered(i).text, ERA + i, marks[i]);
        rkv_rig_crash(rig, RKV_POWER_CUT);
        for (int boot = 0; boot < 2; boot++) {
            RKV_DO(rig, rkv_rig_open(rig));
            assert_int_equal(rkv_disk_positions(rig->disk).version, marks[i]);
            assert_int_equal(rkv_disk_find_version(rig->disk, marks[i], &position), marks[i] != 0);
            RKV_DO(rig, rkv_rig_get(rig, rkv_text(rkv_numbered(i).text), &found));
            assert_int_equal(found.version, ERA + i);
            RKV_DO(rig, rkv_rig_close(rig));
        }
        RKV_DO(rig, rkv_rig_check(rig));
        RKV_DO(rig, rkv_rig_open(rig));
    }
}

/* ---- The archive */

#define ARCHIVED_PUTS 400
#define ARCHIVED_PUT_BYTES 60001

static uint64_t all_is_needed(void *context, uint64_t earliest)
{
    (void)context, (void)earliest;
    return 0;
}

/* The puts have the versions from ERA, two apart. */
static struct rkv_rig *fill_archive(void **state)
{
    struct rkv_rig *rig = *state;
    rig->options.sharing = (struct rkv_disk_sharing){.backlog_bytes = RKV_BACKLOG_BYTES_MIN,
                                                     .moved = ignore,
                                                     .archive_bytes = RKV_GIB,
                                                     .first_needed = all_is_needed};
    RKV_DO(rig, rkv_rig_open(rig));
    for (uint64_t i = 0; i < ARCHIVED_PUTS; i++) {
        rkv_disk_raise_versions(rig->disk, ERA + 2 * i);
        RKV_DO(rig, rkv_rig_put(rig, "key", ARCHIVED_PUT_BYTES, i, 0));
    }
    return rig;
}

struct awaited_read {
    struct rkv_log_read read;
    enum rkv_status status;
    atomic_bool ended;
};

static void end_read(struct rkv_disk_job *job, enum rkv_status status, const char *cause)
{
    (void)cause;
    struct awaited_read *awaited = RKV_CONTAINER(job, struct awaited_read, read.job);
    awaited->status = status;
    awaited->ended = true;
}

static enum rkv_status read_archive(struct rkv_rig *rig, uint64_t after_version,
                                    struct rkv_cut *cut)
{
    struct awaited_read awaited = {
        .read = {{.kind = RKV_JOB_READ_LOG, .done = end_read}, after_version, *cut}};
    rkv_disk_start(rig->disk, &awaited.read.job);
    RKV_AWAIT(rig, awaited.ended);
    *cut = awaited.read.cut;
    return awaited.status;
}

static void the_archive_and_the_backlog_give_the_whole_log_of_one_history(void **state)
{
    struct rkv_rig *rig = fill_archive(state);
    struct rkv_cut cut = {.until = UINT64_MAX};
    RKV_EXPECT(rig, read_archive(rig, ERA + 3, &cut), RKV_NOT_FOUND);
    RKV_DO(rig, read_archive(rig, ERA + 2, &cut));
    for (uint64_t next = 2; next < ARCHIVED_PUTS;) {
        for (uint64_t at = 0; at < cut.end - cut.from; next++) {
            const struct rkv_logged *record = (const void *)(cut.memory + at);
            assert_int_equal(record->version, ERA + 2 * next);
            assert_int_equal(rkv_checksum(rkv_logged_value(record).data, ARCHIVED_PUT_BYTES, 0),
                             rkv_fill_sum(ARCHIVED_PUT_BYTES, next));
            at += rkv_logged_bytes(record);
        }
        assert_int_equal(cut.version, ERA + 2 * (next - 1));
        free(cut.memory);
        cut = (struct rkv_cut){.from = cut.end, .until = UINT64_MAX, .bytes_wanted = RKV_MIB};
        if (rkv_disk_cut(rig->disk, &cut, &rig->error) != RKV_OK)
            RKV_DO(rig, read_archive(rig, 0, &cut));
    }
    free(cut.memory);

    /* As a snapshot begins. */
    assert_true(rkv_disk_may_have_archived(rig->disk, ERA + 2));
    copy_in(rig, "key", 1, 0);
    assert_false(rkv_disk_find_version(rig->disk, ERA + 2, &cut.from));
    assert_false(rkv_disk_may_have_archived(rig->disk, ERA + 2));
}

static void a_start_after_a_crash_drops_the_archive(void **state)
{
    struct rkv_rig *rig = fill_archive(state);
    assert_true(rkv_rig_stat(rig, "disk_backlog_bytes") > 4 * RKV_MIB);
    rkv_rig_crash(rig, RKV_KILL);
    RKV_DO(rig, rkv_rig_check(rig));
    RKV_DO(rig, rkv_rig_open(rig));
    RKV_DO(rig, rkv_rig_verify(rig, "key", ARCHIVED_PUT_BYTES, ARCHIVED_PUTS - 1));
    assert_true(rkv_rig_empties(rig));
}

static void the_archive_keeps_to_a_quarter_of_the_budget(void **state)
{
    ((struct rkv_rig *)*state)->options.budget_bytes = 20 * RKV_MIB;
    struct rkv_rig *rig = fill_archive(state);
    assert_in_range(rkv_rig_stat(rig, "disk_backlog_bytes"), 1, 5 * RKV_MIB);
    assert_false(rkv_disk_may_have_archived(rig->disk, ERA + 2));
}

/* ---- Expiry */

static uint64_t keys_after_a_checkpoint(struct rkv_rig *rig)
{
    RKV_DO(rig, rkv_rig_checkpoint(rig));
    return rkv_disk_keys(rig->disk);
}

static void expired_keys_stay_until_reaping_is_allowed(void **state)
{
    struct rkv_rig *rig = open_shared(state);
    RKV_DO(rig, rkv_rig_put(rig, "early", 1, 0, 2000));
    RKV_DO(rig, rkv_rig_put(rig, "late", 1, 0, 4000));
    rkv_test_ms = 5000;
    assert_int_equal(keys_after_a_checkpoint(rig), 2);
    rkv_disk_allow_reaping(rig->disk, 3000);
    assert_int_equal(keys_after_a_checkpoint(rig), 1);

    /* As when it is added to a shard whose clock is behind. */
    rkv_disk_forbid_reaping(rig->disk);
    rkv_test_ms = 1000;
    RKV_DO(rig, rkv_rig_put(rig, "early", 1, 0, 2000));
    assert_int_equal(keys_after_a_checkpoint(rig), 2);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        RKV_IN_MEMORY(
            a_synced_write_is_neither_seen_nor_acknowledged_until_the_watermark_passes_it),
        RKV_IN_MEMORY(the_backlog_gives_the_newest_records_and_says_when_it_has_lost_older),
        RKV_SIMULATED(a_copy_keeps_its_versions_and_a_half_made_one_claims_none_after_a_crash),
        RKV_IN_MEMORY(the_archive_and_the_backlog_give_the_whole_log_of_one_history),
        RKV_SIMULATED(a_start_after_a_crash_drops_the_archive),
        RKV_IN_MEMORY(the_archive_keeps_to_a_quarter_of_the_budget),
        RKV_IN_MEMORY(expired_keys_stay_until_reaping_is_allowed),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
