/* Judges a small READ and a large one. Only the large one fills packets, so it finds a bad MTU. */
#include <poll.h>

#include "client/tools/kvctl/doctor/doctor.h"
#include "common/base/clock.h"
#include "common/base/text.h"
#include "common/base/util.h"

#define NAP_MS 100

bool rkv_doctor_wait(int fd, uint64_t deadline_ns)
{
    if (rkv_now_ns() >= deadline_ns)
        return false;
    /* Whatever ends the sleep, the caller looks again. */
    (void)poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, NAP_MS);
    return true;
}

/* What the source holds is unknown, but it is not this paint: all of that must be gone. */
static enum rkv_status read_over_paint(rkv_doctor_read *read, void *context, uint64_t *landing,
                                       uint32_t bytes, struct rkv_error *error)
{
    uint64_t paint = rkv_now_ns() * 0x9e3779b97f4a7c15;
    for (size_t i = 0; i < bytes / sizeof paint; i++)
        landing[i] = paint;
    enum rkv_status status = read(context, landing, bytes, error);
    for (size_t i = 0; status == RKV_OK && i < bytes / sizeof paint; i++)
        if (landing[i] == paint)
            return rkv_fail(error, RKV_IO, "it completed, but nothing arrived at byte %zu",
                            i * sizeof paint);
    return status;
}

void rkv_doctor_check_reads(struct rkv_doctor *doctor, const struct rkv_device_address *through,
                            const char *source, rkv_doctor_read *read, void *context,
                            uint64_t *landing)
{
    static const uint32_t sizes[] = {RKV_DOCTOR_SMALL_BYTES, RKV_DOCTOR_LARGE_BYTES};
    for (size_t i = 0; i < RKV_COUNT(sizes); i++) {
        struct rkv_error error;
        struct rkv_size_text size = rkv_size_text(sizes[i]);
        if (read_over_paint(read, context, landing, sizes[i], &error) == RKV_OK) {
            rkv_doctor_say(doctor, RKV_PASSED, "read", "%s from %s, through %s", size.text, source,
                           ibv_get_device_name(through->device));
            continue;
        }
        rkv_doctor_say(doctor, RKV_FAILED, "read", "%s from %s: %s%s", size.text, source,
                       error.text,
                       i ? "; when only large READs fail, the path's MTU is too small" : "");
        rkv_doctor_prescribe(doctor, i ? RKV_FIX_PATH_MTU : RKV_FIX_FABRIC, through->interface);
        return;
    }
}
