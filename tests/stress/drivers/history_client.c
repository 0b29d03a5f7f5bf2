/* Makes seeded random calls on a few keys, and writes down each with its times.
 *
 *   history_client URL FILE CLIENT SEED ROUND DURATION_MS CALLS TIMEOUT_MS FEATURES
 *
 * It prints "ready", and begins at the next line of input. At a second line it makes a last few
 * calls. The keys are "c" or "r", ROUND, ":" and a number under 80. FEATURES may hold these words:
 *
 *   long, ttl, flush   it makes such calls too
 *   lasting            half of the TTLs are long enough to span a failover
 *   reads              it only reads, and so has no reason to leave a deposed server
 *   steady             it keeps the same pace until its input ends, and writes each call at once
 *   sweep              it only reads each key once, and fails unless each read is served */
#include <inttypes.h>
#include <poll.h>
#include <stdlib.h>

#include "common/base/clock.h"
#include "common/format/layout.h"
#include "tests/stress/drivers/call.h"
#include "tests/support/drivers/pattern.h"

/* Hot keys are fought over. Quiet ones are read often and live long enough to be moved. Cold ones
 * are left alone for long enough to be evicted. */
#define HOT_KEYS 4
#define QUIET_KEYS 12
#define KEYS 80

#define BURST_CALLS 16
#define CLOSING_CALLS 64
#define LASTING_TTL_MS 4000
#define STEADY_NS_MAX (1800 * RKV_NS_PER_S)

struct actor {
    uint64_t number, random, round, puts;
    uint64_t connect_ns;
    bool long_values, ttls, lasting_ttls, flushes, only_reads;
    uint64_t versions[KEYS]; /* as last seen */
};

static uint64_t below(struct actor *actor, uint64_t limit)
{
    return pattern_next(&actor->random) % limit;
}

/* No two puts of a round have the same. */
static int64_t new_value(struct actor *actor, uint64_t key)
{
    uint64_t length = CALL_VALUE_BYTES_MIN + below(actor, below(actor, 4) ? 200 : 6000);
    if (actor->long_values && key < HOT_KEYS + 2 && below(actor, 5) == 0)
        length = RKV_INLINE_BYTES_MAX + below(actor, 2 * RKV_CHUNK_BYTES);
    return (int64_t)((++actor->puts << 8 | actor->number) << CALL_LENGTH_BITS | length);
}

static void choose_write(struct actor *actor, uint64_t key, struct call *call)
{
    bool counter = call->key[0] == 'c';
    uint64_t roll = below(actor, 100);
    if (actor->ttls && below(actor, 3) == 0)
        call->ttl_ms = 1 + below(actor, key < HOT_KEYS ? 8 : 200);
    if (call->ttl_ms && actor->lasting_ttls && below(actor, 2))
        call->ttl_ms += below(actor, LASTING_TTL_MS);

    if (roll < 12) {
        call->op = "delete";
        call->ttl_ms = 0;
    } else if (roll < 24 && actor->ttls) {
        call->op = "expire";
    } else if (roll < 85 && counter) {
        call->op = "add";
        call->value = (int64_t)below(actor, 1000) - 300;
        return;
    } else {
        call->op = "put";
        call->value = new_value(actor, key);
        if (below(actor, 4) == 0) {
            call->condition = below(actor, 2) ? "absent" : "present";
            return;
        }
    }
    if (actor->versions[key] && below(actor, 3) == 0) {
        call->condition = "version";
        call->version = actor->versions[key];
    }
}

static struct call read_of(const struct actor *actor, uint64_t key)
{
    struct call call = {.op = "get", .condition = "always"};
    snprintf(call.key, sizeof call.key, "%c%" PRIu64 ":%" PRIu64, key % 4 == 3 ? 'c' : 'r',
             actor->round, key);
    return call;
}

/* Returns the key's number. */
static uint64_t choose(struct actor *actor, struct call *call)
{
    uint64_t roll = below(actor, 100), key, writes_percent;
    if (roll < 55) {
        key = below(actor, HOT_KEYS);
        writes_percent = 40;
    } else if (roll < 93) {
        key = HOT_KEYS + below(actor, QUIET_KEYS);
        writes_percent = 4;
    } else {
        key = HOT_KEYS + QUIET_KEYS + below(actor, KEYS - HOT_KEYS - QUIET_KEYS);
        writes_percent = 40;
    }
    *call = read_of(actor, key);
    if (actor->only_reads)
        return key;
    if (actor->flushes && below(actor, 300) == 0)
        call->op = "flush";
    else if (below(actor, 100) < writes_percent)
        choose_write(actor, key, call);
    return key;
}

static void record(FILE *out, const struct actor *actor, const struct call *call,
                   uint64_t called_ns, uint64_t returned_ns)
{
    fprintf(out,
            "{\"client\":%" PRIu64 ",\"call\":%" PRIu64 ",\"return\":%" PRIu64
            ",\"op\":\"%s\",\"key\":\"%s\",\"if\":\"%s\",\"value\":%" PRId64 ",\"version\":%" PRIu64
            ",\"ttl_ms\":%" PRIu64 ",\"connect_ns\":%" PRIu64 ",",
            actor->number, called_ns, returned_ns, call->op, call->key, call->condition,
            call->value, call->version, call->ttl_ms, actor->connect_ns);
    call_print_outcome(out, call);
    fputs("}\n", out);
}

static void act(struct actor *actor, struct rkv_client *client, FILE *out)
{
    struct call call;
    uint64_t key = choose(actor, &call), called_ns = rkv_now_ns();
    call_make(client, &call);
    record(out, actor, &call, called_ns, rkv_now_ns());
    if (call.got_version)
        actor->versions[key] = call.got_version;
}

/* Bursts keep to a timetable, so that fast transports overlap slow ones to the end. */
static void act_by_timetable(struct actor *actor, struct rkv_client *client, FILE *out,
                             uint64_t duration_ns, uint64_t calls)
{
    uint64_t began_ns = rkv_now_ns();
    for (uint64_t made = 0; made < calls && rkv_now_ns() < began_ns + duration_ns; made++) {
        if (made % BURST_CALLS == 0) {
            struct timespec due = rkv_timespec(began_ns + duration_ns * made / calls);
            clock_nanosleep(CLOCK_BOOTTIME, TIMER_ABSTIME, &due, NULL);
        }
        act(actor, client, out);
    }
    /* However slow the machine, each client sees what a pause or a crash has left. */
    RKV_ASSERT(getchar() == '\n');
    for (int i = 0; i < CLOSING_CALLS; i++)
        act(actor, client, out);
}

static void act_steadily(struct actor *actor, struct rkv_client *client, FILE *out,
                         uint64_t burst_ns)
{
    uint64_t end_ns = rkv_now_ns() + STEADY_NS_MAX;
    struct pollfd input = {.fd = 0, .events = POLLIN};
    while (poll(&input, 1, 0) == 0) {
        RKV_ASSERT(rkv_now_ns() < end_ns);
        struct timespec due = rkv_timespec(rkv_now_ns() + burst_ns);
        for (int i = 0; i < BURST_CALLS; i++) {
            act(actor, client, out);
            RKV_ASSERT(fflush(out) == 0);
        }
        clock_nanosleep(CLOCK_BOOTTIME, TIMER_ABSTIME, &due, NULL);
    }
}

static void sweep(const struct actor *actor, struct rkv_client *client, FILE *out)
{
    for (uint64_t key = 0; key < KEYS; key++) {
        struct call call = read_of(actor, key);
        uint64_t called_ns = rkv_now_ns();
        call_make(client, &call);
        record(out, actor, &call, called_ns, rkv_now_ns());
        if (strcmp(call.status, "refused") == 0) {
            fprintf(stderr, "get %s: %s\n", call.key, rkv_last_error());
            _Exit(1);
        }
    }
}

static uint64_t number(const char *text)
{
    char *end;
    uint64_t value = strtoull(text, &end, 10);
    RKV_ASSERT(end != text && *end == '\0');
    return value;
}

int main(int argc, char **argv)
{
    RKV_ASSERT(argc == 10);
    struct actor actor = {.number = number(argv[3]), .round = number(argv[5])};
    actor.random = number(argv[4]) ^ actor.number << 56 ^ actor.round << 32;
    actor.long_values = strstr(argv[9], "long");
    actor.ttls = strstr(argv[9], "ttl");
    actor.lasting_ttls = strstr(argv[9], "lasting");
    actor.only_reads = strstr(argv[9], "reads");
    actor.flushes = strstr(argv[9], "flush");
    uint64_t duration_ns = number(argv[6]) * RKV_NS_PER_MS, calls = number(argv[7]);
    uint64_t dialled_ns = rkv_now_ns();
    struct rkv_client *client = call_connect(argv[1], (uint32_t)number(argv[8]));
    actor.connect_ns = rkv_now_ns() - dialled_ns;
    FILE *out = fopen(argv[2], "w");
    RKV_ASSERT(out && calls);
    RKV_ASSERT(puts("ready") >= 0 && fflush(stdout) == 0 && getchar() == '\n');

    if (strstr(argv[9], "sweep"))
        sweep(&actor, client, out);
    else if (strstr(argv[9], "steady"))
        act_steadily(&actor, client, out, duration_ns * BURST_CALLS / calls);
    else
        act_by_timetable(&actor, client, out, duration_ns, calls);
    rkv_close(client);
    RKV_ASSERT(!ferror(out) && fclose(out) == 0);
    return 0;
}
