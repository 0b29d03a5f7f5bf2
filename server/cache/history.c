#include "server/cache/history.h"

#include <stdlib.h>

#include "common/base/text.h"
#include "server/cache/ghosts.h"

/* Two very short records may share a cell. The record of a long value is hardly ever so short. */
#define BYTES_PER_CELL 64

/* An epoch is the time in which an eighth as many records are placed as the cache has keys. */
#define EPOCHS_PER_TURNOVER 8
#define EPOCH_PLACEMENTS_MIN 16
#define SOON_EPOCHS 4   /* a key that returns within so many was nearly a hit */
#define GHOST_EPOCHS 40 /* after so many, it is a new key */

#define GHOSTS_PER_KEY_MAX 16
#define ARENA_BYTES_PER_GHOST 256 /* or one for each key, if that is more */
#define GHOST_ROOM_PARTS 16       /* of the arena: a ghost for each of the shortest keys */

/* The laps for which a record stays fresh after its last use, by level and by its count of uses. */
static const uint8_t fresh_laps[][RKV_USES_MAX + 1] = {{0, 0, 1, 2}, {0, 1, 2, 3}, {0, 2, 4, 6}};
#define USUAL_LEVEL 1

#define EVICTIONS_MIN 16 /* for a rate of returns to mean anything */
#define RARE_RETURNS (1.0 / 256)
#define RISE_RATIO 1.2

/* The counts are of unused keys, and of used ones. */
struct partition_history {
    _Alignas(64) struct rkv_ghosts ghosts;
    _Atomic uint64_t evictions[2], returns[2];
};

/* A count, with each epoch weighing a little less than the next. */
struct average {
    uint64_t total;
    double recent;
};

struct namespace_history {
    _Alignas(64) _Atomic unsigned level;
    _Atomic unsigned epoch;
    _Atomic uint32_t epoch_start;  /* in placements */
    _Atomic size_t ghost_capacity; /* of a partition */
    struct partition_history *partitions;
    uint8_t *ghost_room; /* or NULL */

    _Alignas(64) pthread_mutex_t mutex;
    struct average evictions[2], returns[2];
};

struct rkv_history {
    struct rkv_cache *cache;
    _Atomic uint8_t *cells; /* uses, and above those two bits the laps since the last */
    struct partition_history *partitions; /* of all the namespaces */
    pthread_mutex_t rooms_mutex;
    struct namespace_history namespaces[RKV_NAMESPACE_NUMBERS];
};

static size_t cell_count(const struct rkv_cache *cache)
{
    return cache->arena.geometry.arena_bytes / BYTES_PER_CELL;
}

static size_t partition_bytes(const struct rkv_cache *cache)
{
    return sizeof(struct partition_history) * RKV_NAMESPACE_NUMBERS * cache->partition_count;
}

struct rkv_history *rkv_history_open(struct rkv_cache *cache)
{
    struct rkv_history *made = aligned_alloc(_Alignof(struct rkv_history), sizeof *made);
    if (!made)
        return NULL;
    *made = (struct rkv_history){
        .cache = cache,
        .cells = rkv_arena_table(&cache->arena, "table.uses", cell_count(cache)),
        .partitions = rkv_map_zeros(partition_bytes(cache)),
        .rooms_mutex = PTHREAD_MUTEX_INITIALIZER};
    if (!made->cells || !made->partitions) {
        rkv_history_close(made);
        return NULL;
    }
    for (size_t i = 0; i < RKV_NAMESPACE_NUMBERS; i++)
        made->namespaces[i] =
            (struct namespace_history){.level = USUAL_LEVEL,
                                       .partitions = made->partitions + i * cache->partition_count,
                                       .mutex = PTHREAD_MUTEX_INITIALIZER};
    return made;
}

void rkv_history_close(struct rkv_history *history)
{
    if (history)
        rkv_unmap(history->partitions, partition_bytes(history->cache));
    free(history);
}

/* Gives a partition its part of the table of a namespace's ghosts, which is made on first use. */
static bool find_ghost_room(struct rkv_history *history, size_t number,
                            struct partition_history *part)
{
    struct rkv_cache *cache = history->cache;
    struct namespace_history *own = &history->namespaces[number];
    size_t bytes =
        rkv_round_up(cache->arena.geometry.arena_bytes / GHOST_ROOM_PARTS / cache->partition_count,
                     RKV_TABLE_ALIGNMENT);
    char name[RKV_TABLE_NAME_BYTES];
    rkv_format(name, sizeof name, "table.ghosts.%zu", number);
    rkv_lock(&history->rooms_mutex);
    if (!own->ghost_room)
        own->ghost_room = rkv_arena_table(&cache->arena, name, bytes * cache->partition_count);
    uint8_t *room = own->ghost_room;
    rkv_unlock(&history->rooms_mutex);
    if (room) {
        part->ghosts.buckets = (void *)(room + (size_t)(part - own->partitions) * bytes);
        part->ghosts.room_bytes = bytes;
    }
    return room;
}

/* After the cache's own, which says how many namespaces there have been. */
void rkv_history_carry(struct rkv_history *history, struct rkv_image *image)
{
    struct namespace_history *all = history->namespaces;
    size_t count = rkv_quotas_end(&history->cache->quotas), each = history->cache->partition_count;
    RKV_CARRY_EACH(image, "history.level", all, count, level);
    RKV_CARRY_EACH(image, "history.epoch", all, count, epoch);
    RKV_CARRY_EACH(image, "history.epoch_start", all, count, epoch_start);
    RKV_CARRY_EACH(image, "history.ghost_capacity", all, count, ghost_capacity);
    RKV_CARRY_EACH(image, "history.evictions", all, count, evictions);
    RKV_CARRY_EACH(image, "history.returns", all, count, returns);
    RKV_CARRY_EACH(image, "history.part.ghosts", history->partitions, count * each, ghosts.count);
    RKV_CARRY_EACH(image, "history.part.evictions", history->partitions, count * each, evictions);
    RKV_CARRY_EACH(image, "history.part.returns", history->partitions, count * each, returns);
    for (size_t i = 0; i < count * each; i++) {
        struct partition_history *part = &history->partitions[i];
        if (part->ghosts.count && !part->ghosts.buckets &&
            !find_ghost_room(history, i / each, part))
            part->ghosts.count = 0;
    }
}

/* ---- Records */

static unsigned cell_at(const struct rkv_history *history, uint64_t location)
{
    return atomic_load_explicit(&history->cells[location / BYTES_PER_CELL], memory_order_relaxed);
}

/* A page of cells takes memory only once it is written. */
static void set_cell(struct rkv_history *history, uint64_t location, unsigned uses, unsigned laps)
{
    uint8_t cell = (uint8_t)(laps << 2 | uses);
    if (cell != cell_at(history, location))
        atomic_store_explicit(&history->cells[location / BYTES_PER_CELL], cell,
                              memory_order_relaxed);
}

bool rkv_history_pass(struct rkv_history *history, unsigned namespace_number, uint64_t location,
                      enum rkv_warmth warmth)
{
    unsigned cell = cell_at(history, location), uses = cell & 3, laps = (cell >> 2) + 1;
    if (warmth == RKV_USED) {
        uses += uses < RKV_USES_MAX;
        laps = 0;
    }
    /* GCC reads an atomic that is a bare subscript as if it were plain. */
    unsigned allowed = fresh_laps[atomic_load(&history->namespaces[namespace_number].level)][uses];
    set_cell(history, location, uses, laps < allowed ? laps : 0);
    rkv_mark_change(history->cache->marks, location, laps < allowed ? RKV_FRESH : RKV_COLD);
    return uses > 0 && laps > allowed; /* since the level has fallen */
}

unsigned rkv_history_uses(const struct rkv_history *history, const struct rkv_cursor *cursor)
{
    return cell_at(history, cursor->location) & 3;
}

void rkv_history_restore(struct rkv_history *history, const struct rkv_cursor *cursor,
                         unsigned uses)
{
    set_cell(history, cursor->location, (unsigned)rkv_min(uses, RKV_USES_MAX), 0);
    rkv_mark_change(history->cache->marks, cursor->location, RKV_USED);
}

/* ---- Keys that leave and return */

static struct namespace_history *namespace_of(struct rkv_history *history,
                                              const struct rkv_cursor *cursor)
{
    return &history->namespaces[rkv_namespace_of(cursor->record.key)];
}

static struct partition_history *part_of(struct rkv_history *history,
                                         const struct rkv_cursor *cursor)
{
    return &namespace_of(history, cursor)
                ->partitions[cursor->partition - history->cache->partitions];
}

void rkv_history_note_eviction(struct rkv_history *history, const struct rkv_cursor *cursor)
{
    const struct namespace_history *own = namespace_of(history, cursor);
    struct partition_history *part = part_of(history, cursor);
    struct rkv_ghost ghost = {rkv_history_uses(history, cursor), own->epoch};
    set_cell(history, cursor->location, 0, 0);
    rkv_bump(&part->evictions[ghost.uses > 0], 1);
    if (part->ghosts.buckets || find_ghost_room(history, (size_t)(own - history->namespaces), part))
        rkv_ghosts_add(&part->ghosts, cursor->hash, ghost, own->ghost_capacity);
}

void rkv_history_note_arrival(struct rkv_history *history, const struct rkv_cursor *cursor)
{
    struct partition_history *part = part_of(history, cursor);
    struct rkv_ghost ghost;
    if (!rkv_ghosts_take(&part->ghosts, cursor->hash, &ghost))
        return;
    unsigned age = (namespace_of(history, cursor)->epoch - ghost.epoch) % RKV_GHOST_EPOCHS;
    rkv_bump(&part->returns[ghost.uses > 0], age <= SOON_EPOCHS);
    if (age <= GHOST_EPOCHS)
        rkv_history_restore(history, cursor, ghost.uses);
}

/* ---- The level */

static void update(struct average *average, uint64_t total)
{
    average->recent += (double)(total - average->total) - average->recent / EPOCHS_PER_TURNOVER;
    average->total = total;
}

/* Of unused keys or of used ones: the share of those evicted that soon return. */
static double measure_returns(struct namespace_history *own, unsigned partition_count, bool used)
{
    uint64_t evictions = 0, returns = 0;
    for (unsigned i = 0; i < partition_count; i++) {
        evictions += own->partitions[i].evictions[used];
        returns += own->partitions[i].returns[used];
    }
    update(&own->evictions[used], evictions);
    update(&own->returns[used], returns);
    double evicted = own->evictions[used].recent;
    return evicted < EVICTIONS_MIN ? 0 : own->returns[used].recent / evicted;
}

static unsigned next_level(struct namespace_history *own, unsigned partition_count)
{
    double unused = measure_returns(own, partition_count, false);
    double used = measure_returns(own, partition_count, true);
    unsigned level = own->level;
    /* A flood of keys that never return says nothing about the others. */
    if (unused < RARE_RETURNS && used < RARE_RETURNS)
        return (unsigned)rkv_max(level, USUAL_LEVEL);
    if (used > RISE_RATIO * unused)
        return level + (level + 1 < RKV_COUNT(fresh_laps));
    return level - (used < unused && level > 0);
}

static uint64_t at_least_zero(int64_t lagging_count)
{
    return lagging_count > 0 ? (uint64_t)lagging_count : 0;
}

void rkv_history_adapt(struct rkv_history *history, unsigned namespace_number)
{
    const struct rkv_cache *cache = history->cache;
    const struct rkv_totals *totals = &cache->quotas.totals[namespace_number];
    struct namespace_history *own = &history->namespaces[namespace_number];
    uint64_t keys = at_least_zero(totals->keys);
    uint64_t length = rkv_max(keys / EPOCHS_PER_TURNOVER, EPOCH_PLACEMENTS_MIN);
    uint32_t start = own->epoch_start, placements = totals->placements;
    if (placements - start < length || pthread_mutex_trylock(&own->mutex) != 0)
        return;
    if (start == own->epoch_start) {
        uint64_t bytes = rkv_quotas_apply(&cache->quotas) ? at_least_zero(totals->bytes)
                                                          : cache->arena.geometry.arena_bytes;
        uint64_t affordable = rkv_max(bytes / ARENA_BYTES_PER_GHOST, keys);
        own->ghost_capacity =
            rkv_min(affordable, GHOSTS_PER_KEY_MAX * keys) / cache->partition_count;
        own->level = next_level(own, cache->partition_count);
        own->epoch_start = placements;
        own->epoch++;
    }
    rkv_unlock(&own->mutex);
}
