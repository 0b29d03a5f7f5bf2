#include "server/engine/hot_save.h"

#include <stdlib.h>

#include "common/base/clock.h"
#include "server/runtime/report.h"
#include "server/storage/hints.h"

#define SLICE_NS RKV_NS_PER_MS
#define PAUSE_NS_MIN (10 * RKV_NS_PER_S)
#define TIME_PARTS 200       /* it works for one of so many, */
#define IDLE_TIME_PARTS 2000 /* or of these once a list was the same as the last */
#define ARENA_PARTS 16       /* a list is no longer than one of so many */

struct rkv_hot_saver {
    struct rkv_engine *engine;
    uint64_t due_ns, spent_ns;
    uint64_t written_checksum;
    uint64_t position; /* of the next page to list; 0 between lists */
    struct rkv_hot_list list;
};

struct rkv_hot_saver *rkv_hot_saver_open(struct rkv_engine *engine)
{
    struct rkv_hot_saver *made = malloc(sizeof *made);
    if (made)
        *made = (struct rkv_hot_saver){.engine = engine, .due_ns = rkv_now_ns() + PAUSE_NS_MIN};
    return made;
}

void rkv_hot_saver_close(struct rkv_hot_saver *saver)
{
    if (saver)
        rkv_hot_list_clear(&saver->list);
    free(saver);
}

/* Returns whether the list had room. */
static bool list_block(struct rkv_engine *engine, uint64_t location, struct rkv_hot_list *list,
                       size_t bytes_max)
{
    struct rkv_cache *cache = &engine->cache;
    struct rkv_block block;
    uint64_t hash;
    if (!rkv_cache_identify(cache, location, &block, &hash) || block.is_chunk)
        return true;
    struct rkv_cursor cursor;
    bool has_room = true;
    struct rkv_partition *partition = rkv_partition_lock(cache, hash);
    if (rkv_cursor_find_block(cache, hash, location, &cursor) &&
        !rkv_key_is_pinned(&cache->pinned, hash, cursor.record.key) &&
        cursor.record.version > partition->flush_version) {
        struct rkv_hot_key hot = {.key = cursor.record.key,
                                  .value_bytes = (uint32_t)cursor.record.value_bytes,
                                  .uses = (uint16_t)rkv_history_uses(engine->history, &cursor)};
        has_room = rkv_hot_list_add(list, &hot, bytes_max);
    }
    rkv_partition_unlock(partition);
    return has_room;
}

bool rkv_hot_list_page(struct rkv_engine *engine, uint64_t *position, struct rkv_hot_list *list,
                       size_t bytes_max)
{
    struct rkv_cache *cache = &engine->cache;
    uint32_t page = (uint32_t)(*position / RKV_PAGE_BYTES);
    uint64_t end = (page + 1ULL) * RKV_PAGE_BYTES;
    bool is_used = rkv_heap_page_used_bytes(cache->heap, page);
    for (uint64_t at; is_used && (at = rkv_mark_next(cache->marks, *position, end));
         *position = at + 1)
        if (rkv_mark_get(cache->marks, at) > RKV_COLD && !list_block(engine, at, list, bytes_max))
            return false;
    *position = end;
    return true;
}

static size_t list_bytes_max(const struct rkv_hot_saver *saver)
{
    return rkv_min(saver->engine->cache.arena.geometry.arena_bytes / ARENA_PARTS,
                   RKV_HINTS_BYTES_MAX);
}

static bool list_pin(void *context, const struct rkv_pinned_key *pin)
{
    struct rkv_hot_saver *saver = context;
    struct rkv_hot_key hot = {.key = {pin->key, pin->key_bytes},
                              .value_bytes = (uint32_t)pin->value_bytes,
                              .pinned_until_ms = pin->until_ms};
    (void)rkv_hot_list_add(&saver->list, &hot, list_bytes_max(saver));
    return true;
}

/* They come first, so that a full list leaves out the others. */
static void list_pins(struct rkv_hot_saver *saver)
{
    struct rkv_cache *cache = &saver->engine->cache;
    for (unsigned i = 0; rkv_any_key_is_pinned(&cache->pinned) && i < cache->partition_count; i++) {
        struct rkv_partition *partition = rkv_partition_lock(cache, i);
        rkv_pinned_keys_prune(&cache->pinned, i, list_pin, saver);
        rkv_partition_unlock(partition);
    }
}

/* Returns whether it differs from the last. */
static bool write_list(struct rkv_hot_saver *saver)
{
    struct rkv_bytes bytes = {saver->list.data, saver->list.bytes};
    uint64_t checksum = bytes.size ? rkv_checksum(bytes.data, bytes.size, 0) : 1;
    if (checksum == saver->written_checksum)
        return false;
    struct rkv_error error;
    if (rkv_hints_write(saver->engine->options.directory, bytes, &error) == RKV_OK)
        saver->written_checksum = checksum;
    else
        rkv_report(RKV_INFO, "the next start will not know which keys are in use: %s", error.text);
    return true;
}

bool rkv_hot_save_some(struct rkv_hot_saver *saver)
{
    struct rkv_cache *cache = &saver->engine->cache;
    uint64_t began_ns = rkv_now_ns();
    if (began_ns < saver->due_ns)
        return false;
    if (saver->position == 0) {
        rkv_gather(&cache->gatherer);
        list_pins(saver);
    }
    while (
        rkv_hot_list_page(saver->engine, &saver->position, &saver->list, list_bytes_max(saver)) &&
        saver->position < cache->arena.geometry.arena_bytes) {
        uint64_t spent_ns = rkv_now_ns() - began_ns;
        if (spent_ns >= SLICE_NS) {
            saver->spent_ns += spent_ns;
            return true;
        }
    }
    uint64_t parts = write_list(saver) ? TIME_PARTS : IDLE_TIME_PARTS, now_ns = rkv_now_ns();
    saver->due_ns = now_ns + rkv_max((saver->spent_ns + now_ns - began_ns) * parts, PAUSE_NS_MIN);
    saver->spent_ns = saver->position = 0;
    rkv_hot_list_clear(&saver->list);
    return false;
}

void rkv_hot_save(struct rkv_hot_saver *saver)
{
    rkv_hot_list_clear(&saver->list);
    saver->due_ns = saver->position = 0;
    while (rkv_hot_save_some(saver))
        continue;
}
