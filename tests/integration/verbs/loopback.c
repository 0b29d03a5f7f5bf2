#include "tests/integration/verbs/loopback.h"

#include <arpa/inet.h>
#include <errno.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define GIDS_SEARCHED 16
#define SGES_MAX 4

void loop_fail(const char *condition, const char *file, int line)
{
    fprintf(stderr, "%s:%d: %s is false (errno %d)\n", file, line, condition, errno);
    _exit(1);
}

static void find_device(struct loop *loop)
{
    union ibv_gid wanted = {.raw = {[10] = 0xff, [11] = 0xff}};
    const char *host = getenv("RKV_TEST_ADDR");
    LOOP_MUST(host && inet_pton(AF_INET, host, &wanted.raw[12]) == 1);
    struct ibv_device **devices = ibv_get_device_list(NULL);
    LOOP_MUST(devices);
    for (size_t i = 0; devices[i]; i++) {
        loop->context = ibv_open_device(devices[i]);
        LOOP_MUST(loop->context);
        for (loop->gid_index = 0; loop->gid_index < GIDS_SEARCHED; loop->gid_index++) {
            if (ibv_query_gid(loop->context, 1, loop->gid_index, &loop->gid) == 0 &&
                memcmp(loop->gid.raw, wanted.raw, sizeof wanted.raw) == 0) {
                ibv_free_device_list(devices);
                return;
            }
        }
        LOOP_MUST(ibv_close_device(loop->context) == 0);
    }
    loop_fail("\"a RoCE device has $RKV_TEST_ADDR\"", __FILE__, __LINE__);
}

struct loop loop_open(void)
{
    struct loop loop = {0};
    find_device(&loop);
    loop.pd = ibv_alloc_pd(loop.context);
    loop.memory =
        mmap(NULL, LOOP_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    LOOP_MUST(loop.pd && loop.memory != MAP_FAILED);
    loop.mr =
        ibv_reg_mr(loop.pd, loop.memory, LOOP_BYTES,
                   IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_RELAXED_ORDERING);
    LOOP_MUST(loop.mr);
    return loop;
}

struct ibv_qp *loop_pair(const struct loop *loop, int completions, struct ibv_srq *srq)
{
    struct ibv_cq *cq = ibv_create_cq(loop->context, completions, NULL, NULL, 0);
    LOOP_MUST(cq);
    struct ibv_qp_init_attr shape = {
        .send_cq = cq,
        .recv_cq = cq,
        .srq = srq,
        .cap = {LOOP_SLOTS, LOOP_SLOTS, LOOP_SGES, LOOP_SGES, LOOP_INLINE_BYTES},
        .qp_type = IBV_QPT_RC,
    };
    struct ibv_qp *qp = ibv_create_qp(loop->pd, &shape);
    LOOP_MUST(qp);
    struct ibv_qp_attr init = {
        .qp_state = IBV_QPS_INIT, .port_num = 1, .qp_access_flags = IBV_ACCESS_REMOTE_READ};
    int mask = IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;
    LOOP_MUST(ibv_modify_qp(qp, &init, mask) == 0);
    return qp;
}

void loop_aim(const struct loop *loop, struct ibv_qp *qp, uint32_t peer_number, uint8_t reads_out,
              uint8_t reads_in)
{
    struct ibv_qp_attr path = {
        .qp_state = IBV_QPS_RTR,
        .path_mtu = IBV_MTU_1024,
        .dest_qp_num = peer_number,
        .max_rd_atomic = reads_out,
        .max_dest_rd_atomic = reads_in,
        .timeout = 17,
        .retry_cnt = 6,
        .ah_attr = {.grh = {.dgid = loop->gid,
                            .sgid_index = (uint8_t)loop->gid_index,
                            .hop_limit = 1},
                    .is_global = 1,
                    .port_num = 1},
    };
    int mask = IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
               IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
    LOOP_MUST(ibv_modify_qp(qp, &path, mask) == 0);
    path.qp_state = IBV_QPS_RTS;
    mask = IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN |
           IBV_QP_MAX_QP_RD_ATOMIC;
    LOOP_MUST(ibv_modify_qp(qp, &path, mask) == 0);
}

void loop_connect(struct loop *loop, struct ibv_srq *srq)
{
    loop->near = loop_pair(loop, 2 * LOOP_SLOTS, NULL);
    loop->far = loop_pair(loop, 2 * LOOP_SLOTS, srq);
    loop_aim(loop, loop->near, loop->far->qp_num, 2, 2);
    loop_aim(loop, loop->far, loop->near->qp_num, 2, 2);
}

static void cut(const struct loop *loop, bool arriving, uint32_t bytes, struct ibv_sge *pieces)
{
    uintptr_t start = (uintptr_t)loop->memory + (arriving ? LOOP_BYTES / 2 : 0);
    for (size_t i = 0; i < SGES_MAX; i++)
        pieces[i] = (struct ibv_sge){start + i * bytes, bytes, loop->mr->lkey};
}

void loop_post(const struct loop *loop, enum ibv_wr_opcode opcode, unsigned flags, int sges,
               uint32_t bytes)
{
    struct ibv_sge pieces[SGES_MAX];
    cut(loop, opcode == IBV_WR_RDMA_READ, bytes, pieces);
    struct ibv_send_wr *refused;
    struct ibv_send_wr request = {
        .wr_id = LOOP_SEND_ID,
        .sg_list = pieces,
        .num_sge = sges,
        .opcode = opcode,
        .send_flags = flags,
        .wr.rdma = {(uintptr_t)loop->memory, loop->mr->rkey},
    };
    LOOP_MUST(ibv_post_send(loop->near, &request, &refused) == 0);
}

void loop_receive(const struct loop *loop, struct ibv_qp *qp, int sges, uint32_t bytes)
{
    struct ibv_sge pieces[SGES_MAX];
    cut(loop, true, bytes, pieces);
    struct ibv_recv_wr *refused;
    struct ibv_recv_wr request = {.wr_id = LOOP_RECEIVE_ID, .sg_list = pieces, .num_sge = sges};
    LOOP_MUST((qp->srq ? ibv_post_srq_recv(qp->srq, &request, &refused)
                       : ibv_post_recv(qp, &request, &refused)) == 0);
}

struct ibv_wc loop_complete(struct ibv_qp *qp, enum ibv_wc_status status)
{
    struct ibv_wc completion;
    int count;
    while ((count = ibv_poll_cq(qp->send_cq, 1, &completion)) == 0)
        LOOP_MUST(sched_yield() == 0);
    LOOP_MUST(count == 1 && completion.status == status);
    return completion;
}
