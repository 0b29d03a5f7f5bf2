/* What servers say to each other. docs/internals/protocol.md describes it.
 *
 * FOLLOW  data: rkv_follow, then the follower's address. Reply: number = the shard's clock in ms;
 *         or RKV_BUSY, which means ask again soon.
 * FETCH   With no key it waits for the next batch, and one such is out at a time. Reply: rkv_batch,
 *         then records of the log.
 *         With a key: data = the rkv_reference of one of its long values; version = that of the
 *         record; size = of all the long values that the follower has asked for and not yet stored.
 *         Those must fit the window. Reply: the value, with version = its rkv_value_digest() and
 *         number = the seed of that; RKV_NOT_FOUND if a later record replaced it; or RKV_CORRUPT.
 * ACK     version = the position up to which the log is durable, and no longer loose, with size as
 * in a FETCH; or RKV_ACK_STOPPING or RKV_ACK_PROMISE. No reply. PING    Reply, after a FOLLOW: also
 * version = the primary's rkv_now_ns(), and no read lease. Its data is some of the keys that the
 * primary has in use; see server/engine/hot_share.h.
 *
 * A repair takes a connection of its own, with no FOLLOW and one request at a time. Both have a
 * key, its version, and data: rkv_shard_identity. RKV_NOT_FOUND says that the key has another
 * version.
 *
 * COPY    To a replica. Reply: the value, as to a FETCH; or RKV_CORRUPT.
 * REPAIR  To a primary, which logs the value again. Reply, once that is committed: nothing.
 *
 * Other bytes directly follow rkv_follow and rkv_batch, and neither gives its own size. So they may
 * grow, or have new flags, only under a feature that both servers have agreed to in HELLO. */
#ifndef RKV_SERVER_REPLICATION_STREAM_H
#define RKV_SERVER_REPLICATION_STREAM_H

#include "common/base/clock.h"
#include "common/base/util.h"
#include "server/storage/format.h"

/* A version is an era, which etcd gives out once, and a count within it. */
#define RKV_ERA_SHIFT 36
#define RKV_ERA_MAX ((UINT64_MAX >> 1) >> RKV_ERA_SHIFT)

/* A batch ends with the transaction that takes it past the first of these. */
#define RKV_BATCH_BYTES RKV_MIB
#define RKV_BATCH_BYTES_MAX (16 * RKV_MIB)

/* The window: how many long values a follower may have on their way. One may be longer. */
#define RKV_WINDOW_VALUES 64
#define RKV_WINDOW_BYTES (32 * RKV_MIB)

static inline bool rkv_window_admits(unsigned count, uint64_t bytes, uint64_t value_bytes)
{
    return !count || (count < RKV_WINDOW_VALUES && bytes + value_bytes <= RKV_WINDOW_BYTES);
}

/* Takes the chunks of some bytes into a value's digest, which begins as 0. They are the arena's
 * chunks, so a value that is sent from there need not be summed again. */
static inline uint64_t rkv_value_digest(uint64_t digest, struct rkv_bytes bytes, uint64_t seed)
{
    for (size_t at = 0; at < bytes.size; at += RKV_CHUNK_BYTES)
        digest =
            rkv_digest_add(digest, rkv_checksum((const char *)bytes.data + at,
                                                rkv_min(RKV_CHUNK_BYTES, bytes.size - at), seed));
    return digest;
}

/* The replica is about to stop. It goes on acknowledging until the primary refuses its FETCH. */
#define RKV_ACK_STOPPING UINT64_MAX

/* number = the `version` of a PING's reply. The replica will not serve within a lease of that. */
#define RKV_ACK_PROMISE (UINT64_MAX - 1)

/* How long either end of the stream may be silent. Only a dead process closes its connections, so
 * this is what tells a frozen server from a busy one. */
static inline uint64_t rkv_patience_ns(uint64_t lease_ns)
{
    return rkv_max(lease_ns, 900 * RKV_NS_PER_MS);
}

struct rkv_follow {
    uint64_t cluster, term; /* as the follower believes */
    uint64_t boot;
    uint64_t version; /* a replica's newest; 0 if it has no whole copy */
    uint64_t attempt; /* of a move; 0 for a replica */
    uint32_t group;   /* the id of the shard that it copies from */
    uint32_t epoch;   /* from which the cluster config gives the follower its present address */
};
_Static_assert(sizeof(struct rkv_follow) == 48, "wire format");

/* A version names a value only within one cluster. */
struct rkv_shard_identity {
    uint64_t cluster, group;
};
_Static_assert(sizeof(struct rkv_shard_identity) == 16, "wire format");

enum rkv_batch_flag {
    /* Its records are part of a snapshot: pages of keys, or the log between pages. They are not
     * transactions to apply as they were made. */
    RKV_BATCH_LOOSE = 1,
    /* With this one, the loose records add up to the keys at `position`. */
    RKV_BATCH_COMPLETE = 2,
    /* Its records are puts, in order, of all the keys from the last page's to its own last. */
    RKV_BATCH_PAGE = 4,
    RKV_BATCH_LAST_PAGE = 8, /* and there are no keys beyond */
    RKV_BATCH_FLAGS = 15,
};

struct rkv_batch {
    uint64_t sum;           /* of all that follows, the records included */
    uint64_t position;      /* in the sender's log, after these records */
    uint64_t version;       /* at that position, in the batch that completes a replica's copy */
    uint64_t reap_until_ms; /* a replica may drop keys that expired by then; 0 for no news */
    uint64_t done, total;   /* keys gone through, and about how many there are */
    uint64_t flags;
};
_Static_assert(sizeof(struct rkv_batch) == 56, "wire format");

#endif
