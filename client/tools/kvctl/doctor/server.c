/* Reads a server's arena as raw bytes, below the public API. A get would need a long value to be
 * put first, which a read-only client cannot do, and which in a full cache evicts others. */
#include <stdlib.h>

#include "client/connect/dial.h"
#include "client/connect/tls_options.h"
#include "client/tools/kvctl/doctor/doctor.h"
#include "common/base/clock.h"
#include "common/base/text.h"
#include "common/base/util.h"

#define SECOND_TRY_MS 2000

struct server_check {
    struct rkv_doctor *doctor;
    struct rkv_session session;
    struct rkv_landing *landing;
};

static enum rkv_status await(struct rkv_transport *transport, uint64_t deadline_ns,
                             struct rkv_error *error)
{
    bool idle = true;
    enum rkv_status status = transport->ops->arm(transport, &idle, error);
    if (status == RKV_OK && idle && !rkv_doctor_wait(transport->fd, deadline_ns))
        return rkv_fail(error, RKV_TIMEOUT, "no answer came in time");
    return status;
}

static enum rkv_status greet(struct server_check *visit, const struct rkv_url *url,
                             struct rkv_error *error)
{
    const struct rkv_options *options = &visit->doctor->ctl->connection;
    struct rkv_dial dial = {.secret_file = rkv_dial_secret_file(options->secret_file),
                            .tls = rkv_tls_files_of(options)};
    rkv_dial_start(&dial, url, rkv_now_ns() + visit->doctor->timeout_ns);
    enum rkv_status status;
    while ((status = rkv_dial_step(&dial, rkv_now_ns(), &visit->session, error)) == RKV_OK &&
           !visit->session.transport)
        (void)await(dial.trying.transport, UINT64_MAX,
                    NULL); /* the dial judges failures and time */
    return status;
}

static enum rkv_status read_arena(void *context, void *into, uint32_t bytes,
                                  struct rkv_error *error)
{
    struct server_check *visit = context;
    struct rkv_transport *transport = visit->session.transport;
    uint64_t deadline_ns = rkv_now_ns() + visit->doctor->timeout_ns;
    const struct rkv_geometry *geometry = &visit->session.welcome.geometry;
    if (bytes > rkv_min(geometry->arena_bytes, (uint64_t)1 << geometry->slice_shift))
        return rkv_fail(error, RKV_PROTOCOL, "the server's first slice is smaller than that");
    struct rkv_read read = {
        .bytes = bytes, .into = into, .landing = visit->landing, .context = visit};
    if (!transport->ops->read(transport, &read))
        return rkv_fail(error, RKV_BUSY, "the send queue takes no READ");
    enum rkv_status status = transport->ops->ring(transport, error);
    while (status == RKV_OK &&
           (status = transport->ops->progress(transport, true, error)) == RKV_OK) {
        void *done;
        if (transport->ops->reap(transport, &done, 1))
            break;
        status = await(transport, deadline_ns, error);
    }
    return status;
}

/* This and the next return whether the server answered. */
static bool visit_over_rdma(struct rkv_doctor *doctor, struct rkv_url *url)
{
    const struct rkv_device_address *through =
        rkv_doctor_check_route(doctor, &url->addresses[0].any);
    if (!through)
        return false;
    struct rkv_cm_name name = rkv_cm_name(&url->addresses[0].any);
    struct server_check visit = {.doctor = doctor};
    struct rkv_error error;
    uint64_t *landing = malloc(RKV_DOCTOR_LARGE_BYTES);
    url->scheme = RKV_SCHEME_RDMA;
    enum rkv_status status =
        landing ? greet(&visit, url, &error) : rkv_fail(&error, RKV_NO_RESOURCES, "out of memory");
    struct rkv_transport *transport = visit.session.transport;
    if (status == RKV_OK && transport)
        status =
            transport->ops->pin(transport, landing, RKV_DOCTOR_LARGE_BYTES, &visit.landing, &error);
    if (status == RKV_OK) {
        rkv_doctor_say(doctor, RKV_PASSED, "server", "%s answers over RDMA", name.text);
        rkv_doctor_check_reads(doctor, through, name.text, read_arena, &visit, landing);
    } else {
        rkv_doctor_say(doctor, RKV_FAILED, "server", "%s", error.text);
        if (status == RKV_UNAVAILABLE || status == RKV_TIMEOUT)
            rkv_doctor_prescribe(doctor, RKV_FIX_SERVER, name.host);
        if (status == RKV_TIMEOUT)
            rkv_doctor_prescribe(doctor, RKV_FIX_FABRIC, through->interface);
    }
    rkv_session_close(&visit.session, false); /* first, since a READ may still be on its way */
    free(landing);
    return status == RKV_OK;
}

static bool visit_without_rdma(struct rkv_doctor *doctor, struct rkv_url *url, bool remote)
{
    struct server_check visit = {.doctor = doctor};
    struct rkv_error error;
    if (url->scheme != RKV_SCHEME_LOCAL && url->scheme != RKV_SCHEME_TLS)
        url->scheme = RKV_SCHEME_TCP;
    enum rkv_status status = greet(&visit, url, &error);
    if (status == RKV_OK) {
        rkv_doctor_say(doctor, RKV_PASSED, "server", "%s answers over %s%s", url->place,
                       url->scheme == RKV_SCHEME_TCP   ? "TCP"
                       : url->scheme == RKV_SCHEME_TLS ? "TLS"
                                                       : "its socket",
                       remote ? "" : "; to try RDMA, give its address on the RDMA network");
    } else {
        rkv_doctor_say(doctor, RKV_FAILED, "server", "%s", error.text);
        if (status != RKV_DENIED) /* whose message has the fix */
            rkv_doctor_prescribe(doctor, remote ? RKV_FIX_SERVER : RKV_FIX_LOCAL_SERVER,
                                 url->place);
    }
    rkv_session_close(&visit.session, false);
    return status == RKV_OK;
}

/* Says so if the server has had RDMA and lost it, which only its TCP port can tell. */
static void check_for_lost_rdma(struct rkv_doctor *doctor, const struct rkv_url *url)
{
    char address[sizeof url->text + sizeof "tcp:///alone"];
    rkv_format(address, sizeof address, "tcp://%s/alone", rkv_cm_name(&url->addresses[0].any).text);
    struct rkv_options options = doctor->ctl->connection;
    options.timeout_ms = (uint32_t)rkv_min(doctor->timeout_ns / RKV_NS_PER_MS, SECOND_TRY_MS);
    struct rkv_client *client = NULL;
    if (rkv_connect(address, &options, &client) == RKV_OK && rkv_ping(client) == RKV_UNAVAILABLE &&
        strstr(rkv_last_error(), RKV_RDMA_IS_DOWN))
        rkv_doctor_say(doctor, RKV_FAILED, "server", "%s", rkv_last_error());
    rkv_close(client);
}

bool rkv_doctor_check_server(struct rkv_doctor *doctor, struct rkv_url *url, bool ready)
{
    struct rkv_error error;
    if (rkv_tls_check_options(url->text, &doctor->ctl->connection, &error) != RKV_OK ||
        rkv_url_resolve(url, &error) != RKV_OK) {
        rkv_doctor_say(doctor, RKV_FAILED, "server", "%s", error.text);
        return false;
    }
    if (url->scheme == RKV_SCHEME_TLS) { /* which is never left for RDMA */
        if (visit_without_rdma(doctor, url, true))
            rkv_doctor_check_member(doctor, url);
        return false;
    }
    bool remote = url->scheme != RKV_SCHEME_LOCAL && !rkv_cm_is_loopback(&url->addresses[0].any);
    if (remote)
        check_for_lost_rdma(doctor, url);
    if (!remote && url->scheme == RKV_SCHEME_RDMA) {
        rkv_doctor_say(doctor, RKV_FAILED, "address", "%s is loopback, which has no RDMA device",
                       url->place);
        rkv_doctor_prescribe(doctor, RKV_FIX_SERVER, "ADDRESS");
    } else if (remote && ready ? visit_over_rdma(doctor, url)
                               : visit_without_rdma(doctor, url, remote)) {
        rkv_doctor_check_member(doctor, url);
    }
    return remote;
}
