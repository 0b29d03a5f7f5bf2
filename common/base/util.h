/* Small helpers with no better home. */
#ifndef RKV_COMMON_UTIL_H
#define RKV_COMMON_UTIL_H

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#include "common/base/error.h"

#define RKV_KIB ((uint64_t)1 << 10)
#define RKV_MIB ((uint64_t)1 << 20)
#define RKV_GIB ((uint64_t)1 << 30)

#define RKV_COUNT(array) (sizeof(array) / sizeof *(array))

static inline uint64_t rkv_min(uint64_t a, uint64_t b)
{
    return a < b ? a : b;
}

static inline uint64_t rkv_max(uint64_t a, uint64_t b)
{
    return a > b ? a : b;
}

static inline uint64_t rkv_round_up(uint64_t number, uint64_t unit)
{
    return (number + unit - 1) / unit * unit;
}

/* memcpy, but an empty source may be NULL. */
static inline void rkv_copy(void *to, struct rkv_bytes from)
{
    if (from.size)
        memcpy(to, from.data, from.size);
}

/* For hot paths. Told a length of a few hundred bytes, GCC uses `rep stos`, which takes several
 * times as long as the C library. */
static inline void rkv_zero(void *memory, size_t bytes)
{
#ifndef __clang__
    __asm__("" : "+r"(bytes));
#endif
    memset(memory, 0, bytes);
}

/* Bytewise order, with a prefix before what extends it. */
static inline int rkv_bytes_compare(struct rkv_bytes a, struct rkv_bytes b)
{
    size_t shared = rkv_min(a.size, b.size);
    int order = shared ? memcmp(a.data, b.data, shared) : 0;
    return order ? order : (a.size > b.size) - (a.size < b.size);
}

static inline bool rkv_bytes_equal(struct rkv_bytes a, struct rkv_bytes b)
{
    return a.size == b.size && rkv_bytes_compare(a, b) == 0;
}

/* The wait after one more failure: twice the last, which is 0 at first, within these bounds. */
static inline uint64_t rkv_next_backoff(uint64_t last, uint64_t least, uint64_t most)
{
    return rkv_min(rkv_max(2 * last, least), most);
}

/* With one writer, this needs no locked instruction. */
static inline void rkv_bump(_Atomic uint64_t *count, uint64_t amount)
{
    uint64_t before = atomic_load_explicit(count, memory_order_relaxed);
    atomic_store_explicit(count, before + amount, memory_order_relaxed);
}

/* ThreadSanitizer has no fences. What relies on one is hidden from it. */
static inline void rkv_fence(memory_order order)
{
#ifdef __SANITIZE_THREAD__
    atomic_signal_fence(order);
#else
    atomic_thread_fence(order);
#endif
}

static inline void rkv_lock(pthread_mutex_t *mutex)
{
    RKV_ASSERT(pthread_mutex_lock(mutex) == 0);
}

static inline void rkv_unlock(pthread_mutex_t *mutex)
{
    RKV_ASSERT(pthread_mutex_unlock(mutex) == 0);
}

#endif
