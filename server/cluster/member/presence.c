#include "server/cluster/member/presence.h"

#include "common/base/text.h"
#include "server/storage/copies.h"

#define TTL_S_MIN 2 /* etcd's own least, at its default election timeout */
#define RENEWALS_PER_TTL 5
#define PROGRESS_MS 1000
#define FIGURES_MS 300000
#define KEYS_PARTS 16 /* a count that is out by one part in this is told as progress is */

void rkv_announcer_check(struct rkv_announcer *announcer, const struct rkv_turn *turn)
{
    const struct rkv_presence *own = rkv_cluster_presence(&turn->view, turn->address);
    if (!own || own->boot != turn->boot)
        announcer->since_ns = 0;
}

const char *rkv_presence_state(const struct rkv_turn *turn, bool stranger, bool serving)
{
    if (rkv_disk_has_failed(turn->disk))
        return "failed";
    if (!turn->group)
        return stranger ? "stranger" : "spare";
    if (rkv_turn_is_primary(turn))
        return serving ? "serving" : "taking-over";
    struct rkv_repl_report report = rkv_repl_worker_report(turn->worker);
    if (!report.connected)
        return "waiting";
    if (report.copying)
        return "copying";
    return rkv_turn_is_in_sync(turn) ? "following" : "catching-up";
}

void rkv_presence_describe(const struct rkv_turn *turn, const char *state, bool stranger,
                           struct rkv_presence *presence)
{
    struct rkv_repl_report report = rkv_repl_worker_report(turn->worker);
    *presence = (struct rkv_presence){.resp_port = (uint16_t)turn->settings->resp_port,
                                      .boot = turn->boot,
                                      .stranger = stranger,
                                      .min_copies = (unsigned)turn->settings->min_copies,
                                      .keys = rkv_disk_keys(turn->disk),
                                      .version = rkv_disk_positions(turn->disk).version};
    /* The disk's count is as old as its last checkpoint. */
    uint64_t in_memory;
    if (strcmp(state, "serving") == 0 && rkv_engine_count_keys(turn->engine, &in_memory))
        presence->keys = in_memory;
    presence->whole = presence->version || !(presence->keys || report.snapshots);
    if (report.connected && report.copying) {
        presence->done = report.done;
        presence->total = report.total;
    }
    rkv_format(presence->address, sizeof presence->address, "%s", turn->address);
    rkv_format(presence->zone, sizeof presence->zone, "%s", turn->settings->zone);
    rkv_format(presence->state, sizeof presence->state, "%s", state);
    rkv_format(presence->trouble, sizeof presence->trouble, "%s",
               *turn->trouble.text ? turn->trouble.text : report.fault.text);
}

/* While it catches up or deletes slots, its version is the only sign of progress for a kvctl that
 * waits. */
static bool works_uncounted(const struct rkv_turn *turn, const struct rkv_presence *now)
{
    const struct rkv_move *move = &turn->view.config.move;
    uint32_t deleter = move->phase == RKV_MOVE_CLEANING  ? move->from
                       : move->phase == RKV_MOVE_UNDOING ? move->to
                                                         : 0;
    return strcmp(now->state, "catching-up") == 0 ||
           (strcmp(now->state, "serving") == 0 && turn->group && turn->group->id == deleter);
}

unsigned rkv_presence_ttl_s(const struct rkv_turn *turn)
{
    return (unsigned)rkv_max((rkv_turn_lease_ns(turn) + RKV_NS_PER_S - 1) / RKV_NS_PER_S,
                             TTL_S_MIN);
}

bool rkv_announcer_has_news(const struct rkv_announcer *announcer, const struct rkv_turn *turn,
                            const struct rkv_presence *now)
{
    const struct rkv_presence *said = &announcer->said;
    uint64_t age_ms = (rkv_now_ns() - announcer->said_ns) / RKV_NS_PER_MS;
    if (!announcer->since_ns || announcer->ttl_s != rkv_presence_ttl_s(turn) ||
        strcmp(now->state, said->state) != 0 || now->whole != said->whole)
        return true;
    /* The other replicas wait for it, to choose a primary. */
    if (now->version != said->version && turn->group && turn->group->challenge)
        return true;
    uint64_t keys_gap = rkv_max(now->keys, said->keys) - rkv_min(now->keys, said->keys);
    if (now->done != said->done || strcmp(now->trouble, said->trouble) != 0 ||
        keys_gap > said->keys / KEYS_PARTS ||
        (now->version != said->version && works_uncounted(turn, now)))
        return age_ms >= PROGRESS_MS;
    return (now->keys != said->keys || now->version != said->version) && age_ms >= FIGURES_MS;
}

static void note_failure(struct rkv_turn *turn, enum rkv_status status,
                         const struct rkv_error *error)
{
    rkv_fail(&turn->trouble, status, "etcd has not registered this server: %s", error->text);
    turn->etcd_fault = *error;
}

void rkv_announcer_note_told(struct rkv_announcer *announcer, struct rkv_turn *turn,
                             const struct rkv_presence *told, enum rkv_status status,
                             const struct rkv_error *error)
{
    if (status != RKV_OK) {
        note_failure(turn, status, error);
        return;
    }
    announcer->said = *told;
    announcer->said_ns = rkv_now_ns();
    announcer->ttl_s = rkv_presence_ttl_s(turn);
    announcer->since_ns = announcer->since_ns ? announcer->since_ns : announcer->said_ns;
}

bool rkv_announcer_must_renew(const struct rkv_announcer *announcer, const struct rkv_turn *turn)
{
    return announcer->since_ns && rkv_now_ns() >= announcer->renewed_ns + rkv_presence_ttl_s(turn) *
                                                                              RKV_NS_PER_S /
                                                                              RENEWALS_PER_TTL;
}

void rkv_announcer_note_renewal(struct rkv_announcer *announcer, struct rkv_turn *turn,
                                enum rkv_status status, const struct rkv_error *error)
{
    if (status == RKV_OK)
        announcer->renewed_ns = turn->view.asked_ns;
    else if (status == RKV_NOT_FOUND)
        announcer->since_ns = 0;
    else
        note_failure(turn, status, error);
}
