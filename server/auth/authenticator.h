/* The server's secrets, and what each admits a client to. Any thread may ask. */
#ifndef RKV_SERVER_AUTHENTICATOR_H
#define RKV_SERVER_AUTHENTICATOR_H

#include "common/auth/secret.h"

#define RKV_WRONG_SECRET "the secret is wrong; use a line of the server's --secret-file"

enum rkv_access {
    RKV_ACCESS_NONE,
    RKV_ACCESS_READ, /* no write, flush or backup */
    RKV_ACCESS_WRITE,
};

struct rkv_authenticator;

/* Either path may be empty, and both outlive the authenticator. With no secret, *authenticator is
 * NULL, which every function here accepts. RKV_INVALID for a file that will not do. */
enum rkv_status rkv_authenticator_open(const char *path, const char *read_only_path,
                                       struct rkv_authenticator **authenticator,
                                       struct rkv_error *error);
void rkv_authenticator_close(struct rkv_authenticator *authenticator);

/* Reads both files again and reports the outcome. Unless both are good, nothing changes. */
void rkv_authenticator_reload(struct rkv_authenticator *authenticator);

/* If not, every client has RKV_ACCESS_WRITE. This never changes while the server runs. */
static inline bool rkv_authenticator_required(const struct rkv_authenticator *authenticator)
{
    return authenticator != NULL;
}

/* These two try every secret, whichever matches, and count their failures. *proved is the secret
 * that matched, with which the server proves itself in turn. */
enum rkv_access rkv_authenticator_check_password(struct rkv_authenticator *authenticator,
                                                 struct rkv_bytes password);
enum rkv_access rkv_authenticator_check_proof(struct rkv_authenticator *authenticator,
                                              const char *transport,
                                              const struct rkv_challenge *challenge,
                                              const struct rkv_proof *proof,
                                              struct rkv_secret *proved);

/* Appends lines of "name value", and returns their length. */
size_t rkv_authenticator_stats(struct rkv_authenticator *authenticator, char *out, size_t capacity);

#endif
