#include "server/storage/pages.h"

#include "common/base/list.h"
#include "common/format/checksum.h"

#define META_MAGIC 0xBEEFC0DEU
#define META_VERSION 1
#define META_PAGES 2
#define NO_PAGE UINT64_MAX

enum {
    PAGE_BRANCH = 1,
    PAGE_LEAF = 2,
    PAGE_OVERFLOW = 4,
    PAGE_KINDS = 0x6f,
    NODE_OVERFLOWS = 1,
    NODE_IS_BTREE = 2,
    BTREE_HAS_INTEGER_KEYS = 8,
};

/* Followed, up to `lower`, by the offsets of its nodes. An overflow page has its run's length in
 * `lower` and `upper`. */
struct page_head {
    uint64_t number;
    uint16_t unused, flags, lower, upper;
};

/* A leaf has the data's size in `low`; a branch has the child's number in `low` and `flags`. */
struct node_head {
    uint32_t low;
    uint16_t flags, key_bytes;
};

/* A page of a B-tree, as its parent describes it. */
struct btree_page {
    const struct rkv_pages *pages;
    const struct rkv_btree *btree;
    uint64_t number;
    unsigned depth; /* 1 for a leaf */
    struct rkv_bytes low, high;
    /* Set by open_page(). */
    const char *bytes;
    struct page_head head;
    size_t node_count;
};

struct page_node {
    struct rkv_bytes key, data;
    uint64_t child, overflow_pages; /* a branch's child, or the first of those pages */
    uint64_t bytes;
};

const char *rkv_pages_map(const void *key, uint64_t page_bytes)
{
    const char *page = (const char *)key - (uintptr_t)key % rkv_min(page_bytes, 4096);
    /* The file's pages may be larger than this machine's, and are then not aligned to their size.
     */
    for (uint64_t back = 0; back < page_bytes; back += 4096) {
        struct page_head head;
        memcpy(&head, page - back, sizeof head);
        if ((head.flags & PAGE_KINDS) != PAGE_LEAF || head.number > (uintptr_t)page / page_bytes)
            continue;
        const char *map = page - back - head.number * page_bytes;
        uint32_t magic;
        memcpy(&magic, map + sizeof head, sizeof magic);
        if (magic == META_MAGIC)
            return map;
    }
    return NULL;
}

struct rkv_meta rkv_pages_meta(const struct rkv_pages *pages, unsigned which)
{
    struct rkv_meta meta;
    memcpy(&meta, pages->map + which * pages->page_bytes + sizeof(struct page_head), sizeof meta);
    return meta;
}

unsigned rkv_pages_newest_meta(const struct rkv_pages *pages)
{
    return rkv_pages_meta(pages, 0).transaction < rkv_pages_meta(pages, 1).transaction;
}

bool rkv_meta_is_lmdbs(const struct rkv_meta *meta)
{
    return meta->magic == META_MAGIC && meta->version == META_VERSION;
}

/* ---- One page */

static int compare_keys(const struct btree_page *page, struct rkv_bytes a, struct rkv_bytes b)
{
    uint64_t left, right;
    if (!(page->btree->flags & BTREE_HAS_INTEGER_KEYS) || a.size != sizeof left || b.size != a.size)
        return rkv_bytes_compare(a, b);
    memcpy(&left, a.data, sizeof left);
    memcpy(&right, b.data, sizeof right);
    return (left > right) - (left < right);
}

/* Whether its nodes can be looked for at all. */
static bool open_page(struct btree_page *page)
{
    const struct rkv_pages *pages = page->pages;
    struct page_head *head = &page->head;
    page->node_count = 0;
    if (page->number < META_PAGES || page->number >= pages->count)
        return false;
    page->bytes = pages->map + page->number * pages->page_bytes;
    memcpy(head, page->bytes, sizeof *head);
    if ((head->flags & (PAGE_LEAF | PAGE_BRANCH)) != (page->depth == 1 ? PAGE_LEAF : PAGE_BRANCH) ||
        head->lower <= sizeof *head || head->lower > pages->page_bytes)
        return false;
    page->node_count = (head->lower - sizeof *head) / sizeof(uint16_t);
    return page->node_count > 0;
}

static bool read_overflow(const struct rkv_pages *pages, uint64_t bytes, struct page_node *node)
{
    struct page_head head;
    memcpy(&node->child, node->data.data, sizeof node->child);
    if (node->child < META_PAGES || node->child >= pages->count)
        return false;
    const char *first = pages->map + node->child * pages->page_bytes;
    memcpy(&head, first, sizeof head);
    node->overflow_pages = head.lower | (uint64_t)head.upper << 16;
    node->data = (struct rkv_bytes){first + sizeof head, bytes};
    return head.number == node->child && head.flags == PAGE_OVERFLOW &&
           node->overflow_pages <= pages->count - node->child &&
           sizeof head + bytes <= node->overflow_pages * pages->page_bytes;
}

static bool read_node(const struct btree_page *page, size_t index, struct page_node *node)
{
    uint16_t at;
    struct node_head head;
    memcpy(&at, page->bytes + sizeof page->head + index * sizeof at, sizeof at);
    if (at < page->head.lower || at + sizeof head > page->pages->page_bytes)
        return false;
    memcpy(&head, page->bytes + at, sizeof head);
    const char *key = page->bytes + at + sizeof head;
    bool leaf = page->depth == 1, overflows = leaf && head.flags == NODE_OVERFLOWS;
    *node = (struct page_node){
        .key = {key, head.key_bytes},
        .data = {key + head.key_bytes, !leaf       ? 0
                                       : overflows ? sizeof(uint64_t)
                                                   : head.low},
        .child = leaf ? 0 : head.low | (uint64_t)head.flags << 32,
    };
    node->bytes = sizeof head + node->key.size + node->data.size;
    if (at < page->head.upper || at + node->bytes > page->pages->page_bytes)
        return false;
    if (overflows)
        return read_overflow(page->pages, head.low, node);
    return leaf ? !head.flags || (head.flags == NODE_IS_BTREE && head.low == sizeof *page->btree)
                : node->child >= META_PAGES && node->child < page->pages->count;
}

/* Whether it is in order in itself, and keeps within the keys that its parent gives it. */
static bool is_sound(struct btree_page *page)
{
    const struct page_head *head = &page->head;
    if (!open_page(page) || head->number != page->number || head->flags > PAGE_LEAF ||
        head->lower % 2 || head->lower > head->upper)
        return false;
    uint64_t taken = 0;
    struct rkv_bytes low = page->low;
    for (size_t i = 0; i < page->node_count; i++) {
        struct page_node node;
        if (!read_node(page, i, &node))
            return false;
        taken += rkv_round_up(node.bytes, 2);
        if (page->depth > 1 && i == 0)
            continue; /* its key is implied */
        if (compare_keys(page, node.key, low) < (i > 0))
            return false;
        low = node.key;
    }
    /* Nodes are packed, so this notices a count that has lost some. */
    return taken + head->upper == page->pages->page_bytes &&
           (!page->high.size || compare_keys(page, low, page->high) < 0);
}

/* Its number is NO_PAGE if the node cannot be read. */
static struct btree_page child_of(const struct btree_page *page, size_t index)
{
    struct btree_page child = {page->pages, page->btree, NO_PAGE,      page->depth - 1,
                               page->low,   page->high,  .bytes = NULL};
    struct page_node node;
    if (read_node(page, index, &node)) {
        child.number = node.child;
        child.low = index ? node.key : child.low;
    }
    if (index + 1 < page->node_count && read_node(page, index + 1, &node))
        child.high = node.key;
    return child;
}

/* The child of a branch in which the key belongs. */
static size_t find_child(const struct btree_page *page, struct rkv_bytes key)
{
    size_t low = 1;
    for (size_t high = key.size ? page->node_count : 1; low < high;) {
        size_t middle = low + (high - low) / 2;
        struct page_node node;
        if (read_node(page, middle, &node) && compare_keys(page, node.key, key) <= 0)
            low = middle + 1;
        else
            high = middle;
    }
    return low - 1;
}

static struct btree_page root_of(const struct rkv_pages *pages, const struct rkv_btree *btree)
{
    bool plausible = btree->depth >= 1 && btree->depth <= RKV_BTREE_DEPTH_MAX;
    return (struct btree_page){.pages = pages,
                               .btree = btree,
                               .number = plausible ? btree->root : NO_PAGE,
                               .depth = plausible ? btree->depth : 1};
}

static bool is_empty(const struct rkv_btree *btree)
{
    return btree->root == NO_PAGE && !btree->depth && !btree->entries;
}

static uint64_t offset_of(const struct btree_page *page)
{
    return page->number < page->pages->count ? page->number * page->pages->page_bytes : 0;
}

/* ---- Walks */

static bool walk_page(struct rkv_page_walk *walk, struct btree_page page);

static bool walk_nodes(struct rkv_page_walk *walk, struct btree_page page, bool unread)
{
    if (walk->page && !walk->page(walk, page.number, 1))
        return false;
    size_t first = page.depth > 1 && page.node_count ? find_child(&page, walk->from) : 0;
    for (size_t i = first; !unread && i < page.node_count; i++) {
        struct page_node node;
        if (page.depth > 1) {
            if (!walk_page(walk, child_of(&page, i)))
                return false;
        } else if (read_node(&page, i, &node)) {
            if (node.overflow_pages && walk->page &&
                !walk->page(walk, node.child, node.overflow_pages))
                return false;
            if (walk->item && !walk->item(walk, node.key, node.data))
                return false;
        }
    }
    return true;
}

static bool walk_page(struct rkv_page_walk *walk, struct btree_page page)
{
    bool unread = page.depth == 1 && walk->skips_leaves && page.number != NO_PAGE;
    if (unread || is_sound(&page))
        return walk_nodes(walk, page, unread);
    walk->bad_offset = offset_of(&page);
    if (!walk->damage || !walk->damage(walk))
        return false;
    /* Noise that passes for a branch could lead to any number of pages. */
    if (page.depth > 1 && __builtin_popcountll(page.head.number ^ page.number) > 8)
        return true;
    bool outermost = !walk->within_damage;
    if (outermost) {
        walk->within_damage = true;
        walk->low = page.low;
        walk->high = page.high;
    }
    bool goes_on = walk_nodes(walk, page, false);
    walk->within_damage = !outermost;
    return goes_on;
}

bool rkv_pages_walk(struct rkv_page_walk *walk, const struct rkv_btree *btree)
{
    return is_empty(btree) || walk_page(walk, root_of(walk->pages, btree));
}

/* The data is for the caller to verify, so the pages need only be readable. */
bool rkv_pages_get(const struct rkv_pages *pages, const struct rkv_btree *btree,
                   struct rkv_bytes key, struct rkv_bytes *data)
{
    struct btree_page page = root_of(pages, btree);
    while (open_page(&page) && page.depth > 1)
        page = child_of(&page, find_child(&page, key));
    for (size_t i = 0; i < page.node_count; i++) {
        struct page_node node;
        if (read_node(&page, i, &node) && rkv_bytes_equal(node.key, key)) {
            *data = node.data;
            return true;
        }
    }
    return false;
}

bool rkv_pages_btree(const struct rkv_pages *pages, const struct rkv_meta *meta, const char *name,
                     struct rkv_btree *btree)
{
    struct rkv_bytes data;
    if (!rkv_pages_get(pages, &meta->main, (struct rkv_bytes){name, strlen(name)}, &data) ||
        data.size != sizeof *btree)
        return false;
    memcpy(btree, data.data, sizeof *btree);
    return true;
}

bool rkv_pages_check_path(const struct rkv_pages *pages, const struct rkv_btree *btree,
                          struct rkv_bytes key, bool with_neighbours, struct rkv_checked_path *path,
                          uint64_t *offset)
{
    if (is_empty(btree) || (path->pages[0] && path->with_neighbours[0] >= with_neighbours &&
                            rkv_bytes_compare(key, path->low) >= 0 &&
                            (!path->high.size || rkv_bytes_compare(key, path->high) < 0)))
        return true;
    struct btree_page page = root_of(pages, btree), parent = {0};
    for (size_t index = 0;; parent = page, page = child_of(&parent, index)) {
        unsigned level = page.depth - 1;
        bool known = path->pages[level] == page.number;
        *offset = offset_of(&page);
        if (!(known ? open_page(&page) : is_sound(&page)))
            return false;
        known &= path->with_neighbours[level];
        for (size_t i = index ? index - 1 : 1;
             with_neighbours && !known && i <= index + 1 && i < parent.node_count; i += 2) {
            struct btree_page neighbour = child_of(&parent, i);
            *offset = offset_of(&neighbour);
            if (!is_sound(&neighbour))
                return false;
        }
        path->pages[level] = page.number;
        path->with_neighbours[level] = known || with_neighbours;
        if (level == 0)
            break;
        index = find_child(&page, key);
    }
    path->low = page.low;
    path->high = page.high;
    return true;
}

/* ---- What LMDB keeps for itself */

struct own_sum {
    struct rkv_page_walk walk;
    uint64_t sum;
};

static bool sum_item(struct rkv_page_walk *walk, struct rkv_bytes key, struct rkv_bytes data)
{
    struct own_sum *own = RKV_CONTAINER(walk, struct own_sum, walk);
    own->sum = rkv_checksum(data.data, data.size, rkv_checksum(key.data, key.size, own->sum));
    return true;
}

uint64_t rkv_pages_own_sum(const struct rkv_pages *pages, const struct rkv_meta *meta)
{
    const size_t skipped = offsetof(struct rkv_meta, free);
    struct own_sum own = {{.pages = pages, .item = sum_item},
                          rkv_checksum((const char *)meta + skipped, sizeof *meta - skipped, 0)};
    bool whole = rkv_pages_walk(&own.walk, &meta->main) && rkv_pages_walk(&own.walk, &meta->free);
    return whole ? own.sum | 1 : 0;
}

struct audit {
    struct rkv_page_walk walk;
    const struct rkv_meta *meta;
    uint8_t *seen;
};

static bool see_pages(struct rkv_page_walk *walk, uint64_t first, uint64_t count)
{
    struct audit *audit = RKV_CONTAINER(walk, struct audit, walk);
    for (uint64_t page = first; page - first < count; page++) {
        if (page < META_PAGES || page > audit->meta->last_page ||
            audit->seen[page / 8] >> page % 8 & 1)
            return false;
        audit->seen[page / 8] |= (uint8_t)(1 << page % 8);
    }
    return true;
}

/* The item is a count, and that many pages from the highest down. */
static bool see_free_pages(struct rkv_page_walk *walk, struct rkv_bytes key, struct rkv_bytes data)
{
    const struct audit *audit = RKV_CONTAINER(walk, struct audit, walk);
    uint64_t transaction = 0, count = 0, page, higher = NO_PAGE;
    walk->bad_offset = (uint64_t)((const char *)data.data - walk->pages->map);
    memcpy(&transaction, key.data, rkv_min(key.size, sizeof transaction));
    memcpy(&count, data.data, rkv_min(data.size, sizeof count));
    if (key.size != sizeof transaction || transaction > audit->meta->transaction ||
        count >= data.size / sizeof page)
        return false;
    for (uint64_t i = 1; i <= count; i++, higher = page) {
        memcpy(&page, (const char *)data.data + i * sizeof page, sizeof page);
        if (page >= higher || !see_pages(walk, page, 1))
            return false;
    }
    return true;
}

static bool see_database(struct rkv_page_walk *walk, struct rkv_bytes key, struct rkv_bytes data)
{
    (void)key;
    struct audit inner = *RKV_CONTAINER(walk, struct audit, walk);
    struct rkv_btree btree;
    if (data.size != sizeof btree)
        return false;
    memcpy(&btree, data.data, sizeof btree);
    inner.walk.item = NULL;
    inner.walk.skips_leaves = !btree.overflow_pages;
    bool sound = rkv_pages_walk(&inner.walk, &btree);
    walk->bad_offset = inner.walk.bad_offset;
    return sound;
}

bool rkv_pages_audit(const struct rkv_pages *pages, const struct rkv_meta *meta, uint8_t *seen,
                     uint64_t *offset)
{
    struct audit audit = {{.pages = pages, .page = see_pages, .item = see_database}, meta, seen};
    bool sound = rkv_pages_walk(&audit.walk, &meta->main);
    audit.walk.item = see_free_pages;
    sound = sound && rkv_pages_walk(&audit.walk, &meta->free);
    *offset = audit.walk.bad_offset;
    return sound;
}
