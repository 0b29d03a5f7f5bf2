#include "client/node/use.h"

#include "common/base/util.h"

#define STRIDE_MAX 64
#define INTERVAL_NS_MIN (250 * RKV_NS_PER_US)
#define FULL_INTERVAL_NS (4 * RKV_NS_PER_MS) /* bounds what a fast reader costs the server */

void rkv_use_start(struct rkv_use_sample *use, const struct rkv_welcome *welcome,
                   struct rkv_read_counts *shared)
{
    /* Several reports in the time that writers at 2 GB/s need to turn the whole arena over. */
    uint64_t interval_ns =
        welcome->wants_use ? welcome->geometry.arena_bytes / 16 : RKV_USE_INTERVAL_NS_MAX;
    *use = (struct rkv_use_sample){
        .countdown = 1,
        .stride = 1,
        .wants_hashes = welcome->wants_use,
        .counts = shared ? shared : &use->unreported,
        .interval_ns = rkv_min(rkv_max(interval_ns, INTERVAL_NS_MIN), RKV_USE_INTERVAL_NS_MAX),
    };
}

bool rkv_use_due(struct rkv_use_sample *use, uint64_t now_ns)
{
    if (!rkv_use_pending(use))
        return false;
    /* The faster the reads come, the fewer of them pay for reading the clock. */
    if (use->countdown == 1) {
        use->stride = (uint32_t)rkv_min((uint64_t)use->stride * 2, STRIDE_MAX);
        use->countdown = use->stride;
    }
    return now_ns >= use->reported_ns + use->interval_ns ||
           (use->wrapped && now_ns >= use->reported_ns + FULL_INTERVAL_NS);
}

bool rkv_use_report(struct rkv_use_sample *use, struct rkv_link *link, uint64_t now_ns)
{
    use->reported_ns = now_ns;
    size_t older_bytes = use->wrapped ? (RKV_USE_HASHES_MAX - use->next) * 8 : 0;
    size_t newer_bytes = (size_t)use->next * 8;
    struct rkv_use counts = {.reads = use->unreported.hits + use->unreported.misses,
                             .hits = use->unreported.hits,
                             .retries = use->unreported.retries};
    size_t bytes = sizeof counts + older_bytes + newer_bytes;
    struct rkv_frame_header header = {.type = RKV_FRAME_USE};
    void *out = link->ops->backlogged(link) ? NULL : link->ops->append(link, sizeof header + bytes);
    if (!out)
        return false;
    uint8_t *data = rkv_frame_begin(out, header, (struct rkv_bytes){0}, bytes);
    memcpy(data, &counts, sizeof counts);
    memcpy(data + sizeof counts, use->hashes + use->next, older_bytes);
    memcpy(data + sizeof counts + older_bytes, use->hashes, newer_bytes);
    use->unreported = (struct rkv_read_counts){0};
    use->next = 0;
    use->wrapped = use->pending = false;
    use->countdown = use->stride = 1;
    return true;
}
