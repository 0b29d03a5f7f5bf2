#include "client/tools/kvctl/import/link.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/socket.h>

#include "common/auth/secret.h"
#include "common/base/clock.h"
#include "common/base/decimal.h"
#include "common/link/tls_stream.h"

/* hiredis moves all that it holds after each KiB that it parses, so it is given little at a time.
 */
#define RECEIVE_BYTES (16 * RKV_KIB)

/* ---- Commands. They are encoded here, since hiredis's printf would take most of the time. */

static void add(struct rkv_redis_link *link, struct rkv_bytes bytes)
{
    link->out_of_memory |= !rkv_import_buffer_add(&link->out, bytes);
}

static void add_head(struct rkv_redis_link *link, char kind, size_t count)
{
    char head[RKV_INTEGER_BYTES + 3] = {kind};
    size_t size = 1 + rkv_format_integer((int64_t)count, head + 1);
    memcpy(head + size, "\r\n", 2);
    add(link, (struct rkv_bytes){head, size + 2});
}

void rkv_redis_word(struct rkv_redis_link *link, struct rkv_bytes word)
{
    add_head(link, '$', word.size);
    add(link, word);
    add(link, (struct rkv_bytes){"\r\n", 2});
}

void rkv_redis_begin(struct rkv_redis_link *link, const char *start, size_t words)
{
    add_head(link, '*', words);
    while (*start) {
        const char *end = strchrnul(start, ' ');
        rkv_redis_word(link, (struct rkv_bytes){start, (size_t)(end - start)});
        start = end + (*end == ' ');
    }
}

static size_t count_words(const char *text)
{
    size_t count = 1;
    for (; *text; text++)
        count += *text == ' ';
    return count;
}

void rkv_redis_send(struct rkv_redis_link *link, const char *command)
{
    rkv_redis_begin(link, command, count_words(command));
}

void rkv_redis_send_with(struct rkv_redis_link *link, const char *start, struct rkv_bytes last)
{
    rkv_redis_begin(link, start, count_words(start) + 1);
    rkv_redis_word(link, last);
}

/* ---- Bytes */

/* `code` is an errno value, or 0 if the server closed it. */
static enum rkv_status fail_lost(struct rkv_redis_link *link, int code)
{
    enum rkv_status status = link->tls ? rkv_tls_check(link->tls, link->error) : RKV_OK;
    if (status != RKV_OK) {
        struct rkv_error cause = *link->error;
        return rkv_fail(link->error, status, "%s: %.300s%s", link->name, cause.text,
                        strstr(cause.text, "--tls-")
                            ? " (for the source, the options begin with --source-tls-)"
                            : "");
    }
    if (!code)
        return rkv_fail(link->error, RKV_UNAVAILABLE, "%s closed the connection", link->name);
    return rkv_fail_errno(link->error, RKV_UNAVAILABLE, code, "%s", link->name);
}

static enum rkv_status send_some(struct rkv_redis_link *link, bool *moved)
{
    if (link->out_of_memory)
        return rkv_import_no_memory(link->error);
    if (link->sent_bytes == link->out.size)
        return RKV_OK;
    struct iovec rest = {link->out.data + link->sent_bytes, link->out.size - link->sent_bytes};
    ssize_t sent = link->tls ? rkv_tls_send(link->tls, &rest, 1)
                             : send(link->context->fd, rest.iov_base, rest.iov_len, MSG_NOSIGNAL);
    if (sent < 0)
        return errno == EAGAIN || errno == EINTR ? RKV_OK : fail_lost(link, errno);
    *moved = true;
    link->sent_bytes += (size_t)sent;
    if (link->sent_bytes == link->out.size)
        link->sent_bytes = link->out.size = 0;
    return RKV_OK;
}

enum rkv_status rkv_redis_push(struct rkv_redis_link *link)
{
    return send_some(link, &(bool){false});
}

static enum rkv_status receive_some(struct rkv_redis_link *link, bool *moved)
{
    char bytes[RECEIVE_BYTES];
    bool shaking_hands = link->tls && !rkv_tls_is_established(link->tls);
    ssize_t got = link->tls ? rkv_tls_receive(link->tls, bytes, sizeof bytes)
                            : recv(link->context->fd, bytes, sizeof bytes, 0);
    if (got < 0 && (errno == EAGAIN || errno == EINTR)) {
        *moved |= shaking_hands && rkv_tls_is_established(link->tls);
        return RKV_OK;
    }
    if (got <= 0)
        return fail_lost(link, got < 0 ? errno : 0);
    *moved = true;
    return redisReaderFeed(link->context->reader, bytes, (size_t)got) == REDIS_OK
               ? RKV_OK
               : rkv_import_no_memory(link->error);
}

static enum rkv_status wait_for_socket(struct rkv_redis_link *link, uint64_t silent_since_ns)
{
    uint64_t waited_ms = (rkv_now_ns() - silent_since_ns) / RKV_NS_PER_MS;
    if (waited_ms >= link->timeout_ms)
        return rkv_fail(link->error, RKV_UNAVAILABLE, "%s has not answered for %u ms", link->name,
                        link->timeout_ms);
    bool sends = link->tls ? rkv_tls_is_backlogged(link->tls) : link->out.size > 0;
    struct pollfd socket = {link->context->fd, (short)(POLLIN | (sends ? POLLOUT : 0)), 0};
    if (poll(&socket, 1, (int)rkv_min(link->timeout_ms - waited_ms, INT32_MAX)) < 0 &&
        errno != EINTR)
        return rkv_fail_errno(link->error, RKV_IO, errno, "wait for %s", link->name);
    return RKV_OK;
}

/* Sends or receives something. */
static enum rkv_status move_bytes(struct rkv_redis_link *link, bool waits)
{
    for (uint64_t began_ns = rkv_now_ns();;) {
        bool moved = false;
        enum rkv_status status = send_some(link, &moved);
        if (status == RKV_OK)
            status = receive_some(link, &moved);
        if (status != RKV_OK || moved)
            return status;
        if ((status = waits ? wait_for_socket(link, began_ns) : RKV_NOT_FOUND) != RKV_OK)
            return status;
    }
}

/* ---- Replies */

enum rkv_status rkv_redis_next(struct rkv_redis_link *link, bool waits, const redisReply **reply)
{
    freeReplyObject(link->reply);
    link->reply = NULL;
    for (;;) {
        void *parsed = NULL;
        if (redisReaderGetReply(link->context->reader, &parsed) != REDIS_OK) {
            (void)rkv_fail(link->error, RKV_PROTOCOL, "%s does not speak Redis's protocol%s (%s)",
                           link->name, link->tls ? "" : ", or needs rediss://",
                           link->context->reader->errstr);
            return RKV_PROTOCOL;
        }
        if (parsed) {
            *reply = link->reply = parsed;
            return RKV_OK;
        }
        enum rkv_status status = move_bytes(link, waits);
        if (status != RKV_OK)
            return status;
    }
}

bool rkv_redis_error_is(const redisReply *reply, const char *start)
{
    return reply->type == REDIS_REPLY_ERROR && strncmp(reply->str, start, strlen(start)) == 0;
}

bool rkv_redis_is_strings(const redisReply *reply)
{
    for (size_t i = 0; i < reply->elements; i++)
        if (reply->element[i]->type != REDIS_REPLY_STRING)
            return false;
    return reply->type == REDIS_REPLY_ARRAY;
}

enum rkv_status rkv_redis_fail_shape(struct rkv_redis_link *link, const char *command)
{
    return rkv_fail(link->error, RKV_PROTOCOL, "%s gave an unexpected reply to %s", link->name,
                    command);
}

static bool may_pass(const redisReply *reply)
{
    static const char *const starts[] = {"MOVED ",   "ASK ",  "TRYAGAIN ",   "CLUSTERDOWN ",
                                         "LOADING ", "BUSY ", "MASTERDOWN ", "ERR max number of"};
    for (size_t i = 0; i < RKV_COUNT(starts); i++)
        if (rkv_redis_error_is(reply, starts[i]))
            return true;
    return false;
}

enum rkv_status rkv_redis_judge(struct rkv_redis_link *link, const char *command,
                                const redisReply *reply, int type)
{
    if (reply->type == type)
        return RKV_OK;
    if (reply->type != REDIS_REPLY_ERROR)
        return rkv_redis_fail_shape(link, command);
    if (rkv_redis_error_is(reply, "NOAUTH"))
        return rkv_fail(link->error, RKV_DENIED,
                        "%s needs a password; give it in $REDISCLI_AUTH or --source-password-file",
                        link->name);
    return rkv_fail(link->error, may_pass(reply) ? RKV_UNAVAILABLE : RKV_UNSUPPORTED,
                    "%s refused %s: %.200s", link->name, command, reply->str);
}

enum rkv_status rkv_redis_expect(struct rkv_redis_link *link, const char *command, int type,
                                 const redisReply **reply)
{
    const redisReply *next;
    enum rkv_status status = rkv_redis_next(link, true, &next);
    if (status != RKV_OK)
        return status;
    if (reply)
        *reply = next;
    return rkv_redis_judge(link, command, next, type);
}

/* ---- Its life */

static enum rkv_status log_in(struct rkv_redis_link *link, const struct rkv_redis_address *address)
{
    /* A server before Redis 6 has no users, but knows the default one's password. */
    bool named = *address->user && strcmp(address->user, "default") != 0;
    if (!named && !*address->password)
        return RKV_OK;
    rkv_redis_begin(link, "AUTH", named ? 3 : 2);
    if (named)
        rkv_redis_word(link, rkv_text_bytes(address->user));
    rkv_redis_word(link, rkv_text_bytes(address->password));
    const redisReply *reply;
    enum rkv_status status = rkv_redis_next(link, true, &reply);
    if (link->out.data)
        rkv_secret_wipe(link->out.data, link->out.capacity);
    if (status != RKV_OK || reply->type == REDIS_REPLY_STATUS)
        return status;
    if (may_pass(reply) || rkv_redis_error_is(reply, "DENIED"))
        return rkv_redis_judge(link, "AUTH", reply, REDIS_REPLY_STATUS);
    /* Other errors are not shown, since some quote the command. */
    return rkv_fail(link->error, RKV_DENIED,
                    rkv_redis_error_is(reply, "ERR AUTH <password> called without")
                        ? "%s has no password, but one was given"
                        : "%s refused the user or the password",
                    link->name);
}

enum rkv_status rkv_redis_open(struct rkv_redis_link *link, const struct rkv_redis_address *address,
                               const struct rkv_redis_endpoint *endpoint, struct rkv_error *error)
{
    *link = (struct rkv_redis_link){.error = error, .timeout_ms = address->timeout_ms};
    (void)rkv_format(link->name, sizeof link->name,
                     strchr(endpoint->host, ':') ? "[%s]:%u" : "%s:%u", endpoint->host,
                     endpoint->port);
    struct timeval timeout = {address->timeout_ms / 1000, address->timeout_ms % 1000 * 1000};
    link->context = redisConnectWithTimeout(endpoint->host, endpoint->port, timeout);
    if (!link->context)
        return rkv_import_no_memory(error);
    if (link->context->err)
        return rkv_fail(error, RKV_UNAVAILABLE, "connect to %s: %s", link->name,
                        link->context->errstr);
    if (fcntl(link->context->fd, F_SETFL, O_NONBLOCK) != 0)
        return rkv_fail_errno(error, RKV_IO, errno, "connect to %s", link->name);
    link->context->reader->maxbuf = 4 * RECEIVE_BYTES;
    enum rkv_status status = address->tls ? rkv_tls_connect(&address->tls_files, link->context->fd,
                                                            endpoint->host, &link->tls, error)
                                          : RKV_OK;
    return status == RKV_OK ? log_in(link, address) : status;
}

void rkv_redis_close(struct rkv_redis_link *link)
{
    freeReplyObject(link->reply);
    rkv_tls_close(link->tls);
    redisFree(link->context);
    free(link->out.data);
    *link = (struct rkv_redis_link){0};
}
