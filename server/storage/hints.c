#include "server/storage/hints.h"

#include <errno.h>
#include <stdlib.h>

#include "common/format/checksum.h"
#include "server/storage/files.h"

#define NAME "HOT"
#define UNFINISHED NAME ".new"

/* Seeds the checksum, so that a file of another layout is ignored like a damaged one. */
#define LAYOUT 1

static int replace(const struct rkv_folder *folder, struct rkv_bytes hints)
{
    uint64_t checksum = rkv_checksum(hints.data, hints.size, LAYOUT);
    int fd = -1;
    int code = rkv_file_open(folder, UNFINISHED, O_WRONLY | O_CREAT | O_TRUNC, &fd);
    if (!code)
        code = rkv_file_write(fd, &checksum, sizeof checksum, 0);
    if (!code)
        code = rkv_file_write(fd, hints.data, hints.size, sizeof checksum);
    rkv_file_close(&fd);
    if (!code)
        code = rkv_file_rename(folder, UNFINISHED, NAME);
    if (code)
        (void)rkv_file_remove(folder, UNFINISHED); /* if it stays, the next write replaces it */
    return code;
}

enum rkv_status rkv_hints_write(const char *directory, struct rkv_bytes hints,
                                struct rkv_error *error)
{
    struct rkv_folder folder;
    enum rkv_status status = rkv_folder_open(&folder, directory, false, error);
    if (status != RKV_OK)
        return status;
    int code = hints.size ? replace(&folder, hints) : rkv_file_remove(&folder, NAME);
    if (code)
        status = rkv_file_fail(error, code, "write", &folder, NAME);
    rkv_folder_close(&folder);
    return status;
}

static enum rkv_status load(const struct rkv_folder *folder, int fd, uint8_t **hints, size_t *bytes,
                            struct rkv_error *error)
{
    uint64_t checksum, file_bytes;
    int code = rkv_file_size(fd, &file_bytes);
    if (code)
        return rkv_file_fail(error, code, "measure", folder, NAME);
    if (file_bytes <= sizeof checksum || file_bytes > sizeof checksum + RKV_HINTS_BYTES_MAX)
        return rkv_fail(error, RKV_CORRUPT, "%s/%s has an impossible length", folder->path, NAME);
    size_t size = file_bytes - sizeof checksum;
    uint8_t *data = malloc(size);
    code = data ? rkv_file_read(fd, &checksum, sizeof checksum, 0) : ENOMEM;
    if (!code)
        code = rkv_file_read(fd, data, size, sizeof checksum);
    if (code || checksum != rkv_checksum(data, size, LAYOUT)) {
        free(data);
        return code ? rkv_file_fail(error, code, "read", folder, NAME)
                    : rkv_fail(error, RKV_CORRUPT, "%s/%s fails its checksum", folder->path, NAME);
    }
    *hints = data;
    *bytes = size;
    return RKV_OK;
}

enum rkv_status rkv_hints_read(const char *directory, uint8_t **hints, size_t *bytes,
                               struct rkv_error *error)
{
    struct rkv_folder folder;
    enum rkv_status status = rkv_folder_open(&folder, directory, false, error);
    if (status != RKV_OK)
        return status;
    int fd = -1;
    int code = rkv_file_open(&folder, NAME, O_RDONLY, &fd);
    status = code == ENOENT ? RKV_NOT_FOUND
             : code         ? rkv_file_fail(error, code, "open", &folder, NAME)
                            : load(&folder, fd, hints, bytes, error);
    rkv_file_close(&fd);
    rkv_folder_close(&folder);
    return status;
}
