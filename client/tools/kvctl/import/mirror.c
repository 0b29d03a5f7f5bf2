/* Why this is right under writes. No write is replayed: a key is only ever read as it is now, and
 * that is stored, in the order of the reads. Notices begin before the first pass. So a key that is
 * not written is met by the scan, and any other is read once more after its last write. */
#include "client/tools/kvctl/import/mirror.h"

#include <inttypes.h>

#include "client/tools/kvctl/import/notices.h"
#include "client/tools/kvctl/import/report.h"
#include "common/base/clock.h"

#define SCAN_COUNT "1000"
#define PASS_TURN_NS (200 * RKV_NS_PER_MS)
#define REFRESH_PERIOD_NS (2 * RKV_NS_PER_S)
/* The copy of a key may expire a moment after the source's, and is no stray meanwhile. */
#define NEARLY_EXPIRED_MS 1000

/* A server drops a subscriber that lets notices pile up, so this comes after every batch. */
static enum rkv_status take_notices(struct rkv_import_mirror *mirror)
{
    enum rkv_status status = RKV_OK;
    for (size_t n = 0; mirror->has_notices && status == RKV_OK && n < mirror->source.count; n++)
        status = rkv_notices_take(&mirror->source.servers[n], false, &mirror->gaps);
    return status;
}

static struct rkv_import_fetch *begin_fetch(struct rkv_import_mirror *mirror,
                                            struct rkv_redis_server *server, uint64_t database)
{
    struct rkv_import_fetch *fetch = &mirror->fetch;
    fetch->target = mirror->target;
    fetch->server = server;
    fetch->in_cluster = mirror->source.is_cluster;
    fetch->database = database;
    fetch->count = 0;
    return fetch;
}

static enum rkv_status fetch_all(struct rkv_import_mirror *mirror, struct rkv_redis_server *server,
                                 uint64_t database, const struct rkv_import_keys *keys,
                                 rkv_import_fetch_fn *step)
{
    enum rkv_status status = RKV_OK;
    for (size_t next = 0; status == RKV_OK && next < keys->count;) {
        struct rkv_import_fetch *fetch = begin_fetch(mirror, server, database);
        while (next < keys->count && fetch->count < RKV_IMPORT_BATCH_KEYS)
            fetch->items[fetch->count++].key = rkv_import_keys_at(keys, next++);
        if ((status = step(fetch)) == RKV_OK)
            status = take_notices(mirror);
    }
    return status;
}

/* ---- Changes */

/* A notice does not name the database, so its key is read in each that either side has keys in. */
static enum rkv_status copy_changed(struct rkv_import_mirror *mirror,
                                    struct rkv_redis_server *server,
                                    const struct rkv_import_keys *keys)
{
    struct rkv_import_target *target = mirror->target;
    enum rkv_status status = RKV_OK;
    for (uint64_t database = 0; status == RKV_OK && rkv_redis_next_database(server, &database);
         database++)
        if (rkv_import_wants(target, database))
            status = fetch_all(mirror, server, database, keys, rkv_import_copy);

    bool all = target->only_database == RKV_IMPORT_ALL_DATABASES;
    uint64_t last = all ? RKV_IMPORT_DATABASES - 1 : target->only_database;
    for (uint64_t database = all ? 0 : last; status == RKV_OK && database <= last; database++)
        if (!rkv_redis_database(server, database) && rkv_import_is_connected(target, database))
            status = fetch_all(mirror, server, database, keys, rkv_import_copy);
    return status;
}

static enum rkv_status refresh(struct rkv_import_mirror *mirror, struct rkv_redis_server *server)
{
    uint64_t swaps = server->swaps;
    enum rkv_status status = rkv_redis_refresh(&mirror->source, server);
    /* There is no notice of SWAPDB. */
    if (server->swaps != swaps)
        mirror->gaps |= RKV_NOTICED_REMOVALS | RKV_NOTICED_WRITES;
    return status;
}

static enum rkv_status catch_up_with(struct rkv_import_mirror *mirror,
                                     struct rkv_redis_server *server)
{
    enum rkv_status status =
        mirror->has_notices ? rkv_notices_take(server, true, &mirror->gaps) : RKV_OK;
    /* The refresh comes after these notices, so it shows the databases that they were about. */
    struct rkv_import_keys keys = server->changed;
    server->changed = (struct rkv_import_keys){0};
    if (status == RKV_OK)
        status = refresh(mirror, server);
    if (status == RKV_OK)
        status = copy_changed(mirror, server, &keys);
    rkv_import_keys_clear(&keys);
    return status;
}

enum rkv_status rkv_mirror_catch_up(struct rkv_import_mirror *mirror)
{
    struct rkv_import_target *target = mirror->target;
    uint64_t began_ns = rkv_now_ns();
    enum rkv_status status = rkv_import_flush(target);
    uint64_t stored = target->stored;
    for (size_t n = 0; status == RKV_OK && n < mirror->source.count; n++)
        status = catch_up_with(mirror, &mirror->source.servers[n]);
    if (status == RKV_OK)
        status = rkv_import_flush(target);
    mirror->changes += target->stored - stored;
    target->stored = stored;
    /* A pass gets at least half of the time. */
    uint64_t now_ns = rkv_now_ns();
    mirror->turn_ends_ns = now_ns + rkv_max(now_ns - began_ns, PASS_TURN_NS);
    return status;
}

/* ---- Passes */

static enum rkv_status end_page(struct rkv_import_mirror *mirror, bool writes)
{
    if (mirror->cancelled && *mirror->cancelled)
        return RKV_CANCELLED;
    if (rkv_now_ns() < mirror->turn_ends_ns)
        return take_notices(mirror);
    if (writes && mirror->has_notices)
        return rkv_mirror_catch_up(mirror);
    /* Servers that await their turn might otherwise close their connections as idle. */
    enum rkv_status status = RKV_OK;
    for (size_t n = 0; status == RKV_OK && n < mirror->source.count; n++)
        status = refresh(mirror, &mirror->source.servers[n]);
    mirror->turn_ends_ns = rkv_now_ns() + REFRESH_PERIOD_NS;
    return status;
}

struct source_pass {
    rkv_import_fetch_fn *step;
    uint64_t seen, total;
};

static void show_progress(const struct rkv_import_mirror *mirror, const char *doing, uint64_t seen,
                          uint64_t total)
{
    char whole[32] = "", lag[32] = "";
    if (total)
        (void)rkv_format(whole, sizeof whole, " of %" PRIu64, rkv_max(seen, total));
    if (mirror->level_ns)
        (void)rkv_format(lag, sizeof lag, ", lag %" PRIu64 " ms",
                         (uint64_t)((rkv_now_ns() - mirror->level_ns) / RKV_NS_PER_MS));
    rkv_import_progress("%s: %" PRIu64 "%s keys%s", doing, seen, whole, lag);
}

static enum rkv_status scan_page(struct rkv_redis_server *server, uint64_t database,
                                 char cursor[static 32], struct rkv_import_keys *keys)
{
    struct rkv_redis_link *link = &server->link;
    enum rkv_status status = rkv_redis_select(server, database);
    if (status != RKV_OK)
        return status;
    rkv_redis_begin(link, "SCAN", 4);
    rkv_redis_word(link, rkv_text_bytes(cursor));
    rkv_redis_word(link, rkv_text_bytes("COUNT"));
    rkv_redis_word(link, rkv_text_bytes(SCAN_COUNT));
    const redisReply *page;
    if ((status = rkv_redis_expect(link, "SCAN", REDIS_REPLY_ARRAY, &page)) != RKV_OK)
        return status;
    if (page->elements != 2 || page->element[0]->type != REDIS_REPLY_STRING ||
        page->element[0]->len >= 32 || !rkv_redis_is_strings(page->element[1]))
        return rkv_redis_fail_shape(link, "SCAN");
    (void)rkv_format(cursor, 32, "%s", page->element[0]->str);
    for (size_t i = 0; i < page->element[1]->elements; i++)
        if (!rkv_import_keys_append(keys, rkv_redis_bytes(page->element[1]->element[i])))
            return rkv_import_no_memory(link->error);
    return RKV_OK;
}

static bool has_stopped(const struct rkv_import_mirror *mirror, const struct source_pass *pass)
{
    return pass->step == rkv_import_copy && rkv_import_must_stop(mirror->target);
}

static enum rkv_status scan_database(struct rkv_import_mirror *mirror, struct source_pass *pass,
                                     struct rkv_redis_server *server, uint64_t database)
{
    bool writes = pass->step == rkv_import_copy;
    char cursor[32] = "0";
    enum rkv_status status;
    do {
        struct rkv_import_keys keys = {0};
        if ((status = scan_page(server, database, cursor, &keys)) == RKV_OK)
            status = fetch_all(mirror, server, database, &keys, pass->step);
        pass->seen += keys.count;
        rkv_import_keys_clear(&keys);
        show_progress(mirror, writes ? "copying" : "checking types", pass->seen, pass->total);
        if (status == RKV_OK)
            status = end_page(mirror, writes);
    } while (status == RKV_OK && strcmp(cursor, "0") != 0 && !has_stopped(mirror, pass));
    return status;
}

static enum rkv_status scan_source(struct rkv_import_mirror *mirror, rkv_import_fetch_fn *step)
{
    struct source_pass pass = {.step = step};
    for (size_t n = 0; n < mirror->source.count; n++) {
        const struct rkv_redis_server *server = &mirror->source.servers[n];
        for (size_t i = 0; i < server->database_count; i++)
            if (rkv_import_wants(mirror->target, server->databases[i].number))
                pass.total += server->databases[i].keys;
    }
    enum rkv_status status = RKV_OK;
    for (size_t n = 0; status == RKV_OK && n < mirror->source.count; n++) {
        struct rkv_redis_server *server = &mirror->source.servers[n];
        for (uint64_t database = 0; status == RKV_OK && !has_stopped(mirror, &pass) &&
                                    rkv_redis_next_database(server, &database);
             database++)
            if (rkv_import_wants(mirror->target, database))
                status = scan_database(mirror, &pass, server, database);
    }
    return status;
}

enum rkv_status rkv_mirror_survey(struct rkv_import_mirror *mirror)
{
    return scan_source(mirror, rkv_import_survey);
}

enum rkv_status rkv_mirror_copy(struct rkv_import_mirror *mirror)
{
    mirror->target->stored = 0;
    enum rkv_status status = scan_source(mirror, rkv_import_copy);
    /* Its refresh also shows whether slots have moved behind the scan. */
    return status == RKV_OK ? rkv_mirror_catch_up(mirror) : status;
}

/* ---- Pruning */

struct target_pass {
    struct rkv_import_tally *strays;
    uint64_t database, seen;
};

static enum rkv_status drop(struct rkv_import_mirror *mirror, const struct target_pass *pass,
                            struct rkv_bytes key)
{
    if (!pass->strays)
        return rkv_import_delete(mirror->target, pass->database, key);
    rkv_import_tally_add(pass->strays, pass->database, key, "only in rdmakv");
    return RKV_OK;
}

static enum rkv_status prune_page(struct rkv_import_mirror *mirror, const struct target_pass *pass,
                                  const struct rkv_import_keys *keys)
{
    enum rkv_status status = RKV_OK;
    const struct rkv_redis_server *owners[RKV_IMPORT_BATCH_KEYS] = {NULL};
    for (size_t i = 0; i < keys->count; i++)
        owners[i] = rkv_redis_owner(&mirror->source, rkv_import_keys_at(keys, i));
    for (size_t n = 0; status == RKV_OK && n < mirror->source.count; n++) {
        struct rkv_redis_server *server = &mirror->source.servers[n];
        struct rkv_import_fetch *fetch = begin_fetch(mirror, server, pass->database);
        for (size_t i = 0; i < keys->count; i++)
            if (owners[i] == server)
                fetch->items[fetch->count++].key = rkv_import_keys_at(keys, i);
        status = rkv_import_look(fetch);
        for (size_t i = 0; status == RKV_OK && i < fetch->count; i++)
            if (!fetch->items[i].exists)
                status = drop(mirror, pass, fetch->items[i].key);
    }
    return status;
}

/* RKV_NOT_FOUND after the last page. */
static enum rkv_status list_page(struct rkv_ctl *ctl, struct target_pass *pass,
                                 struct rkv_scan *scan, struct rkv_import_keys *keys)
{
    for (size_t i = 0; i < RKV_IMPORT_BATCH_KEYS; i++) {
        struct rkv_bytes key;
        struct rkv_result item;
        enum rkv_status status = rkv_ctl_check(ctl, rkv_scan_next(scan, &key, &item));
        if (status != RKV_OK)
            return status;
        pass->seen++;
        bool leaving = pass->strays && item.ttl_ms && item.ttl_ms <= NEARLY_EXPIRED_MS;
        if (!leaving && !rkv_import_keys_append(keys, key))
            return rkv_import_no_memory(&ctl->error);
    }
    return RKV_OK;
}

static enum rkv_status prune_namespace(struct rkv_import_mirror *mirror, struct target_pass *pass,
                                       struct rkv_client *client)
{
    struct rkv_ctl *ctl = mirror->target->ctl;
    struct rkv_scan_options options = RKV_SCAN_OPTIONS_INIT;
    options.flags = RKV_SCAN_ANY_ORDER | RKV_SCAN_KEYS_ONLY;
    options.page_items = RKV_IMPORT_BATCH_KEYS;
    struct rkv_scan *scan = NULL;
    enum rkv_status status = rkv_ctl_check(ctl, rkv_scan_open(client, &options, &scan));
    for (enum rkv_status listing = RKV_OK; status == RKV_OK && listing == RKV_OK;) {
        struct rkv_import_keys keys = {0};
        listing = list_page(ctl, pass, scan, &keys);
        status = rkv_ctl_is_error(listing) ? listing : prune_page(mirror, pass, &keys);
        rkv_import_keys_clear(&keys);
        show_progress(mirror, "looking for deleted keys", pass->seen, 0);
        if (status == RKV_OK)
            status = end_page(mirror, !pass->strays);
    }
    rkv_scan_close(scan);
    return status;
}

enum rkv_status rkv_mirror_prune(struct rkv_import_mirror *mirror, struct rkv_import_tally *strays)
{
    struct rkv_import_target *target = mirror->target;
    struct target_pass pass = {.strays = strays};
    bool all = target->only_database == RKV_IMPORT_ALL_DATABASES;
    uint64_t last = all ? RKV_IMPORT_DATABASES - 1 : target->only_database;
    enum rkv_status status = rkv_import_flush(target);
    for (pass.database = all ? 0 : last; status == RKV_OK && pass.database <= last;
         pass.database++) {
        if (!rkv_import_has_place(target, pass.database))
            continue;
        struct rkv_client *client;
        uint64_t seen = pass.seen, changes = mirror->changes;
        bool was_connected = rkv_import_is_connected(target, pass.database);
        if ((status = rkv_import_client(target, pass.database, &client)) == RKV_OK)
            status = prune_namespace(mirror, &pass, client);
        /* Otherwise each notice would cost a delete there. */
        if (!was_connected && pass.seen == seen && mirror->changes == changes)
            rkv_import_release(target, pass.database);
    }
    return status == RKV_OK ? rkv_import_flush(target) : status;
}
