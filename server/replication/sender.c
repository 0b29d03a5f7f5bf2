/* A follower that the log cannot bring up to date gets pages of keys, with the log in between. A
 * page is never older than the log before it, and the log after it repeats whatever it missed or
 * ran ahead to. So once the log has passed the last page, the copy is exact. */
#include "server/replication/sender.h"

#include <stdlib.h>

#include "common/base/clock.h"
#include "common/base/text.h"
#include "common/format/namespace.h"
#include "server/runtime/report.h"
#include "server/storage/copies.h"
#include "server/storage/record.h"

#define PAGE_KEYS_MAX 65536
/* The log goes between pages, and cannot wait while the follower fetches very many long values. */
#define PAGE_LONG_BYTES (RKV_WINDOW_BYTES / 4)
#define PAGE_BYTES_MAX (sizeof(struct rkv_batch) + RKV_BATCH_BYTES + RKV_LOGGED_BYTES_MAX)

/* The log gets the larger share of a copy, since the backlog will not wait. */
#define INTERLEAVED_BYTES (4 * RKV_BATCH_BYTES)

enum sender_stage {
    SEEKING, /* the follower's version, in the log that is on disk */
    PAGING,
    CLOSING, /* the log has yet to reach `goal` */
    TAILING,
};

struct rkv_sender {
    struct rkv_follower follower;
    struct rkv_replica_progress *progress;
    struct rkv_disk *disk;
    struct rkv_fetch *fetch; /* the latest for a batch */
    char address[RKV_SHARD_NAME_BYTES];
    enum sender_stage stage;
    bool answered, sent_page_last, reads_page;
    uint64_t position, goal, follower_version;

    unsigned reads; /* of long values, from the disk */
    uint64_t read_bytes, allowed_bytes;

    /* The disk's while a page is being read. */
    uint64_t keys_done, page_keys, page_long_bytes;
    bool page_is_full;
    size_t cursor_bytes;
    uint8_t cursor[RKV_KEY_BYTES_MAX], start[RKV_KEY_BYTES_MAX];
};

static void wake(struct rkv_follower *follower)
{
    struct rkv_sender *sender = RKV_CONTAINER(follower, struct rkv_sender, follower);
    sender->fetch->notify(sender->fetch);
}

static void begin(struct rkv_sender *sender, enum sender_stage stage, const char *what)
{
    sender->stage = stage;
    sender->follower.cursor = sender->position;
    sender->follower.takes_snapshot = stage == PAGING;
    rkv_report(RKV_INFO, "sending %s %s", sender->address, what);
}

enum rkv_status rkv_sender_open(struct rkv_replica_progress *progress, struct rkv_disk *disk,
                                struct rkv_bytes request, struct rkv_sender **sender,
                                struct rkv_error *error)
{
    struct rkv_follow follow;
    char address[RKV_SHARD_NAME_BYTES] = "";
    if (request.size < sizeof follow || request.size - sizeof follow >= sizeof address)
        return rkv_fail(error, RKV_INVALID, "a request to follow has %zu bytes", request.size);
    memcpy(&follow, request.data, sizeof follow);
    memcpy(address, (const char *)request.data + sizeof follow, request.size - sizeof follow);

    struct rkv_sender *made = calloc(1, sizeof *made);
    if (!made)
        return rkv_fail(error, RKV_NO_RESOURCES, "the server is out of memory");
    made->follower.wake = wake;
    made->progress = progress;
    made->disk = disk;
    enum rkv_status status =
        rkv_progress_attach(progress, &follow, address, &made->follower, error);
    if (status != RKV_OK) {
        free(made);
        return status;
    }
    made->position = made->follower.start;
    made->follower_version = follow.version;
    memcpy(made->address, address, sizeof address);
    if (made->follower.needs_pages && !follow.attempt &&
        rkv_disk_may_have_archived(disk, follow.version))
        made->stage = SEEKING;
    else if (made->follower.needs_pages)
        begin(made, PAGING, follow.attempt ? "the slots that move to it" : "a snapshot");
    else
        begin(made, TAILING, "the log");
    *sender = made;
    return RKV_OK;
}

void rkv_sender_hear(struct rkv_sender *sender)
{
    sender->follower.heard_ns = rkv_now_ns();
}

void rkv_sender_hang_up(struct rkv_sender *sender)
{
    rkv_progress_detach(sender->progress, &sender->follower);
}

void rkv_sender_close(struct rkv_sender *sender)
{
    free(sender);
}

enum rkv_status rkv_sender_acknowledge(struct rkv_sender *sender, uint64_t position,
                                       struct rkv_error *error)
{
    if (position == RKV_ACK_STOPPING && !sender->follower.moving) {
        rkv_progress_note_stopping(sender->progress, &sender->follower);
        return RKV_OK;
    }
    if (sender->stage != TAILING || position > sender->position)
        return rkv_fail(error, RKV_PROTOCOL, "a follower acknowledged what it was not sent");
    rkv_progress_acknowledge(sender->progress, &sender->follower, position);
    return RKV_OK;
}

enum rkv_status rkv_sender_take_promise(struct rkv_sender *sender, uint64_t since_ns,
                                        struct rkv_error *error)
{
    if (since_ns > rkv_now_ns())
        return rkv_fail(error, RKV_PROTOCOL, "a follower's promise begins in the future");
    rkv_progress_note_promise(sender->progress, &sender->follower, since_ns);
    return RKV_OK;
}

static bool wants(const struct rkv_sender *sender, struct rkv_bytes key)
{
    return !sender->follower.moving || sender->follower.slots[rkv_slot_of(key)] ||
           rkv_is_catalog_key(key);
}

static void seal(struct rkv_sender *sender, struct rkv_batch batch)
{
    struct rkv_fetch *fetch = sender->fetch;
    batch.position = sender->position;
    if (sender->stage != TAILING || sender->follower.moving) {
        batch.flags |= RKV_BATCH_LOOSE;
        batch.done = sender->keys_done;
        batch.total =
            rkv_max(sender->stage == PAGING ? rkv_disk_keys(sender->disk) : 0, batch.done);
    }
    memcpy(fetch->memory, &batch, sizeof batch);
    batch.sum = rkv_sum_of_rest(fetch->memory, fetch->bytes, 0);
    memcpy(fetch->memory, &batch.sum, sizeof batch.sum);
    sender->answered = true;
}

/* ---- Pages and long values, which the disk's threads read */

static void end_job(struct rkv_disk_job *job, enum rkv_status status, const char *cause)
{
    struct rkv_fetch *fetch = RKV_CONTAINER(job, struct rkv_fetch, job);
    fetch->status = rkv_fail(&fetch->error, status, "%s", cause);
    if (status == RKV_OK && fetch->key.size)
        fetch->digest = rkv_value_digest(0, (struct rkv_bytes){fetch->memory, fetch->bytes}, 0);
    fetch->notify(fetch);
}

static bool visit(struct rkv_disk_job *job, const struct rkv_disk_item *item)
{
    struct rkv_sender *sender = RKV_CONTAINER(job, struct rkv_fetch, job)->sender;
    if (wants(sender, item->key)) {
        struct rkv_fetch *fetch = sender->fetch;
        fetch->bytes += rkv_logged_write_item(fetch->memory + fetch->bytes, item);
        if (item->damage)
            rkv_report(RKV_WARNING, "%s", item->damage);
        sender->page_long_bytes += item->reference.bytes;
    }
    sender->keys_done++;
    sender->page_is_full = sender->page_long_bytes >= PAGE_LONG_BYTES ||
                           ++sender->page_keys == PAGE_KEYS_MAX ||
                           sender->fetch->bytes >= RKV_BATCH_BYTES;
    if (sender->page_is_full) {
        rkv_copy(sender->cursor, item->key);
        sender->cursor_bytes = item->key.size;
    }
    return !sender->page_is_full;
}

/* Returns whether the fetch has ended. */
static bool start_job(struct rkv_fetch *fetch, size_t capacity, struct rkv_disk_job job)
{
    fetch->memory = malloc(capacity);
    if (!fetch->memory) {
        fetch->status = rkv_fail(&fetch->error, RKV_NO_RESOURCES, "the server is out of memory");
        return true;
    }
    fetch->piece = (struct iovec){fetch->memory, capacity};
    fetch->job = job;
    fetch->job.done = end_job;
    fetch->working = true;
    rkv_disk_start(fetch->sender->disk, &fetch->job);
    return false;
}

static bool start_page(struct rkv_sender *sender)
{
    sender->sent_page_last = sender->reads_page = true;
    sender->page_is_full = false;
    sender->page_keys = sender->page_long_bytes = 0;
    sender->fetch->bytes = sizeof(struct rkv_batch);
    memcpy(sender->start, sender->cursor, sender->cursor_bytes);
    /* Expired keys too, since a change of TTL that came in time may follow in the log. */
    return start_job(sender->fetch, PAGE_BYTES_MAX,
                     (struct rkv_disk_job){.kind = RKV_JOB_SCAN,
                                           .key = {sender->start, sender->cursor_bytes},
                                           .after_key = true,
                                           .with_values = true,
                                           .with_expired = true,
                                           .visit = visit});
}

static void end_page(struct rkv_sender *sender)
{
    if (!sender->page_is_full) {
        sender->stage = CLOSING;
        sender->goal = rkv_disk_positions(sender->disk).committed;
    }
    seal(sender, (struct rkv_batch){.flags = RKV_BATCH_PAGE |
                                             (sender->page_is_full ? 0U : RKV_BATCH_LAST_PAGE)});
}

enum rkv_status rkv_sender_admit_value(struct rkv_sender *sender, const struct rkv_fetch *fetch,
                                       unsigned count, uint64_t bytes, struct rkv_error *error)
{
    const struct rkv_reference *reference = &fetch->reference;
    if (reference->extent.bytes <= RKV_INLINE_BYTES_MAX ||
        reference->extent.bytes > reference->bytes || reference->bytes > RKV_VALUE_BYTES_MAX)
        return rkv_fail(error, RKV_INVALID, "no long value has that length");
    if (!rkv_window_admits(sender->reads + count, sender->read_bytes + bytes, reference->bytes))
        return rkv_fail(error, RKV_PROTOCOL, "a follower asked for too many long values at once");
    return sender->follower.dismissed ? rkv_fail(error, RKV_BUSY, "the shard has changed") : RKV_OK;
}

void rkv_sender_allow_for(struct rkv_sender *sender, uint64_t bytes)
{
    if (bytes || sender->allowed_bytes)
        rkv_progress_allow_for(sender->progress, &sender->follower,
                               rkv_min(bytes, RKV_VALUE_BYTES_MAX));
    sender->allowed_bytes = bytes;
}

static bool start_value(struct rkv_sender *sender, struct rkv_fetch *fetch)
{
    fetch->bytes = fetch->reference.bytes;
    if (start_job(fetch, fetch->bytes,
                  (struct rkv_disk_job){.kind = RKV_JOB_READ_BLOB,
                                        .impatient = true,
                                        .key = fetch->key,
                                        .reference = fetch->reference,
                                        .pieces = &fetch->piece,
                                        .piece_count = 1}))
        return true;
    sender->reads++;
    sender->read_bytes += fetch->bytes;
    return false;
}

static void end_value(struct rkv_sender *sender, const struct rkv_fetch *fetch)
{
    sender->reads--;
    sender->read_bytes -= fetch->bytes;
    /* It would store a gap in the key's history, which a promotion must never expose. This happens
     * only to one that lacks part of what a new primary inherited, or after damage. */
    if ((fetch->status == RKV_NOT_FOUND || fetch->status == RKV_CORRUPT) &&
        rkv_progress_is_in_sync(sender->progress, &sender->follower))
        rkv_sender_hang_up(sender);
}

/* ---- The log */

static enum rkv_status keep_moving_slots(struct rkv_sender *sender)
{
    struct rkv_fetch *fetch = sender->fetch;
    size_t kept = sizeof(struct rkv_batch);
    for (size_t at = kept, bytes; at < fetch->bytes; at += bytes) {
        const struct rkv_logged *record = (const struct rkv_logged *)(void *)(fetch->memory + at);
        bytes = rkv_logged_bytes(record);
        if (record->kind == RKV_CHANGE_FLUSH)
            return rkv_fail(&fetch->error, RKV_BUSY, "a flush has interrupted the move");
        if (record->kind == RKV_CHANGE_MARK || !wants(sender, rkv_logged_key(record)))
            continue;
        memmove(fetch->memory + kept, record, bytes);
        kept += bytes;
    }
    fetch->bytes = kept;
    return RKV_OK;
}

static enum rkv_status send_cut(struct rkv_sender *sender, const struct rkv_cut *cut)
{
    struct rkv_fetch *fetch = sender->fetch;
    fetch->memory = cut->memory;
    fetch->bytes = cut->room_before + (cut->end - cut->from);
    sender->position = cut->end;
    atomic_store_explicit(&sender->follower.cursor, cut->from, memory_order_relaxed);
    sender->sent_page_last = false;
    enum rkv_status status = sender->follower.moving ? keep_moving_slots(sender) : RKV_OK;
    if (status != RKV_OK)
        return status;

    bool completes = sender->stage == CLOSING && cut->end >= sender->goal &&
                     (cut->version || sender->follower.moving);
    seal(sender, (struct rkv_batch){.version = cut->version,
                                    .reap_until_ms = cut->reap_until_ms,
                                    .flags = completes ? RKV_BATCH_COMPLETE : 0});
    if (completes)
        sender->stage = TAILING;
    return RKV_OK;
}

static struct rkv_cut cut_until(const struct rkv_sender *sender, uint64_t until)
{
    return (struct rkv_cut){
        .from = sender->position,
        .until = until,
        .bytes_wanted = sender->stage == PAGING ? INTERLEAVED_BYTES : RKV_BATCH_BYTES,
        .room_before = sizeof(struct rkv_batch),
    };
}

static void note_log_read(struct rkv_disk_job *job, enum rkv_status status, const char *cause)
{
    struct rkv_fetch *fetch = RKV_CONTAINER(job, struct rkv_fetch, log_read.job);
    fetch->status = rkv_fail(&fetch->error, status, "%s", cause);
    fetch->notify(fetch);
}

/* These three return whether the fetch has ended. */
static bool start_log_read(struct rkv_sender *sender, struct rkv_cut cut)
{
    struct rkv_fetch *fetch = sender->fetch;
    fetch->log_read = (struct rkv_log_read){
        .job = {.kind = RKV_JOB_READ_LOG, .done = note_log_read},
        .after_version = sender->stage == SEEKING ? sender->follower_version : 0,
        .cut = cut};
    fetch->working = true;
    sender->reads_page = false;
    rkv_disk_start(sender->disk, &fetch->log_read.job);
    return false;
}

static bool cut_log(struct rkv_sender *sender, uint64_t until)
{
    struct rkv_fetch *fetch = sender->fetch;
    struct rkv_cut cut = cut_until(sender, until);
    enum rkv_status status = rkv_disk_cut(sender->disk, &cut, &fetch->error);
    if (status == RKV_NOT_FOUND)
        return start_log_read(sender, cut);
    fetch->status = status == RKV_OK ? send_cut(sender, &cut) : status;
    return true;
}

static bool start_batch(struct rkv_sender *sender)
{
    struct rkv_follower *follower = &sender->follower;
    if (sender->stage == SEEKING)
        return start_log_read(sender, cut_until(sender, UINT64_MAX));
    /* The first batch goes at once even if it is empty, so that the follower can acknowledge it. */
    if (sender->stage == TAILING && sender->answered &&
        rkv_progress_park(sender->progress, follower, sender->position))
        return false;
    uint64_t until = UINT64_MAX;
    if (sender->stage == PAGING || follower->moving)
        until = rkv_disk_positions(sender->disk).committed;
    if (sender->stage == PAGING) {
        /* A page must have all that comes before the log's first record. */
        if (until < sender->position)
            return rkv_progress_park(sender->progress, follower, sender->position - 1)
                       ? false
                       : start_page(sender);
        if (until == sender->position || !sender->sent_page_last)
            return start_page(sender);
    }
    return cut_log(sender, until);
}

/* Returns whether the fetch has ended. */
static bool end_batch_job(struct rkv_sender *sender)
{
    struct rkv_fetch *fetch = sender->fetch;
    const struct rkv_cut *cut = &fetch->log_read.cut;
    if (sender->reads_page) {
        if (fetch->status == RKV_OK)
            end_page(sender);
    } else if (fetch->status == RKV_OK) {
        sender->position = cut->from;
        if (sender->stage == SEEKING)
            begin(sender, TAILING, "the log, from the disk");
        fetch->status = send_cut(sender, cut);
    } else if (sender->stage == SEEKING &&
               (fetch->status == RKV_NOT_FOUND || fetch->status == RKV_CORRUPT)) {
        begin(sender, PAGING, "a snapshot");
        fetch->status = RKV_OK;
        return start_batch(sender);
    } else if (fetch->status == RKV_NOT_FOUND) {
        fetch->status = rkv_fail(&fetch->error, RKV_BUSY,
                                 "writes have outrun the copy; a larger --backlog-disk-size or "
                                 "--backlog-size would help");
    }
    return true;
}

bool rkv_sender_step(struct rkv_sender *sender, struct rkv_fetch *fetch)
{
    fetch->sender = sender;
    if (!fetch->key.size)
        sender->fetch = fetch;
    if (fetch->working) {
        fetch->working = false;
        if (fetch->key.size)
            end_value(sender, fetch);
        else if (!end_batch_job(sender))
            return false;
    } else if (!sender->follower.dismissed &&
               !(fetch->key.size ? start_value(sender, fetch) : start_batch(sender))) {
        return false;
    }
    /* Last, so that nothing goes out that was logged after the dismissal. */
    if (sender->follower.dismissed)
        fetch->status = rkv_fail(&fetch->error, RKV_BUSY, "the shard has changed");
    if (fetch->status != RKV_OK) {
        free(fetch->memory);
        fetch->memory = NULL;
    }
    /* A batch may be lost with it, so there must be no next one. */
    if (fetch->status != RKV_OK && !fetch->key.size)
        rkv_sender_hang_up(sender);
    return true;
}
