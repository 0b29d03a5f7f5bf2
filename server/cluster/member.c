#include "server/cluster/member.h"

#include <inttypes.h>
#include <sodium.h>
#include <stdlib.h>

#include "common/base/text.h"
#include "server/cluster/member/assignment.h"
#include "server/cluster/member/failover.h"
#include "server/cluster/member/health.h"
#include "server/cluster/member/presence.h"
#include "server/cluster/member/primary.h"
#include "server/runtime/report.h"
#include "server/storage/copies.h"

#define TURNS_PER_LEASE 12
#define TURN_MS_MAX 250
#define TURN_MS_MIN 5 /* however often it is alerted */

/* A server that is stopping lets the writes under way finish: for a lease, within these bounds. */
#define FINISH_NS_MIN (500 * RKV_NS_PER_MS)
#define FINISH_NS_MAX (5 * RKV_NS_PER_S)

struct rkv_member {
    struct rkv_turn turn;
    struct rkv_shard_assignment assignment;
    struct rkv_announcer announcer;
    struct rkv_failover_state failover;
    struct rkv_primary primary;
    struct rkv_ownership ownership;
    struct rkv_health health;
    struct rkv_admin *admin;
    struct rkv_sleeper sleeper;
};

/* ---- Its thread */

static void act(struct rkv_member *member)
{
    struct rkv_turn *turn = &member->turn;
    struct rkv_shard_assignment *assignment = &member->assignment;
    rkv_announcer_check(&member->announcer, turn);
    rkv_assignment_find(assignment, turn);
    rkv_primary_step(&member->primary);
    if (rkv_turn_is_primary(turn))
        member->failover = (struct rkv_failover_state){0};
    else if (turn->group)
        rkv_failover_follow_or_claim(&member->failover, turn, &assignment->identity,
                                     member->announcer.since_ns);
    else
        rkv_repl_worker_assign(turn->worker, NULL);

    const char *state =
        rkv_presence_state(turn, assignment->stranger, member->primary.term.serving);
    rkv_health_note_view(&member->health, turn, state);
    if (assignment->boot_recorded)
        rkv_announcer_keep(&member->announcer, turn, state, assignment->stranger,
                           member->failover.vacant_ns);
}

/* Returns whether etcd answered. */
static bool take_turn(struct rkv_member *member)
{
    struct rkv_turn *turn = &member->turn;
    struct rkv_error error;
    turn->trouble.text[0] = turn->etcd_fault.text[0] = '\0';
    bool reached = rkv_turn_read(turn, &error) == RKV_OK;
    if (reached && !rkv_health_get(&member->health).reaches_etcd)
        rkv_report(RKV_INFO, "etcd answers");
    if (reached)
        act(member);
    else
        rkv_fail(&turn->trouble, RKV_UNAVAILABLE, "etcd cannot be read: %s", error.text);
    rkv_health_note_turn(&member->health, turn, reached, member->announcer.since_ns);
    rkv_primary_log_refusals(&member->primary);
    return reached;
}

/* Sleeps until the next turn is due. An alert brings that forward, but only to `earliest_ns`. False
 * once it is stopping. */
static bool await_turn(struct rkv_member *member, uint64_t earliest_ns)
{
    uint64_t due_ns = rkv_max(member->turn.next_ns, earliest_ns);
    for (uint64_t now_ns; (now_ns = rkv_now_ns()) < due_ns; due_ns = earliest_ns)
        if (!rkv_sleeper_sleep(&member->sleeper, (due_ns - now_ns) / RKV_NS_PER_MS + 1))
            break;
    return !member->sleeper.stopping;
}

static void *run(void *argument)
{
    struct rkv_member *member = argument;
    struct rkv_turn *turn = &member->turn;
    for (uint64_t earliest_ns = 0; await_turn(member, earliest_ns);) {
        uint64_t now_ns = rkv_now_ns();
        turn->next_ns = now_ns + rkv_min(rkv_turn_lease_ns(turn) / TURNS_PER_LEASE,
                                         TURN_MS_MAX * RKV_NS_PER_MS);
        earliest_ns = take_turn(member) ? now_ns + TURN_MS_MIN * RKV_NS_PER_MS : turn->next_ns;
    }
    return NULL;
}

/* ---- What replication and the disk call */

static void alert(void *context)
{
    struct rkv_member *member = context;
    rkv_sleeper_wake(&member->sleeper);
}

static enum rkv_status screen(void *context, struct rkv_bytes key, struct rkv_error *error)
{
    const struct rkv_member *member = context;
    return rkv_authority_check_write(&member->ownership.authority, key, error);
}

static void moved(void *context)
{
    const struct rkv_member *member = context;
    if (member->turn.progress)
        rkv_progress_notice(member->turn.progress);
    if (member->turn.worker)
        rkv_repl_worker_notice(member->turn.worker);
}

/* Which slots a backup may have. A replica must have read etcd within a lease, since its primary
 * deletes the keys of slots a lease after it has given them away. A primary knows of that first. */
static enum rkv_status backup_slots(void *context, bool *slots, struct rkv_error *error)
{
    struct rkv_member *member = context;
    struct rkv_health_report health = rkv_health_get(&member->health);
    if (strcmp(health.state, "stranger") == 0) {
        memset(slots, true, RKV_SLOTS);
        return RKV_OK;
    }
    if (health.role == RKV_ROLE_SPARE)
        return rkv_fail(error, RKV_INVALID,
                        "this server is in no shard, so it has no keys to back up");
    if (health.role != RKV_ROLE_PRIMARY && rkv_now_ns() >= health.fresh_until_ns)
        return rkv_fail(error, RKV_UNAVAILABLE,
                        "this server cannot tell which keys to back up until etcd answers it");
    if (!rkv_ownership_shard_slots(&member->ownership, slots))
        return rkv_fail(error, RKV_UNAVAILABLE,
                        "this replica is not in sync, so its keys may be out of date; back up its "
                        "primary");
    return RKV_OK;
}

/* ---- Its life */

static struct rkv_registry_options etcd_options(const struct rkv_config *config)
{
    return (struct rkv_registry_options){.endpoints = config->etcd,
                                         .name = config->cluster_name,
                                         .ca_file = config->etcd_ca_file,
                                         .cert_file = config->etcd_cert_file,
                                         .key_file = config->etcd_key_file,
                                         .user = config->etcd_user,
                                         .password_file = config->etcd_password_file};
}

enum rkv_status rkv_member_check(const struct rkv_config *config, struct rkv_error *error)
{
    struct rkv_registry_options etcd = etcd_options(config);
    return rkv_registry_check(&etcd, error);
}

enum rkv_status rkv_member_open(const struct rkv_config *config, const char *address,
                                struct rkv_member **member, struct rkv_error *error)
{
    struct rkv_member *made = calloc(1, sizeof *made);
    if (!made)
        return rkv_fail(error, RKV_NO_RESOURCES, "no memory for the cluster's state");
    made->turn.settings = config;
    rkv_format(made->turn.address, sizeof made->turn.address, "%s", address);
    randombytes_buf(&made->turn.boot, sizeof made->turn.boot);
    made->turn.boot |= 1;
    made->primary.turn = &made->turn;
    made->primary.ownership = &made->ownership;
    rkv_ownership_init(&made->ownership, config);
    rkv_health_init(&made->health);
    rkv_sleeper_init(&made->sleeper);
    struct rkv_registry_options etcd = etcd_options(config);
    struct rkv_node_identity identity;
    enum rkv_status status = rkv_registry_open(&etcd, &made->turn.registry, error);
    if (status == RKV_OK)
        status = rkv_admin_open(&etcd, &made->admin, error);

    if (status == RKV_OK)
        status = rkv_identity_read(config->data_dir, &identity, error);
    if (status != RKV_OK) {
        rkv_member_close(made);
        return status;
    }
    rkv_server_clock_step(identity.skew_ms);
    *member = made;
    return RKV_OK;
}

struct rkv_disk_sharing rkv_member_sharing(struct rkv_member *member)
{
    return (struct rkv_disk_sharing){.backlog_bytes = member->turn.settings->backlog_size,
                                     .context = member,
                                     .screen = screen,
                                     .moved = moved,
                                     .backup_slots = backup_slots};
}

enum rkv_status rkv_member_attach(struct rkv_member *member, struct rkv_disk *disk,
                                  struct rkv_engine *engine, struct rkv_error *error)
{
    member->turn.disk = disk;
    member->turn.engine = engine;
    struct rkv_repl_worker_options worker = {
        member->turn.settings, member->turn.address, disk, engine, alert, member};
    enum rkv_status status = rkv_assignment_load(&member->assignment, &member->turn, error);
    if (status == RKV_OK)
        status = rkv_progress_open(disk, alert, member, &member->turn.progress, error);
    return status == RKV_OK ? rkv_repl_worker_open(&worker, &member->turn.worker, error) : status;
}

enum rkv_status rkv_member_start(struct rkv_member *member, struct rkv_error *error)
{
    rkv_report(RKV_INFO, "a member of the cluster \"%s\", known as %s",
               member->turn.settings->cluster_name, member->turn.address);
    return rkv_thread_start(&member->sleeper.thread, "rkv-member", run, member, error);
}

static void await_commit(struct rkv_disk *disk, uint64_t until_ns)
{
    for (;;) {
        struct rkv_positions positions = rkv_disk_positions(disk);
        if (positions.committed == positions.appended || rkv_now_ns() >= until_ns ||
            rkv_disk_has_failed(disk))
            return;
        rkv_nap();
    }
}

void rkv_member_retire(struct rkv_member *member)
{
    if (!member || !member->sleeper.thread.started)
        return;
    rkv_sleeper_stop(&member->sleeper);

    /* Writes that have begun get their answers: those that this server took, if its replicas are
     * there, or those that its primary took. */
    member->ownership.authority.until_ns = 0;
    uint64_t finish_ns =
        rkv_min(rkv_max(rkv_turn_lease_ns(&member->turn), FINISH_NS_MIN), FINISH_NS_MAX);
    rkv_repl_worker_leave(member->turn.worker, finish_ns);
    rkv_repl_worker_assign(member->turn.worker, NULL);
    await_commit(member->turn.disk, rkv_now_ns() + finish_ns);
    rkv_primary_stand_down(&member->primary);
    struct rkv_error error;
    if (rkv_registry_withdraw(member->turn.registry, rkv_turn_timeout_ms(&member->turn), &error) !=
        RKV_OK)
        rkv_report(RKV_WARNING, "etcd was not told of the shutdown: %s", error.text);
    while (!rkv_repl_worker_report(member->turn.worker).ended)
        rkv_nap();
    await_commit(member->turn.disk, UINT64_MAX);
    rkv_repl_worker_stop(member->turn.worker);
    rkv_primary_await_cooling(&member->primary);
}

void rkv_member_close(struct rkv_member *member)
{
    if (!member)
        return;
    rkv_repl_worker_close(member->turn.worker);
    rkv_progress_close(member->turn.progress);
    rkv_admin_close(member->admin);
    rkv_registry_close(member->turn.registry);
    free(member);
}

/* ---- For any thread */

enum rkv_status rkv_member_check_ready(struct rkv_member *member, struct rkv_error *why)
{
    return rkv_health_check_ready(&member->health, &member->ownership.authority, why);
}

bool rkv_member_hears_etcd(struct rkv_member *member)
{
    return rkv_now_ns() < rkv_health_get(&member->health).fresh_until_ns;
}

enum rkv_role rkv_member_role(struct rkv_member *member)
{
    return rkv_health_get(&member->health).role;
}

struct rkv_error rkv_member_etcd_fault(struct rkv_member *member)
{
    return rkv_health_get(&member->health).etcd_fault;
}

const struct rkv_authority *rkv_member_authority(const struct rkv_member *member)
{
    return &member->ownership.authority;
}

const struct rkv_membership *rkv_member_lock_map(struct rkv_member *member)
{
    rkv_lock(&member->ownership.mutex);
    return member->ownership.membership.map.epoch ? &member->ownership.membership : NULL;
}

void rkv_member_unlock_map(struct rkv_member *member)
{
    rkv_unlock(&member->ownership.mutex);
}

const char *rkv_member_address(const struct rkv_member *member)
{
    return member->turn.address;
}

uint32_t rkv_member_lease_ms(struct rkv_member *member, uint32_t *epoch)
{
    return rkv_ownership_lease_ms(&member->ownership, epoch);
}

struct rkv_admin *rkv_member_admin(const struct rkv_member *member)
{
    return member->admin;
}

struct rkv_replica_progress *rkv_member_progress(const struct rkv_member *member)
{
    return member->turn.progress;
}

size_t rkv_member_stats(struct rkv_member *member, char *out, size_t capacity)
{
    static const char *const roles[] = {[RKV_ROLE_UNKNOWN] = "none",
                                        [RKV_ROLE_SPARE] = "spare",
                                        [RKV_ROLE_REPLICA] = "replica",
                                        [RKV_ROLE_PRIMARY] = "primary"};
    uint32_t epoch, lease_ms = rkv_member_lease_ms(member, &epoch);
    struct rkv_health_report health = rkv_health_get(&member->health);
    /* Why it is not ready, or refuses writes, or else what it last failed to do. */
    struct rkv_error trouble = {"none"};
    if (rkv_member_check_ready(member, &trouble) == RKV_OK &&
        rkv_authority_check_copies(&member->ownership.authority, &trouble) == RKV_OK &&
        *health.trouble.text)
        trouble = health.trouble;
    char escaped[RKV_ERROR_BYTES];
    rkv_escape(escaped, sizeof escaped, (struct rkv_bytes){trouble.text, strlen(trouble.text)});
    struct rkv_repl_report report = rkv_repl_worker_report(member->turn.worker);
    struct rkv_positions positions = rkv_disk_positions(member->turn.disk);
    return rkv_format(out, capacity,
                      "cluster_address %s\ncluster_role %s\ncluster_state %s\ncluster_epoch %u\n"
                      "cluster_term %" PRIu64
                      "\ncluster_copies %u\ncluster_copies_required %u\ncluster_lease_left_ms %u\n"
                      "cluster_etcd %s\ncluster_trouble %s\nreplication_transport "
                      "%s\nreplication_pending_bytes %" PRIu64 "\nreplication_snapshots %" PRIu64
                      "\nreplication_log_catchups %" PRIu64 "\nreplication_dials %" PRIu64 "\n",
                      member->turn.address, roles[health.role], health.state, epoch, health.term,
                      health.copies, health.copies_required, lease_ms,
                      health.reaches_etcd ? "reachable" : "unreachable", escaped,
                      report.connected ? report.transport : "none",
                      positions.appended - positions.committed, report.snapshots,
                      report.log_catchups, report.dials);
}
