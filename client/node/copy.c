/* Not memcpy: on some CPUs glibc's runs at a quarter of its speed when the target lies just past
 * the source modulo 4,096, and ThreadSanitizer would watch it. */
#include "client/node/copy.h"

#define PREFETCH_BYTES 1024

RKV_RACY void rkv_copy_long(void *to, const void *from, size_t bytes)
{
    const uint8_t *source = from;
    uint8_t *target = to;
    size_t at = 0;
    for (; at + 64 <= bytes; at += 64) {
        const volatile rkv_block16 *in = (const volatile rkv_block16 *)(source + at);
        rkv_block16 *out = (rkv_block16 *)(target + at);
        rkv_block16 a = in[0];
        rkv_block16 b = in[1];
        rkv_block16 c = in[2];
        rkv_block16 d = in[3];
        if (at + PREFETCH_BYTES < bytes) {
            __builtin_prefetch(source + at + PREFETCH_BYTES);
            __builtin_prefetch(target + at + PREFETCH_BYTES, 1);
        }
        out[0] = a;
        out[1] = b;
        out[2] = c;
        out[3] = d;
    }
    for (; at < bytes; at++)
        target[at] = ((const volatile uint8_t *)source)[at];
}
