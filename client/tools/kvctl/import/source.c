#include "client/tools/kvctl/import/source.h"

#include <stdlib.h>

/* ---- INFO */

/* What follows `start` on the first line that begins so, up to the end of all. Else "". */
static const char *info_field(const char *info, const char *start)
{
    for (const char *at = info; (at = strstr(at, start)); at++)
        if (at == info || at[-1] == '\n')
            return at + strlen(start);
    return "";
}

static bool info_says(const char *info, const char *start, const char *value)
{
    return strncmp(info_field(info, start), value, strlen(value)) == 0;
}

/* The number after `name` on this line, or 0. */
static uint64_t number_after(const char *line, const char *name)
{
    const char *at = memmem(line, strcspn(line, "\n"), name, strlen(name));
    return at ? strtoull(at + strlen(name), NULL, 10) : 0;
}

/* From lines such as "db3:keys=10,expires=0". */
static bool read_databases(struct rkv_redis_server *server, const char *info)
{
    struct rkv_import_buffer list = {0};
    for (const char *line = info; (line = strstr(line, "\ndb")); line++) {
        char *end;
        struct rkv_redis_database found = {.number = strtoull(line + 3, &end, 10)};
        if (*end != ':' || !(found.keys = number_after(end, ":keys=")))
            continue;
        /* Redis's name for their count, and Valkey's. */
        found.has_field_ttls =
            number_after(end, ",subexpiry=") || number_after(end, ",keys_with_volatile_items=");
        if (!rkv_import_buffer_add(&list, (struct rkv_bytes){&found, sizeof found})) {
            free(list.data);
            return false;
        }
    }
    free(server->databases);
    server->databases = (struct rkv_redis_database *)list.data;
    server->database_count = list.size / sizeof *server->databases;
    return true;
}

/* A server's run_id is new at each start. A replica also takes over its primary's losses, and shows
 * that by the id of the stream that it follows. */
static enum rkv_status read_history(struct rkv_redis_server *server, const char *info)
{
    server->is_replica = info_says(info, "role:", "slave") || info_says(info, "role:", "replica");
    server->replica_offset = strtoull(info_field(info, "slave_repl_offset:"), NULL, 10);
    const char *run = info_field(info, "run_id:");
    const char *stream = server->is_replica ? info_field(info, "master_replid:") : "";
    char history[sizeof server->history];
    (void)rkv_format(history, sizeof history, "%.*s/%.*s", (int)strcspn(run, "\r\n"), run,
                     (int)strcspn(stream, "\r\n"), stream);
    if (*server->history && strcmp(history, server->history) != 0)
        return rkv_fail(server->link.error, RKV_UNAVAILABLE,
                        "%s has changed its role or its primary", server->link.name);
    memcpy(server->history, history, strlen(history) + 1);
    return RKV_OK;
}

static enum rkv_status read_info(struct rkv_redis_server *server)
{
    struct rkv_redis_link *link = &server->link;
    const redisReply *reply;
    rkv_redis_send(link, "INFO");
    rkv_redis_send(link, "INFO commandstats");
    enum rkv_status status = rkv_redis_expect(link, "INFO", REDIS_REPLY_STRING, &reply);
    if (status != RKV_OK)
        return status;
    const char *info = reply->str;
    if (info_says(info, "loading:", "1"))
        return rkv_fail(link->error, RKV_UNAVAILABLE, "%s is still loading its data", link->name);
    if (info_says(info, "master_link_status:", "down"))
        return rkv_fail(link->error, RKV_UNAVAILABLE,
                        "%s is a replica that has lost its primary, so its keys may be old",
                        link->name);
    if (!strstr(info, "# Keyspace"))
        return rkv_fail(link->error, RKV_UNSUPPORTED,
                        "%s does not list its databases in INFO; if it is a Sentinel or a proxy, "
                        "give the address of the server that has the keys",
                        link->name);
    if ((status = read_history(server, info)) != RKV_OK)
        return status;
    if (!read_databases(server, info))
        return rkv_import_no_memory(link->error);

    if ((status = rkv_redis_next(link, true, &reply)) == RKV_OK &&
        reply->type == REDIS_REPLY_STRING)
        server->swaps = number_after(info_field(reply->str, "cmdstat_swapdb:"), "calls=");
    return status;
}

const struct rkv_redis_database *rkv_redis_database(const struct rkv_redis_server *server,
                                                    uint64_t number)
{
    for (size_t i = 0; i < server->database_count; i++)
        if (server->databases[i].number == number)
            return &server->databases[i];
    return NULL;
}

bool rkv_redis_next_database(const struct rkv_redis_server *server, uint64_t *number)
{
    uint64_t least = UINT64_MAX;
    for (size_t i = 0; i < server->database_count; i++)
        if (server->databases[i].number >= *number)
            least = rkv_min(least, server->databases[i].number);
    *number = least;
    return least != UINT64_MAX;
}

enum rkv_status rkv_redis_select(struct rkv_redis_server *server, uint64_t database)
{
    if (server->selected == database)
        return RKV_OK;
    rkv_redis_send_with(&server->link, "SELECT", rkv_text_bytes(rkv_number_text(database).text));
    enum rkv_status status = rkv_redis_expect(&server->link, "SELECT", REDIS_REPLY_STATUS, NULL);
    if (status == RKV_OK)
        server->selected = database;
    return status;
}

/* ---- Slots */

struct rkv_redis_server *rkv_redis_owner(struct rkv_redis_source *source, struct rkv_bytes key)
{
    return &source->servers[source->is_cluster ? source->owners[rkv_slot_of(key)] - 1 : 0];
}

/* Whether a server's own line of CLUSTER NODES lists just the slots that it had at the start. They
 * follow its state, as "5" or "0-5460"; one that is on its way is in brackets. */
static bool has_same_slots(const struct rkv_redis_source *source, unsigned owner, const char *line)
{
    const char *end = line + strcspn(line, "\r\n"), *at = strstr(line, "connected");
    if (!at || at > end)
        return false;
    unsigned listed = 0, owned = 0;
    for (at += strlen("connected"); at < end;) {
        char *next;
        unsigned long first = strtoul(at, &next, 10), last = first;
        if (next == at || next > end)
            return false;
        if (*next == '-')
            last = strtoul(next + 1, &next, 10);
        for (; first <= last; first++, listed++)
            if (first >= RKV_SLOTS || source->owners[first] != owner)
                return false;
        at = next + strspn(next, " ");
    }
    for (unsigned slot = 0; slot < RKV_SLOTS; slot++)
        owned += source->owners[slot] == owner;
    return listed == owned;
}

enum rkv_status rkv_redis_refresh(struct rkv_redis_source *source, struct rkv_redis_server *server)
{
    enum rkv_status status = read_info(server);
    if (status != RKV_OK || !source->is_cluster)
        return status;
    const redisReply *reply;
    rkv_redis_send(&server->link, "CLUSTER NODES");
    status = rkv_redis_expect(&server->link, "CLUSTER NODES", REDIS_REPLY_STRING, &reply);
    if (status != RKV_OK)
        return status;
    const char *own = strstr(reply->str, " myself,");
    if (!own)
        return rkv_redis_fail_shape(&server->link, "CLUSTER NODES");
    if (!has_same_slots(source, (unsigned)(server - source->servers) + 1, own))
        return rkv_fail(server->link.error, RKV_UNAVAILABLE,
                        "the cluster is moving slots of %s, or has just done so",
                        server->link.name);
    return RKV_OK;
}

/* Its index plus one, or 0 if there are too many. */
static uint16_t find_or_add(struct rkv_redis_source *source,
                            const struct rkv_redis_endpoint *wanted)
{
    for (size_t i = 0; i < source->count; i++)
        if (source->servers[i].endpoint.port == wanted->port &&
            strcmp(source->servers[i].endpoint.host, wanted->host) == 0)
            return (uint16_t)(i + 1);
    if (source->count == RKV_REDIS_SERVERS_MAX)
        return 0;
    source->servers[source->count++].endpoint = *wanted;
    return (uint16_t)source->count;
}

static bool is_integer_below(const redisReply *reply, long long limit)
{
    return reply->type == REDIS_REPLY_INTEGER && reply->integer >= 0 && reply->integer < limit;
}

/* One of CLUSTER SLOTS: the first slot, the last, and the primary's host and port. */
static bool read_range(struct rkv_redis_source *source, const redisReply *range,
                       const struct rkv_redis_endpoint *seed)
{
    if (range->elements < 3 || !is_integer_below(range->element[0], RKV_SLOTS) ||
        !is_integer_below(range->element[1], RKV_SLOTS) || range->element[2]->elements < 2)
        return false;
    const redisReply *host = range->element[2]->element[0], *port = range->element[2]->element[1];
    if (!is_integer_below(port, UINT16_MAX + 1) || host->len >= sizeof seed->host)
        return false;
    struct rkv_redis_endpoint primary = {.port = (uint16_t)port->integer};
    /* A server that does not know its own address leaves it out. */
    (void)rkv_format(primary.host, sizeof primary.host, "%s", host->len ? host->str : seed->host);
    uint16_t owner = find_or_add(source, &primary);
    for (long long slot = range->element[0]->integer; slot <= range->element[1]->integer; slot++)
        source->owners[slot] = owner;
    return owner;
}

static enum rkv_status find_primaries(struct rkv_redis_source *source, struct rkv_redis_link *link,
                                      const struct rkv_redis_endpoint *seed)
{
    const redisReply *reply;
    rkv_redis_send(link, "CLUSTER SLOTS");
    enum rkv_status status = rkv_redis_expect(link, "CLUSTER SLOTS", REDIS_REPLY_ARRAY, &reply);
    if (status != RKV_OK)
        return status;
    for (size_t i = 0; i < reply->elements; i++)
        if (!read_range(source, reply->element[i], seed))
            return rkv_redis_fail_shape(link, "CLUSTER SLOTS");
    for (unsigned slot = 0; slot < RKV_SLOTS; slot++)
        if (!source->owners[slot])
            return rkv_fail(link->error, RKV_UNAVAILABLE,
                            "the cluster of %s has no server for slot %u", link->name, slot);
    return RKV_OK;
}

/* ---- Its life */

static enum rkv_status find_servers(struct rkv_redis_source *source, struct rkv_redis_link *link,
                                    const struct rkv_redis_address *address)
{
    const redisReply *reply;
    rkv_redis_send(link, "INFO");
    enum rkv_status status = rkv_redis_expect(link, "INFO", REDIS_REPLY_STRING, &reply);
    if (status == RKV_UNAVAILABLE && !address->tls && !link->reply) {
        struct rkv_error cause = *link->error;
        return rkv_fail(link->error, status, "%.400s; if it speaks TLS, write rediss://",
                        cause.text);
    }
    if (status != RKV_OK)
        return status;
    if (*info_field(reply->str, "rdmakv_version:"))
        return rkv_fail(link->error, RKV_UNSUPPORTED,
                        "%s is rdmakv, and no Redis; between two of those, use `kvctl dump` and "
                        "`kvctl load`",
                        link->name);
    source->is_cluster = info_says(reply->str, "cluster_enabled:", "1");
    if (source->is_cluster)
        return find_primaries(source, link, &address->endpoint);
    source->servers[source->count++].endpoint = address->endpoint;
    return RKV_OK;
}

enum rkv_status rkv_redis_source_open(struct rkv_redis_source *source,
                                      const struct rkv_redis_address *address,
                                      struct rkv_error *error)
{
    *source = (struct rkv_redis_source){.servers =
                                            calloc(RKV_REDIS_SERVERS_MAX, sizeof *source->servers)};
    if (!source->servers)
        return rkv_import_no_memory(error);
    struct rkv_redis_link seed;
    enum rkv_status status = rkv_redis_open(&seed, address, &address->endpoint, error);
    if (status == RKV_OK)
        status = find_servers(source, &seed, address);
    rkv_redis_close(&seed);
    for (size_t i = 0; status == RKV_OK && i < source->count; i++)
        status =
            rkv_redis_open(&source->servers[i].link, address, &source->servers[i].endpoint, error);
    return status;
}

void rkv_redis_source_close(struct rkv_redis_source *source)
{
    for (size_t i = 0; i < source->count; i++) {
        rkv_redis_close(&source->servers[i].link);
        rkv_redis_close(&source->servers[i].notices);
        rkv_import_keys_clear(&source->servers[i].changed);
        free(source->servers[i].databases);
    }
    free(source->servers);
    source->servers = NULL;
    source->count = 0;
}
