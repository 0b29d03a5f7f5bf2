#include "server/storage/copies.h"

#include "server/storage/append.h"
#include "server/storage/checkpointer.h"
#include "server/storage/lanes.h"
#include "server/storage/log_writer.h"

_Static_assert(RKV_BACKLOG_BYTES_MIN >= 2 * RKV_UNSYNCED_BYTES_MAX, "too small a backlog");

struct rkv_positions rkv_disk_positions(struct rkv_disk *disk)
{
    /* In this order, so that none is past the next. */
    struct rkv_positions positions = {.committed = rkv_log_writer_committed(disk->log_writer)};
    positions.synced = rkv_log_writer_synced(disk->log_writer);
    positions.appended = rkv_stream_settle(disk->stream, &positions.version);
    if (!disk->options.sync)
        positions.committed = positions.appended;
    return positions;
}

uint64_t rkv_disk_set_gate(struct rkv_disk *disk, uint64_t position)
{
    return rkv_log_writer_set_watermark(disk->log_writer, position);
}

void rkv_disk_signal(struct rkv_disk *disk)
{
    rkv_log_writer_wake(disk->log_writer);
}

void rkv_disk_abandon(struct rkv_disk *disk, const char *cause)
{
    rkv_log_writer_abandon(disk->log_writer, cause);
}

void rkv_disk_unconfirm(struct rkv_disk *disk, const char *cause)
{
    rkv_lanes_unconfirm(disk->lanes, rkv_log_writer_committed(disk->log_writer), cause);
}

void rkv_disk_raise_versions(struct rkv_disk *disk, uint64_t first)
{
    rkv_stream_raise_versions(disk->stream, first);
}

void rkv_disk_allow_reaping(struct rkv_disk *disk, uint64_t until_ms)
{
    _Atomic uint64_t *horizon_max_ms = rkv_checkpointer_horizon_max_ms(disk->checkpointer);
    for (uint64_t was = *horizon_max_ms; was < until_ms;)
        if (atomic_compare_exchange_weak(horizon_max_ms, &was, until_ms))
            break;
}

void rkv_disk_forbid_reaping(struct rkv_disk *disk)
{
    *rkv_checkpointer_horizon_max_ms(disk->checkpointer) = 0;
    rkv_stream_reset_horizon(disk->stream);
}

enum rkv_status rkv_disk_append_own(struct rkv_disk *disk, const struct rkv_change *changes,
                                    size_t count, uint64_t *end, struct rkv_error *error)
{
    return rkv_append(disk, changes, count, NULL, end, error);
}

uint64_t rkv_disk_transaction_bytes_max(const struct rkv_disk *disk)
{
    return disk->append_bytes_max;
}

bool rkv_disk_find_version(struct rkv_disk *disk, uint64_t version, uint64_t *position)
{
    return rkv_backlog_find(disk->backlog, version, position);
}

enum rkv_status rkv_disk_cut(struct rkv_disk *disk, struct rkv_cut *cut, struct rkv_error *error)
{
    /* Read first: it holds for a copy that has all that was appended by then. */
    uint64_t reap_until_ms = *rkv_checkpointer_horizon_max_ms(disk->checkpointer);
    return rkv_backlog_cut(disk->backlog, cut, reap_until_ms, error);
}
