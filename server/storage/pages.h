/* A reader of LMDB's pages that trusts nothing. LMDB has no checksums and believes its pages, so a
 * flipped bit can have it overwrite one that is in use. This verifies what it is about to change,
 * says where damage is, and reads past damage for a check or a repair.
 *
 * The pages are mapped, so call all of this under a guard (see guard.h). */
#ifndef RKV_SERVER_DISK_PAGES_H
#define RKV_SERVER_DISK_PAGES_H

#include "common/base/util.h"

#define RKV_BTREE_DEPTH_MAX 32

struct rkv_pages {
    const char *map;
    uint64_t page_bytes, count;
};

/* These two are as LMDB 0.9 has them on a 64-bit machine. */
struct rkv_btree {
    uint32_t page_bytes; /* only that of the free pages has it */
    uint16_t flags, depth;
    uint64_t branch_pages, leaf_pages, overflow_pages, entries, root;
};

struct rkv_meta {
    uint32_t magic, version;
    uint64_t address, map_bytes;
    struct rkv_btree free, main;
    uint64_t last_page, transaction;
};

/* Finds the start of the map from the address of a key in one of its leaves. */
const char *rkv_pages_map(const void *key, uint64_t page_bytes);

/* Of the two meta pages, `which` is 0 or 1. The second gives the one that LMDB uses. */
struct rkv_meta rkv_pages_meta(const struct rkv_pages *pages, unsigned which);
unsigned rkv_pages_newest_meta(const struct rkv_pages *pages);
bool rkv_meta_is_lmdbs(const struct rkv_meta *meta);

/* Goes through a B-tree in order. Each callback may be NULL, and returns whether to go on. */
struct rkv_page_walk {
    const struct rkv_pages *pages;
    struct rkv_bytes from; /* it skips the pages that lie before this key */
    bool skips_leaves;     /* shows them to page() unread */
    bool (*page)(struct rkv_page_walk *walk, uint64_t first, uint64_t count);
    bool (*item)(struct rkv_page_walk *walk, struct rkv_bytes key, struct rkv_bytes data);
    /* A malformed page. If the walk goes on, it shows what it can still make out there. With no
     * such callback, the walk ends. */
    bool (*damage)(struct rkv_page_walk *walk);

    uint64_t bad_offset; /* of the latest */
    /* It is on or below a malformed page, which should have the keys from `low` and before `high`.
     * Either may be empty. */
    bool within_damage;
    struct rkv_bytes low, high;
};

/* Returns whether it came to the end. */
bool rkv_pages_walk(struct rkv_page_walk *walk, const struct rkv_btree *btree);

bool rkv_pages_get(const struct rkv_pages *pages, const struct rkv_btree *btree,
                   struct rkv_bytes key, struct rkv_bytes *data);

/* Finds a named database. */
bool rkv_pages_btree(const struct rkv_pages *pages, const struct rkv_meta *meta, const char *name,
                     struct rkv_btree *btree);

/* What rkv_pages_check_path() has verified last. It starts as all zeros. */
struct rkv_checked_path {
    uint64_t pages[RKV_BTREE_DEPTH_MAX];
    bool with_neighbours[RKV_BTREE_DEPTH_MAX];
    struct rkv_bytes low, high; /* the leaf's keys */
};

/* Verifies the pages from the root to a key, and perhaps those on either side of each. Returns
 * whether they are sound, and if not the offset of one that is not. */
bool rkv_pages_check_path(const struct rkv_pages *pages, const struct rkv_btree *btree,
                          struct rkv_bytes key, bool with_neighbours, struct rkv_checked_path *path,
                          uint64_t *offset);

/* Sums what LMDB keeps for itself: the meta page, its list of databases and its list of free pages.
 * 0 if they are malformed. */
uint64_t rkv_pages_own_sum(const struct rkv_pages *pages, const struct rkv_meta *meta);

/* Whether no page is in use twice, or both in use and free. It reads few leaves. `seen` has a bit
 * for each page up to meta->last_page, and starts as zeros. */
bool rkv_pages_audit(const struct rkv_pages *pages, const struct rkv_meta *meta, uint8_t *seen,
                     uint64_t *offset);

#endif
