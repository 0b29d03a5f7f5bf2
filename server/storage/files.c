#include "server/storage/files.h"

#include <dirent.h>
#include <errno.h>
#include <stdio.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "common/base/text.h"
#include "common/base/util.h"

/* Leaves room for the longest name that is joined to a folder's path. */
#define FOLDER_PATH_BYTES_MAX (RKV_PATH_BYTES - 128)

static int outcome(int result)
{
    return result < 0 ? errno : 0;
}

enum rkv_status rkv_file_fail(struct rkv_error *error, int code, const char *action,
                              const struct rkv_folder *folder, const char *name)
{
    enum rkv_status status = RKV_IO;
    if (code == ENOSPC || code == EDQUOT)
        status = RKV_FULL;
    else if (code == ENOMEM || code == EMFILE || code == ENFILE)
        status = RKV_NO_RESOURCES;
    else if (code == EACCES || code == EPERM || code == EROFS)
        status = RKV_DENIED;
    rkv_fail_errno(error, status, code, "%s%s %s%s%s",
                   status == RKV_FULL ? "the disk is full: " : "", action, folder->path,
                   *name ? "/" : "", name);
    return status;
}

enum rkv_status rkv_file_damaged(struct rkv_error *error, const struct rkv_folder *folder,
                                 const char *name, uint64_t offset, const char *what)
{
    rkv_fail(error, RKV_CORRUPT, "%s/%s is damaged at offset %lu: %s", folder->path, name, offset,
             what);
    return RKV_CORRUPT;
}

static int make_folder(const char *path)
{
    if (mkdir(path, 0700) < 0)
        return errno == EEXIST ? 0 : errno;
    char above[RKV_PATH_BYTES];
    rkv_format(above, sizeof above, "%s/..", path);
    int fd = openat(AT_FDCWD, above, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (fd < 0)
        return errno;
    int code = outcome(fsync(fd));
    rkv_file_close(&fd);
    return code;
}

static int make_folders(char *path)
{
    for (char *slash = strchr(path + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        int code = make_folder(path);
        *slash = '/';
        if (code)
            return code;
    }
    return make_folder(path);
}

enum rkv_status rkv_folder_open(struct rkv_folder *folder, const char *path, bool create,
                                struct rkv_error *error)
{
    folder->fd = -1;
    if (!*path || strlen(path) > FOLDER_PATH_BYTES_MAX)
        return rkv_fail(error, RKV_INVALID, "a directory's path must be 1 to %d bytes long",
                        FOLDER_PATH_BYTES_MAX);
    rkv_format(folder->path, sizeof folder->path, "%s", path);
    folder->fd = openat(AT_FDCWD, path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (folder->fd < 0 && errno == ENOENT && create) {
        int code = make_folders(folder->path);
        if (code)
            return rkv_file_fail(error, code, "create", folder, "");
        folder->fd = openat(AT_FDCWD, path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    }
    return folder->fd < 0 ? rkv_file_fail(error, errno, "open", folder, "") : RKV_OK;
}

enum rkv_status rkv_folder_open_within(struct rkv_folder *folder, const struct rkv_folder *parent,
                                       const char *name, bool create, struct rkv_error *error)
{
    char path[RKV_PATH_BYTES];
    rkv_format(path, sizeof path, "%s/%s", parent->path, name);
    return rkv_folder_open(folder, path, create, error);
}

void rkv_folder_close(struct rkv_folder *folder)
{
    rkv_file_close(&folder->fd);
}

int rkv_folder_sync(const struct rkv_folder *folder)
{
    return outcome(fsync(folder->fd));
}

int rkv_folder_sync_name(const struct rkv_folder *folder)
{
    int fd;
    int code = rkv_file_open(folder, "..", O_RDONLY | O_DIRECTORY, &fd);
    if (!code)
        code = outcome(fsync(fd));
    rkv_file_close(&fd);
    /* Where the folder above cannot be read or synced, no server has made this one. */
    return code == EACCES || code == EPERM || code == EROFS || code == EINVAL ? 0 : code;
}

int rkv_folder_each(const struct rkv_folder *folder, bool (*visit)(void *context, const char *name),
                    void *context)
{
    int fd;
    int code = rkv_file_open(folder, ".", O_RDONLY | O_DIRECTORY, &fd);
    if (code)
        return code;
    DIR *listing = fdopendir(fd);
    if (!listing) {
        code = errno;
        rkv_file_close(&fd);
        return code;
    }
    for (;;) {
        errno = 0;
        const struct dirent *entry = readdir(listing);
        if (!entry) {
            code = errno;
            break;
        }
        if (strcmp(entry->d_name, ".") != 0 && strcmp(entry->d_name, "..") != 0 &&
            !visit(context, entry->d_name))
            break;
    }
    (void)closedir(listing);
    return code;
}

int rkv_folder_space(const struct rkv_folder *folder, uint64_t *total_bytes, uint64_t *free_bytes)
{
    struct statvfs space = {0};
    int code = outcome(fstatvfs(folder->fd, &space));
    *total_bytes = space.f_blocks * space.f_frsize;
    *free_bytes = space.f_bavail * space.f_frsize;
    return code;
}

int rkv_file_open(const struct rkv_folder *folder, const char *name, int flags, int *fd)
{
    *fd = openat(folder->fd, name, flags | O_CLOEXEC, 0600);
    return outcome(*fd);
}

int rkv_file_open_direct(const struct rkv_folder *folder, const char *name, int flags, int *fd,
                         bool *direct)
{
    int code = rkv_file_open(folder, name, flags | O_DIRECT, fd);
    *direct = code == 0;
    return code == EINVAL ? rkv_file_open(folder, name, flags, fd) : code;
}

uint32_t rkv_file_alignment(int fd)
{
#ifdef STATX_DIOALIGN /* since Linux 6.1 */
    struct statx facts;
    if (statx(fd, "", AT_EMPTY_PATH, STATX_DIOALIGN, &facts) == 0 &&
        facts.stx_mask & STATX_DIOALIGN && facts.stx_dio_offset_align)
        return (uint32_t)rkv_min(facts.stx_dio_offset_align, 4096);
#endif
    (void)fd;
    return 4096;
}

int rkv_file_open_durable(const struct rkv_folder *folder, const char *name, int *fd, bool *direct)
{
    /* O_DIRECT alone would leave the bytes in the drive's cache. */
    return rkv_file_open_direct(folder, name, O_RDWR | O_DSYNC, fd, direct);
}

void rkv_file_close(int *fd)
{
    /* What matters has been synced, so closing has nothing to report. */
    if (*fd >= 0)
        (void)close(*fd);
    *fd = -1;
}

int rkv_file_read(int fd, void *data, size_t bytes, uint64_t offset)
{
    for (size_t done = 0; done < bytes;) {
        ssize_t count = pread(fd, (char *)data + done, bytes - done, (off_t)(offset + done));
        if (count > 0)
            done += (size_t)count;
        else if (count == 0)
            return ENODATA;
        else if (errno != EINTR)
            return errno;
    }
    return 0;
}

int rkv_file_write(int fd, const void *data, size_t bytes, uint64_t offset)
{
    for (size_t done = 0; done < bytes;) {
        ssize_t count = pwrite(fd, (const char *)data + done, bytes - done, (off_t)(offset + done));
        if (count > 0)
            done += (size_t)count;
        else if (count == 0)
            return EIO;
        else if (errno != EINTR)
            return errno;
    }
    return 0;
}

int rkv_file_sync(int fd)
{
    return outcome(fdatasync(fd));
}

int rkv_file_size(int fd, uint64_t *bytes)
{
    struct stat facts = {0};
    int code = outcome(fstat(fd, &facts));
    *bytes = (uint64_t)facts.st_size;
    return code;
}

int rkv_file_size_of(const struct rkv_folder *folder, const char *name, uint64_t *bytes)
{
    struct stat facts = {0};
    int code = outcome(fstatat(folder->fd, name, &facts, 0));
    *bytes = (uint64_t)facts.st_size;
    return code;
}

int rkv_file_inode(int fd, struct rkv_inode *inode)
{
    struct stat facts = {0};
    int code = outcome(fstat(fd, &facts));
    *inode = (struct rkv_inode){facts.st_dev, facts.st_ino};
    return code;
}

bool rkv_file_is_gone(const struct rkv_folder *folder, const char *name,
                      const struct rkv_inode *inode)
{
    struct stat facts;
    if (fstatat(folder ? folder->fd : AT_FDCWD, name, &facts, 0) < 0)
        return errno == ENOENT || errno == ENOTDIR;
    return inode && (facts.st_dev != inode->device || facts.st_ino != inode->number);
}

void rkv_file_read_ahead(int fd, uint64_t offset, uint64_t bytes)
{
    (void)posix_fadvise(fd, (off_t)offset, (off_t)bytes, POSIX_FADV_WILLNEED); /* only advice */
}

int rkv_file_truncate(int fd, uint64_t bytes)
{
    return outcome(ftruncate(fd, (off_t)bytes));
}

int rkv_file_reserve(int fd, uint64_t offset, uint64_t bytes)
{
    int code;
    do
        code = outcome(fallocate(fd, 0, (off_t)offset, (off_t)bytes));
    while (code == EINTR);
    return code;
}

struct removal {
    struct rkv_folder folder;
    int code;
};

static bool remove_entry(void *context, const char *name)
{
    struct removal *removal = context;
    removal->code = rkv_file_remove(&removal->folder, name);
    return removal->code == 0;
}

int rkv_file_remove(const struct rkv_folder *folder, const char *name)
{
    int code = outcome(unlinkat(folder->fd, name, 0));
    if (code != EISDIR)
        return code == ENOENT ? 0 : code;
    struct removal inner = {.code = 0};
    code = rkv_file_open(folder, name, O_RDONLY | O_DIRECTORY | O_NOFOLLOW, &inner.folder.fd);
    if (code)
        return code;
    code = rkv_folder_each(&inner.folder, remove_entry, &inner);
    rkv_folder_close(&inner.folder);
    if (code || inner.code)
        return code ? code : inner.code;
    return outcome(unlinkat(folder->fd, name, AT_REMOVEDIR));
}

int rkv_file_rename(const struct rkv_folder *folder, const char *from, const char *to)
{
    return outcome(renameat(folder->fd, from, folder->fd, to));
}

int rkv_file_load(const struct rkv_folder *folder, const char *name, void *data, size_t *bytes)
{
    int fd;
    uint64_t size = 0;
    int code = rkv_file_open(folder, name, O_RDONLY | O_NONBLOCK, &fd);
    if (!code)
        code = rkv_file_size(fd, &size);
    *bytes = rkv_min(*bytes, size);
    if (!code)
        code = rkv_file_read(fd, data, *bytes, 0);
    rkv_file_close(&fd);
    return code;
}

int rkv_file_replace(const struct rkv_folder *folder, const char *name, struct rkv_bytes content)
{
    char unfinished[64];
    rkv_format(unfinished, sizeof unfinished, "%s.new", name);
    int fd = -1;
    int code = rkv_file_open(folder, unfinished, O_WRONLY | O_CREAT | O_TRUNC, &fd);
    if (!code)
        code = rkv_file_write(fd, content.data, content.size, 0);
    if (!code)
        code = rkv_file_sync(fd);
    rkv_file_close(&fd);
    if (!code)
        code = rkv_file_rename(folder, unfinished, name);
    return code ? code : rkv_folder_sync(folder);
}
