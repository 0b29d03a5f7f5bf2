/* cluster_simulator [--seed N] [--faults N] [--trace]
 *
 * Each seed is one world: a new cluster, a round of faults, a wait until it has healed, and a
 * drill. It goes on to the next seed until it has played that many faults; with none given, it
 * plays one. */
#include <getopt.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "common/base/text.h"
#include "tests/unit/simulator/clients.h"
#include "tests/unit/simulator/etcd.h"
#include "tests/unit/simulator/faults.h"

#define FAULTS_PER_WORLD 200
#define HEALING_NS (120 * SECONDS)
#define PLANNED_PAUSE_NS_MAX (100 * MS)

static void create_cluster(void)
{
    static const unsigned shapes[][2] = {{2, 2}, {2, 2}, {2, 1}, {3, 1}, {1, 4}, {1, 2}, {3, 0}};
    const unsigned *shape = shapes[random_below(RKV_COUNT(shapes))];
    struct rkv_admin_command command = {.action = RKV_ADMIN_CREATE,
                                        .has_replicas = true,
                                        .replicas = shape[1],
                                        .lease_ms = world.lease_ms};
    for (; command.count < shape[0] * (1 + shape[1]); command.count++)
        rkv_format(command.addresses[command.count], sizeof *command.addresses, "%s",
                   world.servers[command.count].address);
    world_run_for(SECONDS);
    RKV_ASSERT(etcd_order(&command));
    world_run_for(SECONDS);
}

/* ---- Healing */

static struct server *server_of(const struct rkv_replica_group *group, unsigned replica)
{
    return server_at(group->replicas[replica].address);
}

/* The operator steps in only if the directory of every copy that was in sync is gone, or to repeat
 * a command that named a server just as that stopped. */
static void force_if_lost(const struct rkv_replica_group *group)
{
    for (unsigned i = 0; i < group->count; i++)
        if (server_with_boot(group->replicas[i].boot) &&
            group->replicas[i].boot != etcd.ended_boots[group->id % RKV_COUNT(etcd.ended_boots)])
            return;
    for (unsigned i = 0; i < group->count; i++)
        if (order(RKV_ADMIN_FORCE, server_of(group, i), 0))
            return;
    struct server *emptied = server_of(group, 0);
    if (emptied->process && !etcd.registrations[address_number(emptied->address)].presence.whole) {
        process_kill(emptied, false, 0);
        emptied->directory = (struct directory){0};
    }
}

static bool is_healthy(const struct rkv_replica_group *group)
{
    for (unsigned i = 0; i < group->count; i++) {
        const struct process *process = server_of(group, i)->process;
        if (!process || process->decider.turn.boot != group->replicas[i].boot ||
            process->decider.turn.view.revision != etcd.config_revision ||
            (i == group->primary && !process->decider.primary.term.serving))
            return false;
    }
    return group->successor < 0 && !group->challenge;
}

static bool has_healed(void)
{
    bool healed = etcd.config.move.phase == RKV_MOVE_NONE;
    for (unsigned i = 0; i < etcd.config.count; i++) {
        force_if_lost(&etcd.config.groups[i]);
        healed &= is_healthy(&etcd.config.groups[i]);
    }
    return healed;
}

static void await_healing(void)
{
    for (uint64_t until_ns = world.now_ns + HEALING_NS; !has_healed(); world_run_for(SECONDS / 2))
        if (world.now_ns >= until_ns)
            violation("the cluster has not healed");
    world_run_for(world.lease_ms * MS / 2); /* for the first promises */
}

/* ---- Drills: one event in a healthy cluster, which may hold writes up only so long */

static void drill(void)
{
    const struct rkv_replica_group *group = &etcd.config.groups[random_below(etcd.config.count)];
    struct server *primary = server_of(group, group->primary);
    uint64_t lease_ns = world.lease_ms * MS, failover_ns = lease_ns * 9 / 8 + 300 * MS;
    uint64_t span_ns = 3 * SECONDS + 3 * lease_ns, limit_ns = PLANNED_PAUSE_NS_MAX;
    const char *what;
    /* The first three need no spare copy. */
    switch (random_below(group->count > 2 ? 7 : 3)) {
    case 0:
        what = "an outage of etcd";
        span_ns = random_span(span_ns, 120 * SECONDS);
        etcd.down_until_ns = world.now_ns + span_ns - 3 * SECONDS;
        limit_ns = 40 * MS;
        break;
    case 1:
        what = "a handover";
        order(RKV_ADMIN_FAILOVER, server_of(group, (unsigned)random_below(group->count)), 0);
        break;
    case 2:
        what = "a move of slots";
        order(RKV_ADMIN_MOVE, NULL, group->id);
        break;
    case 3:
    case 4:
        what = "a restart";
        process_terminate(server_of(group, (unsigned)random_below(group->count)), SECONDS);
        break;
    case 5:
        what = "the death of a primary";
        process_kill(primary, false, span_ns);
        limit_ns = failover_ns;
        break;
    default:
        what = "a frozen primary";
        freeze(primary, span_ns);
        limit_ns = rkv_patience_ns(lease_ns) + lease_ns / 5 + failover_ns;
    }
    trace("drill: %s", what);
    clients_start_timing();
    world_run_for(span_ns);
    uint64_t pause_ns = clients_longest_pause_ns();
    if (pause_ns > limit_ns)
        violation("%s held writes up for %" PRIu64 " ms, and may for %" PRIu64, what, pause_ns / MS,
                  limit_ns / MS);
}

static void play(uint64_t seed, bool traces)
{
    world_begin(seed, traces);
    faults_begin();
    create_cluster();
    uint64_t gap_ns = random_span(200 * MS, 8 * SECONDS);
    for (unsigned played = 0; played < FAULTS_PER_WORLD;) {
        bool began = faults_inject();
        played += began;
        world_run_for(began ? random_span(MS, gap_ns) : MS);
    }
    faults_await_end();
    await_healing();
    drill();
}

int main(int argc, char **argv)
{
    static const struct option options[] = {{"seed", required_argument, NULL, 's'},
                                            {"faults", required_argument, NULL, 'f'},
                                            {"trace", no_argument, NULL, 't'},
                                            {0}};
    uint64_t seed = 1, wanted = 1, played = 0, simulated_ns = 0;
    bool traces = false, is_valid = true;
    for (int option; (option = getopt_long(argc, argv, "", options, NULL)) != -1;) {
        char *end = NULL;
        traces |= option == 't';
        if (option == 's' || option == 'f')
            *(option == 's' ? &seed : &wanted) = strtoull(optarg, &end, 10);
        is_valid &= option == 't' || (end && end != optarg && !*end);
    }
    if (!is_valid || optind < argc) {
        printf("usage: cluster_simulator [--seed N] [--faults N] [--trace]\n");
        return 2;
    }
    for (; played < wanted; played += FAULTS_PER_WORLD) {
        play(seed++, traces);
        simulated_ns += world.now_ns;
    }
    faults_report();
    printf("%" PRIu64 " faults in %" PRIu64 " simulated minutes: %" PRIu64 " failovers, %" PRIu64
           " challenges answered, %" PRIu64 " handovers, %" PRIu64 " forced, %" PRIu64 " moves\n",
           played, simulated_ns / (60 * SECONDS), etcd_counts.failovers,
           etcd_counts.challenges_answered, etcd_counts.handovers, etcd_counts.forced,
           etcd_counts.moves);
    return 0;
}
