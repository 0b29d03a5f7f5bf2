/* Long values, and the limits on length. */
#include <sys/mman.h>

#include "common/format/layout.h"
#include "tests/integration/client/fixture.h"

#define SERVER "--memory 32M --slice-size 4M --when-full refuse"
#define CHUNK ((size_t)RKV_CHUNK_BYTES)

static int serve(void **state)
{
    (void)state;
    rkv_fixture_serve(SERVER);
    return 0;
}

/* Memory that kills whoever touches it. */
static void *forbidden(size_t bytes)
{
    void *memory = mmap(NULL, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    assert_ptr_not_equal(memory, MAP_FAILED);
    return memory;
}

TEST(values_at_each_boundary_are_stored_whole)
{
    /* The first four end a frame, on RDMA and on sockets, with this key of one byte. */
    const size_t edges[] = {
        16376 - 49, 2 * 16376 - 97,       131072 - 49, 2 * 131072 - 97, 1,
        512,        RKV_INLINE_BYTES_MAX, CHUNK,       2 * CHUNK,       8 * CHUNK};
    uint8_t *bytes = rkv_fixture_bytes(9 * CHUNK, 1);
    for (size_t i = 0; i < sizeof edges / sizeof *edges; i++) {
        for (size_t size = edges[i] - 1; size <= edges[i] + 1; size++) {
            struct rkv_bytes value = {bytes + size % 1000, size};
            EXPECT(RKV_OK, rkv_put(rkv_client, text("k"), value));
            EXPECT_VALUE(text("k"), value);
            assert_int_equal(run(OP(EXISTS, text("k"))).value_size, size);
        }
    }
    free(bytes);
}

TEST(lengths_over_the_limit_are_refused_without_touching_the_bytes)
{
    void *memory = forbidden(64 * MIB);
    EXPECT(RKV_OK, rkv_put(rkv_client, text("k"), text("kept")));
    uint64_t requests = rkv_fixture_stats(rkv_client).requests;
    struct {
        size_t size;
        const char *words;
    } cases[] = {{RKV_VALUE_BYTES_MAX + 1, "536870913 bytes"},
                 {(size_t)1 << 31, "2147483648 bytes"},
                 {((size_t)1 << 32) + 1, "4294967297 bytes"},
                 {SIZE_MAX, "512 MiB"},
                 {33 * MIB, "--memory"}};
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++)
        EXPECT_ERROR(RKV_TOO_LARGE, cases[i].words,
                     rkv_put(rkv_client, text("k"), (struct rkv_bytes){memory, cases[i].size}));
    struct rkv_bytes pieces[] = {{memory, SIZE_MAX}, {memory, 2}};
    struct rkv_op put = OP(PUT, text("k"), .pieces = pieces, .piece_count = 2);
    EXPECT_ERROR(RKV_TOO_LARGE, "2^64", run(put).status);
    pieces[0].size = RKV_VALUE_BYTES_MAX - 1;
    EXPECT_ERROR(RKV_TOO_LARGE, "536870913 bytes", run(put).status);
    assert_int_equal(rkv_fixture_stats(rkv_client).requests, requests);
    EXPECT_VALUE(text("k"), text("kept"));
    munmap(memory, 64 * MIB);
}

TEST(put_if_absent_does_not_send_a_long_value_whose_key_exists)
{
    void *memory = forbidden(MIB);
    uint64_t version = run(OP(PUT, text("k"), .value = text("v"))).version;
    struct rkv_op put = OP(PUT, text("k"), .flags = RKV_IF_ABSENT, .value = {memory, MIB});
    struct rkv_result result = run(put);
    EXPECT(RKV_CONDITION_FAILED, result.status);
    assert_int_equal(result.version, version);
    munmap(memory, MIB);

    /* Yet it keeps its place among the batch's writes. */
    uint8_t *bytes = rkv_fixture_bytes(MIB, 2);
    struct rkv_bytes value = {bytes, MIB / 4};
    struct rkv_op ops[] = {OP(DELETE, text("k")),
                           OP(PUT, text("k"), .flags = RKV_IF_ABSENT, .value = value),
                           OP(PUT, text("new"), .flags = RKV_IF_ABSENT, .value = value),
                           OP(PUT, text("new"), .flags = RKV_IF_ABSENT, .value = {bytes, MIB}),
                           OP(DELETE, text("new"))};
    EXPECT(RKV_OK, rkv_run(rkv_client, ops, 5));
    for (size_t i = 0; i < 5; i++)
        EXPECT(i == 3 ? RKV_CONDITION_FAILED : RKV_OK, ops[i].result.status);
    EXPECT_VALUE(text("k"), value);
    EXPECT_MISS(text("new"));
    free(bytes);
}

TEST(a_range_of_a_long_value_reads_only_its_chunks)
{
    size_t size = 8 * CHUNK + 28;
    uint8_t *bytes = rkv_fixture_bytes(size, 3);
    EXPECT(RKV_OK, rkv_put(rkv_client, text("k"), (struct rkv_bytes){bytes, size}));
    EXPECT(RKV_OK, run(OP(EXISTS, text("k"))).status);
    const size_t cases[][3] = {/* offset, length, chunks */
                               {0, 1, 1},         {CHUNK - 1, 2, 2}, {CHUNK, CHUNK, 1},
                               {5, 2 * CHUNK, 3}, {size - 1, 1, 1},  {size, 0, 0},
                               {7, 0, 0}};
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        uint64_t reads = rkv_fixture_stats(rkv_client).rdma_reads;
        struct rkv_result part = run(
            OP(GET, text("k"), .flags = RKV_RANGE, .offset = cases[i][0], .length = cases[i][1]));
        assert_int_equal(part.value_size, size);
        assert_true(same(part.value, (struct rkv_bytes){bytes + cases[i][0], cases[i][1]}));
        assert_int_equal(rkv_fixture_stats(rkv_client).rdma_reads - reads,
                         on("rdma") ? 1 + cases[i][2] : 0);
    }
    free(bytes);
}

TEST(registered_buffers_are_filled_by_the_adapter)
{
    size_t size = 6 * CHUNK + 28;
    uint8_t *bytes = rkv_fixture_bytes(size, 4);
    uint8_t *pool = rkv_fixture_bytes(size + 1, 5);
    uint8_t guard = pool[size];
    EXPECT(RKV_OK, rkv_put(rkv_client, text("k"), (struct rkv_bytes){bytes, size}));
    EXPECT(RKV_OK, rkv_register(rkv_client, pool, size));
    EXPECT_ERROR(RKV_INVALID, "already", rkv_register(rkv_client, pool + 1, 1));

    /* The second chunk straddles the buffers. */
    struct rkv_buffer buffers[] = {{pool, CHUNK + 9}, {pool + CHUNK + 9, size - CHUNK - 9}};
    struct rkv_op get = OP(GET, text("k"), .buffers = buffers, .buffer_count = 2);
    uint64_t direct = on("rdma") ? size : 0;
    assert_int_equal(run(get).value.size, size);
    assert_true(memcmp(pool, bytes, size) == 0 && pool[size] == guard);
    assert_int_equal(rkv_fixture_stats(rkv_client).direct_bytes, direct);

    EXPECT(RKV_OK, rkv_unregister(rkv_client, pool));
    EXPECT(RKV_INVALID, rkv_unregister(rkv_client, pool));
    memset(pool, 0, size);
    assert_int_equal(run(get).value.size, size);
    assert_true(memcmp(pool, bytes, size) == 0);
    assert_int_equal(rkv_fixture_stats(rkv_client).direct_bytes, direct);

    buffers[1].size--;
    struct rkv_result small = run(get);
    EXPECT(RKV_BUFFER_TOO_SMALL, small.status);
    assert_int_equal(small.value_size, size);
    EXPECT(RKV_OK, rkv_ping(rkv_client));
    free(pool);
    free(bytes);
}

TEST(registered_pieces_are_sent_by_the_adapter)
{
    enum {
        LAYERS = 8,
        LAYER = 100000,
        HEADER = 28
    };
    uint8_t *value = rkv_fixture_bytes(HEADER + LAYERS * LAYER, 8);
    uint8_t *pool = rkv_fixture_bytes(LAYERS * LAYER, 9);
    struct rkv_bytes pieces[1 + LAYERS] = {{value, HEADER}};
    for (size_t i = 0; i < LAYERS; i++)
        pieces[1 + i] = (struct rkv_bytes){
            memcpy(pool + (LAYERS - 1 - i) * LAYER, value + HEADER + i * LAYER, LAYER), LAYER};
    EXPECT(RKV_OK, rkv_register(rkv_client, pool, LAYERS * LAYER));
    struct rkv_op put = OP(PUT, text("k"), .pieces = pieces, .piece_count = 1 + LAYERS);
    EXPECT(RKV_OK, run(put).status);
    EXPECT_VALUE(text("k"), ((struct rkv_bytes){value, HEADER + LAYERS * LAYER}));
    assert_int_equal(rkv_fixture_stats(rkv_client).direct_sent_bytes,
                     on("rdma") ? LAYERS * LAYER : 0);
    EXPECT(RKV_OK, rkv_unregister(rkv_client, pool));
    free(pool);
    free(value);
}

TEST(a_put_that_is_refused_midway_leaves_the_connection_usable)
{
    rkv_fixture_serve("--memory 8M --when-full refuse");
    uint8_t *bytes = rkv_fixture_bytes(2 * MIB, 6);
    struct rkv_bytes value = {bytes, 2 * MIB};
    struct rkv_op ops[7];
    for (size_t i = 0; i < 6; i++)
        ops[i] = OP(PUT, ((struct rkv_bytes){&"012345"[i], 1}), .value = value);
    ops[6] = OP(DELETE, text("absent"));
    EXPECT(RKV_FULL, rkv_run(rkv_client, ops, 7));
    EXPECT(RKV_FULL, ops[5].result.status);
    EXPECT(RKV_NOT_FOUND, ops[6].result.status);
    EXPECT_VALUE(text("0"), value);
    assert_int_equal(rkv_fixture_stats(rkv_client).reconnects, 0);
    free(bytes);
}

/* The emulated device moves only 40 MB/s, so it gets a value that merely spans slices. */
TEST(the_longest_value_is_stored_whole)
{
    size_t size = on("rdma") ? 5 * MIB + 28 : RKV_VALUE_BYTES_MAX;
    rkv_fixture_serve(on("rdma") ? SERVER : "--memory 1200M --slice-size 256M");
    /* Pieces of one buffer, each shifted, keep the test's memory small. */
    struct rkv_bytes pieces[RKV_VALUE_BYTES_MAX / MIB];
    size_t count = (size + MIB - 1) / MIB;
    uint8_t *bytes = rkv_fixture_bytes(MIB + count, 7);
    for (size_t i = 0; i < count; i++)
        pieces[i] = (struct rkv_bytes){bytes + i, i + 1 < count ? MIB : size - i * MIB};
    EXPECT(RKV_OK, run(OP(PUT, text("k"), .pieces = pieces, .piece_count = count)).status);
    struct rkv_bytes value = run(OP(GET, text("k"))).value;
    assert_int_equal(value.size, size);
    for (size_t i = 0; i < count; i++)
        assert_true(same((struct rkv_bytes){(const uint8_t *)value.data + i * MIB, pieces[i].size},
                         pieces[i]));
    free(bytes);
}

int main(int argc, char **argv)
{
    rkv_fixture_init(argc, argv);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup(values_at_each_boundary_are_stored_whole, serve),
        cmocka_unit_test_setup(lengths_over_the_limit_are_refused_without_touching_the_bytes,
                               serve),
        cmocka_unit_test_setup(put_if_absent_does_not_send_a_long_value_whose_key_exists, serve),
        cmocka_unit_test_setup(a_range_of_a_long_value_reads_only_its_chunks, serve),
        cmocka_unit_test_setup(registered_buffers_are_filled_by_the_adapter, serve),
        cmocka_unit_test_setup(registered_pieces_are_sent_by_the_adapter, serve),
        cmocka_unit_test_setup(a_put_that_is_refused_midway_leaves_the_connection_usable, serve),
        cmocka_unit_test_setup(the_longest_value_is_stored_whole, serve),
    };
    return cmocka_run_group_tests(tests, NULL, rkv_fixture_end);
}
