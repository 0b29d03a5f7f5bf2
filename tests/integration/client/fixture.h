/* A server and a client for each test, on the transport that the program's argument names. */
#ifndef RKV_TESTS_CLIENT_FIXTURE_H
#define RKV_TESTS_CLIENT_FIXTURE_H

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "rdmakv.h"
#include "tests/support/server.h"

#define PATIENCE_MS 120000
#define MIB ((size_t)1 << 20)

extern const char *rkv_transport_name;
extern struct rkv_test_server rkv_server;
extern struct rkv_client *rkv_client;

/* Reads [local|tcp|rdma [TEST-PATTERN]]. */
void rkv_fixture_init(int argc, char **argv);

/* Makes rkv_server an empty server with these flags, and rkv_client a new client of it. The server
 * of the previous test serves again if it has the same flags, since starting is slow in the lab. */
void rkv_fixture_serve(const char *flags);

/* A group's teardown. */
int rkv_fixture_end(void **state);

struct rkv_client *rkv_fixture_connect(uint32_t flags);
struct rkv_client_stats rkv_fixture_stats(struct rkv_client *client);
uint64_t rkv_fixture_server_count(const char *name);

/* Bytes that depend on the seed and on their position. */
void rkv_fixture_fill(void *memory, size_t bytes, uint64_t seed);
uint8_t *rkv_fixture_bytes(size_t bytes, uint64_t seed);

/* Reaps one batch, waiting on the descriptor alone. */
struct rkv_completion rkv_fixture_reap(struct rkv_client *client);

static inline bool on(const char *transport)
{
    return strcmp(rkv_transport_name, transport) == 0;
}

static inline struct rkv_bytes text(const char *string)
{
    return (struct rkv_bytes){string, strlen(string)};
}

#define OP(op_kind, op_key, ...)                                                                   \
    ((struct rkv_op){                                                                              \
        .kind = RKV_OP_##op_kind, .key = (op_key), .size = sizeof(struct rkv_op), __VA_ARGS__})

/* Runs one operation on rkv_client. */
static inline struct rkv_result run(struct rkv_op op)
{
    enum rkv_status status = rkv_run(rkv_client, &op, 1);
    assert_int_equal(status, op.result.status > RKV_UNCHANGED ? op.result.status : RKV_OK);
    return op.result;
}

#define EXPECT(expected, call)                                                                     \
    do {                                                                                           \
        enum rkv_status got_ = (call);                                                             \
        if (got_ != (expected))                                                                    \
            fail_msg("%s: \"%s\" in place of \"%s\"; last error: %s", #call,                       \
                     rkv_status_text(got_), rkv_status_text(expected), rkv_last_error());          \
    } while (0)

#define EXPECT_ERROR(expected, words, call)                                                        \
    do {                                                                                           \
        EXPECT(expected, call);                                                                    \
        if (!strstr(rkv_last_error(), words))                                                      \
            fail_msg("\"%s\" does not say \"%s\"", rkv_last_error(), words);                       \
    } while (0)

static inline bool same(struct rkv_bytes a, struct rkv_bytes b)
{
    return a.size == b.size && (a.size == 0 || memcmp(a.data, b.data, a.size) == 0);
}

#define EXPECT_VALUE(key, expected)                                                                \
    do {                                                                                           \
        struct rkv_bytes value_ = {0};                                                             \
        EXPECT(RKV_OK, rkv_get(rkv_client, key, &value_));                                         \
        assert_true(same(value_, expected));                                                       \
    } while (0)

#define EXPECT_MISS(key) EXPECT(RKV_NOT_FOUND, rkv_get(rkv_client, key, &(struct rkv_bytes){0}))

/* Gives the tests their names, and cmocka's unused parameter. */
#define TEST(name) static void name(__attribute__((unused)) void **state)

#endif
