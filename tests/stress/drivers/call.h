/* One call on the library, in the terms of the histories that checker/ reads.
 *
 * A number stands for each value. Under a key that begins with 'c', a counter, it is the decimal
 * text. Under any other, its low 24 bits are the value's length, and the value is the number and
 * then bytes that follow from it and the key; so a reader can tell a torn or misplaced value. */
#ifndef RKV_TESTS_CALL_H
#define RKV_TESTS_CALL_H

#include <stdio.h>

#include "common/base/util.h"

#define CALL_LENGTH_BITS 24
#define CALL_VALUE_BYTES_MIN 8

struct call {
    const char *op;        /* get, put, delete, add, expire or flush */
    const char *condition; /* always, absent, present or version */
    char key[48];
    int64_t value;
    uint64_t version, ttl_ms;

    const char *status;
    int64_t got;
    uint64_t got_version, got_ttl_ms;
};

/* Sets the second group of fields. An error that the test does not provoke ends the process. */
void call_make(struct rkv_client *client, struct call *call);

/* Prints them as members of a JSON object. */
void call_print_outcome(FILE *out, const struct call *call);

/* Ends the process if it cannot. */
struct rkv_client *call_connect(const char *url, uint32_t timeout_ms);

#endif
