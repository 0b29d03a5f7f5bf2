/* Keeping the disk within its budget: by refusing writes, or by deleting keys as a client would.
 *
 * Victims come from a sample of neighbouring keys, round and round the key space: first those that
 * are not in memory, then those not lately used, and among equals the longest unwritten. */
#include <stdlib.h>

#include "common/base/text.h"
#include "server/report.h"
#include "server/store/internal.h"

#define SAMPLE_KEYS 2048
#define VICTIMS_PER_SAMPLE (SAMPLE_KEYS / 4)
#define OVERHEAD_BYTES_PER_KEY 48 /* a guess, which the next checkpoint corrects */

struct candidate {
    enum rkv_warmth warmth;
    uint64_t version, bytes;
    struct rkv_key_cursor key;
};

struct sample {
    struct rkv_errand errand;
    size_t count;
    struct candidate candidates[SAMPLE_KEYS];
    struct rkv_janitor_call deletes[VICTIMS_PER_SAMPLE];
};

enum rkv_status rkv_budget_admit(struct rkv_engine *engine, uint64_t bytes, struct rkv_error *error)
{
    uint64_t budget = store->options.disk_budget_bytes;
    if (!budget || rkv_disk_used_bytes(store->options.disk) + bytes <= budget)
        return RKV_OK;
    if (bytes > budget - budget / 8)
        return rkv_fail(error, RKV_TOO_LARGE,
                        "a value of %s does not fit the disk budget of %s; raise --disk-budget",
                        rkv_size_text(bytes).text, rkv_size_text(budget).text);
    uint64_t wanted = store->disk_wanted_bytes;
    while (bytes > wanted &&
           !atomic_compare_exchange_weak(&store->disk_wanted_bytes, &wanted, bytes))
        continue;
    if (!wanted)
        rkv_janitor_wake(engine);
    /* Overwrites and deletes give their room back only at a checkpoint, so wait for one first. */
    if (store->options.evict_from_disk || store->budget_version != store->last_version)
        return rkv_fail(error, RKV_BUSY, "the server is making room within its disk budget");
    return rkv_fail(
        error, RKV_FULL,
        "the disk budget of %s is used up; delete keys, or start kvserver with a larger "
        "--disk-budget or with --when-disk-full evict",
        rkv_size_text(budget).text);
}

enum rkv_status rkv_budget_admit_upload(struct rkv_engine *engine, uint64_t bytes,
                                        struct rkv_error *error)
{
    uint64_t budget = store->options.disk_budget_bytes, on_their_way = store->upload_bytes;
    enum rkv_status status = rkv_budget_admit(engine, bytes, error);
    if (status == RKV_OK && budget &&
        rkv_disk_used_bytes(store->options.disk) + on_their_way + bytes > budget && on_their_way)
        return rkv_fail(error, RKV_BUSY, "other long values may take the rest of the disk budget");
    return status;
}

static enum rkv_warmth warmth_of(struct rkv_engine *engine, struct rkv_bytes key)
{
    uint64_t hash = rkv_key_hash(&store->arena.geometry, key);
    struct rkv_partition *partition = rkv_partition_of(engine, hash);
    struct rkv_spot spot;
    enum rkv_warmth warmth = RKV_UNMARKED;
    rkv_lock(&partition->mutex);
    if (rkv_spot_find(engine, hash, key, &spot))
        warmth = rkv_mark_get(store->marks, spot.location);
    /* In an arena larger than the budget, nothing else would ever cool it. */
    if (warmth > RKV_COLD)
        rkv_mark_change(store->marks, spot.location, warmth - 1);
    rkv_unlock(&partition->mutex);
    return warmth;
}

static bool visit(struct rkv_disk_job *job, const struct rkv_disk_item *item)
{
    struct sample *sample = RKV_CONTAINER(job, struct sample, errand.job);
    struct candidate *candidate = &sample->candidates[sample->count++];
    candidate->warmth = warmth_of(sample->errand.engine, item->key);
    candidate->version = item->version;
    candidate->bytes = item->key.size + item->value_bytes + OVERHEAD_BYTES_PER_KEY;
    candidate->key.bytes = item->key.size;
    rkv_copy(candidate->key.key, item->key);
    return sample->count < SAMPLE_KEYS;
}

static int compare(const void *left, const void *right)
{
    const struct candidate *a = left, *b = right;
    if (a->warmth != b->warmth)
        return a->warmth < b->warmth ? -1 : 1;
    return (a->version > b->version) - (a->version < b->version);
}

/* Takes what it deletes off *excess. RKV_NOT_FOUND if there are no keys left. */
static enum rkv_status evict_from_sample(struct sample *sample, struct rkv_key_cursor *cursor,
                                         uint64_t *excess, struct rkv_error *error)
{
    struct rkv_engine *engine = sample->errand.engine;
    bool from_start = cursor->bytes == 0;
    sample->count = 0;
    sample->errand.job = (struct rkv_disk_job){.kind = RKV_JOB_SCAN,
                                               .key = {cursor->key, cursor->bytes},
                                               .after_key = !from_start,
                                               .visit = visit};
    enum rkv_status status = rkv_janitor_run_job(&sample->errand, error);
    if (status != RKV_OK)
        return status;
    *cursor = sample->count == SAMPLE_KEYS ? sample->candidates[SAMPLE_KEYS - 1].key
                                           : (struct rkv_key_cursor){0};
    if (sample->count == 0)
        return from_start ? RKV_NOT_FOUND : RKV_OK;

    qsort(sample->candidates, sample->count, sizeof *sample->candidates, compare);
    size_t victims = 0, victims_max = (sample->count + (from_start ? 3 : 0)) / 4;
    for (; victims < victims_max && *excess; victims++) {
        const struct candidate *victim = &sample->candidates[victims];
        struct rkv_request *request = &sample->deletes[victims].request;
        rkv_request_begin(request, engine, RKV_REQUEST_DELETE,
                          (struct rkv_bytes){victim->key.key, victim->key.bytes});
        request->flags = RKV_IF_VERSION;
        request->version = victim->version;
        *excess -= rkv_min(*excess, victim->bytes);
    }
    rkv_janitor_run(engine, sample->deletes, victims);
    for (size_t i = 0; i < victims; i++) {
        struct rkv_request *request = &sample->deletes[i].request;
        store->disk_evictions += request->status == RKV_OK;
        if (request->status > RKV_CONDITION_FAILED && request->status != RKV_WRONG_SHARD)
            status = rkv_fail(error, request->status, "%s", request->error.text);
        rkv_request_finish(request);
    }
    return status;
}

static enum rkv_status evict(struct rkv_engine *engine, struct rkv_key_cursor *cursor,
                             uint64_t excess, struct rkv_error *error)
{
    struct sample *sample = malloc(sizeof *sample);
    if (!sample)
        return rkv_fail(error, RKV_NO_RESOURCES, "out of memory");
    sample->errand.engine = store;
    enum rkv_status status = RKV_OK;
    while (status == RKV_OK && excess && store->flush_state == RKV_FLUSH_NONE)
        status = evict_from_sample(sample, cursor, &excess, error);
    free(sample);
    return status;
}

bool rkv_budget_keep(struct rkv_engine *engine, struct rkv_key_cursor *cursor)
{
    uint64_t budget = store->options.disk_budget_bytes;
    if (!budget)
        return false;
    /* A replica gets its primary's deletes. */
    bool evicts = store->options.evict_from_disk &&
                  rkv_engine_answers_for(engine, (struct rkv_bytes){0}, NULL) == RKV_OK;
    uint64_t wanted = store->disk_wanted_bytes, version = store->last_version;
    /* Evict from 15/16 down to 7/8, so that writers seldom have to wait. */
    uint64_t high = budget - rkv_max(wanted, budget / 16),
             low = budget - rkv_max(wanted, budget / 8);
    bool due = evicts ? wanted || rkv_disk_used_bytes(store->options.disk) > high
                      : wanted && version != store->budget_version;
    struct rkv_error error;
    enum rkv_status status = RKV_OK;
    if (due) {
        struct rkv_errand checkpoint = {.engine = store, .job.kind = RKV_JOB_CHECKPOINT};
        status = rkv_janitor_run_job(&checkpoint, &error);
        store->budget_version = version;
    }
    store->disk_wanted_bytes = 0;
    uint64_t used = rkv_disk_used_bytes(store->options.disk);
    bool evicting = status == RKV_OK && due && evicts && used > high;
    if (evicting)
        status = evict(engine, cursor, used - low, &error);
    /* A disk that has failed has said so itself, and would be reported on every round. */
    if (status != RKV_OK && status != RKV_NOT_FOUND && status != RKV_CANCELLED &&
        status != RKV_IO && status != RKV_UNAVAILABLE)
        rkv_report(RKV_ERROR, "keeping the disk budget: %s", error.text);
    return status == RKV_OK && (evicting || store->disk_wanted_bytes);
}
