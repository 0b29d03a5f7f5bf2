/* Going through the values that a segment holds, live or not, past any damage. */
#ifndef RKV_SERVER_DISK_WALK_H
#define RKV_SERVER_DISK_WALK_H

#include "server/storage/extent.h"

struct rkv_walked_value {
    struct rkv_bytes key;
    struct rkv_extent extent;
    struct rkv_bytes value; /* unverified; empty for a long one */
};

/* The value lasts for the call, which must not use the walk's reader. */
typedef enum rkv_status rkv_value_visitor(void *context, const struct rkv_walked_value *value,
                                          struct rkv_error *error);

/* Waits. It ends at the first status that is not RKV_OK. */
enum rkv_status rkv_segment_walk(struct rkv_range_reader *reader, struct rkv_segment *segment,
                                 uint64_t salt, rkv_value_visitor *visit, void *context,
                                 struct rkv_error *error);

#endif
