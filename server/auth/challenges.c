/* A serial is the second of its issue, counted from 1, above a running number. Its challenge is a
 * keyed hash of it and the peer's address, so only whether it is unspent needs keeping. */
#include "server/auth/challenges.h"

#include <sodium.h>
#include <stdlib.h>

#include "common/base/clock.h"
#include "common/base/util.h"

struct rkv_challenges {
    uint8_t key[crypto_auth_hmacsha256_KEYBYTES];
    uint32_t next;
    uint8_t unspent[RKV_CHALLENGES_OUT_MAX / 8];
};

enum rkv_status rkv_challenges_open(struct rkv_challenges **challenges, struct rkv_error *error)
{
    struct rkv_challenges *made = sodium_init() < 0 ? NULL : calloc(1, sizeof *made);
    if (!made)
        return rkv_fail(error, RKV_NO_RESOURCES, "no memory for challenges");
    crypto_auth_hmacsha256_keygen(made->key);
    /* So that an answer meant for an earlier run reads as stale, and not as a wrong secret. */
    made->next = randombytes_random();
    *challenges = made;
    return RKV_OK;
}

static void derive(const struct rkv_challenges *challenges, uint64_t serial, const char *host,
                   struct rkv_challenge *challenge)
{
    crypto_auth_hmacsha256_state state;
    RKV_ASSERT(!crypto_auth_hmacsha256_init(&state, challenges->key, sizeof challenges->key) &&
               !crypto_auth_hmacsha256_update(&state, (const uint8_t *)&serial, sizeof serial) &&
               !crypto_auth_hmacsha256_update(&state, (const uint8_t *)host, strlen(host)) &&
               !crypto_auth_hmacsha256_final(&state, challenge->bytes));
}

static uint32_t second_of(uint64_t now_ns)
{
    return (uint32_t)(now_ns / RKV_NS_PER_S) + 1;
}

static size_t byte_of(uint64_t serial)
{
    return serial % RKV_CHALLENGES_OUT_MAX / 8;
}

static uint8_t bit_of(uint64_t serial)
{
    return (uint8_t)(1U << serial % 8);
}

uint64_t rkv_challenges_issue(struct rkv_challenges *challenges, const char *host, uint64_t now_ns,
                              struct rkv_challenge *challenge)
{
    uint64_t serial = (uint64_t)second_of(now_ns) << 32 | challenges->next++;
    challenges->unspent[byte_of(serial)] |= bit_of(serial);
    derive(challenges, serial, host, challenge);
    return serial;
}

bool rkv_challenges_recall(const struct rkv_challenges *challenges, uint64_t serial,
                           const char *host, uint64_t now_ns, struct rkv_challenge *challenge)
{
    uint32_t age = second_of(now_ns) - (uint32_t)(serial >> 32);
    uint32_t newer = challenges->next - 1 - (uint32_t)serial;
    if (age > RKV_CHALLENGE_SECONDS || newer >= RKV_CHALLENGES_OUT_MAX ||
        !(challenges->unspent[byte_of(serial)] & bit_of(serial)))
        return false;
    derive(challenges, serial, host, challenge);
    return true;
}

void rkv_challenges_spend(struct rkv_challenges *challenges, uint64_t serial)
{
    challenges->unspent[byte_of(serial)] &= (uint8_t)~bit_of(serial);
}
