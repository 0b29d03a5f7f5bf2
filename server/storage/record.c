#include "server/storage/record.h"

#include "common/base/text.h"

uint32_t rkv_logged_head_sum(const struct rkv_logged *record, uint64_t seed)
{
    return (uint32_t)rkv_checksum((const char *)record + sizeof record->head_sum,
                                  sizeof *record - sizeof record->head_sum + record->key_bytes,
                                  seed);
}

uint64_t rkv_logged_write(void *out, struct rkv_logged head, struct rkv_bytes key,
                          struct rkv_bytes start, struct rkv_bytes rest)
{
    struct rkv_logged *record = out;
    head.key_bytes = (uint16_t)key.size;
    head.value_bytes = (start.size + rest.size) & 0xfffff;
    uint64_t bytes = rkv_logged_bytes(&head);
    memset((char *)out + bytes - 8, 0, 8);
    *record = head;
    char *value = (char *)(record + 1) + key.size;
    rkv_copy(record + 1, key);
    rkv_copy(value, start);
    rkv_copy(value + start.size, rest);
    record->value_sum = rkv_value_sum(rkv_logged_value(record));
    record->head_sum = rkv_logged_head_sum(record, 0);
    return bytes;
}

bool rkv_logged_is_whole(const struct rkv_logged *record, uint64_t room)
{
    if (room < sizeof *record || record->kind < RKV_CHANGE_PUT ||
        record->kind > RKV_CHANGE_APPEND || record->type > RKV_TYPE_HASH || record->space ||
        record->key_bytes > RKV_KEY_BYTES_MAX || record->value_bytes > RKV_INLINE_BYTES_MAX ||
        (record->key_bytes != 0) != rkv_change_has_key(record->kind) ||
        rkv_logged_bytes(record) > room)
        return false;
    unsigned how = record->flags & ~(unsigned)RKV_LOGGED_CONTINUED;
    if (record->kind != RKV_CHANGE_PUT)
        return !how && (record->kind == RKV_CHANGE_APPEND ? record->value_bytes >= sizeof(uint64_t)
                                                          : !record->value_bytes);
    if (how != RKV_LOGGED_ELSEWHERE)
        return !how || (how == RKV_LOGGED_DAMAGED && !record->value_bytes);
    return record->value_bytes == sizeof(struct rkv_reference);
}

struct rkv_change rkv_logged_change(const struct rkv_logged *record)
{
    struct rkv_change change = {.kind = record->kind,
                                .type = record->type,
                                .key = rkv_logged_key(record),
                                .value = rkv_logged_value(record),
                                .damaged = record->flags & RKV_LOGGED_DAMAGED,
                                .expiry_ms = record->expiry_ms,
                                .keeps_version = true,
                                .version = record->version};
    if (change.kind == RKV_CHANGE_APPEND) {
        memcpy(&change.offset, change.value.data, sizeof change.offset);
        change.value = (struct rkv_bytes){(const char *)change.value.data + sizeof change.offset,
                                          change.value.size - sizeof change.offset};
    }
    return change;
}

uint64_t rkv_logged_write_item(void *out, const struct rkv_disk_item *item)
{
    struct rkv_logged head = {.version = item->version,
                              .expiry_ms = item->expiry_ms,
                              .kind = RKV_CHANGE_PUT,
                              .type = item->type & 15};
    struct rkv_bytes value = item->value;
    if (item->damage) {
        head.flags = RKV_LOGGED_DAMAGED;
        value.size = 0;
    } else if (item->reference.bytes) {
        head.flags = RKV_LOGGED_ELSEWHERE;
        value = (struct rkv_bytes){&item->reference, sizeof item->reference};
    }
    return rkv_logged_write(out, head, item->key, value, (struct rkv_bytes){0});
}

struct rkv_key_text rkv_key_text(struct rkv_bytes key)
{
    struct rkv_key_text shown;
    char escaped[sizeof shown.text - 16];
    bool cut = rkv_escape(escaped, sizeof escaped, key) + RKV_ESCAPE_GROWTH >= sizeof escaped;
    rkv_format(shown.text, sizeof shown.text, "key \"%s\"%s", escaped, cut ? "..." : "");
    return shown;
}

uint64_t rkv_disk_charge(size_t key_bytes, uint64_t value_bytes, bool expires)
{
    /* LMDB's pages may be half full, and an eighth of the segments may be garbage. */
    const uint64_t node_bytes = 12;
    bool inline_value = value_bytes <= RKV_INDEXED_BYTES_MAX;
    uint64_t indexed = node_bytes + key_bytes + sizeof(struct rkv_stored_head) +
                       (inline_value                         ? value_bytes
                        : value_bytes > RKV_INLINE_BYTES_MAX ? sizeof(struct rkv_reference)
                                                             : sizeof(struct rkv_extent)) +
                       (expires ? node_bytes + key_bytes + 2 * sizeof(uint64_t) : 0);
    return 2 * indexed + (inline_value ? 0 : rkv_extent_cost(key_bytes, value_bytes) * 9 / 8);
}
