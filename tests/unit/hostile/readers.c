/* Clients that drive the real lookup, with READs that sample their bytes in any order, at any
 * speed. */
#include <stdlib.h>

#include "client/reader/chunks.h"
#include "client/reader/expiry.h"
#include "client/reader/lookup.h"
#include "tests/unit/hostile/hostile.h"

#define ACTORS 8
#define RECENT_KEYS 8
/* A READ up to this long is sampled byte by byte, and a longer one in this many parts. */
#define PARTS_MAX 256

struct actor {
    struct rkv_reader reader;
    struct rkv_clock_bound bound;
    uint64_t clock_skew_ns;
    struct rkv_lookup lookup;
    struct read read;
    bool in_chunks;
    struct rkv_chunk_walk walk;
    struct rkv_chunk_read chunk;

    /* The READ in flight. */
    uint64_t location;
    uint32_t bytes;
    uint8_t *into;
    unsigned parts, parts_left, pause;
    uint8_t order[PARTS_MAX];

    uint64_t record[RKV_RECORD_BYTES_MAX / 8];
    uint8_t value[VALUE_BYTES_MAX];
};

struct reader_counts reader_counts;
static struct actor *actors;
static const uint8_t *memory;
static struct key *recent[RECENT_KEYS];
static void (*on_unexplained_miss)(struct key *key);

static uint64_t own_clock_ns(const struct actor *actor)
{
    return world_ns() + actor->clock_skew_ns;
}

static void post(struct actor *actor, uint64_t location, uint32_t bytes, void *into)
{
    actor->location = location;
    actor->bytes = bytes;
    actor->into = into;
    actor->parts = actor->parts_left = (unsigned)rkv_min(bytes, PARTS_MAX);
    uint64_t manner = pick(3);
    for (unsigned i = 0; i < actor->parts; i++) {
        unsigned other = manner == 0 ? (unsigned)pick(i + 1) : i;
        actor->order[i] = actor->order[other];
        actor->order[other] = (uint8_t)(manner == 1 ? actor->parts - 1 - i : i);
    }
}

static void finish_value(struct actor *actor, struct rkv_bytes value)
{
    uint64_t expiry_ms = rkv_record_view(actor->record).expiry_ms;
    if (expiry_ms && !rkv_expiry_left_ms(actor->bound, expiry_ms, own_clock_ns(actor))) {
        reader_counts.asks++;
        return;
    }
    reader_counts.hits++;
    reader_counts.warm_hits += actor->lookup.state == RKV_LOOKUP_AWAITS_TOKEN_RECORD;
    reader_counts.long_hits += actor->in_chunks;
    judge_value(&actor->read, value, expiry_ms);
}

static void next_chunk(struct actor *actor)
{
    if (actor->walk.next == actor->walk.end)
        finish_value(actor, (struct rkv_bytes){actor->value, actor->walk.bytes});
    else if (rkv_chunk_peek(&actor->walk, &actor->reader.geometry, &actor->chunk))
        post(actor, actor->chunk.location, actor->chunk.bytes,
             actor->value + actor->chunk.position);
}

static void follow(struct actor *actor, enum rkv_lookup_step step)
{
    const struct rkv_lookup *lookup = &actor->lookup;
    actor->in_chunks = false;
    if (step == RKV_LOOKUP_READ) {
        reader_counts.overflow_reads += lookup->state == RKV_LOOKUP_AWAITS_OVERFLOW;
        post(actor, lookup->location, lookup->bytes, actor->record);
        return;
    }
    reader_counts.retries += lookup->retries;
    reader_counts.detours += lookup->detours > 1;
    reader_counts.asks += step == RKV_LOOKUP_ASK;
    reader_counts.misses += step == RKV_LOOKUP_MISS;
    if (step == RKV_LOOKUP_MISS && !explain_miss(&actor->read))
        on_unexplained_miss(actor->read.key);
    if (step != RKV_LOOKUP_FOUND)
        return;
    struct rkv_record_view record = rkv_record_view(actor->record);
    if (!record.chunked) {
        finish_value(actor, record.body);
    } else if (record.value_bytes > VALUE_BYTES_MAX) {
        violation(actor->read.key, "a length that was never written");
    } else {
        actor->in_chunks = true;
        actor->walk = rkv_chunk_walk(record, 0, record.value_bytes);
        next_chunk(actor);
    }
}

static void complete(struct actor *actor)
{
    if (!actor->in_chunks) {
        follow(actor, rkv_lookup_advance(&actor->lookup, &actor->reader, actor->record));
    } else if (rkv_chunk_valid(&actor->chunk, &actor->reader.geometry, actor->into)) {
        actor->walk.next++;
        next_chunk(actor);
    } else {
        follow(actor, rkv_lookup_retry(&actor->lookup, &actor->reader));
    }
}

static void start(struct actor *actor)
{
    uint64_t kind = pick(8);
    struct key *key =
        kind < 4 ? recent[pick(RECENT_KEYS)] : &keys[pick(kind < 7 ? HOT_KEYS : KEYS)];
    actor->read = begin_read(key);
    follow(actor, rkv_lookup_start(&actor->lookup, &actor->reader, name_of(key)));
}

static void step(struct actor *actor)
{
    if (actor->pause) {
        actor->pause--;
        return;
    }
    if (!actor->parts_left)
        start(actor);
    for (uint64_t parts = pick(2) ? PARTS_MAX : pick(actor->parts); parts && actor->parts_left;
         parts--) {
        size_t part = actor->order[--actor->parts_left];
        size_t from = part * actor->bytes / actor->parts;
        memcpy(actor->into + from, memory + actor->location + from,
               (part + 1) * actor->bytes / actor->parts - from);
        if (!actor->parts_left) {
            complete(actor);
            break;
        }
    }
    /* Now and then a READ hangs, long enough for its memory to be used again. */
    if (pick(actor->in_chunks ? 4 : 32) == 0)
        actor->pause = (unsigned)pick(pick(8) ? 8 : 200);
}

void run_readers(void)
{
    for (uint64_t steps = actors ? pick(5) : 0; steps; steps--)
        step(&actors[pick(ACTORS)]);
}

void attract_readers(struct key *key)
{
    recent[pick(RECENT_KEYS)] = key;
}

void open_readers(const struct rkv_arena *arena, void (*unexplained_miss)(struct key *key))
{
    actors = calloc(ACTORS, sizeof *actors);
    RKV_ASSERT(actors);
    memory = arena->base;
    on_unexplained_miss = unexplained_miss;
    for (size_t i = 0; i < RECENT_KEYS; i++)
        recent[i] = &keys[i];
    for (size_t i = 0; i < ACTORS; i++) {
        struct actor *actor = &actors[i];
        RKV_ASSERT(rkv_reader_open(&actor->reader, &arena->geometry, arena->geometry.depth_min,
                                   i % 2 ? KEYS : 0, NULL) == RKV_OK);
        /* Each has a clock that is days out. */
        actor->clock_skew_ns = pick(1000000) * RKV_NS_PER_S;
        actor->bound = (struct rkv_clock_bound){server_ms(), own_clock_ns(actor)};
    }
}

void close_readers(void)
{
    for (size_t i = 0; i < ACTORS; i++)
        rkv_reader_close(&actors[i].reader);
    free(actors);
    actors = NULL;
}
