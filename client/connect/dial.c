#include "client/connect/dial.h"

#include <stdlib.h>

#include "client/connect/local.h"
#include "common/base/util.h"

/* The longest that rkv:// waits for a better way, when it has TCP in hand. */
#define UPGRADE_NS_MAX (5 * RKV_NS_PER_S)

const char *rkv_dial_secret_file(const char *given)
{
    const char *path = given ? given : secure_getenv("RDMAKV_SECRET_FILE");
    return path ? path : "";
}

void rkv_dial_start(struct rkv_dial *dial, const struct rkv_url *url, uint64_t deadline_ns)
{
    dial->url = url;
    dial->way = url->scheme == RKV_SCHEME_BEST ? RKV_SCHEME_TCP : url->scheme;
    dial->address = 0;
    dial->deadline_ns = deadline_ns;
}

void rkv_dial_stop(struct rkv_dial *dial, bool inherited)
{
    rkv_session_close(&dial->trying, inherited);
    rkv_session_close(&dial->fallback, inherited);
    rkv_secret_wipe(&dial->secret, sizeof dial->secret);
    dial->has_secret = false;
    dial->url = NULL;
}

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
    if (dial->way == RKV_SCHEME_TCP)
        return rkv_tcp_transport_open(server, transport, error);
    if (dial->way == RKV_SCHEME_RDMA) {
        if (fallback && !fallback->welcome.serves_rdma)
            return rkv_fail(error, RKV_UNSUPPORTED,
                            "the server does not serve it; its log says which flags would");
        return rkv_rdma_transport_open(server, dial->try_deadline_ns, transport, error);
    }
    if (fallback && fallback->socket_path[0] != '/')
        return rkv_fail(error, RKV_UNSUPPORTED, "the server names no socket");
    return rkv_local_transport_open(fallback ? fallback->socket_path : url->place, transport,
                                    error);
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
    status = rkv_session_greet(&dial->trying, now_ns, greeted, error);
    if (status != RKV_OK)
        return status;
    if (!*greeted && now_ns >= dial->try_deadline_ns)
        return rkv_fail(error, RKV_TIMEOUT, "%s",
                        dial->trying.hello_sent ? "connected, but no greeting came in time"
                                                : "no answer came in time");
    /* A remote server's path may well name another server's socket on this host. */
    if (*greeted && dial->fallback.transport && dial->way == RKV_SCHEME_LOCAL &&
        dial->trying.welcome.boot_id != dial->fallback.welcome.boot_id)
        return rkv_fail(error, RKV_UNAVAILABLE, "another server has that socket on this host");
    return RKV_OK;
}

static enum rkv_status choose(struct rkv_dial *dial, struct rkv_session *chosen,
                              struct rkv_session *session)
{
    *session = *chosen;
    *chosen = (struct rkv_session){0};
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

enum rkv_status rkv_dial_step(struct rkv_dial *dial, uint64_t now_ns, struct rkv_session *session,
                              struct rkv_error *error)
{
    for (;;) {
        struct rkv_error why;
        bool greeted = false;
        enum rkv_status status = try_way(dial, now_ns, &greeted, &why);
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

        rkv_session_close(&dial->trying, false);
        /* No other way gets round a denial. That of a socket which rkv:// only tried is different:
         * it may be another server's, or closed to this user. */
        bool denied =
            status == RKV_DENIED && !(dial->fallback.transport && dial->way == RKV_SCHEME_LOCAL);
        if (!dial->fallback.transport || denied) {
            if (!denied && ++dial->address < dial->url->address_count)
                continue;
            rkv_fail(error, status, "connect to %s: %s", dial->url->text, why.text);
            rkv_dial_stop(dial, false);
            return status;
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
}
