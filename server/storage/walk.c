/* Records lie at multiples of 8 and verify themselves. So whatever lies between them, be it a
 * group's head, padding or damage, is simply stepped over. */
#include "server/storage/walk.h"

#include "server/storage/packer.h"
#include "server/storage/record.h"

#define WINDOW_BYTES RKV_MIB
/* After a long value, most of a whole window would be the next one's blocks. */
#define SHORT_WINDOW_BYTES (80 * RKV_KIB)

/* Describes the value that a sound record keeps in this segment, if any. Returns what both take. */
static uint64_t describe(const struct rkv_segment *segment, const struct rkv_logged *record,
                         uint64_t offset, struct rkv_walked_value *found)
{
    *found = (struct rkv_walked_value){.key = rkv_logged_key(record)};
    if (record->flags & RKV_LOGGED_ELSEWHERE && !segment->is_log &&
        record->value_sum == rkv_value_sum(rkv_logged_value(record))) {
        found->extent = rkv_reference_in(rkv_logged_value(record)).extent;
        return rkv_extent_cost(record->key_bytes, found->extent.bytes);
    }
    if (rkv_logged_keeps_value(record)) {
        found->value = rkv_logged_value(record);
        found->extent = (struct rkv_extent){segment->id,
                                            (uint32_t)(offset + sizeof *record + record->key_bytes),
                                            record->value_bytes};
    }
    return rkv_logged_bytes(record);
}

enum rkv_status rkv_segment_walk(struct rkv_range_reader *reader, struct rkv_segment *segment,
                                 uint64_t salt, rkv_value_visitor *visit, void *context,
                                 struct rkv_error *error)
{
    uint64_t end = segment->bytes - segment->bytes % RKV_LOG_BLOCK_BYTES, wanted = WINDOW_BYTES;
    uint64_t seed = rkv_packed_seed(salt, segment->id, 0);
    enum rkv_status status = RKV_OK;
    for (uint64_t at = 0; at < end && status == RKV_OK;) {
        uint64_t start = at, until = rkv_min(start + wanted, end);
        struct rkv_bytes window;
        status = rkv_range_read_now(reader, segment, start, until - start, &window, error);
        if (status == RKV_CORRUPT) {
            at = until;
            status = RKV_OK;
        }
        while (status == RKV_OK && at < until &&
               (until == end || at + RKV_LOGGED_BYTES_MAX <= until)) {
            const struct rkv_logged *record =
                (const void *)((const char *)window.data + at - start);
            struct rkv_walked_value found = {0};
            bool sound =
                rkv_logged_is_whole(record, until - at) &&
                record->head_sum == rkv_logged_head_sum(record, segment->is_log ? 0 : seed + at);
            at += sound ? describe(segment, record, at, &found) : 8;
            if (!found.extent.bytes)
                continue;
            wanted = found.value.size ? WINDOW_BYTES : SHORT_WINDOW_BYTES;
            status = visit(context, &found, error);
        }
    }
    return status;
}
