/* Versions of a long value share their chunks. */
#include "server/cache/compact.h"
#include "tests/unit/engine/rig.h"

#define START_BYTES (3 * RKV_CHUNK_BYTES - 50)

static enum rkv_status add_ones(struct rkv_transaction *transaction)
{
    uint8_t ones[100];
    memset(ones, 1, sizeof ones);
    struct rkv_transaction_key *key = rkv_transaction_find(transaction, text("long"));
    return rkv_key_write(transaction, key, key->value.size, (struct rkv_bytes){ones, sizeof ones});
}

static void append(void)
{
    struct rkv_transaction transaction;
    rkv_request_begin(&transaction.request, engine, RKV_REQUEST_GET, text(""));
    assert_int_equal(rkv_transaction_begin(&transaction, 1, 16 * RKV_KIB), RKV_OK);
    transaction.may_write = true;
    transaction.decide = add_ones;
    rkv_transaction_add(&transaction, text("long"), RKV_NEED_VALUE);
    assert_int_equal(rkv_transaction_step(&transaction), RKV_STEP_DONE);
    assert_int_equal(transaction.request.status, RKV_OK);
    assert_int_equal(stat_of("upload_bytes"), 0);
    rkv_transaction_finish(&transaction);
}

static const struct rkv_pin *pin(struct call *call)
{
    begin(call, RKV_REQUEST_GET, 0, text("long"))->wants_value = true;
    assert_int_equal(run(call), RKV_OK);
    return call->request.pin;
}

static void check_and_finish(struct call *call, unsigned appends)
{
    assert_int_equal(call->request.value_bytes, START_BYTES + 100 * appends);
    for (uint64_t at = 0; at < call->request.value_bytes; at++)
        if (*(const uint8_t *)rkv_request_value_at(&call->request, at).data != (at >= START_BYTES))
            fail_msg("byte %llu is wrong", (unsigned long long)at);
    rkv_request_finish(&call->request);
}

static void readers_keep_their_versions_and_the_last_frees_the_chunks(void **state)
{
    (void)state;
    open_engine((struct rkv_engine_options){.memory_bytes = 16 * RKV_MIB});
    uint64_t free_bytes = rkv_heap_free_bytes(engine->cache.heap);
    assert_int_equal(put(text("long"), START_BYTES, 0), RKV_OK);
    struct call readers[4];
    for (unsigned i = 0; i < 4; i++) {
        uint64_t location = pin(&readers[i])->chunks[1].location;
        assert_int_equal(location, readers[0].request.pin->chunks[1].location);
        append();
    }
    check_and_finish(&readers[2], 2);
    assert_int_equal(ask(RKV_REQUEST_DELETE, text("long")), RKV_OK);
    check_and_finish(&readers[0], 0);
    check_and_finish(&readers[3], 3);
    check_and_finish(&readers[1], 1);
    assert_int_equal(rkv_heap_free_bytes(engine->cache.heap), free_bytes);
}

static void eviction_leaves_pinned_chunks_whole(void **state)
{
    (void)state;
    open_engine((struct rkv_engine_options){.memory_bytes = 8 * RKV_MIB, .evict = true});
    uint64_t free_bytes = rkv_heap_free_bytes(engine->cache.heap);
    assert_int_equal(put(text("long"), START_BYTES, 0), RKV_OK);
    struct call reader;
    append();
    pin(&reader);
    append();
    for (unsigned i = 0; i < 500; i++)
        assert_int_equal(put(key_of("other", i), 100000, 0), RKV_OK);
    assert_false(is_cached(text("long")));
    check_and_finish(&reader, 1);
    for (unsigned i = 0; i < 500; i++)
        ask(RKV_REQUEST_DELETE, key_of("other", i));
    assert_int_equal(rkv_heap_free_bytes(engine->cache.heap), free_bytes);
}

static void compact(void)
{
    struct rkv_compaction compaction = {0};
    rkv_heap_begin_round(engine->cache.heap);
    assert_true(rkv_compaction_begin(&engine->cache, &compaction, 1));
    while (compaction.from)
        rkv_compaction_step(&engine->cache, &compaction);
}

static void compaction_moves_only_chunks_that_no_pin_lists(void **state)
{
    (void)state;
    open_engine((struct rkv_engine_options){.memory_bytes = 16 * RKV_MIB});
    uint64_t free_bytes = rkv_heap_free_bytes(engine->cache.heap);
    assert_int_equal(put(text("long"), START_BYTES, 0), RKV_OK);
    struct call first, second;
    append();
    uint64_t location = pin(&first)->chunks[0].location;
    compact();
    assert_int_equal(pin(&second)->chunks[0].location, location);
    check_and_finish(&first, 1);
    check_and_finish(&second, 1);
    compact();
    append();
    assert_int_not_equal(pin(&first)->chunks[0].location, location);
    check_and_finish(&first, 2);
    assert_int_equal(ask(RKV_REQUEST_DELETE, text("long")), RKV_OK);
    assert_int_equal(rkv_heap_free_bytes(engine->cache.heap), free_bytes);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        ENGINE_TEST(readers_keep_their_versions_and_the_last_frees_the_chunks),
        ENGINE_TEST(eviction_leaves_pinned_chunks_whole),
        ENGINE_TEST(compaction_moves_only_chunks_that_no_pin_lists),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
