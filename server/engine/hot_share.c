#include "server/engine/hot_share.h"

#include "common/base/clock.h"
#include "server/engine/hot_save.h"
#include "server/engine/janitor.h"
#include "server/engine/wanted.h"

#define LIST_NS (200 * RKV_NS_PER_US) /* after which a list takes no further page */
#define SPARE_PARTS 8                 /* an arena with one of so many free has room to spare */

void rkv_hot_share_list(struct rkv_engine *engine, uint64_t *position, size_t bytes_max,
                        struct rkv_hot_list *list)
{
    struct rkv_cache *cache = &engine->cache;
    uint64_t arena_bytes = cache->arena.geometry.arena_bytes;
    if (rkv_heap_free_bytes(cache->heap) > arena_bytes / SPARE_PARTS)
        return;
    uint64_t until_ns = rkv_now_ns() + LIST_NS;
    *position %= arena_bytes;
    while (rkv_hot_list_page(engine, position, list, bytes_max) && *position < arena_bytes &&
           rkv_now_ns() < until_ns)
        continue;
}

void rkv_hot_share_take(struct rkv_engine *engine, struct rkv_bytes bytes)
{
    const struct rkv_hot_list list = {.data = (uint8_t *)bytes.data, .bytes = bytes.size};
    struct rkv_cache *cache = &engine->cache;
    struct rkv_hot_key hot;
    bool wakes = false;
    for (size_t offset = 0; rkv_hot_list_next(&list, &offset, &hot);) {
        struct rkv_wanted_key wanted = {rkv_engine_hash(engine, hot.key), hot.value_bytes, hot.key,
                                        .is_used = true};
        struct rkv_cursor cursor;
        struct rkv_partition *partition = rkv_partition_lock(cache, wanted.hash);
        bool is_cached = rkv_cursor_find(cache, wanted.hash, hot.key, &cursor);
        if (is_cached)
            rkv_mark_change(cache->marks, cursor.location, RKV_USED);
        rkv_partition_unlock(partition);
        if (!is_cached && cursor.chain.flags & RKV_BUCKET_ON_DISK)
            wakes |= rkv_wanted_add(engine->wanted, &wanted);
    }
    if (wakes)
        rkv_janitor_wake(engine->janitor);
}
