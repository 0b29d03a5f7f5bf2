/* Whether this server does its part, for /readyz, ping, the stats and the log. */
#include "server/cluster/member/state.h"
#include "server/runtime/report.h"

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

enum rkv_status rkv_member_check_ready(struct rkv_member *member, struct rkv_error *why)
{
    rkv_lock(&member->mutex);
    struct rkv_standing standing = member->standing;
    bool has_lease = rkv_now_ns() < member->authority.until_ns;
    rkv_unlock(&member->mutex);

    const char *obstacle = obstacle_in(standing.state);
    if (rkv_now_ns() >= standing.fresh_until_ns)
        return rkv_fail(why, RKV_UNAVAILABLE,
                        "this server serves nothing until etcd answers it%s%s",
                        standing.reaches_etcd || !*standing.trouble.text ? "" : ": ",
                        standing.reaches_etcd ? "" : standing.trouble.text);
    if (!obstacle && standing.role == RKV_ROLE_PRIMARY && !has_lease)
        obstacle = "this primary has no lease";
    if (!obstacle && standing.role == RKV_ROLE_SPARE && !standing.registered)
        obstacle = "this server is not registered in etcd";
    if (!obstacle)
        return RKV_OK;
    return rkv_fail(why, RKV_UNAVAILABLE, "%s%s%s", obstacle, *standing.trouble.text ? ": " : "",
                    standing.trouble.text);
}

bool rkv_member_hears_etcd(struct rkv_member *member)
{
    rkv_lock(&member->mutex);
    bool hears = rkv_now_ns() < member->standing.fresh_until_ns;
    rkv_unlock(&member->mutex);
    return hears;
}

enum rkv_role rkv_member_role(struct rkv_member *member)
{
    rkv_lock(&member->mutex);
    enum rkv_role role = member->standing.role;
    rkv_unlock(&member->mutex);
    return role;
}

struct rkv_error rkv_member_etcd_fault(struct rkv_member *member)
{
    rkv_lock(&member->mutex);
    struct rkv_error fault = member->standing.etcd_fault;
    rkv_unlock(&member->mutex);
    return fault;
}

void rkv_member_find_trouble(struct rkv_member *member, struct rkv_error *trouble)
{
    if (rkv_member_check_ready(member, trouble) == RKV_OK &&
        rkv_authority_check_copies(&member->authority, trouble) == RKV_OK) {
        rkv_lock(&member->mutex);
        if (*member->standing.trouble.text)
            *trouble = member->standing.trouble;
        rkv_unlock(&member->mutex);
    }
}

static void report_copies(struct rkv_member *member)
{
    struct rkv_error why;
    bool lacks =
        member->primary.serving && rkv_authority_check_copies(&member->authority, &why) != RKV_OK;
    if (lacks && !member->primary.lacked_copies)
        rkv_report(RKV_WARNING, "refusing writes: %s", why.text);
    else if (!lacks && member->primary.lacked_copies)
        rkv_report(RKV_INFO, "shard %u has the copies that writes need", member->primary.group);
    member->primary.lacked_copies = lacks;
}

static void report_lease(struct rkv_member *member)
{
    bool lapsed = member->primary.serving && rkv_now_ns() >= member->authority.until_ns;
    if (lapsed && !member->primary.lapsed)
        rkv_report(RKV_ERROR,
                   "shard %u refuses every read and write here, since this primary's lease has "
                   "ended: %s",
                   member->primary.group,
                   *member->trouble.text ? member->trouble.text : "etcd answers too slowly");
    else if (!lapsed && member->primary.lapsed)
        rkv_report(RKV_INFO, "serving shard %u again", member->primary.group);
    member->primary.lapsed = lapsed;
}

void rkv_report_refusals(struct rkv_member *member)
{
    report_lease(member);
    report_copies(member);
}
