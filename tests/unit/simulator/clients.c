#include "tests/unit/simulator/clients.h"

#include "tests/unit/simulator/etcd.h"

#define WRITES_TRACKED 65536
#define RECENT_WRITES 64

static struct {
    uint32_t last_value;
    uint8_t holders[WRITES_TRACKED]; /* the servers that have synced each recent value */
    struct key {
        uint32_t newest;       /* that a client knows of */
        uint32_t acknowledged; /* the newest such write */
        uint32_t forgiven;     /* writes up to this one may have been lost by force */
        /* Not 0 until a primary of the last of these terms, or a later one, serves the key. */
        uint32_t forced_group;
        uint64_t first_forced_term, last_forced_term;
        uint64_t acknowledged_ns;
        uint32_t settled; /* was acknowledged over a lease ago, so replicas must give it too */
        unsigned first_recent, recent_count;
        struct {
            uint32_t value;
            uint64_t settles_ns;
        } recent[RECENT_WRITES]; /* a ring of some of those since */
    } keys[KEYS];
    uint64_t pace_ns;
    bool take_leases, read_replicas, timing;
    uint64_t longest_pause_ns;
} clients;

void clients_begin(void)
{
    memset(&clients, 0, sizeof clients);
    clients.pace_ns = random_span(20 * MS, 400 * MS);
    clients.take_leases = !one_in(4);
    clients.read_replicas = !one_in(3);
}

static bool takes_requests(const struct server *server)
{
    return server->process && world.now_ns >= server->stalled_until_ns[SOURCE];
}

/* ---- Reads */

/* Returns whether the value is news. */
static bool observe(const struct server *server, unsigned key, uint32_t value, const char *how)
{
    struct key *known = &clients.keys[key];
    if (value < known->newest)
        violation("a %s of key %u at %s gave %u, after a client had seen %u", how, key,
                  server->address, value, known->newest);
    bool is_news = value > known->newest;
    known->newest = value;
    return is_news;
}

static bool request_key(struct server *server, uint8_t key)
{
    struct rkv_decider *decider = &server->process->decider;
    uint32_t value;
    if (decider->ownership.authority.slots[key] == RKV_SLOT_FOREIGN ||
        rkv_authority_check(&decider->ownership.authority, (struct rkv_bytes){&key, 1}, NULL) !=
            RKV_OK)
        return false;
    if (!store_read(key, &value))
        violation("%s serves key %u, whose last copied change is uncommitted", server->address,
                  key);
    return observe(server, key, value, "read");
}

/* A replica may be a lease behind by its own clock, which may be the slowest. */
static void note_recent(struct key *known)
{
    uint64_t span_ns = world.lease_ms * MS * 1000000 / (1000000 - DRIFT_PPM) + 1;
    if (known->recent_count == RECENT_WRITES)
        return;
    unsigned last = (known->first_recent + known->recent_count++) % RECENT_WRITES;
    known->recent[last].value = known->acknowledged;
    known->recent[last].settles_ns = world.now_ns + span_ns;
}

static void settle(struct key *known)
{
    while (known->recent_count && world.now_ns >= known->recent[known->first_recent].settles_ns) {
        known->settled = known->recent[known->first_recent].value;
        known->first_recent = (known->first_recent + 1) % RECENT_WRITES;
        known->recent_count--;
    }
}

/* A key that is not cached is as good as read from the disk, since warming may bring it in. */
static void read_replica(const struct server *server, uint8_t key)
{
    const struct process *process = server->process;
    struct key *known = &clients.keys[key];
    bool is_leased = world.now_ns < process->replica_trusted_until_ns[key];
    bool is_served = takes_requests(server) && !process->store.discarding &&
                     rkv_authority_allows_replica_read(&process->decider.ownership.authority,
                                                       (struct rkv_bytes){&key, 1});
    uint32_t value;
    settle(known);
    if ((is_served || is_leased) && store_read(key, &value) && value < known->settled &&
        !known->forced_group)
        violation("the replica %s gave %u for key %u, over a lease after %u was acknowledged",
                  server->address, value, key, known->settled);
}

/* Once a forced primary serves, what it has is the truth. */
static void forget_if_forced(struct key *known, const struct rkv_term *term)
{
    if (!term->serving || known->forced_group != term->group ||
        term->number < known->first_forced_term)
        return;
    known->newest = known->acknowledged = known->settled = known->recent_count = 0;
    known->forgiven = clients.last_value;
    known->first_forced_term = term->number + 1;
    if (term->number >= known->last_forced_term)
        known->forced_group = 0;
}

static bool read_keys(struct server *server)
{
    struct process *process = server->process;
    bool has_news = false;
    world.self = server;
    for (uint8_t key = 0; process && key < KEYS; key++) {
        forget_if_forced(&clients.keys[key], &process->decider.primary.term);
        if (takes_requests(server))
            has_news |= request_key(server, key);
        if (world.now_ns < process->trusted_until_ns[key] && process->store.cached[key])
            has_news |= observe(server, key, process->store.arena[key], "one-sided read");
        if (clients.read_replicas)
            read_replica(server, key);
    }
    return has_news;
}

static void read_everywhere(void)
{
    struct server *self = world.self;
    for (bool has_news = true; has_news;) {
        has_news = false;
        for (unsigned id = 0; id < SERVERS; id++)
            has_news |= read_keys(&world.servers[id]);
    }
    world.self = self;
}

void clients_read(struct server *server)
{
    if (read_keys(server))
        read_everywhere();
}

/* By a client whose ping took no time, and whose clock is the slowest. */
static void take_lease(struct process *process)
{
    struct rkv_ownership *ownership = &process->decider.ownership;
    uint32_t epoch;
    uint64_t span_ns = rkv_ownership_grant_lease_ms(ownership, &epoch) * MS;
    uint64_t until_ns = world.now_ns + span_ns * 1000000 / (1000000 - DRIFT_PPM);
    for (unsigned key = 0; span_ns && key < KEYS; key++)
        if (ownership->membership.map.owners[key] == ownership->membership.self)
            process->trusted_until_ns[key] = rkv_max(process->trusted_until_ns[key], until_ns);
}

static void take_replica_lease(struct process *process)
{
    struct rkv_ownership *ownership = &process->decider.ownership;
    struct rkv_replica_lease lease = rkv_ownership_grant_replica_lease(ownership, NULL);
    uint64_t until_ns = world.now_ns + lease.ms * MS * 1000000 / (1000000 - DRIFT_PPM);
    for (unsigned key = 0; lease.ms && key < KEYS; key++)
        if (ownership->membership.map.owners[key] == lease.shard)
            process->replica_trusted_until_ns[key] =
                rkv_max(process->replica_trusted_until_ns[key], until_ns);
}

/* ---- Writes */

static void write_key(struct process *process, uint8_t key)
{
    const struct rkv_authority *authority = &process->decider.ownership.authority;
    if (authority->slots[key] == RKV_SLOT_FOREIGN || !store_has_room(&process->store, KEYS) ||
        rkv_authority_check_write(authority, (struct rkv_bytes){&key, 1}, NULL) != RKV_OK)
        return;
    clients.holders[++clients.last_value % WRITES_TRACKED] = 0;
    store_append((struct record){.kind = RKV_CHANGE_PUT,
                                 .key = key,
                                 .value = clients.last_value,
                                 .from_client = true,
                                 .awaited = true,
                                 .copies_required = authority->required},
                 false);
}

void clients_run(void)
{
    uint8_t chosen = (uint8_t)random_below(KEYS);
    for (struct server *server = world.servers; server < world.servers + SERVERS; server++) {
        if (!takes_requests(server))
            continue;
        world.self = server;
        if (clients.take_leases)
            take_lease(server->process);
        if (clients.read_replicas)
            take_replica_lease(server->process);
        for (uint8_t key = 0; key < KEYS; key++)
            if (clients.timing || key % 2 == chosen % 2)
                write_key(server->process, key);
        clients_read(server);
    }
    /* They are busiest when roles and slots change hands. */
    bool hurries = false;
    for (const struct server *server = world.servers; server < world.servers + SERVERS; server++)
        hurries |= server->process && server->process->decider.ownership.yield != RKV_YIELD_NONE;
    world.clients_due_ns =
        world.now_ns +
        (clients.timing ? 20 * MS : random_span(MS, hurries ? 20 * MS : clients.pace_ns));
}

void clients_note_stored(const struct server *server, const struct record *record)
{
    if (record->kind == RKV_CHANGE_PUT && clients.last_value - record->value < WRITES_TRACKED)
        clients.holders[record->value % WRITES_TRACKED] |= (uint8_t)(1U << server->id);
    if (record->kind != RKV_CHANGE_PUT && etcd.config.count)
        clients_check_copies();
}

static void check_copies_of(unsigned key)
{
    const struct key *known = &clients.keys[key];
    const struct rkv_replica_group *group =
        rkv_cluster_group(&etcd.config, etcd.config.owners[key]);
    for (unsigned i = 0; !known->forced_group && i < group->count; i++) {
        const struct server *server = server_with_boot(group->replicas[i].boot);
        if (server && server->directory.state.values[key] < known->acknowledged)
            violation("%s is in sync, but lacks the acknowledged value %u of key %u",
                      server->address, known->acknowledged, key);
    }
}

void clients_check_copies(void)
{
    for (unsigned key = 0; key < KEYS; key++)
        check_copies_of(key);
}

static void note_pause(struct key *known)
{
    clients.longest_pause_ns =
        rkv_max(clients.longest_pause_ns, world.now_ns - known->acknowledged_ns);
    known->acknowledged_ns = world.now_ns;
}

void clients_note_acknowledged(const struct server *server, const struct record *record)
{
    struct key *known = &clients.keys[record->key];
    if (record->value <= known->forgiven)
        return;
    unsigned copies = (unsigned)__builtin_popcount(clients.holders[record->value % WRITES_TRACKED]);
    if (copies <
        rkv_min(record->copies_required, server->process->decider.ownership.authority.required))
        violation("%s acknowledged the value %u of key %u with %u copy", server->address,
                  record->value, record->key, copies);
    note_pause(known);
    known->newest = (uint32_t)rkv_max(known->newest, record->value);
    known->acknowledged = (uint32_t)rkv_max(known->acknowledged, record->value);
    note_recent(known);
    check_copies_of(record->key);
    read_everywhere();
}

void clients_forgive(const struct rkv_replica_group *group)
{
    for (unsigned key = 0; key < KEYS; key++)
        if (etcd.config.owners[key] == group->id) {
            if (!clients.keys[key].forced_group)
                clients.keys[key].first_forced_term = group->term;
            clients.keys[key].forced_group = group->id;
            clients.keys[key].last_forced_term = group->term;
        }
}

/* ---- Timing */

void clients_start_timing(void)
{
    clients.timing = true;
    clients.longest_pause_ns = 0;
    world.clients_due_ns = world.now_ns;
    for (unsigned key = 0; key < KEYS; key++)
        clients.keys[key].acknowledged_ns = world.now_ns;
}

uint64_t clients_longest_pause_ns(void)
{
    clients.timing = false;
    for (unsigned key = 0; key < KEYS; key++)
        note_pause(&clients.keys[key]);
    return clients.longest_pause_ns;
}
