/* The reader of RDB files, and the decoder of RESTORE's payloads. A file must give the same keys
 * however it is cut up, and each value must be one that the server may store. A value that is
 * written as a payload must come back the same. */
#include <stdlib.h>

#include "common/format/checksum.h"
#include "common/format/hash.h"
#include "common/rdb/payload.h"
#include "common/rdb/reader.h"
#include "tests/stress/fuzz/fuzz.h"

#define VALUE_BYTES_MAX (128 * RKV_KIB) /* so that inputs can pass it */
#define CUTS_MAX 256

struct cut_input {
    struct rkv_bytes rest;
    size_t piece_bytes, cuts;
    uint8_t *piece;
};

/* Each piece has an allocation of its own, so that a look past it, or back at it, is caught. */
static enum rkv_status next_piece(void *context, struct rkv_bytes *piece, struct rkv_error *error)
{
    (void)error;
    struct cut_input *input = context;
    size_t size =
        input->cuts++ < CUTS_MAX ? rkv_min(input->piece_bytes, input->rest.size) : input->rest.size;
    free(input->piece);
    input->piece = malloc(size ? size : 1);
    RKV_ASSERT(input->piece);
    rkv_copy(input->piece, (struct rkv_bytes){input->rest.data, size});
    input->rest =
        (struct rkv_bytes){(const uint8_t *)input->rest.data + size, input->rest.size - size};
    *piece = (struct rkv_bytes){input->piece, size};
    return RKV_OK;
}

static void append(void *context, struct rkv_bytes bytes)
{
    void *end = rkv_rdb_extend(&(struct rkv_rdb_input){0}, context, bytes.size);
    RKV_ASSERT(end);
    rkv_copy(end, bytes);
}

static void write_hash(struct rkv_rdb_writer *writer, struct rkv_bytes packed)
{
    struct rkv_hash hash;
    RKV_ASSERT(rkv_hash_open(&hash, rkv_hash_source_of(packed)) == RKV_OK && hash.top.count);
    struct rkv_field *fields = calloc(hash.top.count, sizeof *fields);
    RKV_ASSERT(fields && rkv_hash_list(&hash, fields) == RKV_OK);
    rkv_rdb_write_hash_head(writer, hash.top.count);
    for (const struct rkv_field *field = fields; field < fields + hash.top.count; field++) {
        rkv_rdb_write_length(writer, (uint32_t)field->name.size);
        rkv_rdb_write(writer, field->name);
        rkv_rdb_write_length(writer, (uint32_t)field->value.size);
        rkv_rdb_write(writer, field->value);
    }
    free(fields);
}

static void check_round_trip(struct rkv_rdb_value value)
{
    struct rkv_rdb_buffer buffer = {0};
    struct rkv_rdb_writer writer = {.emit = append, .context = &buffer};
    if (value.kind == RKV_RDB_IS_HASH) {
        write_hash(&writer, value.bytes);
    } else if (value.kind == RKV_RDB_IS_STRING) {
        RKV_ASSERT(value.bytes.size <= VALUE_BYTES_MAX);
        rkv_rdb_write_string_head(&writer, (uint32_t)value.bytes.size);
        rkv_rdb_write(&writer, value.bytes);
    } else {
        return;
    }
    rkv_rdb_write_footer(&writer);

    struct rkv_bytes payload = {buffer.data, buffer.size};
    struct rkv_rdb_decoder decoder;
    struct rkv_rdb_value again;
    RKV_ASSERT(rkv_rdb_payload_is_sealed(payload));
    RKV_ASSERT(rkv_rdb_payload_decode(payload, RKV_GIB, &decoder, &again, NULL) == RKV_OK);
    RKV_ASSERT(again.kind == value.kind && again.bytes.size == value.bytes.size);
    /* An indexed hash lists its fields in another order than it was given them. */
    if (value.kind == RKV_RDB_IS_STRING || *(const uint8_t *)value.bytes.data == RKV_HASH_FLAT)
        RKV_ASSERT(rkv_bytes_equal(again.bytes, value.bytes));
    rkv_rdb_decoder_free(&decoder);
    free(buffer.data);
}

static uint64_t add_bytes(uint64_t digest, struct rkv_bytes bytes)
{
    return rkv_checksum(bytes.size ? bytes.data : "", bytes.size, digest);
}

/* A digest of all that it finds, and of how it ends. */
static uint64_t read_file(struct rkv_bytes file, size_t piece_bytes)
{
    struct cut_input input = {.rest = file, .piece_bytes = piece_bytes};
    struct rkv_rdb_reader reader;
    struct rkv_rdb_entry entry;
    struct rkv_error error = {""};
    uint64_t digest = 0;
    enum rkv_status status = rkv_rdb_open(&reader, next_piece, &input, VALUE_BYTES_MAX, &error);
    while (status == RKV_OK && (status = rkv_rdb_next(&reader, &entry)) == RKV_OK) {
        digest = add_bytes(add_bytes(digest, entry.key), entry.value.bytes);
        digest =
            rkv_digest_add(digest ^ entry.database ^ entry.value.kind, (uint64_t)entry.expiry_ms);
        if (piece_bytes == SIZE_MAX)
            check_round_trip(entry.value);
    }
    RKV_ASSERT((status == RKV_NOT_FOUND) == !*error.text);
    rkv_rdb_close(&reader);
    free(input.piece);
    return add_bytes(digest, (struct rkv_bytes){error.text, strlen(error.text)});
}

/* Whatever its checksum, which no fuzzer would guess. */
static void read_payload(struct rkv_bytes payload)
{
    (void)rkv_rdb_payload_is_sealed(payload);
    if (payload.size < RKV_RDB_FOOTER_BYTES)
        return;
    struct rkv_rdb_decoder decoder;
    struct rkv_rdb_value value;
    if (rkv_rdb_payload_decode(payload, VALUE_BYTES_MAX, &decoder, &value, NULL) == RKV_OK)
        check_round_trip(value);
    rkv_rdb_decoder_free(&decoder);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct rkv_bytes input = {data, size};
    if (size) {
        RKV_ASSERT(read_file(input, SIZE_MAX) == read_file(input, 1 + size % 7));
        read_payload(input);
    }
    return 0;
}
