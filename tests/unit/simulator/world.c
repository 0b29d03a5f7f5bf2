/* The clock, the dice and the order of events. */
#include "tests/unit/simulator/world.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "common/base/text.h"
#include "server/runtime/report.h"
#include "server/runtime/thread.h"
#include "tests/unit/simulator/clients.h"
#include "tests/unit/simulator/etcd.h"
#include "tests/unit/simulator/stream.h"

#define MILLION 1000000

struct world world;

/* ---- Chance */

/* SplitMix64. */
uint64_t random_below(uint64_t limit)
{
    uint64_t mixed = world.random += 0x9e3779b97f4a7c15;
    mixed = (mixed ^ mixed >> 30) * 0xbf58476d1ce4e5b9;
    mixed = (mixed ^ mixed >> 27) * 0x94d049bb133111eb;
    return (mixed ^ mixed >> 31) % limit;
}

uint64_t random_span(uint64_t least_ns, uint64_t most_ns)
{
    uint64_t doublings = (uint64_t)(63 - __builtin_clzll(most_ns / least_ns));
    uint64_t low_ns = least_ns << random_below(doublings + 1);
    return low_ns + random_below(rkv_min(low_ns, most_ns - low_ns + 1));
}

uint64_t network_delay(void)
{
    return world.now_ns < world.slow_until_ns && one_in(4) ? random_span(MS, 2 * SECONDS)
                                                           : random_span(50 * US, MS);
}

/* ---- Clocks */

uint64_t local_ns(const struct server *server)
{
    return server->clock_ns + (world.now_ns - server->clock_set_ns) * server->rate / MILLION;
}

uint64_t true_ns(const struct server *server, uint64_t local)
{
    uint64_t now = local_ns(server);
    return world.now_ns + (local > now ? (local - now) * MILLION / server->rate + 2 : 0);
}

void set_clock_rate(struct server *server)
{
    server->clock_ns = local_ns(server);
    server->clock_set_ns = world.now_ns;
    server->rate = MILLION - DRIFT_PPM + DRIFT_PPM * random_below(3);
}

/* ---- What the product's code asks of its host */

int __wrap_clock_gettime(clockid_t clock, struct timespec *now);
int __wrap_clock_gettime(clockid_t clock, struct timespec *now)
{
    (void)clock;
    *now = rkv_timespec(local_ns(world.self));
    return 0;
}

uint64_t rkv_server_ms(void)
{
    return local_ns(world.self) / MS;
}

unsigned rkv_slot_of(struct rkv_bytes key)
{
    return *(const uint8_t *)key.data;
}

void rkv_mutex_init(pthread_mutex_t *mutex)
{
    RKV_ASSERT(pthread_mutex_init(mutex, NULL) == 0);
}

static void print(const char *who, const char *format, va_list arguments)
    __attribute__((format(printf, 2, 0)));
static void print(const char *who, const char *format, va_list arguments)
{
    printf("%10.4f %-5s ", (double)world.now_ns / SECONDS, who);
    vprintf(format, arguments);
    printf("\n");
}

void rkv_report(enum rkv_level level, const char *format, ...)
{
    (void)level;
    va_list arguments;
    va_start(arguments, format);
    if (world.traces)
        print(world.self->address, format, arguments);
    va_end(arguments);
}

void trace(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    if (world.traces)
        print("", format, arguments);
    va_end(arguments);
}

void violation(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    print("FAIL", format, arguments);
    va_end(arguments);
    printf("to replay it: cluster_simulator --seed %" PRIu64 " --trace\n", world.seed);
    exit(EXIT_VIOLATION);
}

/* ---- Events */

struct server *server_at(const char *address)
{
    struct server *server = world.servers;
    while (server->address[1] != address[1])
        server++;
    return server;
}

struct server *server_with_boot(uint64_t boot)
{
    for (struct server *server = world.servers; server < world.servers + SERVERS; server++)
        if (rkv_identity_has_boot(&server->directory.identity, boot))
            return server;
    return NULL;
}

void schedule(const struct server *server, enum actor actor, uint64_t due_ns)
{
    uint64_t *planned_ns = &world.due_ns[server->id][actor];
    *planned_ns = rkv_min(*planned_ns, rkv_max(due_ns, world.now_ns));
}

void world_begin(uint64_t seed, bool traces)
{
    static const uint32_t leases_ms[] = {RKV_LEASE_MS_MIN, RKV_LEASE_MS_DEFAULT,
                                         RKV_LEASE_MS_DEFAULT, 1500, 4000};
    for (struct server *server = world.servers; server < world.servers + SERVERS; server++)
        if (server->process)
            process_kill(server, true, 0);
    world = (struct world){.seed = seed, .random = seed, .traces = traces};
    world.settings.min_copies = one_in(3);
    world.settings.replace_after_ms = one_in(2) ? 1000 : 0;
    world.lease_ms = leases_ms[random_below(RKV_COUNT(leases_ms))];
    world.backlog_records = one_in(2) ? 2 * UNCOMMITTED_MAX : LOG_RECORDS - 1;
    memset(world.due_ns, 0xff, sizeof world.due_ns);
    streams_begin();
    etcd_begin();
    clients_begin();
    for (unsigned id = 0; id < SERVERS; id++) {
        struct server *server = &world.servers[id];
        server->id = id;
        server->clock_ns = random_span(SECONDS, 100000 * SECONDS);
        rkv_format(server->address, sizeof server->address, "h%u:1", id);
        set_clock_rate(server);
        process_start(server);
    }
}

static void run_actor(struct server *server, enum actor actor)
{
    static void (*const runs[])(struct server *) = {
        [MEMBER] = member_run,         [FOLLOWER] = follower_run, [SOURCE] = source_run,
        [LOG_WRITER] = log_writer_run, [JANITOR] = janitor_run,   [SUPERVISOR] = supervisor_run};
    uint64_t *due_ns = &world.due_ns[server->id][actor];
    if (server->stalled_until_ns[actor] > world.now_ns) {
        *due_ns = server->stalled_until_ns[actor];
        return;
    }
    *due_ns = NEVER;
    world.self = server;
    if (server->process || actor == SUPERVISOR)
        runs[actor](server);
    clients_read(server);
}

void world_run_for(uint64_t ns)
{
    for (uint64_t end_ns = world.now_ns + ns; world.now_ns < end_ns;) {
        unsigned id = 0, actor = 0;
        uint64_t first_ns = NEVER;
        for (unsigned i = 0; i < SERVERS; i++)
            for (unsigned each = 0; each < ACTORS; each++)
                if (world.due_ns[i][each] < first_ns)
                    first_ns = world.due_ns[id = i][actor = each];
        world.now_ns =
            rkv_min(rkv_min(first_ns, end_ns), rkv_min(world.etcd_due_ns, world.clients_due_ns));
        if (world.now_ns == world.etcd_due_ns)
            etcd_run();
        else if (world.now_ns == world.clients_due_ns)
            clients_run();
        else if (world.now_ns == first_ns)
            run_actor(&world.servers[id], (enum actor)actor);
    }
}
