/* A server's statistics, as a client sees them. */
#ifndef RKV_TESTS_VERBS_STATS_H
#define RKV_TESTS_VERBS_STATS_H

#include <stdlib.h>
#include <unistd.h>

#include "common/base/text.h"
#include "tests/integration/verbs/rig.h"

static inline uint64_t rkv_test_stat(struct rkv_client *client, const char *name)
{
    const char *text = "";
    char start[64];
    size_t start_bytes = rkv_format(start, sizeof start, "\n%s ", name);
    if (rkv_server_stats(client, &text) != RKV_OK)
        fail_msg("stats: %s", rkv_last_error());
    const char *line = strstr(text, start);
    RKV_ASSERT(line);
    return strtoull(line + start_bytes, NULL, 10);
}

static inline void rkv_test_await_stat(struct rkv_client *client, const char *name, uint64_t value)
{
    uint64_t deadline_ns = rkv_test_deadline();
    while (rkv_test_stat(client, name) != value && rkv_now_ns() < deadline_ns)
        usleep(5000);
    assert_int_equal(rkv_test_stat(client, name), value);
}

static inline uint64_t rkv_test_reconnects(struct rkv_client *client)
{
    struct rkv_client_stats stats = RKV_CLIENT_STATS_INIT;
    assert_int_equal(rkv_get_client_stats(client, &stats), RKV_OK);
    return stats.reconnects;
}

#endif
