#include "server/engine/budget.h"

#include "server/engine/janitor.h"

uint64_t rkv_budget_room_bytes(const struct rkv_engine_options *options)
{
    return options->evict_from_disk ? rkv_min(options->memory_bytes, options->disk_budget_bytes)
                                    : options->memory_bytes;
}

void rkv_budget_note_busy(struct rkv_engine *engine)
{
    if (engine->budget->evicting_bytes && !atomic_exchange(&engine->budget->awaited, true))
        rkv_janitor_wake(engine->janitor);
}

enum rkv_status rkv_budget_admit_upload(struct rkv_engine *engine, struct rkv_bytes key,
                                        uint64_t bytes, struct rkv_error *error)
{
    uint64_t limit = engine->budget->bytes;
    if (!limit)
        return RKV_OK;
    struct rkv_disk *disk = engine->options.disk;
    uint64_t charge = rkv_disk_charge(key.size, bytes, false);
    uint64_t on_their_way = rkv_pins_upload_bytes(engine->cache.pins);
    enum rkv_status status = rkv_disk_check_budget(disk, charge, error);
    if (status == RKV_OK && on_their_way &&
        rkv_disk_used_bytes(disk) + on_their_way + charge > limit)
        status =
            rkv_fail(error, RKV_BUSY, "other long values may take the rest of the disk budget");
    if (status == RKV_BUSY)
        rkv_budget_note_busy(engine);
    return status;
}
