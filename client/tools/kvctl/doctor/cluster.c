/* For servers that are members of an etcd cluster: whether each does its part, and how the cluster
 * is as a whole. */
#include "client/tools/kvctl/cluster/probe.h"
#include "client/tools/kvctl/cluster/report.h"
#include "client/tools/kvctl/doctor/doctor.h"
#include "common/base/clock.h"
#include "common/base/text.h"

static void check_whole(struct rkv_doctor *doctor, struct rkv_client *client, const char *address,
                        const struct rkv_options *options)
{
    const char *text;
    if (rkv_ctl_check(doctor->ctl, rkv_cluster(client, "status", &text)) != RKV_OK) {
        rkv_doctor_say(doctor, RKV_FAILED, "cluster", "%s", doctor->ctl->error.text);
        return;
    }
    json_t *report = json_loads(text, 0, NULL);
    rkv_probe_absent(report, address, options);
    struct rkv_holdup fault = rkv_report_fault(report);
    if (!report)
        rkv_doctor_say(doctor, RKV_FAILED, "cluster", "the server's answer is no status");
    else if (*fault.text)
        rkv_doctor_say(doctor, RKV_FAILED, "cluster", "%s", fault.text);
    else if (!rkv_report_flag(report, "healthy"))
        rkv_doctor_say(doctor, RKV_WARNED, "cluster", "%s", rkv_report_holdup(report).text);
    else
        rkv_doctor_say(doctor, RKV_PASSED, "cluster", "every server is running and in sync");
    json_decref(report);
}

void rkv_doctor_check_member(struct rkv_doctor *doctor, const struct rkv_url *url)
{
    char name[sizeof url->text], address[sizeof name + sizeof "tcp:///alone"];
    bool bracketed = strchr(url->place, ':');
    if (url->scheme == RKV_SCHEME_LOCAL) {
        rkv_format(name, sizeof name, "%s", url->place);
        rkv_format(address, sizeof address, "local://%s", name);
    } else {
        rkv_format(name, sizeof name, bracketed ? "[%s]:%u" : "%s:%u", url->place, url->port);
        rkv_format(address, sizeof address, "%s://%s/alone",
                   url->scheme == RKV_SCHEME_TLS ? "tls" : "tcp", name);
    }
    struct rkv_options options = doctor->ctl->connection;
    options.timeout_ms = (uint32_t)(doctor->timeout_ns / RKV_NS_PER_MS);
    struct rkv_client *client;
    if (rkv_ctl_check(doctor->ctl, rkv_connect(address, &options, &client)) != RKV_OK) {
        rkv_doctor_say(doctor, RKV_SKIPPED, "member", "%s", doctor->ctl->error.text);
        return;
    }
    struct rkv_probe probe = rkv_probe_member(client);
    if (probe.is_member && *probe.trouble)
        rkv_doctor_say(doctor, RKV_FAILED, "member", "%s: %s", name, probe.trouble);
    else if (probe.is_member)
        rkv_doctor_say(doctor, RKV_PASSED, "member", "%s is ready (%s)", name, probe.state);
    if (probe.is_member && !doctor->has_checked_cluster) {
        doctor->has_checked_cluster = true;
        check_whole(doctor, client, address, &options);
    }
    rkv_close(client);
}
