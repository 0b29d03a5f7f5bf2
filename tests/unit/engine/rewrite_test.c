/* A repair logs a value again, and must never undo a write that came since the value was read. */
#include "server/engine/copies.h"
#include "server/storage/copies.h"
#include "tests/unit/engine/rig.h"

static struct rkv_authority authority;
static atomic_bool committed;

static void open_primary(struct rkv_rewrite *rewrite)
{
    authority.until_ns = UINT64_MAX;
    for (unsigned slot = 0; slot < RKV_SLOTS; slot++)
        authority.slots[slot] = RKV_SLOT_OWNED;
    open_engine((struct rkv_engine_options){
        .memory_bytes = 8 * RKV_MIB, .sync = true, .authority = &authority});
    assert_int_equal(put(text("key"), 10, 0), RKV_OK);
    assert_int_equal(rkv_rewrite_begin(rewrite, engine, text("key"), NULL), RKV_OK);
}

static struct rkv_ticket_place note(struct rkv_ticket *ticket, enum rkv_status status,
                                    const char *cause)
{
    (void)ticket, (void)cause;
    committed = status == RKV_OK;
    return (struct rkv_ticket_place){0};
}

/* Requires the status, and that the log grows only with RKV_OK. */
static void end_rewrite(struct rkv_rewrite *rewrite, enum rkv_status expected)
{
    struct rkv_positions before = rkv_disk_positions(engine->options.disk);
    struct rkv_change change = {.kind = RKV_CHANGE_PUT,
                                .key = text("key"),
                                .value = text("old"),
                                .keeps_version = true,
                                .version = 1};
    struct rkv_ticket ticket = {.committed = note};
    enum rkv_status status;
    while ((status = rkv_rewrite_append(rewrite, &change, &ticket, NULL)) == RKV_BUSY)
        rest(0);
    if (status == RKV_OK)
        await(0, &committed);
    rkv_rewrite_end(rewrite);
    assert_int_equal(status, expected);
    assert_int_equal(rkv_disk_positions(engine->options.disk).version,
                     before.version + (expected == RKV_OK));
}

static void a_write_of_another_key_does_not_stop_it(void **state)
{
    (void)state;
    struct rkv_rewrite rewrite;
    open_primary(&rewrite);
    assert_int_equal(put(text("other"), 10, 0), RKV_OK);
    end_rewrite(&rewrite, RKV_OK);
}

static void a_put_stops_it(void **state)
{
    (void)state;
    struct rkv_rewrite rewrite;
    open_primary(&rewrite);
    assert_int_equal(put(text("key"), 20, 0), RKV_OK);
    end_rewrite(&rewrite, RKV_CONDITION_FAILED);
}

static void a_delete_stops_it(void **state)
{
    (void)state;
    struct rkv_rewrite rewrite;
    open_primary(&rewrite);
    assert_int_equal(ask(RKV_REQUEST_DELETE, text("key")), RKV_OK);
    end_rewrite(&rewrite, RKV_CONDITION_FAILED);
}

static void a_flush_stops_it(void **state)
{
    (void)state;
    struct rkv_rewrite rewrite;
    open_primary(&rewrite);
    assert_int_equal(ask(RKV_REQUEST_FLUSH, text("")), RKV_OK);
    end_rewrite(&rewrite, RKV_CONDITION_FAILED);
}

static void the_end_of_a_term_stops_it(void **state)
{
    (void)state;
    struct rkv_rewrite rewrite;
    open_primary(&rewrite);
    authority.revocations++;
    end_rewrite(&rewrite, RKV_CONDITION_FAILED);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        ENGINE_TEST(a_write_of_another_key_does_not_stop_it),
        ENGINE_TEST(a_put_stops_it),
        ENGINE_TEST(a_delete_stops_it),
        ENGINE_TEST(a_flush_stops_it),
        ENGINE_TEST(the_end_of_a_term_stops_it),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
