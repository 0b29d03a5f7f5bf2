/* Gives a directory of an older format the present one. The new files are built beside the old,
 * which are only read, and one rename of FORMAT changes over. So a crash at any step loses nothing,
 * and the next start goes on from what was built. */
#ifndef RKV_SERVER_DISK_MIGRATE_H
#define RKV_SERVER_DISK_MIGRATE_H

#include "server/storage/builder.h"

/* Waits. It leaves the old files for rkv_directory_drop_old(), and an origin in the manifest. */
enum rkv_status rkv_migrate(struct rkv_directory *directory, struct rkv_build_plan plan,
                            struct rkv_error *error);

#endif
