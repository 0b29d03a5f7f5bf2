#include "server/storage/backlog.h"

#include "server/runtime/thread.h"
#include "server/storage/stream.h"

_Static_assert(RKV_BACKLOG_BYTES_MIN >= 2 * RKV_UNSYNCED_BYTES_MAX, "too small a backlog");

struct rkv_backlog {
    struct rkv_log_stream *stream;
    uint64_t capacity;
    pthread_mutex_t mutex; /* guards the rest */
    uint64_t oldest, end;
    uint64_t oldest_version, version; /* of the transactions that end there */
    char bytes[];
};

enum rkv_status rkv_backlog_open(struct rkv_disk *disk, struct rkv_error *error)
{
    uint64_t capacity = disk->options.sharing.backlog_bytes;
    if (!capacity)
        return RKV_OK;
    struct rkv_backlog *backlog = disk->backlog = calloc(1, sizeof *backlog + capacity);
    if (!backlog)
        return rkv_fail(error, RKV_NO_RESOURCES, "no memory for --backlog-size");
    backlog->stream = disk->stream;
    backlog->capacity = capacity;
    backlog->oldest_version = backlog->version = disk->store.manifest.version;
    rkv_mutex_init(&backlog->mutex);
    return RKV_OK;
}

static void copy_out(const struct rkv_backlog *backlog, uint64_t position, void *out,
                     uint64_t bytes)
{
    uint64_t offset = position % backlog->capacity;
    uint64_t first = rkv_min(bytes, backlog->capacity - offset);
    memcpy(out, backlog->bytes + offset, first);
    memcpy((char *)out + first, backlog->bytes, bytes - first);
}

/* Where the transaction that starts at `position` ends, and its version. */
static uint64_t skip(const struct rkv_backlog *backlog, uint64_t position, uint64_t *version)
{
    struct rkv_logged record;
    do {
        copy_out(backlog, position, &record, sizeof record);
        position += rkv_logged_bytes(&record);
    } while (record.flags & RKV_LOGGED_CONTINUED);
    *version = record.version;
    return position;
}

/* Adds the transaction that starts at `records`, and returns its size. Version 0 is no part of any
 * history, and empties the ring. */
static uint64_t add(struct rkv_backlog *backlog, const char *records)
{
    uint64_t size = 0;
    const struct rkv_logged *record;
    do {
        record = (const void *)(records + size);
        size += rkv_logged_bytes(record);
    } while (record->flags & RKV_LOGGED_CONTINUED);
    RKV_ASSERT(size <= backlog->capacity);
    while (backlog->end + size - backlog->oldest > backlog->capacity)
        backlog->oldest = skip(backlog, backlog->oldest, &backlog->oldest_version);
    uint64_t offset = backlog->end % backlog->capacity;
    uint64_t first = rkv_min(size, backlog->capacity - offset);
    memcpy(backlog->bytes + offset, records, first);
    memcpy(backlog->bytes, records + first, size - first);
    backlog->end += size;
    backlog->version = record->version;
    if (!record->version) {
        backlog->oldest = backlog->end;
        backlog->oldest_version = 0;
    }
    return size;
}

static void lock_and_catch_up(struct rkv_backlog *backlog, uint64_t whole)
{
    rkv_lock(&backlog->mutex);
    while (backlog->end < whole) {
        struct rkv_bytes records = rkv_stream_bytes(backlog->stream, backlog->end, whole);
        for (uint64_t at = 0; at < records.size;)
            at += add(backlog, (const char *)records.data + at);
    }
}

void rkv_backlog_catch_up(struct rkv_backlog *backlog, uint64_t whole)
{
    if (!backlog)
        return;
    lock_and_catch_up(backlog, whole);
    rkv_unlock(&backlog->mutex);
}

bool rkv_disk_find_version(struct rkv_disk *disk, uint64_t version, uint64_t *position)
{
    struct rkv_backlog *backlog = disk->backlog;
    lock_and_catch_up(backlog, rkv_stream_settle(backlog->stream, NULL));
    bool is_last = version == backlog->version;
    uint64_t found = is_last ? version : backlog->oldest_version;
    *position = is_last ? backlog->end : backlog->oldest;
    while (found < version && *position < backlog->end)
        *position = skip(backlog, *position, &found);
    rkv_unlock(&backlog->mutex);
    return version && found == version;
}

static enum rkv_status cut_locked(const struct rkv_backlog *backlog, struct rkv_cut *cut,
                                  uint64_t reap_until_ms, struct rkv_error *error)
{
    if (cut->from < backlog->oldest)
        return rkv_fail(error, RKV_NOT_FOUND,
                        "writes have outrun the copy; a larger --backlog-size would help");
    uint64_t until = rkv_max(rkv_min(cut->until, backlog->end), cut->from);
    cut->version = cut->reap_until_ms = 0;
    if (until == backlog->end && until - cut->from <= cut->bytes_wanted) {
        cut->end = until;
        cut->version = backlog->version;
        cut->reap_until_ms = reap_until_ms;
    } else {
        for (cut->end = cut->from; cut->end < until && cut->end - cut->from < cut->bytes_wanted;)
            cut->end = skip(backlog, cut->end, &cut->version);
    }
    cut->memory = malloc(cut->room_before + (cut->end - cut->from));
    if (!cut->memory)
        return rkv_fail(error, RKV_NO_RESOURCES, "the server is out of memory");
    copy_out(backlog, cut->from, cut->memory + cut->room_before, cut->end - cut->from);
    return RKV_OK;
}

enum rkv_status rkv_disk_cut(struct rkv_disk *disk, struct rkv_cut *cut, struct rkv_error *error)
{
    struct rkv_backlog *backlog = disk->backlog;
    /* Read first: it holds for a copy that has all that was appended by then. */
    uint64_t reap_until_ms = rkv_stream_horizon_max_ms(disk->stream);
    lock_and_catch_up(backlog, rkv_stream_settle(backlog->stream, NULL));
    enum rkv_status status = cut_locked(backlog, cut, reap_until_ms, error);
    rkv_unlock(&backlog->mutex);
    return status;
}
