/* Runs a workload once on the simulator, from the making of the directory to its closing, and then
 * cuts the power at every step of that run. What comes back must be exactly the first N changes,
 * where N covers all that was acknowledged, or seen by a get. */
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "tests/unit/storage/model.h"

#define KEYS 24
#define CHANGES 70
#define RECOVERIES_CUT 3 /* each at every one of its own steps */
#define KILL_ONE_IN 4
#define EMPTY_ONE_IN 16
#define MOVES_CHECKPOINTED 2

struct power_run {
    struct rkv_rig *rig;
    struct rkv_model *model;
    uint64_t *digests;
    uint64_t seed, random;
    uint64_t step;                      /* of the first crash */
    uint64_t opened_step, closing_step; /* outside these, it is killed at every step too */
    uint64_t cuts, replays;
};

static _Noreturn void broken(const struct power_run *run, const char *what, const char *detail)
{
    print_error("seed %lu: the power cut at step %lu %s%s\n", run->seed, run->step, what, detail);
    rkv_remove_tree(run->rig->root.text);
    fflush(NULL);
    _exit(1);
}

/* Whatever version a get finds, a crash must not take it back. */
static void look(struct rkv_model *model)
{
    struct rkv_found found;
    size_t key = model->changes[model->count - 1].key % KEYS;
    if (rkv_rig_get(model->rig, rkv_model_key(model, key), &found) != RKV_OK)
        return;
    for (size_t i = 0; i < model->count; i++)
        if (model->changes[i].after.version == found.version)
            rkv_model_promise(model, i + 1);
}

static void work(struct power_run *run)
{
    struct rkv_rig *rig = run->rig;
    struct rkv_model *model = run->model;
    RKV_DO(rig, rkv_rig_open(rig));
    run->opened_step = rkv_sim_step();
    uint64_t moved_bytes = 0, moves = 0, appends = 0;
    /* Until the log has written more than its size, and so has changed and reused segments, and
     * the index has come to depend on appends and on the collector's copies. */
    for (size_t i = 1; i <= CHANGES || rkv_rig_stat(rig, "log_written_bytes") <= RKV_SMALL_LOG ||
                       moves < MOVES_CHECKPOINTED || model->appends < appends + 3;
         i++) {
        model->flush_one_in = i == CHANGES / 2 ? 1 : 1000;
        rkv_model_change(model);
        uint64_t choice = rkv_random(&run->random) % 16;
        if (choice < 4 && rig->options.sync)
            look(model);
        if (choice < 10) {
            rkv_model_settle(model);
            RKV_AWAIT(rig, rkv_rig_stat(rig, "log_unsynced_bytes") == 0);
            rkv_model_promise(model, model->count);
        }
        if (i == CHANGES / 2)
            appends = model->appends;
        if (i > CHANGES / 4 && rkv_rig_stat(rig, "collector_moved_bytes") > moved_bytes) {
            moved_bytes = rkv_rig_stat(rig, "collector_moved_bytes");
            moves++;
            RKV_DO(rig, rkv_rig_checkpoint(rig));
        }
        if (i == CHANGES / 3)
            RKV_DO(rig, rkv_rig_checkpoint(rig));
        if (i == CHANGES / 4) {
            rkv_model_settle(model);
            rkv_rig_reopen(rig);
        }
    }
    rkv_model_settle(model);
    run->closing_step = rkv_sim_step();
    RKV_DO(rig, rkv_rig_close(rig));
    rkv_model_promise(model, model->count);
}

struct recovered {
    uint64_t digest;
    uint64_t served_step; /* by which it had been read */
    bool existed, replayed;
    struct rkv_sim_trace *trace;
};

static struct recovered recover(struct power_run *run, const struct rkv_sim_trace *from,
                                uint64_t step, enum rkv_crash crash)
{
    struct rkv_rig *rig = run->rig;
    rkv_sim_resume(rig->root.text, from, step, crash, rkv_random(&run->random));
    /* A further drive is made after the first, and a check is given only those that exist. */
    struct rkv_disk_options existing = rig->options;
    if (*existing.more_directories && access(*existing.more_directories, F_OK) != 0)
        existing.more_directories = NULL;
    struct recovered result = {.existed =
                                   access(rkv_join(rig->data.text, "FORMAT").text, F_OK) == 0};
    if (result.existed && rkv_disk_check(&existing, &rig->error) != RKV_OK)
        broken(run, "left a directory that fails its check: ", rig->error.text);
    if (rkv_rig_open(rig) != RKV_OK || rkv_rig_digest(rig, &result.digest) != RKV_OK)
        broken(run, "left a directory that cannot be read: ", rig->error.text);
    result.served_step = rkv_sim_step();
    result.replayed = rkv_rig_stat(rig, "log_replayed_changes") > 0;
    if (run->cuts % EMPTY_ONE_IN == 0 && !rkv_rig_empties(rig))
        broken(run, "left segments that nothing refers to", "");
    RKV_DO(rig, rkv_rig_close(rig));
    result.trace = rkv_sim_stop();
    run->cuts++;

    const struct rkv_model *model = run->model;
    size_t count = 0;
    while (count < model->count && model->changes[count].promised_step <= run->step)
        count++;
    while (run->digests[count] != result.digest)
        if (count == model->count || model->changes[count++].issued_step > run->step)
            broken(run, "lost an acknowledged change, or kept part of one", "");
    return result;
}

static void cut_everywhere(struct power_run *run, const struct rkv_sim_trace *trace, uint64_t steps)
{
    uint64_t recoveries_cut = 0;
    bool existed = false;
    for (run->step = 0; run->step <= steps; run->step++) {
        struct recovered first = recover(run, trace, run->step, RKV_POWER_CUT);
        run->replays += first.replayed;
        if (first.replayed && run->step > steps * (recoveries_cut + 1) / (RECOVERIES_CUT + 2) &&
            recoveries_cut < RECOVERIES_CUT) {
            recoveries_cut++;
            for (uint64_t step = 1; step <= first.served_step; step++)
                rkv_trace_free(recover(run, first.trace, step, RKV_POWER_CUT).trace);
        }
        rkv_trace_free(first.trace);
        if (rkv_random(&run->random) % KILL_ONE_IN && run->step > run->opened_step &&
            run->step < run->closing_step)
            continue;

        /* After a kill the log is read from the page cache. Once served, it must be durable. */
        struct recovered killed = recover(run, trace, run->step, RKV_KILL);
        struct recovered then =
            recover(run, killed.trace, killed.served_step, RKV_POWER_CUT_KEEPING_NOTHING);
        if (then.digest != killed.digest || !then.existed)
            broken(run, "lost what was served after a kill", "");
        rkv_trace_free(then.trace);
        uint64_t step = rkv_random(&run->random) % killed.served_step;
        rkv_trace_free(recover(run, killed.trace, step, RKV_POWER_CUT).trace);
        /* This kill came between the naming of FORMAT and its sync. */
        for (step = 0; killed.existed && !existed && step < killed.served_step; step++)
            rkv_trace_free(recover(run, killed.trace, step, RKV_POWER_CUT_KEEPING_NOTHING).trace);
        existed = killed.existed;
        rkv_trace_free(killed.trace);
    }
    assert_true(recoveries_cut > 0);
}

static void survive(struct rkv_rig *rig, bool sync, bool io_uring, unsigned trees, unsigned drives)
{
    uint64_t seed = rkv_test_seed();
    rkv_trace_free(rkv_sim_stop());
    rig->options.trees = trees;
    rkv_rig_use_drives(rig, drives);
    for (uint64_t round = 0; round < rkv_test_rounds(1); round++) {
        struct power_run run = {.rig = rig, .seed = seed + round};
        run.random = 4 * run.seed + (sync ? 2U : 0U) + (io_uring ? 1U : 0U);
        run.model = rkv_model_create(rig, rkv_random(&run.random), KEYS, 100 * CHANGES);
        run.model->blob_one_in = 6;
        rig->options.sync = sync;
        rig->options.try_io_uring = io_uring;
        rig->options.log_bytes_max = RKV_SMALL_LOG;
        rkv_sim_start(rig->root.text);
        work(&run);
        uint64_t steps = rkv_sim_step();
        bool used_ring = rkv_sim_ring_writes() > 0;
        struct rkv_sim_trace *trace = rkv_sim_stop();

        rig->options.try_io_uring = false;
        rig->options.sync = true;
        run.digests = rkv_model_digests(run.model);
        cut_everywhere(&run, trace, steps);
        print_message("%lu steps through %s, %lu crashes, %lu with a log to replay\n", steps,
                      used_ring ? "io_uring" : "the thread", run.cuts, run.replays);
        free(run.digests);
        rkv_trace_free(trace);
        rkv_model_destroy(run.model);
    }
}

static void acknowledged_changes_survive_with_io_uring(void **state)
{
    survive(*state, true, true, 1, 1);
}

static void acknowledged_changes_survive_with_the_thread_on_several_trees_and_drives(void **state)
{
    survive(*state, true, false, 3, 2);
}

static void async_loses_only_an_unsynced_tail(void **state)
{
    survive(*state, false, true, 2, 1);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        RKV_SIMULATED(acknowledged_changes_survive_with_io_uring),
        RKV_SIMULATED(acknowledged_changes_survive_with_the_thread_on_several_trees_and_drives),
        RKV_SIMULATED(async_loses_only_an_unsynced_tail),
    };
    rkv_test_filter();
    return cmocka_run_group_tests(tests, NULL, NULL);
}
