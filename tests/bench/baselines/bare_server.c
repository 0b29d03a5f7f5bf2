/* The other end of beside_verbs' bare loops. The caller ends it. */
#include <unistd.h>

#include "tests/bench/baselines/bare_link.h"
#include "tests/bench/baselines/baseline.h"

int main(int argc, char **argv)
{
    rkv_require(argc == 4, "usage: bare_server ADDRESS PORT SPIN_US");
    alarm(RKV_BASELINE_LIFE_SECONDS);
    rkv_bare_serve(argv[1], argv[2], rkv_baseline_number(argv[3]));
}
