#include "server/replication/receiver.h"

#include <stdlib.h>

#include "common/base/text.h"
#include "server/engine/namespaces.h"
#include "server/storage/copies.h"
#include "server/storage/record.h"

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

static enum rkv_status fetch_value(struct rkv_receiver *receiver, struct rkv_change *change,
                                   struct rkv_error *error)
{
    struct rkv_reference reference = rkv_reference_in(change->value);
    if (reference.bytes <= RKV_INLINE_BYTES_MAX || reference.bytes > RKV_VALUE_BYTES_MAX)
        return rkv_fail(error, RKV_PROTOCOL, "a long value has an impossible length");
    struct rkv_frame request = {
        .header.type = RKV_FRAME_FETCH, .key = change->key, .data = change->value};
    struct rkv_primary_reply reply;
    change->value = (struct rkv_bytes){0};
    enum rkv_status status =
        rkv_primary_conn_call(&receiver->conn, &request, reference.bytes, &reply, error);
    if (status == RKV_NOT_FOUND) {
        /* This copy is not in sync, and will not be until it has what replaced the value. */
        change->kind = RKV_CHANGE_DELETE;
        return RKV_OK;
    }
    /* One value that the source has lost must not keep this copy from all the others. */
    change->damaged = status == RKV_CORRUPT;
    if (status != RKV_OK)
        return change->damaged ? RKV_OK : status;
    struct iovec piece = {reply.data, reply.bytes};
    struct rkv_repl_disk_job write = {
        .job = {
            .kind = RKV_JOB_WRITE_BLOB, .key = change->key, .pieces = &piece, .piece_count = 1}};
    if (reply.bytes != reference.bytes ||
        reply.header.version != rkv_checksum(reply.data, reply.bytes, 0))
        status = rkv_fail(error, RKV_PROTOCOL, "a long value was damaged on its way");
    while (status == RKV_OK && !write.job.blob &&
           (status = rkv_repl_run_disk_job(receiver->conn.run, &write, error)) == RKV_BUSY)
        status = rkv_repl_pause(receiver->conn.run, 1, error);
    free(reply.data);
    if (status == RKV_OK)
        change->blob = write.job.blob;
    else
        rkv_blob_release(write.job.blob);
    return status;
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

static enum rkv_status take_record(struct rkv_receiver *receiver, const struct rkv_logged *record,
                                   bool loose, struct rkv_error *error)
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
    if (status == RKV_OK && record->flags & RKV_LOGGED_ELSEWHERE)
        status = fetch_value(receiver, &change, error);
    if (status == RKV_OK)
        status = add_change(receiver, change, error);
    receiver->bytes += bytes;
    if (status != RKV_OK || (!loose && record->flags & RKV_LOGGED_CONTINUED))
        return status;
    /* A long value's segment cannot be collected until its put is appended. */
    return !loose ? append(receiver, error) : change.blob ? append_loose(receiver, error) : RKV_OK;
}

static enum rkv_status take_records(struct rkv_receiver *receiver,
                                    const struct rkv_primary_reply *reply, bool loose,
                                    struct rkv_error *error)
{
    enum rkv_status status = RKV_OK;
    for (size_t at = sizeof(struct rkv_batch); status == RKV_OK && at < reply->bytes;) {
        const struct rkv_logged *record = (const struct rkv_logged *)(void *)(reply->data + at);
        if (!rkv_logged_is_whole(record, reply->bytes - at) || record->version > INT64_MAX)
            return rkv_fail(error, RKV_PROTOCOL, "a batch has a malformed record");
        at += rkv_logged_bytes(record);
        status = take_record(receiver, record, loose, error);
    }
    if (status != RKV_OK || !receiver->count)
        return status;
    return loose ? append_loose(receiver, error)
                 : rkv_fail(error, RKV_PROTOCOL, "a batch ends within a transaction");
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
    struct rkv_change flush = {.kind = RKV_CHANGE_FLUSH, .keeps_version = true};
    enum rkv_status status = add_change(receiver, flush, error);
    return status == RKV_OK ? append_loose(receiver, error) : status;
}

static enum rkv_status complete(struct rkv_receiver *receiver, const struct rkv_batch *batch,
                                struct rkv_error *error)
{
    receiver->whole = true;
    if (attempt_of(receiver)) {
        /* The slots may be this shard's from the first acknowledgement on. */
        rkv_engine_cool(receiver->conn.run->options.engine);
        return RKV_OK;
    }
    struct rkv_change mark = unfinished;
    mark.version = batch->version;
    return append_with(receiver, mark, error);
}

static enum rkv_status take_batch(struct rkv_receiver *receiver,
                                  const struct rkv_primary_reply *reply, struct rkv_error *error)
{
    struct rkv_repl_run *run = receiver->conn.run;
    struct rkv_batch batch = {0};
    memcpy(&batch, reply->data, rkv_min(reply->bytes, sizeof batch));
    if (reply->bytes < sizeof batch || batch.sum != rkv_sum_of_rest(reply->data, reply->bytes, 0))
        return rkv_fail(error, RKV_PROTOCOL, "a batch was damaged on its way");
    bool loose = batch.flags & RKV_BATCH_LOOSE, was_whole = receiver->whole;
    if (batch.flags > (RKV_BATCH_LOOSE | RKV_BATCH_COMPLETE) || batch.version > INT64_MAX ||
        (attempt_of(receiver) ? !loose : receiver->started && loose == receiver->whole))
        return rkv_fail(error, RKV_PROTOCOL, "a batch does not follow from the last");

    enum rkv_status status = receiver->started ? RKV_OK : start(receiver, loose, error);
    if (status == RKV_OK)
        status = take_records(receiver, reply, loose, error);
    if (status == RKV_OK && batch.flags & RKV_BATCH_COMPLETE)
        status = complete(receiver, &batch, error);
    if (status != RKV_OK)
        return status;
    if (receiver->whole)
        owe_ack(receiver, batch.position);
    if (!loose && batch.reap_until_ms)
        rkv_disk_allow_reaping(disk_of(receiver), batch.reap_until_ms);
    if (!was_whole) {
        run->report.connected = true;
        run->report.copying = !receiver->whole;
        run->report.done = batch.done;
        run->report.total = batch.total;
        run->report.fault.text[0] = '\0';
        run->publish(run);
    }
    return RKV_OK;
}

enum rkv_status rkv_receiver_run(struct rkv_receiver *receiver, struct rkv_error *error)
{
    const struct rkv_frame request = {.header = {.type = RKV_FRAME_FETCH}};
    for (;;) {
        struct rkv_primary_reply reply;
        enum rkv_status status =
            rkv_primary_conn_call(&receiver->conn, &request, RKV_BATCH_BYTES_MAX, &reply, error);
        if (status == RKV_OK)
            status = take_batch(receiver, &reply, error);
        forget_changes(receiver);
        free(reply.data);
        if (status != RKV_OK)
            return status;
    }
}

enum rkv_status rkv_receiver_open(struct rkv_receiver *receiver, struct rkv_error *error)
{
    struct rkv_repl_run *run = receiver->conn.run;
    receiver->conn.next_ack = next_ack;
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
    receiver->end = positions.appended;
    size_t bytes = sizeof data.follow +
                   rkv_format(data.address, sizeof data.address, "%s", run->options.address);
    struct rkv_frame request = {.header = {.type = RKV_FRAME_FOLLOW}, .data = {&data, bytes}};
    struct rkv_primary_reply reply;
    uint64_t asked_ms = rkv_server_ms();
    status = rkv_primary_conn_call(&receiver->conn, &request, 0, &reply, error);
    free(reply.data);
    if (status != RKV_OK)
        return status;
    receiver->conn.adopts_clock = !attempt_of(receiver);
    if (receiver->conn.adopts_clock)
        rkv_disk_forbid_reaping(disk_of(receiver)); /* that was by another clock, perhaps */
    return rkv_primary_conn_compare_clocks(&receiver->conn, asked_ms, reply.header.number, error);
}

void rkv_receiver_close(struct rkv_receiver *receiver)
{
    rkv_primary_conn_close(&receiver->conn);
    free(receiver->changes);
    *receiver = (struct rkv_receiver){.conn.run = receiver->conn.run};
}
