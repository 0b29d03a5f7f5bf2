/* RLIMIT_MEMLOCK, which every registration counts against. */
#ifndef RKV_COMMON_VERBS_MEMLOCK_H
#define RKV_COMMON_VERBS_MEMLOCK_H

#include <stdbool.h>

#include "common/base/error.h"

bool rkv_memlock_limited(void);

/* What this process has registered so far; 0 if the kernel does not say. */
uint64_t rkv_memlock_used(void);

/* RKV_NO_RESOURCES if the limit is under `need_bytes`, with the limit, the need and the fix. Call
 * it only to explain a failure: CAP_IPC_LOCK lifts the limit. */
enum rkv_status rkv_memlock_check(uint64_t need_bytes, struct rkv_error *error);

#endif
