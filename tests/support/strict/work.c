#include "tests/support/strict/work.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

struct piece {
    const uint8_t *memory; /* NULL unless the adapter reads it */
    uint64_t hash;         /* of its bytes when it was posted */
    uint32_t bytes, lkey;
};

struct strict_work {
    struct strict_entry entry;
    struct rkv_list in_queue;
    struct strict_queue *queue; /* NULL for an orphan */
    struct strict_cq *cq;       /* where it counts as pending, or NULL */
    uint64_t wr_id;
    bool is_send, inlined;
    int piece_count;
    struct piece pieces[];
};

static struct strict_work *work_at(struct rkv_list *node)
{
    return RKV_CONTAINER(node, struct strict_work, in_queue);
}

/* XXH64 uses no vector instructions, which an emulator runs slowly. */
static uint64_t hash_of(const struct piece *piece)
{
    return XXH64(piece->memory, piece->bytes, 0);
}

static void add_piece(struct strict_work *work, const struct strict_request *request,
                      const struct ibv_sge *sge)
{
    const struct strict_queue *queue = work->queue;
    const struct strict_region *region = strict_table_find(queue->pd, sge->lkey);
    if (!region || sge->addr < region->iova || sge->length > region->bytes ||
        sge->addr - region->iova > region->bytes - sge->length) {
        if (request->use == STRICT_INLINED)
            strict_fault("inline data on %s is in no region with its lkey (wr_id %#" PRIx64
                         "); this adapter does not copy inline data",
                         queue->name, work->wr_id);
        return; /* a soft device fails this request just as an adapter does */
    }
    unsigned missing = request->access & ~region->access;
    if (missing)
        strict_fault("the destination of a %s on %s lacks %s (wr_id %#" PRIx64 ")",
                     queue->sends ? "READ" : "receive", queue->name,
                     missing & IBV_ACCESS_LOCAL_WRITE
                         ? "IBV_ACCESS_LOCAL_WRITE"
                         : "IBV_ACCESS_REMOTE_WRITE, which iWARP needs",
                     work->wr_id);
    struct piece *piece = &work->pieces[work->piece_count++];
    *piece = (struct piece){.bytes = sge->length, .lkey = sge->lkey};
    if (request->use != STRICT_FILLED) {
        piece->memory = region->memory + (sge->addr - region->iova);
        piece->hash = hash_of(piece);
    }
}

void strict_work_check_room(struct strict_cq *cq)
{
    /* Every request counts, since an error flushes the unsignalled ones too. One peer can use up
     * all of a shared receive queue. */
    uint64_t possible = cq->pending;
    RKV_LIST_EACH (node, &cq->feeds)
        possible += RKV_CONTAINER(node, struct strict_feed, in_cq)->srq->queue.count;
    if (possible > cq->capacity)
        strict_fault("a completion queue of %u entries could overrun: %" PRIu64
                     " posted work requests can complete there",
                     cq->capacity, possible);
}

uint64_t strict_work_add(struct strict_queue *queue, const struct strict_request *request)
{
    static uint64_t serial;
    if (queue->count == queue->capacity)
        strict_fault("%s is full (wr_id %#" PRIx64 "): it was granted %u slots, and one is free "
                     "only once %s has been polled",
                     queue->name, request->wr_id, queue->capacity,
                     queue->sends ? "its own or a later completion" : "its completion");
    if (request->piece_count < 0 || (uint32_t)request->piece_count > queue->sges)
        strict_fault("a request has %d SGEs, but %s was granted %u (wr_id %#" PRIx64 ")",
                     request->piece_count, queue->name, queue->sges, request->wr_id);
    struct strict_work *work =
        strict_allocate(sizeof *work + (size_t)request->piece_count * sizeof *work->pieces);
    work->queue = queue;
    work->cq = queue->cq;
    work->wr_id = request->wr_id;
    work->is_send = queue->sends;
    work->inlined = request->use == STRICT_INLINED;
    strict_table_add(&work->entry, NULL, ++serial);
    rkv_list_append(&queue->work, &work->in_queue);
    queue->count++;
    for (int i = 0; i < request->piece_count && request->use != STRICT_COPIED; i++)
        if (request->pieces[i].length > 0)
            add_piece(work, request, &request->pieces[i]);
    if (queue->cq) {
        queue->cq->pending++;
        strict_work_check_room(queue->cq);
    }
    return serial;
}

static void release(struct strict_work *work)
{
    if (work->queue)
        work->queue->count--;
    if (work->cq)
        work->cq->pending--;
    rkv_list_remove(&work->in_queue);
    strict_table_remove(&work->entry);
    free(work);
}

void strict_work_cancel(uint64_t serial)
{
    struct strict_work *work = strict_table_find(NULL, serial);
    if (work)
        release(work);
}

static void check_unchanged(const struct strict_work *work)
{
    for (int i = 0; i < work->piece_count; i++) {
        const struct piece *piece = &work->pieces[i];
        if (piece->memory && hash_of(piece) != piece->hash)
            strict_fault("a send buffer changed before its completion was polled: %u bytes at %p "
                         "on %s (wr_id %#" PRIx64 ")%s",
                         piece->bytes, (const void *)piece->memory, work->queue->name, work->wr_id,
                         work->inlined ? "; this adapter does not copy inline data" : "");
    }
}

/* Only four fields of a failed completion are defined. The opcode is made to mislead. */
static void scramble(struct ibv_wc *completion, bool is_send)
{
    struct ibv_wc defined = *completion;
    memset(completion, 0xa5, sizeof *completion);
    completion->wr_id = defined.wr_id;
    completion->status = defined.status;
    completion->qp_num = defined.qp_num;
    completion->vendor_err = defined.vendor_err;
    completion->opcode = is_send ? IBV_WC_RECV : IBV_WC_SEND;
}

void strict_work_complete(struct ibv_wc *completion)
{
    struct strict_work *work = strict_table_find(NULL, completion->wr_id);
    if (!work)
        strict_fault("queue pair %u completed work that is not outstanding (%s)",
                     completion->qp_num,
                     completion->status == IBV_WC_SUCCESS ? "with success" : "with an error");
    completion->wr_id = work->wr_id;
    if (completion->status != IBV_WC_SUCCESS)
        scramble(completion, work->is_send);
    if (work->queue && work->is_send) {
        /* A send's completion also covers the unsignalled ones before it. */
        RKV_LIST_EACH (node, &work->queue->work) {
            struct strict_work *earlier = work_at(node);
            check_unchanged(earlier);
            if (earlier == work)
                break;
            release(earlier);
        }
    }
    release(work);
}

void strict_work_orphan(struct strict_queue *queue, struct rkv_list *orphans)
{
    RKV_LIST_EACH (node, &queue->work) {
        check_unchanged(work_at(node));
        work_at(node)->queue = NULL;
    }
    rkv_list_splice(orphans, &queue->work);
    queue->count = 0;
}

void strict_work_forget(struct rkv_list *orphans)
{
    RKV_LIST_EACH (node, orphans)
        release(work_at(node));
}

bool strict_work_refers(struct strict_queue *queue, const struct ibv_mr *region, uint64_t *wr_id)
{
    if (queue->pd != region->pd)
        return false;
    RKV_LIST_EACH (node, &queue->work) {
        const struct strict_work *work = work_at(node);
        for (int i = 0; i < work->piece_count; i++) {
            if (work->pieces[i].lkey == region->lkey) {
                *wr_id = work->wr_id;
                return true;
            }
        }
    }
    return false;
}
