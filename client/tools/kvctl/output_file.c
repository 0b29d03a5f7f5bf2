#include "client/tools/kvctl/output_file.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/base/text.h"

static mode_t new_file_mode(void)
{
    mode_t mask = umask(0);
    umask(mask);
    return 0666 & ~mask;
}

enum rkv_status rkv_output_open(struct rkv_output_file *file, const char *path,
                                struct rkv_error *error)
{
    if (strlen(path) >= sizeof file->path)
        return rkv_fail_errno(error, RKV_INVALID, ENAMETOOLONG, "create %.60s", path);
    if (!realpath(path, file->path))
        rkv_format(file->path, sizeof file->path, "%s", path);
    file->draft[0] = '\0';

    struct stat old;
    bool exists = stat(path, &old) == 0;
    if (exists && !S_ISREG(old.st_mode)) {
        file->stream = fopen(path, "we");
        return file->stream ? RKV_OK : rkv_fail_errno(error, RKV_IO, errno, "open %s", path);
    }
    if (exists && access(path, W_OK) != 0)
        return rkv_fail_errno(error, RKV_IO, errno, "open %s", path);
    rkv_format(file->draft, sizeof file->draft, "%s.part-XXXXXX", file->path);
    int descriptor = mkstemp(file->draft);
    if (descriptor < 0)
        return rkv_fail_errno(error, RKV_IO, errno, "create %s", path);
    if (fchmod(descriptor, exists ? old.st_mode & 0777 : new_file_mode()) == 0 &&
        (file->stream = fdopen(descriptor, "w")))
        return RKV_OK;
    int cause = errno;
    (void)close(descriptor);
    (void)unlink(file->draft);
    return rkv_fail_errno(error, RKV_IO, cause, "create %s", path);
}

enum rkv_status rkv_output_close(struct rkv_output_file *file, enum rkv_status status,
                                 struct rkv_error *error)
{
    bool drafted = file->draft[0];
    if (status == RKV_OK && (fflush(file->stream) != 0 || ferror(file->stream) ||
                             (drafted && fsync(fileno(file->stream)) != 0)))
        status = rkv_fail_errno(error, RKV_IO, errno, "write %s", file->path);
    if (fclose(file->stream) != 0 && status == RKV_OK)
        status = rkv_fail_errno(error, RKV_IO, errno, "write %s", file->path);
    if (drafted && status == RKV_OK && rename(file->draft, file->path) != 0)
        status = rkv_fail_errno(error, RKV_IO, errno, "replace %s", file->path);
    if (drafted && status != RKV_OK)
        (void)unlink(file->draft);
    return status;
}
