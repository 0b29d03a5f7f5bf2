/* A trace of LLM requests: JSON Lines, each with its blocks in order as "hash_ids". */
#ifndef RKV_KVBENCH_TRACE_H
#define RKV_KVBENCH_TRACE_H

#include <stdbool.h>

#include "common/base/error.h"

struct rkv_trace {
    uint64_t *accesses; /* block numbers below `blocks` */
    bool *starts;       /* for each, whether it is the first of its request */
    size_t count, blocks;
};

/* A leading hit has no miss before it in its request. Only those are of use to a model. */
struct rkv_trace_hits {
    uint64_t all, leading;
    bool missed; /* in the present request */
};

static inline void rkv_trace_count(struct rkv_trace_hits *hits, bool starts, bool hit)
{
    hits->missed = !hit || (hits->missed && !starts);
    hits->all += hit;
    hits->leading += !hits->missed;
}

/* The caller frees both arrays, on failure too. */
enum rkv_status rkv_trace_read(const char *path, struct rkv_trace *trace, struct rkv_error *error);

/* The hits of exact LRU with room for `capacity` blocks. */
enum rkv_status rkv_trace_lru_hits(const struct rkv_trace *trace, uint64_t capacity,
                                   struct rkv_trace_hits *hits, struct rkv_error *error);

#endif
