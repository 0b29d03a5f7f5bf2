#include "server/storage/log.h"

#include <errno.h>
#include <stdlib.h>

#include "server/runtime/report.h"
#include "server/runtime/thread.h"
#include "server/storage/health.h"

#define HEAD_BYTES sizeof(struct rkv_group_head)
#define RESERVE_SEGMENTS 2
#define BUSY_SEGMENTS_AHEAD 3

/* A group is padded to a whole block. These are held back for groups that end before the stream
 * does: one at a change of memtable, and two that leave out appends still being copied. */
#define HELD_BLOCKS 3

/* The first write to a part of a file must sync its metadata too. Filling a segment with zeros
 * beforehand spares that, and writes it twice, which pays only while groups are shorter than this.
 */
#define SMALL_GROUP_BYTES (16 * RKV_KIB)

struct log_segment {
    struct rkv_list node;
    struct rkv_segment *segment;
    uint64_t seed;
    int fd;          /* closed once the log has moved on */
    uint64_t offset; /* where its next group goes */
    uint64_t end;    /* the position after its last group */
    size_t group_count;
    struct rkv_group_place groups[];
};

struct rkv_log {
    struct rkv_disk *disk;
    int marker_fd;
    uint64_t marked; /* the position in the sync marker */
    char *buffer;    /* the group being written */
    unsigned drive;  /* of the next segment */

    pthread_mutex_t mutex; /* guards the rest */
    struct rkv_log_state state;
    struct rkv_list used, spare; /* in order; the last used one is being written */
    unsigned spare_count;
    uint64_t durable_segment; /* of the last group that ended */
    uint64_t refused_bytes;   /* the largest transaction that waits for room */
    uint64_t refused_changes; /* the segments' count of them, before the disk last refused one */
    uint64_t group_bytes;     /* a running mean */
};

static struct log_segment *segment_of(struct rkv_list *node)
{
    return RKV_CONTAINER(node, struct log_segment, node);
}

/* NULL before the first group. */
static struct log_segment *current(struct rkv_log *log)
{
    RKV_ASSERT(log->used.previous);
    return rkv_list_empty(&log->used) ? NULL : segment_of(log->used.previous);
}

static void free_segment(struct log_segment *segment)
{
    rkv_file_close(&segment->fd);
    rkv_segment_seal(segment->segment, 0, 0);
    free(segment);
}

enum rkv_status rkv_log_open(struct rkv_disk *disk, struct rkv_error *error)
{
    struct rkv_log *log = disk->log = rkv_part_allocate(sizeof *log, error);
    if (!log)
        return RKV_NO_RESOURCES;
    log->disk = disk;
    log->marker_fd = -1;
    rkv_mutex_init(&log->mutex);
    rkv_list_init(&log->used);
    rkv_list_init(&log->spare);
    log->buffer = aligned_alloc(RKV_LOG_BLOCK_BYTES, RKV_GROUP_BYTES_MAX);
    return log->buffer ? RKV_OK : rkv_fail(error, RKV_NO_RESOURCES, "no memory for the log");
}

void rkv_log_close(struct rkv_log *log)
{
    if (!log)
        return;
    rkv_list_splice(&log->used, &log->spare);
    for (struct rkv_list *node; (node = rkv_list_take(&log->used));)
        free_segment(segment_of(node));
    rkv_file_close(&log->marker_fd);
    free(log->buffer);
    free(log);
}

/* ---- Room. The mutex is held. */

/* How much of the stream surely fits in that much of a segment, whatever its records are. */
static uint64_t usable(uint64_t bytes)
{
    return rkv_minus(bytes, RKV_LOGGED_BYTES_MAX + RKV_LOG_BLOCK_BYTES) / 64 * 63;
}

static uint64_t limit(struct rkv_log *log, unsigned kept_segments)
{
    if (log->spare_count < kept_segments)
        return log->state.started;
    const struct log_segment *last = current(log);
    uint64_t bytes = last ? usable(last->segment->bytes - last->offset) : 0;
    struct rkv_list *node = log->spare.next;
    for (unsigned i = kept_segments; i < log->spare_count; i++, node = node->next)
        bytes += usable(segment_of(node)->segment->bytes);
    return log->state.started + rkv_minus(bytes, HELD_BLOCKS * (uint64_t)RKV_LOG_BLOCK_BYTES);
}

struct rkv_log_state rkv_log_state(struct rkv_log *log)
{
    rkv_lock(&log->mutex);
    struct rkv_log_state state = log->state;
    state.limit = limit(log, 0);
    state.values_limit = limit(log, RESERVE_SEGMENTS);
    state.wants_more = !state.was_refused && log->spare_count < RKV_LOG_SPARES_MAX / 2 &&
                       state.values_limit - state.started < 2 * usable(state.segment_bytes);
    rkv_unlock(&log->mutex);
    return state;
}

bool rkv_log_admits(struct rkv_log *log, uint64_t appended, uint64_t bytes, bool keeps_values)
{
    rkv_lock(&log->mutex);
    bool fits = appended + bytes <= limit(log, keeps_values ? RESERVE_SEGMENTS : 0);
    if (bytes >= log->refused_bytes)
        log->refused_bytes = fits ? 0 : bytes;
    rkv_unlock(&log->mutex);
    return fits;
}

bool rkv_log_is_short_of_room(struct rkv_log *log)
{
    rkv_lock(&log->mutex);
    bool refused = log->state.was_refused;
    uint64_t changes = log->refused_changes;
    rkv_unlock(&log->mutex);
    return refused && changes == rkv_segment_figures(log->disk->store.segments).changes;
}

/* ---- New segments */

static int write_zeros(int fd, uint64_t bytes)
{
    char *zeros = aligned_alloc(RKV_LOG_BLOCK_BYTES, RKV_GROUP_BYTES_MAX);
    int code = zeros ? 0 : ENOMEM;
    if (zeros)
        memset(zeros, 0, rkv_min(bytes, RKV_GROUP_BYTES_MAX));
    for (uint64_t at = 0; at < bytes && !code; at += RKV_GROUP_BYTES_MAX)
        code = rkv_file_write(fd, zeros, rkv_min(RKV_GROUP_BYTES_MAX, bytes - at), at);
    free(zeros);
    return code;
}

static enum rkv_status add_segment(struct rkv_log *log, struct rkv_segment_wish wish, bool zeros,
                                   struct rkv_error *error)
{
    struct rkv_store *store = &log->disk->store;
    struct rkv_segment *segment;
    wish.is_log = true;
    wish.bytes_min = RKV_SEGMENT_BYTES_MIN;
    wish.drive = log->drive++;
    enum rkv_status status = rkv_segment_create(store->segments, wish, &segment, error);
    if (status != RKV_OK)
        return status;
    struct rkv_segment_name name = rkv_segment_name(segment);
    struct log_segment *made =
        malloc(sizeof *made + segment->bytes / RKV_LOG_BLOCK_BYTES * sizeof *made->groups);
    int fd = -1;
    bool direct = false;
    int code = made ? rkv_file_open_durable(segment->folder, name.text, &fd, &direct) : ENOMEM;
    if (!code && !segment->reused)
        code = zeros ? write_zeros(fd, segment->bytes) : rkv_file_sync(fd);
    if (code || !made) {
        status = rkv_file_fail(error, code, "prepare", segment->folder, name.text);
        rkv_file_close(&fd);
        rkv_segment_seal(segment, 0, 0);
        free(made);
        return status;
    }
    *made = (struct log_segment){
        .segment = segment, .seed = rkv_segment_seed(store->manifest.salt, segment->id), .fd = fd};
    rkv_lock(&log->mutex);
    rkv_list_append(&log->spare, &made->node);
    log->spare_count++;
    log->state.segment_bytes = segment->bytes;
    log->state.direct = direct;
    rkv_unlock(&log->mutex);
    return RKV_OK;
}

static void write_marker(struct rkv_log *log, uint64_t position, uint64_t segment)
{
    struct rkv_sync_marker marker = {
        .boot = log->disk->store.manifest.boot, .position = position, .segment = segment};
    marker.sum = rkv_sum_of_rest(&marker, sizeof marker, 0);
    /* Nothing that was acknowledged depends on it. */
    (void)rkv_file_write(log->marker_fd, &marker, sizeof marker, 0);
    log->marked = position;
}

enum rkv_status rkv_log_begin(struct rkv_log *log, struct rkv_error *error)
{
    const struct rkv_folder *root = rkv_directory_root(&log->disk->directory);
    int code = rkv_file_open(root, RKV_SYNC_MARKER_FILE, O_WRONLY | O_CREAT, &log->marker_fd);
    if (code)
        return rkv_file_fail(error, code, "open", root, RKV_SYNC_MARKER_FILE);
    write_marker(log, 0, 0);
    struct rkv_segment_wish wish = {.bytes =
                                        rkv_segment_figures(log->disk->store.segments).usual_bytes};
    enum rkv_status status = RKV_OK;
    /* On a full disk it starts with what it can get, since gets need none. */
    for (unsigned i = 0; i <= RESERVE_SEGMENTS && status == RKV_OK; i++) {
        wish.claim = i < RESERVE_SEGMENTS ? RKV_CLAIM_LAST : RKV_CLAIM_LOG;
        status = add_segment(log, wish, i == 0, error);
    }
    return status == RKV_FULL ? RKV_OK : status == RKV_OUTCOME_UNKNOWN ? RKV_IO : status;
}

void rkv_log_end(struct rkv_log *log)
{
    struct log_segment *last = current(log);
    rkv_log_write_marker(log);
    /* One that holds no value is of more use whole, to the next start. */
    if (last && last->segment->live_bytes)
        rkv_segment_shorten(last->segment, last->offset);
}

/* Here, so that no worker makes the call. */
static void close_filled_segments(struct rkv_log *log)
{
    for (int fd = 0; fd >= 0;) {
        fd = -1;
        rkv_lock(&log->mutex);
        for (struct rkv_list *node = log->used.next; fd < 0 && node != log->used.previous;
             node = node->next) {
            fd = segment_of(node)->fd;
            segment_of(node)->fd = -1;
        }
        rkv_unlock(&log->mutex);
        rkv_file_close(&(int){fd});
    }
}

enum rkv_status rkv_log_grow(struct rkv_log *log, uint64_t appended, bool busy)
{
    close_filled_segments(log);
    struct rkv_segment_figures figures = rkv_segment_figures(log->disk->store.segments);
    rkv_lock(&log->mutex);
    uint64_t ahead = usable(figures.usual_bytes) * (busy ? 2 * BUSY_SEGMENTS_AHEAD : 1) / 2;
    uint64_t lacking =
        rkv_minus(appended + log->refused_bytes + ahead, limit(log, RESERVE_SEGMENTS));
    bool due = lacking && log->spare_count < RKV_LOG_SPARES_MAX / (log->refused_bytes ? 1 : 2);
    /* Few segments must hold a transaction, however large. */
    struct rkv_segment_wish wish = {
        /* Deletes can go on with one spare. A second must not cost the collector its file, or
         * nothing could give back the room that they free. */
        .claim = log->spare_count ? RKV_CLAIM_LOG : RKV_CLAIM_LAST,
        .bytes =
            rkv_max(figures.usual_bytes, rkv_round_up(log->refused_bytes, RKV_SEGMENT_BYTES_MIN)),
    };
    bool zeros = log->group_bytes < SMALL_GROUP_BYTES, was_refused = log->state.was_refused;
    rkv_unlock(&log->mutex);

    struct rkv_error error;
    enum rkv_status status = due ? add_segment(log, wish, zeros, &error) : RKV_NOT_FOUND;
    bool refused = due && status != RKV_OK;
    if (refused && status != RKV_FULL && status != RKV_NO_RESOURCES) {
        rkv_health_check_files(log->disk->health); /* which may be the cause */
        rkv_health_fail(log->disk->health, &error);
    } else if (refused && !was_refused) {
        rkv_report(RKV_WARNING, "%s; puts will be refused until there is room", error.text);
    }
    rkv_lock(&log->mutex);
    log->state.was_refused = refused;
    log->refused_changes = figures.changes;
    rkv_unlock(&log->mutex);
    return refused ? RKV_FULL : status;
}

/* ---- Groups */

/* How many bytes of whole records one group holds, in that much of a segment. */
static uint64_t fitting_bytes(struct rkv_bytes records, uint64_t space)
{
    uint64_t room = rkv_minus(rkv_min(space, RKV_GROUP_BYTES_MAX), HEAD_BYTES), bytes = 0;
    if (records.size <= room)
        return records.size;
    for (uint64_t next;
         (next = bytes + rkv_logged_bytes((const void *)((const char *)records.data + bytes))) <=
         room;)
        bytes = next;
    return bytes;
}

struct rkv_log_group rkv_log_start_group(struct rkv_log *log, struct rkv_bytes records)
{
    rkv_lock(&log->mutex);
    struct log_segment *segment = current(log);
    struct rkv_group_head head = {.position = log->state.started,
                                  .previous_segment = segment ? (uint32_t)segment->segment->id : 0,
                                  .magic = RKV_GROUP_MAGIC};
    uint64_t bytes =
        segment ? fitting_bytes(records, segment->segment->bytes - segment->offset) : 0;
    if (!bytes) {
        RKV_ASSERT(log->spare_count-- > 0);
        rkv_list_append(&log->used, rkv_list_take(&log->spare));
        segment = segment_of(log->used.previous);
        bytes = fitting_bytes(records, segment->segment->bytes);
    }
    struct rkv_log_group group = {
        .position = head.position,
        .payload_bytes = head.payload_bytes = (uint32_t)bytes,
        .segment = segment->segment,
        .write = {segment->fd, log->buffer,
                  (uint32_t)rkv_round_up(HEAD_BYTES + bytes, RKV_LOG_BLOCK_BYTES), segment->offset},
    };
    segment->groups[segment->group_count++] = (struct rkv_group_place){
        group.position, segment->segment->id, segment->offset + HEAD_BYTES};
    segment->end = log->state.started += bytes;
    segment->offset += group.write.bytes;
    log->state.written_bytes += group.write.bytes;
    log->group_bytes = (7 * log->group_bytes + group.write.bytes) / 8;
    rkv_unlock(&log->mutex);

    head.payload_sum =
        rkv_checksum_copy(log->buffer + HEAD_BYTES, records.data, bytes, segment->seed);
    head.head_sum = rkv_sum_of_rest(&head, sizeof head, segment->seed);
    memcpy(log->buffer, &head, HEAD_BYTES);
    memset(log->buffer + HEAD_BYTES + bytes, 0, group.write.bytes - HEAD_BYTES - bytes);
    return group;
}

void rkv_log_end_group(struct rkv_log *log)
{
    rkv_lock(&log->mutex);
    log->state.durable = log->state.started;
    log->durable_segment = segment_of(log->used.previous)->segment->id;
    rkv_unlock(&log->mutex);
}

/* ---- Checkpoints */

enum rkv_status rkv_log_place(struct rkv_log *log, struct rkv_memtable *memtable,
                              struct rkv_error *error)
{
    size_t count = 0;
    rkv_lock(&log->mutex);
    RKV_LIST_EACH (node, &log->used)
        count += segment_of(node)->group_count;
    struct rkv_group_place *out = memtable->placements = malloc((count + 1) * sizeof *out);
    for (struct rkv_list *node = log->used.next; out && node != &log->used; node = node->next) {
        memcpy(out, segment_of(node)->groups, segment_of(node)->group_count * sizeof *out);
        out += segment_of(node)->group_count;
    }
    rkv_unlock(&log->mutex);
    memtable->placement_count = count;
    return out ? RKV_OK : rkv_fail(error, RKV_NO_RESOURCES, "no memory for a checkpoint");
}

/* The mutex is held. The list's head if it is empty. */
static struct rkv_list *first_needed(struct rkv_log *log, uint64_t checkpointed)
{
    struct rkv_list *node = log->used.next;
    while (node != log->used.previous && segment_of(node)->end <= checkpointed)
        node = node->next;
    return node;
}

uint64_t rkv_log_first_needed(struct rkv_log *log, uint64_t checkpointed)
{
    rkv_lock(&log->mutex);
    struct rkv_list *node = first_needed(log, checkpointed);
    uint64_t id = node == &log->used ? 0 : segment_of(node)->segment->id;
    rkv_unlock(&log->mutex);
    return id;
}

void rkv_log_release(struct rkv_log *log, uint64_t checkpointed)
{
    rkv_lock(&log->mutex);
    for (struct rkv_list *needed = first_needed(log, checkpointed); log->used.next != needed;)
        free_segment(segment_of(rkv_list_take(&log->used)));
    rkv_unlock(&log->mutex);
}

void rkv_log_write_marker(struct rkv_log *log)
{
    rkv_lock(&log->mutex);
    uint64_t durable = log->state.durable, segment = log->durable_segment;
    rkv_unlock(&log->mutex);
    if (durable != log->marked)
        write_marker(log, durable, segment);
}
