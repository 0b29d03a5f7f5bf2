/* Waits on descriptors, in io_uring or, where that is denied, in epoll. One thread owns a loop. */
#ifndef RKV_COMMON_LOOP_H
#define RKV_COMMON_LOOP_H

#include <poll.h>
#include <stdbool.h>
#include <stdint.h>

#include "common/base/error.h"

struct rkv_loop;
struct rkv_watch;

/* `events` are poll(2)'s. Watches are edge-triggered: drain the descriptor, or remember to. */
typedef void rkv_watch_fn(void *context, uint32_t events);

enum rkv_status rkv_loop_open(bool try_io_uring, struct rkv_loop **loop, struct rkv_error *error);

/* Accepts NULL. Every watch must have ended. */
void rkv_loop_close(struct rkv_loop *loop);

/* "io_uring", or "epoll" and why. */
const char *rkv_loop_describe(const struct rkv_loop *loop);

enum rkv_status rkv_loop_watch(struct rkv_loop *loop, int fd, uint32_t events, rkv_watch_fn *ready,
                               void *context, struct rkv_watch **watch, struct rkv_error *error);

/* Call it before closing the descriptor, from any callback or none. Accepts a NULL watch. */
void rkv_loop_unwatch(struct rkv_loop *loop, struct rkv_watch *watch);

/* Waits up to `timeout_ns` for events, runs their callbacks, and returns how many ran. */
unsigned rkv_loop_run(struct rkv_loop *loop, uint64_t timeout_ns);

#endif
