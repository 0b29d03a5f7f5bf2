#include "server/engine/hot_load.h"

#include <stdlib.h>

#include "server/engine/hot_list.h"
#include "server/runtime/clock.h"
#include "server/runtime/report.h"
#include "server/storage/hints.h"

#define GETS_MAX 64
#define ROUND_BYTES (64 * RKV_MIB) /* a round takes no more keys once it has so many */

struct rkv_hot_loader {
    struct rkv_engine *engine;
    struct rkv_hot_list list;
    size_t offset;
    struct rkv_hot_key keys[GETS_MAX];
    struct rkv_janitor_request gets[GETS_MAX];
};

/* Before any is loaded, since the disk budget may not wait for that. A pin that no longer fits is
 * lost. In a cluster all are, as at any change of primary: the list may be from long before. */
static void restore_pins(struct rkv_hot_loader *loader)
{
    struct rkv_engine *engine = loader->engine;
    uint64_t now_ms = rkv_server_ms();
    struct rkv_hot_key hot;
    for (size_t offset = 0; !engine->options.authority &&
                            rkv_hot_list_next(&loader->list, &offset, &hot) &&
                            hot.pinned_until_ms;) {
        uint64_t hash = rkv_engine_hash(engine, hot.key);
        struct rkv_partition *partition = rkv_partition_lock(&engine->cache, hash);
        if (hot.pinned_until_ms > now_ms)
            (void)rkv_pinned_keys_add(&engine->cache.pinned, hash, hot.key, hot.value_bytes,
                                      rkv_min(hot.pinned_until_ms, now_ms + RKV_PIN_MS_MAX), NULL);
        rkv_partition_unlock(partition);
    }
}

struct rkv_hot_loader *rkv_hot_loader_open(struct rkv_engine *engine)
{
    struct rkv_hot_loader *made = calloc(1, sizeof *made);
    struct rkv_error error;
    enum rkv_status status = made ? rkv_hints_read(engine->options.directory, &made->list.data,
                                                   &made->list.bytes, &error)
                                  : rkv_fail_no_memory(&error);
    if (!made || status != RKV_OK) {
        if (status != RKV_NOT_FOUND)
            rkv_report(RKV_WARNING, "warming without the list of keys in use: %s", error.text);
        free(made);
        return NULL;
    }
    made->engine = engine;
    restore_pins(made);
    return made;
}

void rkv_hot_loader_close(struct rkv_hot_loader *loader)
{
    if (loader)
        rkv_hot_list_clear(&loader->list);
    free(loader);
}

static void restore(struct rkv_engine *engine, const struct rkv_request *get,
                    const struct rkv_hot_key *hot)
{
    struct rkv_cache *cache = &engine->cache;
    struct rkv_cursor cursor;
    struct rkv_partition *partition = rkv_partition_lock(cache, get->hash);
    if (rkv_cursor_find(cache, get->hash, hot->key, &cursor)) {
        rkv_history_restore(engine->history, &cursor, hot->uses);
        rkv_pinned_keys_resize(&cache->pinned, get->hash, hot->key, cursor.record.value_bytes);
    } else if (get->status == RKV_NOT_FOUND) {
        rkv_pinned_keys_remove(&cache->pinned, get->hash, hot->key);
    }
    rkv_partition_unlock(partition);
}

bool rkv_hot_load_some(struct rkv_hot_loader *loader, uint64_t room_bytes,
                       enum rkv_step (*step)(struct rkv_request *))
{
    struct rkv_engine *engine = loader->engine;
    size_t count = 0;
    bool more = true;
    for (uint64_t bytes = 0; count < GETS_MAX && bytes < ROUND_BYTES;) {
        struct rkv_hot_key *hot = &loader->keys[count];
        more = rkv_hot_list_next(&loader->list, &loader->offset, hot);
        if (!more)
            break;
        uint64_t end = bytes + sizeof(struct rkv_record) + hot->key.size + hot->value_bytes;
        if (end > room_bytes)
            continue;
        bytes = end;
        struct rkv_request *get = &loader->gets[count++].request;
        rkv_request_begin(get, engine, RKV_REQUEST_GET, hot->key);
        get->wants_value = get->warms = true;
    }
    rkv_requests_run(loader->gets, count, step);
    for (size_t i = 0; i < count; i++) {
        restore(engine, &loader->gets[i].request, &loader->keys[i]);
        rkv_request_finish(&loader->gets[i].request);
    }
    return more;
}
