#include "tests/integration/client/fixture.h"

#include <poll.h>

const char *rkv_transport_name;
struct rkv_test_server rkv_server;
struct rkv_client *rkv_client;

static char server_flags[256];

void rkv_fixture_init(int argc, char **argv)
{
    rkv_transport_name = argc > 1 ? argv[1] : "local";
    if (argc > 2)
        cmocka_set_test_filter(argv[2]);
}

struct rkv_client *rkv_fixture_connect(uint32_t flags)
{
    struct rkv_options options = {
        .size = sizeof options, .flags = flags, .timeout_ms = PATIENCE_MS};
    struct rkv_client *client = NULL;
    EXPECT(RKV_OK, rkv_connect(rkv_server.url, &options, &client));
    return client;
}

void rkv_fixture_serve(const char *flags)
{
    rkv_close(rkv_client);
    rkv_client = NULL;
    bool again = rkv_server.pid && strcmp(flags, server_flags) == 0;
    if (again) {
        rkv_test_server_resume(&rkv_server);
    } else {
        rkv_test_server_stop(&rkv_server);
        rkv_test_server_start(&rkv_server, rkv_transport_name, flags);
        snprintf(server_flags, sizeof server_flags, "%s", flags);
    }
    rkv_client = rkv_fixture_connect(0);
    if (again)
        EXPECT(RKV_OK, rkv_delete_all(rkv_client));
    /* Until the flushed keys are swept, local reads are requests, and tests count those. */
    for (unsigned waited_ms = 0; again && rkv_fixture_server_count("sweeping"); waited_ms++) {
        assert_true(waited_ms < PATIENCE_MS);
        poll(NULL, 0, 1);
    }
}

int rkv_fixture_end(void **state)
{
    (void)state;
    rkv_close(rkv_client);
    rkv_client = NULL;
    rkv_test_server_stop(&rkv_server);
    return 0;
}

struct rkv_client_stats rkv_fixture_stats(struct rkv_client *client)
{
    struct rkv_client_stats stats = RKV_CLIENT_STATS_INIT;
    EXPECT(RKV_OK, rkv_get_client_stats(client, &stats));
    return stats;
}

uint64_t rkv_fixture_server_count(const char *name)
{
    const char *line = "";
    EXPECT(RKV_OK, rkv_server_stats(rkv_client, &line));
    for (size_t bytes = strlen(name); *line; line += *line == '\n') {
        if (strncmp(line, name, bytes) == 0 && line[bytes] == ' ')
            return strtoull(line + bytes, NULL, 10);
        line += strcspn(line, "\n");
    }
    fail_msg("the server's stats lack %s", name);
    return 0;
}

void rkv_fixture_fill(void *memory, size_t bytes, uint64_t seed)
{
    uint64_t word = (seed + 1) * 0xd1342543de82ef95;
    size_t at = 0;
    for (; at + 8 <= bytes; at += 8, word += 0x9e3779b97f4a7c15)
        memcpy((uint8_t *)memory + at, &word, 8);
    memcpy((uint8_t *)memory + at, &word, bytes - at);
}

uint8_t *rkv_fixture_bytes(size_t bytes, uint64_t seed)
{
    uint8_t *memory = malloc(bytes + 1);
    if (!memory)
        abort();
    rkv_fixture_fill(memory, bytes, seed);
    return memory;
}

struct rkv_completion rkv_fixture_reap(struct rkv_client *client)
{
    struct rkv_completion completion = {0};
    for (size_t count = 0; count == 0;) {
        struct pollfd watched = {.fd = rkv_descriptor(client), .events = POLLIN};
        assert_int_equal(poll(&watched, 1, PATIENCE_MS / 2), 1);
        EXPECT(RKV_OK, rkv_reap(client, 0, &completion, 1, &count));
    }
    return completion;
}
