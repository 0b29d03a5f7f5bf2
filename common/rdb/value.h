/* Decoding one value of Redis's into rdmakv's: a string's bytes, or a hash as format/hash.h packs
 * it. */
#ifndef RKV_COMMON_RDB_VALUE_H
#define RKV_COMMON_RDB_VALUE_H

#include "common/rdb/input.h"
#include "common/rdb/kind.h"

/* The most that the names in a template may take, and all of a file's templates together. */
#define RKV_RDB_TEMPLATE_BYTES_MAX RKV_MIB
#define RKV_RDB_ALL_TEMPLATES_BYTES_MAX (256 * RKV_MIB)

/* Strings one after another, and the size_t at which each ends. */
struct rkv_rdb_strings {
    struct rkv_rdb_buffer text, ends;
};

/* Zeroed but for the first three, it is ready. It takes a few times `bytes_max` at most. */
struct rkv_rdb_decoder {
    struct rkv_rdb_input in;
    unsigned version;   /* of the format */
    uint64_t bytes_max; /* of a value; a longer one is RKV_RDB_IS_TOO_LONG */

    struct rkv_rdb_buffer value, fields;
    struct rkv_buffer packed;
    struct rkv_rdb_strings parts; /* names and values in turn */
    bool overflowed, has_field_ttls;

    void *templates; /* a tree of tsearch() */
    uint64_t template_count;
    struct rkv_rdb_strings template_names;
};

struct rkv_rdb_value {
    enum rkv_rdb_kind kind;
    struct rkv_bytes bytes; /* of a string or a hash; they last until the decoder's next call */
};

/* `code` is from rkv_rdb_code(). A failure is in decoder->in.status. */
struct rkv_rdb_value rkv_rdb_decode(struct rkv_rdb_decoder *decoder, unsigned code);

/* Reads what follows RKV_RDB_TEMPLATE, and keeps it for the hashes that name it. */
void rkv_rdb_decode_template(struct rkv_rdb_decoder *decoder);

/* Makes a hash of these fields, or finds why rdmakv cannot hold it. *packed, which the caller
 * frees, is replaced by its memory. RKV_INVALID if a name comes twice. */
enum rkv_status rkv_rdb_pack(const struct rkv_field *fields, size_t count,
                             struct rkv_buffer *packed, struct rkv_rdb_value *value,
                             struct rkv_error *error);

/* Old releases of Redis could save a hash with no fields, which stands for no key. */
static inline bool rkv_rdb_is_empty_hash(struct rkv_rdb_value value)
{
    return value.kind == RKV_RDB_IS_HASH && !value.bytes.size;
}

void rkv_rdb_decoder_free(struct rkv_rdb_decoder *decoder);

#endif
