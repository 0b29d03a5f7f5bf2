#include "client/tools/kvctl/doctor/doctor.h"

#include <stdlib.h>

#include "client/connect/url.h"
#include "common/base/clock.h"
#include "common/base/text.h"
#include "common/base/util.h"

#define DEFAULT_TIMEOUT_MS 10000

struct one_url {
    char text[512];
};

/* Takes the next server of "SCHEME://A,B,C" as an address of its own. False after the last. */
static bool next_url(const char *list, const char **rest, struct one_url *url)
{
    if (!*rest)
        return false;
    const char *mark = strstr(list, "://");
    int scheme_bytes = mark && *rest != list ? (int)(mark + 3 - list) : 0;
    size_t bytes = mark && mark[3] != '/' ? strcspn(*rest, ",") : strlen(*rest);
    rkv_format(url->text, sizeof url->text, "%.*s%.*s", scheme_bytes, list, (int)bytes, *rest);
    *rest = (*rest)[bytes] ? *rest + bytes + 1 : NULL;
    return true;
}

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
    const char *list = ctl->operand_count ? ctl->operands[0].text
                       : ctl->url_given   ? ctl->url
                                          : NULL;
    struct one_url url;
    struct rkv_url parsed;
    for (const char *rest = list; next_url(list, &rest, &url);)
        if (rkv_url_parse(url.text, &parsed, &ctl->error) != RKV_OK)
            return RKV_INVALID;

    uint32_t timeout_ms = ctl->connection.timeout_ms;
    struct rkv_doctor doctor = {
        .ctl = ctl, .timeout_ns = (timeout_ms ? timeout_ms : DEFAULT_TIMEOUT_MS) * RKV_NS_PER_MS};
    rkv_doctor_check_stack(&doctor);
    bool ready = rkv_doctor_check_ports(&doctor);
    ready &= rkv_doctor_check_memlock(&doctor);
    rkv_doctor_check_io_uring(&doctor);

    bool remote = false;
    for (const char *rest = list; next_url(list, &rest, &url);)
        remote |= rkv_doctor_check_server(&doctor, url.text, ready);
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
