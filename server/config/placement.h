/* Where the workers run, and which NUMA nodes the arena's memory comes from. */
#ifndef RKV_SERVER_CONFIG_PLACEMENT_H
#define RKV_SERVER_CONFIG_PLACEMENT_H

#include "server/config/cpus.h"
#include "server/config/resolve.h"

struct rkv_placement {
    struct rkv_cpus pinned;  /* from --cpus: one for each worker in turn */
    struct rkv_cpu_set near; /* or else those that all workers share; empty for anywhere */
};

/* Call it before the arena is made: it sets the memory policy of this thread, and so of the threads
 * that it starts later. Whatever cannot be placed is left to the kernel, and the log says why. */
void rkv_placement_choose(const struct rkv_config *config, const struct rkv_addresses *addresses,
                          struct rkv_placement *placement);

/* Fails only for a processor of --cpus. */
enum rkv_status rkv_placement_pin(const struct rkv_placement *placement,
                                  struct rkv_worker *const *workers, unsigned count,
                                  struct rkv_error *error);

#endif
