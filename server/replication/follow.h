/* The two jobs that copy from another server. */
#ifndef RKV_SERVER_REPLICATION_FOLLOW_H
#define RKV_SERVER_REPLICATION_FOLLOW_H

#include "server/replication/job.h"

enum rkv_status rkv_repl_follow(struct rkv_repl_run *run, struct rkv_error *error);
enum rkv_status rkv_repl_import(struct rkv_repl_run *run, struct rkv_error *error);

#endif
