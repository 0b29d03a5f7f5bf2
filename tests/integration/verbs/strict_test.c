/* The strict layer itself. Each story runs in a child process. It first does the right thing, up to
 * the very limit, then says so with so_far_so_good(), and then takes one step too many. */
#include <errno.h>
#include <setjmp.h>
#include <signal.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cmocka.h>

#include "common/base/util.h"
#include "tests/integration/verbs/loopback.h"

#define GOOD "so far so good\n"
#define PATIENCE_S 60

static void so_far_so_good(void)
{
    LOOP_MUST(fputs(GOOD, stderr) >= 0);
}

static void post_read(const struct loop *loop, unsigned flags, int sges)
{
    loop_post(loop, IBV_WR_RDMA_READ, flags, sges, 8);
}

static void read_once(const struct loop *loop)
{
    post_read(loop, IBV_SEND_SIGNALED, 1);
    LOOP_MUST(loop_complete(loop->near, IBV_WC_SUCCESS).wr_id == LOOP_SEND_ID);
}

/* Returns once the message has arrived. The sender has polled nothing. */
static void deliver(const struct loop *loop, unsigned flags, int sges, uint32_t bytes)
{
    loop_receive(loop, loop->far, LOOP_SGES, bytes);
    loop_post(loop, IBV_WR_SEND, flags, sges, bytes);
    struct ibv_wc arrived = loop_complete(loop->far, IBV_WC_SUCCESS);
    LOOP_MUST(arrived.wr_id == LOOP_RECEIVE_ID && arrived.byte_len == (uint32_t)sges * bytes);
}

static struct ibv_srq *make_srq(const struct loop *loop)
{
    struct ibv_srq_init_attr shape = {.attr = {.max_wr = LOOP_SLOTS, .max_sge = LOOP_SGES}};
    struct ibv_srq *srq = ibv_create_srq(loop->pd, &shape);
    LOOP_MUST(srq && shape.attr.max_wr == LOOP_SLOTS);
    return srq;
}

static void await_child(pid_t child)
{
    int status;
    LOOP_MUST(child > 0 && waitpid(child, &status, 0) == child && status == 0);
}

/* ---- Slots */

static void send_slots(struct loop *loop)
{
    loop_connect(loop, NULL);
    for (int round = 0; round < 2; round++) {
        if (round > 0)
            loop_complete(loop->near, IBV_WC_SUCCESS);
        for (int i = 1; i <= LOOP_SLOTS; i++)
            deliver(loop, i == LOOP_SLOTS ? IBV_SEND_SIGNALED : 0, 1, 8);
    }
    so_far_so_good();
    deliver(loop, 0, 1, 8);
}

static void overfill_receives(struct loop *loop, struct ibv_srq *srq)
{
    loop_connect(loop, srq);
    deliver(loop, 0, 1, 8);
    for (int i = 0; i < LOOP_SLOTS; i++)
        loop_receive(loop, loop->far, 1, 8);
    so_far_so_good();
    loop_receive(loop, loop->far, 1, 8);
}

static void receive_slots(struct loop *loop)
{
    overfill_receives(loop, NULL);
}

static void shared_receive_slots(struct loop *loop)
{
    overfill_receives(loop, make_srq(loop));
}

static void overfill_completions(struct loop *loop, struct ibv_srq *srq)
{
    struct ibv_qp *qp = loop_pair(loop, 2, srq);
    LOOP_MUST(qp->recv_cq->cqe == 2);
    loop_receive(loop, qp, 1, 8);
    loop_receive(loop, qp, 1, 8);
    so_far_so_good();
    loop_receive(loop, qp, 1, 8);
}

static void completion_room(struct loop *loop)
{
    overfill_completions(loop, NULL);
}

static void completion_room_for_a_shared_queue(struct loop *loop)
{
    overfill_completions(loop, make_srq(loop));
}

/* ---- READs */

static void read_depth_of_a_peer_process(struct loop *loop)
{
    /* More READs than the depth are fine, since an adapter queues them. */
    loop_connect(loop, NULL);
    for (int i = 1; i <= LOOP_SLOTS; i++)
        post_read(loop, i == LOOP_SLOTS ? IBV_SEND_SIGNALED : 0, 1);
    loop_complete(loop->near, IBV_WC_SUCCESS);

    int ends[2];
    uint32_t number;
    loop->near = loop_pair(loop, LOOP_SLOTS, NULL);
    LOOP_MUST(pipe(ends) == 0);
    pid_t child = fork();
    if (child == 0) {
        struct loop own = loop_open();
        struct ibv_qp *qp = loop_pair(&own, LOOP_SLOTS, NULL);
        loop_aim(&own, qp, loop->near->qp_num, 2, 2);
        _exit(write(ends[1], &qp->qp_num, sizeof number) != sizeof number);
    }
    await_child(child);
    LOOP_MUST(read(ends[0], &number, sizeof number) == sizeof number);
    loop_aim(loop, loop->near, number, 3, 2);
    so_far_so_good();
    post_read(loop, 0, 1);
}

static void read_depth_of_zero(struct loop *loop)
{
    loop->near = loop_pair(loop, LOOP_SLOTS, NULL);
    loop_aim(loop, loop->near, loop->near->qp_num, 0, 0);
    so_far_so_good();
    post_read(loop, 0, 1);
}

static void exceed_depth(struct loop *loop, uint8_t reads_out, uint8_t reads_in)
{
    struct ibv_qp *qp = loop_pair(loop, 1, NULL);
    loop_aim(loop, qp, qp->qp_num, 16, 16);
    so_far_so_good();
    loop_aim(loop, loop_pair(loop, 1, NULL), qp->qp_num, reads_out, reads_in);
}

static void outgoing_depth_of_the_device(struct loop *loop)
{
    exceed_depth(loop, 17, 16);
}

static void incoming_depth_of_the_device(struct loop *loop)
{
    exceed_depth(loop, 16, 17);
}

static void read_sges(struct loop *loop)
{
    loop_connect(loop, NULL);
    read_once(loop);
    so_far_so_good();
    post_read(loop, 0, 2);
}

static void register_again(struct loop *loop, unsigned access)
{
    loop->mr = ibv_reg_mr(loop->pd, loop->memory, LOOP_BYTES, access | IBV_ACCESS_REMOTE_READ);
    LOOP_MUST(loop->mr);
}

static void read_destination(struct loop *loop)
{
    loop_connect(loop, NULL);
    read_once(loop);
    register_again(loop, 0);
    so_far_so_good();
    read_once(loop);
}

static void read_destination_on_iwarp(struct loop *loop)
{
    loop_connect(loop, NULL);
    loop->context->device->transport_type = IBV_TRANSPORT_IWARP; /* all that the layer goes by */
    register_again(loop, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE);
    read_once(loop);
    register_again(loop, IBV_ACCESS_LOCAL_WRITE);
    so_far_so_good();
    read_once(loop);
}

/* ---- Sizes */

static void send_sges(struct loop *loop)
{
    loop_connect(loop, NULL);
    deliver(loop, 0, LOOP_SGES, 8);
    so_far_so_good();
    loop_post(loop, IBV_WR_SEND, 0, LOOP_SGES + 1, 8);
}

static void receive_sges(struct loop *loop)
{
    struct ibv_qp *qp = loop_pair(loop, LOOP_SLOTS, NULL);
    loop_receive(loop, qp, LOOP_SGES, 8);
    so_far_so_good();
    loop_receive(loop, qp, LOOP_SGES + 1, 8);
}

static void inline_bytes(struct loop *loop)
{
    loop_connect(loop, NULL);
    deliver(loop, IBV_SEND_INLINE, 2, LOOP_INLINE_BYTES / 2);
    so_far_so_good();
    deliver(loop, IBV_SEND_INLINE, 1, LOOP_INLINE_BYTES + 1);
}

static void region_bytes(struct loop *loop)
{
    so_far_so_good();
    LOOP_MUST(ibv_reg_mr(loop->pd, loop->memory, 512 * RKV_GIB + 1, IBV_ACCESS_LOCAL_WRITE));
}

static void no_shared_queues(struct loop *loop)
{
    so_far_so_good();
    make_srq(loop);
}

/* ---- Buffers */

static void long_send_buffer(struct loop *loop)
{
    loop_connect(loop, NULL);
    deliver(loop, IBV_SEND_SIGNALED, 2, RKV_MIB / 2);
    loop_complete(loop->near, IBV_WC_SUCCESS);
    loop->memory[RKV_MIB - 1]++;
    deliver(loop, 0, 2, RKV_MIB / 2);
    deliver(loop, IBV_SEND_SIGNALED, 1, 8);
    so_far_so_good();
    loop->memory[RKV_MIB - 1]++;
    loop_complete(loop->near, IBV_WC_SUCCESS);
}

static void inline_buffer(struct loop *loop)
{
    loop_connect(loop, NULL);
    deliver(loop, IBV_SEND_INLINE | IBV_SEND_SIGNALED, 1, 8);
    loop_complete(loop->near, IBV_WC_SUCCESS);
    loop->memory[0]++;
    deliver(loop, IBV_SEND_INLINE, 1, 8);
    so_far_so_good();
    loop->memory[0]++;
    LOOP_MUST(ibv_destroy_qp(loop->near) == 0);
}

static void inline_key(struct loop *loop)
{
    loop_connect(loop, NULL);
    loop_receive(loop, loop->far, 1, 8);
    so_far_so_good();
    loop->mr = &(struct ibv_mr){0};
    loop_post(loop, IBV_WR_SEND, IBV_SEND_INLINE, 1, 8);
    loop->mr = NULL;
}

static void deregister_early(struct loop *loop, struct ibv_srq *srq)
{
    struct ibv_qp *qp = loop_pair(loop, LOOP_SLOTS, srq);
    loop_receive(loop, qp, 1, 8);
    LOOP_MUST(ibv_destroy_qp(qp) == 0 && ibv_dereg_mr(loop->mr) == 0);
    register_again(loop, IBV_ACCESS_LOCAL_WRITE);
    loop_receive(loop, loop_pair(loop, LOOP_SLOTS, srq ? make_srq(loop) : NULL), 1, 8);
    so_far_so_good();
    LOOP_MUST(ibv_dereg_mr(loop->mr) == 0);
}

static void region_of_a_receive(struct loop *loop)
{
    deregister_early(loop, NULL);
}

static void region_of_a_shared_receive(struct loop *loop)
{
    deregister_early(loop, make_srq(loop));
}

static void region_of_an_unsignalled_send(struct loop *loop)
{
    loop_connect(loop, NULL);
    deliver(loop, 0, 1, 8);
    so_far_so_good();
    LOOP_MUST(ibv_dereg_mr(loop->mr) == 0);
}

/* ---- What the layer reports */

static void ece(struct loop *loop)
{
    struct ibv_qp *qp = loop_pair(loop, 1, NULL);
    struct ibv_ece offered;
    LOOP_MUST(ibv_query_ece(qp, &offered) == 0 && offered.options != 0);
    struct ibv_ece wanted = {.vendor_id = offered.vendor_id, .options = ~1U};
    LOOP_MUST(ibv_set_ece(qp, &wanted) == 0 && wanted.options == (offered.options & ~1U));
    LOOP_MUST(ibv_set_ece(qp, &(struct ibv_ece){0}) == EINVAL);
    loop_aim(loop, qp, qp->qp_num, 1, 1);
    so_far_so_good();
    LOOP_MUST(ibv_set_ece(qp, &wanted) == 0);
}

static void limits_of_irdma_gen1(struct loop *loop)
{
    struct ibv_device_attr_ex device;
    LOOP_MUST(ibv_query_device_ex(loop->context, NULL, &device) == 0);
    const struct ibv_device_attr *limits = &device.orig_attr;
    LOOP_MUST(limits->max_sge == 3 && limits->max_sge_rd == 1 && limits->max_srq == 0);
    LOOP_MUST(limits->max_qp_rd_atom == 63 && limits->max_mr_size == 32 * 1024 * RKV_GIB);
    struct ibv_qp *qp = loop_pair(loop, 1, NULL);
    LOOP_MUST(ibv_query_ece(qp, &(struct ibv_ece){0}) == EOPNOTSUPP);
    struct ibv_qp_attr attributes;
    struct ibv_qp_init_attr shape;
    LOOP_MUST(ibv_query_qp(qp, &attributes, IBV_QP_CAP, &shape) == 0);
    LOOP_MUST(shape.cap.max_send_wr == LOOP_SLOTS);
    shape.cap.max_inline_data = 49;
    LOOP_MUST(!ibv_create_qp(loop->pd, &shape) && errno == EINVAL);
    shape.cap.max_inline_data = 48;
    LOOP_MUST(ibv_create_qp(loop->pd, &shape));
    shape.cap.max_recv_sge = 4;
    LOOP_MUST(!ibv_create_qp(loop->pd, &shape) && errno == EINVAL);
    so_far_so_good();
}

static void failed_completion_that_outlives_its_pair(struct loop *loop)
{
    loop_connect(loop, NULL);
    loop_receive(loop, loop->far, 1, 4);
    loop_post(loop, IBV_WR_SEND, 0, 1, 8); /* too long for the receive */
    struct ibv_wc sent;
    int count;
    while ((count = ibv_poll_cq(loop->near->send_cq, 1, &sent)) == 0)
        continue;
    LOOP_MUST(count == 1 && sent.status != IBV_WC_SUCCESS && sent.wr_id == LOOP_SEND_ID);
    LOOP_MUST(sent.qp_num == loop->near->qp_num && sent.opcode == IBV_WC_RECV);
    struct ibv_cq *cq = loop->far->recv_cq;
    struct ibv_wc received;
    LOOP_MUST(ibv_destroy_qp(loop->far) == 0 && ibv_poll_cq(cq, 1, &received) == 1);
    LOOP_MUST(received.status != IBV_WC_SUCCESS && received.wr_id == LOOP_RECEIVE_ID);
    LOOP_MUST(received.opcode == IBV_WC_SEND && received.byte_len > LOOP_BYTES);
    so_far_so_good();
}

static void refused_send_takes_no_slot(struct loop *loop)
{
    struct ibv_qp *qp = loop_pair(loop, 1, NULL);
    /* A window's binding with data is malformed. */
    struct ibv_sge piece = {(uintptr_t)loop->memory, 8, loop->mr->lkey};
    struct ibv_send_wr request = {.sg_list = &piece, .num_sge = 1, .opcode = IBV_WR_BIND_MW};
    for (int i = 0; i <= LOOP_SLOTS; i++) {
        struct ibv_send_wr *refused = NULL;
        LOOP_MUST(ibv_post_send(qp, &request, &refused) != 0 && refused == &request);
    }
    so_far_so_good();
}

static atomic_bool forks_done;

static void *keep_reading(void *loop)
{
    do
        read_once(loop);
    while (!atomic_load(&forks_done));
    return NULL;
}

static void threads_and_forks(struct loop *loop)
{
    struct loop loops[2] = {*loop, *loop};
    pthread_t threads[2];
    for (size_t i = 0; i < 2; i++)
        loop_connect(&loops[i], NULL);
    for (size_t i = 0; i < 2; i++)
        LOOP_MUST(pthread_create(&threads[i], NULL, keep_reading, &loops[i]) == 0);
    for (int i = 0; i < 4; i++) {
        pid_t child = fork();
        if (child == 0) {
            /* This takes the layer's lock, but does not allocate: ASan's heap may be locked. */
            struct ibv_wc none;
            alarm(PATIENCE_S);
            _exit(ibv_poll_cq(loops[0].far->recv_cq, 1, &none));
        }
        await_child(child);
    }
    atomic_store(&forks_done, true);
    for (size_t i = 0; i < 2; i++)
        LOOP_MUST(pthread_join(threads[i], NULL) == 0);
    so_far_so_good();
}

/* ---- Running the stories */

struct story {
    const char *name;
    void (*run)(struct loop *loop);
    const char *profile;
    const char *fault; /* part of the layer's message, or NULL if it must have none */
};

#define STORY(run, profile, fault)                                                                 \
    {                                                                                              \
#run " on " profile, run, profile, fault                                                   \
    }

static struct story stories[] = {
    STORY(send_slots, "mlx5", "granted 5 slots, and one is free only once its own or a later"),
    STORY(receive_slots, "irdma", "granted 5 slots, and one is free only once its completion"),
    STORY(shared_receive_slots, "bnxt_re", "a shared receive queue is full"),
    STORY(completion_room, "mana", "queue of 2 entries could overrun"),
    STORY(completion_room_for_a_shared_queue, "mlx5", "queue of 2 entries could overrun"),
    STORY(read_depth_of_a_peer_process, "mlx5", "of 3, but its peer's max_dest_rd_atomic is 2"),
    STORY(read_depth_of_zero, "mlx5", "READs with a max_rd_atomic of 0"),
    STORY(outgoing_depth_of_the_device, "mlx5", "max_qp_init_rd_atom is 16"),
    STORY(incoming_depth_of_the_device, "mlx5", "max_qp_rd_atom is 16"),
    STORY(read_sges, "irdma-gen1", "2 SGEs, but max_sge_rd is 1"),
    STORY(read_destination, "mlx5", "lacks IBV_ACCESS_LOCAL_WRITE"),
    STORY(read_destination_on_iwarp, "irdma", "lacks IBV_ACCESS_REMOTE_WRITE"),
    STORY(send_sges, "mlx5", "3 SGEs, but the send queue"),
    STORY(receive_sges, "mlx5", "3 SGEs, but the receive queue"),
    STORY(inline_bytes, "bnxt_re", "21 inline bytes"),
    STORY(region_bytes, "bnxt_re", "max_mr_size is 549755813888"),
    STORY(no_shared_queues, "irdma", "irdma has no shared receive queues"),
    STORY(long_send_buffer, "mlx5", "changed before its completion was polled: 524288 bytes"),
    STORY(inline_buffer, "mana", "does not copy inline data"),
    STORY(inline_buffer, "mlx5", NULL),
    STORY(inline_key, "strictest", "is in no region"),
    STORY(inline_key, "mlx5", NULL),
    STORY(region_of_a_receive, "mlx5", "deregistered while work on the receive queue"),
    STORY(region_of_a_shared_receive, "mlx5", "deregistered while work on a shared receive queue"),
    STORY(region_of_an_unsignalled_send, "mlx5", "deregistered while work on the send queue"),
    STORY(ece, "mlx5", "after its move to RTR"),
    STORY(limits_of_irdma_gen1, "irdma-gen1", NULL),
    STORY(failed_completion_that_outlives_its_pair, "mlx5", NULL),
    STORY(refused_send_takes_no_slot, "mlx5", NULL),
    STORY(threads_and_forks, "strictest", NULL),
};

static _Noreturn void act(const struct story *story, int output)
{
    alarm(PATIENCE_S);
    LOOP_MUST(dup2(output, STDERR_FILENO) == STDERR_FILENO);
    LOOP_MUST(setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0}) == 0);
    /* A crash must end this process, and not jump back into cmocka. */
    LOOP_MUST(signal(SIGSEGV, SIG_DFL) != SIG_ERR);
    LOOP_MUST(setenv("RKV_STRICT", story->profile, 1) == 0);
    struct loop loop = loop_open();
    story->run(&loop);
    _exit(0);
}

static void tell(void **state)
{
    const struct story *story = *state;
    int ends[2];
    assert_int_equal(pipe(ends), 0);
    pid_t child = fork();
    assert_true(child >= 0);
    if (child == 0)
        act(story, ends[1]);
    assert_int_equal(close(ends[1]), 0);
    char said[4096];
    size_t length = 0;
    ssize_t got;
    while ((got = read(ends[0], said + length, sizeof said - 1 - length)) > 0)
        length += (size_t)got;
    said[length] = '\0';
    assert_int_equal(got, 0);
    assert_int_equal(close(ends[0]), 0);
    int status;
    assert_int_equal(waitpid(child, &status, 0), child);

    bool as_expected = story->fault
                           ? WIFSIGNALED(status) && WTERMSIG(status) == SIGABRT &&
                                 strstr(said, GOOD "strict verbs: ") && strstr(said, story->fault)
                           : status == 0 && strstr(said, GOOD);
    if (!as_expected)
        fail_msg("the child ended with status %#x, and said:\n%s", (unsigned)status, said);
}

int main(int argc, char **argv)
{
    (void)argc;
    const char *preloaded = getenv("LD_PRELOAD");
    if (!preloaded || strcmp(preloaded, RKV_STRICT_LIBRARY) != 0) {
        LOOP_MUST(setenv("LD_PRELOAD", RKV_STRICT_LIBRARY, 1) == 0);
        LOOP_MUST(execv("/proc/self/exe", argv) == 0);
    }
    /* Listing devices loads their providers, once for all children. The layer has no part in it,
     * so each child can still choose its profile. */
    struct ibv_device **devices = ibv_get_device_list(NULL);
    LOOP_MUST(devices);
    struct CMUnitTest tests[RKV_COUNT(stories)];
    for (size_t i = 0; i < RKV_COUNT(stories); i++)
        tests[i] = (struct CMUnitTest){
            .name = stories[i].name, .test_func = tell, .initial_state = &stories[i]};
    int failed = cmocka_run_group_tests(tests, NULL, NULL);
    ibv_free_device_list(devices);
    return failed;
}
