/* The seam between the protocol and a transport: whole frames, in order, in both directions.
 * One thread owns a link, and no call on it waits. */
#ifndef RKV_COMMON_LINK_H
#define RKV_COMMON_LINK_H

#include <stdbool.h>

#include "common/format/wire.h"

struct rkv_link;

struct rkv_link_ops {
    /* Gives the oldest frame not yet consumed, or RKV_NOT_FOUND if none has arrived. It stays valid
     * until consume() or the next peek(). Any other status is final, and comes only after the
     * frames that arrived whole before the failure. */
    enum rkv_status (*peek)(struct rkv_link *link, struct rkv_frame *frame,
                            struct rkv_error *error);
    /* Drops the frame that peek() gave. A reader that stops consuming holds back its peer. */
    void (*consume)(struct rkv_link *link);
    /* Queues a frame of exactly `bytes`, at most frame_bytes_max, which the caller writes at the
     * result before its next call on the link. NULL while there is no room. */
    void *(*append)(struct rkv_link *link, size_t bytes);
    /* Sends what can be sent now, and returns any credits due. Call it after a round of consume()
     * and append(), and after each wake-up. A failure is final. */
    enum rkv_status (*flush)(struct rkv_link *link, struct rkv_error *error);
    /* Whether appended frames still wait for the peer to make room. */
    bool (*backlogged)(const struct rkv_link *link);
    /* Optional. Gives the keys of the next frames, unless an earlier call gave the first of them.
     * They are unchecked, may change, and last until the next call: good only for prefetching. */
    size_t (*foresee)(struct rkv_link *link, struct rkv_bytes *keys, size_t capacity);
};

struct rkv_link {
    const struct rkv_link_ops *ops;
    uint32_t frame_bytes_max; /* in both directions; at least RKV_FRAME_BYTES_MIN */
};

#endif
