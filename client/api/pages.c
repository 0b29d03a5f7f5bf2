#include "client/api/pages.h"

#include <stdlib.h>

/* The length of the item at `at`, or 0 if it is malformed. */
static size_t parse_item(struct rkv_bytes page, size_t at, struct rkv_scan_item *item)
{
    if (page.size - at < sizeof *item)
        return 0;
    memcpy(item, (const uint8_t *)page.data + at, sizeof *item);
    size_t bytes = sizeof *item + item->key_bytes + (item->has_value ? item->value_bytes : 0);
    bool fits = item->key_bytes > 0 && item->key_bytes <= RKV_KEY_BYTES_MAX &&
                item->type <= RKV_TYPE_HASH && item->value_bytes <= RKV_VALUE_BYTES_MAX &&
                bytes <= page.size - at;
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

static size_t request_bytes(const struct rkv_page_terms *terms, const struct rkv_scan_pages *pages)
{
    return sizeof(struct rkv_scan_request) + terms->from.size + terms->before.size +
           pages->next_cursor.size;
}

/* Writes request_bytes() to `out`. */
static struct rkv_op make_request(const struct rkv_page_terms *terms,
                                  const struct rkv_scan_pages *pages, uint8_t *out)
{
    struct rkv_scan_request request = {(uint16_t)terms->from.size, (uint16_t)terms->before.size,
                                       (uint16_t)pages->next_cursor.size, 0};
    struct rkv_bytes parts[] = {{&request, sizeof request},
                                rkv_held_bytes(&terms->from),
                                rkv_held_bytes(&terms->before),
                                rkv_held_bytes(&pages->next_cursor)};
    struct rkv_op op = {.flags = terms->flags & ~(uint32_t)RKV_SCAN_ANY_TYPE,
                        .value = {out, 0},
                        .delta = terms->items};
    for (size_t i = 0; i < RKV_COUNT(parts); i++) {
        rkv_copy(out + op.value.size, parts[i]);
        op.value.size += parts[i].size;
    }
    return op;
}

static enum rkv_status keep_page(struct rkv_scan_pages *pages, struct rkv_bytes page)
{
    struct rkv_bytes cursor;
    if (!parse_page(page, &cursor))
        return rkv_fail(rkv_thread_error(), RKV_PROTOCOL,
                        "the server sent a malformed page of keys");
    /* Copied, since the caller may use the client between items. */
    uint8_t *copy = realloc(pages->page, page.size);
    if (!copy)
        return rkv_fail(rkv_thread_error(), RKV_NO_RESOURCES, "no memory for a page of keys");
    rkv_copy(copy, page);
    pages->page = copy;
    pages->fetched_ns = rkv_now_ns();
    pages->page_bytes = page.size;
    pages->page_done = sizeof(uint16_t) + cursor.size;
    rkv_hold(&pages->cursor, rkv_held_bytes(&pages->next_cursor));
    rkv_hold(&pages->next_cursor, cursor);
    pages->last = cursor.size == 0;
    return RKV_OK;
}

enum rkv_status rkv_pages_fetch(struct rkv_client *client, const struct rkv_page_terms *terms,
                                struct rkv_scan_pages *all, size_t count, uint64_t deadline_ns)
{
    struct rkv_op ops[RKV_SHARDS_MAX];
    struct rkv_node *nodes[RKV_SHARDS_MAX];
    struct rkv_scan_pages *asked[RKV_SHARDS_MAX];
    size_t asks = 0, bytes = 0;
    for (size_t i = 0; i < count; i++) {
        if (!rkv_pages_need_fetch(&all[i]))
            continue;
        bytes += request_bytes(terms, &all[i]);
        nodes[asks] = all[i].node;
        asked[asks++] = &all[i];
    }
    if (asks == 0)
        return RKV_OK;
    uint8_t *requests = malloc(bytes);
    if (!requests)
        return rkv_fail(rkv_thread_error(), RKV_NO_RESOURCES, "no memory for a scan");
    for (size_t i = 0, at = 0; i < asks; at += ops[i++].value.size)
        ops[i] = make_request(terms, asked[i], requests + at);
    enum rkv_status status =
        rkv_run_commands(client, RKV_FRAME_SCAN, ops, nodes, asks, deadline_ns);
    free(requests);
    for (size_t i = 0; status == RKV_OK && i < asks; i++)
        status = keep_page(asked[i], ops[i].result.value);
    return status;
}

size_t rkv_pages_peek(const struct rkv_scan_pages *pages, struct rkv_scan_item *item,
                      struct rkv_bytes *key)
{
    *item = (struct rkv_scan_item){0};
    size_t bytes =
        parse_item((struct rkv_bytes){pages->page, pages->page_bytes}, pages->page_done, item);
    *key = (struct rkv_bytes){pages->page + pages->page_done + sizeof *item, item->key_bytes};
    return bytes;
}
