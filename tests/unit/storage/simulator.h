/* A disk that can lose power. The linker puts it under the system calls of the real library, of
 * LMDB and of io_uring_submit(), so nothing in the product knows of it.
 *
 * Calls go on to real files, which play the page cache. A trace notes each change, and the step at
 * which a sync, or a write with O_DSYNC, made it durable; O_DIRECT alone makes nothing durable.
 * From a trace, the disk can be rebuilt as a crash at any step would have left it. */
#ifndef RKV_TESTS_DISK_SIMULATOR_H
#define RKV_TESTS_DISK_SIMULATOR_H

#include <stdbool.h>
#include <stdint.h>

struct rkv_sim_trace;

enum rkv_crash {
    /* Of what is not durable, writes are dropped, kept or torn, and names are dropped or kept,
     * each on its own. Outside LMDB's files, a torn 4 KiB sector may be left as noise. */
    RKV_POWER_CUT,
    /* All that is not durable is dropped. */
    RKV_POWER_CUT_KEEPING_NOTHING,
    /* All is there, but what was not durable still is not. */
    RKV_KILL,
};

/* Begins tracing all under `root`, which it empties. Other files are left alone. */
void rkv_sim_start(const char *root);

/* The same, with `root` as a crash at `step` left it. `from` must outlive the new trace. */
void rkv_sim_resume(const char *root, const struct rkv_sim_trace *from, uint64_t step,
                    enum rkv_crash crash, uint64_t seed);

/* Also clears all faults. */
struct rkv_sim_trace *rkv_sim_stop(void);
void rkv_trace_free(struct rkv_sim_trace *trace);

/* A crash at this step or later comes after all that has happened so far. */
uint64_t rkv_sim_step(void);

enum rkv_sim_call {
    RKV_SIM_WRITE,
    RKV_SIM_SYNC,
};

/* Until it is called with 0, fails that call on files whose path holds `part`. For the log's
 * io_uring the kernel is made to fail the write, so the code is its own. */
void rkv_sim_fail(enum rkv_sim_call call, const char *part, int code);

/* Files can grow by this much more. Removing and truncating give room back. */
void rkv_sim_set_room(uint64_t bytes);

/* While held, a write to that kind of file does not end. NULL lets go. */
void rkv_sim_hold(const char *part);
bool rkv_sim_is_holding(void);

enum rkv_sim_ring {
    RKV_RING_WORKS,
    RKV_RING_STOPS_SHORT,
    RKV_RING_REFUSES_ENTRIES,
    RKV_RING_IS_DENIED,
};

void rkv_sim_set_ring(enum rkv_sim_ring ring);
uint64_t rkv_sim_ring_writes(void);

/* These two work without a trace. With time stopped, no checkpoint starts for age or quiet. */
void rkv_sim_stop_time(bool stopped);
void rkv_sim_shift_calendar(int64_t seconds);

#endif
