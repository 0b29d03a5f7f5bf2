#include "server/cluster/admin/plan.h"

#include <strings.h>

#include "common/base/text.h"
#include "common/base/util.h"
#include "server/cluster/admin/shares.h"

struct job {
    const struct rkv_reading *reading;
    const struct rkv_words *words;
    uint64_t random;
    struct rkv_plan *plan;
    struct rkv_charter *charter;
    struct rkv_error *error;
};

#define REFUSE(job, ...) (rkv_fail((job)->error, RKV_INVALID, __VA_ARGS__), RKV_INVALID)
#define TELL(job, ...) rkv_format((job)->plan->message, sizeof(job)->plan->message, __VA_ARGS__)

static const char *plural(unsigned count)
{
    return count == 1 ? "" : "s";
}

const struct rkv_presence *rkv_seat_holder(const struct rkv_reading *reading,
                                           const struct rkv_seat *seat)
{
    const struct rkv_presence *presence = rkv_reading_presence(reading, seat->address);
    return presence && presence->boot == seat->boot ? presence : NULL;
}

/* A seat other than `except` whose server runs and has every acknowledged write, or -1. */
static int find_holder(const struct job *job, const struct rkv_crew *crew, int except)
{
    for (int i = 0; i < (int)crew->count; i++)
        if (i != except && rkv_seat_holder(job->reading, &crew->seats[i]))
            return i;
    return -1;
}

/* Whether it owns slots, or is to. */
static bool has_slots(const struct job *job, const struct rkv_crew *crew)
{
    return rkv_slots_count(job->charter->owners, crew->id) ||
           rkv_slots_count(job->charter->goals, crew->id);
}

/* The fewest replicas of any shard that has both slots and replicas; 0 if none has. */
static unsigned usual_replicas(const struct job *job)
{
    const struct rkv_charter *charter = job->charter;
    unsigned fewest = 0;
    for (const struct rkv_crew *crew = charter->crews; crew < charter->crews + charter->count;
         crew++) {
        unsigned replicas = rkv_crew_replicas(crew);
        if (replicas && (!fewest || replicas < fewest) &&
            rkv_slots_count(charter->owners, crew->id))
            fewest = replicas;
    }
    return fewest;
}

static enum rkv_status find_shard(struct job *job, struct rkv_crew **crew)
{
    *crew = rkv_charter_crew(job->charter, job->words->shard);
    return *crew ? RKV_OK : REFUSE(job, "there is no shard %u", job->words->shard);
}

static enum rkv_status find_member(struct job *job, struct rkv_crew **crew, unsigned *seat)
{
    *crew = rkv_charter_crew_of(job->charter, job->words->addresses[0], seat);
    return *crew ? RKV_OK : REFUSE(job, "%s is in no shard", job->words->addresses[0]);
}

/* ---- Seating servers ---- */

static enum rkv_status find_running(struct job *job, const char *address,
                                    const struct rkv_presence **presence)
{
    *presence = rkv_reading_presence(job->reading, address);
    if (!*presence)
        return REFUSE(job,
                      "%s is not registered; start it with --etcd and the same --cluster-name, and "
                      "name it as `status` does",
                      address);
    if ((*presence)->stranger)
        return REFUSE(job,
                      "%s holds keys from outside this cluster; start it on an empty directory, "
                      "and bring them in with `kvctl dump` and `load`",
                      address);
    return RKV_OK;
}

static enum rkv_status seat_spare(struct job *job, struct rkv_crew *crew, const char *address)
{
    const struct rkv_presence *presence;
    const struct rkv_crew *seated = rkv_charter_crew_of(job->charter, address, NULL);
    if (seated)
        return REFUSE(job, "%s is in shard %u already", address, seated->id);
    if (crew->count == RKV_COPIES_MAX)
        return REFUSE(job, "a shard has at most %d servers", RKV_COPIES_MAX);
    enum rkv_status status = find_running(job, address, &presence);
    if (status != RKV_OK)
        return status;
    struct rkv_seat *seat = &crew->seats[crew->count];
    memcpy(seat->address, presence->address, sizeof seat->address);
    seat->resp_port = presence->resp_port;
    seat->boot = crew->count++ ? 0 : presence->boot;
    return RKV_OK;
}

static enum rkv_status found_crew(struct job *job, struct rkv_crew **crew)
{
    struct rkv_charter *charter = job->charter;
    if (charter->count == RKV_SHARDS_MAX)
        return REFUSE(job, "a cluster has at most %d shards", RKV_SHARDS_MAX);
    *crew = &charter->crews[charter->count++];
    (*crew)->id = ++charter->last_id;
    (*crew)->term = 1;
    (*crew)->successor = -1;
    return RKV_OK;
}

static bool share_host(const char *a, const char *b)
{
    size_t length = (size_t)(strrchr(a, ':') - a) + 1;
    return strncasecmp(a, b, length) == 0;
}

/* The index of the spare that suits the crew best: on a host that it lacks, and of those on the
 * host with the most spares left. For a primary, on the host with the fewest primaries. */
static unsigned choose_spare(const struct job *job, const struct rkv_crew *crew,
                             const char *const *spares, unsigned count)
{
    unsigned best = 0;
    int best_score = 0;
    for (unsigned i = 0; i < count; i++) {
        int score = 0;
        for (unsigned other = 0; other < count; other++)
            score += share_host(spares[i], spares[other]);
        for (unsigned seat = 0; seat < crew->count; seat++)
            score -= RKV_PRESENCES_MAX * share_host(spares[i], crew->seats[seat].address);
        for (const struct rkv_crew *old = job->charter->crews; !crew->count && old < crew; old++)
            score -= RKV_PRESENCES_MAX * share_host(spares[i], old->seats[0].address);
        if (!i || score > best_score) {
            best = i;
            best_score = score;
        }
    }
    return best;
}

static enum rkv_status create(struct job *job)
{
    const struct rkv_words *words = job->words;
    struct rkv_charter *charter = job->charter;
    const char *spares[RKV_PRESENCES_MAX];
    unsigned count = 0;
    if (job->reading->revision)
        return REFUSE(job, "the cluster exists already; `add` brings in more servers");
    for (; count < words->count; count++)
        spares[count] = words->addresses[count];
    for (unsigned i = 0; !words->count && i < job->reading->count; i++)
        if (!job->reading->presences[i].stranger)
            spares[count++] = job->reading->presences[i].address;
    if (!count)
        return REFUSE(job, "no server with an empty directory is registered; start some with "
                           "--etcd");
    unsigned replicas = words->has_replicas ? words->replicas : count > 1;
    unsigned copies = replicas + 1, left_over = count % copies;
    if (left_over && words->has_replicas)
        return REFUSE(job, "%u server%s cannot be divided into shards of %u", count, plural(count),
                      copies);
    charter->cluster = job->random;
    charter->lease_ms = words->lease_ms;
    struct rkv_crew *crew = NULL;
    for (enum rkv_status status; count; count--) {
        if ((!crew || (crew->count == copies && count > left_over)) &&
            (status = found_crew(job, &crew)) != RKV_OK)
            return status;
        unsigned chosen = words->count ? 0 : choose_spare(job, crew, spares, count);
        if ((status = seat_spare(job, crew, spares[chosen])) != RKV_OK)
            return status;
        memmove(&spares[chosen], &spares[chosen + 1], (count - chosen - 1) * sizeof *spares);
    }
    rkv_shares_deal(charter);
    memcpy(charter->owners, charter->goals, sizeof charter->owners);
    if (left_over && charter->count == 1)
        replicas++;
    TELL(job, "created a cluster of %u shard%s, with %u replica%s to a shard%s", charter->count,
         plural(charter->count), replicas, plural(replicas),
         left_over && charter->count > 1 ? ", and 2 in the last" : "");
    return RKV_OK;
}

static enum rkv_status add_shard(struct job *job)
{
    struct rkv_crew *crew;
    enum rkv_status status = found_crew(job, &crew);
    for (unsigned i = 0; status == RKV_OK && i < job->words->count; i++)
        status = seat_spare(job, crew, job->words->addresses[i]);
    if (status != RKV_OK)
        return status;
    unsigned usual = usual_replicas(job);
    if (rkv_crew_replicas(crew) < usual)
        TELL(job,
             "added shard %u; before `rebalance` can give it slots it needs %u replica%s, from "
             "`add --to %u ADDR`",
             crew->id, usual, plural(usual), crew->id);
    else
        TELL(job, "added shard %u; it has no slots until `rebalance`", crew->id);
    return RKV_OK;
}

static enum rkv_status add_replica(struct job *job)
{
    struct rkv_crew *crew;
    enum rkv_status status = find_shard(job, &crew);
    if (status != RKV_OK)
        return status;
    TELL(job, "added %s to shard %u", job->words->addresses[0], crew->id);
    crew->seeding |= crew->count == 1 && has_slots(job, crew);
    return seat_spare(job, crew, job->words->addresses[0]);
}

/* ---- Primaries, and leaving ---- */

/* Refuses to leave a replicated shard's keys on one disk, unless the operator has said so. */
static enum rkv_status review_removal(struct job *job, const struct rkv_crew *crew, unsigned seat)
{
    const struct rkv_words *words = job->words;
    const char *address = crew->seats[seat].address;
    if (crew->count == 1)
        return REFUSE(job, "%s is all of shard %u; use `remove --shard %u`", address, crew->id,
                      crew->id);
    if (crew->seats[seat].boot && seat != crew->primary && find_holder(job, crew, (int)seat) < 0)
        return REFUSE(job,
                      "%s may have the last copy of shard %u: no other server that is in sync is "
                      "running",
                      address, crew->id);
    if (words->has_replicas && crew->count - 2 < words->replicas)
        return REFUSE(job, "without %s, shard %u would have fewer than %u replica%s", address,
                      crew->id, words->replicas, plural(words->replicas));
    if (!rkv_crew_replicas(crew) || !has_slots(job, crew) ||
        (words->has_replicas && !words->replicas))
        return RKV_OK;
    if (crew->count == 2)
        return REFUSE(job,
                      "without %s, shard %u would have no replica; first `add --to %u ADDR`, or "
                      "accept one copy of its keys with --replicas 0",
                      address, crew->id, crew->id);
    unsigned others = 0;
    for (unsigned i = 0; i < crew->count; i++)
        others += i != seat && rkv_seat_holder(job->reading, &crew->seats[i]);
    if (others == 1 && rkv_seat_holder(job->reading, &crew->seats[seat]))
        return REFUSE(job,
                      "without %s, shard %u would have one copy in sync; wait until another "
                      "replica has caught up, or accept that with --replicas 0",
                      address, crew->id);
    return RKV_OK;
}

static enum rkv_status retire_primary(struct job *job, struct rkv_crew *crew)
{
    const char *address = crew->seats[crew->primary].address;
    if (crew->successor < 0 || !rkv_seat_holder(job->reading, &crew->seats[crew->successor]))
        crew->successor = find_holder(job, crew, (int)crew->primary);
    if (crew->successor < 0)
        return REFUSE(job, "%s is the primary of shard %u, and no running replica is in sync",
                      address, crew->id);
    job->plan->again = true;
    TELL(job, "%s first hands shard %u over to %s", address, crew->id,
         crew->seats[crew->successor].address);
    return RKV_OK;
}

static enum rkv_status remove_server(struct job *job)
{
    struct rkv_crew *crew;
    unsigned seat;
    enum rkv_status status = find_member(job, &crew, &seat);
    if (status == RKV_OK)
        status = review_removal(job, crew, seat);
    if (status != RKV_OK)
        return status;
    if (seat == crew->primary)
        return retire_primary(job, crew);
    TELL(job, "removed %s from shard %u", crew->seats[seat].address, crew->id);
    crew->count--;
    memmove(&crew->seats[seat], &crew->seats[seat + 1], (crew->count - seat) * sizeof *crew->seats);
    memset(&crew->seats[crew->count], 0, sizeof *crew->seats);
    crew->primary -= crew->primary > seat;
    if (crew->successor == (int)seat)
        crew->successor = -1;
    crew->successor -= crew->successor > (int)seat;
    return RKV_OK;
}

static enum rkv_status fail_over(struct job *job)
{
    struct rkv_crew *crew;
    unsigned seat;
    enum rkv_status status = find_member(job, &crew, &seat);
    if (status != RKV_OK)
        return status;
    const char *address = crew->seats[seat].address;
    if (!rkv_reading_presence(job->reading, address))
        return REFUSE(job, "%s is not running, or cannot reach etcd", address);
    if (!rkv_seat_holder(job->reading, &crew->seats[seat]))
        return REFUSE(job, "%s is not in sync, so it may lack acknowledged writes; %s", address,
                      find_holder(job, crew, -1) >= 0
                          ? "wait until it has caught up"
                          : "start a server that was in sync, or accept the loss with --force");
    crew->successor = seat == crew->primary ? -1 : (int)seat;
    TELL(job, "%s %s the primary of shard %u", address,
         seat == crew->primary ? "remains" : "becomes", crew->id);
    return RKV_OK;
}

static enum rkv_status force_over(struct job *job)
{
    const struct rkv_presence *presence;
    struct rkv_crew *crew;
    unsigned seat;
    enum rkv_status status = find_member(job, &crew, &seat);
    if (status != RKV_OK)
        return status;
    int holder = find_holder(job, crew, -1);
    if (holder >= 0)
        return REFUSE(job,
                      "--force could lose writes, and is not needed: %s is running and in sync",
                      crew->seats[holder].address);
    if ((status = find_running(job, crew->seats[seat].address, &presence)) != RKV_OK)
        return status;
    if (!presence->whole)
        return REFUSE(job,
                      "%s has a half-made copy; choose another server, or start this one on an "
                      "empty directory to give the shard's keys up",
                      presence->address);
    for (unsigned i = 0; i < crew->count; i++)
        crew->seats[i].boot = i == seat ? presence->boot : 0;
    crew->seats[seat].resp_port = presence->resp_port;
    crew->primary = seat;
    crew->successor = -1;
    crew->term++;
    TELL(job, "%s becomes the primary of shard %u; writes that it lacks are lost",
         presence->address, crew->id);
    return RKV_OK;
}

/* ---- Slots ---- */

/* Refuses to send a replicated shard's slots to one with fewer replicas than the cluster keeps, or
 * than the operator has accepted. */
static enum rkv_status review_copies(struct job *job)
{
    struct rkv_charter *charter = job->charter;
    unsigned needed = job->words->has_replicas ? job->words->replicas : usual_replicas(job);
    for (unsigned slot = 0; slot < RKV_SLOTS; slot++) {
        if (charter->goals[slot] == job->reading->charter.goals[slot])
            continue;
        const struct rkv_crew *from = rkv_charter_crew(charter, charter->owners[slot]);
        const struct rkv_crew *to = rkv_charter_crew(charter, charter->goals[slot]);
        RKV_ASSERT(from && to);
        unsigned had = rkv_crew_replicas(from), gets = rkv_crew_replicas(to);
        if (gets < had && gets < needed)
            return REFUSE(job,
                          "slots would go from shard %u, which has %u replica%s, to shard %u, "
                          "which has %u; first %s, or accept fewer copies with --replicas %u",
                          from->id, had, plural(had), to->id, gets,
                          to->seeding ? "let its new replica catch up"
                                      : "give it more with `add --to SHARD ADDR`",
                          gets);
    }
    return RKV_OK;
}

/* Refuses new goals that could only wait or would cost copies, and says how much is to move. */
static enum rkv_status review_goals(struct job *job)
{
    struct rkv_charter *charter = job->charter;
    enum rkv_status status = review_copies(job);
    if (status != RKV_OK)
        return status;
    unsigned moving = 0;
    for (unsigned slot = 0; slot < RKV_SLOTS; slot++)
        moving += charter->goals[slot] != charter->owners[slot];
    for (const struct rkv_crew *crew = charter->crews; crew < charter->crews + charter->count;
         crew++) {
        bool stuck = find_holder(job, crew, -1) < 0;
        for (unsigned slot = 0; stuck && slot < RKV_SLOTS; slot++)
            if (charter->goals[slot] != job->reading->charter.goals[slot] &&
                (charter->goals[slot] == crew->id) != (charter->owners[slot] == crew->id))
                return REFUSE(job,
                              "slots cannot move to or from shard %u: none of its servers is "
                              "running and in sync",
                              crew->id);
    }
    if (moving)
        TELL(job, "moving %u slot%s", moving, plural(moving));
    else
        TELL(job, "no slot needs to move");
    return RKV_OK;
}

static enum rkv_status remove_shard(struct job *job)
{
    struct rkv_crew *crew;
    enum rkv_status status = find_shard(job, &crew);
    if (status != RKV_OK)
        return status;
    crew->leaving = true;
    bool any_stays = false;
    for (unsigned i = 0; i < job->charter->count; i++)
        any_stays |= !job->charter->crews[i].leaving;
    if (!any_stays)
        return REFUSE(job, "shard %u is the last, so its slots have nowhere to go", crew->id);
    rkv_shares_drain(job->charter);
    status = review_goals(job);
    unsigned owned = rkv_slots_count(job->charter->owners, crew->id);
    TELL(job, "removing shard %u, which has %u slot%s to hand over", crew->id, owned,
         plural(owned));
    return status;
}

static enum rkv_status rebalance(struct job *job)
{
    rkv_shares_even_out(job->charter);
    return review_goals(job);
}

static enum rkv_status move_slots(struct job *job)
{
    struct rkv_crew *crew;
    enum rkv_status status = find_shard(job, &crew);
    if (status != RKV_OK)
        return status;
    if (crew->leaving)
        return REFUSE(job, "shard %u is being removed; `rebalance --cancel` keeps it", crew->id);
    for (unsigned slot = job->words->first; slot <= job->words->last; slot++)
        job->charter->goals[slot] = crew->id;
    return review_goals(job);
}

static enum rkv_status cancel(struct job *job)
{
    struct rkv_charter *charter = job->charter;
    bool planned = memcmp(charter->goals, charter->owners, sizeof charter->goals) != 0 ||
                   charter->move.phase == RKV_MOVE_COPYING;
    memcpy(charter->goals, charter->owners, sizeof charter->goals);
    if (charter->move.phase == RKV_MOVE_COPYING)
        charter->move.phase = RKV_MOVE_UNDOING;
    for (unsigned i = 0; i < charter->count; i++)
        if (rkv_slots_count(charter->owners, charter->crews[i].id))
            charter->crews[i].leaving = false;
    TELL(job, planned ? "every slot stays with its present owner" : "no move is planned");
    return RKV_OK;
}

enum rkv_status rkv_plan_make(const struct rkv_reading *reading, const struct rkv_words *words,
                              uint64_t random, struct rkv_plan *plan, struct rkv_error *error)
{
    static enum rkv_status (*const planners[])(struct job *) = {
        [RKV_VERB_CREATE] = create,
        [RKV_VERB_ADD_SHARD] = add_shard,
        [RKV_VERB_ADD_REPLICA] = add_replica,
        [RKV_VERB_REMOVE_SERVER] = remove_server,
        [RKV_VERB_REMOVE_SHARD] = remove_shard,
        [RKV_VERB_REBALANCE] = rebalance,
        [RKV_VERB_MOVE] = move_slots,
        [RKV_VERB_CANCEL] = cancel,
        [RKV_VERB_FAILOVER] = fail_over,
        [RKV_VERB_FORCE] = force_over,
    };
    struct job job = {reading, words, random, plan, &plan->charter, error};
    memset(plan, 0, sizeof *plan);
    memcpy(&plan->charter, &reading->charter, sizeof plan->charter);
    if (words->verb == RKV_VERB_STATUS)
        return RKV_OK;
    if (!reading->revision && words->verb != RKV_VERB_CREATE)
        return REFUSE(&job, "there is no cluster yet; `create` makes one");
    enum rkv_status status = planners[words->verb](&job);
    /* Padding was copied too. If it differed after all, the cost would be one needless swap. */
    plan->changes = !rkv_bytes_equal((struct rkv_bytes){&plan->charter, sizeof plan->charter},
                                     (struct rkv_bytes){&reading->charter, sizeof plan->charter});
    return status;
}
