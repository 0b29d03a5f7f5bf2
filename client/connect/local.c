/* A greeting over a Unix socket, whose descriptors give the arena, mapped read-only, and rings for
 * all later frames. A server that cannot make rings goes on using the socket. */
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include "client/connect/local.h"
#include "common/base/list.h"
#include "common/base/util.h"
#include "common/link/ring_link.h"
#include "common/link/socket_link.h"
#include "common/transport/socket.h"

#define HUGE_PAGE_BYTES (2 * RKV_MIB)

struct local {
    struct rkv_socket_transport stream;
    struct rkv_link *socket_link; /* set aside, once the rings are the link */
    uint8_t *space;               /* holds the slices end to end, and the life page after them */
    size_t space_bytes;
    size_t fd_count;
    int fds[RKV_SOCKET_DESCRIPTORS_MAX];
};

static struct local *local_of(struct rkv_transport *base)
{
    return RKV_CONTAINER(base, struct local, stream.base);
}

static enum rkv_status progress(struct rkv_transport *base, bool woken, struct rkv_error *error)
{
    if (local_of(base)->socket_link) {
        if (woken)
            rkv_ring_link_readable(base->link, false);
        else
            rkv_ring_link_disarm(base->link);
        base->peer_runs_apart = !rkv_ring_link_shares_core(base->link);
        base->busy_clients = rkv_ring_link_busy_clients(base->link);
        return RKV_OK;
    }
    bool connecting = !base->link;
    enum rkv_status status = rkv_socket_progress(base, woken, error);
    if (connecting && base->link)
        rkv_socket_link_collect(base->link, local_of(base)->fds, &local_of(base)->fd_count);
    return status;
}

static enum rkv_status arm(struct rkv_transport *base, bool *idle, struct rkv_error *error)
{
    if (!local_of(base)->socket_link)
        return rkv_socket_arm(base, idle, error);
    *idle = !rkv_ring_link_arm(base->link);
    return RKV_OK;
}

static void close_descriptors(struct local *local)
{
    while (local->fd_count > 0)
        close(local->fds[--local->fd_count]);
}

/* A file that is too short, or that could become so, would kill a reader with SIGBUS. */
static enum rkv_status check_file(int fd, uint64_t bytes, struct rkv_error *error)
{
    struct stat file;
    int seals = fcntl(fd, F_GET_SEALS);
    if (seals < 0 || !(seals & F_SEAL_SHRINK))
        return rkv_fail(error, RKV_PROTOCOL, "the server's memory is not sealed against shrinking");
    if (fstat(fd, &file) != 0)
        return rkv_fail_errno(error, RKV_IO, errno, "measure the server's memory");
    if ((uint64_t)file.st_size < bytes)
        return rkv_fail(error, RKV_PROTOCOL,
                        "the server passed %lld bytes of memory in place of %" PRIu64,
                        (long long)file.st_size, bytes);
    return RKV_OK;
}

static enum rkv_status map(int fd, uint8_t *at, uint64_t bytes, struct rkv_error *error)
{
    enum rkv_status status = check_file(fd, bytes, error);
    if (status != RKV_OK)
        return status;
    if (mmap(at, bytes, PROT_READ, MAP_SHARED | MAP_FIXED, fd, 0) == MAP_FAILED)
        return rkv_fail_errno(error, RKV_NO_RESOURCES, errno, "map the server's memory");
    return RKV_OK;
}

static enum rkv_status join_rings(struct local *local, int fd, struct rkv_error *error)
{
    struct rkv_transport *base = &local->stream.base;
    struct rkv_link *socket_link = base->link;
    bool idle;
    enum rkv_status status = check_file(fd, RKV_RINGS_BYTES, error);
    /* This stops any watch for room in the socket. */
    if (status == RKV_OK)
        status = rkv_socket_arm(base, &idle, error);
    if (status == RKV_OK)
        status = rkv_ring_link_join(local->stream.socket, fd, &base->link, error);
    if (status == RKV_OK)
        local->socket_link = socket_link;
    return status;
}

static enum rkv_status attach(struct rkv_transport *base, const struct rkv_geometry *geometry,
                              struct rkv_bytes tokens, struct rkv_error *error)
{
    (void)tokens;
    struct local *local = local_of(base);
    rkv_socket_link_collect(base->link, NULL, NULL);
    bool has_rings = base->features & RKV_FEATURE_RINGS;
    uint32_t fds_due = geometry->slice_count + (has_rings ? 2 : 1);
    if (local->fd_count != fds_due)
        return rkv_fail(error, RKV_PROTOCOL,
                        "%zu of the server's %u descriptors arrived; if this process is short of "
                        "descriptors, raise ulimit -n",
                        local->fd_count, fds_due);

    /* Aligned, so that a server's huge pages are huge here too. */
    uint64_t life_offset = rkv_round_up(geometry->arena_bytes, HUGE_PAGE_BYTES);
    size_t space_bytes = life_offset + 2 * HUGE_PAGE_BYTES;
    void *space =
        mmap(NULL, space_bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (space == MAP_FAILED)
        return rkv_fail_errno(error, RKV_NO_RESOURCES, errno,
                              "reserve %zu bytes of addresses; raise ulimit -v", space_bytes);
    local->space = space;
    local->space_bytes = space_bytes;
    uint8_t *arena = local->space + -(uintptr_t)space % HUGE_PAGE_BYTES;

    enum rkv_status status = map(local->fds[0], arena + life_offset, RKV_LIFE_BYTES, error);
    uint64_t slice_bytes = (uint64_t)1 << geometry->slice_shift;
    for (uint32_t i = 0; status == RKV_OK && i < geometry->slice_count; i++)
        status = map(local->fds[i + 1], arena + i * slice_bytes,
                     rkv_min(slice_bytes, geometry->arena_bytes - i * slice_bytes), error);
    if (status == RKV_OK && has_rings)
        status = join_rings(local, local->fds[fds_due - 1], error);
    close_descriptors(local);
    if (status != RKV_OK)
        return status;
    base->arena = arena;
    base->life_word = (const void *)(arena + life_offset + RKV_LIFE_WORD_OFFSET);
    base->stale_word = (const void *)(arena + life_offset + RKV_STALE_WORD_OFFSET);
    base->naming_words = (const void *)(arena + life_offset + RKV_NAMING_WORDS_OFFSET);
    return RKV_OK;
}

static void close_transport(struct rkv_transport *base, bool inherited)
{
    struct local *local = local_of(base);
    if (local->socket_link) {
        rkv_ring_link_close(base->link);
        base->link = local->socket_link;
    }
    rkv_socket_stop(&local->stream, inherited);
    close_descriptors(local);
    if (local->space)
        munmap(local->space, local->space_bytes);
    free(local);
}

static const struct rkv_transport_ops local_ops = {
    .progress = progress,
    .arm = arm,
    .attach = attach,
    .close = close_transport,
};

enum rkv_status rkv_local_transport_open(const char *path, struct rkv_transport **transport,
                                         struct rkv_error *error)
{
    struct sockaddr_un server = {.sun_family = AF_UNIX};
    size_t path_bytes = strlen(path);
    if (path_bytes == 0 || path_bytes >= sizeof server.sun_path)
        return rkv_fail(error, RKV_INVALID, "a socket's path has %zu bytes; use 1 to %zu",
                        path_bytes, sizeof server.sun_path - 1);
    memcpy(server.sun_path, path, path_bytes + 1);
    struct local *local = calloc(1, sizeof *local);
    if (!local)
        return rkv_fail(error, RKV_NO_RESOURCES, "no memory for a connection");
    enum rkv_status status =
        rkv_socket_start(&local->stream, (struct sockaddr *)&server, sizeof server, error);
    if (status != RKV_OK) {
        free(local);
        return status;
    }
    local->stream.base.ops = &local_ops;
    local->stream.base.name = "local";
    local->stream.base.features = RKV_FEATURE_RINGS;
    *transport = &local->stream.base;
    return RKV_OK;
}
