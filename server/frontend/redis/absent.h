/* The commands of Redis that rdmakv leaves out on purpose. */
#ifndef RKV_SERVER_RESP_ABSENT_H
#define RKV_SERVER_RESP_ABSENT_H

#include <stdbool.h>

#include "common/base/error.h"

/* If it is one of them, writes the reply that says why and returns true. */
bool rkv_describe_absent(struct rkv_bytes name, struct rkv_error *error);

#endif
