/* The node identity: the file CLUSTER, which ties a data directory to a cluster.
 * docs/internals/storage.md describes it. */
#ifndef RKV_SERVER_CLUSTER_IDENTITY_H
#define RKV_SERVER_CLUSTER_IDENTITY_H

#include <stdbool.h>
#include <string.h>

#include "common/base/error.h"

#define RKV_BOOTS_KEPT 16

struct rkv_node_identity {
    uint64_t sum;
    uint64_t cluster;               /* whose keys it holds; 0 until it first joins a shard */
    int64_t skew_ms;                /* the shard's clock, less this host's */
    uint64_t boots[RKV_BOOTS_KEPT]; /* runs on this directory, newest first; 0 for none */
};
_Static_assert(sizeof(struct rkv_node_identity) == 152, "disk format");

/* Gives zeros if there is no such file, or no data directory. It refuses a newer format first. */
enum rkv_status rkv_identity_read(const char *directory, struct rkv_node_identity *identity,
                                  struct rkv_error *error);

/* Durably. The caller holds the directory's lock. */
enum rkv_status rkv_identity_write(const char *directory, struct rkv_node_identity identity,
                                   struct rkv_error *error);

/* How many runs have come after this one; RKV_BOOTS_KEPT if it is not listed. */
static inline unsigned rkv_identity_boot_age(const struct rkv_node_identity *identity,
                                             uint64_t boot)
{
    unsigned age = boot ? 0 : RKV_BOOTS_KEPT;
    while (age < RKV_BOOTS_KEPT && identity->boots[age] != boot)
        age++;
    return age;
}

static inline bool rkv_identity_has_boot(const struct rkv_node_identity *identity, uint64_t boot)
{
    return rkv_identity_boot_age(identity, boot) < RKV_BOOTS_KEPT;
}

/* Adds a run, and forgets the oldest other than `kept`. */
static inline void rkv_identity_add_boot(struct rkv_node_identity *identity, uint64_t boot,
                                         uint64_t kept)
{
    unsigned dropped = RKV_BOOTS_KEPT - 1;
    dropped -= kept && identity->boots[dropped] == kept;
    memmove(identity->boots + 1, identity->boots, dropped * sizeof *identity->boots);
    identity->boots[0] = boot;
}

/* For a server with no --etcd: RKV_INVALID if the directory belongs to a cluster. */
enum rkv_status rkv_identity_check_absent(const char *directory, struct rkv_error *error);

#endif
