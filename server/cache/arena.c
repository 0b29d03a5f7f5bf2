#include "server/cache/arena.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/memfd.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/stat.h>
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

static enum rkv_status create_file(const char *name, uint64_t bytes, bool hugetlb, int *fd,
                                   struct rkv_error *error)
{
    *fd = memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING |
                                 (hugetlb ? MFD_HUGETLB | MFD_HUGE_2MB : 0));
    if (*fd < 0)
        return rkv_fail_errno(error, RKV_NO_RESOURCES, errno, "create the arena's memory file");
    /* The pool's pages are taken now: one that was missing later would be a SIGBUS. */
    if (hugetlb ? allocate(*fd, bytes) : ftruncate(*fd, (off_t)bytes))
        return rkv_fail_errno(error, RKV_NO_RESOURCES, errno, "map %s of the arena",
                              rkv_size_text(bytes).text);
    return RKV_OK;
}

static enum rkv_status map_file(int fd, void *address, uint64_t bytes, struct rkv_error *error)
{
    if (mmap(address, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, fd, 0) == MAP_FAILED)
        return rkv_fail_errno(error, RKV_NO_RESOURCES, errno, "map %s of the arena",
                              rkv_size_text(bytes).text);
    return RKV_OK;
}

static enum rkv_status seal(int fd, int more, struct rkv_error *error)
{
    if (fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL | more))
        return rkv_fail_errno(error, RKV_UNSUPPORTED, errno,
                              "seal the arena (this needs Linux 5.1 or later)");
    return RKV_OK;
}

/* The next of the writable files: the image's, or a new one. */
static enum rkv_status open_file(struct rkv_arena *arena, size_t *cursor, const char *name,
                                 uint64_t bytes, bool hugetlb, struct rkv_error *error)
{
    int *fd = &arena->writable_fds[arena->writable_count++];
    if (!arena->image)
        return create_file(name, bytes, hugetlb, fd, error);
    struct stat file;
    *fd = rkv_image_copy_next(arena->image, RKV_KEPT_MEMORY, cursor);
    if (*fd < 0 || fstat(*fd, &file) || (bytes && (uint64_t)file.st_size != bytes))
        return rkv_fail(error, RKV_CORRUPT,
                        "the last server's memory has another size, or no descriptor is left for "
                        "it");
    return RKV_OK;
}

/* A seal against writes would keep the next server out too. So clients get a descriptor that is
 * read-only, of a file whose mode lets no one open it again for writing. */
static enum rkv_status open_slice(struct rkv_arena *arena, size_t *cursor, void *address,
                                  uint64_t bytes, bool hugetlb, struct rkv_error *error)
{
    enum rkv_status status = open_file(arena, cursor, "rdmakv-arena", bytes, hugetlb, error);
    int fd = arena->writable_fds[arena->writable_count - 1];
    if (status == RKV_OK)
        status = map_file(fd, address, bytes, error);
    if (status == RKV_OK && !arena->image)
        status = seal(fd, 0, error);
    if (status != RKV_OK)
        return status;
    char path[32];
    rkv_format(path, sizeof path, "/proc/self/fd/%d", fd);
    int read_only = fchmod(fd, S_IRUSR) ? -1 : open(path, O_RDONLY | O_CLOEXEC);
    if (read_only < 0)
        return rkv_fail_errno(error, RKV_NO_RESOURCES, errno,
                              "open the arena read-only for clients, through /proc");
    arena->fds[arena->fd_count++] = read_only;
    return RKV_OK;
}

static enum rkv_status begin_life(struct rkv_arena *arena, struct rkv_error *error)
{
    pthread_mutex_t *life = reserve(RKV_LIFE_BYTES, PROT_NONE);
    if (!life)
        return rkv_fail_errno(error, RKV_NO_RESOURCES, errno, "map the life page");
    int *fd = &arena->fds[arena->fd_count++];
    enum rkv_status status = create_file("rdmakv-life", RKV_LIFE_BYTES, false, fd, error);
    if (status == RKV_OK)
        status = map_file(*fd, life, RKV_LIFE_BYTES, error);
    if (status == RKV_OK)
        status = seal(*fd, F_SEAL_FUTURE_WRITE, error);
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
                               enum rkv_huge_pages huge_pages, struct rkv_image *image,
                               struct rkv_error *error)
{
    bool hugetlb = huge_pages == RKV_HUGE_PAGES_HUGETLB;
    bytes -= bytes % (hugetlb ? RKV_HUGE_PAGE_BYTES : RKV_PAGE_BYTES);
    uint64_t seeds[2];
    enum rkv_status status = check_sizes(bytes, slice_bytes, error);
    if (status == RKV_OK)
        status = rkv_random(seeds, sizeof seeds, error);
    if (status == RKV_OK && image) {
        RKV_CARRY(image, "arena.seeds", seeds);
        status = rkv_image_check(image, error);
    }
    if (status != RKV_OK)
        return status;

    *arena = (struct rkv_arena){
        .base = reserve_aligned(bytes),
        .geometry = {.arena_bytes = bytes,
                     .hash_seed = seeds[0],
                     .seal_seed = seeds[1],
                     .slice_count = (uint32_t)((bytes - 1) / slice_bytes + 1),
                     .slice_shift = (uint8_t)__builtin_ctzll(slice_bytes)},
        .image = image,
    };
    if (!arena->base)
        return rkv_fail_errno(error, RKV_NO_RESOURCES, errno, "reserve %s for the arena",
                              rkv_size_text(bytes).text);
    size_t cursor = 0;
    status = begin_life(arena, error);
    if (status == RKV_OK)
        status = open_file(arena, &cursor, "rdmakv-tables", 0, false, error);
    for (uint64_t at = 0; status == RKV_OK && at < bytes; at += slice_bytes)
        status = open_slice(arena, &cursor, arena->base + at, rkv_min(slice_bytes, bytes - at),
                            hugetlb, error);
    if (status == RKV_OK && huge_pages == RKV_HUGE_PAGES_TRANSPARENT) {
        rkv_huge_pages_advise(arena->base, bytes);
        status = rkv_pager_start(arena->base, bytes, &arena->pager, error);
    }
    if (status == RKV_OK)
        return RKV_OK;
    int code = errno;
    rkv_arena_close(arena);
    return hugetlb && !image &&
                   (code == ENOSPC || code == ENOMEM || code == EINVAL || code == ENODEV)
               ? rkv_huge_pages_explain(bytes, code, error)
               : status;
}

void rkv_arena_set_stale(struct rkv_arena *arena, bool stale)
{
    *(_Atomic uint32_t *)(void *)((char *)arena->life + RKV_STALE_WORD_OFFSET) = stale;
}

void *rkv_arena_table(struct rkv_arena *arena, const char *name, uint64_t bytes)
{
    RKV_ASSERT(arena->table_count < RKV_ARENA_TABLES_MAX);
    int fd = arena->writable_fds[0];
    struct stat file;
    if (fstat(fd, &file))
        return NULL;
    uint64_t end = (uint64_t)file.st_size, rounded = rkv_round_up(bytes, RKV_TABLE_ALIGNMENT);
    struct rkv_arena_table table = {.place = {end, rounded}};
    rkv_format(table.name, sizeof table.name, "%s", name);
    if (arena->image && rkv_image_has(arena->image, name)) {
        RKV_CARRY(arena->image, name, table.place);
        if (table.place[1] != rounded || rounded > end || table.place[0] > end - rounded) {
            rkv_image_fail(arena->image, name);
            return NULL;
        }
    } else if (ftruncate(fd, (off_t)(end + rounded))) {
        return NULL;
    }
    table.memory =
        mmap(NULL, rounded, PROT_READ | PROT_WRITE, MAP_SHARED, fd, (off_t)table.place[0]);
    if (table.memory == MAP_FAILED)
        return NULL;
    arena->tables[arena->table_count++] = table;
    return table.memory;
}

static void end_life(struct rkv_arena *arena)
{
    if (arena->life)
        rkv_unlock(arena->life);
    rkv_unmap(arena->life, RKV_LIFE_BYTES);
    arena->life = NULL;
    rkv_pager_stop(arena->pager);
    arena->pager = NULL;
}

void rkv_arena_save(struct rkv_arena *arena, struct rkv_image *image)
{
    uint64_t seeds[] = {arena->geometry.hash_seed, arena->geometry.seal_seed};
    RKV_CARRY(image, "arena.seeds", seeds);
    for (unsigned i = 0; i < arena->table_count; i++)
        RKV_CARRY(image, arena->tables[i].name, arena->tables[i].place);
    for (unsigned i = 0; i < arena->writable_count; i++)
        rkv_image_keep(image, RKV_KEPT_MEMORY, arena->writable_fds[i]);
    arena->writable_count = 0;
    end_life(arena);
}

static void close_all(const int *fds, unsigned count)
{
    for (unsigned i = 0; i < count; i++)
        if (fds[i] >= 0)
            close(fds[i]);
}

void rkv_arena_close(struct rkv_arena *arena)
{
    end_life(arena);
    for (unsigned i = 0; i < arena->table_count; i++)
        rkv_unmap(arena->tables[i].memory, arena->tables[i].place[1]);
    rkv_unmap(arena->base, arena->geometry.arena_bytes);
    close_all(arena->fds, arena->fd_count);
    close_all(arena->writable_fds, arena->writable_count);
    *arena = (struct rkv_arena){0};
}
