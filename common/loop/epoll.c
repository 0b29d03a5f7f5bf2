#include <errno.h>
#include <limits.h>
#include <sys/epoll.h>
#include <unistd.h>

#include "common/base/clock.h"
#include "common/base/util.h"
#include "common/loop/backend.h"

#define EVENTS_PER_WAIT 128

_Static_assert(EPOLLIN == POLLIN && EPOLLOUT == POLLOUT && EPOLLRDHUP == POLLRDHUP &&
                   EPOLLHUP == POLLHUP && EPOLLERR == POLLERR,
               "events pass through unchanged");

static int add(struct rkv_loop *loop, struct rkv_watch *watch)
{
    struct epoll_event event = {.events = watch->events | EPOLLET, .data.ptr = watch};
    return epoll_ctl(loop->epoll_fd, EPOLL_CTL_ADD, watch->fd, &event) ? errno : 0;
}

static void remove_watch(struct rkv_loop *loop, struct rkv_watch *watch)
{
    RKV_ASSERT(epoll_ctl(loop->epoll_fd, EPOLL_CTL_DEL, watch->fd, NULL) == 0);
}

static unsigned run(struct rkv_loop *loop, uint64_t timeout_ns)
{
    struct epoll_event events[EVENTS_PER_WAIT];
    uint64_t timeout_ms = timeout_ns / RKV_NS_PER_MS + (timeout_ns % RKV_NS_PER_MS != 0);
    int count =
        epoll_wait(loop->epoll_fd, events, EVENTS_PER_WAIT, (int)rkv_min(timeout_ms, INT_MAX));
    RKV_ASSERT(count >= 0 || errno == EINTR);
    unsigned ran = 0;
    for (int i = 0; i < count; i++) {
        struct rkv_watch *watch = events[i].data.ptr;
        if (watch->ready) {
            watch->ready(watch->context, events[i].events);
            ran++;
        }
    }
    return ran;
}

static void close_loop(struct rkv_loop *loop)
{
    close(loop->epoll_fd);
}

int rkv_loop_use_epoll(struct rkv_loop *loop)
{
    static const struct rkv_loop_backend backend = {add, remove_watch, run, close_loop};
    loop->epoll_fd = epoll_create1(EPOLL_CLOEXEC);
    if (loop->epoll_fd < 0)
        return errno;
    loop->backend = &backend;
    return 0;
}
