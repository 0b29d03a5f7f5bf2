#include "server/storage/health.h"

#include <errno.h>
#include <sys/inotify.h>
#include <unistd.h>

#include "server/runtime/report.h"
#include "server/storage/lanes.h"

struct rkv_disk_health {
    struct rkv_disk *disk;
    struct rkv_inode tree_inode, blobs_inode;
    int watch_fd;
    _Atomic bool failed;
    pthread_mutex_t mutex;
    struct rkv_error cause; /* constant once `failed` is set */
};

enum rkv_status rkv_health_open(struct rkv_disk *disk, struct rkv_error *error)
{
    struct rkv_disk_health *health = disk->health = rkv_part_allocate(sizeof *health, error);
    if (!health)
        return RKV_NO_RESOURCES;
    *health = (struct rkv_disk_health){.disk = disk, .mutex = PTHREAD_MUTEX_INITIALIZER};
    /* Where the user's inotify instances are used up, every group has its files looked at. */
    uint32_t events = IN_DELETE | IN_MOVE | IN_MOVE_SELF;
    health->watch_fd = inotify_init1(IN_NONBLOCK | IN_CLOEXEC);
    if (inotify_add_watch(health->watch_fd, disk->directory.root.path, events) < 0 ||
        inotify_add_watch(health->watch_fd, disk->directory.log.path, events) < 0)
        rkv_file_close(&health->watch_fd);
    int code = rkv_file_inode(disk->tree.fd, &health->tree_inode);
    if (!code)
        code = rkv_file_inode(disk->directory.blobs.fd, &health->blobs_inode);
    return code ? rkv_file_fail(error, code, "examine", &disk->directory.root, "") : RKV_OK;
}

void rkv_health_close(struct rkv_disk_health *health)
{
    if (health)
        rkv_file_close(&health->watch_fd);
    free(health);
}

void rkv_health_fail(struct rkv_disk_health *health, const struct rkv_error *cause)
{
    rkv_lock(&health->mutex);
    bool first = !health->failed;
    if (first)
        health->cause = *cause;
    health->failed = true;
    rkv_unlock(&health->mutex);
    if (!first)
        return;
    rkv_lane_signal(health->disk->lanes, 0); /* its worker ends the tickets that wait */
    rkv_report(RKV_ERROR, "%s; no write is accepted until the server is restarted", cause->text);
}

const char *rkv_health_failure(const struct rkv_disk_health *health)
{
    return health->failed ? health->cause.text : NULL;
}

bool rkv_disk_has_failed(struct rkv_disk *disk)
{
    return disk->health->failed;
}

enum rkv_status rkv_health_check(const struct rkv_disk_health *health, struct rkv_error *error)
{
    if (!health->failed)
        return RKV_OK;
    return rkv_fail(error, RKV_IO, "writes are refused since the disk failed: %s",
                    health->cause.text);
}

void rkv_health_fail_for_file(struct rkv_disk_health *health, const struct rkv_folder *folder,
                              const char *name)
{
    struct rkv_error cause;
    rkv_fail(&cause, RKV_IO,
             "%s/%s has been deleted, moved or replaced; save the keys with kvctl dump before "
             "stopping the server",
             folder->path, name);
    rkv_health_fail(health, &cause);
}

void rkv_health_check_files(struct rkv_disk_health *health)
{
    const struct rkv_folder *root = &health->disk->directory.root;
    if (rkv_file_is_gone(root, RKV_TREE_FILE, &health->tree_inode))
        rkv_health_fail_for_file(health, root, RKV_TREE_FILE);
    else if (rkv_file_is_gone(root, "blobs", &health->blobs_inode))
        rkv_health_fail_for_file(health, root, "blobs");
    else if (rkv_file_is_gone(root, RKV_FORMAT_FILE, NULL))
        rkv_health_fail_for_file(health, root, RKV_FORMAT_FILE);
}

bool rkv_health_names_changed(struct rkv_disk_health *health)
{
    char events[4096];
    return read(health->watch_fd, events, sizeof events) >= 0 || errno != EAGAIN;
}
