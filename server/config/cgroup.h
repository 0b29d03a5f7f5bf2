/* What this process's control groups allow it, as a container or a systemd unit sets them. */
#ifndef RKV_SERVER_CGROUP_H
#define RKV_SERVER_CGROUP_H

#include <stdint.h>

/* Each is UINT64_MAX where there is no limit, or none that this process can see. */
struct rkv_cgroup_limits {
    uint64_t memory_bytes;
    uint64_t processors; /* the quota of processor time, rounded up */
};

/* The least of its own groups' and their ancestors', under cgroup v1 and v2. */
struct rkv_cgroup_limits rkv_cgroup_limits(void);

#endif
