#include <poll.h>
#include <sys/socket.h>

#include "common/link/socket_link.h"
#include "tests/unit/link/pair.h"

static int fds[2];
static struct rkv_link *ends[2];

void rkv_pair_open(struct rkv_link *links[2])
{
    assert_int_equal(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, fds), 0);
    for (int i = 0; i < 2; i++) {
        assert_int_equal(rkv_socket_link_open(fds[i], &ends[i], NULL), RKV_OK);
        links[i] = ends[i];
    }
}

void rkv_pair_wake(int end)
{
    struct pollfd watch = {.fd = fds[end], .events = POLLIN | POLLRDHUP};
    if (poll(&watch, 1, 0) == 1)
        rkv_socket_link_readable(ends[end], watch.revents & (POLLRDHUP | POLLHUP));
}

void rkv_pair_close(int end)
{
    rkv_socket_link_close(ends[end]);
    ends[end] = NULL;
}
