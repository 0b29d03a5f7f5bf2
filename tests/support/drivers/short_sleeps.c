/* Linked into a kvserver, for the tests of an address that is in use. The server tries to bind it
 * as often as ever, but does not take ten seconds over it. */
#include <time.h>

#define SPEEDUP 100

/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */
int __wrap_nanosleep(const struct timespec *pause, struct timespec *left);
int __real_nanosleep(const struct timespec *pause, struct timespec *left);

int __wrap_nanosleep(const struct timespec *pause, struct timespec *left)
{
    struct timespec shorter = {pause->tv_sec / SPEEDUP, pause->tv_nsec / SPEEDUP};
    return __real_nanosleep(&shorter, left);
}
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */
