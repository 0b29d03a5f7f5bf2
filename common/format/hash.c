/* Reading a packed hash. */
#include "common/format/hash.h"

#define POSITION_DEPTH 12

enum rkv_status rkv_hash_gather(const struct rkv_hash *hash, uint64_t start, uint64_t end,
                                void *spare, struct rkv_bytes *bytes)
{
    *bytes = start < end ? rkv_hash_run(hash, start, end) : (struct rkv_bytes){"", 0};
    if (bytes->size == end - start)
        return RKV_OK;
    for (uint64_t at = start; at < end;) {
        struct rkv_bytes run = rkv_hash_run(hash, at, end);
        if (!run.size)
            return RKV_CORRUPT;
        rkv_copy((uint8_t *)spare + (at - start), run);
        at += run.size;
    }
    *bytes = (struct rkv_bytes){spare, end - start};
    return RKV_OK;
}

enum rkv_status rkv_hash_open(struct rkv_hash *hash, struct rkv_hash_source source)
{
    *hash = (struct rkv_hash){.source = source, .next = RKV_HASH_FLAT_HEAD_BYTES};
    struct rkv_hash_trailer *top = &hash->top, spare;
    struct rkv_bytes bytes;
    if (source.size <= RKV_HASH_FLAT_HEAD_BYTES || source.size > RKV_VALUE_BYTES_MAX)
        return RKV_CORRUPT;
    if (!source.start && source.rest[0] == RKV_HASH_FLAT) {
        top->count = source.rest[1] | (uint32_t)source.rest[2] << 8;
        top->entry_bytes = (uint32_t)source.size - RKV_HASH_FLAT_HEAD_BYTES;
        if (!rkv_hash_fits_flat(top->entry_bytes))
            return RKV_CORRUPT;
    } else {
        hash->indexed = true;
        if (source.size <= sizeof *top || rkv_hash_gather(hash, 0, 1, &spare, &bytes) != RKV_OK ||
            *(const uint8_t *)bytes.data != RKV_HASH_INDEXED ||
            rkv_hash_gather(hash, source.size - sizeof *top, source.size, &spare, &bytes) != RKV_OK)
            return RKV_CORRUPT;
        memcpy(top, bytes.data, sizeof *top);
    }
    return top->count && top->count <= top->entry_bytes / 2 && top->entry_bytes < source.size
               ? RKV_OK
               : RKV_CORRUPT;
}

/* Returns where the number ends, or NULL. */
static const uint8_t *read_length(const uint8_t *at, const uint8_t *end, uint64_t *length)
{
    *length = 0;
    for (unsigned shift = 0; at && at < end && shift < 35; shift += 7) {
        *length |= (uint64_t)(*at & 0x7f) << shift;
        if (!(*at++ & 0x80))
            return at;
    }
    return NULL;
}

enum rkv_status rkv_hash_read_entry(const struct rkv_hash *hash, uint32_t start,
                                    struct rkv_hash_entry *entry)
{
    uint8_t spare[RKV_HASH_LENGTHS_BYTES_MAX] = {0};
    struct rkv_bytes head;
    uint64_t size = hash->source.size, name_bytes, value_bytes;
    if (start >= size ||
        rkv_hash_gather(hash, start, rkv_min(start + sizeof spare, size), spare, &head) != RKV_OK)
        return RKV_CORRUPT;
    const uint8_t *first = head.data, *end = first + head.size;
    const uint8_t *after = read_length(read_length(first, end, &name_bytes), end, &value_bytes);
    if (!after)
        return RKV_CORRUPT;
    uint64_t name = start + (uint64_t)(after - first);
    if (name_bytes > RKV_FIELD_NAME_BYTES_MAX || name + name_bytes + value_bytes > size)
        return RKV_CORRUPT;
    *entry = (struct rkv_hash_entry){start, (uint32_t)name, (uint32_t)(name + name_bytes),
                                     (uint32_t)(name + name_bytes + value_bytes)};
    return RKV_OK;
}

/* Nearly all entries of a flat hash have lengths of one byte each. */
static inline enum rkv_status read_flat_entry(const struct rkv_hash *hash, uint32_t start,
                                              struct rkv_hash_entry *entry)
{
    const uint8_t *at = hash->source.rest + start;
    if (start + 2 > hash->source.size || (at[0] | at[1]) & 0x80)
        return rkv_hash_read_entry(hash, start, entry);
    *entry =
        (struct rkv_hash_entry){start, start + 2, start + 2 + at[0], start + 2 + at[0] + at[1]};
    return entry->end <= hash->source.size ? RKV_OK : RKV_CORRUPT;
}

enum rkv_status rkv_hash_read_node(const struct rkv_hash *hash, uint32_t link,
                                   struct rkv_hash_node *node)
{
    uint8_t spare[RKV_HASH_NODE_BYTES_MAX];
    struct rkv_bytes bytes;
    uint16_t present;
    uint64_t size = hash->source.size;
    if (link + sizeof present > size ||
        rkv_hash_gather(hash, link, rkv_min(link + sizeof spare, size), spare, &bytes) != RKV_OK)
        return RKV_CORRUPT;
    memcpy(&present, bytes.data, sizeof present);
    *node = (struct rkv_hash_node){0};
    size_t at = sizeof present;
    for (unsigned left = present; left; left &= left - 1, at += sizeof link) {
        uint32_t *child = &node->children[__builtin_ctz(left)];
        if (at + sizeof *child > bytes.size)
            return RKV_CORRUPT;
        memcpy(child, (const uint8_t *)bytes.data + at, sizeof *child);
        if (!*child || (*child & ~RKV_HASH_LEAF) >= link)
            return RKV_CORRUPT;
    }
    return present ? RKV_OK : RKV_CORRUPT;
}

static enum rkv_status find_flat(struct rkv_hash *hash, struct rkv_bytes name,
                                 struct rkv_hash_entry *entry)
{
    uint32_t at = hash->next;
    for (uint32_t left = hash->top.count; left; left--, at = entry->end) {
        if (read_flat_entry(hash, at < hash->source.size ? at : RKV_HASH_FLAT_HEAD_BYTES, entry) !=
            RKV_OK)
            return RKV_CORRUPT;
        struct rkv_bytes own = {hash->source.rest + entry->name, entry->value - entry->name};
        /* Names tend to differ at their ends. */
        if (own.size == name.size && (!own.size || (((const char *)own.data)[own.size - 1] ==
                                                        ((const char *)name.data)[own.size - 1] &&
                                                    memcmp(own.data, name.data, own.size) == 0))) {
            hash->next = entry->end;
            return RKV_OK;
        }
    }
    return RKV_NOT_FOUND;
}

static enum rkv_status compare_name(const struct rkv_hash *hash, const struct rkv_hash_entry *entry,
                                    struct rkv_bytes name)
{
    if (entry->value - entry->name != name.size)
        return RKV_NOT_FOUND;
    for (size_t done = 0; done < name.size;) {
        struct rkv_bytes run = rkv_hash_run(hash, entry->name + done, entry->value);
        if (!run.size)
            return RKV_CORRUPT;
        if (memcmp(run.data, (const uint8_t *)name.data + done, run.size) != 0)
            return RKV_NOT_FOUND;
        done += run.size;
    }
    return RKV_OK;
}

enum rkv_status rkv_hash_find(struct rkv_hash *hash, struct rkv_bytes name,
                              struct rkv_hash_entry *entry)
{
    if (!hash->indexed)
        return find_flat(hash, name, entry);
    uint32_t link = hash->top.root;
    uint64_t sum = 0;
    for (unsigned depth = 0; link && !(link & RKV_HASH_LEAF); depth++) {
        struct rkv_hash_node node;
        if (depth == RKV_HASH_DEPTH_MAX || rkv_hash_read_node(hash, link, &node) != RKV_OK)
            return RKV_CORRUPT;
        sum = depth % 16 ? sum : rkv_hash_sum(name, depth);
        link = node.children[rkv_hash_child(sum, depth)];
    }
    if (!link)
        return RKV_NOT_FOUND;
    enum rkv_status status = rkv_hash_read_entry(hash, link & ~RKV_HASH_LEAF, entry);
    return status == RKV_OK ? compare_name(hash, entry, name) : status;
}

/* ---- Walking */

struct hash_walk {
    const struct rkv_hash *hash;
    uint64_t from;
    rkv_hash_visit_fn *visit;
    void *context;
    /* Not yet met. Links that lead to one entry twice would otherwise make a walk endless. */
    uint32_t count, entry_bytes;
};

static inline enum rkv_status meet(struct hash_walk *walk, const struct rkv_hash_entry *entry,
                                   uint64_t position)
{
    if (!walk->count || entry->end - entry->start > walk->entry_bytes)
        return RKV_CORRUPT;
    walk->count--;
    walk->entry_bytes -= entry->end - entry->start;
    return walk->visit(walk->context, entry, position);
}

static enum rkv_status walk_link(struct hash_walk *walk, uint32_t link, unsigned depth,
                                 uint64_t position)
{
    if (link & RKV_HASH_LEAF) {
        struct rkv_hash_entry entry;
        enum rkv_status status = rkv_hash_read_entry(walk->hash, link & ~RKV_HASH_LEAF, &entry);
        return status == RKV_OK ? meet(walk, &entry, position) : status;
    }
    struct rkv_hash_node node;
    enum rkv_status status =
        depth < RKV_HASH_DEPTH_MAX ? rkv_hash_read_node(walk->hash, link, &node) : RKV_CORRUPT;
    uint64_t width = depth < POSITION_DEPTH ? (uint64_t)1 << 4 * (POSITION_DEPTH - 1 - depth) : 0;
    for (unsigned i = 0; status == RKV_OK && i < RKV_HASH_CHILDREN; i++, position += width)
        if (node.children[i] && (!width || position + width > walk->from))
            status = walk_link(walk, node.children[i], depth + 1, position);
    return status;
}

enum rkv_status rkv_hash_walk(const struct rkv_hash *hash, uint64_t from, rkv_hash_visit_fn *visit,
                              void *context)
{
    struct hash_walk walk = {hash, from, visit, context, hash->top.count, hash->top.entry_bytes};
    enum rkv_status status = hash->indexed ? walk_link(&walk, hash->top.root, 0, 0) : RKV_OK;
    struct rkv_hash_entry entry = {.end = RKV_HASH_FLAT_HEAD_BYTES};
    while (!hash->indexed && status == RKV_OK && walk.count) {
        status = read_flat_entry(hash, entry.end, &entry);
        if (status == RKV_OK)
            status = meet(&walk, &entry, 0);
    }
    bool is_whole = !hash->indexed || !from;
    return status == RKV_OK && is_whole && (walk.count || walk.entry_bytes) ? RKV_CORRUPT : status;
}

struct field_list {
    const uint8_t *packed;
    struct rkv_field *next;
};

static enum rkv_status list_field(void *context, const struct rkv_hash_entry *entry,
                                  uint64_t position)
{
    struct field_list *list = context;
    (void)position;
    *list->next++ = (struct rkv_field){{list->packed + entry->name, entry->value - entry->name},
                                       {list->packed + entry->value, entry->end - entry->value}};
    return RKV_OK;
}

enum rkv_status rkv_hash_list(const struct rkv_hash *hash, struct rkv_field *fields)
{
    RKV_ASSERT(!hash->source.start);
    struct field_list list = {hash->source.rest, fields};
    if (hash->indexed)
        return rkv_hash_walk(hash, 0, list_field, &list);
    /* A client's read of a short hash would spend much of its time in the walk's calls. */
    struct rkv_hash_entry entry = {.end = RKV_HASH_FLAT_HEAD_BYTES};
    for (uint32_t left = hash->top.count; left; left--) {
        if (read_flat_entry(hash, entry.end, &entry) != RKV_OK)
            return RKV_CORRUPT;
        (void)list_field(&list, &entry, 0);
    }
    return entry.end == hash->source.size ? RKV_OK : RKV_CORRUPT;
}
