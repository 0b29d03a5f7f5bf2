/* Lists and sets of processors. */
#ifndef RKV_SERVER_CPUS_H
#define RKV_SERVER_CPUS_H

#include <sched.h>

#include "server/runtime/worker.h"

#define RKV_CPUS_MAX 8192 /* the kernel's own limit */

struct rkv_cpu_set {
    cpu_set_t bits[RKV_CPUS_MAX / CPU_SETSIZE];
};

struct rkv_cpus {
    unsigned count;
    uint16_t list[RKV_WORKERS_MAX];
};

/* "0-3,8", kept in the order given. The empty text is no processor. */
bool rkv_cpus_parse(const char *text, struct rkv_cpus *cpus);

#endif
