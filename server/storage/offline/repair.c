/* Copies what is sound of a directory to a new one, and lists the keys that are not. */
#include <errno.h>
#include <stdlib.h>

#include "common/base/text.h"
#include "server/runtime/report.h"
#include "server/storage/offline/formats.h"
#include "server/storage/slots.h"
#include "server/storage/store.h"
#include "server/storage/walk.h"

/* From the first place at which a tree has lost keys, to the last. */
struct lost_span {
    bool any;
    size_t after_bytes, before_bytes;
    uint8_t after[RKV_KEY_BYTES_MAX], before[RKV_KEY_BYTES_MAX];
};

struct repair {
    struct rkv_source source;
    struct rkv_directory old, fresh;
    struct rkv_builder *builder;
    FILE *list;
    uint64_t kept, lost, doubtful, ranges;
    struct lost_span spans[RKV_TREES_MAX];
    struct rkv_range_reader reader;
};

/* So that a program can read any key back. A failure to write shows in ferror(). */
static void print_key(FILE *list, const char *before, struct rkv_bytes key, const char *after)
{
    (void)fprintf(list, "%s \"", before);
    for (const uint8_t *byte = key.data; byte < (const uint8_t *)key.data + key.size; byte++)
        (void)(*byte < ' ' || *byte > '~' || *byte == '"' || *byte == '\\'
                   ? fprintf(list, "\\x%02x", *byte)
                   : fputc(*byte, list));
    (void)fprintf(list, "\"%s", after);
}

static void list_range(struct rkv_source *source, unsigned tree, struct rkv_bytes after,
                       struct rkv_bytes before)
{
    struct repair *repair = RKV_CONTAINER(source, struct repair, source);
    struct lost_span *span = &repair->spans[tree];
    print_key(repair->list, "gap", after, "");
    print_key(repair->list, "", before, "\n");
    repair->ranges++;
    if (!span->any || !after.size) {
        rkv_copy(span->after, after);
        span->after_bytes = after.size;
    }
    rkv_copy(span->before, before);
    span->before_bytes = before.size;
    span->any = true;
}

static enum rkv_status copy_key(struct rkv_source *source, const struct rkv_disk_item *item,
                                bool doubtful, struct rkv_error *error)
{
    struct repair *repair = RKV_CONTAINER(source, struct repair, source);
    bool damaged;
    enum rkv_status status =
        rkv_builder_add(repair->builder, item, source->format->read_long, source, &damaged, error);
    if (status != RKV_OK)
        return status;
    if (damaged)
        rkv_source_note(source, error);
    if (damaged || doubtful)
        print_key(repair->list, damaged ? "lost" : "doubtful", item->key, "\n");
    repair->lost += damaged;
    repair->kept += !damaged;
    repair->doubtful += doubtful && !damaged;
    return RKV_OK;
}

/* A segment still names the keys of its values, though not whether they had been deleted since. */
static enum rkv_status name_if_lost(void *context, const struct rkv_walked_value *value,
                                    struct rkv_error *error)
{
    struct repair *repair = context;
    struct rkv_bytes key = value->key;
    const struct lost_span *span = &repair->spans[rkv_tree_of(key, repair->source.manifest.trees)];
    struct rkv_effect effect;
    if (!span->any ||
        rkv_bytes_compare(key, (struct rkv_bytes){span->after, span->after_bytes}) <= 0 ||
        (span->before_bytes &&
         rkv_bytes_compare(key, (struct rkv_bytes){span->before, span->before_bytes}) >= 0) ||
        (rkv_view_find(&repair->source.view, key, &effect) &&
         (effect.put || effect.latest->kind == RKV_CHANGE_DELETE)))
        return RKV_OK;
    enum rkv_status status = rkv_builder_find(repair->builder, key, error);
    repair->lost += status == RKV_NOT_FOUND;
    if (status == RKV_NOT_FOUND)
        print_key(repair->list, "lost", key, "\n");
    return status == RKV_NOT_FOUND ? RKV_OK : status;
}

static enum rkv_status name_lost_keys(struct repair *repair, struct rkv_error *error)
{
    struct rkv_source *source = &repair->source;
    enum rkv_status status = rkv_range_reader_open(&repair->reader, false, error);
    struct rkv_segment *segment;
    for (uint64_t id = 0;
         status == RKV_OK && (segment = rkv_segment_hold_next(source->segments, id));) {
        status = rkv_segment_walk(&repair->reader, segment, source->manifest.salt, name_if_lost,
                                  repair, error);
        id = segment->id + 1;
        rkv_segment_release(segment);
    }
    rkv_range_reader_close(&repair->reader);
    return status;
}

/* Without the record, the copy is checked against its slots as a backup is. */
static enum rkv_status copy_slots(struct repair *repair, struct rkv_error *error)
{
    enum rkv_status status =
        rkv_slots_copy(rkv_directory_root(&repair->old), rkv_directory_root(&repair->fresh), error);
    if (status == RKV_CORRUPT)
        rkv_source_note(&repair->source, error);
    return status == RKV_CORRUPT ? RKV_OK : status;
}

/* The target has no format until its list is whole, so no server opens it before. */
static enum rkv_status fill(struct repair *repair, const char *target, struct rkv_error *error)
{
    struct rkv_source *source = &repair->source;
    enum rkv_status status = rkv_directory_open(&repair->fresh, target, NULL, true, error);
    if (status == RKV_OK && repair->fresh.format)
        return rkv_fail(error, RKV_INVALID, "%s exists already; move it away, or delete it",
                        target);
    struct rkv_build_plan plan = {
        .trees = (unsigned)rkv_max(source->manifest.trees, rkv_trees_for(source->charge, 0)),
        .log_bytes = RKV_LOG_BYTES_DEFAULT,
        .try_io_uring = true,
        .boot = source->manifest.boot,
        .version = source->manifest.version,
        .drops_damaged = true};
    if (status == RKV_OK)
        status = rkv_builder_open(&repair->fresh, plan, &repair->builder, error);
    if (status == RKV_OK)
        status = rkv_source_each(source, error);
    if (status == RKV_OK)
        status = rkv_builder_commit(repair->builder, error);
    if (status == RKV_OK && repair->ranges && source->segments)
        status = name_lost_keys(repair, error);
    if (status == RKV_OK && (fflush(repair->list) != 0 || ferror(repair->list)))
        status = rkv_fail_errno(error, RKV_IO, errno, "write the list of lost keys");
    if (status == RKV_OK)
        status = copy_slots(repair, error);
    return status == RKV_OK ? rkv_builder_finish(repair->builder, error) : status;
}

enum rkv_status rkv_disk_repair(const struct rkv_disk_options *options, const char *target,
                                FILE *list, struct rkv_error *error)
{
    struct repair *repair = calloc(1, sizeof *repair);
    if (!repair)
        return rkv_fail(error, RKV_NO_RESOURCES, "no memory to repair %s", options->directory);
    struct rkv_source *source = &repair->source;
    repair->list = list;
    source->directory = &repair->old;
    source->visit = copy_key;
    source->lose = list_range;
    enum rkv_status status = rkv_directory_open(&repair->old, options->directory,
                                                options->more_directories, false, error);
    if (status == RKV_OK)
        status = rkv_source_open(source, rkv_format_of(source->directory), error);
    /* What the log has lost may have been new keys too. */
    if (status == RKV_OK && source->sure_from)
        (void)fputs("gap \"\" \"\"\n", list);
    if (status == RKV_OK)
        status = fill(repair, target, error);
    uint64_t gaps = repair->ranges + (source->sure_from != 0);
    if (status == RKV_OK)
        rkv_report(repair->lost || gaps ? RKV_WARNING : RKV_INFO,
                   "%s has %lu keys, of which %lu are doubtful; %lu values are lost, and %lu gaps "
                   "may have held more keys",
                   target, repair->kept, repair->doubtful, repair->lost, gaps);
    rkv_builder_close(repair->builder);
    rkv_directory_close(&repair->fresh);
    rkv_source_close(source);
    rkv_directory_close(&repair->old);
    free(repair);
    return status;
}
