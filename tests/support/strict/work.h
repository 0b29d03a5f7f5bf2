/* The ledger of work requests, from their posting until the program has polled their completion.
 * Every call needs the layer's lock. */
#ifndef RKV_TESTS_STRICT_WORK_H
#define RKV_TESTS_STRICT_WORK_H

#include "tests/support/strict/records.h"

/* How the adapter uses a request's buffers. */
enum strict_use {
    STRICT_COPIED,  /* not at all, once the request is posted */
    STRICT_SENT,    /* reads them */
    STRICT_INLINED, /* reads them, although the program asked for a copy */
    STRICT_FILLED,  /* writes them */
};

struct strict_request {
    uint64_t wr_id;
    const struct ibv_sge *pieces;
    int piece_count;
    enum strict_use use;
    unsigned access; /* that the buffers' regions need */
};

/* Checks a request and records it. The device gets the returned serial in place of the wr_id,
 * since a program's own need not be unique and a failed completion does not name its queue. */
uint64_t strict_work_add(struct strict_queue *queue, const struct strict_request *request);

/* Forgets a request that the device refused. */
void strict_work_cancel(uint64_t serial);

/* Ends the work that a completion covers, and makes the completion what the program should see. */
void strict_work_complete(struct ibv_wc *completion);

/* Ends all of a queue's work. Completions of it may still come, so it moves to `orphans`. */
void strict_work_orphan(struct strict_queue *queue, struct rkv_list *orphans);
void strict_work_forget(struct rkv_list *orphans);

/* Whether any of a queue's work lies in that region, and if so its wr_id. */
bool strict_work_refers(struct strict_queue *queue, const struct ibv_mr *region, uint64_t *wr_id);

/* Ends the process if more completions could come to `cq` than it holds. */
void strict_work_check_room(struct strict_cq *cq);

#endif
