/* Walking the keys, a page at a time. */
#include <stdlib.h>

#include "client/api/client.h"

#define DEFAULT_PAGE_ITEMS 256

struct held_key {
    size_t size;
    uint8_t data[RKV_KEY_BYTES_MAX];
};

struct rkv_scan {
    struct rkv_client *client;
    uint32_t flags, page_items;
    struct held_key from, before;
    struct held_key cursor;      /* that gave the page */
    struct held_key next_cursor; /* that gives the next one */
    bool last;                   /* there is no next one */
    uint8_t *page;
    size_t page_bytes, page_done;
};

static struct rkv_bytes bytes_of(const struct held_key *key)
{
    return (struct rkv_bytes){key->data, key->size};
}

static void hold(struct held_key *key, struct rkv_bytes bytes)
{
    key->size = bytes.size;
    rkv_copy(key->data, bytes);
}

/* The server knows only ranges. A prefix is the range up to the first key that outgrows it. */
static void narrow_to_prefix(struct rkv_scan *scan, struct rkv_bytes prefix)
{
    if (rkv_bytes_compare(prefix, bytes_of(&scan->from)) > 0)
        hold(&scan->from, prefix);
    struct held_key end;
    hold(&end, prefix);
    while (end.size > 0 && end.data[end.size - 1] == UINT8_MAX)
        end.size--;
    if (end.size == 0)
        return;
    end.data[end.size - 1]++;
    if (scan->before.size == 0 || rkv_bytes_compare(bytes_of(&end), bytes_of(&scan->before)) < 0)
        scan->before = end;
}

static enum rkv_status check_options(const struct rkv_scan_options *options)
{
    struct rkv_error *error = rkv_thread_error();
    enum rkv_status status =
        rkv_check_struct(options, sizeof *options, "RKV_SCAN_OPTIONS_INIT", error);
    if (status != RKV_OK)
        return status;
    if (options->flags & ~(uint32_t)(RKV_SCAN_ANY_ORDER | RKV_SCAN_KEYS_ONLY))
        return rkv_fail(error, RKV_INVALID, "the scan's flags 0x%x include unknown ones",
                        options->flags);
    const char *names[] = {"prefix", "from", "before", "cursor"};
    struct rkv_bytes keys[] = {options->prefix, options->from, options->before, options->cursor};
    for (size_t i = 0; i < RKV_COUNT(keys); i++) {
        if (keys[i].size > RKV_KEY_BYTES_MAX || (keys[i].size > 0 && !keys[i].data))
            return rkv_fail(error, RKV_INVALID, "the scan's `%s` is NULL, or over %d bytes",
                            names[i], RKV_KEY_BYTES_MAX);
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
    made->flags = options->flags;
    made->page_items = options->page_items ? options->page_items : DEFAULT_PAGE_ITEMS;
    hold(&made->from, options->from);
    hold(&made->before, options->before);
    hold(&made->cursor, options->cursor);
    hold(&made->next_cursor, options->cursor);
    narrow_to_prefix(made, options->prefix);
    made->last = made->before.size > 0 &&
                 rkv_bytes_compare(bytes_of(&made->from), bytes_of(&made->before)) >= 0;
    *scan = made;
    return RKV_OK;
}

/* The length of the item at `at`, or 0 if it is malformed. */
static size_t parse_item(struct rkv_bytes page, size_t at, struct rkv_scan_item *item)
{
    if (page.size - at < sizeof *item)
        return 0;
    memcpy(item, (const uint8_t *)page.data + at, sizeof *item);
    size_t bytes = sizeof *item + item->key_bytes + (item->has_value ? item->value_bytes : 0);
    bool fits = item->key_bytes > 0 && item->key_bytes <= RKV_KEY_BYTES_MAX &&
                item->value_bytes <= RKV_VALUE_BYTES_MAX && bytes <= page.size - at;
    return fits ? bytes : 0;
}

static bool parse_page(struct rkv_bytes page, struct rkv_bytes *cursor)
{
    uint16_t cursor_bytes;
    if (page.size < sizeof cursor_bytes)
        return false;
    memcpy(&cursor_bytes, page.data, sizeof cursor_bytes);
    size_t at = sizeof cursor_bytes + cursor_bytes;
    if (cursor_bytes > RKV_KEY_BYTES_MAX || at > page.size)
        return false;
    *cursor = (struct rkv_bytes){(const uint8_t *)page.data + sizeof cursor_bytes, cursor_bytes};
    while (at < page.size) {
        struct rkv_scan_item item;
        size_t bytes = parse_item(page, at, &item);
        if (bytes == 0)
            return false;
        at += bytes;
    }
    return true;
}

static enum rkv_status fetch_page(struct rkv_scan *scan, uint64_t deadline_ns)
{
    struct rkv_scan_request request = {(uint16_t)scan->from.size, (uint16_t)scan->before.size,
                                       (uint16_t)scan->next_cursor.size, 0};
    struct rkv_bytes parts[] = {{&request, sizeof request},
                                bytes_of(&scan->from),
                                bytes_of(&scan->before),
                                bytes_of(&scan->next_cursor)};
    uint8_t data[sizeof request + 3 * (size_t)RKV_KEY_BYTES_MAX];
    struct rkv_op op = {.flags = scan->flags, .value = {data, 0}, .delta = scan->page_items};
    for (size_t i = 0; i < RKV_COUNT(parts); i++) {
        rkv_copy(data + op.value.size, parts[i]);
        op.value.size += parts[i].size;
    }
    enum rkv_status status = rkv_run_command(scan->client, RKV_FRAME_SCAN, &op, deadline_ns);
    if (status != RKV_OK)
        return status;

    struct rkv_bytes page = op.result.value;
    struct rkv_bytes cursor;
    if (!parse_page(page, &cursor))
        return rkv_fail(rkv_thread_error(), RKV_PROTOCOL,
                        "the server sent a malformed page of keys");
    /* Copied, since the caller may use the client between items. */
    uint8_t *copy = realloc(scan->page, page.size);
    if (!copy)
        return rkv_fail(rkv_thread_error(), RKV_NO_RESOURCES, "no memory for a page of keys");
    rkv_copy(copy, page);
    scan->page = copy;
    scan->page_bytes = page.size;
    scan->page_done = sizeof(uint16_t) + cursor.size;
    scan->cursor = scan->next_cursor;
    hold(&scan->next_cursor, cursor);
    scan->last = cursor.size == 0;
    return RKV_OK;
}

/* Gives the page's next item. RKV_NOT_FOUND if its key has gone since the page was made. */
static enum rkv_status take_item(struct rkv_scan *scan, uint64_t deadline_ns, struct rkv_bytes *key,
                                 struct rkv_result *result)
{
    struct rkv_scan_item item = {0};
    size_t bytes =
        parse_item((struct rkv_bytes){scan->page, scan->page_bytes}, scan->page_done, &item);
    const uint8_t *data = scan->page + scan->page_done + sizeof item;
    struct rkv_op op = {.size = sizeof op, .kind = RKV_OP_GET, .key = {data, item.key_bytes}};
    op.result = (struct rkv_result){
        .value_size = item.value_bytes, .version = item.version, .ttl_ms = item.ttl_ms};
    if (!(scan->flags & RKV_SCAN_KEYS_ONLY)) {
        enum rkv_status status = RKV_OK;
        if (item.has_value)
            op.result.value = (struct rkv_bytes){data + item.key_bytes, item.value_bytes};
        else
            status = rkv_run_until(scan->client, &op, 1, deadline_ns);
        if (status != RKV_OK)
            return status;
    }
    scan->page_done += bytes;
    if (op.result.status == RKV_OK) {
        *key = op.key;
        if (result)
            *result = op.result;
    }
    return op.result.status;
}

enum rkv_status rkv_scan_next(struct rkv_scan *scan, struct rkv_bytes *key, struct rkv_result *item)
{
    if (!scan || !key)
        return rkv_fail(rkv_thread_error(), RKV_INVALID, "rkv_scan_next() needs a scan and a key");
    if (!rkv_usable(scan->client))
        return rkv_refuse_client(scan->client);
    uint64_t deadline_ns = rkv_deadline(scan->client);
    for (;;) {
        enum rkv_status status;
        if (scan->page_done < scan->page_bytes) {
            status = take_item(scan, deadline_ns, key, item);
            if (status != RKV_NOT_FOUND)
                return status;
        } else if (scan->last) {
            return RKV_NOT_FOUND;
        } else {
            status = fetch_page(scan, deadline_ns);
            if (status != RKV_OK)
                return status;
        }
        if (scan->page_done == scan->page_bytes && !scan->last && rkv_now_ns() >= deadline_ns)
            return rkv_fail(rkv_thread_error(), RKV_TIMEOUT,
                            "the scan found no key in time; call again to go on");
    }
}

struct rkv_bytes rkv_scan_cursor(const struct rkv_scan *scan)
{
    if (!scan)
        return (struct rkv_bytes){0};
    bool page_ended = scan->page_done == scan->page_bytes && !scan->last;
    return bytes_of(page_ended ? &scan->next_cursor : &scan->cursor);
}

void rkv_scan_close(struct rkv_scan *scan)
{
    if (scan)
        free(scan->page);
    free(scan);
}
