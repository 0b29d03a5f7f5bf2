/* Challenges for peers that have no connection yet, as over RDMA. Each is good once, for a while,
 * from the address that it was sent to. One that is out costs a bit of memory, so asking for many
 * does not push out another's. One thread owns the set. */
#ifndef RKV_SERVER_CHALLENGES_H
#define RKV_SERVER_CHALLENGES_H

#include "server/auth/authenticator.h"

#define RKV_CHALLENGE_SECONDS 10
#define RKV_CHALLENGES_OUT_MAX ((uint32_t)1 << 20)

struct rkv_challenges;

/* Free it with free(). */
enum rkv_status rkv_challenges_open(struct rkv_challenges **challenges, struct rkv_error *error);

/* Returns the serial, which is never 0. The peer sends that back with its proof. */
uint64_t rkv_challenges_issue(struct rkv_challenges *challenges, const char *host, uint64_t now_ns,
                              struct rkv_challenge *challenge);

/* Gives what `host` was sent with this serial, or for any other host a challenge that no one was
 * sent. False if it is spent or has expired. */
bool rkv_challenges_recall(const struct rkv_challenges *challenges, uint64_t serial,
                           const char *host, uint64_t now_ns, struct rkv_challenge *challenge);

/* Only after a right proof: serials can be guessed, and one peer must not spend another's. */
void rkv_challenges_spend(struct rkv_challenges *challenges, uint64_t serial);

#endif
