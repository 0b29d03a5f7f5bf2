#include "server/engine/wanted_load.h"

#include <stdlib.h>

#include "common/base/clock.h"
#include "server/cache/peek.h"
#include "server/engine/discard.h"
#include "server/engine/read.h"
#include "server/engine/wanted.h"

#define GETS_MAX 32
#define ARENA_PARTS 16 /* a round takes about one of so many, once no more keys come */
#define QUIET_NS (250 * RKV_NS_PER_MS)
#define TIME_PARTS 32            /* while keys keep coming, it works for one of so many */
#define PATIENCE_NS RKV_NS_PER_S /* for room */

struct rkv_wanted_loader {
    struct rkv_engine *engine;
    uint64_t arrivals, arrived_ns; /* as last seen to change */
    uint64_t began_ns, due_ns;
    struct rkv_wanted_key keys[GETS_MAX];
    uint8_t key_spaces[GETS_MAX][RKV_KEY_BYTES_MAX];
    struct rkv_janitor_request gets[GETS_MAX];
};

struct rkv_wanted_loader *rkv_wanted_loader_open(struct rkv_engine *engine)
{
    struct rkv_wanted_loader *made = calloc(1, sizeof *made);
    if (made)
        made->engine = engine;
    return made;
}

void rkv_wanted_loader_close(struct rkv_wanted_loader *loader)
{
    free(loader);
}

/* A get that has yet to begin is waiting for the log. Its key is wanted again. */
static enum rkv_step step_get(struct rkv_request *request)
{
    struct rkv_engine *engine = request->engine;
    enum rkv_step step = rkv_step_get(request);
    if (step == RKV_STEP_BUSY && request->stage == RKV_STAGE_NEW)
        step = rkv_request_end(request, RKV_UNAVAILABLE);
    if (step == RKV_STEP_BUSY &&
        (rkv_sweep_is_running(engine->sweeper) || rkv_engine_is_discarding(engine) ||
         rkv_now_ns() > engine->wanted_loader->began_ns + PATIENCE_NS))
        step = rkv_request_end(request, RKV_CANCELLED);
    /* The others may be waiting for its memory. */
    if (step == RKV_STEP_DONE) {
        rkv_pin_release(request->pin);
        request->pin = NULL;
    }
    return step;
}

/* It takes no more keys once their values have so many bytes. */
static void load(struct rkv_wanted_loader *loader, uint64_t bytes_wanted)
{
    struct rkv_engine *engine = loader->engine;
    size_t count = 0;
    for (uint64_t bytes = 0;
         count < GETS_MAX && bytes < bytes_wanted &&
         rkv_wanted_take(engine->wanted, loader->key_spaces[count], &loader->keys[count]);
         count++) {
        struct rkv_request *get = &loader->gets[count].request;
        rkv_request_begin(get, engine, RKV_REQUEST_GET, loader->keys[count].key);
        get->wants_value = get->warms = true;
        bytes += loader->keys[count].value_bytes;
    }
    rkv_requests_run(loader->gets, count, step_get);
    for (size_t i = 0; i < count; i++) {
        if (loader->gets[i].request.status == RKV_UNAVAILABLE)
            (void)rkv_wanted_add(engine->wanted, &loader->keys[i]);
        else if (loader->keys[i].is_used)
            rkv_cache_note_use(&engine->cache, loader->keys[i].hash);
        rkv_request_finish(&loader->gets[i].request);
    }
}

bool rkv_wanted_load_some(struct rkv_wanted_loader *loader)
{
    struct rkv_engine *engine = loader->engine;
    if (!rkv_wanted_count(engine->wanted) || rkv_disk_has_failed(engine->options.disk))
        return false;
    uint64_t arrivals = rkv_wanted_arrivals(engine->wanted);
    loader->began_ns = rkv_now_ns();
    if (arrivals != loader->arrivals)
        loader->arrived_ns = loader->began_ns;
    loader->arrivals = arrivals;
    bool is_quiet = loader->began_ns >= loader->arrived_ns + QUIET_NS;
    if (!is_quiet && loader->began_ns < loader->due_ns)
        return false;
    load(loader,
         is_quiet ? engine->cache.arena.geometry.arena_bytes / ARENA_PARTS : RKV_INLINE_BYTES_MAX);
    loader->due_ns = loader->began_ns + (rkv_now_ns() - loader->began_ns) * TIME_PARTS;
    return is_quiet;
}
