/* The processors to which workers are pinned. */
#ifndef RKV_SERVER_CPUS_H
#define RKV_SERVER_CPUS_H

#include "server/runtime/worker.h"

struct rkv_cpus {
    unsigned count;
    uint16_t list[RKV_WORKERS_MAX];
};

/* "0-3,8", kept in the order given. The empty text is no processor. */
bool rkv_cpus_parse(const char *text, struct rkv_cpus *cpus);

/* Gives each worker the next processor of the list, starting over at its end. */
enum rkv_status rkv_cpus_pin(const char *text, struct rkv_worker *const *workers, unsigned count,
                             struct rkv_error *error);

#endif
