#include "client/tools/kvctl/record.h"

#include <inttypes.h>
#include <sodium.h>
#include <stdlib.h>

#include "client/tools/shared/json_line.h"
#include "common/base/clock.h"
#include "common/base/text.h"
#include "common/base/util.h"

/* Longer values go as base64, whose growth is bounded and which needs no copy. */
#define TEXT_BYTES_MAX RKV_MIB
#define BASE64_CHUNK_BYTES 3072U /* a multiple of 3, so that only the last is padded */
#define NUMBER_MAX ((uint64_t)1 << 53)
#define FORMAT 2 /* a dump that names none has no marks, and no dumped_at_ms */

enum {
    KEY,
    KEY_BASE64,
    VALUE,
    VALUE_BASE64,
    HASH,
    HASH_BASE64,
    TTL_MS,
    DUMPED_AT_MS,
    DUMP_FORMAT,
    DUMP_KEYS,
    FIELDS
};
static const char *const names[FIELDS] = {"key",         "key_base64",  "value",  "value_base64",
                                          "hash",        "hash_base64", "ttl_ms", "dumped_at_ms",
                                          "dump_format", "dump_keys"};

uint64_t rkv_dump_now_ms(void)
{
    return rkv_clock_ns(CLOCK_REALTIME) / RKV_NS_PER_MS;
}

/* ---- Writing ---- */

static bool write_base64(FILE *out, struct rkv_bytes bytes)
{
    char text[sodium_base64_ENCODED_LEN(BASE64_CHUNK_BYTES, sodium_base64_VARIANT_ORIGINAL)];
    for (size_t at = 0; at < bytes.size; at += BASE64_CHUNK_BYTES) {
        sodium_bin2base64(text, sizeof text, (const uint8_t *)bytes.data + at,
                          rkv_min(bytes.size - at, BASE64_CHUNK_BYTES),
                          sodium_base64_VARIANT_ORIGINAL);
        if (fputs(text, out) == EOF)
            return false;
    }
    return true;
}

static bool needs_base64(struct rkv_bytes bytes)
{
    return bytes.size > TEXT_BYTES_MAX || !rkv_is_text(bytes);
}

static bool write_string(FILE *out, struct rkv_bytes bytes, bool as_base64)
{
    if (as_base64)
        return fputc('"', out) != EOF && write_base64(out, bytes) && fputc('"', out) != EOF;
    /* JSON itself escapes only ASCII's controls, and a dump is often looked at in a terminal. */
    size_t flags = JSON_ENCODE_ANY | (rkv_is_plain_text(bytes) ? 0 : JSON_ENSURE_ASCII);
    json_t *text = json_stringn_nocheck(bytes.size ? bytes.data : "", bytes.size);
    bool written = text && json_dumpf(text, out, flags) == 0;
    json_decref(text);
    return written;
}

static bool write_field(FILE *out, int field, struct rkv_bytes bytes)
{
    bool as_base64 = needs_base64(bytes);
    return fprintf(out, "\"%s\":", names[field + as_base64]) > 0 &&
           write_string(out, bytes, as_base64);
}

/* As an object. If any name or value needs base64, all have it. */
static bool write_hash(FILE *out, const struct rkv_field *fields, size_t count)
{
    bool as_base64 = false;
    for (const struct rkv_field *field = fields; field < fields + count; field++)
        as_base64 |= needs_base64(field->name) || needs_base64(field->value) ||
                     memchr(field->name.data, 0, field->name.size); /* which JSON parsers refuse */
    bool written = fprintf(out, "\"%s\":", names[HASH + as_base64]) > 0;
    for (size_t i = 0; written && i < count; i++)
        written = fputc(i ? ',' : '{', out) != EOF &&
                  write_string(out, fields[i].name, as_base64) && fputc(':', out) != EOF &&
                  write_string(out, fields[i].value, as_base64);
    return written && fputc('}', out) != EOF;
}

static bool write_number(FILE *out, const char *before, int field, uint64_t number)
{
    return fprintf(out, "%s\"%s\":%" PRIu64, before, names[field], number) > 0;
}

bool rkv_dump_write(struct rkv_dump_writer *writer, const struct rkv_dump_record *record)
{
    FILE *out = writer->out;
    bool first = writer->keys++ == 0;
    return fputs(first ? "{" : "}\n{", out) != EOF && write_field(out, KEY, record->key) &&
           fputc(',', out) != EOF &&
           (record->fields ? write_hash(out, record->fields, record->field_count)
                           : write_field(out, VALUE, record->value)) &&
           (!record->ttl_ms || (write_number(out, ",", TTL_MS, record->ttl_ms) &&
                                write_number(out, ",", DUMPED_AT_MS, record->dumped_at_ms))) &&
           (!first || write_number(out, ",", DUMP_FORMAT, FORMAT));
}

bool rkv_dump_end(struct rkv_dump_writer *writer, bool whole)
{
    FILE *out = writer->out;
    if (!whole)
        return !writer->keys || fputs("}\n", out) != EOF;
    return (writer->keys || write_number(out, "{", DUMP_FORMAT, FORMAT)) &&
           write_number(out, ",", DUMP_KEYS, writer->keys) && fputs("}\n", out) != EOF;
}

/* ---- Parsing ---- */

/* A misspelled field must not pass: it could be a TTL. Null stands for a field left out. */
static enum rkv_status sort_fields(json_t *object, json_t **fields, struct rkv_error *error)
{
    for (void *at = json_object_iter(object); at; at = json_object_iter_next(object, at)) {
        const char *name = json_object_iter_key(at);
        int field = 0;
        while (field < FIELDS && strcmp(name, names[field]) != 0)
            field++;
        if (field == FIELDS)
            return rkv_fail(error, RKV_INVALID,
                            "unknown field \"%.60s\"; the fields are key or key_base64, value or "
                            "value_base64, hash or hash_base64, ttl_ms, dumped_at_ms, dump_format "
                            "and dump_keys",
                            name);
        if (!json_is_null(json_object_iter_value(at)))
            fields[field] = json_object_iter_value(at);
    }
    return RKV_OK;
}

/* Takes the URL alphabet, line breaks and missing padding too. `text` ends in a zero byte. */
static bool decode_base64(struct rkv_bytes text, uint8_t *out, size_t *size)
{
    static const int variants[2][2] = {
        {sodium_base64_VARIANT_ORIGINAL_NO_PADDING, sodium_base64_VARIANT_ORIGINAL},
        {sodium_base64_VARIANT_URLSAFE_NO_PADDING, sodium_base64_VARIANT_URLSAFE},
    };
    /* libsodium would skip a zero byte, and read one above 127 as a digit. */
    if (strspn(text.data,
               "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/-_=\r\n") !=
        text.size)
        return false;
    int variant = variants[strpbrk(text.data, "-_") != NULL][strchr(text.data, '=') != NULL];
    return sodium_base642bin(out, text.size, text.data, text.size, "\r\n", size, NULL, variant) ==
           0;
}

/* Decodes KEY or VALUE, in either form, to `out`, which has room for the JSON string. */
static enum rkv_status take_bytes(json_t **fields, int field, uint8_t *out, struct rkv_bytes *bytes,
                                  struct rkv_error *error)
{
    if (!fields[field] == !fields[field + 1])
        return rkv_fail(error, RKV_INVALID,
                        fields[field] ? "give \"%s\" or \"%s\", not both"
                                      : "there is no \"%s\" or \"%s\"",
                        names[field], names[field + 1]);
    int given = fields[field] ? field : field + 1;
    if (!json_is_string(fields[given]))
        return rkv_fail(error, RKV_INVALID, "\"%s\" must be a string, in quotes", names[given]);
    struct rkv_bytes text = {json_string_value(fields[given]), json_string_length(fields[given])};
    *bytes = (struct rkv_bytes){out, text.size};
    if (given == field)
        rkv_copy(out, text);
    else if (!decode_base64(text, out, &bytes->size))
        return rkv_fail(error, RKV_INVALID, "\"%s\" is not valid base64", names[given]);
    return RKV_OK;
}

/* Decodes a name or a value of a hash to *out, and moves that past it. */
static bool take_part(struct rkv_bytes text, bool is_base64, uint8_t **out, struct rkv_bytes *bytes)
{
    *bytes = (struct rkv_bytes){*out, text.size};
    if (!is_base64)
        rkv_copy(*out, text);
    else if (!decode_base64(text, *out, &bytes->size))
        return false;
    *out += bytes->size;
    return true;
}

/* Decodes the object's members to `out`, which has room for them all. */
static enum rkv_status take_members(json_t *object, int given, uint8_t *out,
                                    struct rkv_field *members, struct rkv_error *error)
{
    for (void *at = json_object_iter(object); at;
         at = json_object_iter_next(object, at), members++) {
        const char *name = json_object_iter_key(at);
        const json_t *value = json_object_iter_value(at);
        if (!json_is_string(value))
            return rkv_fail(error, RKV_INVALID,
                            "the value of \"%.60s\" in \"%s\" must be a string, in quotes", name,
                            names[given]);
        struct rkv_bytes texts[] = {{name, strlen(name)},
                                    {json_string_value(value), json_string_length(value)}};
        if (!take_part(texts[0], given == HASH_BASE64, &out, &members->name) ||
            !take_part(texts[1], given == HASH_BASE64, &out, &members->value))
            return rkv_fail(error, RKV_INVALID,
                            "\"%.60s\" in \"%s\", or its value, is not valid base64", name,
                            names[given]);
    }
    return RKV_OK;
}

/* Packs the hash into the record's memory, after its key. */
static enum rkv_status take_hash(json_t **fields, struct rkv_dump_record *record,
                                 struct rkv_error *error)
{
    int given = fields[HASH] ? HASH : HASH_BASE64;
    size_t count = json_object_size(fields[given]), key_bytes = record->key.size;
    if (fields[VALUE] || fields[VALUE_BASE64] || (fields[HASH] && fields[HASH_BASE64]))
        return rkv_fail(error, RKV_INVALID,
                        "give only one of value, value_base64, hash and hash_base64");
    if (!count)
        return rkv_fail(error, RKV_INVALID, "\"%s\" must be an object with at least one field",
                        names[given]);
    struct rkv_field *members = calloc(count, sizeof *members);
    if (!members)
        return rkv_fail(error, RKV_NO_RESOURCES, "out of memory");
    struct rkv_buffer packed = {0};
    enum rkv_status status =
        take_members(fields[given], given, (uint8_t *)record->memory + key_bytes, members, error);
    if (status == RKV_OK && (status = rkv_pack_hash(members, count, &packed)) != RKV_OK)
        rkv_fail(error, status, "%s", rkv_last_error());
    free(members);
    uint8_t *memory = status == RKV_OK ? realloc(record->memory, key_bytes + packed.size) : NULL;
    if (memory) {
        rkv_copy(memory + key_bytes, (struct rkv_bytes){packed.data, packed.size});
        record->memory = memory;
        record->key.data = memory;
        record->value = (struct rkv_bytes){memory + key_bytes, packed.size};
    }
    free(packed.data);
    return status != RKV_OK || memory ? status : rkv_fail(error, RKV_NO_RESOURCES, "out of memory");
}

/* Tools that pass JSON through floats or text write 5000.0 or "5000". */
static bool take_number(const json_t *field, uint64_t min, uint64_t *number)
{
    if (json_is_string(field))
        return rkv_parse_count(json_string_value(field), number) && *number >= min &&
               *number <= NUMBER_MAX;
    double real = json_number_value(field);
    if (!json_is_number(field) || real < (double)min || real > (double)NUMBER_MAX)
        return false;
    *number = (uint64_t)real;
    return real == (double)*number;
}

static enum rkv_status take_expiry(json_t **fields, struct rkv_dump_record *record,
                                   struct rkv_error *error)
{
    /* In 1973. A smaller number is in seconds, and would make every key look long expired. */
    const uint64_t earliest_ms = 100000000000;
    if (fields[TTL_MS] && !take_number(fields[TTL_MS], 1, &record->ttl_ms))
        return rkv_fail(
            error, RKV_INVALID,
            "\"ttl_ms\" must be a whole number of milliseconds from 1 to 2^53; leave it "
            "out for a key that never expires");
    if (fields[DUMPED_AT_MS] &&
        !take_number(fields[DUMPED_AT_MS], earliest_ms, &record->dumped_at_ms))
        return rkv_fail(error, RKV_INVALID,
                        "\"dumped_at_ms\" must be a Unix time in whole milliseconds; leave it out "
                        "for a TTL that starts at loading");
    return RKV_OK;
}

/* Before any other field is judged, since a later format would have ones that are unknown here. */
static enum rkv_status check_format(const json_t *object, struct rkv_error *error)
{
    const json_t *field = json_object_get(object, names[DUMP_FORMAT]);
    uint64_t format;
    if (!field || json_is_null(field) || (take_number(field, 0, &format) && format == FORMAT))
        return RKV_OK;
    return rkv_fail(error, RKV_INVALID,
                    "\"dump_format\" is not %d; if a later release wrote this dump, upgrade kvctl",
                    FORMAT);
}

static enum rkv_status take_marks(json_t **fields, struct rkv_dump_record *record,
                                  struct rkv_error *error)
{
    record->first = fields[DUMP_FORMAT] != NULL;
    record->last = fields[DUMP_KEYS] != NULL;
    if (record->last && !take_number(fields[DUMP_KEYS], 0, &record->dump_keys))
        return rkv_fail(error, RKV_INVALID, "\"dump_keys\" must be a whole number");
    return RKV_OK;
}

static enum rkv_status take_record(json_t **fields, struct rkv_dump_record *record,
                                   struct rkv_error *error)
{
    if (take_marks(fields, record, error) != RKV_OK)
        return RKV_INVALID;
    uint8_t *memory = record->memory;
    record->is_hash = fields[HASH] || fields[HASH_BASE64];
    bool has_data = record->is_hash || fields[KEY] || fields[KEY_BASE64] || fields[VALUE] ||
                    fields[VALUE_BASE64];
    if (record->last && !record->dump_keys && !has_data)
        return RKV_OK;
    if (take_bytes(fields, KEY, memory, &record->key, error) != RKV_OK)
        return RKV_INVALID;
    enum rkv_status status = record->is_hash ? take_hash(fields, record, error)
                                             : take_bytes(fields, VALUE, memory + record->key.size,
                                                          &record->value, error);
    if (status != RKV_OK)
        return status;
    if (!record->key.size || record->key.size > RKV_KEY_BYTES_MAX)
        return rkv_fail(error, RKV_INVALID, "the key has %zu bytes, but must have 1 to %d",
                        record->key.size, RKV_KEY_BYTES_MAX);
    if (record->value.size > RKV_VALUE_BYTES_MAX)
        return rkv_fail(error, RKV_TOO_LARGE, "the value has %zu bytes, but the limit is %s",
                        record->value.size, rkv_size_text(RKV_VALUE_BYTES_MAX).text);
    return take_expiry(fields, record, error);
}

enum rkv_status rkv_dump_record_parse(struct rkv_word line, struct rkv_dump_record *record,
                                      struct rkv_error *error)
{
    *record = (struct rkv_dump_record){0};
    json_t *object = rkv_json_line_parse(line, error);
    if (!object)
        return RKV_INVALID;
    json_t *fields[FIELDS] = {0};
    record->memory = malloc(line.size);
    enum rkv_status status = record->memory ? check_format(object, error)
                                            : rkv_fail(error, RKV_NO_RESOURCES, "out of memory");
    if (status == RKV_OK)
        status = sort_fields(object, fields, error);
    if (record->memory && status == RKV_OK)
        status = take_record(fields, record, error);
    json_decref(object);
    if (status != RKV_OK) {
        free(record->memory);
        record->memory = NULL;
    }
    return status;
}

bool rkv_dump_line_may_be_marked(struct rkv_word line)
{
    return strstr(line.text, "\"dump_") != NULL;
}
