#include "server/cluster/member/health.h"

#include "server/runtime/report.h"
#include "server/runtime/thread.h"

#define OUTAGE_REPORT_NS (10 * RKV_NS_PER_S)

void rkv_health_init(struct rkv_health *health)
{
    rkv_mutex_init(&health->mutex);
    health->report.state = "waiting";
}

void rkv_health_note_view(struct rkv_health *health, const struct rkv_turn *turn, const char *state)
{
    struct rkv_health_report *report = &health->report;
    const struct rkv_replica_group *group = turn->group;
    bool leads = rkv_turn_is_primary(turn);
    rkv_lock(&health->mutex);
    report->role = !group ? RKV_ROLE_SPARE : leads ? RKV_ROLE_PRIMARY : RKV_ROLE_REPLICA;
    report->state = state;
    report->reaches_etcd = true;
    report->fresh_until_ns = turn->view.asked_ns + rkv_patience_ns(rkv_turn_lease_ns(turn));
    report->view_until_ns = turn->view.asked_ns + rkv_turn_lease_ns(turn);
    report->term = group ? group->term : 0;
    report->copies = group ? rkv_group_copies(group) : 0;
    report->copies_required =
        leads ? rkv_group_copies_required(group, (unsigned)turn->settings->min_copies) : 0;
    rkv_unlock(&health->mutex);
}

void rkv_health_note_state(struct rkv_health *health, const char *state)
{
    rkv_lock(&health->mutex);
    health->report.state = state;
    rkv_unlock(&health->mutex);
}

void rkv_health_note_turn(struct rkv_health *health, const struct rkv_turn *turn, bool reached_etcd,
                          bool registered)
{
    struct rkv_health_report *report = &health->report;
    bool outage_goes_on = !reached_etcd && !report->reaches_etcd && *health->logged.text;
    struct rkv_error trouble =
        *turn->trouble.text ? turn->trouble : rkv_repl_worker_report(turn->worker).fault;
    rkv_lock(&health->mutex);
    report->reaches_etcd = reached_etcd;
    report->registered = registered;
    report->trouble = trouble;
    report->etcd_fault = turn->etcd_fault;
    rkv_unlock(&health->mutex);

    /* The words for one outage vary from try to try, so they are logged seldom. */
    if (outage_goes_on && rkv_now_ns() < health->logged_ns + OUTAGE_REPORT_NS)
        return;
    if (*turn->trouble.text && strcmp(turn->trouble.text, health->logged.text) != 0) {
        rkv_report(RKV_WARNING, "%s", turn->trouble.text);
        health->logged_ns = rkv_now_ns();
    }
    health->logged = turn->trouble;
}

struct rkv_health_report rkv_health_get(struct rkv_health *health)
{
    rkv_lock(&health->mutex);
    struct rkv_health_report report = health->report;
    rkv_unlock(&health->mutex);
    return report;
}

/* What keeps a server in this state from being ready, or NULL. */
static const char *obstacle_in(const char *state)
{
    static const char *const obstacles[][2] = {
        {"failed", "the disk has failed"},
        {"stranger", "this server takes no part in the cluster"},
        {"taking-over", "this server is still taking over as its shard's primary"},
        {"waiting", "this replica has no connection to a primary"},
        {"copying", "this replica is still copying its shard's keys"},
        {"catching-up", "this replica is not yet in sync"},
    };
    for (size_t i = 0; i < RKV_COUNT(obstacles); i++)
        if (strcmp(state, obstacles[i][0]) == 0)
            return obstacles[i][1];
    return NULL;
}

enum rkv_status rkv_health_check_ready(struct rkv_health *health,
                                       const struct rkv_authority *authority, struct rkv_error *why)
{
    struct rkv_health_report report = rkv_health_get(health);
    bool has_lease = rkv_now_ns() < authority->until_ns;
    const char *obstacle = obstacle_in(report.state);
    bool plays_part = has_lease || (report.role == RKV_ROLE_REPLICA && !obstacle);
    if (!plays_part && rkv_now_ns() >= report.fresh_until_ns)
        return rkv_fail(why, RKV_UNAVAILABLE,
                        "this server serves nothing until etcd answers it%s%s",
                        report.reaches_etcd || !*report.trouble.text ? "" : ": ",
                        report.reaches_etcd ? "" : report.trouble.text);
    if (!obstacle && report.role == RKV_ROLE_PRIMARY && !has_lease)
        obstacle = "this primary has no lease";
    if (!obstacle && report.role == RKV_ROLE_SPARE && !report.registered)
        obstacle = "this server is not registered in etcd";
    if (!obstacle)
        return RKV_OK;
    return rkv_fail(why, RKV_UNAVAILABLE, "%s%s%s", obstacle, *report.trouble.text ? ": " : "",
                    report.trouble.text);
}
