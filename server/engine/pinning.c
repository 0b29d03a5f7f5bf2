#include "server/engine/pinning.h"

#include "server/engine/find.h"
#include "server/engine/read.h"
#include "server/runtime/clock.h"

/* Under the lock. Sets *on_disk, and returns nothing of use, if the key must be loaded first. */
static enum rkv_step try_pin(struct rkv_request *request, bool *on_disk)
{
    struct rkv_engine *engine = request->engine;
    struct rkv_pinned_keys *pinned = &engine->cache.pinned;
    enum rkv_status status = rkv_engine_answers_for(engine, request->key, &request->error);
    if (status != RKV_OK)
        return rkv_request_end(request, status);
    if (!request->ttl_ms)
        return rkv_request_end(request, rkv_pinned_keys_remove(pinned, request->hash, request->key)
                                            ? RKV_OK
                                            : RKV_NOT_FOUND);
    if (rkv_flush_is_pending(engine->sweeper))
        return rkv_request_end(request, rkv_fail(&request->error, RKV_BUSY, "a flush is starting"));
    struct rkv_sighting sighting;
    rkv_find(engine, request->hash, request->key, NULL, &sighting);
    /* The write may be the put just before this pin, or an eviction from the disk. */
    const struct rkv_write *pending = sighting.pending;
    if (pending &&
        !(request->awaited_write && pending->state.exists && sighting.published.exists)) {
        request->awaited_write = true;
        rkv_request_await(request, pending);
        return RKV_STEP_WAITING;
    }
    *on_disk = !sighting.known;
    if (*on_disk)
        return RKV_STEP_DONE;
    if (!sighting.published.exists)
        return rkv_request_end(request, RKV_NOT_FOUND);
    request->version = sighting.published.version;
    return rkv_request_end(request,
                           rkv_pinned_keys_add(pinned, request->hash, request->key,
                                               sighting.published.value_bytes,
                                               rkv_server_ms() + request->ttl_ms, &request->error));
}

/* Frees what its get has left in the request. */
static void begin_again(struct rkv_request *request, uint64_t ttl_ms)
{
    uint8_t key[RKV_KEY_BYTES_MAX];
    rkv_copy(key, request->key);
    unsigned lane = request->lane;
    void (*notify)(struct rkv_request *) = request->notify;
    rkv_request_finish(request);
    rkv_request_begin(request, request->engine, RKV_REQUEST_PIN,
                      (struct rkv_bytes){key, request->key.size});
    request->lane = lane;
    request->notify = notify;
    request->ttl_ms = ttl_ms;
}

/* While it `wants_value`, the request runs as a get. */
enum rkv_step rkv_step_pin(struct rkv_request *request)
{
    for (bool loaded = false;; request->wants_value = true) {
        if (request->wants_value) {
            uint64_t ttl_ms = request->ttl_ms;
            enum rkv_step step = rkv_step_get(request);
            if (step != RKV_STEP_DONE || request->status != RKV_OK)
                return step;
            begin_again(request, ttl_ms);
            loaded = true;
        }
        bool on_disk = false;
        struct rkv_partition *partition =
            rkv_partition_lock(&request->engine->cache, request->hash);
        enum rkv_step step = try_pin(request, &on_disk);
        rkv_partition_unlock(partition);
        if (!on_disk)
            return step;
        if (loaded)
            return rkv_request_end(request, rkv_fail(&request->error, RKV_BUSY,
                                                     "there is no room in memory for the key"));
    }
}

static bool is_owned(void *engine, const struct rkv_pinned_key *pin)
{
    return rkv_engine_owns(engine, (struct rkv_bytes){pin->key, pin->key_bytes});
}

void rkv_pinning_prune(struct rkv_engine *engine)
{
    struct rkv_cache *cache = &engine->cache;
    for (unsigned i = 0; rkv_any_key_is_pinned(&cache->pinned) && i < cache->partition_count; i++) {
        struct rkv_partition *partition = rkv_partition_lock(cache, i);
        rkv_pinned_keys_prune(&cache->pinned, i, is_owned, engine);
        rkv_partition_unlock(partition);
    }
}
