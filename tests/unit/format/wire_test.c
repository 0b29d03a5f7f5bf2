/* The bytes that peers send and expect. To change one is to raise the protocol's version. */
#include "common/cluster/map.h"
#include "common/link/rdma_terms.h"
#include "server/replication/stream.h"
#include "tests/unit/format/hex.h"

/* Zeros follow `hex`, up to `bytes`. */
static void expect_bytes(const void *object, size_t object_bytes, size_t bytes, const char *hex)
{
    uint8_t expected[256] = {0};
    assert_int_equal(object_bytes, bytes);
    rkv_unhex(hex, expected, bytes);
    assert_memory_equal(object, expected, bytes);
}

#define EXPECT_BYTES(object, bytes, hex) expect_bytes(&(object), sizeof(object), bytes, hex)

static void a_frame_header_keeps_its_bytes(void **state)
{
    (void)state;
    struct rkv_frame_header header = {
        .bytes = 1,
        .type = RKV_FRAME_GET,
        .status = RKV_WRONG_SHARD,
        .flags = RKV_FRAME_MORE,
        .id = 2,
        .key_bytes = 4,
        .slot = 5,
        .epoch = 6,
        .lease_ms = 7,
        .size = 8,
        .version = 9,
        .number = -2,
    };
    EXPECT_BYTES(header, 48,
                 "01000000 03 15 0080 02000000 0400 0500 06000000 07000000 "
                 "0800000000000000 0900000000000000 feffffffffffffff");
}

/* These two may grow, so only their beginnings are compared. */
static void the_greeting_keeps_its_bytes(void **state)
{
    (void)state;
    struct rkv_hello hello = {.magic = RKV_PROTOCOL_MAGIC,
                              .version_min = 2,
                              .version_max = 3,
                              .features = RKV_FEATURE_RINGS,
                              .challenge = {{4, 5}}};
    expect_bytes(&hello, 48, 48, "524b5631 0200 0300 0100000000000000 0405");
    struct rkv_welcome welcome = {
        .magic = RKV_PROTOCOL_MAGIC,
        .version = 1,
        .welcome_bytes = 2,
        .features = 3,
        .boot_id = 4,
        .clock_ms = 5,
        .value_bytes_max = 6,
        .geometry = {.arena_bytes = 7,
                     .hash_seed = 8,
                     .seal_seed = 9,
                     .directory = 10,
                     .slice_count = 11,
                     .slice_shift = 12,
                     .depth_min = 13,
                     .depth_max = 14},
        .socket_path_bytes = 15,
        .depth = 16,
        .wants_use = 17,
        .serves_rdma = 18,
        .leased = 19,
        .epoch = 20,
        .map_bytes = 21,
        .shard = RKV_NO_SHARD,
    };
    expect_bytes(&welcome, 96, 96,
                 "524b5631 0100 0200 0300000000000000 0400000000000000 0500000000000000 "
                 "0600000000000000 0700000000000000 0800000000000000 0900000000000000 "
                 "0a00000000000000 0b000000 0c 0d 0e 00 0f00 10 11 12 13 0000 14000000 1500 ffff");
}

static void tokens_scans_and_uses_keep_their_bytes(void **state)
{
    (void)state;
    struct rkv_token token = {.address = 1, .bytes = 2, .rkey = 3};
    EXPECT_BYTES(token, 24, "0100000000000000 0200000000000000 03000000 00000000");
    struct rkv_scan_request request = {.from_bytes = 1, .before_bytes = 2, .cursor_bytes = 3};
    EXPECT_BYTES(request, 8, "0100 0200 0300 0000");
    struct rkv_scan_item item = {
        .version = 1, .ttl_ms = 2, .value_bytes = 3, .key_bytes = 4, .has_value = 5};
    EXPECT_BYTES(item, 24, "0100000000000000 0200000000000000 03000000 0400 05 00");
    struct rkv_watch_item event = {
        .version = 1, .ttl_ms = 2, .value_bytes = 3, .key_bytes = 4, .kind = RKV_EVENT_FLUSHED};
    EXPECT_BYTES(event, 24, "0100000000000000 0200000000000000 03000000 0400 05 00");
    struct rkv_use use = {.reads = 1, .hits = 2, .retries = 3};
    EXPECT_BYTES(use, 24, "0100000000000000 0200000000000000 0300000000000000");
}

static void what_rdma_peers_exchange_keeps_its_bytes(void **state)
{
    (void)state;
    struct rkv_rdma_header header = {.credits = 0x0e, .given_up = 3, .flags = RKV_RDMA_STARVED};
    EXPECT_BYTES(header, 8, "0e000000 0300 0100");
    assert_int_equal(RKV_RDMA_NARROW_WINDOW, 2);
    struct rkv_rdma_acceptance accepted = {.terms.number = 0x0102,
                                           .tokens_address = 3,
                                           .tokens_rkey = 4,
                                           .shares_receives = 1,
                                           .other_count = 1,
                                           .others = {{192, 0, 2, 1}}};
    EXPECT_BYTES(accepted, 184,
                 "00000000 0000 0000 00000000 02010000 0000000000000000 "
                 "0000000000000000000000000000000000000000000000000000000000000000 "
                 "0300000000000000 04000000 01 01 0000 c0000201");
    assert_int_equal(RKV_RDMA_SPARE_RECEIVES, 2);
    struct rkv_rdma_terms terms = {.magic = RKV_RDMA_MAGIC,
                                   .version = 1,
                                   .receives = 16,
                                   .message_bytes = 16384,
                                   .serial = 2,
                                   .proof.bytes = {0xaa, [31] = 0xbb}};
    EXPECT_BYTES(terms, 56,
                 "524b5652 0100 1000 00400000 00000000 0200000000000000 "
                 "aa000000000000000000000000000000000000000000000000000000000000bb");
    struct rkv_rdma_refusal refusal = rkv_rdma_refuse(RKV_BUSY, "full");
    EXPECT_BYTES(refusal, 148, "524b5652 0100 01 0d 66756c6c");
    refusal = rkv_rdma_redirect(0x1d35);
    EXPECT_BYTES(refusal, 148, "524b5652 0100 03 09 351d");
    refusal = rkv_rdma_challenge(
        &(struct rkv_rdma_challenge){.serial = 3, .challenge.bytes = {0xcc, [31] = 0xdd}});
    EXPECT_BYTES(refusal, 148,
                 "524b5652 0100 02 0f 0300000000000000 "
                 "cc000000000000000000000000000000000000000000000000000000000000dd");
}

static void what_servers_exchange_keeps_its_bytes(void **state)
{
    (void)state;
    struct rkv_follow follow = {
        .cluster = 1, .term = 2, .boot = 3, .version = 4, .attempt = 5, .group = 6};
    EXPECT_BYTES(follow, 48,
                 "0100000000000000 0200000000000000 0300000000000000 0400000000000000 "
                 "0500000000000000 06000000 00000000");
    struct rkv_batch batch = {.sum = 1,
                              .position = 2,
                              .version = 3,
                              .reap_until_ms = 4,
                              .done = 5,
                              .total = 6,
                              .flags = 7};
    EXPECT_BYTES(batch, 56,
                 "0100000000000000 0200000000000000 0300000000000000 0400000000000000 "
                 "0500000000000000 0600000000000000 0700000000000000");
}

static void flags_keep_their_numbers(void **state)
{
    (void)state;
    assert_int_equal(RKV_IF_ABSENT, 1);
    assert_int_equal(RKV_IF_PRESENT, 2);
    assert_int_equal(RKV_IF_VERSION, 4);
    assert_int_equal(RKV_IF_CHANGED, 8);
    assert_int_equal(RKV_KEEP_TTL, 16);
    assert_int_equal(RKV_SCAN_ANY_ORDER, 1);
    assert_int_equal(RKV_SCAN_KEYS_ONLY, 2);
    assert_int_equal(RKV_FRAME_ABORT, 0x4000);
    assert_int_equal(RKV_FRAME_MORE, 0x8000);
    assert_int_equal(RKV_BATCH_LOOSE, 1);
    assert_int_equal(RKV_BATCH_COMPLETE, 2);
}

/* docs/internals/protocol.md lists them. */
static void the_limits_that_clients_enforce_keep_their_numbers(void **state)
{
    (void)state;
    assert_int_equal(RKV_KEY_BYTES_MAX, 4096);
    assert_int_equal(RKV_FRAME_BYTES_MIN, 12800);
    assert_int_equal(RKV_UNAUTHENTICATED_FRAME_BYTES_MAX, 4096);
    assert_int_equal(RKV_VALUE_BYTES_MAX, 536870912);
    assert_int_equal(RKV_SHARDS_MAX, 64);
    assert_int_equal(RKV_COPIES_MAX, 5);
    assert_int_equal(RKV_MAP_TEXT_BYTES, 49152);
    assert_int_equal(RKV_GREETING_BYTES_MAX, 114688);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_frame_header_keeps_its_bytes),
        cmocka_unit_test(the_greeting_keeps_its_bytes),
        cmocka_unit_test(tokens_scans_and_uses_keep_their_bytes),
        cmocka_unit_test(what_rdma_peers_exchange_keeps_its_bytes),
        cmocka_unit_test(what_servers_exchange_keeps_its_bytes),
        cmocka_unit_test(flags_keep_their_numbers),
        cmocka_unit_test(the_limits_that_clients_enforce_keep_their_numbers),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
