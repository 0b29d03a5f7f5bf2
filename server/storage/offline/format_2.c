/* Reads a directory of the present format, past whatever would stop a server. */
#include <stdlib.h>

#include "server/storage/manifest.h"
#include "server/storage/offline/formats.h"
#include "server/storage/record.h"
#include "server/storage/replay.h"
#include "server/storage/store.h"

struct value_fetcher {
    struct rkv_range_reader reader, long_reader;
    /* For each of the first reader's reads. */
    struct {
        struct rkv_resolved resolved;
        bool doubtful;
        uint8_t key[RKV_KEY_BYTES_MAX];
    } waiting[RKV_IO_DEPTH];
};

/* ---- The trees */

static struct rkv_tree_state state_of(const struct rkv_mapped_file *file, unsigned version)
{
    struct rkv_tree_state state = {0};
    if (file->versions[version].sound)
        memcpy(&state, file->versions[version].state, sizeof state);
    return state;
}

static enum rkv_status open_tree(struct rkv_source *source, unsigned number,
                                 struct rkv_error *error)
{
    struct rkv_source_tree *tree = &source->trees[number];
    struct rkv_mapped_file *file = &tree->file;
    struct rkv_manifest *manifest = &source->manifest;
    enum rkv_status status = rkv_source_open_tree(source, tree, &source->directory->index,
                                                  rkv_tree_name(number).text, error);
    if (!tree->usable)
        return status;
    unsigned found = file->chosen;
    file->chosen = state_of(file, 0).sequence < state_of(file, 1).sequence;
    struct rkv_tree_state state = state_of(file, file->chosen);
    manifest->salt = manifest->sequence ? manifest->salt : state.salt;
    tree->entries = state.entries;
    tree->digest = state.digest;
    tree->usable = state.salt == manifest->salt;
    tree->outdated = state.sequence < manifest->seals[number].sequence;
    if (!tree->usable || tree->outdated || found != file->chosen) {
        rkv_mapped_damaged(file, 0,
                           found != file->chosen
                               ? "its two meta pages are out of order"
                               : "it is older than the manifest, or another directory's",
                           error);
        rkv_source_note(source, error);
    }
    return RKV_OK;
}

/* Without it, no one knows where the log begins. */
static void do_without_manifest(struct rkv_source *source)
{
    const struct rkv_folder *index = &source->directory->index;
    struct rkv_sync_marker marker =
        rkv_read_marker(rkv_directory_root(source->directory), RKV_SYNC_MARKER_FILE);
    source->manifest = (struct rkv_manifest){.boot = marker.boot, .clean = 1, .trees = 1};
    source->sure_from = UINT64_MAX;
    for (unsigned i = 0; index->fd >= 0 && i < RKV_TREES_MAX; i++)
        if (!rkv_file_is_gone(index, rkv_tree_name(i).text, NULL))
            source->manifest.trees = i + 1;
}

/* ---- The log. Each record verifies itself, so damage costs only those that it touches. */

static void take_records(struct rkv_source *source, const struct rkv_log_search *search)
{
    uint64_t out = 0, at = 0;
    bool gap_ahead = search->has_gap;
    while (at < search->bytes) {
        const struct rkv_logged *record = rkv_memtable_record(search->found, at);
        bool sound = rkv_logged_is_whole(record, search->bytes - at) &&
                     record->head_sum == rkv_logged_head_sum(record, 0);
        if (!sound || (gap_ahead && at >= search->gap_end))
            source->sure_from = rkv_max(source->sure_from, out + 1);
        gap_ahead &= at < search->gap_end;
        at += sound ? rkv_logged_bytes(record) : 8;
        if (!sound)
            continue;
        struct rkv_logged head = *record;
        struct rkv_bytes value = rkv_logged_value(record);
        if (rkv_value_sum(value) != head.value_sum) {
            head.kind = RKV_CHANGE_PUT;
            head.flags = (head.flags & RKV_LOGGED_CONTINUED) | RKV_LOGGED_DAMAGED;
            value.size = 0;
        }
        out = rkv_source_log(source, out, head, rkv_logged_key(record), value);
    }
    if (gap_ahead)
        source->sure_from = UINT64_MAX;
}

static enum rkv_status read_log(struct rkv_source *source, struct rkv_error *error)
{
    struct rkv_log_search search = {.salvages = true};
    enum rkv_status status =
        rkv_log_search_in(source->directory, &source->manifest, source->segments, &search, error);
    if (status == RKV_OK && search.damaged)
        rkv_source_note(source, error);
    if (status == RKV_OK)
        status = rkv_memtable_create(search.bytes, &source->log, error);
    if (status == RKV_OK)
        take_records(source, &search);
    rkv_memtable_release(search.found);
    return status;
}

static enum rkv_status open_present(struct rkv_source *source, struct rkv_error *error)
{
    struct rkv_directory *directory = source->directory;
    struct value_fetcher *fetcher = source->own = calloc(1, sizeof *fetcher);
    if (!fetcher)
        return rkv_fail(error, RKV_NO_RESOURCES, "no memory to read the disk");
    enum rkv_status status = rkv_range_reader_open(&fetcher->reader, true, error);
    if (status == RKV_OK)
        status = rkv_range_reader_open(&fetcher->long_reader, true, error);
    if (status == RKV_OK)
        status = rkv_directory_enter(directory, false, error);
    if (status == RKV_OK)
        status = rkv_manifest_read(rkv_directory_root(directory), &source->manifest, error);
    if (status == RKV_CORRUPT) {
        rkv_source_note(source, error);
        do_without_manifest(source);
        status = RKV_OK;
    }
    for (unsigned i = 0; i < source->manifest.trees && status == RKV_OK; i++)
        status = open_tree(source, i, error);
    if (status != RKV_OK)
        return status;
    /* A drive that has died is left out. Its values are lost, and perhaps the end of the log. */
    if (rkv_directory_match_drives(directory, &source->manifest, false, error) != RKV_OK) {
        rkv_source_note(source, error);
        source->sure_from = source->manifest.clean ? source->sure_from : UINT64_MAX;
    }
    status =
        rkv_segment_set_open(directory, false, RKV_LOG_BYTES_DEFAULT, 0, &source->segments, error);
    return status == RKV_OK ? read_log(source, error) : status;
}

static void close_present(struct rkv_source *source)
{
    struct value_fetcher *fetcher = source->own;
    if (!fetcher)
        return;
    while (fetcher->reader.running)
        (void)rkv_range_next(&fetcher->reader, true);
    rkv_range_reader_close(&fetcher->reader);
    rkv_range_reader_close(&fetcher->long_reader);
    rkv_segment_set_close(source->segments);
    free(fetcher);
}

/* ---- Keys and values */

static bool decode(struct rkv_bytes name, struct rkv_bytes data, struct rkv_stored *stored,
                   uint64_t *digest)
{
    bool sound = rkv_stored_decode(name, data, stored);
    *digest += sound ? stored->head_sum : 0;
    return sound;
}

static enum rkv_status deliver_next(struct rkv_source *source, struct rkv_error *error)
{
    struct value_fetcher *fetcher = source->own;
    struct rkv_range_read *read = rkv_range_next(&fetcher->reader, true);
    size_t slot = (size_t)(read - fetcher->reader.reads);
    struct rkv_resolved *resolved = &fetcher->waiting[slot].resolved;
    struct rkv_error why;
    enum rkv_status status =
        rkv_range_value(read, resolved->stored.value_sum, &resolved->stored.value, &why);
    rkv_segment_release(read->segment);
    read->segment = NULL;
    if (status != RKV_OK && status != RKV_CORRUPT)
        return rkv_fail(error, status, "%s", why.text);
    return rkv_source_deliver(source, resolved, fetcher->waiting[slot].doubtful,
                              status == RKV_OK ? NULL : &why, error);
}

static enum rkv_status fetch(struct rkv_source *source, const struct rkv_resolved *resolved,
                             bool doubtful, struct rkv_error *error)
{
    struct value_fetcher *fetcher = source->own;
    struct rkv_range_reader *reader = &fetcher->reader;
    struct rkv_extent extent = resolved->stored.reference.extent;
    size_t slot = 0;
    while (reader->reads[slot].segment)
        slot++;
    struct rkv_error why;
    struct rkv_segment *segment = rkv_segment_hold(source->segments, extent.segment);
    enum rkv_status status = segment ? RKV_BUSY : rkv_fail_for_segment(&why, extent);
    while (status == RKV_BUSY) {
        status = rkv_range_start(reader, &reader->reads[slot], segment, extent.offset, extent.bytes,
                                 &why);
        enum rkv_status other = status == RKV_BUSY ? deliver_next(source, error) : RKV_OK;
        if (other != RKV_OK)
            return other;
    }
    if (status != RKV_OK) {
        rkv_segment_release(segment);
        return status == RKV_CORRUPT ? rkv_source_deliver(source, resolved, doubtful, &why, error)
                                     : rkv_fail(error, status, "%s", why.text);
    }
    fetcher->waiting[slot].resolved = *resolved;
    fetcher->waiting[slot].resolved.key.data = fetcher->waiting[slot].key;
    fetcher->waiting[slot].doubtful = doubtful;
    rkv_copy(fetcher->waiting[slot].key, resolved->key);
    return reader->running == RKV_IO_DEPTH ? deliver_next(source, error) : RKV_OK;
}

static enum rkv_status drain(struct rkv_source *source, struct rkv_error *error)
{
    enum rkv_status status = RKV_OK;
    while (status == RKV_OK && ((struct value_fetcher *)source->own)->reader.running)
        status = deliver_next(source, error);
    return status;
}

static enum rkv_status get_piece(void *context, const struct rkv_item_name *name,
                                 struct rkv_buffer *piece, struct rkv_error *error)
{
    const struct rkv_source_tree *tree = context;
    uint8_t memory[RKV_ITEM_BYTES_MAX];
    struct rkv_buffer data = {memory, sizeof memory};
    struct rkv_bytes bytes;
    if (!tree->usable ||
        !rkv_mapped_get(&tree->file, rkv_database_names[name->database],
                        (struct rkv_bytes){name->bytes, name->size}, &data) ||
        !rkv_piece_decode(name, (struct rkv_bytes){memory, data.size}, &bytes))
        return rkv_fail(error, RKV_CORRUPT, "%s/%s is damaged: a piece that was appended is lost",
                        tree->file.folder->path, tree->file.name);
    rkv_copy(piece->data, bytes);
    piece->size = bytes.size;
    return RKV_OK;
}

static enum rkv_status read_long(void *context, const struct rkv_disk_item *item, uint64_t offset,
                                 struct rkv_buffer into, struct rkv_error *error)
{
    struct rkv_source *source = context;
    struct rkv_piece_source pieces = {
        get_piece, &source->trees[rkv_tree_of(item->key, source->manifest.trees)]};
    return rkv_resolved_read(&((struct value_fetcher *)source->own)->long_reader, source->segments,
                             &source->view, source->visited, &pieces, offset, into, error);
}

const struct rkv_source_format rkv_format_2 = {
    .open = open_present,
    .close = close_present,
    .name_prefix_bytes = sizeof(uint16_t),
    .decode = decode,
    .fetch = fetch,
    .drain = drain,
    .read_long = read_long,
};
