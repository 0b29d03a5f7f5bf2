/* Gets and scans against a plain map, on the real disk. */
#include <stdlib.h>

#include "server/runtime/thread.h"
#include "tests/unit/storage/model.h"

#define KEYS 600
#define CHANGES 4000

struct scanning {
    const struct rkv_model *model;
    size_t next, end, left;
    bool wrong;
};

static void skip_dead(struct scanning *scanning)
{
    const struct rkv_model *model = scanning->model;
    while (scanning->next < scanning->end && !rkv_model_is_live(&model->now[scanning->next]))
        scanning->next++;
}

static bool compare_item(struct rkv_disk_job *job, const struct rkv_disk_item *item)
{
    struct scanning *scanning = RKV_CONTAINER(job, struct rkv_test_job, job)->context;
    const struct rkv_model *model = scanning->model;
    skip_dead(scanning);
    if (item->damage || scanning->next >= scanning->end || scanning->left == 0) {
        scanning->wrong = true;
        return false;
    }
    const struct rkv_found *expected = &model->now[scanning->next];
    bool has_value = job->with_values && expected->bytes <= RKV_INLINE_BYTES_MAX;
    if (!rkv_bytes_equal(item->key, rkv_model_key(model, scanning->next++)) ||
        item->version != expected->version || item->expiry_ms != expected->expiry_ms ||
        item->value_bytes != expected->bytes ||
        item->value.size != (has_value ? expected->bytes : 0) ||
        (has_value && rkv_checksum(item->value.data, item->value.size, 0) != expected->sum))
        scanning->wrong = true;
    return --scanning->left > 0;
}

static void compare_scan(struct rkv_model *model, uint64_t *random)
{
    size_t from = rkv_random(random) % KEYS;
    bool whole = rkv_random(random) % 8 == 0;
    struct rkv_test_job job = {.job = {.kind = RKV_JOB_SCAN,
                                       .after_key = rkv_random(random) % 2,
                                       .with_values = rkv_random(random) % 2,
                                       .visit = compare_item}};
    struct scanning scanning = {.model = model, .end = KEYS, .left = KEYS + 1};
    if (rkv_random(random) % 3 == 0) {
        scanning.end = rkv_min(from + rkv_random(random) % 40, KEYS - 1);
        job.job.before = rkv_model_key(model, scanning.end);
    }
    if (!whole) {
        job.job.key = rkv_model_key(model, from);
        scanning.next = from + job.job.after_key;
        scanning.left = 1 + rkv_random(random) % 50;
    }
    job.context = &scanning;
    RKV_DO(model->rig, rkv_rig_run(model->rig, &job));
    assert_false(scanning.wrong);
    skip_dead(&scanning);
    assert_true(scanning.left == 0 || scanning.next >= scanning.end);
}

static void compare_get(struct rkv_model *model, size_t key)
{
    struct rkv_found found;
    bool live = rkv_model_is_live(&model->now[key]);
    RKV_EXPECT(model->rig, rkv_rig_get(model->rig, rkv_model_key(model, key), &found),
               live ? RKV_OK : RKV_NOT_FOUND);
    if (live)
        assert_memory_equal(&found, &model->now[key], RKV_FOUND_PREDICTED_BYTES);
}

static void follow_model(struct rkv_rig *rig, uint64_t random)
{
    struct rkv_model *model = rkv_model_create(rig, rkv_random(&random), KEYS, CHANGES);
    model->blob_one_in = 40;
    RKV_DO(rig, rkv_rig_open(rig));
    uint64_t checkpoints = 0, moved_bytes = 0;
    while (model->count < CHANGES) {
        rkv_model_change(model);
        if (rkv_random(&random) % 20)
            continue;
        rkv_model_settle(model);
        compare_get(model, model->changes[model->count - 1].key % KEYS);
        compare_get(model, rkv_random(&random) % KEYS);
        compare_scan(model, &random);
        if (rkv_random(&random) % 60 == 0) {
            checkpoints += rkv_rig_stat(rig, "checkpoints");
            moved_bytes += rkv_rig_stat(rig, "collector_moved_bytes");
            rig->options.log_bytes_max = (1 + rkv_random(&random) % 8) * RKV_SMALL_LOG;
            rkv_rig_reopen(rig);
        }
    }
    rkv_model_settle(model);
    assert_true(checkpoints + rkv_rig_stat(rig, "checkpoints") > 3);
    assert_true(moved_bytes + rkv_rig_stat(rig, "collector_moved_bytes") > 0);
    assert_true(model->appends > 0);
    RKV_DO(rig, rkv_rig_checkpoint(rig));
    uint64_t live = 0, long_bytes = 0, charge = 0;
    for (size_t key = 0; key < KEYS; key++) {
        const struct rkv_found *now = &model->now[key];
        compare_get(model, key);
        if (!rkv_model_is_live(now))
            continue;
        live++;
        long_bytes += now->bytes > RKV_INLINE_BYTES_MAX ? now->bytes : 0;
        charge += rkv_disk_charge(model->keys[key].size, now->bytes, now->expiry_ms);
    }
    assert_int_equal(rkv_disk_keys(rig->disk), live);
    assert_int_equal(rkv_rig_stat(rig, "disk_blob_bytes"), long_bytes);
    assert_int_equal(rkv_disk_used_bytes(rig->disk), charge);
    RKV_DO(rig, rkv_rig_close(rig));
    RKV_DO(rig, rkv_rig_check(rig));
    RKV_DO(rig, rkv_rig_open(rig));
    assert_true(rkv_rig_empties(rig));
    RKV_DO(rig, rkv_rig_close(rig));
    rkv_remove_tree(rig->root.text);
    rkv_model_destroy(model);
}

static void gets_and_scans_match_a_map_through_checkpoints_and_restarts(void **state)
{
    struct rkv_rig *rig = *state;
    uint64_t seed = rkv_test_seed();
    rkv_sim_stop_time(false);
    for (unsigned round = 0; round < 4 * rkv_test_rounds(1); round++) {
        rig->options.sync = round % 2;
        rig->options.try_io_uring = round % 4 < 2;
        rig->options.log_bytes_max = RKV_MIB;
        rig->options.trees = 1 + round % 4 * 5;
        rkv_rig_use_drives(rig, 1 + round % RKV_TEST_DRIVES_MAX);
        follow_model(rig, seed << 20 | round);
    }
}

/* ---- Several threads, each of which is a worker with keys of its own */

#define WORKERS 4
#define WORKER_KEYS 20

struct model_worker {
    struct rkv_rig rig;
    struct rkv_thread thread;
    uint64_t index, random, changes;
};

static void *run_worker(void *argument)
{
    struct model_worker *worker = argument;
    struct rkv_rig *rig = &worker->rig;
    for (uint64_t i = 0; i < worker->changes; i++) {
        uint64_t choice = rkv_random(&worker->random);
        struct rkv_path key = rkv_numbered(choice % WORKER_KEYS * WORKERS + worker->index);
        uint64_t bytes = i % 16 == 0 ? RKV_INLINE_BYTES_MAX + 1 : choice % 9000;
        struct rkv_found found;
        RKV_ASSERT(rkv_rig_put(rig, key.text, bytes, choice, 0) == RKV_OK);
        RKV_ASSERT(rkv_rig_get(rig, rkv_text(key.text), &found) == RKV_OK);
        RKV_ASSERT(found.version == rig->version && found.sum == rkv_fill_sum(bytes, choice));
        if (i % 5 == 0) {
            RKV_ASSERT(rkv_rig_delete(rig, key.text) == RKV_OK);
            RKV_ASSERT(rkv_rig_get(rig, rkv_text(key.text), &found) == RKV_NOT_FOUND);
        }
        /* Another's key may be changing, and its blob vanishing, but that is never an error. */
        key = rkv_numbered(rkv_random(&worker->random) % (WORKER_KEYS * WORKERS));
        RKV_ASSERT(rkv_rig_get(rig, rkv_text(key.text), &found) <= RKV_NOT_FOUND);
    }
    return NULL;
}

static void workers_see_their_own_changes_while_all_of_them_poll(void **state)
{
    struct rkv_rig *rig = *state;
    uint64_t seed = rkv_test_seed();
    rkv_sim_stop_time(false);
    rig->options.log_bytes_max = RKV_SMALL_LOG;
    rig->options.trees = 3;
    for (int mode = 0; mode < 3; mode++) {
        rig->options.sync = mode != 2;
        rig->options.try_io_uring = mode != 1;
        RKV_DO(rig, rkv_rig_open(rig));
        static struct model_worker workers[WORKERS];
        for (uint64_t i = 0; i < WORKERS; i++) {
            workers[i] = (struct model_worker){
                .rig = *rig, .index = i, .random = seed + i, .changes = 100 * rkv_test_rounds(1)};
            RKV_DO(rig, rkv_thread_start(&workers[i].thread, "worker", run_worker, &workers[i],
                                         &rig->error));
        }
        for (size_t i = 0; i < WORKERS; i++)
            rkv_thread_join(&workers[i].thread);
        assert_true(rkv_rig_stat(rig, "checkpoints") > 3);
        RKV_DO(rig, rkv_rig_close(rig));
        RKV_DO(rig, rkv_rig_check(rig));
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        RKV_REAL(gets_and_scans_match_a_map_through_checkpoints_and_restarts),
        RKV_REAL(workers_see_their_own_changes_while_all_of_them_poll),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
