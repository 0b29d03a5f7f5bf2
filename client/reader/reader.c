#include "client/reader/reader.h"

#include <inttypes.h>
#include <stdlib.h>

#include "common/base/util.h"

#define SLICE_SHIFT_MIN 12
#define SLICE_SHIFT_MAX 41

enum rkv_status rkv_geometry_check(const struct rkv_geometry *geometry, struct rkv_error *error)
{
    uint64_t bytes = geometry->arena_bytes;
    if (bytes == 0 || bytes > RKV_ARENA_BYTES_MAX || geometry->slice_shift < SLICE_SHIFT_MIN ||
        geometry->slice_shift > SLICE_SHIFT_MAX || geometry->slice_count > RKV_SLICES_MAX ||
        geometry->slice_count != ((bytes - 1) >> geometry->slice_shift) + 1)
        return rkv_fail(error, RKV_PROTOCOL,
                        "an arena of %" PRIu64 " bytes cannot be %u slices of 2^%u", bytes,
                        geometry->slice_count, geometry->slice_shift);
    if (geometry->depth_min > geometry->depth_max || geometry->depth_max > RKV_DEPTH_MAX ||
        geometry->directory % 8 != 0 || geometry->directory > bytes ||
        (uint64_t)8 << geometry->depth_max > bytes - geometry->directory)
        return rkv_fail(error, RKV_PROTOCOL,
                        "a directory of depth %u to %u at %" PRIu64 " does not fit the arena",
                        geometry->depth_min, geometry->depth_max, geometry->directory);
    return RKV_OK;
}

enum rkv_status rkv_reader_open(struct rkv_reader *reader, const struct rkv_geometry *geometry,
                                unsigned depth, uint32_t token_keys, struct rkv_error *error)
{
    enum rkv_status status = rkv_geometry_check(geometry, error);
    if (status != RKV_OK)
        return status;
    size_t entries = (size_t)1 << geometry->depth_max;
    struct rkv_reader built = {
        .geometry = *geometry,
        .depth = (unsigned)rkv_min(rkv_max(depth, geometry->depth_min), geometry->depth_max),
        .segments = calloc(entries, sizeof(uint32_t)),
        .page_seen = calloc(entries / RKV_DIRECTORY_PAGE_ENTRIES + 1, sizeof(bool)),
        .tokens = token_keys ? rkv_tokens_open(token_keys) : NULL,
    };
    if (!built.segments || !built.page_seen || (token_keys && !built.tokens)) {
        rkv_reader_close(&built);
        return rkv_fail(error, RKV_NO_RESOURCES, "no memory for the directory and %u tokens",
                        token_keys);
    }
    *reader = built;
    return RKV_OK;
}

void rkv_reader_close(struct rkv_reader *reader)
{
    free(reader->segments);
    free(reader->page_seen);
    rkv_tokens_close(reader->tokens);
    *reader = (struct rkv_reader){0};
}

bool rkv_reader_hash_named(const struct rkv_reader *reader, struct rkv_bytes key, uint64_t *hash)
{
    struct rkv_stored_key stored;
    *hash = 0;
    if (reader->naming != RKV_NAMING_FOUND || key.size > RKV_NAMESPACE_KEY_BYTES_MAX)
        return false;
    *hash = rkv_key_hash(&reader->geometry, rkv_key_store(reader->namespace_id, key, &stored));
    return true;
}

void rkv_reader_learn(struct rkv_reader *reader, uint64_t location, const void *copy,
                      uint32_t bytes)
{
    uint32_t first = (uint32_t)((location - reader->geometry.directory) / 8);
    for (uint32_t i = 0; i < bytes / 8; i++) {
        uint64_t entry;
        memcpy(&entry, (const uint8_t *)copy + (size_t)i * 8, 8);
        uint64_t segment = rkv_directory_segment(entry);
        if (segment + RKV_SEGMENT_BYTES > reader->geometry.arena_bytes)
            segment = 0;
        reader->segments[first + i] = (uint32_t)(segment / RKV_SEGMENT_BYTES);
        while (segment && (first + i) >> reader->depth)
            reader->depth++;
    }
    reader->page_seen[first / RKV_DIRECTORY_PAGE_ENTRIES] = true;
}

void rkv_reader_forget(struct rkv_reader *reader, uint64_t location, uint64_t hash)
{
    for (unsigned depth = reader->geometry.depth_min; depth <= reader->depth; depth++) {
        uint64_t number = rkv_low_bits(hash, depth);
        if (reader->segments[number] == location / RKV_SEGMENT_BYTES) {
            reader->segments[number] = 0;
            reader->page_seen[number / RKV_DIRECTORY_PAGE_ENTRIES] = false;
        }
    }
}

/* Of the deepest known segment for `hash`. */
static uint32_t known_number(const struct rkv_reader *reader, uint64_t hash)
{
    unsigned depth = reader->depth;
    while (depth > 0 && !reader->segments[rkv_low_bits(hash, depth)])
        depth--;
    return (uint32_t)rkv_low_bits(hash, depth);
}

void rkv_reader_saw_other(struct rkv_reader *reader, uint64_t location, uint32_t scope,
                          uint64_t hash)
{
    uint32_t number = rkv_scope_segment(scope);
    if (rkv_scope_depth(scope) == 0 || number != known_number(reader, hash)) {
        rkv_reader_forget(reader, location, hash);
        return;
    }
    /* The hash left this segment in the split on the lowest bit where the two differ. */
    unsigned depth = (unsigned)__builtin_ctzll((hash ^ number) | 1ULL << 63) + 1;
    if (depth > reader->geometry.depth_max)
        return;
    if (depth > reader->depth)
        reader->depth = depth;
    reader->page_seen[rkv_low_bits(hash, depth) / RKV_DIRECTORY_PAGE_ENTRIES] = false;
}
