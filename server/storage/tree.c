#include "server/storage/tree.h"

#include <endian.h>
#include <errno.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "common/base/text.h"
#include "server/runtime/thread.h"
#include "server/storage/guard.h"

/* A transaction that has stepped over this many items is reading in bulk. */
#define BULK_STEPS 256
#define BULK_READ_BYTES (256 * RKV_KIB)
/* Previews of LMDB 1.0 are numbered from here. */
#define LMDB_1_PATCH 70

const char *const rkv_database_names[RKV_DB_COUNT] = {"state",    "keys",     "suffixes",
                                                      "appended", "expiries", "usage"};
static const struct rkv_bytes state_key = {"state", 5};

struct rkv_tree_name rkv_tree_name(unsigned number)
{
    struct rkv_tree_name name;
    rkv_format(name.text, sizeof name.text, "%u.mdb", number);
    return name;
}

/* ---- Describing damage */

/* Gives the newest meta page, and the pages that it spans. */
static struct rkv_meta read_meta(const struct rkv_tree *tree, struct rkv_pages *pages)
{
    *pages = (struct rkv_pages){tree->map, tree->page_bytes, tree->map_bytes / tree->page_bytes};
    struct rkv_meta meta = rkv_pages_meta(pages, rkv_pages_newest_meta(pages));
    pages->count = rkv_min(pages->count - 1, meta.last_page) + 1;
    return meta;
}

struct diagnosis {
    const struct rkv_txn *txn;
    uint64_t offset;
    bool found;
};

static void look_near(void *context)
{
    struct diagnosis *diagnosis = context;
    const struct rkv_txn *txn = diagnosis->txn;
    struct rkv_pages pages;
    struct rkv_meta meta = read_meta(txn->tree, &pages);
    struct rkv_btree btree;
    diagnosis->found = rkv_pages_btree(&pages, &meta, rkv_database_names[txn->database], &btree) &&
                       !rkv_pages_check_path(&pages, &btree, txn->near, true,
                                             &(struct rkv_checked_path){0}, &diagnosis->offset);
}

static enum rkv_status damaged_at(const struct rkv_tree *tree, uint64_t offset, const char *what,
                                  struct rkv_error *error)
{
    char text[RKV_ERROR_BYTES];
    rkv_format(text, sizeof text, "%s" RKV_SALVAGE, what);
    return rkv_file_damaged(error, tree->folder, tree->name.text, offset, text);
}

bool rkv_txn_maps(const struct rkv_txn *txn, const void *address)
{
    return txn->tree->map && (uintptr_t)address - (uintptr_t)txn->tree->map < txn->tree->map_bytes;
}

enum rkv_status rkv_txn_damaged(struct rkv_txn *txn, const void *address, const char *what,
                                struct rkv_error *error)
{
    if (rkv_txn_maps(txn, address))
        return damaged_at(txn->tree, (uintptr_t)address - (uintptr_t)txn->tree->map, what, error);
    struct diagnosis diagnosis = {.txn = txn};
    if (txn->tree->map && rkv_guard(look_near, &diagnosis) && diagnosis.found)
        return damaged_at(txn->tree, diagnosis.offset, what, error);
    rkv_fail(error, RKV_CORRUPT, "%s/%s is damaged: %s" RKV_SALVAGE, txn->tree->folder->path,
             txn->tree->name.text, what);
    return RKV_CORRUPT;
}

static enum rkv_status judge(struct rkv_txn *txn, int code, struct rkv_error *error)
{
    const struct rkv_folder *folder = txn->tree->folder;
    uint64_t total_bytes;
    uint64_t free_bytes;
    if (code == 0)
        return RKV_OK;
    /* LMDB reports a write that ran out of room half way as EIO. */
    if (code == EIO && rkv_folder_space(folder, &total_bytes, &free_bytes) == 0 &&
        free_bytes < 64 * RKV_KIB)
        code = ENOSPC;
    if (code > 0)
        return rkv_file_fail(error, code, "use", folder, txn->tree->name.text);
    if (code == MDB_INVALID || code == MDB_VERSION_MISMATCH)
        return damaged_at(txn->tree, 0, "one of its two meta pages is not LMDB 0.9's", error);
    if (code != MDB_MAP_FULL && code != MDB_PANIC && code != MDB_READERS_FULL &&
        code != MDB_TXN_FULL)
        return rkv_txn_damaged(txn, NULL, mdb_strerror(code), error);
    txn->map_full = code == MDB_MAP_FULL;
    rkv_fail(error, RKV_IO, "use %s/%s: %s", folder->path, txn->tree->name.text,
             mdb_strerror(code));
    return RKV_IO;
}

static void on_assertion(MDB_env *env, const char *message)
{
    (void)env;
    (void)message;
    rkv_guard_escape();
}

/* ---- Transactions */

static enum rkv_status begin(struct rkv_tree *tree, unsigned flags, struct rkv_txn *txn,
                             struct rkv_error *error)
{
    rkv_lock(&tree->mutex);
    while (tree->growing)
        rkv_wait(&tree->changed, &tree->mutex);
    tree->transactions++;
    rkv_unlock(&tree->mutex);
    *txn = (struct rkv_txn){.tree = tree};
    /* Without an environment, a failure to move the map has closed it. */
    int code = tree->env ? mdb_txn_begin(tree->env, NULL, flags, &txn->handle) : MDB_PANIC;
    enum rkv_status status = judge(txn, code, error);
    if (status != RKV_OK)
        rkv_txn_end(txn);
    return status;
}

enum rkv_status rkv_txn_begin(struct rkv_tree *tree, struct rkv_txn *txn, struct rkv_error *error)
{
    return begin(tree, MDB_RDONLY, txn, error);
}

void rkv_txn_make_long(struct rkv_txn *txn)
{
    rkv_lock(&txn->tree->mutex);
    txn->is_long = true;
    txn->tree->long_transactions++;
    rkv_unlock(&txn->tree->mutex);
}

static void close_cursors(struct rkv_txn *txn)
{
    for (size_t i = 0; i < RKV_DB_COUNT; i++) {
        if (txn->cursors[i])
            mdb_cursor_close(txn->cursors[i]);
        txn->cursors[i] = NULL;
    }
}

void rkv_txn_end(struct rkv_txn *txn)
{
    struct rkv_tree *tree = txn->tree;
    if (!tree)
        return;
    close_cursors(txn);
    if (txn->handle)
        mdb_txn_abort(txn->handle);
    txn->handle = NULL;
    txn->tree = NULL;
    rkv_lock(&tree->mutex);
    tree->transactions--;
    tree->long_transactions -= txn->is_long;
    if (tree->growing || txn->is_long)
        rkv_wake_all(&tree->changed);
    rkv_unlock(&tree->mutex);
}

struct guarded {
    struct rkv_txn *txn;
    rkv_txn_step *step;
    void *context;
    struct rkv_error *error;
    enum rkv_status status;
};

static void run_guarded(void *context)
{
    struct guarded *call = context;
    call->status = call->step(call->txn, call->context, call->error);
}

enum rkv_status rkv_txn_run(struct rkv_txn *txn, rkv_txn_step *step, void *context,
                            struct rkv_error *error)
{
    struct guarded call = {txn, step, context, error, RKV_OK};
    if (rkv_guard(run_guarded, &call))
        return call.status;
    return rkv_txn_damaged(txn, NULL, "a page is malformed or cannot be read", error);
}

enum rkv_status rkv_tree_read(struct rkv_tree *tree, rkv_txn_step *step, void *context,
                              struct rkv_error *error)
{
    struct rkv_txn txn;
    enum rkv_status status = rkv_txn_begin(tree, &txn, error);
    if (status == RKV_OK)
        status = rkv_txn_run(&txn, step, context, error);
    rkv_txn_end(&txn);
    return status;
}

static int open_cursor(struct rkv_txn *txn, enum rkv_database database)
{
    if (txn->cursors[database])
        return 0;
    return mdb_cursor_open(txn->handle, txn->tree->databases[database], &txn->cursors[database]);
}

/* A walk that reads its pages one at a time waits for the device at each. Pages are not in key
 * order, but a long walk comes to their neighbours sooner or later. */
static void read_around(struct rkv_txn *txn, const void *address)
{
    uintptr_t window = ((uintptr_t)address - (uintptr_t)txn->tree->map) / BULK_READ_BYTES;
    if (++txn->steps < BULK_STEPS || window == txn->window || !rkv_txn_maps(txn, address))
        return;
    txn->window = window;
    rkv_file_read_ahead(txn->tree->fd, window * BULK_READ_BYTES, BULK_READ_BYTES);
}

enum rkv_status rkv_txn_move(struct rkv_txn *txn, enum rkv_database database, MDB_cursor_op move,
                             MDB_val *key, MDB_val *value, struct rkv_error *error)
{
    txn->database = database;
    int code = open_cursor(txn, database);
    if (!code)
        code = mdb_cursor_get(txn->cursors[database], key, value, move);
    if (!code && move == MDB_NEXT)
        read_around(txn, key->mv_data);
    return code == MDB_NOTFOUND ? RKV_NOT_FOUND : judge(txn, code, error);
}

/* ---- Writing */

static enum rkv_status audit(struct rkv_tree *tree, const struct rkv_meta *meta,
                             struct rkv_error *error)
{
    uint64_t offset = 0;
    /* In the tree, so that it is freed even if the guard cuts this short. */
    free(tree->seen_pages);
    tree->seen_pages = calloc(tree->pages.count / 8 + 1, 1);
    if (!tree->seen_pages)
        return rkv_fail(error, RKV_NO_RESOURCES, "no memory to verify the index");
    if (meta->last_page >= tree->pages.count ||
        !rkv_pages_audit(&tree->pages, meta, tree->seen_pages, &offset))
        return damaged_at(tree, offset, "a page is malformed, or is used twice", error);
    return RKV_OK;
}

/* LMDB writes over whatever its list of free pages names. That list is trusted if it is as the last
 * commit left it, or if it accounts for every page. */
static enum rkv_status check_own_pages(struct rkv_txn *txn, void *context, struct rkv_error *error)
{
    (void)context;
    struct rkv_tree *tree = txn->tree;
    struct rkv_meta meta = read_meta(tree, &tree->pages);
    if (tree->own_sum && tree->own_sum != rkv_pages_own_sum(&tree->pages, &meta))
        return damaged_at(tree, 0, "LMDB's meta page or its list of free pages has changed", error);
    memset(tree->paths, 0, sizeof tree->paths);
    for (size_t i = 0; i < RKV_DB_COUNT; i++)
        if (!rkv_pages_btree(&tree->pages, &meta, rkv_database_names[i], &tree->btrees[i]))
            return damaged_at(tree, 0, "a database is missing", error);
    return tree->own_sum ? RKV_OK : audit(tree, &meta, error);
}

static enum rkv_status sum_own_pages(struct rkv_txn *txn, void *context, struct rkv_error *error)
{
    (void)context, (void)error;
    struct rkv_meta meta = read_meta(txn->tree, &txn->tree->pages);
    txn->tree->own_sum = rkv_pages_own_sum(&txn->tree->pages, &meta);
    return RKV_OK;
}

/* LMDB copies the pages on the way to a key, and a delete may merge them with their neighbours. */
static enum rkv_status check_path(struct rkv_txn *txn, enum rkv_database database, MDB_val key,
                                  bool deletes, struct rkv_error *error)
{
    struct rkv_tree *tree = txn->tree;
    uint64_t offset;
    txn->database = database;
    if (!tree->map || rkv_pages_check_path(&tree->pages, &tree->btrees[database], rkv_from_mdb(key),
                                           deletes, &tree->paths[database], &offset))
        return judge(txn, open_cursor(txn, database), error);
    return damaged_at(tree, offset, "a page is malformed", error);
}

enum rkv_status rkv_txn_put(struct rkv_txn *txn, enum rkv_database database, MDB_val *key,
                            MDB_val *value, unsigned flags, struct rkv_error *error)
{
    enum rkv_status status = check_path(txn, database, *key, false, error);
    if (status != RKV_OK)
        return status;
    return judge(txn, mdb_cursor_put(txn->cursors[database], key, value, flags), error);
}

enum rkv_status rkv_txn_delete(struct rkv_txn *txn, enum rkv_database database, MDB_val key,
                               struct rkv_error *error)
{
    enum rkv_status status = check_path(txn, database, key, true, error);
    return status == RKV_OK ? judge(txn, mdb_cursor_del(txn->cursors[database], 0), error) : status;
}

enum rkv_status rkv_txn_empty(struct rkv_txn *txn, struct rkv_error *error)
{
    struct rkv_tree *tree = txn->tree;
    struct rkv_meta meta = read_meta(tree, &tree->pages);
    /* LMDB frees whatever the branches name. */
    enum rkv_status status = audit(tree, &meta, error);
    close_cursors(txn);
    for (size_t i = RKV_DB_STATE + 1; i < RKV_DB_COUNT && status == RKV_OK; i++) {
        status = judge(txn, mdb_drop(txn->handle, tree->databases[i], 0), error);
        tree->btrees[i] = (struct rkv_btree){.root = UINT64_MAX};
    }
    return status;
}

static enum rkv_status commit(struct rkv_txn *txn, struct rkv_error *error)
{
    close_cursors(txn);
    int code = mdb_txn_commit(txn->handle);
    txn->handle = NULL;
    return judge(txn, code, error);
}

static enum rkv_status commit_with_state(struct rkv_txn *txn, void *context,
                                         struct rkv_error *error)
{
    struct rkv_tree_state *state = context;
    state->sequence++;
    state->sum = rkv_sum_of_rest(state, sizeof *state, 0);
    MDB_val key = rkv_to_mdb(state_key);
    MDB_val value = {sizeof *state, state};
    enum rkv_status status = rkv_txn_put(txn, RKV_DB_STATE, &key, &value, 0, error);
    return status == RKV_OK ? commit(txn, error) : status;
}

enum rkv_status rkv_tree_write(struct rkv_tree *tree, rkv_txn_step *step, void *context,
                               struct rkv_tree_state *state, struct rkv_error *error)
{
    struct rkv_txn txn;
    enum rkv_status status = begin(tree, 0, &txn, error);
    if (status == RKV_OK)
        status = rkv_txn_run(&txn, check_own_pages, NULL, error);
    if (status == RKV_OK)
        status = rkv_txn_run(&txn, step, context, error);
    if (status == RKV_OK)
        status = rkv_txn_run(&txn, commit_with_state, state, error);
    if (status == RKV_OK) {
        tree->state = *state;
        tree->own_sum = 0;
        status = rkv_txn_run(&txn, sum_own_pages, NULL, error);
    }
    rkv_txn_end(&txn);
    free(tree->seen_pages);
    tree->seen_pages = NULL;
    if (!txn.map_full)
        return status;
    status = rkv_tree_grow(tree, 2 * tree->map_bytes, error);
    return status == RKV_OK ? RKV_BUSY : status;
}

/* ---- The environment */

/* Reads the state, whose address also shows where LMDB has put the map. */
static enum rkv_status read_state(struct rkv_txn *txn, void *context, struct rkv_error *error)
{
    struct rkv_tree *tree = txn->tree;
    struct rkv_tree_state *state = context;
    MDB_val key = {0};
    MDB_val value = {0};
    MDB_envinfo facts;
    RKV_ASSERT(mdb_env_info(tree->env, &facts) == 0);
    tree->map_bytes = facts.me_mapsize;
    enum rkv_status status = rkv_txn_move(txn, RKV_DB_STATE, MDB_FIRST, &key, &value, error);
    if (status == RKV_NOT_FOUND)
        return rkv_txn_damaged(txn, NULL, "the state record is missing", error);
    if (status != RKV_OK)
        return status;
    tree->map = rkv_pages_map(key.mv_data, tree->page_bytes);
    if (value.mv_size == sizeof *state)
        memcpy(state, value.mv_data, sizeof *state);
    if (!tree->map || value.mv_size != sizeof *state ||
        !rkv_bytes_equal(rkv_from_mdb(key), state_key) ||
        state->sum != rkv_sum_of_rest(state, sizeof *state, 0))
        return rkv_txn_damaged(txn, key.mv_data, "the state record fails its checksum", error);
    return RKV_OK;
}

void rkv_tree_evict_long(struct rkv_tree *tree)
{
    rkv_lock(&tree->mutex);
    tree->crowded = true;
    while (tree->long_transactions)
        rkv_wait(&tree->changed, &tree->mutex);
    tree->crowded = false;
    rkv_unlock(&tree->mutex);
}

static enum rkv_status move_map(struct rkv_txn *txn, void *context, struct rkv_error *error)
{
    struct rkv_tree *tree = txn->tree;
    struct rkv_tree_state state;
    tree->map = NULL;
    int code = mdb_env_set_mapsize(tree->env, *(uint64_t *)context);
    if (code) {
        mdb_env_close(tree->env);
        tree->env = NULL;
        return rkv_fail_errno(error, RKV_IO, code, "remap %s/%s", tree->folder->path,
                              tree->name.text);
    }
    code = mdb_txn_begin(tree->env, NULL, MDB_RDONLY, &txn->handle);
    return code ? judge(txn, code, error) : read_state(txn, &state, error);
}

enum rkv_status rkv_tree_grow(struct rkv_tree *tree, uint64_t map_bytes, struct rkv_error *error)
{
    map_bytes = rkv_round_up(map_bytes, RKV_MIB);
    if (map_bytes <= tree->map_bytes)
        return RKV_OK;
    /* LMDB unmaps first and cannot go back, so see beforehand that there is address space. */
    void *trial = mmap(NULL, map_bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (trial == MAP_FAILED)
        return rkv_fail_errno(error, RKV_NO_RESOURCES, errno,
                              "map %s of %s/%s (is ulimit -v too low?)",
                              rkv_size_text(map_bytes).text, tree->folder->path, tree->name.text);
    RKV_ASSERT(munmap(trial, map_bytes) == 0);

    rkv_tree_evict_long(tree);
    rkv_lock(&tree->mutex);
    tree->growing = true;
    while (tree->transactions)
        rkv_wait(&tree->changed, &tree->mutex);
    tree->transactions++;
    rkv_unlock(&tree->mutex);

    struct rkv_txn txn = {.tree = tree};
    enum rkv_status status = rkv_txn_run(&txn, move_map, &map_bytes, error);
    rkv_txn_end(&txn);

    rkv_lock(&tree->mutex);
    tree->growing = false;
    rkv_wake_all(&tree->changed);
    rkv_unlock(&tree->mutex);
    return status;
}

struct tree_opening {
    bool creating;
    uint64_t map_bytes;
};

static enum rkv_status open_environment(struct rkv_txn *txn, void *context, struct rkv_error *error)
{
    const struct tree_opening *opening = context;
    struct rkv_tree *tree = txn->tree;
    bool creating = opening->creating;
    char path[RKV_PATH_BYTES];
    rkv_format(path, sizeof path, "%s/%s", tree->folder->path, tree->name.text);
    /* Otherwise the kernel reads hundreds of pages around each one that a get needs. */
    unsigned flags = MDB_NOTLS | MDB_NORDAHEAD | MDB_NOSUBDIR;
    MDB_stat sizes = {0};
    int code = mdb_env_create(&tree->env);
    if (!code)
        code = mdb_env_set_assert(tree->env, on_assertion);
    if (!code)
        code = mdb_env_set_maxdbs(tree->env, RKV_DB_COUNT);
    if (!code)
        code = mdb_env_set_mapsize(tree->env, opening->map_bytes);
    if (!code)
        code = mdb_env_open(tree->env, path, flags, 0600);
    if (!code)
        code = mdb_env_get_fd(tree->env, &tree->fd);
    if (!code)
        code = mdb_env_stat(tree->env, &sizes);
    tree->page_bytes = sizes.ms_psize;
    if (!code)
        code = mdb_txn_begin(tree->env, NULL, creating ? 0 : MDB_RDONLY, &txn->handle);
    for (size_t i = 0; i < RKV_DB_COUNT && !code; i++)
        code = mdb_dbi_open(txn->handle, rkv_database_names[i], creating ? MDB_CREATE : 0,
                            &tree->databases[i]);
    if (code)
        return judge(txn, code, error);
    return creating ? commit_with_state(txn, &tree->state, error) : commit(txn, error);
}

static enum rkv_status ready_files(struct rkv_tree *tree, bool creating, uint64_t *file_bytes,
                                   struct rkv_error *error)
{
    /* LMDB would make a new environment of a missing or empty file. */
    int fd;
    int code =
        rkv_file_open(tree->folder, tree->name.text, creating ? O_RDWR | O_CREAT : O_RDONLY, &fd);
    if (!code)
        code = rkv_file_size(fd, file_bytes);
    rkv_file_close(&fd);
    if (code && code != ENOENT)
        return rkv_file_fail(error, code, "open", tree->folder, tree->name.text);
    if (!creating && *file_bytes == 0)
        return damaged_at(tree, 0, "it is missing or empty", error);
    /* LMDB maps its lock file unwritten, and would fault if the disk had no room for it. */
    char lock[sizeof tree->name + 8];
    rkv_format(lock, sizeof lock, "%s-lock", tree->name.text);
    code = rkv_file_open(tree->folder, lock, O_RDWR | O_CREAT, &fd);
    if (!code)
        code = rkv_file_reserve(fd, 0, 8 * RKV_KIB);
    rkv_file_close(&fd);
    return code && code != EOPNOTSUPP ? rkv_file_fail(error, code, "create", tree->folder, lock)
                                      : RKV_OK;
}

enum rkv_status rkv_tree_open(struct rkv_tree *tree, const struct rkv_folder *folder,
                              const struct rkv_manifest *manifest, unsigned number,
                              uint64_t map_bytes_min, struct rkv_error *error)
{
    const struct rkv_tree_seal *seal = &manifest->seals[number];
    *tree = (struct rkv_tree){.folder = folder,
                              .name = rkv_tree_name(number),
                              .state.salt = manifest->salt,
                              .transactions = 1};
    rkv_mutex_init(&tree->mutex);
    rkv_condition_init(&tree->changed);
    rkv_guard_install();

    /* The library may have been upgraded since the build. */
    int major, minor, patch;
    mdb_version(&major, &minor, &patch);
    if (major != 0 || minor != 9 || patch >= LMDB_1_PATCH)
        return rkv_fail(error, RKV_UNSUPPORTED,
                        "this kvserver runs with LMDB %d.%d.%d, but data directories have the file "
                        "format of LMDB 0.9; install that. Nothing is wrong with %s",
                        major, minor, patch, folder->path);

    uint64_t file_bytes = 0;
    enum rkv_status status = ready_files(tree, !seal->sequence, &file_bytes, error);
    if (status != RKV_OK)
        return status;
    struct tree_opening opening = {!seal->sequence,
                                   rkv_round_up(rkv_max(2 * file_bytes, map_bytes_min), RKV_MIB)};
    struct rkv_txn txn = {.tree = tree};
    status = rkv_txn_run(&txn, open_environment, &opening, error);
    rkv_txn_end(&txn);
    if (status == RKV_OK)
        status = rkv_tree_read(tree, read_state, &tree->state, error);
    if (status != RKV_OK)
        return status;
    if (tree->state.salt != manifest->salt || tree->state.sequence < seal->sequence)
        return damaged_at(tree, 0, "it is older than the manifest, or another directory's", error);
    /* If it is newer, a crash came during a checkpoint. */
    tree->own_sum = tree->state.sequence == seal->sequence ? seal->sum : 0;
    return RKV_OK;
}

void rkv_tree_close(struct rkv_tree *tree)
{
    if (tree->env)
        mdb_env_close(tree->env);
    tree->env = NULL;
}

static enum rkv_status measure(struct rkv_txn *txn, void *context, struct rkv_error *error)
{
    const struct rkv_tree *tree = txn->tree;
    struct rkv_tree_usage *usage = context;
    MDB_envinfo facts;
    RKV_ASSERT(mdb_env_info(tree->env, &facts) == 0);
    *usage = (struct rkv_tree_usage){
        .end_bytes = (facts.me_last_pgno + 1) * tree->page_bytes,
        .keys = tree->state.keys,
        .charge = tree->state.charge,
        .long_bytes = tree->state.long_bytes,
        .next_expiry_ms = UINT64_MAX,
    };
    uint64_t entries = 0;
    for (size_t i = 0; i < RKV_DB_COUNT; i++) {
        MDB_stat sizes;
        int code = mdb_stat(txn->handle, tree->databases[i], &sizes);
        if (code)
            return judge(txn, code, error);
        usage->used_bytes += tree->page_bytes * (sizes.ms_branch_pages + sizes.ms_leaf_pages +
                                                 sizes.ms_overflow_pages);
        entries += i == RKV_DB_KEYS || i == RKV_DB_SUFFIXES ? sizes.ms_entries : 0;
    }
    /* A damaged description could make a whole database look empty. */
    if (entries != tree->state.entries)
        return rkv_txn_damaged(txn, NULL, "its two counts of keys differ", error);
    MDB_val key;
    MDB_val value;
    enum rkv_status status = rkv_txn_move(txn, RKV_DB_KEYS, MDB_FIRST, &key, &value, error);
    if (status == RKV_NOT_FOUND && usage->keys)
        return rkv_txn_damaged(txn, NULL, "its keys cannot be found", error);
    if (status != RKV_OK && status != RKV_NOT_FOUND)
        return status;
    status = rkv_txn_move(txn, RKV_DB_EXPIRIES, MDB_FIRST, &key, &value, error);
    if (status == RKV_OK) {
        memcpy(&usage->next_expiry_ms, key.mv_data, sizeof usage->next_expiry_ms);
        usage->next_expiry_ms = be64toh(usage->next_expiry_ms);
    }
    return status == RKV_NOT_FOUND ? RKV_OK : status;
}

enum rkv_status rkv_tree_measure(struct rkv_tree *tree, struct rkv_tree_usage *usage,
                                 struct rkv_error *error)
{
    return rkv_tree_read(tree, measure, usage, error);
}
