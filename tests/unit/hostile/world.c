/* The linker's --wrap sends the store's calls for randomness and time here, so that a seed repeats.
 */
#include "common/base/clock.h"
#include "server/engine/engine.h"
#include "tests/unit/hostile/hostile.h"

static uint64_t chance, now_ns, seeded_ns;
static bool clock_is_real;

/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */
int __wrap_getentropy(void *bytes, size_t count);
int __wrap_clock_gettime(clockid_t clock, struct timespec *time);
int __real_clock_gettime(clockid_t clock, struct timespec *time);

int __wrap_getentropy(void *bytes, size_t count)
{
    for (size_t i = 0; i < count; i++)
        ((uint8_t *)bytes)[i] = (uint8_t)pick(256);
    return 0;
}

int __wrap_clock_gettime(clockid_t clock, struct timespec *time)
{
    if (clock_is_real)
        return __real_clock_gettime(clock, time);
    *time = rkv_timespec(now_ns);
    return 0;
}
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */

void seed_world(uint64_t seed, bool real_clock)
{
    chance = seed;
    clock_is_real = real_clock;
    now_ns = seeded_ns = rkv_round_up(now_ns + 1, RKV_NS_PER_S);
}

uint64_t pick(uint64_t below)
{
    chance = chance * 6364136223846793005U + 1442695040888963407U;
    return (chance >> 32) * below >> 32;
}

void pass_time(uint64_t ns)
{
    now_ns += ns;
}

uint64_t world_ns(void)
{
    return now_ns - seeded_ns;
}

uint64_t server_ms(void)
{
    return rkv_server_ms();
}

/* In place of server/cache/arena_write.c. */
void rkv_arena_write(struct rkv_arena *arena, uint64_t location, const void *bytes, size_t count)
{
    enum {
        PIECES_MAX = 16
    };
    size_t pieces = rkv_min(count, 1 + pick(pick(4) ? 3 : PIECES_MAX)), order[PIECES_MAX] = {0};
    for (size_t i = 0; i < pieces; i++) {
        size_t other = pick(i + 1);
        order[i] = order[other];
        order[other] = i;
    }
    for (size_t i = 0; i < pieces; i++) {
        size_t from = order[i] * count / pieces, to = (order[i] + 1) * count / pieces;
        memcpy(arena->base + location + from, (const uint8_t *)bytes + from, to - from);
        run_readers();
    }
}
