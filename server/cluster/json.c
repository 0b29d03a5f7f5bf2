#include "server/cluster/json.h"

#include <inttypes.h>

#include "common/base/text.h"
#include "common/base/util.h"

void rkv_fields_reject(struct rkv_fields *fields, const char *name)
{
    if (!fields->bad)
        fields->bad = name;
}

uint64_t rkv_field_number(struct rkv_fields *fields, const json_t *object, const char *name,
                          uint64_t most)
{
    const json_t *value = json_object_get(object, name);
    uint64_t number = (uint64_t)json_integer_value(value);
    bool valid = json_is_string(value) ? rkv_parse_count(json_string_value(value), &number)
                                       : json_is_integer(value) && json_integer_value(value) >= 0;
    if (valid && number <= most)
        return number;
    rkv_fields_reject(fields, name);
    return 0;
}

bool rkv_field_flag(struct rkv_fields *fields, const json_t *object, const char *name)
{
    const json_t *value = json_object_get(object, name);
    if (!json_is_boolean(value))
        rkv_fields_reject(fields, name);
    return json_is_true(value);
}

void rkv_field_text(struct rkv_fields *fields, const json_t *object, const char *name, char *out,
                    size_t capacity)
{
    const char *text = json_string_value(json_object_get(object, name));
    if (!text || strlen(text) >= capacity) {
        rkv_fields_reject(fields, name);
        text = "";
    }
    rkv_format(out, capacity, "%s", text);
}

void rkv_field_words(struct rkv_fields *fields, const json_t *object, const char *name, char *out,
                     size_t capacity)
{
    const char *text = json_string_value(json_object_get(object, name));
    if (!text) {
        rkv_fields_reject(fields, name);
        text = "";
    }
    size_t size = rkv_format(out, capacity, "%s", text);
    while (size > 0 && ((uint8_t)text[size] & 0xc0) == 0x80) /* continues a UTF-8 character */
        out[--size] = '\0';
}

json_t *rkv_field_array(struct rkv_fields *fields, const json_t *object, const char *name,
                        size_t most)
{
    json_t *array = json_object_get(object, name);
    if (json_is_array(array) && json_array_size(array) <= most)
        return array;
    rkv_fields_reject(fields, name);
    return NULL;
}

uint64_t rkv_field_or_zero(const json_t *object, const char *name)
{
    return rkv_field_number(&(struct rkv_fields){0}, object, name, UINT64_MAX);
}

json_t *rkv_json_digits(uint64_t number)
{
    return json_sprintf("%" PRIu64, number);
}

json_t *rkv_json_printable(const char *text)
{
    char copy[RKV_ERROR_BYTES];
    size_t size = rkv_format(copy, sizeof copy, "%s", text);
    for (size_t at = 0; at < size;) {
        size_t length = rkv_printable_length((const uint8_t *)copy + at, size - at);
        if (length)
            at += length;
        else
            copy[at++] = '?';
    }
    return json_string(copy);
}

char *rkv_json_finish(json_t *value)
{
    char *text = value ? json_dumps(value, JSON_COMPACT) : NULL;
    json_decref(value);
    return text;
}

void rkv_json_append(json_t **array, json_t *item)
{
    if (json_array_append_new(*array, item) == 0)
        return;
    json_decref(*array);
    *array = NULL;
}
