#include "common/verbs/domain.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/base/util.h"
#include "common/verbs/memlock.h"

enum rkv_status rkv_verbs_fail(struct rkv_error *error, int code, const char *action,
                               const char *device)
{
    code = abs(code);
    if (code == EMFILE || code == ENFILE)
        return rkv_fail(error, RKV_NO_RESOURCES,
                        "cannot %s on %s: out of descriptors; raise `ulimit -n`", action, device);
    /* An adapter's queues are locked memory too, and a limit of zero gives EPERM. */
    if (code == EPERM && rkv_memlock_check(1, NULL) != RKV_OK) {
        (void)rkv_memlock_check(RKV_MIB, error);
        return rkv_fail_within(error, RKV_NO_RESOURCES, "cannot %s on %s", action, device);
    }
    if (code == ENOMEM && rkv_memlock_limited())
        return rkv_fail(error, RKV_NO_RESOURCES,
                        "cannot %s on %s: out of memory, or of locked memory (see `ulimit -l`)",
                        action, device);
    enum rkv_status status = RKV_IO;
    if (code == ENOMEM || code == ENOSPC || code == EAGAIN)
        status = RKV_NO_RESOURCES;
    else if (code == EACCES || code == EPERM)
        status = RKV_DENIED;
    return rkv_fail_errno(error, status, code, "cannot %s on %s", action, device);
}

enum rkv_status rkv_verbs_unblock(int fd, struct rkv_error *error)
{
    int flags = fcntl(fd, F_GETFL);
    if (flags < 0 || fcntl(fd, F_SETFL, flags | O_NONBLOCK) < 0)
        return rkv_fail_errno(error, RKV_IO, errno, "cannot make an RDMA descriptor non-blocking");
    return RKV_OK;
}

enum rkv_status rkv_domain_open(struct ibv_device *device, struct rkv_domain **domain,
                                struct rkv_error *error)
{
    const char *name = ibv_get_device_name(device);
    struct rkv_domain *made = calloc(1, sizeof *made);
    if (!made)
        return rkv_fail(error, RKV_NO_RESOURCES, "out of memory for %s", name);
    made->name = name;
    made->iwarp = device->transport_type == IBV_TRANSPORT_IWARP;

    enum rkv_status status;
    made->context = ibv_open_device(device);
    if (!made->context) {
        status = rkv_verbs_fail(error, errno, "open a context", name);
        goto close_domain;
    }
    int code = ibv_query_device(made->context, &made->limits);
    if (code) {
        status = rkv_verbs_fail(error, code, "query the limits", name);
        goto close_domain;
    }
    made->pd = ibv_alloc_pd(made->context);
    if (!made->pd) {
        status = rkv_verbs_fail(error, errno, "make a protection domain", name);
        goto close_domain;
    }
    status = rkv_verbs_unblock(made->context->async_fd, error);
    if (status != RKV_OK)
        goto close_domain;
    *domain = made;
    return RKV_OK;

close_domain:
    rkv_domain_close(made);
    return status;
}

void rkv_domain_close(struct rkv_domain *domain)
{
    if (!domain)
        return;
    /* These fail only once the device is gone, and closing the context frees what is left. */
    if (domain->pd)
        (void)ibv_dealloc_pd(domain->pd);
    if (domain->context)
        (void)ibv_close_device(domain->context);
    free(domain);
}

void rkv_domain_abandon(struct rkv_domain *domain)
{
    if (!domain)
        return;
    close(domain->context->async_fd);
    close(domain->context->cmd_fd);
    free(domain);
}

enum rkv_status rkv_domain_next_event(struct rkv_domain *domain, struct ibv_async_event *event,
                                      struct rkv_error *error)
{
    if (ibv_get_async_event(domain->context, event) == 0)
        return RKV_OK;
    if (errno == EAGAIN)
        return RKV_NOT_FOUND;
    return rkv_verbs_fail(error, errno, "read events", domain->name);
}
