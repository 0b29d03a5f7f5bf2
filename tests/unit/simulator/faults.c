#include "tests/unit/simulator/faults.h"

#include <inttypes.h>
#include <stdio.h>

#include "common/base/text.h"
#include "tests/unit/simulator/etcd.h"
#include "tests/unit/simulator/stream.h"

static uint64_t last_end_ns;

/* When a fault that starts now ends: well within a lease, or after several. */
static uint64_t until(void)
{
    uint64_t span_ns = one_in(2) ? random_span(MS, 4 * SECONDS)
                                 : random_below(3 * SECONDS + 3 * world.lease_ms * MS);
    last_end_ns = rkv_max(last_end_ns, world.now_ns + span_ns);
    return world.now_ns + span_ns;
}

static void extend(uint64_t *until_ns, uint64_t end_ns)
{
    *until_ns = rkv_max(*until_ns, end_ns);
}

static struct server *any_server(void)
{
    return &world.servers[random_below(SERVERS)];
}

static const struct rkv_replica_group *any_group(void)
{
    return &etcd.config.groups[random_below(etcd.config.count)];
}

/* ---- Processes and disks */

static bool crash(struct server *server)
{
    process_kill(server, one_in(2), until() - world.now_ns);
    return true;
}

static bool lose_disk(struct server *server)
{
    crash(server);
    server->directory = (struct directory){0};
    return true;
}

static void exchange_addresses(struct server *one, struct server *other)
{
    struct server was = *one;
    if (one->process)
        crash(one);
    if (other->process)
        crash(other);
    memmove(one->address, other->address, sizeof one->address);
    memcpy(other->address, was.address, sizeof other->address);
}

/* Two servers come back at each other's addresses, or all at another's. */
static bool change_addresses(struct server *server)
{
    for (unsigned left = one_in(4) ? SERVERS : 1; left; left--)
        exchange_addresses(&world.servers[(server->id + left) % SERVERS], any_server());
    return true;
}

static bool fail_disk(struct server *server)
{
    server->process->store.failed = true;
    schedule(server, FOLLOWER, world.now_ns);
    return true;
}

static bool terminate(struct server *server)
{
    process_terminate(server, until() - world.now_ns);
    return true;
}

void freeze(struct server *server, uint64_t ns)
{
    for (unsigned actor = 0; actor < ACTORS; actor++)
        extend(&server->stalled_until_ns[actor], world.now_ns + ns);
}

static bool pause_process(struct server *server)
{
    freeze(server, until() - world.now_ns);
    return true;
}

static bool pause_thread(struct server *server)
{
    uint64_t actor = random_below(SUPERVISOR);
    extend(&server->stalled_until_ns[actor], until());
    return true;
}

static bool drift(struct server *server)
{
    set_clock_rate(server);
    return true;
}

/* ---- The network */

static void cut(unsigned a, unsigned b, uint64_t ways, uint64_t until_ns)
{
    if (ways != 0)
        extend(&world.cut_until_ns[a][b], until_ns);
    if (ways != 1)
        extend(&world.cut_until_ns[b][a], until_ns);
}

/* It goes alone, or with some others, and perhaps only one way. etcd is on either side. */
static bool partition(struct server *server)
{
    uint64_t side = one_in(2) ? random_below(1U << (ETCD + 1)) : 0;
    uint64_t ways = random_below(4), until_ns = until();
    side |= 1U << server->id;
    for (unsigned a = 0; a <= ETCD; a++)
        for (unsigned b = 0; b <= ETCD; b++)
            if (side >> a & 1 && !(side >> b & 1))
                cut(a, b, ways, until_ns);
    return true;
}

static bool cut_path(struct server *server)
{
    unsigned other = one_in(2) ? ETCD : any_server()->id;
    uint64_t ways = random_below(4);
    cut(server->id, other, ways, until());
    return true;
}

/* Each end is told, or finds only silence. */
static bool break_connection(struct server *server)
{
    struct stream *stream = server->process->follower.stream;
    if (!stream)
        return false;
    for (enum side side = AT_FOLLOWER; side <= AT_SOURCE; side++)
        if (one_in(2))
            stream_send(stream, side, (struct message){.kind = CLOSE});
    stream->severed = true;
    return true;
}

static bool delay_messages(struct server *server)
{
    (void)server;
    extend(&world.slow_until_ns, until());
    return true;
}

/* ---- etcd */

/* A restart gives every lease its whole time again. After a cut, they have run out. */
static bool stop_etcd(struct server *server)
{
    (void)server;
    extend(&etcd.down_until_ns, until());
    bool restarts = one_in(2);
    for (struct registration *each = etcd.registrations; each < etcd.registrations + SERVERS;
         each++)
        if (restarts && world.now_ns < each->expires_ns)
            each->expires_ns = etcd.down_until_ns + each->ttl_ns;
    return true;
}

static bool lose_edits(struct server *server)
{
    (void)server;
    extend(&etcd.flaky_until_ns, until());
    return true;
}

static bool compact(struct server *server)
{
    (void)server;
    extend(&etcd.compacted_until_ns, until());
    return true;
}

/* ---- The operator */

bool order(enum rkv_admin_action action, const struct server *server, uint32_t shard)
{
    struct rkv_admin_command command = {.action = action, .shard = shard, .count = server != NULL};
    command.has_replicas = one_in(2);
    command.first = (unsigned)random_below(KEYS);
    command.last = command.first + (unsigned)random_below(rkv_min(3, KEYS - command.first));
    if (server)
        rkv_format(command.addresses[0], sizeof *command.addresses, "%s", server->address);
    return etcd_order(&command);
}

static bool fail_over(struct server *server)
{
    (void)server;
    return order(RKV_ADMIN_FAILOVER, any_server(), 0);
}

/* It is refused unless no server that is in sync seems to run, so it tries all. */
static bool force(struct server *server)
{
    bool forced = false;
    for (unsigned i = 1; !forced && i <= SERVERS; i++)
        forced = order(RKV_ADMIN_FORCE, &world.servers[(server->id + i) % SERVERS], 0);
    return forced;
}

static bool move_slots(struct server *server)
{
    (void)server;
    enum rkv_admin_action action = one_in(4)   ? RKV_ADMIN_CANCEL
                                   : one_in(4) ? RKV_ADMIN_REBALANCE
                                               : RKV_ADMIN_MOVE;
    return order(action, NULL, any_group()->id);
}

static bool change_members(struct server *server)
{
    uint32_t shard = any_group()->id;
    if (one_in(12))
        return order(RKV_ADMIN_REMOVE_SHARD, NULL, shard);
    if (one_in(4))
        return order(RKV_ADMIN_REMOVE_SERVER, server, 0);
    bool new_shard = etcd.config.count < 2 || one_in(6);
    return order(new_shard ? RKV_ADMIN_ADD_SHARD : RKV_ADMIN_ADD_REPLICA, any_server(), shard);
}

/* ---- Faults with timing that chance would seldom find */

static const struct rkv_replica_group *group_of(const struct server *server)
{
    return rkv_cluster_group_of(&etcd.config, server->address, NULL);
}

/* An edit that matters: it changes a primary or an owner, or adds a copy. */
static bool is_weighty(const struct server *server, const struct rkv_cluster_config *edit)
{
    const struct rkv_replica_group *group = group_of(server);
    for (const struct rkv_replica_group *after = edit->groups;
         group && after < edit->groups + edit->count; after++)
        if (after->id == group->id &&
            (after->term != group->term || rkv_group_copies(after) > rkv_group_copies(group)))
            return true;
    return memcmp(edit->owners, etcd.config.owners, sizeof edit->owners) != 0;
}

/* The sender hears no more of etcd just as its peers return, or its edit is late just as they go.
 */
static uint64_t spring_ambush(struct server *server, const struct rkv_cluster_config *edit)
{
    if (!is_weighty(server, edit))
        return 0;
    etcd.ambush = NULL;
    bool is_late = one_in(2);
    uint64_t until_ns = until() + 2 * SECONDS;
    for (unsigned id = 0; id < SERVERS; id++)
        world.cut_until_ns[id][server->id] = world.cut_until_ns[server->id][id] =
            is_late ? until_ns : 0;
    for (struct server *each = world.servers; each < world.servers + SERVERS; each++) {
        schedule(each, SOURCE, world.now_ns);
        schedule(each, FOLLOWER, world.now_ns);
    }
    bool is_general = one_in(2);
    for (unsigned id = 0; !is_late && id < SERVERS; id++)
        if (id == server->id || is_general)
            extend(&world.cut_until_ns[ETCD][id], until_ns + (id == server->id ? 0 : 2 * SECONDS));
    return is_late ? until_ns - world.now_ns : 0;
}

static bool lay_ambush(struct server *server)
{
    if (etcd.ambush)
        return false;
    etcd.ambush = spring_ambush;
    /* So that a replica may claim the shard of a primary that still runs. */
    uint64_t until_ns = until();
    bool isolates = one_in(2);
    for (unsigned other = 0; isolates && other <= ETCD; other++)
        cut(server->id, other, 2, until_ns + (other == ETCD ? 4 * SECONDS : 0));
    return true;
}

/* The copies that are in sync lose etcd but run on, and the operator forces another. */
static bool force_beside_primary(struct server *server)
{
    const struct rkv_replica_group *group = group_of(server);
    if (!group || rkv_group_copies(group) == group->count)
        return false;
    uint64_t expiry_ns = rkv_max(2 * SECONDS, world.lease_ms * MS) + 100 * MS,
             until_ns = until() + expiry_ns;
    for (unsigned i = 0; i < group->count; i++)
        if (group->replicas[i].boot)
            cut(server_at(group->replicas[i].address)->id, ETCD, 2, until_ns);
    world_run_for(expiry_ns);
    force(server);
    return true;
}

/* A replica that is in sync moves to the address of one that is not, unknown to their primary. */
static bool move_unseen(struct server *server)
{
    const struct rkv_replica_group *group = group_of(server);
    struct server *in_sync = NULL, *behind = NULL;
    for (unsigned i = 0; group && i < group->count; i++)
        if (i != group->primary)
            *(group->replicas[i].boot ? &in_sync : &behind) = server_at(group->replicas[i].address);
    if (!in_sync || !behind)
        return false;
    cut(server_at(group->replicas[group->primary].address)->id, ETCD, 2, until() + 4 * SECONDS);
    exchange_addresses(in_sync, behind);
    return true;
}

/* A primary gets its shard back with the cache that it has kept. */
static bool hand_back(struct server *server)
{
    if (!server->process->decider.primary.term.serving || !fail_over(server))
        return false;
    world_run_for(3 * SECONDS / 2);
    order(RKV_ADMIN_FAILOVER, server, 0);
    return true;
}

/* A primary's backlog loses what a replica needs. That one begins a snapshot, either while it
 * believes itself in sync, or just before it is promoted. */
static bool outrun(struct server *server)
{
    const struct rkv_turn *turn = &server->process->decider.turn;
    struct store *store = &server->process->store;
    if (!server->process->decider.primary.term.serving || !turn->group || !store_has_room(store, 1))
        return false;
    struct server *replica =
        server_at(turn->group->replicas[random_below(turn->group->count)].address);
    if (replica == server)
        return false;
    world.self = server;
    store_append((struct record){.kind = RKV_CHANGE_MARK}, false);
    store->unfinished = store->appended;
    if (one_in(2)) {
        cut(replica->id, ETCD, 2, until());
        return true;
    }
    extend(&replica->stalled_until_ns[JANITOR], until() + 2 * SECONDS);
    world_run_for(3 * SECONDS / 2);
    order(RKV_ADMIN_FAILOVER, replica, 0);
    return true;
}

/* ---- Choosing */

static struct fault {
    const char *name;
    bool (*start)(struct server *server);
    unsigned usual_weight, weight;
    uint64_t count;
} faults[] = {
    {.name = "crash", crash, 4},
    {.name = "lost disk", lose_disk, 1},
    {.name = "failed disk", fail_disk, 1},
    {.name = "new addresses", change_addresses, 1},
    {.name = "SIGTERM", terminate, 3},
    {.name = "paused process", pause_process, 3},
    {.name = "paused thread", pause_thread, 6},
    {.name = "clock drift", drift, 2},
    {.name = "partition", partition, 4},
    {.name = "cut path", cut_path, 5},
    {.name = "broken connection", break_connection, 4},
    {.name = "late messages", delay_messages, 2},
    {.name = "etcd outage", stop_etcd, 2},
    {.name = "lost and late edits", lose_edits, 4},
    {.name = "compaction", compact, 2},
    {.name = "failover", fail_over, 10},
    {.name = "failover --force", force, 20},
    {.name = "slot move", move_slots, 8},
    {.name = "change of members", change_members, 10},
    {.name = "ambushed edit", lay_ambush, 6},
    {.name = "force beside a running primary", force_beside_primary, 3},
    {.name = "new address, unseen by the primary", move_unseen, 2},
    {.name = "handover and back", hand_back, 2},
    {.name = "replica outrun", outrun, 2},
};

static unsigned total_weight;

void faults_begin(void)
{
    last_end_ns = total_weight = 0;
    for (struct fault *fault = faults; fault < faults + RKV_COUNT(faults); fault++) {
        bool is_left_out = fault->start != cut_path && one_in(3);
        fault->weight = is_left_out ? 0 : fault->usual_weight * (one_in(4) ? 4 : 1);
        total_weight += fault->weight;
    }
}

bool faults_inject(void)
{
    struct fault *fault = faults;
    for (uint64_t left = random_below(total_weight); left >= fault->weight; fault++)
        left -= fault->weight;
    const struct rkv_replica_group *group = any_group();
    struct server *server =
        one_in(3) ? server_at(group->replicas[group->primary].address) : any_server();
    if (!server->process || !fault->start(server))
        return false;
    trace("fault: %s, at %s", fault->name, server->address);
    fault->count++;
    return true;
}

void faults_await_end(void)
{
    etcd.ambush = NULL;
    /* The latest that a message which was sent during a fault can come. */
    world_run_for(last_end_ns - rkv_min(last_end_ns, world.now_ns) + 8 * SECONDS);
    for (struct server *server = world.servers; server < world.servers + SERVERS; server++)
        if (server->process && server->process->store.failed)
            process_kill(server, false, 0);
}

void faults_report(void)
{
    for (const struct fault *fault = faults; fault < faults + RKV_COUNT(faults); fault++)
        printf("%10" PRIu64 " %s\n", fault->count, fault->name);
}
