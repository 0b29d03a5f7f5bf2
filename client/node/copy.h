/* The copy out of a mapped arena. It races with the server by design: only what is checked
 * afterwards is used, and only from the copy. */
#ifndef RKV_CLIENT_COPY_H
#define RKV_CLIENT_COPY_H

#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>

#define RKV_RACY __attribute__((no_sanitize("thread")))
#define RKV_COPY_LONG_BYTES 512

typedef uint8_t rkv_block16 __attribute__((vector_size(16), aligned(1), may_alias));

/* It also fills an RDMA link's messages, which lie at every offset from their source. */
void rkv_copy_long(void *to, const void *from, size_t bytes);

/* Later loads, of the next block or the life word, are ordered after the copy's. */
RKV_RACY static inline void rkv_copy_mapped(void *to, const void *from, size_t bytes)
{
    if (bytes < 16 || bytes >= RKV_COPY_LONG_BYTES) {
        rkv_copy_long(to, from, bytes);
    } else {
        /* Volatile, or the compiler could call memcpy, or check the source in place of the copy. */
        const uint8_t *source = from;
        uint8_t *target = to;
        for (size_t at = 0; at < bytes - 16; at += 16)
            *(rkv_block16 *)(target + at) = *(const volatile rkv_block16 *)(source + at);
        *(rkv_block16 *)(target + bytes - 16) =
            *(const volatile rkv_block16 *)(source + bytes - 16);
    }
    atomic_thread_fence(memory_order_acquire);
}

#endif
