/* The engine's part in --disk-budget. The disk holds writers to it, and disk_evict.c makes the room
 * that they wait for. */
#ifndef RKV_SERVER_BUDGET_H
#define RKV_SERVER_BUDGET_H

#include "server/engine/parts.h"

struct rkv_budget {
    _Atomic uint64_t bytes;          /* 0 for none */
    _Atomic uint64_t evicting_bytes; /* the same if it is kept by eviction, and otherwise 0 */
    atomic_bool awaited;             /* a writer has woken the janitor since its last look */
    _Atomic uint64_t evictions;
    /* The janitor's place in the disk's keys. */
    size_t cursor_bytes;
    uint8_t cursor[RKV_KEY_BYTES_MAX];
};

/* What quotas and the cap on pins are shares of, under these options. */
uint64_t rkv_budget_room_bytes(const struct rkv_engine_options *options);

/* The disk has told a writer to wait, perhaps for an eviction. */
void rkv_budget_note_busy(struct rkv_engine *engine);

/* Spares a long value its upload if the budget has no room for it, and for those that are still
 * arriving. */
enum rkv_status rkv_budget_admit_upload(struct rkv_engine *engine, struct rkv_bytes key,
                                        uint64_t bytes, struct rkv_error *error);

#endif
