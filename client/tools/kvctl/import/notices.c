#include "client/tools/kvctl/import/notices.h"

/* So that a flood of them does not keep the copying from its turn. */
#define MESSAGES_AT_ONCE_MAX 100000

enum rkv_status rkv_notices_open(struct rkv_redis_server *server,
                                 const struct rkv_redis_address *address)
{
    struct rkv_redis_link *link = &server->notices;
    const redisReply *id;
    enum rkv_status status = rkv_redis_open(link, address, &server->endpoint, server->link.error);
    if (status != RKV_OK)
        return status;
    rkv_redis_send(link, "CLIENT ID");
    if ((status = rkv_redis_expect(link, "CLIENT ID", REDIS_REPLY_INTEGER, &id)) != RKV_OK)
        return status;
    /* RESP2 has notices only as messages to a subscriber, which can be the same connection. */
    rkv_redis_send_with(link, "CLIENT TRACKING ON BCAST REDIRECT",
                        rkv_text_bytes(rkv_number_text((uint64_t)id->integer).text));
    if ((status = rkv_redis_expect(link, "CLIENT TRACKING", REDIS_REPLY_STATUS, NULL)) != RKV_OK)
        return status;
    rkv_redis_send(link, "SUBSCRIBE __redis__:invalidate");
    return rkv_redis_expect(link, "SUBSCRIBE", REDIS_REPLY_ARRAY, NULL);
}

static void note_keys(struct rkv_redis_server *server, const redisReply *keys, unsigned *gaps)
{
    /* A null tells of a flush. On a replica, that is also how loading a snapshot begins. */
    if (!rkv_redis_is_strings(keys)) {
        *gaps |= RKV_NOTICED_REMOVALS | (server->is_replica ? RKV_NOTICED_WRITES : 0);
        return;
    }
    for (size_t i = 0; i < keys->elements; i++) {
        if (rkv_import_keys_bytes(&server->changed) > RKV_NOTICE_BYTES_MAX ||
            !rkv_import_keys_insert(&server->changed, rkv_redis_bytes(keys->element[i]))) {
            rkv_import_keys_clear(&server->changed);
            *gaps |= RKV_NOTICED_REMOVALS | RKV_NOTICED_WRITES;
        }
    }
}

static bool is_message(const redisReply *reply, const char *kind, size_t elements)
{
    return reply->elements == elements &&
           rkv_bytes_equal(rkv_redis_bytes(reply->element[0]), rkv_text_bytes(kind));
}

/* A server sends a write's notice no later than its reply. So the answer to a PING comes after the
 * notices of all writes that were acknowledged before it was sent. */
enum rkv_status rkv_notices_take(struct rkv_redis_server *server, bool all, unsigned *gaps)
{
    struct rkv_redis_link *link = &server->notices;
    if (all)
        rkv_redis_send(link, "PING");
    for (unsigned count = 0; all || count < MESSAGES_AT_ONCE_MAX; count++) {
        const redisReply *reply;
        enum rkv_status status = rkv_redis_next(link, all, &reply);
        if (status == RKV_OK)
            status = rkv_redis_judge(link, "PING", reply, REDIS_REPLY_ARRAY);
        if (status != RKV_OK)
            return status == RKV_NOT_FOUND ? RKV_OK : status;
        if (is_message(reply, "pong", 2))
            break;
        if (!is_message(reply, "message", 3))
            return rkv_redis_fail_shape(link, "SUBSCRIBE");
        note_keys(server, reply->element[2], gaps);
    }
    return RKV_OK;
}
