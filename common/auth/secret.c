#include "common/auth/secret.h"

#include <sodium.h>

#include "common/base/text.h"
#include "common/base/util.h"

_Static_assert(sizeof(struct rkv_secret) == crypto_auth_hmacsha256_KEYBYTES, "a whole key");
_Static_assert(RKV_PROOF_BYTES == crypto_auth_hmacsha256_BYTES, "a whole tag");

static bool sodium_works;

static void start_sodium(void)
{
    sodium_works = sodium_init() >= 0;
}

enum rkv_status rkv_secret_init(struct rkv_error *error)
{
    /* Only once, since it takes a lock that a child of fork() could find held. */
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    if (pthread_once(&once, start_sodium) != 0 || !sodium_works)
        return rkv_fail(error, RKV_NO_RESOURCES, "libsodium could not start");
    return RKV_OK;
}

struct rkv_secret rkv_secret_derive(struct rkv_bytes text)
{
    struct rkv_secret secret;
    RKV_ASSERT(crypto_hash_sha256(secret.key, text.size ? text.data : "", text.size) == 0);
    return secret;
}

static struct rkv_proof prove(const struct rkv_secret *secret, const char *side,
                              const char *transport, const struct rkv_challenge *challenge)
{
    char message[32 + RKV_CHALLENGE_BYTES];
    size_t used = rkv_format(message, 32, "%s %s ", side, transport);
    memcpy(message + used, challenge->bytes, RKV_CHALLENGE_BYTES);
    struct rkv_proof proof;
    RKV_ASSERT(crypto_auth_hmacsha256(proof.bytes, (const uint8_t *)message,
                                      used + RKV_CHALLENGE_BYTES, secret->key) == 0);
    return proof;
}

struct rkv_proof rkv_secret_prove(const struct rkv_secret *secret, const char *transport,
                                  const struct rkv_challenge *challenge)
{
    return prove(secret, "rdmakv", transport, challenge);
}

struct rkv_proof rkv_secret_prove_server(const struct rkv_secret *secret, const char *transport,
                                         const struct rkv_challenge *challenge)
{
    return prove(secret, "rdmakv server", transport, challenge);
}

void rkv_secret_wipe(void *memory, size_t bytes)
{
    sodium_memzero(memory, bytes);
}
