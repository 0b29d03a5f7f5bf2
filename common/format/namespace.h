/* How a namespace's keys are stored: under a prefix of a fixed mark and the namespace's id. So the
 * arena, the disk and replication treat them like any others. The default namespace's keys have no
 * prefix, and may not begin with the mark, which a random key does once in 2^64. */
#ifndef RKV_COMMON_NAMESPACE_H
#define RKV_COMMON_NAMESPACE_H

#include "common/base/util.h"

#define RKV_NAMESPACE_MARK "\xff\xf8rkvns\xfe"
#define RKV_NAMESPACE_MARK_BYTES 8
#define RKV_NAMESPACE_PREFIX_BYTES 12
_Static_assert(RKV_NAMESPACE_KEY_BYTES_MAX + RKV_NAMESPACE_PREFIX_BYTES == RKV_KEY_BYTES_MAX,
               "a stored key is no longer than any other");

/* An id's low byte is its number, by which tables are indexed. The rest is random, so that a number
 * can be used again. The default namespace has the id 0, and the catalog the last number. */
#define RKV_NAMESPACE_NUMBERS 256
#define RKV_CATALOG_NUMBER (RKV_NAMESPACE_NUMBERS - 1)
_Static_assert(RKV_NAMESPACES_MAX == RKV_NAMESPACE_NUMBERS - 2, "each has a number");

#define RKV_DEFAULT_NAMESPACE "default"

/* Redis's databases are the default namespace and those named db1 to db15, which always exist. Each
 * has a fixed id, its *home*, unless the catalog gives its name to another. No other namespace is
 * created with a home's number. */
#define RKV_DATABASES 16
#define RKV_ALL_DATABASES ((1U << RKV_DATABASES) - 1) /* with a bit for each */
#define RKV_ORDINARY_NUMBERS (RKV_NAMESPACES_MAX - (RKV_DATABASES - 1))

struct rkv_namespace_name {
    char text[RKV_NAMESPACE_NAME_BYTES_MAX + 1];
};

/* A key as it is stored. One that is too long for a namespace fits too, so that it can be refused.
 */
struct rkv_stored_key {
    uint8_t bytes[RKV_NAMESPACE_PREFIX_BYTES + RKV_KEY_BYTES_MAX];
};

static inline unsigned rkv_namespace_number(uint32_t id)
{
    return id % RKV_NAMESPACE_NUMBERS;
}

static inline uint32_t rkv_database_home(unsigned database)
{
    return database ? RKV_ORDINARY_NUMBERS + database : 0;
}

/* The database whose home has this number, or else RKV_DATABASES. */
static inline unsigned rkv_database_at(unsigned number)
{
    if (number > RKV_ORDINARY_NUMBERS && number <= RKV_NAMESPACES_MAX)
        return number - RKV_ORDINARY_NUMBERS;
    return number ? RKV_DATABASES : 0;
}

static inline bool rkv_key_is_marked(struct rkv_bytes key)
{
    return key.size >= RKV_NAMESPACE_MARK_BYTES &&
           memcmp(key.data, RKV_NAMESPACE_MARK, RKV_NAMESPACE_MARK_BYTES) == 0;
}

/* The key of catalog.h's list. It has no slot: every shard keeps a copy of its own. */
static inline struct rkv_bytes rkv_catalog_key(void)
{
    return (struct rkv_bytes){RKV_NAMESPACE_MARK, RKV_NAMESPACE_MARK_BYTES};
}

static inline bool rkv_is_catalog_key(struct rkv_bytes key)
{
    return key.size == RKV_NAMESPACE_MARK_BYTES && rkv_key_is_marked(key);
}

/* It sorts after every marked key, and before every later one. */
static inline struct rkv_bytes rkv_last_marked_key(void)
{
    return (struct rkv_bytes){RKV_NAMESPACE_MARK "\xff", RKV_NAMESPACE_MARK_BYTES + 1};
}

/* The number of a stored key's namespace. */
static inline unsigned rkv_namespace_of(struct rkv_bytes key)
{
    if (!rkv_key_is_marked(key))
        return 0;
    return key.size > RKV_NAMESPACE_MARK_BYTES
               ? ((const uint8_t *)key.data)[RKV_NAMESPACE_MARK_BYTES]
               : RKV_CATALOG_NUMBER;
}

/* Puts the prefix before a key of at most RKV_KEY_BYTES_MAX. */
static inline struct rkv_bytes rkv_key_store(uint32_t id, struct rkv_bytes key,
                                             struct rkv_stored_key *stored)
{
    rkv_copy(stored->bytes, rkv_catalog_key());
    memcpy(stored->bytes + RKV_NAMESPACE_MARK_BYTES, &id, sizeof id);
    rkv_copy(stored->bytes + RKV_NAMESPACE_PREFIX_BYTES, key);
    return (struct rkv_bytes){stored->bytes, RKV_NAMESPACE_PREFIX_BYTES + key.size};
}

/* A stored key as its clients know it. */
static inline struct rkv_bytes rkv_key_shown(struct rkv_bytes key)
{
    if (key.size < RKV_NAMESPACE_PREFIX_BYTES || !rkv_key_is_marked(key))
        return key;
    return (struct rkv_bytes){(const uint8_t *)key.data + RKV_NAMESPACE_PREFIX_BYTES,
                              key.size - RKV_NAMESPACE_PREFIX_BYTES};
}

/* Whether `stored` is this key of this namespace. */
static inline bool rkv_key_is_stored_as(uint32_t id, struct rkv_bytes key, struct rkv_bytes stored)
{
    if (!id)
        return rkv_bytes_equal(key, stored);
    return stored.size == RKV_NAMESPACE_PREFIX_BYTES + key.size && rkv_key_is_marked(stored) &&
           memcmp((const uint8_t *)stored.data + RKV_NAMESPACE_MARK_BYTES, &id, sizeof id) == 0 &&
           rkv_bytes_equal(key, rkv_key_shown(stored));
}

/* RKV_INVALID, with the rule, unless the text is a name. "default" is one. */
enum rkv_status rkv_namespace_name_parse(struct rkv_bytes text, struct rkv_namespace_name *name,
                                         struct rkv_error *error);

struct rkv_namespace_name rkv_database_name(unsigned database);

/* N if the name is one of db1 to db15, and otherwise 0. */
unsigned rkv_database_named(const char *name);

/* RKV_INVALID, saying how to create it. */
enum rkv_status rkv_fail_no_namespace(struct rkv_error *error, const char *name);

/* RKV_INVALID unless a key, or the start of one, may have these bytes. `named` is false for the
 * default namespace. */
enum rkv_status rkv_check_key_in_namespace(bool named, struct rkv_bytes key,
                                           struct rkv_error *error);

#endif
