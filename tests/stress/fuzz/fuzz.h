#ifndef RKV_TESTS_FUZZ_H
#define RKV_TESTS_FUZZ_H

#include <stddef.h>
#include <stdint.h>

/* libFuzzer calls this with each input. */
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

#endif
