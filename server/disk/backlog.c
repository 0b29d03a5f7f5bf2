#include "server/disk/backlog.h"

#include <stdlib.h>

enum rkv_status rkv_backlog_open(struct rkv_backlog *backlog, uint64_t capacity,
                                 struct rkv_error *error)
{
    backlog->capacity = capacity;
    backlog->bytes = malloc(capacity);
    return backlog->bytes ? RKV_OK
                          : rkv_fail(error, RKV_NO_RESOURCES, "no memory for --backlog-size");
}

void rkv_backlog_close(struct rkv_backlog *backlog)
{
    free(backlog->bytes);
}

void rkv_backlog_copy(const struct rkv_backlog *backlog, uint64_t position, void *out,
                      uint64_t bytes)
{
    uint64_t offset = position % backlog->capacity;
    uint64_t first = rkv_min(bytes, backlog->capacity - offset);
    memcpy(out, backlog->bytes + offset, first);
    memcpy((char *)out + first, backlog->bytes, bytes - first);
}

uint64_t rkv_backlog_skip(const struct rkv_backlog *backlog, uint64_t position, uint64_t *version)
{
    struct rkv_logged record;
    do {
        rkv_backlog_copy(backlog, position, &record, sizeof record);
        position += rkv_logged_bytes(&record);
    } while (record.flags & RKV_LOGGED_CONTINUED);
    *version = record.version;
    return position;
}

void rkv_backlog_add(struct rkv_backlog *backlog, struct rkv_bytes records, uint64_t version)
{
    RKV_ASSERT(records.size <= backlog->capacity);
    if (!version) {
        backlog->oldest = backlog->end += records.size;
        backlog->oldest_version = 0;
        return;
    }
    while (backlog->end + records.size - backlog->oldest > backlog->capacity)
        backlog->oldest = rkv_backlog_skip(backlog, backlog->oldest, &backlog->oldest_version);
    uint64_t offset = backlog->end % backlog->capacity;
    uint64_t first = rkv_min(records.size, backlog->capacity - offset);
    memcpy(backlog->bytes + offset, records.data, first);
    memcpy(backlog->bytes, (const char *)records.data + first, records.size - first);
    backlog->end += records.size;
}
