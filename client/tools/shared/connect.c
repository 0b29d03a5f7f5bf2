#include "client/tools/shared/connect.h"

#include "client/tools/shared/progress.h"
#include "common/base/clock.h"
#include "common/base/util.h"

/* Enough for `kvserver &` to make its data directory, and soon enough to hear of a wrong port. */
#define PATIENCE_MS 3000
#define QUIET_NS (300 * RKV_NS_PER_MS)
#define FIRST_PAUSE_NS (5 * RKV_NS_PER_MS)
#define LONGEST_PAUSE_NS (200 * RKV_NS_PER_MS)

enum rkv_status rkv_connect_patiently(const char *url, const struct rkv_options *options,
                                      struct rkv_client **client, struct rkv_error *error)
{
    uint64_t patience_ms =
        rkv_min(options->timeout_ms ? options->timeout_ms : PATIENCE_MS, PATIENCE_MS);
    uint64_t start_ns = rkv_now_ns(), pause_ns = FIRST_PAUSE_NS;
    enum rkv_status status;
    while ((status = rkv_connect(url, options, client)) == RKV_UNAVAILABLE) {
        uint64_t waited_ns = rkv_now_ns() - start_ns;
        if (waited_ns + pause_ns >= patience_ms * RKV_NS_PER_MS)
            break;
        if (waited_ns >= QUIET_NS)
            rkv_progress("waiting for the server");
        struct timespec pause = rkv_timespec(pause_ns);
        (void)nanosleep(&pause, NULL);
        pause_ns = rkv_min(2 * pause_ns, LONGEST_PAUSE_NS);
    }
    rkv_progress_clear();
    return status == RKV_OK ? RKV_OK : rkv_fail(error, status, "%s", rkv_last_error());
}
