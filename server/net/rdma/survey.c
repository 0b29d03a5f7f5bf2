#include "server/net/rdma/survey.h"

#include <errno.h>

#include "common/base/text.h"
#include "common/base/util.h"
#include "common/verbs/memlock.h"
#include "server/runtime/report.h"

#define BACKLOG 1024
#define FREE_PORT_TRIES 20

static const struct sockaddr *address_of(const struct rkv_device_address *at)
{
    return (const struct sockaddr *)&at->address;
}

struct rkv_served_address *rkv_survey_find(struct rkv_survey *survey, const struct rdma_cm_id *id)
{
    for (unsigned i = 0; i < survey->address_count; i++)
        if (survey->addresses[i].id == id)
            return &survey->addresses[i];
    return NULL;
}

static struct rkv_served_address *find_address(struct rkv_survey *survey,
                                               const struct sockaddr *address)
{
    for (unsigned i = 0; i < survey->address_count; i++)
        if (rkv_cm_same_host(address_of(&survey->addresses[i].at), address))
            return &survey->addresses[i];
    return NULL;
}

/* ---- Losing addresses and devices */

static void note_loss(struct rkv_survey *survey, struct rkv_served_address *served,
                      const char *cause)
{
    if (!served->present)
        return;
    served->present = false;
    rkv_fail(&survey->loss, RKV_OK, "no longer serving rdma://%s: %s",
             rkv_cm_name(address_of(&served->at)).text, cause);
    rkv_report(RKV_ERROR, "%s; it is served again once that is mended", survey->loss.text);
}

static void stop_listening(struct rkv_survey *survey, struct rkv_served_address *served)
{
    (void)rdma_destroy_id(served->id);
    *served = survey->addresses[--survey->address_count];
}

void rkv_survey_drop_device(struct rkv_survey *survey, struct rkv_device *device, bool removed)
{
    for (unsigned i = survey->address_count; i-- > 0;) {
        struct rkv_served_address *served = &survey->addresses[i];
        if (served->device != device)
            continue;
        note_loss(survey, served, removed ? "its device was removed" : "its device has failed");
        if (removed)
            rkv_cm_let_go(served->id);
        stop_listening(survey, served);
    }
    rkv_device_begin_closing(device,
                             removed ? "the RDMA device was removed" : "the RDMA device failed");
}

bool rkv_survey_reap(struct rkv_survey *survey)
{
    bool closing = false;
    for (unsigned i = survey->device_count; i-- > 0;) {
        struct rkv_device *device = survey->devices[i];
        if (device->closing && device->users == 0) {
            rkv_device_close(device);
            survey->devices[i] = survey->devices[--survey->device_count];
        } else {
            closing |= device->closing;
        }
    }
    return closing;
}

void rkv_survey_close(struct rkv_survey *survey)
{
    for (unsigned i = 0; i < survey->device_count; i++)
        rkv_device_close(survey->devices[i]);
    /* The ports go last, so that no successor starts while this arena can still be read. */
    for (unsigned i = 0; i < survey->address_count; i++)
        (void)rdma_destroy_id(survey->addresses[i].id);
    if (survey->events)
        rdma_destroy_event_channel(survey->events);
}

/* ---- Gaining them */

/* A server that could register its arena but no connection would start, and serve no one. */
static enum rkv_status check_headroom(const struct rkv_device *device, struct rkv_error *error)
{
    struct rkv_region *trial = NULL;
    enum rkv_status status = rkv_region_allocate(device->domain, RKV_RDMA_LINK_BYTES,
                                                 RKV_REGION_MESSAGES, &trial, error);
    rkv_region_close(trial);
    return status;
}

static enum rkv_status take_device(struct rkv_survey *survey, struct ibv_device *verbs,
                                   struct rkv_device **device, struct rkv_error *error)
{
    for (unsigned i = 0; i < survey->device_count; i++) {
        *device = survey->devices[i];
        if ((*device)->domain->context->device == verbs && !(*device)->closing)
            return RKV_OK;
    }
    *device = NULL;
    if (survey->device_count == RKV_SERVED_DEVICES_MAX)
        return rkv_fail(error, RKV_NO_RESOURCES, "cannot serve more than %d RDMA devices",
                        RKV_SERVED_DEVICES_MAX);
    if (!survey->may_expose(survey->context))
        return rkv_fail(error, RKV_BUSY, "RDMA must wait for a flush to end");
    enum rkv_status status = rkv_device_open(verbs, &survey->device_options, device, error);
    if (status == RKV_OK)
        status = check_headroom(*device, error);
    if (status == RKV_OK)
        survey->devices[survey->device_count++] = *device;
    else
        rkv_device_close(*device);
    return status;
}

/* Returns an errno value. */
static int try_listening(const struct rkv_survey *survey, const struct sockaddr *address,
                         uint16_t port, struct rdma_cm_id **id)
{
    struct sockaddr_storage place = rkv_cm_with_port(address, port);
    if (rdma_create_id(survey->events, id, NULL, RDMA_PS_TCP) != 0)
        return errno;
    if (rkv_cm_set_traffic_class(*id, survey->device_options.traffic_class) == 0 &&
        rdma_bind_addr(*id, (struct sockaddr *)&place) == 0 && rdma_listen(*id, BACKLOG) == 0)
        return 0;
    int code = errno;
    (void)rdma_destroy_id(*id);
    return code;
}

static enum rkv_status listen_at(struct rkv_survey *survey, const struct rkv_device_address *at,
                                 struct rdma_cm_id **id, struct rkv_error *error)
{
    const struct sockaddr *address = address_of(at);
    int code = try_listening(survey, address, rkv_cm_port(address), id);
    /* iWARP shares its ports with TCP, so this one is the server's own. Clients are sent on. */
    bool moves = code == EADDRINUSE && at->device->transport_type == IBV_TRANSPORT_IWARP;
    for (int i = 0; moves && code == EADDRINUSE && i < FREE_PORT_TRIES; i++)
        code = try_listening(survey, address, survey->iwarp_port, id);
    if (code == 0 && moves)
        survey->iwarp_port = ntohs(rdma_get_src_port(*id));
    if (code == 0)
        return RKV_OK;
    struct rkv_cm_name name = rkv_cm_name(address);
    if (code != EADDRINUSE)
        return rkv_fail_errno(error, RKV_UNAVAILABLE, code, "cannot listen on rdma://%s",
                              name.text);
    if (moves)
        return rkv_fail(error, RKV_UNAVAILABLE,
                        "cannot listen for iWARP on %s: port %u is in use; choose another "
                        "--iwarp-port",
                        name.host, survey->iwarp_port);
    return rkv_fail(error, RKV_UNAVAILABLE,
                    "cannot listen on rdma://%s: the port is in use; stop the other server (see "
                    "`rdma resource show cm_id`) or choose another --port",
                    name.text);
}

static enum rkv_status serve(struct rkv_survey *survey, const struct rkv_device_address *at,
                             struct rkv_error *error)
{
    struct rkv_served_address *served = find_address(survey, address_of(at));
    if (served && served->present)
        return RKV_OK;
    if (!served) {
        for (unsigned i = 0; survey->address_count == RKV_DISCOVERY_MAX && i < RKV_DISCOVERY_MAX;
             i++)
            if (!survey->addresses[i].present)
                stop_listening(survey, &survey->addresses[i]);
        struct rkv_served_address made = {.at = *at};
        enum rkv_status status = listen_at(survey, at, &made.id, error);
        if (status != RKV_OK)
            return status;
        status = take_device(survey, at->device, &made.device, error);
        if (status != RKV_OK) {
            (void)rdma_destroy_id(made.id);
            return status;
        }
        served = &survey->addresses[survey->address_count++];
        *served = made;
    }
    served->present = true;
    uint16_t port = ntohs(rdma_get_src_port(served->id));
    char note[64] = "";
    if (port != rkv_cm_port(address_of(at)))
        rkv_format(note, sizeof note, ", whose iWARP clients are sent on to port %u", port);
    rkv_report(RKV_INFO, "serving rdma://%s%s", rkv_cm_name(address_of(at)).text, note);
    return RKV_OK;
}

/* ---- A survey */

/* Fills `due` with each wanted address that has a device. A wildcard stands for all in its family.
 */
static enum rkv_status list_due(const struct rkv_survey *survey, const struct rkv_discovery *all,
                                bool first, struct rkv_discovery *due, struct rkv_error *error)
{
    for (unsigned i = 0; i < survey->wanted_count; i++) {
        const struct sockaddr *wanted = (const struct sockaddr *)&survey->wanted[i];
        unsigned before = due->count;
        if (rkv_cm_is_wildcard(wanted)) {
            for (unsigned j = 0; j < all->count && due->count < RKV_DISCOVERY_MAX; j++)
                if (all->found[j].address.ss_family == wanted->sa_family)
                    due->found[due->count++] = all->found[j];
        } else if (due->count < RKV_DISCOVERY_MAX) {
            enum rkv_status status =
                rkv_locate(survey->events, wanted, &due->found[due->count], error);
            if (status != RKV_OK && status != RKV_NOT_FOUND)
                return status;
            due->count += status == RKV_OK;
        }
        for (struct rkv_device_address *at = due->found + before; at < due->found + due->count;
             at++)
            at->address = rkv_cm_with_port(address_of(at), rkv_cm_port(wanted));
        if (first && rkv_cm_is_loopback(wanted))
            rkv_report(RKV_INFO, "not serving RDMA on %s: a loopback address has no RDMA device",
                       rkv_cm_name(wanted).host);
        else if (first && due->count == before)
            rkv_report(RKV_WARNING, "not serving RDMA on %s: no RDMA device has that address",
                       rkv_cm_name(wanted).host);
    }
    return RKV_OK;
}

static void note_what_went(struct rkv_survey *survey, const struct rkv_discovery *due)
{
    for (unsigned i = survey->address_count; i-- > 0;) {
        struct rkv_served_address *served = &survey->addresses[i];
        const struct rkv_device_address *now = due->found;
        while (now < due->found + due->count &&
               !rkv_cm_same_host(address_of(now), address_of(&served->at)))
            now++;
        if (now == due->found + due->count)
            note_loss(survey, served, "no RDMA device has that address");
        else if (now->device != served->at.device || now->port != served->at.port)
            stop_listening(survey, served);
    }
}

static void drop_dead_devices(struct rkv_survey *survey)
{
    for (unsigned i = 0; i < survey->device_count; i++) {
        struct rkv_device *device = survey->devices[i];
        if (device->closing)
            continue;
        bool removed = !rkv_cm_device_exists(device->domain->context->device);
        if (removed || device->failed)
            rkv_survey_drop_device(survey, device, removed);
    }
}

/* The failure names one slice's need; the operator wants the whole. */
static void explain_memlock(const struct rkv_survey *survey, const struct rkv_discovery *due,
                            struct rkv_error *error)
{
    unsigned devices = 0;
    for (unsigned i = 0; i < due->count; i++) {
        unsigned first = 0;
        while (due->found[first].device != due->found[i].device)
            first++;
        devices += first == i;
    }
    uint64_t arena_bytes = survey->device_options.geometry->arena_bytes;
    if (rkv_memlock_check(devices * arena_bytes + RKV_RDMA_LINK_BYTES, error) != RKV_OK)
        rkv_fail_within(error, RKV_NO_RESOURCES,
                        "cannot register the arena (--memory %s, on %u RDMA device%s) and %s for "
                        "each busy connection",
                        rkv_size_text(arena_bytes).text, devices, devices == 1 ? "" : "s",
                        rkv_size_text(RKV_RDMA_LINK_BYTES).text);
}

static void report_device(struct rkv_survey *survey, const struct rkv_device_address *found)
{
    const char *device = ibv_get_device_name(found->device);
    const char *guard = survey->has_secret ? "" : " --insecure (or, safer, --secret-file FILE)";
    if (found->address.ss_family == AF_UNSPEC) {
        rkv_report(RKV_INFO,
                   "RDMA device %s has no IP address; to serve it, give its interface one, and "
                   "add: --bind ADDRESS%s",
                   device, guard);
        return;
    }
    const char *state = found->active ? "" : ", which is down";
    struct rkv_cm_name name = rkv_cm_name(address_of(found));
    if (find_address(survey, address_of(found)))
        rkv_report(RKV_INFO, "%s leads to RDMA device %s port %u (%s)%s", name.host, device,
                   found->port, found->interface, state);
    else
        rkv_report(RKV_INFO, "to serve RDMA on %s port %u (%s)%s, add: --bind %s%s", device,
                   found->port, found->interface, state, name.host, guard);
}

enum rkv_status rkv_survey_run(struct rkv_survey *survey, bool first, struct rkv_error *error)
{
    drop_dead_devices(survey);
    enum rkv_status status = survey->events ? RKV_OK : rkv_cm_open(&survey->events, error);
    if (status == RKV_UNSUPPORTED && first)
        rkv_report(RKV_INFO, "not serving RDMA: %s", error->text);
    if (status != RKV_OK)
        return status == RKV_UNSUPPORTED ? RKV_OK : status;

    struct rkv_discovery *all = NULL, due = {0};
    status = rkv_discover(survey->events, &all, error);
    if (status == RKV_OK)
        status = list_due(survey, all, first, &due, error);
    bool listed = status == RKV_OK;
    if (listed)
        note_what_went(survey, &due);
    for (unsigned i = 0; listed && i < due.count && !(first && status != RKV_OK); i++) {
        enum rkv_status served = serve(survey, &due.found[i], status == RKV_OK ? error : NULL);
        status = status == RKV_OK ? served : status;
    }
    if (listed && status == RKV_NO_RESOURCES)
        explain_memlock(survey, &due, error);
    for (unsigned i = 0; first && status == RKV_OK && i < all->count; i++)
        report_device(survey, &all->found[i]);
    rkv_discovery_free(all);
    return status;
}
