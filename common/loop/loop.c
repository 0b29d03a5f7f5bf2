#include "common/loop/loop.h"

#include <errno.h>
#include <stdlib.h>

#include "common/base/text.h"
#include "common/loop/backend.h"

enum rkv_status rkv_loop_open(bool try_io_uring, struct rkv_loop **loop, struct rkv_error *error)
{
    struct rkv_loop *made = calloc(1, sizeof *made);
    if (!made)
        return rkv_fail(error, RKV_NO_RESOURCES, "no memory for an event loop");
    rkv_list_init(&made->ended);

    int refusal = try_io_uring ? rkv_loop_use_io_uring(made) : 0;
    if (made->backend) {
        rkv_format(made->description, sizeof made->description, "io_uring");
    } else {
        int code = rkv_loop_use_epoll(made);
        if (code) {
            free(made);
            return rkv_fail_errno(error, RKV_NO_RESOURCES, code, "create an epoll instance");
        }
        struct rkv_error why = {"io_uring is turned off"};
        if (refusal)
            rkv_fail_errno(&why, RKV_UNSUPPORTED, refusal, "io_uring is unavailable");
        rkv_format(made->description, sizeof made->description, "epoll (%s)", why.text);
    }
    *loop = made;
    return RKV_OK;
}

static void free_ended(struct rkv_loop *loop, bool all)
{
    RKV_LIST_EACH (node, &loop->ended) {
        struct rkv_watch *watch = RKV_CONTAINER(node, struct rkv_watch, node);
        if (all || !watch->in_kernel) {
            rkv_list_remove(node);
            free(watch);
        }
    }
}

void rkv_loop_close(struct rkv_loop *loop)
{
    if (!loop)
        return;
    loop->backend->close(loop);
    free_ended(loop, true);
    free(loop);
}

const char *rkv_loop_describe(const struct rkv_loop *loop)
{
    return loop->description;
}

enum rkv_status rkv_loop_watch(struct rkv_loop *loop, int fd, uint32_t events, rkv_watch_fn *ready,
                               void *context, struct rkv_watch **watch, struct rkv_error *error)
{
    struct rkv_watch *made = malloc(sizeof *made);
    if (!made)
        return rkv_fail(error, RKV_NO_RESOURCES, "no memory to watch a descriptor");
    *made = (struct rkv_watch){.fd = fd, .events = events, .ready = ready, .context = context};
    int code = loop->backend->add(loop, made);
    if (code) {
        free(made);
        return rkv_fail_errno(error, RKV_NO_RESOURCES, code, "watch a descriptor");
    }
    *watch = made;
    return RKV_OK;
}

void rkv_loop_unwatch(struct rkv_loop *loop, struct rkv_watch *watch)
{
    if (!watch)
        return;
    watch->ready = NULL;
    rkv_list_append(&loop->ended, &watch->node);
    loop->backend->remove(loop, watch);
}

unsigned rkv_loop_run(struct rkv_loop *loop, uint64_t timeout_ns)
{
    unsigned ran = loop->backend->run(loop, timeout_ns);
    free_ended(loop, false);
    return ran;
}
