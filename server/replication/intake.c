#include "server/replication/intake.h"

#include <stdlib.h>

#include "common/base/text.h"
#include "server/storage/copies.h"

/* Until its last batch, a replica's copy claims no place in any history. */
static const struct rkv_change unfinished = {.kind = RKV_CHANGE_MARK, .keeps_version = true};

static struct rkv_disk *disk_of(const struct rkv_intake *intake)
{
    return intake->uplink.labour->options->disk;
}

/* 0 for a replica. */
static uint64_t attempt_of(const struct rkv_intake *intake)
{
    return intake->uplink.labour->chore.follow.attempt;
}

/* ---- Acknowledging */

static bool next_ack(struct rkv_uplink *uplink, uint64_t *position)
{
    struct rkv_intake *intake = RKV_CONTAINER(uplink, struct rkv_intake, uplink);
    uint64_t committed = intake->unacked_count ? rkv_disk_positions(disk_of(intake)).committed : 0;
    unsigned done = 0;
    while (done < intake->unacked_count && intake->unacked[done].end <= committed)
        *position = intake->unacked[done++].position;
    intake->unacked_count -= done;
    memmove(intake->unacked, intake->unacked + done,
            intake->unacked_count * sizeof *intake->unacked);
    return done;
}

static void owe_ack(struct rkv_intake *intake, uint64_t position)
{
    intake->unacked_count += intake->unacked_count < RKV_UNACKED_MAX;
    intake->unacked[intake->unacked_count - 1].end = intake->end;
    intake->unacked[intake->unacked_count - 1].position = position;
}

/* ---- Transactions */

static void forget_changes(struct rkv_intake *intake)
{
    for (size_t i = 0; i < intake->count; i++)
        rkv_blob_release(disk_of(intake), intake->changes[i].blob);
    intake->count = intake->bytes = 0;
}

static enum rkv_status add_change(struct rkv_intake *intake, struct rkv_change change,
                                  struct rkv_error *error)
{
    if (intake->count == intake->capacity) {
        size_t capacity = 2 * intake->capacity + 64;
        struct rkv_change *larger = realloc(intake->changes, capacity * sizeof *larger);
        if (!larger) {
            rkv_blob_release(disk_of(intake), change.blob);
            return rkv_fail(error, RKV_NO_RESOURCES, "no memory for a transaction");
        }
        intake->changes = larger;
        intake->capacity = capacity;
    }
    intake->changes[intake->count++] = change;
    return RKV_OK;
}

static enum rkv_status append(struct rkv_intake *intake, struct rkv_error *error)
{
    enum rkv_status status = rkv_labour_append(intake->uplink.labour, intake->changes,
                                               intake->count, &intake->end, error);
    forget_changes(intake);
    if (status == RKV_TOO_LARGE)
        return rkv_fail(error, status,
                        "a transaction is too large here; give this server the "
                        "same --log-size as its primary");
    return status;
}

static enum rkv_status append_with(struct rkv_intake *intake, struct rkv_change last,
                                   struct rkv_error *error)
{
    enum rkv_status status = add_change(intake, last, error);
    return status == RKV_OK ? append(intake, error) : status;
}

/* A move's keys are part of this shard's own history, so they end with a version of its own. */
static enum rkv_status append_loose(struct rkv_intake *intake, struct rkv_error *error)
{
    if (!intake->count)
        return RKV_OK;
    struct rkv_change mark =
        attempt_of(intake) ? (struct rkv_change){.kind = RKV_CHANGE_MARK} : unfinished;
    return append_with(intake, mark, error);
}

/* ---- Records */

static enum rkv_status fetch_value(struct rkv_intake *intake, struct rkv_change *change,
                                   struct rkv_error *error)
{
    struct rkv_reference reference = rkv_reference_in(change->value);
    if (reference.bytes <= RKV_INLINE_BYTES_MAX || reference.bytes > RKV_VALUE_BYTES_MAX)
        return rkv_fail(error, RKV_PROTOCOL, "a long value has an impossible length");
    struct rkv_frame request = {
        .header = {.type = RKV_FRAME_FETCH, .version = reference.id, .size = reference.bytes},
        .key = change->key};
    struct rkv_reply reply;
    change->value = (struct rkv_bytes){0};
    enum rkv_status status =
        rkv_uplink_call(&intake->uplink, &request, reference.bytes, &reply, error);
    if (status == RKV_NOT_FOUND) {
        /* This copy is not in sync, and will not be until it has what replaced the value. */
        change->kind = RKV_CHANGE_DELETE;
        return RKV_OK;
    }
    if (status != RKV_OK)
        return status;
    struct iovec piece = {reply.data, reply.bytes};
    struct rkv_labour_job write = {
        .job = {.kind = RKV_JOB_WRITE_BLOB, .pieces = &piece, .piece_count = 1}};
    if (reply.bytes != reference.bytes ||
        reply.header.version != rkv_checksum(reply.data, reply.bytes, 0))
        status = rkv_fail(error, RKV_PROTOCOL, "a long value was damaged on its way");
    else
        status = rkv_labour_run(intake->uplink.labour, &write, error);
    free(reply.data);
    if (status == RKV_OK)
        change->blob = write.job.blob;
    else
        rkv_blob_release(disk_of(intake), write.job.blob);
    return status;
}

static enum rkv_status adapt_to_move(const struct rkv_intake *intake, struct rkv_change *change,
                                     struct rkv_error *error)
{
    if (!change->key.size || !intake->uplink.labour->chore.slots[rkv_slot_of(change->key)])
        return rkv_fail(error, RKV_PROTOCOL, "it sent a change that is no part of the move");
    /* The key's next version, here, must be higher. */
    if (change->version >> RKV_ERA_SHIFT >= attempt_of(intake))
        return rkv_fail(error, RKV_BUSY, "it has begun a later era than this try's");
    if (change->expiry_ms) {
        int64_t expiry_ms = (int64_t)rkv_min(change->expiry_ms, INT64_MAX / 2);
        expiry_ms += intake->uplink.clock_lead_ms;
        change->expiry_ms = expiry_ms > 0 ? (uint64_t)expiry_ms : 1;
    }
    return RKV_OK;
}

static enum rkv_status take_record(struct rkv_intake *intake, const struct rkv_logged *record,
                                   bool loose, struct rkv_error *error)
{
    struct rkv_change change = {.kind = record->kind,
                                .key = rkv_logged_key(record),
                                .value = rkv_logged_value(record),
                                .expiry_ms = record->expiry_ms,
                                .keeps_version = true,
                                .version = record->version};
    uint64_t bytes = rkv_logged_bytes(record);
    uint64_t room = rkv_min(rkv_disk_transaction_bytes_max(disk_of(intake)), RKV_BATCH_BYTES);
    enum rkv_status status = attempt_of(intake) ? adapt_to_move(intake, &change, error) : RKV_OK;
    if (status == RKV_OK && loose && intake->bytes + bytes + sizeof *record > room)
        status = append_loose(intake, error);
    if (status == RKV_OK && record->flags & RKV_LOGGED_LONG)
        status = fetch_value(intake, &change, error);
    if (status == RKV_OK)
        status = add_change(intake, change, error);
    intake->bytes += bytes;
    if (status != RKV_OK || (!loose && record->flags & RKV_LOGGED_CONTINUED))
        return status;
    /* Each long value holds a file open until it is appended. */
    return !loose ? append(intake, error) : change.blob ? append_loose(intake, error) : RKV_OK;
}

static enum rkv_status take_records(struct rkv_intake *intake, const struct rkv_reply *reply,
                                    bool loose, struct rkv_error *error)
{
    enum rkv_status status = RKV_OK;
    for (size_t at = sizeof(struct rkv_batch); status == RKV_OK && at < reply->bytes;) {
        const struct rkv_logged *record = (const struct rkv_logged *)(void *)(reply->data + at);
        if (reply->bytes - at < sizeof *record || !rkv_logged_is_well_formed(record) ||
            reply->bytes - at < rkv_logged_bytes(record) || record->version > INT64_MAX)
            return rkv_fail(error, RKV_PROTOCOL, "a batch has a malformed record");
        at += rkv_logged_bytes(record);
        status = take_record(intake, record, loose, error);
    }
    if (status != RKV_OK || !intake->count)
        return status;
    return loose ? append_loose(intake, error)
                 : rkv_fail(error, RKV_PROTOCOL, "a batch ends within a transaction");
}

/* ---- Batches */

static enum rkv_status start(struct rkv_intake *intake, bool loose, struct rkv_error *error)
{
    struct rkv_progress *progress = &intake->uplink.labour->progress;
    intake->started = true;
    intake->whole = !loose;
    if (attempt_of(intake))
        return RKV_OK;
    progress->log_catchups += !loose;
    progress->snapshots += loose;
    if (!loose)
        return RKV_OK;
    struct rkv_change flush = {.kind = RKV_CHANGE_FLUSH, .keeps_version = true};
    enum rkv_status status = add_change(intake, flush, error);
    return status == RKV_OK ? append_loose(intake, error) : status;
}

static enum rkv_status complete(struct rkv_intake *intake, const struct rkv_batch *batch,
                                struct rkv_error *error)
{
    intake->whole = true;
    if (attempt_of(intake)) {
        /* The slots may be this shard's from the first acknowledgement on. */
        rkv_engine_cool(intake->uplink.labour->options->engine);
        return RKV_OK;
    }
    struct rkv_change mark = unfinished;
    mark.version = batch->version;
    return append_with(intake, mark, error);
}

static enum rkv_status take_batch(struct rkv_intake *intake, const struct rkv_reply *reply,
                                  struct rkv_error *error)
{
    struct rkv_labour *labour = intake->uplink.labour;
    struct rkv_batch batch = {0};
    memcpy(&batch, reply->data, rkv_min(reply->bytes, sizeof batch));
    if (reply->bytes < sizeof batch || batch.sum != rkv_sum_of_rest(reply->data, reply->bytes, 0))
        return rkv_fail(error, RKV_PROTOCOL, "a batch was damaged on its way");
    bool loose = batch.flags & RKV_BATCH_LOOSE, was_whole = intake->whole;
    if (batch.flags > (RKV_BATCH_LOOSE | RKV_BATCH_COMPLETE) || batch.version > INT64_MAX ||
        (attempt_of(intake) ? !loose : intake->started && loose == intake->whole))
        return rkv_fail(error, RKV_PROTOCOL, "a batch does not follow from the last");

    enum rkv_status status = intake->started ? RKV_OK : start(intake, loose, error);
    if (status == RKV_OK)
        status = take_records(intake, reply, loose, error);
    if (status == RKV_OK && batch.flags & RKV_BATCH_COMPLETE)
        status = complete(intake, &batch, error);
    if (status != RKV_OK)
        return status;
    if (intake->whole)
        owe_ack(intake, batch.position);
    if (!loose && batch.reap_until_ms)
        rkv_disk_allow_reaping(disk_of(intake), batch.reap_until_ms);
    if (!was_whole) {
        labour->progress.connected = true;
        labour->progress.copying = !intake->whole;
        labour->progress.done = batch.done;
        labour->progress.total = batch.total;
        labour->progress.fault.text[0] = '\0';
        rkv_labour_report(labour);
    }
    return RKV_OK;
}

enum rkv_status rkv_intake_run(struct rkv_intake *intake, struct rkv_error *error)
{
    const struct rkv_frame request = {.header = {.type = RKV_FRAME_FETCH}};
    for (;;) {
        struct rkv_reply reply;
        enum rkv_status status =
            rkv_uplink_call(&intake->uplink, &request, RKV_BATCH_BYTES_MAX, &reply, error);
        if (status == RKV_OK)
            status = take_batch(intake, &reply, error);
        forget_changes(intake);
        free(reply.data);
        if (status != RKV_OK)
            return status;
    }
}

enum rkv_status rkv_intake_open(struct rkv_intake *intake, struct rkv_error *error)
{
    struct rkv_labour *labour = intake->uplink.labour;
    intake->uplink.next_ack = next_ack;
    enum rkv_status status =
        intake->uplink.transport ? RKV_OK : rkv_uplink_open(&intake->uplink, error);
    if (status != RKV_OK)
        return status;
    struct rkv_positions positions = rkv_disk_positions(disk_of(intake));
    struct {
        struct rkv_follow follow;
        char address[RKV_SHARD_NAME_BYTES];
    } data = {.follow = labour->chore.follow};
    data.follow.version = attempt_of(intake) ? 0 : positions.version;
    intake->end = positions.appended;
    size_t bytes = sizeof data.follow +
                   rkv_format(data.address, sizeof data.address, "%s", labour->options->address);
    struct rkv_frame request = {.header = {.type = RKV_FRAME_FOLLOW}, .data = {&data, bytes}};
    struct rkv_reply reply;
    uint64_t asked_ms = rkv_server_ms();
    status = rkv_uplink_call(&intake->uplink, &request, 0, &reply, error);
    free(reply.data);
    if (status != RKV_OK)
        return status;
    intake->uplink.adopts_clock = !attempt_of(intake);
    if (intake->uplink.adopts_clock)
        rkv_disk_forbid_reaping(disk_of(intake)); /* that was by another clock, perhaps */
    return rkv_uplink_compare_clocks(&intake->uplink, asked_ms, reply.header.number, error);
}

void rkv_intake_close(struct rkv_intake *intake)
{
    rkv_uplink_close(&intake->uplink);
    free(intake->changes);
    *intake = (struct rkv_intake){.uplink.labour = intake->uplink.labour};
}
