/* Filling the arena from the disk after a start, while requests are served. If everything fits, the
 * buckets stop sending readers to the server for their misses. */
#include <inttypes.h>

#include "server/report.h"
#include "server/store/internal.h"

#define KEYS_PER_ROUND 2048
#define SEGMENTS_PER_ROUND 64
#define REPORT_EVERY_MS 5000

struct round {
    struct rkv_errand errand;
    struct rkv_key_cursor *cursor;
    unsigned keys;
    enum {
        REACHED_END,
        MORE,
        LONG_VALUE,
        NO_ROOM
    } outcome;
};

/* It never evicts, and leaves some room for what clients want. */
static bool has_room(const struct rkv_engine *engine, uint64_t bytes)
{
    return rkv_heap_free_bytes(store->heap) >= bytes + rkv_heap_capacity_bytes(store->heap) / 32;
}

/* Promotes the key if `state` is given and still holds. Either way, readers can find it afterwards.
 */
static void settle(struct rkv_engine *engine, struct rkv_bytes key, const struct rkv_key_state *state)
{
    uint64_t hash = rkv_key_hash(&store->arena.geometry, key);
    struct rkv_partition *partition = rkv_partition_of(engine, hash);
    struct rkv_spot spot;
    rkv_lock(&partition->mutex);
    if (!rkv_spot_find(engine, hash, key, &spot)) {
        /* The scan may have missed a write that was published during this round. */
        bool current = state && rkv_engine_owns(engine, key) &&
                       state->version > store->flush_version &&
                       rkv_bin_of(engine, hash)->warm_round != store->warm_round &&
                       !rkv_pending_write(engine, hash, key);
        if (!current || !rkv_promote(engine, &spot, 0, key, state, RKV_COLD))
            rkv_spot_remove(engine, &spot, true);
    }
    rkv_unlock(&partition->mutex);
    store->warm_keys++;
}

static bool visit(struct rkv_disk_job *job, const struct rkv_disk_item *item)
{
    struct round *round = RKV_CONTAINER(job, struct round, errand.job);
    struct rkv_engine *engine = round->errand.engine;
    if (!has_room(engine, item->value_bytes)) {
        round->outcome = NO_ROOM;
        return false;
    }
    bool is_long = item->value_bytes > RKV_INLINE_BYTES_MAX;
    if (!is_long)
        settle(engine, item->key,
               &(struct rkv_key_state){.exists = true,
                                       .version = item->version,
                                       .expiry_ms = item->expiry_ms,
                                       .value_bytes = item->value_bytes,
                                       .body = item->value});
    if (!is_long && ++round->keys < KEYS_PER_ROUND)
        return true;
    round->outcome = is_long ? LONG_VALUE : MORE;
    rkv_copy(round->cursor->key, item->key);
    round->cursor->bytes = item->key.size;
    return false;
}

static void load_long_value(struct rkv_engine *engine, struct rkv_bytes key)
{
    struct rkv_janitor_call get;
    rkv_request_begin(&get.request, engine, RKV_REQUEST_GET, key);
    get.request.wants_value = get.request.warms = true;
    if (rkv_engine_owns(engine, key))
        rkv_janitor_run(engine, &get, 1);
    rkv_request_finish(&get.request);
    settle(engine, key, NULL);
}

static void clear_flag(struct rkv_engine *engine, struct rkv_spot *spot, void *context)
{
    (void)context;
    if (spot->chain.flags & RKV_BUCKET_UNWARMED) {
        spot->chain.flags &= ~(unsigned)RKV_BUCKET_UNWARMED;
        rkv_index_write(store->index, &spot->chain);
    }
}

static bool finish(struct rkv_engine *engine, const char *how)
{
    /* Unless it is being stopped. */
    enum rkv_warm_state running = RKV_WARM_RUNNING;
    atomic_compare_exchange_strong(&store->warm_state, &running, RKV_WARM_DONE);
    rkv_report(RKV_INFO, "warmed %" PRIu64 " keys; %s", store->warm_keys, how);
    return false;
}

static bool run_round(struct rkv_engine *engine, struct rkv_warming *warming)
{
    if (warming->loaded_all) {
        store->unwarmed = false;
        for (int i = 0; i < SEGMENTS_PER_ROUND && warming->position < RKV_WALK_END; i++)
            warming->position = rkv_walk_segment(engine, warming->position, clear_flag, NULL);
        return warming->position < RKV_WALK_END || finish(engine, "that is all of them");
    }
    if (rkv_server_ms() >= warming->reported_ms + REPORT_EVERY_MS) {
        warming->reported_ms = rkv_server_ms();
        rkv_report(RKV_INFO, "warming the arena: %" PRIu64 " of %" PRIu64 " keys", store->warm_keys,
                   rkv_disk_keys(store->options.disk));
    }

    struct rkv_key_cursor from = warming->cursor;
    struct round round = {.errand = {.engine = store,
                                     .job = {.kind = RKV_JOB_SCAN,
                                             .key = {from.key, from.bytes},
                                             .after_key = from.bytes > 0,
                                             .with_values = true,
                                             .visit = visit}},
                          .cursor = &warming->cursor};
    struct rkv_error error;
    store->warm_round++;
    if (rkv_janitor_run_job(&round.errand, &error) != RKV_OK) {
        rkv_report(RKV_ERROR, "warming the arena: %s", error.text);
        return finish(engine, "the rest come in on use");
    }
    if (round.outcome == NO_ROOM)
        return finish(engine, "the arena is full, and the rest come in on use");
    if (round.outcome == LONG_VALUE)
        load_long_value(engine, (struct rkv_bytes){warming->cursor.key, warming->cursor.bytes});
    warming->loaded_all = round.outcome == REACHED_END;
    return true;
}

bool rkv_warm_some(struct rkv_engine *engine)
{
    if (store->warm_state != RKV_WARM_RUNNING)
        return false;
    rkv_lock(&store->warm_mutex);
    bool more = store->warm_state == RKV_WARM_RUNNING && run_round(engine, &store->warming);
    rkv_unlock(&store->warm_mutex);
    return more;
}
