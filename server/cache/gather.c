#include "server/cache/gather.h"

#include "common/base/clock.h"
#include "common/base/util.h"

#define PAUSE_NS_MIN RKV_NS_PER_MS
#define PAUSE_NS_MAX (50 * RKV_NS_PER_MS) /* the thread may just have been kept off its core */
#define TIME_PARTS 32

void rkv_gather(struct rkv_gatherer *gatherer)
{
    if (!gatherer->gather)
        return;
    uint64_t began_ns = rkv_now_ns(), due_ns = gatherer->due_ns;
    if (began_ns < due_ns ||
        !atomic_compare_exchange_strong(&gatherer->due_ns, &due_ns, began_ns + PAUSE_NS_MAX))
        return;
    gatherer->gather(gatherer->context, began_ns < due_ns + PAUSE_NS_MIN);
    uint64_t pause_ns = rkv_max((rkv_now_ns() - began_ns) * TIME_PARTS, PAUSE_NS_MIN);
    gatherer->due_ns = began_ns + rkv_min(pause_ns, PAUSE_NS_MAX);
}
