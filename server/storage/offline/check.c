/* Verifies a directory: every key and value, and all that the trees keep besides. */
#include <endian.h>
#include <stdlib.h>

#include "common/base/text.h"
#include "server/runtime/report.h"
#include "server/storage/guard.h"
#include "server/storage/offline/formats.h"
#include "server/storage/slots.h"

/* Sums that come out alike from a tree's keys, and from its lists of expiries and segments. */
struct list_sums {
    uint64_t expiries, usage;
};

struct check {
    struct rkv_source source;
    struct rkv_directory directory;
    struct list_sums expected[RKV_TREES_MAX];
    uint64_t keys, long_bytes;
    char part[RKV_MIB];
};

struct tree_check {
    struct rkv_mapped_walk walk;
    struct rkv_source *source;
    enum rkv_database database;
    struct list_sums found;
    uint64_t usage_digest;
    uint8_t *seen_pages;
    bool pages_add_up;
    uint64_t own_sum;
};

static uint64_t expiry_sum(struct rkv_bytes name, struct rkv_bytes data)
{
    return rkv_checksum(data.data, data.size, rkv_checksum(name.data, name.size, 0));
}

/* In proportion to the bytes, so that a segment's values add up to the segment. */
static uint64_t usage_share(uint64_t segment, uint64_t bytes)
{
    return (rkv_checksum(&segment, sizeof segment, 0) | 1) * bytes;
}

static void expect_key(struct rkv_source *source, unsigned tree, struct rkv_bytes key,
                       const struct rkv_stored *stored)
{
    struct list_sums *sums = &RKV_CONTAINER(source, struct check, source)->expected[tree];
    const struct rkv_extent *extent = &stored->reference.extent;
    if (extent->bytes)
        sums->usage += usage_share(extent->segment, rkv_extent_cost(key.size, extent->bytes));
    if (stored->expiry_ms) {
        struct rkv_item_name name;
        struct rkv_bytes data = rkv_name_expiry(stored->expiry_ms, key, &name);
        sums->expiries += expiry_sum((struct rkv_bytes){name.bytes, name.size}, data);
    }
}

static void note_damage(struct rkv_mapped_walk *walk, const char *what)
{
    struct rkv_error fault;
    rkv_mapped_damaged(walk->file, walk->offset, what, &fault);
    rkv_source_note(RKV_CONTAINER(walk, struct tree_check, walk)->source, &fault);
}

static enum rkv_status add_item(struct rkv_mapped_walk *walk, struct rkv_bytes name,
                                struct rkv_bytes data)
{
    struct tree_check *tree = RKV_CONTAINER(walk, struct tree_check, walk);
    if (tree->database == RKV_DB_EXPIRIES)
        tree->found.expiries += expiry_sum(name, data);
    if (tree->database == RKV_DB_USAGE) {
        struct rkv_usage usage = {0};
        memcpy(&usage.segment, name.data, rkv_min(name.size, sizeof usage.segment));
        memcpy(&usage.bytes, data.data, rkv_min(data.size, sizeof usage.bytes));
        usage.segment = be64toh(usage.segment);
        tree->found.usage += usage_share(usage.segment, usage.bytes);
        tree->usage_digest += rkv_usage_sum(usage);
    }
    return RKV_OK;
}

static void audit_pages(void *context)
{
    struct tree_check *tree = context;
    const struct rkv_mapped_file *file = tree->walk.file;
    const struct rkv_meta *meta = &file->versions[file->chosen].meta;
    tree->own_sum = rkv_pages_own_sum(&file->pages, meta);
    tree->pages_add_up = tree->seen_pages &&
                         rkv_pages_audit(&file->pages, meta, tree->seen_pages, &tree->walk.offset);
}

static enum rkv_status check_tree(struct check *check, unsigned number, struct rkv_error *error)
{
    const struct rkv_source_tree *mapped = &check->source.trees[number];
    const struct rkv_mapped_file *file = &mapped->file;
    struct tree_check tree = {.walk = {.file = file, .item = add_item, .damage = note_damage},
                              .source = &check->source};
    struct rkv_tree_state state;
    memcpy(&state, file->versions[file->chosen].state, sizeof state);
    for (tree.database = RKV_DB_APPENDED; tree.database < RKV_DB_COUNT; tree.database++) {
        tree.walk.database = rkv_database_names[tree.database];
        RKV_ASSERT(rkv_mapped_walk(&tree.walk) == RKV_OK);
    }
    tree.walk.offset = 0;
    if (mapped->whole && tree.found.expiries != check->expected[number].expiries)
        note_damage(&tree.walk, "its list of expiries does not match its keys");
    if (tree.usage_digest != state.usage_digest ||
        (mapped->whole && tree.found.usage != check->expected[number].usage))
        note_damage(&tree.walk, "its list of segments does not match its keys");

    /* LMDB does not write a last page that it has freed again, so the file may end before it. */
    uint64_t last_page = file->versions[file->chosen].meta.last_page;
    if (last_page < 2 * file->pages.count && !(tree.seen_pages = calloc(last_page / 8 + 1, 1)))
        return rkv_fail(error, RKV_NO_RESOURCES, "no memory to verify the index");
    const struct rkv_tree_seal *seal = &check->source.manifest.seals[number];
    if (!rkv_guard(audit_pages, &tree) || !tree.pages_add_up)
        note_damage(&tree.walk, "a page is malformed, or is used twice");
    else if (seal->sequence == state.sequence && seal->sum && seal->sum != tree.own_sum)
        note_damage(&tree.walk, "LMDB's meta page or its list of free pages has changed");
    free(tree.seen_pages);
    return RKV_OK;
}

static enum rkv_status check_value(struct rkv_source *source, const struct rkv_disk_item *item,
                                   bool doubtful, struct rkv_error *error)
{
    (void)doubtful;
    struct check *check = RKV_CONTAINER(source, struct check, source);
    enum rkv_status status =
        item->damage ? rkv_fail(error, RKV_CORRUPT, "%s", item->damage) : RKV_OK;
    check->keys++;
    check->long_bytes += item->reference.bytes;
    for (uint64_t at = 0; at < item->reference.bytes && status == RKV_OK;
         at += sizeof check->part) {
        struct rkv_buffer part = {check->part, rkv_min(sizeof check->part, item->value_bytes - at)};
        if ((status = source->format->read_long(source, item, at, part, error)) == RKV_CORRUPT)
            rkv_fail_for_key(error, item->key);
    }
    if (status == RKV_CORRUPT)
        rkv_source_note(source, error);
    return status == RKV_CORRUPT ? RKV_OK : status;
}

enum rkv_status rkv_disk_check(const struct rkv_disk_options *options, struct rkv_error *error)
{
    struct check *check = calloc(1, sizeof *check);
    if (!check)
        return rkv_fail(error, RKV_NO_RESOURCES, "no memory to check %s", options->directory);
    struct rkv_source *source = &check->source;
    source->directory = &check->directory;
    source->visit = check_value;
    source->inspect = expect_key;
    enum rkv_status status = rkv_directory_open(source->directory, options->directory,
                                                options->more_directories, false, error);
    if (status == RKV_OK)
        status = rkv_source_open(source, rkv_format_of(source->directory), error);
    /* Of an older format, a server uses no more than its keys and values. */
    for (unsigned i = 0; i < source->manifest.trees && status == RKV_OK; i++)
        if (source->trees[i].usable && source->directory->format == RKV_DISK_FORMAT)
            status = check_tree(check, i, error);
    if (status == RKV_OK)
        status = rkv_source_each(source, error);
    if (status == RKV_OK)
        status = rkv_source_verdict(source, error);
    if (status == RKV_OK)
        status = rkv_slots_copy(rkv_directory_root(source->directory), NULL, error);
    if (status == RKV_OK)
        rkv_report(RKV_INFO, "%s is sound: %lu keys, %s of long values, %lu changes in the log",
                   options->directory, check->keys, rkv_size_text(check->long_bytes).text,
                   source->log->tally.records);
    rkv_source_close(source);
    rkv_directory_close(source->directory);
    free(check);
    return status;
}
