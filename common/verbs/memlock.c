#include "common/verbs/memlock.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>

#include "common/base/text.h"
#include "common/base/util.h"

static uint64_t limit_bytes(void)
{
    struct rlimit limit;
    if (getrlimit(RLIMIT_MEMLOCK, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY)
        return UINT64_MAX;
    return limit.rlim_cur;
}

bool rkv_memlock_limited(void)
{
    return limit_bytes() != UINT64_MAX;
}

uint64_t rkv_memlock_used(void)
{
    static const char field[] = "VmPin:";
    FILE *file = fopen("/proc/self/status", "re");
    if (!file)
        return 0;
    uint64_t kib = 0;
    char line[128];
    while (fgets(line, sizeof line, file))
        if (strncmp(line, field, sizeof field - 1) == 0)
            kib = strtoull(line + sizeof field - 1, NULL, 10);
    (void)fclose(file);
    return kib * RKV_KIB;
}

enum rkv_status rkv_memlock_check(uint64_t need_bytes, struct rkv_error *error)
{
    uint64_t limit = limit_bytes();
    if (need_bytes <= limit)
        return RKV_OK;
    return rkv_fail(error, RKV_NO_RESOURCES,
                    "the memlock limit is %s, but this process needs at least %s of locked memory; "
                    "raise it with `ulimit -l unlimited` (or at least %" PRIu64 "), with "
                    "LimitMEMLOCK=infinity in a systemd unit, or with `docker run --ulimit "
                    "memlock=-1`",
                    rkv_size_text(limit).text, rkv_size_text(need_bytes).text,
                    rkv_round_up(need_bytes, RKV_KIB) / RKV_KIB);
}
