/* Deleting every key: a logged barrier, after which older records count as gone, and then a sweep
 * that retires them. One-sided readers see them until then, so the reply waits for the sweep. */
#include "server/store/internal.h"

#define SEGMENTS_PER_SWEEP 16

/* Returns once no write that began before the call is still under its lock. */
static void pass_all_locks(struct rkv_engine *engine, bool flushed)
{
    for (unsigned i = 0; i < store->partition_count; i++) {
        rkv_lock(&store->partitions[i].mutex);
        store->partitions[i].evicted_since_flush &= !flushed;
        rkv_unlock(&store->partitions[i].mutex);
    }
}

void rkv_flush_start_sweep(struct rkv_request *request)
{
    struct rkv_engine *engine = request->engine;
    store->flush = request;
    store->flush_position = 0;
    store->flush_state = RKV_FLUSH_SWEEPING;
    rkv_janitor_wake(engine);
}

static struct rkv_ticket_place committed(struct rkv_ticket *ticket, enum rkv_status status,
                                         const char *cause)
{
    struct rkv_request *request = RKV_CONTAINER(ticket, struct rkv_request, ticket);
    struct rkv_engine *engine = request->engine;
    if (status != RKV_OK) {
        store->flush_state = RKV_FLUSH_NONE;
        rkv_request_end(request, rkv_fail(&request->error, status, "%s", cause));
        request->notify(request);
        return (struct rkv_ticket_place){0};
    }
    store->flush_version = ticket->version;
    pass_all_locks(engine, true);
    rkv_flush_start_sweep(request);
    return (struct rkv_ticket_place){0};
}

enum rkv_step rkv_step_flush(struct rkv_request *request)
{
    struct rkv_engine *engine = request->engine;
    enum rkv_flush_state none = RKV_FLUSH_NONE;
    if (!atomic_compare_exchange_strong(&store->flush_state, &none, RKV_FLUSH_COMMITTING))
        return rkv_request_end(request, rkv_fail(&request->error, RKV_BUSY, "a flush is running"));
    pass_all_locks(engine, false);

    request->stage = RKV_STAGE_COMMITTING;
    request->ticket.committed = committed;
    if (store->options.disk) {
        struct rkv_change change = {.kind = RKV_CHANGE_FLUSH};
        enum rkv_status status =
            rkv_disk_append(store->options.disk, &change, &request->ticket, &request->error);
        if (status != RKV_OK) {
            store->flush_state = RKV_FLUSH_NONE;
            request->stage = RKV_STAGE_NEW;
            return rkv_request_end(request, status);
        }
    } else {
        request->ticket.version = ++store->last_version;
    }
    if (!store->options.sync)
        committed(&request->ticket, RKV_OK, NULL);
    return RKV_STEP_ORDERED;
}

static void sweep_chain(struct rkv_engine *engine, struct rkv_spot *spot, void *context)
{
    (void)context;
    for (int i = (int)spot->chain.count; i-- > 0;) {
        rkv_spot_select(engine, spot, i);
        if (spot->record.version < store->flush_version)
            rkv_spot_remove(engine, spot, false);
    }
    if (spot->chain.flags && !spot->partition->evicted_since_flush) {
        spot->chain.flags = 0;
        rkv_index_write(store->index, &spot->chain);
    }
}

bool rkv_flush_sweep(struct rkv_engine *engine)
{
    if (store->flush_state != RKV_FLUSH_SWEEPING)
        return false;
    for (int i = 0; i < SEGMENTS_PER_SWEEP && store->flush_position < RKV_WALK_END; i++)
        store->flush_position = rkv_walk_segment(engine, store->flush_position, sweep_chain, NULL);
    if (store->flush_position < RKV_WALK_END)
        return true;
    struct rkv_request *request = store->flush;
    store->flush_state = RKV_FLUSH_NONE;
    rkv_request_end(request, RKV_OK);
    request->notify(request);
    return false;
}
