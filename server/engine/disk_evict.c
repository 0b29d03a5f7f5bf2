#include "server/engine/disk_evict.h"

#include <stdlib.h>

#include "server/engine/budget.h"
#include "server/engine/janitor.h"
#include "server/engine/write.h"
#include "server/runtime/report.h"

#define SAMPLE_KEYS 2048
#define VICTIMS_PER_SAMPLE (SAMPLE_KEYS / 4)
#define SAMPLE_KEY_BYTES (256 * RKV_KIB)

struct candidate {
    enum rkv_warmth warmth;
    uint64_t version, bytes;
    struct rkv_bytes key;
};

struct sample {
    struct rkv_engine *engine;
    struct rkv_janitor_job scan;
    size_t count, key_bytes;
    bool is_full;
    uint64_t spare_bytes[RKV_NAMESPACE_NUMBERS]; /* of memory, that each namespace may lose */
    uint8_t keys[SAMPLE_KEY_BYTES + RKV_KEY_BYTES_MAX];
    struct candidate candidates[SAMPLE_KEYS];
    struct rkv_janitor_request deletes[VICTIMS_PER_SAMPLE];
};

static enum rkv_warmth warmth_of(struct rkv_engine *engine, struct rkv_bytes key, bool *pinned)
{
    struct rkv_cache *cache = &engine->cache;
    uint64_t hash = rkv_engine_hash(engine, key);
    struct rkv_cursor cursor;
    enum rkv_warmth warmth = RKV_UNMARKED;
    struct rkv_partition *partition = rkv_partition_lock(cache, hash);
    *pinned = rkv_key_is_pinned(&cache->pinned, hash, key);
    if (rkv_cursor_find(cache, hash, key, &cursor))
        warmth = rkv_mark_get(cache->marks, cursor.location);
    /* In an arena larger than the budget, nothing else would ever cool it. */
    if (warmth > RKV_COLD)
        rkv_mark_change(cache->marks, cursor.location, warmth - 1);
    rkv_partition_unlock(partition);
    return warmth;
}

static bool visit(struct rkv_disk_job *job, const struct rkv_disk_item *item)
{
    struct sample *sample = RKV_CONTAINER(job, struct sample, scan.job);
    bool pinned;
    enum rkv_warmth warmth = warmth_of(sample->engine, item->key, &pinned);
    if (pinned || rkv_is_catalog_key(item->key) ||
        (warmth != RKV_UNMARKED && !sample->spare_bytes[rkv_namespace_of(item->key)]))
        return true;
    struct candidate *candidate = &sample->candidates[sample->count++];
    candidate->warmth = warmth;
    candidate->version = item->version;
    candidate->bytes = rkv_disk_charge(item->key.size, item->value_bytes, item->expiry_ms);
    candidate->key = (struct rkv_bytes){sample->keys + sample->key_bytes, item->key.size};
    rkv_copy(sample->keys + sample->key_bytes, item->key);
    sample->key_bytes += item->key.size;
    sample->is_full = sample->count == SAMPLE_KEYS || sample->key_bytes >= SAMPLE_KEY_BYTES;
    return !sample->is_full;
}

static int compare(const void *left, const void *right)
{
    const struct candidate *a = left, *b = right;
    if (a->warmth != b->warmth)
        return a->warmth < b->warmth ? -1 : 1;
    return (a->version > b->version) - (a->version < b->version);
}

static enum rkv_status run(struct rkv_engine *engine, struct rkv_janitor_job *job,
                           struct rkv_error *error)
{
    rkv_janitor_start_job(engine->janitor, engine->options.disk, job);
    rkv_janitor_await_jobs(engine->janitor);
    *error = job->error;
    return job->status;
}

/* A key that is in memory goes only as it could from there: if its namespace has borrowed. */
static void find_spare_bytes(struct sample *sample)
{
    const struct rkv_quotas *quotas = &sample->engine->cache.quotas;
    unsigned victim = rkv_quotas_choose_victim(quotas, RKV_NO_WRITER);
    for (unsigned number = 0; number < RKV_NAMESPACE_NUMBERS; number++) {
        int64_t loan = rkv_borrowed_bytes(quotas, number);
        /* Those that share a quota share its loan, by their sizes. */
        if (loan > 0 && quotas->shares[number])
            loan = (int64_t)((double)loan * (double)quotas->totals[number].bytes /
                             ((double)loan + (double)atomic_load(&quotas->quota_bytes[0])));
        sample->spare_bytes[number] = !rkv_quotas_apply(quotas) ? UINT64_MAX
                                      : loan > 0                ? (uint64_t)loan
                                      : number == victim
                                          ? atomic_load(&quotas->quota_bytes[number]) / 64 + 1
                                          : 0;
    }
}

static bool may_go(struct sample *sample, const struct candidate *victim)
{
    uint64_t *spare = &sample->spare_bytes[rkv_namespace_of(victim->key)];
    if (victim->warmth == RKV_UNMARKED)
        return true;
    bool has_spare = *spare > 0;
    *spare -= rkv_min(*spare, victim->bytes);
    return has_spare;
}

/* Takes what it deletes off *excess. RKV_NOT_FOUND if no unpinned key is left. */
static enum rkv_status evict_from_sample(struct sample *sample, uint64_t *excess,
                                         struct rkv_error *error)
{
    struct rkv_engine *engine = sample->engine;
    struct rkv_budget *budget = engine->budget;
    bool from_start = budget->cursor_bytes == 0;
    sample->count = sample->key_bytes = 0;
    sample->is_full = false;
    rkv_gather(&engine->cache.gatherer);
    find_spare_bytes(sample);
    sample->scan.job = (struct rkv_disk_job){.kind = RKV_JOB_SCAN,
                                             .key = {budget->cursor, budget->cursor_bytes},
                                             .after_key = !from_start,
                                             .visit = visit};
    enum rkv_status status = run(engine, &sample->scan, error);
    if (status != RKV_OK)
        return status;
    struct rkv_bytes last =
        sample->is_full ? sample->candidates[sample->count - 1].key : (struct rkv_bytes){0};
    rkv_copy(budget->cursor, last);
    budget->cursor_bytes = last.size;
    if (sample->count == 0)
        return from_start ? RKV_NOT_FOUND : RKV_OK;

    qsort(sample->candidates, sample->count, sizeof *sample->candidates, compare);
    size_t victims = 0, victims_max = (sample->count + (from_start ? 3 : 0)) / 4;
    for (size_t i = 0; i < victims_max && *excess; i++) {
        const struct candidate *victim = &sample->candidates[i];
        if (!may_go(sample, victim))
            continue;
        struct rkv_request *request = &sample->deletes[victims++].request;
        rkv_request_begin(request, engine, RKV_REQUEST_DELETE, victim->key);
        request->flags = RKV_IF_VERSION;
        request->evicts = true;
        request->version = victim->version;
        *excess -= rkv_min(*excess, victim->bytes);
    }
    rkv_requests_run(sample->deletes, victims, rkv_step_write);
    for (size_t i = 0; i < victims; i++) {
        struct rkv_request *request = &sample->deletes[i].request;
        budget->evictions += request->status == RKV_OK;
        if (request->status > RKV_CONDITION_FAILED && request->status != RKV_WRONG_SHARD)
            status = rkv_fail(error, request->status, "%s", request->error.text);
        rkv_request_finish(request);
    }
    return status;
}

static enum rkv_status evict(struct rkv_engine *engine, uint64_t limit, uint64_t excess,
                             struct rkv_error *error)
{
    struct sample *sample = malloc(sizeof *sample);
    if (!sample)
        return rkv_fail_no_memory(error);
    sample->engine = engine;
    enum rkv_status status = RKV_OK;
    /* An operator who has set too low a budget can stop it by setting another. */
    while (status == RKV_OK && excess && engine->budget->evicting_bytes == limit &&
           !rkv_sweep_is_running(engine->sweeper))
        status = evict_from_sample(sample, &excess, error);
    free(sample);
    return status;
}

bool rkv_disk_evict_some(struct rkv_engine *engine, struct rkv_disk_use use)
{
    uint64_t limit = engine->budget->evicting_bytes;
    /* Evict from 15/16 down to 7/8, so that writers seldom have to wait. */
    uint64_t high = limit - rkv_max(use.wanted_bytes, limit / 16);
    uint64_t low = limit - rkv_max(use.wanted_bytes, limit / 8);
    /* A replica gets its primary's deletes. */
    if (!limit || use.bytes <= high ||
        rkv_engine_answers_for(engine, (struct rkv_bytes){0}, NULL) != RKV_OK)
        return false;
    /* Until a checkpoint, what was overwritten or deleted still counts. */
    struct rkv_error error;
    enum rkv_status status =
        run(engine, &(struct rkv_janitor_job){.job.kind = RKV_JOB_CHECKPOINT}, &error);
    uint64_t used = rkv_disk_used_bytes(engine->options.disk);
    bool evicting = status == RKV_OK && used > high;
    if (evicting)
        status = evict(engine, limit, used - low, &error);
    /* A disk that has failed has said so itself, and would be reported on every round. */
    if (status != RKV_OK && status != RKV_NOT_FOUND && status != RKV_CANCELLED &&
        status != RKV_IO && status != RKV_UNAVAILABLE)
        rkv_report(RKV_ERROR, "keeping the disk budget: %s", error.text);
    return status == RKV_OK && evicting;
}
