/* Which shard owns each slot, and where the shards listen. Settings and the greeting share one
 * text form, a list of
 *
 *     HOST[:PORT] [resp PORT] [slots FIRST[-LAST]...] [replica HOST[:PORT] [resp PORT]]...
 *
 * with commas between. If no shard names slots, they are shared evenly in the order given. Only an
 * etcd cluster has replicas. */
#ifndef RKV_COMMON_MAP_H
#define RKV_COMMON_MAP_H

#include <stdbool.h>

#include "common/base/error.h"
#include "common/cluster/slot.h"

#ifndef RKV_SHARDS_MAX /* the cluster's simulator has fewer */
#define RKV_SHARDS_MAX 64
#endif
#define RKV_COPIES_MAX 5 /* of a shard, its primary included */
#define RKV_SHARD_HOST_BYTES 256
#define RKV_SHARD_NAME_BYTES (RKV_SHARD_HOST_BYTES + 8)
/* Room for the text of any map that parses. The largest cluster fits if its hosts' names have up to
 * 100 bytes, and its slots lie in up to 700 runs. */
#define RKV_MAP_TEXT_BYTES 49152

/* Where one server listens. */
struct rkv_shard {
    char host[RKV_SHARD_HOST_BYTES]; /* with no brackets */
    char name[RKV_SHARD_NAME_BYTES]; /* HOST:PORT, with brackets round an IPv6 address */
    uint16_t port;
    uint16_t resp_port; /* 0 if the map gives none */
};

struct rkv_replicas {
    unsigned count;
    struct rkv_shard servers[RKV_COPIES_MAX - 1];
};

/* Every slot has an owner, and every shard a slot. Shards are in the order of their first slots. */
struct rkv_map {
    uint32_t epoch; /* 0 for a map from settings, which never changes */
    unsigned count;
    struct rkv_shard shards[RKV_SHARDS_MAX]; /* the primaries */
    uint8_t owners[RKV_SLOTS];
    struct rkv_replicas replicas[RKV_SHARDS_MAX]; /* of each shard, in sync or not */
};

/* A map as one of its servers holds it. */
struct rkv_membership {
    struct rkv_map map;
    unsigned self; /* a shard; in an etcd cluster perhaps RKV_NO_SHARD */
};

/* RKV_INVALID names the mistake, and leaves *map undefined. */
enum rkv_status rkv_map_parse(const char *text, struct rkv_map *map, struct rkv_error *error);

/* Parses HOST[:PORT] alone. */
enum rkv_status rkv_shard_parse(const char *address, struct rkv_shard *shard,
                                struct rkv_error *error);

bool rkv_map_has_replicas(const struct rkv_map *map);
bool rkv_map_equal(const struct rkv_map *a, const struct rkv_map *b);

/* Equal maps give equal text. Each returns the length, and cuts what does not fit. */
size_t rkv_map_format(const struct rkv_map *map, char *out, size_t capacity);
size_t rkv_map_format_slots(const struct rkv_map *map, unsigned shard, char *out, size_t capacity);

/* The last slot of the run of one owner's slots that begins at `first`. */
unsigned rkv_map_run_end(const struct rkv_map *map, unsigned first);

static inline unsigned rkv_map_owner(const struct rkv_map *map, struct rkv_bytes key)
{
    return map->owners[rkv_slot_of(key)];
}

#endif
