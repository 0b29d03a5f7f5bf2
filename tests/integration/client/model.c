/* Random batches of every operation, from two clients in turn, against a plain map.
 * RKV_SEED repeats a run, and RKV_ROUNDS multiplies its length. */
#include <inttypes.h>
#include <time.h>

#include "tests/integration/client/fixture.h"
#include "tests/support/scratch.h"

#define KEYS 48
#define BATCH_MAX 12
#define VALUE_BYTES_MAX 300000
#define DAY_MS 86400000ULL /* TTLs are whole days, so none runs out by itself */

static struct item {
    bool present;
    uint64_t version;
    uint64_t ttl_days;
    struct rkv_bytes value; /* in `noise`, or in `digits` */
    char digits[24];
    char key[RKV_KEY_BYTES_MAX + 1];
} items[KEYS];

static uint8_t *noise;
static uint64_t chance;

/* What an operation points to. */
static struct space {
    struct item *item;
    struct rkv_bytes whole, pieces[2];
    struct rkv_buffer buffers[2];
    uint8_t memory[VALUE_BYTES_MAX];
} spaces[BATCH_MAX];

static uint64_t below(uint64_t limit)
{
    uint64_t bits = chance += 0x9e3779b97f4a7c15;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
    return (bits ^ bits >> 31) % limit;
}

static void plan_get(struct rkv_op *op, struct space *space)
{
    size_t size = space->item->value.size;
    op->flags = (below(4) ? 0 : RKV_IF_CHANGED) | (below(3) ? 0 : RKV_RANGE);
    op->offset = below(size + 3);
    op->length = below(size + 3);
    if (below(2)) {
        size_t room = below(5) ? VALUE_BYTES_MAX : below(size + 1);
        size_t first = below((room < size ? room : size) + 1);
        space->buffers[0] = (struct rkv_buffer){space->memory, first};
        space->buffers[1] = (struct rkv_buffer){space->memory + first, room - first};
        op->buffers = space->buffers;
        op->buffer_count = 2;
    }
}

static void plan_put(struct rkv_op *op, struct space *space)
{
    const uint32_t conditions[] = {0, 0, 0, RKV_IF_ABSENT, RKV_IF_PRESENT, RKV_IF_VERSION};
    op->flags = conditions[below(6)] | (op->ttl_ms || below(2) ? 0 : RKV_KEEP_TTL);
    size_t size = below(25) == 0 ? below(VALUE_BYTES_MAX) : below(below(4) ? 100 : 5000);
    const uint8_t *data = noise + below(VALUE_BYTES_MAX);
    space->whole = (struct rkv_bytes){data, size};
    if (below(3)) {
        op->value = space->whole;
        return;
    }
    size_t first = below(size + 1);
    space->pieces[0] = (struct rkv_bytes){data, first};
    space->pieces[1] = (struct rkv_bytes){data + first, size - first};
    op->pieces = space->pieces;
    op->piece_count = 2;
}

/* A batch may or may not see its own writes, so each key is either read or written in it. */
static void plan(struct rkv_op *op, struct space *space, size_t parity)
{
    const enum rkv_op_kind writes[] = {RKV_OP_PUT,       RKV_OP_PUT,       RKV_OP_PUT,
                                       RKV_OP_INCREMENT, RKV_OP_INCREMENT, RKV_OP_DELETE,
                                       RKV_OP_DELETE,    RKV_OP_EXPIRE};
    size_t index = below(KEYS);
    struct item *item = space->item = &items[index];
    *op = OP(GET, text(item->key), .version = below(3) && item->present ? item->version : 12345);
    if (index % 2 == parity) {
        if (below(4))
            plan_get(op, space);
        else
            op->kind = RKV_OP_EXISTS;
        return;
    }
    op->kind = writes[below(8)];
    op->ttl_ms = below(2) ? 0 : below(9) * DAY_MS;
    op->delta = below(10) ? (int64_t)below(2000) - 1000 : INT64_MAX;
    if (op->kind == RKV_OP_PUT)
        plan_put(op, space);
    else if (op->kind != RKV_OP_INCREMENT && below(3) == 0)
        op->flags = RKV_IF_VERSION;
}

static void check_facts(const struct rkv_result *result, const struct item *item)
{
    assert_int_equal(result->version, item->version);
    assert_int_equal(result->value_size, item->value.size);
    assert_int_equal((result->ttl_ms + DAY_MS / 2) / DAY_MS, item->ttl_days);
    assert_int_equal(result->ttl_ms == 0, item->ttl_days == 0);
}

static void check_read(const struct rkv_op *op, const struct space *space)
{
    const struct item *item = space->item;
    struct rkv_bytes want = item->value;
    if (op->flags & RKV_RANGE) {
        size_t skip = op->offset < want.size ? op->offset : want.size;
        want.data = (const uint8_t *)want.data + skip;
        want.size = op->length < want.size - skip ? op->length : want.size - skip;
    }
    enum rkv_status status = RKV_OK;
    if (!item->present)
        status = RKV_NOT_FOUND;
    else if (op->flags & RKV_IF_CHANGED && op->version == item->version)
        status = RKV_UNCHANGED;
    else if (op->buffers && op->buffers[0].size + op->buffers[1].size < want.size)
        status = RKV_BUFFER_TOO_SMALL;
    EXPECT(status, op->result.status);
    if (item->present)
        check_facts(&op->result, item);
    if (status != RKV_OK || op->kind == RKV_OP_EXISTS)
        want.size = 0;
    struct rkv_bytes got = op->result.value;
    assert_true(same((struct rkv_bytes){op->buffers ? space->memory : got.data, got.size}, want));
}

static enum rkv_status write_outcome(const struct rkv_op *op, const struct item *item, int64_t *sum)
{
    if (op->kind == RKV_OP_INCREMENT) {
        if (item->present && item->value.data != item->digits)
            return RKV_NOT_A_NUMBER;
        int64_t held = item->present ? strtoll(item->digits, NULL, 10) : 0;
        return __builtin_add_overflow(held, op->delta, sum) ? RKV_NOT_A_NUMBER : RKV_OK;
    }
    if (!item->present && op->kind != RKV_OP_PUT)
        return RKV_NOT_FOUND;
    if (!item->present)
        return op->flags & (RKV_IF_PRESENT | RKV_IF_VERSION) ? RKV_CONDITION_FAILED : RKV_OK;
    bool stale = op->flags & RKV_IF_VERSION && op->version != item->version;
    return stale || op->flags & RKV_IF_ABSENT ? RKV_CONDITION_FAILED : RKV_OK;
}

static void apply_write(const struct rkv_op *op, const struct space *space)
{
    struct item *item = space->item;
    int64_t sum = 0;
    enum rkv_status status = write_outcome(op, item, &sum);
    EXPECT(status, op->result.status);
    if (status == RKV_CONDITION_FAILED)
        assert_int_equal(op->result.version, item->present ? item->version : 0);
    if (status != RKV_OK)
        return;
    if (op->kind == RKV_OP_DELETE) {
        item->present = false;
        return;
    }
    assert_true(op->result.version != 0 && op->result.version != item->version);
    if (!item->present || (op->kind != RKV_OP_INCREMENT && !(op->flags & RKV_KEEP_TTL)))
        item->ttl_days = op->ttl_ms / DAY_MS;
    item->present = true;
    item->version = op->result.version;
    if (op->kind == RKV_OP_PUT)
        item->value = space->whole;
    if (op->kind == RKV_OP_INCREMENT) {
        assert_int_equal(op->result.counter, sum);
        snprintf(item->digits, sizeof item->digits, "%" PRId64, sum);
        item->value = text(item->digits);
    }
}

static void run_batch(struct rkv_client *client)
{
    struct rkv_op ops[BATCH_MAX];
    size_t count = 1 + below(BATCH_MAX);
    size_t parity = below(2);
    for (size_t i = 0; i < count; i++)
        plan(&ops[i], &spaces[i], parity);
    enum rkv_status status;
    if (below(3)) {
        status = rkv_run(client, ops, count);
    } else {
        EXPECT(RKV_OK, rkv_submit(client, ops, count, NULL));
        status = rkv_fixture_reap(client).status;
    }
    enum rkv_status first = RKV_OK;
    for (size_t i = 0; i < count; i++) {
        if (ops[i].kind == RKV_OP_GET || ops[i].kind == RKV_OP_EXISTS)
            check_read(&ops[i], &spaces[i]);
        else
            apply_write(&ops[i], &spaces[i]);
        if (first == RKV_OK && ops[i].result.status > RKV_UNCHANGED)
            first = ops[i].result.status;
    }
    EXPECT(first, status);
}

/* Keys begin with their number in two digits, so their order is the array's. */
static void run_scan(struct rkv_client *client, bool ordered)
{
    size_t from = below(KEYS);
    size_t before = below(KEYS);
    struct rkv_scan_options options = {.size = sizeof options,
                                       .flags = ordered ? 0 : RKV_SCAN_ANY_ORDER,
                                       .page_items = (uint32_t)below(20),
                                       .from = text(items[from].key),
                                       .before = text(items[before].key)};
    struct rkv_scan *scan = NULL;
    struct rkv_bytes key;
    struct rkv_result result;
    bool seen[KEYS] = {0};
    enum rkv_status status;
    EXPECT(RKV_OK, rkv_scan_open(client, &options, &scan));
    for (size_t least = 0; (status = rkv_scan_next(scan, &key, &result)) == RKV_OK;) {
        size_t index = 0;
        while (index < KEYS - 1 && !same(key, text(items[index].key)))
            index++;
        assert_true(same(key, text(items[index].key)) && !seen[index] && index >= least);
        seen[index] = true;
        least = ordered ? index : 0;
        check_facts(&result, &items[index]);
        assert_true(same(result.value, items[index].value));
    }
    EXPECT(RKV_NOT_FOUND, status);
    rkv_scan_close(scan);
    for (size_t i = 0; i < KEYS; i++)
        assert_int_equal(seen[i], items[i].present && i >= from && i < before);
}

static void let_one_expire(struct rkv_client *client)
{
    struct item *item = &items[below(KEYS)];
    struct rkv_op op = OP(EXPIRE, text(item->key), .ttl_ms = 1);
    EXPECT(RKV_OK, rkv_run(client, &op, 1));
    item->present = false;
    usleep(2100);
}

static void run_model(const char *flags, bool has_disk, uint64_t rounds)
{
    chance = rkv_test_number("RKV_SEED", (uint64_t)time(NULL));
    print_message("RKV_SEED=%" PRIu64 "\n", chance);
    rkv_fixture_serve(flags);
    noise = rkv_fixture_bytes(2 * VALUE_BYTES_MAX, chance);
    for (size_t i = 0; i < 2 * VALUE_BYTES_MAX; i++)
        noise[i] |= 0x80; /* never a number */
    for (size_t i = 0; i < KEYS; i++) {
        items[i] = (struct item){.value = text("")};
        memset(items[i].key, 'k', i % 8 ? 2 + below(30) : RKV_KEY_BYTES_MAX);
        items[i].key[0] = (char)('0' + i / 10);
        items[i].key[1] = (char)('0' + i % 10);
    }
    struct rkv_client *clients[] = {rkv_client, rkv_fixture_connect(RKV_NO_SPIN)};
    EXPECT(RKV_OK, rkv_register(clients[0], spaces, sizeof spaces));
    for (rounds *= rkv_test_number("RKV_ROUNDS", 1); rounds > 0; rounds--) {
        struct rkv_client *client = clients[below(2)];
        uint64_t pick = below(400);
        if (pick == 0) {
            EXPECT(RKV_OK, rkv_delete_all(client));
            for (size_t i = 0; i < KEYS; i++)
                items[i].present = false;
        } else if (pick < 8) {
            run_scan(client, has_disk);
        } else if (pick < 12) {
            let_one_expire(client);
        } else {
            run_batch(client);
        }
    }
    rkv_close(clients[1]);
    free(noise);
}

TEST(a_server_without_a_disk_is_a_map)
{
    run_model("--memory 32M --when-full refuse", false, on("rdma") ? 300 : 4000);
}

TEST(a_server_with_async_durability_is_a_map)
{
    run_model("--memory 16M --durability async --data-dir @/data --log-size 2M", true,
              on("rdma") ? 100 : 1000);
}

TEST(a_server_with_sync_durability_is_a_map)
{
    run_model("--memory 16M --durability sync --data-dir @/data --log-size 2M", true,
              on("rdma") ? 100 : 400);
}

int main(int argc, char **argv)
{
    rkv_fixture_init(argc, argv);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_server_without_a_disk_is_a_map),
        cmocka_unit_test(a_server_with_async_durability_is_a_map),
        cmocka_unit_test(a_server_with_sync_durability_is_a_map),
    };
    return cmocka_run_group_tests(tests, NULL, rkv_fixture_end);
}
