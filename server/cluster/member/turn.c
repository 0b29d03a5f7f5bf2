/* The member's thread. */
#include <strings.h>

#include "server/cluster/member/state.h"
#include "server/runtime/report.h"

#define TURNS_PER_LEASE 12
#define TURN_MS_MAX 250
#define TURN_MS_MIN 5 /* however often it is alerted */
#define OUTAGE_REPORT_NS (10 * RKV_NS_PER_S)

struct rkv_replica_group *rkv_member_draft(struct rkv_member *member)
{
    member->draft = member->view.config;
    return rkv_cluster_group(&member->draft, member->group->id);
}

bool rkv_member_swap(struct rkv_member *member)
{
    struct rkv_error error;
    bool repeated = member->doubted == member->view.revision;
    member->doubted = member->view.revision;
    enum rkv_status status = rkv_registry_swap(member->registry, &member->view, &member->draft,
                                               rkv_etcd_timeout_ms(member), &error);
    if (status != RKV_OK && status != RKV_CONDITION_FAILED) {
        rkv_fail(&member->trouble, status, "etcd has not taken a change: %s", error.text);
        member->etcd_fault = error;
    } else if (!repeated) {
        rkv_look_again_by(member, 0);
    }
    return status == RKV_OK;
}

void rkv_member_aim(struct rkv_member *member, enum rkv_repl_job_kind kind,
                    const struct rkv_replica_group *source)
{
    struct rkv_repl_job *job = &member->job;
    const struct rkv_cluster_config *config = &member->view.config;
    memset(job, 0, sizeof *job);
    job->kind = kind;
    job->lease_ms = config->lease_ms;
    if (!source)
        return;
    job->follow = (struct rkv_follow){.cluster = config->cluster,
                                      .term = source->term,
                                      .boot = member->boot,
                                      .group = source->id};
    const char *address = source->replicas[source->primary].address;
    memcpy(job->source, address, strlen(address));
}

static bool is_watched(const struct rkv_member *member, const struct rkv_replica_group *group)
{
    bool same = group->count == member->watched.count;
    for (unsigned i = 0; same && i < group->count; i++)
        same = strcasecmp(group->replicas[i].address, member->watched.replicas[i].address) == 0;
    return same;
}

/* The cluster config, with the presences of this server's replica group as of the same moment. */
static enum rkv_status read_etcd(struct rkv_member *member, struct rkv_error *error)
{
    for (;;) {
        const char *addresses[RKV_COPIES_MAX] = {member->address};
        for (unsigned i = 0; i < member->watched.count; i++)
            addresses[i] = member->watched.replicas[i].address;
        enum rkv_status status = rkv_registry_read(
            member->registry, addresses, (unsigned)rkv_max(member->watched.count, 1),
            rkv_etcd_timeout_ms(member), &member->view, error);
        if (status != RKV_OK)
            return status;
        const struct rkv_replica_group *group =
            member->view.revision
                ? rkv_cluster_group_of(&member->view.config, member->address, NULL)
                : NULL;
        if (!group)
            member->watched.count = 0;
        if (!group || is_watched(member, group))
            return RKV_OK;
        member->watched = *group;
    }
}

static void act(struct rkv_member *member)
{
    const struct rkv_presence *own = rkv_cluster_presence(&member->view, member->address);
    if (!own || own->boot != member->boot)
        member->announcer.since_ns = 0;
    rkv_find_placement(member);
    const struct rkv_replica_group *group = member->group;
    bool leads = group && member->self == group->primary &&
                 group->replicas[member->self].boot == member->boot;
    if (!leads || member->primary.group != group->id || member->primary.term != group->term)
        rkv_resign(member);
    if (leads) {
        member->vacant_ns = 0;
        rkv_lead(member);
        return;
    }
    rkv_publish(member);
    if (group)
        rkv_follow_or_claim(member);
    else
        rkv_repl_worker_assign(member->worker, NULL);
}

static void report_trouble(struct rkv_member *member)
{
    if (*member->trouble.text && strcmp(member->trouble.text, member->reported.text) != 0) {
        rkv_report(RKV_WARNING, "%s", member->trouble.text);
        member->reported_ns = rkv_now_ns();
    }
    member->reported = member->trouble;
}

static void show_standing(struct rkv_member *member, bool reached)
{
    struct rkv_standing *standing = &member->standing;
    struct rkv_error trouble =
        *member->trouble.text ? member->trouble : rkv_repl_worker_report(member->worker).fault;
    rkv_lock(&member->mutex);
    standing->reaches_etcd = reached;
    standing->registered = member->announcer.since_ns;
    standing->trouble = trouble;
    standing->etcd_fault = member->etcd_fault;
    rkv_unlock(&member->mutex);
}

static void take_turn(struct rkv_member *member)
{
    struct rkv_error error;
    member->etcd_fault.text[0] = '\0';
    bool reached = read_etcd(member, &error) == RKV_OK;
    /* The words for one outage vary from try to try, so they are logged seldom. */
    bool goes_on = !reached && !member->standing.reaches_etcd && *member->reported.text;
    if (reached) {
        if (!member->standing.reaches_etcd)
            rkv_report(RKV_INFO, "etcd answers");
        member->trouble.text[0] = '\0';
        act(member);
        rkv_keep_presence(member);
    } else {
        rkv_fail(&member->trouble, RKV_UNAVAILABLE, "etcd cannot be read: %s", error.text);
    }
    show_standing(member, reached);
    if (!goes_on || rkv_now_ns() >= member->reported_ns + OUTAGE_REPORT_NS)
        report_trouble(member);
    rkv_report_refusals(member);
}

/* False once it is stopping. */
static bool await_turn(struct rkv_member *member, uint64_t earliest_ns)
{
    rkv_lock(&member->mutex);
    while (!member->stopping) {
        uint64_t now_ns = rkv_now_ns();
        uint64_t due_ns = member->wanted ? earliest_ns : rkv_max(member->next_turn_ns, earliest_ns);
        if (now_ns >= due_ns)
            break;
        rkv_wait_ms(&member->alerted, &member->mutex, (due_ns - now_ns) / RKV_NS_PER_MS + 1);
    }
    member->wanted = false;
    bool stopping = member->stopping;
    rkv_unlock(&member->mutex);
    return !stopping;
}

void *rkv_member_run(void *argument)
{
    struct rkv_member *member = argument;
    for (uint64_t earliest_ns = 0; await_turn(member, earliest_ns);) {
        uint64_t now_ns = rkv_now_ns();
        member->next_turn_ns =
            now_ns + rkv_min(rkv_lease_ns(member) / TURNS_PER_LEASE, TURN_MS_MAX * RKV_NS_PER_MS);
        take_turn(member);
        earliest_ns = member->standing.reaches_etcd ? now_ns + TURN_MS_MIN * RKV_NS_PER_MS
                                                    : member->next_turn_ns;
    }
    return NULL;
}
