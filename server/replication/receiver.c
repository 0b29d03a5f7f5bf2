#include "server/replication/receiver.h"

#include <stdlib.h>

#include "common/base/text.h"
#include "server/engine/namespaces.h"
#include "server/replication/purge.h"
#include "server/storage/copies.h"
#include "server/storage/record.h"

/* Of batches that wait for long values. Beyond this, no more are asked for. */
#define QUEUED_BYTES_MAX (8 * RKV_BATCH_BYTES)

/* Sets the log's version to 0, so that a half-made snapshot never passes for a whole copy. */
static const struct rkv_change unfinished = {.kind = RKV_CHANGE_MARK, .keeps_version = true};

static struct rkv_disk *disk_of(const struct rkv_receiver *receiver)
{
    return receiver->conn.run->options.disk;
}

/* 0 for a replica. */
static uint64_t attempt_of(const struct rkv_receiver *receiver)
{
    return receiver->conn.run->job.follow.attempt;
}

/* ---- Acknowledging */

static bool next_ack(struct rkv_primary_conn *conn, uint64_t *position)
{
    struct rkv_receiver *receiver = RKV_CONTAINER(conn, struct rkv_receiver, conn);
    uint64_t committed =
        receiver->unacked_count ? rkv_disk_positions(disk_of(receiver)).committed : 0;
    /* After reading the position: a demoted primary cancels its job, and then commits without its
     * replicas. */
    if (conn->run->cancelled)
        return false;
    unsigned done = 0;
    while (done < receiver->unacked_count && receiver->unacked[done].end <= committed)
        *position = receiver->unacked[done++].position;
    receiver->unacked_count -= done;
    memmove(receiver->unacked, receiver->unacked + done,
            receiver->unacked_count * sizeof *receiver->unacked);
    return done;
}

static void owe_ack(struct rkv_receiver *receiver, uint64_t position)
{
    receiver->unacked_count += receiver->unacked_count < RKV_UNACKED_MAX;
    receiver->unacked[receiver->unacked_count - 1].end = receiver->end;
    receiver->unacked[receiver->unacked_count - 1].position = position;
}

/* ---- Transactions */

static void forget_changes(struct rkv_receiver *receiver)
{
    for (size_t i = 0; i < receiver->count; i++)
        rkv_blob_release(receiver->changes[i].blob);
    receiver->count = receiver->bytes = 0;
}

static enum rkv_status add_change(struct rkv_receiver *receiver, struct rkv_change change,
                                  struct rkv_error *error)
{
    if (receiver->count == receiver->capacity) {
        size_t capacity = 2 * receiver->capacity + 64;
        struct rkv_change *larger = realloc(receiver->changes, capacity * sizeof *larger);
        if (!larger) {
            rkv_blob_release(change.blob);
            return rkv_fail(error, RKV_NO_RESOURCES, "no memory for a transaction");
        }
        receiver->changes = larger;
        receiver->capacity = capacity;
    }
    receiver->changes[receiver->count++] = change;
    return RKV_OK;
}

static enum rkv_status append(struct rkv_receiver *receiver, struct rkv_error *error)
{
    enum rkv_status status = rkv_repl_append(receiver->conn.run, receiver->changes, receiver->count,
                                             &receiver->end, error);
    forget_changes(receiver);
    if (status == RKV_TOO_LARGE)
        return rkv_fail(error, status,
                        "a transaction is too large here; give this server the "
                        "same --log-size as its primary");
    return status;
}

static enum rkv_status append_with(struct rkv_receiver *receiver, struct rkv_change last,
                                   struct rkv_error *error)
{
    enum rkv_status status = add_change(receiver, last, error);
    return status == RKV_OK ? append(receiver, error) : status;
}

/* A move's keys are part of this shard's own history, so they end with a version of its own. */
static enum rkv_status append_loose(struct rkv_receiver *receiver, struct rkv_error *error)
{
    if (!receiver->count)
        return RKV_OK;
    struct rkv_change mark =
        attempt_of(receiver) ? (struct rkv_change){.kind = RKV_CHANGE_MARK} : unfinished;
    return append_with(receiver, mark, error);
}

/* ---- Records */

/* Before this copy stops being exact. */
static enum rkv_status dismiss_readers(struct rkv_receiver *receiver, struct rkv_error *error)
{
    struct rkv_repl_run *run = receiver->conn.run;
    enum rkv_status status = RKV_OK;
    while (status == RKV_OK && !rkv_engine_dismiss_readers(run->options.engine))
        status = rkv_repl_pause(run, 1, error);
    return status;
}

/* The change takes the value's blob. */
static void use_value(struct rkv_change *change, struct rkv_fetched_value *value)
{
    change->value = (struct rkv_bytes){0};
    change->blob = value->write.job.blob;
    value->write.job.blob = NULL;
    /* This copy is not in sync, and will not be until it has what replaced the value. */
    if (value->status == RKV_NOT_FOUND)
        change->kind = RKV_CHANGE_DELETE;
    /* One value that the source has lost must not keep this copy from all the others. */
    change->damaged = value->status == RKV_CORRUPT;
}

struct version_lookup {
    struct rkv_repl_disk_job get;
    uint64_t version;
};

static bool note_version(struct rkv_disk_job *job, const struct rkv_disk_item *item)
{
    RKV_CONTAINER(job, struct version_lookup, get.job)->version = item->version;
    return false;
}

/* The source has lost the value of this put. If the key has that very version here, it stays. */
static enum rkv_status spare_own_value(struct rkv_receiver *receiver, struct rkv_change *put,
                                       struct rkv_error *error)
{
    for (const struct rkv_change *change = receiver->changes;
         change && change < receiver->changes + receiver->count; change++)
        if (change->kind == RKV_CHANGE_FLUSH || rkv_bytes_equal(change->key, put->key))
            return RKV_OK;
    struct version_lookup lookup = {.get.job = {.kind = RKV_JOB_GET,
                                                .key = put->key,
                                                .head_only = true,
                                                .with_expired = true,
                                                .visit = note_version}};
    enum rkv_status status = rkv_repl_await_commit(receiver->conn.run, error);
    if (status == RKV_OK)
        status = rkv_repl_run_disk_job(receiver->conn.run, &lookup.get, error);
    if (status == RKV_OK && lookup.version == put->version)
        *put = (struct rkv_change){
            .kind = RKV_CHANGE_MARK, .keeps_version = true, .version = put->version};
    return status == RKV_NOT_FOUND ? RKV_OK : status;
}

static enum rkv_status adapt_to_move(const struct rkv_receiver *receiver, struct rkv_change *change,
                                     struct rkv_error *error)
{
    if (!change->key.size || (!receiver->conn.run->job.slots[rkv_slot_of(change->key)] &&
                              !rkv_is_catalog_key(change->key)))
        return rkv_fail(error, RKV_PROTOCOL, "it sent a change that is no part of the move");
    /* The key's next version, here, must be higher. */
    if (change->version >> RKV_ERA_SHIFT >= attempt_of(receiver))
        return rkv_fail(error, RKV_BUSY, "it has begun a later era than this try's");
    if (change->expiry_ms) {
        int64_t expiry_ms = (int64_t)rkv_min(change->expiry_ms, INT64_MAX / 2);
        expiry_ms += receiver->conn.clock_lead_ms;
        change->expiry_ms = expiry_ms > 0 ? (uint64_t)expiry_ms : 1;
    }
    return RKV_OK;
}

/* `value` is NULL unless the record refers to a long one. */
static enum rkv_status take_record(struct rkv_receiver *receiver, const struct rkv_logged *record,
                                   struct rkv_fetched_value *value, bool loose,
                                   struct rkv_error *error)
{
    struct rkv_change change = rkv_logged_change(record);
    if (attempt_of(receiver) && rkv_is_catalog_key(change.key) &&
        !rkv_namespaces_come_with_slots(receiver->conn.run->options.engine))
        return RKV_OK;
    uint64_t bytes = rkv_logged_bytes(record);
    uint64_t room = rkv_min(rkv_disk_transaction_bytes_max(disk_of(receiver)), RKV_BATCH_BYTES);
    enum rkv_status status =
        attempt_of(receiver) ? adapt_to_move(receiver, &change, error) : RKV_OK;
    if (status == RKV_OK && loose && receiver->bytes + bytes + sizeof *record > room)
        status = append_loose(receiver, error);
    if (status == RKV_OK && value && value->status == RKV_NOT_FOUND)
        status = dismiss_readers(receiver, error);
    if (status != RKV_OK)
        return status;
    if (value)
        use_value(&change, value);
    /* A long value's segment cannot be collected until its put is appended. */
    bool is_last = loose ? change.blob != NULL : !(record->flags & RKV_LOGGED_CONTINUED);
    if (change.damaged && (status = spare_own_value(receiver, &change, error)) != RKV_OK)
        return status;
    status = add_change(receiver, change, error);
    receiver->bytes += bytes;
    if (status != RKV_OK || !is_last)
        return status;
    return loose ? append_loose(receiver, error) : append(receiver, error);
}

static const struct rkv_logged *record_at(const struct rkv_queued_batch *batch, size_t offset)
{
    return (const struct rkv_logged *)(void *)(batch->data + offset);
}

static struct rkv_bytes last_paged(const struct rkv_receiver *receiver)
{
    return (struct rkv_bytes){receiver->paged, receiver->paged_bytes};
}

/* Goes as far as the long values have been stored. */
static enum rkv_status take_records(struct rkv_receiver *receiver, struct rkv_queued_batch *batch,
                                    uint64_t flags, struct rkv_error *error)
{
    enum rkv_status status = RKV_OK;
    while (status == RKV_OK && batch->applied < batch->asked) {
        const struct rkv_logged *record = record_at(batch, batch->applied);
        struct rkv_fetched_value *value = NULL;
        if (record->flags & RKV_LOGGED_ELSEWHERE &&
            !(value = rkv_fetcher_first(&receiver->fetcher)))
            break;
        batch->applied += rkv_logged_bytes(record);
        /* The log must not build on an old key. That key's page will have its outcome. */
        if (!receiver->has_old_keys || flags & RKV_BATCH_PAGE ||
            rkv_bytes_compare(rkv_logged_key(record), last_paged(receiver)) <= 0)
            status = take_record(receiver, record, value, flags & RKV_BATCH_LOOSE, error);
        if (value)
            rkv_fetcher_drop_first(&receiver->fetcher);
    }
    return status;
}

/* ---- Batches */

static enum rkv_status start(struct rkv_receiver *receiver, bool loose, struct rkv_error *error)
{
    struct rkv_repl_report *report = &receiver->conn.run->report;
    receiver->started = true;
    receiver->whole = !loose;
    if (attempt_of(receiver))
        return RKV_OK;
    report->log_catchups += !loose;
    report->snapshots += loose;
    if (!loose)
        return RKV_OK;
    receiver->has_old_keys = receiver->had_copy;
    struct rkv_change flush = {.kind = RKV_CHANGE_FLUSH, .keeps_version = true};
    enum rkv_status status = receiver->has_old_keys ? dismiss_readers(receiver, error)
                                                    : add_change(receiver, flush, error);
    if (status == RKV_OK)
        status = append_with(receiver, unfinished, error);
    /* A scan for the old keys sees only what is committed. */
    return status == RKV_OK ? rkv_repl_await_commit(receiver->conn.run, error) : status;
}

/* Its records have been appended. */
static enum rkv_status drop_old_keys(struct rkv_receiver *receiver, const struct rkv_batch *batch,
                                     size_t bytes, struct rkv_error *error)
{
    struct rkv_bytes page = {batch + 1, bytes - sizeof *batch}, last = rkv_page_last_key(page);
    bool is_last = batch->flags & RKV_BATCH_LAST_PAGE;
    if (!is_last && rkv_bytes_compare(last, last_paged(receiver)) <= 0)
        return rkv_fail(error, RKV_PROTOCOL, "a page of keys does not follow from the last");
    enum rkv_status status = rkv_repl_delete_unlisted(receiver->conn.run, last_paged(receiver),
                                                      page, is_last, &unfinished, error);
    rkv_copy(receiver->paged, last);
    receiver->paged_bytes = last.size;
    receiver->has_old_keys = !is_last;
    return status;
}

static enum rkv_status complete(struct rkv_receiver *receiver, const struct rkv_batch *batch,
                                struct rkv_error *error)
{
    if (receiver->has_old_keys)
        return rkv_fail(error, RKV_PROTOCOL, "a snapshot ends before its last page");
    receiver->whole = true;
    if (attempt_of(receiver))
        return RKV_OK;
    struct rkv_change mark = unfinished;
    mark.version = batch->version;
    return append_with(receiver, mark, error);
}

static void report_progress(struct rkv_receiver *receiver, const struct rkv_batch *batch)
{
    struct rkv_repl_run *run = receiver->conn.run;
    run->report.connected = true;
    run->report.copying = !receiver->whole;
    run->report.done = batch->done;
    run->report.total = batch->total;
    run->report.fault.text[0] = '\0';
    run->publish(run);
}

static enum rkv_status begin_batch(struct rkv_receiver *receiver, const struct rkv_batch *batch,
                                   struct rkv_error *error)
{
    bool loose = batch->flags & RKV_BATCH_LOOSE;
    if (batch->flags > RKV_BATCH_FLAGS || batch->version > INT64_MAX ||
        (attempt_of(receiver) ? !loose : receiver->started && loose == receiver->whole))
        return rkv_fail(error, RKV_PROTOCOL, "a batch does not follow from the last");
    if (receiver->started)
        return RKV_OK;
    enum rkv_status status = start(receiver, loose, error);
    if (status == RKV_OK)
        report_progress(receiver, batch);
    return status;
}

/* All its records have been taken. */
static enum rkv_status end_batch(struct rkv_receiver *receiver, const struct rkv_batch *batch,
                                 size_t bytes, struct rkv_error *error)
{
    bool loose = batch->flags & RKV_BATCH_LOOSE, was_whole = receiver->whole;
    if (!loose && receiver->count)
        return rkv_fail(error, RKV_PROTOCOL, "a batch ends within a transaction");
    enum rkv_status status = append_loose(receiver, error);
    if (status == RKV_OK && receiver->has_old_keys && batch->flags & RKV_BATCH_PAGE)
        status = drop_old_keys(receiver, batch, bytes, error);
    if (status == RKV_OK && batch->flags & RKV_BATCH_COMPLETE)
        status = complete(receiver, batch, error);
    if (status != RKV_OK)
        return status;
    if (receiver->whole)
        owe_ack(receiver, batch->position);
    if (!loose && batch->reap_until_ms)
        rkv_disk_allow_reaping(disk_of(receiver), batch->reap_until_ms);
    if (!was_whole)
        report_progress(receiver, batch);
    return RKV_OK;
}

/* ---- The queue of batches. Long values are asked for ahead of the records being applied. */

static struct rkv_queued_batch *queued_at(struct rkv_receiver *receiver, unsigned place)
{
    return &receiver->queue[(receiver->first + place) % RKV_QUEUED_BATCHES_MAX];
}

static void drop_first_batch(struct rkv_receiver *receiver)
{
    struct rkv_queued_batch *batch = queued_at(receiver, 0);
    receiver->queued_bytes -= batch->bytes;
    free(batch->data);
    receiver->first = (receiver->first + 1) % RKV_QUEUED_BATCHES_MAX;
    receiver->queued--;
}

static enum rkv_status queue_arrival(struct rkv_receiver *receiver, struct rkv_error *error)
{
    struct rkv_primary_call *call = &receiver->next;
    if (!receiver->asked_for_next || call->awaited)
        return RKV_OK;
    enum rkv_status status = rkv_primary_call_status(call, error);
    if (status != RKV_OK)
        return status;
    const struct rkv_batch *batch = call->memory.data;
    if (call->bytes < sizeof *batch || batch->sum != rkv_sum_of_rest(batch, call->bytes, 0))
        return rkv_fail(error, RKV_PROTOCOL, "a batch was damaged on its way");
    *queued_at(receiver, receiver->queued++) = (struct rkv_queued_batch){
        .data = call->memory.data, .bytes = call->bytes, .asked = sizeof *batch};
    receiver->queued_bytes += call->bytes;
    receiver->asked_for_next = false;
    *call = (struct rkv_primary_call){0};
    return RKV_OK;
}

/* The newest batch, if some of its records have yet to be looked at; all older ones have been. */
static struct rkv_queued_batch *unasked_batch(struct rkv_receiver *receiver)
{
    struct rkv_queued_batch *batch =
        receiver->queued ? queued_at(receiver, receiver->queued - 1) : NULL;
    return batch && batch->asked < batch->bytes ? batch : NULL;
}

/* Checks records, and asks for their long values while there is room. */
static enum rkv_status ask_for_values(struct rkv_receiver *receiver, struct rkv_error *error)
{
    struct rkv_queued_batch *batch = unasked_batch(receiver);
    while (batch && batch->asked < batch->bytes) {
        const struct rkv_logged *record = record_at(batch, batch->asked);
        if (!rkv_logged_is_whole(record, batch->bytes - batch->asked) ||
            record->version > INT64_MAX)
            return rkv_fail(error, RKV_PROTOCOL, "a batch has a malformed record");
        enum rkv_status status = record->flags & RKV_LOGGED_ELSEWHERE
                                     ? rkv_fetcher_ask(&receiver->fetcher, record, error)
                                     : RKV_OK;
        if (status != RKV_OK)
            return status == RKV_BUSY ? RKV_OK : status;
        batch->asked += rkv_logged_bytes(record);
    }
    return RKV_OK;
}

static void ask_for_batch(struct rkv_receiver *receiver)
{
    if (receiver->asked_for_next || unasked_batch(receiver) ||
        receiver->queued == RKV_QUEUED_BATCHES_MAX || receiver->queued_bytes > QUEUED_BYTES_MAX)
        return;
    const struct rkv_frame request = {.header = {.type = RKV_FRAME_FETCH}};
    receiver->next.bytes_max = RKV_BATCH_BYTES_MAX;
    receiver->asked_for_next = rkv_primary_conn_send(&receiver->conn, &request, &receiver->next);
}

static enum rkv_status apply_batches(struct rkv_receiver *receiver, struct rkv_error *error)
{
    enum rkv_status status = RKV_OK;
    while (status == RKV_OK && receiver->queued) {
        struct rkv_queued_batch *queued = queued_at(receiver, 0);
        const struct rkv_batch *batch = (const void *)queued->data;
        if (!queued->applied)
            status = begin_batch(receiver, batch, error);
        queued->applied = rkv_max(queued->applied, sizeof *batch);
        size_t applied = queued->applied;
        if (status == RKV_OK)
            status = take_records(receiver, queued, batch->flags, error);
        size_t left = queued->bytes - queued->applied;
        /* A write need not wait for the long values after it. The records of a batch that is not
         * loose are the bytes of the source's log, up to the batch's position. */
        if (status == RKV_OK && left && queued->applied > applied && !receiver->count &&
            !(batch->flags & RKV_BATCH_LOOSE) && left < batch->position)
            owe_ack(receiver, batch->position - left);
        if (status != RKV_OK || left)
            break;
        if ((status = end_batch(receiver, batch, queued->bytes, error)) == RKV_OK)
            drop_first_batch(receiver);
    }
    return status;
}

enum rkv_status rkv_receiver_run(struct rkv_receiver *receiver, struct rkv_error *error)
{
    enum rkv_status status = RKV_OK;
    while (status == RKV_OK) {
        uint64_t waits = receiver->conn.run->waits;
        bool is_held_up = false;
        status = queue_arrival(receiver, error);
        if (status == RKV_OK)
            status = ask_for_values(receiver, error);
        if (status == RKV_OK)
            status = rkv_fetcher_advance(&receiver->fetcher, &is_held_up, error);
        if (status == RKV_OK)
            status = apply_batches(receiver, error);
        if (status == RKV_OK)
            status = ask_for_values(receiver, error); /* for which that has made room */
        if (status != RKV_OK)
            break;
        ask_for_batch(receiver);
        /* An append that had to wait may have taken the news of a reply, or of a write's end. */
        if (waits == receiver->conn.run->waits)
            status = rkv_primary_conn_wait(&receiver->conn, is_held_up ? 1 : UINT64_MAX, error);
    }
    return status;
}

enum rkv_status rkv_receiver_open(struct rkv_receiver *receiver, struct rkv_error *error)
{
    struct rkv_repl_run *run = receiver->conn.run;
    receiver->conn.next_ack = next_ack;
    receiver->fetcher.conn = &receiver->conn;
    enum rkv_status status =
        receiver->conn.transport ? RKV_OK : rkv_primary_conn_open(&receiver->conn, error);
    if (status != RKV_OK)
        return status;
    struct rkv_positions positions = rkv_disk_positions(disk_of(receiver));
    struct {
        struct rkv_follow follow;
        char address[RKV_SHARD_NAME_BYTES];
    } data = {.follow = run->job.follow};
    data.follow.version = attempt_of(receiver) ? 0 : positions.version;
    receiver->had_copy = data.follow.version;
    receiver->end = positions.appended;
    size_t bytes = sizeof data.follow +
                   rkv_format(data.address, sizeof data.address, "%s", run->options.address);
    struct rkv_frame request = {.header = {.type = RKV_FRAME_FOLLOW}, .data = {&data, bytes}};
    uint64_t asked_ms = rkv_server_ms();
    status = rkv_primary_conn_call(&receiver->conn, &request, &receiver->next, error);
    if (receiver->next.awaited)
        rkv_primary_conn_close(&receiver->conn);
    int64_t source_ms = receiver->next.header.number;
    free(receiver->next.memory.data);
    receiver->next = (struct rkv_primary_call){0};
    if (status != RKV_OK)
        return status;
    receiver->conn.adopts_clock = !attempt_of(receiver);
    if (receiver->conn.adopts_clock)
        rkv_disk_forbid_reaping(disk_of(receiver)); /* that was by another clock, perhaps */
    return rkv_primary_conn_compare_clocks(&receiver->conn, asked_ms, source_ms, error);
}

void rkv_receiver_close(struct rkv_receiver *receiver)
{
    rkv_primary_conn_close(&receiver->conn);
    rkv_fetcher_close(&receiver->fetcher);
    forget_changes(receiver);
    while (receiver->queued)
        drop_first_batch(receiver);
    free(receiver->next.memory.data);
    free(receiver->changes);
    *receiver = (struct rkv_receiver){.conn.run = receiver->conn.run};
}
