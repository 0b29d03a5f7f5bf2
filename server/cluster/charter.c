/* The rules of a charter. Its JSON is in charter_json.c. */
#include "server/cluster/charter.h"

#include <strings.h>

#include "common/base/util.h"
#include "common/format/wire.h"

/* The index of a crew, or the count. */
static unsigned place_of(const struct rkv_charter *charter, uint32_t id)
{
    unsigned place = 0;
    while (place < charter->count && charter->crews[place].id != id)
        place++;
    return place;
}

struct rkv_crew *rkv_charter_crew(struct rkv_charter *charter, uint32_t id)
{
    unsigned place = place_of(charter, id);
    return place < charter->count ? &charter->crews[place] : NULL;
}

struct rkv_crew *rkv_charter_crew_of(struct rkv_charter *charter, const char *address,
                                     unsigned *seat)
{
    for (struct rkv_crew *crew = charter->crews; crew < charter->crews + charter->count; crew++)
        for (unsigned i = 0; i < crew->count; i++) {
            if (strcasecmp(crew->seats[i].address, address) != 0)
                continue;
            if (seat)
                *seat = i;
            return crew;
        }
    return NULL;
}

unsigned rkv_slots_count(const uint32_t ids[RKV_SLOTS], uint32_t id)
{
    unsigned count = 0;
    for (unsigned slot = 0; slot < RKV_SLOTS; slot++)
        count += ids[slot] == id;
    return count;
}

unsigned rkv_crew_copies(const struct rkv_crew *crew)
{
    unsigned copies = 0;
    for (unsigned i = 0; i < crew->count; i++)
        copies += crew->seats[i].boot != 0;
    return copies;
}

unsigned rkv_crew_replicas(const struct rkv_crew *crew)
{
    return crew->seeding ? 0 : crew->count - 1;
}

unsigned rkv_crew_copies_required(const struct rkv_crew *crew, unsigned min_copies)
{
    if (min_copies)
        return min_copies;
    return rkv_crew_replicas(crew) ? 2 : 1;
}

/* ---- The map ---- */

static void describe(const struct rkv_crew *crew, struct rkv_map *map, unsigned shard)
{
    struct rkv_replicas *replicas = &map->replicas[shard];
    for (unsigned i = 0; i < crew->count; i++) {
        struct rkv_shard *server =
            i == crew->primary ? &map->shards[shard] : &replicas->servers[replicas->count++];
        RKV_ASSERT(rkv_shard_parse(crew->seats[i].address, server, NULL) == RKV_OK);
        server->resp_port = crew->seats[i].resp_port;
    }
}

void rkv_charter_map(const struct rkv_charter *charter, const char *address, uint64_t boot,
                     struct rkv_membership *membership)
{
    struct rkv_map *map = &membership->map;
    uint32_t ids[RKV_SHARDS_MAX] = {0};
    memset(map, 0, sizeof *map);
    map->epoch = charter->epoch;
    membership->self = RKV_NO_SHARD;
    for (unsigned slot = 0; slot < RKV_SLOTS; slot++) {
        unsigned shard = 0;
        while (shard < map->count && ids[shard] != charter->owners[slot])
            shard++;
        map->owners[slot] = (uint8_t)shard;
        if (shard < map->count)
            continue;
        unsigned place = place_of(charter, charter->owners[slot]);
        RKV_ASSERT(place < charter->count);
        const struct rkv_crew *crew = &charter->crews[place];
        const struct rkv_seat *primary = &crew->seats[crew->primary];
        ids[map->count++] = crew->id;
        describe(crew, map, shard);
        if (primary->boot == boot && strcasecmp(primary->address, address) == 0)
            membership->self = shard;
    }
}

/* At least the length of the map's text, now and after each planned move, so that no move finds
 * halfway that it cannot finish. */
static size_t map_bytes_bound(const struct rkv_charter *charter)
{
    size_t bytes = 0;
    for (unsigned i = 0; i < charter->count; i++)
        for (unsigned seat = 0; seat < charter->crews[i].count; seat++) {
            const struct rkv_seat *taken = &charter->crews[i].seats[seat];
            bytes += strlen(" replica ") + strlen(taken->address) +
                     (taken->resp_port ? strlen(" resp 65535") : 0);
        }
    for (unsigned slot = 0; slot < RKV_SLOTS; slot++)
        if (!slot || charter->owners[slot] != charter->owners[slot - 1] ||
            charter->goals[slot] != charter->goals[slot - 1])
            bytes += strlen(" 16382-16383");
    return bytes;
}

/* ---- Checking ---- */

bool rkv_address_is_canonical(const char *address)
{
    struct rkv_shard shard;
    return rkv_shard_parse(address, &shard, NULL) == RKV_OK && strcmp(shard.name, address) == 0;
}

static bool is_seated_earlier(const struct rkv_charter *charter, unsigned place, unsigned seat)
{
    const char *address = charter->crews[place].seats[seat].address;
    for (unsigned i = 0; i <= place; i++)
        for (unsigned other = 0; other < (i < place ? charter->crews[i].count : seat); other++)
            if (strcasecmp(charter->crews[i].seats[other].address, address) == 0)
                return true;
    return false;
}

static const char *crew_fault(const struct rkv_charter *charter, unsigned place)
{
    const struct rkv_crew *crew = &charter->crews[place];
    if (!crew->id || crew->id > charter->last_id || place_of(charter, crew->id) != place)
        return "its id is 0, above the last one given out, or used twice";
    if (!crew->count || crew->count > RKV_COPIES_MAX)
        return "it has no members, or too many";
    if (crew->primary >= crew->count || !crew->seats[crew->primary].boot || !crew->term)
        return "it has no primary with a boot and a term";
    if (crew->successor < -1 || crew->successor >= (int)crew->count ||
        crew->successor == (int)crew->primary)
        return "its successor is not one of its replicas";
    for (unsigned seat = 0; seat < crew->count; seat++) {
        if (!rkv_address_is_canonical(crew->seats[seat].address))
            return "a member's address is not HOST:PORT";
        if (is_seated_earlier(charter, place, seat))
            return "a member is listed twice";
    }
    return NULL;
}

static const char *move_fault(const struct rkv_charter *charter)
{
    const struct rkv_move *move = &charter->move;
    if (move->phase == RKV_MOVE_NONE)
        return NULL;
    if (move->from == move->to || place_of(charter, move->from) == charter->count ||
        place_of(charter, move->to) == charter->count)
        return "is not between two of the shards";
    uint32_t owner = move->phase == RKV_MOVE_CLEANING ? move->to : move->from;
    bool any = false;
    for (unsigned slot = 0; slot < RKV_SLOTS; slot++) {
        if (move->slots[slot] && charter->owners[slot] != owner)
            return "has a slot whose owner does not suit its phase";
        any |= move->slots[slot];
    }
    return any ? NULL : "has no slots";
}

enum rkv_status rkv_charter_check(const struct rkv_charter *charter, struct rkv_error *error)
{
    const char *fault;
    if (!charter->cluster || !charter->epoch)
        return rkv_fail(error, RKV_CORRUPT, "the cluster's id or epoch is 0");
    if (charter->lease_ms < RKV_LEASE_MS_MIN || charter->lease_ms > RKV_LEASE_MS_MAX)
        return rkv_fail(error, RKV_CORRUPT, "the lease is not within %d-%d ms", RKV_LEASE_MS_MIN,
                        RKV_LEASE_MS_MAX);
    for (unsigned i = 0; i < charter->count; i++)
        if ((fault = crew_fault(charter, i)))
            return rkv_fail(error, RKV_CORRUPT, "shard %u: %s", charter->crews[i].id, fault);
    for (unsigned slot = 0; slot < RKV_SLOTS; slot++)
        if (place_of(charter, charter->owners[slot]) == charter->count ||
            place_of(charter, charter->goals[slot]) == charter->count)
            return rkv_fail(error, RKV_CORRUPT, "slot %u has no owner, or no goal", slot);
    if ((fault = move_fault(charter)))
        return rkv_fail(error, RKV_CORRUPT, "the move %s", fault);
    if (map_bytes_bound(charter) > RKV_MAP_TEXT_BYTES - 2)
        return rkv_fail(error, RKV_TOO_LARGE,
                        "the map could grow past %d bytes; use shorter host names, fewer servers "
                        "or fewer ranges of slots",
                        RKV_MAP_TEXT_BYTES - 2);
    return RKV_OK;
}

/* ---- Settling ---- */

static void dissolve_leavers(struct rkv_charter *charter)
{
    const struct rkv_move *move = &charter->move;
    unsigned kept = 0;
    for (unsigned i = 0; i < charter->count; i++) {
        uint32_t id = charter->crews[i].id;
        bool moving = move->phase != RKV_MOVE_NONE && (move->from == id || move->to == id);
        if (!charter->crews[i].leaving || moving || rkv_slots_count(charter->owners, id) ||
            rkv_slots_count(charter->goals, id))
            memmove(&charter->crews[kept++], &charter->crews[i], sizeof *charter->crews);
    }
    memset(&charter->crews[kept], 0, (charter->count - kept) * sizeof *charter->crews);
    charter->count = kept;
}

static void start_next_move(struct rkv_charter *charter)
{
    struct rkv_move *move = &charter->move;
    memset(move, 0, sizeof *move);
    for (unsigned slot = 0; slot < RKV_SLOTS; slot++) {
        if (charter->owners[slot] == charter->goals[slot])
            continue;
        if (move->phase == RKV_MOVE_NONE) {
            move->phase = RKV_MOVE_COPYING;
            move->from = charter->owners[slot];
            move->to = charter->goals[slot];
        }
        move->slots[slot] = charter->owners[slot] == move->from && charter->goals[slot] == move->to;
    }
}

static bool look_alike(const struct rkv_crew *a, const struct rkv_crew *b)
{
    bool alike = a->count == b->count && a->primary == b->primary;
    for (unsigned i = 0; alike && i < a->count; i++)
        alike = strcmp(a->seats[i].address, b->seats[i].address) == 0 &&
                a->seats[i].resp_port == b->seats[i].resp_port;
    return alike;
}

static bool needs_new_epoch(const struct rkv_charter *before, const struct rkv_charter *after)
{
    if (memcmp(before->owners, after->owners, sizeof after->owners) != 0)
        return true;
    for (const struct rkv_crew *crew = after->crews; crew < after->crews + after->count; crew++) {
        unsigned place = place_of(before, crew->id);
        if (place == before->count)
            continue;
        const struct rkv_crew *was = &before->crews[place];
        if (was->term != crew->term ||
            (!look_alike(was, crew) && rkv_slots_count(after->owners, crew->id)))
            return true;
    }
    return false;
}

enum rkv_status rkv_charter_settle(const struct rkv_charter *before, struct rkv_charter *after,
                                   struct rkv_error *error)
{
    dissolve_leavers(after);
    for (struct rkv_crew *crew = after->crews; crew < after->crews + after->count; crew++)
        crew->seeding &= crew->count > 1 && rkv_crew_copies(crew) < 2;
    if (after->move.phase == RKV_MOVE_NONE)
        start_next_move(after);
    after->epoch = before->epoch + needs_new_epoch(before, after);
    /* No member could read a charter that broke the rules, so none is ever stored. */
    enum rkv_status status = rkv_charter_check(after, error);
    if (status == RKV_CORRUPT)
        return rkv_fail_within(error, RKV_INVALID, "the edit would damage the charter");
    return status;
}
