/* The server's clock, which expiry times are on: Unix time at the first call, and never stepping
 * while it serves. */
#ifndef RKV_SERVER_RUNTIME_CLOCK_H
#define RKV_SERVER_RUNTIME_CLOCK_H

#include <stdbool.h>
#include <stdint.h>

uint64_t rkv_server_ms(void);

/* For a member of a cluster that is no primary. */
void rkv_server_clock_step(int64_t ms);

/* 0 stands for never. */
static inline bool rkv_is_expired(uint64_t expiry_ms)
{
    return expiry_ms && expiry_ms <= rkv_server_ms();
}

#endif
