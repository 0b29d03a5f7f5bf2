/* One page of keys: in order from the disk, or with no disk in the index's own order. */
#ifndef RKV_SERVER_ENGINE_SCAN_H
#define RKV_SERVER_ENGINE_SCAN_H

#include "server/engine/request.h"

enum rkv_step rkv_step_scan(struct rkv_request *request);

#endif
