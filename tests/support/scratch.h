/* A temporary folder, and the numbers that a campaign passes to a test. */
#ifndef RKV_TESTS_SCRATCH_H
#define RKV_TESTS_SCRATCH_H

#include <stdint.h>

struct rkv_scratch {
    char path[64];
};

void rkv_scratch_open(struct rkv_scratch *scratch);

/* Removes it with all that it holds. */
void rkv_scratch_close(const struct rkv_scratch *scratch);

/* The environment variable's value, such as RKV_SEED's, or `otherwise`. */
uint64_t rkv_test_number(const char *name, uint64_t otherwise);

#endif
