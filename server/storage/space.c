#include "server/storage/space.h"

#include <errno.h>

#include "common/base/clock.h"
#include "server/runtime/report.h"
#include "server/runtime/thread.h"

#define DELETES_WAIT_MS 250
#define RESERVE_STEP_MIN (64 * RKV_KIB)

struct rkv_space {
    struct rkv_disk *disk;
    pthread_mutex_t resizing; /* held while the file is extended or trimmed */
    pthread_mutex_t mutex;    /* guards `state`; no other is taken under it */
    struct rkv_space_state state;
    uint64_t deletes_awaited_until_ns;
};

enum rkv_status rkv_space_open(struct rkv_disk *disk, struct rkv_error *error)
{
    struct rkv_space *space = disk->space = rkv_part_allocate(sizeof *space, error);
    if (!space)
        return RKV_NO_RESOURCES;
    space->disk = disk;
    rkv_mutex_init(&space->resizing);
    rkv_mutex_init(&space->mutex);
    return rkv_space_measure(space, error);
}

struct rkv_space_state rkv_space_state(struct rkv_space *space)
{
    rkv_lock(&space->mutex);
    struct rkv_space_state state = space->state;
    rkv_unlock(&space->mutex);
    return state;
}

uint64_t rkv_disk_keys(struct rkv_disk *disk)
{
    return rkv_space_state(disk->space).usage.keys;
}

enum rkv_status rkv_space_measure(struct rkv_space *space, struct rkv_error *error)
{
    struct rkv_tree_usage usage;
    enum rkv_status status = rkv_tree_measure(&space->disk->tree, &usage, error);
    if (status != RKV_OK)
        return status;
    rkv_lock(&space->mutex);
    space->state.usage = usage;
    space->state.checkpoint_blocked = false;
    rkv_unlock(&space->mutex);
    return RKV_OK;
}

void rkv_space_set_blocked(struct rkv_space *space, bool blocked)
{
    rkv_lock(&space->mutex);
    space->state.checkpoint_blocked = blocked;
    rkv_unlock(&space->mutex);
}

/* With `puts` more, counted as rkv_tally_record() would if each had a long value and an expiry. */
static uint64_t owed_bytes(struct rkv_disk *disk, const struct rkv_space_state *space,
                           const struct rkv_stream_state *stream, uint64_t puts, uint64_t bytes)
{
    uint64_t items = stream->active.tree_items + stream->frozen.tree_items + 3 * puts;
    /* However small, an item can split a page that was full. */
    return stream->active.tree_bytes + stream->frozen.tree_bytes + bytes * 9 / 2 +
           rkv_min(items * disk->tree.page_bytes, space->usage.used_bytes);
}

uint64_t rkv_space_owed(struct rkv_disk *disk, const struct rkv_space_state *space,
                        const struct rkv_stream_state *stream)
{
    return owed_bytes(disk, space, stream, 0, 0);
}

/* To take one more put. Beyond the data it counts the reserve that deletes draw on: copies of pages
 * for the transactions before LMDB reuses any, and the list of pages that a flush frees. */
static uint64_t needed_bytes(struct rkv_disk *disk, const struct rkv_space_state *space,
                             uint64_t owed)
{
    uint64_t data = space->usage.used_bytes + owed + RKV_TREE_BYTES_PER_RECORD_MAX;
    return data + 4 * rkv_min(disk->txn_bytes, data) + data / 128 + 256 * RKV_KIB;
}

bool rkv_space_fits(struct rkv_disk *disk, const struct rkv_space_state *space,
                    const struct rkv_stream_state *stream, uint64_t puts, uint64_t bytes)
{
    return needed_bytes(disk, space, owed_bytes(disk, space, stream, puts, bytes)) <=
           space->reserved_bytes;
}

void rkv_space_ask_for(struct rkv_space *space, uint64_t puts, uint64_t bytes)
{
    rkv_lock(&space->mutex);
    space->state.refused_bytes =
        owed_bytes(space->disk, &space->state, &(struct rkv_stream_state){0}, puts, bytes);
    rkv_unlock(&space->mutex);
}

bool rkv_space_await_deletes(struct rkv_space *space, bool pending)
{
    if (!pending)
        space->deletes_awaited_until_ns = 0;
    else if (!space->deletes_awaited_until_ns)
        space->deletes_awaited_until_ns = rkv_now_ns() + DELETES_WAIT_MS * RKV_NS_PER_MS;
    return pending && rkv_now_ns() < space->deletes_awaited_until_ns;
}

/* With `margins` times as much to spare as lasts writers until the next turn of maintenance. */
static uint64_t wanted_bytes(struct rkv_disk *disk, const struct rkv_space_state *space,
                             const struct rkv_stream_state *stream, uint64_t margins)
{
    uint64_t owed = rkv_space_owed(disk, space, stream), log_bytes = disk->options.log_bytes_max;
    uint64_t margin = rkv_min(log_bytes / 128 + owed / 4, log_bytes / 8);
    uint64_t needed = needed_bytes(disk, space, owed + space->refused_bytes);
    uint64_t fresh_end = space->usage.end_bytes + space->usage.used_bytes / 256 + 128 * RKV_KIB;
    return rkv_round_up(rkv_max(needed + margins * margin, fresh_end), RESERVE_STEP_MIN);
}

static int reserve(struct rkv_disk *disk, uint64_t from, uint64_t bytes)
{
    int code = rkv_file_reserve(disk->tree.fd, from, bytes);
    if (code != EOPNOTSUPP)
        return code;
    /* Space cannot be held on this file system. The next best is to see that it is there. */
    uint64_t file_bytes;
    uint64_t total_bytes = 0;
    uint64_t free_bytes = 0;
    code = rkv_file_size(disk->tree.fd, &file_bytes);
    if (!code)
        code = rkv_folder_space(&disk->directory.root, &total_bytes, &free_bytes);
    return code ? code : from + bytes > file_bytes + free_bytes ? ENOSPC : 0;
}

void rkv_space_extend(struct rkv_space *space)
{
    struct rkv_disk *disk = space->disk;
    rkv_lock(&space->resizing);
    struct rkv_stream_state stream = rkv_stream_state(disk->stream);
    struct rkv_space_state before = rkv_space_state(space);
    uint64_t reserved = rkv_max(before.reserved_bytes, before.usage.end_bytes), wanted = reserved;
    if (reserved < wanted_bytes(disk, &before, &stream, 1))
        wanted = wanted_bytes(disk, &before, &stream, 2);

    int code = 0;
    for (uint64_t step = wanted - reserved; reserved < wanted;) {
        step = rkv_min(step, wanted - reserved);
        code = reserve(disk, reserved, step);
        if (!code)
            reserved += step;
        else if (step <= RESERVE_STEP_MIN)
            break;
        else
            step = rkv_round_up(step / 2, RESERVE_STEP_MIN);
    }

    rkv_lock(&space->mutex);
    struct rkv_space_state *state = &space->state;
    state->reserved_bytes = reserved;
    state->short_of_room = code != 0;
    if (rkv_space_fits(disk, state, &stream, 0, 0))
        state->reported_full = false;
    else if (code && !rkv_space_owed(disk, state, &stream))
        state->reported_full = true;
    bool is_full = state->reported_full;
    rkv_unlock(&space->mutex);
    rkv_unlock(&space->resizing);

    if (is_full && !before.reported_full) {
        struct rkv_error why;
        rkv_file_fail(&why, code, "extend", &disk->directory.root, RKV_TREE_FILE);
        rkv_report(RKV_WARNING, "%s; puts are refused until there is room", why.text);
    } else if (before.reported_full && !is_full) {
        rkv_report(RKV_INFO, "the disk has room again");
    }
}

static void set_reserved(struct rkv_space *space, uint64_t bytes)
{
    rkv_lock(&space->mutex);
    space->state.reserved_bytes = bytes;
    rkv_unlock(&space->mutex);
}

void rkv_space_trim(struct rkv_space *space)
{
    struct rkv_disk *disk = space->disk;
    rkv_lock(&space->resizing);
    struct rkv_stream_state stream = rkv_stream_state(disk->stream);
    struct rkv_space_state state = rkv_space_state(space);
    uint64_t kept = wanted_bytes(disk, &state, &stream, 2);
    struct rkv_tree_usage usage;
    uint64_t file_bytes;
    if (!stream.active.bytes && state.reserved_bytes > kept &&
        rkv_tree_measure(&disk->tree, &usage, NULL) == RKV_OK && usage.end_bytes <= kept &&
        rkv_file_size(disk->tree.fd, &file_bytes) == 0 && file_bytes > kept) {
        /* First, so that any put which counted on the larger file shows in the second look. */
        set_reserved(space, kept);
        if (rkv_stream_state(disk->stream).active.bytes)
            set_reserved(space, state.reserved_bytes);
        else
            (void)rkv_file_truncate(disk->tree.fd, kept); /* if it fails, the file stays larger */
    }
    rkv_unlock(&space->resizing);
}
