/* The servers' pages of a scan: asking for them, and reading their items. */
#ifndef RKV_CLIENT_PAGES_H
#define RKV_CLIENT_PAGES_H

#include "client/api/client.h"

struct rkv_held_key {
    size_t size;
    uint8_t data[RKV_KEY_BYTES_MAX];
};

/* What every page is asked for. */
struct rkv_page_terms {
    uint32_t flags, items;
    struct rkv_held_key from, before;
};

/* One server's pages. It starts as zeros, but for `node` and perhaps the cursors. */
struct rkv_scan_pages {
    struct rkv_node *node;           /* which lasts only while the router's epoch does */
    struct rkv_held_key cursor;      /* that gave the page */
    struct rkv_held_key next_cursor; /* that gives the next one */
    bool last;                       /* there is no next one */
    uint8_t *page;                   /* for the owner to free */
    size_t page_bytes, page_done;
    uint64_t fetched_ns; /* from when its items' TTLs count */
};

/* Fetches, side by side, the next page of each that needs one. After a failure some may have. */
enum rkv_status rkv_pages_fetch(struct rkv_client *client, const struct rkv_page_terms *terms,
                                struct rkv_scan_pages *all, size_t count, uint64_t deadline_ns);

/* The next item of a page that has one, and its key, which any value follows. Returns its length.
 */
size_t rkv_pages_peek(const struct rkv_scan_pages *pages, struct rkv_scan_item *item,
                      struct rkv_bytes *key);

static inline bool rkv_pages_have_item(const struct rkv_scan_pages *pages)
{
    return pages->page_done < pages->page_bytes;
}

static inline bool rkv_pages_need_fetch(const struct rkv_scan_pages *pages)
{
    return !rkv_pages_have_item(pages) && !pages->last;
}

static inline struct rkv_bytes rkv_held_bytes(const struct rkv_held_key *key)
{
    return (struct rkv_bytes){key->data, key->size};
}

static inline void rkv_hold(struct rkv_held_key *key, struct rkv_bytes bytes)
{
    key->size = bytes.size;
    rkv_copy(key->data, bytes);
}

#endif
