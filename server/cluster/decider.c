#include "server/cluster/decider.h"

#include "common/base/text.h"
#include "server/runtime/report.h"
#include "server/runtime/thread.h"

#define TURNS_PER_LEASE 6
#define TURN_NS_MAX (250 * RKV_NS_PER_MS)
#define TURN_NS_MIN (2 * RKV_NS_PER_MS) /* however often it is alerted */

/* While turns follow each other at once, clients may be waiting. So news waits, for this long. */
#define HURRY_NS (500 * RKV_NS_PER_MS)

/* A primary that is stopping tries to hand over for this long, once its readers' leases are over.
 */
#define HANDOVER_NS (3 * RKV_NS_PER_S)

void rkv_decider_init(struct rkv_decider *decider, const struct rkv_config *settings,
                      const char *address, uint64_t boot)
{
    struct rkv_turn *turn = &decider->turn;
    turn->settings = settings;
    rkv_format(turn->address, sizeof turn->address, "%s", address);
    turn->boot = boot;
    rkv_mutex_init(&turn->promises.mutex);
    decider->primary.turn = turn;
    decider->primary.ownership = &decider->ownership;
    rkv_ownership_init(&decider->ownership, settings);
    rkv_health_init(&decider->health);
}

static const char *state_of(const struct rkv_decider *decider)
{
    return rkv_presence_state(&decider->turn, decider->assignment.stranger,
                              decider->primary.term.serving);
}

/* ---- The steps of a turn, from the last to the first. Each gives the next action. */

static enum rkv_action_kind end_turn(struct rkv_decider *decider, bool reached_etcd)
{
    struct rkv_turn *turn = &decider->turn;
    struct rkv_member_action *action = &decider->action;
    rkv_health_note_turn(&decider->health, turn, reached_etcd, decider->announcer.since_ns);
    rkv_primary_log_refusals(&decider->primary);
    if (turn->stopping && !reached_etcd)
        return RKV_ACTION_STOP;
    action->earliest_ns = reached_etcd ? decider->began_ns + TURN_NS_MIN : turn->next_ns;
    action->due_ns = rkv_max(turn->next_ns, action->earliest_ns);
    return RKV_ACTION_SLEEP;
}

static enum rkv_action_kind announce(struct rkv_decider *decider)
{
    struct rkv_member_action *action = &decider->action;
    if (decider->turn.next_ns > rkv_now_ns())
        decider->calm_ns = decider->began_ns;
    else if (decider->announcer.since_ns && decider->began_ns < decider->calm_ns + HURRY_NS)
        return end_turn(decider, true);
    action->ttl_s = rkv_presence_ttl_s(&decider->turn);
    rkv_presence_describe(&decider->turn, state_of(decider), decider->assignment.stranger,
                          &action->presence);
    return rkv_announcer_has_news(&decider->announcer, &decider->turn, &action->presence)
               ? RKV_ACTION_ANNOUNCE
               : end_turn(decider, true);
}

static enum rkv_action_kind keep_presence(struct rkv_decider *decider)
{
    rkv_health_note_view(&decider->health, &decider->turn, state_of(decider));
    /* Until it has found its place, it must not pass for a spare. */
    if (!decider->assignment.placed)
        return end_turn(decider, true);
    return rkv_announcer_must_renew(&decider->announcer, &decider->turn) ? RKV_ACTION_RENEW
                                                                         : announce(decider);
}

static enum rkv_action_kind act(struct rkv_decider *decider)
{
    struct rkv_turn *turn = &decider->turn;
    rkv_assignment_find(&decider->assignment, turn);
    rkv_primary_step(&decider->primary);
    if (rkv_turn_is_primary(turn) || !turn->group)
        decider->failover = (struct rkv_failover_state){0};
    else
        rkv_failover_follow_or_claim(&decider->failover, turn, &decider->assignment.identity,
                                     decider->announcer.since_ns);
    if (!turn->group)
        rkv_repl_worker_assign(turn->worker, NULL);
    return turn->proposes ? RKV_ACTION_SWAP : keep_presence(decider);
}

static enum rkv_action_kind take_view(struct rkv_decider *decider)
{
    struct rkv_turn *turn = &decider->turn;
    if (!rkv_health_get(&decider->health).reaches_etcd)
        rkv_report(RKV_INFO, "etcd answers");
    rkv_turn_note_view(turn, rkv_assignment_place(&decider->assignment, turn, &(unsigned){0}));
    rkv_announcer_check(&decider->announcer, turn);
    return rkv_assignment_must_save(&decider->assignment, turn, &decider->action.identity)
               ? RKV_ACTION_SAVE_IDENTITY
               : act(decider);
}

/* The view is the one that it last acted on. */
static enum rkv_action_kind go_on_without_etcd(struct rkv_decider *decider,
                                               const struct rkv_error *error)
{
    struct rkv_turn *turn = &decider->turn;
    rkv_fail(&turn->trouble, RKV_UNAVAILABLE, "etcd cannot be read: %s", error->text);
    rkv_primary_step_without_etcd(&decider->primary);
    if (turn->group && !rkv_turn_is_primary(turn))
        rkv_failover_go_on_following(&decider->failover, turn);
    if (turn->group)
        rkv_health_note_state(&decider->health, state_of(decider));
    return end_turn(decider, false);
}

static bool is_done(struct rkv_decider *decider)
{
    if (!decider->turn.stopping)
        return false;
    if (!decider->stop_by_ns)
        decider->stop_by_ns = decider->began_ns + RKV_READ_LEASE_NS_MAX + HANDOVER_NS;
    return decider->began_ns >= decider->stop_by_ns ||
           !rkv_primary_can_hand_over(&decider->primary);
}

static enum rkv_action_kind begin_turn(struct rkv_decider *decider)
{
    struct rkv_turn *turn = &decider->turn;
    struct rkv_member_action *action = &decider->action;
    decider->began_ns = rkv_now_ns();
    if (is_done(decider))
        return RKV_ACTION_STOP;
    turn->next_ns =
        decider->began_ns + rkv_min(rkv_turn_lease_ns(turn) / TURNS_PER_LEASE, TURN_NS_MAX);
    turn->trouble.text[0] = turn->etcd_fault.text[0] = '\0';
    turn->proposes = false;
    action->address_count = rkv_turn_watched(turn, action->addresses);
    return RKV_ACTION_READ;
}

static enum rkv_action_kind next(struct rkv_decider *decider, enum rkv_status status,
                                 const struct rkv_error *error)
{
    struct rkv_turn *turn = &decider->turn;
    const struct rkv_member_action *done = &decider->action;
    switch (done->kind) {
    case RKV_ACTION_SLEEP:
        return begin_turn(decider);
    case RKV_ACTION_READ:
        return status == RKV_OK ? take_view(decider) : go_on_without_etcd(decider, error);
    case RKV_ACTION_SAVE_IDENTITY:
        if (status == RKV_OK)
            rkv_assignment_note_saved(&decider->assignment, &done->identity);
        else
            turn->trouble = *error;
        return act(decider);
    case RKV_ACTION_SWAP:
        rkv_turn_note_swap(turn, status, error);
        if (status == RKV_OK)
            rkv_primary_note_stored(&decider->primary);
        return keep_presence(decider);
    case RKV_ACTION_RENEW:
        rkv_announcer_note_renewal(&decider->announcer, turn, status, error);
        return announce(decider);
    case RKV_ACTION_ANNOUNCE:
        rkv_announcer_note_told(&decider->announcer, turn, &done->presence, status, error);
        return end_turn(decider, true);
    case RKV_ACTION_STOP:
        break;
    }
    return RKV_ACTION_STOP;
}

const struct rkv_member_action *rkv_decide(struct rkv_decider *decider, enum rkv_status status,
                                           const struct rkv_error *error)
{
    decider->action.kind = next(decider, status, error);
    decider->action.timeout_ms = rkv_turn_timeout_ms(&decider->turn);
    return &decider->action;
}
