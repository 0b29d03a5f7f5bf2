/* Packing a hash from its fields. */
#include <stdlib.h>

#include "common/format/hash.h"

/* Up to this many names are compared with each other. More go through the trie, which finds twins.
 */
#define FEW_FIELDS 24

static size_t write_length(uint8_t *out, size_t length)
{
    size_t bytes = 0;
    for (; length >= 0x80; length >>= 7)
        out[bytes++] = (uint8_t)(length | 0x80);
    out[bytes] = (uint8_t)length;
    return bytes + 1;
}

size_t rkv_hash_write_lengths(uint8_t out[RKV_HASH_LENGTHS_BYTES_MAX], struct rkv_field field)
{
    size_t bytes = write_length(out, (uint32_t)field.name.size);
    return bytes + write_length(out + bytes, (uint32_t)field.value.size);
}

size_t rkv_hash_write_node(uint8_t out[RKV_HASH_NODE_BYTES_MAX], const struct rkv_hash_node *node)
{
    uint16_t present = 0;
    size_t bytes = sizeof present;
    for (unsigned i = 0; i < RKV_HASH_CHILDREN; i++) {
        if (!node->children[i])
            continue;
        present |= (uint16_t)(1U << i);
        memcpy(out + bytes, &node->children[i], sizeof node->children[i]);
        bytes += sizeof node->children[i];
    }
    memcpy(out, &present, sizeof present);
    return bytes;
}

enum rkv_status rkv_hash_check_name(struct rkv_bytes name, struct rkv_error *error)
{
    if (name.size <= RKV_FIELD_NAME_BYTES_MAX)
        return RKV_OK;
    return rkv_fail(error, RKV_INVALID, "a field's name has %zu bytes; the limit is %d", name.size,
                    RKV_FIELD_NAME_BYTES_MAX);
}

static enum rkv_status fail_size(struct rkv_error *error)
{
    return rkv_fail(error, RKV_TOO_LARGE,
                    "the hash takes over 512 MiB; split it over several keys");
}

static enum rkv_status fail_twins(struct rkv_error *error, size_t first, size_t second)
{
    return rkv_fail(error, RKV_INVALID, "fields %zu and %zu of the hash have the same name", first,
                    second);
}

static enum rkv_status fail_memory(struct rkv_error *error)
{
    return rkv_fail(error, RKV_NO_RESOURCES, "no memory to pack a hash");
}

static enum rkv_status measure(const struct rkv_field *fields, size_t count, uint64_t *entry_bytes,
                               struct rkv_error *error)
{
    if (!count)
        return rkv_fail(error, RKV_INVALID, "a hash needs at least one field");
    for (const struct rkv_field *field = fields; field < fields + count; field++) {
        uint8_t lengths[RKV_HASH_LENGTHS_BYTES_MAX];
        if ((field->name.size && !field->name.data) || (field->value.size && !field->value.data))
            return rkv_fail(error, RKV_INVALID, "a field has a size, but its data is NULL");
        if (rkv_hash_check_name(field->name, error) != RKV_OK)
            return RKV_INVALID;
        if (field->value.size > RKV_VALUE_BYTES_MAX)
            return fail_size(error);
        *entry_bytes +=
            rkv_hash_write_lengths(lengths, *field) + field->name.size + field->value.size;
        if (*entry_bytes > RKV_VALUE_BYTES_MAX)
            return fail_size(error);
    }
    return RKV_OK;
}

static size_t write_entry(uint8_t *out, struct rkv_field field)
{
    uint8_t lengths[RKV_HASH_LENGTHS_BYTES_MAX];
    size_t bytes = rkv_hash_write_lengths(lengths, field);
    memcpy(out, lengths, bytes);
    rkv_copy(out + bytes, field.name);
    rkv_copy(out + bytes + field.name.size, field.value);
    return bytes + field.name.size + field.value.size;
}

/* ---- The indexed form */

struct trie_leaf {
    uint64_t sum;
    uint32_t link, number;
};

struct trie_builder {
    const struct rkv_field *fields;
    struct trie_leaf *spare; /* as many as there are fields */
    uint8_t *out;
    size_t size, capacity;
    struct rkv_error *error;
};

/* For one more node, and the trailer. */
static enum rkv_status make_room(struct trie_builder *builder)
{
    size_t needed = builder->size + RKV_HASH_NODE_BYTES_MAX + sizeof(struct rkv_hash_trailer);
    if (needed > RKV_VALUE_BYTES_MAX)
        return fail_size(builder->error);
    if (needed <= builder->capacity)
        return RKV_OK;
    uint8_t *larger = realloc(builder->out, needed + needed / 8);
    if (!larger)
        return fail_memory(builder->error);
    builder->out = larger;
    builder->capacity = needed + needed / 8;
    return RKV_OK;
}

/* Sorts the leaves by their child at this depth, and sets where each child's end. */
static void divide(struct trie_builder *builder, struct trie_leaf *leaves, size_t count,
                   unsigned depth, size_t ends[RKV_HASH_CHILDREN])
{
    size_t counts[RKV_HASH_CHILDREN] = {0};
    for (struct trie_leaf *leaf = leaves; leaf < leaves + count; leaf++) {
        if (depth % 16 == 0)
            leaf->sum = rkv_hash_sum(builder->fields[leaf->number].name, depth);
        counts[rkv_hash_child(leaf->sum, depth)]++;
    }
    for (size_t i = 0, start = 0; i < RKV_HASH_CHILDREN; start += counts[i++])
        ends[i] = start;
    for (const struct trie_leaf *leaf = leaves; leaf < leaves + count; leaf++)
        builder->spare[ends[rkv_hash_child(leaf->sum, depth)]++] = *leaf;
    memcpy(leaves, builder->spare, count * sizeof *leaves);
}

static enum rkv_status build(struct trie_builder *builder, struct trie_leaf *leaves, size_t count,
                             unsigned depth, uint32_t *link)
{
    if (count <= 1) {
        *link = count ? leaves->link : 0;
        return RKV_OK;
    }
    if (depth == RKV_HASH_DEPTH_MAX)
        return fail_twins(builder->error, leaves[0].number, leaves[1].number);
    size_t ends[RKV_HASH_CHILDREN];
    divide(builder, leaves, count, depth, ends);
    struct rkv_hash_node node;
    enum rkv_status status = RKV_OK;
    for (size_t i = 0, start = 0; status == RKV_OK && i < RKV_HASH_CHILDREN; start = ends[i++])
        status = build(builder, leaves + start, ends[i] - start, depth + 1, &node.children[i]);
    if (status == RKV_OK)
        status = make_room(builder);
    if (status != RKV_OK)
        return status;
    *link = (uint32_t)builder->size;
    builder->size += rkv_hash_write_node(builder->out + builder->size, &node);
    return RKV_OK;
}

static enum rkv_status pack_indexed(const struct rkv_field *fields, size_t count,
                                    uint64_t entry_bytes, struct rkv_buffer *packed,
                                    struct rkv_error *error)
{
    struct trie_leaf *leaves = malloc(2 * count * sizeof *leaves);
    uint8_t *out = malloc(1 + entry_bytes);
    if (!leaves || !out) {
        free(leaves);
        free(out);
        return fail_memory(error);
    }
    out[0] = RKV_HASH_INDEXED;
    for (uint32_t i = 0, at = 1; i < count; i++) {
        leaves[i] = (struct trie_leaf){.link = at | RKV_HASH_LEAF, .number = i};
        at += (uint32_t)write_entry(out + at, fields[i]);
    }
    struct trie_builder builder = {fields,          leaves + count,  out,
                                   1 + entry_bytes, 1 + entry_bytes, error};
    struct rkv_hash_trailer top = {.count = (uint32_t)count, .entry_bytes = (uint32_t)entry_bytes};
    enum rkv_status status = make_room(&builder);
    if (status == RKV_OK)
        status = build(&builder, leaves, count, 0, &top.root);
    free(leaves);
    if (status != RKV_OK) {
        free(builder.out);
        return status;
    }
    memcpy(builder.out + builder.size, &top, sizeof top);
    *packed = (struct rkv_buffer){builder.out, builder.size + sizeof top};
    return RKV_OK;
}

/* ---- The flat form */

static enum rkv_status check_twins(const struct rkv_field *fields, size_t count,
                                   uint64_t entry_bytes, struct rkv_error *error)
{
    if (count > FEW_FIELDS) {
        struct rkv_buffer trial = {0};
        enum rkv_status status = pack_indexed(fields, count, entry_bytes, &trial, error);
        free(trial.data);
        return status;
    }
    for (size_t second = 1; second < count; second++)
        for (size_t first = 0; first < second; first++)
            if (rkv_bytes_equal(fields[first].name, fields[second].name))
                return fail_twins(error, first, second);
    return RKV_OK;
}

enum rkv_status rkv_hash_pack(const struct rkv_field *fields, size_t count, bool indexed,
                              struct rkv_buffer *packed, struct rkv_error *error)
{
    uint64_t entry_bytes = 0;
    enum rkv_status status = measure(fields, count, &entry_bytes, error);
    if (status != RKV_OK)
        return status;
    if (indexed || !rkv_hash_fits_flat(entry_bytes))
        return pack_indexed(fields, count, entry_bytes, packed, error);
    status = check_twins(fields, count, entry_bytes, error);
    if (status != RKV_OK)
        return status;
    uint8_t *out = malloc(RKV_HASH_FLAT_HEAD_BYTES + entry_bytes);
    if (!out)
        return fail_memory(error);
    out[0] = RKV_HASH_FLAT;
    out[1] = (uint8_t)count;
    out[2] = (uint8_t)(count >> 8);
    size_t size = RKV_HASH_FLAT_HEAD_BYTES;
    for (size_t i = 0; i < count; i++)
        size += write_entry(out + size, fields[i]);
    *packed = (struct rkv_buffer){out, size};
    return RKV_OK;
}

/* ---- From a packed hash */

struct field_copies {
    const struct rkv_hash *hash;
    struct rkv_field *next;
    uint8_t *spare; /* for those that do not lie together */
};

static enum rkv_status take_field(void *context, const struct rkv_hash_entry *entry,
                                  uint64_t position)
{
    struct field_copies *copies = context;
    struct rkv_bytes both;
    size_t name_bytes = entry->value - entry->name;
    (void)position;
    if (rkv_hash_gather(copies->hash, entry->name, entry->end, copies->spare, &both) != RKV_OK)
        return RKV_CORRUPT;
    copies->spare += both.data == copies->spare ? both.size : 0;
    *copies->next++ = (struct rkv_field){
        {both.data, name_bytes}, {(const uint8_t *)both.data + name_bytes, both.size - name_bytes}};
    return RKV_OK;
}

enum rkv_status rkv_hash_repack(const struct rkv_hash *hash, bool indexed,
                                struct rkv_buffer *packed, struct rkv_error *error)
{
    size_t count = hash->top.count;
    struct rkv_field *fields =
        calloc(1, count * sizeof *fields + (hash->source.start ? hash->top.entry_bytes : 0));
    if (!fields)
        return fail_memory(error);
    struct field_copies copies = {hash, fields, (uint8_t *)(fields + count)};
    enum rkv_status status = rkv_hash_walk(hash, 0, take_field, &copies) == RKV_OK
                                 ? rkv_hash_pack(fields, count, indexed, packed, error)
                                 : rkv_fail(error, RKV_CORRUPT, RKV_HASH_MALFORMED);
    free(fields);
    return status;
}
