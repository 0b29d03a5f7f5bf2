#include "client/node/assignment.h"

#include <string.h>

#define SLOTS_SHOWN_BYTES 80
#define MAP_SHOWN_BYTES 160

static void describe(const struct rkv_map *map, unsigned shard, char out[SLOTS_SHOWN_BYTES])
{
    if (map)
        rkv_map_format_slots(map, shard, out, SLOTS_SHOWN_BYTES);
    else
        memcpy(out, "0-16383", sizeof "0-16383");
}

static bool same_slots(const struct rkv_assignment *assignment, const struct rkv_membership *claim)
{
    for (unsigned slot = 0; (assignment->map || claim) && slot < RKV_SLOTS; slot++) {
        bool expected = !assignment->map || assignment->map->owners[slot] == assignment->shard;
        if (expected != (!claim || claim->map.owners[slot] == claim->self))
            return false;
    }
    return true;
}

enum rkv_status rkv_assignment_check(const struct rkv_assignment *assignment,
                                     const struct rkv_membership *claim, bool first,
                                     struct rkv_error *error)
{
    if (!assignment->known)
        return RKV_OK;
    if (first && assignment->map && !claim)
        return rkv_fail(error, RKV_WRONG_SHARD,
                        "it is no shard, but others count it as one; give it their --shards");
    if (first && assignment->map && !rkv_map_equal(assignment->map, &claim->map)) {
        char its[MAP_SHOWN_BYTES], theirs[MAP_SHOWN_BYTES];
        rkv_map_format(&claim->map, its, sizeof its);
        rkv_map_format(assignment->map, theirs, sizeof theirs);
        return rkv_fail(error, RKV_WRONG_SHARD,
                        "the servers disagree on --shards: it has \"%s\", and another \"%s\"", its,
                        theirs);
    }
    if (same_slots(assignment, claim))
        return RKV_OK;
    char has[SLOTS_SHOWN_BYTES], expected[SLOTS_SHOWN_BYTES];
    describe(claim ? &claim->map : NULL, claim ? claim->self : 0, has);
    describe(assignment->map, assignment->shard, expected);
    return rkv_fail(error, RKV_WRONG_SHARD,
                    "it has the slots %s, where this client expects %s; correct its --shards, or "
                    "connect anew",
                    has, expected);
}
