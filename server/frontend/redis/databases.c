#include "server/frontend/redis/databases.h"

static struct rkv_engine *engine_of(const struct rkv_resp_client *client)
{
    return client->base.context->engine;
}

bool rkv_command_find_database(struct rkv_command *command, unsigned database, uint32_t *id)
{
    *id = rkv_namespaces_database_id(engine_of(command->client), database);
    if (*id != RKV_SWAPPING_ID)
        return true;
    rkv_reply_error(command->out,
                    "TRYAGAIN a swap of the namespace db%u has not reached every shard; if it was "
                    "interrupted, run that `kvctl namespace swap` again",
                    database);
    return false;
}

/* ---- Keys as they are stored */

static size_t room_for(uint32_t id, struct rkv_bytes key)
{
    return id && key.size <= RKV_KEY_BYTES_MAX ? RKV_NAMESPACE_PREFIX_BYTES + key.size : 0;
}

/* `at` has room_for() it. A word that can be no key becomes one that rkv_key_fits() refuses. */
static struct rkv_bytes store(uint32_t id, struct rkv_bytes key, uint8_t *at)
{
    size_t bytes = room_for(id, key);
    if (!bytes)
        return !id && rkv_key_is_marked(key) ? rkv_catalog_key() : key;
    rkv_copy(at, rkv_catalog_key());
    memcpy(at + RKV_NAMESPACE_MARK_BYTES, &id, sizeof id);
    rkv_copy(at + RKV_NAMESPACE_PREFIX_BYTES, key);
    return (struct rkv_bytes){at, bytes};
}

struct rkv_bytes rkv_client_stored_key(const struct rkv_resp_client *client, struct rkv_bytes key,
                                       struct rkv_stored_key *space)
{
    uint32_t id = rkv_namespaces_database_id(engine_of(client), client->database);
    struct rkv_bytes stored = store(id, key, space->bytes);
    return id != RKV_SWAPPING_ID && rkv_key_fits(stored) ? stored : (struct rkv_bytes){0};
}

bool rkv_command_store_across(struct rkv_command *command, struct rkv_stored_words *stored,
                              size_t index, unsigned other)
{
    uint32_t own_id, other_id = 0;
    if (!rkv_command_find_database(command, command->database, &own_id) ||
        (index && !rkv_command_find_database(command, other, &other_id)))
        return false;
    const struct rkv_bytes *sent = command->words;
    size_t array_bytes = command->count * sizeof *sent, bytes = array_bytes;
    RKV_KEYS_EACH (i, command)
        bytes += room_for(i == index ? other_id : own_id, sent[i]);
    struct rkv_bytes *words = stored->space;
    if (bytes > sizeof stored->space && !(words = stored->heap = malloc(bytes))) {
        rkv_reply_error(command->out, "ERR the server is out of memory");
        return false;
    }
    memcpy(words, sent, array_bytes);
    uint8_t *at = (uint8_t *)words + array_bytes;
    RKV_KEYS_EACH (i, command) {
        uint32_t id = i == index ? other_id : own_id;
        words[i] = store(id, sent[i], at);
        at += room_for(id, sent[i]);
    }
    command->words = words;
    command->hash = 0;
    return true;
}

/* ---- Transactions. Their commands are queued as they were sent, since a swap may yet come. */

static struct rkv_command command_for(const struct rkv_command *exec,
                                      const struct rkv_queued *queued, unsigned database)
{
    return (struct rkv_command){.client = exec->client,
                                .spec = queued->spec,
                                .words = queued->words,
                                .count = queued->count,
                                .out = exec->out,
                                .database = database};
}

/* The database of the commands after this one. */
static unsigned database_after(const struct rkv_queued *queued, unsigned database)
{
    if (!queued->spec->first_key && strcmp(queued->spec->name, "select") == 0)
        rkv_parse_database(queued->words[1], &database);
    return database;
}

static bool is_queue_stored_as_sent(const struct rkv_command *exec)
{
    for (const struct rkv_queued *queued = exec->client->multi.first; queued;
         queued = queued->next) {
        struct rkv_command command = command_for(exec, queued, exec->database);
        if (database_after(queued, exec->database) != exec->database ||
            !rkv_command_is_stored_as_sent(&command))
            return false;
    }
    return true;
}

static bool queue_stored(struct rkv_command_queue *queue, struct rkv_command command)
{
    struct rkv_stored_words stored;
    bool queued = rkv_command_store_keys(&command, &stored);
    if (queued && !(queued = rkv_queue_add(queue, &command)))
        rkv_reply_error(command.out, "ERR the server is out of memory");
    rkv_stored_words_free(&stored);
    return queued;
}

bool rkv_multi_store_keys(struct rkv_command *exec)
{
    if (is_queue_stored_as_sent(exec))
        return true;
    struct rkv_command_queue *queue = &exec->client->multi, sent = *queue;
    *queue =
        (struct rkv_command_queue){.watched = sent.watched, .watched_epoch = sent.watched_epoch};
    sent.watched = (struct rkv_watched_keys){0};
    bool whole = true;
    unsigned database = exec->database;
    for (const struct rkv_queued *queued = sent.first; whole && queued; queued = queued->next) {
        whole = queue_stored(queue, command_for(exec, queued, database));
        database = database_after(queued, database);
    }
    rkv_queue_clear(&sent, engine_of(exec->client));
    return whole;
}

/* ---- Counts */

bool rkv_database_is_unused(const struct rkv_engine *engine, uint32_t id)
{
    unsigned home = rkv_database_at(rkv_namespace_number(id));
    return home < RKV_DATABASES && !(rkv_namespaces_homes_in_use(engine) >> home & 1);
}

bool rkv_database_count(struct rkv_engine *engine, uint32_t id, struct rkv_namespace_tally *tally)
{
    uint64_t flushes = rkv_flush_count(engine->sweeper), all_keys;
    bool sweeping = rkv_sweep_is_running(engine->sweeper);
    *tally = rkv_namespaces_count(engine, rkv_namespace_number(id));
    bool all = rkv_engine_count_keys(engine, &all_keys);
    if (!rkv_quotas_apply(&engine->cache.quotas)) {
        tally->keys = id ? 0 : all_keys;
        return all;
    }
    /* Flushed keys are told apart by namespace only as they are swept. */
    return all && !sweeping && flushes == rkv_flush_count(engine->sweeper);
}

void rkv_client_count_reads(struct rkv_resp_client *client)
{
    struct rkv_worker_context *context = client->base.context;
    uint32_t id = rkv_namespaces_database_id(context->engine, client->database);
    if (!id)
        return;
    struct rkv_hit_counts *reads = &context->namespace_reads[rkv_namespace_number(id)];
    reads->hits += context->meter.hits - client->marked_hits;
    reads->misses += context->meter.misses - client->marked_misses;
}

void rkv_client_select(struct rkv_resp_client *client, unsigned database)
{
    rkv_client_count_reads(client);
    rkv_client_mark_reads(client);
    client->database = database;
}

/* ---- Swaps */

bool rkv_client_delays_swap(struct rkv_connection *connection)
{
    struct rkv_resp_client *client = RKV_CONTAINER(connection, struct rkv_resp_client, base);
    if (client->multi.watched.count &&
        (client->watched_databases & connection->service->changing_databases))
        client->multi.watched.lost = true;
    RKV_LIST_EACH (node, &client->calls) {
        const struct rkv_resp_call *call = RKV_CONTAINER(node, struct rkv_resp_call, node);
        /* Such a GET has its value, and waits only for the client to read. */
        bool is_sending = call->mid_reply || (client->out.pins && call->transaction.request.pin &&
                                              call->transaction.request.wants_value);
        if (call->state != RKV_CALL_ENDED && !call->outlasts_swaps && !is_sending)
            return true;
    }
    return false;
}
