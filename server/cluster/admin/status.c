#include "server/cluster/admin/status.h"

#include "common/base/text.h"
#include "common/base/util.h"
#include "server/cluster/fields.h"

static const struct rkv_presence absent = {.state = "down"};

static json_int_t number(uint64_t value)
{
    return (json_int_t)rkv_min(value, INT64_MAX);
}

static json_t *server_json(const char *address, const char *role, bool in_sync,
                           const struct rkv_presence *presence)
{
    const struct rkv_presence *said = presence ? presence : &absent;
    return json_pack("{ss ss sb sb so sI so sI sI so}", "address", address, "role", role, "in_sync",
                     in_sync, "alive", presence != NULL, "state", rkv_json_printable(said->state),
                     "keys", number(said->keys), "version", rkv_json_digits(said->version), "done",
                     number(said->done), "total", number(said->total), "trouble",
                     rkv_json_printable(said->trouble));
}

/* "0-99 200" */
static json_t *slots_json(const struct rkv_charter *charter, uint32_t id)
{
    char text[RKV_MAP_TEXT_BYTES] = "";
    size_t used = 0;
    for (unsigned slot = 0; slot < RKV_SLOTS; slot++) {
        if (charter->owners[slot] != id)
            continue;
        unsigned first = slot;
        while (slot + 1 < RKV_SLOTS && charter->owners[slot + 1] == id)
            slot++;
        used += rkv_format(text + used, sizeof text - used, "%s%u", used ? " " : "", first);
        if (slot > first)
            used += rkv_format(text + used, sizeof text - used, "-%u", slot);
    }
    return json_string(text);
}

static unsigned copies_required(const struct rkv_reading *reading, const struct rkv_crew *crew)
{
    const struct rkv_presence *primary =
        rkv_reading_presence(reading, crew->seats[crew->primary].address);
    return rkv_crew_copies_required(crew, primary ? primary->min_copies : 0);
}

static json_t *crew_json(const struct rkv_reading *reading, const struct rkv_charter *charter,
                         const struct rkv_crew *crew)
{
    json_t *members = json_array();
    for (unsigned i = 0; i < crew->count; i++) {
        const struct rkv_seat *seat = &crew->seats[i];
        const struct rkv_presence *presence = rkv_reading_presence(reading, seat->address);
        bool in_sync = presence ? presence->boot == seat->boot : seat->boot != 0;
        rkv_json_append(&members,
                        server_json(seat->address, i == crew->primary ? "primary" : "replica",
                                    in_sync, presence));
    }
    return json_pack("{sI sI so si si sb ss? si si so}", "id", number(crew->id), "term",
                     number(crew->term), "slots", slots_json(charter, crew->id), "slot_count",
                     (int)rkv_slots_count(charter->owners, crew->id), "goal_count",
                     (int)rkv_slots_count(charter->goals, crew->id), "leaving", crew->leaving,
                     "successor", crew->successor < 0 ? NULL : crew->seats[crew->successor].address,
                     "copies", (int)rkv_crew_copies(crew), "copies_required",
                     (int)copies_required(reading, crew), "members", members);
}

static json_t *move_json(const struct rkv_reading *reading, struct rkv_charter *charter)
{
    const struct rkv_move *move = &charter->move;
    if (move->phase == RKV_MOVE_NONE)
        return json_null();
    const struct rkv_crew *to = rkv_charter_crew(charter, move->to);
    RKV_ASSERT(to);
    const struct rkv_presence *taker = rkv_seat_holder(reading, &to->seats[to->primary]);
    if (!taker || move->phase != RKV_MOVE_COPYING)
        taker = &absent;
    int slots = 0;
    for (unsigned slot = 0; slot < RKV_SLOTS; slot++)
        slots += move->slots[slot];
    return json_pack("{sI sI ss si sI sI}", "from", number(move->from), "to", number(move->to),
                     "phase", rkv_move_phase_name(move->phase), "slot_count", slots, "done",
                     number(taker->done), "total", number(taker->total));
}

static bool crew_is_settled(const struct rkv_reading *reading, const struct rkv_crew *crew)
{
    const struct rkv_presence *primary = rkv_seat_holder(reading, &crew->seats[crew->primary]);
    bool settled = crew->successor < 0 && primary && strcmp(primary->state, "serving") == 0;
    for (const struct rkv_seat *seat = crew->seats; seat < crew->seats + crew->count; seat++) {
        /* A replica is not ready until it has read that it is in sync. */
        const struct rkv_presence *holder = rkv_seat_holder(reading, seat);
        settled &= holder ? strcmp(holder->state, "catching-up") != 0
                          : !rkv_reading_presence(reading, seat->address);
    }
    return settled;
}

static bool crew_is_healthy(const struct rkv_reading *reading, const struct rkv_crew *crew)
{
    bool healthy = crew->count >= copies_required(reading, crew);
    for (const struct rkv_seat *seat = crew->seats; seat < crew->seats + crew->count; seat++) {
        const struct rkv_presence *holder = rkv_seat_holder(reading, seat);
        healthy &= holder && strcmp(holder->state, "failed") != 0;
    }
    return healthy;
}

char *rkv_status_report(const struct rkv_reading *reading, struct rkv_plan *plan,
                        const char *etcd_fault)
{
    struct rkv_charter *charter = &plan->charter;
    json_t *crews = json_array(), *spares = json_array();
    bool settled = charter->count && charter->move.phase == RKV_MOVE_NONE &&
                   memcmp(charter->owners, charter->goals, sizeof charter->goals) == 0;
    bool healthy = !*etcd_fault;
    for (unsigned i = 0; i < charter->count; i++) {
        healthy &= crew_is_healthy(reading, &charter->crews[i]);
        rkv_json_append(&crews, crew_json(reading, charter, &charter->crews[i]));
        settled &= crew_is_settled(reading, &charter->crews[i]);
    }
    for (unsigned i = 0; i < reading->count; i++) {
        const struct rkv_presence *presence = &reading->presences[i];
        if (!rkv_charter_crew_of(charter, presence->address, NULL))
            rkv_json_append(&spares, server_json(presence->address, "spare", false, presence));
    }
    return rkv_json_finish(json_pack(
        "{sI sI so so so sb sb so ss* so*}", "epoch", number(charter->epoch), "lease_ms",
        number(charter->lease_ms), "shards", crews, "move", move_json(reading, charter), "spares",
        spares, "settled", settled, "healthy", settled && healthy, "etcd_trouble",
        rkv_json_printable(etcd_fault), "message", *plan->message ? plan->message : NULL, "again",
        plan->again ? json_true() : NULL));
}
