/* What a key of Redis holds. */
#ifndef RKV_COMMON_RDB_KIND_H
#define RKV_COMMON_RDB_KIND_H

enum rkv_rdb_kind {
    RKV_RDB_IS_STRING,
    RKV_RDB_IS_HASH,
    /* rdmakv cannot hold the rest. */
    RKV_RDB_IS_LIST,
    RKV_RDB_IS_SET,
    RKV_RDB_IS_SORTED_SET,
    RKV_RDB_IS_STREAM,
    RKV_RDB_IS_OTHER, /* an array, or a type of a module such as JSON */
    RKV_RDB_HAS_FIELD_TTLS,
    RKV_RDB_HAS_LONG_NAME,
    RKV_RDB_IS_TOO_LONG,
    RKV_RDB_KINDS,
};

static inline const char *rkv_rdb_kind_text(enum rkv_rdb_kind kind)
{
    static const char *const texts[RKV_RDB_KINDS] = {
        [RKV_RDB_IS_STRING] = "a string",
        [RKV_RDB_IS_HASH] = "a hash",
        [RKV_RDB_IS_LIST] = "a list",
        [RKV_RDB_IS_SET] = "a set",
        [RKV_RDB_IS_SORTED_SET] = "a sorted set",
        [RKV_RDB_IS_STREAM] = "a stream",
        [RKV_RDB_IS_OTHER] = "a module's type or an array",
        [RKV_RDB_HAS_FIELD_TTLS] = "a hash whose fields have their own TTLs",
        [RKV_RDB_HAS_LONG_NAME] = "a hash with a field whose name is over 64 KiB",
        [RKV_RDB_IS_TOO_LONG] = "a value that is too long for the server",
    };
    return texts[kind];
}

#endif
