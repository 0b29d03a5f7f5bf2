/* Requests with no key. A cluster's client sends them to every shard, and joins the answers. */
#include <fnmatch.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "client/api/client.h"
#include "client/api/control.h"
#include "common/base/text.h"

#define COMMAND_BYTES_MAX 4000 /* so that any link carries it in one frame */

#define MEMBER_TRIES 8

/* One command, to the owners of one map. */
struct round {
    const struct rkv_router *router;
    unsigned count;
    struct rkv_node *nodes[RKV_SHARDS_MAX]; /* which last only while that map does */
    struct rkv_op ops[RKV_SHARDS_MAX];
};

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

/* By rule, so that it also holds for the stats of later servers. */
static bool is_amount(struct rkv_bytes name)
{
    static const char *const others[] = {"cluster_*", "shard*",     "*_id",          "*_max",
                                         "uptime_ms", "log_direct", "tls_expires_ms"};
    char text[128];
    rkv_format(text, sizeof text, "%.*s", (int)rkv_min(name.size, sizeof text),
               (const char *)name.data);
    for (size_t i = 0; i < RKV_COUNT(others); i++)
        if (fnmatch(others[i], text, 0) == 0)
            return false;
    return true;
}

static bool add_count(const struct stat_line *line, uint64_t *sum)
{
    if (!is_amount(line->name))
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

static void print_stats(FILE *out, const struct round *round)
{
    const struct rkv_op *ops = round->ops;
    struct stat_line line;
    for (const char *text = ops[0].result.value.data; take_line(&text, &line);)
        print_total(out, &line, ops, round->count);
    for (unsigned i = 0; i < round->count; i++) {
        (void)fprintf(out, "shard%u.address %s\nshard%u.transport %s\n", i + 1,
                      round->router->map->shards[i].name, i + 1, round->nodes[i]->stats.transport);
        for (const char *text = ops[i].result.value.data; take_line(&text, &line);) {
            (void)fprintf(out, "shard%u.", i + 1);
            print_line(out, &line);
        }
    }
}

static enum rkv_status join_texts(struct rkv_client *client, enum rkv_frame_type type,
                                  const struct round *round, const char **text)
{
    char *joined = NULL, *lent = NULL;
    size_t bytes = 0;
    FILE *out = open_memstream(&joined, &bytes);
    if (out) {
        if (type == RKV_FRAME_STATS)
            print_stats(out, round);
        for (unsigned i = 0; type == RKV_FRAME_BACKUP && i < round->count; i++)
            (void)fprintf(out, "%s%s", i ? "\n" : "",
                          (const char *)round->ops[i].result.value.data);
        bool failed = ferror(out);
        if (fclose(out) == 0 && !failed)
            lent = rkv_pool_take(&client->lent, bytes + 1);
    }
    if (lent)
        *text = memcpy(lent, joined, bytes + 1);
    free(joined);
    return lent ? RKV_OK
                : rkv_fail(rkv_thread_error(), RKV_NO_RESOURCES, "no memory for the answers");
}

/* For a request that was not applied, since the cluster changed under it each time. */
static enum rkv_status give_up(void)
{
    return rkv_fail(rkv_thread_error(), RKV_UNAVAILABLE,
                    "the cluster kept changing while its servers were asked; try again");
}

/* Asks any one server. With `repeatable`, a lost reply is no reason to stop. */
static enum rkv_status ask_member(struct rkv_client *client, enum rkv_frame_type type,
                                  struct rkv_op *op, bool repeatable, uint64_t deadline_ns)
{
    for (unsigned tries = 1;; tries++) {
        struct rkv_node *node;
        enum rkv_status status = rkv_await_member(client, deadline_ns, &node);
        if (status != RKV_OK)
            return status;
        status = rkv_run_commands(client, type, op, &node, 1, deadline_ns);
        bool lost = repeatable && status == RKV_OUTCOME_UNKNOWN;
        if (!lost && !(status == RKV_WRONG_SHARD && client->router.follows))
            return status;
        if (tries == MEMBER_TRIES || rkv_now_ns() >= deadline_ns)
            return lost ? rkv_fail(rkv_thread_error(), RKV_TIMEOUT, "no member answered in time")
                        : give_up();
    }
}

/* Whether a round should be done again by the new map. If not, *status is the call's. */
static bool was_overtaken(const struct round *round, enum rkv_frame_type type, uint32_t epoch,
                          enum rkv_status *status)
{
    if (rkv_router_epoch(round->router) == epoch)
        return false;
    bool begun = false;
    for (unsigned i = 0; i < round->count; i++) {
        enum rkv_status its = round->ops[i].result.status;
        begun |= its == RKV_OK;
        if (its == RKV_OK || its == RKV_WRONG_SHARD)
            continue;
        if (*status == RKV_WRONG_SHARD)
            *status = rkv_fail(rkv_thread_error(), its,
                               "the cluster changed, and one shard says: %s", rkv_status_text(its));
        return false;
    }
    if (type == RKV_FRAME_BACKUP && begun && *status != RKV_OK)
        *status = rkv_fail(rkv_thread_error(), RKV_UNAVAILABLE,
                           "the cluster changed, and only some shards have begun their backups");
    /* The totals of stats need the map that they were asked by. */
    return type == RKV_FRAME_STATS || *status == RKV_WRONG_SHARD;
}

/* Leaves out the shards with no slot in `left`, and notes in `asked` which op covers each slot. */
static void narrow_to_slots(struct round *round, const bool *left, uint8_t *asked)
{
    const uint8_t *owners = round->router->map->owners;
    uint8_t places[RKV_SHARDS_MAX];
    bool needed[RKV_SHARDS_MAX] = {0};
    for (unsigned slot = 0; slot < RKV_SLOTS; slot++)
        needed[owners[slot]] |= left[slot];
    unsigned count = 0;
    for (unsigned shard = 0; shard < round->count; shard++) {
        places[shard] = (uint8_t)count;
        if (needed[shard])
            round->nodes[count++] = round->nodes[shard];
    }
    round->count = count;
    for (unsigned slot = 0; slot < RKV_SLOTS; slot++)
        asked[slot] = places[owners[slot]];
}

static enum rkv_status ask_owners(struct rkv_client *client, enum rkv_frame_type type,
                                  struct round *round, uint64_t deadline_ns)
{
    /* A shard that has flushed does not flush again, unless it has gained slots that have not. */
    bool left[RKV_SLOTS];
    uint8_t asked[RKV_SLOTS];
    bool by_slot = type == RKV_FRAME_FLUSH && client->router.follows && !client->router.alone;
    if (by_slot)
        memset(left, true, sizeof left);
    do {
        enum rkv_status status = rkv_await_owners(client, deadline_ns);
        if (status != RKV_OK)
            return status;
        uint32_t epoch = rkv_router_epoch(&client->router);
        round->count = rkv_router_owners(&client->router, round->nodes);
        if (by_slot)
            narrow_to_slots(round, left, asked);
        for (unsigned i = 0; i < round->count; i++)
            round->ops[i] = (struct rkv_op)RKV_OP_INIT;
        status =
            rkv_run_commands(client, type, round->ops, round->nodes, round->count, deadline_ns);
        if (!was_overtaken(round, type, epoch, &status))
            return status;
        for (unsigned slot = 0; by_slot && slot < RKV_SLOTS; slot++)
            left[slot] = left[slot] && round->ops[asked[slot]].result.status != RKV_OK;
    } while (rkv_now_ns() < deadline_ns);
    return give_up();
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
    struct round round;
    round.router = &client->router;
    if (client->router.follows && !client->router.map && !rkv_request_writes(type)) {
        round.count = 1;
        round.ops[0] = (struct rkv_op)RKV_OP_INIT;
        status = ask_member(client, type, round.ops, false, deadline_ns);
    } else {
        status = ask_owners(client, type, &round, deadline_ns);
    }
    if (type == RKV_FRAME_FLUSH && status == RKV_UNSUPPORTED)
        return rkv_delete_every_key(client, deadline_ns);
    if (status != RKV_OK || !text)
        return status;
    if (round.count > 1)
        return join_texts(client, type, &round, text);
    *text = round.ops[0].result.value.data;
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

enum rkv_status rkv_delete_all(struct rkv_client *client)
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

enum rkv_status rkv_control(struct rkv_client *client, struct rkv_bytes words, const char **text)
{
    RKV_ASSERT(rkv_usable(client) && words.size <= RKV_CONTROL_BYTES_MAX);
    struct rkv_op op = {.size = sizeof op, .value = words};
    enum rkv_status status =
        ask_member(client, RKV_FRAME_CONTROL, &op, false, rkv_deadline(client));
    if (status == RKV_OK)
        *text = op.result.value.size ? op.result.value.data : "";
    return status;
}

enum rkv_status rkv_cluster(struct rkv_client *client, const char *command, const char **json)
{
    if (!rkv_usable(client))
        return rkv_refuse_client(client);
    if (!command || !json)
        return needs_result(__func__);
    /* Copied, since it may be the last call's text, which a second try would outlive. */
    char words[COMMAND_BYTES_MAX + 1];
    struct rkv_op op = {.size = sizeof op, .value = {words, strlen(command)}};
    if (op.value.size > COMMAND_BYTES_MAX)
        return rkv_fail(rkv_thread_error(), RKV_INVALID,
                        "the command has %zu bytes; the limit is %d", op.value.size,
                        COMMAND_BYTES_MAX);
    memcpy(words, command, op.value.size + 1);
    enum rkv_status status = ask_member(client, RKV_FRAME_CLUSTER, &op,
                                        strcmp(words, "status") == 0, rkv_deadline(client));
    if (status == RKV_OK)
        *json = op.result.value.data;
    return status;
}
