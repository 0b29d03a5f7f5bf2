/* Listing and changing the namespaces. Each shard has a catalog of its own, and the client takes a
 * change to all of them; docs/internals/protocol.md argues why that is enough.
 *
 * The first shard decides between clients: a new generation is offered to it alone, and to the
 * others only once it has taken one. Any client finishes a change that it finds half done. */
#include <errno.h>
#include <stdlib.h>
#include <sys/random.h>

#include "client/api/survey.h"
#include "common/base/text.h"

/* Between surveys. */
#define PAUSE_NS_MIN (250 * RKV_NS_PER_US)
#define PAUSE_NS_MAX (10 * RKV_NS_PER_MS)

struct change {
    /* Edits `next`, a copy of the settled catalog. RKV_UNCHANGED if it is as wanted already. */
    enum rkv_status (*edit)(struct change *change);
    struct rkv_namespace_name names[2];
    uint64_t quota_bytes;
    uint32_t random;
    uint32_t first_id; /* what the first name stood for before the change; 0 until that is known */

    struct rkv_catalog_survey survey;
    struct rkv_catalog next;
    struct rkv_catalog_bytes offer;
};

/* ---- The edits */

static struct rkv_catalog_entry *entry_named(struct change *change, unsigned which,
                                             enum rkv_status *status)
{
    return rkv_catalog_edit(&change->next, &change->names[which], status, rkv_thread_error());
}

/* `others_bytes` is what the other namespaces are promised. */
static enum rkv_status check_room(const struct change *change, uint64_t others_bytes)
{
    uint64_t room_bytes = change->survey.room_bytes;
    if (others_bytes + change->quota_bytes <= room_bytes)
        return RKV_OK;
    return rkv_fail(rkv_thread_error(), RKV_FULL,
                    "%s is more than the %s that other namespaces leave of %s %s; give less, or "
                    "resize or drop another",
                    rkv_size_text(change->quota_bytes).text,
                    rkv_size_text(room_bytes - rkv_min(room_bytes, others_bytes)).text,
                    change->survey.shards > 1 ? "the smallest shard's" : "the server's",
                    rkv_size_text(room_bytes).text);
}

static enum rkv_status resize(struct change *change)
{
    enum rkv_status status;
    struct rkv_catalog_entry *entry = entry_named(change, 0, &status);
    if (!entry)
        return status;
    uint64_t before = entry->quota_bytes;
    uint64_t others_bytes = rkv_catalog_quota_bytes(&change->next) - before;
    entry->quota_bytes = change->quota_bytes;
    if (before == change->quota_bytes)
        return RKV_UNCHANGED;
    return before > change->quota_bytes ? RKV_OK : check_room(change, others_bytes);
}

static enum rkv_status create(struct change *change)
{
    struct rkv_catalog *next = &change->next;
    /* A database exists already, so this only gives it a quota of its own. */
    struct rkv_catalog_entry found = rkv_catalog_entry_named(next, change->names[0].text);
    if (rkv_database_named(found.name.text) && (!found.quota_bytes || change->first_id)) {
        change->first_id = found.id;
        return resize(change);
    }
    unsigned number = rkv_catalog_find(next, change->names[0].text);
    if (number && (next->entries[number].id ^ change->random) < RKV_NAMESPACE_NUMBERS)
        return RKV_UNCHANGED;
    if (number)
        return rkv_fail(rkv_thread_error(), RKV_CONDITION_FAILED,
                        "the namespace \"%s\" exists already", change->names[0].text);
    enum rkv_status status = check_room(change, rkv_catalog_quota_bytes(next));
    return status == RKV_OK ? rkv_catalog_add(next, change->names, change->quota_bytes,
                                              change->random, rkv_thread_error())
                            : status;
}

static bool is_named(const struct rkv_catalog *catalog, uint32_t id, const char *name)
{
    unsigned number = rkv_catalog_find(catalog, name);
    return number && catalog->entries[number].id == id;
}

static enum rkv_status drop(struct change *change)
{
    if (change->first_id) {
        struct rkv_catalog_entry was =
            rkv_catalog_entry_at(&change->next, rkv_namespace_number(change->first_id));
        if (was.id != change->first_id || !rkv_entry_is_named(&was))
            return RKV_UNCHANGED;
    }
    enum rkv_status status;
    struct rkv_catalog_entry *entry = entry_named(change, 0, &status);
    if (!entry)
        return status;
    change->first_id = entry->id;
    return rkv_catalog_drop(&change->next, entry, change->random, rkv_thread_error());
}

static enum rkv_status swap(struct change *change)
{
    if (change->first_id && is_named(&change->next, change->first_id, change->names[1].text))
        return RKV_UNCHANGED;
    enum rkv_status status;
    struct rkv_catalog_entry *first = entry_named(change, 0, &status);
    struct rkv_catalog_entry *second = first ? entry_named(change, 1, &status) : NULL;
    if (!second)
        return status;
    change->first_id = first->id;
    first->name = change->names[1];
    second->name = change->names[0];
    if (change->survey.shards > 1)
        first->state = second->state = RKV_CATALOG_SWAPPING;
    return RKV_OK;
}

/* A swap that is given again after an interruption is finished, and not undone. */
static void adopt_unfinished_swap(struct change *change)
{
    const struct rkv_catalog_survey *survey = &change->survey;
    unsigned first = rkv_catalog_find(&survey->newest, change->names[0].text);
    unsigned second = rkv_catalog_find(&survey->newest, change->names[1].text);
    if (change->edit == swap && survey->swapping[first] && survey->swapping[second])
        change->first_id = survey->newest.entries[second].id;
}

/* ---- Taking one to the shards */

/* Sets `next`, and to how many shards it goes. RKV_UNCHANGED once all have the change. */
static enum rkv_status plan(struct change *change, unsigned *shards)
{
    const struct rkv_catalog_survey *survey = &change->survey;
    struct rkv_catalog *next = &change->next;
    *next = survey->newest;
    *shards = survey->shards;
    if (!survey->unanimous)
        return RKV_OK;
    bool swapping = rkv_catalog_has(next, RKV_CATALOG_SWAPPING);
    next->generation++;
    for (unsigned number = 1; number <= RKV_NAMESPACES_MAX; number++) {
        struct rkv_catalog_entry *entry = &next->entries[number];
        if (entry->state == RKV_CATALOG_SWAPPING)
            entry->state = RKV_CATALOG_LIVE;
        /* Two clients that end a swap must offer the same. */
        if (!swapping && survey->counts[number].emptied == survey->shards)
            *entry = (struct rkv_catalog_entry){0};
    }
    if (swapping)
        return RKV_OK;
    /* A swap that one shard took and another refused would leave its names serving no one. */
    *shards = survey->refusal ? 0 : 1;
    return change->edit(change);
}

static enum rkv_status fail_late(const struct rkv_catalog_survey *survey)
{
    if (!survey->refusal)
        return rkv_fail(rkv_thread_error(), RKV_TIMEOUT, "a shard did not take it in time");
    return rkv_fail(rkv_thread_error(), survey->refusal, "the namespaces cannot change while %s",
                    survey->refusal == RKV_BUSY
                        ? "slots or a primary's role are moving; try again afterwards"
                        : "a shard refuses writes; see `kvctl cluster status`");
}

static enum rkv_status fail_midway(const struct change *change, enum rkv_status status)
{
    return rkv_fail_within(rkv_thread_error(), status, "%s",
                           change->edit == swap
                               ? "the swap may be half done; if clients of its namespaces are told "
                                 "so, give it again to finish it"
                               : "the change may have reached only some shards; give it again");
}

static enum rkv_status carry_out(struct rkv_client *client, struct change *change)
{
    uint64_t deadline_ns = rkv_deadline(client), pause_ns = 0;
    struct rkv_catalog_survey *survey = &change->survey;
    enum rkv_status status =
        rkv_survey_catalogs(client, (struct rkv_bytes){0}, 0, deadline_ns, survey);
    if (status != RKV_OK)
        return status;
    if (survey->settings_differ)
        return rkv_fail(rkv_thread_error(), RKV_INVALID,
                        "the shards were started with different --namespaces; give each the same");
    adopt_unfinished_swap(change);
    uint64_t first_generation = survey->newest.generation;
    for (bool offered = false;;) {
        unsigned shards;
        if ((status = plan(change, &shards)) != RKV_OK)
            return status == RKV_UNCHANGED ? RKV_OK : status;
        offered |= shards > 0;
        status = rkv_survey_catalogs(client, rkv_catalog_encode(&change->next, &change->offer),
                                     shards, deadline_ns, survey);
        /* A shard that was busy is asked again. The survey is then as it was. */
        if (status == RKV_BUSY && rkv_now_ns() < deadline_ns)
            status = RKV_OK;
        else if (status == RKV_OK && rkv_now_ns() >= deadline_ns)
            status = fail_late(survey);
        if (status == RKV_OK) {
            pause_ns = rkv_next_backoff(pause_ns, PAUSE_NS_MIN, PAUSE_NS_MAX);
            status = rkv_pause_call(client, rkv_now_ns() + pause_ns);
        }
        bool refused = (status == RKV_DENIED || status == RKV_FULL || status == RKV_BUSY) &&
                       survey->newest.generation == first_generation;
        if (status != RKV_OK)
            return refused || !offered ? status : fail_midway(change, RKV_OUTCOME_UNKNOWN);
    }
}

/* The change may close the connections of a client that is in a namespace, so it gets others. */
static enum rkv_status carry_out_aside(struct rkv_client *client, struct change *change)
{
    const char *current;
    enum rkv_status status = rkv_current_url(client, &current);
    if (status != RKV_OK)
        return status;
    char *url = strndup(current, rkv_url_bytes_before_namespace(current));
    if (!url)
        return rkv_fail(rkv_thread_error(), RKV_NO_RESOURCES, "no memory for an address");
    struct rkv_options options = client->router.nodes[0]->options;
    options.flags |= RKV_LAZY_CONNECT | RKV_NO_TOKEN_CACHE;
    options.timeout_ms = client->timeout_ms;
    struct rkv_client *aside = NULL;
    status = rkv_connect(url, &options, &aside);
    if (status == RKV_OK)
        status = carry_out(aside, change);
    rkv_close(aside);
    free(url);
    return status;
}

static enum rkv_status read_name(const char *text, struct rkv_namespace_name *name)
{
    struct rkv_error *error = rkv_thread_error();
    if (!text)
        return rkv_fail(error, RKV_INVALID, "a namespace's name is NULL");
    if (strcmp(text, RKV_DEFAULT_NAMESPACE) == 0)
        return rkv_fail(error, RKV_INVALID,
                        "the namespace \"" RKV_DEFAULT_NAMESPACE "\" always exists, has the memory "
                        "that the others leave, and keeps its name");
    return rkv_namespace_name_parse((struct rkv_bytes){text, strlen(text)}, name, error);
}

static enum rkv_status make_change(struct rkv_client *client,
                                   enum rkv_status (*edit)(struct change *), const char *name,
                                   const char *other, uint64_t quota_bytes)
{
    struct rkv_error *error = rkv_thread_error();
    if (!rkv_usable(client))
        return rkv_refuse_client(client);
    struct change *change = calloc(1, sizeof *change);
    if (!change)
        return rkv_fail(error, RKV_NO_RESOURCES, "no memory for a change of the namespaces");
    change->edit = edit;
    change->quota_bytes = quota_bytes;
    enum rkv_status status = read_name(name, &change->names[0]);
    if (status == RKV_OK && edit == swap)
        status = read_name(other, &change->names[1]);
    if (status == RKV_OK && strcmp(change->names[0].text, change->names[1].text) == 0)
        status = rkv_fail(error, RKV_INVALID, "a namespace cannot be swapped with itself");
    if (status == RKV_OK && (edit == create || edit == resize))
        status = rkv_check_quota(quota_bytes, error);
    if (status == RKV_OK &&
        getrandom(&change->random, sizeof change->random, 0) != sizeof change->random)
        status = rkv_fail_errno(error, RKV_NO_RESOURCES, errno, "draw an id for a namespace");
    if (status == RKV_OK && client->router.alone &&
        rkv_await_nodes(client, rkv_deadline(client)) == RKV_OK && !client->router.sole &&
        (!client->router.map || client->router.map->count > 1))
        status = rkv_fail(error, RKV_INVALID,
                          "every shard must hear of a change of the namespaces, and this address "
                          "reaches one alone; use rkv://HOST:PORT");
    if (status == RKV_OK)
        status =
            rkv_in_namespace(client) ? carry_out_aside(client, change) : carry_out(client, change);
    free(change);
    return status;
}

enum rkv_status rkv_create_namespace(struct rkv_client *client, const char *name,
                                     uint64_t memory_bytes)
{
    return make_change(client, create, name, NULL, memory_bytes);
}

enum rkv_status rkv_resize_namespace(struct rkv_client *client, const char *name,
                                     uint64_t memory_bytes)
{
    return make_change(client, resize, name, NULL, memory_bytes);
}

enum rkv_status rkv_drop_namespace(struct rkv_client *client, const char *name)
{
    return make_change(client, drop, name, NULL, 0);
}

enum rkv_status rkv_swap_namespaces(struct rkv_client *client, const char *first,
                                    const char *second)
{
    return make_change(client, swap, first, second, 0);
}

/* ---- Listing */

static int compare_names(const void *left, const void *right)
{
    const struct rkv_namespace *a = left, *b = right;
    return strcmp(a->name, b->name);
}

static size_t list(const struct rkv_catalog_survey *survey, struct rkv_namespace *namespaces)
{
    size_t count = 0;
    for (unsigned number = 0; number <= RKV_NAMESPACES_MAX; number++) {
        struct rkv_catalog_entry entry = rkv_catalog_entry_at(&survey->newest, number);
        const struct rkv_namespace_counts *counts = &survey->counts[number];
        if (number && (!rkv_entry_is_named(&entry) || counts->emptied == survey->shards))
            continue;
        struct rkv_namespace *listed = &namespaces[count++];
        *listed = (struct rkv_namespace){
            .id = entry.id,
            .shards = (uint16_t)survey->shards,
            .settled = survey->unanimous && !survey->settings_differ && !survey->swapping[number],
            .memory_bytes = rkv_catalog_quota_of(&survey->newest, number, survey->room_bytes),
            .used_bytes = counts->bytes,
            .keys = counts->keys,
            .hits = counts->hits,
            .misses = counts->misses,
            .evictions = counts->evictions};
        rkv_format(listed->name, sizeof listed->name, "%s",
                   number ? entry.name.text : RKV_DEFAULT_NAMESPACE);
    }
    qsort(namespaces + 1, count - 1, sizeof *namespaces, compare_names);
    return count;
}

enum rkv_status rkv_list_namespaces(struct rkv_client *client,
                                    const struct rkv_namespace **namespaces, size_t *count)
{
    struct rkv_error *error = rkv_thread_error();
    if (!rkv_usable(client))
        return rkv_refuse_client(client);
    if (!namespaces || !count)
        return rkv_fail(error, RKV_INVALID, "rkv_list_namespaces() was given a NULL pointer");
    struct rkv_catalog_survey *survey = malloc(sizeof *survey);
    if (!survey)
        return rkv_fail(error, RKV_NO_RESOURCES, "no memory for a list of namespaces");
    enum rkv_status status =
        rkv_survey_catalogs(client, (struct rkv_bytes){0}, 0, rkv_deadline(client), survey);
    struct rkv_namespace *listed =
        status == RKV_OK ? rkv_pool_take(&client->lent, RKV_NAMESPACE_NUMBERS * sizeof *listed)
                         : NULL;
    if (listed) {
        *count = list(survey, listed);
        *namespaces = listed;
    } else if (status == RKV_OK) {
        status = rkv_fail(error, RKV_NO_RESOURCES, "no memory for a list of namespaces");
    }
    free(survey);
    return status;
}
