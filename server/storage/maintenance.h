/* Two threads that do ahead of time whatever would make a worker wait. One keeps room in the log
 * and in the index's files, and decides when to checkpoint. The other sorts the memtable as it
 * fills. */
#ifndef RKV_SERVER_DISK_MAINTENANCE_H
#define RKV_SERVER_DISK_MAINTENANCE_H

#include "server/storage/parts.h"

/* Starts the threads. */
enum rkv_status rkv_maintenance_open(struct rkv_disk *disk, struct rkv_error *error);
void rkv_maintenance_close(struct rkv_maintenance *maintenance);

/* For an append. Unless it is `urgent`, this only ends the long sleep of an idle disk. */
void rkv_maintenance_wake(struct rkv_maintenance *maintenance, bool urgent);

#endif
