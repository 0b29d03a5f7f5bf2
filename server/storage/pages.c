#include "server/storage/pages.h"

/* Version 1 of LMDB's data format, on a 64-bit machine. */
#define META_MAGIC 0xBEEFC0DEU
#define DEPTH_MAX 32

enum {
    PAGE_BRANCH = 1,
    PAGE_LEAF = 2,
    PAGE_KINDS = 0x6f,
    NODE_OVERFLOWS = 1
};

struct page_head {
    uint64_t number;
    uint16_t unused, flags, lower, upper; /* followed, up to `lower`, by the offsets of its nodes */
};

/* A leaf has the data's size in `low`; a branch has the child's number in `low` and `flags`. */
struct node_head {
    uint32_t low;
    uint16_t flags, key_bytes;
};

struct description {
    uint32_t unused;
    uint16_t flags, depth;
    uint64_t branch_pages, leaf_pages, overflow_pages, entries, root;
};

struct page_node {
    struct node_head head;
    struct rkv_bytes key;
};

struct walk {
    const struct rkv_tree_pages *pages;
    struct rkv_bytes key;
    uint64_t budget, bad_page;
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

static bool read_node(const struct walk *walk, const char *page, const struct page_head *head,
                      size_t index, struct page_node *node)
{
    uint16_t at;
    memcpy(&at, page + sizeof *head + index * sizeof at, sizeof at);
    if (at < head->upper || at + sizeof node->head > walk->pages->page_bytes)
        return false;
    memcpy(&node->head, page + at, sizeof node->head);
    node->key = (struct rkv_bytes){page + at + sizeof node->head, node->head.key_bytes};
    uint64_t end = at + sizeof node->head + node->key.size;
    if ((head->flags & PAGE_KINDS) == PAGE_LEAF) {
        if (node->head.flags & ~NODE_OVERFLOWS)
            return false;
        end += node->head.flags ? sizeof(uint64_t) : node->head.low;
    }
    return end <= walk->pages->page_bytes;
}

static uint64_t child_of(const struct page_node *node)
{
    return node->head.low | (uint64_t)node->head.flags << 32;
}

/* Whether the page is in order in itself, and keeps within the keys that its parent gives it. */
static bool page_is_sound(const struct walk *walk, uint64_t number, bool leaf, struct rkv_bytes low,
                          struct rkv_bytes high, struct page_head *head)
{
    const char *page = walk->pages->map + number * walk->pages->page_bytes;
    memcpy(head, page, sizeof *head);
    if (head->number != number || head->flags != (leaf ? PAGE_LEAF : PAGE_BRANCH) ||
        head->lower < sizeof *head + sizeof(uint16_t) || head->lower % 2 ||
        head->lower > head->upper || head->upper > walk->pages->page_bytes)
        return false;
    uint64_t taken = 0;
    for (size_t i = 0; i < (head->lower - sizeof *head) / sizeof(uint16_t); i++) {
        struct page_node node;
        if (!read_node(walk, page, head, i, &node) ||
            (!leaf && child_of(&node) >= walk->pages->count))
            return false;
        uint64_t data_bytes = !leaf ? 0 : node.head.flags ? sizeof(uint64_t) : node.head.low;
        taken += rkv_round_up(sizeof node.head + node.key.size + data_bytes, 2);
        if (!leaf && i == 0)
            continue; /* its key is implied */
        if (rkv_bytes_compare(node.key, low) < (i > 0) ||
            (high.size && rkv_bytes_compare(node.key, high) >= 0))
            return false;
        low = node.key;
    }
    /* Nodes are packed, so this notices a count that has lost some. */
    return taken == walk->pages->page_bytes - head->upper;
}

static bool walk_page(struct walk *walk, uint64_t number, unsigned depth, struct rkv_bytes low,
                      struct rkv_bytes high)
{
    struct page_head head;
    walk->budget--;
    if (number >= walk->pages->count ||
        !page_is_sound(walk, number, depth == 1, low, high, &head)) {
        walk->bad_page = number;
        return false;
    }
    const char *page = walk->pages->map + number * walk->pages->page_bytes;
    size_t count = (head.lower - sizeof head) / sizeof(uint16_t);
    for (size_t i = 0; depth > 1 && i < count && walk->budget; i++) {
        struct page_node node;
        struct page_node next;
        struct page_node after_next;
        if (i + 2 < count && read_node(walk, page, &head, i + 2, &after_next) &&
            rkv_bytes_compare(after_next.key, walk->key) <= 0)
            continue;
        bool last = i + 1 == count || !read_node(walk, page, &head, i + 1, &next);
        /* Of a subtree that lies before the key, only a leaf is near enough to matter. */
        if (!last && depth > 2 && rkv_bytes_compare(next.key, walk->key) <= 0)
            continue;
        if (read_node(walk, page, &head, i, &node) &&
            !walk_page(walk, child_of(&node), depth - 1, i ? node.key : low,
                       last ? high : next.key))
            return false;
    }
    return true;
}

bool rkv_pages_find_damage(const struct rkv_tree_pages *pages, struct rkv_bytes description,
                           struct rkv_bytes key, uint64_t budget, uint64_t *offset)
{
    struct description tree;
    if (!pages->map || description.size != sizeof tree)
        return false;
    memcpy(&tree, description.data, sizeof tree);
    if (tree.root == UINT64_MAX)
        return false;
    if (tree.depth == 0 || tree.depth > DEPTH_MAX) {
        *offset = (uint64_t)((const char *)description.data - pages->map);
        return true;
    }
    struct walk walk = {.pages = pages, .key = key, .budget = budget};
    struct rkv_bytes unbounded = {"", 0};
    if (walk_page(&walk, tree.root, tree.depth, unbounded, unbounded))
        return false;
    *offset = walk.bad_page * pages->page_bytes;
    return true;
}
