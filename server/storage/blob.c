#include "server/storage/blob.h"

#include <errno.h>
#include <sys/random.h>

#include "server/runtime/thread.h"
#include "server/storage/extent.h"
#include "server/storage/health.h"

/* The segment that rounds are added to on one drive. */
struct open_segment {
    pthread_mutex_t mutex; /* held while it is synced or replaced */
    struct rkv_segment *segment;
    uint64_t offset;
    bool unsynced;
};

struct rkv_blobs {
    struct rkv_disk *disk;
    _Atomic uint64_t next_id;
    _Atomic unsigned next_drive;
    struct open_segment open[RKV_DRIVES_MAX];
};

/* Where a round goes. The segment is held for it. */
struct round_place {
    struct open_segment *open; /* NULL if it has a segment to itself */
    struct rkv_segment *segment;
    uint64_t offset;
};

enum rkv_status rkv_blobs_open(struct rkv_disk *disk, struct rkv_error *error)
{
    struct rkv_blobs *blobs = disk->blobs = rkv_part_allocate(sizeof *blobs, error);
    if (!blobs)
        return RKV_NO_RESOURCES;
    blobs->disk = disk;
    for (size_t i = 0; i < RKV_COUNT(blobs->open); i++)
        rkv_mutex_init(&blobs->open[i].mutex);
    uint64_t first_id;
    if (getrandom(&first_id, sizeof first_id, 0) != sizeof first_id)
        return rkv_fail_errno(error, RKV_IO, errno, "get random bytes");
    blobs->next_id = first_id;
    return RKV_OK;
}

/* Its mutex is held, for these two. */
static enum rkv_status sync_open(struct open_segment *open, struct rkv_error *error)
{
    enum rkv_status status = open->unsynced ? rkv_segment_sync(open->segment, error) : RKV_OK;
    open->unsynced = status != RKV_OK;
    return status;
}

static void give_up(struct open_segment *open)
{
    if (!open->segment)
        return;
    rkv_segment_shorten(open->segment, open->offset);
    rkv_segment_seal(open->segment, 0, 0);
    open->segment = NULL;
}

void rkv_blobs_close(struct rkv_blobs *blobs)
{
    for (size_t i = 0; blobs && i < RKV_COUNT(blobs->open); i++)
        give_up(&blobs->open[i]);
    free(blobs);
}

enum rkv_status rkv_blobs_sync(struct rkv_blobs *blobs)
{
    struct rkv_error error;
    enum rkv_status status = RKV_OK;
    for (unsigned i = 0; i < blobs->disk->directory.drive_count && status == RKV_OK; i++) {
        rkv_lock(&blobs->open[i].mutex);
        status = sync_open(&blobs->open[i], &error);
        rkv_unlock(&blobs->open[i].mutex);
    }
    if (status != RKV_OK)
        rkv_health_fail(blobs->disk->health, &error);
    return rkv_health_check(blobs->disk->health, NULL);
}

uint64_t rkv_blobs_round_bytes(struct rkv_blobs *blobs)
{
    return rkv_min(rkv_segment_figures(blobs->disk->store.segments).usual_bytes / 2, 4 * RKV_MIB);
}

/* A large value has a segment to itself, which goes when it does and is never collected. */
static enum rkv_status find_place(struct rkv_blobs *blobs, uint64_t bytes,
                                  struct round_place *place, struct rkv_error *error)
{
    struct rkv_segment_set *set = blobs->disk->store.segments;
    struct rkv_segment_wish wish = {.claim = RKV_CLAIM_VALUES,
                                    .bytes = rkv_segment_figures(set).usual_bytes,
                                    .bytes_min = bytes,
                                    .drive =
                                        blobs->next_drive++ % blobs->disk->directory.drive_count};
    *place = (struct round_place){0};
    if (bytes > wish.bytes / 2 + RKV_LOG_BLOCK_BYTES) {
        wish.bytes = bytes;
        enum rkv_status status = rkv_segment_create(set, wish, &place->segment, error);
        if (status == RKV_OK)
            rkv_segment_shorten(place->segment, bytes);
        return status;
    }
    struct open_segment *open = &blobs->open[wish.drive];
    enum rkv_status status = RKV_OK;
    rkv_lock(&open->mutex);
    if (open->segment && open->offset + bytes > open->segment->bytes) {
        if ((status = sync_open(open, error)) == RKV_OK)
            give_up(open);
        else if (status == RKV_OUTCOME_UNKNOWN)
            rkv_health_fail(blobs->disk->health, error); /* before anyone can sync it again */
    }
    if (status == RKV_OK && !open->segment) {
        status = rkv_segment_create(set, wish, &open->segment, error);
        open->offset = 0;
    }
    if (status == RKV_OK) {
        *place = (struct round_place){open, open->segment, open->offset};
        rkv_segment_share(open->segment);
        open->offset += bytes;
    }
    rkv_unlock(&open->mutex);
    return status;
}

/* Without `sync`, the log writer does it before the next group, unless the segment is out of its
 * sight by now. */
static enum rkv_status make_durable(struct rkv_blobs *blobs, const struct round_place *place,
                                    struct rkv_error *error)
{
    bool deferred = false;
    if (place->open && !blobs->disk->options.sync) {
        rkv_lock(&place->open->mutex);
        deferred = place->open->segment == place->segment;
        place->open->unsynced |= deferred;
        rkv_unlock(&place->open->mutex);
    }
    return deferred ? RKV_OK : rkv_segment_sync(place->segment, error);
}

static enum rkv_status write_round(struct rkv_blobs *blobs, struct rkv_packer *packer,
                                   const struct round_place *place,
                                   struct rkv_disk_job *const *jobs, size_t count,
                                   struct rkv_error *error)
{
    enum rkv_status status = rkv_packer_begin(packer, place->segment, place->offset, error);
    if (status != RKV_OK)
        return status;
    for (size_t i = 0; i < count; i++) {
        const struct rkv_disk_job *job = jobs[i];
        job->blob->reference =
            rkv_packer_begin_long(packer, job->key, blobs->next_id++, job->blob->reference.bytes);
        for (const struct iovec *piece = job->pieces; piece < job->pieces + job->piece_count;
             piece++)
            rkv_packer_add_part(packer, (struct rkv_bytes){piece->iov_base, piece->iov_len});
    }
    status = rkv_packer_end(packer, false, error);
    return status == RKV_OK ? make_durable(blobs, place, error) : status;
}

enum rkv_status rkv_blobs_write(struct rkv_blobs *blobs, struct rkv_packer *packer,
                                struct rkv_disk_job *const *jobs, size_t count,
                                struct rkv_error *error)
{
    enum rkv_status status = rkv_health_check(blobs->disk->health, error);
    uint64_t bytes = 0;
    for (size_t i = 0; i < count; i++) {
        struct rkv_blob *blob = jobs[i]->blob = calloc(1, sizeof *blob);
        if (!blob) {
            status = rkv_fail(error, RKV_NO_RESOURCES, "no memory to write a long value");
            continue;
        }
        blob->reference.bytes = rkv_pieces_bytes(jobs[i]->pieces, jobs[i]->piece_count);
        bytes += rkv_extent_cost(jobs[i]->key.size, blob->reference.bytes);
    }
    struct round_place place = {0};
    if (status == RKV_OK)
        status = find_place(blobs, rkv_round_up(bytes, RKV_LOG_BLOCK_BYTES), &place, error);
    if (status == RKV_OK)
        status = write_round(blobs, packer, &place, jobs, count, error);
    for (size_t i = 0; i < count; i++) {
        struct rkv_blob *blob = jobs[i]->blob;
        if (status == RKV_OK && blob) {
            rkv_segment_share(blob->segment = place.segment);
            blob->was_written = blob->unclaimed = true;
        } else {
            free(blob);
            jobs[i]->blob = NULL;
        }
    }
    if (place.segment)
        rkv_segment_seal(place.segment, 0, 0);
    if (status != RKV_OUTCOME_UNKNOWN)
        return status;
    rkv_health_fail(blobs->disk->health, error);
    return RKV_IO;
}

struct rkv_blob *rkv_blob_keep(struct rkv_segment *segment)
{
    struct rkv_blob *blob = calloc(1, sizeof *blob);
    if (blob)
        blob->segment = segment;
    else
        rkv_segment_release(segment);
    return blob;
}

void rkv_blob_release(struct rkv_blob *blob)
{
    if (blob && blob->was_written)
        rkv_segment_seal(blob->segment, blob->needed_until, 0);
    else if (blob)
        rkv_segment_release(blob->segment);
    free(blob);
}
