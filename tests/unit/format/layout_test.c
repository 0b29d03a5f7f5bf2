/* The arena as released clients read it. Client and server share layout.h, so only literals can
 * notice a change to it. If a test here fails, mend the code: the bytes and numbers are final. */
#include "client/reader/chunks.h"
#include "client/reader/lookup.h"
#include "tests/unit/format/hex.h"

static const struct rkv_geometry geometry = {
    .arena_bytes = 0x20000000000,
    .hash_seed = 0x0123456789abcdef,
    .seal_seed = 0xfedcba9876543210,
    .directory = 0x1000,
    .slice_count = 512,
    .slice_shift = 32,
    .depth_min = 1,
    .depth_max = 4,
};

/* Zeros follow each part, and are everywhere else. */
static const struct {
    uint64_t location;
    const char *hex;
} arena[] = {
    /* The directory: four segments of depth 2. */
    {0x1000, "01000000feffffff 02000000fdffffff 03000000fcffffff 5ad14800a52eb7ff"},
    /* Bucket 93 of segment 3, chained: checksum, generation, scope; then seals and places. */
    {0x123456ae80, "38e8b0b57584b2dd 09000000 03000022 "
                   "f48c790575399734 0f5397db7f01a085 "
                   "be26c915312e43cb 004000004001f092 "
                   "37c2053d2da75eca 20400000c001307f "
                   "b7c921a31464c31f 40400000400100bc "
                   "4820168f7781ac3b 60400000800160f2 "
                   "dfa29f45454f0613 8040000040017039 "
                   "fc4fd4a2120f0976 1060000000040000"},
    /* Its overflow bucket. */
    {0x30080, "fc4fd4a2120f0976 08000000 03000002 "
              "417ac5506cc34317 a0400000800260c4"},
    /* Bucket 34 of segment 1, empty and evicted. */
    {0x9100, "a949502a39ee986e 01000000 01000042"},
    /* Bucket 127 of segment 2, empty and unwarmed. */
    {0xff80, "e2499d001e801747 01000000 02000082"},
    /* Records: seal, shape, salt, version, any expiry; key, body, zeros. First "plain:351". */
    {0x1fedcba9878, "f48c790575399734 05001000 185a0000 0100000000000001 "
                    "706c61696e3a333531 76616c7565 0000"},
    /* "empty:281" */
    {0x20000, "be26c915312e43cb 00001000 195a0000 0200000000000001 "
              "656d7074793a323831 00000000000000"},
    /* "expiring:681" */
    {0x20100, "37c2053d2da75eca 09001620 1a5a0000 0300000000000001 00d8c32cbb030000 "
              "6578706972696e673a363831 736f6f6e20676f6e65 000000"},
    /* "flag4:47", which has the flag of a hash */
    {0x20200, "b7c921a31464c31f 03000e80 1b5a0000 0400000000000001 "
              "666c6167343a3437 6e6577 0000000000"},
    /* "flag5:150", the same beside an expiry */
    {0x20300, "4820168f7781ac3b 030010a0 1c5a0000 0500000000000001 00d8c32cbb030000 "
              "666c6167353a313530 6e6577 00000000"},
    /* "flag6:373", the same beside the flag for chunks, of which its body is no list */
    {0x20400, "dfa29f45454f0613 030010c0 1d5a0000 0600000000000001 "
              "666c6167363a333733 6e6577 00000000"},
    /* "chunked:87", whose body is a length, and a location and checksum for each chunk */
    {0x20500, "417ac5506cc34317 28001240 1e5a0000 0700000000000001 "
              "6368756e6b65643a3837 a803020000000000 "
              "4000200000000000 ed939111fdf0da8d "
              "4000100000000000 e0c2dd1d7cf0aab9 000000000000"},
};

static struct rkv_reader reader;
static struct rkv_lookup lookup;
static uint64_t copy[32];
static unsigned reads;

static int open_reader(void **state)
{
    (void)state;
    return rkv_reader_open(&reader, &geometry, 2, 16, NULL) == RKV_OK ? 0 : -1;
}

static int close_reader(void **state)
{
    (void)state;
    rkv_reader_close(&reader);
    return 0;
}

#define WITH_READER(test) cmocka_unit_test_setup_teardown(test, open_reader, close_reader)

static enum rkv_lookup_step look_up(const char *key)
{
    enum rkv_lookup_step step =
        rkv_lookup_start(&lookup, &reader, (struct rkv_bytes){key, strlen(key)});
    for (reads = 0; step == RKV_LOOKUP_READ; reads++) {
        assert_true(lookup.bytes <= sizeof copy);
        memset(copy, 0, sizeof copy);
        for (size_t i = 0; i < RKV_COUNT(arena); i++)
            if (arena[i].location == lookup.location)
                rkv_unhex(arena[i].hex, (uint8_t *)copy, lookup.bytes);
        step = rkv_lookup_advance(&lookup, &reader, copy);
    }
    return step;
}

static void expect_found(const char *key, const char *value, uint64_t version, uint64_t expiry_ms)
{
    assert_int_equal(look_up(key), RKV_LOOKUP_FOUND);
    struct rkv_record_view view = rkv_record_view(copy);
    assert_false(view.chunked);
    assert_int_equal(view.version, version);
    assert_int_equal(view.expiry_ms, expiry_ms);
    assert_int_equal(view.value_bytes, strlen(value));
    assert_true(rkv_bytes_equal(view.body, (struct rkv_bytes){value, strlen(value)}));
}

static void short_values_are_read_cold_and_warm(void **state)
{
    (void)state;
    expect_found("plain:351", "value", 0x0100000000000001, 0);
    assert_int_equal(lookup.hash, 0x85aac3dd9988b937);
    assert_int_equal(reads, 3); /* the directory, the bucket and the record */
    expect_found("plain:351", "value", 0x0100000000000001, 0);
    assert_int_equal(reads, 1);
    expect_found("empty:281", "", 0x0100000000000002, 0);
    expect_found("expiring:681", "soon gone", 0x0100000000000003, 4102444800000);
}

static void a_long_value_is_read_through_an_overflow_bucket(void **state)
{
    (void)state;
    static uint8_t value[132008];
    for (size_t i = 0; i < sizeof value; i++)
        value[i] = (uint8_t)(i % 251);
    assert_int_equal(look_up("chunked:87"), RKV_LOOKUP_FOUND);
    assert_int_equal(reads, 4);
    struct rkv_record_view view = rkv_record_view(copy);
    assert_true(view.chunked);
    assert_int_equal(view.version, 0x0100000000000007);
    assert_int_equal(view.value_bytes, sizeof value);

    static const uint64_t locations[] = {0x200040, 0x100040}, lengths[] = {131008, 1000};
    struct rkv_chunk_walk walk = rkv_chunk_walk(view, 0, view.value_bytes);
    assert_int_equal(walk.end, 2);
    for (walk.next = 0; walk.next < 2; walk.next++) {
        struct rkv_chunk_read read;
        assert_true(rkv_chunk_peek(&walk, &geometry, &read));
        assert_int_equal(read.location, locations[walk.next]);
        assert_int_equal(read.bytes, lengths[walk.next]);
        assert_true(rkv_chunk_valid(&read, &geometry, value + read.position));
    }
}

static void an_absent_key_is_a_miss_unless_it_may_be_on_disk(void **state)
{
    (void)state;
    assert_int_equal(look_up("absent:100"), RKV_LOOKUP_MISS);
    assert_int_equal(look_up("evicted:70"), RKV_LOOKUP_ASK);
    assert_int_equal(reads, 1);
    assert_int_equal(look_up("unwarmed:17"), RKV_LOOKUP_ASK);
    assert_int_equal(reads, 1);
}

static void the_third_flag_gives_the_type(void **state)
{
    (void)state;
    expect_found("plain:351", "value", 0x0100000000000001, 0);
    assert_int_equal(rkv_record_view(copy).type, RKV_TYPE_STRING);
    expect_found("flag4:47", "new", 0x0100000000000004, 0);
    assert_int_equal(rkv_record_view(copy).type, RKV_TYPE_HASH);
    expect_found("flag5:150", "new", 0x0100000000000005, 4102444800000);
    assert_int_equal(rkv_record_view(copy).type, RKV_TYPE_HASH);
    assert_int_equal(look_up("flag6:373"), RKV_LOOKUP_ASK);
    assert_int_equal(rkv_seal(&geometry, lookup.location, copy, lookup.bytes), copy[0]);
}
static void fields_are_packed_and_unpacked_at_their_full_width(void **state)
{
    (void)state;
    assert_int_equal(rkv_directory_entry(0x1234568000), 0xffb72ea50048d15a);
    assert_int_equal(rkv_place(0x1fedcba9878, 66560, 0xabc), 0xabc8203fdb97530f);
    assert_int_equal(rkv_place_location(UINT64_MAX), 0x1fffffffff8);
    assert_int_equal(rkv_place_bytes(UINT64_MAX), 131064);
    assert_int_equal(rkv_place_fingerprint(UINT64_MAX), 0xfff);
    assert_int_equal(rkv_scope(0xabcdef, 24, 5), 0xb8abcdef);
    assert_int_equal(rkv_scope_segment(UINT32_MAX), 0xffffff);
    assert_int_equal(rkv_scope_depth(UINT32_MAX), 31);
    assert_int_equal(rkv_scope_flags(UINT32_MAX), 7);
    assert_int_equal(rkv_shape(4096, 65536, 3), 0x7fff0000);
    assert_int_equal(rkv_shape(1, 0, 0), 0);
    assert_true(rkv_shape_record_bytes(RKV_CHUNK_SHAPE) > rkv_place_bytes(UINT64_MAX));
    assert_int_equal(rkv_shape_body_bytes(UINT32_MAX), 0x1ffff);
    assert_int_equal(rkv_shape_key_bytes(UINT32_MAX), 4096);
    assert_int_equal(rkv_shape_flags(UINT32_MAX), 7);
}

static void flags_and_sizes_keep_their_numbers(void **state)
{
    (void)state;
    assert_int_equal(RKV_BUCKET_CHAINED, 1);
    assert_int_equal(RKV_BUCKET_EVICTED, 2);
    assert_int_equal(RKV_BUCKET_UNWARMED, 4);
    assert_int_equal(RKV_RECORD_EXPIRES, 1);
    assert_int_equal(RKV_RECORD_CHUNKED, 2);
    assert_int_equal(RKV_RECORD_HASH, 4);
    assert_int_equal(RKV_CHUNK_BYTES, 131008);
    assert_int_equal(RKV_INLINE_BYTES_MAX, 65536);
    assert_int_equal(RKV_RECORD_BYTES_MAX, 69720);
    assert_int_equal(RKV_SEGMENT_BYTES, 16384);
    assert_int_equal(RKV_CHAIN_BUCKETS_MAX, 8);
    assert_int_equal(RKV_DEPTH_MAX, 24);
    assert_int_equal(RKV_SLICES_MAX, 512);
    assert_int_equal(RKV_ARENA_BYTES_MAX, 0x20000000000);
    assert_int_equal(RKV_LIFE_BYTES, 4096);
    assert_int_equal(RKV_LIFE_WORD_OFFSET, 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        WITH_READER(short_values_are_read_cold_and_warm),
        WITH_READER(a_long_value_is_read_through_an_overflow_bucket),
        WITH_READER(an_absent_key_is_a_miss_unless_it_may_be_on_disk),
        WITH_READER(the_third_flag_gives_the_type),
        cmocka_unit_test(fields_are_packed_and_unpacked_at_their_full_width),
        cmocka_unit_test(flags_and_sizes_keep_their_numbers),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
