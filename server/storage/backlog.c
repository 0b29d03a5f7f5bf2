#include "server/storage/backlog.h"

#include "server/runtime/thread.h"
#include "server/storage/stream.h"

_Static_assert(RKV_BACKLOG_BYTES_MIN >= 2 * RKV_UNSYNCED_BYTES_MAX, "too small a backlog");

/* A span ends with the transaction that takes it past an eighth of the ring, or past this. */
#define SPAN_BYTES_MAX (4 * RKV_MIB)

struct boundary {
    uint64_t position, version;
};

struct rkv_backlog {
    struct rkv_log_stream *stream;
    uint64_t capacity;
    _Atomic uint64_t allowance, history_start;
    pthread_mutex_t mutex; /* guards the rest */
    uint64_t oldest, end;
    uint64_t oldest_version, version; /* of the transactions that end there */
    /* Where the spans start, in a ring of their own; the last is still growing. Or NULL. */
    struct boundary *boundaries;
    uint64_t span_bytes, first_span, last_span, spans_max;
    char bytes[];
};

static struct boundary *start_of(const struct rkv_backlog *backlog, uint64_t span)
{
    return &backlog->boundaries[span % backlog->spans_max];
}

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
    backlog->allowance = UINT64_MAX;
    if (!disk->options.sharing.archive_bytes)
        return RKV_OK;
    backlog->span_bytes = rkv_min(capacity / 8, SPAN_BYTES_MAX);
    backlog->spans_max = capacity / backlog->span_bytes + 1;
    backlog->boundaries = calloc(backlog->spans_max, sizeof *backlog->boundaries);
    if (!backlog->boundaries)
        return rkv_fail(error, RKV_NO_RESOURCES, "no memory for --backlog-size");
    backlog->boundaries->version = backlog->version;
    backlog->allowance = capacity;
    return RKV_OK;
}

void rkv_backlog_close(struct rkv_backlog *backlog)
{
    if (backlog)
        free(backlog->boundaries);
    free(backlog);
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
        atomic_store_explicit(&backlog->history_start, backlog->end, memory_order_relaxed);
    }
    if (backlog->boundaries &&
        backlog->end - start_of(backlog, backlog->last_span)->position >= backlog->span_bytes)
        *start_of(backlog, ++backlog->last_span) = (struct boundary){backlog->end, record->version};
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

/* Otherwise half the ring is free, which any transaction fits. */
static bool has_due_span(const struct rkv_backlog *backlog)
{
    return backlog->first_span < backlog->last_span &&
           backlog->end - start_of(backlog, backlog->first_span)->position > backlog->capacity / 2;
}

bool rkv_backlog_catch_up(struct rkv_backlog *backlog, uint64_t whole)
{
    if (!backlog)
        return false;
    lock_and_catch_up(backlog, whole);
    bool due = has_due_span(backlog);
    rkv_unlock(&backlog->mutex);
    return due;
}

/* ---- Spans */

uint64_t rkv_backlog_allowance(const struct rkv_backlog *backlog)
{
    return backlog ? backlog->allowance : UINT64_MAX;
}

uint64_t rkv_backlog_history_start(const struct rkv_backlog *backlog)
{
    return backlog->history_start;
}

bool rkv_backlog_first_due(struct rkv_backlog *backlog, struct rkv_log_span *span)
{
    lock_and_catch_up(backlog, rkv_stream_settle(backlog->stream, NULL));
    bool due = has_due_span(backlog);
    if (due) {
        const struct boundary *start = start_of(backlog, backlog->first_span);
        const struct boundary *end = start_of(backlog, backlog->first_span + 1);
        *span = (struct rkv_log_span){start->position, end->position, start->version, end->version};
    }
    rkv_unlock(&backlog->mutex);
    return due;
}

/* It needs no lock, since the allowance keeps appends away from these bytes. */
void rkv_backlog_copy(const struct rkv_backlog *backlog, const struct rkv_log_span *span, void *out)
{
    copy_out(backlog, span->start, out, span->end - span->start);
}

void rkv_backlog_let_go(struct rkv_backlog *backlog)
{
    rkv_lock(&backlog->mutex);
    backlog->allowance = start_of(backlog, ++backlog->first_span)->position + backlog->capacity;
    rkv_unlock(&backlog->mutex);
}

/* ---- For followers */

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
        return RKV_NOT_FOUND;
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
