#include "server/replication/roster.h"

#include <stdlib.h>
#include <strings.h>

#include "common/base/clock.h"
#include "server/runtime/report.h"
#include "server/storage/copies.h"

/* Writes start to wait for a follower only when it is this close, and under a lease behind. */
#define LAG_BYTES_MAX (4 * RKV_MIB)

/* A follower that stores a long value more slowly than this counts as stalled. */
#define SLOWEST_BYTES_PER_S (8 * RKV_MIB)

/* A replica's seat, or the target of a move. It outlasts connections. */
struct rkv_place {
    char address[RKV_SHARD_NAME_BYTES]; /* empty if it is not in use */
    uint64_t seat_boot;                 /* not 0 while etcd has it in sync */
    bool joining;                       /* writes wait for it, though etcd does not say so */
    uint64_t threshold;                 /* what was committed without it */

    struct rkv_follower *follower;
    uint64_t boot; /* of the latest follower */
    bool whole;    /* it has acknowledged something */
    uint64_t acked;
    uint64_t marker, marker_ns; /* what was committed a while ago, and when */
    const char *fault;          /* one that lasts until it connects again */
    const char *verdict;        /* why etcd was asked to drop it */
    uint64_t progress_ns;       /* may lie ahead */
};

struct rkv_roster {
    struct rkv_disk *disk;
    void (*alert)(void *context);
    void *context;

    pthread_mutex_t mutex;
    uint64_t cluster, term; /* 0 unless it leads */
    uint32_t crew;
    struct rkv_move move;                    /* of its own slots; otherwise with no attempt */
    struct rkv_place places[RKV_COPIES_MAX]; /* the last is the target's */
};

#define REPLICAS_MAX (RKV_COPIES_MAX - 1)
#define EACH_REPLICA(place, roster)                                                                \
    for (struct rkv_place * (place) = (roster)->places; (place) < (roster)->places + REPLICAS_MAX; \
         (place)++)

enum rkv_status rkv_roster_open(struct rkv_disk *disk, void (*alert)(void *context), void *context,
                                struct rkv_roster **roster, struct rkv_error *error)
{
    *roster = malloc(sizeof **roster);
    if (!*roster)
        return rkv_fail(error, RKV_NO_RESOURCES, "no memory for the list of replicas");
    **roster = (struct rkv_roster){
        .disk = disk, .alert = alert, .context = context, .mutex = PTHREAD_MUTEX_INITIALIZER};
    return RKV_OK;
}

void rkv_roster_close(struct rkv_roster *roster)
{
    free(roster);
}

static bool holds_gate(const struct rkv_place *place)
{
    return place->seat_boot || place->joining;
}

static uint64_t least_acked(struct rkv_roster *roster)
{
    uint64_t least = RKV_GATE_OPEN;
    EACH_REPLICA(place, roster)
    if (holds_gate(place))
        least = rkv_min(least, place->acked);
    return least;
}

/* Returns what is committed already. */
static uint64_t set_gate(struct rkv_roster *roster)
{
    return rkv_disk_set_gate(roster->disk, least_acked(roster));
}

static void wake(struct rkv_follower *follower)
{
    if (!follower->parked)
        return;
    follower->parked = false;
    follower->wake(follower);
}

static void dismiss(struct rkv_place *place)
{
    struct rkv_follower *follower = place->follower;
    if (!follower)
        return;
    place->follower = NULL;
    follower->place = NULL;
    follower->dismissed = true;
    wake(follower);
}

static void vacate(struct rkv_place *place)
{
    dismiss(place);
    *place = (struct rkv_place){0};
}

static struct rkv_place *place_of(struct rkv_roster *roster, const char *address)
{
    EACH_REPLICA(place, roster)
    if (strcasecmp(place->address, address) == 0)
        return place;
    return NULL;
}

/* ---- Followers */

static void attach(struct rkv_place *place, const struct rkv_follow *follow,
                   struct rkv_follower *follower)
{
    dismiss(place);
    if (!holds_gate(place)) {
        place->whole = false;
        place->acked = 0;
    }
    place->follower = follower;
    place->boot = follow->boot;
    place->fault = NULL;
    follower->heard_ns = place->progress_ns = rkv_now_ns();
    follower->place = place;
}

static enum rkv_status enrol_target(struct rkv_roster *roster, const struct rkv_follow *follow,
                                    struct rkv_follower *follower, struct rkv_error *error)
{
    if (follow->attempt != roster->move.attempt)
        return rkv_fail(error, RKV_BUSY, "this server does not know of that move");
    follower->moving = follower->needs_pages = true;
    memcpy(follower->slots, roster->move.slots, sizeof follower->slots);
    /* Flushes are refused by now, so none lies beyond this. */
    follower->start = rkv_disk_positions(roster->disk).appended;
    vacate(&roster->places[REPLICAS_MAX]);
    attach(&roster->places[REPLICAS_MAX], follow, follower);
    return RKV_OK;
}

static enum rkv_status enrol_replica(struct rkv_roster *roster, const struct rkv_follow *follow,
                                     const char *address, struct rkv_follower *follower,
                                     struct rkv_error *error)
{
    struct rkv_place *place = *address ? place_of(roster, address) : NULL;
    if (!place)
        return rkv_fail(error, RKV_BUSY, "this server does not know of that replica");
    follower->needs_pages = !rkv_disk_find_version(roster->disk, follow->version, &follower->start);
    if (follower->needs_pages)
        follower->start = rkv_disk_positions(roster->disk).committed;
    /* It would wipe a copy that etcd may yet promote, or answer for another run's. */
    bool restarted = follow->boot != (place->seat_boot ? place->seat_boot : place->boot);
    if (holds_gate(place) && (restarted || follower->needs_pages)) {
        place->fault = restarted ? "it has restarted" : "its log has parted from this one";
        return rkv_fail(error, RKV_BUSY, "the replica must first leave the in-sync set");
    }
    attach(place, follow, follower);
    return RKV_OK;
}

enum rkv_status rkv_roster_enrol(struct rkv_roster *roster, const struct rkv_follow *follow,
                                 const char *address, struct rkv_follower *follower,
                                 struct rkv_error *error)
{
    enum rkv_status status;
    rkv_lock(&roster->mutex);
    if (!roster->term || follow->cluster != roster->cluster || follow->crew != roster->crew ||
        follow->term != roster->term || !follow->boot)
        status = rkv_fail(error, RKV_BUSY, "this server is not that shard's primary just now");
    else if (follow->attempt)
        status = enrol_target(roster, follow, follower, error);
    else
        status = enrol_replica(roster, follow, address, follower, error);
    rkv_unlock(&roster->mutex);
    if (status != RKV_OK)
        roster->alert(roster->context);
    return status;
}

void rkv_roster_drop(struct rkv_roster *roster, struct rkv_follower *follower)
{
    rkv_lock(&roster->mutex);
    struct rkv_place *place = follower->place;
    if (place) {
        place->fault = "its connection has ended";
        dismiss(place);
    }
    rkv_unlock(&roster->mutex);
    if (place)
        roster->alert(roster->context);
}

static bool has_more(const struct rkv_follower *follower, const struct rkv_positions *positions)
{
    return (follower->moving ? positions->committed : positions->appended) > follower->position;
}

bool rkv_roster_park(struct rkv_roster *roster, struct rkv_follower *follower, uint64_t position)
{
    rkv_lock(&roster->mutex);
    struct rkv_positions positions = rkv_disk_positions(roster->disk);
    follower->position = position;
    bool parked = follower->parked = follower->place && !has_more(follower, &positions);
    rkv_unlock(&roster->mutex);
    return parked;
}

void rkv_roster_notice(struct rkv_roster *roster)
{
    rkv_lock(&roster->mutex);
    struct rkv_positions positions = rkv_disk_positions(roster->disk);
    for (unsigned i = 0; i < RKV_COPIES_MAX; i++) {
        struct rkv_follower *follower = roster->places[i].follower;
        if (follower && has_more(follower, &positions))
            wake(follower);
    }
    rkv_unlock(&roster->mutex);
}

void rkv_roster_acknowledge(struct rkv_roster *roster, struct rkv_follower *follower,
                            uint64_t position)
{
    rkv_lock(&roster->mutex);
    struct rkv_place *place = follower->place;
    bool first = place && !place->whole;
    if (place) {
        place->whole = true;
        place->acked = rkv_max(place->acked, position);
        place->progress_ns = rkv_max(place->progress_ns, rkv_now_ns());
        if (holds_gate(place))
            set_gate(roster);
    }
    rkv_unlock(&roster->mutex);
    if (first)
        roster->alert(roster->context);
}

void rkv_roster_allow_for(struct rkv_roster *roster, struct rkv_follower *follower, uint64_t bytes)
{
    rkv_lock(&roster->mutex);
    if (follower->place)
        follower->place->progress_ns = rkv_now_ns() + bytes * RKV_NS_PER_S / SLOWEST_BYTES_PER_S;
    rkv_unlock(&roster->mutex);
}

bool rkv_roster_is_in_sync(struct rkv_roster *roster, const struct rkv_follower *follower)
{
    rkv_lock(&roster->mutex);
    bool in_sync = follower->place && follower->place->seat_boot;
    rkv_unlock(&roster->mutex);
    return in_sync;
}

/* ---- Decisions */

static const struct rkv_seat *replica_seat(const struct rkv_crew *crew, const char *address)
{
    for (unsigned i = 0; i < crew->count; i++)
        if (i != crew->primary && strcasecmp(crew->seats[i].address, address) == 0)
            return &crew->seats[i];
    return NULL;
}

static void take_seat(struct rkv_roster *roster, const struct rkv_seat *seat)
{
    struct rkv_place *place = place_of(roster, seat->address);
    if (!place) {
        place = place_of(roster, "");
        RKV_ASSERT(place);
        memcpy(place->address, seat->address, sizeof place->address);
        place->progress_ns = rkv_now_ns();
    } else if (seat->boot && !place->seat_boot) {
        rkv_report(RKV_INFO, "the replica %s is in sync", seat->address);
    } else if (!seat->boot && place->seat_boot && place->verdict) {
        rkv_report(RKV_WARNING, "the replica %s is out of sync: %s", seat->address, place->verdict);
    }
    place->seat_boot = seat->boot;
    place->joining &= !seat->boot;
}

void rkv_roster_update(struct rkv_roster *roster, const struct rkv_charter *charter,
                       const struct rkv_crew *crew)
{
    const struct rkv_move *move = &charter->move;
    rkv_lock(&roster->mutex);
    roster->cluster = charter->cluster;
    roster->crew = crew->id;
    roster->term = crew->term;
    EACH_REPLICA(place, roster)
    if (!replica_seat(crew, place->address))
        vacate(place);
    for (unsigned i = 0; i < crew->count; i++)
        if (i != crew->primary)
            take_seat(roster, &crew->seats[i]);

    uint64_t attempt =
        move->phase == RKV_MOVE_COPYING && move->from == crew->id ? move->attempt : 0;
    if (attempt != roster->move.attempt) {
        vacate(&roster->places[REPLICAS_MAX]);
        roster->move = *move;
        roster->move.attempt = attempt;
    }
    set_gate(roster);
    rkv_unlock(&roster->mutex);
}

void rkv_roster_clear(struct rkv_roster *roster)
{
    rkv_lock(&roster->mutex);
    roster->term = roster->move.attempt = 0;
    for (unsigned i = 0; i < RKV_COPIES_MAX; i++)
        vacate(&roster->places[i]);
    rkv_unlock(&roster->mutex);
}

/* NULL if nothing is wrong. */
static const char *diagnose(struct rkv_place *place, const struct rkv_positions *positions,
                            uint64_t lease_ns)
{
    uint64_t now_ns = rkv_now_ns();
    if (place->fault)
        return place->fault;
    if (!place->follower)
        return now_ns > place->progress_ns + lease_ns ? "it has not connected" : NULL;
    if (now_ns > place->follower->heard_ns + lease_ns)
        return "it has been silent for a lease";
    if (place->acked >= positions->appended)
        place->progress_ns = now_ns;
    return now_ns > place->progress_ns + 2 * lease_ns ? "it has stopped storing writes" : NULL;
}

static bool keeps_up(struct rkv_place *place, const struct rkv_positions *positions,
                     uint64_t lease_ns)
{
    if (!place->follower || !place->whole || diagnose(place, positions, lease_ns))
        return false;
    if (place->joining || place->acked >= positions->committed)
        return true;
    /* Bytes alone do not tell, since a long value takes few of the log's. */
    uint64_t now_ns = rkv_now_ns();
    bool reached = place->acked >= place->marker, late = now_ns > place->marker_ns + lease_ns;
    if (reached || late) {
        place->marker = positions->committed;
        place->marker_ns = now_ns;
    }
    return reached && !late && place->acked + LAG_BYTES_MAX >= positions->committed;
}

/* Returns the boot that the seat should name. */
static uint64_t judge(struct rkv_roster *roster, struct rkv_place *place, uint64_t lease_ns)
{
    struct rkv_positions positions = rkv_disk_positions(roster->disk);
    if (place->seat_boot) {
        place->verdict = diagnose(place, &positions, lease_ns);
        return place->verdict ? 0 : place->seat_boot;
    }
    bool was_joining = place->joining;
    place->joining = keeps_up(place, &positions, lease_ns);
    if (place->joining != was_joining)
        place->threshold = set_gate(roster);
    return place->joining && place->acked >= place->threshold ? place->boot : 0;
}

bool rkv_roster_review(struct rkv_roster *roster, struct rkv_crew *draft, uint64_t lease_ns)
{
    bool changed = false;
    rkv_lock(&roster->mutex);
    for (unsigned i = 0; i < draft->count; i++) {
        if (i == draft->primary)
            continue;
        struct rkv_seat *seat = &draft->seats[i];
        struct rkv_place *place = place_of(roster, seat->address);
        RKV_ASSERT(place);
        uint64_t boot = judge(roster, place, lease_ns);
        changed |= boot != seat->boot;
        seat->boot = boot;
    }
    rkv_unlock(&roster->mutex);
    return changed;
}

bool rkv_roster_all_have(struct rkv_roster *roster, uint64_t position)
{
    rkv_lock(&roster->mutex);
    bool have = least_acked(roster) >= position;
    rkv_unlock(&roster->mutex);
    return have;
}

bool rkv_roster_target_is_ready(struct rkv_roster *roster, uint64_t lease_ns, uint64_t *position)
{
    rkv_lock(&roster->mutex);
    struct rkv_positions positions = rkv_disk_positions(roster->disk);
    struct rkv_place *place = &roster->places[REPLICAS_MAX];
    bool ready = place->joining = keeps_up(place, &positions, lease_ns);
    *position = place->acked;
    rkv_unlock(&roster->mutex);
    return ready;
}
