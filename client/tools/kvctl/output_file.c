#include "client/tools/kvctl/output_file.h"

#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <libgen.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/base/text.h"
#include "common/base/util.h"

static const char *_Atomic open_draft;

static void remove_draft_and_end(int number)
{
    const char *draft = open_draft;
    if (draft)
        (void)unlink(draft);
    (void)raise(number);
}

/* So that Ctrl-C leaves no half of a dump behind. A signal that is ignored stays so. */
static void remove_draft_on_signals(void)
{
    static const int endings[] = {SIGHUP, SIGINT, SIGTERM};
    const struct sigaction removal = {.sa_handler = remove_draft_and_end,
                                      .sa_flags = (int)SA_RESETHAND};
    for (size_t i = 0; i < RKV_COUNT(endings); i++) {
        struct sigaction present;
        RKV_ASSERT(sigaction(endings[i], NULL, &present) == 0);
        if (present.sa_handler == SIG_DFL)
            RKV_ASSERT(sigaction(endings[i], &removal, NULL) == 0);
    }
}

bool rkv_output_is_stdout(const char *path)
{
    return strcmp(path, "-") == 0 || strcmp(path, "/dev/stdout") == 0;
}

/* The caller has opened the file behind such a name, and may be appending to it. */
static bool names_a_descriptor(const char *path)
{
    return fnmatch("@(/dev/std@(in|out|err)|/dev/fd/*|/proc/*/fd/*)", path, FNM_EXTMATCH) == 0;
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
    if (exists && (!S_ISREG(old.st_mode) || names_a_descriptor(path))) {
        file->stream = fopen(path, S_ISREG(old.st_mode) ? "ae" : "we");
        return file->stream ? RKV_OK : rkv_fail_errno(error, RKV_IO, errno, "open %s", path);
    }
    if (exists && access(path, W_OK) != 0)
        return rkv_fail_errno(error, RKV_IO, errno, "open %s", path);
    rkv_format(file->draft, sizeof file->draft, "%s.part-XXXXXX", file->path);
    remove_draft_on_signals();
    int descriptor = mkostemp(file->draft, O_CLOEXEC); /* with mode 0600 */
    if (descriptor < 0)
        return rkv_fail_errno(error, RKV_IO, errno, "create %s", path);
    file->stream = fdopen(descriptor, "w");
    if (file->stream) {
        open_draft = file->draft;
        return RKV_OK;
    }
    int cause = errno;
    (void)close(descriptor);
    (void)unlink(file->draft);
    return rkv_fail_errno(error, RKV_IO, cause, "create %s", path);
}

/* Without this, a power cut could undo the renaming. */
static enum rkv_status sync_folder(const char *path, struct rkv_error *error)
{
    char copy[PATH_MAX];
    rkv_format(copy, sizeof copy, "%s", path);
    int folder = open(dirname(copy), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (folder < 0) /* a folder may take files and yet not be readable */
        return errno == EACCES
                   ? RKV_OK
                   : rkv_fail_errno(error, RKV_IO, errno, "open the folder of %s", path);
    /* EINVAL comes from a file system that has no such sync. */
    enum rkv_status status =
        fsync(folder) == 0 || errno == EINVAL
            ? RKV_OK
            : rkv_fail_errno(error, RKV_IO, errno, "sync the folder of %s", path);
    (void)close(folder);
    return status;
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
    open_draft = NULL;
    return drafted && status == RKV_OK ? sync_folder(file->path, error) : status;
}
