#include "server/engine/engine.h"

#include <inttypes.h>
#include <stdlib.h>

#include "common/base/clock.h"
#include "common/base/text.h"
#include "server/cache/peek.h"
#include "server/engine/budget.h"
#include "server/engine/census.h"
#include "server/engine/discard.h"
#include "server/engine/disk_evict.h"
#include "server/engine/events.h"
#include "server/engine/hot_save.h"
#include "server/engine/janitor.h"
#include "server/engine/pinning.h"
#include "server/engine/scan.h"
#include "server/engine/wanted.h"
#include "server/engine/wanted_load.h"
#include "server/engine/warm.h"
#include "server/engine/write.h"

#define IDLE_MS 250
#define WATCHFUL_MS 25
#define PRUNE_PINS_MS 200
#define EXPIRY_SLICE_MS 2 /* of every ten, when there is that much to expire */
#define EXPIRY_REST_MS 8

static uint64_t discard_some(struct rkv_engine *engine)
{
    rkv_warm_stop(engine->warmer);
    enum rkv_discard_step step = rkv_discard_some(engine->discarder);
    if (step == RKV_DISCARD_WAITS)
        return rkv_disk_has_failed(engine->options.disk) ? IDLE_MS : 1;
    if (step == RKV_DISCARD_ENDS) {
        rkv_warm_start(engine->warmer);
        rkv_discard_end(engine->discarder);
    }
    return 0;
}

/* The janitor's turn. */
static uint64_t tidy(void *context)
{
    struct rkv_engine *engine = context;
    if (rkv_sweep_some(engine->sweeper))
        return 0;
    if (engine->options.disk && rkv_engine_is_discarding(engine))
        return discard_some(engine);
    bool awaited = atomic_exchange(&engine->budget->awaited, false);
    struct rkv_disk *disk = engine->options.disk;
    struct rkv_disk_use use = disk ? rkv_disk_use(disk) : (struct rkv_disk_use){0};
    bool hurry = rkv_warm_some(engine->warmer, use.removals);
    hurry |= rkv_wanted_load_some(engine->wanted_loader);
    bool shows_use = rkv_warm_shows_use(engine->warmer);
    /* Until the hot keys are back, they would look like the best victims. */
    if (shows_use || !hurry || awaited || use.wanted_bytes)
        hurry |= rkv_disk_evict_some(engine, use);
    hurry |= shows_use && rkv_hot_save_some(engine->hot_saver);
    if (rkv_server_ms() >= engine->prune_pins_ms) {
        rkv_pinning_prune(engine);
        engine->prune_pins_ms = rkv_server_ms() + PRUNE_PINS_MS;
    }
    bool expiring = true;
    for (uint64_t until = rkv_now_ns() + EXPIRY_SLICE_MS * RKV_NS_PER_MS;
         expiring && rkv_now_ns() < until;)
        expiring = rkv_reclaim_expired(engine->reclaimer);
    /* Waiting for a request may have used up the wake-up that a flush sent. */
    if (hurry || rkv_sweep_is_running(engine->sweeper) || engine->budget->awaited)
        return 0;
    if (expiring)
        return EXPIRY_REST_MS;
    return engine->budget->evicting_bytes || rkv_wanted_count(engine->wanted) ? WATCHFUL_MS
                                                                              : IDLE_MS;
}

static void carry(struct rkv_engine *engine, struct rkv_image *image)
{
    rkv_namespaces_carry(engine, image);
    rkv_cache_carry(&engine->cache, image);
    if (engine->evictor) {
        rkv_history_carry(engine->history, image);
        rkv_evictor_carry(engine->evictor, image);
    }
    RKV_CARRY(image, "budget.evictions", engine->budget->evictions);
    rkv_warmer_carry(engine->warmer, image);
}

static enum rkv_status build(struct rkv_engine *engine, struct rkv_error *error)
{
    const struct rkv_engine_options *options = &engine->options;
    struct rkv_cache *cache = &engine->cache;
    bool cold = options->disk && rkv_disk_keys(options->disk);
    bool evicts = options->disk || options->evict;
    uint64_t room_bytes = rkv_budget_room_bytes(options);
    struct rkv_cache_options cache_options = {
        .memory_bytes = options->memory_bytes,
        .slice_bytes = options->slice_bytes,
        .pinned_bytes_max = room_bytes * options->pin_percent / 100,
        .room_bytes = room_bytes,
        .huge_pages = options->huge_pages,
        .lanes = options->lanes,
        .bucket_flags = cold ? RKV_BUCKET_UNWARMED : 0,
        .drop_if_dead = rkv_commit_drop_if_dead,
        .context = engine,
        .evicted = rkv_events_report_eviction,
        .image = options->image,
    };
    enum rkv_status status = rkv_cache_open(cache, &cache_options, error);
    /* With no disk to remember the last version, start so far from it that they will never meet. */
    uint64_t random = 0;
    if (status == RKV_OK && !options->disk)
        status = rkv_random(&random, sizeof random, error);
    if (status != RKV_OK)
        return status;
    for (unsigned i = 0; i < cache->partition_count; i++)
        cache->partitions[i].last_version = (random >> 2) + i;

    engine->history = evicts ? rkv_history_open(cache) : NULL;
    engine->evictor =
        engine->history ? rkv_evictor_open(cache, engine->history, options->disk) : NULL;
    engine->reclaimer = rkv_reclaimer_open(cache, engine->evictor);
    engine->bins = rkv_bins_open(cache->partition_count);
    engine->sweeper = rkv_sweeper_open(engine);
    engine->budget = calloc(1, sizeof *engine->budget);
    engine->warmer = rkv_warmer_open(engine, cold);
    engine->census = rkv_census_open(engine);
    engine->discarder = rkv_discarder_open(engine);
    engine->wanted = rkv_wanted_open(options->disk ? cache->arena.geometry.arena_bytes : 0);
    engine->wanted_loader = rkv_wanted_loader_open(engine);
    engine->hot_saver = rkv_hot_saver_open(engine);
    engine->janitor = rkv_janitor_open(tidy, engine);
    if ((evicts && !engine->evictor) || !engine->reclaimer || !engine->bins || !engine->sweeper ||
        !engine->budget || !engine->warmer || !engine->census || !engine->hot_saver ||
        !engine->discarder || !engine->wanted || !engine->wanted_loader || !engine->janitor)
        return rkv_fail_no_memory(error);
    engine->budget->bytes = options->disk_budget_bytes;
    engine->budget->evicting_bytes = options->evict_from_disk ? options->disk_budget_bytes : 0;
    status = rkv_namespaces_open(engine, error);
    if (status == RKV_OK && options->image)
        carry(engine, options->image);
    else if (status == RKV_OK && cold)
        rkv_warm_start(engine->warmer);
    return status;
}

enum rkv_status rkv_engine_open(const struct rkv_engine_options *options,
                                struct rkv_engine **engine, struct rkv_error *error)
{
    struct rkv_engine *made = aligned_alloc(_Alignof(struct rkv_engine), sizeof *made);
    if (!made)
        return rkv_fail_no_memory(error);
    *made = (struct rkv_engine){.options = *options, .frozen = options->image != NULL};
    enum rkv_status status = build(made, error);
    if (options->image && rkv_image_check(options->image, error) != RKV_OK)
        status = RKV_CORRUPT;
    made->cache.arena.image = NULL;
    if (status == RKV_OK)
        *engine = made;
    else
        rkv_engine_close(made);
    return status;
}

enum rkv_status rkv_engine_start_janitor(struct rkv_engine *engine, struct rkv_error *error)
{
    engine->frozen = false;
    return rkv_janitor_start(engine->janitor, error);
}

void rkv_engine_stop_janitor(struct rkv_engine *engine)
{
    rkv_janitor_stop(engine->janitor);
    if (!engine->frozen && rkv_warm_shows_use(engine->warmer))
        rkv_hot_save(engine->hot_saver);
}

void rkv_engine_suspend_janitor(struct rkv_engine *engine)
{
    rkv_janitor_stop(engine->janitor);
}

void rkv_engine_await_sweep(struct rkv_engine *engine)
{
    while (rkv_sweep_is_running(engine->sweeper))
        rkv_nap();
}

void rkv_engine_save(struct rkv_engine *engine, struct rkv_image *image)
{
    RKV_ASSERT(!rkv_sweep_is_running(engine->sweeper));
    carry(engine, image);
    rkv_arena_save(&engine->cache.arena, image);
}

void rkv_engine_close(struct rkv_engine *engine)
{
    if (!engine)
        return;
    rkv_janitor_close(engine->janitor);
    rkv_namespaces_close(engine->namespaces);
    rkv_hot_saver_close(engine->hot_saver);
    rkv_wanted_loader_close(engine->wanted_loader);
    rkv_wanted_close(engine->wanted);
    rkv_discarder_close(engine->discarder);
    rkv_census_close(engine->census);
    rkv_warmer_close(engine->warmer);
    free(engine->budget);
    rkv_sweeper_close(engine->sweeper);
    rkv_bins_close(engine->bins);
    rkv_reclaimer_close(engine->reclaimer);
    rkv_evictor_close(engine->evictor);
    rkv_history_close(engine->history);
    rkv_cache_close(&engine->cache);
    free(engine);
}

bool rkv_engine_expect_remote_readers(struct rkv_engine *engine)
{
    return rkv_sweeper_expect_remote_readers(engine->sweeper);
}

/* ---- Requests */

bool rkv_engine_poll(struct rkv_engine *engine, unsigned lane)
{
    if (atomic_load_explicit(&engine->frozen, memory_order_relaxed))
        return false;
    bool worked = engine->options.disk && rkv_disk_poll(engine->options.disk, lane);
    return rkv_reclaim_poll(engine->reclaimer, lane) || worked;
}

enum rkv_step rkv_request_step(struct rkv_request *request)
{
    if (request->stage == RKV_STAGE_ENDED)
        return RKV_STEP_DONE;
    switch (request->kind) {
    case RKV_REQUEST_GET:
        return rkv_step_get(request);
    case RKV_REQUEST_FLUSH:
        return rkv_step_flush(request);
    case RKV_REQUEST_SCAN:
        return rkv_step_scan(request);
    case RKV_REQUEST_PIN:
        return rkv_step_pin(request);
    default:
        return rkv_step_write(request);
    }
}

void rkv_engine_prefetch(const struct rkv_engine *engine, const uint64_t *hashes, size_t count)
{
    rkv_cache_prefetch(&engine->cache, hashes, count);
}

void rkv_engine_note_use(struct rkv_engine *engine, uint64_t hash)
{
    rkv_cache_note_use(&engine->cache, hash);
}

void rkv_engine_gather_hits_by(struct rkv_engine *engine, rkv_gather_hits *gather, void *context)
{
    engine->cache.gatherer.gather = gather;
    engine->cache.gatherer.context = context;
}

/* ---- Figures */

enum rkv_status rkv_engine_set_budget(struct rkv_engine *engine, uint64_t bytes, bool evicts,
                                      unsigned pin_percent, struct rkv_error *error)
{
    struct rkv_engine_options options = engine->options;
    options.disk_budget_bytes = bytes;
    options.evict_from_disk = evicts;
    struct rkv_pinned_keys *pinned = &engine->cache.pinned;
    uint64_t room_bytes = rkv_budget_room_bytes(&options);
    uint64_t pinned_bytes_max = room_bytes * pin_percent / 100;
    if (pinned->bytes > pinned_bytes_max)
        return rkv_fail(error, RKV_INVALID,
                        "pinned keys take %s, and could then take only %s; unpin some first",
                        rkv_size_text(pinned->bytes).text, rkv_size_text(pinned_bytes_max).text);
    pinned->bytes_max = pinned_bytes_max;
    rkv_namespaces_set_room(engine, room_bytes, pin_percent);
    engine->budget->bytes = bytes;
    engine->budget->evicting_bytes = evicts ? bytes : 0;
    if (options.disk)
        rkv_disk_set_budget(options.disk, bytes, evicts);
    rkv_janitor_wake(engine->janitor);
    return RKV_OK;
}

bool rkv_engine_wants_use(const struct rkv_engine *engine)
{
    return engine->evictor;
}

bool rkv_engine_contended(const struct rkv_engine *engine)
{
    return rkv_reclaim_is_contended(engine->reclaimer);
}

bool rkv_engine_count_keys(struct rkv_engine *engine, uint64_t *keys)
{
    bool all = !rkv_warm_report(engine->warmer).cold && !rkv_flush_is_pending(engine->sweeper),
         evicted;
    *keys = rkv_cache_count(&engine->cache, &evicted).keys;
    /* While slots move, the cache has keys of another shard too. */
    if (engine->options.authority && engine->options.authority->moving)
        return false;
    /* A census that has begun meanwhile has cleared what says `evicted`. */
    return all && !evicted && !rkv_warm_report(engine->warmer).cold;
}

const struct rkv_arena *rkv_engine_arena(const struct rkv_engine *engine)
{
    return &engine->cache.arena;
}

uint64_t rkv_engine_value_bytes_max(const struct rkv_engine *engine)
{
    return rkv_cache_value_bytes_max(&engine->cache);
}

unsigned rkv_engine_depth(const struct rkv_engine *engine)
{
    return rkv_index_stats(engine->cache.index).depth;
}

size_t rkv_engine_stats(struct rkv_engine *engine, char *out, size_t capacity)
{
    struct rkv_cache *cache = &engine->cache;
    bool evicted;
    struct rkv_warmth_report warmth = rkv_warm_report(engine->warmer);
    struct rkv_cache_counts counts = rkv_cache_count(cache, &evicted);
    struct rkv_index_stats index = rkv_index_stats(cache->index);
    uint64_t upload_bytes = rkv_pins_upload_bytes(cache->pins);
    const struct {
        const char *name;
        uint64_t value;
    } figures[] = {
        {"keys", counts.keys},
        {"arena_bytes", cache->arena.geometry.arena_bytes},
        {"arena_slices", cache->arena.geometry.slice_count},
        {"arena_used_bytes", counts.record_bytes + index.bytes + upload_bytes},
        {"arena_free_bytes", rkv_heap_free_bytes(cache->heap)},
        {"record_bytes", counts.record_bytes},
        {"index_bytes", index.bytes},
        {"upload_bytes", upload_bytes},
        {"value_bytes_max", rkv_cache_value_bytes_max(cache)},
        {"index_segments", index.segments},
        {"index_splits", index.splits},
        {"index_merges", index.merges},
        {"evictions", counts.evictions},
        {"pinned_keys", cache->pinned.count},
        {"pinned_bytes", cache->pinned.bytes},
        {"pinned_limit_bytes", cache->pinned.bytes_max},
        {"pins_dropped", cache->pinned.dropped},
        {"expirations", counts.expirations},
        {"moves", counts.moves},
        {"disk_loads", counts.loads},
        {"disk_evictions", engine->budget->evictions},
        {"disk_budget_bytes", engine->budget->bytes},
        {"disk_budget_evicts", engine->budget->evicting_bytes > 0},
        {"warm_keys", warmth.keys},
        {"sweeping", rkv_sweep_is_running(engine->sweeper)},
    };
    static const char *const warm_states[] = {"none", "running", "done"};
    size_t used = 0;
    for (size_t i = 0; i < RKV_COUNT(figures); i++)
        used += rkv_format(out + used, capacity - used, "%s %" PRIu64 "\n", figures[i].name,
                           figures[i].value);
    return used +
           rkv_format(out + used, capacity - used, "warm_state %s\n", warm_states[warmth.state]);
}
