/* The calls for hashes. */
#include "common/format/hash.h"

#include <stdlib.h>

#include "client/api/client.h"

/* rkv_get_fields() reads one chunk at first. Finding a field takes up to about this many more, so
 * it reads the whole hash unless that has more for each field that is wanted. */
#define CHUNKS_PER_FIELD 6

static enum rkv_status fail_malformed(void)
{
    return rkv_fail(rkv_thread_error(), RKV_CORRUPT, RKV_HASH_MALFORMED);
}

static enum rkv_status fail_memory(void)
{
    return rkv_fail(rkv_thread_error(), RKV_NO_RESOURCES, "no memory for a hash's fields");
}

static enum rkv_status check_fields(const struct rkv_field *fields, size_t count)
{
    for (size_t i = 0; i < count; i++)
        if (!fields || (fields[i].name.size && !fields[i].name.data))
            return rkv_fail(rkv_thread_error(), RKV_INVALID, "field %zu or its name is NULL", i);
    return RKV_OK;
}

enum rkv_status rkv_pack_hash(const struct rkv_field *fields, size_t count,
                              struct rkv_buffer *packed)
{
    if (!packed || (!fields && count))
        return rkv_fail_null(__func__);
    return rkv_hash_pack(fields, count, false, packed, rkv_thread_error());
}

enum rkv_status rkv_unpack_hash(struct rkv_bytes packed, struct rkv_field *fields, size_t capacity,
                                size_t *count)
{
    struct rkv_hash hash;
    if (!count || !packed.data || (!fields && capacity))
        return rkv_fail_null(__func__);
    if (rkv_hash_open(&hash, rkv_hash_source_of(packed)) != RKV_OK)
        return fail_malformed();
    *count = hash.top.count;
    if (*count > capacity)
        return rkv_fail(rkv_thread_error(), RKV_BUFFER_TOO_SMALL,
                        "the hash has %zu fields, and there is room for %zu", *count, capacity);
    return rkv_hash_list(&hash, fields) == RKV_OK ? RKV_OK : fail_malformed();
}

/* A value that does not lie together is copied to the pool. */
static enum rkv_status find_all(struct rkv_hash_source source, struct rkv_field *fields,
                                size_t count, struct rkv_pool *pool)
{
    struct rkv_hash hash;
    if (rkv_hash_open(&hash, source) != RKV_OK)
        return RKV_CORRUPT;
    for (struct rkv_field *field = fields; field < fields + count; field++) {
        struct rkv_hash_entry entry;
        enum rkv_status status = rkv_hash_find(&hash, field->name, &entry);
        field->value = (struct rkv_bytes){0};
        if (status == RKV_NOT_FOUND)
            continue;
        if (status != RKV_OK)
            return status;
        void *spare = pool ? rkv_pool_take(pool, entry.end - entry.value + 1) : NULL;
        if (pool && !spare)
            return RKV_NO_RESOURCES;
        status = rkv_hash_gather(&hash, entry.value, entry.end, spare, &field->value);
        if (status != RKV_OK)
            return status;
    }
    return RKV_OK;
}

enum rkv_status rkv_find_fields(struct rkv_bytes packed, struct rkv_field *fields, size_t count)
{
    if (!packed.data)
        return rkv_fail_null(__func__);
    enum rkv_status status = check_fields(fields, count);
    if (status == RKV_OK && find_all(rkv_hash_source_of(packed), fields, count, NULL) != RKV_OK)
        return fail_malformed();
    return status;
}

enum rkv_status rkv_put_hash(struct rkv_client *client, struct rkv_bytes key,
                             const struct rkv_field *fields, size_t count)
{
    struct rkv_buffer packed = {0};
    enum rkv_status status = rkv_pack_hash(fields, count, &packed);
    if (status != RKV_OK)
        return status;
    struct rkv_op op = {.size = sizeof op,
                        .kind = RKV_OP_PUT,
                        .flags = RKV_HASH,
                        .key = key,
                        .value = {packed.data, packed.size}};
    status = rkv_run_one(client, &op);
    free(packed.data);
    return status;
}

enum rkv_status rkv_get_hash(struct rkv_client *client, struct rkv_bytes key,
                             const struct rkv_field **fields, size_t *count)
{
    if (!fields || !count)
        return rkv_fail_null(__func__);
    struct rkv_op op = {.size = sizeof op, .kind = RKV_OP_GET, .flags = RKV_HASH, .key = key};
    enum rkv_status status = rkv_read_one(client, &op);
    if (status != RKV_OK)
        return status;
    struct rkv_hash hash;
    if (rkv_hash_open(&hash, rkv_hash_source_of(op.result.value)) != RKV_OK)
        return fail_malformed();
    size_t bytes = hash.top.count * sizeof **fields;
    struct rkv_field *list = bytes <= RKV_GIB ? rkv_pool_take(&client->lent, bytes) : NULL;
    if (!list)
        return fail_memory();
    if (rkv_hash_list(&hash, list) != RKV_OK)
        return fail_malformed();
    *fields = list;
    *count = hash.top.count;
    return RKV_OK;
}

/* ---- Some fields of a long hash */

struct partial_read {
    struct rkv_client *client;
    struct rkv_op first; /* which has ended */
    uint64_t deadline_ns;
    struct rkv_pool *pool;
    struct rkv_bytes *chunks; /* with no data until they are read */
    enum rkv_status status;   /* RKV_CONDITION_FAILED once the key has changed */
};

static struct rkv_bytes run_of_key(void *context, uint64_t offset)
{
    struct partial_read *read = context;
    struct rkv_bytes *chunk = &read->chunks[offset / RKV_CHUNK_BYTES];
    if (offset < read->first.result.value.size)
        return (struct rkv_bytes){(const uint8_t *)read->first.result.value.data + offset,
                                  read->first.result.value.size - offset};
    if (!chunk->data && read->status == RKV_OK) {
        struct rkv_op op = read->first;
        op.offset = offset - offset % RKV_CHUNK_BYTES;
        op.length = RKV_CHUNK_BYTES;
        read->status = rkv_run_until(read->client, &op, 1, read->deadline_ns);
        rkv_pool_absorb(read->pool, &read->client->lent);
        if (read->status == RKV_OK && (op.result.version != read->first.result.version ||
                                       op.result.value_size != read->first.result.value_size))
            read->status = RKV_CONDITION_FAILED;
        if (read->status == RKV_OK)
            *chunk = op.result.value;
    }
    size_t skipped = offset % RKV_CHUNK_BYTES;
    return chunk->size > skipped
               ? (struct rkv_bytes){(const uint8_t *)chunk->data + skipped, chunk->size - skipped}
               : (struct rkv_bytes){0};
}

/* RKV_CONDITION_FAILED if it takes a read of the whole hash. */
static enum rkv_status read_parts(struct partial_read *read, struct rkv_field *fields, size_t count)
{
    uint64_t size = read->first.result.value_size;
    size_t chunks = rkv_chunk_count(size);
    if (count > chunks / CHUNKS_PER_FIELD)
        return RKV_CONDITION_FAILED;
    read->chunks = calloc(chunks, sizeof *read->chunks);
    if (!read->chunks)
        return fail_memory();
    struct rkv_hash_source source = {
        .size = size, .start = size, .run = run_of_key, .context = read};
    enum rkv_status status = find_all(source, fields, count, read->pool);
    free(read->chunks);
    return read->status != RKV_OK       ? read->status
           : status == RKV_NO_RESOURCES ? fail_memory()
           : status != RKV_OK           ? fail_malformed()
                                        : RKV_OK;
}

static enum rkv_status get_fields(struct partial_read *read, struct rkv_field *fields, size_t count)
{
    struct rkv_client *client = read->client;
    struct rkv_op *op = &read->first;
    /* The clock is left alone for a short hash in a mapping. */
    enum rkv_status status = RKV_OK;
    if (!rkv_try_read(client, op)) {
        read->deadline_ns = rkv_deadline(client);
        status = rkv_run_until(client, op, 1, read->deadline_ns);
    }
    if (status == RKV_OK && op->result.status == RKV_OK &&
        op->result.value_size > RKV_CHUNK_BYTES) {
        rkv_pool_absorb(read->pool, &client->lent);
        status = read_parts(read, fields, count);
        if (status != RKV_CONDITION_FAILED) {
            rkv_pool_absorb(&client->lent, read->pool);
            return status;
        }
        op->flags = RKV_HASH;
        status = rkv_run_until(client, op, 1, read->deadline_ns);
    }
    if (status != RKV_OK || op->result.status != RKV_OK)
        return status != RKV_OK ? status : op->result.status;
    return rkv_find_fields(op->result.value, fields, count);
}

enum rkv_status rkv_get_fields(struct rkv_client *client, struct rkv_bytes key,
                               struct rkv_field *fields, size_t count)
{
    if (!rkv_usable(client))
        return rkv_refuse_client(client);
    enum rkv_status status = check_fields(fields, count);
    if (status != RKV_OK)
        return status;
    /* The key and the names may be among the previous call's values. */
    struct rkv_pool previous = client->lent, pool = {.cache = &client->block_cache};
    client->lent = pool;
    struct partial_read read = {.client = client,
                                .first = {.size = sizeof read.first,
                                          .kind = RKV_OP_GET,
                                          .flags = RKV_HASH | RKV_RANGE,
                                          .key = key,
                                          .length = RKV_CHUNK_BYTES},
                                .pool = &pool};
    status = get_fields(&read, fields, count);
    rkv_pool_clear(&pool);
    rkv_pool_clear(&previous);
    return status;
}
