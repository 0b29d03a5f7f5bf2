#include "tests/unit/simulator/etcd.h"

#include <inttypes.h>

#include "common/base/text.h"
#include "tests/unit/simulator/clients.h"

#define REQUESTS_MAX 32

struct etcd etcd;
struct etcd_counts etcd_counts;

static struct request {
    uint64_t arrives_ns; /* NEVER if it is not in use */
    enum rkv_action_kind kind;
    struct server *server; /* NULL for an operator */
    unsigned address;
    uint64_t boot, call;
    int64_t revision; /* that it is conditional on */
    uint64_t ttl_ns;
    struct rkv_presence presence;
    struct rkv_cluster_config config;
} requests[REQUESTS_MAX];

void etcd_begin(void)
{
    etcd = (struct etcd){0};
    world.etcd_due_ns = NEVER;
    for (unsigned i = 0; i < REQUESTS_MAX; i++)
        requests[i].arrives_ns = NEVER;
}

/* NEVER if the message is lost. */
static uint64_t arrival(enum rkv_action_kind kind, uint64_t cut_until_ns)
{
    bool is_flaky = kind == RKV_ACTION_SWAP && world.now_ns < etcd.flaky_until_ns && one_in(2);
    if ((is_flaky || cut_until_ns > world.now_ns) && one_in(2))
        return NEVER;
    return rkv_max(world.now_ns, cut_until_ns) +
           (is_flaky ? random_span(100 * MS, 8 * SECONDS) : network_delay());
}

/* NULL if it is lost. */
static struct request *send_request(struct server *server, enum rkv_action_kind kind)
{
    struct request *request = requests;
    while (request->arrives_ns != NEVER)
        if (++request == requests + REQUESTS_MAX)
            return NULL;
    uint64_t cut_until_ns = server ? world.cut_until_ns[server->id][ETCD] : 0;
    request->arrives_ns = arrival(kind, rkv_max(cut_until_ns, etcd.down_until_ns));
    /* A read that comes too late does nothing. */
    if (kind == RKV_ACTION_READ && request->arrives_ns > world.due_ns[server->id][MEMBER])
        request->arrives_ns = NEVER;
    request->kind = kind;
    request->server = server;
    world.etcd_due_ns = rkv_min(world.etcd_due_ns, request->arrives_ns);
    return request->arrives_ns == NEVER ? NULL : request;
}

void etcd_call(struct server *server)
{
    struct process *process = server->process;
    struct rkv_turn *turn = &process->decider.turn;
    const struct rkv_member_action *action = process->action;
    struct rkv_error error;
    if (action->kind == RKV_ACTION_SWAP &&
        rkv_cluster_config_settle(&turn->view.config, &turn->draft, &error) != RKV_OK)
        violation("%s made a bad edit: %s", server->address, error.text);
    process->answer.asked_ns = rkv_now_ns();
    struct request *request = send_request(server, action->kind);
    if (!request) {
        /* Its connection may be refused, which takes no time. */
        if (one_in(2))
            schedule(server, MEMBER, world.now_ns + network_delay());
        return;
    }
    request->address = address_number(server->address);
    request->boot = turn->boot;
    request->call = process->call;
    if (action->kind == RKV_ACTION_SWAP) {
        request->revision = turn->view.revision;
        request->config = turn->draft;
        request->arrives_ns += etcd.ambush ? etcd.ambush(server, &turn->draft) : 0;
    } else if (action->kind == RKV_ACTION_ANNOUNCE) {
        request->revision = etcd.revision;
        request->presence = action->presence;
        request->ttl_ns = action->ttl_s * SECONDS;
    }
}

void etcd_withdraw(const struct server *server)
{
    if (world.now_ns >= rkv_max(etcd.down_until_ns, world.cut_until_ns[server->id][ETCD]))
        etcd.registrations[address_number(server->address)].expires_ns = 0;
}

/* ---- Reading */

static void read_presence(struct rkv_cluster_view *view, const struct server *server)
{
    const struct registration *registration = &etcd.registrations[address_number(server->address)];
    if (world.now_ns < registration->expires_ns)
        view->presences[view->count++] = registration->presence;
}

static void read_config(struct rkv_cluster_view *view)
{
    if (view->revision != etcd.config_revision)
        view->config = etcd.config;
    view->revision = etcd.config_revision;
    view->count = 0;
}

bool etcd_order(const struct rkv_admin_command *command)
{
    static struct rkv_cluster_view view;
    static struct rkv_plan plan;
    struct rkv_error error;
    view.revision = -1;
    read_config(&view);
    for (unsigned id = 0; id < SERVERS; id++)
        read_presence(&view, &world.servers[id]);
    if (world.now_ns < etcd.down_until_ns ||
        rkv_plan_make(&view, command, random_below(UINT64_MAX) | 1, &plan, &error) != RKV_OK ||
        !plan.changes)
        return false;
    if (rkv_cluster_config_settle(&view.config, &plan.config, &error) != RKV_OK)
        violation("a command made a bad edit: %s", error.text);
    trace("operator: %s", plan.message);
    struct request *request = send_request(NULL, RKV_ACTION_SWAP);
    if (request) {
        request->revision = view.revision;
        request->config = plan.config;
    }
    return true;
}

/* ---- Edits */

static void trace_config(const struct request *request)
{
    const struct rkv_cluster_config *config = &etcd.config;
    char text[1024];
    size_t used = 0;
    for (const struct rkv_replica_group *group = config->groups;
         group < config->groups + config->count; group++) {
        used += rkv_format(text + used, sizeof text - used,
                           " [shard %u, term %" PRIu64 "%s:", group->id, group->term,
                           group->challenge ? ", challenged" : "");
        for (unsigned i = 0; i < group->count; i++)
            used += rkv_format(text + used, sizeof text - used, " %s%s", group->replicas[i].address,
                               i == group->primary       ? "*"
                               : group->replicas[i].boot ? "+"
                                                         : "");
        used += rkv_format(text + used, sizeof text - used, "]");
    }
    used += rkv_format(text + used, sizeof text - used, " owners ");
    for (unsigned key = 0; key < KEYS; key++)
        used += rkv_format(text + used, sizeof text - used, "%u", config->owners[key]);
    trace("etcd, from %s:%s, move phase %d",
          request->server ? request->server->address : "the operator", text, config->move.phase);
}

/* docs/reference/replication.md asks this of an operator: before a server is forced that an old
 * primary may not know of, that primary is stopped. */
static void stop_unaware_primaries(const struct rkv_replica_group *group)
{
    const struct server *forced = server_at(group->replicas[group->primary].address);
    for (struct server *server = world.servers; server < world.servers + SERVERS; server++) {
        const struct process *process = server->process;
        if (server != forced && process && process->named_group == group->id &&
            process->decider.turn.view.revision <= process->named_revision &&
            process->tracked_revision < etcd.added_revision[address_number(forced->address)]) {
            trace("operator: kills %s first", server->address);
            process_kill(server, false, SECONDS);
        }
    }
}

static void note_term(const struct request *request, const struct rkv_replica_group *was,
                      const struct rkv_replica_group *group)
{
    if (was->term == group->term) {
        etcd_counts.challenges_answered += was->challenge && !group->challenge;
    } else if (!request->server) {
        etcd_counts.forced++;
        stop_unaware_primaries(group);
        clients_forgive(group);
    } else if (request->server == server_at(group->replicas[group->primary].address)) {
        etcd_counts.failovers++;
    } else {
        etcd_counts.handovers++;
    }
}

static void note_group(const struct request *request, const struct rkv_replica_group *group)
{
    const struct rkv_replica_group *was = rkv_cluster_group(&etcd.config, group->id);
    if (was)
        note_term(request, was, group);
    for (unsigned i = 0; i < group->count; i++) {
        const char *address = group->replicas[i].address;
        if (!was || (was->count <= group->count && strcmp(was->replicas[i].address, address) != 0))
            etcd.added_revision[address_number(address)] = etcd.revision;
    }
    const struct rkv_replica *primary = &group->replicas[group->primary];
    struct process *process = server_at(primary->address)->process;
    if (process && process->decider.turn.boot == primary->boot) {
        process->named_group = group->id;
        process->named_revision = etcd.revision;
    } else if (!request->server && (!was || was->term != group->term)) {
        etcd.ended_boots[group->id % RKV_COUNT(etcd.ended_boots)] = primary->boot;
    }
}

static enum rkv_status swap(const struct request *request)
{
    if (request->revision != etcd.config_revision)
        return RKV_CONDITION_FAILED;
    etcd.config_revision = ++etcd.revision;
    for (unsigned i = 0; i < request->config.count; i++)
        note_group(request, &request->config.groups[i]);
    etcd_counts.moves += etcd.config.move.phase == RKV_MOVE_COPYING &&
                         request->config.move.phase == RKV_MOVE_CLEANING;
    etcd.config = request->config;
    if (world.traces)
        trace_config(request);
    clients_check_copies();
    return RKV_OK;
}

/* ---- Serving */

static enum rkv_status keep_presence(const struct request *request)
{
    struct registration *registration = &etcd.registrations[request->address];
    if (request->kind == RKV_ACTION_ANNOUNCE && registration->revision <= request->revision)
        *registration =
            (struct registration){request->presence, ++etcd.revision, request->ttl_ns, NEVER};
    if (world.now_ns >= registration->expires_ns || registration->presence.boot != request->boot)
        return RKV_NOT_FOUND;
    registration->expires_ns = world.now_ns + registration->ttl_ns;
    return RKV_OK;
}

static void serve(const struct request *request)
{
    bool swaps = request->kind == RKV_ACTION_SWAP, reads = request->kind == RKV_ACTION_READ;
    enum rkv_status status = swaps ? swap(request) : reads ? RKV_OK : keep_presence(request);
    if (swaps && world.now_ns < etcd.compacted_until_ns)
        status = RKV_UNAVAILABLE;
    struct server *server = request->server;
    struct process *process = server ? server->process : NULL;
    if (!process || process->decider.turn.boot != request->boot || process->call != request->call)
        return;
    uint64_t reply_ns = arrival(request->kind, world.cut_until_ns[ETCD][server->id]);
    if (reply_ns >= world.due_ns[server->id][MEMBER])
        return;
    if (reads)
        read_config(&process->answer);
    for (unsigned i = 0; reads && i < process->action->address_count; i++)
        read_presence(&process->answer, server_at(process->action->addresses[i]));
    for (unsigned id = 0; reads && !process->action->address_count && id < SERVERS; id++)
        read_presence(&process->answer, &world.servers[id]);
    process->outcome = status;
    schedule(server, MEMBER, reply_ns + (reads ? 0 : random_span(MS, 4 * MS)));
}

void etcd_run(void)
{
    world.etcd_due_ns = NEVER;
    for (struct request *request = requests; request < requests + REQUESTS_MAX; request++) {
        if (request->arrives_ns <= world.now_ns) {
            if (world.now_ns >= etcd.down_until_ns)
                serve(request);
            request->arrives_ns = NEVER;
        }
        world.etcd_due_ns = rkv_min(world.etcd_due_ns, request->arrives_ns);
    }
}
