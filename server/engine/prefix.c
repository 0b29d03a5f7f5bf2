#include "server/engine/prefix.h"

#include <stdlib.h>

#include "server/engine/scan.h"
#include "server/engine/write.h"

/* These bound how long a step keeps its worker from the clients. */
#define ROUND_KEYS 256
#define ROUND_CHAINS 512
/* A chain of buckets is listed whole, so a round may be offered more keys than it asked for. */
#define ROUND_KEYS_MAX (ROUND_KEYS + 32)

struct round_part {
    struct rkv_request request;
    struct rkv_prefix_round *round;
    bool done;
};

struct rkv_prefix_round {
    struct rkv_prefix_terms terms;
    struct rkv_prefix_cursor *cursor;
    enum {
        LISTING,
        DELETING,
        ENDED
    } stage;
    _Atomic unsigned awaited; /* parts that will be notified, and 1 more during a step */
    bool overflowed;          /* some keys found no room, so the next round lists this page again */
    size_t count;
    struct rkv_scan_page page;
    uint8_t range_end[RKV_KEY_BYTES_MAX];
    struct round_part listing, deletes[ROUND_KEYS_MAX];
};

struct rkv_prefix_round *rkv_prefix_round_open(const struct rkv_prefix_terms *terms)
{
    struct rkv_prefix_round *made = malloc(sizeof *made);
    if (made)
        made->terms = *terms;
    return made;
}

void rkv_prefix_round_close(struct rkv_prefix_round *round)
{
    free(round);
}

/* ---- Beginning */

static void notify(struct rkv_request *request)
{
    struct rkv_prefix_round *round = RKV_CONTAINER(request, struct round_part, request)->round;
    if (--round->awaited == 0)
        round->terms.notify(round->terms.context);
}

static void begin_part(struct rkv_prefix_round *round, struct round_part *part,
                       enum rkv_request_kind kind, struct rkv_bytes key)
{
    rkv_request_begin(&part->request, round->terms.engine, kind, key);
    part->request.lane = round->terms.lane;
    part->request.notify = notify;
    part->round = round;
    part->done = false;
}

/* The delete names no version, or a change of TTL since the listing would save its key. */
static bool add_key(struct rkv_scan_page *page, const struct rkv_disk_item *item)
{
    struct rkv_prefix_round *round = RKV_CONTAINER(page, struct rkv_prefix_round, page);
    if (round->count == ROUND_KEYS_MAX)
        round->overflowed = true;
    else
        begin_part(round, &round->deletes[round->count++], RKV_REQUEST_DELETE, item->key);
    return round->count < ROUND_KEYS;
}

/* The first key after all those with the prefix. It is empty if there is none. */
static struct rkv_bytes end_of_range(struct rkv_bytes prefix, uint8_t *out)
{
    size_t bytes = prefix.size;
    rkv_copy(out, prefix);
    while (bytes > 0 && out[bytes - 1] == UINT8_MAX)
        bytes--;
    if (bytes > 0)
        out[bytes - 1]++;
    return (struct rkv_bytes){out, bytes};
}

void rkv_prefix_round_begin(struct rkv_prefix_round *round, struct rkv_bytes prefix,
                            struct rkv_prefix_cursor *cursor)
{
    RKV_ASSERT(prefix.size <= RKV_KEY_BYTES_MAX);
    round->cursor = cursor;
    round->stage = LISTING;
    round->overflowed = false;
    round->count = 0;
    round->page = (struct rkv_scan_page){.from = prefix,
                                         .before = end_of_range(prefix, round->range_end),
                                         .any_order = true,
                                         .with_hidden = true,
                                         .with_marked = rkv_key_is_marked(prefix),
                                         .chains_max = ROUND_CHAINS,
                                         .add = add_key,
                                         .cursor_bytes = cursor->bytes};
    memcpy(round->page.cursor, cursor->data, cursor->bytes);
    begin_part(round, &round->listing, RKV_REQUEST_SCAN, (struct rkv_bytes){0});
    round->listing.request.page = &round->page;
}

/* ---- Stepping */

/* Steps those that are not done. The round is notified once, when all that wait have been. */
static enum rkv_step step_parts(struct rkv_prefix_round *round, struct round_part *parts,
                                size_t count, enum rkv_step (*step)(struct rkv_request *))
{
    bool waits = false, busy = false;
    round->awaited = 1;
    for (struct round_part *part = parts; part < parts + count; part++) {
        if (part->done)
            continue;
        round->awaited++; /* First, since notify() may come before the step returns. */
        enum rkv_step result =
            part->request.stage == RKV_STAGE_ENDED ? RKV_STEP_DONE : step(&part->request);
        part->done = result == RKV_STEP_DONE;
        busy |= result == RKV_STEP_BUSY;
        if (result == RKV_STEP_DONE || result == RKV_STEP_BUSY)
            round->awaited--;
        else
            waits = true;
    }
    if (!waits)
        return busy ? RKV_STEP_BUSY : RKV_STEP_DONE;
    if (--round->awaited == 0)
        round->terms.notify(round->terms.context);
    return RKV_STEP_WAITING;
}

static bool is_last(const struct rkv_prefix_round *round)
{
    return !round->overflowed && round->page.cursor_bytes == 0;
}

enum rkv_step rkv_prefix_round_step(struct rkv_prefix_round *round)
{
    if (round->stage == LISTING) {
        enum rkv_step step = step_parts(round, &round->listing, 1, rkv_step_scan);
        if (step != RKV_STEP_DONE)
            return step;
        round->stage = round->listing.request.status == RKV_OK ? DELETING : ENDED;
    }
    if (round->stage == DELETING) {
        enum rkv_step step = step_parts(round, round->deletes, round->count, rkv_step_write);
        if (step != RKV_STEP_DONE)
            return step;
        /* Flushed keys are not listed, but RDMA readers find them until they have been swept. */
        if (is_last(round) && rkv_sweep_is_running(round->terms.engine->sweeper))
            return RKV_STEP_BUSY;
        round->stage = ENDED;
    }
    return RKV_STEP_DONE;
}

/* ---- Finishing */

static bool has_failed(const struct rkv_prefix_round *round, const struct rkv_request *request)
{
    if (request->status == RKV_WRONG_SHARD && request->key.size)
        return !round->terms.is_foreign(round->terms.context, request->key);
    return request->status != RKV_OK && request->status != RKV_NOT_FOUND;
}

static void finish_part(const struct rkv_prefix_round *round, struct rkv_request *request,
                        struct rkv_prefix_outcome *outcome)
{
    if (outcome->status == RKV_OK && has_failed(round, request))
        outcome->status = rkv_fail(&outcome->error, request->status, "%s", request->error.text);
    outcome->deleted += request->kind == RKV_REQUEST_DELETE && request->stage == RKV_STAGE_ENDED &&
                        request->status == RKV_OK;
    rkv_request_finish(request);
}

void rkv_prefix_round_finish(struct rkv_prefix_round *round, struct rkv_prefix_outcome *outcome)
{
    *outcome =
        (struct rkv_prefix_outcome){.status = round->stage == ENDED ? RKV_OK : RKV_CANCELLED};
    finish_part(round, &round->listing.request, outcome);
    for (size_t i = 0; i < round->count; i++)
        finish_part(round, &round->deletes[i].request, outcome);
    if (outcome->status != RKV_OK || round->overflowed)
        return;
    outcome->was_last = is_last(round);
    round->cursor->bytes = round->page.cursor_bytes;
    memcpy(round->cursor->data, round->page.cursor, round->page.cursor_bytes);
}
