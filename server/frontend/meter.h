/* One worker's counts of requests and their durations, by port and command. Only that worker
 * writes it, but for its two settings; any thread may read. */
#ifndef RKV_SERVER_METER_H
#define RKV_SERVER_METER_H

#include <limits.h>

#include "server/runtime/histogram.h"
#include "server/runtime/worker.h"

#define RKV_METER_COMMANDS_MAX 160

/* Two readings of the clock would cost a pipelined request a good part of its time. So past this
 * many of one command in a tick, a random one in RKV_METER_STRIDE is timed, and stands for the
 * rest. Those still show as slow if they have waited, by the times of the worker's turns. */
#define RKV_METER_TIMED_PER_TICK 1024
#define RKV_METER_STRIDE 16

/* A request may take less than this without waiting, so a lower threshold times them all. */
#define RKV_METER_WAITS_NS (10 * RKV_NS_PER_MS)

enum rkv_port {
    RKV_PORT_NATIVE,
    RKV_PORT_RESP,
    RKV_PORTS,
};

struct rkv_meter_row {
    const char *_Atomic name; /* NULL until its first request */
    _Atomic uint64_t requests;
    unsigned timed;            /* in this tick */
    _Atomic uint64_t rejected; /* of the requests: refused before they ran */
    _Atomic uint64_t failed;   /* likewise: answered with an error after that */
    struct rkv_durations durations;
};

struct rkv_meter {
    _Atomic uint64_t slow_ns; /* the threshold of the slow log */
    _Atomic unsigned timed_max;
    uint64_t dice;
    _Atomic uint64_t hits, misses; /* of reads by request, on either port */
    struct rkv_meter_row rows[RKV_PORTS][RKV_METER_COMMANDS_MAX];
};

/* A request between its two calls. With no row, there is none. */
struct rkv_timing {
    struct rkv_meter_row *row;
    uint64_t started_ns; /* 0 if it is not timed, and has not waited */
    unsigned weight;     /* how many requests it stands for in the histogram */
    bool is_exact;       /* or else started_ns is when a turn began */
};

/* From any thread. */
static inline void rkv_meter_set_threshold(struct rkv_meter *meter, uint64_t slow_ns)
{
    meter->slow_ns = slow_ns;
    meter->timed_max = slow_ns < RKV_METER_WAITS_NS ? UINT_MAX : RKV_METER_TIMED_PER_TICK;
}

/* Counts a request. `name` is a lower-case constant, and always the same for that `command`. */
static inline struct rkv_timing rkv_meter_begin(struct rkv_meter *meter, enum rkv_port port,
                                                unsigned command, const char *name)
{
    RKV_ASSERT(command < RKV_METER_COMMANDS_MAX);
    struct rkv_meter_row *row = &meter->rows[port][command];
    rkv_bump(&row->requests, 1);
    if (row->timed < atomic_load_explicit(&meter->timed_max, memory_order_relaxed)) {
        atomic_store_explicit(&row->name, name, memory_order_relaxed);
        row->timed++;
        return (struct rkv_timing){row, rkv_now_ns(), 1, true};
    }
    /* Not every sixteenth, which could keep step with a client's pattern of commands. */
    meter->dice = meter->dice * 6364136223846793005ULL + 1;
    if (meter->dice > UINT64_MAX / RKV_METER_STRIDE)
        return (struct rkv_timing){.row = row};
    return (struct rkv_timing){row, rkv_now_ns(), RKV_METER_STRIDE, true};
}

/* For a request that will not end in the turn in which it began. */
static inline void rkv_meter_note_wait(struct rkv_timing *timing, const struct rkv_worker *worker)
{
    if (!timing->started_ns)
        timing->started_ns = rkv_worker_turn_ns(worker);
}

/* For one that has so much to do that it may be slow without waiting. */
static inline void rkv_meter_note_bulk(struct rkv_timing *timing)
{
    if (!timing->is_exact)
        timing->started_ns = rkv_now_ns();
    timing->is_exact = true;
}

/* On the same worker, once the reply is ready; a request that is abandoned may skip it. Returns how
 * long a slow request took, and 0 for any other. */
static inline uint64_t rkv_meter_end(const struct rkv_meter *meter, struct rkv_timing *timing,
                                     const struct rkv_worker *worker)
{
    uint64_t started_ns = timing->started_ns;
    if (!started_ns)
        return 0;
    timing->started_ns = 0;
    uint64_t ns = (timing->is_exact ? rkv_now_ns() : rkv_worker_turn_ns(worker)) - started_ns;
    if (timing->weight)
        rkv_durations_add(&timing->row->durations, ns, timing->weight);
    return ns < atomic_load_explicit(&meter->slow_ns, memory_order_relaxed) ? 0 : rkv_max(ns, 1);
}

/* Once for each key that a request has read, when the result is final. */
static inline void rkv_meter_count_read(struct rkv_meter *meter, bool hit)
{
    rkv_bump(hit ? &meter->hits : &meter->misses, 1);
}

static inline void rkv_meter_tick(struct rkv_meter *meter)
{
    for (unsigned port = 0; port < RKV_PORTS; port++)
        for (unsigned command = 0; command < RKV_METER_COMMANDS_MAX; command++)
            meter->rows[port][command].timed = 0;
}

#endif
