#include "server/storage/archive.h"

#include "server/runtime/report.h"
#include "server/runtime/thread.h"
#include "server/storage/backlog.h"
#include "server/storage/health.h"

/* While it holds something, it looks this often at who needs that, and at the drive's room. */
#define TICK_MS 100

struct archived_span {
    struct rkv_list node;
    struct rkv_log_span span;
    struct rkv_segment *segment; /* held for reading, so the collector takes no notice of it */
    uint64_t sum;
};

struct rkv_archive {
    struct rkv_disk *disk;
    struct rkv_sleeper sleeper;
    bool has_complained; /* the thread's own: since it last wrote a span */
    _Atomic uint64_t bytes;

    pthread_mutex_t mutex; /* guards the rest; only the thread changes the list */
    struct rkv_list spans; /* in order, with no gaps, and the last ends where the ring goes on */
    uint64_t damaged_end;  /* of the newest span that could not be read */
};

static struct archived_span *span_of(struct rkv_list *node)
{
    return RKV_CONTAINER(node, struct archived_span, node);
}

static uint64_t padded_bytes(const struct rkv_log_span *span)
{
    return rkv_round_up(span->end - span->start, RKV_LOG_BLOCK_BYTES);
}

/* ---- Dropping */

/* Drops the oldest spans: those that end by `position`, and more until `bytes_max` are left. */
static void drop(struct rkv_archive *archive, uint64_t position, uint64_t bytes_max)
{
    rkv_lock(&archive->mutex);
    position = rkv_max(position, archive->damaged_end);
    uint64_t bytes = archive->bytes;
    RKV_LIST_EACH (node, &archive->spans) {
        struct archived_span *oldest = span_of(node);
        if (oldest->span.end > position && archive->bytes <= bytes_max)
            break;
        rkv_list_remove(node);
        archive->bytes -= oldest->segment->bytes;
        rkv_segment_release(oldest->segment);
        free(oldest);
    }
    rkv_unlock(&archive->mutex);
    if (archive->bytes != bytes)
        rkv_segment_set_sweep(archive->disk->store.segments, false);
}

/* What it may take just now. It leaves the drive twice the log, so that it is not what fills it. */
static uint64_t room_bytes(const struct rkv_archive *archive)
{
    const struct rkv_disk *disk = archive->disk;
    uint64_t bytes = disk->options.sharing.archive_bytes, budget = disk->options.budget_bytes;
    uint64_t total_bytes, free_bytes;
    if (rkv_folder_space(rkv_directory_root(&disk->directory), &total_bytes, &free_bytes) == 0 &&
        total_bytes)
        bytes = rkv_min(bytes, rkv_minus(archive->bytes + free_bytes, 2 * disk->working_bytes));
    return budget ? rkv_min(bytes, budget / 4) : bytes;
}

/* ---- Writing */

static enum rkv_status write_file(struct rkv_disk *disk, struct archived_span *made,
                                  struct rkv_error *error)
{
    struct rkv_segment *segment = made->segment;
    uint64_t bytes = made->span.end - made->span.start, padded = padded_bytes(&made->span);
    char *data = aligned_alloc(RKV_LOG_BLOCK_BYTES, padded);
    if (!data)
        return rkv_fail(error, RKV_NO_RESOURCES, "the server is out of memory");
    rkv_backlog_copy(disk->backlog, &made->span, data);
    memset(data + bytes, 0, padded - bytes);
    made->sum = rkv_checksum(data, bytes, 0);
    enum rkv_status status = rkv_segment_open_file(segment, false, error);
    if (status == RKV_OK) {
        int code = rkv_file_write(segment->fd, data, padded, 0);
        rkv_segment_close_file(segment);
        if (code)
            status = rkv_file_fail(error, code, "write", segment->folder,
                                   rkv_segment_name(segment).text);
    }
    free(data);
    return status;
}

static enum rkv_status add(struct rkv_archive *archive, const struct rkv_log_span *span,
                           struct rkv_error *error)
{
    struct rkv_disk *disk = archive->disk;
    uint64_t bytes = padded_bytes(span), room = room_bytes(archive);
    if (room < bytes)
        return rkv_fail(error, RKV_FULL,
                        "the drive, --disk-budget or --backlog-disk-size leaves "
                        "no room for it");
    drop(archive, 0, room - bytes);
    struct archived_span *made = malloc(sizeof *made);
    if (!made)
        return rkv_fail(error, RKV_NO_RESOURCES, "the server is out of memory");
    made->span = *span;
    struct rkv_segment_wish wish = {.claim = RKV_CLAIM_VALUES, .bytes = bytes, .bytes_min = bytes};
    enum rkv_status status = rkv_segment_create(disk->store.segments, wish, &made->segment, error);
    if (status == RKV_OUTCOME_UNKNOWN)
        rkv_health_fail(disk->health, error); /* others' names are in the folder that it synced */
    if (status == RKV_OK) {
        rkv_segment_shorten(made->segment, bytes);
        status = write_file(disk, made, error);
        if (status == RKV_OK)
            rkv_segment_hold(disk->store.segments, made->segment->id);
        rkv_segment_seal(made->segment, 0, 0);
    }
    if (status != RKV_OK) {
        free(made);
        return status;
    }
    rkv_lock(&archive->mutex);
    rkv_list_append(&archive->spans, &made->node);
    archive->bytes += made->segment->bytes;
    rkv_unlock(&archive->mutex);
    return RKV_OK;
}

/* `ring_start` is where the log goes on after the archive, should that be empty. */
static uint64_t first_needed(struct rkv_archive *archive, uint64_t ring_start)
{
    const struct rkv_disk_sharing *sharing = &archive->disk->options.sharing;
    return sharing->first_needed(sharing->context, rkv_list_empty(&archive->spans)
                                                       ? ring_start
                                                       : span_of(archive->spans.next)->span.start);
}

static void take_span(struct rkv_archive *archive, const struct rkv_log_span *span)
{
    struct rkv_disk *disk = archive->disk;
    bool wanted = span->end > first_needed(archive, span->start) &&
                  !rkv_health_failure(disk->health) &&
                  span->start >= rkv_backlog_history_start(disk->backlog);
    struct rkv_error error;
    enum rkv_status status = wanted ? add(archive, span, &error) : RKV_NOT_FOUND;
    if (wanted && status != RKV_OK && !archive->has_complained)
        rkv_report(RKV_WARNING,
                   "the log that a replica lacks cannot be kept on disk, so it will "
                   "need a snapshot: %s",
                   error.text);
    archive->has_complained = wanted && status != RKV_OK;
    if (status != RKV_OK)
        drop(archive, UINT64_MAX, 0); /* nothing before a gap is of use */
}

static void *run(void *argument)
{
    struct rkv_archive *archive = argument;
    struct rkv_backlog *backlog = archive->disk->backlog;
    while (rkv_sleeper_sleep(&archive->sleeper, archive->bytes ? TICK_MS : RKV_UNTIL_WOKEN)) {
        for (struct rkv_log_span span;
             !archive->sleeper.stopping && rkv_backlog_first_due(backlog, &span);) {
            take_span(archive, &span);
            rkv_backlog_let_go(backlog);
        }
        if (archive->bytes)
            drop(archive, rkv_max(first_needed(archive, 0), rkv_backlog_history_start(backlog)),
                 room_bytes(archive));
    }
    return NULL;
}

/* ---- Reading */

/* The span with what follows `version`, or if that is 0 `position`. Its segment is then held. */
static bool hold_span(struct rkv_archive *archive, uint64_t version, uint64_t position,
                      struct archived_span *found)
{
    if (!archive)
        return false;
    uint64_t history_start = rkv_backlog_history_start(archive->disk->backlog);
    bool has = false;
    rkv_lock(&archive->mutex);
    for (struct rkv_list *node = archive->spans.next; !has && node != &archive->spans;
         node = node->next) {
        const struct rkv_log_span *span = &span_of(node)->span;
        has = span->start >= rkv_max(history_start, archive->damaged_end) &&
              (version ? span->start_version <= version && version < span->end_version
                       : span->start <= position && position < span->end);
        if (has) {
            *found = *span_of(node);
            rkv_segment_hold(found->segment->set, found->segment->id);
        }
    }
    rkv_unlock(&archive->mutex);
    return has;
}

bool rkv_disk_may_have_archived(struct rkv_disk *disk, uint64_t version)
{
    struct archived_span found;
    bool has = version && hold_span(disk->archive, version, 0, &found);
    if (has)
        rkv_segment_release(found.segment);
    return has;
}

static enum rkv_status read_file(const struct archived_span *found, char *data,
                                 struct rkv_error *error)
{
    struct rkv_segment *segment = found->segment;
    struct rkv_segment_name name = rkv_segment_name(segment);
    enum rkv_status status = rkv_segment_open_file(segment, false, error);
    if (status != RKV_OK)
        return status;
    int code = rkv_file_read(segment->fd, data, padded_bytes(&found->span), 0);
    rkv_segment_close_file(segment);
    rkv_segment_note_read(segment, padded_bytes(&found->span));
    if (!code && found->sum == rkv_checksum(data, found->span.end - found->span.start, 0))
        return RKV_OK;
    return rkv_file_damaged(error, segment->folder, name.text, 0,
                            code ? "the old log there cannot be read"
                                 : "the old log there fails its checksum");
}

/* Where the transaction at `position` ends, and its version. */
static uint64_t skip(const struct rkv_log_span *span, const char *data, uint64_t position,
                     uint64_t *version)
{
    const struct rkv_logged *record;
    do {
        record = (const void *)(data + (position - span->start));
        position += rkv_logged_bytes(record);
    } while (record->flags & RKV_LOGGED_CONTINUED);
    *version = record->version;
    return position;
}

/* All the rest of the span, whatever was wanted, so that it is read only once. */
static bool find_cut(const struct rkv_log_span *span, const char *data, struct rkv_log_read *read)
{
    struct rkv_cut *cut = &read->cut;
    if (read->after_version) {
        uint64_t version = span->start_version;
        for (cut->from = span->start; version < read->after_version && cut->from < span->end;)
            cut->from = skip(span, data, cut->from, &version);
        if (version != read->after_version)
            return false;
    }
    cut->version = cut->reap_until_ms = 0;
    for (cut->end = cut->from; cut->end < rkv_min(cut->until, span->end);)
        cut->end = skip(span, data, cut->end, &cut->version);
    return true;
}

enum rkv_status rkv_archive_read(struct rkv_archive *archive, struct rkv_log_read *read,
                                 struct rkv_error *error)
{
    struct rkv_cut *cut = &read->cut;
    struct archived_span found;
    if (!hold_span(archive, read->after_version, cut->from, &found))
        return RKV_NOT_FOUND;
    size_t lead = rkv_round_up(cut->room_before, RKV_LOG_BLOCK_BYTES);
    char *memory = aligned_alloc(RKV_LOG_BLOCK_BYTES, lead + padded_bytes(&found.span));
    enum rkv_status status = memory
                                 ? read_file(&found, memory + lead, error)
                                 : rkv_fail(error, RKV_NO_RESOURCES, "the server is out of memory");
    rkv_segment_release(found.segment);
    if (status == RKV_CORRUPT) {
        rkv_lock(&archive->mutex);
        archive->damaged_end = rkv_max(archive->damaged_end, found.span.end);
        rkv_unlock(&archive->mutex);
    }
    if (memory && status == RKV_OK && find_cut(&found.span, memory + lead, read)) {
        memmove(memory + cut->room_before, memory + lead + (cut->from - found.span.start),
                cut->end - cut->from);
        cut->memory = memory;
        return RKV_OK;
    }
    free(memory);
    return status == RKV_OK ? RKV_NOT_FOUND : status;
}

/* ---- Its life */

enum rkv_status rkv_archive_open(struct rkv_disk *disk, struct rkv_error *error)
{
    if (!disk->backlog || !disk->options.sharing.archive_bytes)
        return RKV_OK;
    struct rkv_archive *archive = disk->archive = rkv_part_allocate(sizeof *archive, error);
    if (!archive)
        return RKV_NO_RESOURCES;
    archive->disk = disk;
    rkv_sleeper_init(&archive->sleeper);
    rkv_mutex_init(&archive->mutex);
    rkv_list_init(&archive->spans);
    return rkv_thread_start(&archive->sleeper.thread, "rkv-archive", run, archive, error);
}

void rkv_archive_close(struct rkv_archive *archive)
{
    if (!archive)
        return;
    rkv_sleeper_stop(&archive->sleeper);
    drop(archive, UINT64_MAX, 0);
    free(archive);
}

void rkv_archive_wake(struct rkv_archive *archive)
{
    if (archive)
        rkv_sleeper_wake(&archive->sleeper);
}

uint64_t rkv_archive_bytes(const struct rkv_archive *archive)
{
    return archive ? archive->bytes : 0;
}
