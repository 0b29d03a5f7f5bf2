/* The member's life, and what other threads ask of it. */
#include <inttypes.h>
#include <stdlib.h>

#include "common/base/text.h"
#include "server/cache/arena.h"
#include "server/cluster/member/state.h"
#include "server/runtime/report.h"

#define FINISH_MS_MAX 500

static void alert(void *context)
{
    struct rkv_member *member = context;
    rkv_lock(&member->mutex);
    member->wanted = true;
    rkv_wake_one(&member->alerted);
    rkv_unlock(&member->mutex);
}

static enum rkv_status screen(void *context, struct rkv_bytes key, struct rkv_error *error)
{
    const struct rkv_member *member = context;
    return rkv_authority_check_write(&member->authority, key, error);
}

static void moved(void *context)
{
    const struct rkv_member *member = context;
    if (member->progress)
        rkv_progress_notice(member->progress);
    if (member->worker)
        rkv_repl_worker_notice(member->worker);
}

/* A replica must have read etcd within a lease, since its primary deletes the keys of slots a
 * lease after it has given them away. A primary knows of that first. */
static enum rkv_status backup_slots(void *context, bool *slots, struct rkv_error *error)
{
    struct rkv_member *member = context;
    rkv_lock(&member->mutex);
    enum rkv_role role = member->standing.role;
    bool is_stranger = strcmp(member->standing.state, "stranger") == 0;
    bool is_fresh = rkv_now_ns() < member->standing.fresh_until_ns, in_sync = member->in_sync;
    for (unsigned slot = 0; slot < RKV_SLOTS; slot++)
        slots[slot] = is_stranger || member->shard_slots[slot];
    rkv_unlock(&member->mutex);
    if (is_stranger)
        return RKV_OK;
    if (role == RKV_ROLE_SPARE)
        return rkv_fail(error, RKV_INVALID,
                        "this server is in no shard, so it has no keys to back up");
    if (role != RKV_ROLE_PRIMARY && !is_fresh)
        return rkv_fail(error, RKV_UNAVAILABLE,
                        "this server cannot tell which keys to back up until etcd answers it");
    if (!in_sync)
        return rkv_fail(error, RKV_UNAVAILABLE,
                        "this replica is not in sync, so its keys may be out of date; back up its "
                        "primary");
    return RKV_OK;
}

enum rkv_status rkv_member_open(const struct rkv_config *config, const char *address,
                                struct rkv_member **member, struct rkv_error *error)
{
    struct rkv_member *made = calloc(1, sizeof *made);
    if (!made)
        return rkv_fail(error, RKV_NO_RESOURCES, "no memory for the cluster's state");
    made->settings = config;
    rkv_format(made->address, sizeof made->address, "%s", address);
    made->authority.required_by_setting = config->min_copies;
    made->standing = (struct rkv_standing){.state = "waiting"};
    rkv_mutex_init(&made->mutex);
    rkv_condition_init(&made->alerted);
    struct rkv_registry_options etcd = {.endpoints = config->etcd,
                                        .name = config->cluster_name,
                                        .ca_file = config->etcd_ca_file,
                                        .cert_file = config->etcd_cert_file,
                                        .key_file = config->etcd_key_file,
                                        .user = config->etcd_user,
                                        .password_file = config->etcd_password_file};
    enum rkv_status status = rkv_registry_open(&etcd, &made->registry, error);
    if (status == RKV_OK)
        status = rkv_admin_open(&etcd, &made->admin, error);
    if (status == RKV_OK)
        status = rkv_random(&made->boot, sizeof made->boot, error);
    if (status == RKV_OK)
        status = rkv_identity_read(config->data_dir, &made->identity, error);
    if (status != RKV_OK) {
        rkv_member_close(made);
        return status;
    }
    made->boot |= 1;
    rkv_server_clock_step(made->identity.skew_ms);
    *member = made;
    return RKV_OK;
}

struct rkv_disk_sharing rkv_member_sharing(struct rkv_member *member)
{
    return (struct rkv_disk_sharing){.backlog_bytes = member->settings->backlog_size,
                                     .context = member,
                                     .screen = screen,
                                     .moved = moved,
                                     .backup_slots = backup_slots};
}

enum rkv_status rkv_member_attach(struct rkv_member *member, struct rkv_disk *disk,
                                  struct rkv_engine *engine, struct rkv_error *error)
{
    member->disk = disk;
    member->engine = engine;
    member->has_keys = rkv_disk_keys(disk) > 0;
    struct rkv_repl_worker_options worker = {member->settings, member->address, disk,
                                             engine,           alert,           member};
    /* Again, now that the directory is locked against whoever wrote them. */
    enum rkv_status status =
        rkv_identity_read(member->settings->data_dir, &member->identity, error);
    if (status == RKV_OK)
        status = rkv_progress_open(disk, alert, member, &member->progress, error);
    return status == RKV_OK ? rkv_repl_worker_open(&worker, &member->worker, error) : status;
}

enum rkv_status rkv_member_start(struct rkv_member *member, struct rkv_error *error)
{
    rkv_report(RKV_INFO, "a member of the cluster \"%s\", known as %s",
               member->settings->cluster_name, member->address);
    return rkv_thread_start(&member->thread, "rkv-member", rkv_member_run, member, error);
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
    if (!member || !member->thread.started)
        return;
    rkv_lock(&member->mutex);
    member->stopping = true;
    rkv_wake_one(&member->alerted);
    rkv_unlock(&member->mutex);
    rkv_thread_join(&member->thread);

    /* Writes that have begun get their answers, if the replicas are there. */
    member->authority.until_ns = 0;
    rkv_repl_worker_assign(member->worker, NULL);
    await_commit(member->disk, rkv_now_ns() + FINISH_MS_MAX * RKV_NS_PER_MS);
    rkv_stand_down(member);
    struct rkv_error error;
    if (rkv_registry_withdraw(member->registry, rkv_etcd_timeout_ms(member), &error) != RKV_OK)
        rkv_report(RKV_WARNING, "etcd was not told of the shutdown: %s", error.text);
    await_commit(member->disk, UINT64_MAX);
    rkv_repl_worker_stop(member->worker);
}

void rkv_member_close(struct rkv_member *member)
{
    if (!member)
        return;
    rkv_repl_worker_close(member->worker);
    rkv_progress_close(member->progress);
    rkv_admin_close(member->admin);
    rkv_registry_close(member->registry);
    free(member);
}

const struct rkv_authority *rkv_member_authority(const struct rkv_member *member)
{
    return &member->authority;
}

const struct rkv_membership *rkv_member_lock_map(struct rkv_member *member)
{
    rkv_lock(&member->mutex);
    return member->membership.map.epoch ? &member->membership : NULL;
}

void rkv_member_unlock_map(struct rkv_member *member)
{
    rkv_unlock(&member->mutex);
}

const char *rkv_member_address(const struct rkv_member *member)
{
    return member->address;
}

uint32_t rkv_member_lease_ms(struct rkv_member *member, uint32_t *epoch)
{
    rkv_lock(&member->mutex);
    uint64_t until_ns = member->authority.until_ns;
    *epoch = member->membership.map.epoch;
    rkv_unlock(&member->mutex);
    uint64_t left_ns = until_ns - rkv_min(until_ns, rkv_now_ns());
    return (uint32_t)((left_ns - left_ns / RKV_LEASE_DRIFT_PARTS) / RKV_NS_PER_MS);
}

struct rkv_admin *rkv_member_admin(const struct rkv_member *member)
{
    return member->admin;
}

struct rkv_replica_progress *rkv_member_progress(const struct rkv_member *member)
{
    return member->progress;
}

size_t rkv_member_stats(struct rkv_member *member, char *out, size_t capacity)
{
    static const char *const roles[] = {[RKV_ROLE_UNKNOWN] = "none",
                                        [RKV_ROLE_SPARE] = "spare",
                                        [RKV_ROLE_REPLICA] = "replica",
                                        [RKV_ROLE_PRIMARY] = "primary"};
    uint32_t epoch, lease_ms = rkv_member_lease_ms(member, &epoch);
    rkv_lock(&member->mutex);
    struct rkv_standing standing = member->standing;
    rkv_unlock(&member->mutex);
    struct rkv_error trouble = {"none"};
    rkv_member_find_trouble(member, &trouble);
    char escaped[RKV_ERROR_BYTES];
    rkv_escape(escaped, sizeof escaped, (struct rkv_bytes){trouble.text, strlen(trouble.text)});
    struct rkv_repl_report progress = rkv_repl_worker_report(member->worker);
    struct rkv_positions positions = rkv_disk_positions(member->disk);
    return rkv_format(out, capacity,
                      "cluster_address %s\ncluster_role %s\ncluster_state %s\ncluster_epoch %u\n"
                      "cluster_term %" PRIu64
                      "\ncluster_copies %u\ncluster_copies_required %u\ncluster_lease_left_ms %u\n"
                      "cluster_etcd %s\ncluster_trouble %s\nreplication_transport "
                      "%s\nreplication_pending_bytes %" PRIu64 "\nreplication_snapshots %" PRIu64
                      "\nreplication_log_catchups %" PRIu64 "\nreplication_dials %" PRIu64 "\n",
                      member->address, roles[standing.role], standing.state, epoch, standing.term,
                      standing.copies, standing.copies_required, lease_ms,
                      standing.reaches_etcd ? "reachable" : "unreachable", escaped,
                      progress.connected ? progress.transport : "none",
                      positions.appended - positions.committed, progress.snapshots,
                      progress.log_catchups, progress.dials);
}
