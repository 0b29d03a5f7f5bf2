#include "server/engine/namespaces.h"

#include <stdlib.h>

#include "server/engine/sweep.h"
#include "server/runtime/report.h"
#include "server/storage/jobs.h"

struct rkv_namespaces {
    pthread_mutex_t mutex;
    atomic_bool any_named; /* in either catalog */
    bool has_next;
    struct rkv_catalog current, next;
    _Atomic uint32_t database_ids[RKV_DATABASES];
    /* With a disk: the databases whose homes have had a key since the last flush, and between the
     * one before and that. */
    _Atomic unsigned written_homes, flushed_homes;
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

static void share_quota(struct rkv_engine *engine, unsigned number)
{
    rkv_quota_share(&engine->cache.quotas, number);
    engine->cache.pinned.own_bytes_max[number] = atomic_load(engine->cache.pinned.own_bytes_max);
}

static uint32_t database_id_in(const struct rkv_catalog *catalog, unsigned database)
{
    struct rkv_catalog_entry entry =
        rkv_catalog_entry_named(catalog, rkv_database_name(database).text);
    return entry.state == RKV_CATALOG_LIVE ? entry.id : RKV_SWAPPING_ID;
}

static void install(struct rkv_engine *engine, const struct rkv_catalog *catalog)
{
    struct rkv_catalog *current = &engine->namespaces->current;
    uint64_t room_bytes = rkv_namespaces_room_bytes(engine);
    set_quota(engine, 0, rkv_catalog_quota_of(catalog, 0, room_bytes));
    for (unsigned number = 1; number <= RKV_NAMESPACES_MAX; number++) {
        struct rkv_catalog_entry entry = rkv_catalog_entry_at(catalog, number);
        if (entry.id && entry.id != rkv_catalog_entry_at(current, number).id)
            rkv_cache_forget_evictions(&engine->cache, number);
        if (rkv_entry_is_named(&entry) && !entry.quota_bytes)
            share_quota(engine, number);
        else
            set_quota(engine, number, entry.quota_bytes);
    }
    for (unsigned database = 1; database < RKV_DATABASES; database++)
        engine->namespaces->database_ids[database] = database_id_in(catalog, database);
    if (rkv_catalog_quota_bytes(catalog) > room_bytes)
        rkv_report(RKV_WARNING, "the namespaces' quotas add up to more than this server has, so "
                                "each gets the same part of its own");
    *current = *catalog;
}

static struct rkv_binding binding_in(const struct rkv_catalog *catalog, const char *name)
{
    struct rkv_catalog_entry entry = rkv_catalog_entry_named(catalog, name);
    if (entry.state == RKV_CATALOG_LIVE)
        return (struct rkv_binding){.naming = RKV_NAMING_FOUND, .id = entry.id};
    return (struct rkv_binding){.naming = entry.state ? RKV_NAMING_SWAPPING : RKV_NAMING_UNKNOWN};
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

void rkv_namespaces_set_room(struct rkv_engine *engine, uint64_t room_bytes, unsigned pin_percent)
{
    rkv_lock(&engine->namespaces->mutex);
    engine->cache.options.room_bytes = room_bytes;
    engine->options.pin_percent = pin_percent;
    install(engine, &engine->namespaces->current);
    rkv_unlock(&engine->namespaces->mutex);
}

/* ---- Databases */

uint32_t rkv_namespaces_database_id(const struct rkv_engine *engine, unsigned database)
{
    return engine->namespaces->database_ids[database];
}

unsigned rkv_namespaces_changed_databases(const struct rkv_engine *engine,
                                          const struct rkv_catalog *next)
{
    unsigned changed = 0;
    for (unsigned database = 1; database < RKV_DATABASES; database++)
        if (database_id_in(next, database) != engine->namespaces->database_ids[database])
            changed |= 1U << database;
    return changed;
}

unsigned rkv_namespaces_homes_in_use(const struct rkv_engine *engine)
{
    if (engine->options.disk) {
        unsigned written = engine->namespaces->written_homes;
        /* The last flush may be yet to take effect, or never will. */
        if (rkv_flush_is_pending(engine->sweeper) || rkv_disk_has_failed(engine->options.disk))
            written |= engine->namespaces->flushed_homes;
        return written;
    }
    /* The totals lag, but never by all of a partition's keys. */
    unsigned homes = 0;
    for (unsigned database = 0; database < RKV_DATABASES; database++)
        if (engine->cache.quotas.totals[rkv_namespace_number(rkv_database_home(database))].keys > 0)
            homes |= 1U << database;
    return homes;
}

bool rkv_namespaces_are_within(const struct rkv_engine *engine, unsigned databases)
{
    return !engine->namespaces->any_named && !(rkv_namespaces_homes_in_use(engine) & ~databases);
}

enum rkv_status rkv_namespaces_allow_flush(const struct rkv_engine *engine, unsigned databases,
                                           struct rkv_error *error)
{
    if (rkv_namespaces_are_within(engine, databases ? databases : 1))
        return RKV_OK;
    return rkv_fail(error, RKV_UNSUPPORTED, RKV_FLUSH_IS_GRADUAL);
}

void rkv_namespaces_note_changes(struct rkv_engine *engine, const struct rkv_change *changes,
                                 size_t count)
{
    _Atomic unsigned *homes = &engine->namespaces->written_homes;
    for (const struct rkv_change *change = changes; change < changes + count; change++) {
        unsigned home = 1U << rkv_database_at(rkv_namespace_of(change->key)) & RKV_ALL_DATABASES;
        if (change->kind == RKV_CHANGE_FLUSH) {
            engine->namespaces->flushed_homes = atomic_load(homes);
            *homes = 0;
        } else if (change->key.size && change->kind != RKV_CHANGE_DELETE && (home & ~*homes)) {
            *homes |= home;
        }
    }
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
        struct rkv_catalog_entry entry = rkv_catalog_entry_at(&namespaces->current, number);
        if (entry.state == RKV_CATALOG_LIVE && look_up(namespaces, entry.name.text).announced)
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
static void adopt_locked(struct rkv_engine *engine, struct rkv_bytes bytes)
{
    struct rkv_namespaces *namespaces = engine->namespaces;
    if (!rkv_catalog_decode(bytes, &namespaces->next) && bytes.size)
        report_loss("it is malformed");
    install(engine, &namespaces->next);
    namespaces->has_next = false;
    publish(engine);
}

static void adopt(struct rkv_engine *engine, struct rkv_bytes bytes)
{
    rkv_lock(&engine->namespaces->mutex);
    adopt_locked(engine, bytes);
    rkv_unlock(&engine->namespaces->mutex);
}

void rkv_namespaces_recover(struct rkv_engine *engine, struct rkv_bytes catalog)
{
    struct rkv_namespaces *namespaces = engine->namespaces;
    rkv_lock(&namespaces->mutex);
    if (!namespaces->current.generation && !namespaces->has_next)
        adopt_locked(engine, catalog);
    rkv_unlock(&namespaces->mutex);
}

void rkv_namespaces_follow(struct rkv_engine *engine, const struct rkv_change *changes,
                           size_t count)
{
    rkv_namespaces_note_changes(engine, changes, count);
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
    bool found;
};

static bool take_stored(struct rkv_disk_job *job, const struct rkv_disk_item *item)
{
    adopt(RKV_CONTAINER(job, struct loading, get.job)->engine, item->value);
    return false;
}

static bool stop_at_first(struct rkv_disk_job *job, const struct rkv_disk_item *item)
{
    (void)item;
    RKV_CONTAINER(job, struct loading, get.job)->found = true;
    return false;
}

/* A range that cannot be read may have keys. An empty bound is none. */
static bool disk_has_keys(struct rkv_engine *engine, struct rkv_bytes from, struct rkv_bytes before)
{
    struct loading scan = {.get.job = {.kind = RKV_JOB_SCAN,
                                       .key = from,
                                       .before = before,
                                       .with_expired = true,
                                       .visit = stop_at_first}};
    struct rkv_error why;
    enum rkv_status status = rkv_jobs_run(engine->options.disk, &scan.get, &why);
    return scan.found || (status != RKV_OK && status != RKV_NOT_FOUND);
}

/* Of the homes of the databases `first` to `last`, which are above 0. */
static bool homes_have_keys(struct rkv_engine *engine, unsigned first, unsigned last)
{
    struct rkv_stored_key from, before;
    const struct rkv_bytes none = {0};
    return disk_has_keys(engine, rkv_key_store(rkv_database_home(first), none, &from),
                         rkv_key_store(rkv_database_home(last) + 1, none, &before));
}

static unsigned find_written_homes(struct rkv_engine *engine)
{
    const struct rkv_bytes none = {0};
    unsigned homes = disk_has_keys(engine, none, rkv_catalog_key()) ||
                     disk_has_keys(engine, rkv_last_marked_key(), none);
    if (!homes_have_keys(engine, 1, RKV_DATABASES - 1))
        return homes;
    for (unsigned database = 1; database < RKV_DATABASES; database++)
        homes |= (unsigned)homes_have_keys(engine, database, database) << database;
    return homes;
}

enum rkv_status rkv_namespaces_open(struct rkv_engine *engine, struct rkv_error *error)
{
    engine->namespaces = calloc(1, sizeof *engine->namespaces);
    if (!engine->namespaces)
        return rkv_fail_no_memory(error);
    engine->namespaces->mutex = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    adopt(engine, (struct rkv_bytes){0});
    if (!engine->options.disk)
        return RKV_OK;
    engine->namespaces->written_homes = find_written_homes(engine);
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
