#include "client/node/use.h"

#include "common/base/util.h"

#define STRIDE_MAX 64
#define REMOTE_STRIDE_MAX 8
#define INTERVAL_NS_MIN (250 * RKV_NS_PER_US)
#define NS_PER_CREDIT (3250 * RKV_NS_PER_US) /* bounds what a fast reader costs the server */
#define CREDIT_MAX 256
#define LONG_BYTES_PER_REPORT RKV_MIB /* beside the transfer of so many, a report costs nothing */

void rkv_use_start(struct rkv_use_sample *use, const struct rkv_welcome *welcome,
                   struct rkv_link *rings)
{
    /* Several reports in the time that writers at 2 GB/s need to turn the whole arena over. */
    uint64_t interval_ns =
        welcome->wants_use ? welcome->geometry.arena_bytes / 16 : RKV_USE_INTERVAL_NS_MAX;
    *use = (struct rkv_use_sample){
        .countdown = 1,
        .stride = 1,
        .wants_hashes = welcome->wants_use,
        .counts = rings ? rkv_ring_link_read_counts(rings) : &use->unreported,
        .recent = rings ? rkv_ring_link_recent_hits(rings) : &use->own,
        .interval_ns = rkv_min(rkv_max(interval_ns, INTERVAL_NS_MIN), RKV_USE_INTERVAL_NS_MAX),
    };
}

static bool is_remote(const struct rkv_use_sample *use)
{
    return use->recent == &use->own;
}

static bool has_credit(struct rkv_use_sample *use, uint64_t now_ns)
{
    if (now_ns >= use->earned_ns + NS_PER_CREDIT) {
        uint64_t earned = (now_ns - use->earned_ns) / NS_PER_CREDIT;
        use->credit = (uint32_t)rkv_min(use->credit + earned, CREDIT_MAX);
        use->earned_ns = now_ns;
    }
    return use->credit > 0;
}

bool rkv_use_due(struct rkv_use_sample *use, uint64_t now_ns)
{
    if (!rkv_use_pending(use))
        return false;
    /* The faster the reads come, the fewer of them pay for reading the clock. */
    if (use->countdown == 1) {
        use->stride = (uint32_t)rkv_min((uint64_t)use->stride * 2,
                                        is_remote(use) ? REMOTE_STRIDE_MAX : STRIDE_MAX);
        use->countdown = use->stride;
    }
    return now_ns >= use->reported_ns + use->interval_ns ||
           (use->wrapped && has_credit(use, now_ns));
}

bool rkv_use_due_at_rest(struct rkv_use_sample *use, uint64_t now_ns)
{
    return rkv_use_due(use, now_ns) ||
           (is_remote(use) && use->next > 0 &&
            (use->long_bytes >= LONG_BYTES_PER_REPORT || has_credit(use, now_ns)));
}

bool rkv_use_due_under_way(struct rkv_use_sample *use, uint64_t now_ns)
{
    bool due = rkv_use_due(use, now_ns);
    if (!due || !is_remote(use) || use->wrapped)
        return due;
    if (!use->put_off_ns)
        use->put_off_ns = now_ns;
    return now_ns >= use->put_off_ns + RKV_USE_INTERVAL_NS_MAX;
}

static void move_hashes(struct rkv_use_sample *use, uint32_t count, uint8_t *out)
{
    for (uint32_t i = 0; i < count; i++, out += sizeof(uint64_t)) {
        uint64_t hash = atomic_load_explicit(&use->recent->hashes[i], memory_order_relaxed);
        atomic_store_explicit(&use->recent->hashes[i], 0, memory_order_relaxed);
        memcpy(out, &hash, sizeof hash);
    }
}

bool rkv_use_report(struct rkv_use_sample *use, struct rkv_link *link, uint64_t now_ns)
{
    use->reported_ns = now_ns;
    use->credit -= use->credit > 0;
    use->long_bytes = use->put_off_ns = 0;
    uint32_t count = use->wrapped ? RKV_RECENT_HITS : use->next;
    struct rkv_use counts = {.reads = use->unreported.hits + use->unreported.misses,
                             .hits = use->unreported.hits,
                             .retries = use->unreported.retries};
    size_t bytes = sizeof counts + count * sizeof(uint64_t);
    struct rkv_frame_header header = {.type = RKV_FRAME_USE};
    void *out = link->ops->backlogged(link) ? NULL : link->ops->append(link, sizeof header + bytes);
    if (!out)
        return false;
    uint8_t *data = rkv_frame_begin(out, header, (struct rkv_bytes){0}, bytes);
    memcpy(data, &counts, sizeof counts);
    move_hashes(use, count, data + sizeof counts);
    use->unreported = (struct rkv_read_counts){0};
    use->next = 0;
    use->wrapped = use->pending = false;
    use->countdown = use->stride = 1;
    return true;
}
