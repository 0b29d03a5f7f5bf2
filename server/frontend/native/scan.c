/* A scan's frame, and the page that answers it. */
#include <stdlib.h>

#include "server/frontend/native/handlers.h"
#include "server/frontend/native/namespaces.h"

/* A page ends once it is past either of these. */
#define PAGE_BYTES (256 * RKV_KIB)
#define PAGE_ITEMS_MAX 4096

#define CURSOR_ROOM (sizeof(uint16_t) + RKV_KEY_BYTES_MAX)

/* call->memory, with the reply growing in `bytes`, which is call->more_memory. */
struct scan {
    struct rkv_scan_page page;
    struct rkv_call *call;
    uint64_t items_left;
    size_t used, capacity;
    bool failed;
    struct rkv_stored_key from, before;
};

static uint8_t *extend(struct scan *scan, size_t bytes)
{
    if (scan->used + bytes > scan->capacity) {
        size_t capacity = rkv_max(2 * scan->capacity, scan->used + bytes + 4096);
        void *larger = realloc(scan->call->more_memory, capacity);
        if (!larger) {
            scan->failed = true;
            return NULL;
        }
        scan->call->more_memory = larger;
        scan->capacity = capacity;
    }
    scan->used += bytes;
    return (uint8_t *)scan->call->more_memory + scan->used - bytes;
}

static bool add_item(struct rkv_scan_page *page, const struct rkv_disk_item *item)
{
    struct scan *scan = RKV_CONTAINER(page, struct scan, page);
    struct rkv_bytes key = rkv_key_shown(item->key);
    struct rkv_scan_item header = {
        .version = item->version,
        .ttl_ms = rkv_ttl_left_ms(item->expiry_ms),
        .value_bytes = (uint32_t)item->value_bytes,
        .key_bytes = (uint16_t)key.size,
        .has_value = page->with_values && !item->damage && item->value.size == item->value_bytes,
        .type = (uint8_t)item->type,
    };
    size_t value_bytes = header.has_value ? item->value.size : 0;
    uint8_t *out = extend(scan, sizeof header + key.size + value_bytes);
    if (!out)
        return false;
    memcpy(out, &header, sizeof header);
    rkv_copy(out + sizeof header, key);
    rkv_copy(out + sizeof header + key.size, (struct rkv_bytes){item->value.data, value_bytes});
    scan->items_left -= scan->items_left > 0;
    return scan->items_left && scan->used < PAGE_BYTES;
}

static void answer(struct rkv_call *call)
{
    struct scan *scan = call->memory;
    enum rkv_status status = rkv_call_check_epoch(call);
    if (status == RKV_OK && (scan->failed || !extend(scan, 0)))
        status = rkv_fail_no_memory(&call->request.error);
    if (status != RKV_OK) {
        rkv_call_fail(call, status);
        return;
    }
    /* The cursor is known last but sent first, so the items left room for the longest. */
    struct rkv_bytes cursor = {scan->page.cursor, scan->page.cursor_bytes};
    cursor = scan->page.with_marked ? rkv_key_shown(cursor) : cursor;
    uint16_t cursor_bytes = (uint16_t)cursor.size;
    size_t start = CURSOR_ROOM - sizeof cursor_bytes - cursor_bytes;
    uint8_t *out = (uint8_t *)call->more_memory + start;
    memcpy(out, &cursor_bytes, sizeof cursor_bytes);
    rkv_copy(out + sizeof cursor_bytes, cursor);
    rkv_call_reply(call, (struct rkv_bytes){out, scan->used - start});
}

/* Keeps a bound as it is stored. In the default namespace, any bytes will do. */
static enum rkv_status keep_bound(const struct rkv_call *call, struct rkv_bytes *bound,
                                  struct rkv_stored_key *space, struct rkv_error *error)
{
    if (rkv_has_namespace(call->connection))
        return rkv_store_prefix(call->connection, *bound, space, bound, error);
    rkv_copy(space->bytes, *bound);
    bound->data = space->bytes;
    return RKV_OK;
}

/* Puts the page's bounds and its cursor within the connection's namespace. */
static enum rkv_status place_page(struct scan *scan, struct rkv_bytes cursor)
{
    const struct rkv_call *call = scan->call;
    struct rkv_error *error = &scan->call->request.error;
    struct rkv_scan_page *page = &scan->page;
    struct rkv_stored_key stored_cursor;
    enum rkv_status status = keep_bound(call, &page->from, &scan->from, error);
    if (status == RKV_OK)
        status = keep_bound(call, &page->before, &scan->before, error);
    /* With no disk, a cursor is no key. */
    if (status == RKV_OK && cursor.size && call->context->service->disk)
        status = keep_bound(call, &cursor, &stored_cursor, error);
    if (status != RKV_OK)
        return status;
    rkv_copy(page->cursor, cursor);
    page->cursor_bytes = cursor.size;
    page->with_marked = rkv_has_namespace(call->connection);
    /* With no end, it ends where the prefix is outgrown. A number is never 255, so that comes. */
    if (page->with_marked && page->before.size == RKV_NAMESPACE_PREFIX_BYTES)
        while (++scan->before.bytes[page->before.size - 1] == 0)
            page->before.size--;
    return RKV_OK;
}

enum rkv_status rkv_handle_scan(struct rkv_call *call, const struct rkv_frame *frame)
{
    struct rkv_scan_request asked = {0};
    if (frame->data.size >= sizeof asked)
        memcpy(&asked, frame->data.data, sizeof asked);
    size_t bounds_bytes = (size_t)asked.from_bytes + asked.before_bytes;
    if (frame->data.size != sizeof asked + bounds_bytes + asked.cursor_bytes ||
        rkv_max(rkv_max(asked.from_bytes, asked.before_bytes), asked.cursor_bytes) >
            RKV_KEY_BYTES_MAX)
        return rkv_fail(&call->request.error, RKV_PROTOCOL,
                        "a scan's lengths do not match its frame");
    if (!(call->memory = calloc(1, sizeof(struct scan))))
        return rkv_fail_no_memory(&call->request.error);

    struct scan *scan = call->memory;
    const uint8_t *bounds = (const uint8_t *)frame->data.data + sizeof asked;
    scan->call = call;
    scan->items_left = rkv_min((uint64_t)frame->header.number - 1, PAGE_ITEMS_MAX - 1) + 1;
    scan->used = CURSOR_ROOM;
    scan->page = (struct rkv_scan_page){
        .from = {bounds, asked.from_bytes},
        .before = {bounds + asked.from_bytes, asked.before_bytes},
        .any_order = frame->header.flags & RKV_SCAN_ANY_ORDER,
        .with_values = !(frame->header.flags & RKV_SCAN_KEYS_ONLY),
        .add = add_item,
    };
    enum rkv_status status =
        place_page(scan, (struct rkv_bytes){bounds + bounds_bytes, asked.cursor_bytes});
    if (status != RKV_OK)
        return status;
    rkv_call_begin_request(call, RKV_REQUEST_SCAN, (struct rkv_bytes){0})->page = &scan->page;
    call->answer = answer;
    rkv_call_start(call);
    return RKV_OK;
}
