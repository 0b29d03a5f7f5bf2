/* Packed hashes: their bytes, and that no damage to them makes a reader go astray. */
#include "common/format/hash.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>

#include <cmocka.h>

#define FIELDS 300

static char names[FIELDS][8];
static struct rkv_field fields[FIELDS];

static int make_fields(void **state)
{
    (void)state;
    for (size_t i = 0; i < FIELDS; i++) {
        size_t size = (size_t)snprintf(names[i], sizeof names[i], "f%zu", i);
        fields[i] = (struct rkv_field){{names[i], size}, {names[i / 2], i % 3}};
    }
    return 0;
}

static void the_stored_bytes_do_not_change(void **state)
{
    (void)state;
    const struct rkv_field two[] = {{{"b", 1}, {"xy", 2}}, {{"", 0}, {"", 0}}};
    struct rkv_buffer packed;
    assert_int_equal(rkv_hash_pack(two, 2, false, &packed, NULL), RKV_OK);
    assert_int_equal(packed.size, 10);
    assert_memory_equal(packed.data, "\1\2\0\1\2bxy\0\0", 10);
    free(packed.data);
    assert_int_equal(rkv_hash_pack(two, 1, true, &packed, NULL), RKV_OK);
    assert_int_equal(packed.size, 18);
    assert_memory_equal(packed.data, "\2\1\2bxy\1\0\0\x80\1\0\0\0\5\0\0\0", 18);
    free(packed.data);
    /* XXH3 of no bytes. */
    assert_int_equal(rkv_hash_sum((struct rkv_bytes){0}, 15), 0x2d06800538d394c2);
    assert_int_equal(rkv_hash_child(0x2d06800538d394c2, 17), 0xd);
}

static void a_name_that_is_given_twice_is_refused(void **state)
{
    (void)state;
    struct rkv_field twins[FIELDS];
    for (size_t count = 2; count <= FIELDS; count += 37) {
        struct rkv_buffer packed;
        struct rkv_error why;
        memcpy(twins, fields, sizeof twins);
        twins[count - 1].name = twins[0].name;
        assert_int_equal(rkv_hash_pack(twins, count, false, &packed, &why), RKV_INVALID);
        assert_non_null(strstr(why.text, "the same name"));
    }
}

/* As if every seventh byte began a new chunk. */
static struct rkv_bytes short_run(void *packed, uint64_t offset)
{
    return (struct rkv_bytes){(const uint8_t *)packed + offset, 7 - offset % 7};
}

static void fields_are_found_wherever_the_bytes_are_divided(void **state)
{
    (void)state;
    struct rkv_buffer packed;
    assert_int_equal(rkv_hash_pack(fields, FIELDS - 1, true, &packed, NULL), RKV_OK);
    uint64_t start = packed.size / 14 * 7;
    struct rkv_hash_source source = {packed.size, start, (uint8_t *)packed.data + start, short_run,
                                     packed.data};
    struct rkv_hash hash;
    struct rkv_hash_entry entry;
    assert_int_equal(rkv_hash_open(&hash, source), RKV_OK);
    for (size_t i = 0; i < FIELDS - 1; i++) {
        char spare[8];
        struct rkv_bytes value;
        assert_int_equal(rkv_hash_find(&hash, fields[i].name, &entry), RKV_OK);
        assert_int_equal(rkv_hash_gather(&hash, entry.value, entry.end, spare, &value), RKV_OK);
        assert_true(rkv_bytes_equal(value, fields[i].value));
    }
    assert_int_equal(rkv_hash_find(&hash, fields[FIELDS - 1].name, &entry), RKV_NOT_FOUND);
    free(packed.data);
}

/* Returns whether the damage was noticed. Whatever is handed out lies within the bytes. */
static bool is_refused(struct rkv_bytes packed)
{
    struct rkv_hash hash;
    struct rkv_hash_entry entry;
    if (rkv_hash_open(&hash, rkv_hash_source_of(packed)) != RKV_OK)
        return true;
    for (size_t i = 0; i < FIELDS; i += 29)
        if (rkv_hash_find(&hash, fields[i].name, &entry) == RKV_OK)
            assert_true(entry.start < entry.name && entry.end <= packed.size);
    assert_true(hash.top.count <= packed.size / 2);
    struct rkv_field *listed = calloc(hash.top.count, sizeof *listed);
    bool refused = rkv_hash_list(&hash, listed) != RKV_OK;
    for (size_t i = 0; !refused && i < hash.top.count; i++)
        assert_true((const char *)listed[i].value.data + listed[i].value.size <=
                    (const char *)packed.data + packed.size);
    free(listed);
    return refused;
}

static void damage_never_leads_outside_the_value(void **state)
{
    (void)state;
    for (int indexed = 0; indexed < 2; indexed++) {
        struct rkv_buffer packed;
        assert_int_equal(rkv_hash_pack(fields, 60, indexed, &packed, NULL), RKV_OK);
        /* Of the exact size, so that a sanitizer sees a step past its end. */
        uint8_t *bytes = realloc(packed.data, packed.size);
        assert_false(is_refused((struct rkv_bytes){bytes, packed.size}));
        size_t refusals = 0;
        for (size_t bit = 0; bit < 8 * packed.size; bit++) {
            bytes[bit / 8] ^= (uint8_t)(1 << bit % 8);
            refusals += is_refused((struct rkv_bytes){bytes, packed.size});
            bytes[bit / 8] ^= (uint8_t)(1 << bit % 8);
        }
        assert_true(refusals > packed.size);
        for (size_t size = 0; size < packed.size; size++)
            assert_true(is_refused((struct rkv_bytes){bytes, size}));
        free(bytes);
    }
}

static void a_trie_that_reaches_one_entry_by_every_path_is_refused_at_once(void **state)
{
    (void)state;
    uint8_t bytes[4096] = {RKV_HASH_INDEXED, 0, 0};
    size_t size = 3;
    uint32_t link = 1 | RKV_HASH_LEAF;
    for (int depth = 0; depth < RKV_HASH_DEPTH_MAX; depth++) {
        struct rkv_hash_node node;
        for (int i = 0; i < RKV_HASH_CHILDREN; i++)
            node.children[i] = link;
        link = (uint32_t)size;
        size += rkv_hash_write_node(bytes + size, &node);
    }
    struct rkv_hash_trailer top = {link, 1000, 2000};
    memcpy(bytes + size, &top, sizeof top);
    assert_true(is_refused((struct rkv_bytes){bytes, size + sizeof top}));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_stored_bytes_do_not_change),
        cmocka_unit_test(a_name_that_is_given_twice_is_refused),
        cmocka_unit_test(fields_are_found_wherever_the_bytes_are_divided),
        cmocka_unit_test(damage_never_leads_outside_the_value),
        cmocka_unit_test(a_trie_that_reaches_one_entry_by_every_path_is_refused_at_once),
    };
    return cmocka_run_group_tests(tests, make_fields, NULL);
}
