/* The real reader against the real store, in one thread. Each write to the arena is cut into pieces
 * that land in any order, and between the pieces readers sample their READs' bytes in any order. */
#ifndef RKV_TESTS_HOSTILE_H
#define RKV_TESTS_HOSTILE_H

#include "common/base/util.h"
#include "server/cache/arena.h"

#define KEYS 3000
#define HOT_KEYS 24
#define VALUE_BYTES_MAX (3 * RKV_CHUNK_BYTES)

/* ---- world.c: chance and time, which the store gets from here too */

void seed_world(uint64_t seed, bool real_clock);
uint64_t pick(uint64_t below);
void pass_time(uint64_t ns);

/* Nanoseconds since the world was seeded. */
uint64_t world_ns(void);

uint64_t server_ms(void);

/* ---- oracle.c: what each key has held, and what a read may therefore return */

struct state {
    bool exists, is_counter;
    uint32_t bytes;
    int64_t stamp; /* the counter, or what the value's pattern is made from */
    uint64_t expiry_ms;
};

struct key {
    char name[24];
    struct state *states;
    size_t count;
    size_t floor;   /* the newest that is acknowledged, or that some read has returned */
    size_t visible; /* how many may be seen: the rest are not yet committed */
    bool said_evicted;
};

extern struct key keys[KEYS];
extern unsigned violations;

struct rkv_bytes name_of(const struct key *key);

/* The bytes last until the next call. */
struct rkv_bytes value_of(const struct state *state);

void open_oracle(void);
void close_oracle(void);
void add_state(struct key *key, struct state state);
struct state current_state(const struct key *key);

struct read {
    struct key *key;
    size_t floor;
    uint64_t began_ms;
};

struct read begin_read(struct key *key);
void judge_value(const struct read *read, struct rkv_bytes value, uint64_t expiry_ms);

/* False if nothing that was written explains it. */
bool explain_miss(const struct read *read);
void violation(const struct key *key, const char *what);

/* ---- readers.c */

struct reader_counts {
    uint64_t hits, warm_hits, long_hits, misses, asks, retries, overflow_reads, detours;
};
extern struct reader_counts reader_counts;

/* `unexplained_miss` gets the misses that only an eviction could explain. */
void open_readers(const struct rkv_arena *arena, void (*unexplained_miss)(struct key *key));
void close_readers(void);
void run_readers(void);

/* Makes it likely that the key is read soon. */
void attract_readers(struct key *key);

#endif
