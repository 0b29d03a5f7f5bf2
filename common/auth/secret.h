/* Secret files, and the proof that a peer knows a secret. docs/reference/security.md describes
 * them. */
#ifndef RKV_COMMON_SECRET_H
#define RKV_COMMON_SECRET_H

#include <stdbool.h>

#include "common/base/error.h"

#define RKV_SECRETS_MAX 8
#define RKV_SECRET_FILE_BYTES_MAX 8192
#define RKV_CHALLENGE_BYTES 32
#define RKV_PROOF_BYTES 32

#define RKV_SECRET_NEEDED                                                                          \
    "the server needs a secret; name its file in --secret-file or $RDMAKV_SECRET_FILE"
#define RKV_MAKE_A_SECRET "make a secret with `head -c 24 /dev/urandom | base64`"

/* The key derived from a secret. The secret itself is not kept. */
struct rkv_secret {
    uint8_t key[32];
};

struct rkv_secrets {
    struct rkv_secret list[RKV_SECRETS_MAX];
    unsigned count;
    size_t shortest_bytes;
};

struct rkv_challenge {
    uint8_t bytes[RKV_CHALLENGE_BYTES];
};

struct rkv_proof {
    uint8_t bytes[RKV_PROOF_BYTES];
};

/* One secret to a line, and at least one. RKV_DENIED if the file will not do. The message never
 * quotes it. This also calls rkv_secret_init(). */
enum rkv_status rkv_secrets_read(const char *path, struct rkv_secrets *secrets,
                                 struct rkv_error *error);

/* The first secret of such a file as a string, for a service that needs the password itself. The
 * caller wipes it. */
enum rkv_status rkv_password_read(const char *path, char *password, size_t capacity,
                                  struct rkv_error *error);

/* Readies libsodium, so it comes before the calls below. */
enum rkv_status rkv_secret_init(struct rkv_error *error);

struct rkv_secret rkv_secret_derive(struct rkv_bytes text);

/* A client's proof. `transport` is "rdma", "local" or "tcp", and it is good on no other. So whoever
 * sets up a socket where a client looks for a local server gains nothing that a remote one would
 * take. */
struct rkv_proof rkv_secret_prove(const struct rkv_secret *secret, const char *transport,
                                  const struct rkv_challenge *challenge);

/* A server's proof. No client's is ever the same, so an impostor gains nothing by echoing one. */
struct rkv_proof rkv_secret_prove_server(const struct rkv_secret *secret, const char *transport,
                                         const struct rkv_challenge *challenge);

/* Zeroes memory that held a secret, even if nothing reads it again. */
void rkv_secret_wipe(void *memory, size_t bytes);

#endif
