/* Changes that are appended together: all or nothing, wherever the power is cut. */
#include "tests/unit/storage/rig.h"

#define KEYS 6
#define ROUNDS 12
/* So that a transaction spans sectors, and now and then two segments of the log. */
#define VALUE_BYTES 9000

static struct rkv_ticket_place note_commit(struct rkv_ticket *ticket, enum rkv_status status,
                                           const char *cause)
{
    (void)cause;
    assert_int_equal(status, RKV_OK);
    ticket->committed = NULL;
    return (struct rkv_ticket_place){0};
}

static enum rkv_status commit(struct rkv_rig *rig, const struct rkv_change *changes, size_t count)
{
    struct rkv_ticket ticket = {.committed = note_commit};
    enum rkv_status status;
    RKV_AWAIT(rig, (status = rkv_disk_append_all(rig->disk, changes, count, &ticket,
                                                 &rig->error)) != RKV_BUSY);
    if (status == RKV_OK && rig->options.sync)
        RKV_AWAIT(rig, !ticket.committed);
    return status;
}

/* Gives every key the value of `round`. */
static enum rkv_status put_all(struct rkv_rig *rig, uint64_t round, size_t value_bytes)
{
    static char value[RKV_INLINE_BYTES_MAX];
    struct rkv_path keys[KEYS];
    struct rkv_change changes[KEYS];
    rkv_fill(value, value_bytes, round);
    for (size_t i = 0; i < KEYS; i++) {
        keys[i] = rkv_numbered(i);
        changes[i] = (struct rkv_change){
            .kind = RKV_CHANGE_PUT, .key = rkv_text(keys[i].text), .value = {value, value_bytes}};
    }
    return commit(rig, changes, KEYS);
}

/* The round whose value every key has, or 0 if none exists. */
static uint64_t round_of_all(struct rkv_rig *rig)
{
    struct rkv_found first = {0};
    for (uint64_t i = 0; i < KEYS; i++) {
        struct rkv_found found = {0};
        enum rkv_status status = rkv_rig_get(rig, rkv_text(rkv_numbered(i).text), &found);
        assert_true(status == RKV_OK || status == RKV_NOT_FOUND);
        if (i == 0)
            first = found;
        assert_int_equal(found.sum, first.sum);
        assert_int_equal(found.version, first.version ? first.version + i : 0);
    }
    uint64_t round = first.version ? 1 : 0;
    while (round && rkv_fill_sum(VALUE_BYTES, round) != first.sum)
        assert_true(++round <= ROUNDS);
    return round;
}

static void cut_everywhere(struct rkv_rig *rig, bool sync)
{
    uint64_t acknowledged_at[ROUNDS + 1] = {0};
    rig->options.sync = sync;
    rig->options.log_bytes_max = RKV_SMALL_LOG;
    RKV_DO(rig, rkv_rig_open(rig));
    uint64_t first_step = rkv_sim_step();
    for (uint64_t round = 1; round <= ROUNDS; round++) {
        RKV_DO(rig, put_all(rig, round, VALUE_BYTES));
        RKV_AWAIT(rig, rkv_rig_stat(rig, "log_unsynced_bytes") == 0);
        acknowledged_at[round] = rkv_sim_step();
    }
    assert_true(rkv_rig_stat(rig, "log_syncs") > ROUNDS); /* some were cut in two */
    RKV_DO(rig, rkv_rig_close(rig));
    struct rkv_sim_trace *trace = rkv_sim_stop();

    for (uint64_t step = first_step; step <= acknowledged_at[ROUNDS]; step++) {
        rkv_sim_resume(rig->root.text, trace, step, RKV_POWER_CUT, step);
        RKV_DO(rig, rkv_rig_open(rig));
        uint64_t round = round_of_all(rig);
        assert_true(round == ROUNDS || acknowledged_at[round + 1] > step);
        RKV_DO(rig, rkv_rig_close(rig));
        rkv_trace_free(rkv_sim_stop());
    }
    rkv_trace_free(trace);
}

static void a_power_cut_keeps_all_of_a_transaction_or_none(void **state)
{
    cut_everywhere(*state, true);
}

static void so_does_one_without_sync(void **state)
{
    cut_everywhere(*state, false);
}

static void one_that_is_too_large_changes_nothing(void **state)
{
    struct rkv_rig *rig = *state;
    rig->options.log_bytes_max = RKV_SMALL_LOG;
    RKV_DO(rig, rkv_rig_open(rig));
    RKV_DO(rig, put_all(rig, 1, VALUE_BYTES));
    RKV_EXPECT(rig, put_all(rig, 2, RKV_INLINE_BYTES_MAX), RKV_TOO_LARGE);
    rkv_expect_text(rig->error.text, "raise --log-size");

    /* No log would take this one. */
    static const char value[RKV_INLINE_BYTES_MAX];
    struct rkv_change huge[8 * RKV_MIB / sizeof value];
    for (size_t i = 0; i < RKV_COUNT(huge); i++)
        huge[i] =
            (struct rkv_change){RKV_CHANGE_PUT, rkv_text("k"), .value = {value, sizeof value}};
    RKV_EXPECT(rig, commit(rig, huge, RKV_COUNT(huge)), RKV_TOO_LARGE);
    assert_null(strstr(rig->error.text, "raise"));
    assert_int_equal(round_of_all(rig), 1);
}

static void the_log_grows_for_one_that_is_larger_than_its_spare_segments(void **state)
{
    static char value[RKV_INLINE_BYTES_MAX];
    struct rkv_rig *rig = *state;
    struct rkv_path keys[15];
    struct rkv_change changes[RKV_COUNT(keys)];
    rig->options.log_bytes_max = 16 * RKV_MIB;
    RKV_DO(rig, rkv_rig_open(rig));
    /* Two segments are kept for deletes, and one for the collector. */
    uint64_t kept_bytes = 3 * rig->options.log_bytes_max / 64;
    assert_true(rkv_rig_stat(rig, "log_file_bytes") < kept_bytes + RKV_COUNT(keys) * sizeof value);
    rkv_fill(value, sizeof value, 1);
    for (size_t i = 0; i < RKV_COUNT(keys); i++) {
        keys[i] = rkv_numbered(i);
        changes[i] = (struct rkv_change){
            .kind = RKV_CHANGE_PUT, .key = rkv_text(keys[i].text), .value = {value, sizeof value}};
    }
    RKV_DO(rig, commit(rig, changes, RKV_COUNT(changes)));
    for (size_t i = 0; i < RKV_COUNT(keys); i++)
        RKV_DO(rig, rkv_rig_verify(rig, keys[i].text, sizeof value, 1));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        RKV_SIMULATED(a_power_cut_keeps_all_of_a_transaction_or_none),
        RKV_SIMULATED(so_does_one_without_sync),
        RKV_IN_MEMORY(one_that_is_too_large_changes_nothing),
        RKV_IN_MEMORY(the_log_grows_for_one_that_is_larger_than_its_spare_segments),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
