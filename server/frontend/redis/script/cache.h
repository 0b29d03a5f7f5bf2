/* The sources of the scripts that EVALSHA can run, by their SHA-1. Any thread may use it. */
#ifndef RKV_SERVER_SCRIPT_CACHE_H
#define RKV_SERVER_SCRIPT_CACHE_H

#include "common/base/util.h"
#include "server/runtime/image.h"

#define RKV_SCRIPT_BYTES_MAX (16 * RKV_MIB)

struct rkv_script_id {
    char hex[40]; /* in lower case */
};

/* Each kind has its own bounds, within which the least lately used script goes first. So a client
 * that sends a new EVAL each time cannot push out what others have loaded. */
enum rkv_script_kind {
    RKV_SCRIPT_EVALUATED,
    RKV_SCRIPT_LOADED,
    RKV_SCRIPT_KINDS,
};

struct rkv_script_cache;

/* NULL if there is no memory, or no SHA-1. */
struct rkv_script_cache *rkv_script_cache_open(void);
void rkv_script_cache_close(struct rkv_script_cache *cache);

/* Each returns false if there is no memory, or if the word is no SHA-1. */
bool rkv_script_id_of(const struct rkv_script_cache *cache, struct rkv_bytes source,
                      struct rkv_script_id *id);
bool rkv_script_id_parse(struct rkv_bytes word, struct rkv_script_id *id);

/* False if there is no memory. A script that was once loaded stays of that kind. */
bool rkv_script_cache_add(struct rkv_script_cache *cache, const struct rkv_script_id *id,
                          struct rkv_bytes source, enum rkv_script_kind kind);

/* Counts as a use. Unless `source` is NULL it gets a copy to free, with NULL for data if there was
 * no memory for one. */
bool rkv_script_cache_find(struct rkv_script_cache *cache, const struct rkv_script_id *id,
                           struct rkv_bytes *source);

void rkv_script_cache_flush(struct rkv_script_cache *cache);

/* While this stays the same, a script that was in the cache still is. It takes no lock. */
uint64_t rkv_script_cache_generation(const struct rkv_script_cache *cache);

/* Saves or loads the scripts, for a take-over. */
void rkv_script_cache_carry(struct rkv_script_cache *cache, struct rkv_image *image);

#endif
