/* One worker's counts of requests and their durations, by port and command. Only that worker
 * writes it; any thread may read. */
#ifndef RKV_SERVER_METER_H
#define RKV_SERVER_METER_H

#include "server/runtime/histogram.h"

#define RKV_METER_COMMANDS_MAX 128

/* Two readings of the clock would cost a pipelined request a good part of its time. So past this
 * many requests in a tick, a random one in RKV_METER_STRIDE is timed, and stands for the rest. */
#define RKV_METER_TIMED_PER_TICK 1024
#define RKV_METER_STRIDE 16

enum rkv_port {
    RKV_PORT_NATIVE,
    RKV_PORT_RESP,
    RKV_PORTS,
};

struct rkv_meter_row {
    const char *_Atomic name; /* NULL until its first request */
    _Atomic uint64_t requests;
    struct rkv_durations durations;
};

struct rkv_meter {
    unsigned timed; /* in this tick */
    uint64_t dice;
    _Atomic uint64_t hits, misses; /* of reads by request, on either port */
    struct rkv_meter_row rows[RKV_PORTS][RKV_METER_COMMANDS_MAX];
};

/* A request between its two calls. All zeros is one that is not timed. */
struct rkv_timing {
    struct rkv_meter_row *row;
    uint64_t started_ns;
    unsigned weight;
};

/* Counts a request. `name` is a lower-case constant, and always the same for that `command`. */
static inline struct rkv_timing rkv_meter_begin(struct rkv_meter *meter, enum rkv_port port,
                                                unsigned command, const char *name)
{
    RKV_ASSERT(command < RKV_METER_COMMANDS_MAX);
    struct rkv_meter_row *row = &meter->rows[port][command];
    atomic_store_explicit(&row->name, name, memory_order_relaxed);
    rkv_bump(&row->requests, 1);
    if (meter->timed < RKV_METER_TIMED_PER_TICK) {
        meter->timed++;
        return (struct rkv_timing){row, rkv_now_ns(), 1};
    }
    /* Not every sixteenth, which could keep step with a client's pattern of commands. */
    meter->dice = meter->dice * 6364136223846793005ULL + 1;
    if (meter->dice > UINT64_MAX / RKV_METER_STRIDE)
        return (struct rkv_timing){0};
    return (struct rkv_timing){row, rkv_now_ns(), RKV_METER_STRIDE};
}

/* On the same worker, once the reply is ready. A request that is abandoned may skip this. */
static inline void rkv_meter_end(struct rkv_timing *timing)
{
    if (timing->row)
        rkv_durations_add(&timing->row->durations, rkv_now_ns() - timing->started_ns,
                          timing->weight);
    timing->row = NULL;
}

/* Once for each key that a request has read, when the result is final. */
static inline void rkv_meter_count_read(struct rkv_meter *meter, bool hit)
{
    rkv_bump(hit ? &meter->hits : &meter->misses, 1);
}

static inline void rkv_meter_tick(struct rkv_meter *meter)
{
    meter->timed = 0;
}

#endif
