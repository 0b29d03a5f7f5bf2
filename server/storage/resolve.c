#include "server/storage/resolve.h"

#include "server/storage/record.h"

static struct rkv_stored stored_of(const struct rkv_logged *put)
{
    struct rkv_bytes value = rkv_logged_value(put);
    if (put->flags & RKV_LOGGED_DAMAGED)
        return (struct rkv_stored){.form = RKV_FORM_DAMAGED};
    if (!(put->flags & RKV_LOGGED_ELSEWHERE))
        return (struct rkv_stored){.form = RKV_FORM_INLINE,
                                   .value_sum = put->value_sum,
                                   .value = value,
                                   .reference.bytes = value.size};
    struct rkv_stored stored = {.form = RKV_FORM_LONG, .reference = rkv_reference_in(value)};
    /* Only a builder's records refer to short values. They have the value's sum as its id. */
    if (stored.reference.bytes <= RKV_INLINE_BYTES_MAX) {
        stored.form = RKV_FORM_EXTENT;
        stored.value_sum = (uint32_t)stored.reference.id;
    }
    return stored;
}

bool rkv_resolve(const struct rkv_view *view, struct rkv_bytes key, const struct rkv_effect *effect,
                 const struct rkv_stored *stored, struct rkv_resolved *resolved)
{
    const struct rkv_logged *put = effect ? effect->put : NULL;
    if ((effect && effect->latest->kind == RKV_CHANGE_DELETE) || (!put && !stored))
        return false;
    resolved->key = key;
    resolved->stored = put ? stored_of(put) : *stored;
    resolved->stored.type = put ? put->type : stored->type;
    resolved->effect = effect ? *effect : (struct rkv_effect){0};
    if (effect) {
        resolved->stored.version = effect->latest->version;
        resolved->stored.expiry_ms = effect->latest->expiry_ms;
    }
    struct rkv_appends appends =
        rkv_appends_begin(view, &resolved->effect, resolved->stored.reference.bytes);
    for (struct rkv_bytes added; rkv_appends_next(&appends, &added);)
        continue;
    resolved->value_bytes = appends.value_bytes;
    return true;
}

struct rkv_disk_item rkv_resolved_item(const struct rkv_resolved *resolved)
{
    struct rkv_disk_item item = {.key = resolved->key,
                                 .value_bytes = resolved->value_bytes,
                                 .version = resolved->stored.version,
                                 .expiry_ms = resolved->stored.expiry_ms,
                                 .type = resolved->stored.type};
    if (resolved->stored.form == RKV_FORM_LONG) {
        item.reference = resolved->stored.reference;
        item.reference.bytes = resolved->value_bytes;
    }
    return item;
}

enum rkv_status rkv_fail_for_key(struct rkv_error *error, struct rkv_bytes key)
{
    return rkv_fail_within(error, RKV_CORRUPT, "the value of %s is lost until it is written again",
                           rkv_key_text(key).text);
}

enum rkv_status rkv_fail_for_mark(struct rkv_error *error, struct rkv_bytes key)
{
    rkv_fail(error, RKV_CORRUPT, "it was damaged already where it was copied from");
    return rkv_fail_for_key(error, key);
}

enum rkv_status rkv_fail_for_segment(struct rkv_error *error, struct rkv_extent extent)
{
    return rkv_fail(error, RKV_CORRUPT, "the file of segment %016lx is missing", extent.segment);
}

/* Copies what lies from *offset and before `end` of some bytes, which start at `start`. */
static void take_overlap(struct rkv_scatter *to, uint64_t start, struct rkv_bytes bytes,
                         uint64_t *offset, uint64_t end)
{
    uint64_t size = rkv_minus(rkv_min(start + bytes.size, end), *offset);
    if (size)
        rkv_scatter_put(to, (struct rkv_bytes){(const char *)bytes.data + (*offset - start), size});
    *offset += size;
}

enum rkv_status rkv_appended_read(const struct rkv_view *view, const struct rkv_resolved *resolved,
                                  const struct rkv_piece_source *pieces, uint64_t offset,
                                  uint64_t bytes, struct rkv_scatter to, struct rkv_error *error)
{
    const struct rkv_reference *reference = &resolved->stored.reference;
    uint64_t end = offset + bytes;
    while (offset < rkv_min(end, reference->bytes)) {
        uint64_t start = offset - (offset - reference->extent.bytes) % RKV_PIECE_BYTES;
        uint8_t memory[RKV_PIECE_BYTES];
        struct rkv_buffer piece = {memory, 0};
        struct rkv_item_name name;
        rkv_name_piece(reference->id, start, &name);
        enum rkv_status status = pieces->get(pieces->context, &name, &piece, error);
        if (status != RKV_OK)
            return status;
        if (piece.size != rkv_min(RKV_PIECE_BYTES, reference->bytes - start))
            return rkv_fail(error, RKV_CORRUPT, "a piece that was appended has the wrong length");
        take_overlap(&to, start, (struct rkv_bytes){memory, piece.size}, &offset, end);
    }
    struct rkv_appends appends = rkv_appends_begin(view, &resolved->effect, reference->bytes);
    for (struct rkv_bytes added; offset < end && rkv_appends_next(&appends, &added);)
        take_overlap(&to, appends.value_bytes - added.size, added, &offset, end);
    RKV_ASSERT(offset == end);
    return RKV_OK;
}

enum rkv_status rkv_resolved_read(struct rkv_range_reader *reader, struct rkv_segment_set *segments,
                                  const struct rkv_view *view, const struct rkv_resolved *resolved,
                                  const struct rkv_piece_source *pieces, uint64_t offset,
                                  struct rkv_buffer into, struct rkv_error *error)
{
    const struct rkv_reference *reference = &resolved->stored.reference;
    const struct iovec piece = {into.data, into.size};
    struct rkv_block_read read = {
        .segment = rkv_segment_hold(segments, reference->extent.segment),
        .reference = *reference,
        .offset = offset,
        .bytes = rkv_min(into.size, rkv_minus(reference->extent.bytes, offset)),
        .to = {&piece, 0},
    };
    if (!read.segment)
        return rkv_fail_for_segment(error, reference->extent);
    rkv_blocks_read(reader, &(struct rkv_block_read *){&read}, 1);
    rkv_segment_release(read.segment);
    if (read.status != RKV_OK)
        return rkv_fail(error, read.status, "%s", read.error.text);
    if (read.bytes == into.size)
        return RKV_OK;
    return rkv_appended_read(view, resolved, pieces, offset + read.bytes, into.size - read.bytes,
                             read.to, error);
}
