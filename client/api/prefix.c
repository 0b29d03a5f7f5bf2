/* Deleting by prefix. One request both begins the work on a server and asks how far it has come, so
 * it may be repeated, and a server that has forgotten the deletion begins it again. The deletion
 * has ended once all the owners of one map have said so under that map. */
#include <errno.h>
#include <inttypes.h>
#include <sys/random.h>

#include "client/api/client.h"

/* Between questions. */
#define PAUSE_NS_MIN (250 * RKV_NS_PER_US)
#define PAUSE_NS_MAX (25 * RKV_NS_PER_MS)

/* What rkv_deletion.state holds. */
enum {
    ID,           /* 0 until the first call */
    PREFIX_SUM,   /* so that the end of one prefix's deletion is not taken for another's */
    EPOCH,        /* of the map that the next is about */
    ENDED_SHARDS, /* a bit for each */
    HAS_ENDED,
    NAMESPACE_ID, /* 0 until a server has named one */
};
_Static_assert(RKV_SHARDS_MAX <= 64, "a shard has a bit");

static enum rkv_status check(const struct rkv_deletion *deletion)
{
    struct rkv_error *error = rkv_thread_error();
    if (!deletion)
        return rkv_fail(error, RKV_INVALID, "rkv_delete_prefix() was given a NULL pointer");
    enum rkv_status status =
        rkv_check_struct(deletion, sizeof *deletion, "RKV_DELETION_INIT", error);
    if (status == RKV_OK)
        status = rkv_check_prefix(deletion->prefix.size, error);
    if (status != RKV_OK)
        return status;
    if (!deletion->prefix.data)
        return rkv_fail(error, RKV_INVALID, "the prefix has a size, but its data is NULL");
    return RKV_OK;
}

static enum rkv_status identify(struct rkv_deletion *deletion)
{
    struct rkv_error *error = rkv_thread_error();
    uint64_t *state = deletion->state;
    uint64_t sum = rkv_checksum(deletion->prefix.data, deletion->prefix.size, 0), id;
    if (state[ID] && state[PREFIX_SUM] != sum)
        return rkv_fail(error, RKV_INVALID,
                        "the deletion began with another prefix; start from RKV_DELETION_INIT");
    if (state[ID])
        return RKV_OK;
    if (getrandom(&id, sizeof id, 0) != sizeof id)
        return rkv_fail_errno(error, RKV_NO_RESOURCES, errno, "draw an id for a deletion");
    state[ID] = id | 1;
    state[PREFIX_SUM] = sum;
    return RKV_OK;
}

/* Asks the owners that have not ended. Sets *overtaken if the map changed meanwhile. */
static enum rkv_status ask_once(struct rkv_client *client, struct rkv_deletion *deletion,
                                struct rkv_bytes prefix, uint64_t deadline_ns, bool *overtaken)
{
    uint64_t *state = deletion->state;
    enum rkv_status status = rkv_await_owners(client, deadline_ns);
    if (status != RKV_OK)
        return status;
    uint32_t epoch = rkv_router_epoch(&client->router);
    if (state[EPOCH] != epoch)
        state[ENDED_SHARDS] = 0;
    state[EPOCH] = epoch;

    struct rkv_node *nodes[RKV_SHARDS_MAX];
    struct rkv_op ops[RKV_SHARDS_MAX];
    uint64_t bits[RKV_SHARDS_MAX];
    unsigned owners = rkv_router_owners(&client->router, nodes), count = 0;
    for (unsigned shard = 0; shard < owners; shard++) {
        if (state[ENDED_SHARDS] >> shard & 1)
            continue;
        nodes[count] = nodes[shard];
        bits[count] = (uint64_t)1 << shard;
        ops[count++] = (struct rkv_op){.size = sizeof *ops,
                                       .flags = prefix.size ? 0 : RKV_FRAME_EVERY_KEY,
                                       .value = prefix,
                                       .version = state[ID],
                                       .length = state[NAMESPACE_ID]};
    }
    status = rkv_run_commands(client, RKV_FRAME_DELETE_PREFIX, ops, nodes, count, deadline_ns);
    /* Only now, since an idle client hears of an earlier swap by asking. */
    if (!state[NAMESPACE_ID])
        state[NAMESPACE_ID] = client->router.own_namespace.id;
    bool all_ended = status == RKV_OK;
    for (unsigned i = 0; i < count; i++) {
        const struct rkv_result *result = &ops[i].result;
        bool ended = result->status == RKV_OK && result->version == 1;
        deletion->deleted += (uint64_t)result->counter;
        state[ENDED_SHARDS] |= ended ? bits[i] : 0;
        all_ended &= ended;
    }
    state[HAS_ENDED] = all_ended;
    *overtaken = status == RKV_WRONG_SHARD && rkv_router_epoch(&client->router) != epoch;
    return status;
}

static enum rkv_status ask(struct rkv_client *client, struct rkv_deletion *deletion,
                           struct rkv_bytes prefix)
{
    uint64_t deadline_ns = rkv_deadline(client);
    do {
        bool overtaken = false;
        enum rkv_status status = ask_once(client, deletion, prefix, deadline_ns, &overtaken);
        /* A server with too many connections is busy, which must not read as "running". */
        if (!overtaken)
            return status == RKV_BUSY ? RKV_UNAVAILABLE : status;
    } while (rkv_now_ns() < deadline_ns);
    return rkv_fail(rkv_thread_error(), RKV_UNAVAILABLE,
                    "the cluster kept changing while its servers were asked; try again");
}

static enum rkv_status await_end(struct rkv_client *client, struct rkv_deletion *deletion,
                                 uint64_t until_ns)
{
    enum rkv_status status = identify(deletion);
    if (status != RKV_OK || deletion->state[HAS_ENDED])
        return status;
    /* Copied, since it may be the last call's value, which a second question would outlive. */
    uint8_t prefix[RKV_KEY_BYTES_MAX];
    rkv_copy(prefix, deletion->prefix);
    for (uint64_t pause_ns = 0; status == RKV_OK;) {
        status = ask(client, deletion, (struct rkv_bytes){prefix, deletion->prefix.size});
        if (status != RKV_OK || deletion->state[HAS_ENDED])
            return status;
        uint64_t now_ns = rkv_now_ns();
        if (now_ns >= until_ns)
            return rkv_fail(rkv_thread_error(), RKV_BUSY,
                            "the deletion goes on; keys deleted so far: %" PRIu64,
                            deletion->deleted);
        pause_ns = rkv_next_backoff(pause_ns, PAUSE_NS_MIN, PAUSE_NS_MAX);
        status = rkv_pause_call(client, rkv_min(now_ns + pause_ns, until_ns));
    }
    return status;
}

enum rkv_status rkv_delete_prefix(struct rkv_client *client, struct rkv_deletion *deletion,
                                  uint32_t wait_ms)
{
    if (!rkv_usable(client))
        return rkv_refuse_client(client);
    enum rkv_status status = check(deletion);
    return status == RKV_OK ? await_end(client, deletion, rkv_now_ns() + wait_ms * RKV_NS_PER_MS)
                            : status;
}

enum rkv_status rkv_delete_every_key(struct rkv_client *client, uint64_t deadline_ns)
{
    struct rkv_deletion deletion = {.size = sizeof deletion, .prefix = {"", 0}};
    return await_end(client, &deletion, deadline_ns);
}
