/* The one-sided lookup of a key, as a state machine that asks for byte ranges and judges copies.
 *
 *     enum rkv_lookup_step step = rkv_lookup_start(&lookup, reader, key);
 *     while (step == RKV_LOOKUP_READ) {
 *         ...copy lookup.bytes from lookup.location, in any order, but only from now on...
 *         step = rkv_lookup_advance(&lookup, reader, copy);
 *     }
 *
 * Many lookups may share a reader. It is all inline, for the sake of mapped reads. A test
 * deletes the lines that end in a "check:" comment, and expects wrong results. */
#ifndef RKV_CLIENT_LOOKUP_H
#define RKV_CLIENT_LOOKUP_H

#include <stddef.h>

#include "client/reader/reader.h"
#include "common/base/util.h"

#define RKV_LOOKUP_RETRIES_MAX 4
/* Each split between the reader's directory and the key can cost a bucket and a page. */
#define RKV_LOOKUP_DETOURS_MAX (2 * RKV_DEPTH_MAX + 2)

enum rkv_lookup_step {
    RKV_LOOKUP_READ,  /* wants `bytes`, at most RKV_RECORD_BYTES_MAX, from `location`; in bounds */
    RKV_LOOKUP_FOUND, /* the last copy is the key's record; its expiry is the caller's to judge */
    RKV_LOOKUP_MISS,
    RKV_LOOKUP_ASK, /* only the server can tell */
};

enum rkv_lookup_state {
    RKV_LOOKUP_AWAITS_TOKEN_RECORD, /* still so after RKV_LOOKUP_FOUND, if the lookup was warm */
    RKV_LOOKUP_AWAITS_DIRECTORY,
    RKV_LOOKUP_AWAITS_HOME,
    RKV_LOOKUP_AWAITS_OVERFLOW,
    RKV_LOOKUP_AWAITS_RECORD,
};

struct rkv_lookup {
    uint64_t location;
    uint32_t bytes;
    enum rkv_lookup_state state;
    struct rkv_bytes key;
    uint64_t hash;
    struct rkv_entry entry; /* what names the record or overflow bucket being read */
    uint8_t retries;        /* times begun again because a copy failed its checks */
    uint8_t detours;
    uint8_t chain_buckets;
    uint8_t candidate_count;
    bool on_disk;
    struct rkv_entry overflow; /* place 0 at the chain's end */
    struct rkv_entry candidates[RKV_BUCKET_ENTRIES];
};

static inline uint64_t rkv_stored_seal(const void *copy)
{
    uint64_t seal;
    memcpy(&seal, copy, sizeof seal);
    return seal;
}

/* A range out of bounds came from a valid bucket, so trying again would not help. */
static inline enum rkv_lookup_step rkv_lookup_want(struct rkv_lookup *lookup,
                                                   const struct rkv_reader *reader,
                                                   enum rkv_lookup_state state, uint64_t location,
                                                   uint32_t bytes)
{
    lookup->state = state;
    lookup->location = location;
    lookup->bytes = bytes;
    return rkv_geometry_holds(&reader->geometry, location, bytes) ? RKV_LOOKUP_READ
                                                                  : RKV_LOOKUP_ASK;
}

static inline enum rkv_lookup_step rkv_lookup_want_record(struct rkv_lookup *lookup,
                                                          const struct rkv_reader *reader,
                                                          enum rkv_lookup_state state)
{
    uint32_t bytes = rkv_place_bytes(lookup->entry.place);
    if (bytes <= sizeof(struct rkv_record) || bytes > RKV_RECORD_BYTES_MAX)
        return RKV_LOOKUP_ASK;
    return rkv_lookup_want(lookup, reader, state, rkv_place_location(lookup->entry.place), bytes);
}

static inline enum rkv_lookup_step rkv_lookup_from_index(struct rkv_lookup *lookup,
                                                         const struct rkv_reader *reader)
{
    uint32_t page = 0;
    uint64_t segment = rkv_reader_segment(reader, lookup->hash, &page);
    if (segment)
        return rkv_lookup_want(lookup, reader, RKV_LOOKUP_AWAITS_HOME,
                               rkv_hash_bucket(segment, lookup->hash), RKV_BUCKET_BYTES);
    uint64_t entries = rkv_min(RKV_DIRECTORY_PAGE_ENTRIES, 1ULL << reader->geometry.depth_max);
    return rkv_lookup_want(lookup, reader, RKV_LOOKUP_AWAITS_DIRECTORY,
                           reader->geometry.directory + page * entries * 8, (uint32_t)entries * 8);
}

/* Begins again from the index. Also for the caller, when a found value's chunk fails its check. */
static inline enum rkv_lookup_step rkv_lookup_retry(struct rkv_lookup *lookup,
                                                    const struct rkv_reader *reader)
{
    if (lookup->retries == RKV_LOOKUP_RETRIES_MAX)
        return RKV_LOOKUP_ASK;
    lookup->retries++;
    return rkv_lookup_from_index(lookup, reader);
}

static inline enum rkv_lookup_step rkv_lookup_detour(struct rkv_lookup *lookup,
                                                     const struct rkv_reader *reader)
{
    if (++lookup->detours > RKV_LOOKUP_DETOURS_MAX)
        return RKV_LOOKUP_ASK;
    return rkv_lookup_from_index(lookup, reader);
}

/* The key must stay in place until the lookup ends. */
static inline enum rkv_lookup_step rkv_lookup_start(struct rkv_lookup *lookup,
                                                    struct rkv_reader *reader, struct rkv_bytes key)
{
    lookup->key = key;
    lookup->retries = 0;
    lookup->detours = 0;
    lookup->state = RKV_LOOKUP_AWAITS_DIRECTORY;
    if (__builtin_expect(reader->naming == RKV_NAMING_DEFAULT && !rkv_key_is_marked(key), 1))
        lookup->hash = rkv_key_hash(&reader->geometry, key);
    else if (!rkv_reader_hash_named(reader, key, &lookup->hash))
        return RKV_LOOKUP_ASK;
    if (reader->tokens && rkv_tokens_find(reader->tokens, lookup->hash, &lookup->entry))
        return rkv_lookup_want_record(lookup, reader, RKV_LOOKUP_AWAITS_TOKEN_RECORD);
    return rkv_lookup_from_index(lookup, reader);
}

static inline enum rkv_lookup_step rkv_lookup_next_candidate(struct rkv_lookup *lookup,
                                                             const struct rkv_reader *reader)
{
    if (lookup->candidate_count > 0) {
        lookup->entry = lookup->candidates[--lookup->candidate_count];
        return rkv_lookup_want_record(lookup, reader, RKV_LOOKUP_AWAITS_RECORD);
    }
    if (lookup->overflow.place == 0)
        return lookup->on_disk ? RKV_LOOKUP_ASK : RKV_LOOKUP_MISS;
    if (++lookup->chain_buckets > RKV_CHAIN_BUCKETS_MAX)
        return RKV_LOOKUP_ASK;
    lookup->entry = lookup->overflow;
    return rkv_lookup_want(lookup, reader, RKV_LOOKUP_AWAITS_OVERFLOW,
                           rkv_place_location(lookup->entry.place), RKV_BUCKET_BYTES);
}

static inline enum rkv_lookup_step
rkv_lookup_judge_bucket(struct rkv_lookup *lookup, struct rkv_reader *reader, const void *copy)
{
    const struct rkv_bucket *bucket = copy;
    bool home = lookup->state == RKV_LOOKUP_AWAITS_HOME;
    uint64_t computed = rkv_seal(&reader->geometry, lookup->location, copy, RKV_BUCKET_BYTES);
    bool valid = true;
    valid &= !home || computed == bucket->checksum;  /* check: bucket checksum */
    valid &= home || computed == lookup->entry.seal; /* check: overflow seal */
    if (!valid) {
        /* Once is a write in progress. Twice, the segment may have been merged away. */
        if (home && lookup->retries)
            rkv_reader_forget(reader, lookup->location, lookup->hash);
        return rkv_lookup_retry(lookup, reader);
    }

    unsigned flags = rkv_scope_flags(bucket->scope);
    if (home) {
        valid &= rkv_scope_covers(bucket->scope, lookup->hash); /* check: scope */
        if (!valid) {
            rkv_reader_saw_other(reader, lookup->location, bucket->scope, lookup->hash);
            return rkv_lookup_detour(lookup, reader);
        }
        lookup->on_disk = flags & RKV_BUCKET_ON_DISK;
        lookup->chain_buckets = 1;
    }
    unsigned count = RKV_BUCKET_ENTRIES;
    lookup->overflow =
        flags & RKV_BUCKET_CHAINED ? bucket->entries[--count] : (struct rkv_entry){0};
    /* Without branches, since which entry matches cannot be predicted. */
    uint32_t fingerprint = rkv_hash_fingerprint(lookup->hash);
    unsigned matches = 0;
    for (unsigned i = 0; i < count; i++) {
        uint64_t place = bucket->entries[i].place;
        matches |= (unsigned)((place != 0) & (rkv_place_fingerprint(place) == fingerprint)) << i;
    }
    lookup->candidate_count = 0;
    for (; matches; matches &= matches - 1)
        lookup->candidates[lookup->candidate_count++] = bucket->entries[__builtin_ctz(matches)];
    return rkv_lookup_next_candidate(lookup, reader);
}

/* Whether rkv_record_view() and rkv_record_chunk() stay within these bytes. */
static inline bool rkv_record_well_formed(const void *copy, uint32_t bytes)
{
    uint32_t shape = ((const struct rkv_record *)copy)->shape;
    if (rkv_shape_record_bytes(shape) != bytes)
        return false;
    if (!(rkv_shape_flags(shape) & RKV_RECORD_CHUNKED))
        return true;
    struct rkv_record_view view = rkv_record_view(copy);
    return view.value_bytes <= RKV_VALUE_BYTES_MAX &&
           view.body.size == rkv_chunked_body_bytes(view.value_bytes);
}

static inline enum rkv_lookup_step
rkv_lookup_judge_record(struct rkv_lookup *lookup, struct rkv_reader *reader, const void *copy)
{
    bool warm = lookup->state == RKV_LOOKUP_AWAITS_TOKEN_RECORD;
    uint64_t computed = rkv_seal(&reader->geometry, lookup->location, copy, lookup->bytes);
    bool valid = rkv_record_well_formed(copy, lookup->bytes);
    valid &= computed == lookup->entry.seal; /* check: computed seal */
    /* A cold lookup has the bucket's word that the record was current. It must not mind a retired
     * one, since a server may stop between retiring a record and updating its bucket. */
    valid &= !warm || rkv_stored_seal(copy) == lookup->entry.seal; /* check: stored seal */

    if (valid &&
        rkv_key_is_stored_as(reader->namespace_id, lookup->key, rkv_record_view(copy).key)) {
        if (!warm && reader->tokens)
            rkv_tokens_keep(reader->tokens, lookup->hash, lookup->entry);
        return RKV_LOOKUP_FOUND;
    }
    if (warm) {
        rkv_tokens_drop(reader->tokens, lookup->hash);
        return rkv_lookup_from_index(lookup, reader);
    }
    return valid ? rkv_lookup_next_candidate(lookup, reader) : rkv_lookup_retry(lookup, reader);
}

/* `copy` holds the bytes asked for, is aligned to 8, and does not change during the call. */
static inline enum rkv_lookup_step rkv_lookup_advance(struct rkv_lookup *lookup,
                                                      struct rkv_reader *reader, const void *copy)
{
    if (lookup->state == RKV_LOOKUP_AWAITS_HOME || lookup->state == RKV_LOOKUP_AWAITS_OVERFLOW)
        return rkv_lookup_judge_bucket(lookup, reader, copy);
    if (lookup->state != RKV_LOOKUP_AWAITS_DIRECTORY)
        return rkv_lookup_judge_record(lookup, reader, copy);
    rkv_reader_learn(reader, lookup->location, copy, lookup->bytes);
    return rkv_lookup_detour(lookup, reader);
}

#endif
