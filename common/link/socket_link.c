#include "common/link/socket_link.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

#include "common/base/list.h"
#include "common/base/util.h"
#include "common/link/protocols.h"

#define BUFFER_BYTES_MIN ((size_t)4096)
#define BUFFER_BYTES_MAX ((size_t)2 * RKV_SOCKET_FRAME_BYTES_MAX)
#define DESCRIPTORS_PER_MESSAGE 250 /* the kernel takes 253 */

struct buffer {
    uint8_t *bytes;
    size_t capacity, start, end;
};

struct socket_link {
    struct rkv_link link;
    int fd;
    struct rkv_tls_stream *tls; /* or NULL */
    struct buffer in, out;
    size_t peeked_bytes;
    bool readable, hung_up;
    bool accepted; /* this is the server's end */
    uint16_t iwarp_port;
    bool has_had_frame;
    bool filled;                  /* the last read took all the room: a larger buffer would help */
    enum rkv_status read_failure; /* these two are final */
    int write_errno;
    int read_errno;
    const int *passing;
    size_t passing_count;
    int *collected;
    size_t *collected_count;
};

union control {
    struct cmsghdr header;
    uint8_t space[CMSG_SPACE(DESCRIPTORS_PER_MESSAGE * sizeof(int))];
};

static struct socket_link *socket_of(struct rkv_link *link)
{
    return RKV_CONTAINER(link, struct socket_link, link);
}

static size_t held(const struct buffer *buffer)
{
    return buffer->end - buffer->start;
}

/* Makes room for `bytes` more, unless that would pass the limit or memory has run out. */
static bool make_room(struct buffer *buffer, size_t bytes)
{
    size_t kept = held(buffer);
    if (kept == 0)
        buffer->start = buffer->end = 0;
    if (buffer->capacity - buffer->end >= bytes)
        return true;
    if (kept + bytes > BUFFER_BYTES_MAX)
        return false;
    if (buffer->start) {
        memmove(buffer->bytes, buffer->bytes + buffer->start, kept);
        buffer->start = 0;
        buffer->end = kept;
    }
    size_t capacity = rkv_max(buffer->capacity, BUFFER_BYTES_MIN);
    while (capacity < kept + bytes)
        capacity *= 2;
    if (capacity == buffer->capacity)
        return true;
    uint8_t *larger = realloc(buffer->bytes, capacity);
    if (!larger)
        return false;
    buffer->bytes = larger;
    buffer->capacity = capacity;
    return true;
}

static void keep_descriptors(struct socket_link *self, struct msghdr *message)
{
    for (struct cmsghdr *part = CMSG_FIRSTHDR(message); part; part = CMSG_NXTHDR(message, part)) {
        if (part->cmsg_level != SOL_SOCKET || part->cmsg_type != SCM_RIGHTS)
            continue;
        for (size_t at = 0; at + sizeof(int) <= part->cmsg_len - CMSG_LEN(0); at += sizeof(int)) {
            int fd;
            memcpy(&fd, CMSG_DATA(part) + at, sizeof fd);
            if (*self->collected_count < RKV_SOCKET_DESCRIPTORS_MAX)
                self->collected[(*self->collected_count)++] = fd;
            else
                close(fd);
        }
    }
}

static ssize_t receive_with_descriptors(struct socket_link *self, struct iovec room)
{
    union control control;
    struct msghdr message = {.msg_iov = &room,
                             .msg_iovlen = 1,
                             .msg_control = &control,
                             .msg_controllen = sizeof control};
    ssize_t got = recvmsg(self->fd, &message, MSG_CMSG_CLOEXEC);
    if (got < 0)
        return got;
    keep_descriptors(self, &message);
    if (message.msg_flags & MSG_CTRUNC) {
        errno = EMFILE;
        return -1;
    }
    return got;
}

/* Reads once. `missing` is what the first frame still lacks. */
static void receive(struct socket_link *self, size_t missing)
{
    struct buffer *in = &self->in;
    /* The buffer grows with the bytes that arrive, never with the length that a frame claims. */
    size_t wanted = self->filled ? rkv_min(2 * in->capacity, BUFFER_BYTES_MAX) - held(in)
                                 : rkv_min(missing, BUFFER_BYTES_MIN);
    if (!make_room(in, wanted)) {
        self->read_failure = RKV_NO_RESOURCES;
        self->read_errno = ENOMEM;
        return;
    }
    struct iovec room = {in->bytes + in->end, in->capacity - in->end};
    ssize_t got = self->collected ? receive_with_descriptors(self, room)
                  : self->tls     ? rkv_tls_receive(self->tls, room.iov_base, room.iov_len)
                                  : recv(self->fd, room.iov_base, room.iov_len, 0);
    self->filled = got == (ssize_t)room.iov_len;
    if (got > 0) {
        in->end += (size_t)got;
        /* A short read has drained a stream socket, unless descriptors cut it short. */
        self->readable = self->filled || self->hung_up || self->collected ||
                         (self->tls && rkv_tls_has_ended(self->tls));
    } else if (got < 0 && errno == EAGAIN) {
        self->readable = false;
    } else if (got == 0 || errno != EINTR) {
        self->read_errno = got ? errno : 0;
        self->read_failure = self->read_errno == EMFILE ? RKV_NO_RESOURCES : RKV_UNAVAILABLE;
    }
}

/* For a stream that does not begin with a frame. RKV_OK unless it is some known protocol. */
static enum rkv_status explain_other_protocol(struct socket_link *self, struct rkv_error *error)
{
    struct rkv_bytes first = {self->in.bytes + self->in.start, held(&self->in)};
    if (self->accepted) {
        enum rkv_status status =
            self->tls ? rkv_tls_check_protocol(self->tls, first, error)
            : rkv_protocol_redirect_iwarp(self->fd, first, self->iwarp_port)
                ? rkv_fail(error, RKV_UNAVAILABLE,
                           "it is an iWARP client, which needs another port")
                : rkv_protocol_check(self->fd, RKV_SPEAKS_NATIVE, first, error);
        if (status != RKV_OK)
            self->write_errno = EPROTO; /* so that no goodbye follows the refusal */
        return status;
    }
    enum rkv_protocol spoken = rkv_protocol_of(first);
    if (spoken == RKV_SPEAKS_UNKNOWN)
        return RKV_OK;
    return rkv_fail(error, RKV_PROTOCOL,
                    "what listens there speaks %s; kvctl and the rdmakv libraries need kvserver's "
                    "--port, 7477 by default",
                    rkv_protocol_name(spoken));
}

static bool tls_has_failed(const struct socket_link *self)
{
    return self->tls && rkv_tls_check(self->tls, NULL) != RKV_OK;
}

static enum rkv_status peek(struct rkv_link *link, struct rkv_frame *frame, struct rkv_error *error)
{
    struct socket_link *self = socket_of(link);
    for (;;) {
        size_t have = held(&self->in);
        uint32_t need = sizeof(struct rkv_frame_header);
        if (have >= sizeof need)
            memcpy(&need, self->in.bytes + self->in.start, sizeof need);
        bool impossible = need > link->frame_bytes_max || need < sizeof(struct rkv_frame_header);
        enum rkv_status other =
            impossible && !self->has_had_frame ? explain_other_protocol(self, error) : RKV_OK;
        if (other != RKV_OK)
            return other;
        if (impossible)
            return rkv_fail(error, RKV_PROTOCOL,
                            "a frame claims %u bytes; the limits are %zu to %u", need,
                            sizeof(struct rkv_frame_header), link->frame_bytes_max);
        if (have >= need) {
            self->peeked_bytes = need;
            self->has_had_frame = true;
            return rkv_frame_parse((struct rkv_bytes){self->in.bytes + self->in.start, need}, frame,
                                   error);
        }
        if (self->read_failure && tls_has_failed(self))
            return rkv_tls_check(self->tls, error);
        if (self->read_errno)
            return rkv_fail_errno(error, self->read_failure, self->read_errno, "receive");
        if (self->read_failure)
            return rkv_fail(error, self->read_failure, "the peer closed the connection%s",
                            have ? " in the middle of a frame" : "");
        if (!self->readable)
            return RKV_NOT_FOUND;
        receive(self, need - have);
    }
}

static void consume(struct rkv_link *link)
{
    struct socket_link *self = socket_of(link);
    self->in.start += self->peeked_bytes;
    self->peeked_bytes = 0;
}

static void *append(struct rkv_link *link, size_t bytes)
{
    struct socket_link *self = socket_of(link);
    RKV_ASSERT(bytes <= link->frame_bytes_max);
    if (!make_room(&self->out, bytes)) {
        if (held(&self->out) == 0)
            self->write_errno = ENOMEM; /* no room will come by waiting */
        return NULL;
    }
    self->out.end += bytes;
    return self->out.bytes + self->out.end - bytes;
}

/* Descriptors ride on single bytes, of which a frame's header has enough. */
static ssize_t send_descriptors(struct socket_link *self)
{
    size_t count = rkv_min(self->passing_count, DESCRIPTORS_PER_MESSAGE);
    union control control;
    memset(&control, 0, sizeof control);
    control.header.cmsg_level = SOL_SOCKET;
    control.header.cmsg_type = SCM_RIGHTS;
    control.header.cmsg_len = CMSG_LEN(count * sizeof(int));
    memcpy(CMSG_DATA(&control.header), self->passing, count * sizeof(int));
    struct iovec byte = {self->out.bytes + self->out.start, 1};
    struct msghdr message = {.msg_iov = &byte,
                             .msg_iovlen = 1,
                             .msg_control = &control,
                             .msg_controllen = CMSG_SPACE(count * sizeof(int))};
    ssize_t sent = sendmsg(self->fd, &message, MSG_NOSIGNAL);
    if (sent > 0) {
        self->passing += count;
        self->passing_count -= count;
    }
    return sent;
}

static enum rkv_status flush_tls(struct socket_link *self, struct rkv_error *error)
{
    struct buffer *out = &self->out;
    while ((held(out) || rkv_tls_is_backlogged(self->tls)) && !self->write_errno) {
        struct iovec rest = {held(out) ? out->bytes + out->start : NULL, held(out)};
        ssize_t sent = rkv_tls_send(self->tls, &rest, rest.iov_len > 0);
        if (sent >= 0)
            out->start += (size_t)sent;
        else if (errno == EAGAIN)
            break;
        else
            self->write_errno = errno;
    }
    if (!self->write_errno)
        return RKV_OK;
    return tls_has_failed(self) ? rkv_tls_check(self->tls, error)
                                : rkv_fail_errno(error, RKV_UNAVAILABLE, self->write_errno, "send");
}

static enum rkv_status flush(struct rkv_link *link, struct rkv_error *error)
{
    struct socket_link *self = socket_of(link);
    if (self->tls)
        return flush_tls(self, error);
    struct buffer *out = &self->out;
    while (held(out) && !self->write_errno) {
        ssize_t sent = self->passing_count
                           ? send_descriptors(self)
                           : send(self->fd, out->bytes + out->start, held(out), MSG_NOSIGNAL);
        if (sent >= 0)
            out->start += (size_t)sent;
        else if (errno == EAGAIN)
            break;
        else if (errno != EINTR)
            self->write_errno = errno;
    }
    return self->write_errno ? rkv_fail_errno(error, RKV_UNAVAILABLE, self->write_errno, "send")
                             : RKV_OK;
}

static bool backlogged(const struct rkv_link *link)
{
    const struct socket_link *self = (const struct socket_link *)link;
    if (!self->tls)
        return held(&self->out) > 0;
    /* Until the handshake is over, frames wait for the peer's words and not for room. */
    return rkv_tls_is_backlogged(self->tls) ||
           (held(&self->out) > 0 && rkv_tls_is_established(self->tls));
}

enum rkv_status rkv_socket_link_open(int fd, struct rkv_link **link, struct rkv_error *error)
{
    static const struct rkv_link_ops ops = {.peek = peek,
                                            .consume = consume,
                                            .append = append,
                                            .flush = flush,
                                            .backlogged = backlogged};
    struct socket_link *self = calloc(1, sizeof *self);
    if (!self)
        return rkv_fail(error, RKV_NO_RESOURCES, "no memory for a connection");
    self->link.ops = &ops;
    self->link.frame_bytes_max = RKV_SOCKET_FRAME_BYTES_MAX;
    self->fd = fd;
    self->readable = true;
    *link = &self->link;
    return RKV_OK;
}

void rkv_socket_link_mark_accepted(struct rkv_link *link, uint16_t iwarp_port)
{
    socket_of(link)->iwarp_port = iwarp_port;
    socket_of(link)->accepted = true;
}

void rkv_socket_link_encrypt(struct rkv_link *link, struct rkv_tls_stream *tls)
{
    socket_of(link)->tls = tls;
}

void rkv_socket_link_close(struct rkv_link *link)
{
    if (!link)
        return;
    struct socket_link *self = socket_of(link);
    close(self->fd);
    free(self->in.bytes);
    free(self->out.bytes);
    free(self);
}

void rkv_socket_link_readable(struct rkv_link *link, bool hung_up)
{
    socket_of(link)->readable = true;
    socket_of(link)->hung_up |= hung_up;
}

static void trim(struct buffer *buffer)
{
    if (held(buffer))
        return;
    free(buffer->bytes);
    *buffer = (struct buffer){0};
}

void rkv_socket_link_trim(struct rkv_link *link)
{
    struct socket_link *self = socket_of(link);
    trim(&self->in);
    trim(&self->out);
    self->filled &= self->in.capacity > 0;
}

void rkv_socket_link_pass(struct rkv_link *link, const int *fds, size_t count)
{
    socket_of(link)->passing = fds;
    socket_of(link)->passing_count = count;
}

void rkv_socket_link_collect(struct rkv_link *link, int *fds, size_t *count)
{
    socket_of(link)->collected = fds;
    socket_of(link)->collected_count = count;
}
