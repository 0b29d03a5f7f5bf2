/* The two chores that copy from another server, and when they try again. */
#include "common/base/clock.h"
#include "server/replication/intake.h"
#include "server/runtime/report.h"

#define PAUSE_MS_MIN 50
#define PAUSE_MS_MAX 1000

/* A source that has yet to hear of a change is asked again on the same connection. */
#define ASKS_MAX 20

static void note_fault(struct rkv_labour *labour, enum rkv_status status, struct rkv_error *error)
{
    struct rkv_progress *progress = &labour->progress;
    rkv_fail_within(error, status,
                    labour->chore.kind == RKV_CHORE_FOLLOW ? "the link to the primary %s"
                                                           : "copying slots from %s",
                    labour->chore.source);
    if (status != RKV_CANCELLED && strcmp(error->text, progress->fault.text) != 0)
        rkv_report(status == RKV_BUSY ? RKV_INFO : RKV_WARNING, "%s", error->text);
    progress->connected = false;
    progress->fault = *error;
    rkv_labour_report(labour);
}

static enum rkv_status back_off(struct rkv_labour *labour, uint64_t *pause_ms,
                                struct rkv_error *error)
{
    enum rkv_status status = rkv_labour_pause(labour, *pause_ms, error);
    *pause_ms = rkv_min(2 * *pause_ms, PAUSE_MS_MAX);
    return status;
}

/* Tries until the source agrees, or the chore is cancelled. */
static enum rkv_status connect_to_source(struct rkv_intake *intake, uint64_t *pause_ms,
                                         struct rkv_error *error)
{
    struct rkv_labour *labour = intake->uplink.labour;
    for (;;) {
        enum rkv_status status = rkv_intake_open(intake, error);
        for (unsigned asks = 1; status == RKV_BUSY && intake->uplink.greeted && asks < ASKS_MAX;
             asks++)
            if ((status = rkv_labour_pause(labour, PAUSE_MS_MIN, error)) == RKV_OK)
                status = rkv_intake_open(intake, error);
        if (status == RKV_OK)
            return RKV_OK;
        rkv_intake_close(intake);
        note_fault(labour, status, error);
        if ((status = back_off(labour, pause_ms, error)) != RKV_OK)
            return status;
    }
}

enum rkv_status rkv_chore_follow(struct rkv_labour *labour, struct rkv_error *error)
{
    struct rkv_intake intake = {.uplink.labour = labour};
    uint64_t pause_ms = PAUSE_MS_MIN;
    enum rkv_status status;
    while ((status = connect_to_source(&intake, &pause_ms, error)) == RKV_OK) {
        uint64_t connected_ns = rkv_now_ns();
        status = rkv_intake_run(&intake, error);
        rkv_intake_close(&intake);
        note_fault(labour, status, error);
        if (rkv_now_ns() - connected_ns > PAUSE_MS_MAX * RKV_NS_PER_MS)
            pause_ms = PAUSE_MS_MIN;
        if ((status = back_off(labour, &pause_ms, error)) != RKV_OK)
            break;
    }
    return status;
}

/* It must not start over by itself: once the source has its acknowledgement, the slots may change
 * hands at any time until etcd has recorded a new attempt. */
enum rkv_status rkv_chore_import(struct rkv_labour *labour, struct rkv_error *error)
{
    struct rkv_intake intake = {.uplink.labour = labour};
    uint64_t pause_ms = PAUSE_MS_MIN;
    enum rkv_status status = rkv_delete_slots(labour, error);
    if (status == RKV_OK)
        status = connect_to_source(&intake, &pause_ms, error);
    if (status != RKV_OK)
        return status;
    status = rkv_intake_run(&intake, error);
    rkv_intake_close(&intake);
    return rkv_fail_within(error, status, "copying slots from %s", labour->chore.source);
}
