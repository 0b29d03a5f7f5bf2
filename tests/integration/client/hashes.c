/* Hashes through the library, on each transport. */
#include <malloc.h>

#include "tests/integration/client/fixture.h"

#define SERVER "--memory 32M --when-full refuse"
#define NAME_BYTES 8

static int serve(void **state)
{
    (void)state;
    rkv_fixture_serve(SERVER);
    return 0;
}

/* Field i has i as its name, and `value_bytes` from byte i of `bytes`. */
static struct rkv_field *make_fields(size_t count, const uint8_t *bytes, size_t value_bytes)
{
    struct rkv_field *fields = malloc(count * (sizeof *fields + NAME_BYTES));
    char *name = (char *)(fields + count);
    for (size_t i = 0; i < count; i++, name += NAME_BYTES) {
        size_t size = (size_t)snprintf(name, NAME_BYTES, "%u", (unsigned)i % 1000000);
        fields[i] = (struct rkv_field){{name, size}, {bytes + i, value_bytes}};
    }
    return fields;
}

static void expect_fields(const struct rkv_field *expected, size_t count)
{
    const struct rkv_field *got;
    size_t got_count;
    EXPECT(RKV_OK, rkv_get_hash(rkv_client, text("h"), &got, &got_count));
    assert_int_equal(got_count, count);
    uint8_t *seen = calloc(count, 1);
    for (size_t i = 0; i < count; i++) {
        char name[NAME_BYTES] = "";
        memcpy(name, got[i].name.data, got[i].name.size);
        size_t number = strtoul(name, NULL, 10);
        assert_true(same(got[i].value, expected[number].value) && !seen[number]++);
    }
    free(seen);
    struct rkv_field some[] = {{.name = expected[count - 1].name}, {.name = text("none")}};
    EXPECT(RKV_OK, rkv_get_fields(rkv_client, text("h"), some, 2));
    assert_non_null(some[0].value.data);
    assert_true(same(some[0].value, expected[count - 1].value));
    assert_null(some[1].value.data);
}

TEST(a_hash_of_any_size_is_read_whole_or_in_part_without_a_request)
{
    static const size_t shapes[][2] = {{1, 0}, {10, 20}, {3000, 15}, {4000, 15}, {12, 200000}};
    uint8_t *bytes = rkv_fixture_bytes(MIB, 1);
    for (size_t i = 0; i < sizeof shapes / sizeof *shapes; i++) {
        struct rkv_field *fields = make_fields(shapes[i][0], bytes, shapes[i][1]);
        EXPECT(RKV_OK, rkv_put_hash(rkv_client, text("h"), fields, shapes[i][0]));
        struct rkv_client_stats before = rkv_fixture_stats(rkv_client);
        expect_fields(fields, shapes[i][0]);
        struct rkv_client_stats after = rkv_fixture_stats(rkv_client);
        assert_int_equal(after.one_sided - before.one_sided,
                         on("tcp") ? 0 : after.reads - before.reads);
        free(fields);
    }
    free(bytes);
}

TEST(one_field_of_a_long_hash_takes_a_few_of_its_chunks)
{
    uint8_t *bytes = rkv_fixture_bytes(MIB, 2);
    struct rkv_field *fields = make_fields(20000, bytes, 100);
    EXPECT(RKV_OK, rkv_put_hash(rkv_client, text("h"), fields, 20000));
    for (size_t i = 5000; i < 20000; i += 4999) {
        struct rkv_field one = {.name = fields[i].name};
        uint64_t reads = rkv_fixture_stats(rkv_client).reads;
        EXPECT(RKV_OK, rkv_get_fields(rkv_client, text("h"), &one, 1));
        assert_true(same(one.value, fields[i].value));
        assert_in_range(rkv_fixture_stats(rkv_client).reads - reads, 3, 5); /* of 18 */
    }
    /* Each call lets go of what the one before has read. */
    size_t heap_bytes = mallinfo2().uordblks + mallinfo2().hblkhd;
    for (size_t i = 0; i < 30; i++)
        EXPECT(RKV_OK, rkv_get_fields(rkv_client, text("h"), &fields[5000 + 400 * i], 1));
    assert_true(mallinfo2().uordblks + mallinfo2().hblkhd < heap_bytes + 4 * MIB);
    free(fields);
    free(bytes);
}

TEST(a_read_of_the_other_type_fails_and_a_put_replaces_either)
{
    struct rkv_field field = {text("name"), text("1")};
    const struct rkv_field *fields;
    size_t count;
    EXPECT(RKV_NOT_FOUND, rkv_get_hash(rkv_client, text("h"), &fields, &count));
    EXPECT(RKV_NOT_FOUND, rkv_get_fields(rkv_client, text("h"), &field, 1));
    EXPECT(RKV_OK, rkv_put(rkv_client, text("h"), text("string")));
    EXPECT_ERROR(RKV_WRONG_TYPE, "holds a string",
                 rkv_get_hash(rkv_client, text("h"), &fields, &count));
    EXPECT(RKV_WRONG_TYPE, rkv_get_fields(rkv_client, text("h"), &field, 1));
    EXPECT(RKV_OK, rkv_put_hash(rkv_client, text("h"), &field, 1));
    EXPECT_ERROR(RKV_WRONG_TYPE, "holds a hash",
                 rkv_get(rkv_client, text("h"), &(struct rkv_bytes){0}));
    EXPECT(RKV_WRONG_TYPE, run(OP(GET, text("h"), .flags = RKV_RANGE)).status);
    EXPECT(RKV_WRONG_TYPE, run(OP(INCREMENT, text("h"), .delta = 1)).status);
    EXPECT(RKV_CONDITION_FAILED, run(OP(PUT, text("h"), .flags = RKV_IF_ABSENT)).status);
    EXPECT(RKV_OK, run(OP(EXPIRE, text("h"), .ttl_ms = 3600000)).status);
    assert_int_equal(run(OP(EXISTS, text("h"), .flags = 0)).type, RKV_TYPE_HASH);
    struct rkv_result any = run(OP(GET, text("h"), .flags = RKV_ANY_TYPE));
    assert_int_equal(any.type, RKV_TYPE_HASH);
    EXPECT(RKV_BUFFER_TOO_SMALL, rkv_unpack_hash(any.value, NULL, 0, &count));
    EXPECT(RKV_OK, rkv_unpack_hash(any.value, &field, count, &count));
    assert_true(same(field.name, text("name")) && same(field.value, text("1")));
    EXPECT(RKV_OK, rkv_put(rkv_client, text("h"), text("string")));
    assert_int_equal(run(OP(GET, text("h"), .flags = RKV_ANY_TYPE)).type, RKV_TYPE_STRING);
}

TEST(what_is_no_hash_is_not_stored_as_one)
{
    struct rkv_field twins[] = {{text("a"), text("1")}, {text("a"), text("2")}};
    uint8_t *noise = rkv_fixture_bytes(200000, 3);
    EXPECT_ERROR(RKV_INVALID, "at least one", rkv_put_hash(rkv_client, text("h"), twins, 0));
    EXPECT_ERROR(RKV_INVALID, "same name", rkv_put_hash(rkv_client, text("h"), twins, 2));
    twins[0].name = (struct rkv_bytes){noise, RKV_FIELD_NAME_BYTES_MAX + 1};
    EXPECT_ERROR(RKV_INVALID, "limit", rkv_put_hash(rkv_client, text("h"), twins, 1));
    const size_t sizes[] = {0, 100, 200000};
    for (size_t i = 0; i < 3; i++)
        EXPECT_ERROR(RKV_INVALID, "no packed hash",
                     run(OP(PUT, text("h"), .flags = RKV_HASH, .value = {noise, sizes[i]})).status);
    struct rkv_bytes packed_twins = {"\1\2\0\1\0a\1\0a", 9};
    EXPECT(RKV_INVALID, run(OP(PUT, text("h"), .flags = RKV_HASH, .value = packed_twins)).status);
    EXPECT_MISS(text("h"));
    free(noise);
}

TEST(a_scan_gives_a_hash_only_to_a_caller_that_asks_for_it)
{
    static const struct {
        uint32_t flags;
        enum rkv_status status;
    } ways[] = {{0, RKV_WRONG_TYPE}, {RKV_SCAN_KEYS_ONLY, RKV_OK}, {RKV_SCAN_ANY_TYPE, RKV_OK}};
    EXPECT(RKV_OK, rkv_put_hash(rkv_client, text("h"), &(struct rkv_field){0}, 1));
    for (size_t i = 0; i < 3; i++) {
        struct rkv_scan_options options = RKV_SCAN_OPTIONS_INIT;
        options.flags = RKV_SCAN_ANY_ORDER | ways[i].flags;
        struct rkv_scan *scan;
        struct rkv_bytes key;
        struct rkv_result item = {0};
        EXPECT(RKV_OK, rkv_scan_open(rkv_client, &options, &scan));
        EXPECT(ways[i].status, rkv_scan_next(scan, &key, &item));
        assert_true(same(key, text("h")));
        assert_int_equal(item.type, i ? RKV_TYPE_HASH : RKV_TYPE_STRING);
        EXPECT(RKV_NOT_FOUND, rkv_scan_next(scan, &key, &item));
        rkv_scan_close(scan);
    }
}

int main(int argc, char **argv)
{
    rkv_fixture_init(argc, argv);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup(a_hash_of_any_size_is_read_whole_or_in_part_without_a_request,
                               serve),
        cmocka_unit_test_setup(one_field_of_a_long_hash_takes_a_few_of_its_chunks, serve),
        cmocka_unit_test_setup(a_read_of_the_other_type_fails_and_a_put_replaces_either, serve),
        cmocka_unit_test_setup(what_is_no_hash_is_not_stored_as_one, serve),
        cmocka_unit_test_setup(a_scan_gives_a_hash_only_to_a_caller_that_asks_for_it, serve),
    };
    return cmocka_run_group_tests(tests, NULL, rkv_fixture_end);
}
