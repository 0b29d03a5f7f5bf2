/* Values go to a spool, and records that refer to them into a memtable. Now and then the spool is
 * synced and the memtable checkpointed, which is where an interrupted build goes on from. */
#include "server/storage/builder.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/random.h>

#include "server/storage/checkpoint.h"
#include "server/storage/manifest.h"
#include "server/storage/packer.h"
#include "server/storage/record.h"
#include "server/storage/resolve.h"

#define MEMTABLE_BYTES_MAX (16 * RKV_MIB)
#define TXN_BYTES (4 * RKV_MIB)
#define PART_BYTES (2 * RKV_MIB)

struct rkv_builder {
    struct rkv_directory *directory;
    struct rkv_build_plan plan;
    struct rkv_store store;
    struct rkv_spool spool;
    struct rkv_memtable *memtable; /* NULL while it would be empty */
    uint64_t found_bytes, next_id;
    struct rkv_key_cursor cursor;
    char *part;
};

static enum rkv_status find_manifest(struct rkv_builder *builder, struct rkv_manifest *manifest,
                                     struct rkv_error *error)
{
    const struct rkv_build_plan *plan = &builder->plan;
    uint64_t random[2];
    if (getrandom(random, sizeof random, 0) != sizeof random)
        return rkv_fail_errno(error, RKV_IO, errno, "get random bytes");
    builder->next_id = random[1];
    if (plan->origin &&
        rkv_manifest_read(rkv_directory_root(builder->directory), manifest, NULL) == RKV_OK &&
        manifest->origin == plan->origin)
        return RKV_OK;
    *manifest = (struct rkv_manifest){.salt = random[0],
                                      .boot = plan->boot,
                                      .version = plan->version,
                                      .clean = 1,
                                      .origin = plan->origin,
                                      .drives = 1,
                                      .trees = plan->trees};
    return plan->origin ? rkv_directory_clear(builder->directory, error) : RKV_OK;
}

enum rkv_status rkv_builder_open(struct rkv_directory *directory, struct rkv_build_plan plan,
                                 struct rkv_builder **builder, struct rkv_error *error)
{
    struct rkv_builder *made = *builder = calloc(1, sizeof *made);
    if (!made || !(made->part = malloc(PART_BYTES)))
        return rkv_fail(error, RKV_NO_RESOURCES, "no memory to fill a data directory");
    made->directory = directory;
    made->plan = plan;
    struct rkv_store *store = &made->store;
    struct rkv_manifest manifest = {0};
    enum rkv_status status = find_manifest(made, &manifest, error);
    if (status == RKV_OK)
        status = rkv_directory_enter(directory, true, error);
    if (status == RKV_OK)
        status = rkv_store_open(store, directory, &manifest, plan.log_bytes, error);
    if (status == RKV_OK && manifest.sequence)
        status = rkv_store_sync(store, error);
    if (status == RKV_OK)
        status = rkv_store_count(store, 0, error);
    if (status != RKV_OK)
        return status;
    rkv_segment_set_sweep(store->segments, true);
    for (unsigned i = 0; i < manifest.trees; i++)
        made->found_bytes += store->trees[i].state.charge;
    return rkv_spool_open(&made->spool, store->segments, plan.try_io_uring, manifest.salt, error);
}

void rkv_builder_close(struct rkv_builder *builder)
{
    if (!builder)
        return;
    rkv_memtable_release(builder->memtable);
    rkv_spool_close(&builder->spool);
    rkv_store_close(&builder->store);
    free(builder->part);
    free(builder);
}

uint64_t rkv_builder_found_bytes(const struct rkv_builder *builder)
{
    return builder->found_bytes;
}

static enum rkv_status find(struct rkv_txn *txn, void *context, struct rkv_error *error)
{
    struct rkv_key_cursor *cursor = context;
    return rkv_stored_find(txn, cursor, cursor->key, error);
}

enum rkv_status rkv_builder_find(struct rkv_builder *builder, struct rkv_bytes key,
                                 struct rkv_error *error)
{
    struct rkv_store *store = &builder->store;
    builder->cursor.key = key;
    return rkv_tree_read(&store->trees[rkv_tree_of(key, store->manifest.trees)], find,
                         &builder->cursor, error);
}

static enum rkv_status apply_memtable(struct rkv_builder *builder, struct rkv_error *error)
{
    struct rkv_view view = {0};
    struct rkv_list no_moves;
    _Atomic unsigned progress = 0;
    rkv_list_init(&no_moves);
    struct rkv_checkpoint checkpoint = {.memtable = builder->memtable,
                                        .view = &view,
                                        .moves = &no_moves,
                                        .txn_bytes = TXN_BYTES,
                                        .threads = 1,
                                        .progress = &progress};
    enum rkv_status status =
        rkv_memtable_index(builder->memtable, builder->memtable->tally.bytes, error);
    rkv_view_add(&view, builder->memtable);
    if (status == RKV_OK)
        status = rkv_checkpoint_apply(&builder->store, &checkpoint, error);
    rkv_view_release(&view);
    rkv_memtable_release(builder->memtable);
    builder->memtable = NULL;
    return status;
}

static enum rkv_status commit(struct rkv_builder *builder, bool for_good, struct rkv_error *error)
{
    enum rkv_status status = rkv_spool_sync(&builder->spool, for_good, error);
    if (status == RKV_OK && builder->memtable)
        status = apply_memtable(builder, error);
    if (status == RKV_OK)
        status = rkv_store_commit(&builder->store, error);
    /* So that segments grow with the data. None is dropped, since nothing sweeps. */
    if (status == RKV_OK)
        status = rkv_store_count(&builder->store, 0, error);
    rkv_spool_hand_over(&builder->spool, 0);
    return status == RKV_OUTCOME_UNKNOWN ? RKV_IO : status;
}

/* Sets item->reference. RKV_CORRUPT leaves the space that it took as garbage. */
static enum rkv_status pack(struct rkv_builder *builder, struct rkv_disk_item *item,
                            rkv_long_source *source, void *context, struct rkv_error *error)
{
    struct rkv_packer *packer = &builder->spool.packer;
    uint64_t bytes = item->value_bytes;
    enum rkv_status status =
        rkv_spool_make_room(&builder->spool, rkv_extent_cost(item->key.size, bytes), error);
    if (status != RKV_OK)
        return status == RKV_OUTCOME_UNKNOWN ? RKV_IO : status;
    if (bytes <= RKV_INLINE_BYTES_MAX) {
        item->reference = (struct rkv_reference){rkv_value_sum(item->value), bytes,
                                                 rkv_packer_add(packer, item->key, item->value)};
        return RKV_OK;
    }
    struct rkv_reference copy = rkv_packer_begin_long(packer, item->key, builder->next_id++, bytes);
    for (uint64_t at = 0; at < bytes; at += PART_BYTES) {
        struct rkv_buffer part = {builder->part, rkv_min(PART_BYTES, bytes - at)};
        if (status == RKV_OK)
            status = source(context, item, at, part, error);
        if (status != RKV_OK && status != RKV_CORRUPT)
            return status;
        rkv_packer_add_part(packer,
                            (struct rkv_bytes){status == RKV_OK ? part.data : NULL, part.size});
    }
    item->reference = copy;
    return status == RKV_CORRUPT ? rkv_fail_for_key(error, item->key) : RKV_OK;
}

enum rkv_status rkv_builder_add(struct rkv_builder *builder, const struct rkv_disk_item *item,
                                rkv_long_source *source, void *context, bool *damaged,
                                struct rkv_error *error)
{
    const struct rkv_record_tally *tally = builder->memtable ? &builder->memtable->tally : NULL;
    enum rkv_status status = RKV_OK;
    if (tally && (tally->bytes >= MEMTABLE_BYTES_MAX ||
                  tally->bytes + tally->blob_bytes >= builder->plan.log_bytes))
        status = commit(builder, false, error);
    if (status == RKV_OK && !builder->memtable)
        status = rkv_memtable_create(MEMTABLE_BYTES_MAX + RKV_LOGGED_BYTES_MAX, &builder->memtable,
                                     error);
    if (status != RKV_OK)
        return status;
    struct rkv_disk_item copy = *item;
    if (item->damage)
        status = rkv_fail(error, RKV_CORRUPT, "%s", item->damage);
    else if (item->value_bytes > RKV_INDEXED_BYTES_MAX)
        status = pack(builder, &copy, source, context, error);
    *damaged = status == RKV_CORRUPT;
    if (status != RKV_OK && (!*damaged || builder->plan.drops_damaged))
        return *damaged ? RKV_OK : status;
    copy.damage = *damaged ? "" : NULL;
    struct rkv_memtable *memtable = builder->memtable;
    struct rkv_logged *record = rkv_memtable_record(memtable, memtable->tally.bytes);
    rkv_logged_write_item(record, &copy);
    rkv_tally_record(&memtable->tally, record);
    return RKV_OK;
}

enum rkv_status rkv_builder_commit(struct rkv_builder *builder, struct rkv_error *error)
{
    return commit(builder, false, error);
}

enum rkv_status rkv_builder_finish(struct rkv_builder *builder, struct rkv_error *error)
{
    enum rkv_status status = commit(builder, true, error);
    return status == RKV_OK ? rkv_directory_finish(builder->directory, error) : status;
}
