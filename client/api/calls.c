/* The blocking calls that are short for a batch. */
#include "client/api/client.h"

/* rkv_count_leading() looks at this many keys at a time, so that an early miss ends it early. */
#define LEADING_KEYS 1024

enum rkv_status rkv_run_one(struct rkv_client *client, struct rkv_op *op)
{
    enum rkv_status status = rkv_run(client, op, 1);
    return status == RKV_OK ? op->result.status : status;
}

/* The shortest way to a short value in a mapping. */
static bool get_mapped(struct rkv_client *client, struct rkv_op *op)
{
    if (!rkv_usable(client) || !op->key.data || op->key.size - 1 >= RKV_KEY_BYTES_MAX)
        return false;
    struct rkv_node *node = rkv_router_reader(&client->router, op->key);
    if (!node || !node->mapped)
        return false;
    struct rkv_pool pool = {.cache = &client->block_cache};
    return rkv_end_direct_read(client, &pool, rkv_driver_read_mapped(node, op, &pool));
}

enum rkv_status rkv_read_one(struct rkv_client *client, struct rkv_op *op)
{
    return get_mapped(client, op) ? op->result.status : rkv_run_one(client, op);
}

enum rkv_status rkv_get(struct rkv_client *client, struct rkv_bytes key, struct rkv_bytes *value)
{
    if (!value)
        return rkv_fail_null(__func__);
    struct rkv_op op = {.size = sizeof op, .kind = RKV_OP_GET, .key = key};
    enum rkv_status status = rkv_read_one(client, &op);
    if (status == RKV_OK)
        *value = op.result.value;
    return status;
}

int rkv_try_read(struct rkv_client *client, struct rkv_op *op)
{
    struct rkv_error why;
    uint32_t value_bytes;
    return op && op->size == sizeof *op && (op->kind == RKV_OP_GET || op->kind == RKV_OP_EXISTS) &&
           rkv_check_op(op, &value_bytes, &why) == RKV_OK && get_mapped(client, op);
}

enum rkv_status rkv_put(struct rkv_client *client, struct rkv_bytes key, struct rkv_bytes value)
{
    struct rkv_op op = {.size = sizeof op, .kind = RKV_OP_PUT, .key = key, .value = value};
    return rkv_run_one(client, &op);
}

enum rkv_status rkv_delete(struct rkv_client *client, struct rkv_bytes key)
{
    struct rkv_op op = {.size = sizeof op, .kind = RKV_OP_DELETE, .key = key};
    return rkv_run_one(client, &op);
}

static enum rkv_status count_leading(struct rkv_client *client, const struct rkv_bytes *keys,
                                     size_t count, struct rkv_op *ops, size_t *leading)
{
    uint64_t deadline_ns = rkv_deadline(client);
    for (size_t done = 0; done < count; done += LEADING_KEYS) {
        size_t part = rkv_min(count - done, LEADING_KEYS);
        for (size_t i = 0; i < part; i++)
            ops[i] =
                (struct rkv_op){.size = sizeof *ops, .kind = RKV_OP_EXISTS, .key = keys[done + i]};
        enum rkv_status status = rkv_run_until(client, ops, part, deadline_ns);
        /* A shard that is down does not matter if its keys all come after a miss. */
        if (status != RKV_OK && status != RKV_UNAVAILABLE)
            return status;
        for (size_t i = 0; i < part; i++) {
            if (rkv_status_is_failure(ops[i].result.status))
                return status;
            if (ops[i].result.status != RKV_OK) {
                *leading = done + i;
                return RKV_OK;
            }
        }
    }
    *leading = count;
    return RKV_OK;
}

enum rkv_status rkv_count_leading(struct rkv_client *client, const struct rkv_bytes *keys,
                                  size_t count, size_t *leading)
{
    if (!rkv_usable(client))
        return rkv_refuse_client(client);
    if (!leading || (!keys && count > 0))
        return rkv_fail_null(__func__);
    /* This pool holds the keys too, if they are the previous call's values. */
    struct rkv_pool pool = client->lent;
    client->lent = (struct rkv_pool){.cache = &client->block_cache};
    struct rkv_op *ops = rkv_pool_take(&pool, (rkv_min(count, LEADING_KEYS) + 1) * sizeof *ops);
    enum rkv_status status =
        ops ? count_leading(client, keys, count, ops, leading)
            : rkv_fail(rkv_thread_error(), RKV_NO_RESOURCES, "no memory for a batch");
    rkv_pool_clear(&pool);
    return status;
}
