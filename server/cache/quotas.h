/* How much memory each namespace has, how much it is promised, and so whose keys go next.
 *
 * Memory that a namespace does not use is lent to the others. Eviction takes from the one that has
 * borrowed the most, so borrowers end up with equal loans, and no one is pushed below its quota.
 * The default namespace's quota is what the others' leave. Those with none of their own share it:
 * to the others they are one namespace, and among themselves the largest gives way. */
#ifndef RKV_SERVER_QUOTAS_H
#define RKV_SERVER_QUOTAS_H

#include "common/format/namespace.h"
#include "server/runtime/image.h"

/* What a key is charged for the index, beside its record and chunks. */
#define RKV_INDEX_BYTES_PER_KEY 32

#define RKV_NO_WRITER RKV_NAMESPACE_NUMBERS

/* A namespace's part of one partition, whose lock guards it. */
struct rkv_namespace_tally {
    _Alignas(64) uint64_t keys;
    uint64_t expiring; /* those of them that have a TTL */
    uint64_t bytes, evictions;
    uint32_t salt; /* of its latest record */
    /* What it has yet to add to the namespace's totals. */
    uint32_t new_placements;
    int32_t new_keys;
    int64_t new_bytes;
    uint64_t changed_bytes;
};

/* Partitions add to these in batches, so they lag by up to 1/256 of the quota, and 1/16 of the
 * keys.
 */
struct rkv_totals {
    _Alignas(64) _Atomic uint32_t placements;
    _Atomic int64_t keys, bytes;
    _Atomic uint64_t upload_bytes; /* of its long values on their way in; exact */
    /* It had no key that could be evicted, so others' go until then, or until it places one. */
    _Atomic uint64_t spared_until_ms;
    _Atomic uint32_t spared_placements;
};

#define RKV_NAMESPACE_MASK_WORDS (RKV_NAMESPACE_NUMBERS / 64)

struct rkv_quotas {
    struct rkv_namespace_tally *tallies; /* by number, and then by partition */
    /* For each page, a bit for each namespace that may have a record or a first chunk in it. */
    _Atomic uint64_t *page_masks;
    unsigned partition_count;
    uint64_t page_count;

    /* A bit for each named namespace that has had a quota or a key; and whether any has. */
    _Atomic uint64_t included[RKV_NAMESPACE_MASK_WORDS];
    atomic_bool apply;
    _Atomic uint64_t quota_bytes[RKV_NAMESPACE_NUMBERS];
    atomic_bool shares[RKV_NAMESPACE_NUMBERS];           /* it has the default one's quota */
    _Atomic uint64_t batch_bytes[RKV_NAMESPACE_NUMBERS]; /* that a tally may hold back */
    struct rkv_totals totals[RKV_NAMESPACE_NUMBERS];
};

/* The default namespace starts with all of `room_bytes`. False if there is no memory; close it
 * either way. */
bool rkv_quotas_open(struct rkv_quotas *quotas, unsigned partition_count, uint64_t page_count,
                     uint64_t room_bytes);
void rkv_quotas_close(struct rkv_quotas *quotas);

/* No namespace from this number on has had a quota or a key. */
unsigned rkv_quotas_end(const struct rkv_quotas *quotas);

/* The counts, and not the quotas, which follow from the catalog. */
void rkv_quotas_carry(struct rkv_quotas *quotas, struct rkv_image *image);

/* ---- With no lock */

void rkv_quota_set(struct rkv_quotas *quotas, unsigned number, uint64_t bytes);

/* Has it share the default one's quota. Call it again when that has changed. */
void rkv_quota_share(struct rkv_quotas *quotas, unsigned number);

/* Notes that a namespace has keys, or a quota. */
void rkv_quotas_include(struct rkv_quotas *quotas, unsigned number);

/* Whether there has been any namespace but the default one. */
static inline bool rkv_quotas_apply(const struct rkv_quotas *quotas)
{
    return atomic_load_explicit(&quotas->apply, memory_order_relaxed);
}

/* Under 0 while it is within its quota, with those that share it. */
int64_t rkv_borrowed_bytes(const struct rkv_quotas *quotas, unsigned number);

/* The namespace that must give up memory next. With no borrower, it is the one that has the largest
 * part of its quota, since the arena's tables and holes take some of every quota. But the `writer`
 * that needs the room goes first if it has nearly as large a part: the holes that its own keys
 * leave are of the size that it wants. RKV_NO_WRITER if there is none. */
unsigned rkv_quotas_choose_victim(const struct rkv_quotas *quotas, unsigned writer);

/* The most that a namespace could have of `capacity_bytes`, with no other pushed below its quota.
 */
uint64_t rkv_quotas_reach_bytes(const struct rkv_quotas *quotas, unsigned number,
                                uint64_t capacity_bytes);

/* Has rkv_quotas_choose_victim() pass the namespace over for a while. */
void rkv_quotas_spare(struct rkv_quotas *quotas, unsigned number);

static inline void rkv_page_note_namespace(struct rkv_quotas *quotas, uint64_t page,
                                           unsigned number)
{
    _Atomic uint64_t *word = &quotas->page_masks[page * RKV_NAMESPACE_MASK_WORDS + number / 64];
    if (!(*word >> number % 64 & 1))
        *word |= 1ULL << number % 64;
}

/* Clears the bit, and returns whether it was set. The caller notes it again for any block that it
 * then finds and leaves there. */
static inline bool rkv_page_take_namespace(struct rkv_quotas *quotas, uint64_t page,
                                           unsigned number)
{
    _Atomic uint64_t *word = &quotas->page_masks[page * RKV_NAMESPACE_MASK_WORDS + number / 64];
    uint64_t bit = 1ULL << number % 64;
    return (*word & bit) && (atomic_fetch_and(word, ~bit) & bit);
}

/* ---- The partition is locked */

static inline struct rkv_namespace_tally *rkv_tally_at(const struct rkv_quotas *quotas,
                                                       unsigned number, size_t partition)
{
    return &quotas->tallies[(size_t)number * quotas->partition_count + partition];
}

#endif
