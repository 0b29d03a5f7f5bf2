/* Where the published blocks start, and how warm each is, kept beside the arena so that a record is
 * written only once. No block is under 32 bytes, so each 32 bytes needs one mark: two bits for the
 * start within them, two for the warmth. Any thread may use them. */
#ifndef RKV_SERVER_MARKS_H
#define RKV_SERVER_MARKS_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

enum rkv_warmth {
    RKV_UNMARKED, /* no published block starts here */
    RKV_COLD,     /* the eviction hand takes it when it next passes */
    RKV_FRESH,
    RKV_USED,
};

#define RKV_BYTES_PER_MARK_WORD 512

static inline unsigned rkv_mark_shift(uint64_t location)
{
    return (unsigned)(location / 32 % 16 * 4);
}

static inline enum rkv_warmth rkv_mark_in(uint64_t word, uint64_t location)
{
    uint64_t mark = word >> rkv_mark_shift(location) & 15;
    return mark >> 2 == location / 8 % 4 ? (enum rkv_warmth)(mark & 3) : RKV_UNMARKED;
}

static inline enum rkv_warmth rkv_mark_get(const _Atomic uint64_t *marks, uint64_t location)
{
    return rkv_mark_in(marks[location / RKV_BYTES_PER_MARK_WORD], location);
}

/* The block's bytes are final. */
static inline void rkv_mark_set(_Atomic uint64_t *marks, uint64_t location, enum rkv_warmth warmth)
{
    uint64_t mark = location / 8 % 4 << 2 | warmth;
    atomic_fetch_or(&marks[location / RKV_BYTES_PER_MARK_WORD], mark << rkv_mark_shift(location));
}

/* Before the block is freed. Returns the warmth that it had. */
static inline enum rkv_warmth rkv_mark_clear(_Atomic uint64_t *marks, uint64_t location)
{
    return rkv_mark_in(atomic_fetch_and(&marks[location / RKV_BYTES_PER_MARK_WORD],
                                        ~(15ULL << rkv_mark_shift(location))),
                       location);
}

/* Changes the warmth of a block that is still marked. */
static inline void rkv_mark_change(_Atomic uint64_t *marks, uint64_t location, enum rkv_warmth to)
{
    _Atomic uint64_t *word = &marks[location / RKV_BYTES_PER_MARK_WORD];
    uint64_t seen = *word;
    for (;;) {
        enum rkv_warmth from = rkv_mark_in(seen, location);
        uint64_t difference = (uint64_t)(from ^ to) << rkv_mark_shift(location);
        if (from == RKV_UNMARKED || !difference ||
            atomic_compare_exchange_weak(word, &seen, seen ^ difference))
            return;
    }
}

/* The first marked block before `end`, a page's end, or 0. `from` is the start of a page, or one
 * more than the location of the block before. */
static inline uint64_t rkv_mark_next(const _Atomic uint64_t *marks, uint64_t from, uint64_t end)
{
    for (from = (from + 31) / 32 * 32; from < end;) {
        uint64_t word = marks[from / RKV_BYTES_PER_MARK_WORD] >> rkv_mark_shift(from);
        if (word) {
            unsigned skipped = (unsigned)__builtin_ctzll(word) / 4;
            return from + 32ULL * skipped + (word >> 4 * skipped >> 2 & 3) * 8;
        }
        from = (from / RKV_BYTES_PER_MARK_WORD + 1) * RKV_BYTES_PER_MARK_WORD;
    }
    return 0;
}

#endif
