#include "server/engine/scan.h"

#include "server/runtime/clock.h"

#define CHAINS_PER_PAGE_MAX 4096

/* A chain is listed whole, so a page that is full may get more keys, and this much of their values.
 */
#define EXTRA_VALUE_BYTES (256 * RKV_KIB)

static bool is_past_end(const struct rkv_scan_page *page, struct rkv_bytes key)
{
    return page->before.size && rkv_bytes_compare(key, page->before) >= 0;
}

static bool visit_on_disk(struct rkv_disk_job *job, const struct rkv_disk_item *item)
{
    const struct rkv_request *request = RKV_CONTAINER(job, struct rkv_request, job);
    struct rkv_scan_page *page = request->page;
    if (!page->with_marked && rkv_key_is_marked(item->key)) {
        /* The next page begins after them all. */
        rkv_copy(page->cursor, rkv_last_marked_key());
        page->cursor_bytes = rkv_last_marked_key().size;
        return false;
    }
    bool listed = page->with_hidden || rkv_engine_owns(request->engine, item->key);
    if (!listed || page->add(page, item))
        return true;
    rkv_copy(page->cursor, item->key);
    page->cursor_bytes = item->key.size;
    return false;
}

static enum rkv_step scan_disk(struct rkv_request *request)
{
    struct rkv_scan_page *page = request->page;
    struct rkv_bytes cursor = {page->cursor, page->cursor_bytes};
    bool resuming = cursor.size && rkv_bytes_compare(cursor, page->from) >= 0;
    struct rkv_bytes start = resuming ? cursor : page->from;
    rkv_copy(request->key_space, start);
    page->cursor_bytes = 0;
    request->stage = RKV_STAGE_LOADING;
    request->job = (struct rkv_disk_job){.key = {request->key_space, start.size},
                                         .before = page->before,
                                         .after_key = resuming,
                                         .with_values = page->with_values,
                                         .with_expired = page->with_hidden,
                                         .visit = visit_on_disk};
    return rkv_request_start_job(request, RKV_JOB_SCAN);
}

struct chain_listing {
    struct rkv_engine *engine;
    struct rkv_scan_page *page;
    uint32_t position;
    bool full;
    uint64_t extra_bytes;
};

static void visit_chain(void *context, struct rkv_cursor *cursor)
{
    struct chain_listing *listing = context;
    struct rkv_scan_page *page = listing->page;
    /* Then it has been merged with one that was listed already. */
    bool overlaps = listing->position % rkv_walk_span(cursor->chain.depth);
    for (int i = 0; i < (int)cursor->chain.count; i++) {
        rkv_cursor_select(&listing->engine->cache, cursor, i);
        const struct rkv_record_view *record = &cursor->record;
        if (record->version <= cursor->partition->flush_version ||
            rkv_is_expired(record->expiry_ms) || rkv_bytes_compare(record->key, page->from) < 0 ||
            is_past_end(page, record->key) ||
            (!page->with_marked && rkv_key_is_marked(record->key)) ||
            (overlaps &&
             rkv_walk_position(rkv_engine_hash(listing->engine, record->key)) < listing->position))
            continue;
        listing->extra_bytes += listing->full ? record->body.size : 0;
        bool with_value =
            page->with_values && !record->chunked && listing->extra_bytes <= EXTRA_VALUE_BYTES;
        struct rkv_disk_item item = {.key = record->key,
                                     .value = with_value ? record->body : (struct rkv_bytes){0},
                                     .value_bytes = record->value_bytes,
                                     .version = record->version,
                                     .expiry_ms = record->expiry_ms,
                                     .type = record->type};
        listing->full |= !page->add(page, &item);
    }
}

static enum rkv_status scan_memory(struct rkv_request *request)
{
    struct chain_listing listing = {.engine = request->engine, .page = request->page};
    struct rkv_scan_page *page = request->page;
    uint32_t position = 0;
    if (!page->any_order)
        return rkv_fail(&request->error, RKV_UNSUPPORTED,
                        "a server with --durability none keeps no order of keys; list them in any "
                        "order instead, or start it with --durability async or sync");
    if (page->cursor_bytes == sizeof position)
        memcpy(&position, page->cursor, sizeof position);
    if (page->cursor_bytes && (position == 0 || position >= RKV_WALK_END))
        return rkv_fail(&request->error, RKV_INVALID, "the cursor did not come from this server");
    unsigned chains = page->chains_max ? page->chains_max : CHAINS_PER_PAGE_MAX;
    for (unsigned i = 0; i < chains && position < RKV_WALK_END && !listing.full; i++) {
        listing.position = position;
        position = rkv_cache_walk(&request->engine->cache, position, visit_chain, &listing);
    }
    memcpy(page->cursor, &position, sizeof position);
    page->cursor_bytes = position < RKV_WALK_END ? sizeof position : 0;
    return RKV_OK;
}

enum rkv_step rkv_step_scan(struct rkv_request *request)
{
    enum rkv_status status =
        rkv_engine_answers_for(request->engine, (struct rkv_bytes){0}, &request->error);
    if (status != RKV_OK)
        return rkv_request_end(request, status);
    if (request->stage == RKV_STAGE_LOADING)
        return rkv_request_end(request,
                               request->status == RKV_NOT_FOUND ? RKV_OK : request->status);
    return request->engine->options.disk ? scan_disk(request)
                                         : rkv_request_end(request, scan_memory(request));
}
