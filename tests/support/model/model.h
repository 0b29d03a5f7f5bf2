/* A model of RDMA adapters and their cables, with a virtual clock. Linking it replaces libibverbs
 * and librdmacm, so the real client and server run on it, in one process.
 *
 * Each thread has a clock, which advances by the CPU time that the thread really spends outside the
 * model, and jumps ahead when the thread only waits. Moving the bytes costs no thread anything.
 * Nothing here has been checked against an adapter, so its figures are a model's. */
#ifndef RKV_TESTS_MODEL_H
#define RKV_TESTS_MODEL_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define MODEL_RAILS 2

/* Rail n has the address MODEL_ADDRESSES[n], at both of its ends. */
extern const char *const MODEL_ADDRESSES[MODEL_RAILS];

struct model_link {
    double bytes_per_ns; /* of payload, in each direction */
    double round_trip_ns;
    double messages_per_ns;
    unsigned read_depth;
};

/* Call it first. It runs the program again, in a network namespace that has those addresses. */
void model_enter(char **argv, struct model_link link);

/* Starts a kvserver in this process, with these flags, on the first `rails` addresses. The same
 * thread must stop it. */
void model_serve(unsigned rails, const char *flags);
void model_stop_serving(void);

/* The calling thread's clock. Threads that are timed together call model_begin() before any of them
 * starts, and model_end() when each is done, so that the others no longer wait for it. */
double model_begin(void);
double model_end(void);

struct model_counts {
    uint64_t bytes[MODEL_RAILS];
    uint64_t direct_bytes;   /* moved between the watched memory and memory that peers may READ */
    uint64_t registrations;  /* of the watched memory */
    uint64_t ece_agreements; /* queue pairs that went to work with their peer's options */
};

void model_watch(const void *memory, size_t bytes);
struct model_counts model_counts(void);

enum model_fault {
    MODEL_WORKS,
    MODEL_FAILS,  /* work fails at once, as if its retries had run out */
    MODEL_SILENT, /* work never completes */
};

/* From when the rail has carried `after_bytes` more. */
void model_set_fault(unsigned rail, enum model_fault fault, uint64_t after_bytes);

#endif
