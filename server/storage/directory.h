/* A data directory: whose it is, its lock, and its making. */
#ifndef RKV_SERVER_DISK_DIRECTORY_H
#define RKV_SERVER_DISK_DIRECTORY_H

#include "server/storage/files.h"

#define RKV_FORMAT_FILE "FORMAT"
#define RKV_TREE_FILE "data.mdb"

struct rkv_directory {
    struct rkv_folder root, log, blobs;
    bool fresh; /* the caller must make the tree, then call rkv_directory_finish() */
};

/* Comes before any other file is parsed, and needs no lock. RKV_UNSUPPORTED if the format is newer,
 * RKV_INVALID if it is foreign, and RKV_NOT_FOUND, with no message, if there is no FORMAT. */
enum rkv_status rkv_directory_check_format(const struct rkv_folder *root, struct rkv_error *error);

/* Locks it, and refuses a foreign or newer one untouched. Only with `writable` is anything made.
 * Close it even after a failure. */
enum rkv_status rkv_directory_open(struct rkv_directory *directory, const char *path, bool writable,
                                   struct rkv_error *error);

/* Until this returns, a crash leaves a directory that the next start makes anew. */
enum rkv_status rkv_directory_finish(struct rkv_directory *directory, struct rkv_error *error);

void rkv_directory_close(struct rkv_directory *directory);

#endif
