#include "server/cluster/member/primary.h"

#include <inttypes.h>

#include "server/runtime/report.h"
#include "server/storage/copies.h"

/* Expired keys stay on the disk this long, since a change of TTL that was accepted before they
 * expired may still be on its way. */
#define REAPING_DELAY_MS 5000

#define ERA_VERSIONS ((uint64_t)1 << RKV_ERA_SHIFT)

static uint64_t versions_left(const struct rkv_primary *primary)
{
    uint64_t end = (primary->term.era + 1) << RKV_ERA_SHIFT;
    return end - rkv_min(rkv_disk_positions(primary->turn->disk).version, end);
}

static void publish(struct rkv_primary *primary)
{
    rkv_ownership_publish(primary->ownership, primary->turn, primary->term.number);
    if (primary->term.serving && versions_left(primary) > ERA_VERSIONS / 4)
        rkv_ownership_extend_lease(primary->ownership, primary->turn);
}

/* ---- The end of a term */

void rkv_primary_stand_down(struct rkv_primary *primary)
{
    struct rkv_turn *turn = primary->turn;
    rkv_ownership_revoke(primary->ownership, turn);
    rkv_progress_clear(turn->progress);
    /* Before the log commits without the replicas, since nothing that they lack may be
     * acknowledged: neither a client's write, nor keys that a move has brought. */
    rkv_repl_worker_assign(turn->worker, NULL);
    rkv_disk_abandon(turn->disk, "the server ceased to be the primary before the write was "
                                 "replicated, so it may or may not take effect");
    rkv_engine_stop_warming(turn->engine);
    rkv_disk_set_watermark(turn->disk, RKV_NO_WATERMARK);
    rkv_disk_signal(turn->disk);
}

static void *cool(void *argument)
{
    struct rkv_primary *primary = argument;
    rkv_engine_cool(primary->turn->engine);
    primary->cooling = false;
    return NULL;
}

void rkv_primary_await_cooling(struct rkv_primary *primary)
{
    rkv_thread_join(&primary->cooler);
}

/* It may follow a new primary while it cools, since copied changes never reach the cache. */
static void resign(struct rkv_primary *primary)
{
    struct rkv_error error;
    rkv_report(RKV_INFO, "no longer the primary of shard %u", primary->term.group);
    rkv_primary_stand_down(primary);
    memset(&primary->term, 0, sizeof primary->term);
    rkv_thread_join(&primary->cooler); /* the last one, which ended before this term began */
    primary->cooling = true;
    if (rkv_thread_start(&primary->cooler, "rkv-cooler", cool, primary, &error) != RKV_OK) {
        rkv_report(RKV_WARNING, "emptying the cache before anything else: %s", error.text);
        cool(primary);
    }
}

/* ---- The start of one */

static void begin(struct rkv_primary *primary)
{
    const struct rkv_replica_group *group = primary->turn->group;
    primary->term.group = group->id;
    primary->term.number = group->term;
    primary->term.inherited_ns = group->term > 1 ? rkv_turn_leases_end_ns(primary->turn) : 0;
    rkv_report(RKV_INFO, "taking over shard %u, in its term %" PRIu64, group->id, group->term);
}

/* Returns whether the draft was stored. */
static bool swap(struct rkv_primary *primary)
{
    struct rkv_turn *turn = primary->turn;
    if (!rkv_turn_swap(turn))
        return false;
    if (turn->draft.era != turn->view.config.era) {
        primary->term.era = turn->draft.era;
        rkv_disk_raise_versions(turn->disk, primary->term.era << RKV_ERA_SHIFT);
    }
    return true;
}

/* The mark gives the log a version of this term, so that no other history can pass for it. */
static bool append_mark(struct rkv_primary *primary)
{
    struct rkv_turn *turn = primary->turn;
    static const struct rkv_change changes[] = {{.kind = RKV_CHANGE_FLUSH},
                                                {.kind = RKV_CHANGE_MARK}};
    /* A shard with no slots has only what its servers held before they were added. */
    bool keeps = rkv_slots_count(turn->view.config.owners, primary->term.group) ||
                 rkv_turn_is_importing(turn);
    struct rkv_error error;
    enum rkv_status status =
        rkv_engine_apply(turn->engine, changes + keeps, 2 - keeps, &primary->term.mark_end, &error);
    rkv_disk_signal(turn->disk);
    if (status != RKV_OK && status != RKV_BUSY)
        turn->trouble = error;
    return status == RKV_OK;
}

/* Returns whether the log is this term's. */
static bool open_term(struct rkv_primary *primary)
{
    struct rkv_turn *turn = primary->turn;
    rkv_repl_worker_assign(turn->worker, NULL);
    if (!primary->term.era) {
        rkv_turn_draft(turn)->replicas[turn->self].resp_port = (uint16_t)turn->settings->resp_port;
        if (rkv_turn_draft_era(turn))
            swap(primary);
        return false;
    }
    if (!rkv_repl_worker_report(turn->worker).ended)
        return false;
    /* Copied changes never reach the cache, so all must have committed before warming reads the
     * disk. */
    struct rkv_positions positions = rkv_disk_positions(turn->disk);
    return positions.committed == positions.appended && append_mark(primary);
}

static void try_to_serve(struct rkv_primary *primary)
{
    struct rkv_turn *turn = primary->turn;
    struct rkv_positions positions = rkv_disk_positions(turn->disk);
    /* Clients see nothing of the log that it inherited until every replica has that, so a second
     * failover cannot undo what they read. */
    if (rkv_now_ns() < primary->term.inherited_ns || positions.synced < primary->term.mark_end ||
        !rkv_progress_all_have(turn->progress, primary->term.mark_end)) {
        bool is_soon = rkv_now_ns() < primary->term.inherited_ns + rkv_turn_lease_ns(turn);
        rkv_turn_again_by(turn, is_soon ? primary->term.inherited_ns : UINT64_MAX);
        return;
    }
    primary->term.serving = true;
    rkv_report(RKV_INFO, "serving as the primary of shard %u", primary->term.group);
    publish(primary);
}

/* ---- Its course */

/* Writes are paused. It waits for those under way, so that none is left in doubt. */
static bool hand_over(struct rkv_primary *primary, struct rkv_replica_group *group)
{
    struct rkv_turn *turn = primary->turn;
    rkv_moves_cancel_job(&primary->term.moves, turn);
    struct rkv_positions positions = rkv_disk_positions(turn->disk);
    if (group->replicas[group->successor].boot) {
        rkv_turn_again_by(turn, 0);
        if (positions.synced < positions.appended ||
            !rkv_progress_all_have(turn->progress, positions.appended))
            return false;
        group->primary = (unsigned)group->successor;
        group->term++;
    }
    group->successor = -1;
    return true;
}

static void maintain_store(struct rkv_primary *primary)
{
    struct rkv_turn *turn = primary->turn;
    if (rkv_turn_is_importing(turn))
        return;
    /* Past its lease, a successor may have given keys new expiry times. */
    uint64_t now_ms = rkv_server_ms();
    if (rkv_now_ns() < primary->ownership->authority.until_ns)
        rkv_disk_allow_reaping(turn->disk, now_ms - REAPING_DELAY_MS);
    if (rkv_now_ns() >= primary->ownership->lost_ns)
        rkv_engine_warm(turn->engine);
}

static bool make_edit(struct rkv_primary *primary, struct rkv_replica_group *group)
{
    struct rkv_turn *turn = primary->turn;
    if (rkv_progress_review(turn->progress, group, rkv_turn_lease_ns(turn)))
        return true;
    if (!primary->term.serving)
        return false;
    if (versions_left(primary) < ERA_VERSIONS / 2)
        return rkv_turn_draft_era(turn);
    return group->successor >= 0 ? hand_over(primary, group)
                                 : rkv_moves_step(&primary->term.moves, turn, primary->ownership);
}

/* The log is about to stop waiting for a replica without which the shard has too few copies. New
 * writes are refused by now, and nothing under way may be acknowledged: neither a client's write,
 * nor keys that a move has brought. Returns whether that is ensured. */
static bool withhold_acknowledgements(struct rkv_primary *primary)
{
    struct rkv_turn *turn = primary->turn;
    /* A replica that is stopping still stores writes, so those under way get both their copies. */
    struct rkv_positions positions = rkv_disk_positions(turn->disk);
    if (positions.committed < positions.appended &&
        rkv_progress_has_stopping(turn->progress, rkv_turn_lease_ns(turn))) {
        rkv_turn_again_by(turn, 0);
        return false;
    }
    rkv_disk_unconfirm(turn->disk, "a replica was lost while the write was under way, so it has "
                                   "too few copies to be acknowledged, and may or may not last");
    if (!rkv_turn_is_importing(turn))
        return true;
    rkv_moves_cancel_job(&primary->term.moves, turn);
    return rkv_repl_worker_report(turn->worker).ended;
}

static void update_progress(const struct rkv_turn *turn)
{
    const struct rkv_move *move = &turn->view.config.move;
    bool gives = move->phase == RKV_MOVE_COPYING && move->from == turn->group->id;
    rkv_progress_update(turn->progress, turn->view.config.cluster, turn->group,
                        gives ? move->attempt : 0, move->slots);
}

static void lead(struct rkv_primary *primary)
{
    struct rkv_turn *turn = primary->turn;
    if (!primary->term.mark_end && !open_term(primary))
        return;
    if (primary->ownership->authority.lacks_copies && !withhold_acknowledgements(primary))
        return;
    struct rkv_replica_group *group = rkv_turn_draft(turn);
    /* Its last edit may still be on its way. Until a new revision rules that out, commits wait for
     * the same replicas, and no frozen slot takes writes. */
    bool in_doubt = turn->doubted == turn->view.revision;
    update_progress(turn);
    if (!primary->term.serving)
        try_to_serve(primary);
    if (primary->term.serving)
        maintain_store(primary);
    /* With a failed disk it answers reads until a replica takes over, and blames none of them. */
    if (in_doubt)
        rkv_turn_swap(turn);
    else if (!rkv_disk_has_failed(turn->disk) && make_edit(primary, group) && swap(primary))
        rkv_moves_note_stored(&primary->term.moves, turn, primary->term.era);
    rkv_disk_signal(turn->disk);
}

void rkv_primary_step(struct rkv_primary *primary)
{
    const struct rkv_term *term = &primary->term;
    const struct rkv_replica_group *group = primary->turn->group;
    bool named = rkv_turn_is_primary(primary->turn);
    if (term->number && (!named || term->group != group->id || term->number != group->term))
        resign(primary);
    /* Cooling drops only the keys of foreign slots, so it must end before any slot is taken. */
    if (named && !term->number && !primary->cooling)
        begin(primary);
    publish(primary);
    if (term->number)
        lead(primary);
    else if (named)
        rkv_repl_worker_assign(primary->turn->worker, NULL);
}

/* ---- Logging */

static void report_copies(struct rkv_primary *primary)
{
    struct rkv_error why;
    bool lacks = primary->term.serving &&
                 rkv_authority_check_copies(&primary->ownership->authority, &why) != RKV_OK;
    if (lacks && !primary->term.lacked_copies)
        rkv_report(RKV_WARNING, "refusing writes: %s", why.text);
    else if (!lacks && primary->term.lacked_copies)
        rkv_report(RKV_INFO, "shard %u has the copies that writes need", primary->term.group);
    primary->term.lacked_copies = lacks;
}

static void report_lease(struct rkv_primary *primary)
{
    bool lapsed = primary->term.serving && rkv_now_ns() >= primary->ownership->authority.until_ns;
    if (lapsed && !primary->term.lapsed)
        rkv_report(RKV_ERROR,
                   "shard %u refuses every read and write here, since this primary's lease has "
                   "ended: %s",
                   primary->term.group,
                   *primary->turn->trouble.text ? primary->turn->trouble.text
                                                : "etcd answers too slowly");
    else if (!lapsed && primary->term.lapsed)
        rkv_report(RKV_INFO, "serving shard %u again", primary->term.group);
    primary->term.lapsed = lapsed;
}

void rkv_primary_log_refusals(struct rkv_primary *primary)
{
    report_lease(primary);
    report_copies(primary);
}
