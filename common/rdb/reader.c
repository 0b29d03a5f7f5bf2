#include "common/rdb/reader.h"

#include <ctype.h>
#include <stdlib.h>

#include "common/rdb/codes.h"
#include "common/rdb/skip.h"

#define HEADER_BYTES 9
#define FIRST_VERSION_WITH_CHECKSUM 5
#define TRANSFER_MARK_BYTES 40
#define PROPERTY_BYTES_MAX 64

/* "REDIS0011" or "VALKEY080". 0 for anything else. */
static unsigned version_in(const char header[HEADER_BYTES])
{
    size_t at = memcmp(header, "REDIS", 5) == 0 ? 5 : memcmp(header, "VALKEY", 6) == 0 ? 6 : 0;
    unsigned version = 0;
    for (; at && at < HEADER_BYTES; at++) {
        if (!isdigit((unsigned char)header[at]))
            return 0;
        version = 10 * version + (unsigned)(header[at] - '0');
    }
    return version;
}

bool rkv_rdb_is_file(struct rkv_bytes start)
{
    return start.size >= HEADER_BYTES && version_in(start.data);
}

enum rkv_status rkv_rdb_open(struct rkv_rdb_reader *reader, rkv_rdb_source_fn *source,
                             void *context, uint64_t value_bytes_max, struct rkv_error *error)
{
    *reader = (struct rkv_rdb_reader){
        .decoder = {.in = {.source = source, .context = context, .error = error},
                    .bytes_max = value_bytes_max}};
    struct rkv_rdb_input *in = &reader->decoder.in;
    char header[HEADER_BYTES] = "";
    rkv_rdb_take(in, header, sizeof header);
    reader->decoder.version = version_in(header);
    if (rkv_rdb_ok(in) && !reader->decoder.version)
        in->status = rkv_fail(error, RKV_CORRUPT, "it does not begin as an RDB file does");
    return in->status;
}

void rkv_rdb_close(struct rkv_rdb_reader *reader)
{
    rkv_rdb_decoder_free(&reader->decoder);
    free(reader->key.data);
}

static bool next_string_is(struct rkv_rdb_reader *reader, const char *text)
{
    reader->key.size = 0;
    return rkv_rdb_string(&reader->decoder.in, &reader->key, PROPERTY_BYTES_MAX) &&
           rkv_bytes_equal((struct rkv_bytes){reader->key.data, reader->key.size},
                           (struct rkv_bytes){text, strlen(text)});
}

static void read_property(struct rkv_rdb_reader *reader)
{
    bool named = next_string_is(reader, "aof-base");
    bool set = next_string_is(reader, "1");
    reader->begins_append_only_file |= named && set;
}

/* `redis-cli --rdb -` cannot take back the random mark with which a server ends its transfer. */
static bool only_transfer_mark_is_left(struct rkv_rdb_input *in)
{
    for (unsigned i = 0; i < TRANSFER_MARK_BYTES; i++)
        if (rkv_rdb_at_end(in) || !isxdigit((int)rkv_rdb_fixed(in, 1)))
            return false;
    return rkv_rdb_at_end(in);
}

static enum rkv_status read_end(struct rkv_rdb_decoder *decoder)
{
    struct rkv_rdb_input *in = &decoder->in;
    if (decoder->version >= FIRST_VERSION_WITH_CHECKSUM) {
        uint64_t computed = rkv_rdb_input_crc(in), stored = rkv_rdb_fixed(in, 8);
        if (stored && stored != computed) /* it is 0 with `rdbchecksum no` */
            rkv_rdb_damaged(in, "its checksum does not match");
    }
    if (!rkv_rdb_at_end(in) && !only_transfer_mark_is_left(in) && rkv_rdb_ok(in))
        in->status = rkv_fail(in->error, RKV_CORRUPT,
                              "more follows the snapshot, as in an append-only file or in files "
                              "that were joined, and it would be lost");
    return rkv_rdb_ok(in) ? RKV_NOT_FOUND : in->status;
}

static enum rkv_status read_key(struct rkv_rdb_reader *reader, unsigned code,
                                struct rkv_rdb_entry *entry)
{
    struct rkv_rdb_input *in = &reader->decoder.in;
    reader->key.size = 0;
    if (!rkv_rdb_string(in, &reader->key, RKV_VALUE_BYTES_MAX))
        rkv_rdb_damaged(in, "a key is longer than 512 MiB");
    entry->database = reader->database;
    entry->key = (struct rkv_bytes){reader->key.data, reader->key.size};
    entry->value = rkv_rdb_decode(&reader->decoder, code);
    return in->status;
}

static enum rkv_status read_entry(struct rkv_rdb_reader *reader, struct rkv_rdb_entry *entry)
{
    struct rkv_rdb_input *in = &reader->decoder.in;
    entry->expiry_ms = RKV_RDB_NO_EXPIRY;
    for (;;) {
        unsigned code = rkv_rdb_code((unsigned)rkv_rdb_fixed(in, 1), reader->decoder.version);
        if (!rkv_rdb_ok(in))
            return in->status;
        switch (code) {
        case RKV_RDB_END:
            return read_end(&reader->decoder);
        case RKV_RDB_DATABASE:
            reader->database = rkv_rdb_length(in);
            break;
        case RKV_RDB_EXPIRY_MS:
            entry->expiry_ms = (int64_t)rkv_rdb_fixed(in, 8);
            break;
        case RKV_RDB_EXPIRY_S:
            entry->expiry_ms = rkv_rdb_signed(rkv_rdb_fixed(in, 4), 32) * 1000;
            break;
        case RKV_RDB_PROPERTY:
            read_property(reader);
            break;
        case RKV_RDB_FUNCTIONS:
            rkv_rdb_skip_string(in);
            reader->function_libraries++;
            break;
        case RKV_RDB_TEMPLATE:
            rkv_rdb_decode_template(&reader->decoder);
            break;
        default:
            if (!rkv_rdb_skip_section(in, code))
                return read_key(reader, code, entry);
        }
    }
}

enum rkv_status rkv_rdb_next(struct rkv_rdb_reader *reader, struct rkv_rdb_entry *entry)
{
    enum rkv_status status;
    do
        status = read_entry(reader, entry);
    while (status == RKV_OK && rkv_rdb_is_empty_hash(entry->value));
    return status;
}
