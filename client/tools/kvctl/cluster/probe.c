#include "client/tools/kvctl/cluster/probe.h"

#include <pthread.h>

#include "client/connect/tls_options.h"
#include "client/tools/kvctl/cluster/report.h"
#include "common/base/text.h"
#include "common/base/util.h"
#include "common/cluster/map.h"

#define CALL_TIMEOUT_MS 400
#define AT_ONCE_MAX 64

/* Copies the text of one line of the stats; false if there is none. */
static bool find_stat(const char *stats, const char *name, char *out, size_t capacity)
{
    char start[32];
    size_t length = rkv_format(start, sizeof start, "\n%s ", name);
    const char *line = strstr(stats, start);
    if (line)
        rkv_format(out, capacity, "%.*s", (int)strcspn(line + length, "\n"), line + length);
    return line;
}

struct rkv_probe rkv_probe_member(struct rkv_client *client)
{
    struct rkv_probe probe = {0};
    const char *stats;
    probe.is_member = rkv_server_stats(client, &stats) == RKV_OK &&
                      find_stat(stats, "cluster_state", probe.state, sizeof probe.state) &&
                      find_stat(stats, "cluster_trouble", probe.trouble, sizeof probe.trouble);
    if (strcmp(probe.trouble, "none") == 0)
        probe.trouble[0] = '\0';
    return probe;
}

struct probe_call {
    json_t *member; /* in the report */
    char url[RKV_SHARD_NAME_BYTES + sizeof "tcp:///alone"];
    struct rkv_options options;
    pthread_t thread;
    struct rkv_probe probe;
};

static void *make_call(void *argument)
{
    struct probe_call *call = argument;
    struct rkv_client *client;
    if (rkv_connect(call->url, &call->options, &client) == RKV_OK) {
        call->probe = rkv_probe_member(client);
        rkv_close(client);
    }
    return NULL;
}

static void finish_calls(struct probe_call *calls, unsigned count)
{
    for (struct probe_call *call = calls; call < calls + count; call++) {
        RKV_ASSERT(pthread_join(call->thread, NULL) == 0);
        if (!call->probe.is_member)
            continue;
        char trouble[RKV_ERROR_BYTES];
        rkv_escape(trouble, sizeof trouble, rkv_text_bytes(call->probe.trouble));
        /* Without the memory, it stays as etcd had it. */
        if (json_object_set_new(call->member, "trouble", json_string(trouble)) == 0)
            (void)json_object_set_new(call->member, "state", json_string("unregistered"));
    }
}

void rkv_probe_absent(json_t *report, const char *url, const struct rkv_options *options)
{
    struct probe_call calls[AT_ONCE_MAX];
    unsigned count = 0;
    size_t i, j;
    json_t *shard, *member;
    json_array_foreach(json_object_get(report, "shards"), i, shard)
    {
        json_array_foreach(json_object_get(shard, "members"), j, member)
        {
            if (rkv_report_flag(member, "alive"))
                continue;
            struct probe_call *call = &calls[count];
            *call = (struct probe_call){.member = member, .options = *options};
            call->options.timeout_ms = CALL_TIMEOUT_MS;
            rkv_format(call->url, sizeof call->url, "%s://%s/alone",
                       rkv_url_asks_for_tls(url) ? "tls" : "tcp",
                       rkv_report_text(member, "address"));
            count += pthread_create(&call->thread, NULL, make_call, call) == 0;
            if (count == AT_ONCE_MAX) {
                finish_calls(calls, count);
                count = 0;
            }
        }
    }
    finish_calls(calls, count);
}
