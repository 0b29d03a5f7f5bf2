/* The server's clock, which expiry times are on: Unix time at the first call, and never stepping
 * while it serves. */
#ifndef RKV_SERVER_RUNTIME_CLOCK_H
#define RKV_SERVER_RUNTIME_CLOCK_H

#include <stdbool.h>
#include <stdint.h>

#include "server/runtime/image.h"

uint64_t rkv_server_ms(void);

/* For a member of a cluster that is no primary. */
void rkv_server_clock_step(int64_t ms);

/* How many steps went back by more than a clock drifts between two comparisons. */
uint64_t rkv_server_clock_setbacks(void);

/* The next server's clock goes on from this one's. Load it before anything reads the clock. */
void rkv_server_clock_carry(struct rkv_image *image);

/* Back to Unix time, before a process serves for a second time. */
void rkv_server_clock_reset(void);

/* 0 stands for never. */
static inline bool rkv_is_expired(uint64_t expiry_ms)
{
    return expiry_ms && expiry_ms <= rkv_server_ms();
}

#endif
