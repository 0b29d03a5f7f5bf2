#include "client/tools/kvctl/doctor/doctor.h"

#include <stdlib.h>

#include "common/base/clock.h"

#define DEFAULT_TIMEOUT_MS 10000

/* Once for each port, by its first address. */
static void read_from_each_port(struct rkv_doctor *doctor)
{
    const struct rkv_discovery *discovery = doctor->discovery;
    for (unsigned i = 0; i < discovery->count; i++) {
        const struct rkv_device_address *found = &discovery->found[i], *first = discovery->found;
        while (first->device != found->device || first->port != found->port)
            first++;
        if (first == found && found->active)
            rkv_doctor_check_self(doctor, found);
    }
}

enum rkv_status rkv_ctl_doctor(struct rkv_ctl *ctl)
{
    const char *given = ctl->url_given ? ctl->url : NULL;
    if (ctl->operand_count)
        given = ctl->operands[0].text;
    struct rkv_url_list servers = {0};
    enum rkv_status status = given ? rkv_url_list_parse(given, &servers, &ctl->error) : RKV_OK;
    if (status != RKV_OK) {
        free(servers.urls);
        return status;
    }

    uint32_t timeout_ms = ctl->connection.timeout_ms;
    struct rkv_doctor doctor = {
        .ctl = ctl, .timeout_ns = (timeout_ms ? timeout_ms : DEFAULT_TIMEOUT_MS) * RKV_NS_PER_MS};
    rkv_doctor_check_stack(&doctor);
    bool ready = rkv_doctor_check_ports(&doctor);
    ready &= rkv_doctor_check_memlock(&doctor);
    rkv_doctor_check_io_uring(&doctor);

    bool remote = false;
    for (unsigned i = 0; i < servers.count; i++)
        remote |= rkv_doctor_check_server(&doctor, &servers.urls[i], ready);
    free(servers.urls);
    if (!ready)
        rkv_doctor_say(&doctor, RKV_SKIPPED, "read", "RDMA cannot work until the above is mended");
    else if (!remote)
        read_from_each_port(&doctor);

    rkv_discovery_free(doctor.discovery);
    if (doctor.events)
        rdma_destroy_event_channel(doctor.events);
    if (doctor.failures)
        return rkv_fail(&ctl->error, RKV_UNAVAILABLE, "%u check%s failed", doctor.failures,
                        doctor.failures == 1 ? "" : "s");
    return RKV_OK;
}
