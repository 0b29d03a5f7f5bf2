/* Makes calls one at a time, on each of its connections in turn, for what can be counted.
 *
 * With "wire", it stands between the library and its provider, and prints what passed for each
 * operation. With "plain" it adds nothing to a call, and callgrind counts within counted_call(). */
#include <infiniband/verbs.h>
#include <stdio.h>
#include <string.h>

#include "tests/bench/baselines/baseline.h"
#include "tests/bench/baselines/work.h"

#define CONNECTIONS_MAX 1000
#define WARMUP_CALLS 64

static struct rkv_work work;
static bool watches_wire;
static struct ibv_context_ops provider;
static struct {
    uint64_t doorbells, work_requests, bytes;
} wire;

static int post_send(struct ibv_qp *pair, struct ibv_send_wr *chain, struct ibv_send_wr **refused)
{
    wire.doorbells++;
    for (const struct ibv_send_wr *request = chain; request; request = request->next) {
        wire.work_requests++;
        for (int i = 0; i < request->num_sge; i++)
            wire.bytes += request->sg_list[i].length;
    }
    return provider.post_send(pair, chain, refused);
}

static int poll_cq(struct ibv_cq *cq, int capacity, struct ibv_wc *found)
{
    int count = provider.poll_cq(cq, capacity, found);
    for (int i = 0; i < count; i++)
        if (found[i].status == IBV_WC_SUCCESS && found[i].opcode == IBV_WC_RECV)
            wire.bytes += found[i].byte_len;
    return count;
}

/* The linker's --wrap leads the library's call here. Each connection opens the device anew. */
struct ibv_pd *real_alloc_pd(struct ibv_context *context) __asm__("__real_ibv_alloc_pd");
struct ibv_pd *watch_alloc_pd(struct ibv_context *context) __asm__("__wrap_ibv_alloc_pd");
struct ibv_pd *watch_alloc_pd(struct ibv_context *context)
{
    if (watches_wire && context->ops.post_send != post_send) {
        provider = context->ops;
        context->ops.post_send = post_send;
        context->ops.poll_cq = poll_cq;
    }
    return real_alloc_pd(context);
}

/* Not static, so that the compiler keeps its name. */
void counted_call(struct rkv_client *client, enum rkv_status *status);
__attribute__((noinline)) void counted_call(struct rkv_client *client, enum rkv_status *status)
{
    *status = rkv_run(client, work.ops, work.count);
}

/* The server's counts are cut wherever it gives its stats. */
static void mark(struct rkv_client *client)
{
    const char *text;
    if (rkv_server_stats(client, &text) != RKV_OK)
        rkv_baseline_fail(rkv_last_error());
}

int main(int argc, char **argv)
{
    static struct rkv_client *clients[CONNECTIONS_MAX];
    rkv_require(argc == 8, "usage: count_work wire|plain warm|cold|put|batch URL KEYS CONNECTIONS "
                           "SPIN_US CALLS");
    watches_wire = strcmp(argv[1], "wire") == 0;
    rkv_work_init(&work, argv[2], rkv_baseline_number(argv[4]));
    uint64_t count = rkv_baseline_number(argv[5]), calls = rkv_baseline_number(argv[7]);
    rkv_require(count >= 1 && count <= CONNECTIONS_MAX && calls, "a count is out of range");
    for (uint64_t i = 0; i < count; i++)
        clients[i] = rkv_work_connect(&work, argv[3], (uint32_t)rkv_baseline_number(argv[6]));
    for (uint64_t i = 0; i < WARMUP_CALLS + count; i++) {
        rkv_work_choose(&work);
        rkv_work_check(&work, rkv_run(clients[i % count], work.ops, work.count));
    }

    mark(clients[0]);
    memset(&wire, 0, sizeof wire);
    struct rkv_client_stats before = rkv_work_stats(clients[0]);
    for (uint64_t i = 0; i < calls; i++) {
        enum rkv_status status;
        rkv_work_choose(&work);
        counted_call(clients[i % count], &status);
        rkv_work_check(&work, status);
    }
    rkv_work_check_path(&work, clients[0], &before);
    double ops = (double)(calls * work.count);
    (void)printf("{\"ops\": %.9g, \"doorbells\": %.9g, \"work_requests\": %.9g, \"bytes\": %.9g, "
                 "\"round_trips\": %.9g}\n",
                 ops, (double)wire.doorbells / ops, (double)wire.work_requests / ops,
                 (double)wire.bytes / ops,
                 (double)((rkv_work_stats(clients[0]).round_trips - before.round_trips) * count) /
                     ops);
    mark(clients[0]);
    for (uint64_t i = 0; i < count; i++)
        rkv_close(clients[i]);
    return 0;
}
