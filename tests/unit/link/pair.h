/* Two connected links of the kind under test, numbered 0 and 1. */
#ifndef RKV_TESTS_LINK_PAIR_H
#define RKV_TESTS_LINK_PAIR_H

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "common/link/link.h"

void rkv_pair_open(struct rkv_link *links[2]);

/* Does for one end what its owner does on a wake-up. */
void rkv_pair_wake(int end);

/* Accepts an end that is closed. */
void rkv_pair_close(int end);

#endif
