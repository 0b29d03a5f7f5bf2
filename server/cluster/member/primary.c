#include "server/cluster/member/primary.h"

#include <inttypes.h>

#include "server/runtime/report.h"
#include "server/storage/copies.h"

/* Expired keys stay on the disk this long, since a change of TTL that was accepted before they
 * expired may still be on its way. */
#define REAPING_DELAY_MS 5000

#define ABANDONED                                                                                  \
    "the server ceased to be the primary before the write was replicated, so it may or may not "   \
    "take effect"
#define UNCONFIRMED                                                                                \
    "a replica was lost while the write was under way, so it has too few copies to be "            \
    "acknowledged, and may or may not last"

/* A new primary that need wait out no lease holds requests for this long, so that clients do not
 * back off. */
#define STARTING_NS (250 * RKV_NS_PER_MS)

#define ERA_VERSIONS ((uint64_t)1 << RKV_ERA_SHIFT)

static uint64_t versions_left(const struct rkv_primary *primary)
{
    uint64_t end = (primary->term.era + 1) << RKV_ERA_SHIFT;
    return end - rkv_min(rkv_disk_positions(primary->turn->disk).version, end);
}

static void renew_lease(struct rkv_primary *primary)
{
    rkv_ownership_serve(primary->ownership, primary->turn,
                        versions_left(primary) > ERA_VERSIONS / 4);
}

/* ---- The end of a term */

void rkv_primary_stand_down(struct rkv_primary *primary)
{
    struct rkv_turn *turn = primary->turn;
    rkv_ownership_revoke(primary->ownership, turn);
    rkv_progress_clear(turn->progress);
    rkv_ownership_note_promises(primary->ownership, 0);
    /* Before the log commits without the replicas, since nothing that they lack may be
     * acknowledged: neither a client's write, nor keys that a move has brought. */
    rkv_repl_worker_assign(turn->worker, NULL);
    rkv_disk_abandon(turn->disk, ABANDONED); /* check: writes abandoned */
    rkv_disk_set_watermark(turn->disk, RKV_NO_WATERMARK);
    rkv_disk_signal(turn->disk);
}

static void resign(struct rkv_primary *primary)
{
    rkv_report(RKV_INFO, "no longer the primary of shard %u", primary->term.group);
    rkv_primary_stand_down(primary);
    memset(&primary->term, 0, sizeof primary->term);
}

/* ---- The start of one */

static void take_era(struct rkv_primary *primary, uint64_t era)
{
    primary->term.era = era;
    rkv_disk_raise_versions(primary->turn->disk, era << RKV_ERA_SHIFT);
}

static void begin(struct rkv_primary *primary)
{
    const struct rkv_replica_group *group = primary->turn->group;
    primary->term.group = group->id;
    primary->term.number = group->term;
    primary->term.inherited_ns = rkv_now_ns();
    if (group->term > 1 && !group->released) {
        uint64_t end_ns = rkv_turn_lease_end_ns(primary->turn, rkv_now_ns());
        primary->term.inherited_ns = end_ns; /* check: wait after force */
    } else {
        primary->ownership->authority.starting_ns = rkv_now_ns() + STARTING_NS;
    }
    /* The last primary may have given slots away just now, and their keys must stay for a lease. */
    primary->ownership->lost_ns = rkv_turn_lease_end_ns(primary->turn, rkv_now_ns());
    if (group->era > rkv_disk_positions(primary->turn->disk).version >> RKV_ERA_SHIFT &&
        group->replicas[group->primary].resp_port == primary->turn->settings->resp_port)
        take_era(primary, group->era);
    rkv_report(RKV_INFO, "taking over shard %u, in its term %" PRIu64, group->id, group->term);
}

/* Any edit of the primary's shows that it runs, and so answers a challenge. */
static struct rkv_replica_group *draft(struct rkv_turn *turn)
{
    struct rkv_replica_group *group = rkv_turn_draft(turn);
    group->challenge = 0;
    return group;
}

void rkv_primary_note_stored(struct rkv_primary *primary)
{
    struct rkv_turn *turn = primary->turn;
    const struct rkv_replica_group *group = rkv_cluster_group(&turn->draft, primary->term.group);
    if (!group || group->term != primary->term.number || turn->draft.era == turn->view.config.era)
        return;
    take_era(primary, turn->draft.era);
    rkv_moves_note_stored(&primary->term.moves, turn, primary->term.era);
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
        draft(turn)->replicas[turn->self].resp_port = (uint16_t)turn->settings->resp_port;
        if (rkv_turn_draft_era(turn))
            rkv_turn_propose(turn);
        return false;
    }
    rkv_turn_again_by(turn,
                      rkv_now_ns() < primary->ownership->authority.starting_ns ? 0 : UINT64_MAX);
    if (!rkv_repl_worker_report(turn->worker).ended)
        return false;
    /* A primary's loads do not look out for copied changes that the disk has yet to show. */
    struct rkv_positions positions = rkv_disk_positions(turn->disk);
    return positions.committed == positions.appended && append_mark(primary);
}

static void try_to_serve(struct rkv_primary *primary)
{
    struct rkv_turn *turn = primary->turn;
    struct rkv_positions positions = rkv_disk_positions(turn->disk);
    /* Clients see nothing of the log that it inherited until every replica has that, so a second
     * failover cannot undo what they read. */
    bool is_shared = rkv_progress_all_have(turn->progress, primary->term.mark_end);
    bool is_ready = rkv_now_ns() >= primary->term.inherited_ns;
    is_ready &= positions.synced >= primary->term.mark_end;
    is_ready &= is_shared;                               /* check: log shared */
    is_ready &= !rkv_engine_is_discarding(turn->engine); /* check: discarded first */
    if (!is_ready) {
        bool is_soon = rkv_now_ns() < primary->term.inherited_ns + rkv_turn_lease_ns(turn);
        rkv_turn_again_by(turn, is_soon ? primary->term.inherited_ns : UINT64_MAX);
        return;
    }
    primary->term.serving = true;
    rkv_report(RKV_INFO, "serving as the primary of shard %u", primary->term.group);
    renew_lease(primary);
}

/* ---- Its course */

/* The replica that it is asked to hand over to; or, if it is stopping, any that is fit; or -1. */
static int successor_of(const struct rkv_turn *turn)
{
    const struct rkv_replica_group *group = turn->group;
    if (!turn->stopping)
        return group->successor;
    int chosen = -1;
    for (int i = 0; i < (int)group->count; i++)
        if ((chosen < 0 || i == group->successor) &&
            rkv_cluster_in_sync(&turn->view, &group->replicas[i]) &&
            rkv_progress_is_fit(turn->progress, group->replicas[i].address))
            chosen = i;
    return chosen;
}

bool rkv_primary_can_hand_over(const struct rkv_primary *primary)
{
    return primary->term.serving && !rkv_disk_has_failed(primary->turn->disk) &&
           (primary->ownership->yield == RKV_YIELD_RELEASED || successor_of(primary->turn) >= 0);
}

/* It waits for the writes under way, so that none is left in doubt. */
static bool hand_over(struct rkv_primary *primary, struct rkv_replica_group *group,
                      unsigned successor)
{
    struct rkv_turn *turn = primary->turn;
    bool is_in_sync = true;
    is_in_sync &= group->replicas[successor].boot != 0; /* check: successor in sync */
    if (!is_in_sync) {
        group->successor = -1;
        return true;
    }
    rkv_moves_cancel_job(&primary->term.moves, turn);
    if (!rkv_ownership_pause(primary->ownership, turn, 0))
        return false;
    struct rkv_positions positions = rkv_disk_positions(turn->disk);
    if (positions.committed < positions.appended)
        return false;
    rkv_ownership_release(primary->ownership, turn);
    if (turn->stopping)
        group->replicas[turn->self].boot = 0;
    rkv_turn_draft_promotion(turn, group, successor);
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
    int successor = successor_of(turn);
    if (successor >= 0)
        return hand_over(primary, group, (unsigned)successor);
    return rkv_replacement_step(&primary->term.replacement, turn, group) ||
           rkv_moves_step(&primary->term.moves, turn, primary->ownership);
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
    rkv_disk_unconfirm(turn->disk, UNCONFIRMED); /* check: writes unconfirmed */
    if (!rkv_turn_is_importing(turn))
        return true;
    rkv_moves_cancel_job(&primary->term.moves, turn);
    return rkv_repl_worker_report(turn->worker).ended;
}

static void update_progress(const struct rkv_turn *turn)
{
    const struct rkv_move *move = &turn->view.config.move;
    bool gives = move->phase == RKV_MOVE_COPYING && move->from == turn->group->id;
    rkv_progress_update(turn->progress, turn->view.config.cluster, turn->view.config.epoch,
                        turn->group, gives ? move->attempt : 0, move->slots);
}

static void lead(struct rkv_primary *primary)
{
    struct rkv_turn *turn = primary->turn;
    if (!primary->term.mark_end && !open_term(primary))
        return;
    if (primary->ownership->authority.lacks_copies && !withhold_acknowledgements(primary))
        return;
    struct rkv_replica_group *group = draft(turn);
    update_progress(turn);
    if (!primary->term.serving)
        try_to_serve(primary);
    if (primary->term.serving)
        maintain_store(primary);
    /* Its last edit may still be on its way. Until a new revision rules that out, commits wait for
     * the same replicas, and released slots stay so. */
    bool in_doubt = false;
    in_doubt |= rkv_turn_is_in_doubt(turn); /* check: edit in doubt */
    /* With a failed disk it answers reads until a replica takes over, and blames none of them. */
    bool is_sound = !rkv_disk_has_failed(turn->disk);
    if (in_doubt || (is_sound && (make_edit(primary, group) || turn->group->challenge)))
        rkv_turn_propose(turn);
    rkv_disk_signal(turn->disk);
}

void rkv_primary_step(struct rkv_primary *primary)
{
    const struct rkv_term *term = &primary->term;
    const struct rkv_replica_group *group = primary->turn->group;
    bool named = rkv_turn_is_primary(primary->turn);
    if (term->number && (!named || term->group != group->id || term->number != group->term))
        resign(primary);
    if (named)
        rkv_promises_withhold(&primary->turn->promises);
    if (named && !term->number && !primary->turn->stopping)
        begin(primary);
    rkv_ownership_publish(primary->ownership, primary->turn, term->number);
    if (term->serving)
        renew_lease(primary);
    if (term->number)
        lead(primary);
    else if (named)
        rkv_repl_worker_assign(primary->turn->worker, NULL);
}

void rkv_primary_step_without_etcd(struct rkv_primary *primary)
{
    if (!primary->term.serving)
        return;
    rkv_ownership_resume(primary->ownership, primary->turn);
    renew_lease(primary);
    maintain_store(primary);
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
                   *primary->turn->trouble.text
                       ? primary->turn->trouble.text
                       : "neither etcd nor all of its replicas answer in time");
    else if (!lapsed && primary->term.lapsed)
        rkv_report(RKV_INFO, "serving shard %u again", primary->term.group);
    primary->term.lapsed = lapsed;
}

void rkv_primary_log_refusals(struct rkv_primary *primary)
{
    report_lease(primary);
    report_copies(primary);
}
