/* One connection to Redis, with pipelining and TLS. hiredis connects it and parses its replies, but
 * does not move the bytes, since Debian 12's has no TLS.
 *
 * RKV_UNAVAILABLE is for what may pass: a lost connection, a server that is loading, or a slot that
 * has moved. After a failure, replies may be left unread, so the link is then closed. */
#ifndef RKV_KVCTL_IMPORT_LINK_H
#define RKV_KVCTL_IMPORT_LINK_H

#include <hiredis/hiredis.h>

#include "client/tools/kvctl/import/address.h"
#include "client/tools/kvctl/import/keys.h"

/* Zeroed, it is closed. */
struct rkv_redis_link {
    char name[272]; /* HOST:PORT, for messages */
    struct rkv_error *error;
    uint32_t timeout_ms; /* of silence */
    redisContext *context;
    struct rkv_tls_stream *tls;
    struct rkv_import_buffer out;
    size_t sent_bytes;
    bool out_of_memory;
    redisReply *reply;
};

/* Connects and logs in. Close it even after a failure. */
enum rkv_status rkv_redis_open(struct rkv_redis_link *link, const struct rkv_redis_address *address,
                               const struct rkv_redis_endpoint *endpoint, struct rkv_error *error);
void rkv_redis_close(struct rkv_redis_link *link);

/* ---- Commands, which are sent while replies are awaited */

/* A command of `words` words. The first ones are `start`, divided at its spaces; the rest must
 * follow through rkv_redis_word(). */
void rkv_redis_begin(struct rkv_redis_link *link, const char *start, size_t words);
void rkv_redis_word(struct rkv_redis_link *link, struct rkv_bytes word);

void rkv_redis_send(struct rkv_redis_link *link, const char *command);
void rkv_redis_send_with(struct rkv_redis_link *link, const char *start, struct rkv_bytes last);

/* Sends what the socket takes at once. */
enum rkv_status rkv_redis_push(struct rkv_redis_link *link);

/* ---- Replies, each of which lasts until the next is asked for */

/* Of any type, errors too. Unless it `waits`, it gives RKV_NOT_FOUND if none has come. */
enum rkv_status rkv_redis_next(struct rkv_redis_link *link, bool waits, const redisReply **reply);

/* Fails unless the reply, or a part of one, has this REDIS_REPLY_ type. An error that is neither
 * passing nor about the login gives RKV_UNSUPPORTED. */
enum rkv_status rkv_redis_judge(struct rkv_redis_link *link, const char *command,
                                const redisReply *reply, int type);

/* Both in one. `reply` may be NULL. */
enum rkv_status rkv_redis_expect(struct rkv_redis_link *link, const char *command, int type,
                                 const redisReply **reply);

/* RKV_PROTOCOL, for a reply of the wrong shape. */
enum rkv_status rkv_redis_fail_shape(struct rkv_redis_link *link, const char *command);

static inline struct rkv_bytes rkv_redis_bytes(const redisReply *reply)
{
    return (struct rkv_bytes){reply->str, reply->len};
}

/* Whether it is an error that begins so. */
bool rkv_redis_error_is(const redisReply *reply, const char *start);

/* Whether it is an array of strings. */
bool rkv_redis_is_strings(const redisReply *reply);

#endif
