/* The numbers of the RDB format. Redis and Valkey agree on all that both had when they parted. */
#ifndef RKV_COMMON_RDB_CODES_H
#define RKV_COMMON_RDB_CODES_H

/* The byte before a key, which says how its value is encoded. */
enum rkv_rdb_type {
    RKV_RDB_STRING = 0,
    RKV_RDB_LIST = 1,
    RKV_RDB_SET = 2,
    RKV_RDB_ZSET_TEXT_SCORES = 3,
    RKV_RDB_HASH = 4,
    RKV_RDB_ZSET = 5,
    RKV_RDB_MODULE = 7,
    RKV_RDB_LIST_ZIPLIST = 10,
    RKV_RDB_SET_INTSET = 11,
    RKV_RDB_ZSET_ZIPLIST = 12,
    RKV_RDB_HASH_ZIPLIST = 13,
    RKV_RDB_LIST_ZIPLISTS = 14,
    RKV_RDB_STREAM_1 = 15,
    RKV_RDB_HASH_LISTPACK = 16,
    RKV_RDB_ZSET_LISTPACK = 17,
    RKV_RDB_LIST_LISTPACKS = 18,
    RKV_RDB_STREAM_2 = 19,
    RKV_RDB_SET_LISTPACK = 20,
    RKV_RDB_STREAM_3 = 21,

    /* Redis's own. */
    RKV_RDB_HASH_TTLS = 24,
    RKV_RDB_HASH_LISTPACK_TTLS = 25,
    RKV_RDB_STREAM_4 = 26,
    RKV_RDB_STREAM_5 = 27,
    RKV_RDB_ARRAY = 28,
    RKV_RDB_HASH_TEMPLATE_LISTPACK = 30,
    RKV_RDB_HASH_TEMPLATE_STRINGS = 32,

    /* Valkey's own, which rkv_rdb_code() moves apart. */
    RKV_RDB_VALKEY = 256,
    RKV_RDB_VALKEY_HASH_TTLS = RKV_RDB_VALKEY + 22,
};

/* The same byte, where it begins something else than a key. */
enum rkv_rdb_opcode {
    RKV_RDB_TEMPLATE = 242,     /* the names of fields that many hashes share */
    RKV_RDB_KEY_METADATA = 243, /* that modules attach to the next key */
    RKV_RDB_SLOT_SIZES = 244,
    RKV_RDB_FUNCTIONS = 245,
    RKV_RDB_MODULE_DATA = 247,
    RKV_RDB_IDLE_TIME = 248,
    RKV_RDB_FREQUENCY = 249,
    RKV_RDB_PROPERTY = 250,
    RKV_RDB_DATABASE_SIZES = 251,
    RKV_RDB_EXPIRY_MS = 252,
    RKV_RDB_EXPIRY_S = 253,
    RKV_RDB_DATABASE = 254,
    RKV_RDB_END = 255,
    RKV_RDB_VALKEY_SLOT_IMPORT = RKV_RDB_VALKEY + 243,
};

/* Valkey 9 went on from here, to stay clear of Redis's versions. */
#define RKV_RDB_FIRST_VALKEY_VERSION 80

/* The type or opcode that this byte is in this version of the format. */
static inline unsigned rkv_rdb_code(unsigned byte, unsigned version)
{
    int shared = byte <= RKV_RDB_STREAM_3 || byte >= RKV_RDB_SLOT_SIZES;
    return shared || version < RKV_RDB_FIRST_VALKEY_VERSION ? byte : RKV_RDB_VALKEY + byte;
}

/* The first byte of a length. Its top two bits choose among the first two forms and the rest. */
enum rkv_rdb_length_form {
    RKV_RDB_6_BITS = 0x00,
    RKV_RDB_14_BITS = 0x40,
    RKV_RDB_32_BITS = 0x80,
    RKV_RDB_64_BITS = 0x81,
    /* In place of a string's length. */
    RKV_RDB_INT8 = 0xc0,
    RKV_RDB_INT16 = 0xc1,
    RKV_RDB_INT32 = 0xc2,
    RKV_RDB_LZF = 0xc3,
};

#endif
