#include <inttypes.h>
#include <stdlib.h>

#include "common/base/clock.h"
#include "common/base/text.h"
#include "server/store/internal.h"

static _Atomic uint64_t clock_offset_ns;

static void set_clock(void)
{
    clock_offset_ns = rkv_clock_ns(CLOCK_REALTIME) - rkv_now_ns();
}

uint64_t rkv_server_ms(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    RKV_ASSERT(pthread_once(&once, set_clock) == 0);
    return (rkv_now_ns() + clock_offset_ns) / RKV_NS_PER_MS;
}

void rkv_server_clock_step(int64_t ms)
{
    (void)rkv_server_ms(); /* which sets it first */
    clock_offset_ns += (uint64_t)ms * RKV_NS_PER_MS;
}

static size_t mark_bytes(const struct rkv_engine *engine)
{
    return store->arena.geometry.arena_bytes / RKV_BYTES_PER_MARK_WORD * sizeof *store->marks;
}

static enum rkv_status make_tables(struct rkv_engine *engine, struct rkv_error *error)
{
    const struct rkv_geometry *geometry = &store->arena.geometry;
    unsigned count = 1U << geometry->depth_min;
    store->marks = rkv_map_zeros(mark_bytes(engine));
    store->page_expiry_ms =
        calloc(geometry->arena_bytes / RKV_PAGE_BYTES, sizeof *store->page_expiry_ms);
    store->partitions =
        aligned_alloc(_Alignof(struct rkv_partition), count * sizeof *store->partitions);
    if (!store->marks || !store->page_expiry_ms || !store->partitions)
        return rkv_fail(error, RKV_NO_RESOURCES, "no memory for the store's tables");
    store->partition_count = count;
    for (unsigned i = 0; i < count; i++) {
        struct rkv_partition *partition = &store->partitions[i];
        *partition = (struct rkv_partition){.mutex = PTHREAD_MUTEX_INITIALIZER};
        rkv_list_init(&partition->holds);
        for (unsigned bin = 0; bin < RKV_BINS; bin++) {
            rkv_list_init(&partition->bins[bin].writes);
            rkv_list_init(&partition->bins[bin].loads);
            rkv_list_init(&partition->bins[bin].observers);
        }
    }
    return RKV_OK;
}

static enum rkv_status build(struct rkv_engine *engine, struct rkv_error *error)
{
    const struct rkv_engine_options *options = &store->options;
    enum rkv_status status = rkv_arena_open(&store->arena, options->memory_bytes,
                                            options->slice_bytes, options->huge_pages, error);
    if (status != RKV_OK)
        return status;
    uint32_t index_pages = rkv_index_plan(&store->arena.geometry);
    if (options->disk && !options->authority && rkv_disk_keys(options->disk))
        store->warm_state = RKV_WARM_RUNNING;
    store->unwarmed = store->warm_state == RKV_WARM_RUNNING || options->authority;
    unsigned flags = store->unwarmed ? RKV_BUCKET_UNWARMED : 0;

    /* With no disk to remember the last version, start so far from it that they will never meet. */
    uint64_t random = 0;
    if (!options->disk)
        status = rkv_random(&random, sizeof random, error);
    store->last_version = random >> 2;

    if (status == RKV_OK)
        status = make_tables(engine, error);
    if (status == RKV_OK)
        status = rkv_heap_open(&store->arena, index_pages, options->lanes, &store->heap, error);
    if (status == RKV_OK)
        status = rkv_index_open(&store->arena, store->heap, flags, &store->index, error);
    return status;
}

enum rkv_status rkv_engine_open(const struct rkv_engine_options *options, struct rkv_engine **engine,
                               struct rkv_error *error)
{
    struct rkv_engine *made = aligned_alloc(_Alignof(struct rkv_engine), sizeof *made);
    if (!made)
        return rkv_fail(error, RKV_NO_RESOURCES, "no memory for the store");
    *made = (struct rkv_engine){.options = *options,
                               .warm_mutex = PTHREAD_MUTEX_INITIALIZER,
                               .reclaim_mutex = PTHREAD_MUTEX_INITIALIZER};
    enum rkv_status status = build(made, error);
    if (status == RKV_OK)
        *store = made;
    else
        rkv_engine_close(made);
    return status;
}

void rkv_engine_close(struct rkv_engine *engine)
{
    if (!store)
        return;
    rkv_janitor_free(engine);
    rkv_index_close(store->index);
    rkv_heap_close(store->heap);
    for (unsigned i = 0; i < store->partition_count; i++)
        free(store->partitions[i].ghosts);
    free(store->partitions);
    free(store->page_expiry_ms);
    rkv_unmap(store->marks, mark_bytes(engine));
    rkv_arena_close(&store->arena);
    free(engine);
}

const struct rkv_arena *rkv_engine_arena(const struct rkv_engine *engine)
{
    return &store->arena;
}

bool rkv_engine_poll(struct rkv_engine *engine)
{
    return store->options.disk && rkv_disk_poll(store->options.disk, 0);
}

bool rkv_engine_wants_use(const struct rkv_engine *engine)
{
    return rkv_engine_evicts(engine);
}

bool rkv_engine_count_keys(struct rkv_engine *engine, uint64_t *keys)
{
    bool all = !store->unwarmed && store->flush_state == RKV_FLUSH_NONE;
    *keys = 0;
    for (unsigned i = 0; i < store->partition_count; i++) {
        struct rkv_partition *partition = &store->partitions[i];
        rkv_lock(&partition->mutex);
        *keys += partition->keys;
        all &= !partition->evicted_since_flush;
        rkv_unlock(&partition->mutex);
    }
    return all;
}

unsigned rkv_engine_depth(const struct rkv_engine *engine)
{
    return rkv_index_stats(store->index).depth;
}

size_t rkv_engine_stats(struct rkv_engine *engine, char *out, size_t capacity)
{
    uint64_t keys = 0, record_bytes = 0, evictions = 0, expirations = 0, moves = 0, loads = 0;
    for (unsigned i = 0; i < store->partition_count; i++) {
        struct rkv_partition *partition = &store->partitions[i];
        rkv_lock(&partition->mutex);
        keys += partition->keys;
        record_bytes += partition->record_bytes;
        evictions += partition->evictions;
        expirations += partition->expirations;
        moves += partition->moves;
        loads += partition->disk_loads;
        rkv_unlock(&partition->mutex);
    }
    struct rkv_index_stats index = rkv_index_stats(store->index);
    uint64_t upload_bytes = store->upload_bytes;
    const struct {
        const char *name;
        uint64_t value;
    } counts[] = {
        {"keys", keys},
        {"arena_bytes", store->arena.geometry.arena_bytes},
        {"arena_slices", store->arena.geometry.slice_count},
        {"arena_used_bytes", record_bytes + index.bytes + upload_bytes},
        {"arena_free_bytes", rkv_heap_free_bytes(store->heap)},
        {"record_bytes", record_bytes},
        {"index_bytes", index.bytes},
        {"upload_bytes", upload_bytes},
        {"value_bytes_max", rkv_engine_value_bytes_max(engine)},
        {"index_segments", index.segments},
        {"index_splits", index.splits},
        {"evictions", evictions},
        {"expirations", expirations},
        {"moves", moves},
        {"disk_loads", loads},
        {"disk_evictions", store->disk_evictions},
        {"disk_budget_bytes", store->options.disk_budget_bytes},
        {"warm_keys", store->warm_keys},
    };
    /* Loaded apart: GCC 12 reads an atomic subscript as a plain one. */
    enum rkv_warm_state warm_state = store->warm_state;
    static const char *const warm_states[] = {"none", "running", "done"};
    size_t used = 0;
    for (size_t i = 0; i < RKV_COUNT(counts); i++)
        used += rkv_format(out + used, capacity - used, "%s %" PRIu64 "\n", counts[i].name,
                           counts[i].value);
    used += rkv_format(out + used, capacity - used, "warm_state %s\n", warm_states[warm_state]);
    return used;
}
