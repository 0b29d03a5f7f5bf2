/* The mixes of operations. To add one, give it a row in workload.c. */
#ifndef RKV_KVBENCH_WORKLOAD_H
#define RKV_KVBENCH_WORKLOAD_H

#include <stdio.h>

#include "client/tools/kvbench/generator.h"

#define RKV_SIZE_CLASSES 1024

enum rkv_step_kind {
    RKV_STEP_READ,
    RKV_STEP_READ_LATEST,
    RKV_STEP_UPDATE,
    RKV_STEP_INSERT,
    RKV_STEP_SCAN,
    RKV_STEP_MODIFY, /* read, then write if the version is still the same */
    RKV_STEP_PUT_IF_ABSENT,
    RKV_STEP_COUNT,
    RKV_STEP_DELETE,
    RKV_STEP_KINDS,
};

struct rkv_workload {
    const char *name, *summary;
    uint8_t percent[RKV_STEP_KINDS];
    bool zipf, varied_sizes; /* these are defaults, as are the rest */
    uint32_t key_bytes, value_bytes, ttl_ms;
};

/* NULL if there is none by that name. */
const struct rkv_workload *rkv_workload_find(const char *name);

void rkv_workloads_print(FILE *out);

/* A step for each number below 100, in the workload's proportions. */
void rkv_workload_steps(const struct rkv_workload *workload, uint8_t steps[100]);

/* Equally likely sizes around `median`, in rising order. */
void rkv_workload_sizes(const struct rkv_workload *workload, uint64_t median,
                        uint32_t sizes[RKV_SIZE_CLASSES]);

#endif
