/* Linked into a kvserver: its first long send finds the socket full, and later ones find that the
 * peer has read everything. A real peer can do the same between any two system calls. */
#include <errno.h>
#include <poll.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <sys/socket.h>

#define LONG_BYTES 65536
#define PATIENCE_MS 60000

/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */
ssize_t __wrap_send(int fd, const void *bytes, size_t count, int flags);
ssize_t __real_send(int fd, const void *bytes, size_t count, int flags);

ssize_t __wrap_send(int fd, const void *bytes, size_t count, int flags)
{
    static atomic_bool refused;
    if (count >= LONG_BYTES && !atomic_exchange(&refused, true)) {
        (void)fputs("a socket was full\n", stderr);
        errno = EAGAIN;
        return -1;
    }
    ssize_t sent;
    while ((sent = __real_send(fd, bytes, count, flags)) < 0 && errno == EAGAIN &&
           poll(&(struct pollfd){.fd = fd, .events = POLLOUT}, 1, PATIENCE_MS) == 1)
        continue;
    return sent;
}
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */
