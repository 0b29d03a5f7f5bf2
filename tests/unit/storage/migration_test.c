/* Migrates each directory of format 1 on the simulator, and then crashes at every step of that.
 * directory_test.c says what an undisturbed migration must give. */
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "server/storage/copies.h"
#include "server/storage/directory.h"
#include "tests/unit/storage/model.h"
#include "tests/unit/storage/trace.h"

#define STOPPED_BLOB_BYTES 263144

struct migration_run {
    struct rkv_rig *rig;
    uint64_t random, step;
    uint64_t digest;
    uint64_t least_written_bytes; /* to segments of values, by a start that found format 1 */
};

static _Noreturn void broken(const struct migration_run *run, const char *what, const char *detail)
{
    print_error("the power cut at step %lu %s%s\n", run->step, what, detail);
    rkv_remove_tree(run->rig->root.text);
    fflush(NULL);
    _exit(1);
}

static uint64_t format_of(struct rkv_rig *rig)
{
    struct rkv_folder root;
    uint64_t format = 0;
    RKV_DO(rig, rkv_folder_open(&root, rig->data.text, false, &rig->error));
    RKV_DO(rig, rkv_directory_read_format(&root, &format, &rig->error));
    rkv_folder_close(&root);
    return format;
}

static bool has(const struct rkv_rig *rig, const char *name)
{
    return access(rkv_join(rig->data.text, name).text, F_OK) == 0;
}

static void place_fixture(struct rkv_rig *rig, const char *name)
{
    rig->options.log_bytes_max = RKV_SMALL_LOG;
    rkv_copy_tree(rkv_join(RKV_FIXTURES, name).text, rig->data.text);
}

/* A replica must also keep its place in its shard's history. */
static enum rkv_status open_and_digest(struct rkv_rig *rig, uint64_t *digest)
{
    enum rkv_status status = rkv_rig_open(rig);
    if (status == RKV_OK)
        status = rkv_rig_digest(rig, digest);
    if (status == RKV_OK && rig->options.sharing.backlog_bytes) {
        assert_true(rkv_disk_positions(rig->disk).version > 0 && has(rig, "CLUSTER"));
        *digest += rkv_disk_positions(rig->disk).version;
    }
    return status;
}

static uint64_t written_to_values(const struct rkv_sim_trace *trace)
{
    uint64_t bytes = 0;
    for (const struct rkv_file_event *event = trace->events;
         event < trace->events + trace->event_count; event++)
        if (event->step && strstr(trace->nodes[event->node].path, ".val"))
            bytes += event->bytes;
    return bytes;
}

/* Returns the trace of the next start, and sets the step by which that had served every key. */
static struct rkv_sim_trace *restart(struct migration_run *run, const struct rkv_sim_trace *from,
                                     uint64_t *step, enum rkv_crash crash)
{
    struct rkv_rig *rig = run->rig;
    rkv_sim_resume(rig->root.text, from, *step, crash, rkv_random(&run->random));
    bool was_old = format_of(rig) == 1;
    uint64_t digest = 0;
    if (rkv_rig_check(rig) != RKV_OK)
        broken(run, "left a directory that fails its check: ", rig->error.text);
    if (open_and_digest(rig, &digest) != RKV_OK)
        broken(run, "left a directory that cannot be read: ", rig->error.text);
    if (digest != run->digest)
        broken(run, "lost or changed a key", "");
    if (format_of(rig) != 2 || has(rig, "data.mdb") || has(rig, "log") || has(rig, "blobs"))
        broken(run, "left files of format 1", "");
    *step = rkv_sim_step();
    RKV_DO(rig, rkv_rig_close(rig));
    struct rkv_sim_trace *trace = rkv_sim_stop();
    if (was_old)
        run->least_written_bytes = rkv_min(run->least_written_bytes, written_to_values(trace));
    return trace;
}

static struct migration_run cut_everywhere(struct rkv_rig *rig, const char *fixture)
{
    struct migration_run run = {rig, rkv_test_seed(), .least_written_bytes = UINT64_MAX};
    place_fixture(rig, fixture);
    uint64_t first_step = rkv_sim_step();
    RKV_DO(rig, open_and_digest(rig, &run.digest));
    assert_true(rkv_disk_keys(rig->disk) > 0);
    uint64_t last_step = rkv_sim_step();
    RKV_DO(rig, rkv_rig_close(rig));
    struct rkv_sim_trace *trace = rkv_sim_stop();

    rig->options.try_io_uring = false;
    for (uint64_t round = 0; round < rkv_test_rounds(1); round++) {
        for (run.step = first_step; run.step <= last_step; run.step++) {
            rkv_trace_free(restart(&run, trace, &(uint64_t){run.step}, RKV_POWER_CUT));

            /* What a kill leaves is not durable yet, and the power may go at any time after it. */
            uint64_t step = run.step;
            struct rkv_sim_trace *killed = restart(&run, trace, &step, RKV_KILL);
            bool served = rkv_random(&run.random) % 2;
            step = served ? step : rkv_random(&run.random) % step;
            rkv_trace_free(restart(&run, killed, &step,
                                   served ? RKV_POWER_CUT_KEEPING_NOTHING : RKV_POWER_CUT));
            rkv_trace_free(killed);
        }
    }
    print_message("%lu steps\n", last_step - first_step);
    rkv_trace_free(trace);
    return run;
}

static void a_killed_servers_directory_survives_a_crash_at_every_step(void **state)
{
    struct rkv_rig *rig = *state;
    rig->options.trees = 2;
    cut_everywhere(rig, "format-1");
}

static void so_does_one_with_a_long_log(void **state)
{
    cut_everywhere(*state, "format-1-long-log");
}

static void so_does_a_replicas(void **state)
{
    struct rkv_rig *rig = *state;
    rig->options.sharing.backlog_bytes = RKV_BACKLOG_BYTES_MIN;
    cut_everywhere(rig, "format-1-replica/data");
}

/* Its long value fills a memtable, and so is committed before its other key is copied. */
static void the_next_start_does_not_copy_again_what_was_committed(void **state)
{
    struct migration_run run = cut_everywhere(*state, "format-1-stopped");
    assert_true(run.least_written_bytes < STOPPED_BLOB_BYTES);
}

static uint64_t old_files(const struct rkv_rig *rig)
{
    const char *names[] = {"FORMAT", "data.mdb", "log", "blobs"};
    uint64_t digest = 0;
    for (size_t i = 0; i < RKV_COUNT(names); i++)
        digest += rkv_survey(rkv_join(rig->data.text, names[i]).text).digest;
    return digest;
}

static void too_little_room_is_refused_and_harms_nothing(void **state)
{
    struct rkv_rig *rig = *state;
    uint64_t expected = 0, digest = 0;
    place_fixture(rig, "format-1-stopped");
    RKV_DO(rig, open_and_digest(rig, &expected));
    RKV_DO(rig, rkv_rig_close(rig));
    for (uint64_t room = 0; room < RKV_MIB; room += room / 4 + 8 * RKV_KIB) {
        rkv_trace_free(rkv_sim_stop());
        rkv_sim_start(rig->root.text);
        place_fixture(rig, "format-1-stopped");
        uint64_t before = old_files(rig);
        rkv_sim_set_room(room);
        enum rkv_status status = open_and_digest(rig, &digest);
        if (status != RKV_OK || room < STOPPED_BLOB_BYTES) {
            RKV_EXPECT(rig, status, RKV_FULL);
            assert_int_equal(old_files(rig), before);
            RKV_DO(rig, rkv_rig_check(rig));
            rkv_expect_text(rig->error.text, "Its keys are untouched");
            if (room < STOPPED_BLOB_BYTES) {
                rkv_expect_text(rig->error.text, "of free space");
                assert_false(has(rig, "MANIFEST"));
            }
            rkv_sim_set_room(8 * RKV_MIB);
            RKV_DO(rig, open_and_digest(rig, &digest));
        }
        assert_int_equal(digest, expected);
        RKV_DO(rig, rkv_rig_close(rig));
    }
}

static void a_damaged_value_stays_damaged_and_the_rest_is_migrated(void **state)
{
    struct rkv_rig *rig = *state;
    place_fixture(rig, "format-1");
    struct rkv_file_place blob = rkv_find_value(rkv_join(rig->data.text, "blobs/*").text,
                                                3 + 0x9e3779b97f4a7c15 /* its second word */);
    rkv_flip_bit(blob.path.text, blob.offset, 0);
    RKV_DO(rig, rkv_rig_open(rig));
    RKV_EXPECT(rig, rkv_rig_verify(rig, "blob", RKV_INLINE_BYTES_MAX + 1, 3), RKV_CORRUPT);
    RKV_DO(rig, rkv_rig_verify(rig, "pieces", 5000, 2));
    assert_int_equal(rkv_disk_keys(rig->disk), 8);
}

static void a_damaged_log_is_refused_untouched(void **state)
{
    struct rkv_rig *rig = *state;
    place_fixture(rig, "format-1");
    struct rkv_file_place logged = rkv_find_value(rkv_join(rig->data.text, "log/*").text, 8);
    rkv_flip_bit(logged.path.text, logged.offset, 0);
    uint64_t before = rkv_survey(rig->data.text).digest;
    RKV_EXPECT(rig, rkv_rig_open(rig), RKV_CORRUPT);
    rkv_expect_text(rig->error.text, "--repair");
    assert_int_equal(rkv_survey(rig->data.text).digest, before);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        RKV_SIMULATED(a_killed_servers_directory_survives_a_crash_at_every_step),
        RKV_SIMULATED(so_does_one_with_a_long_log),
        RKV_SIMULATED(so_does_a_replicas),
        RKV_SIMULATED(the_next_start_does_not_copy_again_what_was_committed),
        RKV_SIMULATED(too_little_room_is_refused_and_harms_nothing),
        RKV_SIMULATED(a_damaged_value_stays_damaged_and_the_rest_is_migrated),
        RKV_SIMULATED(a_damaged_log_is_refused_untouched),
    };
    rkv_test_filter();
    return cmocka_run_group_tests(tests, NULL, NULL);
}
