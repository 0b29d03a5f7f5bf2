/* A follower that the log cannot bring up to date gets pages of keys, with the log in between. A
 * page is never older than the log before it, and the log after it repeats whatever it missed or
 * ran ahead to. So once the log has passed the last page, the copy is exact. */
#include "server/replication/feed.h"

#include <stdlib.h>

#include "common/base/clock.h"
#include "common/base/text.h"
#include "server/runtime/report.h"
#include "server/storage/copies.h"

#define PAGE_KEYS_MAX 65536
#define PAGE_BYTES_MAX (sizeof(struct rkv_batch) + RKV_BATCH_BYTES + RKV_LOGGED_BYTES_MAX)

/* The log gets the larger share of a copy, since the backlog will not wait. */
#define INTERLEAVED_BYTES (4 * RKV_BATCH_BYTES)

struct rkv_feed {
    struct rkv_follower follower;
    struct rkv_roster *roster;
    struct rkv_disk *disk;
    struct rkv_fetch *fetch;
    enum {
        PAGING,
        CLOSING, /* the log has yet to reach `goal` */
        TAILING,
    } stage;
    bool answered, sent_page_last, sent_value;
    uint64_t position, goal;

    /* The disk's while the job runs. */
    bool working;
    struct rkv_disk_job job;
    struct iovec piece;
    uint64_t keys_done, page_keys;
    bool page_is_full;
    size_t cursor_bytes;
    uint8_t cursor[RKV_KEY_BYTES_MAX], start[RKV_KEY_BYTES_MAX];
};

static void wake(struct rkv_follower *follower)
{
    struct rkv_feed *feed = RKV_CONTAINER(follower, struct rkv_feed, follower);
    feed->fetch->notify(feed->fetch);
}

enum rkv_status rkv_feed_open(struct rkv_roster *roster, struct rkv_disk *disk,
                              struct rkv_bytes request, struct rkv_feed **feed,
                              struct rkv_error *error)
{
    struct rkv_follow follow;
    char address[RKV_SHARD_NAME_BYTES] = "";
    if (request.size < sizeof follow || request.size - sizeof follow >= sizeof address)
        return rkv_fail(error, RKV_INVALID, "a request to follow has %zu bytes", request.size);
    memcpy(&follow, request.data, sizeof follow);
    memcpy(address, (const char *)request.data + sizeof follow, request.size - sizeof follow);

    struct rkv_feed *made = calloc(1, sizeof *made);
    if (!made)
        return rkv_fail(error, RKV_NO_RESOURCES, "the server is out of memory");
    made->follower.wake = wake;
    made->roster = roster;
    made->disk = disk;
    enum rkv_status status = rkv_roster_enrol(roster, &follow, address, &made->follower, error);
    if (status != RKV_OK) {
        free(made);
        return status;
    }
    made->position = made->follower.start;
    made->stage = made->follower.needs_pages ? PAGING : TAILING;
    rkv_report(RKV_INFO, "sending %s %s", address,
               follow.attempt          ? "the slots that move to it"
               : made->stage == PAGING ? "a snapshot"
                                       : "the log");
    *feed = made;
    return RKV_OK;
}

void rkv_feed_hear(struct rkv_feed *feed)
{
    feed->follower.heard_ns = rkv_now_ns();
}

void rkv_feed_hang_up(struct rkv_feed *feed)
{
    rkv_roster_drop(feed->roster, &feed->follower);
}

void rkv_feed_close(struct rkv_feed *feed)
{
    free(feed);
}

enum rkv_status rkv_feed_acknowledge(struct rkv_feed *feed, uint64_t position,
                                     struct rkv_error *error)
{
    if (feed->stage != TAILING || position > feed->position)
        return rkv_fail(error, RKV_PROTOCOL, "a follower acknowledged what it was not sent");
    rkv_roster_acknowledge(feed->roster, &feed->follower, position);
    return RKV_OK;
}

static bool wants(const struct rkv_feed *feed, struct rkv_bytes key)
{
    return !feed->follower.moving || feed->follower.slots[rkv_slot_of(key)];
}

static void seal(struct rkv_feed *feed, struct rkv_batch batch)
{
    struct rkv_fetch *fetch = feed->fetch;
    batch.position = feed->position;
    if (feed->stage != TAILING || feed->follower.moving) {
        batch.flags |= RKV_BATCH_LOOSE;
        batch.done = feed->keys_done;
        batch.total = rkv_max(feed->stage == PAGING ? rkv_disk_keys(feed->disk) : 0, batch.done);
    }
    memcpy(fetch->memory, &batch, sizeof batch);
    batch.sum = rkv_sum_of_rest(fetch->memory, fetch->bytes, 0);
    memcpy(fetch->memory, &batch.sum, sizeof batch.sum);
    feed->answered = true;
}

/* ---- Pages and long values, which the disk's threads read */

static void end_job(struct rkv_disk_job *job, enum rkv_status status, const char *cause)
{
    struct rkv_fetch *fetch = RKV_CONTAINER(job, struct rkv_feed, job)->fetch;
    fetch->status = rkv_fail(&fetch->error, status, "%s", cause);
    if (status == RKV_OK && fetch->key.size)
        fetch->sum = rkv_checksum(fetch->memory, fetch->bytes, 0);
    fetch->notify(fetch);
}

static void add_to_page(struct rkv_fetch *fetch, const struct rkv_disk_item *item)
{
    struct rkv_reference reference = {item->blob_id, item->value_bytes};
    bool is_long = item->value_bytes > RKV_INLINE_BYTES_MAX;
    struct rkv_bytes value =
        is_long ? (struct rkv_bytes){&reference, sizeof reference} : item->value;
    struct rkv_logged record = {.version = item->version,
                                .expiry_ms = item->expiry_ms,
                                .value_bytes = (uint32_t)value.size,
                                .key_bytes = (uint16_t)item->key.size,
                                .kind = RKV_CHANGE_PUT,
                                .flags = is_long ? RKV_LOGGED_LONG : 0};
    char *out = fetch->memory + fetch->bytes;
    size_t bytes = rkv_logged_bytes(&record);
    memset(out + bytes - 8, 0, 8);
    memcpy(out, &record, sizeof record);
    rkv_copy(out + sizeof record, item->key);
    rkv_copy(out + sizeof record + item->key.size, value);
    fetch->bytes += bytes;
}

static bool visit(struct rkv_disk_job *job, const struct rkv_disk_item *item)
{
    struct rkv_feed *feed = RKV_CONTAINER(job, struct rkv_feed, job);
    /* The log cannot wait while the follower fetches many long values. */
    bool ends_page = false;
    if (wants(feed, item->key)) {
        add_to_page(feed->fetch, item);
        ends_page = item->value_bytes > RKV_INLINE_BYTES_MAX;
    }
    feed->keys_done++;
    feed->page_is_full =
        ends_page || ++feed->page_keys == PAGE_KEYS_MAX || feed->fetch->bytes >= RKV_BATCH_BYTES;
    if (feed->page_is_full) {
        rkv_copy(feed->cursor, item->key);
        feed->cursor_bytes = item->key.size;
    }
    return !feed->page_is_full;
}

/* Returns whether the fetch has ended. */
static bool start_job(struct rkv_feed *feed, size_t capacity, struct rkv_disk_job job)
{
    struct rkv_fetch *fetch = feed->fetch;
    fetch->memory = malloc(capacity);
    if (!fetch->memory) {
        fetch->status = rkv_fail(&fetch->error, RKV_NO_RESOURCES, "the server is out of memory");
        return true;
    }
    feed->piece = (struct iovec){fetch->memory, capacity};
    feed->job = job;
    feed->job.done = end_job;
    feed->working = true;
    rkv_disk_start(feed->disk, &feed->job);
    return false;
}

static bool start_page(struct rkv_feed *feed)
{
    feed->sent_page_last = true;
    feed->page_is_full = false;
    feed->page_keys = 0;
    feed->fetch->bytes = sizeof(struct rkv_batch);
    memcpy(feed->start, feed->cursor, feed->cursor_bytes);
    /* Expired keys too, since a retime that came in time may follow in the log. */
    return start_job(feed, PAGE_BYTES_MAX,
                     (struct rkv_disk_job){.kind = RKV_JOB_SCAN,
                                           .key = {feed->start, feed->cursor_bytes},
                                           .after_key = true,
                                           .with_values = true,
                                           .with_expired = true,
                                           .visit = visit});
}

static void end_page(struct rkv_feed *feed)
{
    if (!feed->page_is_full) {
        feed->stage = CLOSING;
        feed->goal = rkv_disk_positions(feed->disk).committed;
    }
    seal(feed, (struct rkv_batch){0});
}

static bool start_value(struct rkv_feed *feed)
{
    struct rkv_fetch *fetch = feed->fetch;
    if (fetch->value_bytes <= RKV_INLINE_BYTES_MAX || fetch->value_bytes > RKV_VALUE_BYTES_MAX) {
        fetch->status = rkv_fail(&fetch->error, RKV_INVALID, "no long value has that length");
        return true;
    }
    rkv_roster_allow_for(feed->roster, &feed->follower, fetch->value_bytes);
    feed->sent_value = true;
    fetch->bytes = fetch->value_bytes;
    return start_job(feed, fetch->bytes,
                     (struct rkv_disk_job){.kind = RKV_JOB_COPY_BLOB,
                                           .key = fetch->key,
                                           .blob_id = fetch->blob_id,
                                           .pieces = &feed->piece,
                                           .piece_count = 1});
}

/* ---- The log */

static enum rkv_status keep_moving_slots(struct rkv_feed *feed)
{
    struct rkv_fetch *fetch = feed->fetch;
    size_t kept = sizeof(struct rkv_batch);
    for (size_t at = kept, bytes; at < fetch->bytes; at += bytes) {
        const struct rkv_logged *record = (const struct rkv_logged *)(void *)(fetch->memory + at);
        bytes = rkv_logged_bytes(record);
        if (record->kind == RKV_CHANGE_FLUSH)
            return rkv_fail(&fetch->error, RKV_BUSY, "a flush has interrupted the move");
        if (record->kind == RKV_CHANGE_MARK || !wants(feed, rkv_logged_key(record)))
            continue;
        memmove(fetch->memory + kept, record, bytes);
        kept += bytes;
    }
    fetch->bytes = kept;
    return RKV_OK;
}

static enum rkv_status cut_log(struct rkv_feed *feed, uint64_t until)
{
    struct rkv_fetch *fetch = feed->fetch;
    struct rkv_cut cut = {
        .from = feed->position,
        .until = until,
        .bytes_wanted = feed->stage == PAGING ? INTERLEAVED_BYTES : RKV_BATCH_BYTES,
        .room_before = sizeof(struct rkv_batch),
    };
    enum rkv_status status = rkv_disk_cut(feed->disk, &cut, &fetch->error);
    if (status != RKV_OK)
        return status == RKV_NOT_FOUND ? RKV_BUSY : status;
    fetch->memory = cut.memory;
    fetch->bytes = cut.room_before + (cut.end - cut.from);
    feed->position = cut.end;
    feed->sent_page_last = false;
    if (feed->follower.moving && (status = keep_moving_slots(feed)) != RKV_OK)
        return status;

    bool completes =
        feed->stage == CLOSING && cut.end >= feed->goal && (cut.version || feed->follower.moving);
    seal(feed, (struct rkv_batch){.version = cut.version,
                                  .reap_until_ms = cut.reap_until_ms,
                                  .flags = completes ? RKV_BATCH_COMPLETE : 0});
    if (completes)
        feed->stage = TAILING;
    return RKV_OK;
}

static bool start_batch(struct rkv_feed *feed)
{
    struct rkv_follower *follower = &feed->follower;
    if (feed->sent_value)
        rkv_roster_allow_for(feed->roster, follower, 0);
    feed->sent_value = false;
    /* The first batch goes at once even if it is empty, so that the follower can acknowledge it. */
    if (feed->stage == TAILING && feed->answered &&
        rkv_roster_park(feed->roster, follower, feed->position))
        return false;
    uint64_t until = UINT64_MAX;
    if (feed->stage == PAGING || follower->moving)
        until = rkv_disk_positions(feed->disk).committed;
    if (feed->stage == PAGING) {
        /* A page must have all that comes before the log's first record. */
        if (until < feed->position)
            return rkv_roster_park(feed->roster, follower, feed->position - 1) ? false
                                                                               : start_page(feed);
        if (until == feed->position || !feed->sent_page_last)
            return start_page(feed);
    }
    feed->fetch->status = cut_log(feed, until);
    return true;
}

bool rkv_feed_step(struct rkv_feed *feed, struct rkv_fetch *fetch)
{
    feed->fetch = fetch;
    if (feed->working) {
        feed->working = false;
        if (fetch->status == RKV_OK && !fetch->key.size)
            end_page(feed);
        /* It would store a gap in the key's history, which a promotion must never expose. This
         * happens only to one that lacks part of what a new primary inherited. */
        if (fetch->status == RKV_NOT_FOUND && rkv_roster_is_in_sync(feed->roster, &feed->follower))
            rkv_feed_hang_up(feed);
    } else if (!feed->follower.dismissed && !(fetch->key.size ? start_value : start_batch)(feed)) {
        return false;
    }
    /* Last, so that nothing goes out that was logged after the dismissal. */
    if (feed->follower.dismissed)
        fetch->status = rkv_fail(&fetch->error, RKV_BUSY, "the shard has changed");
    if (fetch->status != RKV_OK) {
        free(fetch->memory);
        fetch->memory = NULL;
    }
    /* A batch may be lost with it, so there must be no next one. */
    if (fetch->status != RKV_OK && !fetch->key.size)
        rkv_feed_hang_up(feed);
    return true;
}
