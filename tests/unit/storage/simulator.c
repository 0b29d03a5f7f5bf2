#include <errno.h>
#include <fcntl.h>
#include <liburing.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "common/base/clock.h"
#include "common/base/text.h"
#include "server/runtime/thread.h"
#include "tests/unit/storage/trace.h"

#define UNTRACED SIZE_MAX

#define WRAPPED(type, name, ...)                                                                   \
    type __real_##name(__VA_ARGS__);                                                               \
    type __wrap_##name(__VA_ARGS__);                                                               \
    type __wrap_##name(__VA_ARGS__)

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static struct rkv_thread device;
static _Atomic uint64_t stopped_ns;
static _Atomic int64_t calendar_shift_s;

static struct {
    struct rkv_sim_trace *trace;
    const char *failing[2], *held;
    int codes[2];
    bool holding, resumed;
    uint64_t room, ring_writes;
    enum rkv_sim_ring behaviour;
    /* A write of the log that the device has yet to pass to the kernel. */
    struct io_uring *ring;
    size_t ring_event;
    struct io_uring_sqe *ring_entry;
} sim;

/* ---- The trace. All of these need the mutex. */

static size_t node_with(const struct stat *facts)
{
    if (facts->st_dev != sim.trace->device)
        return UNTRACED;
    for (size_t node = sim.trace->node_count; node-- > 0;)
        if (sim.trace->nodes[node].inode == facts->st_ino)
            return node;
    return UNTRACED;
}

static size_t node_of(int fd)
{
    struct stat facts;
    return sim.trace && fstat(fd, &facts) == 0 ? node_with(&facts) : UNTRACED;
}

/* Takes the mutex if the file is traced. */
static size_t enter(int fd)
{
    rkv_lock(&mutex);
    size_t node = node_of(fd);
    if (node == UNTRACED)
        rkv_unlock(&mutex);
    return node;
}

static int leave(int code)
{
    rkv_unlock(&mutex);
    errno = code;
    return code ? -1 : 0;
}

static size_t record(struct rkv_file_event event)
{
    event.step = ++sim.trace->step;
    event.durable_step = RKV_NEVER;
    return rkv_trace_add(sim.trace, event);
}

static size_t record_write(size_t node, const void *data, size_t bytes, uint64_t offset)
{
    char *copy = malloc(bytes + 1);
    RKV_ASSERT(copy);
    memcpy(copy, data, bytes);
    return record((struct rkv_file_event){RKV_FILE_EVENT_WRITE, node, .offset = offset,
                                          .bytes = bytes, .data = copy, .owns_data = true});
}

static void record_name(enum rkv_file_event_kind kind, size_t folder, const char *name,
                        const char *new_name, size_t child)
{
    struct rkv_file_event event = {.kind = kind, .node = folder, .child = child};
    rkv_format(event.name, sizeof event.name, "%s", name);
    rkv_format(event.new_name, sizeof event.new_name, "%s", new_name);
    record(event);
}

static void record_creation(size_t folder, int folder_fd, const char *name)
{
    struct stat facts;
    RKV_ASSERT(fstatat(folder_fd, name, &facts, 0) == 0);
    size_t node =
        rkv_trace_add_node(sim.trace, (struct rkv_sim_node){.inode = facts.st_ino,
                                                            .is_folder = S_ISDIR(facts.st_mode)});
    rkv_trace_name(sim.trace, node, folder, name);
    record_name(RKV_FILE_EVENT_LINK, folder, name, "", node);
}

static bool matches(size_t node, const char *part)
{
    return part && strstr(sim.trace->nodes[node].path, part);
}

static int fault(enum rkv_sim_call call, size_t node)
{
    return matches(node, sim.failing[call]) ? sim.codes[call] : 0;
}

/* The log fills its spare segments with zeros, which no test waits for. */
static bool is_zeros(const void *data, size_t bytes)
{
    return bytes >= 8 && memcmp(data, &(uint64_t){0}, 8) == 0 &&
           memcmp(data, (const char *)data + 8, bytes - 8) == 0;
}

static void wait_while_held(size_t node)
{
    while (matches(node, sim.held)) {
        sim.holding = true;
        rkv_wait(&changed, &mutex);
    }
}

static int take_room(int fd, uint64_t end)
{
    struct stat facts;
    RKV_ASSERT(fstat(fd, &facts) == 0);
    uint64_t growth = end - rkv_min(end, (uint64_t)facts.st_size);
    if (growth > sim.room)
        return ENOSPC;
    sim.room -= growth;
    return 0;
}

static bool writes_sync(int fd)
{
    return fcntl(fd, F_GETFL) & O_DSYNC;
}

/* ---- The calls */

WRAPPED(ssize_t, pwrite, int fd, const void *data, size_t bytes, off_t offset)
{
    size_t node = enter(fd);
    if (node == UNTRACED)
        return __real_pwrite(fd, data, bytes, offset);
    if (!is_zeros(data, bytes))
        wait_while_held(node);
    int code = fault(RKV_SIM_WRITE, node);
    if (code || (code = take_room(fd, (uint64_t)offset + bytes)))
        return leave(code);
    RKV_ASSERT(__real_pwrite(fd, data, bytes, offset) == (ssize_t)bytes);
    size_t event = record_write(node, data, bytes, (uint64_t)offset);
    if (writes_sync(fd) && !(code = fault(RKV_SIM_SYNC, node)))
        sim.trace->events[event].durable_step = ++sim.trace->step;
    return leave(code) ? -1 : (ssize_t)bytes;
}

/* LMDB's way to write several pages. */
WRAPPED(ssize_t, writev, int fd, const struct iovec *pieces, int count)
{
    if (enter(fd) == UNTRACED)
        return __real_writev(fd, pieces, count);
    leave(0);
    size_t bytes = 0;
    for (int i = 0; i < count; i++)
        bytes += pieces[i].iov_len;
    char *joined = malloc(bytes + 1);
    RKV_ASSERT(joined);
    bytes = 0;
    for (int i = 0; i < count; i++) {
        memcpy(joined + bytes, pieces[i].iov_base, pieces[i].iov_len);
        bytes += pieces[i].iov_len;
    }
    ssize_t result = __wrap_pwrite(fd, joined, bytes, lseek(fd, 0, SEEK_CUR));
    int code = errno;
    free(joined);
    errno = code;
    return result;
}

static int sync_node(size_t node)
{
    int code = fault(RKV_SIM_SYNC, node);
    uint64_t step = ++sim.trace->step;
    for (size_t i = 0; i < sim.trace->event_count && !code; i++) {
        struct rkv_file_event *event = &sim.trace->events[i];
        if (event->node == node && event->durable_step == RKV_NEVER)
            event->durable_step = step;
    }
    return leave(code);
}

WRAPPED(int, fdatasync, int fd)
{
    size_t node = enter(fd);
    return node == UNTRACED ? __real_fdatasync(fd) : sync_node(node);
}

WRAPPED(int, fsync, int fd)
{
    size_t node = enter(fd);
    return node == UNTRACED ? __real_fsync(fd) : sync_node(node);
}

WRAPPED(int, ftruncate, int fd, off_t bytes)
{
    size_t node = enter(fd);
    if (node == UNTRACED)
        return __real_ftruncate(fd, bytes);
    struct stat facts;
    RKV_ASSERT(fstat(fd, &facts) == 0 && __real_ftruncate(fd, bytes) == 0);
    if (facts.st_size > bytes)
        sim.room += (uint64_t)(facts.st_size - bytes);
    record((struct rkv_file_event){RKV_FILE_EVENT_TRUNCATE, node, .offset = (uint64_t)bytes});
    return leave(0);
}

WRAPPED(int, fallocate, int fd, int mode, off_t offset, off_t bytes)
{
    size_t node = enter(fd);
    if (node == UNTRACED)
        return __real_fallocate(fd, mode, offset, bytes);
    int code = take_room(fd, (uint64_t)(offset + bytes));
    if (!code) {
        /* Room is only counted, so the file may as well have a hole. */
        struct stat facts;
        RKV_ASSERT(mode == 0 && fstat(fd, &facts) == 0);
        RKV_ASSERT(facts.st_size >= offset + bytes || __real_ftruncate(fd, offset + bytes) == 0);
        record((struct rkv_file_event){RKV_FILE_EVENT_EXTEND, node,
                                       .offset = (uint64_t)(offset + bytes)});
    }
    return leave(code);
}

WRAPPED(int, fstatvfs, int fd, struct statvfs *space)
{
    int result = __real_fstatvfs(fd, space);
    if (result != 0 || enter(fd) == UNTRACED)
        return result;
    space->f_bavail = rkv_min(space->f_bavail, sim.room / space->f_frsize);
    return leave(0);
}

/* The library always passes a mode, or no O_CREAT. */
WRAPPED(int, openat, int folder_fd, const char *name, int flags, mode_t mode)
{
    size_t folder = flags & O_CREAT ? enter(folder_fd) : UNTRACED;
    if (folder == UNTRACED)
        return __real_openat(folder_fd, name, flags, mode);
    bool existed = faccessat(folder_fd, name, F_OK, 0) == 0;
    int fd = __real_openat(folder_fd, name, flags, mode);
    int code = fd < 0 ? errno : 0;
    if (!code && !existed)
        record_creation(folder, folder_fd, name);
    else if (!code && flags & O_TRUNC)
        record((struct rkv_file_event){.kind = RKV_FILE_EVENT_TRUNCATE, .node = node_of(fd)});
    return leave(code) ? -1 : fd;
}

WRAPPED(int, mkdir, const char *path, mode_t mode)
{
    if (__real_mkdir(path, mode) != 0)
        return -1;
    char above[4096];
    rkv_format(above, sizeof above, "%s/..", path);
    int fd = open(above, O_PATH | O_CLOEXEC);
    size_t folder = enter(fd);
    if (folder != UNTRACED) {
        record_creation(folder, fd, strrchr(path, '/') + 1);
        leave(0);
    }
    return close(fd);
}

WRAPPED(int, unlinkat, int folder_fd, const char *name, int flags)
{
    size_t folder = enter(folder_fd);
    if (folder == UNTRACED)
        return __real_unlinkat(folder_fd, name, flags);
    struct stat facts;
    if (fstatat(folder_fd, name, &facts, 0) != 0 || __real_unlinkat(folder_fd, name, flags) != 0)
        return leave(errno);
    sim.room += S_ISREG(facts.st_mode) ? (uint64_t)facts.st_size : 0;
    record_name(RKV_FILE_EVENT_UNLINK, folder, name, "", node_with(&facts));
    return leave(0);
}

WRAPPED(int, renameat, int from_fd, const char *from, int to_fd, const char *to)
{
    size_t folder = enter(from_fd);
    if (folder == UNTRACED)
        return __real_renameat(from_fd, from, to_fd, to);
    struct stat facts;
    RKV_ASSERT(from_fd == to_fd);
    if (fstatat(from_fd, from, &facts, 0) != 0 || __real_renameat(from_fd, from, to_fd, to) != 0)
        return leave(errno);
    size_t node = node_with(&facts);
    RKV_ASSERT(node != UNTRACED);
    rkv_trace_name(sim.trace, node, folder, to);
    record_name(RKV_FILE_EVENT_RENAME, folder, from, to, node);
    return leave(0);
}

/* Closing one takes milliseconds, which thousands of recoveries cannot afford. The library then
 * does as it would with none to be had. */
WRAPPED(int, inotify_init1, int flags)
{
    rkv_lock(&mutex);
    return leave(sim.resumed ? EMFILE : 0) ? -1 : __real_inotify_init1(flags);
}

WRAPPED(int, io_uring_queue_init, unsigned entries, struct io_uring *ring, unsigned flags)
{
    rkv_lock(&mutex);
    bool denied = sim.behaviour == RKV_RING_IS_DENIED;
    rkv_unlock(&mutex);
    return denied ? -EPERM : __real_io_uring_queue_init(entries, ring, flags);
}

static struct io_uring_sqe *entry_at(const struct io_uring *ring, unsigned index)
{
    return &ring->sq.sqes[index & ring->sq.ring_mask];
}

static size_t record_entry(size_t node, const struct io_uring_sqe *entry)
{
    sim.ring_writes++;
    return record_write(node, (const void *)(uintptr_t)entry->addr, entry->len, entry->off);
}

/* Keeps it from the kernel for a while, as a device would. */
static void queue_log_write(struct io_uring *ring, size_t node, struct io_uring_sqe *entry)
{
    RKV_ASSERT(!sim.ring && ring->sq.sqe_tail - ring->sq.sqe_head == 1);
    sim.ring = ring;
    sim.ring_event = record_entry(node, entry);
    sim.ring_entry = entry;
    rkv_wake_all(&changed);
}

/* Its thread waits for it anyway. One that is to fail writes nothing, so that the library goes on
 * with pwrite(), which gives the code. */
static void pass_value_write(size_t node, struct io_uring_sqe *entry)
{
    wait_while_held(node);
    if (fault(RKV_SIM_WRITE, node) || take_room(entry->fd, entry->off + entry->len))
        entry->len = 0;
    else
        record_entry(node, entry);
}

/* Reads the library's own entries. */
WRAPPED(int, io_uring_submit, struct io_uring *ring)
{
    if (enter(entry_at(ring, ring->sq.sqe_head)->fd) == UNTRACED)
        return __real_io_uring_submit(ring);
    if (sim.behaviour == RKV_RING_REFUSES_ENTRIES) {
        leave(0);
        return -EAGAIN;
    }
    for (unsigned i = ring->sq.sqe_head; i != ring->sq.sqe_tail; i++) {
        struct io_uring_sqe *entry = entry_at(ring, i);
        if (sim.behaviour == RKV_RING_STOPS_SHORT)
            entry->len = (uint32_t)rkv_min(entry->len, 8192);
        if (entry->opcode == IORING_OP_READ)
            continue;
        size_t node = node_of(entry->fd);
        RKV_ASSERT(entry->opcode == IORING_OP_WRITE && node != UNTRACED);
        if (matches(node, ".log")) {
            queue_log_write(ring, node, entry);
            leave(0);
            return 1;
        }
        pass_value_write(node, entry);
    }
    leave(0);
    return __real_io_uring_submit(ring);
}

static void *run_device(void *argument)
{
    rkv_lock(&mutex);
    while (sim.trace) {
        if (!sim.ring) {
            rkv_wait(&changed, &mutex);
            continue;
        }
        size_t node = sim.trace->events[sim.ring_event].node;
        struct io_uring_sqe *entry = sim.ring_entry;
        wait_while_held(node);
        if (fault(RKV_SIM_WRITE, node) || fault(RKV_SIM_SYNC, node))
            entry->fd = -1;
        else if (writes_sync(entry->fd) || entry->rw_flags & RWF_DSYNC)
            sim.trace->events[sim.ring_event].durable_step = ++sim.trace->step;
        RKV_ASSERT(__real_io_uring_submit(sim.ring) == 1);
        sim.ring = NULL;
    }
    rkv_unlock(&mutex);
    return argument;
}

WRAPPED(int, clock_gettime, clockid_t clock, struct timespec *now)
{
    int result = __real_clock_gettime(clock, now);
    uint64_t stopped = stopped_ns;
    if (clock == CLOCK_BOOTTIME && stopped)
        *now = rkv_timespec(stopped);
    if (clock == CLOCK_REALTIME)
        now->tv_sec += calendar_shift_s;
    return result;
}

/* ---- Controls */

void rkv_sim_resume(const char *root, const struct rkv_sim_trace *from, uint64_t step,
                    enum rkv_crash crash, uint64_t seed)
{
    struct rkv_sim_trace *trace = calloc(1, sizeof *trace);
    RKV_ASSERT(trace);
    rkv_trace_add_node(trace, (struct rkv_sim_node){.is_folder = true, .path = "/root"});
    if (from)
        rkv_trace_crash(trace, from, step, crash, seed);
    rkv_trace_build(trace, root);
    rkv_lock(&mutex);
    RKV_ASSERT(!sim.trace);
    sim.trace = trace;
    sim.resumed = from;
    sim.room = UINT64_MAX / 2;
    rkv_unlock(&mutex);
    RKV_ASSERT(rkv_thread_start(&device, "device", run_device, NULL, NULL) == RKV_OK);
}

void rkv_sim_start(const char *root)
{
    rkv_sim_resume(root, NULL, 0, RKV_KILL, 0);
}

struct rkv_sim_trace *rkv_sim_stop(void)
{
    rkv_lock(&mutex);
    struct rkv_sim_trace *trace = sim.trace;
    RKV_ASSERT(!sim.ring);
    memset(&sim, 0, sizeof sim);
    rkv_wake_all(&changed);
    rkv_unlock(&mutex);
    rkv_thread_join(&device);
    return trace;
}

uint64_t rkv_sim_step(void)
{
    rkv_lock(&mutex);
    uint64_t step = sim.trace ? sim.trace->step : 0;
    rkv_unlock(&mutex);
    return step;
}

void rkv_sim_fail(enum rkv_sim_call call, const char *part, int code)
{
    rkv_lock(&mutex);
    sim.failing[call] = part;
    sim.codes[call] = code;
    rkv_unlock(&mutex);
}

void rkv_sim_set_room(uint64_t bytes)
{
    rkv_lock(&mutex);
    sim.room = bytes;
    rkv_unlock(&mutex);
}

void rkv_sim_hold(const char *part)
{
    rkv_lock(&mutex);
    sim.held = part;
    sim.holding = false;
    rkv_wake_all(&changed);
    rkv_unlock(&mutex);
}

bool rkv_sim_is_holding(void)
{
    rkv_lock(&mutex);
    bool holding = sim.holding;
    rkv_unlock(&mutex);
    return holding;
}

void rkv_sim_set_ring(enum rkv_sim_ring ring)
{
    rkv_lock(&mutex);
    sim.behaviour = ring;
    rkv_unlock(&mutex);
}

uint64_t rkv_sim_ring_writes(void)
{
    rkv_lock(&mutex);
    uint64_t writes = sim.ring_writes;
    rkv_unlock(&mutex);
    return writes;
}

void rkv_sim_stop_time(bool stopped)
{
    stopped_ns = stopped ? rkv_now_ns() : 0;
}

void rkv_sim_shift_calendar(int64_t seconds)
{
    calendar_shift_s = seconds;
}
