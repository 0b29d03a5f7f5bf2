/* A term as a shard's primary. Its lease runs from when it asked etcd a question whose answer still
 * named it. A successor is named later than that, and so outwaits it. */
#include <inttypes.h>

#include "server/cluster/member/state.h"
#include "server/runtime/report.h"

/* Expired keys stay on the disk this long, for the retimes that are still on their way. */
#define REAPING_DELAY_MS 5000

#define YIELD_MS_MAX 1000

#define ERA_VERSIONS ((uint64_t)1 << RKV_ERA_SHIFT)

/* ---- Slots and the lease */

static uint64_t versions_left(const struct rkv_member *member)
{
    uint64_t end = (member->primary.era + 1) << RKV_ERA_SHIFT;
    return end - rkv_min(rkv_disk_positions(member->disk).version, end);
}

/* Before a slot turns foreign. Its new owner reads etcd several times within this. */
static void yield_slots(struct rkv_member *member)
{
    member->authority.yielded_ns =
        rkv_now_ns() + rkv_min(rkv_lease_ns(member) / 3, YIELD_MS_MAX * RKV_NS_PER_MS);
}

/* Notes the slots that have changed hands. */
static void compare_slots(struct rkv_member *member)
{
    struct rkv_primary *primary = &member->primary;
    bool lost = false;
    if (rkv_now_ns() >= primary->gained_ns)
        memset(primary->gained, 0, sizeof primary->gained);
    for (unsigned slot = 0; slot < RKV_SLOTS; slot++) {
        bool has = member->view.config.owners[slot] == primary->group;
        if (has == (member->authority.slots[slot] != RKV_SLOT_FOREIGN))
            continue;
        lost |= !has;
        primary->gained[slot] = has;
        if (has)
            primary->gained_ns = rkv_leases_end_ns(member);
    }
    if (lost) {
        primary->lost_ns = rkv_leases_end_ns(member);
        yield_slots(member);
    }
    /* Warming passes over foreign keys, and then readers would take them for absent. */
    if (lost || rkv_is_importing(member))
        rkv_engine_stop_warming(member->engine);
}

static enum rkv_slot_state state_of(const struct rkv_member *member, unsigned slot)
{
    const struct rkv_primary *primary = &member->primary;
    const struct rkv_cluster_config *config = &member->view.config;
    if (!primary->term || config->owners[slot] != primary->group)
        return RKV_SLOT_FOREIGN;
    bool sealed = primary->sealed && primary->sealed == config->move.attempt &&
                  config->move.slots[slot] && config->move.from == primary->group;
    return sealed || primary->gained[slot] ? RKV_SLOT_PAUSED : RKV_SLOT_OWNED;
}

static void grant(struct rkv_member *member)
{
    struct rkv_authority *authority = &member->authority;
    const struct rkv_primary *primary = &member->primary;
    const struct rkv_move *move = &member->view.config.move;
    authority->moving = rkv_now_ns() < primary->gained_ns ||
                        (move->phase != RKV_MOVE_NONE &&
                         (move->from == primary->group || move->to == primary->group));
    authority->paused = member->group->successor >= 0;
    unsigned copies = rkv_group_copies(member->group);
    unsigned required =
        rkv_group_copies_required(member->group, (unsigned)member->settings->min_copies);
    authority->shard = primary->group;
    authority->copies = copies;
    authority->required = required;
    authority->lacks_copies = copies < required;
    if (primary->serving && versions_left(member) > ERA_VERSIONS / 4)
        authority->until_ns = member->view.asked_ns + rkv_lease_ns(member);
}

void rkv_publish(struct rkv_member *member)
{
    const struct rkv_cluster_view *view = &member->view;
    const struct rkv_replica_group *group = member->group;
    bool is_new = member->published != view->revision;
    if (is_new && view->revision)
        rkv_cluster_map(&view->config, member->address, member->boot, &member->next);
    else if (is_new)
        member->next.map.epoch = 0;
    member->published = view->revision;
    if (member->primary.shown)
        compare_slots(member);
    member->primary.shown = member->primary.term;

    rkv_lock(&member->mutex);
    if (is_new)
        member->membership = member->next;
    for (unsigned slot = 0; slot < RKV_SLOTS; slot++) {
        uint8_t state = (uint8_t)state_of(member, slot);
        if (member->authority.slots[slot] != state)
            member->authority.slots[slot] = state;
        member->shard_slots[slot] = group && view->config.owners[slot] == group->id;
    }
    member->in_sync = group && group->replicas[member->self].boot == member->boot;
    if (member->primary.term)
        grant(member);
    rkv_unlock(&member->mutex);
}

/* ---- The end of a term */

static void await_rest(struct rkv_repl_worker *worker)
{
    rkv_repl_worker_assign(worker, NULL);
    while (!rkv_repl_worker_report(worker).ended)
        rkv_nap();
}

void rkv_stand_down(struct rkv_member *member)
{
    yield_slots(member);
    rkv_lock(&member->mutex);
    member->authority.until_ns = 0;
    for (unsigned slot = 0; slot < RKV_SLOTS; slot++)
        member->authority.slots[slot] = RKV_SLOT_FOREIGN;
    member->authority.lacks_copies = false;
    rkv_unlock(&member->mutex);
    rkv_progress_clear(member->progress);
    /* Before the gate opens, since nothing may be acknowledged that the replicas lack. */
    rkv_disk_abandon(member->disk, "the server ceased to be the primary before the write was "
                                   "replicated, so it may or may not take effect");
    rkv_engine_stop_warming(member->engine);
    rkv_disk_set_watermark(member->disk, RKV_NO_WATERMARK);
    rkv_disk_signal(member->disk);
    await_rest(member->worker);
}

void rkv_resign(struct rkv_member *member)
{
    if (!member->primary.term)
        return;
    rkv_report(RKV_INFO, "no longer the primary of shard %u", member->primary.group);
    rkv_stand_down(member);
    memset(&member->primary, 0, sizeof member->primary);
    rkv_publish(member);
    rkv_engine_cool(member->engine);
}

/* ---- The start of one */

static void begin(struct rkv_member *member)
{
    const struct rkv_replica_group *group = member->group;
    member->primary.group = group->id;
    member->primary.term = group->term;
    member->primary.inherited_ns = group->term > 1 ? rkv_leases_end_ns(member) : 0;
    member->announcer.urgent = false;
    rkv_report(RKV_INFO, "taking over shard %u, in its term %" PRIu64, group->id, group->term);
}

bool rkv_draft_era(struct rkv_member *member)
{
    uint64_t own = rkv_disk_positions(member->disk).version >> RKV_ERA_SHIFT;
    uint64_t era = rkv_max(member->draft.era, own) + 1;
    if (era >= RKV_ERA_MAX) {
        rkv_fail(&member->trouble, RKV_FULL, "the cluster has used up its versions");
        return false;
    }
    member->draft.era = era;
    return true;
}

/* Returns whether the draft was stored. */
static bool swap(struct rkv_member *member)
{
    if (!rkv_member_swap(member))
        return false;
    if (member->draft.era != member->view.config.era) {
        member->primary.era = member->draft.era;
        rkv_disk_raise_versions(member->disk, member->primary.era << RKV_ERA_SHIFT);
    }
    return true;
}

/* The mark gives the log a version of this term, so that no other history can pass for it. */
static bool append_mark(struct rkv_member *member)
{
    static const struct rkv_change changes[] = {{.kind = RKV_CHANGE_FLUSH},
                                                {.kind = RKV_CHANGE_MARK}};
    /* A shard with no slots has only what its servers held before they were added. */
    bool keeps = rkv_slots_count(member->view.config.owners, member->primary.group) ||
                 rkv_is_importing(member);
    struct rkv_error error;
    enum rkv_status status = rkv_engine_apply(member->engine, changes + keeps, 2 - keeps,
                                              &member->primary.mark_end, &error);
    rkv_disk_signal(member->disk);
    if (status != RKV_OK && status != RKV_BUSY)
        member->trouble = error;
    return status == RKV_OK;
}

/* Returns whether the log is this term's. */
static bool open_term(struct rkv_member *member)
{
    rkv_repl_worker_assign(member->worker, NULL);
    if (!member->primary.era) {
        rkv_member_draft(member)->replicas[member->self].resp_port =
            (uint16_t)member->settings->resp_port;
        if (rkv_draft_era(member))
            swap(member);
        return false;
    }
    if (!rkv_repl_worker_report(member->worker).ended)
        return false;
    /* The arena would miss whatever committed with no ticket after it had begun to warm. */
    struct rkv_positions positions = rkv_disk_positions(member->disk);
    return positions.committed == positions.appended && append_mark(member);
}

static void try_to_serve(struct rkv_member *member)
{
    struct rkv_primary *primary = &member->primary;
    struct rkv_positions positions = rkv_disk_positions(member->disk);
    /* Every replica has what it inherited before a client sees any, so none is taken back. */
    if (rkv_now_ns() < primary->inherited_ns || positions.synced < primary->mark_end ||
        !rkv_progress_all_have(member->progress, primary->mark_end)) {
        bool is_soon = rkv_now_ns() < primary->inherited_ns + rkv_lease_ns(member);
        rkv_look_again_by(member, is_soon ? primary->inherited_ns : UINT64_MAX);
        return;
    }
    primary->serving = true;
    rkv_report(RKV_INFO, "serving as the primary of shard %u", primary->group);
    rkv_publish(member);
}

/* ---- Its course */

/* Writes are paused. It waits for those under way, so that none is left in doubt. */
static bool hand_over(struct rkv_member *member, struct rkv_replica_group *group)
{
    member->primary.import.kind = RKV_REPL_NONE;
    rkv_repl_worker_assign(member->worker, NULL);
    struct rkv_positions positions = rkv_disk_positions(member->disk);
    if (group->replicas[group->successor].boot) {
        rkv_look_again_by(member, 0);
        if (positions.synced < positions.appended ||
            !rkv_progress_all_have(member->progress, positions.appended))
            return false;
        group->primary = (unsigned)group->successor;
        group->term++;
    }
    group->successor = -1;
    return true;
}

static void keep_store(struct rkv_member *member)
{
    if (rkv_is_importing(member))
        return;
    /* Past its lease, a successor may have given keys new expiry times. */
    uint64_t now_ms = rkv_server_ms();
    if (rkv_now_ns() < member->authority.until_ns)
        rkv_disk_allow_reaping(member->disk, now_ms - REAPING_DELAY_MS);
    if (rkv_now_ns() >= member->primary.lost_ns)
        rkv_engine_warm(member->engine);
}

static bool make_edit(struct rkv_member *member, struct rkv_replica_group *group)
{
    if (rkv_progress_review(member->progress, group, rkv_lease_ns(member)))
        return true;
    if (!member->primary.serving)
        return false;
    if (versions_left(member) < ERA_VERSIONS / 2)
        return rkv_draft_era(member);
    return group->successor >= 0 ? hand_over(member, group) : rkv_keep_move(member);
}

/* The gate is about to stop waiting for a replica without which the shard has too few copies. New
 * writes are refused by now, and nothing under way may be acknowledged: neither a client's write,
 * nor keys that a move has brought. Returns whether that is ensured. */
static bool withhold_acknowledgements(struct rkv_member *member)
{
    rkv_disk_unconfirm(member->disk, "a replica was lost while the write was under way, so it has "
                                     "too few copies to be acknowledged, and may or may not last");
    if (!rkv_is_importing(member))
        return true;
    member->primary.import.kind = RKV_REPL_NONE;
    rkv_repl_worker_assign(member->worker, NULL);
    return rkv_repl_worker_report(member->worker).ended;
}

void rkv_lead(struct rkv_member *member)
{
    struct rkv_primary *primary = &member->primary;
    if (!primary->term)
        begin(member);
    rkv_publish(member);
    if (!primary->mark_end && !open_term(member))
        return;
    if (member->authority.lacks_copies && !withhold_acknowledgements(member))
        return;
    struct rkv_replica_group *group = rkv_member_draft(member);
    /* Its last edit may still be on its way. Until a new revision rules that out, nothing that it
     * rested on may be let go: no replica leaves the gate, and no sealed slot takes writes. */
    bool in_doubt = member->doubted == member->view.revision;
    rkv_progress_update(member->progress, &member->view.config, member->group);
    if (!primary->serving)
        try_to_serve(member);
    if (primary->serving)
        keep_store(member);
    /* With a failed disk it answers reads until a replica takes over, and blames none of them. */
    if (in_doubt)
        rkv_member_swap(member);
    else if (!rkv_disk_has_failed(member->disk) && make_edit(member, group) && swap(member) &&
             primary->era == member->draft.move.attempt &&
             primary->era != primary->import.follow.attempt)
        rkv_begin_import(member);
    rkv_disk_signal(member->disk);
}
