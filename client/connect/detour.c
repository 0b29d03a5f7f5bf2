#include "client/connect/detour.h"

#include <stdlib.h>

#include "common/base/clock.h"
#include "common/base/util.h"
#include "common/verbs/cm.h"

/* Long, since a dial takes several steps, and a client may call only every few seconds. */
#define DIAL_NS (60 * RKV_NS_PER_S)
#define POLL_NS (5 * RKV_NS_PER_MS)
#define BACKOFF_NS_MIN (250 * RKV_NS_PER_MS)
#define BACKOFF_NS_MAX (16 * RKV_NS_PER_S)

struct rkv_detour *rkv_detour_open(const struct rkv_dial *like, const struct rkv_url *url,
                                   const struct sockaddr *address, uint64_t boot_id, bool from_tcp)
{
    struct rkv_detour *made = calloc(1, sizeof *made);
    if (!made)
        return NULL;
    struct sockaddr_storage place = rkv_cm_with_port(address, rkv_cm_port(address));
    made->url = *url;
    made->url.scheme = RKV_SCHEME_RDMA;
    made->url.address_count = 1;
    memcpy(made->url.addresses, &place, sizeof *made->url.addresses);
    made->dial.secret_file = like->secret_file;
    made->dial.devices = like->devices;
    made->dial.namespace_name = like->namespace_name;
    made->boot_id = boot_id;
    made->from_tcp = from_tcp;
    /* RDMA has only just been found not to work. */
    if (from_tcp)
        rkv_detour_put_off(made, rkv_now_ns());
    return made;
}

void rkv_detour_close(struct rkv_detour *detour, bool inherited)
{
    if (!detour)
        return;
    rkv_session_close(&detour->session, inherited);
    rkv_dial_close(&detour->dial, inherited);
    free(detour);
}

void rkv_detour_put_off(struct rkv_detour *detour, uint64_t now_ns)
{
    rkv_session_close(&detour->session, false);
    detour->backoff_ns = rkv_next_backoff(detour->backoff_ns, BACKOFF_NS_MIN, BACKOFF_NS_MAX);
    detour->retry_ns = now_ns + detour->backoff_ns;
}

bool rkv_detour_step(struct rkv_detour *detour, uint64_t now_ns)
{
    if (detour->session.transport || now_ns < detour->retry_ns)
        return detour->session.transport;
    if (!detour->dial.url) {
        rkv_dial_start(&detour->dial, &detour->url, now_ns + DIAL_NS);
        detour->dialled_ns = now_ns;
    }
    struct rkv_error unheard;
    if (rkv_dial_step(&detour->dial, now_ns, &detour->session, &unheard) != RKV_OK ||
        (detour->session.transport && detour->session.welcome.boot_id != detour->boot_id))
        rkv_detour_put_off(detour, now_ns);
    detour->greeted_ns = now_ns;
    return detour->session.transport;
}

uint64_t rkv_detour_wake_ns(const struct rkv_detour *detour)
{
    uint64_t now_ns = rkv_now_ns();
    if (detour->session.transport)
        return now_ns + POLL_NS;
    /* The longer that a dial has taken, the less often it is looked at. */
    return detour->dial.url ? now_ns + POLL_NS + (now_ns - detour->dialled_ns) / 16
                            : detour->retry_ns;
}
