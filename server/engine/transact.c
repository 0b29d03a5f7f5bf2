#include "server/engine/transact.h"

#include "server/engine/prepare.h"
#include "server/runtime/clock.h"

/* Then it lets the worker do other things, among them what it may be waiting for. */
#define SNAPSHOTS_PER_STEP_MAX 4

/* `lone` is at its only key, or NULL. */
static bool is_still_true(struct rkv_transaction *transaction, const struct rkv_cursor *lone)
{
    struct rkv_engine *engine = transaction->request.engine;
    struct rkv_cursor cursor;
    for (size_t i = 0; i < transaction->key_count; i++) {
        const struct rkv_transaction_key *key = &transaction->keys[i];
        if (key->need == RKV_NEED_NOTHING)
            continue;
        if (key->observer.written || transaction->flushes_seen != rkv_flush_count(engine->sweeper))
            return false;
        if (transaction->outlasts_keys && transaction->contended &&
            (key->edit == RKV_EDIT_NONE || key->edit == RKV_EDIT_ALL))
            continue;
        if (rkv_is_expired(key->found.expiry_ms))
            return false;
        /* With no disk, eviction deletes. */
        if (key->found.exists && !engine->options.disk &&
            (lone ? lone->entry < 0
                  : !rkv_cursor_find(&engine->cache, key->observer.hash, key->name, &cursor)))
            return false;
    }
    return true;
}

/* A decision that has read keys at different moments may have failed over a state that never was.
 */
static bool was_misled(struct rkv_transaction *transaction, enum rkv_status status)
{
    if (!transaction->has_late_keys || status != RKV_TOO_LARGE || transaction->contended)
        return false;
    rkv_transaction_lock(transaction);
    transaction->contended = !is_still_true(transaction, NULL);
    rkv_transaction_unlock(transaction);
    return transaction->contended;
}

/* For one that may write. */
static struct rkv_phase_end decide(struct rkv_transaction *transaction)
{
    transaction->phase = RKV_PHASE_READING;
    enum rkv_status status = transaction->decide(transaction);
    if (rkv_transaction_is_paused(transaction))
        return rkv_stop_at(RKV_STEP_WAITING);
    if (status == RKV_OK)
        status = rkv_writes_plan(transaction);
    else if (was_misled(transaction, status))
        status = RKV_NOT_FOUND;
    rkv_snapshot_release(transaction);
    if (status == RKV_NOT_FOUND)
        return rkv_go_on();
    if (status != RKV_OK)
        return rkv_transaction_stop(transaction, status);
    transaction->phase = transaction->long_write_count ? RKV_PHASE_ADMITTING : RKV_PHASE_COMMITTING;
    return rkv_go_on();
}

static struct rkv_phase_end read_and_decide(struct rkv_transaction *transaction)
{
    enum rkv_step step = RKV_STEP_DONE;
    transaction->flushes = false;
    rkv_transaction_lock(transaction);
    enum rkv_status status = rkv_snapshot_take(transaction);
    if (status == RKV_OK && !transaction->may_write)
        step = rkv_transaction_end_unwritten(transaction);
    rkv_transaction_unlock(transaction);
    transaction->next = 0;
    if (status == RKV_NOT_FOUND) {
        transaction->phase = RKV_PHASE_FETCHING;
        return rkv_go_on();
    }
    if (status != RKV_OK)
        return rkv_transaction_stop(transaction, status);
    if (transaction->may_write)
        return decide(transaction);
    (void)transaction->decide(transaction);
    rkv_snapshot_release(transaction);
    return rkv_stop_at(step);
}

/* Under the locks. RKV_NOT_FOUND, as from a change of TTL that comes too late, is a conflict. */
static enum rkv_status try_commit(struct rkv_transaction *transaction, enum rkv_step *step)
{
    struct rkv_request *request = &transaction->request;
    enum rkv_status status = rkv_transaction_check_way(transaction);
    if (status != RKV_OK)
        return status;
    /* With one key, a single search serves the check and the whole commit. */
    struct rkv_cursor cursor, *lone = NULL;
    if (transaction->key_count == 1 && request->commit.write_count && !transaction->flushes) {
        const struct rkv_transaction_key *key = transaction->keys;
        rkv_cursor_find(&request->engine->cache, key->observer.hash, key->name, lone = &cursor);
    }
    if (!is_still_true(transaction, lone))
        return RKV_NOT_FOUND;
    if (!request->commit.change_count) {
        *step = rkv_transaction_end_unwritten(transaction);
        return RKV_OK;
    }
    for (size_t i = 0; i < transaction->key_count; i++) {
        const struct rkv_transaction_key *key = &transaction->keys[i];
        const struct rkv_write *pending =
            rkv_pending_write(request->engine, key->observer.hash, key->name);
        if (pending)
            rkv_commit_depend_on(&request->commit, pending);
    }
    request->commit.cursor = lone;
    status = rkv_commit(&request->commit, &request->error);
    request->commit.cursor = NULL;
    if (status != RKV_OK)
        return status;
    if (request->engine->options.sync)
        rkv_transaction_fence_reads(transaction, request->commit.ticket.end);
    rkv_transaction_stop_observing(transaction);
    *step = rkv_request_committed(request);
    /* Until a flush is published, a later read could still find what it deletes. */
    if (transaction->flushes && *step == RKV_STEP_ORDERED)
        *step = RKV_STEP_WAITING;
    return RKV_OK;
}

static struct rkv_phase_end commit(struct rkv_transaction *transaction)
{
    struct rkv_request *request = &transaction->request;
    enum rkv_step step = RKV_STEP_DONE;
    enum rkv_status status = rkv_commit_allocate(&request->commit, &request->error);
    while (status == RKV_OK) {
        request->commit.lacking_bytes = 0;
        rkv_transaction_lock(transaction);
        status = try_commit(transaction, &step);
        rkv_transaction_unlock(transaction);
        if (status == RKV_OK)
            return rkv_stop_at(step);
        if (request->commit.lacking_bytes)
            status = rkv_reclaim(request->engine->reclaimer, request->lane, request->key,
                                 request->commit.lacking_bytes, &request->error);
    }
    rkv_commit_cancel(&request->commit);
    if (status == RKV_TOO_LARGE && transaction->logs_tails)
        transaction->tails_refused = true;
    else if (status != RKV_NOT_FOUND)
        return rkv_transaction_stop(transaction, status);
    rkv_writes_release(transaction);
    transaction->contended = true;
    transaction->phase = RKV_PHASE_READING;
    return rkv_go_on();
}

enum rkv_step rkv_transaction_step(struct rkv_transaction *transaction)
{
    static struct rkv_phase_end (*const phases[])(struct rkv_transaction *) = {
        [RKV_PHASE_READING] = read_and_decide,   [RKV_PHASE_FETCHING] = rkv_phase_fetch,
        [RKV_PHASE_ADMITTING] = rkv_phase_admit, [RKV_PHASE_UPLOADING] = rkv_phase_upload,
        [RKV_PHASE_COMMITTING] = commit,         [RKV_PHASE_PAUSED] = decide,
    };
    if (transaction->request.stage == RKV_STAGE_ENDED)
        return RKV_STEP_DONE;
    struct rkv_phase_end end = rkv_go_on();
    for (int snapshots = 0; end.goes_on;) {
        if (transaction->phase == RKV_PHASE_READING && ++snapshots > SNAPSHOTS_PER_STEP_MAX)
            end = rkv_transaction_stop(transaction, rkv_fail(&transaction->request.error, RKV_BUSY,
                                                             "the keys keep changing"));
        else
            end = phases[transaction->phase](transaction);
    }
    return end.step;
}

void rkv_transaction_finish(struct rkv_transaction *transaction)
{
    if (transaction->observing) {
        rkv_transaction_lock(transaction);
        rkv_transaction_stop_observing(transaction);
        rkv_transaction_unlock(transaction);
    }
    rkv_writes_release(transaction);
    rkv_snapshot_release(transaction);
    for (size_t i = 0; i < transaction->key_count; i++) {
        const struct rkv_transaction_key *key = &transaction->keys[i];
        rkv_transaction_free(transaction, key->buffer);
        if (key->owns_name)
            rkv_transaction_free(transaction, (void *)key->name.data);
    }
    rkv_transaction_free(transaction, transaction->keys);
    rkv_request_finish(&transaction->request);
}
