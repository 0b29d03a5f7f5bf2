#include "server/cache/pager.h"

#include <stdlib.h>

#include "common/base/clock.h"
#include "common/base/util.h"
#include "server/cache/huge_pages.h"
#include "server/runtime/thread.h"

/* How far past the end of use there must be memory. The least gives the next huge page once this
 * one is wholly taken. It doubles while pages are taken less than HURRY_NS apart. */
#define LEAD_BYTES_MIN ((uint64_t)1)
#define LEAD_BYTES_MAX (32 * RKV_MIB)
#define HURRY_NS RKV_NS_PER_MS

struct rkv_pager {
    uint8_t *arena;
    uint64_t bytes; /* in whole huge pages */
    struct rkv_sleeper sleeper;
    pthread_mutex_t mutex; /* to change the rest */
    uint64_t used_end, used_ns, lead_bytes;
    _Atomic uint64_t wanted_end;
};

static void *work(void *argument)
{
    struct rkv_pager *pager = argument;
    for (uint64_t made_end = 0; rkv_sleeper_sleep(&pager->sleeper, RKV_UNTIL_WOKEN);)
        for (; made_end < pager->wanted_end && !pager->sleeper.stopping;
             made_end += RKV_HUGE_PAGE_BYTES)
            rkv_huge_page_make(pager->arena + made_end);
    return NULL;
}

void rkv_pager_note_use(struct rkv_pager *pager, uint64_t end)
{
    if (!pager)
        return;
    rkv_lock(&pager->mutex);
    uint64_t wanted_end = pager->wanted_end;
    if (end > pager->used_end) {
        uint64_t now_ns = rkv_now_ns();
        pager->lead_bytes = now_ns - pager->used_ns < HURRY_NS
                                ? rkv_min(2 * pager->lead_bytes + RKV_MIB, LEAD_BYTES_MAX)
                                : LEAD_BYTES_MIN;
        pager->used_end = end;
        pager->used_ns = now_ns;
        wanted_end =
            rkv_min(rkv_round_up(end + pager->lead_bytes, RKV_HUGE_PAGE_BYTES), pager->bytes);
    }
    if (wanted_end > pager->wanted_end) {
        pager->wanted_end = wanted_end;
        rkv_sleeper_wake(&pager->sleeper);
    }
    rkv_unlock(&pager->mutex);
}

enum rkv_status rkv_pager_start(uint8_t *arena, uint64_t bytes, struct rkv_pager **pager,
                                struct rkv_error *error)
{
    struct rkv_pager *made = calloc(1, sizeof *made);
    if (!made)
        return rkv_fail(error, RKV_NO_RESOURCES, "no memory for the pager");
    made->arena = arena;
    made->bytes = bytes - bytes % RKV_HUGE_PAGE_BYTES;
    rkv_mutex_init(&made->mutex);
    rkv_sleeper_init(&made->sleeper);
    enum rkv_status status = rkv_thread_start(&made->sleeper.thread, "pager", work, made, error);
    if (status == RKV_OK)
        *pager = made;
    else
        rkv_pager_stop(made);
    return status;
}

void rkv_pager_stop(struct rkv_pager *pager)
{
    if (!pager)
        return;
    rkv_sleeper_stop(&pager->sleeper);
    free(pager);
}
