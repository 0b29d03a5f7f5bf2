#include "server/engine/namespaces.h"

#include <stdlib.h>

#include "server/runtime/report.h"
#include "server/storage/jobs.h"

struct rkv_namespaces {
    pthread_mutex_t mutex;
    atomic_bool any_named; /* in either catalog */
    bool has_next;
    struct rkv_catalog current, next;
};

/* ---- The mutex is held for these */

static bool has_named(const struct rkv_catalog *catalog)
{
    return rkv_catalog_has(catalog, RKV_CATALOG_LIVE) ||
           rkv_catalog_has(catalog, RKV_CATALOG_SWAPPING);
}

static void publish(struct rkv_engine *engine)
{
    struct rkv_namespaces *namespaces = engine->namespaces;
    namespaces->any_named =
        has_named(&namespaces->current) || (namespaces->has_next && has_named(&namespaces->next));
    engine->namespaces_stamp++;
}

static void set_quota(struct rkv_engine *engine, unsigned number, uint64_t bytes)
{
    rkv_quota_set(&engine->cache.quotas, number, bytes);
    engine->cache.pinned.own_bytes_max[number] = bytes * engine->options.pin_percent / 100;
}

static void install(struct rkv_engine *engine, const struct rkv_catalog *catalog)
{
    struct rkv_catalog *current = &engine->namespaces->current;
    uint64_t room_bytes = rkv_namespaces_room_bytes(engine);
    for (unsigned number = 1; number <= RKV_NAMESPACES_MAX; number++) {
        const struct rkv_catalog_entry *entry = &catalog->entries[number];
        if (entry->id && entry->id != current->entries[number].id)
            rkv_cache_forget_evictions(&engine->cache, number);
        set_quota(engine, number, entry->quota_bytes);
    }
    set_quota(engine, 0, rkv_catalog_quota_of(catalog, 0, room_bytes));
    if (rkv_catalog_quota_bytes(catalog) > room_bytes)
        rkv_report(RKV_WARNING, "the namespaces' quotas add up to more than this server has, so "
                                "each gets the same part of its own");
    *current = *catalog;
}

static struct rkv_binding binding_in(const struct rkv_catalog *catalog, const char *name)
{
    const struct rkv_catalog_entry *entry = &catalog->entries[rkv_catalog_find(catalog, name)];
    if (entry->state == RKV_CATALOG_LIVE)
        return (struct rkv_binding){.naming = RKV_NAMING_FOUND, .id = entry->id};
    return (struct rkv_binding){.naming = entry->state ? RKV_NAMING_SWAPPING : RKV_NAMING_UNKNOWN};
}

static struct rkv_binding look_up(const struct rkv_namespaces *namespaces, const char *name)
{
    struct rkv_binding binding = binding_in(&namespaces->current, name);
    struct rkv_binding next = namespaces->has_next ? binding_in(&namespaces->next, name) : binding;
    binding.announced = next.naming != binding.naming || next.id != binding.id;
    return binding;
}

/* ---- Asking */

struct rkv_binding rkv_namespaces_look_up(struct rkv_engine *engine,
                                          const struct rkv_namespace_name *name)
{
    if (!*name->text)
        return (struct rkv_binding){.naming = RKV_NAMING_DEFAULT};
    rkv_lock(&engine->namespaces->mutex);
    struct rkv_binding binding = look_up(engine->namespaces, name->text);
    rkv_unlock(&engine->namespaces->mutex);
    return binding;
}

void rkv_namespaces_copy(struct rkv_engine *engine, struct rkv_catalog *catalog)
{
    rkv_lock(&engine->namespaces->mutex);
    *catalog = engine->namespaces->current;
    rkv_unlock(&engine->namespaces->mutex);
}

uint64_t rkv_namespaces_generation(struct rkv_engine *engine)
{
    rkv_lock(&engine->namespaces->mutex);
    uint64_t generation = engine->namespaces->current.generation;
    rkv_unlock(&engine->namespaces->mutex);
    return generation;
}

uint64_t rkv_namespaces_room_bytes(const struct rkv_engine *engine)
{
    return engine->cache.options.room_bytes;
}

enum rkv_status rkv_namespaces_allow_flush(const struct rkv_engine *engine, struct rkv_error *error)
{
    if (!engine->namespaces->any_named)
        return RKV_OK;
    return rkv_fail(error, RKV_UNSUPPORTED,
                    "the server has namespaces, so a flush deletes keys one by one, and cannot be "
                    "part of a transaction");
}

/* ---- Changing */

void rkv_namespaces_announce(struct rkv_engine *engine, const struct rkv_catalog *next)
{
    struct rkv_namespaces *namespaces = engine->namespaces;
    rkv_lock(&namespaces->mutex);
    namespaces->next = *next;
    namespaces->has_next = true;
    publish(engine);
    rkv_unlock(&namespaces->mutex);
}

void rkv_namespaces_revoke(struct rkv_engine *engine)
{
    struct rkv_namespaces *namespaces = engine->namespaces;
    rkv_lock(&namespaces->mutex);
    for (unsigned number = 1; number <= RKV_NAMESPACES_MAX; number++) {
        const struct rkv_catalog_entry *entry = &namespaces->current.entries[number];
        if (entry->state == RKV_CATALOG_LIVE && look_up(namespaces, entry->name.text).announced)
            ++*rkv_arena_naming_word(&engine->cache.arena, number);
    }
    rkv_unlock(&namespaces->mutex);
}

void rkv_namespaces_conclude(struct rkv_engine *engine, bool takes_effect)
{
    struct rkv_namespaces *namespaces = engine->namespaces;
    rkv_lock(&namespaces->mutex);
    if (takes_effect && namespaces->has_next)
        install(engine, &namespaces->next);
    namespaces->has_next = false;
    publish(engine);
    rkv_unlock(&namespaces->mutex);
}

/* ---- Catalogs from the disk, and from other servers */

static void report_loss(const char *cause)
{
    rkv_report(RKV_ERROR,
               "the list of namespaces is lost, so their keys cannot be reached; restore a backup: "
               "%s",
               cause);
}

/* With no bytes, there is none. It also ends a change of this server's own, which its disk no
 * longer has. */
static void adopt(struct rkv_engine *engine, struct rkv_bytes bytes)
{
    struct rkv_namespaces *namespaces = engine->namespaces;
    rkv_lock(&namespaces->mutex);
    if (!rkv_catalog_decode(bytes, &namespaces->next) && bytes.size)
        report_loss("it is malformed");
    install(engine, &namespaces->next);
    namespaces->has_next = false;
    publish(engine);
    rkv_unlock(&namespaces->mutex);
}

void rkv_namespaces_follow(struct rkv_engine *engine, const struct rkv_change *changes,
                           size_t count)
{
    for (const struct rkv_change *change = changes; change < changes + count; change++)
        if (change->kind == RKV_CHANGE_FLUSH || rkv_is_catalog_key(change->key))
            adopt(engine, change->kind == RKV_CHANGE_PUT ? change->value : (struct rkv_bytes){0});
}

bool rkv_namespaces_come_with_slots(const struct rkv_engine *engine)
{
    for (unsigned slot = 0; slot < RKV_SLOTS; slot++)
        if (atomic_load(&engine->options.authority->slots[slot]) != RKV_SLOT_FOREIGN)
            return false;
    return true;
}

struct loading {
    struct rkv_awaited_job get;
    struct rkv_engine *engine;
};

static bool take_stored(struct rkv_disk_job *job, const struct rkv_disk_item *item)
{
    adopt(RKV_CONTAINER(job, struct loading, get.job)->engine, item->value);
    return false;
}

enum rkv_status rkv_namespaces_open(struct rkv_engine *engine, struct rkv_error *error)
{
    engine->namespaces = calloc(1, sizeof *engine->namespaces);
    if (!engine->namespaces)
        return rkv_fail_no_memory(error);
    engine->namespaces->mutex = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    if (!engine->options.disk)
        return RKV_OK;
    struct loading loading = {
        .get.job = {.kind = RKV_JOB_GET, .key = rkv_catalog_key(), .visit = take_stored},
        .engine = engine};
    struct rkv_error why;
    enum rkv_status status = rkv_jobs_run(engine->options.disk, &loading.get, &why);
    /* The default namespace's keys can still be served. */
    if (status == RKV_CORRUPT)
        report_loss(why.text);
    else if (status != RKV_OK && status != RKV_NOT_FOUND)
        return rkv_fail(error, status, "read the list of namespaces: %s", why.text);
    return RKV_OK;
}

void rkv_namespaces_carry(struct rkv_engine *engine, struct rkv_image *image)
{
    if (engine->options.disk)
        return;
    if (rkv_image_is_loading(image)) {
        adopt(engine, rkv_image_find(image, "catalog"));
    } else if (engine->namespaces->current.generation) {
        struct rkv_catalog_bytes encoded;
        struct rkv_bytes bytes = rkv_catalog_encode(&engine->namespaces->current, &encoded);
        rkv_image_append(image, "catalog", bytes.data, bytes.size);
    }
}

void rkv_namespaces_close(struct rkv_namespaces *namespaces)
{
    free(namespaces);
}
