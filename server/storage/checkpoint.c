#include "server/storage/checkpoint.h"

#include <stdlib.h>

#include "server/runtime/thread.h"
#include "server/storage/resolve.h"
#include "server/storage/tree_edit.h"

#define PREFETCH_STEPS 4
#define PROGRESS_STEPS 64

/* With fewer, starting a thread costs more than it saves. */
#define STEPS_PER_THREAD_MIN 256

/* One thing to do to a key: an effect's two records, or with no `latest` a move. */
struct step {
    const struct rkv_logged *latest;
    union {
        const struct rkv_logged *put;
        const struct rkv_value_move *move;
    };
};

struct tree_work {
    struct step *steps; /* in key order */
    size_t count, capacity;
    enum rkv_status status;
    struct rkv_error error;
};

struct checkpoint_work {
    struct rkv_store *store;
    struct rkv_checkpoint *checkpoint;
    uint64_t step_count;
    _Atomic uint64_t steps_done;
    _Atomic unsigned next_tree;
    struct tree_work trees[RKV_TREES_MAX];
};

/* How far a tree has got. It is copied before each transaction, which may have to be done again. */
struct pass_place {
    bool flushed, finished;
    size_t next;
    bool appending; /* that step has been taken but for some of its appends */
    uint64_t reaped;
};

struct tree_pass {
    struct checkpoint_work *all;
    const struct tree_work *work;
    struct pass_place place;
    struct rkv_tree_edit edit;
};

void rkv_moves_free(struct rkv_list *moves)
{
    for (struct rkv_list *node; (node = rkv_list_take(moves));)
        free(RKV_CONTAINER(node, struct rkv_value_move, node));
}

/* ---- One step */

static struct rkv_bytes key_of(const struct step *step)
{
    return step->latest ? rkv_logged_key(step->latest)
                        : (struct rkv_bytes){step->move->key, step->move->key_bytes};
}

static enum rkv_status apply_move(struct rkv_tree_edit *edit, const struct step *step,
                                  const struct rkv_stored *old)
{
    if (!old || memcmp(&old->reference.extent, &step->move->from, sizeof step->move->from) != 0)
        return RKV_OK;
    struct rkv_stored moved = *old;
    moved.reference.extent = step->move->to;
    return rkv_tree_edit_store(edit, key_of(step), old, moved);
}

/* As many as the transaction has room for. */
static enum rkv_status apply_appends(struct tree_pass *pass, const struct rkv_effect *effect,
                                     const struct rkv_stored *old)
{
    const struct rkv_checkpoint *checkpoint = pass->all->checkpoint;
    struct rkv_stored longer = *old;
    struct rkv_appends appends = rkv_appends_begin(checkpoint->view, effect, old->reference.bytes);
    enum rkv_status status = RKV_OK;
    struct rkv_bytes added;
    do {
        pass->place.appending = rkv_appends_next(&appends, &added);
        if (pass->place.appending)
            status = rkv_tree_edit_append(&pass->edit, &longer.reference, added);
    } while (status == RKV_OK && pass->place.appending &&
             pass->edit.dirty_bytes < checkpoint->txn_bytes);
    return status == RKV_OK
               ? rkv_tree_edit_store(&pass->edit, rkv_logged_key(effect->latest), old, longer)
               : status;
}

static enum rkv_status take_step(struct tree_pass *pass, const struct step *step)
{
    const struct rkv_checkpoint *checkpoint = pass->all->checkpoint;
    struct rkv_tree_edit *edit = &pass->edit;
    struct rkv_bytes key = key_of(step);
    struct rkv_stored found;
    enum rkv_status status = rkv_tree_edit_find(edit, key, &found);
    if (status != RKV_OK && status != RKV_NOT_FOUND)
        return status;
    const struct rkv_stored *old = status == RKV_OK ? &found : NULL;
    if (!step->latest)
        return apply_move(edit, step, old);
    struct rkv_effect effect = {.latest = step->latest, .put = step->put};
    if (pass->place.appending)
        return old ? apply_appends(pass, &effect, old)
                   : rkv_txn_damaged(edit->txn, NULL, "a key has vanished", edit->error);

    struct rkv_resolved fresh;
    if (!rkv_resolve(checkpoint->view, key, &effect, old, &fresh) ||
        (fresh.stored.expiry_ms && fresh.stored.expiry_ms <= checkpoint->horizon_ms))
        return old ? rkv_tree_edit_remove(edit, key, old) : RKV_OK;
    if (step->put && fresh.stored.value.size > RKV_INDEXED_BYTES_MAX) {
        fresh.stored.form = RKV_FORM_EXTENT;
        fresh.stored.reference.extent = rkv_memtable_extent(checkpoint->memtable, step->put);
        fresh.stored.value = (struct rkv_bytes){0};
    }
    pass->place.appending = fresh.value_bytes > fresh.stored.reference.bytes;
    return rkv_tree_edit_store(edit, key, old, fresh.stored);
}

/* ---- One tree */

static void count_steps(struct checkpoint_work *all, uint64_t steps)
{
    uint64_t done = rkv_min(atomic_fetch_add(&all->steps_done, steps) + steps, all->step_count);
    unsigned progress = (unsigned)(done * RKV_PROGRESS_WHOLE / all->step_count);
    if (progress > *all->checkpoint->progress)
        *all->checkpoint->progress = progress;
}

static enum rkv_status do_a_little(struct tree_pass *pass)
{
    const struct rkv_checkpoint *checkpoint = pass->all->checkpoint;
    const struct tree_work *work = pass->work;
    struct pass_place *place = &pass->place;
    if (checkpoint->view->flushed && !place->flushed) {
        place->flushed = true;
        return rkv_tree_edit_flush(&pass->edit);
    }
    if (place->next < work->count) {
        if (place->next + PREFETCH_STEPS < work->count) {
            const char *record = (const void *)work->steps[place->next + PREFETCH_STEPS].latest;
            __builtin_prefetch(record);
            __builtin_prefetch(record ? record + 64 : NULL);
        }
        enum rkv_status status = take_step(pass, &work->steps[place->next]);
        if (!place->appending && ++place->next % PROGRESS_STEPS == 0)
            count_steps(pass->all, PROGRESS_STEPS);
        return status;
    }
    enum rkv_status status = place->reaped < checkpoint->reap_max
                                 ? rkv_tree_edit_reap(&pass->edit, checkpoint->horizon_ms)
                                 : RKV_NOT_FOUND;
    place->reaped += status == RKV_OK;
    place->finished = status == RKV_NOT_FOUND;
    return place->finished ? RKV_OK : status;
}

static enum rkv_status fill_transaction(struct rkv_txn *txn, void *context, struct rkv_error *error)
{
    struct tree_pass *pass = context;
    rkv_tree_edit_begin(&pass->edit, txn, error);
    enum rkv_status status = RKV_OK;
    while (status == RKV_OK && !pass->place.finished &&
           pass->edit.dirty_bytes < pass->all->checkpoint->txn_bytes)
        status = do_a_little(pass);
    return status == RKV_OK ? rkv_tree_edit_end(&pass->edit) : status;
}

static enum rkv_status apply_to_tree(struct checkpoint_work *all, unsigned number,
                                     struct rkv_error *error)
{
    struct rkv_checkpoint *checkpoint = all->checkpoint;
    struct rkv_tree *tree = &all->store->trees[number];
    struct tree_pass pass = {.all = all, .work = &all->trees[number]};
    struct rkv_tree_usage usage;
    enum rkv_status status = rkv_tree_measure(tree, &usage, error);
    pass.place.finished = status != RKV_OK || (!pass.work->count && !checkpoint->view->flushed &&
                                               usage.next_expiry_ms > checkpoint->horizon_ms);
    while (!pass.place.finished && (status == RKV_OK || status == RKV_BUSY)) {
        struct pass_place before = pass.place;
        status = rkv_tree_write(tree, fill_transaction, &pass, &pass.edit.state, error);
        if (status != RKV_OK)
            pass.place = before;
    }
    checkpoint->reaped += pass.place.reaped;
    rkv_tree_edit_close(&pass.edit);
    return status;
}

static void *apply_to_trees(void *argument)
{
    struct checkpoint_work *all = argument;
    for (unsigned i; (i = all->next_tree++) < all->store->manifest.trees;)
        all->trees[i].status = apply_to_tree(all, i, &all->trees[i].error);
    return NULL;
}

/* ---- Dealing the steps out */

static bool deal(struct checkpoint_work *all, struct step step)
{
    struct tree_work *work = &all->trees[rkv_tree_of(key_of(&step), all->store->manifest.trees)];
    if (work->count == work->capacity) {
        size_t capacity = work->capacity + work->capacity / 2 + 64;
        struct step *larger = reallocarray(work->steps, capacity, sizeof *larger);
        if (!larger)
            return false;
        work->steps = larger;
        work->capacity = capacity;
    }
    work->steps[work->count++] = step;
    all->step_count++;
    return true;
}

static int by_key(const void *left, const void *right)
{
    return rkv_bytes_compare(key_of(left), key_of(right));
}

/* Moves go among the effects, so that a page which has both is written once. */
static bool deal_all(struct checkpoint_work *all)
{
    const struct rkv_checkpoint *checkpoint = all->checkpoint;
    size_t count = 0, next = 0;
    RKV_LIST_EACH (node, checkpoint->moves)
        count++;
    struct step *moves = calloc(count + 1, sizeof *moves);
    if (!moves)
        return false;
    RKV_LIST_EACH (node, checkpoint->moves)
        moves[next++].move = RKV_CONTAINER(node, struct rkv_value_move, node);
    qsort(moves, count, sizeof *moves, by_key);

    struct rkv_view_cursor cursor;
    rkv_view_seek(checkpoint->view, (struct rkv_bytes){NULL, 0}, &cursor);
    bool dealt = true;
    next = 0;
    for (struct rkv_effect effect; dealt && rkv_view_next(&cursor, &effect);) {
        struct step step = {effect.latest, {effect.put}};
        while (dealt && next < count && by_key(&moves[next], &step) <= 0)
            dealt = deal(all, moves[next++]);
        dealt = dealt && deal(all, step);
    }
    while (dealt && next < count)
        dealt = deal(all, moves[next++]);
    free(moves);
    return dealt;
}

enum rkv_status rkv_checkpoint_apply(struct rkv_store *store, struct rkv_checkpoint *checkpoint,
                                     struct rkv_error *error)
{
    struct checkpoint_work all = {.store = store, .checkpoint = checkpoint};
    unsigned trees = store->manifest.trees;
    enum rkv_status status = RKV_OK;
    if (deal_all(&all)) {
        struct rkv_thread helpers[RKV_TREES_MAX] = {0};
        uint64_t threads =
            rkv_min(rkv_min(checkpoint->threads, trees), all.step_count / STEPS_PER_THREAD_MIN);
        /* Without a helper, the others do its share. */
        for (unsigned i = 1; i < threads; i++)
            (void)rkv_thread_start(&helpers[i], "rkv-checkpoint", apply_to_trees, &all, NULL);
        apply_to_trees(&all);
        for (unsigned i = 1; i < threads; i++)
            rkv_thread_join(&helpers[i]);
    } else {
        status = rkv_fail(error, RKV_NO_RESOURCES, "no memory for a checkpoint");
    }
    for (unsigned i = 0; i < trees; i++) {
        enum rkv_status outcome = all.trees[i].status;
        /* A failure that is worth another try must not hide one that is not. */
        if (outcome != RKV_OK &&
            (status == RKV_OK || status == RKV_FULL || status == RKV_NO_RESOURCES))
            status = rkv_fail(error, outcome, "%s", all.trees[i].error.text);
        free(all.trees[i].steps);
    }
    return status;
}
