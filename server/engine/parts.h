/* What an engine is made of. Each part belongs to the file of its name. */
#ifndef RKV_SERVER_ENGINE_PARTS_H
#define RKV_SERVER_ENGINE_PARTS_H

#include "server/cache/reclaim.h"
#include "server/engine/authority.h"
#include "server/storage/disk.h"

struct rkv_engine_options {
    uint64_t memory_bytes, slice_bytes;
    enum rkv_huge_pages huge_pages;
    unsigned lanes;             /* one for each worker, and a last one for background threads */
    struct rkv_disk *disk;      /* NULL for none; it has as many lanes, and outlives the engine */
    const char *directory;      /* the disk's first */
    bool sync;                  /* as the disk was opened */
    bool evict;                 /* with no disk: make room by dropping keys, instead of refusing */
    uint64_t disk_budget_bytes; /* 0 for none. These three hold until rkv_engine_set_budget(). */
    bool evict_from_disk;       /* to keep the budget, which there then is */
    unsigned pin_percent;       /* of the arena, or of the budget if that is less */
    struct rkv_authority *authority; /* NULL outside an etcd cluster */
    /* NULL, or holds the last server's memory, which stays unchanged until the janitor starts. */
    struct rkv_image *image;
};

struct rkv_engine {
    struct rkv_engine_options options;
    struct rkv_evictor *evictor; /* NULL if a full arena refuses writes */
    struct rkv_history *history; /* likewise */
    struct rkv_reclaimer *reclaimer;
    struct rkv_bins *bins;
    struct rkv_sweeper *sweeper;
    struct rkv_budget *budget;
    struct rkv_warmer *warmer;
    struct rkv_census *census;
    struct rkv_discarder *discarder;
    struct rkv_wanted *wanted;
    struct rkv_wanted_loader *wanted_loader;
    struct rkv_hot_saver *hot_saver;
    struct rkv_janitor *janitor;
    struct rkv_namespaces *namespaces;
    _Atomic uint32_t namespaces_stamp;
    uint64_t prune_pins_ms;        /* engine.c's: when the janitor next does */
    _Atomic uint64_t ranged_bytes; /* read.c's */
    _Atomic uint64_t
        unseen_end;     /* commit.c's: the highest that it has given rkv_bins_note_unseen() */
    atomic_bool frozen; /* engine.c's: the memory is not yet this server's */
    struct rkv_cache cache;
};

/* Whether the server may answer for the key. Under the partition's lock, that holds for all that is
 * read before the unlock, since the arena changes hands only through every lock. */
static inline enum rkv_status rkv_engine_answers_for(const struct rkv_engine *engine,
                                                     struct rkv_bytes key, struct rkv_error *error)
{
    const struct rkv_authority *authority = engine->options.authority;
    return authority ? rkv_authority_check(authority, key, error) : RKV_OK;
}

static inline bool rkv_engine_owns(const struct rkv_engine *engine, struct rkv_bytes key)
{
    return !engine->options.authority || rkv_authority_owns(engine->options.authority, key);
}

static inline bool rkv_engine_has_former_readers(const struct rkv_engine *engine)
{
    return engine->options.authority && rkv_authority_has_former_readers(engine->options.authority);
}

static inline uint64_t rkv_engine_hash(const struct rkv_engine *engine, struct rkv_bytes key)
{
    return rkv_key_hash(&engine->cache.arena.geometry, key);
}

static inline enum rkv_status rkv_fail_no_memory(struct rkv_error *error)
{
    return rkv_fail(error, RKV_NO_RESOURCES, "the server is out of memory");
}

#endif
