#include "client/tools/kvbench/workload.h"

#include <math.h>
#include <strings.h>

#include "common/base/util.h"

#define YCSB .zipf = true, .key_bytes = RKV_KEY_NAME_BYTES, .value_bytes = 1000
#define PLAIN .key_bytes = RKV_KEY_NAME_BYTES, .value_bytes = 64

static const struct rkv_workload workloads[] = {
    {"get", "reads", {[RKV_STEP_READ] = 100}, PLAIN},
    {"put", "overwrites", {[RKV_STEP_UPDATE] = 100}, PLAIN},
    {"insert", "writes of new keys", {[RKV_STEP_INSERT] = 100}, PLAIN},
    {"a", "YCSB A: 50% reads, 50% updates", {[RKV_STEP_READ] = 50, [RKV_STEP_UPDATE] = 50}, YCSB},
    {"b", "YCSB B: 95% reads, 5% updates", {[RKV_STEP_READ] = 95, [RKV_STEP_UPDATE] = 5}, YCSB},
    {"c", "YCSB C: reads", {[RKV_STEP_READ] = 100}, YCSB},
    {"d",
     "YCSB D: 95% reads of recent keys, 5% inserts",
     {[RKV_STEP_READ_LATEST] = 95, [RKV_STEP_INSERT] = 5},
     YCSB},
    {"e",
     "YCSB E: 95% scans of 1 to 100 keys, 5% inserts; needs a server with a disk",
     {[RKV_STEP_SCAN] = 95, [RKV_STEP_INSERT] = 5},
     YCSB},
    {"f",
     "YCSB F: 50% reads, 50% read-modify-writes",
     {[RKV_STEP_READ] = 50, [RKV_STEP_MODIFY] = 50},
     YCSB},
    {"cache",
     "Twitter-like: 70% get, 20% set, and add, cas, incr, delete; TTLs, varied sizes",
     {[RKV_STEP_READ] = 70,
      [RKV_STEP_UPDATE] = 20,
      [RKV_STEP_PUT_IF_ABSENT] = 3,
      [RKV_STEP_MODIFY] = 2,
      [RKV_STEP_COUNT] = 3,
      [RKV_STEP_DELETE] = 2},
     .zipf = true,
     .varied_sizes = true,
     .key_bytes = 36,
     .value_bytes = 224,
     .ttl_ms = 60000},
};

const struct rkv_workload *rkv_workload_find(const char *name)
{
    for (size_t i = 0; i < RKV_COUNT(workloads); i++)
        if (strcasecmp(name, workloads[i].name) == 0)
            return &workloads[i];
    return NULL;
}

void rkv_workloads_print(FILE *out)
{
    for (size_t i = 0; i < RKV_COUNT(workloads); i++)
        (void)fprintf(out, "  %-6s %s\n", workloads[i].name, workloads[i].summary);
}

void rkv_workload_steps(const struct rkv_workload *workload, uint8_t steps[100])
{
    size_t at = 0;
    for (int kind = 0; kind < RKV_STEP_KINDS; kind++) {
        RKV_ASSERT(at + workload->percent[kind] <= 100);
        memset(steps + at, kind, workload->percent[kind]);
        at += workload->percent[kind];
    }
    RKV_ASSERT(at == 100);
}

void rkv_workload_sizes(const struct rkv_workload *workload, uint64_t median,
                        uint32_t sizes[RKV_SIZE_CLASSES])
{
    for (size_t i = 0; i < RKV_SIZE_CLASSES; i++) {
        /* Log-logistic. Around 224 B this spans 1 B to 67 KiB, as Twitter's clusters do. */
        double share = ((double)i + 0.5) / RKV_SIZE_CLASSES;
        double factor = workload->varied_sizes ? pow(share / (1 - share), 0.75) : 1;
        sizes[i] = (uint32_t)rkv_min((uint64_t)ceil((double)median * factor), RKV_VALUE_BYTES_MAX);
    }
}
