/* Set-associative, and least-frequently-used within a set. Each set has a count-min sketch of its
 * own, which remembers keys that hold no token too, and which ages by itself, so that no call
 * sweeps the whole cache. A newcomer always gets in, at the cost of the rarest key, so one way of
 * each set in effect serves the keys that are merely recent. */
#include "client/reader/tokens.h"

#include <stdlib.h>

#define WAYS 16
#define COUNTERS 512 /* of four bits */
#define COUNTER_MAX 15
#define PROBES 3
#define AGE_AFTER (WAYS * 24) /* counted uses, after which a set's counts are halved */

struct set {
    uint64_t hashes[WAYS];
    struct rkv_entry tokens[WAYS]; /* place 0: unused */
    uint64_t counters[COUNTERS / 16];
    uint32_t uses;
};

struct rkv_tokens {
    uint64_t set_count;
    struct set sets[];
};

struct rkv_tokens *rkv_tokens_open(uint32_t keys)
{
    size_t set_count = ((size_t)keys + WAYS - 1) / WAYS;
    struct rkv_tokens *tokens = calloc(1, sizeof *tokens + set_count * sizeof(struct set));
    if (tokens)
        tokens->set_count = set_count;
    return tokens;
}

void rkv_tokens_close(struct rkv_tokens *tokens)
{
    free(tokens);
}

/* The hash's high half picks the set, and its low half the counters. */
static struct set *set_of(struct rkv_tokens *tokens, uint64_t hash)
{
    return &tokens->sets[(hash >> 32) * tokens->set_count >> 32];
}

static unsigned probe(uint64_t hash, unsigned number)
{
    return (unsigned)(hash >> number * 9) % COUNTERS;
}

static unsigned counter(const struct set *set, unsigned index)
{
    return set->counters[index / 16] >> index % 16 * 4 & COUNTER_MAX;
}

static unsigned frequency(const struct set *set, uint64_t hash)
{
    unsigned least = COUNTER_MAX;
    for (unsigned i = 0; i < PROBES; i++) {
        unsigned count = counter(set, probe(hash, i));
        least = count < least ? count : least;
    }
    return least;
}

static void count_use(struct set *set, uint64_t hash)
{
    unsigned least = frequency(set, hash);
    if (least == COUNTER_MAX)
        return;
    /* Raising only the lowest counters keeps keys that share one from inflating each other. */
    for (unsigned i = 0; i < PROBES; i++) {
        unsigned index = probe(hash, i);
        if (counter(set, index) == least)
            set->counters[index / 16] += (uint64_t)1 << index % 16 * 4;
    }
    if (++set->uses < AGE_AFTER)
        return;
    set->uses /= 2;
    for (unsigned i = 0; i < COUNTERS / 16; i++)
        set->counters[i] = set->counters[i] >> 1 & 0x7777777777777777;
}

static unsigned way_of(const struct set *set, uint64_t hash)
{
    unsigned way = 0;
    while (way < WAYS && (set->hashes[way] != hash || set->tokens[way].place == 0))
        way++;
    return way;
}

static unsigned victim(const struct set *set)
{
    unsigned chosen = 0;
    unsigned least = COUNTER_MAX + 1;
    for (unsigned way = 0; way < WAYS; way++) {
        if (set->tokens[way].place == 0)
            return way;
        unsigned count = frequency(set, set->hashes[way]);
        if (count < least) {
            least = count;
            chosen = way;
        }
    }
    return chosen;
}

bool rkv_tokens_find(struct rkv_tokens *tokens, uint64_t hash, struct rkv_entry *token)
{
    struct set *set = set_of(tokens, hash);
    count_use(set, hash);
    unsigned way = way_of(set, hash);
    if (way == WAYS)
        return false;
    *token = set->tokens[way];
    return true;
}

void rkv_tokens_keep(struct rkv_tokens *tokens, uint64_t hash, struct rkv_entry token)
{
    struct set *set = set_of(tokens, hash);
    unsigned way = way_of(set, hash);
    if (way == WAYS)
        way = victim(set);
    set->hashes[way] = hash;
    set->tokens[way] = token;
}

void rkv_tokens_drop(struct rkv_tokens *tokens, uint64_t hash)
{
    struct set *set = set_of(tokens, hash);
    unsigned way = way_of(set, hash);
    if (way < WAYS)
        set->tokens[way].place = 0;
}
