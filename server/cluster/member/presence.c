/* Telling etcd that this server runs, and how it is getting on. etcd keeps every revision until it
 * is compacted, so figures that keep changing are told seldom. */
#include "common/base/text.h"
#include "server/cluster/member/state.h"

#define TTL_S_MIN 2 /* etcd's own least, at its default election timeout */
#define RENEWALS_PER_TTL 5
#define PROGRESS_MS 1000
#define FIGURES_MS 300000
#define KEYS_PARTS 16 /* a count that is out by one part in this is told as progress is */

static const char *state_of(const struct rkv_member *member, const struct rkv_repl_report *progress)
{
    if (rkv_disk_has_failed(member->disk))
        return "failed";
    if (!member->group)
        return member->stranger ? "stranger" : "spare";
    if (member->primary.term)
        return member->primary.serving ? "serving" : "taking-over";
    if (!progress->connected)
        return "waiting";
    if (progress->copying)
        return "copying";
    return member->group->replicas[member->self].boot == member->boot ? "following" : "catching-up";
}

static void describe(struct rkv_member *member, struct rkv_presence *presence)
{
    struct rkv_repl_report progress = rkv_repl_worker_report(member->worker);
    const struct rkv_replica_group *group = member->group;
    const char *state = state_of(member, &progress);
    *presence = (struct rkv_presence){.resp_port = (uint16_t)member->settings->resp_port,
                                      .boot = member->boot,
                                      .stranger = member->stranger,
                                      .min_copies = (unsigned)member->settings->min_copies,
                                      .keys = rkv_disk_keys(member->disk),
                                      .version = rkv_disk_positions(member->disk).version};
    /* The disk's count is as old as its last checkpoint. */
    uint64_t in_memory;
    if (member->primary.serving && rkv_engine_count_keys(member->engine, &in_memory))
        presence->keys = in_memory;
    presence->whole = presence->version || !(presence->keys || progress.snapshots);
    if (progress.connected && progress.copying) {
        presence->done = progress.done;
        presence->total = progress.total;
    }
    rkv_format(presence->address, sizeof presence->address, "%s", member->address);
    rkv_format(presence->state, sizeof presence->state, "%s", state);
    rkv_format(presence->trouble, sizeof presence->trouble, "%s",
               *member->trouble.text ? member->trouble.text : progress.fault.text);

    rkv_lock(&member->mutex);
    member->standing.role = !group                 ? RKV_ROLE_SPARE
                            : member->primary.term ? RKV_ROLE_PRIMARY
                                                   : RKV_ROLE_REPLICA;
    member->standing.state = state;
    member->standing.reaches_etcd = true;
    member->standing.fresh_until_ns = member->view.asked_ns + rkv_lease_ns(member);
    member->standing.term = group ? group->term : 0;
    member->standing.copies = group ? rkv_group_copies(group) : 0;
    member->standing.copies_required = member->primary.term ? member->authority.required : 0;
    rkv_unlock(&member->mutex);
}

/* Then its version is the one sign of progress, for a kvctl that waits. */
static bool works_uncounted(const struct rkv_member *member, const struct rkv_presence *now)
{
    const struct rkv_move *move = &member->view.config.move;
    uint32_t deleter = move->phase == RKV_MOVE_CLEANING  ? move->from
                       : move->phase == RKV_MOVE_UNDOING ? move->to
                                                         : 0;
    return strcmp(now->state, "catching-up") == 0 ||
           (member->primary.serving && member->primary.group == deleter);
}

static bool is_news(const struct rkv_member *member, const struct rkv_presence *now)
{
    const struct rkv_announcer *announcer = &member->announcer;
    const struct rkv_presence *said = &announcer->said;
    uint64_t age_ms = (rkv_now_ns() - announcer->said_ns) / RKV_NS_PER_MS;
    if (strcmp(now->state, said->state) != 0 || now->whole != said->whole)
        return true;
    if (now->version != said->version && announcer->urgent)
        return true;
    uint64_t keys_gap = rkv_max(now->keys, said->keys) - rkv_min(now->keys, said->keys);
    if (now->done != said->done || strcmp(now->trouble, said->trouble) != 0 ||
        keys_gap > said->keys / KEYS_PARTS ||
        (now->version != said->version && works_uncounted(member, now)))
        return age_ms >= PROGRESS_MS;
    return (now->keys != said->keys || now->version != said->version) && age_ms >= FIGURES_MS;
}

void rkv_keep_presence(struct rkv_member *member)
{
    struct rkv_announcer *announcer = &member->announcer;
    struct rkv_presence presence;
    struct rkv_error error;
    describe(member, &presence);
    if (!member->boot_recorded)
        return;
    unsigned ttl_s =
        (unsigned)rkv_max((rkv_lease_ns(member) + RKV_NS_PER_S - 1) / RKV_NS_PER_S, TTL_S_MIN);
    uint64_t now_ns = rkv_now_ns();

    enum rkv_status status = RKV_OK;
    if (announcer->since_ns &&
        now_ns >= announcer->renewed_ns + ttl_s * RKV_NS_PER_S / RENEWALS_PER_TTL) {
        status = rkv_registry_renew(member->registry, rkv_etcd_timeout_ms(member), &error);
        if (status == RKV_OK)
            announcer->renewed_ns = now_ns;
        if (status == RKV_NOT_FOUND)
            announcer->since_ns = 0;
    }
    if (!announcer->since_ns || ttl_s != announcer->ttl_s || is_news(member, &presence)) {
        status = rkv_registry_announce(member->registry, &presence, ttl_s,
                                       rkv_etcd_timeout_ms(member), &error);
        if (status == RKV_OK) {
            announcer->said = presence;
            announcer->said_ns = now_ns;
            announcer->ttl_s = ttl_s;
            announcer->since_ns = announcer->since_ns ? announcer->since_ns : rkv_now_ns();
        }
    }
    if (status != RKV_OK) {
        rkv_fail(&member->trouble, status, "etcd has not registered this server: %s", error.text);
        member->etcd_fault = error;
    }
}
