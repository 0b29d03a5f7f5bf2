/* Requests with no key. A cluster's client sends them to every shard, and joins the answers. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "client/api/client.h"
#include "common/base/text.h"

#define COMMAND_BYTES_MAX 4000 /* so that any link carries it in one frame */

struct stat_line {
    struct rkv_bytes name, value;
};

/* Takes one "name value" from *text. False at the end. */
static bool take_line(const char **text, struct stat_line *line)
{
    const char *name = *text + strspn(*text, "\n");
    size_t name_bytes = strcspn(name, " \n");
    const char *value = name + name_bytes + (name[name_bytes] == ' ');
    *line = (struct stat_line){{name, name_bytes}, {value, strcspn(value, "\n")}};
    *text = value + line->value.size;
    return *name;
}

static bool find_line(const char *text, struct rkv_bytes name, struct stat_line *line)
{
    while (take_line(&text, line))
        if (rkv_bytes_equal(line->name, name))
            return true;
    return false;
}

static bool add_count(const struct stat_line *line, uint64_t *sum)
{
    static const char *const not_amounts[] = {
        "boot_id", "uptime_ms", "shard", "shards", "shard_slots", "value_bytes_max", "log_direct"};
    for (size_t i = 0; i < RKV_COUNT(not_amounts); i++)
        if (rkv_bytes_equal(line->name, (struct rkv_bytes){not_amounts[i], strlen(not_amounts[i])}))
            return false;
    char digits[24];
    uint64_t count;
    rkv_format(digits, sizeof digits, "%.*s", (int)line->value.size,
               (const char *)line->value.data);
    if (!rkv_parse_count(digits, &count))
        return false;
    *sum += count;
    return true;
}

/* The stream keeps its failures, for whoever closes it. */
static void print_line(FILE *out, const struct stat_line *line)
{
    (void)fprintf(out, "%.*s %.*s\n", (int)line->name.size, (const char *)line->name.data,
                  (int)line->value.size, (const char *)line->value.data);
}

/* A count is summed. Anything else holds for the cluster only if every shard says the same. */
static void print_total(FILE *out, const struct stat_line *line, const struct rkv_op *ops,
                        unsigned count)
{
    uint64_t sum = 0;
    bool summed = true, same = true;
    for (unsigned i = 0; i < count; i++) {
        struct stat_line other;
        if (!find_line(ops[i].result.value.data, line->name, &other))
            return;
        summed &= add_count(&other, &sum);
        same &= rkv_bytes_equal(other.value, line->value);
    }
    if (summed)
        (void)fprintf(out, "%.*s %" PRIu64 "\n", (int)line->name.size,
                      (const char *)line->name.data, sum);
    else if (same)
        print_line(out, line);
}

static void print_stats(FILE *out, const struct rkv_router *router, const struct rkv_op *ops)
{
    struct stat_line line;
    for (const char *text = ops[0].result.value.data; take_line(&text, &line);)
        print_total(out, &line, ops, router->count);
    for (unsigned i = 0; i < router->count; i++) {
        (void)fprintf(out, "shard%u.address %s\nshard%u.transport %s\n", i + 1,
                      router->map->shards[i].name, i + 1, router->nodes[i]->stats.transport);
        for (const char *text = ops[i].result.value.data; take_line(&text, &line);) {
            (void)fprintf(out, "shard%u.", i + 1);
            print_line(out, &line);
        }
    }
}

static enum rkv_status join_texts(struct rkv_client *client, enum rkv_frame_type type,
                                  const struct rkv_op *ops, const char **text)
{
    char *joined = NULL, *lent = NULL;
    size_t bytes = 0;
    FILE *out = open_memstream(&joined, &bytes);
    if (out) {
        if (type == RKV_FRAME_STATS)
            print_stats(out, &client->router, ops);
        for (unsigned i = 0; type == RKV_FRAME_BACKUP && i < client->router.count; i++)
            (void)fprintf(out, "%s%s", i ? "\n" : "", (const char *)ops[i].result.value.data);
        bool failed = ferror(out);
        if (fclose(out) == 0 && !failed)
            lent = rkv_heap_take(&client->lent, bytes + 1);
    }
    if (lent)
        *text = memcpy(lent, joined, bytes + 1);
    free(joined);
    return lent ? RKV_OK
                : rkv_fail(rkv_thread_error(), RKV_NO_RESOURCES, "no memory for the answers");
}

static enum rkv_status command(struct rkv_client *client, enum rkv_frame_type type,
                               const char **text)
{
    if (!rkv_usable(client))
        return rkv_refuse_client(client);
    uint64_t deadline_ns = rkv_deadline(client);
    enum rkv_status status = rkv_await_nodes(client, deadline_ns);
    if (status != RKV_OK)
        return status;
    struct rkv_op ops[RKV_SHARDS_MAX];
    unsigned count = client->router.count;
    for (unsigned i = 0; i < count; i++)
        ops[i] = (struct rkv_op)RKV_OP_INIT;
    status = rkv_run_commands(client, type, ops, client->router.nodes, count, deadline_ns);
    if (status != RKV_OK || !text)
        return status;
    if (count > 1)
        return join_texts(client, type, ops, text);
    *text = ops[0].result.value.data;
    return RKV_OK;
}

static enum rkv_status needs_result(const char *call)
{
    return rkv_fail(rkv_thread_error(), RKV_INVALID, "%s() was given a NULL pointer", call);
}

enum rkv_status rkv_ping(struct rkv_client *client)
{
    return command(client, RKV_FRAME_PING, NULL);
}

enum rkv_status rkv_flush(struct rkv_client *client)
{
    return command(client, RKV_FRAME_FLUSH, NULL);
}

enum rkv_status rkv_server_stats(struct rkv_client *client, const char **text)
{
    return text ? command(client, RKV_FRAME_STATS, text) : needs_result(__func__);
}

enum rkv_status rkv_backup(struct rkv_client *client, const char **path)
{
    return path ? command(client, RKV_FRAME_BACKUP, path) : needs_result(__func__);
}

enum rkv_status rkv_cluster(struct rkv_client *client, const char *command, const char **json)
{
    if (!rkv_usable(client))
        return rkv_refuse_client(client);
    if (!command || !json)
        return needs_result(__func__);
    struct rkv_op op = {.size = sizeof op, .value = {command, strlen(command)}};
    if (op.value.size > COMMAND_BYTES_MAX)
        return rkv_fail(rkv_thread_error(), RKV_INVALID,
                        "the command has %zu bytes; the limit is %d", op.value.size,
                        COMMAND_BYTES_MAX);
    uint64_t deadline_ns = rkv_deadline(client);
    enum rkv_status status = rkv_await_nodes(client, deadline_ns);
    if (status == RKV_OK)
        status =
            rkv_run_commands(client, RKV_FRAME_CLUSTER, &op, client->router.nodes, 1, deadline_ns);
    if (status == RKV_OK)
        *json = op.result.value.data;
    return status;
}
