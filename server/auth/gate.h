/* The server's secrets, and what each admits a client to. Any thread may ask. */
#ifndef RKV_SERVER_GATE_H
#define RKV_SERVER_GATE_H

#include "common/auth/secret.h"

#define RKV_WRONG_SECRET "the secret is wrong; use a line of the server's --secret-file"

enum rkv_access {
    RKV_ACCESS_NONE,
    RKV_ACCESS_READ, /* no write, flush or backup */
    RKV_ACCESS_WRITE,
};

struct rkv_gate;

/* Either path may be empty, and both outlive the gate. With no secret, *gate is NULL, which every
 * function here accepts. RKV_INVALID for a file that will not do. */
enum rkv_status rkv_gate_open(const char *path, const char *read_only_path, struct rkv_gate **gate,
                              struct rkv_error *error);
void rkv_gate_close(struct rkv_gate *gate);

/* Reads both files again and reports the outcome. Unless both are good, nothing changes. */
void rkv_gate_reload(struct rkv_gate *gate);

/* If not, every client has RKV_ACCESS_WRITE. This never changes while the server runs. */
static inline bool rkv_gate_required(const struct rkv_gate *gate)
{
    return gate != NULL;
}

/* These two try every secret, whichever matches, and count their failures. *proved is the secret
 * that matched, with which the server proves itself in turn. */
enum rkv_access rkv_gate_check_password(struct rkv_gate *gate, struct rkv_bytes password);
enum rkv_access rkv_gate_check_proof(struct rkv_gate *gate, const char *transport,
                                     const struct rkv_challenge *challenge,
                                     const struct rkv_proof *proof, struct rkv_secret *proved);

/* Appends lines of "name value", and returns their length. */
size_t rkv_gate_stats(struct rkv_gate *gate, char *out, size_t capacity);

#endif
