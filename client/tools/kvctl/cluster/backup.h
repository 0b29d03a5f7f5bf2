/* kvctl cluster backup and restore. A backup is a folder with a dump of each namespace, NAME.jsonl,
 * and backup.json, which lists them and is written last. Nothing in it depends on the shards, and
 * neither command needs etcd. */
#ifndef RKV_KVCTL_CLUSTER_BACKUP_H
#define RKV_KVCTL_CLUSTER_BACKUP_H

#include "client/tools/kvctl/command.h"

rkv_ctl_command rkv_ctl_cluster_backup, rkv_ctl_cluster_restore;

#endif
