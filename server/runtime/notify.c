#include "server/runtime/notify.h"

#include <errno.h>
#include <stddef.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "common/base/error.h"
#include "server/runtime/report.h"

#define PATIENCE_S 5

/* Returns an errno value. */
static int send_state(const char *path, const char *state)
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
    int code = 0;
    if (setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &patience, sizeof patience) ||
        sendto(fd, state, strlen(state), MSG_NOSIGNAL, (const struct sockaddr *)&address,
               (socklen_t)(offsetof(struct sockaddr_un, sun_path) + length)) < 0)
        code = errno;
    close(fd);
    return code;
}

void rkv_notify(const char *state)
{
    const char *path = getenv("NOTIFY_SOCKET");
    int code = path && *path ? send_state(path, state) : 0;
    if (code == 0)
        return;
    struct rkv_error error;
    rkv_fail_errno(&error, RKV_IO, code, "cannot send %s to NOTIFY_SOCKET %.200s", state, path);
    rkv_report(RKV_WARNING, "%s", error.text);
}
