#include "server/storage/health.h"

#include <errno.h>
#include <sys/inotify.h>
#include <unistd.h>

#include "common/base/text.h"
#include "server/runtime/report.h"
#include "server/storage/lanes.h"

struct rkv_disk_health {
    struct rkv_disk *disk;
    struct rkv_inode manifest_inode, tree_inodes[RKV_TREES_MAX];
    int watch_fd;
    uint32_t renaming; /* the kernel's cookie for the last segment that lost its name */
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
    const struct rkv_directory *directory = &disk->directory;
    bool watched = inotify_add_watch(health->watch_fd, directory->index.path, events) >= 0;
    for (const struct rkv_drive *drive = directory->drives;
         watched && drive < directory->drives + directory->drive_count; drive++)
        watched = inotify_add_watch(health->watch_fd, drive->root.path, events) >= 0 &&
                  inotify_add_watch(health->watch_fd, drive->segments.path, events) >= 0;
    if (!watched)
        rkv_file_close(&health->watch_fd);
    int code = rkv_file_inode(disk->store.manifest_fd, &health->manifest_inode);
    for (unsigned i = 0; i < disk->store.manifest.trees && !code; i++)
        code = rkv_file_inode(disk->store.trees[i].fd, &health->tree_inodes[i]);
    return code ? rkv_file_fail(error, code, "examine", rkv_directory_root(directory), "") : RKV_OK;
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

static void fail_for_file(struct rkv_disk_health *health, const char *path)
{
    struct rkv_error cause;
    rkv_fail(&cause, RKV_IO,
             "%.380s has been deleted, moved or replaced; save the keys with kvctl dump before "
             "stopping the server",
             path);
    rkv_health_fail(health, &cause);
}

/* By its whole path, which vouches for the folders above it too. */
static void check_file(struct rkv_disk_health *health, const struct rkv_folder *folder,
                       const char *name, const struct rkv_inode *inode)
{
    char path[RKV_PATH_BYTES];
    rkv_format(path, sizeof path, "%s/%s", folder->path, name);
    if (rkv_file_is_gone(NULL, path, inode))
        fail_for_file(health, path);
}

static void check_segments(struct rkv_disk_health *health, const char *name)
{
    char path[RKV_PATH_BYTES];
    if (rkv_segment_find_lost(health->disk->store.segments, name, path) == RKV_OK)
        fail_for_file(health, path);
}

void rkv_health_check_files(struct rkv_disk_health *health)
{
    const struct rkv_store *store = &health->disk->store;
    const struct rkv_directory *directory = store->directory;
    check_segments(health, NULL);
    for (unsigned i = 0; i < store->manifest.trees; i++)
        check_file(health, &directory->index, store->trees[i].name.text, &health->tree_inodes[i]);
    check_file(health, rkv_directory_root(directory), RKV_MANIFEST_FILE, &health->manifest_inode);
    check_file(health, rkv_directory_root(directory), RKV_FORMAT_FILE, NULL);
    for (unsigned i = 1; i < directory->drive_count; i++)
        check_file(health, &directory->drives[i].root, RKV_DRIVE_FILE, NULL);
}

void rkv_health_watch(struct rkv_disk_health *health)
{
    _Alignas(struct inotify_event) char events[4096];
    bool others = false;
    ssize_t bytes;
    /* The server renames and removes segments all the time, so each is looked at by itself. */
    while ((bytes = read(health->watch_fd, events, sizeof events)) > 0) {
        for (const char *at = events; at < events + bytes;) {
            const struct inotify_event *event = (const void *)at;
            at += sizeof *event + event->len;
            bool is_segment = event->len && rkv_is_segment_name(event->name);
            bool is_reuse = event->mask & IN_MOVED_TO && event->cookie == health->renaming;
            if (is_segment && event->mask & IN_MOVED_FROM)
                health->renaming = event->cookie;
            if (is_segment && !is_reuse)
                check_segments(health, event->name);
            others |= !is_segment;
        }
    }
    if (others || errno != EAGAIN)
        rkv_health_check_files(health);
}
