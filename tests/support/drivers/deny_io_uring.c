/* deny_io_uring PROGRAM [ARG...]: runs it with io_uring denied, as Docker's default profile does.
 */
#include <errno.h>
#include <seccomp.h>
#include <stdio.h>
#include <unistd.h>

#include "common/base/util.h"

int main(int argc, char **argv)
{
    if (argc < 2) {
        fputs("usage: deny_io_uring PROGRAM [ARG...]\n", stderr);
        return 2;
    }
    const int calls[] = {SCMP_SYS(io_uring_setup), SCMP_SYS(io_uring_enter),
                         SCMP_SYS(io_uring_register)};
    scmp_filter_ctx filter = seccomp_init(SCMP_ACT_ALLOW);
    RKV_ASSERT(filter);
    for (size_t i = 0; i < RKV_COUNT(calls); i++)
        RKV_ASSERT(seccomp_rule_add(filter, SCMP_ACT_ERRNO(EPERM), calls[i], 0) == 0);
    RKV_ASSERT(seccomp_load(filter) == 0);
    seccomp_release(filter);
    execvp(argv[1], argv + 1);
    perror(argv[1]);
    return 127;
}
