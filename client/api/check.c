/* Checks of the caller's arguments. */
#include <inttypes.h>

#include "client/api/client.h"

static const struct {
    const char *name;
    uint32_t flags;
} kinds[] = {
    [RKV_OP_GET] = {"get", RKV_IF_CHANGED | RKV_RANGE | RKV_HASH | RKV_ANY_TYPE},
    [RKV_OP_EXISTS] = {"exists", 0},
    [RKV_OP_PUT] = {"put",
                    RKV_IF_ABSENT | RKV_IF_PRESENT | RKV_IF_VERSION | RKV_KEEP_TTL | RKV_HASH},
    [RKV_OP_DELETE] = {"delete", RKV_IF_VERSION},
    [RKV_OP_INCREMENT] = {"increment", 0},
    [RKV_OP_EXPIRE] = {"expire", RKV_IF_VERSION},
    [RKV_OP_PIN] = {"pin", 0},
};

#define STRUCT_BYTES_MAX 4096

/* Programs built with the first release pass structs of these sizes for ever. The code that takes
 * these two demands today's sizeof, which is right only until one grows. So before adding a
 * field, make that code accept the size below, and neither read nor write past the caller's `size`,
 * as client.c does for struct rkv_options. Operations also lie that size apart in their array. */
_Static_assert(sizeof(struct rkv_op) == 176, "batch.c, calls.c and renewal.c must take this size");
_Static_assert(sizeof(struct rkv_deletion) == 96, "prefix.c must still take this size");
_Static_assert(sizeof(struct rkv_scan_options) == 80, "scan.c must still take this size");
_Static_assert(sizeof(struct rkv_result) == 56, "`type` lies where the first release had padding");
/* These may grow as they are, at their end. */
_Static_assert(offsetof(struct rkv_client_stats, direct_sent_bytes) == 104,
               "the first release's stats end here");
_Static_assert(offsetof(struct rkv_options, secret_file) + sizeof(char *) == 64,
               "the first release's options end here");

enum rkv_status rkv_check_struct(const void *object, size_t known, const char *name,
                                 struct rkv_error *error)
{
    size_t size = *(const size_t *)object;
    if (size < known || size > STRUCT_BYTES_MAX || size % sizeof size != 0)
        return rkv_fail(error, RKV_INVALID, "a struct's size is %zu; start it from %s", size, name);
    for (size_t i = known; i < size; i++) {
        if (((const uint8_t *)object)[i] != 0)
            return rkv_fail(error, RKV_UNSUPPORTED,
                            "a struct from %s sets a field that librdmakv %s lacks; upgrade it",
                            name, RKV_VERSION_TEXT);
    }
    return RKV_OK;
}

static enum rkv_status check_value(const struct rkv_op *op, uint32_t *value_bytes,
                                   struct rkv_error *error)
{
    if (op->flags & RKV_IF_ABSENT && op->flags & (RKV_IF_PRESENT | RKV_IF_VERSION))
        return rkv_fail(error, RKV_INVALID,
                        "RKV_IF_ABSENT contradicts RKV_IF_PRESENT and RKV_IF_VERSION");
    if (op->flags & RKV_KEEP_TTL && op->ttl_ms)
        return rkv_fail(error, RKV_INVALID, "a put has both RKV_KEEP_TTL and a TTL; give one");
    if (op->pieces ? op->value.size > 0 : op->piece_count > 0)
        return rkv_fail(error, RKV_INVALID,
                        "a put needs either a value, or pieces and their count");
    const struct rkv_bytes *pieces = rkv_op_pieces(op);
    size_t count = op->pieces ? op->piece_count : 1;
    size_t total = 0;
    for (size_t i = 0; i < count; i++) {
        if (__builtin_add_overflow(total, pieces[i].size, &total))
            return rkv_fail(error, RKV_TOO_LARGE,
                            "the value's pieces add up to 2^64 bytes or more; the limit is %zu",
                            RKV_VALUE_BYTES_MAX);
    }
    if (total > RKV_VALUE_BYTES_MAX)
        return rkv_fail(error, RKV_TOO_LARGE,
                        "the value has %zu bytes; the limit is %zu (512 MiB), which no setting "
                        "raises; split it over several keys",
                        total, RKV_VALUE_BYTES_MAX);
    for (size_t i = 0; i < count; i++) {
        if (!pieces[i].data && pieces[i].size > 0)
            return rkv_fail(error, RKV_INVALID, "the value has a size, but its data is NULL");
    }
    *value_bytes = (uint32_t)total;
    return RKV_OK;
}

static enum rkv_status check_buffers(const struct rkv_op *op, struct rkv_error *error)
{
    for (size_t i = 0; i < op->buffer_count; i++) {
        if (!op->buffers || (!op->buffers[i].data && op->buffers[i].size > 0))
            return rkv_fail(error, RKV_INVALID, "buffer %zu of a get is NULL", i);
    }
    return RKV_OK;
}

enum rkv_status rkv_check_op(const struct rkv_op *op, uint32_t *value_bytes,
                             struct rkv_error *error)
{
    *value_bytes = 0;
    if (op->kind < RKV_OP_GET || op->kind >= RKV_COUNT(kinds))
        return rkv_fail(error, RKV_INVALID, "an operation's kind is %d; set it to an RKV_OP_ value",
                        (int)op->kind);
    if (op->key.size - 1 >= RKV_KEY_BYTES_MAX)
        return rkv_check_key(op->key.size, error);
    if (!op->key.data)
        return rkv_fail(error, RKV_INVALID, "the key has a size, but its data is NULL");
    if (op->flags & ~kinds[op->kind].flags)
        return rkv_fail(error, RKV_INVALID, "flags 0x%x do not apply to %s",
                        op->flags & ~kinds[op->kind].flags, kinds[op->kind].name);
    if (op->kind == RKV_OP_GET)
        return check_buffers(op, error);
    if (op->ttl_ms > RKV_TTL_MS_MAX)
        return rkv_fail(error, RKV_INVALID,
                        "a TTL of %" PRIu64 " ms is over the limit of 2^53; use 0 for none",
                        op->ttl_ms);
    return op->kind == RKV_OP_PUT ? check_value(op, value_bytes, error) : RKV_OK;
}
