#include "server/replication/follow.h"

#include "common/base/clock.h"
#include "server/replication/purge.h"
#include "server/replication/receiver.h"
#include "server/runtime/report.h"

#define PAUSE_MS_MIN 50
#define PAUSE_MS_MAX 1000

/* A source that has yet to hear of a change is asked again on the same connection. */
#define ASKS_MAX 45 /* the nth after n ms */

static void note_fault(struct rkv_repl_run *run, enum rkv_status status, struct rkv_error *error)
{
    struct rkv_repl_report *report = &run->report;
    rkv_fail_within(error, status,
                    run->job.kind == RKV_REPL_FOLLOW ? "the link to the primary %s"
                                                     : "copying slots from %s",
                    run->job.source);
    if (status != RKV_CANCELLED && strcmp(error->text, report->fault.text) != 0)
        rkv_report(status == RKV_BUSY ? RKV_INFO : RKV_WARNING, "%s", error->text);
    report->connected = false;
    report->unanswered = status != RKV_BUSY && status != RKV_CANCELLED;
    report->fault = *error;
    run->publish(run);
}

static enum rkv_status back_off(struct rkv_repl_run *run, uint64_t *pause_ms,
                                struct rkv_error *error)
{
    enum rkv_status status = rkv_repl_pause(run, *pause_ms, error);
    *pause_ms = rkv_min(2 * *pause_ms, PAUSE_MS_MAX);
    return status;
}

/* Tries until the source agrees, or the job is cancelled. */
static enum rkv_status connect_to_source(struct rkv_receiver *receiver, uint64_t *pause_ms,
                                         struct rkv_error *error)
{
    struct rkv_repl_run *run = receiver->conn.run;
    for (;;) {
        enum rkv_status status = rkv_receiver_open(receiver, error);
        for (unsigned asks = 1; status == RKV_BUSY && receiver->conn.greeted && asks < ASKS_MAX;
             asks++)
            if ((status = rkv_repl_pause(run, asks, error)) == RKV_OK)
                status = rkv_receiver_open(receiver, error);
        if (status == RKV_OK) {
            run->report.unanswered = false;
            run->publish(run);
            return RKV_OK;
        }
        rkv_receiver_close(receiver);
        note_fault(run, status, error);
        if ((status = back_off(run, pause_ms, error)) != RKV_OK)
            return status;
    }
}

enum rkv_status rkv_repl_follow(struct rkv_repl_run *run, struct rkv_error *error)
{
    struct rkv_receiver receiver = {.conn.run = run};
    uint64_t pause_ms = PAUSE_MS_MIN;
    enum rkv_status status;
    while ((status = connect_to_source(&receiver, &pause_ms, error)) == RKV_OK) {
        uint64_t connected_ns = rkv_now_ns();
        status = rkv_receiver_run(&receiver, error);
        rkv_receiver_close(&receiver);
        note_fault(run, status, error);
        if (run->stopping)
            break;
        if (rkv_now_ns() - connected_ns > PAUSE_MS_MAX * RKV_NS_PER_MS)
            pause_ms = PAUSE_MS_MIN;
        if ((status = back_off(run, &pause_ms, error)) != RKV_OK)
            break;
    }
    return status;
}

/* It must not start over by itself: once the source has its acknowledgement, the slots may change
 * hands at any time until etcd has recorded a new attempt. */
enum rkv_status rkv_repl_import(struct rkv_repl_run *run, struct rkv_error *error)
{
    struct rkv_receiver receiver = {.conn.run = run};
    uint64_t pause_ms = PAUSE_MS_MIN;
    enum rkv_status status = rkv_repl_delete_slots(run, error);
    if (status == RKV_OK)
        status = connect_to_source(&receiver, &pause_ms, error);
    if (status != RKV_OK)
        return status;
    status = rkv_receiver_run(&receiver, error);
    rkv_receiver_close(&receiver);
    return rkv_fail_within(error, status, "copying slots from %s", run->job.source);
}
