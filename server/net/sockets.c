#include "server/net/sockets.h"

#include <errno.h>
#include <fcntl.h>
#include <netinet/tcp.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include "common/base/clock.h"
#include "common/base/text.h"
#include "common/verbs/cm.h"
#include "server/auth/local_users.h"
#include "server/net/descriptors.h"
#include "server/runtime/report.h"

#define BACKLOG 4096

/* A killed server's io_uring holds its sockets open after the process is gone: for a moment, or for
 * seconds if the kernel must first tear down RDMA connections whose peers do not answer. */
#define IN_USE_TRIES 1000
#define IN_USE_QUIET_TRIES 100
#define IN_USE_PAUSE_MS 10

/* A host that has died is noticed after about a minute of silence. */
#define KEEPALIVE_IDLE_S 30
#define KEEPALIVE_INTERVAL_S 10
#define KEEPALIVE_PROBES 3

struct listener {
    struct rkv_sockets *sockets;
    int fd;
    enum rkv_transport_kind via;
    const struct rkv_frontend *frontend;
    struct rkv_watch *watch;
    bool backed_up; /* accept() failed with peers still waiting */
};

struct rkv_sockets {
    struct listener listeners[2 * RKV_ADDRESSES_MAX + 1];
    unsigned count;
    const char *path;
    bool shares_path; /* with another server, which may go on using it */
    const struct rkv_config *config;
    const struct rkv_image *image;
    int spare_fd; /* given up to turn a peer away when descriptors run out */
    struct rkv_worker *const *workers;
    unsigned worker_count, next_worker;
    struct rkv_poller poller;
    enum rkv_status status;
    struct rkv_error *error;
};

enum rkv_status rkv_sockets_open(const struct rkv_config *config, const struct rkv_image *image,
                                 struct rkv_sockets **sockets, struct rkv_error *error)
{
    struct rkv_sockets *made = calloc(1, sizeof *made);
    if (!made)
        return rkv_fail(error, RKV_NO_RESOURCES, "no memory for the listening sockets");
    made->config = config;
    made->image = image;
    made->spare_fd = -1;
    *sockets = made;
    return RKV_OK;
}

static int set_option(int fd, int level, int name, int value)
{
    return setsockopt(fd, level, name, &value, sizeof value);
}

/* Removes the socket at this address if nothing listens there. */
static void remove_if_dead(const struct sockaddr_un *address)
{
    struct stat status;
    int probe = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (probe < 0)
        return;
    if (lstat(address->sun_path, &status) == 0 && S_ISSOCK(status.st_mode) &&
        connect(probe, (const struct sockaddr *)address, sizeof *address) && errno == ECONNREFUSED)
        (void)unlink(address->sun_path); /* if it stays, bind() says so */
    close(probe);
}

/* Accepted sockets inherit these. */
static int set_tcp_options(int fd, int family)
{
    return set_option(fd, SOL_SOCKET, SO_REUSEADDR, 1) ||
           set_option(fd, SOL_SOCKET, SO_KEEPALIVE, 1) ||
           set_option(fd, IPPROTO_TCP, TCP_NODELAY, 1) ||
           set_option(fd, IPPROTO_TCP, TCP_KEEPIDLE, KEEPALIVE_IDLE_S) ||
           set_option(fd, IPPROTO_TCP, TCP_KEEPINTVL, KEEPALIVE_INTERVAL_S) ||
           set_option(fd, IPPROTO_TCP, TCP_KEEPCNT, KEEPALIVE_PROBES) ||
           (family == AF_INET6 && set_option(fd, IPPROTO_IPV6, IPV6_V6ONLY, 1));
}

/* These two return 0 or an errno value. */
static int open_listener(const void *address, socklen_t bytes, int *listener)
{
    int family = ((const struct sockaddr *)address)->sa_family;
    int fd = socket(family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (fd < 0)
        return errno;
    int code = family != AF_UNIX && set_tcp_options(fd, family) ? errno : EADDRINUSE;
    for (int tries = 0; code == EADDRINUSE && tries < IN_USE_TRIES; tries++) {
        struct timespec pause = rkv_timespec(tries ? IN_USE_PAUSE_MS * RKV_NS_PER_MS : 0);
        if (tries)
            (void)nanosleep(&pause, NULL); /* cut short, it only tries sooner */
        if (tries == IN_USE_QUIET_TRIES)
            rkv_report(
                RKV_WARNING,
                "an address is taken; waiting up to %d s, in case a killed server still has it",
                IN_USE_TRIES * IN_USE_PAUSE_MS / 1000);
        if (family == AF_UNIX)
            remove_if_dead(address);
        code = bind(fd, address, bytes) ? errno : 0;
    }
    if (!code && listen(fd, BACKLOG))
        code = errno;
    if (code)
        close(fd);
    else
        *listener = fd;
    return code;
}

static int listen_at(struct rkv_sockets *sockets, const struct rkv_frontend *frontend,
                     const void *address, socklen_t bytes)
{
    int family = ((const struct sockaddr *)address)->sa_family;
    int fd = rkv_image_copy_listener(sockets->image, address);
    sockets->shares_path |= fd >= 0 && family == AF_UNIX;
    int code = fd < 0 ? open_listener(address, bytes, &fd) : 0;
    if (!code)
        sockets->listeners[sockets->count++] =
            (struct listener){.sockets = sockets,
                              .frontend = frontend,
                              .fd = fd,
                              .via = family == AF_UNIX ? RKV_VIA_LOCAL : RKV_VIA_TCP};
    return code;
}

enum rkv_status rkv_sockets_listen_tcp(struct rkv_sockets *sockets,
                                       const struct rkv_frontend *frontend,
                                       struct sockaddr_storage address, uint16_t port,
                                       const char *flag, struct rkv_error *error)
{
    if (address.ss_family == AF_INET6)
        ((struct sockaddr_in6 *)&address)->sin6_port = htons(port);
    else
        ((struct sockaddr_in *)&address)->sin_port = htons(port);
    struct rkv_cm_name name = rkv_cm_name((const struct sockaddr *)&address);
    int code = listen_at(sockets, frontend, &address, sizeof address);
    if (code == EADDRINUSE)
        return rkv_fail(error, RKV_BUSY,
                        "the port of %s is in use; stop the other server, or choose another %s",
                        name.text, flag);
    if (code == EADDRNOTAVAIL || code == EAFNOSUPPORT)
        return rkv_fail(error, RKV_UNSUPPORTED,
                        "%s is not an address of this machine; give --bind one that `ip address` "
                        "lists",
                        name.host);
    return code ? rkv_fail_errno(error, RKV_IO, code, "listen on %s", name.text) : RKV_OK;
}

enum rkv_status rkv_sockets_listen_unix(struct rkv_sockets *sockets,
                                        const struct rkv_frontend *frontend, const char *path,
                                        struct rkv_error *error)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    if (strlen(path) >= sizeof address.sun_path)
        return rkv_fail(error, RKV_INVALID,
                        "the socket's path %s is over %zu bytes; choose a shorter --socket", path,
                        sizeof address.sun_path - 1);
    memcpy(address.sun_path, path, strlen(path));
    int code = listen_at(sockets, frontend, &address, sizeof address);
    if (code == EADDRINUSE)
        return rkv_fail(
            error, RKV_BUSY,
            "%s is in use by another server, or is not a socket; choose another --socket", path);
    if (code)
        return rkv_fail_errno(error, RKV_IO, code, "listen on --socket %s", path);
    sockets->path = path;
    return RKV_OK;
}

static void refuse(const struct listener *listener, int fd, enum rkv_status status, const char *why)
{
    *listener->frontend->refusals += status == RKV_NO_RESOURCES;
    listener->frontend->refuse(fd, status, why);
}

/* False if it has refused the peer, and closed `fd`. */
static bool admit(const struct listener *listener, int fd, const char *name)
{
    const struct rkv_config *config = listener->sockets->config;
    struct rkv_error why;
    enum rkv_status status = rkv_descriptors_admit(config, fd, &why);
    if (status == RKV_OK && listener->via == RKV_VIA_TCP)
        status = rkv_local_users_admit(config, fd, &why);
    if (status == RKV_OK)
        return true;
    /* One that left without a word only wanted to know whether the port is open. */
    bool probe = status == RKV_NOT_FOUND && recv(fd, &(char){0}, 1, MSG_PEEK) <= 0;
    rkv_report(probe ? RKV_DEBUG : RKV_WARNING, "refusing %s: %s", name, why.text);
    refuse(listener, fd, status == RKV_NOT_FOUND ? RKV_DENIED : status, why.text);
    return false;
}

static void hand_over(struct listener *listener, int fd, const struct sockaddr_storage *address)
{
    struct rkv_sockets *sockets = listener->sockets;
    char name[sizeof((struct rkv_peer *)NULL)->name];
    struct ucred credentials = {0};
    socklen_t bytes = sizeof credentials;
    if (listener->via == RKV_VIA_TCP)
        rkv_format(name, sizeof name, "%s://%s", listener->frontend->scheme,
                   rkv_cm_name((const struct sockaddr *)address).text);
    else if (getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &credentials, &bytes) == 0)
        rkv_format(name, sizeof name, "local process %d", credentials.pid);
    else
        rkv_format(name, sizeof name, "a local process");
    if (!admit(listener, fd, name))
        return;
    sockets->next_worker = (sockets->next_worker + 1) % sockets->worker_count;
    listener->frontend->accept(listener->frontend, sockets->workers[sockets->next_worker], fd,
                               listener->via, name);
}

/* Returns 0 if it turned a peer away, or else an errno value. */
static int turn_away(struct listener *listener)
{
    static const char why[] = "the server is out of file descriptors; raise its `ulimit -n`";
    struct rkv_sockets *sockets = listener->sockets;
    close(sockets->spare_fd);
    sockets->spare_fd = -1;
    int fd = accept4(listener->fd, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
    if (fd < 0)
        return errno;
    rkv_report(RKV_WARNING, "refusing a connection: %s", why);
    refuse(listener, fd, RKV_NO_RESOURCES, why);
    return 0;
}

static void accept_all(void *context, uint32_t events)
{
    (void)events;
    struct listener *listener = context;
    struct rkv_sockets *sockets = listener->sockets;
    int code = 0;
    for (int i = 0; i < 2 * BACKLOG && (!code || code == ECONNABORTED || code == EINTR); i++) {
        if (sockets->spare_fd < 0)
            sockets->spare_fd = fcntl(listener->fd, F_DUPFD_CLOEXEC, 0);
        struct sockaddr_storage address;
        socklen_t bytes = sizeof address;
        int fd = accept4(listener->fd, (struct sockaddr *)&address, &bytes,
                         SOCK_NONBLOCK | SOCK_CLOEXEC);
        code = fd < 0 ? errno : 0;
        if (fd >= 0)
            hand_over(listener, fd, &address);
        else if ((code == EMFILE || code == ENFILE) && sockets->spare_fd >= 0)
            code = turn_away(listener);
    }
    listener->backed_up = code != EAGAIN;
}

static void tick(struct rkv_poller *poller)
{
    struct rkv_sockets *sockets = RKV_CONTAINER(poller, struct rkv_sockets, poller);
    for (unsigned i = 0; i < sockets->count; i++)
        if (sockets->listeners[i].backed_up)
            accept_all(&sockets->listeners[i], POLLIN);
}

static void start(void *context)
{
    struct rkv_sockets *sockets = context;
    sockets->poller.tick = tick;
    sockets->spare_fd = fcntl(sockets->listeners[0].fd, F_DUPFD_CLOEXEC, 0);
    rkv_worker_add_poller(sockets->workers[0], &sockets->poller);
    for (unsigned i = 0; i < sockets->count && sockets->status == RKV_OK; i++) {
        struct listener *listener = &sockets->listeners[i];
        sockets->status = rkv_loop_watch(rkv_worker_loop(sockets->workers[0]), listener->fd, POLLIN,
                                         accept_all, listener, &listener->watch, sockets->error);
    }
}

enum rkv_status rkv_sockets_start(struct rkv_sockets *sockets, struct rkv_worker *const *workers,
                                  unsigned worker_count, struct rkv_error *error)
{
    sockets->shares_path = false;
    sockets->workers = workers;
    sockets->worker_count = worker_count;
    sockets->error = error;
    rkv_worker_call(workers[0], start, sockets);
    return sockets->status;
}

static void stop(void *context)
{
    struct rkv_sockets *sockets = context;
    rkv_worker_remove_poller(&sockets->poller);
    for (unsigned i = 0; i < sockets->count; i++)
        rkv_loop_unwatch(rkv_worker_loop(sockets->workers[0]), sockets->listeners[i].watch);
}

void rkv_sockets_stop(struct rkv_sockets *sockets)
{
    if (sockets && sockets->workers)
        rkv_worker_call(sockets->workers[0], stop, sockets);
}

void rkv_sockets_save(struct rkv_sockets *sockets, struct rkv_image *image)
{
    for (unsigned i = 0; i < sockets->count; i++)
        rkv_image_keep(image, RKV_KEPT_LISTENER, sockets->listeners[i].fd);
    sockets->count = 0;
    sockets->shares_path = true;
}

void rkv_sockets_close(struct rkv_sockets *sockets)
{
    if (!sockets)
        return;
    if (sockets->path && !sockets->shares_path && unlink(sockets->path) && errno != ENOENT)
        rkv_report(RKV_WARNING, "could not remove %s", sockets->path);
    if (sockets->spare_fd >= 0)
        close(sockets->spare_fd);
    for (unsigned i = 0; i < sockets->count; i++)
        close(sockets->listeners[i].fd);
    free(sockets);
}
