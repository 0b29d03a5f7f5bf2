/* Tells from a stream's first bytes that it has come to the wrong port, and says so in a way that
 * its sender can read. */
#ifndef RKV_COMMON_PROTOCOLS_H
#define RKV_COMMON_PROTOCOLS_H

#include <stdbool.h>

#include "common/base/error.h"

enum rkv_protocol {
    RKV_SPEAKS_UNKNOWN,
    RKV_SPEAKS_NATIVE,
    RKV_SPEAKS_REDIS,
    RKV_SPEAKS_HTTP,
    RKV_SPEAKS_TLS,
};

/* Of a client's or a server's first bytes. Text that is not HTTP counts as Redis's. */
enum rkv_protocol rkv_protocol_of(struct rkv_bytes first);

/* "HTTP", "the Redis protocol". */
const char *rkv_protocol_name(enum rkv_protocol protocol);

/* iWARP runs over TCP, so its clients reach the server's TCP port, which no RDMA listener can
 * share. If `first` is such a client's request, this rejects it in iWARP's own words, naming the
 * `port` where the listener is, or with 0 saying that there is none. */
bool rkv_protocol_redirect_iwarp(int fd, struct rkv_bytes first, uint16_t port);

struct rkv_protocol_refusal {
    char bytes[128 + RKV_ERROR_BYTES];
    size_t size;
};

/* Words that a client of that protocol shows to its user. */
void rkv_protocol_refuse(enum rkv_protocol protocol, enum rkv_status status, const char *why,
                         struct rkv_protocol_refusal *refusal);

/* For the server's port that speaks `own`. If `first` is another known protocol's, this makes a
 * refusal that names the port that the client wants, and returns RKV_PROTOCOL with its words. */
enum rkv_status rkv_protocol_judge(enum rkv_protocol own, struct rkv_bytes first,
                                   struct rkv_protocol_refusal *refusal, struct rkv_error *error);

/* The same, and sends the refusal. */
enum rkv_status rkv_protocol_check(int fd, enum rkv_protocol own, struct rkv_bytes first,
                                   struct rkv_error *error);

#endif
