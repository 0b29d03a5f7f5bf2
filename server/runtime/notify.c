#include "server/runtime/notify.h"

#include <errno.h>
#include <stddef.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "server/runtime/report.h"

#define PATIENCE_S 5

/* Returns an errno value. */
static int send_state(const char *path, const char *state, int passed_fd)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    size_t length = strlen(path);
    if (length >= sizeof address.sun_path)
        return ENAMETOOLONG;
    memcpy(address.sun_path, path, length + 1);
    if (*path == '@')
        address.sun_path[0] = '\0'; /* an abstract name */
    int fd = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    if (fd < 0)
        return errno;
    const struct timeval patience = {.tv_sec = PATIENCE_S};
    union {
        struct cmsghdr aligned;
        char bytes[CMSG_SPACE(sizeof passed_fd)];
    } control = {.bytes = {0}};
    control.aligned = (struct cmsghdr){
        .cmsg_len = CMSG_LEN(sizeof passed_fd), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
    memcpy(control.bytes + CMSG_LEN(0), &passed_fd, sizeof passed_fd);
    const struct msghdr message = {.msg_name = &address,
                                   .msg_namelen =
                                       (socklen_t)(offsetof(struct sockaddr_un, sun_path) + length),
                                   .msg_iov = &(struct iovec){(void *)state, strlen(state)},
                                   .msg_iovlen = 1,
                                   .msg_control = &control,
                                   .msg_controllen = passed_fd < 0 ? 0 : sizeof control};
    int code = 0;
    if (setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &patience, sizeof patience) ||
        sendmsg(fd, &message, MSG_NOSIGNAL) < 0)
        code = errno;
    close(fd);
    return code;
}

enum rkv_status rkv_notify_with(const char *state, int passed_fd, struct rkv_error *error)
{
    const char *path = getenv("NOTIFY_SOCKET");
    int code = path && *path ? send_state(path, state, passed_fd) : 0;
    return code ? rkv_fail_errno(error, RKV_IO, code, "cannot send %s to NOTIFY_SOCKET %.200s",
                                 state, path)
                : RKV_OK;
}

void rkv_notify(const char *state)
{
    struct rkv_error error;
    if (rkv_notify_with(state, -1, &error) != RKV_OK)
        rkv_report(RKV_WARNING, "%s", error.text);
}

bool rkv_is_systemd_service(void)
{
    const char *pid = getenv("SYSTEMD_EXEC_PID");
    return pid && strtol(pid, NULL, 10) == getpid() && getenv("NOTIFY_SOCKET");
}
