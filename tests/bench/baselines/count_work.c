/* Makes calls one at a time, on each of its connections in turn, for what can be counted. It reads
 * lines of "warm|cold|put|batch KEYS CONNECTIONS CALLS", and answers each with a line of JSON.
 *
 * With "wire", it stands between the library and its provider, and prints what passed for each
 * operation. With "plain" it adds nothing to a call, and callgrind counts within counted_call(). */
#include <infiniband/verbs.h>
#include <stdio.h>
#include <string.h>

#include "tests/bench/baselines/baseline.h"
#include "tests/bench/baselines/work.h"

#define CONNECTIONS_MAX 1000
#define WARMUP_CALLS 8
#define READ_SPIN_US 200

static struct rkv_work work;
static bool watches_wire;
static struct ibv_context_ops provider;
static struct {
    uint64_t doorbells, bytes;
} wire;

static int post_send(struct ibv_qp *pair, struct ibv_send_wr *chain, struct ibv_send_wr **refused)
{
    wire.doorbells++;
    for (const struct ibv_send_wr *request = chain; request; request = request->next) {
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

/* The client's counts are cut here. */
void counted_all(void);
__attribute__((noinline)) void counted_all(void)
{
    __asm__ volatile("");
}

/* The server's are cut wherever it gives its stats. */
static void mark(struct rkv_client *client)
{
    const char *text;
    if (rkv_server_stats(client, &text) != RKV_OK)
        rkv_baseline_fail(rkv_last_error());
}

static void add_stats(struct rkv_client **clients, uint64_t count, struct rkv_client_stats *sum)
{
    for (uint64_t i = 0; i < count; i++) {
        struct rkv_client_stats stats = rkv_work_stats(clients[i]);
        sum->round_trips += stats.round_trips;
        sum->requests += stats.requests;
    }
}

static void count_calls(const char *url, uint64_t count, uint64_t calls)
{
    static struct rkv_client *clients[CONNECTIONS_MAX];
    rkv_require(count >= 1 && count <= CONNECTIONS_MAX && calls, "a count is out of range");
    /* A spin on a reply would count time and not work. */
    for (uint64_t i = 0; i < count; i++)
        clients[i] = rkv_work_connect(&work, url, work.writes ? 0 : READ_SPIN_US);
    for (uint64_t i = 0; i < WARMUP_CALLS + count; i++) {
        rkv_work_choose(&work);
        rkv_work_check(&work, rkv_run(clients[i % count], work.ops, work.count));
    }

    mark(clients[0]);
    mark(clients[0]);
    memset(&wire, 0, sizeof wire);
    struct rkv_client_stats first = rkv_work_stats(clients[0]), before = {0}, after = {0};
    add_stats(clients, count, &before);
    for (uint64_t i = 0; i < calls; i++) {
        enum rkv_status status;
        rkv_work_choose(&work);
        counted_call(clients[i % count], &status);
        rkv_work_check(&work, status);
    }
    rkv_work_check_path(&work, clients[0], &first);
    add_stats(clients, count, &after);
    double ops = (double)(calls * work.count);
    double doorbells = (double)wire.doorbells / ops, bytes = (double)wire.bytes / ops;
    mark(clients[0]);
    counted_all();
    for (uint64_t i = 0; i < count; i++)
        rkv_close(clients[i]);
    (void)printf("{\"ops\": %.9g, \"doorbells\": %.9g, \"bytes\": %.9g, \"requests\": %.9g, "
                 "\"round_trips\": %.9g}\n",
                 ops, doorbells, bytes, (double)(after.requests - before.requests) / ops,
                 (double)(after.round_trips - before.round_trips) / ops);
    rkv_require(fflush(stdout) == 0, "write the counts");
}

int main(int argc, char **argv)
{
    rkv_require(argc == 3, "usage: count_work wire|plain URL");
    watches_wire = strcmp(argv[1], "wire") == 0;
    char kind[8], keys[16], connections[16], calls[16];
    while (scanf("%7s %15s %15s %15s", kind, keys, connections, calls) == 4) {
        rkv_work_init(&work, kind, rkv_baseline_number(keys));
        count_calls(argv[2], rkv_baseline_number(connections), rkv_baseline_number(calls));
    }
    return 0;
}
