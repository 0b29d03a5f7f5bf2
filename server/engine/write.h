/* Put, delete, add, expire and flush: each decides under its locks, and makes one commit. */
#ifndef RKV_SERVER_WRITE_H
#define RKV_SERVER_WRITE_H

#include "server/engine/request.h"

enum rkv_step rkv_step_write(struct rkv_request *request);
enum rkv_step rkv_step_flush(struct rkv_request *request);

#endif
