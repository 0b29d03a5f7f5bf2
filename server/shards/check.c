#include "server/shards/check.h"

#include <errno.h>
#include <netdb.h>
#include <poll.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <strings.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "common/base/clock.h"
#include "common/base/text.h"
#include "common/base/util.h"
#include "server/runtime/report.h"
#include "server/shards/probe.h"

#define REDIAL_MS 50           /* a server that is down */
#define REFUSED_REDIAL_MS 2000 /* one that turns this server away, and logs it each time */
#define LOOKUP_NS RKV_NS_PER_S

/* A server that starts may be listed by one that it does not list. It waits at least this long, so
 * that the other finds it first. And it waits at most so long for a host that is silent. */
#define START_NS_MIN (3 * REDIAL_MS * RKV_NS_PER_MS)
#define START_NS_MAX RKV_NS_PER_S

/* The shards of this server's map, and as many again from maps that differ. */
#define PEERS_MAX (2 * RKV_SHARDS_MAX)

/* Another server, and the thread that watches it. */
struct peer {
    struct rkv_shard_check *check;
    struct rkv_shard server;
    bool listed; /* in this server's map */
    pthread_t thread;

    /* Under the mutex. */
    uint64_t named_by; /* a bit for each listed peer whose map gives it a slot of this server's */
    bool tried, looking_up;
    bool claims[RKV_SLOTS]; /* of this server's slots */
    struct rkv_error conflict;

    /* Its thread's own. */
    struct addrinfo *addresses;
    uint64_t looked_up_ns;
    struct rkv_error trouble; /* as last reported */
    struct rkv_greeting greeting;
};

struct rkv_shard_check {
    const struct rkv_membership *cluster;
    const char *secret_file;
    uint64_t boot_id;
    void (*learn)(void *context, const struct rkv_catalog *catalog);
    void *learn_context;
    int stop_fd; /* readable once it is stopping */
    atomic_bool starting;
    _Atomic uint8_t rivals[RKV_SLOTS]; /* 1 + the index of a peer that claims the slot too, or 0 */

    pthread_mutex_t mutex;
    bool stopping;
    unsigned peer_count;
    struct peer *peers[PEERS_MAX]; /* the listed ones first */
};

static void *watch(void *argument);

static const char *own_name(const struct rkv_shard_check *check)
{
    return check->cluster->map.shards[check->cluster->self].name;
}

static bool owns(const struct rkv_membership *cluster, unsigned slot)
{
    return cluster->map.owners[slot] == cluster->self;
}

/* ---- What the peers claim. All of this runs under the mutex. */

static enum rkv_status add_peer(struct rkv_shard_check *check, const struct rkv_shard *server,
                                uint64_t named_by, struct rkv_error *error)
{
    if (check->peer_count == PEERS_MAX)
        return rkv_fail(error, RKV_NO_RESOURCES, "%d servers are watched already", PEERS_MAX);
    struct peer *peer = calloc(1, sizeof *peer);
    if (!peer)
        return rkv_fail(error, RKV_NO_RESOURCES, "no memory to watch %s", server->name);
    peer->check = check;
    peer->server = *server;
    peer->listed = !named_by;
    peer->named_by = named_by;
    int code = pthread_create(&peer->thread, NULL, watch, peer);
    if (code) {
        free(peer);
        return rkv_fail_errno(error, RKV_NO_RESOURCES, code, "start a thread to watch %s",
                              server->name);
    }
    check->peers[check->peer_count++] = peer;
    return RKV_OK;
}

static void name_peer(struct rkv_shard_check *check, const struct rkv_shard *server, uint64_t bit)
{
    struct rkv_error error;
    for (unsigned i = 0; i < check->peer_count; i++)
        if (strcasecmp(check->peers[i]->server.name, server->name) == 0) {
            check->peers[i]->named_by |= bit;
            return;
        }
    if (!check->stopping && add_peer(check, server, bit, &error) != RKV_OK)
        rkv_report(RKV_WARNING, "cannot compare --shards with %s: %s", server->name, error.text);
}

/* If a listed peer's map gives this server's slots to a third, that is either this server's old
 * address or a rival, and only dialling it can tell. */
static void follow_map(const struct peer *peer)
{
    struct rkv_shard_check *check = peer->check;
    const struct rkv_map *map = &peer->greeting.cluster.map;
    uint64_t bit = 1, named = 0;
    for (unsigned i = 0; check->peers[i] != peer; i++)
        bit <<= 1;
    for (unsigned i = 0; i < check->peer_count; i++)
        check->peers[i]->named_by &= ~bit;
    for (unsigned slot = 0; peer->greeting.has_map && slot < RKV_SLOTS; slot++)
        named |= (uint64_t)owns(check->cluster, slot) << map->owners[slot];
    for (unsigned shard = 0; shard < RKV_SHARDS_MAX; shard++)
        if ((named >> shard & 1) && strcasecmp(map->shards[shard].name, own_name(check)) != 0)
            name_peer(check, &map->shards[shard], bit);
}

static void publish_rivals(struct rkv_shard_check *check)
{
    for (unsigned slot = 0; slot < RKV_SLOTS; slot++) {
        unsigned rival = check->peer_count;
        while (rival && !check->peers[rival - 1]->claims[slot])
            rival--;
        check->rivals[slot] = (uint8_t)rival;
    }
}

/* The runs of the slots that both claim, or the first of them. */
static void format_claims(const struct peer *peer, char *out, size_t capacity)
{
    size_t used = 0;
    for (unsigned first = 0, end; first < RKV_SLOTS; first = end + 1) {
        for (end = first; end < RKV_SLOTS && peer->claims[end];)
            end++;
        if (end > first)
            used +=
                rkv_format(out + used, capacity - used, "%s%u-%u", used ? " " : "", first, end - 1);
    }
}

static void describe_conflict(struct peer *peer)
{
    const struct rkv_map *own = &peer->check->cluster->map, *its = &peer->greeting.cluster.map;
    char slots[48], own_text[120], its_text[120];
    format_claims(peer, slots, sizeof slots);
    if (!peer->greeting.has_map) {
        rkv_fail(&peer->conflict, RKV_UNAVAILABLE, "the second was started without --shards");
    } else if (rkv_map_equal(own, its)) {
        rkv_fail(&peer->conflict, RKV_UNAVAILABLE,
                 "each takes itself for the first; correct the second's --shard-self");
    } else {
        rkv_map_format(own, own_text, sizeof own_text);
        rkv_map_format(its, its_text, sizeof its_text);
        rkv_fail(&peer->conflict, RKV_UNAVAILABLE,
                 "their --shards disagree; give both the same. The first has \"%s\", and the "
                 "second \"%s\"",
                 own_text, its_text);
    }
    rkv_fail_within(&peer->conflict, RKV_UNAVAILABLE, "%s and %s both claim the slots %s",
                    own_name(peer->check), peer->server.name, slots);
}

static void take_greeting(struct peer *peer)
{
    struct rkv_shard_check *check = peer->check;
    const struct rkv_greeting *greeting = &peer->greeting;
    bool is_other = greeting->boot_id != check->boot_id && !greeting->leased, conflicts = false;
    for (unsigned slot = 0; is_other && slot < RKV_SLOTS; slot++) {
        peer->claims[slot] =
            owns(check->cluster, slot) && (!greeting->has_map || owns(&greeting->cluster, slot));
        conflicts |= peer->claims[slot];
    }
    if (conflicts) {
        describe_conflict(peer);
        publish_rivals(check);
        rkv_report(RKV_ERROR, "refusing writes: %s", peer->conflict.text);
    }
    if (!peer->listed)
        return;
    follow_map(peer);
    if (!is_other)
        rkv_report(RKV_WARNING, "--shards lists %s as another shard, but that is %s",
                   peer->server.name,
                   greeting->leased ? "a member of an etcd cluster" : "this very server");
    else if (!conflicts && !rkv_map_equal(&check->cluster->map, &greeting->cluster.map))
        rkv_report(RKV_WARNING,
                   "%s has other --shards than this server; new clients cannot connect until they "
                   "agree",
                   peer->server.name);
}

static void drop_claims(struct peer *peer)
{
    if (!*peer->conflict.text)
        return;
    memset(peer->claims, 0, sizeof peer->claims);
    *peer->conflict.text = '\0';
    publish_rivals(peer->check);
    if (!peer->check->stopping)
        rkv_report(RKV_INFO, "%s is gone, and no longer claims slots of this server's",
                   peer->server.name);
}

/* ---- A peer's thread */

/* Returns false if the check is stopping, and may no longer wait for this thread. */
static bool mark_lookup(struct peer *peer, bool looking_up)
{
    rkv_lock(&peer->check->mutex);
    bool goes_on = !peer->check->stopping;
    peer->looking_up = looking_up && goes_on;
    rkv_unlock(&peer->check->mutex);
    return goes_on;
}

static enum rkv_status look_up(struct peer *peer, struct rkv_error *error)
{
    if (peer->addresses && rkv_now_ns() < peer->looked_up_ns + LOOKUP_NS)
        return RKV_OK;
    if (!mark_lookup(peer, true))
        return RKV_CANCELLED;
    const struct addrinfo hints = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICSERV};
    struct addrinfo *found;
    char port[8];
    rkv_format(port, sizeof port, "%u", peer->server.port);
    int code = getaddrinfo(peer->server.host, port, &hints, &found);
    if (peer->addresses)
        freeaddrinfo(peer->addresses);
    peer->addresses = code ? NULL : found;
    peer->looked_up_ns = rkv_now_ns();
    if (!mark_lookup(peer, false))
        return RKV_CANCELLED;
    return code ? rkv_fail(error, RKV_NOT_FOUND, "look up its name: %s", gai_strerror(code))
                : RKV_OK;
}

static void ask_for_namespaces(struct peer *peer, struct rkv_transport *transport)
{
    struct rkv_shard_check *check = peer->check;
    struct rkv_catalog catalog;
    if (peer->listed && peer->greeting.has_map &&
        rkv_map_equal(&check->cluster->map, &peer->greeting.cluster.map) &&
        rkv_probe_ask_catalog(transport, check->stop_fd, &catalog) == RKV_OK)
        check->learn(check->learn_context, &catalog);
}

/* Dials it once, and holds on to it for as long as it runs. */
static enum rkv_status visit(struct peer *peer, struct rkv_error *error)
{
    struct rkv_shard_check *check = peer->check;
    struct rkv_transport *transport = NULL;
    enum rkv_status status = look_up(peer, error);
    for (const struct addrinfo *at = status == RKV_OK ? peer->addresses : NULL; at && !transport;
         at = at->ai_next) {
        struct rkv_error why;
        enum rkv_status outcome = rkv_probe_open(at->ai_addr, check->secret_file, check->stop_fd,
                                                 &transport, &peer->greeting, &why);
        /* A refusal at one address says more than nobody at another. */
        if (outcome == RKV_OK || status == RKV_OK || status == RKV_UNSUPPORTED ||
            (status == RKV_UNAVAILABLE && outcome != RKV_UNSUPPORTED))
            status = outcome == RKV_OK ? RKV_OK : rkv_fail(error, outcome, "%s", why.text);
    }
    rkv_lock(&check->mutex);
    if (transport)
        take_greeting(peer);
    rkv_unlock(&check->mutex);
    if (transport)
        ask_for_namespaces(peer, transport);
    rkv_lock(&check->mutex);
    peer->tried = true;
    rkv_unlock(&check->mutex);
    if (!transport)
        return status;
    rkv_probe_await_end(transport, check->stop_fd);
    rkv_lock(&check->mutex);
    drop_claims(peer);
    rkv_unlock(&check->mutex);
    return RKV_OK;
}

static bool is_wanted(struct peer *peer)
{
    rkv_lock(&peer->check->mutex);
    bool wanted = peer->listed || peer->named_by;
    peer->tried |= !wanted;
    rkv_unlock(&peer->check->mutex);
    return wanted;
}

static void *watch(void *argument)
{
    struct peer *peer = argument;
    struct pollfd stop = {.fd = peer->check->stop_fd, .events = POLLIN};
    (void)pthread_setname_np(pthread_self(), "shard-check"); /* only a help to whoever runs top */
    for (int pause_ms = 0; poll(&stop, 1, pause_ms) <= 0;) {
        struct rkv_error error;
        enum rkv_status status = is_wanted(peer) ? visit(peer, &error) : RKV_OK;
        if (status == RKV_CANCELLED)
            break;
        bool refused = status != RKV_OK && status != RKV_UNAVAILABLE;
        pause_ms = refused ? REFUSED_REDIAL_MS : REDIAL_MS;
        if (refused && strcmp(error.text, peer->trouble.text) != 0)
            rkv_report(RKV_WARNING, "cannot compare --shards with %s: %s", peer->server.name,
                       error.text);
        peer->trouble = refused ? error : (struct rkv_error){""};
    }
    if (peer->addresses)
        freeaddrinfo(peer->addresses);
    return NULL;
}

/* ---- The check's life */

enum rkv_status rkv_shard_check_open(const struct rkv_membership *cluster, const char *secret_file,
                                     struct rkv_shard_check **check, struct rkv_error *error)
{
    struct rkv_shard_check *made = malloc(sizeof *made);
    if (!made)
        return rkv_fail(error, RKV_NO_RESOURCES, "no memory to watch the other shards");
    *made = (struct rkv_shard_check){.cluster = cluster,
                                     .secret_file = secret_file,
                                     .stop_fd = eventfd(0, EFD_CLOEXEC),
                                     .starting = true,
                                     .mutex = PTHREAD_MUTEX_INITIALIZER};
    if (made->stop_fd < 0) {
        enum rkv_status status =
            rkv_fail_errno(error, RKV_NO_RESOURCES, errno, "create an eventfd");
        free(made);
        return status;
    }
    *check = made;
    return RKV_OK;
}

static bool has_tried_all(struct rkv_shard_check *check)
{
    bool all = true;
    rkv_lock(&check->mutex);
    for (unsigned i = 0; i < check->peer_count; i++)
        all &= check->peers[i]->tried;
    rkv_unlock(&check->mutex);
    return all;
}

enum rkv_status rkv_shard_check_start(struct rkv_shard_check *check, uint64_t boot_id, bool agreed,
                                      void (*learn)(void *context, const struct rkv_catalog *),
                                      void *context, struct rkv_error *error)
{
    const struct rkv_membership *cluster = check->cluster;
    enum rkv_status status = RKV_OK;
    check->boot_id = boot_id;
    check->learn = learn;
    check->learn_context = context;
    rkv_lock(&check->mutex);
    for (unsigned shard = 0; status == RKV_OK && shard < cluster->map.count; shard++)
        if (shard != cluster->self)
            status = add_peer(check, &cluster->map.shards[shard], 0, error);
    rkv_unlock(&check->mutex);
    if (status != RKV_OK)
        return status;
    for (uint64_t started_ns = rkv_now_ns();
         !agreed &&
         rkv_now_ns() - started_ns < (has_tried_all(check) ? START_NS_MIN : START_NS_MAX);)
        rkv_nap();
    check->starting = false;
    return RKV_OK;
}

void rkv_shard_check_close(struct rkv_shard_check *check)
{
    if (!check)
        return;
    bool looking_up[PEERS_MAX], abandoned = false;
    rkv_lock(&check->mutex);
    check->stopping = true;
    unsigned count = check->peer_count;
    for (unsigned i = 0; i < count; i++)
        abandoned |= looking_up[i] = check->peers[i]->looking_up;
    rkv_unlock(&check->mutex);
    RKV_ASSERT(eventfd_write(check->stop_fd, 1) == 0);
    for (unsigned i = 0; i < count; i++) {
        pthread_t thread = check->peers[i]->thread;
        RKV_ASSERT((looking_up[i] ? pthread_detach(thread) : pthread_join(thread, NULL)) == 0);
    }
    /* Nothing interrupts a lookup, and a dead name server must not hold up the exit. So its thread
     * keeps the memory that it will look at. */
    if (abandoned)
        return;
    for (unsigned i = 0; i < count; i++)
        free(check->peers[i]);
    close(check->stop_fd);
    free(check);
}

/* ---- For requests */

bool rkv_shard_check_is_starting(const struct rkv_shard_check *check)
{
    return check && check->starting;
}

enum rkv_status rkv_shard_check_slot(struct rkv_shard_check *check, unsigned slot,
                                     struct rkv_error *error)
{
    if (!check || !check->rivals[slot])
        return RKV_OK;
    rkv_lock(&check->mutex);
    unsigned rival = check->rivals[slot];
    enum rkv_status status =
        rival ? rkv_fail(error, RKV_UNAVAILABLE, "%s", check->peers[rival - 1]->conflict.text)
              : RKV_OK;
    rkv_unlock(&check->mutex);
    return status;
}

enum rkv_status rkv_shard_check_all(struct rkv_shard_check *check, struct rkv_error *error)
{
    enum rkv_status status = RKV_OK;
    if (!check)
        return RKV_OK;
    rkv_lock(&check->mutex);
    for (unsigned i = 0; status == RKV_OK && i < check->peer_count; i++)
        if (*check->peers[i]->conflict.text)
            status = rkv_fail(error, RKV_UNAVAILABLE, "%s", check->peers[i]->conflict.text);
    rkv_unlock(&check->mutex);
    return status;
}
