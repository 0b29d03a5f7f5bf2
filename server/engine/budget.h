/* Holding writers to --disk-budget. disk_evict.c makes the room that they wait for. */
#ifndef RKV_SERVER_BUDGET_H
#define RKV_SERVER_BUDGET_H

#include "server/engine/parts.h"

struct rkv_budget {
    _Atomic uint64_t wanted_bytes; /* the most that a writer over the budget has asked for */
    _Atomic uint64_t checkpointed; /* the log's end, before the budget's latest checkpoint */
    _Atomic uint64_t evictions;
    /* The janitor's place in the disk's keys. */
    size_t cursor_bytes;
    uint8_t cursor[RKV_KEY_BYTES_MAX];
};

/* Whether the budget lets `bytes` more be written. */
enum rkv_status rkv_budget_admit(struct rkv_engine *engine, uint64_t bytes,
                                 struct rkv_error *error);

/* The same for a long value, which counts those that are still arriving. */
enum rkv_status rkv_budget_admit_upload(struct rkv_engine *engine, uint64_t bytes,
                                        struct rkv_error *error);

#endif
