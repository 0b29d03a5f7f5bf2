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
    wake_log_writer();
    rkv_progress_notice(world.self->process->decider.turn.progress);
}

void log_writer_run(struct server *server)
{
    struct store *own = store();
    uint64_t was_committed = own->committed;
    while (!own->failed && own->synced < own->appended) {
        server->directory.state = *record_at(own, ++own->synced);
        clients_note_stored(server, &server->directory.state);
    }
    while (!own->failed && own->committed < rkv_min(own->synced, own->watermark)) {
        const struct record *record = record_at(own, ++own->committed);
        /* Copied changes go to the log alone. */
        if (record->from_client) {
            own->cached[record->key] = true;
            own->arena[record->key] = record->value;
        }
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
    for (uint64_t position = store()->committed; position < store()->appended;)
        record_at(store(), ++position)->from_client = false;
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
    if (!store_has_room(store(), (unsigned)count))
        return rkv_fail(error, store()->failed ? RKV_IO : RKV_BUSY, "the log takes no more");
    for (size_t i = 0; i < count; i++)
        store_append((struct record){.kind = changes[i].kind, .version = changes[i].version},
                     changes[i].keeps_version);
    *end = store()->appended;
    return RKV_OK;
}

/* ---- The cache */

void store_drop(const bool *slots)
{
    const struct rkv_authority *authority = &world.self->process->decider.ownership.authority;
    for (unsigned key = 0; key < KEYS; key++)
        store()->cached[key] &= slots ? !slots[key] : authority->slots[key] != RKV_SLOT_FOREIGN;
}

void rkv_cooler_start(struct rkv_cooler *cooler, struct rkv_engine *engine)
{
    (void)engine;
    RKV_ASSERT(!cooler->busy);
    cooler->busy = true;
    schedule(world.self, COOLER, world.now_ns + random_span(100 * US, 20 * MS));
}

void cooler_run(struct server *server)
{
    store_drop(NULL);
    server->process->decider.primary.cooler.busy = false;
}

/* ---- Not modelled: keys have no TTLs, and only reads bring them into the cache */

void rkv_disk_allow_reaping(struct rkv_disk *disk, uint64_t until_ms)
{
    (void)disk, (void)until_ms;
}

void rkv_engine_warm(struct rkv_engine *engine)
{
    (void)engine;
}

void rkv_engine_stop_warming(struct rkv_engine *engine)
{
    (void)engine;
}

bool rkv_engine_count_keys(struct rkv_engine *engine, uint64_t *keys)
{
    (void)engine;
    *keys = 0;
    return false;
}
