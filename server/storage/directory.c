#include "server/storage/directory.h"

#include <errno.h>
#include <sys/file.h>

#include "common/base/text.h"

#define MARK RKV_FORMAT_FILE
#define MARK_UNFINISHED "FORMAT.new"
#define MARK_TEXT "rdmakv data directory, format "
#define LABEL RKV_DRIVE_FILE
#define SEGMENTS "segments"

/* What a crash can leave of a directory that was being made. After the first four, format 1's. */
static const char *const contents[] = {RKV_MANIFEST_FILE, RKV_SYNC_MARKER_FILE, "index", SEGMENTS,
                                       "data.mdb",        "lock.mdb",           "log",   "blobs"};
#define PRESENT_CONTENTS 4

enum rkv_status rkv_directory_read_format(const struct rkv_folder *root, uint64_t *format,
                                          struct rkv_error *error)
{
    char text[64] = {0};
    size_t bytes = sizeof text - 1;
    *format = 0;
    int code = rkv_file_load(root, MARK, text, &bytes);
    if (code)
        return code == ENOENT ? RKV_NOT_FOUND : rkv_file_fail(error, code, "read", root, MARK);
    text[strcspn(text, "\n")] = '\0';
    if (strncmp(text, MARK_TEXT, strlen(MARK_TEXT)) != 0 ||
        !rkv_parse_count(text + strlen(MARK_TEXT), format) || *format == 0)
        return rkv_fail(error, RKV_INVALID,
                        "%s is not an rdmakv data directory: its " MARK
                        " file is foreign or damaged",
                        root->path);
    if (*format > RKV_DISK_FORMAT)
        return rkv_fail(error, RKV_UNSUPPORTED,
                        "%s has format %lu, which is newer than this server's %d; use a newer "
                        "kvserver",
                        root->path, *format, RKV_DISK_FORMAT);
    return RKV_OK;
}

struct survey {
    bool unfinished, labelled;
    char ours[32], foreign[64];
};

static bool survey_entry(void *context, const char *name)
{
    struct survey *survey = context;
    for (size_t i = 0; i < RKV_COUNT(contents); i++) {
        if (strcmp(name, contents[i]) == 0) {
            rkv_format(survey->ours, sizeof survey->ours, "%s", name);
            return true;
        }
    }
    if (strcmp(name, MARK_UNFINISHED) == 0)
        survey->unfinished = true;
    else if (strcmp(name, LABEL) == 0)
        survey->labelled = true;
    else if (strncmp(name, RKV_SLOTS_FILE, strlen(RKV_SLOTS_FILE)) == 0) /* a repair's */
        rkv_format(survey->ours, sizeof survey->ours, "%s", name);
    else if (strcmp(name, "lost+found") != 0 && strcmp(name, LABEL ".new") != 0)
        rkv_format(survey->foreign, sizeof survey->foreign, "%s", name);
    return true;
}

static enum rkv_status remove_contents(const struct rkv_folder *root, size_t from, size_t until,
                                       struct rkv_error *error)
{
    for (size_t i = from; i < until; i++) {
        int code = rkv_file_remove(root, contents[i]);
        if (code)
            return rkv_file_fail(error, code, "remove", root, contents[i]);
    }
    return RKV_OK;
}

static enum rkv_status write_unfinished_mark(const struct rkv_folder *root, struct rkv_error *error)
{
    char text[64];
    size_t length = rkv_format(text, sizeof text, MARK_TEXT "%d\n", RKV_DISK_FORMAT);
    int fd;
    int code = rkv_file_open(root, MARK_UNFINISHED, O_WRONLY | O_CREAT | O_TRUNC, &fd);
    if (!code)
        code = rkv_file_write(fd, text, length, 0);
    if (!code)
        code = rkv_file_sync(fd);
    rkv_file_close(&fd);
    if (!code)
        code = rkv_folder_sync(root);
    return code ? rkv_file_fail(error, code, "write", root, MARK_UNFINISHED) : RKV_OK;
}

/* Whether a directory with no FORMAT may be used. */
static enum rkv_status check_unmarked(const struct rkv_directory *directory, unsigned drive,
                                      bool writable, struct rkv_error *error)
{
    const struct rkv_folder *root = &directory->drives[drive].root;
    struct survey survey = {0};
    int code = rkv_folder_each(root, survey_entry, &survey);
    if (code)
        return rkv_file_fail(error, code, "list", root, "");
    if (survey.labelled && drive && directory->format)
        return RKV_OK;
    if (survey.labelled)
        return rkv_fail(error, RKV_INVALID,
                        "%s is a further drive of another data directory; give that one as the "
                        "first --data-dir",
                        root->path);
    if (!writable && !drive)
        return rkv_fail(error, RKV_INVALID,
                        "%s is not an rdmakv data directory: it has no " MARK " file", root->path);
    if (survey.foreign[0] || (survey.ours[0] && (drive || !survey.unfinished)))
        return rkv_fail(error, RKV_INVALID,
                        "%s is not an rdmakv data directory: it holds \"%s\" and no " MARK
                        " file; give --data-dir a new or empty directory",
                        root->path, survey.foreign[0] ? survey.foreign : survey.ours);
    return RKV_OK;
}

static enum rkv_status lock_drive(struct rkv_directory *directory, unsigned drive,
                                  struct rkv_error *error)
{
    const struct rkv_folder *root = &directory->drives[drive].root;
    struct rkv_inode own;
    int code = rkv_file_inode(root->fd, &own);
    for (unsigned i = 0; i < drive && !code; i++)
        if (!rkv_file_is_gone(&directory->drives[i].root, ".", &own))
            return rkv_fail(error, RKV_INVALID, "--data-dir names %s twice", root->path);
    if (!code && flock(root->fd, LOCK_EX | LOCK_NB) < 0)
        code = errno;
    if (code == EWOULDBLOCK)
        return rkv_fail(error, RKV_BUSY,
                        "%s is locked: it is in use by another kvserver; stop that one, or choose "
                        "another --data-dir",
                        root->path);
    return code ? rkv_file_fail(error, code, "lock", root, "") : RKV_OK;
}

static enum rkv_status open_drive(struct rkv_directory *directory, const char *path, bool writable,
                                  struct rkv_error *error)
{
    if (directory->drive_count == RKV_DRIVES_MAX)
        return rkv_fail(error, RKV_INVALID, "--data-dir may be given %d times", RKV_DRIVES_MAX);
    unsigned number = directory->drive_count++;
    struct rkv_drive *drive = &directory->drives[number];
    drive->segments.fd = -1;
    uint64_t format = 0;
    enum rkv_status status = rkv_folder_open(&drive->root, path, writable, error);
    if (status == RKV_OK)
        status = lock_drive(directory, number, error);
    if (status == RKV_OK)
        status = rkv_directory_read_format(&drive->root, &format, error);
    if (status == RKV_NOT_FOUND)
        return check_unmarked(directory, number, writable, error);
    if (status == RKV_OK && number)
        return rkv_fail(error, RKV_INVALID,
                        "%s is a data directory of its own; give it as the first --data-dir, and "
                        "only its further drives or empty directories after it",
                        path);
    directory->format = number ? directory->format : format;
    return status;
}

enum rkv_status rkv_directory_open(struct rkv_directory *directory, const char *path,
                                   const char *const *more_paths, bool writable,
                                   struct rkv_error *error)
{
    directory->format = directory->drive_count = 0;
    directory->index.fd = -1;
    enum rkv_status status = open_drive(directory, path, writable, error);
    for (; status == RKV_OK && more_paths && *more_paths; more_paths++)
        status = open_drive(directory, *more_paths, writable, error);
    if (status != RKV_OK || directory->format)
        return status;
    status = remove_contents(rkv_directory_root(directory), 0, RKV_COUNT(contents), error);
    return status == RKV_OK ? write_unfinished_mark(rkv_directory_root(directory), error) : status;
}

/* Some copying tools drop empty folders. If one held anything, that is missed later, by name. */
static enum rkv_status enter(struct rkv_folder *folder, const struct rkv_folder *root,
                             const char *name, bool writable, struct rkv_error *error)
{
    rkv_folder_close(folder);
    enum rkv_status status = rkv_folder_open_within(folder, root, name, writable, error);
    return !writable && rkv_file_is_gone(root, name, NULL) ? RKV_OK : status;
}

enum rkv_status rkv_directory_enter(struct rkv_directory *directory, bool writable,
                                    struct rkv_error *error)
{
    struct rkv_drive *first = directory->drives;
    directory->entered_count = 1;
    enum rkv_status status = enter(&directory->index, &first->root, "index", writable, error);
    return status == RKV_OK ? enter(&first->segments, &first->root, SEGMENTS, writable, error)
                            : status;
}

/* Sets *number to 0 for a drive that the manifest has yet to count. */
static enum rkv_status read_label(const struct rkv_folder *root,
                                  const struct rkv_manifest *manifest, uint64_t *number,
                                  struct rkv_error *error)
{
    struct rkv_drive_label label = {0};
    size_t bytes = sizeof label;
    *number = 0;
    int code = rkv_file_load(root, LABEL, &label, &bytes);
    if (code)
        return code == ENOENT ? RKV_OK : rkv_file_fail(error, code, "read", root, LABEL);
    if (label.sum != rkv_sum_of_rest(&label, sizeof label, 0))
        return rkv_file_damaged(error, root, LABEL, 0, "it fails its checksum" RKV_SALVAGE);
    if (label.salt != manifest->salt)
        return rkv_fail(
            error, RKV_INVALID,
            "%s is a further drive of another data directory; leave it out, or empty it",
            root->path);
    *number = label.number < manifest->drives ? label.number : 0;
    return RKV_OK;
}

enum rkv_status rkv_directory_match_drives(struct rkv_directory *directory,
                                           struct rkv_manifest *manifest, bool writable,
                                           struct rkv_error *error)
{
    uint64_t numbers[RKV_DRIVES_MAX] = {0}, seen = 1;
    enum rkv_status status = RKV_OK;
    for (unsigned i = 1; i < directory->drive_count; i++) {
        struct rkv_drive *drive = &directory->drives[i];
        if (status == RKV_OK)
            status = read_label(&drive->root, manifest, &numbers[i], error);
        if (status == RKV_OK && numbers[i] && seen >> numbers[i] & 1)
            status = rkv_fail(error, RKV_INVALID, "%s is a copy of another --data-dir",
                              drive->root.path);
        seen |= (uint64_t)1 << numbers[i];
        /* Even after a failure, since a repair goes on. */
        (void)enter(&drive->segments, &drive->root, SEGMENTS, false, NULL);
    }
    directory->entered_count = directory->drive_count;
    unsigned given = (unsigned)__builtin_popcountll(seen);
    if (status == RKV_OK && given < manifest->drives)
        return rkv_fail(error, RKV_INVALID,
                        "%s has its values on %u drives, and only %u of them %s given; give "
                        "--data-dir once for each, and see that each is mounted",
                        rkv_directory_root(directory)->path, manifest->drives, given,
                        given == 1 ? "is" : "are");
    for (unsigned i = 1; i < directory->drive_count && status == RKV_OK; i++) {
        struct rkv_drive *drive = &directory->drives[i];
        if (writable && !numbers[i]) {
            struct rkv_drive_label label = {.salt = manifest->salt, .number = manifest->drives++};
            label.sum = rkv_sum_of_rest(&label, sizeof label, 0);
            /* A label must not outlast FORMAT, which a server that was killed may not have synced.
             */
            int code = rkv_folder_sync(rkv_directory_root(directory));
            if (!code)
                code = rkv_folder_sync_name(&drive->root);
            if (!code)
                code =
                    rkv_file_replace(&drive->root, LABEL, (struct rkv_bytes){&label, sizeof label});
            if (code)
                return rkv_file_fail(error, code, "write", &drive->root, LABEL);
        }
        status = enter(&drive->segments, &drive->root, SEGMENTS, writable, error);
    }
    return status;
}

enum rkv_status rkv_directory_clear(struct rkv_directory *directory, struct rkv_error *error)
{
    enum rkv_status status = RKV_OK;
    /* The manifest goes first and for good, since the rest mean nothing without it. */
    for (size_t count = 1; count <= PRESENT_CONTENTS && status == RKV_OK; count += 3) {
        status = remove_contents(rkv_directory_root(directory), 0, count, error);
        int code = status == RKV_OK ? rkv_folder_sync(rkv_directory_root(directory)) : 0;
        if (code)
            status = rkv_file_fail(error, code, "sync", rkv_directory_root(directory), "");
    }
    return status;
}

enum rkv_status rkv_directory_drop_old(struct rkv_directory *directory, struct rkv_error *error)
{
    const struct rkv_folder *root = rkv_directory_root(directory);
    /* A server that was killed may have renamed FORMAT, and not yet synced that. */
    int code = rkv_folder_sync(root);
    enum rkv_status status =
        code ? RKV_OK : remove_contents(root, PRESENT_CONTENTS, RKV_COUNT(contents), error);
    if (!code && status == RKV_OK)
        code = rkv_folder_sync(root);
    return code ? rkv_file_fail(error, code, "sync", root, "") : status;
}

enum rkv_status rkv_directory_finish(struct rkv_directory *directory, struct rkv_error *error)
{
    const struct rkv_folder *root = rkv_directory_root(directory);
    enum rkv_status status = directory->format ? write_unfinished_mark(root, error) : RKV_OK;
    if (status != RKV_OK)
        return status;
    int code = rkv_folder_sync_name(root);
    if (!code)
        code = rkv_folder_sync(root);
    if (!code)
        code = rkv_file_rename(root, MARK_UNFINISHED, MARK);
    if (!code)
        code = rkv_folder_sync(root);
    directory->format = RKV_DISK_FORMAT;
    return code ? rkv_file_fail(error, code, "create", root, MARK) : RKV_OK;
}

void rkv_directory_close(struct rkv_directory *directory)
{
    if (directory->drive_count)
        rkv_folder_close(&directory->index);
    while (directory->drive_count) {
        struct rkv_drive *drive = &directory->drives[--directory->drive_count];
        rkv_folder_close(&drive->segments);
        rkv_folder_close(&drive->root);
    }
}
