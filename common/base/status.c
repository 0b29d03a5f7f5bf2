#include "rdmakv.h"

const char *rkv_status_text(enum rkv_status status)
{
    static const char *const texts[] = {
        [RKV_OK] = "ok",
        [RKV_NOT_FOUND] = "not found",
        [RKV_CONDITION_FAILED] = "condition not met",
        [RKV_UNCHANGED] = "unchanged",
        [RKV_INVALID] = "invalid argument",
        [RKV_TOO_LARGE] = "value too large",
        [RKV_BUFFER_TOO_SMALL] = "buffer too small",
        [RKV_FULL] = "server full",
        [RKV_TIMEOUT] = "timed out",
        [RKV_UNAVAILABLE] = "server unavailable",
        [RKV_OUTCOME_UNKNOWN] = "outcome unknown",
        [RKV_UNSUPPORTED] = "not supported",
        [RKV_NOT_A_NUMBER] = "not a 64-bit integer",
        [RKV_BUSY] = "busy",
        [RKV_NO_RESOURCES] = "out of resources",
        [RKV_DENIED] = "permission denied",
        [RKV_PROTOCOL] = "protocol error",
        [RKV_IO] = "input/output error",
        [RKV_CORRUPT] = "stored data is damaged",
        [RKV_FORKED] = "client inherited across fork",
        [RKV_CANCELLED] = "cancelled",
        [RKV_WRONG_SHARD] = "key belongs to another shard",
        [RKV_WRONG_TYPE] = "key holds another type",
    };
    return (size_t)status < sizeof texts / sizeof *texts ? texts[status] : "unknown status";
}

const char *rkv_version(void)
{
    return RKV_VERSION_TEXT;
}
