/* Two system calls that qemu-user 7.2 answers differently from Linux. A test that runs under it is
 * linked with these in their place. */
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>

#define DESCRIPTORS_MAX 1024

#define WRAPPED(type, name, ...)                                                                   \
    type __real_##name(__VA_ARGS__);                                                               \
    type __wrap_##name(__VA_ARGS__);                                                               \
    type __wrap_##name(__VA_ARGS__)

/* It first reserves a file's range as shared anonymous memory, which is refused when there is not
 * that much. A backup maps 64 GiB. For the file itself, the flag changes nothing. */
WRAPPED(void *, mmap, void *address, size_t bytes, int protection, int flags, int fd, off_t offset)
{
    if (fd >= 0 && flags & MAP_SHARED)
        flags |= MAP_NORESERVE;
    return __real_mmap(address, bytes, protection, flags, fd, offset);
}

static int descriptor_of(ino_t inode)
{
    struct stat file;
    for (int fd = 0; fd < DESCRIPTORS_MAX; fd++)
        if (fstat(fd, &file) == 0 && S_ISREG(file.st_mode) && !file.st_nlink &&
            file.st_ino == inode)
            return fd;
    return -1;
}

/* An open descriptor of the unnamed file that is mapped at `address`, or -1. */
static int find_file(uintptr_t address, off_t *offset)
{
    FILE *maps = fopen("/proc/self/maps", "re");
    if (!maps)
        return -1;
    int fd = -1;
    char line[4096];
    /* START-END PERMISSIONS OFFSET DEVICE INODE PATH */
    while (fd < 0 && fgets(line, sizeof line, maps)) {
        char *rest;
        uintptr_t start = strtoul(line, &rest, 16);
        uintptr_t end = strtoul(rest + 1, &rest, 16);
        if (address < start || address >= end)
            continue;
        *offset = (off_t)(strtoul(rest + strlen(" rw-s "), &rest, 16) + address - start);
        fd = descriptor_of(strtoul(rest + 1 + strcspn(rest + 1, " "), NULL, 10));
    }
    (void)fclose(maps);
    return fd;
}

/* It ignores MADV_REMOVE, by which Linux punches a hole in the mapped file. */
WRAPPED(int, madvise, void *address, size_t bytes, int advice)
{
    off_t offset = 0;
    int fd = advice == MADV_REMOVE ? find_file((uintptr_t)address, &offset) : -1;
    if (fd < 0)
        return __real_madvise(address, bytes, advice);
    return fallocate(fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset, (off_t)bytes);
}
