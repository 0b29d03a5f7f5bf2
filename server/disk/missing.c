/* Noticing that the data directory, or a file of it, has been deleted, moved or replaced. Writes
 * and syncs of an open file go on succeeding then, but the next start would not find them. */
#include <errno.h>
#include <sys/inotify.h>
#include <unistd.h>

#include "common/base/text.h"
#include "server/disk/state.h"

enum rkv_status rkv_missing_prepare(struct rkv_disk *disk, struct rkv_error *error)
{
    /* Where the user's inotify instances are used up, every group has its files looked at. */
    uint32_t events = IN_DELETE | IN_MOVE | IN_MOVE_SELF;
    disk->watch_fd = inotify_init1(IN_NONBLOCK | IN_CLOEXEC);
    if (inotify_add_watch(disk->watch_fd, disk->directory.root.path, events) < 0 ||
        inotify_add_watch(disk->watch_fd, disk->directory.log.path, events) < 0)
        rkv_file_close(&disk->watch_fd);
    int code = rkv_file_inode(disk->tree.fd, &disk->tree_inode);
    if (!code)
        code = rkv_file_inode(disk->directory.blobs.fd, &disk->blobs_inode);
    return code ? rkv_file_fail(error, code, "examine", &disk->directory.root, "") : RKV_OK;
}

static void fail(struct rkv_disk *disk, const struct rkv_folder *folder, const char *name)
{
    struct rkv_error cause;
    rkv_fail(&cause, RKV_IO,
             "%s/%s has been deleted, moved or replaced; save the keys with kvctl dump before "
             "stopping the server",
             folder->path, name);
    rkv_disk_fail(disk, &cause);
}

/* By its whole path, which vouches for the folders above it too. */
static void check_segment(struct rkv_disk *disk, uint32_t slot)
{
    char path[RKV_PATH_BYTES];
    struct rkv_segment_name name = rkv_segment_name(slot);
    rkv_format(path, sizeof path, "%s/%s", disk->directory.log.path, name.text);
    rkv_lock(&disk->mutex);
    struct rkv_segment segment = disk->log.segments[slot];
    rkv_unlock(&disk->mutex);
    if (segment.bytes && rkv_file_is_gone(NULL, path, &segment.inode))
        fail(disk, &disk->directory.log, name.text);
}

static void check_root(struct rkv_disk *disk)
{
    const struct rkv_folder *root = &disk->directory.root;
    if (rkv_file_is_gone(root, RKV_TREE_FILE, &disk->tree_inode))
        fail(disk, root, RKV_TREE_FILE);
    else if (rkv_file_is_gone(root, "blobs", &disk->blobs_inode))
        fail(disk, root, "blobs");
    else if (rkv_file_is_gone(root, RKV_FORMAT_FILE, NULL))
        fail(disk, root, RKV_FORMAT_FILE);
}

void rkv_missing_check_all(struct rkv_disk *disk)
{
    for (uint32_t slot = 0; slot < disk->log.slots && !disk->failed; slot++)
        check_segment(disk, slot);
    check_root(disk);
}

void rkv_missing_check_if_changed(struct rkv_disk *disk)
{
    /* Looking a name up may wait for the disk, which a worker must not do as a matter of course. */
    char events[4096];
    if (read(disk->watch_fd, events, sizeof events) >= 0 || errno != EAGAIN)
        rkv_missing_check_all(disk);
}
