#include "tests/unit/engine/rig.h"

static struct rkv_transaction transaction;
static atomic_bool notified;
static unsigned decisions;
static void (*meanwhile)(void); /* runs during the first decision */

static void notify(struct rkv_request *request)
{
    (void)request;
    notified = true;
}

/* The key "to" gets the value of "from", which is deleted. */
static enum rkv_status rename_key(struct rkv_transaction *own)
{
    struct rkv_transaction_key *from = rkv_transaction_find(own, text("from"));
    struct rkv_transaction_key *to = rkv_transaction_find(own, text("to"));
    if (decisions++ == 0 && meanwhile)
        meanwhile();
    if (!own->may_write || !from->exists)
        return RKV_OK;
    to->exists = true;
    to->value = from->value;
    from->exists = false;
    from->edit = to->edit = RKV_EDIT_ALL;
    return RKV_OK;
}

static enum rkv_step start(unsigned lane, bool may_write)
{
    rkv_request_begin(&transaction.request, engine, RKV_REQUEST_GET, text(""));
    transaction.request.lane = lane;
    transaction.request.notify = notify;
    assert_int_equal(rkv_transaction_begin(&transaction, 3, RKV_MIB), RKV_OK);
    transaction.may_write = may_write;
    transaction.decide = rename_key;
    rkv_transaction_add(&transaction, text("from"), RKV_NEED_VALUE);
    rkv_transaction_add(&transaction, text("to"), RKV_NEED_STATE);
    rkv_transaction_add(&transaction, text("watched"), RKV_NEED_STATE);
    decisions = 0;
    notified = false;
    return rkv_transaction_step(&transaction);
}

static enum rkv_status finish(void)
{
    meanwhile = NULL;
    rkv_transaction_finish(&transaction);
    return transaction.request.status;
}

static enum rkv_step start_put(struct call *call, unsigned lane, const char *key, const char *value)
{
    begin(call, RKV_REQUEST_PUT, lane, text(key))->value = text(value);
    return rkv_request_step(&call->request);
}

static void overwrite(void)
{
    struct call call;
    assert_int_equal(start_put(&call, 0, "from", "newer"), RKV_STEP_DONE);
}

static void flush(void)
{
    assert_int_equal(ask(RKV_REQUEST_FLUSH, text("")), RKV_OK);
}

static void it_decides_again_after_a_write_or_a_flush_of_what_it_read(void **state)
{
    (void)state;
    open_engine((struct rkv_engine_options){.memory_bytes = 16 * RKV_MIB});
    assert_int_equal(put(text("from"), 1, 0), RKV_OK);
    meanwhile = overwrite;
    assert_int_equal(start(0, true), RKV_STEP_DONE);
    assert_true(finish() == RKV_OK && decisions == 2 && !is_cached(text("from")));
    assert_string_equal(cached(text("to")), "newer");

    overwrite();
    meanwhile = flush;
    assert_int_equal(start(0, true), RKV_STEP_DONE);
    assert_true(finish() == RKV_OK && decisions == 2);
    assert_int_equal(ask(RKV_REQUEST_GET, text("to")), RKV_NOT_FOUND);
}

static void a_refusal_for_room_changes_nothing(void **state)
{
    (void)state;
    open_engine((struct rkv_engine_options){.memory_bytes = 4 * RKV_MIB});
    assert_int_equal(put(text("from"), 50000, 0), RKV_OK);
    for (unsigned i = 0; put(key_of("filler", i), 1000, 0) == RKV_OK; i++)
        continue;
    uint64_t free_bytes = stat_of("arena_free_bytes");
    assert_int_equal(start(0, true), RKV_STEP_DONE);
    assert_int_equal(finish(), RKV_FULL);
    assert_true(is_cached(text("from")) && !is_cached(text("to")));
    assert_int_equal(stat_of("arena_free_bytes"), free_bytes);
}

static void open_durable(void)
{
    open_engine(
        (struct rkv_engine_options){.memory_bytes = 16 * RKV_MIB, .lanes = 6, .sync = true});
}

static void it_sees_pending_writes_and_is_published_after_them(void **state)
{
    (void)state;
    open_durable();
    struct call from, to;
    assert_int_equal(start_put(&from, 1, "from", "pending"), RKV_STEP_ORDERED);
    assert_int_equal(start_put(&to, 4, "to", "overwritten"), RKV_STEP_ORDERED);
    assert_int_equal(start(2, true), RKV_STEP_ORDERED);
    await(2, &notified);
    assert_true(finish() == RKV_OK && from.notified && to.notified && !is_cached(text("from")));
    assert_string_equal(cached(text("to")), "pending");
}

static void a_reader_of_pending_writes_waits_for_them_all(void **state)
{
    (void)state;
    open_durable();
    struct call older, newer;
    assert_int_equal(start_put(&older, 1, "from", "1"), RKV_STEP_ORDERED);
    assert_int_equal(start_put(&newer, 2, "to", "2"), RKV_STEP_ORDERED);
    assert_int_equal(start(3, false), RKV_STEP_ORDERED);
    await(2, &newer.notified);
    /* Or its client's next get could miss what it has just been shown. */
    assert_false(notified);
    await(1, &notified);
    assert_int_equal(finish(), RKV_OK);
}

static void a_later_write_of_a_key_that_it_only_read_is_published_after_it(void **state)
{
    (void)state;
    open_durable();
    struct call earlier, later;
    assert_int_equal(put(text("from"), 1, 0), RKV_OK);
    assert_int_equal(start(1, true), RKV_STEP_ORDERED);
    assert_int_equal(start_put(&later, 2, "watched", "1"), RKV_STEP_ORDERED);
    await(2, &later.notified);
    assert_true(notified && is_cached(text("to")));
    assert_int_equal(finish(), RKV_OK);

    /* And after what a reader has seen beside that key. */
    assert_int_equal(start_put(&earlier, 1, "from", "2"), RKV_STEP_ORDERED);
    assert_int_equal(start(3, false), RKV_STEP_ORDERED);
    assert_int_equal(start_put(&later, 2, "watched", "2"), RKV_STEP_ORDERED);
    await(2, &later.notified);
    assert_true(earlier.notified && notified);
    assert_int_equal(finish(), RKV_OK);
}

/* ---- Keys that a decision meets */

#define MET_KEYS 100

/* Deletes all of them that exist. */
static enum rkv_status delete_met_keys(struct rkv_transaction *own)
{
    for (unsigned i = 0; i < MET_KEYS; i++) {
        struct rkv_bytes name = key_of("met", i);
        enum rkv_status status = rkv_transaction_join(own, name, RKV_NEED_STATE);
        if (status != RKV_OK)
            return status;
        if (rkv_transaction_find(own, name)->exists)
            rkv_key_delete(rkv_transaction_find(own, name));
    }
    if (decisions++ == 0 && meanwhile)
        meanwhile();
    return RKV_OK;
}

static enum rkv_step start_empty(enum rkv_status (*decide)(struct rkv_transaction *own))
{
    rkv_request_begin(&transaction.request, engine, RKV_REQUEST_GET, text(""));
    transaction.request.notify = notify;
    assert_int_equal(rkv_transaction_begin(&transaction, 0, RKV_MIB), RKV_OK);
    transaction.may_write = true;
    transaction.decide = decide;
    decisions = 0;
    notified = false;
    return rkv_transaction_step(&transaction);
}

static void create_the_first(void)
{
    assert_int_equal(put(key_of("met", 0), 1, 0), RKV_OK);
}

static void it_grows_in_one_decision_and_still_watches_its_first_key(void **state)
{
    (void)state;
    open_engine((struct rkv_engine_options){.memory_bytes = 16 * RKV_MIB});
    assert_int_equal(put(key_of("met", MET_KEYS - 1), 1, 0), RKV_OK);
    assert_int_equal(start_empty(delete_met_keys), RKV_STEP_DONE);
    assert_true(finish() == RKV_OK && decisions == 1 && !is_cached(key_of("met", MET_KEYS - 1)));

    meanwhile = create_the_first;
    assert_int_equal(start_empty(delete_met_keys), RKV_STEP_DONE);
    assert_true(finish() == RKV_OK && decisions == 2 && !is_cached(key_of("met", 0)));
}

static enum rkv_status look_and_then_read(struct rkv_transaction *own)
{
    assert_int_equal(rkv_transaction_join(own, text("from"), RKV_NEED_STATE), RKV_OK);
    if (decisions++ == 0)
        meanwhile();
    return rkv_transaction_join(own, text("from"), RKV_NEED_VALUE);
}

static void expire(void)
{
    rkv_server_clock_step(2000000);
}

static void it_never_sees_one_key_in_two_states(void **state)
{
    (void)state;
    open_engine((struct rkv_engine_options){.memory_bytes = 16 * RKV_MIB});
    void (*const changes[])(void) = {overwrite, expire, flush};
    for (size_t i = 0; i < RKV_COUNT(changes); i++) {
        assert_int_equal(put(text("from"), 1, 1000000), RKV_OK);
        meanwhile = changes[i];
        assert_int_equal(start_empty(look_and_then_read), RKV_STEP_DONE);
        assert_true(finish() == RKV_OK && decisions == 2);
    }
}

static enum rkv_status pause_with_a_claim(struct rkv_transaction *own)
{
    if (!own->contended) {
        own->contended = true;
        return RKV_NOT_FOUND;
    }
    assert_int_equal(rkv_transaction_join(own, text("from"), RKV_NEED_NOTHING), RKV_OK);
    if (decisions++ == 0)
        rkv_transaction_pause(own);
    else
        rkv_key_set(rkv_transaction_find(own, text("from")),
                    (struct rkv_value){.size = 4, .bytes = (const uint8_t *)"mine"}, 0);
    return RKV_OK;
}

static void writers_wait_for_a_paused_decision_that_has_claimed_their_key(void **state)
{
    (void)state;
    open_engine((struct rkv_engine_options){.memory_bytes = 16 * RKV_MIB});
    struct call call;
    assert_int_equal(start_empty(pause_with_a_claim), RKV_STEP_WAITING);
    assert_int_equal(start_put(&call, 0, "from", "later"), RKV_STEP_BUSY);
    rkv_transaction_resume(&transaction);
    assert_true(notified);
    assert_int_equal(rkv_transaction_step(&transaction), RKV_STEP_DONE);
    assert_int_equal(finish(), RKV_OK);
    assert_string_equal(cached(text("from")), "mine");
    assert_int_equal(rkv_request_step(&call.request), RKV_STEP_DONE);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        ENGINE_TEST(it_decides_again_after_a_write_or_a_flush_of_what_it_read),
        ENGINE_TEST(a_refusal_for_room_changes_nothing),
        ENGINE_TEST(it_sees_pending_writes_and_is_published_after_them),
        ENGINE_TEST(a_later_write_of_a_key_that_it_only_read_is_published_after_it),
        ENGINE_TEST(a_reader_of_pending_writes_waits_for_them_all),
        ENGINE_TEST(it_grows_in_one_decision_and_still_watches_its_first_key),
        ENGINE_TEST(it_never_sees_one_key_in_two_states),
        ENGINE_TEST(writers_wait_for_a_paused_decision_that_has_claimed_their_key),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
