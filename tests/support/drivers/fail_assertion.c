/* Logs as the server does, more lines than a small pipe takes, and then fails an assertion. */
#include <sys/resource.h>

#include "server/runtime/report.h"

int main(void)
{
    RKV_ASSERT(setrlimit(RLIMIT_CORE, &(struct rlimit){0}) == 0);
    RKV_ASSERT(rkv_report_start(NULL) == RKV_OK);
    int lines = 0;
    for (; lines < 100; lines++)
        rkv_report(RKV_INFO, "line %d %0200d", lines, 0);
    RKV_ASSERT(lines == 0);
}
