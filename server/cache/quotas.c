#include "server/cache/quotas.h"

#include "server/cache/arena.h"
#include "server/runtime/clock.h"

#define LAG_PARTS 256 /* of a quota, for all partitions together */
#define SPARED_MS 2000

static size_t tally_bytes(const struct rkv_quotas *quotas)
{
    return (size_t)RKV_NAMESPACE_NUMBERS * quotas->partition_count * sizeof *quotas->tallies;
}

static size_t mask_bytes(const struct rkv_quotas *quotas)
{
    return quotas->page_count * RKV_PAGE_MASK_WORDS * sizeof *quotas->page_masks;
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

void rkv_quotas_include(struct rkv_quotas *quotas, unsigned number)
{
    /* The catalog's one record is never worth a search. */
    for (unsigned end = quotas->end; number >= end && number != RKV_CATALOG_NUMBER;)
        if (atomic_compare_exchange_weak(&quotas->end, &end, number + 1))
            return;
}

void rkv_quota_set(struct rkv_quotas *quotas, unsigned number, uint64_t bytes)
{
    quotas->quota_bytes[number] = bytes;
    quotas->batch_bytes[number] = bytes / LAG_PARTS / quotas->partition_count;
    if (bytes)
        rkv_quotas_include(quotas, number);
}

unsigned rkv_quotas_choose_victim(const struct rkv_quotas *quotas)
{
    unsigned borrower = 0, fullest = 0, end = quotas->end;
    int64_t largest_loan = 0;
    double largest_part = 0;
    uint64_t now_ms = rkv_server_ms();
    for (unsigned number = 0; number < end; number++) {
        const struct rkv_totals *totals = &quotas->totals[number];
        if (totals->keys <= 0 || now_ms < totals->spared_until_ms)
            continue;
        int64_t loan = rkv_borrowed_bytes(quotas, number);
        uint64_t quota_bytes = atomic_load(&quotas->quota_bytes[number]);
        /* The keys of a namespace that has been dropped are of no use to anyone. */
        if (number && !quota_bytes)
            return number;
        if (loan > largest_loan) {
            largest_loan = loan;
            borrower = number;
        }
        double part = (double)totals->bytes / (double)(quota_bytes + 1);
        if (part > largest_part) {
            largest_part = part;
            fullest = number;
        }
    }
    return largest_loan ? borrower : fullest;
}

void rkv_quotas_spare(struct rkv_quotas *quotas, unsigned number)
{
    quotas->totals[number].spared_until_ms = rkv_server_ms() + SPARED_MS;
}
