/* The catalog: which namespaces there are. The same bytes are stored and sent;
 * docs/internals/storage.md describes them. */
#ifndef RKV_COMMON_CATALOG_H
#define RKV_COMMON_CATALOG_H

#include "common/format/namespace.h"

/* Of all the names together, so that any link carries a catalog in one frame. */
#define RKV_CATALOG_NAME_BYTES_MAX 8192
#define RKV_CATALOG_ENTRY_BYTES 14 /* before its name */
#define RKV_CATALOG_BYTES_MAX                                                                      \
    (8 + RKV_NAMESPACES_MAX * RKV_CATALOG_ENTRY_BYTES + RKV_CATALOG_NAME_BYTES_MAX)

#define RKV_QUOTA_BYTES_MIN RKV_MIB

enum rkv_catalog_state {
    RKV_CATALOG_UNUSED,
    RKV_CATALOG_LIVE,
    /* It has its new name, which serves no client until every shard has stopped serving the old. */
    RKV_CATALOG_SWAPPING,
    /* It has no name or quota, and keeps its number until every shard has deleted its keys. */
    RKV_CATALOG_DROPPED,
};

struct rkv_catalog_entry {
    enum rkv_catalog_state state;
    uint32_t id;
    uint64_t quota_bytes; /* on each shard; with 0, a named one shares the default one's */
    struct rkv_namespace_name name;
};

/* All zeros is empty. */
struct rkv_catalog {
    uint64_t generation; /* counts the changes by clients; a server takes only a higher one */
    struct rkv_catalog_entry entries[RKV_NAMESPACE_NUMBERS]; /* by number */
};

struct rkv_catalog_bytes {
    size_t size;
    uint8_t data[RKV_CATALOG_BYTES_MAX];
};

static inline bool rkv_entry_is_named(const struct rkv_catalog_entry *entry)
{
    return entry->state == RKV_CATALOG_LIVE || entry->state == RKV_CATALOG_SWAPPING;
}

struct rkv_bytes rkv_catalog_encode(const struct rkv_catalog *catalog,
                                    struct rkv_catalog_bytes *out);

/* False, and an empty catalog, unless the bytes are one. */
bool rkv_catalog_decode(struct rkv_bytes bytes, struct rkv_catalog *catalog);

/* The number of the namespace with this name, or 0. */
unsigned rkv_catalog_find(const struct rkv_catalog *catalog, const char *name);

/* The namespace with this number, be it listed or a database that is at its home. */
struct rkv_catalog_entry rkv_catalog_entry_at(const struct rkv_catalog *catalog, unsigned number);

/* The same by name. Its state is RKV_CATALOG_UNUSED if there is none. */
struct rkv_catalog_entry rkv_catalog_entry_named(const struct rkv_catalog *catalog,
                                                 const char *name);

/* Whether a server reports counts for this number. */
static inline bool rkv_catalog_counts(const struct rkv_catalog *catalog, unsigned number)
{
    return catalog->entries[number].state || rkv_database_at(number) < RKV_DATABASES;
}

bool rkv_catalog_has(const struct rkv_catalog *catalog, enum rkv_catalog_state state);

/* Of all its namespaces together. */
uint64_t rkv_catalog_quota_bytes(const struct rkv_catalog *catalog);

/* On a server that has `room_bytes`. The default namespace has what the others leave. */
uint64_t rkv_catalog_quota_of(const struct rkv_catalog *catalog, unsigned number,
                              uint64_t room_bytes);

/* Lists a name that is not listed yet. A database stays at its home. Another's id follows from
 * `random`, unless that number is taken. */
enum rkv_status rkv_catalog_add(struct rkv_catalog *catalog, const struct rkv_namespace_name *name,
                                uint64_t quota_bytes, uint32_t random, struct rkv_error *error);

/* The entry to change for this name; a database is listed first if need be. NULL after a failure,
 * which is RKV_NOT_FOUND or RKV_FULL in *status. */
struct rkv_catalog_entry *rkv_catalog_edit(struct rkv_catalog *catalog,
                                           const struct rkv_namespace_name *name,
                                           enum rkv_status *status, struct rkv_error *error);

/* A database's name passes to a new namespace with no quota, whose id follows from `random`. */
enum rkv_status rkv_catalog_drop(struct rkv_catalog *catalog, struct rkv_catalog_entry *entry,
                                 uint32_t random, struct rkv_error *error);

/* RKV_INVALID unless a namespace may have this quota, whatever the server. */
enum rkv_status rkv_check_quota(uint64_t quota_bytes, struct rkv_error *error);

#endif
