/* Bare queue pairs joined to each other on the RoCE device at $RKV_TEST_ADDR, with none of the
 * product's code. It is for a child process: what fails exits, and nothing is freed. */
#ifndef RKV_TESTS_VERBS_LOOPBACK_H
#define RKV_TESTS_VERBS_LOOPBACK_H

#include <infiniband/verbs.h>
#include <stdbool.h>

#define LOOP_BYTES ((size_t)2 << 20)
#define LOOP_SLOTS 5 /* soft-RoCE would make it 7 */
#define LOOP_SGES 2
#define LOOP_INLINE_BYTES 20 /* soft-RoCE would make it 32 */

#define LOOP_MUST(condition) ((condition) ? (void)0 : loop_fail(#condition, __FILE__, __LINE__))
_Noreturn void loop_fail(const char *condition, const char *file, int line);

struct loop {
    struct ibv_context *context;
    union ibv_gid gid;
    int gid_index;
    struct ibv_pd *pd;
    struct ibv_mr *mr; /* of LOOP_BYTES */
    uint8_t *memory;
    struct ibv_qp *near, *far; /* after loop_connect() */
};

struct loop loop_open(void);

/* A queue pair in the state INIT, with a completion queue of its own. `srq` may be NULL. */
struct ibv_qp *loop_pair(const struct loop *loop, int completions, struct ibv_srq *srq);

/* Moves `qp` to RTS, with those depths of READs. */
void loop_aim(const struct loop *loop, struct ibv_qp *qp, uint32_t peer_number, uint8_t reads_out,
              uint8_t reads_in);

/* Makes `near` and `far`, with a READ depth of 2. `far` receives from `srq` unless it is NULL. */
void loop_connect(struct loop *loop, struct ibv_srq *srq);

/* The n-th SGE of a request is the n-th run of `bytes` in the first half of the memory for what is
 * sent, and in the second half for what arrives. */
void loop_post(const struct loop *loop, enum ibv_wr_opcode opcode, unsigned flags, int sges,
               uint32_t bytes);
void loop_receive(const struct loop *loop, struct ibv_qp *qp, int sges, uint32_t bytes);

#define LOOP_SEND_ID 71
#define LOOP_RECEIVE_ID 72

/* Polls one completion, which must have that status. */
struct ibv_wc loop_complete(struct ibv_qp *qp, enum ibv_wc_status status);

#endif
