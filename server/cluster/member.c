#include "server/cluster/member.h"

#include <ctype.h>
#include <inttypes.h>
#include <sodium.h>
#include <stdlib.h>

#include "common/base/text.h"
#include "server/cluster/decider.h"
#include "server/runtime/report.h"
#include "server/runtime/thread.h"
#include "server/storage/copies.h"

/* A server that is stopping lets the writes under way finish: for a lease, within these bounds. */
#define FINISH_NS_MIN (500 * RKV_NS_PER_MS)
#define FINISH_NS_MAX (5 * RKV_NS_PER_S)

struct rkv_member {
    struct rkv_decider decider;
    struct rkv_registry *registry;
    struct rkv_admin *admin;
    struct rkv_repairer *_Atomic repairer; /* the disk's threads run before there is one */
    struct rkv_sleeper sleeper;
};

/* ---- Its thread, which does what the decider says */

static void sleep_until(struct rkv_member *member, const struct rkv_member_action *action)
{
    uint64_t due_ns = action->due_ns;
    for (uint64_t now_ns; (now_ns = rkv_now_ns()) < due_ns; due_ns = action->earliest_ns)
        rkv_sleeper_sleep(&member->sleeper, (due_ns - now_ns - 1) / RKV_NS_PER_MS + 1);
}

static enum rkv_status carry_out(struct rkv_member *member, const struct rkv_member_action *action,
                                 struct rkv_error *error)
{
    struct rkv_turn *turn = &member->decider.turn;
    switch (action->kind) {
    case RKV_ACTION_SLEEP:
        sleep_until(member, action);
        break;
    case RKV_ACTION_READ:
        return rkv_registry_read(member->registry, action->address_count ? action->addresses : NULL,
                                 action->address_count, action->timeout_ms, &turn->view, error);
    case RKV_ACTION_SAVE_IDENTITY:
        return rkv_identity_write(turn->settings->data_dir, action->identity, error);
    case RKV_ACTION_SWAP:
        return rkv_registry_swap(member->registry, &turn->view, &turn->draft, action->timeout_ms,
                                 error);
    case RKV_ACTION_RENEW:
        return rkv_registry_renew(member->registry, action->timeout_ms, error);
    case RKV_ACTION_ANNOUNCE:
        return rkv_registry_announce(member->registry, &action->presence, action->ttl_s,
                                     action->timeout_ms, error);
    case RKV_ACTION_STOP:
        break;
    }
    return RKV_OK;
}

static void *run(void *argument)
{
    struct rkv_member *member = argument;
    struct rkv_error error = {""};
    for (enum rkv_status status = RKV_OK;;) {
        const struct rkv_member_action *action = rkv_decide(&member->decider, status, &error);
        if (action->kind == RKV_ACTION_STOP)
            return NULL;
        status = carry_out(member, action, &error);
    }
}

/* ---- What replication and the disk call */

static void alert(void *context)
{
    struct rkv_member *member = context;
    rkv_sleeper_wake(&member->sleeper);
}

static void promised(void *context, uint64_t since_ns)
{
    struct rkv_member *member = context;
    rkv_ownership_note_promises(&member->decider.ownership, since_ns);
}

static enum rkv_status screen(void *context, struct rkv_bytes key, struct rkv_error *error)
{
    const struct rkv_member *member = context;
    return rkv_authority_check_write(&member->decider.ownership.authority, key, error);
}

static void moved(void *context)
{
    const struct rkv_member *member = context;
    if (member->decider.turn.progress)
        rkv_progress_notice(member->decider.turn.progress);
    if (member->decider.turn.worker)
        rkv_repl_worker_notice(member->decider.turn.worker);
}

static uint64_t first_needed(void *context, uint64_t earliest)
{
    const struct rkv_member *member = context;
    return rkv_progress_first_needed(member->decider.turn.progress, earliest);
}

static bool damaged(void *context, struct rkv_bytes key, struct rkv_disk_job *job,
                    const char *cause)
{
    struct rkv_repairer *repairer = rkv_member_repairer(context);
    return repairer && rkv_repairer_note_damage(repairer, key, job, cause);
}

/* Which slots a backup may have. A replica must have read etcd within a lease, since its primary
 * deletes the keys of slots a lease after it has given them away. A primary knows of that first. */
static enum rkv_status backup_slots(void *context, bool *slots, struct rkv_error *error)
{
    struct rkv_member *member = context;
    struct rkv_health_report health = rkv_health_get(&member->decider.health);
    if (strcmp(health.state, "stranger") == 0) {
        memset(slots, true, RKV_SLOTS);
        return RKV_OK;
    }
    if (health.role == RKV_ROLE_SPARE)
        return rkv_fail(error, RKV_INVALID,
                        "this server is in no shard, so it has no keys to back up");
    if (health.role != RKV_ROLE_PRIMARY && rkv_now_ns() >= health.view_until_ns)
        return rkv_fail(error, RKV_UNAVAILABLE,
                        "this server cannot tell which keys to back up until etcd answers it");
    if (!rkv_ownership_shard_slots(&member->decider.ownership, slots))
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
    size_t length = 0;
    while (isalnum((unsigned char)config->zone[length]) ||
           (config->zone[length] && strchr("-_.", config->zone[length])))
        length++;
    if (config->zone[length] || length >= RKV_ZONE_BYTES)
        return rkv_fail(error, RKV_INVALID, "--zone is up to %d letters, digits, '-', '_' or '.'",
                        RKV_ZONE_BYTES - 1);
    struct rkv_registry_options etcd = etcd_options(config);
    return rkv_registry_check(&etcd, error);
}

enum rkv_status rkv_member_open(const struct rkv_config *config, const char *address,
                                struct rkv_member **member, struct rkv_error *error)
{
    struct rkv_member *made = calloc(1, sizeof *made);
    if (!made)
        return rkv_fail(error, RKV_NO_RESOURCES, "no memory for the cluster's state");
    uint64_t boot;
    randombytes_buf(&boot, sizeof boot);
    rkv_decider_init(&made->decider, config, address, boot | 1);
    rkv_sleeper_init(&made->sleeper);
    struct rkv_registry_options etcd = etcd_options(config);
    struct rkv_node_identity identity;
    enum rkv_status status = rkv_registry_open(&etcd, &made->registry, error);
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
    const struct rkv_config *settings = member->decider.turn.settings;
    return (struct rkv_disk_sharing){.backlog_bytes = settings->backlog_size,
                                     .context = member,
                                     .screen = screen,
                                     .moved = moved,
                                     .backup_slots = backup_slots,
                                     .archive_bytes = settings->backlog_disk_size,
                                     .first_needed = first_needed,
                                     .damaged = damaged};
}

enum rkv_status rkv_member_attach(struct rkv_member *member, struct rkv_disk *disk,
                                  struct rkv_engine *engine, struct rkv_error *error)
{
    struct rkv_turn *turn = &member->decider.turn;
    turn->disk = disk;
    turn->engine = engine;
    struct rkv_node_identity identity;
    enum rkv_status status = rkv_identity_read(turn->settings->data_dir, &identity, error);
    if (status != RKV_OK)
        return status;
    rkv_assignment_load(&member->decider.assignment, turn, &identity);
    struct rkv_repl_worker_options worker = {turn->settings, turn->address, disk,           engine,
                                             alert,          member,        &turn->promises};
    status = rkv_progress_open(disk, (struct rkv_progress_listener){alert, promised, member},
                               &turn->progress, error);
    if (status == RKV_OK)
        status = rkv_repl_worker_open(&worker, &turn->worker, error);
    struct rkv_repairer *repairer = NULL;
    if (status == RKV_OK)
        status = rkv_repairer_open(&worker, turn->progress, turn->worker, &repairer, error);
    member->repairer = repairer;
    return status;
}

enum rkv_status rkv_member_start(struct rkv_member *member, struct rkv_error *error)
{
    rkv_report(RKV_INFO, "a member of the cluster \"%s\", known as %s",
               member->decider.turn.settings->cluster_name, member->decider.turn.address);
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
    member->decider.turn.stopping = true;
    rkv_sleeper_wake(&member->sleeper);
    rkv_thread_join(&member->sleeper.thread);

    /* Writes that have begun get their answers: those that this server took, if its replicas are
     * there, or those that its primary took. */
    rkv_ownership_stop_serving(&member->decider.ownership);
    uint64_t finish_ns =
        rkv_min(rkv_max(rkv_turn_lease_ns(&member->decider.turn), FINISH_NS_MIN), FINISH_NS_MAX);
    rkv_repl_worker_leave(member->decider.turn.worker, finish_ns);
    rkv_repl_worker_assign(member->decider.turn.worker, NULL);
    await_commit(member->decider.turn.disk, rkv_now_ns() + finish_ns);
    rkv_primary_stand_down(&member->decider.primary);
    rkv_repairer_stop(member->repairer);
    struct rkv_error error;
    if (rkv_registry_withdraw(member->registry, rkv_turn_timeout_ms(&member->decider.turn),
                              &error) != RKV_OK)
        rkv_report(RKV_WARNING, "etcd was not told of the shutdown: %s", error.text);
    while (!rkv_repl_worker_report(member->decider.turn.worker).ended)
        rkv_nap();
    await_commit(member->decider.turn.disk, UINT64_MAX);
    rkv_repl_worker_stop(member->decider.turn.worker);
}

void rkv_member_close(struct rkv_member *member)
{
    if (!member)
        return;
    rkv_repairer_close(member->repairer);
    rkv_repl_worker_close(member->decider.turn.worker);
    rkv_progress_close(member->decider.turn.progress);
    rkv_admin_close(member->admin);
    rkv_registry_close(member->registry);
    free(member);
}

/* ---- For any thread */

enum rkv_status rkv_member_check_ready(struct rkv_member *member, struct rkv_error *why)
{
    return rkv_health_check_ready(&member->decider.health, &member->decider.ownership.authority,
                                  why);
}

bool rkv_member_hears_etcd(struct rkv_member *member)
{
    return rkv_now_ns() < rkv_health_get(&member->decider.health).fresh_until_ns;
}

enum rkv_role rkv_member_role(struct rkv_member *member)
{
    return rkv_health_get(&member->decider.health).role;
}

struct rkv_error rkv_member_etcd_fault(struct rkv_member *member)
{
    return rkv_health_get(&member->decider.health).etcd_fault;
}

struct rkv_authority *rkv_member_authority(struct rkv_member *member)
{
    return &member->decider.ownership.authority;
}

const struct rkv_membership *rkv_member_lock_map(struct rkv_member *member)
{
    rkv_lock(&member->decider.ownership.mutex);
    return member->decider.ownership.membership.map.epoch ? &member->decider.ownership.membership
                                                          : NULL;
}

void rkv_member_unlock_map(struct rkv_member *member)
{
    rkv_unlock(&member->decider.ownership.mutex);
}

const char *rkv_member_address(const struct rkv_member *member)
{
    return member->decider.turn.address;
}

uint32_t rkv_member_grant_lease_ms(struct rkv_member *member, uint32_t *epoch)
{
    return rkv_ownership_grant_lease_ms(&member->decider.ownership, epoch);
}

struct rkv_replica_lease rkv_member_grant_replica_lease(struct rkv_member *member)
{
    return rkv_ownership_grant_replica_lease(&member->decider.ownership,
                                             member->decider.turn.engine);
}

struct rkv_admin *rkv_member_admin(const struct rkv_member *member)
{
    return member->admin;
}

struct rkv_replica_progress *rkv_member_progress(const struct rkv_member *member)
{
    return member->decider.turn.progress;
}

struct rkv_repairer *rkv_member_repairer(const struct rkv_member *member)
{
    return member->repairer;
}

size_t rkv_member_stats(struct rkv_member *member, char *out, size_t capacity)
{
    static const char *const roles[] = {[RKV_ROLE_UNKNOWN] = "none",
                                        [RKV_ROLE_SPARE] = "spare",
                                        [RKV_ROLE_REPLICA] = "replica",
                                        [RKV_ROLE_PRIMARY] = "primary"};
    uint32_t epoch, lease_ms = rkv_ownership_lease_left_ms(&member->decider.ownership, &epoch);
    struct rkv_health_report health = rkv_health_get(&member->decider.health);
    /* Why it is not ready, or refuses writes, or else what it last failed to do. */
    struct rkv_error trouble = {"none"};
    if (rkv_member_check_ready(member, &trouble) == RKV_OK &&
        rkv_authority_check_copies(&member->decider.ownership.authority, &trouble) == RKV_OK &&
        *health.trouble.text)
        trouble = health.trouble;
    char escaped[RKV_ERROR_BYTES];
    rkv_escape(escaped, sizeof escaped, (struct rkv_bytes){trouble.text, strlen(trouble.text)});
    struct rkv_repl_report report = rkv_repl_worker_report(member->decider.turn.worker);
    struct rkv_positions positions = rkv_disk_positions(member->decider.turn.disk);
    size_t used = rkv_repairer_stats(member->repairer, out, capacity);
    return used +
           rkv_format(out + used, capacity - used,
                      "cluster_address %s\ncluster_role %s\ncluster_state %s\ncluster_epoch %u\n"
                      "cluster_term %" PRIu64
                      "\ncluster_copies %u\ncluster_copies_required %u\ncluster_lease_left_ms %u\n"
                      "cluster_etcd %s\ncluster_trouble %s\nreplication_transport "
                      "%s\nreplication_pending_bytes %" PRIu64 "\nreplication_snapshots %" PRIu64
                      "\nreplication_log_catchups %" PRIu64 "\nreplication_dials %" PRIu64 "\n",
                      member->decider.turn.address, roles[health.role], health.state, epoch,
                      health.term, health.copies, health.copies_required, lease_ms,
                      health.reaches_etcd ? "reachable" : "unreachable", escaped,
                      report.connected ? report.transport : "none",
                      positions.appended - positions.committed, report.snapshots,
                      report.log_catchups, report.dials);
}
