/* Calls of the client library on the keys that kvbench loads, with every value checked. */
#ifndef RKV_BENCH_WORK_H
#define RKV_BENCH_WORK_H

#include "client/tools/kvbench/generator.h"

#define RKV_WORK_BATCH 32
#define RKV_WORK_VALUE_BYTES 64

struct rkv_work {
    bool cold, writes;
    unsigned count; /* operations to a call */
    uint64_t keys, random;
    uint64_t numbers[RKV_WORK_BATCH];
    char names[RKV_WORK_BATCH][RKV_KEY_NAME_BYTES];
    char value[RKV_WORK_VALUE_BYTES];
    struct rkv_op ops[RKV_WORK_BATCH];
};

/* `kind` is "warm", "cold" or "put" for one operation, or "batch" for several warm GETs. */
void rkv_work_init(struct rkv_work *work, const char *kind, uint64_t keys);

/* Also reads keys, so that the client knows the index and, unless cold, every record. With
 * `spin_us` 0, a wait sleeps at once. */
struct rkv_client *rkv_work_connect(struct rkv_work *work, const char *url, uint32_t spin_us);

/* Call rkv_run() on work->ops between these two. */
void rkv_work_choose(struct rkv_work *work);
void rkv_work_check(const struct rkv_work *work, enum rkv_status status);

/* Fails unless the client's reads since `before` took the path that the work names. */
void rkv_work_check_path(const struct rkv_work *work, struct rkv_client *client,
                         const struct rkv_client_stats *before);

struct rkv_client_stats rkv_work_stats(struct rkv_client *client);

#endif
