/* Real connections on the device at $RKV_TEST_ADDR. Each call fails the test if it cannot work. */
#ifndef RKV_TESTS_VERBS_RIG_H
#define RKV_TESTS_VERBS_RIG_H

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "common/base/clock.h"
#include "common/link/rdma_link.h"
#include "common/verbs/cm.h"
#include "common/verbs/region.h"

extern struct rkv_error rkv_test_error;

#define RKV_TEST_OK(call)                                                                          \
    do {                                                                                           \
        if ((call) != RKV_OK)                                                                      \
            fail_msg("%s: %s", #call, rkv_test_error.text);                                        \
    } while (0)

#define RKV_TEST_SAYS(text, part)                                                                  \
    do {                                                                                           \
        if (!strstr(text, part))                                                                   \
            fail_msg("\"%s\" does not say \"%s\"", text, part);                                    \
    } while (0)

static inline uint64_t rkv_test_deadline(void)
{
    return rkv_now_ns() + 60 * RKV_NS_PER_S;
}

/* One end of a connection, with a bare queue pair or a link if the test has given it one. */
struct rkv_test_end {
    struct rdma_event_channel *events;
    struct rdma_cm_id *listener, *id;
    struct rkv_domain *domain;
    struct rkv_channel *channel;
    struct rkv_cq *cq;
    struct rkv_queue_pair *pair;
    struct rkv_link *link;
    struct rkv_rdma_counters counters;
};

struct sockaddr_in rkv_test_address(int port);

/* The caller acknowledges the event. */
struct rdma_cm_event *rkv_test_next_event(struct rkv_test_end *end);

/* Gets as far as a resolved route and a completion queue. */
void rkv_test_approach(struct rkv_test_end *client, int port);

/* Waits for the server's accept, and gives its private data if `terms` is not NULL. */
void rkv_test_establish(struct rkv_test_end *client, struct rkv_queue_pair *pair,
                        struct rkv_rdma_terms *terms);

/* ends[0] connects to ends[1], with bare queue pairs or with links on the terms of `offer`. */
void rkv_test_connect_pairs(struct rkv_test_end ends[2]);
void rkv_test_connect_links(struct rkv_test_end ends[2], struct rkv_rdma_terms offer);

/* Accepts one that is closed. */
void rkv_test_close(struct rkv_test_end *end);

/* Hands an end's completions and any disconnection to its link. */
void rkv_test_pump(struct rkv_test_end *end);

/* A signalled request for all of `local`. */
void rkv_test_post(struct rkv_queue_pair *pair, enum ibv_wr_opcode opcode, struct rkv_slice local,
                   struct rkv_token remote);
void rkv_test_post_receive(struct rkv_queue_pair *pair, struct rkv_slice into);

/* Sleeps until it finds a completion, or gives RKV_TIMEOUT once rkv_now_ns() is `deadline_ns`. */
enum rkv_status rkv_test_wait(struct rkv_cq *cq, uint64_t deadline_ns,
                              struct rkv_completions *found, struct rkv_error *error);

/* Waits for exactly one completion. */
struct ibv_wc rkv_test_completion(struct rkv_test_end *end);

/* Receiver-not-ready events so far, as the device counts them. */
uint64_t rkv_test_rnr_events(const struct rkv_test_end *end);

#endif
