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

static void describe(const struct rkv_turn *turn, const char *state, bool stranger,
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
           (strcmp(now->state, "serving") == 0 && turn->group->id == deleter);
}

static bool is_news(const struct rkv_announcer *announcer, const struct rkv_turn *turn,
                    const struct rkv_presence *now, bool urgent)
{
    const struct rkv_presence *said = &announcer->said;
    uint64_t age_ms = (rkv_now_ns() - announcer->said_ns) / RKV_NS_PER_MS;
    if (strcmp(now->state, said->state) != 0 || now->whole != said->whole)
        return true;
    if (now->version != said->version && urgent)
        return true;
    uint64_t keys_gap = rkv_max(now->keys, said->keys) - rkv_min(now->keys, said->keys);
    if (now->done != said->done || strcmp(now->trouble, said->trouble) != 0 ||
        keys_gap > said->keys / KEYS_PARTS ||
        (now->version != said->version && works_uncounted(turn, now)))
        return age_ms >= PROGRESS_MS;
    return (now->keys != said->keys || now->version != said->version) && age_ms >= FIGURES_MS;
}

void rkv_announcer_keep(struct rkv_announcer *announcer, struct rkv_turn *turn, const char *state,
                        bool stranger, bool urgent)
{
    struct rkv_presence presence;
    struct rkv_error error;
    describe(turn, state, stranger, &presence);
    unsigned ttl_s =
        (unsigned)rkv_max((rkv_turn_lease_ns(turn) + RKV_NS_PER_S - 1) / RKV_NS_PER_S, TTL_S_MIN);
    uint64_t now_ns = rkv_now_ns();

    enum rkv_status status = RKV_OK;
    if (announcer->since_ns &&
        now_ns >= announcer->renewed_ns + ttl_s * RKV_NS_PER_S / RENEWALS_PER_TTL) {
        status = rkv_registry_renew(turn->registry, rkv_turn_timeout_ms(turn), &error);
        if (status == RKV_OK)
            announcer->renewed_ns = now_ns;
        if (status == RKV_NOT_FOUND)
            announcer->since_ns = 0;
    }
    if (!announcer->since_ns || ttl_s != announcer->ttl_s ||
        is_news(announcer, turn, &presence, urgent)) {
        status = rkv_registry_announce(turn->registry, &presence, ttl_s, rkv_turn_timeout_ms(turn),
                                       &error);
        if (status == RKV_OK) {
            announcer->said = presence;
            announcer->said_ns = now_ns;
            announcer->ttl_s = ttl_s;
            announcer->since_ns = announcer->since_ns ? announcer->since_ns : rkv_now_ns();
        }
    }
    if (status != RKV_OK) {
        rkv_fail(&turn->trouble, status, "etcd has not registered this server: %s", error.text);
        turn->etcd_fault = error;
    }
}
