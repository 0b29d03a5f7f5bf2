#include "server/replication/promises.h"

#include "common/base/clock.h"

bool rkv_promises_make(struct rkv_promises *promises, uint64_t term)
{
    rkv_lock(&promises->mutex);
    bool allowed = promises->term == term;
    if (allowed)
        promises->made_ns = rkv_now_ns();
    rkv_unlock(&promises->mutex);
    return allowed;
}

void rkv_promises_allow(struct rkv_promises *promises, uint64_t term)
{
    rkv_lock(&promises->mutex);
    promises->term = term;
    rkv_unlock(&promises->mutex);
}

uint64_t rkv_promises_withhold(struct rkv_promises *promises)
{
    rkv_promises_allow(promises, 0); /* check: promises withheld */
    return rkv_promises_latest_ns(promises);
}

uint64_t rkv_promises_latest_ns(struct rkv_promises *promises)
{
    rkv_lock(&promises->mutex);
    uint64_t made_ns = promises->made_ns;
    rkv_unlock(&promises->mutex);
    return made_ns;
}
