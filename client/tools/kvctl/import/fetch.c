#include "client/tools/kvctl/import/fetch.h"

#include <stdlib.h>

#include "common/base/clock.h"

#define GUESSED_BYTES (32 * RKV_KIB) /* for a key whose size the server does not tell */
#define TRIES_MAX 16                 /* for a key that keeps changing its type */
#define PTTL_NONE (-1)

/* ---- What the keys are */

static enum rkv_rdb_kind kind_named(const char *type)
{
    static const char *const names[] = {
        [RKV_RDB_IS_STRING] = "string",   [RKV_RDB_IS_HASH] = "hash",
        [RKV_RDB_IS_LIST] = "list",       [RKV_RDB_IS_SET] = "set",
        [RKV_RDB_IS_SORTED_SET] = "zset", [RKV_RDB_IS_STREAM] = "stream"};
    for (size_t kind = 0; kind < RKV_COUNT(names); kind++)
        if (strcmp(type, names[kind]) == 0)
            return (enum rkv_rdb_kind)kind;
    return RKV_RDB_IS_OTHER;
}

static enum rkv_status read_size(struct rkv_redis_server *server, struct rkv_import_item *item)
{
    const redisReply *reply;
    enum rkv_status status = rkv_redis_next(&server->link, true, &reply);
    if (status != RKV_OK)
        return status;
    if (reply->type == REDIS_REPLY_INTEGER && reply->integer > 0)
        item->bytes = (uint64_t)reply->integer;
    server->hides_sizes |= reply->type == REDIS_REPLY_ERROR;
    return RKV_OK;
}

static void assume_absent(struct rkv_import_fetch *fetch)
{
    for (size_t i = 0; i < fetch->count; i++)
        fetch->items[i] = (struct rkv_import_item){fetch->items[i].key, .bytes = GUESSED_BYTES};
}

/* Where the items from `first` on come to a few MiB. A server holds replies in memory until they
 * are read, so no more than that is asked for at a time. */
static size_t group_end(const struct rkv_import_fetch *fetch, size_t first)
{
    size_t end = first;
    for (uint64_t bytes = 0; end < fetch->count && bytes < RKV_IMPORT_BATCH_BYTES; end++)
        bytes += fetch->items[end].bytes;
    return end;
}

static enum rkv_status find_types(struct rkv_import_fetch *fetch, bool with_sizes)
{
    struct rkv_redis_link *link = &fetch->server->link;
    with_sizes &= !fetch->server->hides_sizes;
    enum rkv_status status = rkv_redis_select(fetch->server, fetch->database);
    for (size_t i = 0; status == RKV_OK && i < fetch->count; i++) {
        rkv_redis_send_with(link, "TYPE", fetch->items[i].key);
        if (with_sizes)
            rkv_redis_send_with(link, "MEMORY USAGE", fetch->items[i].key);
    }
    for (size_t i = 0; status == RKV_OK && i < fetch->count; i++) {
        const redisReply *type;
        if ((status = rkv_redis_expect(link, "TYPE", REDIS_REPLY_STATUS, &type)) != RKV_OK)
            break;
        fetch->items[i].exists = strcmp(type->str, "none") != 0;
        fetch->items[i].kind = kind_named(type->str);
        if (with_sizes)
            status = read_size(fetch->server, &fetch->items[i]);
    }
    return status;
}

/* Asks for the TTLs of the fields whose names have come. */
static enum rkv_status ask_field_ttls(struct rkv_redis_link *link, struct rkv_bytes key,
                                      bool *asked)
{
    const redisReply *names;
    enum rkv_status status = rkv_redis_next(link, true, &names);
    if (status != RKV_OK || rkv_redis_error_is(names, "WRONGTYPE"))
        return status;
    if ((status = rkv_redis_judge(link, "HKEYS", names, REDIS_REPLY_ARRAY)) != RKV_OK)
        return status;
    if (!(*asked = names->elements > 0))
        return RKV_OK;
    rkv_redis_begin(link, "HPTTL", 4 + names->elements);
    rkv_redis_word(link, key);
    rkv_redis_word(link, rkv_text_bytes("FIELDS"));
    rkv_redis_word(link, rkv_text_bytes(rkv_number_text(names->elements).text));
    for (size_t i = 0; i < names->elements; i++)
        rkv_redis_word(link, rkv_redis_bytes(names->element[i]));
    return RKV_OK;
}

static enum rkv_status read_field_ttls(struct rkv_redis_link *link, struct rkv_import_item *item)
{
    const redisReply *ttls;
    enum rkv_status status = rkv_redis_next(link, true, &ttls);
    if (status != RKV_OK || rkv_redis_error_is(ttls, "WRONGTYPE"))
        return status;
    for (size_t i = 0; i < ttls->elements; i++)
        if (ttls->element[i]->integer >= 0)
            item->kind = RKV_RDB_HAS_FIELD_TTLS;
    return rkv_redis_judge(link, "HPTTL", ttls, REDIS_REPLY_ARRAY);
}

static enum rkv_status find_field_ttls(struct rkv_import_fetch *fetch, size_t first, size_t end)
{
    struct rkv_redis_link *link = &fetch->server->link;
    bool asked[RKV_IMPORT_BATCH_KEYS] = {false};
    enum rkv_status status = RKV_OK;
    for (size_t i = first; i < end; i++)
        if (fetch->items[i].kind == RKV_RDB_IS_HASH)
            rkv_redis_send_with(link, "HKEYS", fetch->items[i].key);
    for (size_t i = first; status == RKV_OK && i < end; i++)
        if (fetch->items[i].kind == RKV_RDB_IS_HASH)
            status = ask_field_ttls(link, fetch->items[i].key, &asked[i]);
    for (size_t i = first; status == RKV_OK && i < end; i++)
        if (asked[i])
            status = read_field_ttls(link, &fetch->items[i]);
    return status;
}

static enum rkv_status find_kinds(struct rkv_import_fetch *fetch, bool with_sizes)
{
    const struct rkv_redis_database *database = rkv_redis_database(fetch->server, fetch->database);
    assume_absent(fetch);
    if (!database)
        return RKV_OK;
    enum rkv_status status = find_types(fetch, with_sizes || database->has_field_ttls);
    for (size_t i = 0, end; database->has_field_ttls && status == RKV_OK && i < fetch->count;
         i = end)
        status = find_field_ttls(fetch, i, end = group_end(fetch, i));
    return status;
}

/* This one leads to deletes of any keys, so it asks even if INFO lists no such database. */
enum rkv_status rkv_import_look(struct rkv_import_fetch *fetch)
{
    assume_absent(fetch);
    if (!fetch->count)
        return RKV_OK;
    enum rkv_status status = rkv_redis_select(fetch->server, fetch->database);
    if (status == RKV_UNSUPPORTED && !rkv_redis_database(fetch->server, fetch->database))
        return RKV_OK;
    return status == RKV_OK ? find_types(fetch, false) : status;
}

static bool is_admitted(struct rkv_import_fetch *fetch, const struct rkv_import_item *item)
{
    return item->exists && rkv_import_admits(fetch->target, fetch->database, item->key,
                                             (struct rkv_rdb_value){.kind = item->kind});
}

enum rkv_status rkv_import_survey(struct rkv_import_fetch *fetch)
{
    enum rkv_status status = find_kinds(fetch, false);
    for (size_t i = 0; status == RKV_OK && i < fetch->count; i++)
        (void)is_admitted(fetch, &fetch->items[i]);
    return status;
}

/* ---- Their values */

/* For a key that the source lacks, or whose value cannot come. */
static enum rkv_status leave_out(struct rkv_import_fetch *fetch, struct rkv_bytes key)
{
    return fetch->target->mirrors ? rkv_import_delete(fetch->target, fetch->database, key) : RKV_OK;
}

static enum rkv_status pack_hash(struct rkv_import_fetch *fetch, const redisReply *pairs,
                                 struct rkv_rdb_value *value)
{
    struct rkv_redis_link *link = &fetch->server->link;
    enum rkv_status status = rkv_redis_judge(link, "HGETALL", pairs, REDIS_REPLY_ARRAY);
    if (status != RKV_OK)
        return status;
    if (!rkv_redis_is_strings(pairs) || pairs->elements % 2)
        return rkv_redis_fail_shape(link, "HGETALL");
    size_t count = pairs->elements / 2;
    fetch->fields.size = 0;
    struct rkv_field *fields = rkv_import_buffer_extend(&fetch->fields, count * sizeof *fields);
    if (!fields)
        return rkv_import_no_memory(link->error);
    for (size_t i = 0; i < count; i++)
        fields[i] = (struct rkv_field){rkv_redis_bytes(pairs->element[2 * i]),
                                       rkv_redis_bytes(pairs->element[2 * i + 1])};
    return rkv_rdb_pack(fields, count, &fetch->packed, value, link->error);
}

/* Sets *again if the key has another type by now. */
static enum rkv_status store(struct rkv_import_fetch *fetch, const struct rkv_import_item *item,
                             const redisReply *content, const redisReply *ttl, bool *again)
{
    struct rkv_redis_link *link = &fetch->server->link;
    enum rkv_status status = rkv_redis_judge(link, "PTTL", ttl, REDIS_REPLY_INTEGER);
    if (status != RKV_OK)
        return status;
    if (ttl->integer < PTTL_NONE)
        return leave_out(fetch, item->key);
    *again = content->type == REDIS_REPLY_NIL || rkv_redis_error_is(content, "WRONGTYPE") ||
             (content->type == REDIS_REPLY_ARRAY && !content->elements);
    if (*again)
        return RKV_OK;

    struct rkv_rdb_value value = {item->kind, rkv_redis_bytes(content)};
    status = item->kind == RKV_RDB_IS_HASH
                 ? pack_hash(fetch, content, &value)
                 : rkv_redis_judge(link, "MGET", content, REDIS_REPLY_STRING);
    if (status != RKV_OK)
        return status;
    if (!rkv_import_admits(fetch->target, fetch->database, item->key, value))
        return leave_out(fetch, item->key);
    int64_t age_ms = (int64_t)((rkv_now_ns() - fetch->asked_ns) / RKV_NS_PER_MS);
    int64_t left_ms = ttl->integer > age_ms ? ttl->integer - age_ms : 0;
    return rkv_import_put(fetch->target, fetch->database, item->key, value,
                          ttl->integer == PTTL_NONE ? RKV_IMPORT_NO_TTL : left_ms);
}

/* A transaction reads a value together with its TTL. In a cluster it must keep to one slot. */
static size_t transaction_end(const struct rkv_import_fetch *fetch, size_t first, size_t end)
{
    if (!fetch->in_cluster)
        return end;
    size_t next = first + 1;
    for (unsigned slot = rkv_slot_of(fetch->items[first].key);
         next < end && rkv_slot_of(fetch->items[next].key) == slot;)
        next++;
    return next;
}

static size_t count_strings(const struct rkv_import_fetch *fetch, size_t first, size_t end)
{
    size_t count = 0;
    for (size_t i = first; i < end; i++)
        count += fetch->items[i].kind == RKV_RDB_IS_STRING;
    return count;
}

/* One MGET for all its strings, and then for each key a PTTL, and an HGETALL if it is a hash. */
static void send_transaction(struct rkv_import_fetch *fetch, size_t first, size_t end)
{
    struct rkv_redis_link *link = &fetch->server->link;
    size_t strings = count_strings(fetch, first, end);
    rkv_redis_send(link, "MULTI");
    if (strings)
        rkv_redis_begin(link, "MGET", 1 + strings);
    for (size_t i = first; i < end; i++)
        if (fetch->items[i].kind == RKV_RDB_IS_STRING)
            rkv_redis_word(link, fetch->items[i].key);
    for (size_t i = first; i < end; i++) {
        rkv_redis_send_with(link, "PTTL", fetch->items[i].key);
        if (fetch->items[i].kind == RKV_RDB_IS_HASH)
            rkv_redis_send_with(link, "HGETALL", fetch->items[i].key);
    }
    rkv_redis_send(link, "EXEC");
}

static enum rkv_status await_results(struct rkv_redis_link *link, size_t keys, size_t strings,
                                     const redisReply **results)
{
    size_t commands = (strings > 0) + 2 * keys - strings;
    enum rkv_status status = rkv_redis_expect(link, "MULTI", REDIS_REPLY_STATUS, NULL);
    for (size_t i = 0; status == RKV_OK && i < commands; i++)
        status = rkv_redis_expect(link, "a read", REDIS_REPLY_STATUS, NULL);
    if (status != RKV_OK ||
        (status = rkv_redis_expect(link, "EXEC", REDIS_REPLY_ARRAY, results)) != RKV_OK)
        return status;
    if ((*results)->elements != commands ||
        (strings && (*results)->element[0]->elements != strings))
        return rkv_redis_fail_shape(link, "EXEC");
    return RKV_OK;
}

/* Items that must be tried again are moved to the front, and counted in *kept. */
static enum rkv_status read_transaction(struct rkv_import_fetch *fetch, size_t first, size_t end,
                                        size_t *kept)
{
    size_t strings = count_strings(fetch, first, end), next_string = 0, next = strings > 0;
    const redisReply *results = NULL;
    enum rkv_status status = await_results(&fetch->server->link, end - first, strings, &results);
    for (size_t i = first; status == RKV_OK && i < end; i++) {
        const redisReply *ttl = results->element[next++];
        const redisReply *content = fetch->items[i].kind == RKV_RDB_IS_HASH
                                        ? results->element[next++]
                                        : results->element[0]->element[next_string++];
        bool again = false;
        status = store(fetch, &fetch->items[i], content, ttl, &again);
        if (again)
            fetch->items[(*kept)++] = fetch->items[i];
    }
    return status;
}

static enum rkv_status copy_values(struct rkv_import_fetch *fetch)
{
    enum rkv_status status = RKV_OK;
    size_t kept = 0;
    for (size_t first = 0, end; status == RKV_OK && first < fetch->count; first = end) {
        end = group_end(fetch, first);
        for (size_t i = first, next; i < end; i = next)
            send_transaction(fetch, i, next = transaction_end(fetch, i, end));
        fetch->asked_ns = rkv_now_ns();
        /* The target takes the values before these while the source is at work. */
        if ((status = rkv_redis_push(&fetch->server->link)) == RKV_OK)
            status = rkv_import_flush(fetch->target);
        for (size_t i = first, next; status == RKV_OK && i < end; i = next)
            status = read_transaction(fetch, i, next = transaction_end(fetch, i, end), &kept);
    }
    fetch->count = kept;
    return status;
}

static enum rkv_status keep_admitted(struct rkv_import_fetch *fetch)
{
    enum rkv_status status = RKV_OK;
    size_t kept = 0;
    for (size_t i = 0; status == RKV_OK && i < fetch->count; i++)
        if (is_admitted(fetch, &fetch->items[i]))
            fetch->items[kept++] = fetch->items[i];
        else
            status = leave_out(fetch, fetch->items[i].key);
    fetch->count = kept;
    return status;
}

enum rkv_status rkv_import_copy(struct rkv_import_fetch *fetch)
{
    enum rkv_status status = RKV_OK;
    for (unsigned tries = 0; status == RKV_OK && fetch->count; tries++) {
        if (tries == TRIES_MAX)
            return rkv_fail(fetch->server->link.error, RKV_UNAVAILABLE,
                            "a key of %s keeps changing its type", fetch->server->link.name);
        status = find_kinds(fetch, true);
        if (status == RKV_OK)
            status = keep_admitted(fetch);
        if (status == RKV_OK)
            status = copy_values(fetch);
    }
    return status;
}

void rkv_import_fetch_free(struct rkv_import_fetch *fetch)
{
    free(fetch->fields.data);
    free(fetch->packed.data);
}
