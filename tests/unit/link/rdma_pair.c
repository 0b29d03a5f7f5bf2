#include "tests/integration/verbs/rig.h"
#include "tests/unit/link/pair.h"

static struct rkv_test_end ends[2];

void rkv_pair_open(struct rkv_link *links[2])
{
    rkv_test_connect_links(ends, rkv_rdma_offer());
    links[0] = ends[0].link;
    links[1] = ends[1].link;
}

void rkv_pair_wake(int end)
{
    rkv_test_pump(&ends[end]);
}

void rkv_pair_close(int end)
{
    rkv_test_close(&ends[end]);
}
