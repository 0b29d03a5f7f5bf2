/* The latest backup, and the thread that makes it. rkv_disk_backup() starts one. */
#ifndef RKV_SERVER_DISK_BACKUP_H
#define RKV_SERVER_DISK_BACKUP_H

#include "server/storage/parts.h"

enum rkv_backup_state {
    RKV_BACKUP_NONE,
    RKV_BACKUP_RUNNING,
    RKV_BACKUP_DONE,
    RKV_BACKUP_FAILED,
};

struct rkv_backup_report {
    enum rkv_backup_state state;
    char path[RKV_PATH_BYTES];
    uint64_t bytes, bytes_total, damaged_keys;
    struct rkv_error error;
};

enum rkv_status rkv_backup_open(struct rkv_disk *disk, struct rkv_error *error);

/* After the checkpointer has stopped. Cancels one that is running. */
void rkv_backup_close(struct rkv_backup *backup);

struct rkv_backup_report rkv_backup_report(struct rkv_backup *backup);

#endif
