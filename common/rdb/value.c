#include "common/rdb/value.h"

#include <search.h>
#include <stdlib.h>

#include "common/format/hash.h"
#include "common/rdb/codes.h"
#include "common/rdb/compact.h"
#include "common/rdb/skip.h"

#define EARLIEST_EXPIRY_BYTES 8
#define TEMPLATE_NODE_BYTES 64 /* what the tree takes for each */

struct hash_template {
    uint64_t id;
    size_t first, count; /* among the decoder's template_names */
};

static struct rkv_bytes bytes_of(const struct rkv_rdb_buffer *buffer)
{
    return (struct rkv_bytes){buffer->data, buffer->size};
}

static size_t count_of(const struct rkv_rdb_strings *strings)
{
    return strings->ends.size / sizeof(size_t);
}

static struct rkv_bytes string_at(const struct rkv_rdb_strings *strings, size_t index)
{
    const size_t *ends = (const size_t *)strings->ends.data;
    size_t start = index ? ends[index - 1] : 0;
    size_t size = ends[index] - start;
    return size ? (struct rkv_bytes){strings->text.data + start, size} : (struct rkv_bytes){0};
}

/* Each string counts for its end too, so that empty ones are limited as well. */
static uint64_t room_in(const struct rkv_rdb_strings *strings, uint64_t bytes_max)
{
    return bytes_max - rkv_min(bytes_max, strings->text.size + strings->ends.size);
}

static void end_string(struct rkv_rdb_input *in, struct rkv_rdb_strings *strings)
{
    size_t *end = rkv_rdb_extend(in, &strings->ends, sizeof *end);
    if (end)
        *end = strings->text.size;
}

/* False, having passed over it, if it does not fit. */
static bool read_string(struct rkv_rdb_input *in, struct rkv_rdb_strings *strings,
                        uint64_t bytes_max)
{
    uint64_t room = room_in(strings, bytes_max);
    if (!rkv_rdb_string(in, &strings->text, room) || !room)
        return false;
    end_string(in, strings);
    return true;
}

/* ---- Gathering the names and values of a hash */

static void read_part(struct rkv_rdb_decoder *decoder)
{
    decoder->overflowed |= !read_string(&decoder->in, &decoder->parts, decoder->bytes_max);
}

static void add_part(struct rkv_rdb_decoder *decoder, struct rkv_bytes part)
{
    if (part.size >= room_in(&decoder->parts, decoder->bytes_max)) {
        decoder->overflowed = true;
        return;
    }
    void *end = rkv_rdb_extend(&decoder->in, &decoder->parts.text, part.size);
    if (end)
        rkv_copy(end, part);
    end_string(&decoder->in, &decoder->parts);
}

static void gather_strings(struct rkv_rdb_decoder *decoder)
{
    for (uint64_t left = rkv_rdb_length(&decoder->in); left && rkv_rdb_ok(&decoder->in); left--) {
        read_part(decoder);
        read_part(decoder);
    }
}

static bool open_compact(struct rkv_rdb_decoder *decoder, struct rkv_rdb_compact *list,
                         bool ziplist)
{
    decoder->overflowed = !rkv_rdb_string(&decoder->in, &decoder->value, decoder->bytes_max);
    if (decoder->overflowed || !rkv_rdb_ok(&decoder->in))
        return false;
    rkv_rdb_compact_open(list, bytes_of(&decoder->value), ziplist);
    return true;
}

static void gather_compact(struct rkv_rdb_decoder *decoder, bool ziplist)
{
    struct rkv_rdb_compact list;
    if (!open_compact(decoder, &list, ziplist))
        return;
    for (struct rkv_bytes entry; !decoder->overflowed && rkv_rdb_compact_next(&list, &entry);)
        add_part(decoder, entry);
    if (list.damaged || (!decoder->overflowed && list.count % 2))
        rkv_rdb_damaged(&decoder->in, "the entries of a hash do not add up");
}

/* ---- Hashes whose fields may have TTLs. One can keep this encoding after the last is removed. */

static void gather_strings_with_ttls(struct rkv_rdb_decoder *decoder, bool valkey)
{
    struct rkv_rdb_input *in = &decoder->in;
    for (uint64_t left = rkv_rdb_length(in); left && rkv_rdb_ok(in); left--) {
        if (!valkey)
            decoder->has_field_ttls |= rkv_rdb_length(in) != 0;
        read_part(decoder);
        read_part(decoder);
        if (valkey)
            decoder->has_field_ttls |= rkv_rdb_fixed(in, 8) != UINT64_MAX;
    }
}

static void gather_listpack_with_ttls(struct rkv_rdb_decoder *decoder)
{
    struct rkv_rdb_compact list;
    if (!open_compact(decoder, &list, false))
        return;
    for (struct rkv_bytes entry; !decoder->overflowed && rkv_rdb_compact_next(&list, &entry);)
        if (list.count % 3)
            add_part(decoder, entry);
        else
            decoder->has_field_ttls |= !rkv_bytes_equal(entry, (struct rkv_bytes){"0", 1});
    if (list.damaged || (!decoder->overflowed && list.count % 3))
        rkv_rdb_damaged(&decoder->in, "the entries of a hash do not add up");
}

/* ---- Templates, by which Redis 8.10 saves the names of fields once for many hashes */

static int compare_templates(const void *a, const void *b)
{
    const struct hash_template *first = a, *second = b;
    return (first->id > second->id) - (first->id < second->id);
}

void rkv_rdb_decode_template(struct rkv_rdb_decoder *decoder)
{
    struct rkv_rdb_input *in = &decoder->in;
    struct hash_template read = {.id = rkv_rdb_length(in),
                                 .first = count_of(&decoder->template_names)};
    read.count = rkv_rdb_length(in);
    if (!read.count || tfind(&read, &decoder->templates, compare_templates))
        rkv_rdb_damaged(in, "a template of hashes is empty, or comes twice");
    struct rkv_rdb_strings *names = &decoder->template_names;
    uint64_t bytes_max = rkv_min(names->text.size + names->ends.size + RKV_RDB_TEMPLATE_BYTES_MAX,
                                 RKV_RDB_ALL_TEMPLATES_BYTES_MAX -
                                     rkv_min(++decoder->template_count * TEMPLATE_NODE_BYTES,
                                             RKV_RDB_ALL_TEMPLATES_BYTES_MAX));
    for (size_t i = 0; i < read.count && rkv_rdb_ok(in); i++)
        if (!read_string(in, names, bytes_max) && rkv_rdb_ok(in))
            in->status = rkv_fail(in->error, RKV_TOO_LARGE,
                                  "a template of hashes passes 1 MiB, or all of them 256 MiB");
    if (!rkv_rdb_ok(in))
        return;
    struct hash_template *kept = malloc(sizeof *kept);
    if (kept)
        *kept = read;
    if (!kept || !tsearch(kept, &decoder->templates, compare_templates)) {
        free(kept);
        in->status = rkv_fail(in->error, RKV_NO_RESOURCES, "out of memory");
    }
}

static struct hash_template find_template(struct rkv_rdb_decoder *decoder, uint64_t id)
{
    struct hash_template wanted = {.id = id};
    struct hash_template **found = tfind(&wanted, &decoder->templates, compare_templates);
    if (!found)
        rkv_rdb_damaged(&decoder->in, "a hash names a template that is missing");
    return found ? **found : wanted;
}

static void gather_template_strings(struct rkv_rdb_decoder *decoder)
{
    struct hash_template names = find_template(decoder, rkv_rdb_length(&decoder->in));
    for (size_t i = 0; i < names.count && rkv_rdb_ok(&decoder->in); i++) {
        add_part(decoder, string_at(&decoder->template_names, names.first + i));
        read_part(decoder);
    }
}

static void gather_template_listpack(struct rkv_rdb_decoder *decoder)
{
    struct rkv_rdb_compact list;
    struct rkv_bytes entry;
    int64_t id;
    if (!open_compact(decoder, &list, false))
        return;
    if (!rkv_rdb_compact_next(&list, &entry) || !rkv_parse_integer(entry, &id)) {
        rkv_rdb_damaged(&decoder->in, "a hash does not name its template");
        return;
    }
    struct hash_template names = find_template(decoder, (uint64_t)id);
    for (size_t i = 0; rkv_rdb_compact_next(&list, &entry) && i < names.count; i++) {
        add_part(decoder, string_at(&decoder->template_names, names.first + i));
        add_part(decoder, entry);
    }
    if (list.damaged || list.count != names.count + 1)
        rkv_rdb_damaged(&decoder->in, "a hash does not match its template");
}

/* ---- Packing */

enum rkv_status rkv_rdb_pack(const struct rkv_field *fields, size_t count,
                             struct rkv_buffer *packed, struct rkv_rdb_value *value,
                             struct rkv_error *error)
{
    free(packed->data);
    *packed = (struct rkv_buffer){0};
    *value = (struct rkv_rdb_value){.kind = RKV_RDB_HAS_LONG_NAME};
    for (size_t i = 0; i < count; i++)
        if (fields[i].name.size > RKV_FIELD_NAME_BYTES_MAX)
            return RKV_OK;
    enum rkv_status status = count ? rkv_hash_pack(fields, count, false, packed, error) : RKV_OK;
    value->kind = status == RKV_TOO_LARGE ? RKV_RDB_IS_TOO_LONG : RKV_RDB_IS_HASH;
    value->bytes = (struct rkv_bytes){packed->data, packed->size};
    return status == RKV_TOO_LARGE ? RKV_OK : status;
}

static struct rkv_rdb_value pack_parts(struct rkv_rdb_decoder *decoder)
{
    struct rkv_rdb_value value = {.kind = RKV_RDB_IS_TOO_LONG};
    size_t count = count_of(&decoder->parts) / 2;
    decoder->fields.size = 0;
    struct rkv_field *fields = decoder->overflowed ? NULL
                                                   : rkv_rdb_extend(&decoder->in, &decoder->fields,
                                                                    count * sizeof *fields);
    if (!fields)
        return value;
    for (size_t i = 0; i < count; i++)
        fields[i] = (struct rkv_field){string_at(&decoder->parts, 2 * i),
                                       string_at(&decoder->parts, 2 * i + 1)};
    enum rkv_status status =
        rkv_rdb_pack(fields, count, &decoder->packed, &value, decoder->in.error);
    if (status == RKV_INVALID)
        rkv_rdb_damaged(&decoder->in, "a hash has a field twice");
    else
        decoder->in.status = status;
    return value;
}

struct rkv_rdb_value rkv_rdb_decode(struct rkv_rdb_decoder *decoder, unsigned code)
{
    decoder->value.size = decoder->parts.text.size = decoder->parts.ends.size = 0;
    decoder->overflowed = decoder->has_field_ttls = false;
    switch (code) {
    case RKV_RDB_STRING:
        if (!rkv_rdb_string(&decoder->in, &decoder->value, decoder->bytes_max))
            return (struct rkv_rdb_value){.kind = RKV_RDB_IS_TOO_LONG};
        return (struct rkv_rdb_value){RKV_RDB_IS_STRING, bytes_of(&decoder->value)};
    case RKV_RDB_HASH:
        gather_strings(decoder);
        break;
    case RKV_RDB_HASH_ZIPLIST:
    case RKV_RDB_HASH_LISTPACK:
        gather_compact(decoder, code == RKV_RDB_HASH_ZIPLIST);
        break;
    case RKV_RDB_HASH_TTLS:
        rkv_rdb_take(&decoder->in, NULL, EARLIEST_EXPIRY_BYTES);
        gather_strings_with_ttls(decoder, false);
        break;
    case RKV_RDB_VALKEY_HASH_TTLS:
        gather_strings_with_ttls(decoder, true);
        break;
    case RKV_RDB_HASH_LISTPACK_TTLS:
        rkv_rdb_take(&decoder->in, NULL, EARLIEST_EXPIRY_BYTES);
        gather_listpack_with_ttls(decoder);
        break;
    case RKV_RDB_HASH_TEMPLATE_STRINGS:
        gather_template_strings(decoder);
        break;
    case RKV_RDB_HASH_TEMPLATE_LISTPACK:
        gather_template_listpack(decoder);
        break;
    default:
        return (struct rkv_rdb_value){.kind = rkv_rdb_skip_value(&decoder->in, code)};
    }
    if (decoder->has_field_ttls)
        return (struct rkv_rdb_value){.kind = RKV_RDB_HAS_FIELD_TTLS};
    return pack_parts(decoder);
}

void rkv_rdb_decoder_free(struct rkv_rdb_decoder *decoder)
{
    free(decoder->in.compressed.data);
    free(decoder->value.data);
    free(decoder->fields.data);
    free(decoder->packed.data);
    free(decoder->parts.text.data);
    free(decoder->parts.ends.data);
    tdestroy(decoder->templates, free);
    free(decoder->template_names.text.data);
    free(decoder->template_names.ends.data);
}
