#include "server/storage/directory.h"

#include <errno.h>
#include <sys/file.h>

#include "common/base/text.h"
#include "server/storage/format.h"

#define MARK RKV_FORMAT_FILE
#define MARK_UNFINISHED "FORMAT.new"
#define MARK_TEXT "rdmakv data directory, format "

static const char *const contents[] = {RKV_TREE_FILE, "lock.mdb", "log", "blobs"};

static enum rkv_status read_mark(const struct rkv_folder *root, int fd, struct rkv_error *error)
{
    char text[64] = {0};
    uint64_t bytes;
    int code = rkv_file_size(fd, &bytes);
    if (!code)
        code = rkv_file_read(fd, text, rkv_min(bytes, sizeof text - 1), 0);
    if (code)
        return rkv_file_fail(error, code, "read", root, MARK);
    text[strcspn(text, "\n")] = '\0';
    uint64_t format = 0;
    if (strncmp(text, MARK_TEXT, strlen(MARK_TEXT)) != 0 ||
        !rkv_parse_count(text + strlen(MARK_TEXT), &format) || format == 0)
        return rkv_fail(error, RKV_INVALID,
                        "%s is not an rdmakv data directory: its " MARK
                        " file is foreign or damaged",
                        root->path);
    if (format > RKV_DISK_FORMAT)
        return rkv_fail(error, RKV_UNSUPPORTED,
                        "%s has format %lu, which is newer than this server's %d; use a newer "
                        "kvserver",
                        root->path, format, RKV_DISK_FORMAT);
    return RKV_OK;
}

enum rkv_status rkv_directory_check_format(const struct rkv_folder *root, struct rkv_error *error)
{
    int fd;
    int code = rkv_file_open(root, MARK, O_RDONLY | O_NONBLOCK, &fd);
    if (code)
        return code == ENOENT ? RKV_NOT_FOUND : rkv_file_fail(error, code, "open", root, MARK);
    enum rkv_status status = read_mark(root, fd, error);
    rkv_file_close(&fd);
    return status;
}

struct survey {
    bool unfinished;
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
    else if (strcmp(name, "lost+found") != 0)
        rkv_format(survey->foreign, sizeof survey->foreign, "%s", name);
    return !survey->foreign[0];
}

static enum rkv_status begin_making(const struct rkv_folder *root, struct rkv_error *error)
{
    struct survey survey = {0};
    int code = rkv_folder_each(root, survey_entry, &survey);
    if (code)
        return rkv_file_fail(error, code, "list", root, "");
    if (survey.foreign[0] || (survey.ours[0] && !survey.unfinished))
        return rkv_fail(error, RKV_INVALID,
                        "%s is not an rdmakv data directory: it holds \"%s\" and no " MARK
                        " file; give --data-dir a new or empty directory",
                        root->path, survey.foreign[0] ? survey.foreign : survey.ours);
    for (size_t i = 0; i < RKV_COUNT(contents); i++) {
        code = rkv_file_remove(root, contents[i]);
        if (code)
            return rkv_file_fail(error, code, "remove", root, contents[i]);
    }
    char text[64];
    size_t length = rkv_format(text, sizeof text, MARK_TEXT "%d\n", RKV_DISK_FORMAT);
    int fd;
    code = rkv_file_open(root, MARK_UNFINISHED, O_WRONLY | O_CREAT, &fd);
    if (!code)
        code = rkv_file_write(fd, text, length, 0);
    if (!code)
        code = rkv_file_sync(fd);
    rkv_file_close(&fd);
    if (!code)
        code = rkv_folder_sync(root);
    return code ? rkv_file_fail(error, code, "write", root, MARK_UNFINISHED) : RKV_OK;
}

enum rkv_status rkv_directory_open(struct rkv_directory *directory, const char *path, bool writable,
                                   struct rkv_error *error)
{
    struct rkv_folder *root = &directory->root;
    directory->log.fd = directory->blobs.fd = -1;
    directory->fresh = false;
    enum rkv_status status = rkv_folder_open(root, path, writable, error);
    if (status != RKV_OK)
        return status;
    if (flock(root->fd, LOCK_EX | LOCK_NB) < 0) {
        if (errno != EWOULDBLOCK)
            return rkv_file_fail(error, errno, "lock", root, "");
        return rkv_fail(error, RKV_BUSY,
                        "%s is locked: it is in use by another kvserver; stop that one, or choose "
                        "another --data-dir",
                        path);
    }
    status = rkv_directory_check_format(root, error);
    if (status == RKV_NOT_FOUND && writable) {
        directory->fresh = true;
        status = begin_making(root, error);
    } else if (status == RKV_NOT_FOUND) {
        status = rkv_fail(error, RKV_INVALID,
                          "%s is not an rdmakv data directory: it has no " MARK " file", path);
    }
    if (status != RKV_OK)
        return status;

    /* Some copying tools drop empty folders. If these held anything, it is missed later, by name.
     */
    status = rkv_folder_open_within(&directory->log, root, "log", writable, error);
    if (status == RKV_OK)
        status = rkv_folder_open_within(&directory->blobs, root, "blobs", writable, error);
    return status;
}

enum rkv_status rkv_directory_finish(struct rkv_directory *directory, struct rkv_error *error)
{
    int code = rkv_folder_sync(&directory->root);
    if (!code)
        code = rkv_file_rename(&directory->root, MARK_UNFINISHED, MARK);
    if (!code)
        code = rkv_folder_sync(&directory->root);
    return code ? rkv_file_fail(error, code, "create", &directory->root, MARK) : RKV_OK;
}

void rkv_directory_close(struct rkv_directory *directory)
{
    rkv_folder_close(&directory->blobs);
    rkv_folder_close(&directory->log);
    rkv_folder_close(&directory->root);
}
