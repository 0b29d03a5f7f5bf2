#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include "common/link/ring_link.h"
#include "tests/unit/link/pair.h"

static int fds[2];
static struct rkv_link *ends[2];

void rkv_pair_open(struct rkv_link *links[2])
{
    int memory;
    assert_int_equal(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, fds), 0);
    assert_int_equal(rkv_ring_link_create(fds[0], &memory, &ends[0], NULL), RKV_OK);
    assert_int_equal(rkv_ring_link_join(fds[1], memory, &ends[1], NULL), RKV_OK);
    close(memory);
    links[0] = ends[0];
    links[1] = ends[1];
}

void rkv_pair_wake(int end)
{
    struct pollfd watch = {.fd = fds[end], .events = POLLIN | POLLRDHUP};
    if (poll(&watch, 1, 0) == 1)
        rkv_ring_link_readable(ends[end], watch.revents & (POLLRDHUP | POLLHUP));
}

void rkv_pair_close(int end)
{
    if (ends[end])
        close(fds[end]);
    rkv_ring_link_close(ends[end]);
    ends[end] = NULL;
}
