#include "server/cache/quotas.h"

#include "common/base/text.h"
#include "server/cache/arena.h"
#include "server/runtime/clock.h"

#define LAG_PARTS 256 /* of a quota, for all partitions together */
#define WRITER_WEIGHT (16.0 / 15)
#define SPARED_MS 2000

static size_t tally_bytes(const struct rkv_quotas *quotas)
{
    return (size_t)RKV_NAMESPACE_NUMBERS * quotas->partition_count * sizeof *quotas->tallies;
}

static size_t mask_bytes(const struct rkv_quotas *quotas)
{
    return quotas->page_count * RKV_NAMESPACE_MASK_WORDS * sizeof *quotas->page_masks;
}

bool rkv_quotas_open(struct rkv_quotas *quotas, unsigned partition_count, uint64_t page_count,
                     uint64_t room_bytes)
{
    *quotas = (struct rkv_quotas){.partition_count = partition_count, .page_count = page_count};
    quotas->tallies = rkv_map_zeros(tally_bytes(quotas));
    quotas->page_masks = rkv_map_zeros(mask_bytes(quotas));
    rkv_quota_set(quotas, 0, room_bytes);
    return quotas->tallies && quotas->page_masks;
}

void rkv_quotas_close(struct rkv_quotas *quotas)
{
    rkv_unmap(quotas->page_masks, mask_bytes(quotas));
    rkv_unmap(quotas->tallies, tally_bytes(quotas));
}

unsigned rkv_quotas_end(const struct rkv_quotas *quotas)
{
    unsigned end = RKV_CATALOG_NUMBER;
    while (end > 1 && !(atomic_load(&quotas->included[(end - 1) / 64]) >> (end - 1) % 64 & 1))
        end--;
    return end;
}

/* Only the numbers that have been used, since the others' tallies take no memory yet. */
static void carry_tallies(struct rkv_quotas *quotas, struct rkv_image *image, const char *whose,
                          unsigned first, unsigned count)
{
    struct rkv_namespace_tally *tallies = rkv_tally_at(quotas, first, 0);
    char name[40];
#define CARRY_MEMBER(member)                                                                       \
    rkv_format(name, sizeof name, "%s." #member, whose);                                           \
    RKV_CARRY_EACH(image, name, tallies, (size_t)count * quotas->partition_count, member)
    CARRY_MEMBER(keys);
    CARRY_MEMBER(expiring);
    CARRY_MEMBER(bytes);
    CARRY_MEMBER(evictions);
    CARRY_MEMBER(salt);
    CARRY_MEMBER(new_placements);
    CARRY_MEMBER(new_keys);
    CARRY_MEMBER(new_bytes);
    CARRY_MEMBER(changed_bytes);
}

void rkv_quotas_carry(struct rkv_quotas *quotas, struct rkv_image *image)
{
    RKV_CARRY(image, "quotas.included", quotas->included);
    RKV_CARRY(image, "quotas.apply", quotas->apply);
    carry_tallies(quotas, image, "tally", 0, rkv_quotas_end(quotas));
    carry_tallies(quotas, image, "catalog_tally", RKV_CATALOG_NUMBER, 1);
    RKV_CARRY_EACH(image, "totals.placements", quotas->totals, RKV_NAMESPACE_NUMBERS, placements);
    RKV_CARRY_EACH(image, "totals.keys", quotas->totals, RKV_NAMESPACE_NUMBERS, keys);
    RKV_CARRY_EACH(image, "totals.bytes", quotas->totals, RKV_NAMESPACE_NUMBERS, bytes);
    rkv_image_carry(image, "quotas.page_masks", quotas->page_masks, mask_bytes(quotas), 1, 0);
}

void rkv_quotas_include(struct rkv_quotas *quotas, unsigned number)
{
    _Atomic uint64_t *word = &quotas->included[number / 64];
    /* The catalog's one record is never worth a search. */
    if (!number || number == RKV_CATALOG_NUMBER || *word >> number % 64 & 1)
        return;
    *word |= 1ULL << number % 64;
    quotas->apply = true;
}

/* The next that is included after this one, or else RKV_NAMESPACE_NUMBERS. */
static unsigned next_after(const struct rkv_quotas *quotas, unsigned number)
{
    for (number++; number < RKV_NAMESPACE_NUMBERS; number = number / 64 * 64 + 64) {
        uint64_t rest = atomic_load(&quotas->included[number / 64]) >> number % 64;
        if (rest)
            return number + (unsigned)__builtin_ctzll(rest);
    }
    return RKV_NAMESPACE_NUMBERS;
}

void rkv_quota_set(struct rkv_quotas *quotas, unsigned number, uint64_t bytes)
{
    quotas->shares[number] = !number;
    quotas->quota_bytes[number] = bytes;
    quotas->batch_bytes[number] = bytes / LAG_PARTS / quotas->partition_count;
    if (bytes)
        rkv_quotas_include(quotas, number);
}

void rkv_quota_share(struct rkv_quotas *quotas, unsigned number)
{
    quotas->shares[number] = true;
    quotas->quota_bytes[number] = atomic_load(&quotas->quota_bytes[0]);
    quotas->batch_bytes[number] = atomic_load(&quotas->batch_bytes[0]);
}

int64_t rkv_borrowed_bytes(const struct rkv_quotas *quotas, unsigned number)
{
    int64_t bytes = quotas->totals[number].bytes;
    for (unsigned other = 0; quotas->shares[number] && other < RKV_NAMESPACE_NUMBERS;
         other = next_after(quotas, other))
        bytes += other != number && quotas->shares[other] ? quotas->totals[other].bytes : 0;
    return bytes - (int64_t)atomic_load(&quotas->quota_bytes[number]);
}

struct victims {
    unsigned borrower, fullest;
    int64_t largest_loan;
    double largest_part;
};

static void consider(struct victims *victims, unsigned number, int64_t bytes, uint64_t quota_bytes,
                     bool writes)
{
    int64_t loan = bytes - (int64_t)quota_bytes;
    if (loan > victims->largest_loan) {
        victims->largest_loan = loan;
        victims->borrower = number;
    }
    double part = (double)bytes / (double)(quota_bytes + 1) * (writes ? WRITER_WEIGHT : 1);
    if (part > victims->largest_part) {
        victims->largest_part = part;
        victims->fullest = number;
    }
}

unsigned rkv_quotas_choose_victim(const struct rkv_quotas *quotas, unsigned writer)
{
    struct victims all = {0}, sharers = {0};
    int64_t shared_bytes = 0;
    uint64_t now_ms = rkv_server_ms();
    for (unsigned number = 0; number < RKV_NAMESPACE_NUMBERS; number = next_after(quotas, number)) {
        const struct rkv_totals *totals = &quotas->totals[number];
        uint64_t quota_bytes = atomic_load(&quotas->quota_bytes[number]);
        int64_t bytes = totals->bytes + (int64_t)totals->upload_bytes;
        bool shares = quotas->shares[number];
        shared_bytes += shares ? bytes : 0;
        if (totals->keys <= 0 ||
            (now_ms < totals->spared_until_ms && totals->placements == totals->spared_placements))
            continue;
        /* The keys of a namespace that has been dropped are of no use to anyone. */
        if (!shares && !quota_bytes)
            return number;
        consider(shares ? &sharers : &all, number, bytes, quota_bytes, number == writer);
    }
    if (sharers.largest_part > 0)
        consider(&all, sharers.fullest, shared_bytes, atomic_load(&quotas->quota_bytes[0]),
                 writer != RKV_NO_WRITER && quotas->shares[writer]);
    return all.largest_loan ? all.borrower : all.fullest;
}

uint64_t rkv_quotas_reach_bytes(const struct rkv_quotas *quotas, unsigned number,
                                uint64_t capacity_bytes)
{
    uint64_t left = capacity_bytes, shared_bytes = 0;
    for (unsigned other = 0; other < RKV_NAMESPACE_NUMBERS; other = next_after(quotas, other)) {
        int64_t bytes = quotas->totals[other].bytes;
        if (other == number || bytes <= 0)
            continue;
        if (quotas->shares[other])
            shared_bytes += (uint64_t)bytes;
        else
            left -=
                rkv_min(left, rkv_min((uint64_t)bytes, atomic_load(&quotas->quota_bytes[other])));
    }
    if (!quotas->shares[number])
        left -= rkv_min(left, rkv_min(shared_bytes, atomic_load(&quotas->quota_bytes[0])));
    return rkv_max(left, atomic_load(&quotas->quota_bytes[number]));
}

void rkv_quotas_spare(struct rkv_quotas *quotas, unsigned number)
{
    quotas->totals[number].spared_placements = quotas->totals[number].placements;
    quotas->totals[number].spared_until_ms = rkv_server_ms() + SPARED_MS;
}
