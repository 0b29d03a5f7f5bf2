#include "server/engine/budget.h"

#include "common/base/text.h"
#include "server/engine/janitor.h"
#include "server/storage/copies.h"

enum rkv_status rkv_budget_admit(struct rkv_engine *engine, uint64_t bytes, struct rkv_error *error)
{
    struct rkv_budget *budget = engine->budget;
    uint64_t limit = engine->options.disk_budget_bytes;
    if (!limit || rkv_disk_used_bytes(engine->options.disk) + bytes <= limit)
        return RKV_OK;
    if (bytes > limit - limit / 8)
        return rkv_fail(error, RKV_TOO_LARGE,
                        "a value of %s does not fit the disk budget of %s; raise --disk-budget",
                        rkv_size_text(bytes).text, rkv_size_text(limit).text);
    uint64_t wanted = budget->wanted_bytes;
    while (bytes > wanted && !atomic_compare_exchange_weak(&budget->wanted_bytes, &wanted, bytes))
        continue;
    if (!wanted)
        rkv_janitor_wake(engine->janitor);
    /* Overwrites and deletes give their room back only at a checkpoint, so wait for one first. */
    if (engine->options.evict_from_disk ||
        budget->checkpointed != rkv_disk_positions(engine->options.disk).appended)
        return rkv_fail(error, RKV_BUSY, "the server is making room within its disk budget");
    return rkv_fail(
        error, RKV_FULL,
        "the disk budget of %s is used up; delete keys, or start kvserver with a larger "
        "--disk-budget or with --when-disk-full evict",
        rkv_size_text(limit).text);
}

enum rkv_status rkv_budget_admit_upload(struct rkv_engine *engine, uint64_t bytes,
                                        struct rkv_error *error)
{
    uint64_t limit = engine->options.disk_budget_bytes;
    uint64_t on_their_way = rkv_pins_upload_bytes(engine->cache.pins);
    enum rkv_status status = rkv_budget_admit(engine, bytes, error);
    if (status == RKV_OK && limit && on_their_way &&
        rkv_disk_used_bytes(engine->options.disk) + on_their_way + bytes > limit)
        return rkv_fail(error, RKV_BUSY, "other long values may take the rest of the disk budget");
    return status;
}
