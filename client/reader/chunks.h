/* The chunks that hold a range of a long value. They may be read and checked in any order. If one
 * fails, the value has been replaced or moved: go on with rkv_lookup_retry(). */
#ifndef RKV_CLIENT_CHUNKS_H
#define RKV_CLIENT_CHUNKS_H

#include "client/reader/reader.h"
#include "common/base/util.h"

struct rkv_chunk_walk {
    struct rkv_record_view head; /* a found record, whose copy must stay in place */
    uint64_t offset, bytes;      /* the range, within the value */
    uint32_t next, end;
};

/* A whole chunk to read, and the part of it that is wanted. */
struct rkv_chunk_read {
    uint64_t location;
    uint64_t checksum;
    uint32_t bytes;
    uint32_t skip, keep;
    uint32_t position; /* of the kept bytes, within the range */
};

static inline struct rkv_chunk_walk rkv_chunk_walk(struct rkv_record_view head, uint64_t offset,
                                                   uint64_t bytes)
{
    uint32_t first = (uint32_t)(offset / RKV_CHUNK_BYTES);
    return (struct rkv_chunk_walk){head, offset, bytes, first,
                                   bytes ? rkv_chunk_count(offset + bytes) : first};
}

/* Describes chunk `next`, which is before `end`. False if it is out of bounds: ask the server. */
static inline bool rkv_chunk_peek(const struct rkv_chunk_walk *walk,
                                  const struct rkv_geometry *geometry, struct rkv_chunk_read *read)
{
    struct rkv_chunk chunk = rkv_record_chunk(&walk->head, walk->next);
    uint32_t bytes = rkv_chunk_bytes(walk->head.value_bytes, walk->next);
    uint64_t start = walk->next * RKV_CHUNK_BYTES;
    uint64_t from = rkv_max(start, walk->offset);
    uint64_t to = rkv_min(start + bytes, walk->offset + walk->bytes);
    *read = (struct rkv_chunk_read){
        .location = chunk.location,
        .checksum = chunk.checksum,
        .bytes = bytes,
        .skip = (uint32_t)(from - start),
        .keep = (uint32_t)(to - from),
        .position = (uint32_t)(from - walk->offset),
    };
    return rkv_geometry_holds(geometry, chunk.location, bytes);
}

static inline bool rkv_chunk_matches(const struct rkv_chunk_read *read, uint64_t computed)
{
    bool valid = true;
    valid &= computed == read->checksum; /* check: chunk checksum */
    return valid;
}

static inline bool rkv_chunk_valid(const struct rkv_chunk_read *read,
                                   const struct rkv_geometry *geometry, const void *copy)
{
    return rkv_chunk_matches(read, rkv_checksum(copy, read->bytes, geometry->seal_seed));
}

#endif
