#include "server/storage/space.h"

#include <errno.h>

#include "common/base/clock.h"
#include "server/runtime/report.h"
#include "server/runtime/thread.h"

#define DELETES_WAIT_MS 250
#define RESERVE_STEP_MIN (64 * RKV_KIB)
#define UNEVEN_BYTES RKV_MIB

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

static unsigned count_trees(const struct rkv_disk *disk)
{
    return disk->store.manifest.trees;
}

enum rkv_status rkv_space_measure(struct rkv_space *space, struct rkv_error *error)
{
    struct rkv_disk *disk = space->disk;
    struct rkv_tree_usage each[RKV_TREES_MAX], all = {.next_expiry_ms = UINT64_MAX};
    unsigned count = count_trees(disk);
    for (unsigned i = 0; i < count; i++) {
        enum rkv_status status = rkv_tree_measure(&disk->store.trees[i], &each[i], error);
        if (status != RKV_OK)
            return status;
        all.used_bytes += each[i].used_bytes;
        all.end_bytes += each[i].end_bytes;
        all.keys += each[i].keys;
        all.charge += each[i].charge;
        all.long_bytes += each[i].long_bytes;
        all.next_expiry_ms = rkv_min(all.next_expiry_ms, each[i].next_expiry_ms);
    }
    rkv_lock(&space->mutex);
    space->state.usage = all;
    for (unsigned i = 0; i < count; i++) {
        space->state.trees[i].used_bytes = each[i].used_bytes;
        space->state.trees[i].end_bytes = each[i].end_bytes;
        space->state.trees[i].charge = each[i].charge;
    }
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

/* Keys spread over the trees by their hashes, so of many, one tree gets little over its share. */
static uint64_t share_of(struct rkv_disk *disk, uint64_t bytes)
{
    return rkv_min(bytes, bytes / count_trees(disk) * 5 / 4 + UNEVEN_BYTES);
}

/* The most that the memtables will add to one tree. With `puts` more, counted as rkv_tally_record()
 * would if each had an expiry. */
static uint64_t owed_bytes(struct rkv_disk *disk, const struct rkv_tree_space *tree,
                           const struct rkv_stream_state *stream, uint64_t puts, uint64_t bytes)
{
    uint64_t items = stream->active.tree_items + stream->frozen.tree_items + 2 * puts +
                     bytes / RKV_KEY_PART_BYTES;
    uint64_t pieces = stream->active.piece_bytes + stream->frozen.piece_bytes;
    uint64_t keys = stream->active.tree_bytes + stream->frozen.tree_bytes - pieces;
    /* However small, an item can split a page that was full. The keys' charge allows for all pages
     * being split. */
    uint64_t splits =
        rkv_min(share_of(disk, items * disk->store.trees->page_bytes),
                rkv_min(tree->used_bytes, rkv_minus(tree->charge * 9 / 8, tree->used_bytes)));
    return share_of(disk, keys) + pieces + bytes * 9 / 2 + splits;
}

/* To take one more put. Beyond the data it counts the reserve that deletes draw on: copies of pages
 * for the transactions before LMDB reuses any, and the list of pages that a flush frees. */
static uint64_t needed_bytes(struct rkv_disk *disk, const struct rkv_tree_space *tree,
                             uint64_t owed)
{
    uint64_t data = tree->used_bytes + owed + RKV_TREE_BYTES_PER_RECORD_MAX;
    return data + 4 * rkv_min(disk->txn_bytes, data) + data / 128 + 256 * RKV_KIB;
}

bool rkv_space_fits(struct rkv_disk *disk, const struct rkv_space_state *space,
                    const struct rkv_stream_state *stream, uint64_t puts, uint64_t bytes)
{
    for (const struct rkv_tree_space *tree = space->trees; tree < space->trees + count_trees(disk);
         tree++)
        if (needed_bytes(disk, tree, owed_bytes(disk, tree, stream, puts, bytes)) >
            tree->reserved_bytes)
            return false;
    return true;
}

void rkv_space_ask_for(struct rkv_space *space, uint64_t puts, uint64_t bytes)
{
    rkv_lock(&space->mutex);
    space->state.refused_puts = puts;
    space->state.refused_bytes = bytes;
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
                             unsigned number, const struct rkv_stream_state *stream,
                             uint64_t margins)
{
    const struct rkv_tree_space *tree = &space->trees[number];
    uint64_t owed = owed_bytes(disk, tree, stream, space->refused_puts, space->refused_bytes);
    uint64_t margin = rkv_min(disk->working_bytes / 128 + owed / 4, disk->working_bytes / 32);
    uint64_t fresh_end = tree->end_bytes + tree->used_bytes / 256 + 128 * RKV_KIB;
    return rkv_round_up(rkv_max(needed_bytes(disk, tree, owed) + margins * margin, fresh_end),
                        RESERVE_STEP_MIN);
}

static int reserve(const struct rkv_tree *tree, uint64_t from, uint64_t bytes)
{
    int code = rkv_file_reserve(tree->fd, from, bytes);
    if (code != EOPNOTSUPP)
        return code;
    /* Space cannot be held on this file system. The next best is to see that it is there. */
    uint64_t file_bytes;
    uint64_t total_bytes = 0;
    uint64_t free_bytes = 0;
    code = rkv_file_size(tree->fd, &file_bytes);
    if (!code)
        code = rkv_folder_space(tree->folder, &total_bytes, &free_bytes);
    return code ? code : from + bytes > file_bytes + free_bytes ? ENOSPC : 0;
}

static void set_reserved(struct rkv_space *space, unsigned number, uint64_t bytes)
{
    rkv_lock(&space->mutex);
    space->state.trees[number].reserved_bytes = bytes;
    rkv_unlock(&space->mutex);
}

static int extend_tree(struct rkv_space *space, const struct rkv_space_state *before,
                       const struct rkv_stream_state *stream, unsigned number)
{
    struct rkv_disk *disk = space->disk;
    const struct rkv_tree_space *tree = &before->trees[number];
    uint64_t reserved = rkv_max(tree->reserved_bytes, tree->end_bytes), wanted = reserved;
    /* On a disk that is filling, one tree's margin must not take what another needs. */
    if (reserved < wanted_bytes(disk, before, number, stream, 1))
        wanted = wanted_bytes(disk, before, number, stream, before->short_of_room ? 1 : 2);
    int code = 0;
    for (uint64_t step = wanted - reserved; reserved < wanted;) {
        step = rkv_min(step, wanted - reserved);
        code = reserve(&disk->store.trees[number], reserved, step);
        if (!code)
            reserved += step;
        else if (step <= RESERVE_STEP_MIN)
            break;
        else
            step = rkv_round_up(step / 2, RESERVE_STEP_MIN);
    }
    set_reserved(space, number, reserved);
    return code;
}

void rkv_space_extend(struct rkv_space *space)
{
    struct rkv_disk *disk = space->disk;
    rkv_lock(&space->resizing);
    struct rkv_stream_state stream = rkv_stream_state(disk->stream);
    struct rkv_space_state before = rkv_space_state(space);
    int code = 0;
    for (unsigned i = 0; i < count_trees(disk); i++) {
        int failure = extend_tree(space, &before, &stream, i);
        code = failure ? failure : code;
    }

    rkv_lock(&space->mutex);
    struct rkv_space_state *state = &space->state;
    state->short_of_room = code != 0;
    if (rkv_space_fits(disk, state, &stream, 0, 0))
        state->reported_full = false;
    else if (code && !rkv_space_is_owed(&stream))
        state->reported_full = true;
    bool is_full = state->reported_full;
    rkv_unlock(&space->mutex);
    rkv_unlock(&space->resizing);

    if (is_full && !before.reported_full) {
        struct rkv_error why;
        rkv_file_fail(&why, code, "extend the files in", &disk->directory.index, "");
        rkv_report(RKV_WARNING, "%s; puts are refused until there is room", why.text);
    } else if (before.reported_full && !is_full) {
        rkv_report(RKV_INFO, "the disk has room again");
    }
}

void rkv_space_trim(struct rkv_space *space)
{
    struct rkv_disk *disk = space->disk;
    rkv_lock(&space->resizing);
    struct rkv_stream_state stream = rkv_stream_state(disk->stream);
    struct rkv_space_state state = rkv_space_state(space);
    for (unsigned i = 0; i < count_trees(disk) && !stream.active.bytes; i++) {
        struct rkv_tree *tree = &disk->store.trees[i];
        uint64_t kept = wanted_bytes(disk, &state, i, &stream, 2), file_bytes;
        struct rkv_tree_usage usage;
        if (state.trees[i].reserved_bytes <= kept ||
            rkv_tree_measure(tree, &usage, NULL) != RKV_OK || usage.end_bytes > kept ||
            rkv_file_size(tree->fd, &file_bytes) != 0 || file_bytes <= kept)
            continue;
        /* First, so that any put which counted on the larger file shows in the second look. */
        set_reserved(space, i, kept);
        if (rkv_stream_state(disk->stream).active.bytes)
            set_reserved(space, i, state.trees[i].reserved_bytes);
        else
            (void)rkv_file_truncate(tree->fd, kept); /* if it fails, the file stays larger */
    }
    rkv_unlock(&space->resizing);
}
