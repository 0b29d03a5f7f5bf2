/* Walking the keys. An ordered scan of a cluster merges the shards' pages, and its cursor is its
 * last key. Any other goes through one server after another, and has that server's cursor.
 * A scan of an etcd cluster is always ordered, so that it can go on from that key by a new map. */
#include <stdlib.h>

#include "client/api/pages.h"

#define DEFAULT_PAGE_ITEMS 256
#define MARK_BYTES 2 /* before one shard's cursor: which it is, and of how many */

struct rkv_scan {
    struct rkv_client *client;
    struct rkv_page_terms terms;
    struct rkv_scan_pages *pages; /* for each node, from the first rkv_scan_next() on */
    unsigned count;
    uint32_t epoch;        /* the router's, when the pages were made */
    uint32_t namespace_id; /* 0 until a page has come from a named one */
    bool merges;
    unsigned at; /* the one being read, unless it merges */
    size_t cursor_bytes;
    uint8_t cursor[MARK_BYTES + RKV_KEY_BYTES_MAX];
};

static void set_cursor(struct rkv_scan *scan, size_t offset, struct rkv_bytes bytes)
{
    rkv_copy(scan->cursor + offset, bytes);
    scan->cursor_bytes = offset + bytes.size;
}

/* The server knows only ranges. A prefix is the range up to the first key that outgrows it. */
static void narrow_to_prefix(struct rkv_page_terms *terms, struct rkv_bytes prefix)
{
    if (rkv_bytes_compare(prefix, rkv_held_bytes(&terms->from)) > 0)
        rkv_hold(&terms->from, prefix);
    struct rkv_held_key end;
    rkv_hold(&end, prefix);
    while (end.size > 0 && end.data[end.size - 1] == UINT8_MAX)
        end.size--;
    if (end.size == 0)
        return;
    end.data[end.size - 1]++;
    if (terms->before.size == 0 ||
        rkv_bytes_compare(rkv_held_bytes(&end), rkv_held_bytes(&terms->before)) < 0)
        terms->before = end;
}

static enum rkv_status check_options(const struct rkv_scan_options *options)
{
    struct rkv_error *error = rkv_thread_error();
    enum rkv_status status =
        rkv_check_struct(options, sizeof *options, "RKV_SCAN_OPTIONS_INIT", error);
    if (status != RKV_OK)
        return status;
    if (options->flags & ~(uint32_t)(RKV_SCAN_ANY_ORDER | RKV_SCAN_KEYS_ONLY | RKV_SCAN_ANY_TYPE))
        return rkv_fail(error, RKV_INVALID, "the scan's flags 0x%x include unknown ones",
                        options->flags);
    const char *names[] = {"prefix", "from", "before", "cursor"};
    struct rkv_bytes keys[] = {options->prefix, options->from, options->before, options->cursor};
    for (size_t i = 0; i < RKV_COUNT(keys); i++) {
        size_t most = RKV_KEY_BYTES_MAX + (i == RKV_COUNT(keys) - 1 ? MARK_BYTES : 0);
        if (keys[i].size > most || (keys[i].size > 0 && !keys[i].data))
            return rkv_fail(error, RKV_INVALID, "the scan's `%s` is NULL, or over %zu bytes",
                            names[i], most);
    }
    return RKV_OK;
}

enum rkv_status rkv_scan_open(struct rkv_client *client, const struct rkv_scan_options *options,
                              struct rkv_scan **scan)
{
    static const struct rkv_scan_options defaults = RKV_SCAN_OPTIONS_INIT;
    if (!rkv_usable(client))
        return rkv_refuse_client(client);
    if (!scan)
        return rkv_fail(rkv_thread_error(), RKV_INVALID, "rkv_scan_open() needs a result");
    options = options ? options : &defaults;
    enum rkv_status status = check_options(options);
    if (status != RKV_OK)
        return status;
    struct rkv_scan *made = calloc(1, sizeof *made);
    if (!made)
        return rkv_fail(rkv_thread_error(), RKV_NO_RESOURCES, "no memory for a scan");
    made->client = client;
    struct rkv_page_terms *terms = &made->terms;
    terms->flags = options->flags;
    terms->items = options->page_items ? options->page_items : DEFAULT_PAGE_ITEMS;
    rkv_hold(&terms->from, options->from);
    rkv_hold(&terms->before, options->before);
    narrow_to_prefix(terms, options->prefix);
    set_cursor(made, 0, options->cursor);
    *scan = made;
    return RKV_OK;
}

static void drop_pages(struct rkv_scan *scan)
{
    for (unsigned i = 0; i < scan->count; i++)
        free(scan->pages[i].page);
    free(scan->pages);
    scan->pages = NULL;
    scan->count = 0;
}

static enum rkv_status begin(struct rkv_scan *scan, uint64_t deadline_ns)
{
    const struct rkv_router *router = &scan->client->router;
    drop_pages(scan);
    enum rkv_status status = rkv_await_owners(scan->client, deadline_ns);
    if (status != RKV_OK)
        return status;
    struct rkv_node *nodes[RKV_SHARDS_MAX];
    unsigned count = rkv_router_owners(router, nodes);
    RKV_ASSERT(count > 0);
    scan->epoch = rkv_router_epoch(router);
    if (scan->epoch)
        scan->terms.flags &= ~(uint32_t)RKV_SCAN_ANY_ORDER;
    scan->merges = (count > 1 || scan->epoch) && !(scan->terms.flags & RKV_SCAN_ANY_ORDER);
    struct rkv_bytes cursor = {scan->cursor, scan->cursor_bytes};
    bool fits = true;
    if (count > 1 && !scan->merges && cursor.size > 0) {
        scan->at = scan->cursor[0];
        fits = cursor.size >= MARK_BYTES && scan->cursor[1] == count && scan->at < count;
        cursor = (struct rkv_bytes){scan->cursor + MARK_BYTES, cursor.size - MARK_BYTES};
    }
    if (!fits || cursor.size > RKV_KEY_BYTES_MAX)
        return rkv_fail(rkv_thread_error(), RKV_INVALID,
                        "the cursor did not come from such a scan of these servers");
    scan->pages = calloc(count, sizeof *scan->pages);
    if (!scan->pages)
        return rkv_fail(rkv_thread_error(), RKV_NO_RESOURCES, "no memory for a scan");
    scan->count = count;
    for (unsigned i = 0; i < scan->count; i++) {
        scan->pages[i].node = nodes[i];
        if (scan->merges || i == scan->at)
            rkv_hold(&scan->pages[i].next_cursor, cursor);
    }
    return RKV_OK;
}

/* Passes the servers that have no more, and brings the cursor up to date. */
static void move_on(struct rkv_scan *scan)
{
    if (scan->merges)
        return;
    const struct rkv_scan_pages *pages = &scan->pages[scan->at];
    for (; scan->at + 1 < scan->count && pages->last && !rkv_pages_have_item(pages); pages++)
        scan->at++;
    scan->cursor[0] = (uint8_t)scan->at;
    scan->cursor[1] = (uint8_t)scan->count;
    set_cursor(scan, scan->count > 1 ? MARK_BYTES : 0,
               rkv_held_bytes(rkv_pages_need_fetch(pages) ? &pages->next_cursor : &pages->cursor));
}

/* Which of these has the next key. NULL if they all have ended, or one *needs_fetch to tell. */
static struct rkv_scan_pages *choose(struct rkv_scan_pages *pages, size_t count, bool *needs_fetch)
{
    struct rkv_scan_pages *chosen = NULL;
    struct rkv_bytes least = {0};
    for (size_t i = 0; i < count; i++) {
        *needs_fetch = rkv_pages_need_fetch(&pages[i]);
        if (*needs_fetch)
            return NULL;
        if (!rkv_pages_have_item(&pages[i]))
            continue;
        struct rkv_scan_item item;
        struct rkv_bytes key;
        rkv_pages_peek(&pages[i], &item, &key);
        if (!chosen || rkv_bytes_compare(key, least) < 0) {
            chosen = &pages[i];
            least = key;
        }
    }
    return chosen;
}

/* Gives the page's next item. RKV_NOT_FOUND if its key has gone since the page was made.
 * That, RKV_CORRUPT and RKV_WRONG_TYPE pass the item; other failures leave it for the next call. */
static enum rkv_status take_item(struct rkv_scan *scan, struct rkv_scan_pages *pages,
                                 uint64_t deadline_ns, struct rkv_bytes *key,
                                 struct rkv_result *result)
{
    struct rkv_scan_item item;
    struct rkv_op op = {.size = sizeof op,
                        .kind = RKV_OP_GET,
                        .flags = scan->terms.flags & RKV_SCAN_ANY_TYPE ? RKV_ANY_TYPE : 0};
    size_t bytes = rkv_pages_peek(pages, &item, &op.key);
    op.result = (struct rkv_result){.type = item.type,
                                    .value_size = item.value_bytes,
                                    .version = item.version,
                                    .ttl_ms = item.ttl_ms};
    if (item.ttl_ms) {
        uint64_t age_ms = (rkv_now_ns() - pages->fetched_ns) / RKV_NS_PER_MS;
        op.result.ttl_ms -= rkv_min(age_ms, item.ttl_ms - 1); /* 0 would mean no TTL */
    }
    /* While a slot moves, two servers have its keys. */
    if (scan->epoch && rkv_router_node(&scan->client->router, op.key) != pages->node) {
        pages->page_done += bytes;
        return RKV_NOT_FOUND;
    }
    if (!(scan->terms.flags & RKV_SCAN_KEYS_ONLY)) {
        enum rkv_status status = RKV_OK;
        if (item.type != RKV_TYPE_STRING && !op.flags)
            op.result.status = rkv_fail(rkv_thread_error(), RKV_WRONG_TYPE,
                                        "the key holds a hash, and the scan takes only strings");
        else if (item.has_value)
            op.result.value =
                (struct rkv_bytes){(const uint8_t *)op.key.data + op.key.size, item.value_bytes};
        else
            status = rkv_run_until(scan->client, &op, 1, deadline_ns);
        if (status != RKV_OK && op.result.status != RKV_CORRUPT &&
            op.result.status != RKV_WRONG_TYPE)
            return status;
    }
    pages->page_done += bytes;
    if (scan->merges)
        set_cursor(scan, 0, op.key);
    if (op.result.status != RKV_NOT_FOUND)
        *key = op.key;
    if (op.result.status == RKV_OK && result)
        *result = op.result;
    return op.result.status;
}

static enum rkv_status fail_swapped(void)
{
    return rkv_fail(rkv_thread_error(), RKV_CANCELLED,
                    "the namespace has been swapped or dropped since the scan began; begin again");
}

/* The other namespace has other keys, and with no disk another order too. */
static bool was_swapped(const struct rkv_scan *scan)
{
    uint32_t id = scan->client->router.own_namespace.id;
    return scan->namespace_id && scan->namespace_id != id;
}

enum rkv_status rkv_scan_next(struct rkv_scan *scan, struct rkv_bytes *key, struct rkv_result *item)
{
    if (!scan || !key)
        return rkv_fail(rkv_thread_error(), RKV_INVALID, "rkv_scan_next() needs a scan and a key");
    *key = (struct rkv_bytes){0};
    if (!rkv_usable(scan->client))
        return rkv_refuse_client(scan->client);
    const struct rkv_page_terms *terms = &scan->terms;
    if (terms->before.size > 0 &&
        rkv_bytes_compare(rkv_held_bytes(&terms->from), rkv_held_bytes(&terms->before)) >= 0)
        return RKV_NOT_FOUND;
    if (was_swapped(scan))
        return fail_swapped();
    uint64_t deadline_ns = rkv_deadline(scan->client);
    const struct rkv_router *router = &scan->client->router;
    for (bool tried = false;; tried = true) {
        bool current = scan->pages && scan->epoch == rkv_router_epoch(router);
        enum rkv_status status = current ? RKV_OK : begin(scan, deadline_ns);
        if (status != RKV_OK)
            return status;
        RKV_ASSERT(scan->pages);
        struct rkv_scan_pages *first = &scan->pages[scan->at];
        size_t count = scan->merges ? scan->count : 1;
        bool needs_fetch = false;
        struct rkv_scan_pages *chosen = choose(first, count, &needs_fetch);
        if (!chosen && !needs_fetch)
            return RKV_NOT_FOUND;
        if (!chosen && tried && rkv_now_ns() >= deadline_ns)
            return rkv_fail(rkv_thread_error(), RKV_TIMEOUT,
                            "the scan found no key in time; call again to go on");
        uint32_t changes = router->own_namespace.changes;
        status = chosen ? take_item(scan, chosen, deadline_ns, key, item)
                        : rkv_pages_fetch(scan->client, terms, first, count, deadline_ns);
        /* An idle client hears of an earlier swap only now, and cannot tell which side these are
         * from. */
        if (!scan->namespace_id && changes != router->own_namespace.changes) {
            drop_pages(scan);
            continue;
        }
        move_on(scan);
        if (!scan->namespace_id && status == RKV_OK)
            scan->namespace_id = router->own_namespace.id;
        if (was_swapped(scan)) {
            *key = (struct rkv_bytes){0};
            return fail_swapped();
        }
        bool overtaken = status == RKV_WRONG_SHARD && scan->epoch != rkv_router_epoch(router);
        if (!overtaken && status != (chosen ? RKV_NOT_FOUND : RKV_OK))
            return status;
    }
}

struct rkv_bytes rkv_scan_cursor(const struct rkv_scan *scan)
{
    return scan ? (struct rkv_bytes){scan->cursor, scan->cursor_bytes} : (struct rkv_bytes){0};
}

void rkv_scan_close(struct rkv_scan *scan)
{
    if (!scan)
        return;
    drop_pages(scan);
    free(scan);
}
