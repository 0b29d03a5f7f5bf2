/* What the model's files share. One lock guards all of it. */
#ifndef RKV_TESTS_MODEL_PARTS_H
#define RKV_TESTS_MODEL_PARTS_H

#include <infiniband/verbs.h>

#include "common/base/list.h"
#include "common/base/util.h"
#include "tests/support/model/model.h"

#define MODEL_API __attribute__((visibility("default")))
#define MODEL_SGES_MAX 16

extern struct model_link model_link;
extern pthread_mutex_t model_mutex;
extern struct ibv_device model_devices[MODEL_RAILS];

void *model_allocate(size_t bytes);

/* A descriptor that is readable while its queue has an entry. */
struct model_events {
    int fd;
    struct rkv_list queue;
};

void model_events_open(struct model_events *events);
void model_events_add(struct model_events *events, struct rkv_list *node);
void model_events_remove(struct model_events *events, struct rkv_list *node);
/* NULL, with errno EAGAIN, if there is none. */
struct rkv_list *model_events_take(struct model_events *events);

/* ---- clock.c */

struct model_thread {
    struct rkv_list node;
    double now_ns;
    uint64_t left_cpu_ns, seen_ns; /* really: its CPU time, and the time, when it last left */
    unsigned empty_polls;          /* in a row */
    struct rkv_list queues;        /* that it polls */
};

struct model_completion {
    struct rkv_list node;
    double due_ns;
    struct ibv_wc wc;
};

struct model_cq {
    struct ibv_cq verbs;
    struct rkv_list node, event; /* in its thread's list; in its channel's */
    struct rkv_list pending;     /* soonest first */
    bool armed;
};

/* Each call that takes time is between these two, which also take the lock. */
struct model_thread *model_arrive(void);
void model_depart(struct model_thread *self);

/* The thread is about to post work, which takes it `cost_ns`. */
void model_work(struct model_thread *self, double cost_ns);

/* The thread polls `cq`. Returns the time up to which it may be given completions. */
double model_poll(struct model_thread *self, struct model_cq *cq);

/* The thread may go to sleep now. */
void model_rest(struct model_thread *self);

/* ---- objects.c */

struct model_context {
    struct ibv_context verbs;
    struct model_events events;
};

struct model_mr {
    struct ibv_mr verbs;
    unsigned access;
};

struct model_receive {
    struct rkv_list node;
    uint64_t id;
    int piece_count;
    struct ibv_sge pieces[MODEL_SGES_MAX];
};

struct model_srq {
    struct ibv_srq verbs;
    struct rkv_list receives;
};

struct model_qp {
    struct ibv_qp verbs;
    struct rkv_list node, receives;
    struct model_qp *peer;
    unsigned rail;
    bool accepted; /* it is the server's end */
    bool silenced;
    uint32_t ece_options;
    double done_ns;           /* of its latest work */
    double read_done_ns[256]; /* of its latest READs */
    uint64_t reads;
};

/* NULL unless the key names a region of that domain which holds those bytes. */
const struct model_mr *model_find_mr(const struct ibv_pd *pd, uint32_t key, uint64_t address,
                                     uint64_t bytes);
struct model_qp *model_find_qp(uint32_t number);
void model_complete(struct ibv_cq *verbs, double due_ns, struct ibv_wc wc);
void model_break(struct model_qp *qp);

/* ---- wire.c */

int model_post_send(struct ibv_qp *verbs, struct ibv_send_wr *chain, struct ibv_send_wr **refused);
enum model_fault model_fault_of(unsigned rail);
bool model_is_watched(uint64_t address);
extern struct model_counts model_totals;

#endif
