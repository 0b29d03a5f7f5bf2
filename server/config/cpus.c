#include "server/config/cpus.h"

#include <ctype.h>
#include <stdlib.h>

#include "common/base/util.h"

static bool take_number(const char **text, unsigned long *number)
{
    *text += strspn(*text, " ");
    if (!isdigit((unsigned char)**text))
        return false;
    char *end;
    *number = strtoul(*text, &end, 10);
    *text = end + strspn(end, " ");
    return *number < RKV_CPUS_MAX;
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
