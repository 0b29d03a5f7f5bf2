#include "server/engine/discard.h"

#include <stdlib.h>

#include "server/engine/bins.h"
#include "server/engine/janitor.h"
#include "server/runtime/clock.h"
#include "server/storage/copies.h"

#define CHAINS_PER_TURN 2048

struct rkv_discarder {
    struct rkv_engine *engine;
    _Atomic uint64_t starts;
    _Atomic uint64_t settled; /* how many causes the last walk answered for */

    /* The janitor's walk, which answers for the causes that came before it began. */
    uint64_t walking;
    uint32_t position;
    uint64_t log_end; /* as the walk ended */
};

/* Keys leave the cache when they expire, and leave no mark. So once the clock has been set back,
 * the disk has live keys that the cache denies. */
static uint64_t causes(const struct rkv_discarder *discarder)
{
    return discarder->starts + rkv_server_clock_setbacks();
}

struct rkv_discarder *rkv_discarder_open(struct rkv_engine *engine)
{
    struct rkv_discarder *made = calloc(1, sizeof *made);
    if (made) {
        made->engine = engine;
        made->settled = made->walking = causes(made);
    }
    return made;
}

void rkv_discarder_close(struct rkv_discarder *discarder)
{
    free(discarder);
}

void rkv_discard_start(struct rkv_discarder *discarder)
{
    discarder->starts++;
    rkv_janitor_wake(discarder->engine->janitor);
}

bool rkv_engine_is_discarding(const struct rkv_engine *engine)
{
    return engine->discarder->settled != causes(engine->discarder);
}

static void empty_chain(void *context, struct rkv_cursor *cursor)
{
    struct rkv_cache *cache = context;
    /* First, so that a reader whose lease still runs never takes a dropped key for a miss. */
    rkv_cursor_set_flags(cache, cursor, RKV_BUCKET_UNWARMED);
    for (int i = (int)cursor->chain.count; i-- > 0;) {
        rkv_cursor_select(cache, cursor, i);
        rkv_cursor_remove(cache, cursor, false);
    }
}

static void begin_walk(struct rkv_discarder *discarder)
{
    struct rkv_engine *engine = discarder->engine;
    discarder->walking = causes(discarder);
    discarder->position = 0;
    for (unsigned i = 0; i < engine->cache.partition_count; i++) {
        struct rkv_partition *partition = rkv_partition_lock(&engine->cache, i);
        rkv_loads_outdate(engine->bins, i);
        partition->evicted_since_flush = false;
        rkv_partition_unlock(partition);
    }
}

enum rkv_discard_step rkv_discard_some(struct rkv_discarder *discarder)
{
    struct rkv_engine *engine = discarder->engine;
    if (discarder->walking != causes(discarder))
        begin_walk(discarder);
    if (discarder->position < RKV_WALK_END) {
        for (int i = 0; i < CHAINS_PER_TURN && discarder->position < RKV_WALK_END; i++)
            discarder->position =
                rkv_cache_walk(&engine->cache, discarder->position, empty_chain, &engine->cache);
        discarder->log_end = rkv_disk_positions(engine->options.disk).appended;
        return RKV_DISCARD_GOES_ON;
    }
    /* Warming sees only what is committed, and must find every key that the walk has dropped. */
    return rkv_disk_positions(engine->options.disk).committed < discarder->log_end ||
                   rkv_engine_has_former_readers(engine)
               ? RKV_DISCARD_WAITS
               : RKV_DISCARD_ENDS;
}

void rkv_discard_end(struct rkv_discarder *discarder)
{
    discarder->settled = discarder->walking;
}
