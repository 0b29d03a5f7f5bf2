/* The seam: every system call on a file, except LMDB's own and those through io_uring.
 * Calls that return int give 0 or an errno value. */
#ifndef RKV_SERVER_DISK_FILES_H
#define RKV_SERVER_DISK_FILES_H

#include <fcntl.h>

#include "server/storage/disk.h"

struct rkv_folder {
    int fd; /* -1 when closed */
    char path[RKV_PATH_BYTES];
};

/* With `create`, makes it and any missing parents, durably. */
enum rkv_status rkv_folder_open(struct rkv_folder *folder, const char *path, bool create,
                                struct rkv_error *error);
enum rkv_status rkv_folder_open_within(struct rkv_folder *folder, const struct rkv_folder *parent,
                                       const char *name, bool create, struct rkv_error *error);
void rkv_folder_close(struct rkv_folder *folder);
int rkv_folder_sync(const struct rkv_folder *folder);

/* Makes its own name durable, should a server have been killed just after making it. */
int rkv_folder_sync_name(const struct rkv_folder *folder);

/* Visits each name but "." and "..", until visit() returns false. */
int rkv_folder_each(const struct rkv_folder *folder, bool (*visit)(void *context, const char *name),
                    void *context);

/* The size of the folder's file system, and what is free on it. */
int rkv_folder_space(const struct rkv_folder *folder, uint64_t *total_bytes, uint64_t *free_bytes);

int rkv_file_open(const struct rkv_folder *folder, const char *name, int flags, int *fd);

/* Opens a file so as to bypass the page cache, where the file system allows it. Memory and writes
 * must then be aligned to 4 KiB, and reads to rkv_file_alignment(). */
int rkv_file_open_direct(const struct rkv_folder *folder, const char *name, int flags, int *fd,
                         bool *direct);
uint32_t rkv_file_alignment(int fd);

/* The same, such that a write is durable once it completes. */
int rkv_file_open_durable(const struct rkv_folder *folder, const char *name, int *fd, bool *direct);

/* Accepts -1, and sets *fd to it. */
void rkv_file_close(int *fd);

/* ENODATA if the file ends too soon. */
int rkv_file_read(int fd, void *data, size_t bytes, uint64_t offset);
int rkv_file_write(int fd, const void *data, size_t bytes, uint64_t offset);
int rkv_file_sync(int fd);
int rkv_file_size(int fd, uint64_t *bytes);
int rkv_file_size_of(const struct rkv_folder *folder, const char *name, uint64_t *bytes);
int rkv_file_truncate(int fd, uint64_t bytes);

/* Which file a name or a descriptor stands for. */
struct rkv_inode {
    uint64_t device, number;
};

int rkv_file_inode(int fd, struct rkv_inode *inode);

/* Whether `name` is known to stand for no file now, or for another than `inode`, which is open.
 * With no `inode`, any file will do. With no `folder`, the name is a path. */
bool rkv_file_is_gone(const struct rkv_folder *folder, const char *name,
                      const struct rkv_inode *inode);

/* Has the kernel start reading a range into its cache. */
void rkv_file_read_ahead(int fd, uint64_t offset, uint64_t bytes);

/* Takes disk space for a range, and leaves what it holds alone. */
int rkv_file_reserve(int fd, uint64_t offset, uint64_t bytes);

/* Removes a file, or a folder with all that is in it. A missing name is not an error. */
int rkv_file_remove(const struct rkv_folder *folder, const char *name);
int rkv_file_rename(const struct rkv_folder *folder, const char *from, const char *to);

/* Reads up to *bytes of a small file, and sets that to how many there were. */
int rkv_file_load(const struct rkv_folder *folder, const char *name, void *data, size_t *bytes);

/* Gives a small file new content, durably, and whole or not at all. */
int rkv_file_replace(const struct rkv_folder *folder, const char *name, struct rkv_bytes content);

/* Describes `code` as "ACTION PATH/NAME: cause", and gives the status that fits it. */
enum rkv_status rkv_file_fail(struct rkv_error *error, int code, const char *action,
                              const struct rkv_folder *folder, const char *name);

/* Gives RKV_CORRUPT. */
enum rkv_status rkv_file_damaged(struct rkv_error *error, const struct rkv_folder *folder,
                                 const char *name, uint64_t offset, const char *what);

#endif
