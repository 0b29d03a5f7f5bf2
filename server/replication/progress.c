#include "server/replication/progress.h"

#include <stdlib.h>
#include <strings.h>

#include "common/base/clock.h"
#include "server/runtime/report.h"
#include "server/storage/copies.h"

/* Writes start to wait for a follower only when it is this close, and under a lease behind. */
#define LAG_BYTES_MAX (4 * RKV_MIB)

/* A follower that stores a long value more slowly than this counts as stalled. */
#define SLOWEST_BYTES_PER_S (8 * RKV_MIB)

/* How far one replica has got, or the target of a move. It outlasts connections. */
struct rkv_progress_entry {
    char address[RKV_SHARD_NAME_BYTES]; /* empty if it is not in use */
    uint64_t in_sync_boot;              /* not 0 while etcd has it in sync */
    bool joining;                       /* writes wait for it, though etcd does not say so */
    uint64_t threshold;                 /* what was committed before writes began to wait for it */

    struct rkv_follower *follower;
    uint64_t boot;        /* of the latest follower */
    bool whole;           /* it has acknowledged something */
    uint64_t stopping_ns; /* when it said that it is stopping, or 0 */
    uint64_t acked;
    uint64_t reach;       /* while it is away: it will need the log from here, or from earlier */
    uint64_t promised_ns; /* from when its latest promise runs */
    uint64_t marker, marker_ns; /* what was committed a while ago, and when */
    const char *fault;          /* one that lasts until it connects again */
    const char *verdict;        /* why etcd was asked to drop it */
    uint64_t progress_ns; /* when it last stored something; in the future during a long value */
};

struct rkv_replica_progress {
    struct rkv_disk *disk;
    struct rkv_progress_listener listener;

    pthread_mutex_t mutex;
    uint64_t cluster, term; /* 0 unless it leads */
    uint32_t group, epoch;
    uint64_t attempt;      /* of a move of its slots to another shard, or 0 */
    bool slots[RKV_SLOTS]; /* which that takes */
    struct rkv_progress_entry entries[RKV_COPIES_MAX]; /* the last is the target's */
};

#define REPLICAS_MAX (RKV_COPIES_MAX - 1)
#define EACH_REPLICA(entry, progress)                                                              \
    for (struct rkv_progress_entry * (entry) = (progress)->entries;                                \
         (entry) < (progress)->entries + REPLICAS_MAX; (entry)++)

enum rkv_status rkv_progress_open(struct rkv_disk *disk, struct rkv_progress_listener listener,
                                  struct rkv_replica_progress **progress, struct rkv_error *error)
{
    *progress = malloc(sizeof **progress);
    if (!*progress)
        return rkv_fail(error, RKV_NO_RESOURCES, "no memory for the list of replicas");
    **progress = (struct rkv_replica_progress){
        .disk = disk, .listener = listener, .mutex = PTHREAD_MUTEX_INITIALIZER};
    return RKV_OK;
}

void rkv_progress_close(struct rkv_replica_progress *progress)
{
    free(progress);
}

static void alert(struct rkv_replica_progress *progress)
{
    progress->listener.alert(progress->listener.context);
}

/* Replicas that are out of sync count too, since `failover --force` may promote any of them. */
static void tell_promises(struct rkv_replica_progress *progress)
{
    uint64_t since_ns = UINT64_MAX;
    EACH_REPLICA(entry, progress)
    {
        bool counts = entry->in_sync_boot;
        counts |= *entry->address != '\0'; /* check: promises of all */
        if (counts)
            since_ns = rkv_min(since_ns, entry->promised_ns);
    }
    progress->listener.promised(progress->listener.context, since_ns);
}

static bool holds_back_commits(const struct rkv_progress_entry *entry)
{
    bool holds = entry->in_sync_boot;
    holds |= entry->joining; /* check: wait for a joining replica */
    return holds;
}

static uint64_t least_acked(struct rkv_replica_progress *progress)
{
    uint64_t least = RKV_NO_WATERMARK;
    EACH_REPLICA(entry, progress)
    if (holds_back_commits(entry))
        least = rkv_min(least, entry->acked);
    return least;
}

/* Returns what is committed already. */
static uint64_t set_watermark(struct rkv_replica_progress *progress)
{
    return rkv_disk_set_watermark(progress->disk, least_acked(progress));
}

static void wake(struct rkv_follower *follower)
{
    if (!follower->parked)
        return;
    follower->parked = false;
    follower->wake(follower);
}

static void dismiss(struct rkv_progress_entry *entry)
{
    struct rkv_follower *follower = entry->follower;
    if (!follower)
        return;
    if (follower->takes_snapshot && !entry->whole)
        entry->reach = 0;
    entry->follower = NULL;
    follower->entry = NULL;
    follower->dismissed = true;
    wake(follower);
}

static void vacate(struct rkv_progress_entry *entry)
{
    dismiss(entry);
    *entry = (struct rkv_progress_entry){0};
}

static struct rkv_progress_entry *entry_of(struct rkv_replica_progress *progress,
                                           const char *address)
{
    EACH_REPLICA(entry, progress)
    if (strcasecmp(entry->address, address) == 0)
        return entry;
    return NULL;
}

/* ---- Followers */

static void attach(struct rkv_progress_entry *entry, const struct rkv_follow *follow,
                   struct rkv_follower *follower)
{
    dismiss(entry);
    if (!holds_back_commits(entry)) {
        entry->whole = false;
        entry->acked = 0;
    }
    entry->follower = follower;
    entry->boot = follow->boot;
    entry->fault = NULL;
    entry->stopping_ns = 0;
    follower->heard_ns = entry->progress_ns = rkv_now_ns();
    follower->entry = entry;
}

static enum rkv_status attach_target(struct rkv_replica_progress *progress,
                                     const struct rkv_follow *follow, struct rkv_follower *follower,
                                     struct rkv_error *error)
{
    if (follow->attempt != progress->attempt)
        return rkv_fail(error, RKV_BUSY, "this server does not know of that move");
    follower->moving = follower->needs_pages = true;
    memcpy(follower->slots, progress->slots, sizeof follower->slots);
    /* Flushes are refused by now, so none lies beyond this. */
    follower->start = rkv_disk_positions(progress->disk).appended;
    vacate(&progress->entries[REPLICAS_MAX]);
    attach(&progress->entries[REPLICAS_MAX], follow, follower);
    return RKV_OK;
}

static enum rkv_status attach_replica(struct rkv_replica_progress *progress,
                                      const struct rkv_follow *follow, const char *address,
                                      struct rkv_follower *follower, struct rkv_error *error)
{
    struct rkv_progress_entry *entry = *address ? entry_of(progress, address) : NULL;
    /* Until it has read of a change of address, it would take the replica for another. */
    bool is_known = entry;
    is_known &= follow->epoch <= progress->epoch; /* check: address known */
    if (!is_known)
        return rkv_fail(error, RKV_BUSY, "this server does not know of that replica");
    follower->needs_pages =
        !rkv_disk_find_version(progress->disk, follow->version, &follower->start);
    if (follower->needs_pages)
        follower->start = rkv_disk_positions(progress->disk).committed;
    /* A snapshot would wipe a copy that etcd may yet promote, and a new run must not acknowledge
     * for the old one. */
    bool restarted = follow->boot != (entry->in_sync_boot ? entry->in_sync_boot : entry->boot);
    bool must_leave = false;
    must_leave |= restarted;             /* check: restarted replica leaves */
    must_leave |= follower->needs_pages; /* check: no snapshot in sync */
    if (holds_back_commits(entry) && must_leave) {
        /* The request may be a late one, from before the connection that the replica has now. Only
         * a new connection clears the fault, so that one must end. */
        dismiss(entry);
        entry->fault = restarted ? "it has restarted" : "its log has parted from this one";
        return rkv_fail(error, RKV_BUSY, "the replica must first leave the in-sync set");
    }
    attach(entry, follow, follower);
    return RKV_OK;
}

enum rkv_status rkv_progress_attach(struct rkv_replica_progress *progress,
                                    const struct rkv_follow *follow, const char *address,
                                    struct rkv_follower *follower, struct rkv_error *error)
{
    enum rkv_status status;
    rkv_lock(&progress->mutex);
    if (!progress->term || follow->cluster != progress->cluster ||
        follow->group != progress->group || follow->term != progress->term || !follow->boot)
        status = rkv_fail(error, RKV_BUSY, "this server is not that shard's primary just now");
    else if (follow->attempt)
        status = attach_target(progress, follow, follower, error);
    else
        status = attach_replica(progress, follow, address, follower, error);
    rkv_unlock(&progress->mutex);
    if (status != RKV_OK)
        alert(progress);
    return status;
}

void rkv_progress_detach(struct rkv_replica_progress *progress, struct rkv_follower *follower)
{
    rkv_lock(&progress->mutex);
    struct rkv_progress_entry *entry = follower->entry;
    if (entry) {
        entry->fault = "its connection has ended";
        dismiss(entry);
    }
    rkv_unlock(&progress->mutex);
    if (entry)
        alert(progress);
}

static bool has_more(const struct rkv_follower *follower, const struct rkv_positions *positions)
{
    return (follower->moving ? positions->committed : positions->appended) > follower->position;
}

bool rkv_progress_park(struct rkv_replica_progress *progress, struct rkv_follower *follower,
                       uint64_t position)
{
    rkv_lock(&progress->mutex);
    struct rkv_positions positions = rkv_disk_positions(progress->disk);
    follower->position = position;
    bool parked = follower->parked = follower->entry && !has_more(follower, &positions);
    rkv_unlock(&progress->mutex);
    return parked;
}

void rkv_progress_notice(struct rkv_replica_progress *progress)
{
    rkv_lock(&progress->mutex);
    struct rkv_positions positions = rkv_disk_positions(progress->disk);
    for (unsigned i = 0; i < RKV_COPIES_MAX; i++) {
        struct rkv_follower *follower = progress->entries[i].follower;
        if (follower && has_more(follower, &positions))
            wake(follower);
    }
    rkv_unlock(&progress->mutex);
}

void rkv_progress_acknowledge(struct rkv_replica_progress *progress, struct rkv_follower *follower,
                              uint64_t position)
{
    rkv_lock(&progress->mutex);
    struct rkv_progress_entry *entry = follower->entry;
    bool first = entry && !entry->whole;
    if (entry) {
        entry->whole = true;
        entry->reach = entry->acked = rkv_max(entry->acked, position);
        entry->progress_ns = rkv_max(entry->progress_ns, rkv_now_ns());
        if (holds_back_commits(entry))
            set_watermark(progress);
    }
    rkv_unlock(&progress->mutex);
    if (first)
        alert(progress);
}

void rkv_progress_note_promise(struct rkv_replica_progress *progress, struct rkv_follower *follower,
                               uint64_t since_ns)
{
    rkv_lock(&progress->mutex);
    struct rkv_progress_entry *entry = follower->entry;
    if (entry) {
        entry->promised_ns = rkv_max(entry->promised_ns, since_ns);
        tell_promises(progress);
    }
    rkv_unlock(&progress->mutex);
}

void rkv_progress_note_stopping(struct rkv_replica_progress *progress,
                                struct rkv_follower *follower)
{
    rkv_lock(&progress->mutex);
    struct rkv_progress_entry *entry = follower->entry;
    if (entry && !entry->stopping_ns) {
        entry->stopping_ns = rkv_now_ns();
        entry->fault = "it is stopping";
    }
    rkv_unlock(&progress->mutex);
    alert(progress);
}

void rkv_progress_allow_for(struct rkv_replica_progress *progress, struct rkv_follower *follower,
                            uint64_t bytes)
{
    rkv_lock(&progress->mutex);
    if (follower->entry)
        follower->entry->progress_ns = rkv_now_ns() + bytes * RKV_NS_PER_S / SLOWEST_BYTES_PER_S;
    rkv_unlock(&progress->mutex);
}

bool rkv_progress_is_in_sync(struct rkv_replica_progress *progress,
                             const struct rkv_follower *follower)
{
    rkv_lock(&progress->mutex);
    bool in_sync = follower->entry && follower->entry->in_sync_boot;
    rkv_unlock(&progress->mutex);
    return in_sync;
}

uint64_t rkv_progress_first_needed(struct rkv_replica_progress *progress, uint64_t earliest)
{
    uint64_t first = UINT64_MAX;
    rkv_lock(&progress->mutex);
    for (unsigned i = 0; i < RKV_COPIES_MAX; i++) {
        const struct rkv_progress_entry *entry = &progress->entries[i];
        if (entry->follower && entry->follower->needs_pages && !entry->whole)
            first = rkv_min(first, entry->follower->cursor);
        else if (entry->follower || (*entry->address && entry->reach >= earliest))
            first = rkv_min(first, entry->acked);
    }
    rkv_unlock(&progress->mutex);
    return first;
}

static bool is_fit(const struct rkv_progress_entry *entry)
{
    return entry->in_sync_boot && entry->follower && !entry->fault;
}

bool rkv_progress_sound_copies(struct rkv_replica_progress *progress,
                               struct rkv_sound_copies *copies)
{
    rkv_lock(&progress->mutex);
    bool leads = progress->term;
    copies->shard = (struct rkv_shard_identity){progress->cluster, progress->group};
    copies->count = 0;
    EACH_REPLICA(entry, progress)
    if (is_fit(entry))
        memcpy(copies->addresses[copies->count++], entry->address, sizeof entry->address);
    rkv_unlock(&progress->mutex);
    return leads;
}

/* ---- Decisions */

static const struct rkv_replica *find_replica(const struct rkv_replica_group *group,
                                              const char *address)
{
    for (unsigned i = 0; i < group->count; i++)
        if (i != group->primary && strcasecmp(group->replicas[i].address, address) == 0)
            return &group->replicas[i];
    return NULL;
}

static void track_replica(struct rkv_replica_progress *progress, const struct rkv_replica *replica)
{
    struct rkv_progress_entry *entry = entry_of(progress, replica->address);
    /* Members have changed addresses, and what it knows of this one is of another directory. */
    if (entry && replica->boot && replica->boot != entry->in_sync_boot &&
        replica->boot != entry->boot) {
        vacate(entry);
        entry = NULL;
    }
    if (!entry) {
        entry = entry_of(progress, "");
        RKV_ASSERT(entry);
        memcpy(entry->address, replica->address, sizeof entry->address);
        entry->reach = rkv_disk_positions(progress->disk).appended;
        entry->progress_ns = rkv_now_ns();
    } else if (replica->boot && !entry->in_sync_boot) {
        rkv_report(RKV_INFO, "the replica %s is in sync", replica->address);
    } else if (!replica->boot && entry->in_sync_boot && entry->verdict) {
        rkv_report(RKV_WARNING, "the replica %s is out of sync: %s", replica->address,
                   entry->verdict);
    }
    entry->in_sync_boot = replica->boot;
    entry->joining &= !replica->boot;
    if (entry->stopping_ns && !holds_back_commits(entry))
        dismiss(entry);
}

void rkv_progress_update(struct rkv_replica_progress *progress, uint64_t cluster, uint32_t epoch,
                         const struct rkv_replica_group *group, uint64_t attempt,
                         const bool slots[RKV_SLOTS])
{
    rkv_lock(&progress->mutex);
    progress->cluster = cluster;
    progress->epoch = epoch;
    progress->group = group->id;
    progress->term = group->term;
    EACH_REPLICA(entry, progress)
    if (!find_replica(group, entry->address))
        vacate(entry);
    for (unsigned i = 0; i < group->count; i++)
        if (i != group->primary)
            track_replica(progress, &group->replicas[i]);

    if (attempt != progress->attempt) {
        vacate(&progress->entries[REPLICAS_MAX]);
        memcpy(progress->slots, slots, sizeof progress->slots);
        progress->attempt = attempt;
    }
    set_watermark(progress);
    tell_promises(progress);
    rkv_unlock(&progress->mutex);
}

void rkv_progress_clear(struct rkv_replica_progress *progress)
{
    rkv_lock(&progress->mutex);
    progress->term = progress->attempt = 0;
    for (unsigned i = 0; i < RKV_COPIES_MAX; i++)
        vacate(&progress->entries[i]);
    rkv_unlock(&progress->mutex);
}

/* NULL if nothing is wrong. */
static const char *diagnose(struct rkv_progress_entry *entry, const struct rkv_positions *positions,
                            uint64_t lease_ns)
{
    uint64_t now_ns = rkv_now_ns(), patience_ns = rkv_patience_ns(lease_ns);
    if (entry->fault)
        return entry->fault;
    if (!entry->follower)
        return now_ns > entry->progress_ns + patience_ns ? "it has not connected" : NULL;
    if (now_ns > entry->follower->heard_ns + patience_ns)
        return "it has fallen silent";
    if (entry->acked >= positions->appended)
        entry->progress_ns = now_ns;
    return now_ns > entry->progress_ns + 3 * patience_ns ? "it has stopped storing writes" : NULL;
}

static bool keeps_up(struct rkv_progress_entry *entry, const struct rkv_positions *positions,
                     uint64_t lease_ns)
{
    if (!entry->follower || !entry->whole || diagnose(entry, positions, lease_ns))
        return false;
    if (entry->joining || entry->acked >= positions->committed)
        return true;
    /* Bytes alone do not tell, since a long value takes few of the log's. */
    uint64_t now_ns = rkv_now_ns();
    bool reached = entry->acked >= entry->marker, late = now_ns > entry->marker_ns + lease_ns;
    if (reached || late) {
        entry->marker = positions->committed;
        entry->marker_ns = now_ns;
    }
    return reached && !late && entry->acked + LAG_BYTES_MAX >= positions->committed;
}

/* Returns the boot that the cluster config should give the replica: 0 for out of sync. */
static uint64_t judge(struct rkv_replica_progress *progress, struct rkv_progress_entry *entry,
                      uint64_t lease_ns)
{
    struct rkv_positions positions = rkv_disk_positions(progress->disk);
    if (entry->in_sync_boot) {
        entry->verdict = diagnose(entry, &positions, lease_ns);
        return entry->verdict ? 0 : entry->in_sync_boot;
    }
    bool was_joining = entry->joining;
    entry->joining = keeps_up(entry, &positions, lease_ns);
    if (entry->joining != was_joining)
        entry->threshold = set_watermark(progress);
    bool has_all = entry->joining;
    has_all &= entry->acked >= entry->threshold; /* check: caught up to join */
    return has_all ? entry->boot : 0;
}

bool rkv_progress_review(struct rkv_replica_progress *progress, struct rkv_replica_group *draft,
                         uint64_t lease_ns)
{
    bool changed = false;
    rkv_lock(&progress->mutex);
    for (unsigned i = 0; i < draft->count; i++) {
        if (i == draft->primary)
            continue;
        struct rkv_replica *replica = &draft->replicas[i];
        struct rkv_progress_entry *entry = entry_of(progress, replica->address);
        RKV_ASSERT(entry);
        uint64_t boot = judge(progress, entry, lease_ns);
        changed |= boot != replica->boot;
        replica->boot = boot;
    }
    rkv_unlock(&progress->mutex);
    return changed;
}

bool rkv_progress_has_stopping(struct rkv_replica_progress *progress, uint64_t lease_ns)
{
    bool any = false;
    rkv_lock(&progress->mutex);
    EACH_REPLICA(entry, progress)
    any |= holds_back_commits(entry) && entry->follower && entry->stopping_ns &&
           rkv_now_ns() < entry->stopping_ns + lease_ns;
    rkv_unlock(&progress->mutex);
    return any;
}

bool rkv_progress_is_fit(struct rkv_replica_progress *progress, const char *address)
{
    rkv_lock(&progress->mutex);
    const struct rkv_progress_entry *entry = entry_of(progress, address);
    bool fit = entry && is_fit(entry);
    rkv_unlock(&progress->mutex);
    return fit;
}

bool rkv_progress_all_have(struct rkv_replica_progress *progress, uint64_t position)
{
    rkv_lock(&progress->mutex);
    bool have = least_acked(progress) >= position;
    rkv_unlock(&progress->mutex);
    return have;
}

bool rkv_progress_target_is_ready(struct rkv_replica_progress *progress, uint64_t lease_ns,
                                  uint64_t *position)
{
    rkv_lock(&progress->mutex);
    struct rkv_positions positions = rkv_disk_positions(progress->disk);
    struct rkv_progress_entry *entry = &progress->entries[REPLICAS_MAX];
    bool ready = entry->joining = keeps_up(entry, &positions, lease_ns);
    *position = entry->acked;
    rkv_unlock(&progress->mutex);
    return ready;
}
