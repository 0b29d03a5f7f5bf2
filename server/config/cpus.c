#include "server/config/cpus.h"

#include <ctype.h>
#include <sched.h>
#include <stdlib.h>

#include "common/base/util.h"

#define CPUS_MAX 8192 /* the kernel's own limit */

struct pinning {
    size_t cpu;
    bool done;
};

static bool take_number(const char **text, unsigned long *number)
{
    *text += strspn(*text, " ");
    if (!isdigit((unsigned char)**text))
        return false;
    char *end;
    *number = strtoul(*text, &end, 10);
    *text = end + strspn(end, " ");
    return *number < CPUS_MAX;
}

static bool add(struct rkv_cpus *cpus, unsigned long cpu)
{
    for (unsigned i = 0; i < cpus->count; i++)
        if (cpus->list[i] == cpu)
            return false;
    if (cpus->count == RKV_COUNT(cpus->list))
        return false;
    cpus->list[cpus->count++] = (uint16_t)cpu;
    return true;
}

bool rkv_cpus_parse(const char *text, struct rkv_cpus *cpus)
{
    for (cpus->count = 0; *text; text += *text == ',') {
        unsigned long first, last;
        if (!take_number(&text, &first))
            return false;
        last = first;
        if (*text == '-') {
            text++;
            if (!take_number(&text, &last) || last < first)
                return false;
        }
        for (; first <= last; first++)
            if (!add(cpus, first))
                return false;
    }
    return true;
}

/* The kernel is the judge, not our own mask: that leaves out isolated processors, which suit best.
 */
static void pin_this_thread(void *context)
{
    struct pinning *pinning = context;
    cpu_set_t set[CPUS_MAX / CPU_SETSIZE] = {0};
    CPU_SET_S(pinning->cpu, sizeof set, set);
    pinning->done = sched_setaffinity(0, sizeof set, set) == 0;
}

enum rkv_status rkv_cpus_pin(const char *text, struct rkv_worker *const *workers, unsigned count,
                             struct rkv_error *error)
{
    struct rkv_cpus cpus;
    RKV_ASSERT(rkv_cpus_parse(text, &cpus));
    for (unsigned i = 0; cpus.count && i < count; i++) {
        struct pinning pinning = {.cpu = cpus.list[i % cpus.count]};
        rkv_worker_call(workers[i], pin_this_thread, &pinning);
        if (!pinning.done)
            return rkv_fail(error, RKV_INVALID,
                            "--cpus has processor %zu, which is absent, offline or outside this "
                            "process's cpuset; see lscpu",
                            pinning.cpu);
    }
    return RKV_OK;
}
