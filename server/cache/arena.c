#include "server/cache/arena.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/memfd.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/sysinfo.h>
#include <unistd.h>

#include "common/base/text.h"
#include "common/base/util.h"

_Static_assert(offsetof(pthread_mutex_t, __data.__lock) == RKV_LIFE_WORD_OFFSET,
               "clients read the mutex's futex word");

enum rkv_status rkv_random(void *bytes, size_t count, struct rkv_error *error)
{
    return getentropy(bytes, count) ? rkv_fail_errno(error, RKV_IO, errno, "get random bytes")
                                    : RKV_OK;
}

static void *reserve(size_t bytes, int protection)
{
    void *memory =
        mmap(NULL, bytes, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    return memory == MAP_FAILED ? NULL : memory;
}

void *rkv_map_zeros(size_t bytes)
{
    return reserve(bytes, PROT_READ | PROT_WRITE);
}

void rkv_unmap(void *memory, size_t bytes)
{
    if (memory)
        RKV_ASSERT(munmap(memory, bytes) == 0);
}

/* A mapping gets huge pages only where it is aligned to them. */
static uint8_t *reserve_aligned(size_t bytes)
{
    uint8_t *space = reserve(bytes + RKV_HUGE_PAGE_BYTES, PROT_NONE);
    if (!space)
        return NULL;
    size_t before = -(uintptr_t)space % RKV_HUGE_PAGE_BYTES;
    if (before)
        rkv_unmap(space, before);
    rkv_unmap(space + before + bytes, RKV_HUGE_PAGE_BYTES - before);
    return space + before;
}

static int allocate(int fd, uint64_t bytes)
{
    int result;
    while ((result = fallocate(fd, 0, 0, (off_t)bytes)) && errno == EINTR)
        continue;
    return result;
}

/* Maps a new, zeroed memfd at `address`. That mapping is the only writable one it can ever have. */
static enum rkv_status map_sealed(struct rkv_arena *arena, const char *name, void *address,
                                  uint64_t bytes, bool hugetlb, struct rkv_error *error)
{
    int fd = memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING |
                                    (hugetlb ? MFD_HUGETLB | MFD_HUGE_2MB : 0));
    if (fd < 0)
        return rkv_fail_errno(error, RKV_NO_RESOURCES, errno, "create the arena's memory file");
    arena->fds[arena->fd_count++] = fd;
    /* The pool's pages are taken now: one that was missing later would be a SIGBUS. */
    if ((hugetlb ? allocate(fd, bytes) : ftruncate(fd, (off_t)bytes)) ||
        mmap(address, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, fd, 0) == MAP_FAILED)
        return rkv_fail_errno(error, RKV_NO_RESOURCES, errno, "map %s of the arena",
                              rkv_size_text(bytes).text);
    if (fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_FUTURE_WRITE | F_SEAL_SEAL))
        return rkv_fail_errno(error, RKV_UNSUPPORTED, errno,
                              "seal the arena (this needs Linux 5.1 or later)");
    return RKV_OK;
}

static enum rkv_status begin_life(struct rkv_arena *arena, struct rkv_error *error)
{
    pthread_mutex_t *life = reserve(RKV_LIFE_BYTES, PROT_NONE);
    if (!life)
        return rkv_fail_errno(error, RKV_NO_RESOURCES, errno, "map the life page");
    enum rkv_status status = map_sealed(arena, "rdmakv-life", life, RKV_LIFE_BYTES, false, error);
    if (status != RKV_OK) {
        rkv_unmap(life, RKV_LIFE_BYTES);
        return status;
    }
    pthread_mutexattr_t attributes;
    RKV_ASSERT(pthread_mutexattr_init(&attributes) == 0);
    RKV_ASSERT(pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED) == 0);
    RKV_ASSERT(pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST) == 0);
    int code = pthread_mutex_init(life, &attributes);
    RKV_ASSERT(pthread_mutexattr_destroy(&attributes) == 0);
    if (code) {
        rkv_unmap(life, RKV_LIFE_BYTES);
        return rkv_fail_errno(error, RKV_UNSUPPORTED, code, "create a robust mutex");
    }
    rkv_lock(life);
    arena->life = life;
    return RKV_OK;
}

static enum rkv_status check_sizes(uint64_t bytes, uint64_t slice_bytes, struct rkv_error *error)
{
    struct sysinfo machine;
    if (bytes < RKV_ARENA_BYTES_MIN || bytes > RKV_ARENA_BYTES_MAX)
        return rkv_fail(error, RKV_INVALID, "--memory must be from 4M to 2T");
    if (sysinfo(&machine) == 0 && bytes / machine.mem_unit > machine.totalram + machine.totalswap)
        return rkv_fail(error, RKV_NO_RESOURCES, "--memory is %s, but this machine has only %s",
                        rkv_size_text(bytes).text,
                        rkv_size_text((uint64_t)machine.totalram * machine.mem_unit).text);
    if (slice_bytes < RKV_PAGE_BYTES || (slice_bytes & (slice_bytes - 1)))
        return rkv_fail(error, RKV_INVALID, "--slice-size must be a power of two, 1M or more");
    if ((bytes - 1) / slice_bytes >= RKV_SLICES_MAX)
        return rkv_fail(error, RKV_INVALID,
                        "%s in slices of %s makes more than %d slices; raise --slice-size",
                        rkv_size_text(bytes).text, rkv_size_text(slice_bytes).text, RKV_SLICES_MAX);
    return RKV_OK;
}

enum rkv_status rkv_arena_open(struct rkv_arena *arena, uint64_t bytes, uint64_t slice_bytes,
                               enum rkv_huge_pages huge_pages, struct rkv_error *error)
{
    bool hugetlb = huge_pages == RKV_HUGE_PAGES_HUGETLB;
    bytes -= bytes % (hugetlb ? RKV_HUGE_PAGE_BYTES : RKV_PAGE_BYTES);
    uint64_t seeds[2];
    enum rkv_status status = check_sizes(bytes, slice_bytes, error);
    if (status == RKV_OK)
        status = rkv_random(seeds, sizeof seeds, error);
    if (status != RKV_OK)
        return status;

    *arena = (struct rkv_arena){
        .base = reserve_aligned(bytes),
        .geometry = {.arena_bytes = bytes,
                     .hash_seed = seeds[0],
                     .seal_seed = seeds[1],
                     .slice_count = (uint32_t)((bytes - 1) / slice_bytes + 1),
                     .slice_shift = (uint8_t)__builtin_ctzll(slice_bytes)},
    };
    if (!arena->base)
        return rkv_fail_errno(error, RKV_NO_RESOURCES, errno, "reserve %s for the arena",
                              rkv_size_text(bytes).text);
    status = begin_life(arena, error);
    for (uint64_t at = 0; status == RKV_OK && at < bytes; at += slice_bytes)
        status = map_sealed(arena, "rdmakv-arena", arena->base + at,
                            rkv_min(slice_bytes, bytes - at), hugetlb, error);
    if (status == RKV_OK && huge_pages == RKV_HUGE_PAGES_TRANSPARENT) {
        rkv_huge_pages_advise(arena->base, bytes);
        status = rkv_pager_start(arena->base, bytes, &arena->pager, error);
    }
    if (status == RKV_OK)
        return RKV_OK;
    int code = errno;
    rkv_arena_close(arena);
    return hugetlb && (code == ENOSPC || code == ENOMEM || code == EINVAL || code == ENODEV)
               ? rkv_huge_pages_explain(bytes, code, error)
               : status;
}

void rkv_arena_set_stale(struct rkv_arena *arena, bool stale)
{
    *(_Atomic uint32_t *)(void *)((char *)arena->life + RKV_STALE_WORD_OFFSET) = stale;
}

void rkv_arena_close(struct rkv_arena *arena)
{
    if (arena->life)
        rkv_unlock(arena->life);
    rkv_pager_stop(arena->pager);
    rkv_unmap(arena->life, RKV_LIFE_BYTES);
    rkv_unmap(arena->base, arena->geometry.arena_bytes);
    for (unsigned i = 0; i < arena->fd_count; i++)
        close(arena->fds[i]);
    *arena = (struct rkv_arena){0};
}
