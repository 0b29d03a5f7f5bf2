#include "server/engine/warm.h"

#include <inttypes.h>
#include <stdlib.h>

#include "server/engine/census.h"
#include "server/engine/discard.h"
#include "server/engine/hot_load.h"
#include "server/engine/janitor.h"
#include "server/engine/read.h"
#include "server/engine/wanted.h"
#include "server/runtime/clock.h"
#include "server/runtime/report.h"
#include "server/storage/copies.h"

#define RANGES_MAX 16
#define KEYS_PER_ROUND 2048
#define REPORT_EVERY_MS 5000

struct bound {
    size_t size;
    uint8_t bytes[RKV_KEY_BYTES_MAX];
};

/* The keys after one bound, up to and including another. An empty bound is none. */
struct key_range {
    struct rkv_janitor_job scan;
    struct rkv_warmer *warmer;
    struct bound after, last, start; /* `start` is `after` as the round began */
    unsigned keys;
    uint64_t long_bytes; /* of the value that it is at */
    enum {
        RANGE_ENDED,
        RANGE_GOES_ON,
        RANGE_AT_LONG_VALUE,
        RANGE_OUT_OF_ROOM,
    } outcome;
};

struct rkv_warmer {
    struct rkv_engine *engine;
    _Atomic enum rkv_warm_state state;
    atomic_bool cold;
    _Atomic uint64_t keys;
    atomic_bool hot_loaded;

    /* The rest is the janitor's. */
    struct rkv_hot_loader *hot_loader;
    uint32_t round, position;
    uint64_t committed; /* the log's position as the round began */
    uint64_t reported_ms;
    unsigned range_count;
    struct key_range ranges[RANGES_MAX];
    struct rkv_janitor_request gets[RANGES_MAX];
};

struct rkv_warmer *rkv_warmer_open(struct rkv_engine *engine, bool cold)
{
    struct rkv_warmer *made = calloc(1, sizeof *made);
    if (made) {
        made->engine = engine;
        made->cold = cold;
        made->range_count = (unsigned)rkv_min(rkv_max(engine->options.lanes - 1, 1), RANGES_MAX);
        made->hot_loader = cold ? rkv_hot_loader_open(engine) : NULL;
    }
    return made;
}

void rkv_warmer_close(struct rkv_warmer *warmer)
{
    if (warmer)
        rkv_hot_loader_close(warmer->hot_loader);
    free(warmer);
}

void rkv_warm_start(struct rkv_warmer *warmer)
{
    for (unsigned i = 0; i < warmer->range_count; i++)
        warmer->ranges[i] =
            (struct key_range){.warmer = warmer, .outcome = i ? RANGE_ENDED : RANGE_GOES_ON};
    warmer->keys = warmer->reported_ms = warmer->position = 0;
    warmer->state = RKV_WARM_RUNNING;
    rkv_janitor_wake(warmer->engine->janitor);
}

void rkv_warmer_carry(struct rkv_warmer *warmer, struct rkv_image *image)
{
    RKV_CARRY(image, "warmer.state", warmer->state);
    RKV_CARRY(image, "warmer.cold", warmer->cold);
    RKV_CARRY(image, "warmer.keys", warmer->keys);
    RKV_CARRY(image, "warmer.hot_loaded", warmer->hot_loaded);
    if (rkv_image_is_loading(image) && warmer->state == RKV_WARM_RUNNING) {
        warmer->cold = true;
        rkv_warm_start(warmer);
    }
}

void rkv_warm_stop(struct rkv_warmer *warmer)
{
    warmer->state = RKV_WARM_NONE;
    warmer->cold = true;
    rkv_census_abandon(warmer->engine->census);
}

struct rkv_warmth_report rkv_warm_report(const struct rkv_warmer *warmer)
{
    return (struct rkv_warmth_report){warmer->state, warmer->cold, warmer->keys};
}

/* ---- Ranges */

static struct rkv_bytes bytes_of(const struct bound *bound)
{
    return (struct rkv_bytes){bound->bytes, bound->size};
}

/* Finds a short key that lies about half way through the range, taking keys as fractions. */
static bool find_middle(const struct key_range *range, struct bound *middle)
{
    const struct bound *low = &range->after, *high = &range->last;
    unsigned gap = high->size ? 0 : 1; /* between the bytes so far */
    for (size_t i = 0; i < RKV_KEY_BYTES_MAX; i++) {
        unsigned from = i < low->size ? low->bytes[i] : 0;
        unsigned to = 256 * gap + (i < high->size ? high->bytes[i] : 0);
        gap = to - from;
        middle->bytes[i] = (uint8_t)(gap < 2 ? from : rkv_min(from + gap / 2, 255));
        middle->size = i + 1;
        if (middle->bytes[i] > from)
            return true;
        gap = gap ? 1 : 0;
    }
    return false;
}

/* Gives each range that has ended the upper half of one that has not. */
static void share_ranges(struct rkv_warmer *warmer)
{
    for (unsigned i = 0; i < warmer->range_count; i++) {
        struct key_range *idle = &warmer->ranges[i];
        for (unsigned j = 0; j < warmer->range_count && idle->outcome == RANGE_ENDED; j++) {
            struct key_range *busy = &warmer->ranges[(warmer->round + i + j) % warmer->range_count];
            if (busy->outcome == RANGE_ENDED || !busy->after.size ||
                !find_middle(busy, &idle->after))
                continue;
            idle->last = busy->last;
            busy->last = idle->after;
            idle->outcome = RANGE_GOES_ON;
        }
    }
}

/* ---- A round */

/* It never evicts, and leaves some room for what clients want. */
static uint64_t room_bytes(const struct rkv_cache *cache)
{
    uint64_t free_bytes = rkv_heap_free_bytes(cache->heap);
    return free_bytes - rkv_min(free_bytes, cache->arena.geometry.arena_bytes / 32);
}

static bool has_room(const struct rkv_cache *cache, uint64_t bytes)
{
    return room_bytes(cache) >= rkv_max(bytes, 1);
}

/* For a key that copied changes have got in the way of. No reader brings it into a replica. */
static void want_later(struct rkv_engine *engine, struct rkv_bytes key, uint64_t value_bytes)
{
    struct rkv_wanted_key wanted = {
        .hash = rkv_engine_hash(engine, key), .value_bytes = value_bytes, .key = key};
    if (engine->options.authority)
        (void)rkv_wanted_add(engine->wanted, &wanted);
}

/* Caches the key if `state` is given and still holds. Either way, readers can find it afterwards.
 */
static void settle(struct rkv_warmer *warmer, unsigned lane, struct rkv_bytes key,
                   const struct rkv_key_state *state)
{
    struct rkv_engine *engine = warmer->engine;
    uint64_t hash = rkv_engine_hash(engine, key);
    struct rkv_cursor cursor;
    struct rkv_partition *partition = rkv_partition_lock(&engine->cache, hash);
    if (!rkv_cursor_find(&engine->cache, hash, key, &cursor)) {
        /* The scan may have missed a write that was published during this round. */
        bool current = state && state->version > partition->flush_version &&
                       rkv_bins_unseen_end(engine->bins, hash) <= warmer->committed &&
                       !rkv_bins_published_in(engine->bins, hash, warmer->round) &&
                       !rkv_pending_write(engine, hash, key);
        if (!current || !rkv_cursor_insert(&engine->cache, &cursor, lane, key, state, RKV_COLD))
            rkv_cursor_remove(&engine->cache, &cursor, true);
        if (state && !current)
            want_later(engine, key, state->value_bytes);
    }
    rkv_partition_unlock(partition);
}

static bool visit(struct rkv_disk_job *job, const struct rkv_disk_item *item)
{
    struct key_range *range = RKV_CONTAINER(job, struct key_range, scan.job);
    struct rkv_warmer *warmer = range->warmer;
    if (range->last.size && rkv_bytes_compare(item->key, bytes_of(&range->last)) > 0)
        return false;
    const struct rkv_cache *cache = &warmer->engine->cache;
    if (item->damage)
        rkv_report(RKV_WARNING, "%s", item->damage);
    bool fits = has_room(cache, item->value_bytes), is_long = rkv_is_long(item->value_bytes);
    /* What is free may all be in holes that are too small for a chunk, and the get would evict. */
    if (fits && is_long)
        fits = rkv_heap_has_room(cache->heap, rkv_chunk_block_bytes(item->value_bytes, 0));
    /* A long value that does not fit stays on disk, while there is room for shorter ones. */
    if (!fits && !has_room(cache, RKV_INLINE_BYTES_MAX)) {
        range->outcome = RANGE_OUT_OF_ROOM;
        return false;
    }
    struct rkv_key_state state = {.exists = true,
                                  .type = item->type,
                                  .version = item->version,
                                  .expiry_ms = item->expiry_ms,
                                  .value_bytes = item->value_bytes,
                                  .body = item->value};
    if (!is_long || !fits)
        settle(warmer, (unsigned)(range - warmer->ranges), item->key,
               is_long || item->damage ? NULL : &state);
    if (++range->keys < KEYS_PER_ROUND && !(is_long && fits))
        return true;
    range->outcome = is_long && fits ? RANGE_AT_LONG_VALUE : RANGE_GOES_ON;
    rkv_copy(range->after.bytes, item->key);
    range->after.size = item->key.size;
    range->long_bytes = item->value_bytes;
    return false;
}

/* A get must not keep its memory until the others have ended, since they may be waiting for it. Nor
 * may it wait for a sweep, which is this thread's job too, or for the log. */
static enum rkv_step step_get(struct rkv_request *request)
{
    const struct rkv_engine *engine = request->engine;
    enum rkv_step step = rkv_step_get(request);
    if (step == RKV_STEP_BUSY &&
        (rkv_sweep_is_running(engine->sweeper) || request->stage == RKV_STAGE_NEW ||
         !has_room(&engine->cache, RKV_CHUNK_BYTES)))
        step = rkv_request_end(request, RKV_CANCELLED);
    if (step == RKV_STEP_DONE) {
        rkv_pin_release(request->pin);
        request->pin = NULL;
    }
    return step;
}

static void load_long_values(struct rkv_warmer *warmer)
{
    size_t count = 0;
    uint64_t bytes = 0, sizes[RANGES_MAX];
    for (struct key_range *range = warmer->ranges; range < warmer->ranges + warmer->range_count;
         range++) {
        if (range->outcome != RANGE_AT_LONG_VALUE ||
            !has_room(&warmer->engine->cache, bytes + range->long_bytes))
            continue;
        bytes += sizes[count] = range->long_bytes;
        struct rkv_request *get = &warmer->gets[count++].request;
        rkv_request_begin(get, warmer->engine, RKV_REQUEST_GET, bytes_of(&range->after));
        get->wants_value = get->warms = true;
    }
    rkv_requests_run(warmer->gets, count, step_get);
    for (size_t i = 0; i < count; i++) {
        struct rkv_request *get = &warmer->gets[i].request;
        if (get->status == RKV_CANCELLED && has_room(&warmer->engine->cache, sizes[i]))
            want_later(warmer->engine, get->key, sizes[i]);
        rkv_request_finish(get);
    }
    for (struct key_range *range = warmer->ranges; range < warmer->ranges + warmer->range_count;
         range++)
        if (range->outcome == RANGE_AT_LONG_VALUE)
            settle(warmer, 0, bytes_of(&range->after), NULL);
}

static bool finish(struct rkv_warmer *warmer, const char *how)
{
    rkv_report(RKV_INFO, "warmed %" PRIu64 " keys; %s", warmer->keys, how);
    warmer->state = RKV_WARM_DONE;
    return false;
}

static bool clear_flags(struct rkv_warmer *warmer)
{
    warmer->cold = false;
    warmer->position = rkv_clear_unwarmed(&warmer->engine->cache, warmer->position);
    return warmer->position < RKV_WALK_END || finish(warmer, "that is all of them");
}

static bool load_hot_keys(struct rkv_warmer *warmer)
{
    if (warmer->hot_loader &&
        rkv_hot_load_some(warmer->hot_loader, room_bytes(&warmer->engine->cache), step_get))
        return true;
    rkv_hot_loader_close(warmer->hot_loader);
    warmer->hot_loader = NULL;
    warmer->hot_loaded = true;
    return true;
}

static bool run_round(struct rkv_warmer *warmer)
{
    if (!warmer->hot_loaded)
        return load_hot_keys(warmer);
    struct rkv_engine *engine = warmer->engine;
    struct key_range *ranges = warmer->ranges, *end = ranges + warmer->range_count;
    share_ranges(warmer);
    warmer->round = rkv_bins_begin_round(engine->bins);
    warmer->committed = rkv_disk_positions(engine->options.disk).committed;
    bool scanning = false;
    for (struct key_range *range = ranges; range < end; range++) {
        range->keys = 0;
        if (range->outcome == RANGE_ENDED)
            continue;
        scanning = true;
        range->outcome = RANGE_ENDED;
        range->start = range->after;
        range->scan.job = (struct rkv_disk_job){.kind = RKV_JOB_SCAN,
                                                .key = bytes_of(&range->start),
                                                .after_key = range->start.size > 0,
                                                .with_values = true,
                                                .visit = visit};
        rkv_janitor_start_job(engine->janitor, engine->options.disk, &range->scan);
    }
    if (!scanning)
        return clear_flags(warmer);
    rkv_janitor_await_jobs(engine->janitor);
    load_long_values(warmer);
    for (const struct key_range *range = ranges; range < end; range++)
        warmer->keys += range->keys;
    for (const struct key_range *range = ranges; range < end; range++) {
        if (range->scan.status != RKV_OK) {
            rkv_report(RKV_ERROR, "warming the arena: %s", range->scan.error.text);
            return finish(warmer, "the rest come in on use");
        }
        if (range->outcome == RANGE_OUT_OF_ROOM)
            return finish(warmer, "the arena is full, and the rest come in on use");
    }
    return true;
}

/* A server that started with no keys has had nothing to warm. */
static bool may_census(const struct rkv_warmer *warmer)
{
    return warmer->engine->options.disk && warmer->state != RKV_WARM_RUNNING &&
           !rkv_engine_is_discarding(warmer->engine);
}

bool rkv_warm_shows_use(const struct rkv_warmer *warmer)
{
    return may_census(warmer) || (warmer->state == RKV_WARM_RUNNING && warmer->hot_loaded);
}

bool rkv_warm_some(struct rkv_warmer *warmer, uint64_t removals)
{
    if (may_census(warmer))
        return rkv_census_some(warmer->engine->census, removals, &warmer->cold);
    if (warmer->state != RKV_WARM_RUNNING || rkv_engine_has_former_readers(warmer->engine))
        return false;
    if (rkv_server_ms() >= warmer->reported_ms + REPORT_EVERY_MS) {
        warmer->reported_ms = rkv_server_ms();
        rkv_report(RKV_INFO, "warming the arena: %" PRIu64 " of %" PRIu64 " keys", warmer->keys,
                   rkv_disk_keys(warmer->engine->options.disk));
    }
    return run_round(warmer);
}
