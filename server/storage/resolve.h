/* What a key holds, given what the memtables say of it and what the index does. */
#ifndef RKV_SERVER_DISK_RESOLVE_H
#define RKV_SERVER_DISK_RESOLVE_H

#include "server/storage/extent.h"
#include "server/storage/memtable.h"
#include "server/storage/stored.h"

struct rkv_resolved {
    struct rkv_bytes key;
    /* Without the memtables' appends. A short value in a memtable is inline, whatever its length.
     */
    struct rkv_stored stored;
    struct rkv_effect effect; /* all zeros if the memtables say nothing */
    uint64_t value_bytes;
};

/* Either of `effect` and `stored` may be NULL. Returns whether the key exists, expired or not. */
bool rkv_resolve(const struct rkv_view *view, struct rkv_bytes key, const struct rkv_effect *effect,
                 const struct rkv_stored *stored, struct rkv_resolved *resolved);

/* With no value. */
struct rkv_disk_item rkv_resolved_item(const struct rkv_resolved *resolved);

/* Gives RKV_CORRUPT, with the key in front of what `error` says. The second is for a key that is
 * marked as damaged. */
enum rkv_status rkv_fail_for_key(struct rkv_error *error, struct rkv_bytes key);
enum rkv_status rkv_fail_for_mark(struct rkv_error *error, struct rkv_bytes key);

/* Where the pieces that the index holds of a long value come from. */
struct rkv_piece_source {
    /* Copies out a verified piece, of up to RKV_PIECE_BYTES, and sets its size. */
    enum rkv_status (*get)(void *context, const struct rkv_item_name *name,
                           struct rkv_buffer *piece, struct rkv_error *error);
    void *context;
};

/* Copies bytes of a long value that lie past its extent. */
enum rkv_status rkv_appended_read(const struct rkv_view *view, const struct rkv_resolved *resolved,
                                  const struct rkv_piece_source *pieces, uint64_t offset,
                                  uint64_t bytes, struct rkv_scatter to, struct rkv_error *error);

/* Waits: reads any bytes of a long value, whose segment cannot be dropped meanwhile. */
enum rkv_status rkv_resolved_read(struct rkv_range_reader *reader, struct rkv_segment_set *segments,
                                  const struct rkv_view *view, const struct rkv_resolved *resolved,
                                  const struct rkv_piece_source *pieces, uint64_t offset,
                                  struct rkv_buffer into, struct rkv_error *error);

/* Gives RKV_CORRUPT, for an extent whose segment is nowhere. */
enum rkv_status rkv_fail_for_segment(struct rkv_error *error, struct rkv_extent extent);

#endif
