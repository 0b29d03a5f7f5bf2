#include "client/tools/kvctl/import/target.h"

#include <inttypes.h>
#include <stdlib.h>

#include "client/connect/url.h"
#include "client/tools/shared/connect.h"
#include "common/base/clock.h"
#include "common/format/namespace.h"
#include "common/format/wire.h"

static int64_t now_ms(void)
{
    return (int64_t)(rkv_now_ns() / RKV_NS_PER_MS);
}

/* ---- The server's stats */

/* What follows "name " on a line of them, up to the end of all. */
static const char *stat_text(const char *stats, const char *name)
{
    size_t length = strlen(name);
    for (const char *line = stats; line; line = strchr(line, '\n')) {
        line += *line == '\n';
        if (strncmp(line, name, length) == 0 && line[length] == ' ')
            return line + length + 1;
    }
    return "";
}

static uint64_t stat_number(const char *stats, const char *name)
{
    return strtoull(stat_text(stats, name), NULL, 10);
}

static bool durability_is(const char *stats, const char *level)
{
    return strncmp(stat_text(stats, "durability"), level, strlen(level)) == 0;
}

static const char *namespace_in_address(const struct rkv_import_target *target)
{
    const char *url = target->ctl->url,
               *mark = strchr(url + rkv_url_bytes_before_namespace(url), '=');
    return mark ? mark + 1 : NULL;
}

static bool may_write_to(const struct rkv_import_target *target, const char *name)
{
    uint64_t database;
    if (target->names_namespace)
        return strcmp(name, namespace_in_address(target)) == 0;
    return strcmp(name, RKV_DEFAULT_NAMESPACE) == 0 ||
           (strncmp(name, "db", 2) == 0 && rkv_parse_count(name + 2, &database) &&
            database < RKV_IMPORT_DATABASES);
}

/* With a disk, a key that leaves memory is not lost, and only the whole server counts those that
 * are. It ends the life of `stats`. */
static enum rkv_status count_evictions(struct rkv_import_target *target, const char *stats,
                                       uint64_t *evictions)
{
    *evictions = stat_number(stats, "disk_evictions");
    if (!durability_is(stats, "none"))
        return RKV_OK;
    const struct rkv_namespace *all;
    size_t count;
    enum rkv_status status =
        rkv_ctl_check(target->ctl, rkv_list_namespaces(target->ctl->client, &all, &count));
    for (size_t i = 0; status == RKV_OK && i < count; i++)
        *evictions += may_write_to(target, all[i].name) ? all[i].evictions : 0;
    return status;
}

enum rkv_status rkv_import_target_open(struct rkv_import_target *target)
{
    struct rkv_ctl *ctl = target->ctl;
    const char *stats;
    enum rkv_status status = rkv_ctl_connect(ctl);
    if (status != RKV_OK ||
        (status = rkv_ctl_check(ctl, rkv_server_stats(ctl->client, &stats))) != RKV_OK)
        return status;
    target->names_namespace = namespace_in_address(target) != NULL;
    target->forgets_in_restart = !durability_is(stats, "sync");
    uint64_t limit = stat_number(stats, "value_bytes_max");
    target->value_bytes_max = limit ? rkv_min(limit, RKV_VALUE_BYTES_MAX) : RKV_VALUE_BYTES_MAX;
    return count_evictions(target, stats, &target->evictions);
}

enum rkv_status rkv_import_target_check(struct rkv_import_target *target, bool *restarted)
{
    struct rkv_ctl *ctl = target->ctl;
    const char *stats;
    enum rkv_status status = rkv_ctl_check(ctl, rkv_server_stats(ctl->client, &stats));
    uint64_t evictions;
    if (status != RKV_OK || (status = count_evictions(target, stats, &evictions)) != RKV_OK)
        return status;
    struct rkv_client_stats own = RKV_CLIENT_STATS_INIT;
    if ((status = rkv_ctl_check(ctl, rkv_get_client_stats(ctl->client, &own))) != RKV_OK)
        return status;
    *restarted = target->forgets_in_restart && own.reconnects != target->reconnects;
    target->reconnects = own.reconnects;
    if (evictions > target->evictions)
        return rkv_fail(&ctl->error, RKV_FULL,
                        "the server is full and has evicted %" PRIu64 " keys, so the copy may be "
                        "incomplete; give it more --memory, or room on a disk",
                        evictions - target->evictions);
    target->evictions = evictions; /* which a restart lowers */
    return RKV_OK;
}

void rkv_import_target_close(struct rkv_import_target *target)
{
    for (uint64_t database = 0; database < RKV_IMPORT_DATABASES; database++)
        rkv_close(target->clients[database]);
    free(target->bytes.data);
    rkv_import_tally_clear(&target->refused);
}

/* ---- Databases */

bool rkv_import_wants(const struct rkv_import_target *target, uint64_t database)
{
    return target->only_database == RKV_IMPORT_ALL_DATABASES || target->only_database == database;
}

bool rkv_import_has_place(const struct rkv_import_target *target, uint64_t database)
{
    if (!rkv_import_wants(target, database))
        return false;
    if (target->names_namespace)
        return database == 0 || database == target->only_database;
    return database < RKV_IMPORT_DATABASES;
}

/* Whether it goes to the namespace of the address itself, and so through kvctl's own client. */
static bool goes_to_address(const struct rkv_import_target *target, uint64_t database)
{
    return target->names_namespace || database == 0;
}

/* The first client has given them already. */
static void ignore_warning(void *context, const char *message)
{
    (void)context, (void)message;
}

enum rkv_status rkv_import_client(struct rkv_import_target *target, uint64_t database,
                                  struct rkv_client **client)
{
    struct rkv_ctl *ctl = target->ctl;
    if (goes_to_address(target, database)) {
        *client = ctl->client;
        return RKV_OK;
    }
    enum rkv_status status = RKV_OK;
    if (!target->clients[database]) {
        char *url;
        if (asprintf(&url, "%s?namespace=db%" PRIu64, ctl->url, database) < 0)
            return rkv_import_no_memory(&ctl->error);
        struct rkv_options options = ctl->connection;
        options.warn = ignore_warning;
        status = rkv_connect_patiently(url, &options, &target->clients[database], &ctl->error);
        free(url);
    }
    *client = target->clients[database];
    return status;
}

bool rkv_import_is_connected(const struct rkv_import_target *target, uint64_t database)
{
    return rkv_import_has_place(target, database) &&
           (goes_to_address(target, database) || target->clients[database]);
}

void rkv_import_release(struct rkv_import_target *target, uint64_t database)
{
    if (goes_to_address(target, database))
        return;
    rkv_close(target->clients[database]);
    target->clients[database] = NULL;
}

/* ---- What it cannot hold */

static const char *key_obstacle(const struct rkv_import_target *target, uint64_t database,
                                struct rkv_bytes key)
{
    if (!rkv_import_has_place(target, database))
        return target->names_namespace
                   ? "a key outside database 0, though the address names one namespace; see --db"
                   : "a key of a database above 15, which needs --db and a namespace";
    const char *name = target->names_namespace ? namespace_in_address(target) : NULL;
    bool in_default = name ? strcmp(name, RKV_DEFAULT_NAMESPACE) == 0 : database == 0;
    if (!key.size)
        return "an empty key";
    if (key.size > RKV_KEY_BYTES_MAX)
        return "a key of over 4,096 bytes";
    if (!in_default && key.size > RKV_NAMESPACE_KEY_BYTES_MAX)
        return "a key of over 4,084 bytes, outside the default namespace";
    if (in_default && rkv_key_is_marked(key))
        return "a key that begins with the bytes that mark namespaces";
    return NULL;
}

bool rkv_import_admits(struct rkv_import_target *target, uint64_t database, struct rkv_bytes key,
                       struct rkv_rdb_value value)
{
    if (value.bytes.size > target->value_bytes_max)
        value.kind = RKV_RDB_IS_TOO_LONG;
    const char *obstacle = value.kind == RKV_RDB_IS_STRING || value.kind == RKV_RDB_IS_HASH
                               ? key_obstacle(target, database, key)
                               : rkv_rdb_kind_text(value.kind);
    if (obstacle)
        rkv_import_tally_add(&target->refused, database, key, obstacle);
    return !obstacle;
}

bool rkv_import_must_stop(const struct rkv_import_target *target)
{
    return target->refused.count && !target->skips;
}

/* ---- Batches */

/* Only now do the bytes stay where they are, and is it known how much of each TTL is left. */
static void finish_ops(struct rkv_import_target *target, size_t count)
{
    const uint8_t *next = target->bytes.data;
    int64_t sent_ms = now_ms();
    for (size_t i = 0; i < count; i++) {
        struct rkv_op *op = &target->ops[i];
        op->key.data = next;
        op->value.data = op->value.size ? next + op->key.size : NULL;
        next += op->key.size + op->value.size;
        int64_t deadline_ms = target->deadlines_ms[i];
        if (deadline_ms <= sent_ms)
            *op = (struct rkv_op){.size = sizeof *op, .kind = RKV_OP_DELETE, .key = op->key};
        else if (deadline_ms != RKV_IMPORT_NO_TTL)
            op->ttl_ms = (uint64_t)(deadline_ms - sent_ms);
    }
}

enum rkv_status rkv_import_flush(struct rkv_import_target *target)
{
    size_t count = target->count;
    if (!count)
        return RKV_OK;
    finish_ops(target, count);
    target->count = target->bytes.size = 0;
    struct rkv_client *client;
    enum rkv_status status = rkv_import_client(target, target->database, &client);
    if (status != RKV_OK)
        return status;
    target->has_written = true;
    status = rkv_ctl_check(target->ctl, rkv_run(client, target->ops, count));
    for (size_t i = 0; i < count; i++) {
        const struct rkv_op *op = &target->ops[i];
        if (op->kind == RKV_OP_PUT)
            target->stored += op->result.status == RKV_OK;
        else if (target->deadlines_ms[i] != RKV_IMPORT_NO_TTL)
            target->expired++;
        else
            target->deleted += op->result.status == RKV_OK;
    }
    return status == RKV_OK ? RKV_OK
                            : rkv_fail_within(&target->ctl->error, status, "write to the server");
}

static enum rkv_status gather(struct rkv_import_target *target, uint64_t database, struct rkv_op op,
                              int64_t deadline_ms)
{
    if (database != target->database || target->count == RKV_IMPORT_BATCH_KEYS ||
        target->bytes.size >= RKV_IMPORT_BATCH_BYTES) {
        enum rkv_status status = rkv_import_flush(target);
        if (status != RKV_OK)
            return status;
    }
    uint8_t *end = rkv_import_buffer_extend(&target->bytes, op.key.size + op.value.size);
    if (!end)
        return rkv_import_no_memory(&target->ctl->error);
    rkv_copy(end, op.key);
    rkv_copy(end + op.key.size, op.value);
    target->database = database;
    target->deadlines_ms[target->count] = deadline_ms;
    target->ops[target->count++] = op;
    return RKV_OK;
}

enum rkv_status rkv_import_put(struct rkv_import_target *target, uint64_t database,
                               struct rkv_bytes key, struct rkv_rdb_value value, int64_t ttl_ms)
{
    struct rkv_op op = {.size = sizeof op, .kind = RKV_OP_PUT, .key = key, .value = value.bytes};
    op.flags = value.kind == RKV_RDB_IS_HASH ? RKV_HASH : 0;
    int64_t deadline_ms = ttl_ms == RKV_IMPORT_NO_TTL
                              ? RKV_IMPORT_NO_TTL
                              : now_ms() + (int64_t)rkv_min((uint64_t)ttl_ms, RKV_TTL_MS_MAX);
    bool storable = value.kind == RKV_RDB_IS_STRING || value.kind == RKV_RDB_IS_HASH;
    if (ttl_ms > 0 || (storable && !key_obstacle(target, database, key)))
        return gather(target, database, op, deadline_ms);
    target->expired++;
    return RKV_OK;
}

enum rkv_status rkv_import_delete(struct rkv_import_target *target, uint64_t database,
                                  struct rkv_bytes key)
{
    if (key_obstacle(target, database, key))
        return RKV_OK;
    struct rkv_op op = {.size = sizeof op, .kind = RKV_OP_DELETE, .key = key};
    return gather(target, database, op, RKV_IMPORT_NO_TTL);
}
