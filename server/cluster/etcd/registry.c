/* The keys, under /rdmakv/NAME/:
 *
 *     charter           the cluster config
 *     edit              a random mark, stored with each cluster config, by which its writer knows
 * it servers/ADDRESS   a presence
 *
 * The gateway may deliver a request twice, or late. So every write here is conditional. */
#include "server/cluster/etcd/registry.h"

#include <ctype.h>
#include <inttypes.h>
#include <sodium.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "common/base/clock.h"
#include "common/base/text.h"
#include "common/base/util.h"
#include "server/cluster/etcd/client.h"
#include "server/cluster/json.h"
#include "server/runtime/report.h"

#define NAME_BYTES_MAX 64
#define NAMED_READS_MAX 100 /* etcd allows a transaction 128 operations */

struct rkv_registry {
    struct rkv_etcd etcd;
    const char *name;
    uint64_t lease; /* 0 for none */
    unsigned lease_ttl_s;
    struct rkv_cluster_view draft;
};

static bool is_name(const char *name)
{
    size_t length = 0;
    while (isalnum((unsigned char)name[length]) || (name[length] && strchr("-_.", name[length])))
        length++;
    return length && length <= NAME_BYTES_MAX && !name[length];
}

enum rkv_status rkv_registry_check(const struct rkv_registry_options *options,
                                   struct rkv_error *error)
{
    if (!is_name(options->name))
        return rkv_fail(error, RKV_INVALID,
                        "a cluster's name is 1 to %d letters, digits, '-', '_' or '.'",
                        NAME_BYTES_MAX);
    return rkv_etcd_check(options, error);
}

enum rkv_status rkv_registry_open(const struct rkv_registry_options *options,
                                  struct rkv_registry **registry, struct rkv_error *error)
{
    enum rkv_status status = rkv_registry_check(options, error);
    if (status != RKV_OK)
        return status;
    struct rkv_registry *made = calloc(1, sizeof *made);
    if (!made)
        return rkv_fail(error, RKV_NO_RESOURCES, "no memory for a client of etcd");
    made->name = options->name;
    status = rkv_etcd_open(&made->etcd, options, error);
    if (status == RKV_OK)
        *registry = made;
    else
        free(made);
    return status;
}

void rkv_registry_close(struct rkv_registry *registry)
{
    if (!registry)
        return;
    rkv_etcd_close(&registry->etcd);
    free(registry);
}

/* ---- The parts of a transaction ---- */

static uint64_t deadline_after(unsigned timeout_ms)
{
    return rkv_now_ns() + timeout_ms * RKV_NS_PER_MS;
}

static json_t *key(const struct rkv_registry *registry, const char *kind, const char *address)
{
    char text[NAME_BYTES_MAX + RKV_SHARD_NAME_BYTES + 32];
    rkv_format(text, sizeof text, "/rdmakv/%s/%s%s", registry->name, kind, address);
    return rkv_etcd_encode(text);
}

static json_t *if_changed_at(json_t *name, const char *relation, uint64_t revision)
{
    return json_pack("{so ss ss so}", "key", name, "target", "MOD", "result", relation,
                     "mod_revision", rkv_json_digits(revision));
}

static json_t *get(json_t *name)
{
    return json_pack("{s{so}}", "request_range", "key", name);
}

static json_t *put(json_t *name, const char *value, uint64_t lease)
{
    return json_pack("{s{so so so}}", "request_put", "key", name, "value", rkv_etcd_encode(value),
                     "lease", rkv_json_digits(lease));
}

static enum rkv_status transact(struct rkv_registry *registry, json_t *condition, json_t *then,
                                json_t *otherwise, uint64_t deadline_ns, json_t **reply,
                                struct rkv_error *error)
{
    json_t *request =
        json_pack("{s[o] so so}", "compare", condition, "success", then, "failure", otherwise);
    return rkv_etcd_call(&registry->etcd, "kv/txn", request, deadline_ns, reply, error);
}

static bool succeeded(const json_t *reply)
{
    return json_is_true(json_object_get(reply, "succeeded"));
}

/* What a transaction's get() found. NULL if etcd left it out. */
static json_t *range_at(const json_t *reply, size_t index)
{
    return json_object_get(json_array_get(json_object_get(reply, "responses"), index),
                           "response_range");
}

static json_t *first_pair(const json_t *range)
{
    return json_array_get(json_object_get(range, "kvs"), 0);
}

static enum rkv_status incomplete(struct rkv_error *error)
{
    return rkv_fail(error, RKV_PROTOCOL, "etcd's reply lacks a part");
}

/* ---- Reading ---- */

static json_t *presence_reads(const struct rkv_registry *registry, const char *const *addresses,
                              unsigned count)
{
    /* '0' is the character after '/'. */
    if (!addresses || count > NAMED_READS_MAX)
        return json_pack("[{s{so so si}}]", "request_range", "key", key(registry, "servers/", ""),
                         "range_end", key(registry, "servers0", ""), "limit",
                         RKV_PRESENCES_MAX + 1);
    json_t *reads = json_array();
    for (unsigned i = 0; i < count; i++)
        rkv_json_append(&reads, get(key(registry, "servers/", addresses[i])));
    return reads;
}

static bool is_wanted(const char *address, const char *const *addresses, unsigned count)
{
    for (unsigned i = 0; addresses && i < count; i++)
        if (strcmp(addresses[i], address) == 0)
            return true;
    return !addresses;
}

/* A newer format is reported once in a process, which has two registries and reads all the time. */
static bool parse_presence(struct rkv_bytes value, struct rkv_presence *presence)
{
    static atomic_bool reported;
    struct rkv_error why;
    enum rkv_status status = rkv_presence_parse(value, presence, &why);
    if (status == RKV_UNSUPPORTED && !atomic_exchange(&reported, true))
        rkv_report(RKV_WARNING, "counting a newer server as down: %s", why.text);
    return status == RKV_OK;
}

/* One that does not parse counts as absent, so that a stray key cannot stop the cluster. */
static enum rkv_status take_presences(struct rkv_cluster_view *draft, const json_t *range,
                                      const char *const *addresses, unsigned count,
                                      struct rkv_error *error)
{
    const json_t *pairs = json_object_get(range, "kvs");
    if (!range)
        return incomplete(error);
    if (json_array_size(pairs) > RKV_PRESENCES_MAX - draft->count)
        return rkv_fail(error, RKV_TOO_LARGE, "more than %d servers are registered",
                        RKV_PRESENCES_MAX);
    for (size_t i = 0; i < json_array_size(pairs); i++) {
        struct rkv_presence *presence = &draft->presences[draft->count];
        struct rkv_bytes value;
        enum rkv_status status = rkv_etcd_decode(json_array_get(pairs, i), &value, error);
        if (status != RKV_OK)
            return status;
        if (parse_presence(value, presence) && is_wanted(presence->address, addresses, count) &&
            !rkv_cluster_presence(draft, presence->address))
            draft->count++;
        free((void *)value.data);
    }
    return RKV_OK;
}

static enum rkv_status take_config(struct rkv_cluster_view *draft, const json_t *range,
                                   struct rkv_error *error)
{
    const json_t *pair = first_pair(range);
    draft->revision = (int64_t)rkv_field_or_zero(pair, "mod_revision");
    if (!range || (pair && draft->revision <= 0))
        return incomplete(error);
    if (!pair) {
        memset(&draft->config, 0, sizeof draft->config);
        return RKV_OK;
    }
    struct rkv_bytes value;
    enum rkv_status status = rkv_etcd_decode(pair, &value, error);
    if (status != RKV_OK)
        return status;
    status = rkv_cluster_config_parse(value, &draft->config, error);
    free((void *)value.data);
    return status;
}

enum rkv_status rkv_registry_read(struct rkv_registry *registry, const char *const *addresses,
                                  unsigned count, unsigned timeout_ms,
                                  struct rkv_cluster_view *view, struct rkv_error *error)
{
    struct rkv_cluster_view *draft = &registry->draft;
    json_t *reply, *reads = presence_reads(registry, addresses, count);
    json_t *with_config = json_copy(reads);
    size_t ranges = json_array_size(reads);
    rkv_json_append(&with_config, get(key(registry, "charter", "")));
    /* A transaction that only reads is linearizable, and writes nothing to etcd's log. */
    enum rkv_status status = transact(
        registry, if_changed_at(key(registry, "charter", ""), "EQUAL", (uint64_t)view->revision),
        reads, with_config, deadline_after(timeout_ms), &reply, error);
    bool changed = !succeeded(reply);
    draft->count = 0;
    for (size_t i = 0; status == RKV_OK && i < ranges; i++)
        status = take_presences(draft, range_at(reply, i), addresses, count, error);
    if (status == RKV_OK && changed)
        status = take_config(draft, range_at(reply, ranges), error);
    json_decref(reply);
    if (status != RKV_OK)
        return status;
    if (changed) {
        view->revision = draft->revision;
        view->config = draft->config;
    }
    view->asked_ns = registry->etcd.asked_ns;
    view->count = draft->count;
    memcpy(view->presences, draft->presences, draft->count * sizeof *draft->presences);
    return RKV_OK;
}

bool rkv_registry_has_alarm(struct rkv_registry *registry, unsigned timeout_ms,
                            struct rkv_error *alarm)
{
    json_t *reply = rkv_etcd_status(&registry->etcd, deadline_after(timeout_ms));
    const json_t *errors = json_object_get(reply, "errors");
    bool raised = false;
    for (size_t i = 0; !raised && i < json_array_size(errors); i++) {
        const char *words = json_string_value(json_array_get(errors, i));
        raised = words && strstr(words, "alarm:");
        if (raised && strstr(words, "alarm:NOSPACE"))
            rkv_fail(alarm, RKV_FULL, "etcd takes no writes: " RKV_ETCD_IS_FULL);
        else if (raised)
            rkv_fail(alarm, RKV_FULL, "etcd takes no writes: %.80s; see `etcdctl alarm list`",
                     words);
    }
    json_decref(reply);
    return raised;
}

/* ---- Swapping ---- */

/* A swap that etcd refused may have lost to a duplicate of itself. So this goes back through the
 * marks that were stored after `since`, starting with the newest, which is in `range`. */
static enum rkv_status find_mark(struct rkv_registry *registry, const json_t *range,
                                 const char *mark, uint64_t since, uint64_t deadline_ns,
                                 struct rkv_error *error)
{
    json_t *older = NULL;
    enum rkv_status status = range ? RKV_OK : incomplete(error);
    while (status == RKV_OK) {
        uint64_t revision = rkv_field_or_zero(first_pair(range), "mod_revision");
        struct rkv_bytes value;
        if (revision <= since) {
            status =
                rkv_fail(error, RKV_CONDITION_FAILED, "the cluster config has changed meanwhile");
            break;
        }
        if ((status = rkv_etcd_decode(first_pair(range), &value, error)) != RKV_OK)
            break;
        bool found = rkv_bytes_equal(value, (struct rkv_bytes){mark, strlen(mark)});
        free((void *)value.data);
        if (found)
            break;
        json_decref(older);
        json_t *request = json_pack("{so so}", "key", key(registry, "edit", ""), "revision",
                                    rkv_json_digits(revision - 1));
        status = rkv_etcd_call(&registry->etcd, "kv/range", request, deadline_ns, &older, error);
        range = older;
    }
    json_decref(older);
    if (status == RKV_OK || status == RKV_CONDITION_FAILED)
        return status;
    return rkv_fail_within(error, RKV_UNAVAILABLE, "learn whether the cluster config was stored");
}

enum rkv_status rkv_registry_swap(struct rkv_registry *registry,
                                  const struct rkv_cluster_view *view,
                                  struct rkv_cluster_config *after, unsigned timeout_ms,
                                  struct rkv_error *error)
{
    uint64_t deadline_ns = deadline_after(timeout_ms), random[2];
    uint64_t since = rkv_max((uint64_t)view->revision, registry->etcd.revision);
    enum rkv_status status = rkv_cluster_config_settle(&view->config, after, error);
    if (status != RKV_OK)
        return status;
    randombytes_buf(random, sizeof random);
    char mark[33], *text = rkv_cluster_config_format(after);
    rkv_format(mark, sizeof mark, "%016" PRIx64 "%016" PRIx64, random[0], random[1]);
    json_t *reply, *writes = json_pack("[oo]", put(key(registry, "charter", ""), text, 0),
                                       put(key(registry, "edit", ""), mark, 0));
    free(text);
    status = transact(
        registry, if_changed_at(key(registry, "charter", ""), "EQUAL", (uint64_t)view->revision),
        writes, json_pack("[o]", get(key(registry, "edit", ""))), deadline_ns, &reply, error);
    if (status == RKV_OK && !succeeded(reply))
        status = find_mark(registry, range_at(reply, 0), mark, since, deadline_ns, error);
    json_decref(reply);
    return status;
}

/* ---- This server's presence ---- */

static enum rkv_status take_lease(struct rkv_registry *registry, unsigned ttl_s,
                                  uint64_t deadline_ns, uint64_t *lease, struct rkv_error *error)
{
    json_t *reply, *request = json_pack("{so}", "TTL", rkv_json_digits(ttl_s));
    enum rkv_status status =
        rkv_etcd_call(&registry->etcd, "lease/grant", request, deadline_ns, &reply, error);
    *lease = rkv_field_or_zero(reply, "ID");
    json_decref(reply);
    return status == RKV_OK && !*lease ? incomplete(error) : status;
}

/* Only over what etcd held at its latest answer: a late duplicate of an old request must not
 * replace a newer presence. */
static enum rkv_status store_presence(struct rkv_registry *registry,
                                      const struct rkv_presence *presence, uint64_t lease,
                                      uint64_t deadline_ns, struct rkv_error *error)
{
    char *text = rkv_presence_format(presence);
    enum rkv_status status = RKV_OK;
    for (bool stored = false; status == RKV_OK && !stored;) {
        json_t *reply, *name = key(registry, "servers/", presence->address);
        json_t *writes = json_pack("[o]", put(json_incref(name), text, lease));
        status = transact(registry, if_changed_at(name, "LESS", registry->etcd.revision + 1),
                          writes, json_array(), deadline_ns, &reply, error);
        stored = succeeded(reply);
        json_decref(reply);
    }
    free(text);
    return status;
}

enum rkv_status rkv_registry_announce(struct rkv_registry *registry,
                                      const struct rkv_presence *presence, unsigned ttl_s,
                                      unsigned timeout_ms, struct rkv_error *error)
{
    uint64_t deadline_ns = deadline_after(timeout_ms), lease;
    enum rkv_status status = RKV_NOT_FOUND;
    if (registry->lease && registry->lease_ttl_s == ttl_s)
        status = store_presence(registry, presence, registry->lease, deadline_ns, error);
    if (status != RKV_NOT_FOUND)
        return status;
    /* A lease of another length is left to run out, which it does with no key. */
    status = take_lease(registry, ttl_s, deadline_ns, &lease, error);
    if (status != RKV_OK)
        return status;
    status = store_presence(registry, presence, lease, deadline_ns, error);
    /* After a failure nobody knows which lease holds the key, so neither may be renewed. */
    registry->lease = status == RKV_OK ? lease : 0;
    registry->lease_ttl_s = ttl_s;
    return status;
}

static enum rkv_status call_on_lease(struct rkv_registry *registry, const char *path,
                                     unsigned timeout_ms, json_t **reply, struct rkv_error *error)
{
    return rkv_etcd_call(&registry->etcd, path,
                         json_pack("{so}", "ID", rkv_json_digits(registry->lease)),
                         deadline_after(timeout_ms), reply, error);
}

enum rkv_status rkv_registry_renew(struct rkv_registry *registry, unsigned timeout_ms,
                                   struct rkv_error *error)
{
    json_t *reply = NULL;
    enum rkv_status status =
        registry->lease ? call_on_lease(registry, "lease/keepalive", timeout_ms, &reply, error)
                        : RKV_NOT_FOUND;
    bool ended = status == RKV_NOT_FOUND || (status == RKV_OK && !rkv_field_or_zero(reply, "TTL"));
    json_decref(reply);
    if (!ended)
        return status;
    registry->lease = 0;
    return rkv_fail(error, RKV_NOT_FOUND, "this server's lease in etcd has ended");
}

enum rkv_status rkv_registry_withdraw(struct rkv_registry *registry, unsigned timeout_ms,
                                      struct rkv_error *error)
{
    json_t *reply = NULL;
    enum rkv_status status =
        registry->lease ? call_on_lease(registry, "kv/lease/revoke", timeout_ms, &reply, error)
                        : RKV_OK;
    json_decref(reply);
    if (status != RKV_OK && status != RKV_NOT_FOUND)
        return status;
    registry->lease = 0;
    return RKV_OK;
}
