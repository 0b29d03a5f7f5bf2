/* A script's first line, if it is like "#!lua flags=no-writes". */
#ifndef RKV_SERVER_SCRIPT_SHEBANG_H
#define RKV_SERVER_SCRIPT_SHEBANG_H

#include "server/frontend/redis/protocol/output.h"

enum rkv_script_flag {
    RKV_SCRIPT_NO_WRITES = 1 << 0,
    RKV_SCRIPT_ALLOW_OOM = 1 << 1,
    RKV_SCRIPT_ALLOW_STALE = 1 << 2,
    RKV_SCRIPT_NO_CLUSTER = 1 << 3,
    RKV_SCRIPT_CROSS_SLOT = 1 << 4,
    RKV_SCRIPT_HAS_SHEBANG = 1 << 5,
};

/* Takes that line off `source`, but for its end, so that the others keep their numbers. Returns
 * false once it has replied with the error. */
bool rkv_shebang_read(struct rkv_bytes *source, unsigned *flags, struct rkv_output *out);

#endif
