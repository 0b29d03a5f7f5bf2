#include <stdatomic.h>

#include "server/cache/arena.h"

void rkv_arena_write(struct rkv_arena *arena, uint64_t location, const void *bytes, size_t count)
{
    memcpy(arena->base + location, bytes, count);
#if defined(__x86_64__)
    /* Stores are seen in order, by devices too; memcpy fences any that are not. */
    atomic_signal_fence(memory_order_seq_cst);
#elif defined(__aarch64__)
    /* The outer shareable domain includes devices, which a C11 fence does not. */
    __asm__ volatile("dmb oshst" ::: "memory");
#else
    atomic_thread_fence(memory_order_seq_cst);
#endif
}
