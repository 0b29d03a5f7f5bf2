#include "server/storage/segment.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/resource.h>

#include "common/base/text.h"
#include "server/runtime/thread.h"

#define ID_DIGITS 16
#define FILES_MIN 16
#define FILES_MAX 16384

struct rkv_segment_set {
    const struct rkv_directory *directory;
    bool writable;
    uint64_t log_bytes_max, files_max;
    _Atomic uint64_t read_bytes;

    pthread_mutex_t mutex;    /* guards the rest, and the set's own members of each segment */
    struct rkv_segment **all; /* in order of id */
    size_t count, capacity;
    struct rkv_list pool, idle; /* oldest first */
    uint64_t pool_count, open_files;
    uint64_t checkpointed, moves; /* as of the last count */
    bool counted, keeps_all, sweep_is_due;
    struct rkv_segment_figures figures;
};

static struct rkv_segment *segment_of(struct rkv_list *node)
{
    return RKV_CONTAINER(node, struct rkv_segment, node);
}

struct rkv_segment_name rkv_segment_name(const struct rkv_segment *segment)
{
    struct rkv_segment_name name;
    rkv_format(name.text, sizeof name.text, "%016lx.%s", segment->id,
               segment->missing  ? "*"
               : segment->is_log ? "log"
                                 : "val");
    return name;
}

/* 0 if it is no segment's name. */
static uint64_t parse_name(const char *name, bool *is_log)
{
    if (strspn(name, "0123456789abcdef") != ID_DIGITS)
        return 0;
    *is_log = strcmp(name + ID_DIGITS, ".log") == 0;
    return *is_log || strcmp(name + ID_DIGITS, ".val") == 0 ? strtoull(name, NULL, 16) : 0;
}

bool rkv_is_segment_name(const char *name)
{
    bool is_log;
    return parse_name(name, &is_log);
}

uint64_t rkv_segment_files_max(void)
{
    struct rlimit files;
    RKV_ASSERT(getrlimit(RLIMIT_NOFILE, &files) == 0);
    return rkv_min(rkv_max(files.rlim_cur / 16, FILES_MIN), FILES_MAX);
}

/* ---- The table. All of these need the mutex. */

static size_t first_from(const struct rkv_segment_set *set, uint64_t id)
{
    size_t low = 0;
    for (size_t high = set->count; low < high;) {
        size_t middle = low + (high - low) / 2;
        if (set->all[middle]->id < id)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

/* Adds a copy of `model` at `place`. NULL if there is no memory. */
static struct rkv_segment *add(struct rkv_segment_set *set, size_t place, struct rkv_segment model)
{
    if (set->count == set->capacity) {
        size_t capacity = 2 * set->capacity + 64;
        struct rkv_segment **larger = reallocarray(set->all, capacity, sizeof(void *));
        if (!larger)
            return NULL;
        set->all = larger;
        set->capacity = capacity;
    }
    struct rkv_segment *segment = malloc(sizeof *segment);
    if (!segment)
        return NULL;
    *segment = model;
    segment->set = set;
    segment->fd = -1;
    rkv_list_init(&segment->node);
    memmove(set->all + place + 1, set->all + place, (set->count++ - place) * sizeof(void *));
    set->all[place] = segment;
    set->figures.next_id = rkv_max(set->figures.next_id, segment->id + 1);
    set->figures.file_bytes += segment->bytes;
    return segment;
}

static void close_idle_file(struct rkv_segment *segment)
{
    rkv_list_remove(&segment->node);
    segment->set->open_files -= segment->fd >= 0;
    rkv_file_close(&segment->fd);
}

/* Whether the index has had its say on all that the segment holds. */
static bool is_settled(const struct rkv_segment *segment)
{
    const struct rkv_segment_set *set = segment->set;
    return set->counted && !segment->writers && segment->needed_until <= set->checkpointed &&
           segment->moves <= set->moves;
}

/* What the collector could gain from it. It does not try again for what it could not move. */
static uint64_t garbage_in(const struct rkv_segment *segment)
{
    bool stuck = segment->tried_bytes && segment->live_bytes > segment->tried_bytes / 2;
    if (!is_settled(segment) || !segment->live_bytes || stuck || segment->set->keeps_all)
        return 0;
    return rkv_minus(segment->bytes, rkv_round_up(segment->live_bytes, RKV_LOG_BLOCK_BYTES));
}

static void add_up(struct rkv_segment_set *set)
{
    struct rkv_segment_figures *figures = &set->figures;
    figures->live_bytes = figures->garbage_bytes = figures->collected_bytes = 0;
    figures->has_sparse = false;
    for (size_t i = 0; i < set->count; i++) {
        const struct rkv_segment *segment = set->all[i];
        uint64_t garbage = garbage_in(segment);
        figures->live_bytes += segment->live_bytes;
        figures->garbage_bytes += garbage;
        figures->has_sparse |= garbage && garbage >= segment->bytes / 8;
        if (segment->tried_bytes && segment->moves > set->moves)
            figures->collected_bytes += segment->bytes;
    }
    figures->changes++;
}

/* Segments grow with the data, so that there are never very many. */
static uint64_t usual_bytes(const struct rkv_segment_set *set)
{
    uint64_t bytes = rkv_min(set->figures.live_bytes / 256, set->log_bytes_max / 8);
    return rkv_round_up(rkv_max(bytes, set->log_bytes_max / 64), RKV_SEGMENT_BYTES_MIN);
}

/* ---- Opening */

struct segment_listing {
    struct rkv_segment_set *set;
    const struct rkv_folder *folder;
    int code;
};

static bool list_file(void *context, const char *name)
{
    struct segment_listing *listing = context;
    struct rkv_segment found = {.folder = listing->folder};
    uint64_t bytes = 0;
    found.id = parse_name(name, &found.is_log);
    listing->code = found.id ? rkv_file_size_of(listing->folder, name, &bytes) : 0;
    found.bytes = bytes;
    if (found.id && !listing->code && !add(listing->set, listing->set->count, found))
        listing->code = ENOMEM;
    return !listing->code;
}

static int by_id(const void *left, const void *right)
{
    uint64_t a = (*(struct rkv_segment *const *)left)->id;
    uint64_t b = (*(struct rkv_segment *const *)right)->id;
    return (a > b) - (a < b);
}

enum rkv_status rkv_segment_set_open(const struct rkv_directory *directory, bool writable,
                                     uint64_t log_bytes, uint64_t first_id,
                                     struct rkv_segment_set **set, struct rkv_error *error)
{
    struct rkv_segment_set *made = *set = calloc(1, sizeof *made);
    if (!made)
        return rkv_fail(error, RKV_NO_RESOURCES, "no memory for the list of segments");
    made->directory = directory;
    made->writable = writable;
    made->log_bytes_max = log_bytes;
    made->files_max = rkv_segment_files_max();
    made->figures.next_id = rkv_max(first_id, 1);
    rkv_mutex_init(&made->mutex);
    rkv_list_init(&made->pool);
    rkv_list_init(&made->idle);
    for (unsigned i = 0; i < directory->entered_count; i++) {
        struct segment_listing listing = {made, &directory->drives[i].segments, 0};
        int code =
            listing.folder->fd < 0 ? 0 : rkv_folder_each(listing.folder, list_file, &listing);
        if (code || listing.code)
            return rkv_file_fail(error, code ? code : listing.code, "list", listing.folder, "");
    }
    if (made->count)
        qsort(made->all, made->count, sizeof(void *), by_id);
    return RKV_OK;
}

void rkv_segment_set_close(struct rkv_segment_set *set)
{
    if (!set)
        return;
    for (size_t i = 0; i < set->count; i++) {
        rkv_file_close(&set->all[i]->fd);
        free(set->all[i]);
    }
    for (struct rkv_list *node; (node = rkv_list_take(&set->pool));)
        free(segment_of(node));
    free(set->all);
    free(set);
}

/* ---- Writing */

/* The mutex is held. NULL if the pool is empty. */
static struct rkv_segment *largest_in_pool(struct rkv_segment_set *set)
{
    struct rkv_segment *largest = NULL;
    RKV_LIST_EACH (node, &set->pool)
        if (!largest || segment_of(node)->bytes >= largest->bytes)
            largest = segment_of(node);
    return largest;
}

static struct rkv_segment *take_from_pool(struct rkv_segment_set *set, struct rkv_segment_wish wish,
                                          const struct rkv_folder *folder)
{
    rkv_lock(&set->mutex);
    struct rkv_segment *taken = NULL;
    /* The one file that the collector counts on is only for a disk that is full. */
    const struct rkv_segment *kept = folder || wish.claim ? largest_in_pool(set) : NULL;
    uint64_t left = folder ? rkv_max(wish.claim, RKV_CLAIM_LOG) : wish.claim;
    RKV_LIST_EACH (node, &set->pool) {
        struct rkv_segment *file = segment_of(node);
        if (set->pool_count <= left || file == kept || file->bytes < wish.bytes_min ||
            (folder && (file->folder != folder || file->bytes < wish.bytes / 2 ||
                        file->bytes > 2 * wish.bytes)))
            continue;
        rkv_list_remove(node);
        set->pool_count--;
        set->figures.log_bytes -= file->bytes;
        set->figures.file_bytes -= file->bytes;
        taken = file;
        break;
    }
    rkv_unlock(&set->mutex);
    return taken;
}

/* Frees `old`, and makes its file the new segment's. */
static int rename_file(struct rkv_segment *old, struct rkv_segment *made)
{
    made->folder = old->folder;
    made->bytes = old->bytes;
    made->reused = true;
    int code =
        rkv_file_rename(old->folder, rkv_segment_name(old).text, rkv_segment_name(made).text);
    free(old);
    return code;
}

static int make_file(struct rkv_segment *made, const struct rkv_folder *folder, uint64_t bytes)
{
    struct rkv_segment_name name = rkv_segment_name(made);
    made->folder = folder;
    made->bytes = bytes;
    int fd;
    int code = rkv_file_open(folder, name.text, O_WRONLY | O_CREAT | O_EXCL, &fd);
    if (code)
        return code;
    code = rkv_file_reserve(fd, 0, bytes);
    if (code == EOPNOTSUPP)
        code = rkv_file_truncate(fd, bytes);
    rkv_file_close(&fd);
    if (code)
        (void)rkv_file_remove(folder, name.text); /* a leftover is dropped at the next start */
    return code;
}

static bool is_full(int code)
{
    return code == ENOSPC || code == EDQUOT;
}

static int find_file(struct rkv_segment_set *set, struct rkv_segment_wish wish,
                     struct rkv_segment *made)
{
    const struct rkv_directory *directory = set->directory;
    int code = ENOSPC;
    for (unsigned i = 0; i < directory->entered_count && is_full(code); i++) {
        const struct rkv_folder *folder =
            &directory->drives[(wish.drive + i) % directory->entered_count].segments;
        struct rkv_segment *old = take_from_pool(set, wish, folder);
        code = old ? rename_file(old, made) : make_file(made, folder, wish.bytes);
    }
    struct rkv_segment *old = is_full(code) ? take_from_pool(set, wish, NULL) : NULL;
    if (old)
        return rename_file(old, made);
    for (unsigned i = 0; i < directory->entered_count && is_full(code) && !wish.is_log; i++)
        code = make_file(made, &directory->drives[i].segments, wish.bytes_min);
    return code;
}

static enum rkv_status create(struct rkv_segment_set *set, struct rkv_segment_wish wish,
                              struct rkv_segment **segment, struct rkv_error *error)
{
    wish.bytes_min = rkv_round_up(wish.bytes_min, RKV_LOG_BLOCK_BYTES);
    wish.bytes = rkv_round_up(rkv_max(wish.bytes, wish.bytes_min), RKV_LOG_BLOCK_BYTES);
    struct rkv_segment made = {
        .is_log = wish.is_log, .writers = 1, .folder = &set->directory->drives[0].segments};
    rkv_lock(&set->mutex);
    made.id = set->figures.next_id++;
    rkv_unlock(&set->mutex);

    struct rkv_segment_name name = rkv_segment_name(&made);
    int fd = -1, code = find_file(set, wish, &made);
    if (!code)
        code = rkv_file_open(made.folder, name.text, O_PATH, &fd);
    if (!code)
        code = rkv_file_inode(fd, &made.inode);
    rkv_file_close(&fd);
    if (code)
        return rkv_file_fail(error, code, "create", made.folder, name.text);
    if ((code = rkv_folder_sync(made.folder))) {
        enum rkv_status status = rkv_file_fail(error, code, "sync", made.folder, "");
        return status == RKV_FULL ? status : RKV_OUTCOME_UNKNOWN;
    }
    rkv_lock(&set->mutex);
    *segment = add(set, first_from(set, made.id), made);
    set->figures.log_bytes += *segment && made.is_log ? made.bytes : 0;
    rkv_unlock(&set->mutex);
    return *segment ? RKV_OK : rkv_file_fail(error, ENOMEM, "create", made.folder, name.text);
}

enum rkv_status rkv_segment_create(struct rkv_segment_set *set, struct rkv_segment_wish wish,
                                   struct rkv_segment **segment, struct rkv_error *error)
{
    /* What fills the disk must not take the last of its room from what empties it. */
    if (wish.claim != RKV_CLAIM_LAST)
        rkv_segment_set_stock(set);
    return create(set, wish, segment, error);
}

void rkv_segment_share(struct rkv_segment *segment)
{
    rkv_lock(&segment->set->mutex);
    segment->writers++;
    rkv_unlock(&segment->set->mutex);
}

static bool is_dead(const struct rkv_segment *segment)
{
    return is_settled(segment) && !segment->live_bytes && !segment->readers;
}

void rkv_segment_seal(struct rkv_segment *segment, uint64_t position, uint64_t moves)
{
    struct rkv_segment_set *set = segment->set;
    rkv_lock(&set->mutex);
    segment->needed_until = rkv_max(segment->needed_until, position);
    segment->moves = rkv_max(segment->moves, moves);
    if (--segment->writers == 0 && segment->is_log)
        set->figures.log_bytes -= segment->bytes;
    set->sweep_is_due |= is_settled(segment);
    rkv_unlock(&set->mutex);
}

void rkv_segment_shorten(struct rkv_segment *segment, uint64_t bytes)
{
    struct rkv_segment_set *set = segment->set;
    if (bytes >= segment->bytes || rkv_segment_open_file(segment, false, NULL) != RKV_OK)
        return;
    /* If it fails, the rest is garbage like any other. */
    uint64_t freed = rkv_file_truncate(segment->fd, bytes) == 0 ? segment->bytes - bytes : 0;
    rkv_segment_close_file(segment);
    rkv_lock(&set->mutex);
    segment->bytes -= freed;
    set->figures.file_bytes -= freed;
    set->figures.log_bytes -= segment->is_log ? freed : 0;
    rkv_unlock(&set->mutex);
}

/* ---- Reading */

static struct rkv_segment *hold(struct rkv_segment_set *set, uint64_t id, bool or_later)
{
    rkv_lock(&set->mutex);
    size_t place = first_from(set, id);
    struct rkv_segment *segment =
        place < set->count && (or_later || set->all[place]->id == id) ? set->all[place] : NULL;
    if (segment)
        segment->readers++;
    rkv_unlock(&set->mutex);
    return segment;
}

struct rkv_segment *rkv_segment_hold(struct rkv_segment_set *set, uint64_t id)
{
    return hold(set, id, false);
}

struct rkv_segment *rkv_segment_hold_next(struct rkv_segment_set *set, uint64_t id)
{
    return hold(set, id, true);
}

void rkv_segment_release(struct rkv_segment *segment)
{
    if (!segment)
        return;
    struct rkv_segment_set *set = segment->set;
    rkv_lock(&set->mutex);
    segment->readers--;
    set->sweep_is_due |= is_dead(segment);
    rkv_unlock(&set->mutex);
}

/* The mutex is held, and is dropped meanwhile. */
static int open_file(struct rkv_segment *segment)
{
    struct rkv_segment_set *set = segment->set;
    set->open_files++;
    rkv_unlock(&set->mutex);
    int fd = -1;
    bool direct;
    int code = segment->missing
                   ? ENOENT
                   : rkv_file_open_direct(segment->folder, rkv_segment_name(segment).text,
                                          set->writable ? O_RDWR : O_RDONLY, &fd, &direct);
    uint32_t alignment = code ? 0 : rkv_file_alignment(fd);
    rkv_lock(&set->mutex);
    if (code || segment->fd >= 0) {
        rkv_file_close(&fd);
        set->open_files--;
    } else {
        segment->fd = fd;
        segment->alignment = alignment;
    }
    return code;
}

enum rkv_status rkv_segment_open_file(struct rkv_segment *segment, bool has_others,
                                      struct rkv_error *error)
{
    struct rkv_segment_set *set = segment->set;
    rkv_lock(&set->mutex);
    while (segment->fd < 0 && set->open_files >= set->files_max && !rkv_list_empty(&set->idle))
        close_idle_file(segment_of(set->idle.next));
    bool busy = segment->fd < 0 && has_others && set->open_files >= set->files_max;
    int code = segment->fd < 0 && !busy ? open_file(segment) : 0;
    if (!code && !busy) {
        rkv_list_remove(&segment->node);
        segment->users++;
    }
    rkv_unlock(&set->mutex);
    if (code == ENOENT)
        return rkv_fail(error, RKV_CORRUPT, "%s/%s is missing", segment->folder->path,
                        rkv_segment_name(segment).text);
    if (code)
        return rkv_file_fail(error, code, "open", segment->folder, rkv_segment_name(segment).text);
    return busy ? RKV_BUSY : RKV_OK;
}

void rkv_segment_close_file(struct rkv_segment *segment)
{
    rkv_lock(&segment->set->mutex);
    if (--segment->users == 0)
        rkv_list_append(&segment->set->idle, &segment->node);
    rkv_unlock(&segment->set->mutex);
}

enum rkv_status rkv_segment_sync(struct rkv_segment *segment, struct rkv_error *error)
{
    enum rkv_status status = rkv_segment_open_file(segment, false, error);
    if (status != RKV_OK)
        return status;
    int code = rkv_file_sync(segment->fd);
    rkv_segment_close_file(segment);
    if (!code)
        return RKV_OK;
    rkv_file_fail(error, code, "sync", segment->folder, rkv_segment_name(segment).text);
    return RKV_OUTCOME_UNKNOWN;
}

/* ---- Space */

enum rkv_status rkv_segment_set_count(struct rkv_segment_set *set, const struct rkv_usage *usage,
                                      size_t count, uint64_t checkpointed, uint64_t moves,
                                      struct rkv_error *error)
{
    const struct rkv_usage *end = usage + count;
    bool whole = true;
    rkv_lock(&set->mutex);
    for (size_t i = 0; whole && (i < set->count || usage < end); i++) {
        if (usage < end && (i == set->count || usage->segment < set->all[i]->id))
            whole = add(set, i,
                        (struct rkv_segment){.id = usage->segment,
                                             .folder = &set->directory->drives[0].segments,
                                             .missing = true});
        if (whole)
            set->all[i]->live_bytes =
                usage < end && usage->segment == set->all[i]->id ? usage++->bytes : 0;
    }
    set->counted = set->sweep_is_due = whole;
    set->checkpointed = checkpointed;
    set->moves = moves;
    add_up(set);
    rkv_unlock(&set->mutex);
    return whole ? RKV_OK : rkv_fail(error, RKV_NO_RESOURCES, "no memory for the list of segments");
}

static void pool_or_doom(struct rkv_segment *segment, struct rkv_list *doomed)
{
    struct rkv_segment_set *set = segment->set;
    close_idle_file(segment);
    bool fits = segment->bytes >= RKV_SEGMENT_BYTES_MIN &&
                segment->bytes % RKV_LOG_BLOCK_BYTES == 0 &&
                segment->bytes <= rkv_max(set->log_bytes_max / 4, 2 * RKV_SEGMENT_BYTES_MIN);
    rkv_list_append(fits ? &set->pool : doomed, &segment->node);
    set->pool_count += fits;
    set->figures.log_bytes += fits ? segment->bytes : 0;
}

void rkv_segment_set_sweep(struct rkv_segment_set *set, bool short_of_room)
{
    struct rkv_list doomed;
    rkv_list_init(&doomed);
    rkv_lock(&set->mutex);
    if (set->sweep_is_due && !set->keeps_all) {
        size_t kept = 0;
        for (size_t i = 0; i < set->count; i++)
            if (is_dead(set->all[i]))
                pool_or_doom(set->all[i], &doomed);
            else
                set->all[kept++] = set->all[i];
        set->count = kept;
        set->sweep_is_due = false;
        add_up(set);
    }
    while (set->pool_count > RKV_CLAIM_VALUES &&
           (short_of_room || set->figures.log_bytes > set->log_bytes_max)) {
        struct rkv_list *node = rkv_list_take(&set->pool);
        set->pool_count--;
        set->figures.log_bytes -= segment_of(node)->bytes;
        rkv_list_append(&doomed, node);
    }
    rkv_unlock(&set->mutex);

    for (struct rkv_list *node; (node = rkv_list_take(&doomed));) {
        struct rkv_segment *segment = segment_of(node);
        /* One that stays, or that a crash brings back, is dropped at the next start. */
        (void)rkv_file_remove(segment->folder, rkv_segment_name(segment).text);
        rkv_lock(&set->mutex);
        set->figures.file_bytes -= segment->bytes;
        set->figures.changes++;
        rkv_unlock(&set->mutex);
        free(segment);
    }
}

void rkv_segment_set_stock(struct rkv_segment_set *set)
{
    rkv_lock(&set->mutex);
    uint64_t bytes = usual_bytes(set);
    const struct rkv_segment *largest = largest_in_pool(set);
    /* Enough for what is live in any segment that is worth collecting. */
    bool stocked = set->keeps_all || (largest && largest->bytes >= bytes / 8 * 7);
    rkv_unlock(&set->mutex);
    struct rkv_segment_wish wish = {.claim = RKV_CLAIM_VALUES, .bytes_min = bytes};
    struct rkv_segment *made = NULL;
    if (stocked || create(set, wish, &made, NULL) != RKV_OK || !made)
        return;
    rkv_segment_seal(made, 0, 0);
    rkv_segment_set_sweep(set, false);
}

void rkv_segment_set_keep_all(struct rkv_segment_set *set, bool keep)
{
    rkv_lock(&set->mutex);
    set->keeps_all = keep;
    add_up(set);
    rkv_unlock(&set->mutex);
}

struct rkv_segment *rkv_segment_hold_sparsest(struct rkv_segment_set *set, unsigned parts)
{
    struct rkv_segment *best = NULL;
    double best_share = 1.0 / parts;
    rkv_lock(&set->mutex);
    for (size_t i = 0; i < set->count; i++) {
        uint64_t garbage = garbage_in(set->all[i]);
        if (garbage && (double)garbage >= best_share * (double)set->all[i]->bytes) {
            best = set->all[i];
            best_share = (double)garbage / (double)best->bytes;
        }
    }
    if (best)
        best->readers++;
    rkv_unlock(&set->mutex);
    return best;
}

void rkv_segment_note_collected(struct rkv_segment *segment, uint64_t moves, bool wholly)
{
    rkv_lock(&segment->set->mutex);
    segment->tried_bytes = wholly ? segment->live_bytes : 0;
    segment->moves = moves;
    add_up(segment->set);
    rkv_unlock(&segment->set->mutex);
}

struct rkv_segment_figures rkv_segment_figures(struct rkv_segment_set *set)
{
    rkv_lock(&set->mutex);
    struct rkv_segment_figures figures = set->figures;
    figures.usual_bytes = usual_bytes(set);
    rkv_unlock(&set->mutex);
    figures.read_bytes = set->read_bytes;
    return figures;
}

void rkv_segment_note_read(struct rkv_segment *segment, uint64_t bytes)
{
    atomic_fetch_add_explicit(&segment->set->read_bytes, bytes, memory_order_relaxed);
}

enum rkv_status rkv_segment_find_lost(struct rkv_segment_set *set, const char *name,
                                      char path[RKV_PATH_BYTES])
{
    bool is_log, lost = false;
    uint64_t from = name ? parse_name(name, &is_log) : 0, until = name ? from : UINT64_MAX;
    rkv_lock(&set->mutex);
    /* By its whole path, which vouches for the folders above it too. */
    for (size_t i = first_from(set, from); !lost && i < set->count && set->all[i]->id <= until;) {
        struct rkv_segment *segment = set->all[i++];
        if (is_settled(segment) || !segment->inode.number)
            continue;
        segment->readers++;
        rkv_unlock(&set->mutex);
        rkv_format(path, RKV_PATH_BYTES, "%s/%s", segment->folder->path,
                   rkv_segment_name(segment).text);
        lost = rkv_file_is_gone(NULL, path, &segment->inode);
        rkv_lock(&set->mutex);
        segment->readers--;
        set->sweep_is_due |= is_dead(segment);
        i = first_from(set, segment->id + 1);
    }
    rkv_unlock(&set->mutex);
    return lost ? RKV_OK : RKV_NOT_FOUND;
}
