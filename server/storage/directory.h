/* A data directory, and those of its further drives: whose they are, their locks, their making. */
#ifndef RKV_SERVER_DISK_DIRECTORY_H
#define RKV_SERVER_DISK_DIRECTORY_H

#include "server/storage/files.h"
#include "server/storage/format.h"

#define RKV_FORMAT_FILE "FORMAT"
#define RKV_MANIFEST_FILE "MANIFEST"
#define RKV_SYNC_MARKER_FILE "SYNCED"
#define RKV_DRIVE_FILE "DRIVE"
#define RKV_SLOTS_FILE "SLOTS" /* one line of ranges; a server with every slot keeps none */

/* How a message about damage ends when the server cannot work round it. */
#define RKV_SALVAGE "; restore a backup, or salvage the rest with kvserver --repair"

struct rkv_drive {
    struct rkv_folder root, segments;
};

struct rkv_directory {
    uint64_t format; /* 0 if it is new: the caller fills it, then calls rkv_directory_finish() */
    unsigned drive_count;
    unsigned entered_count; /* those whose segments may be used */
    struct rkv_folder index;
    struct rkv_drive drives[RKV_DRIVES_MAX]; /* the first has all that is not a segment */
};

static inline const struct rkv_folder *rkv_directory_root(const struct rkv_directory *directory)
{
    return &directory->drives[0].root;
}

/* Comes before any other file is parsed, and needs no lock. RKV_UNSUPPORTED if the format is newer,
 * RKV_INVALID if it is foreign, and RKV_NOT_FOUND, with no message, if there is no FORMAT. */
enum rkv_status rkv_directory_read_format(const struct rkv_folder *root, uint64_t *format,
                                          struct rkv_error *error);

/* Locks them all, and refuses a foreign or newer one untouched. Only with `writable` is anything
 * made. Close it even after a failure. */
enum rkv_status rkv_directory_open(struct rkv_directory *directory, const char *path,
                                   const char *const *more_paths, bool writable,
                                   struct rkv_error *error);

/* Opens the folders of the present format, within those. */
enum rkv_status rkv_directory_enter(struct rkv_directory *directory, bool writable,
                                    struct rkv_error *error);

/* Sees that the further drives are the manifest's, and that none is left out. With `writable`, it
 * labels the new ones and counts them in the manifest, which the caller must store. */
enum rkv_status rkv_directory_match_drives(struct rkv_directory *directory,
                                           struct rkv_manifest *manifest, bool writable,
                                           struct rkv_error *error);

/* Removes the files of the present format, from a directory that does not have that format yet. */
enum rkv_status rkv_directory_clear(struct rkv_directory *directory, struct rkv_error *error);

/* For one that has the present format: makes that durable, and removes the files of the older. */
enum rkv_status rkv_directory_drop_old(struct rkv_directory *directory, struct rkv_error *error);

/* Gives it the present format. Until this returns, a crash leaves it new, or of the older one. */
enum rkv_status rkv_directory_finish(struct rkv_directory *directory, struct rkv_error *error);

void rkv_directory_close(struct rkv_directory *directory);

#endif
