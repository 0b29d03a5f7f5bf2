#include "server/storage/offline/migrate.h"

#include <stdlib.h>

#include "common/base/clock.h"
#include "common/base/text.h"
#include "server/runtime/report.h"
#include "server/storage/offline/formats.h"

#define PROGRESS_EVERY_NS (2 * RKV_NS_PER_S)
#define PROGRESS_EVERY_PERCENT 25

struct migration {
    struct rkv_source source;
    struct rkv_builder *builder;
    uint64_t keys, charge, reported_ns, reported_percent;
};

static const char *path_of(const struct migration *migration)
{
    return rkv_directory_root(migration->source.directory)->path;
}

static enum rkv_status copy_key(struct rkv_source *source, const struct rkv_disk_item *item,
                                bool doubtful, struct rkv_error *error)
{
    (void)doubtful; /* a source with any doubt has been refused */
    struct migration *migration = RKV_CONTAINER(source, struct migration, source);
    uint64_t percent = migration->charge * 100 / (source->charge + 1);
    if (rkv_now_ns() - migration->reported_ns >= PROGRESS_EVERY_NS ||
        percent >= migration->reported_percent + PROGRESS_EVERY_PERCENT) {
        migration->reported_ns = rkv_now_ns();
        migration->reported_percent = percent;
        rkv_report(RKV_INFO, "migrating %s: %lu%%, %lu keys", path_of(migration), percent,
                   migration->keys);
    }
    migration->keys++;
    migration->charge += rkv_disk_charge(item->key.size, item->value_bytes, item->expiry_ms);
    enum rkv_status status = rkv_builder_found_bytes(migration->builder)
                                 ? rkv_builder_find(migration->builder, item->key, error)
                                 : RKV_NOT_FOUND;
    if (status != RKV_NOT_FOUND)
        return status;
    bool damaged;
    status = rkv_builder_add(migration->builder, item, source->format->read_long, source, &damaged,
                             error);
    if (status == RKV_OK && damaged)
        rkv_report(RKV_WARNING, "%s", error->text);
    return status;
}

static enum rkv_status check_room(const struct migration *migration, uint64_t log_bytes,
                                  struct rkv_error *error)
{
    const struct rkv_folder *root = rkv_directory_root(migration->source.directory);
    uint64_t total_bytes, free_bytes;
    int code = rkv_folder_space(root, &total_bytes, &free_bytes);
    if (code)
        return rkv_file_fail(error, code, "measure the room in", root, "");
    uint64_t built_bytes = migration->builder ? rkv_builder_found_bytes(migration->builder) : 0;
    /* Beside the keys: the segment that is being filled, and pages that LMDB has yet to reuse. */
    uint64_t needed = rkv_minus(migration->source.charge, built_bytes) + log_bytes / 16;
    if (needed <= free_bytes || !total_bytes)
        return RKV_OK;
    return rkv_fail(error, RKV_FULL, "that needs %s of free space for a while, and there is %s",
                    rkv_size_text(needed).text, rkv_size_text(free_bytes).text);
}

static enum rkv_status copy_all(struct migration *migration, struct rkv_build_plan plan,
                                struct rkv_error *error)
{
    struct rkv_source *source = &migration->source;
    rkv_report(RKV_INFO, "migrating %s from format %lu to %d", path_of(migration),
               source->directory->format, RKV_DISK_FORMAT);
    enum rkv_status status = rkv_source_open(source, rkv_format_of(source->directory), error);
    if (status == RKV_OK)
        status = rkv_source_verdict(source, error);
    if (status != RKV_OK)
        return status;
    /* The old server may have run since an earlier try, and a power cut may have shortened the log.
     */
    uint64_t origin[] = {source->manifest.salt, source->manifest.boot, source->manifest.version,
                         source->log->tally.bytes};
    plan.origin = rkv_checksum(origin, sizeof origin, 0) | 1;
    plan.boot = source->manifest.boot;
    plan.version = source->manifest.version;
    /* What an earlier try has built is known only once the builder has opened it. */
    bool resumes =
        !rkv_file_is_gone(rkv_directory_root(source->directory), RKV_MANIFEST_FILE, NULL);
    status = resumes ? RKV_OK : check_room(migration, plan.log_bytes, error);
    if (status == RKV_OK)
        status = rkv_builder_open(source->directory, plan, &migration->builder, error);
    if (status == RKV_OK && resumes)
        status = check_room(migration, plan.log_bytes, error);
    if (status == RKV_OK)
        status = rkv_source_each(source, error);
    if (status == RKV_OK)
        status = rkv_builder_finish(migration->builder, error);
    if (status == RKV_OK)
        rkv_report(RKV_INFO, "migrated %s: %lu keys", path_of(migration), migration->keys);
    if (status == RKV_FULL)
        rkv_fail_within(
            error, status,
            "%s cannot be migrated to format %d yet. Its keys are untouched; make room, "
            "or move it to a larger disk",
            path_of(migration), RKV_DISK_FORMAT);
    return status;
}

enum rkv_status rkv_migrate(struct rkv_directory *directory, struct rkv_build_plan plan,
                            struct rkv_error *error)
{
    struct migration *migration = calloc(1, sizeof *migration);
    if (!migration)
        return rkv_fail(error, RKV_NO_RESOURCES, "no memory to migrate the data directory");
    migration->source.directory = directory;
    migration->source.visit = copy_key;
    migration->reported_ns = rkv_now_ns();
    enum rkv_status status = copy_all(migration, plan, error);
    rkv_builder_close(migration->builder);
    rkv_source_close(&migration->source);
    free(migration);
    return status;
}
