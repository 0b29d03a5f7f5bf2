/* Passing over what rdmakv has no use for. It takes no memory, however long that is. */
#ifndef RKV_COMMON_RDB_SKIP_H
#define RKV_COMMON_RDB_SKIP_H

#include "common/rdb/input.h"
#include "common/rdb/kind.h"

/* A value that is neither a string nor a hash. `code` is from rkv_rdb_code(). Fails with
 * RKV_UNSUPPORTED if it is unknown, since nothing then tells where the value ends. */
enum rkv_rdb_kind rkv_rdb_skip_value(struct rkv_rdb_input *in, unsigned code);

/* What follows an opcode that says nothing of keys. Gives false if `code` is no such opcode. */
bool rkv_rdb_skip_section(struct rkv_rdb_input *in, unsigned code);

#endif
