#include "server/takeover/control.h"

#include <errno.h>
#include <inttypes.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

#include "common/base/clock.h"
#include "common/base/text.h"
#include "common/base/util.h"

#define SUFFIX ".take-over"
#define MAGIC 0x54564b52 /* "RKVT" */
#define POLL_MS_MAX 1000

struct message_header {
    uint32_t magic, type;
    uint64_t number;
};
_Static_assert(sizeof(struct message_header) == 16, "take-over protocol");

union descriptor_space {
    struct cmsghdr aligned;
    char bytes[CMSG_SPACE(RKV_MESSAGE_DESCRIPTORS_MAX * sizeof(int))];
};

enum rkv_status rkv_control_address(const struct rkv_config *config, struct sockaddr_un *address,
                                    struct rkv_error *error)
{
    *address = (struct sockaddr_un){.sun_family = AF_UNIX};
    if (strlen(config->socket) + sizeof SUFFIX > sizeof address->sun_path)
        return rkv_fail(error, RKV_INVALID, "a take-over needs a --socket of at most %zu bytes",
                        sizeof address->sun_path - sizeof SUFFIX);
    rkv_format(address->sun_path, sizeof address->sun_path, "%s" SUFFIX, config->socket);
    return RKV_OK;
}

struct rkv_control *rkv_control_open(int fd)
{
    struct rkv_control *made = calloc(1, sizeof *made);
    if (made)
        made->fd = fd;
    else
        close(fd);
    return made;
}

void rkv_control_close(struct rkv_control *control)
{
    if (control)
        close(control->fd);
    free(control);
}

enum rkv_status rkv_control_check_peer(struct rkv_control *control, struct rkv_error *error)
{
    struct ucred peer;
    if (getsockopt(control->fd, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof peer}))
        return rkv_fail_errno(error, RKV_IO, errno, "find out who the other process is");
    control->peer = peer.pid;
    if (peer.uid != geteuid())
        return rkv_fail(error, RKV_DENIED,
                        "the other process runs as user %u and this one as %u; run --take-over as "
                        "the server's own user",
                        peer.uid, geteuid());
    return RKV_OK;
}

/* After a call that failed: RKV_OK if it is worth another try. */
static enum rkv_status await(const struct rkv_control *control, short events, uint64_t began_ns,
                             uint64_t ms, struct rkv_error *error)
{
    if (errno == EPIPE || errno == ECONNRESET)
        return rkv_fail(error, RKV_UNAVAILABLE, "it has ended");
    if (errno != EAGAIN && errno != EINTR)
        return rkv_fail_errno(error, RKV_IO, errno, "talk to it");
    uint64_t spent_ms = (rkv_now_ns() - began_ns) / RKV_NS_PER_MS;
    if (spent_ms >= ms)
        return rkv_fail(error, RKV_TIMEOUT, "it has not answered in %" PRIu64 " ms", ms);
    struct pollfd watched = {control->fd, events, 0};
    (void)poll(&watched, 1, (int)rkv_min(ms - spent_ms, POLL_MS_MAX)); /* the next try tells */
    return RKV_OK;
}

enum rkv_status rkv_control_send(struct rkv_control *control, struct rkv_message message,
                                 uint64_t ms, struct rkv_error *error)
{
    RKV_ASSERT(message.fd_count <= RKV_MESSAGE_DESCRIPTORS_MAX);
    struct message_header header = {MAGIC, message.type, message.number};
    struct iovec pieces[] = {{&header, sizeof header},
                             {(void *)message.text.data, message.text.size}};
    struct msghdr whole = {.msg_iov = pieces, .msg_iovlen = RKV_COUNT(pieces)};
    union descriptor_space space = {0};
    if (message.fd_count) {
        size_t bytes = message.fd_count * sizeof(int);
        whole.msg_control = &space;
        whole.msg_controllen = CMSG_SPACE(bytes);
        space.aligned = (struct cmsghdr){
            .cmsg_len = CMSG_LEN(bytes), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
        memcpy(space.bytes + CMSG_LEN(0), message.fds, bytes);
    }
    enum rkv_status status = RKV_OK;
    for (uint64_t began_ns = rkv_now_ns();
         status == RKV_OK && sendmsg(control->fd, &whole, MSG_DONTWAIT | MSG_NOSIGNAL) < 0;)
        status = await(control, POLLOUT, began_ns, ms, error);
    return status;
}

void rkv_control_send_failure(struct rkv_control *control, const struct rkv_error *why)
{
    struct rkv_message message = {RKV_MESSAGE_FAILURE, .text = {why->text, strlen(why->text)}};
    (void)rkv_control_send(control, message, 0, NULL);
}

static enum rkv_status judge(const struct message_header *header, int flags,
                             enum rkv_message_type type, const struct rkv_message *message,
                             struct rkv_error *error)
{
    if (flags & MSG_CTRUNC)
        return rkv_fail(error, RKV_NO_RESOURCES,
                        "there is no room for its descriptors; raise `ulimit -n`");
    if (header->magic == MAGIC && header->type == RKV_MESSAGE_FAILURE)
        return rkv_fail(error, RKV_CANCELLED, "%.*s", (int)message->text.size,
                        (const char *)message->text.data);
    if (header->magic != MAGIC || header->type != type || flags & MSG_TRUNC ||
        (message->fd_count > 0) != (type == RKV_MESSAGE_IMAGE))
        return rkv_fail(error, RKV_PROTOCOL, "it does not follow the protocol of a take-over");
    return RKV_OK;
}

enum rkv_status rkv_control_receive(struct rkv_control *control, enum rkv_message_type type,
                                    uint64_t ms, struct rkv_message *message,
                                    struct rkv_error *error)
{
    struct message_header header = {0};
    struct iovec pieces[] = {{&header, sizeof header}, {control->text, sizeof control->text}};
    union descriptor_space space = {0};
    struct msghdr whole = {.msg_iov = pieces,
                           .msg_iovlen = RKV_COUNT(pieces),
                           .msg_control = &space,
                           .msg_controllen = sizeof space};
    ssize_t got;
    for (uint64_t began_ns = rkv_now_ns();
         (got = recvmsg(control->fd, &whole, MSG_DONTWAIT | MSG_CMSG_CLOEXEC)) < 0;) {
        enum rkv_status status = await(control, POLLIN, began_ns, ms, error);
        if (status != RKV_OK)
            return status;
    }
    *message = (struct rkv_message){type, header.number, {control->text, 0}, control->fds, 0};
    if (whole.msg_controllen && space.aligned.cmsg_type == SCM_RIGHTS) {
        message->fd_count = (space.aligned.cmsg_len - CMSG_LEN(0)) / sizeof(int);
        memcpy(control->fds, space.bytes + CMSG_LEN(0), message->fd_count * sizeof(int));
    }
    if ((size_t)got >= sizeof header)
        message->text.size = (size_t)got - sizeof header;
    else
        header.magic = 0;
    enum rkv_status status = got ? judge(&header, whole.msg_flags, type, message, error)
                                 : rkv_fail(error, RKV_UNAVAILABLE, "it has ended");
    for (size_t i = 0; status != RKV_OK && i < message->fd_count; i++)
        close(control->fds[i]);
    return status;
}
