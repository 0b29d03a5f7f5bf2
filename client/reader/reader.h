/* What a reader knows about one boot of one server: its geometry, the part of the directory seen so
 * far, and tokens for some values. Nothing in this folder does I/O or reads a clock. */
#ifndef RKV_CLIENT_READER_H
#define RKV_CLIENT_READER_H

#include "client/reader/tokens.h"
#include "common/base/error.h"
#include "common/format/wire.h"

#define RKV_DIRECTORY_PAGE_ENTRIES 512

struct rkv_reader {
    struct rkv_geometry geometry;
    unsigned depth;            /* no segment that is known to exist is deeper */
    uint32_t *segments;        /* location / RKV_SEGMENT_BYTES by number, or 0 if not known */
    bool *page_seen;           /* whether a 0 in that page of `segments` is worth believing */
    struct rkv_tokens *tokens; /* NULL without a token cache */
    /* Whose keys it looks up, as the greeting says. They start as the default namespace's. */
    enum rkv_naming naming;
    uint32_t namespace_id;
};

/* RKV_PROTOCOL unless the numbers fit together. */
enum rkv_status rkv_geometry_check(const struct rkv_geometry *geometry, struct rkv_error *error);

/* `depth` is the greeting's hint. With `token_keys` 0, every lookup is cold. */
enum rkv_status rkv_reader_open(struct rkv_reader *reader, const struct rkv_geometry *geometry,
                                unsigned depth, uint32_t token_keys, struct rkv_error *error);

/* Accepts a zeroed reader, and leaves one. */
void rkv_reader_close(struct rkv_reader *reader);

/* Takes in a copy of the directory's bytes at `location`. */
void rkv_reader_learn(struct rkv_reader *reader, uint64_t location, const void *copy,
                      uint32_t bytes);

/* The home bucket of `hash` may no longer be at `location`: has the directory read again. */
void rkv_reader_forget(struct rkv_reader *reader, uint64_t location, uint64_t hash);

/* The valid bucket at `location` had this scope, which does not cover `hash`. */
void rkv_reader_saw_other(struct rkv_reader *reader, uint64_t location, uint32_t scope,
                          uint64_t hash);

/* Sets *hash for a key in a named namespace. False if only the server can say what is wrong with
 * the key, or with the name. */
bool rkv_reader_hash_named(const struct rkv_reader *reader, struct rkv_bytes key, uint64_t *hash);

/* Whether the bytes, at least one, lie in the arena and in a single slice. */
static inline bool rkv_geometry_holds(const struct rkv_geometry *geometry, uint64_t location,
                                      uint32_t bytes)
{
    return bytes > 0 && location < geometry->arena_bytes &&
           bytes <= geometry->arena_bytes - location &&
           location >> geometry->slice_shift == (location + bytes - 1) >> geometry->slice_shift;
}

/* The location of the deepest known segment for `hash`. If 0, read directory page *page first. */
static inline uint64_t rkv_reader_segment(const struct rkv_reader *reader, uint64_t hash,
                                          uint32_t *page)
{
    for (unsigned depth = reader->depth;; depth--) {
        uint32_t number = (uint32_t)rkv_low_bits(hash, depth);
        if (reader->segments[number])
            return reader->segments[number] * RKV_SEGMENT_BYTES;
        *page = number / RKV_DIRECTORY_PAGE_ENTRIES;
        if (!reader->page_seen[*page] || depth == reader->geometry.depth_min)
            return 0;
    }
}

#endif
