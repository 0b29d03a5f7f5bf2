#include "server/cluster/member/replacement.h"

#include "server/cluster/spares.h"
#include "server/runtime/report.h"

/* Each search reads every server's presence. */
#define SEARCH_EVERY_NS (2 * RKV_NS_PER_S)

/* The index of the one that it is timing, if that is still away; else of any other; else -1. */
static int find_absent(const struct rkv_replacement *replacement, const struct rkv_turn *turn)
{
    int found = -1;
    for (int i = 0; i < (int)turn->group->count; i++) {
        const struct rkv_replica *replica = &turn->group->replicas[i];
        if (!replica->boot && !rkv_cluster_presence(&turn->view, replica->address) &&
            (found < 0 || strcmp(replica->address, replacement->address) == 0))
            found = i;
    }
    return found;
}

/* NULL if there is none. */
static const struct rkv_presence *choose_spare(struct rkv_turn *turn, unsigned absent)
{
    const struct rkv_presence *spares[RKV_PRESENCES_MAX];
    unsigned count = 0;
    for (unsigned i = 0; i < turn->view.count; i++) {
        const struct rkv_presence *presence = &turn->view.presences[i];
        if (strcmp(presence->state, "spare") == 0 &&
            !rkv_cluster_group_of(&turn->view.config, presence->address, NULL))
            spares[count++] = presence;
    }
    struct rkv_replica_group staying = *turn->group;
    staying.replicas[absent] = staying.replicas[--staying.count];
    return count
               ? spares[rkv_spares_choose(&turn->view, &turn->view.config, &staying, spares, count)]
               : NULL;
}

bool rkv_replacement_step(struct rkv_replacement *replacement, struct rkv_turn *turn,
                          struct rkv_replica_group *draft)
{
    if (!turn->settings->replace_after_ms || !turn->sees_group)
        return false;
    int absent = find_absent(replacement, turn);
    if (absent < 0) {
        *replacement->address = '\0';
        return false;
    }
    struct rkv_replica *replica = &draft->replicas[absent];
    if (strcmp(replica->address, replacement->address) != 0) {
        memcpy(replacement->address, replica->address, sizeof replacement->address);
        replacement->due_ns = rkv_now_ns() + turn->settings->replace_after_ms * RKV_NS_PER_MS;
    }
    if (rkv_now_ns() < replacement->due_ns)
        return false;
    turn->wants_all = !turn->sees_all;
    if (turn->wants_all)
        return false;
    replacement->due_ns = rkv_now_ns() + SEARCH_EVERY_NS;
    const struct rkv_presence *spare = choose_spare(turn, (unsigned)absent);
    if (!spare)
        return false;
    rkv_report(RKV_WARNING, "the replica %s has stayed away, so the spare %s takes its place",
               replica->address, spare->address);
    *replica = rkv_replica_of(spare);
    return true;
}
