#include "server/runtime/clock.h"

#include "common/base/clock.h"
#include "common/base/util.h"

#define SETBACK_MS_MIN 20

static _Atomic uint64_t clock_offset_ns, setbacks;

static void set_clock(void)
{
    clock_offset_ns = rkv_clock_ns(CLOCK_REALTIME) - rkv_now_ns();
}

uint64_t rkv_server_ms(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    RKV_ASSERT(pthread_once(&once, set_clock) == 0);
    return (rkv_now_ns() + clock_offset_ns) / RKV_NS_PER_MS;
}

void rkv_server_clock_step(int64_t ms)
{
    (void)rkv_server_ms(); /* which sets it first */
    clock_offset_ns += (uint64_t)ms * RKV_NS_PER_MS;
    setbacks += ms <= -SETBACK_MS_MIN;
}

uint64_t rkv_server_clock_setbacks(void)
{
    return setbacks;
}

void rkv_server_clock_carry(struct rkv_image *image)
{
    uint64_t ms = rkv_server_ms(), offset_ns = clock_offset_ns;
    RKV_CARRY(image, "clock.ms", ms);
    RKV_CARRY(image, "clock.offset_ns", offset_ns);
    clock_offset_ns = offset_ns;
    /* In another time namespace, the same offset may give an earlier time. */
    uint64_t now_ms = rkv_server_ms();
    if (now_ms < ms)
        rkv_server_clock_step((int64_t)(ms - now_ms));
}

void rkv_server_clock_reset(void)
{
    set_clock();
}
