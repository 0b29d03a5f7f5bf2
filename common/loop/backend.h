/* What loop.c asks of io_uring and of epoll. */
#ifndef RKV_COMMON_LOOP_BACKEND_H
#define RKV_COMMON_LOOP_BACKEND_H

#include <poll.h>
#include <stdint.h>

#include "common/base/error.h"
#include "common/base/list.h"

struct rkv_loop;

struct rkv_watch {
    struct rkv_list node; /* in `ended`, once it has */
    int fd;
    uint32_t events;
    void (*ready)(void *context, uint32_t events); /* NULL once it has ended */
    void *context;
    bool in_kernel; /* an event may still name it, so it cannot be freed */
};

struct rkv_loop_backend {
    /* Returns 0 or an errno value. */
    int (*add)(struct rkv_loop *loop, struct rkv_watch *watch);
    void (*remove)(struct rkv_loop *loop, struct rkv_watch *watch);
    unsigned (*run)(struct rkv_loop *loop, uint64_t timeout_ns);
    void (*close)(struct rkv_loop *loop);
};

struct rkv_loop {
    const struct rkv_loop_backend *backend;
    struct io_uring *ring;
    int epoll_fd;
    struct rkv_list ended;
    char description[96];
};

/* Each sets `backend` and returns 0, or returns an errno value. */
int rkv_loop_use_io_uring(struct rkv_loop *loop);
int rkv_loop_use_epoll(struct rkv_loop *loop);

#endif
