#include "server/storage/settle.h"

#include <stdatomic.h>

#include "common/base/clock.h"

/* Each checkpoint has only what was written during the one before. */
#define ROUNDS_MAX 5
#define SHORT_NS (20 * RKV_NS_PER_MS)

struct settling {
    struct rkv_disk_job job;
    atomic_bool ended;
};

static void done(struct rkv_disk_job *job, enum rkv_status status, const char *cause)
{
    (void)status, (void)cause;
    RKV_CONTAINER(job, struct settling, job)->ended = true;
}

void rkv_disk_settle(struct rkv_disk *disk)
{
    for (int round = 0; round < ROUNDS_MAX && !rkv_disk_has_failed(disk); round++) {
        uint64_t began_ns = rkv_now_ns();
        struct settling settling = {.job = {.kind = RKV_JOB_CHECKPOINT, .done = done}};
        rkv_disk_start(disk, &settling.job);
        while (!settling.ended)
            rkv_nap();
        if (rkv_now_ns() - began_ns < SHORT_NS)
            return;
    }
}
