/* A trace of LLM requests: JSON Lines, each with its blocks in order as "hash_ids". */
#ifndef RKV_KVBENCH_TRACE_H
#define RKV_KVBENCH_TRACE_H

#include "common/base/error.h"

struct rkv_trace {
    uint64_t *accesses; /* block numbers below `blocks`; the caller's to free(), on failure too */
    size_t count, blocks;
};

enum rkv_status rkv_trace_read(const char *path, struct rkv_trace *trace, struct rkv_error *error);

/* The hits of exact LRU with room for `capacity` blocks. */
enum rkv_status rkv_trace_lru_hits(const struct rkv_trace *trace, uint64_t capacity, uint64_t *hits,
                                   struct rkv_error *error);

#endif
