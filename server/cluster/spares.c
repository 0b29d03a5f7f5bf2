#include "server/cluster/spares.h"

#include <string.h>
#include <strings.h>

/* One shared host outweighs a zone that is shared with every other copy. */
#define HOST_WEIGHT RKV_COPIES_MAX
#define COPY_WEIGHT ((HOST_WEIGHT + 1) * RKV_PRESENCES_MAX)

static int closeness(const struct rkv_presence *spare, const char *address, const char *zone)
{
    size_t host_bytes = (size_t)(strrchr(address, ':') - address) + 1;
    bool shares_host = strncasecmp(address, spare->address, host_bytes) == 0;
    return HOST_WEIGHT * shares_host + (*zone && strcmp(zone, spare->zone) == 0);
}

static int closeness_to_copy(const struct rkv_cluster_view *view, const struct rkv_presence *spare,
                             const struct rkv_replica *copy)
{
    const struct rkv_presence *presence = rkv_cluster_presence(view, copy->address);
    return COPY_WEIGHT * closeness(spare, copy->address, presence ? presence->zone : "");
}

unsigned rkv_spares_choose(const struct rkv_cluster_view *view,
                           const struct rkv_cluster_config *config,
                           const struct rkv_replica_group *group,
                           const struct rkv_presence *const *spares, unsigned count)
{
    unsigned best = 0;
    int best_score = 0;
    for (unsigned i = 0; i < count; i++) {
        int score = 0;
        for (unsigned other = 0; other < count; other++)
            score += closeness(spares[i], spares[other]->address, spares[other]->zone);
        for (unsigned replica = 0; replica < group->count; replica++)
            score -= closeness_to_copy(view, spares[i], &group->replicas[replica]);
        for (const struct rkv_replica_group *old = config->groups; !group->count && old < group;
             old++)
            score -= closeness_to_copy(view, spares[i], &old->replicas[0]);
        if (!i || score > best_score) {
            best = i;
            best_score = score;
        }
    }
    return best;
}
