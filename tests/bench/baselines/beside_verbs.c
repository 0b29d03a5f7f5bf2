/* Times the library's calls and their bare verbs in turns of a few milliseconds, since an emulated
 * guest's speed can halve from one second to the next. Prints each run's two medians. */
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "tests/bench/baselines/bare_link.h"
#include "tests/bench/baselines/baseline.h"
#include "tests/bench/baselines/work.h"

#define TURN_OPS 128
_Static_assert(RKV_WORK_BATCH <= RKV_BARE_CHAIN_MAX, "a batch is matched by one chain");

static struct rkv_work work;
static struct rkv_histogram ours, theirs;

static void our_turn(struct rkv_client *client)
{
    for (unsigned done = 0; done < TURN_OPS; done += work.count) {
        rkv_work_choose(&work);
        uint64_t start_ns = rkv_now_ns();
        enum rkv_status status = rkv_run(client, work.ops, work.count);
        rkv_histogram_add(&ours, rkv_now_ns() - start_ns);
        rkv_work_check(&work, status);
    }
}

static void bare_turn(struct rkv_bare_link *link)
{
    for (unsigned done = 0; done < TURN_OPS; done += work.count) {
        uint64_t start_ns = rkv_now_ns();
        if (work.writes)
            rkv_bare_echo(link);
        else
            rkv_bare_read(link, work.count);
        rkv_histogram_add(&theirs, rkv_now_ns() - start_ns);
        if (work.writes)
            rkv_bare_post_receive(link);
    }
}

static void run(struct rkv_client *client, struct rkv_bare_link *link, uint64_t ops)
{
    memset(&ours, 0, sizeof ours);
    memset(&theirs, 0, sizeof theirs);
    for (uint64_t done = 0; done < ops; done += TURN_OPS) {
        our_turn(client);
        bare_turn(link);
    }
}

int main(int argc, char **argv)
{
    rkv_require(argc == 9, "usage: beside_verbs warm|cold|put|batch URL KEYS BARE_ADDRESS "
                           "BARE_PORT SPIN_US RUNS OPS");
    alarm(RKV_BASELINE_LIFE_SECONDS);
    uint32_t spin_us = (uint32_t)rkv_baseline_number(argv[6]);
    rkv_work_init(&work, argv[1], rkv_baseline_number(argv[3]));
    struct rkv_client *client = rkv_work_connect(&work, argv[2], spin_us);
    struct rkv_bare_link *link = rkv_bare_connect(argv[4], argv[5], spin_us);
    struct rkv_client_stats before = rkv_work_stats(client);
    uint64_t ops = rkv_baseline_number(argv[8]);
    run(client, link, ops); /* to warm up */
    for (uint64_t left = rkv_baseline_number(argv[7]); left > 0; left--) {
        run(client, link, ops);
        (void)printf("%.9g %.9g\n", rkv_histogram_us(&ours, 0.5), rkv_histogram_us(&theirs, 0.5));
    }
    rkv_work_check_path(&work, client, &before);
    rkv_close(client);
    return 0;
}
