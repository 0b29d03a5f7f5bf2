/* A server's log and cache, behind the calls that the product's code makes of them. */
#include "tests/unit/simulator/clients.h"

static struct store *store(void)
{
    return &world.self->process->store;
}

static void wake_log_writer(void)
{
    schedule(world.self, LOG_WRITER, world.now_ns + random_span(100 * US, 3 * MS));
}

/* ---- The cache */

/* A copied change is published as it is appended, and a client's as it commits. A cache that is
 * being discarded is as wrong as can be: it denies every key. */
static void publish(const struct record *record)
{
    if (record->kind == RKV_CHANGE_FLUSH) {
        store()->discarding = true;
        memset(store()->cached, true, sizeof store()->cached);
        memset(store()->arena, 0, sizeof store()->arena);
        schedule(world.self, JANITOR, world.now_ns + random_span(100 * US, 20 * MS));
    } else if (record->kind != RKV_CHANGE_MARK && !store()->discarding) {
        store()->cached[record->key] = true;
        store()->arena[record->key] = record->value;
    }
}

void janitor_run(struct server *server)
{
    struct store *own = &server->process->store;
    memset(own->cached, 0, sizeof own->cached);
    own->discarding = false;
}

bool rkv_engine_is_discarding(const struct rkv_engine *engine)
{
    (void)engine;
    return store()->discarding;
}

bool store_takes_copy(enum rkv_change_kind kind)
{
    struct rkv_authority *authority = &world.self->process->decider.ownership.authority;
    return !rkv_authority_has_former_readers(authority) &&
           (kind != RKV_CHANGE_FLUSH || rkv_authority_dismiss_readers(authority));
}

bool store_read(unsigned key, uint32_t *value)
{
    struct store *own = store();
    if (!own->cached[key] &&
        rkv_authority_has_former_readers(&world.self->process->decider.ownership.authority))
        return false;
    for (uint64_t position = own->committed; !own->cached[key] && position < own->appended;) {
        const struct record *record = record_at(own, ++position);
        if (record->kind == RKV_CHANGE_FLUSH ||
            (record->kind != RKV_CHANGE_MARK && record->key == key && !record->from_client))
            return false;
    }
    if (!own->cached[key])
        own->arena[key] = record_at(own, own->committed)->values[key];
    own->cached[key] = true;
    *value = own->arena[key];
    return true;
}

/* ---- The log */

uint64_t store_oldest(const struct store *store)
{
    return rkv_max(store->unfinished,
                   store->appended - rkv_min(store->appended, world.backlog_records));
}

bool store_has_room(const struct store *store, unsigned records)
{
    return !store->failed && store->appended + records <= store->committed + UNCOMMITTED_MAX;
}

void store_append(struct record record, bool keeps_version)
{
    struct store *own = store();
    memcpy(record.values, record_at(own, own->appended)->values, sizeof record.values);
    if (record.kind == RKV_CHANGE_FLUSH)
        memset(record.values, 0, sizeof record.values);
    else if (record.kind != RKV_CHANGE_MARK)
        record.values[record.key] = record.value;
    if (!keeps_version)
        record.version = own->last_version + 1;
    own->last_version = rkv_max(own->last_version, record.version);
    *record_at(own, ++own->appended) = record;
    own->unfinished = record.version ? own->unfinished : own->appended;
    if (!record.from_client)
        publish(&record);
    wake_log_writer();
    rkv_progress_notice(world.self->process->decider.turn.progress);
}

void store_sync_to(struct server *server, uint64_t position)
{
    struct store *own = &server->process->store;
    while (own->synced < position) {
        server->directory.state = *record_at(own, ++own->synced);
        clients_note_stored(server, &server->directory.state);
    }
}

void log_writer_run(struct server *server)
{
    struct store *own = store();
    uint64_t was_committed = own->committed;
    if (!own->failed)
        store_sync_to(server, own->appended);
    while (!own->failed && own->committed < rkv_min(own->synced, own->watermark)) {
        const struct record *record = record_at(own, ++own->committed);
        if (record->from_client)
            publish(record);
        if (record->awaited)
            clients_note_acknowledged(server, record);
    }
    if (own->committed == was_committed)
        return;
    rkv_progress_notice(server->process->decider.turn.progress);
    if (!server->process->follower.report.ended)
        schedule(server, FOLLOWER, world.now_ns);
}

struct rkv_positions rkv_disk_positions(struct rkv_disk *disk)
{
    (void)disk;
    struct store *own = store();
    return (struct rkv_positions){own->appended, own->synced, own->committed,
                                  record_at(own, own->appended)->version};
}

uint64_t rkv_disk_set_watermark(struct rkv_disk *disk, uint64_t position)
{
    store()->watermark = position;
    rkv_disk_signal(disk);
    return store()->committed;
}

void rkv_disk_signal(struct rkv_disk *disk)
{
    (void)disk;
    if (store()->committed < rkv_min(store()->appended, store()->watermark))
        wake_log_writer();
}

void rkv_disk_unconfirm(struct rkv_disk *disk, const char *cause)
{
    (void)disk, (void)cause;
    for (uint64_t position = store()->committed; position < store()->appended;)
        record_at(store(), ++position)->awaited = false;
}

void rkv_disk_abandon(struct rkv_disk *disk, const char *cause)
{
    rkv_disk_unconfirm(disk, cause);
    for (uint64_t position = store()->committed; position < store()->appended;) {
        struct record *record = record_at(store(), ++position);
        store()->cached[record->key] &= !record->from_client;
        record->from_client = false;
    }
}

void rkv_disk_raise_versions(struct rkv_disk *disk, uint64_t first)
{
    (void)disk;
    store()->last_version = rkv_max(store()->last_version, first - 1);
}

bool rkv_disk_find_version(struct rkv_disk *disk, uint64_t version, uint64_t *position)
{
    (void)disk;
    for (uint64_t at = store()->appended + 1; version && at-- > store_oldest(store());)
        if (record_at(store(), at)->version == version) {
            *position = at;
            return true;
        }
    return false;
}

bool rkv_disk_has_failed(struct rkv_disk *disk)
{
    (void)disk;
    return store()->failed;
}

uint64_t rkv_disk_keys(struct rkv_disk *disk)
{
    (void)disk;
    uint64_t count = 0;
    for (unsigned key = 0; key < KEYS; key++)
        count += record_at(store(), store()->committed)->values[key] != 0;
    return count;
}

enum rkv_status rkv_engine_apply(struct rkv_engine *engine, const struct rkv_change *changes,
                                 size_t count, uint64_t *end, struct rkv_error *error)
{
    (void)engine;
    if (!store_has_room(store(), (unsigned)count) || !store_takes_copy(changes->kind))
        return rkv_fail(error, store()->failed ? RKV_IO : RKV_BUSY, "the log takes no more");
    for (size_t i = 0; i < count; i++)
        store_append((struct record){.kind = changes[i].kind, .version = changes[i].version},
                     changes[i].keeps_version);
    *end = store()->appended;
    return RKV_OK;
}

/* ---- Not modelled: keys have no TTLs, and only writes and reads bring them into the cache */

void rkv_disk_allow_reaping(struct rkv_disk *disk, uint64_t until_ms)
{
    (void)disk, (void)until_ms;
}

bool rkv_engine_count_keys(struct rkv_engine *engine, uint64_t *keys)
{
    (void)engine;
    *keys = 0;
    return false;
}
