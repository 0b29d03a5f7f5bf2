#include "client/connect/dial.h"

#include <stdlib.h>

#include "client/connect/local.h"
#include "common/base/util.h"
#include "common/transport/trust.h"
#include "common/verbs/cm.h"

/* The longest that rkv:// waits for a better way, when it has TCP in hand. */
#define UPGRADE_NS_MAX (5 * RKV_NS_PER_S)

/* A dial takes an answer as fresh for this long. With older addresses in hand, it also waits no
 * longer for a new one. */
#define FRESH_NS (100 * RKV_NS_PER_MS)
/* While a server does not answer, its name is looked up this often. */
#define LOOK_UP_AGAIN_NS RKV_NS_PER_S

#define RENAMINGS_MAX 8

const char *rkv_dial_secret_file(const char *given)
{
    const char *path = given ? given : secure_getenv("RDMAKV_SECRET_FILE");
    return path ? path : "";
}

void rkv_dial_start(struct rkv_dial *dial, const struct rkv_url *url, uint64_t deadline_ns)
{
    dial->url = url;
    dial->way = url->scheme == RKV_SCHEME_BEST ? RKV_SCHEME_TCP : url->scheme;
    dial->address = dial->renamings = 0;
    dial->deadline_ns = dial->try_deadline_ns = deadline_ns;
    dial->by_name = NULL;
}

void rkv_dial_start_by_name(struct rkv_dial *dial, struct rkv_url *url, uint64_t deadline_ns)
{
    rkv_dial_start(dial, url, deadline_ns);
    dial->by_name = url;
    dial->began_ns = rkv_now_ns();
}

void rkv_dial_stop(struct rkv_dial *dial, bool inherited)
{
    rkv_session_close(&dial->trying, inherited);
    rkv_session_close(&dial->fallback, inherited);
    rkv_secret_wipe(&dial->secret, sizeof dial->secret);
    dial->has_secret = false;
    dial->url = NULL;
}

void rkv_dial_close(struct rkv_dial *dial, bool inherited)
{
    rkv_dial_stop(dial, inherited);
    rkv_name_query_close(dial->query, inherited);
    dial->query = NULL;
}

/* ---- The server's name */

/* Puts the answer into `url`, if one has come. */
static enum rkv_status take_answer(struct rkv_dial *dial, struct rkv_url *url,
                                   struct rkv_error *error)
{
    if (!dial->query || !rkv_name_query_done(dial->query))
        return RKV_OK;
    enum rkv_status status = rkv_url_adopt(url, dial->query, error);
    rkv_name_query_close(dial->query, false);
    dial->query = NULL;
    return status;
}

static enum rkv_status ask(struct rkv_dial *dial, struct rkv_url *url, uint64_t now_ns,
                           struct rkv_error *error)
{
    if (dial->query)
        return RKV_OK;
    url->asked_ns = now_ns;
    return rkv_name_query_start(url->place, url->port, &dial->query, error);
}

/* Whether the name has left `present`, or if that is NULL, all of the addresses in `url`. */
static bool has_moved(struct rkv_dial *dial, struct rkv_url *url, const union rkv_address *present,
                      uint64_t now_ns)
{
    if (!rkv_url_has_name(url))
        return false;
    struct rkv_url answer = *url;
    (void)take_answer(dial, &answer, NULL); /* after a failure it has the old addresses */
    bool moved =
        present ? !rkv_url_has_address(&answer, present) : !rkv_url_shares_address(&answer, url);
    if (moved)
        *url = answer;
    else if (now_ns >= url->asked_ns + LOOK_UP_AGAIN_NS)
        (void)ask(dial, url, now_ns, NULL); /* a failure only leaves it for later */
    return moved;
}

bool rkv_dial_name_has_moved(struct rkv_dial *dial, struct rkv_url *url, uint64_t now_ns)
{
    return has_moved(dial, url, NULL, now_ns);
}

/* Before the first try. Sets *ready once there are addresses that are worth one. */
static enum rkv_status find_addresses(struct rkv_dial *dial, uint64_t now_ns, bool *ready,
                                      struct rkv_error *error)
{
    struct rkv_url *url = dial->by_name;
    *ready = true;
    if (!rkv_url_has_name(url))
        return url->address_count ? RKV_OK : rkv_url_resolve(url, error);
    enum rkv_status status = take_answer(dial, url, error);
    if (url->asked_ns + FRESH_NS < dial->began_ns || (status == RKV_OK && !url->address_count))
        status = ask(dial, url, now_ns, error);
    if (url->address_count) {
        *ready = !dial->query || now_ns >= dial->began_ns + FRESH_NS;
        return RKV_OK;
    }
    *ready = false;
    if (status == RKV_OK && now_ns >= dial->deadline_ns)
        return rkv_fail(error, RKV_UNAVAILABLE, "look up %s: no answer came in time", url->place);
    return status;
}

static enum rkv_status follow_name(struct rkv_dial *dial, uint64_t now_ns, bool *ready,
                                   struct rkv_error *error)
{
    *ready = true;
    if (!dial->by_name || dial->fallback.transport)
        return RKV_OK;
    if (!dial->trying.transport)
        return find_addresses(dial, now_ns, ready, error);
    if (has_moved(dial, dial->by_name, &dial->url->addresses[dial->address], now_ns)) {
        rkv_session_close(&dial->trying, false);
        dial->address = 0;
    }
    return RKV_OK;
}

uint64_t rkv_dial_wake_ns(const struct rkv_dial *dial)
{
    if (!dial->by_name || dial->fallback.transport || !rkv_url_has_name(dial->url))
        return dial->try_deadline_ns;
    uint64_t name_ns =
        dial->query ? rkv_name_query_wake_ns(dial->query) : dial->url->asked_ns + LOOK_UP_AGAIN_NS;
    return dial->trying.transport ? rkv_min(name_ns, dial->try_deadline_ns) : name_ns;
}

/* ---- Each way in turn */

static enum rkv_status read_secret(struct rkv_dial *dial, struct rkv_error *error)
{
    if (dial->has_secret || !dial->secret_file || !*dial->secret_file)
        return RKV_OK;
    struct rkv_secrets secrets = {0};
    enum rkv_status status = rkv_secrets_read(dial->secret_file, &secrets, error);
    dial->secret = secrets.list[0];
    dial->has_secret = status == RKV_OK;
    rkv_secret_wipe(&secrets, sizeof secrets);
    return status;
}

static enum rkv_status open_transport(struct rkv_dial *dial, uint64_t now_ns,
                                      struct rkv_error *error)
{
    const struct rkv_url *url = dial->url;
    const struct rkv_session *fallback = dial->fallback.transport ? &dial->fallback : NULL;
    uint64_t left_ns = dial->deadline_ns - rkv_min(now_ns, dial->deadline_ns);
    dial->try_deadline_ns =
        now_ns + (fallback ? rkv_min(left_ns / 2, UPGRADE_NS_MAX)
                           : left_ns / rkv_max(url->address_count - dial->address, 1));

    const struct sockaddr *server = &url->addresses[dial->address].any;
    struct rkv_transport **transport = &dial->trying.transport;
    if (dial->way == RKV_SCHEME_TCP || dial->way == RKV_SCHEME_TLS)
        return rkv_tcp_transport_open(
            server, url->place, dial->way == RKV_SCHEME_TLS ? &dial->tls : NULL, transport, error);
    if (dial->way == RKV_SCHEME_RDMA) {
        if (fallback && fallback->welcome.serves_rdma == RKV_RDMA_LOST)
            return rkv_fail(error, RKV_UNSUPPORTED,
                            "the server has lost its RDMA device or address, for now");
        if (fallback && fallback->welcome.serves_rdma != RKV_RDMA_SERVED)
            return rkv_fail(error, RKV_UNSUPPORTED,
                            "the server does not serve it; its log says which flags would");
        return rkv_rdma_transport_open(server, dial->try_deadline_ns, dial->devices, transport,
                                       error);
    }
    if (fallback && fallback->socket_path[0] != '/')
        return rkv_fail(error, RKV_UNSUPPORTED, "the server names no socket");
    return rkv_local_transport_open(fallback ? fallback->socket_path : url->place, transport,
                                    error);
}

/* With a secret, the server has proved itself. With none, all there is to go by is who runs it. */
static enum rkv_status check_server_user(struct rkv_dial *dial, struct rkv_error *error)
{
    const struct rkv_url *url = dial->url;
    struct rkv_transport *transport = dial->trying.transport;
    if (dial->has_secret)
        return RKV_OK;
    if (url->scheme == RKV_SCHEME_LOCAL)
        return rkv_trust_socket(transport, url->place, error);
    if (dial->way == RKV_SCHEME_LOCAL)
        return rkv_trust_same_server(transport, dial->fallback.transport, error);
    if (url->scheme == RKV_SCHEME_BEST && dial->way == RKV_SCHEME_TCP &&
        rkv_cm_is_loopback(&url->addresses[dial->address].any))
        return rkv_trust_loopback(transport, error);
    return RKV_OK;
}

static enum rkv_status try_way(struct rkv_dial *dial, uint64_t now_ns, bool *greeted,
                               struct rkv_error *error)
{
    enum rkv_status status = read_secret(dial, error);
    if (status == RKV_OK && !dial->trying.transport)
        status = open_transport(dial, now_ns, error);
    if (status != RKV_OK)
        return status;
    RKV_ASSERT(dial->trying.transport);
    dial->trying.transport->secret = dial->has_secret ? &dial->secret : NULL;
    dial->trying.transport->namespace_name = dial->namespace_name;
    status = rkv_session_greet(&dial->trying, now_ns, greeted, error);
    if (status != RKV_OK)
        return status;
    if (!*greeted && now_ns >= dial->try_deadline_ns)
        return rkv_fail(
            error, RKV_TIMEOUT, "%s",
            dial->trying.handshake.hello_sent
                ? "connected, but no greeting came in time; the server is stuck, or is not kvserver"
                : "no answer came in time");
    /* A remote server's path may well name another server's socket on this host. */
    if (*greeted && dial->fallback.transport && dial->way == RKV_SCHEME_LOCAL &&
        dial->trying.welcome.boot_id != dial->fallback.welcome.boot_id)
        return rkv_fail(error, RKV_UNAVAILABLE, "another server has that socket on this host");
    return *greeted ? check_server_user(dial, error) : RKV_OK;
}

static enum rkv_status choose(struct rkv_dial *dial, struct rkv_session *chosen,
                              struct rkv_session *session)
{
    *session = *chosen;
    *chosen = (struct rkv_session){0};
    session->has_secret = dial->has_secret && session->transport->ops->read;
    if (session->has_secret)
        session->secret = dial->secret;
    rkv_dial_stop(dial, false);
    return RKV_OK;
}

static void explain_success(struct rkv_dial *dial)
{
    if (dial->url->scheme != RKV_SCHEME_BEST)
        rkv_fail(&dial->reason, RKV_OK, "the address asks for it");
    else if (dial->way == RKV_SCHEME_LOCAL)
        rkv_fail(&dial->reason, RKV_OK, "the server is on this host");
    else
        rkv_fail(&dial->reason, RKV_OK, "RDMA works (not local: %s)", dial->not_local.text);
}

/* A swap of the namespace closes a connection however new it is, which says nothing against the
 * way.
 */
static bool may_be_renamed(const struct rkv_dial *dial, enum rkv_status status)
{
    return status == RKV_UNAVAILABLE && dial->trying.handshake.greeting_total &&
           dial->namespace_name && *dial->namespace_name->text;
}

static enum rkv_status give_up(struct rkv_dial *dial, enum rkv_status status,
                               const struct rkv_error *why, struct rkv_error *error)
{
    rkv_fail(error, status, "connect to %s: %s", dial->url->text, why->text);
    rkv_dial_stop(dial, false);
    return status;
}

enum rkv_status rkv_dial_step(struct rkv_dial *dial, uint64_t now_ns, struct rkv_session *session,
                              struct rkv_error *error)
{
    struct rkv_error why;
    bool ready;
    enum rkv_status status = follow_name(dial, now_ns, &ready, &why);
    if (status != RKV_OK)
        return give_up(dial, status, &why, error);
    while (ready) {
        bool greeted = false;
        status = try_way(dial, now_ns, &greeted, &why);
        if (status == RKV_OK && !greeted)
            return RKV_OK;
        if (status == RKV_OK) {
            if (dial->url->scheme != RKV_SCHEME_BEST || dial->fallback.transport) {
                explain_success(dial);
                return choose(dial, &dial->trying, session);
            }
            rkv_session_unwatch(&dial->trying);
            dial->fallback = dial->trying;
            dial->trying = (struct rkv_session){0};
            dial->way = RKV_SCHEME_LOCAL;
            continue;
        }

        bool renamed = may_be_renamed(dial, status);
        rkv_session_close(&dial->trying, false);
        if (renamed && ++dial->renamings <= RENAMINGS_MAX)
            continue;
        /* No other way gets round a denial. That of a socket which rkv:// only tried is different:
         * it may be another server's, or closed to this user. */
        bool denied =
            status == RKV_DENIED && !(dial->fallback.transport && dial->way == RKV_SCHEME_LOCAL);
        if (!dial->fallback.transport || denied) {
            if (!denied && ++dial->address < dial->url->address_count)
                continue;
            return give_up(dial, status, &why, error);
        }
        if (dial->way == RKV_SCHEME_RDMA) {
            rkv_fail(&dial->reason, RKV_OK, "no RDMA: %s (not local: %s)", why.text,
                     dial->not_local.text);
            return choose(dial, &dial->fallback, session);
        }
        if (status == RKV_UNAVAILABLE)
            rkv_fail(&why, status, "the server's socket is not on this host");
        dial->not_local = why;
        dial->way = RKV_SCHEME_RDMA;
    }
    return RKV_OK;
}
