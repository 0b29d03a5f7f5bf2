/* Which of the keys that a batch has read are due for a new TTL. It does no I/O. */
#include "client/api/client.h"

/* The time that a key had left was read before its successors' renewals are applied. They stay this
 * part of the TTL short of it, so that they still expire first. */
#define MARGIN_PARTS 256

/* 0 for anything but a hit of a key with a TTL. */
static uint64_t left_ms_of(const struct rkv_op *op)
{
    bool hit = (op->kind == RKV_OP_GET || op->kind == RKV_OP_EXISTS) &&
               (op->result.status == RKV_OK || op->result.status == RKV_UNCHANGED);
    return hit ? op->result.ttl_ms : 0;
}

static bool is_due(const struct rkv_op *op, uint64_t ttl_ms)
{
    return left_ms_of(op) && left_ms_of(op) < ttl_ms - ttl_ms / 2;
}

/* The version keeps it from touching what someone has written since the read. */
static struct rkv_op renewal_of(const struct rkv_op *read, uint64_t ttl_ms)
{
    return (struct rkv_op){.size = sizeof *read,
                           .kind = RKV_OP_EXPIRE,
                           .flags = RKV_IF_VERSION,
                           .key = read->key,
                           .version = read->result.version,
                           .ttl_ms = ttl_ms};
}

static void reverse(struct rkv_op *ops, size_t count)
{
    for (size_t i = 0; i < count / 2; i++) {
        struct rkv_op first = ops[i];
        ops[i] = ops[count - 1 - i];
        ops[count - 1 - i] = first;
    }
}

/* The time left from which a key before a due one is kept as it is. One that is nearly due would
 * leave its successors too little, so it is renewed too. Then all but the freshest go along, or the
 * next of them would be nearly due at the chain's next use, and so on. */
static uint64_t kept_from_ms(const struct rkv_op *reads, size_t count, uint64_t ttl_ms)
{
    uint64_t nearly_due_ms = ttl_ms - ttl_ms / 4;
    for (size_t i = 0; i < count; i++) {
        uint64_t left_ms = left_ms_of(&reads[i]);
        if (left_ms && left_ms < nearly_due_ms && !is_due(&reads[i], ttl_ms))
            return ttl_ms - ttl_ms / 16;
    }
    return nearly_due_ms;
}

static size_t plan_chain(const struct rkv_op *reads, size_t count, uint64_t ttl_ms,
                         struct rkv_op *renewals)
{
    while (count > 0 && !is_due(&reads[count - 1], ttl_ms))
        count--;
    size_t planned = 0;
    uint64_t most_ms = ttl_ms, kept_ms = kept_from_ms(reads, count, ttl_ms);
    for (size_t i = 0; i < count; i++) {
        const struct rkv_op *read = &reads[i];
        uint64_t left_ms = left_ms_of(read);
        if (left_ms >= kept_ms)
            most_ms = rkv_min(most_ms, left_ms - ttl_ms / MARGIN_PARTS);
        else if (left_ms && left_ms < most_ms)
            renewals[planned++] = renewal_of(read, most_ms);
    }
    /* Of equal TTLs, the one that is applied last runs out last. */
    reverse(renewals, planned);
    return planned;
}

static size_t plan_each(const struct rkv_op *reads, size_t count, uint64_t ttl_ms,
                        struct rkv_op *renewals)
{
    size_t planned = 0;
    for (size_t i = 0; i < count; i++)
        if (is_due(&reads[i], ttl_ms))
            renewals[planned++] = renewal_of(&reads[i], ttl_ms);
    return planned;
}

enum rkv_status rkv_plan_renewals(const struct rkv_op *reads, size_t count, uint64_t ttl_ms,
                                  uint32_t flags, struct rkv_op *renewals, size_t *renewal_count)
{
    struct rkv_error *error = rkv_thread_error();
    if (!renewal_count || (count > 0 && (!reads || !renewals)))
        return rkv_fail(error, RKV_INVALID, "rkv_plan_renewals() was given a NULL pointer");
    if (ttl_ms == 0 || ttl_ms > RKV_TTL_MS_MAX)
        return rkv_fail(error, RKV_INVALID, "a renewal's TTL is from 1 to 2^53 ms");
    if (flags & ~(uint32_t)RKV_RENEW_CHAIN)
        return rkv_fail(error, RKV_INVALID, "the renewal's flags 0x%x include unknown ones", flags);
    for (size_t i = 0; i < count; i++)
        if (reads[i].size != sizeof *reads)
            return rkv_fail(error, RKV_INVALID,
                            "operation %zu has another size; start each from RKV_OP_INIT", i);
    *renewal_count =
        (flags & RKV_RENEW_CHAIN ? plan_chain : plan_each)(reads, count, ttl_ms, renewals);
    return RKV_OK;
}
