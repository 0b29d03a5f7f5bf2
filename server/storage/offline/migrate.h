/* Gives a directory of an older format the present one. The new files are built beside the old,
 * which are only read, and one rename of FORMAT changes over. So a crash at any step loses nothing,
 * and the next start goes on from what was built. */
#ifndef RKV_SERVER_DISK_MIGRATE_H
#define RKV_SERVER_DISK_MIGRATE_H

#include "server/storage/builder.h"

/* Waits. If the directory has the present format, it only removes what a migration has left. */
enum rkv_status rkv_migrate(struct rkv_directory *directory, struct rkv_build_plan plan,
                            struct rkv_error *error);

#endif
