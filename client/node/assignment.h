/* The keys that a client sends to a node. A one-sided read never asks the server, so each new
 * connection must show, in its greeting, that its server still owns just those. */
#ifndef RKV_CLIENT_ASSIGNMENT_H
#define RKV_CLIENT_ASSIGNMENT_H

#include "common/cluster/map.h"

/* All zeros admits any server, while the client has yet to learn who owns what. */
struct rkv_assignment {
    bool known;
    const struct rkv_map *map; /* NULL for a server that is no shard */
    unsigned shard;
};

/* `claim` is what the server says, or NULL if it is no shard. The first connection must bring the
 * same map. Later ones need only the same slots, so that servers can take a map with other
 * addresses one by one. A failure is RKV_WRONG_SHARD. */
enum rkv_status rkv_assignment_check(const struct rkv_assignment *assignment,
                                     const struct rkv_membership *claim, bool first,
                                     struct rkv_error *error);

#endif
