#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "common/base/text.h"
#include "tests/unit/hostile/hostile.h"

struct key keys[KEYS];
unsigned violations;

struct rkv_bytes name_of(const struct key *key)
{
    return (struct rkv_bytes){key->name, strlen(key->name)};
}

struct rkv_bytes value_of(const struct state *state)
{
    static uint64_t words[VALUE_BYTES_MAX / 8 + 1];
    if (state->is_counter)
        return (struct rkv_bytes){words, rkv_format((char *)words, 24, "%" PRId64, state->stamp)};
    for (size_t i = 0; i <= state->bytes / 8; i++)
        words[i] = ((uint64_t)state->stamp * 0x9e3779b97f4a7c15U + i) * 0xd6e8feb86659fd93U | 0x80;
    return (struct rkv_bytes){words, state->bytes};
}

void open_oracle(void)
{
    for (size_t i = 0; i < KEYS; i++) {
        keys[i] = (struct key){.visible = 1};
        rkv_format(keys[i].name, sizeof keys[i].name, "key-%zu", i);
        add_state(&keys[i], (struct state){0});
    }
}

void close_oracle(void)
{
    for (size_t i = 0; i < KEYS; i++)
        free(keys[i].states);
}

void add_state(struct key *key, struct state state)
{
    if ((key->count & (key->count - 1)) == 0) {
        struct state *larger = realloc(key->states, (2 * key->count + 1) * sizeof state);
        RKV_ASSERT(larger);
        key->states = larger;
    }
    key->states[key->count++] = state;
}

static bool is_alive(const struct state *state, uint64_t now_ms)
{
    return state->exists && (!state->expiry_ms || now_ms < state->expiry_ms);
}

struct state current_state(const struct key *key)
{
    const struct state *state = &key->states[key->count - 1];
    return is_alive(state, server_ms()) ? *state : (struct state){0};
}

void violation(const struct key *key, const char *what)
{
    if (violations++ == 0)
        (void)fprintf(stderr, "%s, of %s\n", what, key->name);
}

struct read begin_read(struct key *key)
{
    return (struct read){key, key->floor, server_ms()};
}

static bool holds(const struct state *state, struct rkv_bytes value, uint64_t expiry_ms)
{
    return state->exists && state->expiry_ms == expiry_ms &&
           (state->is_counter || state->bytes == value.size) &&
           rkv_bytes_equal(value_of(state), value);
}

void judge_value(const struct read *read, struct rkv_bytes value, uint64_t expiry_ms)
{
    struct key *key = read->key;
    for (size_t i = read->floor; i < key->count; i++) {
        if (!holds(&key->states[i], value, expiry_ms))
            continue;
        if (i >= key->visible)
            violation(key, "an unpublished value");
        if (!is_alive(&key->states[i], read->began_ms))
            violation(key, "an expired value");
        key->floor = rkv_max(key->floor, i);
        return;
    }
    for (size_t i = 0; i < read->floor; i++)
        if (holds(&key->states[i], value, expiry_ms)) {
            violation(key, "a stale value");
            return;
        }
    violation(key, "a value that was never written");
}

bool explain_miss(const struct read *read)
{
    struct key *key = read->key;
    for (size_t i = read->floor; i < key->visible; i++)
        if (!is_alive(&key->states[i], server_ms())) {
            key->floor = rkv_max(key->floor, i);
            return true;
        }
    return false;
}
