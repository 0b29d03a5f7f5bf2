#include "common/verbs/cm.h"

#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <unistd.h>

#include "common/base/text.h"
#include "common/base/util.h"
#include "common/verbs/domain.h"

/* Before Linux 5.12, a fork makes pinned pages copy-on-write, and the adapter goes on using the
 * copy that the parent loses. This fails if the program has registered memory already, and the
 * regions that we own are safe even then. */
static void prepare_for_forks(void)
{
    if (ibv_is_fork_initialized() == IBV_FORK_DISABLED)
        (void)ibv_fork_init();
}

enum rkv_status rkv_cm_open(struct rdma_event_channel **channel, struct rkv_error *error)
{
    int count = 0;
    struct ibv_device **devices = ibv_get_device_list(&count);
    if (devices)
        ibv_free_device_list(devices);
    else if (errno == EMFILE || errno == ENFILE || errno == ENOMEM)
        return rkv_verbs_fail(error, errno, "list RDMA devices", "this machine");
    if (count == 0)
        return rkv_fail(error, RKV_UNSUPPORTED,
                        "this machine has no RDMA device; for an adapter install its driver and "
                        "ibverbs-providers, or " RKV_SOFT_ROCE_HINT);
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    RKV_ASSERT(pthread_once(&once, prepare_for_forks) == 0);

    struct rdma_event_channel *made = rdma_create_event_channel();
    if (!made && (errno == EMFILE || errno == ENFILE || errno == ENOMEM))
        return rkv_verbs_fail(error, errno, "open the RDMA connection manager", "this machine");
    if (!made)
        return rkv_fail_errno(error, RKV_UNSUPPORTED, errno,
                              "cannot open /dev/infiniband/rdma_cm (run `modprobe rdma_ucm`, or "
                              "give a container `--device /dev/infiniband`)");
    enum rkv_status status = rkv_verbs_unblock(made->fd, error);
    if (status != RKV_OK) {
        rdma_destroy_event_channel(made);
        return status;
    }
    *channel = made;
    return RKV_OK;
}

enum rkv_status rkv_cm_next_event(struct rdma_event_channel *channel, struct rdma_cm_event **event,
                                  struct rkv_error *error)
{
    if (rdma_get_cm_event(channel, event) == 0)
        return RKV_OK;
    if (errno == EAGAIN)
        return RKV_NOT_FOUND;
    return rkv_fail_errno(error, RKV_IO, errno, "cannot read RDMA connection events");
}

bool rkv_cm_device_exists(const struct ibv_device *device)
{
    struct ibv_device **devices = ibv_get_device_list(NULL);
    if (!devices)
        return true; /* for all that is known */
    struct ibv_device **each = devices;
    while (*each && *each != device)
        each++;
    bool found = *each;
    ibv_free_device_list(devices);
    return found;
}

void rkv_cm_let_go(struct rdma_cm_id *id)
{
    /* The descriptors stay valid, for librdmacm to close. A failure leaves the removal waiting. */
    int nothing = id->verbs ? open("/dev/null", O_RDONLY | O_CLOEXEC) : -1;
    if (nothing < 0)
        return;
    (void)dup3(nothing, id->verbs->cmd_fd, O_CLOEXEC);
    (void)dup3(nothing, id->verbs->async_fd, O_CLOEXEC);
    close(nothing);
}

static const struct in6_addr *host6(const struct sockaddr *address)
{
    return &((const struct sockaddr_in6 *)(const void *)address)->sin6_addr;
}

static const struct in_addr *host4(const struct sockaddr *address)
{
    return &((const struct sockaddr_in *)(const void *)address)->sin_addr;
}

struct rkv_buffer rkv_cm_host(const struct sockaddr *address)
{
    return address->sa_family == AF_INET6 ? (struct rkv_buffer){(void *)host6(address), 16}
                                          : (struct rkv_buffer){(void *)host4(address), 4};
}

/* Both families keep the port in the same place. */
uint16_t rkv_cm_port(const struct sockaddr *address)
{
    return ntohs(((const struct sockaddr_in *)(const void *)address)->sin_port);
}

struct sockaddr_storage rkv_cm_with_port(const struct sockaddr *address, uint16_t port)
{
    struct sockaddr_storage copy = {0};
    memcpy(&copy, address,
           address->sa_family == AF_INET6 ? sizeof(struct sockaddr_in6)
                                          : sizeof(struct sockaddr_in));
    ((struct sockaddr_in *)&copy)->sin_port = htons(port);
    return copy;
}

bool rkv_cm_same_host(const struct sockaddr *a, const struct sockaddr *b)
{
    return a->sa_family == b->sa_family &&
           memcmp(rkv_cm_host(a).data, rkv_cm_host(b).data, rkv_cm_host(a).size) == 0;
}

bool rkv_cm_is_loopback(const struct sockaddr *address)
{
    if (address->sa_family == AF_INET)
        return ntohl(host4(address)->s_addr) >> 24 == IN_LOOPBACKNET;
    const struct in6_addr *host = host6(address);
    return IN6_IS_ADDR_LOOPBACK(host) ||
           (IN6_IS_ADDR_V4MAPPED(host) && host->s6_addr[12] == IN_LOOPBACKNET);
}

bool rkv_cm_is_wildcard(const struct sockaddr *address)
{
    return address->sa_family == AF_INET ? host4(address)->s_addr == htonl(INADDR_ANY)
                                         : IN6_IS_ADDR_UNSPECIFIED(host6(address));
}

struct rkv_cm_name rkv_cm_name(const struct sockaddr *address)
{
    struct rkv_cm_name name;
    bool six = address->sa_family == AF_INET6;
    if (!inet_ntop(address->sa_family, rkv_cm_host(address).data, name.host, sizeof name.host))
        rkv_format(name.host, sizeof name.host, "unknown");
    rkv_format(name.text, sizeof name.text, "%s%s%s:%u", six ? "[" : "", name.host, six ? "]" : "",
               rkv_cm_port(address));
    return name;
}
