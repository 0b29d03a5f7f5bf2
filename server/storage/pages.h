/* A reader of LMDB's pages that trusts nothing. LMDB says that a tree is damaged but not where;
 * this finds the page. It is for diagnosis alone: no answer to a get rests on it. */
#ifndef RKV_SERVER_DISK_PAGES_H
#define RKV_SERVER_DISK_PAGES_H

#include "common/base/util.h"

struct rkv_tree_pages {
    const char *map;
    uint64_t page_bytes, count; /* all of which the file holds */
};

/* Finds the start of the map from the address of a key in one of its leaves. */
const char *rkv_pages_map(const void *key, uint64_t page_bytes);

/* Walks up to `budget` pages of a database, from just before `key`. `description` is its item in
 * LMDB's main database. Returns whether it found a bad page, and if so its offset. */
bool rkv_pages_find_damage(const struct rkv_tree_pages *pages, struct rkv_bytes description,
                           struct rkv_bytes key, uint64_t budget, uint64_t *offset);

#endif
