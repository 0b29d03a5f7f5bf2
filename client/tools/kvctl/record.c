#include "client/tools/kvctl/record.h"

#include <inttypes.h>
#include <jansson.h>
#include <stdlib.h>

#include "client/tools/kvctl/base64.h"
#include "common/base/text.h"
#include "common/base/util.h"

/* Longer values go as base64, whose growth is bounded and which needs no copy. */
#define TEXT_BYTES_MAX RKV_MIB
#define TTL_MS_MAX ((uint64_t)1 << 53)

enum {
    KEY,
    KEY_BASE64,
    VALUE,
    VALUE_BASE64,
    TTL_MS,
    FIELDS
};
static const char *const names[FIELDS] = {"key", "key_base64", "value", "value_base64", "ttl_ms"};

static bool write_field(FILE *out, int field, struct rkv_bytes bytes)
{
    if (bytes.size > TEXT_BYTES_MAX || !rkv_is_text(bytes))
        return fprintf(out, "\"%s\":\"", names[field + 1]) > 0 && rkv_base64_write(out, bytes) &&
               fputc('"', out) != EOF;
    json_t *text = json_stringn_nocheck(bytes.size ? bytes.data : "", bytes.size);
    bool written = text && fprintf(out, "\"%s\":", names[field]) > 0 &&
                   json_dumpf(text, out, JSON_ENCODE_ANY) == 0;
    json_decref(text);
    return written;
}

bool rkv_dump_record_write(FILE *out, const struct rkv_dump_record *record)
{
    return fputc('{', out) != EOF && write_field(out, KEY, record->key) && fputc(',', out) != EOF &&
           write_field(out, VALUE, record->value) &&
           (!record->ttl_ms || fprintf(out, ",\"ttl_ms\":%" PRIu64, record->ttl_ms) > 0) &&
           fputs("}\n", out) != EOF;
}

static enum rkv_status explain_syntax(struct rkv_word line, const json_error_t *syntax,
                                      struct rkv_error *error)
{
    const char *advice = "; JSON has no comments, NaN, single quotes or trailing commas";
    char first = line.text[strspn(line.text, " \t")];
    if (first == '[')
        advice = "; if this is one JSON array, convert it with `jq -c '.[]'`";
    else if (memchr(line.text, '\r', line.size))
        advice = "; if lines end in a bare CR, convert them with `tr '\\r' '\\n'`";
    else if (memchr(line.text, '\0', line.size))
        advice = "; if this is UTF-16, convert it to UTF-8 with iconv";
    else if (first != '{')
        advice = "; each line must be a JSON object, so remove comments, titles and fences";
    else if (json_error_code(syntax) == json_error_invalid_utf8)
        advice = "; convert the file to UTF-8 with iconv, or give binary data as base64";
    else if (json_error_code(syntax) == json_error_premature_end_of_input)
        advice = "; the line is cut short, or the object spans lines, which `jq -c .` joins";
    else if (json_error_code(syntax) == json_error_end_of_input_expected)
        advice = "; a line holds one object, with no comma after it";
    return rkv_fail(error, RKV_INVALID, "bad JSON at column %d: %s%s", syntax->column, syntax->text,
                    advice);
}

/* A misspelled field must not pass: it could be a TTL. Null stands for a field left out. */
static enum rkv_status sort_fields(json_t *object, json_t **fields, struct rkv_error *error)
{
    if (!json_is_object(object))
        return rkv_fail(error, RKV_INVALID,
                        "a line must be an object such as {\"key\":\"k\",\"value\":\"v\"}%s",
                        json_is_array(object) ? "; convert an array with `jq -c '.[]'`" : "");
    for (void *at = json_object_iter(object); at; at = json_object_iter_next(object, at)) {
        const char *name = json_object_iter_key(at);
        int field = 0;
        while (field < FIELDS && strcmp(name, names[field]) != 0)
            field++;
        if (field == FIELDS)
            return rkv_fail(error, RKV_INVALID,
                            "unknown field \"%.60s\"; the fields are key or key_base64, value or "
                            "value_base64, and ttl_ms",
                            name);
        if (!json_is_null(json_object_iter_value(at)))
            fields[field] = json_object_iter_value(at);
    }
    return RKV_OK;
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
    else if (!rkv_base64_decode(text, out, &bytes->size))
        return rkv_fail(error, RKV_INVALID, "\"%s\" is not valid base64", names[given]);
    return RKV_OK;
}

/* Tools that pass JSON through floats or text write 5000.0 or "5000". */
static enum rkv_status take_ttl(const json_t *field, uint64_t *ttl_ms, struct rkv_error *error)
{
    *ttl_ms = 0;
    if (!field)
        return RKV_OK;
    double number = json_number_value(field);
    bool whole = number >= 1 && number <= (double)TTL_MS_MAX && number == (double)(uint64_t)number;
    if (whole)
        *ttl_ms = (uint64_t)number;
    else if (json_is_string(field))
        whole = rkv_parse_count(json_string_value(field), ttl_ms);
    if (whole && *ttl_ms && *ttl_ms <= TTL_MS_MAX)
        return RKV_OK;
    return rkv_fail(error, RKV_INVALID,
                    "\"ttl_ms\" must be a whole number of milliseconds from 1 to 2^53; leave it "
                    "out for a key that never expires");
}

static enum rkv_status take_record(json_t **fields, uint8_t *memory, struct rkv_dump_record *record,
                                   struct rkv_error *error)
{
    if (take_bytes(fields, KEY, memory, &record->key, error) != RKV_OK ||
        take_bytes(fields, VALUE, memory + record->key.size, &record->value, error) != RKV_OK)
        return RKV_INVALID;
    if (!record->key.size || record->key.size > RKV_KEY_BYTES_MAX)
        return rkv_fail(error, RKV_INVALID, "the key has %zu bytes, but must have 1 to %d",
                        record->key.size, RKV_KEY_BYTES_MAX);
    if (record->value.size > RKV_VALUE_BYTES_MAX)
        return rkv_fail(error, RKV_TOO_LARGE, "the value has %zu bytes, but the limit is %s",
                        record->value.size, rkv_size_text(RKV_VALUE_BYTES_MAX).text);
    return take_ttl(fields[TTL_MS], &record->ttl_ms, error);
}

enum rkv_status rkv_dump_record_parse(struct rkv_word line, struct rkv_dump_record *record,
                                      struct rkv_error *error)
{
    json_error_t syntax;
    json_t *object = json_loadb(line.text, line.size,
                                JSON_REJECT_DUPLICATES | JSON_ALLOW_NUL | JSON_DECODE_ANY, &syntax);
    if (!object)
        return explain_syntax(line, &syntax, error);
    json_t *fields[FIELDS] = {0};
    uint8_t *memory = malloc(line.size);
    enum rkv_status status = memory ? sort_fields(object, fields, error)
                                    : rkv_fail(error, RKV_NO_RESOURCES, "out of memory");
    if (memory && status == RKV_OK)
        status = take_record(fields, memory, record, error);
    json_decref(object);
    if (status == RKV_OK)
        record->memory = memory;
    else
        free(memory);
    return status;
}
