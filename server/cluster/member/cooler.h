/* Empties the cache after a term. That takes time for each key, so it has its own thread. */
#ifndef RKV_SERVER_CLUSTER_MEMBER_COOLER_H
#define RKV_SERVER_CLUSTER_MEMBER_COOLER_H

#include "server/engine/handover.h"
#include "server/runtime/thread.h"

/* It starts as zeros. */
struct rkv_cooler {
    struct rkv_engine *engine;
    struct rkv_thread thread;
    atomic_bool busy;
};

/* It must not be busy. */
void rkv_cooler_start(struct rkv_cooler *cooler, struct rkv_engine *engine);

/* Waits until the cache has been emptied, if that is under way. */
void rkv_cooler_await(struct rkv_cooler *cooler);

#endif
