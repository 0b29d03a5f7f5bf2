#include "server/storage/memtable.h"

#include <endian.h>
#include <errno.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "server/storage/record.h"

#define PREFETCH_ENTRIES 4

struct rkv_run {
    _Atomic unsigned holders;
    size_t count;
    struct rkv_effect entries[];
};

static struct rkv_run *make_run(size_t capacity)
{
    struct rkv_run *run = malloc(sizeof *run + capacity * sizeof *run->entries);
    if (run) {
        atomic_init(&run->holders, 1);
        run->count = 0;
    }
    return run;
}

static void release_run(struct rkv_run *run)
{
    if (--run->holders == 0)
        free(run);
}

static void drop_runs(struct rkv_memtable *memtable)
{
    while (memtable->effects.count)
        release_run(memtable->effects.runs[--memtable->effects.count]);
    while (memtable->appends.count)
        release_run(memtable->appends.runs[--memtable->appends.count]);
}

enum rkv_status rkv_memtable_create(uint64_t capacity, struct rkv_memtable **memtable,
                                    struct rkv_error *error)
{
    struct rkv_memtable *made = calloc(1, sizeof *made);
    if (!made)
        return rkv_fail(error, RKV_NO_RESOURCES, "no memory for recent changes");
    made->holders = 1;
    made->capacity = rkv_max(capacity, 1);
    made->bytes = mmap(NULL, made->capacity, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (made->bytes == MAP_FAILED) {
        rkv_fail_errno(error, RKV_NO_RESOURCES, errno, "map memory for recent changes");
        free(made);
        return RKV_NO_RESOURCES;
    }
    *memtable = made;
    return RKV_OK;
}

void rkv_memtable_release(struct rkv_memtable *memtable)
{
    if (!memtable || --memtable->holders > 0)
        return;
    drop_runs(memtable);
    RKV_ASSERT(munmap(memtable->bytes, memtable->capacity) == 0);
    free(memtable->placements);
    free(memtable);
}

static uint64_t position_of(const struct rkv_memtable *memtable, const void *within)
{
    return memtable->start + (uint64_t)((const char *)within - memtable->bytes);
}

struct rkv_extent rkv_memtable_extent(const struct rkv_memtable *memtable,
                                      const struct rkv_logged *put)
{
    uint64_t position = position_of(memtable, rkv_logged_value(put).data);
    const struct rkv_group_place *group = memtable->placements;
    RKV_ASSERT(memtable->placement_count && group->position <= position);
    for (size_t count = memtable->placement_count; count > 1; count -= count / 2)
        if (group[count / 2].position <= position)
            group += count / 2;
    return (struct rkv_extent){
        group->segment, (uint32_t)(group->offset + position - group->position), put->value_bytes};
}

void rkv_tally_record(struct rkv_record_tally *tally, const struct rkv_logged *record)
{
    uint64_t bytes = rkv_logged_bytes(record), value_bytes = record->value_bytes;
    tally->bytes += bytes;
    tally->records++;
    if (record->flags & RKV_LOGGED_ELSEWHERE)
        tally->blob_bytes += value_bytes = rkv_reference_in(rkv_logged_value(record)).bytes;
    if (record->kind == RKV_CHANGE_PUT) {
        tally->charge += rkv_disk_charge(record->key_bytes, value_bytes, record->expiry_ms);
        tally->tree_bytes +=
            (rkv_logged_keeps_value(record) ? bytes - value_bytes + sizeof(struct rkv_extent)
                                            : bytes) *
            9 / 4;
        tally->tree_items += 1U + record->key_bytes / RKV_KEY_PART_BYTES;
    } else if (record->kind == RKV_CHANGE_APPEND) {
        tally->charge += bytes * 9 / 8;
        tally->tree_bytes += bytes * 9 / 4;
        tally->piece_bytes += bytes * 9 / 4;
        tally->tree_items++;
    } else if (record->kind == RKV_CHANGE_EXPIRY && record->expiry_ms) {
        tally->charge += rkv_expiry_charge(record->key_bytes);
    } else if (record->kind == RKV_CHANGE_DELETE || record->kind == RKV_CHANGE_FLUSH) {
        tally->removals++;
    }
    if (record->expiry_ms) {
        tally->tree_bytes += (sizeof *record + record->key_bytes) * 9 / 4;
        tally->tree_items++;
    }
}

void rkv_tally_add(struct rkv_record_tally *tally, const struct rkv_record_tally *more)
{
    tally->bytes += more->bytes;
    tally->records += more->records;
    tally->removals += more->removals;
    tally->blob_bytes += more->blob_bytes;
    tally->charge += more->charge;
    tally->tree_bytes += more->tree_bytes;
    tally->piece_bytes += more->piece_bytes;
    tally->tree_items += more->tree_items;
}

static void set_prefix(uint64_t prefix[2], struct rkv_bytes key)
{
    uint64_t words[2] = {0, 0};
    rkv_copy(words, (struct rkv_bytes){key.data, rkv_min(key.size, sizeof words)});
    prefix[0] = be64toh(words[0]);
    prefix[1] = be64toh(words[1]);
}

static inline int compare_prefixes(const uint64_t a[2], const uint64_t b[2])
{
    if (a[0] != b[0])
        return a[0] < b[0] ? -1 : 1;
    return (a[1] > b[1]) - (a[1] < b[1]);
}

static inline int compare(const struct rkv_effect *a, const struct rkv_effect *b)
{
    int order = compare_prefixes(a->prefix, b->prefix);
    return order ? order : rkv_bytes_compare(rkv_logged_key(a->latest), rkv_logged_key(b->latest));
}

static bool needs_older(const struct rkv_effect *entry)
{
    return !entry->put && entry->latest->kind != RKV_CHANGE_DELETE;
}

static struct rkv_effect combine(struct rkv_effect newer, const struct rkv_effect *older)
{
    if (!needs_older(&newer))
        return newer;
    if (older->latest->kind == RKV_CHANGE_DELETE)
        return *older;
    newer.put = older->put;
    return newer;
}

/* Entries of one key are combined, unless it `keeps_all`. */
static size_t merge(const struct rkv_effect *older, size_t older_count,
                    const struct rkv_effect *newer, size_t newer_count, bool keeps_all,
                    struct rkv_effect *out)
{
    size_t i = 0;
    size_t j = 0;
    size_t count = 0;
    while (i < older_count && j < newer_count) {
        int order = compare(&older[i], &newer[j]);
        if (order < 0 || (order == 0 && keeps_all))
            out[count++] = older[i++];
        else if (order > 0)
            out[count++] = newer[j++];
        else
            out[count++] = combine(newer[j++], &older[i++]);
    }
    while (i < older_count)
        out[count++] = older[i++];
    while (j < newer_count)
        out[count++] = newer[j++];
    return count;
}

/* Sorts entries that are in the order of the log. */
static size_t sort(struct rkv_effect *entries, size_t count, bool keeps_all,
                   struct rkv_effect *spare)
{
    if (count < 2)
        return count;
    size_t half = count / 2;
    size_t older = sort(entries, half, keeps_all, spare);
    size_t newer = sort(entries + half, count - half, keeps_all, spare);
    memcpy(spare, entries, older * sizeof *entries);
    /* The output never overtakes what is unread of the newer half. */
    return merge(spare, older, entries + half, newer, keeps_all, entries);
}

static bool merge_runs(struct rkv_runs *all, bool keeps_all)
{
    while (all->count >= 2) {
        struct rkv_run *older = all->runs[all->count - 2], *newer = all->runs[all->count - 1];
        if (older->count > 2 * newer->count)
            break;
        struct rkv_run *both = make_run(older->count + newer->count);
        if (!both)
            return false;
        both->count = merge(older->entries, older->count, newer->entries, newer->count, keeps_all,
                            both->entries);
        release_run(older);
        release_run(newer);
        all->runs[--all->count - 1] = both;
    }
    return true;
}

static bool add_runs(struct rkv_memtable *memtable, uint64_t bytes, size_t count,
                     size_t append_count)
{
    struct rkv_run *run = make_run(count), *appends = append_count ? make_run(append_count) : NULL;
    struct rkv_effect *spare = malloc((count / 2 + 1) * sizeof *spare);
    bool made = run && spare && (appends || !append_count) &&
                rkv_max(memtable->effects.count, memtable->appends.count) < RKV_RUNS_MAX;
    while (made && memtable->indexed < bytes) {
        const struct rkv_logged *record = rkv_memtable_record(memtable, memtable->indexed);
        memtable->indexed += rkv_logged_bytes(record);
        if (record->kind == RKV_CHANGE_MARK)
            continue;
        struct rkv_effect *entry = &run->entries[run->count++];
        set_prefix(entry->prefix, rkv_logged_key(record));
        entry->latest = record;
        entry->put = record->kind == RKV_CHANGE_PUT ? record : NULL;
        if (appends && record->kind == RKV_CHANGE_APPEND)
            appends->entries[appends->count++] = *entry;
    }
    if (made) {
        RKV_ASSERT(memtable->indexed == bytes && run->count == count);
        run->count = sort(run->entries, count, false, spare);
        memtable->effects.runs[memtable->effects.count++] = run;
    } else {
        free(run);
        free(appends);
    }
    if (made && appends) {
        sort(appends->entries, appends->count, true, spare);
        memtable->appends.runs[memtable->appends.count++] = appends;
    }
    free(spare);
    return made;
}

enum rkv_status rkv_memtable_index(struct rkv_memtable *memtable, uint64_t bytes,
                                   struct rkv_error *error)
{
    size_t count = 0, append_count = 0;
    for (uint64_t at = memtable->indexed; at < bytes;) {
        const struct rkv_logged *record = rkv_memtable_record(memtable, at);
        at += rkv_logged_bytes(record);
        count += record->kind != RKV_CHANGE_MARK;
        append_count += record->kind == RKV_CHANGE_APPEND;
        if (record->kind == RKV_CHANGE_FLUSH) {
            drop_runs(memtable);
            memtable->flushed = true;
            memtable->indexed = at;
            count = append_count = 0;
        }
    }
    if (!count)
        memtable->indexed = rkv_max(memtable->indexed, bytes);
    if ((count && !add_runs(memtable, bytes, count, append_count)) ||
        !merge_runs(&memtable->effects, false) || !merge_runs(&memtable->appends, true))
        return rkv_fail(error, RKV_NO_RESOURCES, "no memory to sort recent changes");
    return RKV_OK;
}

void rkv_view_add(struct rkv_view *view, struct rkv_memtable *memtable)
{
    if (view->flushed)
        return;
    memtable->holders++;
    view->memtables[view->memtable_count++] = memtable;
    view->flushed = memtable->flushed;
    for (size_t i = memtable->effects.count; i-- > 0;) {
        struct rkv_run *run = view->runs[view->run_count++] = memtable->effects.runs[i];
        run->holders++;
        view->entries += run->count;
    }
    for (size_t i = memtable->appends.count; i-- > 0;)
        (view->appends[view->append_count++] = memtable->appends.runs[i])->holders++;
}

void rkv_view_release(struct rkv_view *view)
{
    while (view->run_count)
        release_run(view->runs[--view->run_count]);
    while (view->append_count)
        release_run(view->appends[--view->append_count]);
    while (view->memtable_count)
        rkv_memtable_release(view->memtables[--view->memtable_count]);
}

static size_t first_at_least(const struct rkv_run *run, struct rkv_bytes key)
{
    uint64_t prefix[2];
    set_prefix(prefix, key);
    size_t low = 0;
    for (size_t high = run->count; low < high;) {
        size_t middle = low + (high - low) / 2;
        const struct rkv_effect *entry = &run->entries[middle];
        int order = compare_prefixes(entry->prefix, prefix);
        if ((order ? order : rkv_bytes_compare(rkv_logged_key(entry->latest), key)) < 0)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

bool rkv_view_find(const struct rkv_view *view, struct rkv_bytes key, struct rkv_effect *entry)
{
    bool found = false;
    for (size_t i = 0; i < view->run_count && (!found || needs_older(entry)); i++) {
        const struct rkv_run *run = view->runs[i];
        size_t at = first_at_least(run, key);
        if (at == run->count || !rkv_bytes_equal(rkv_logged_key(run->entries[at].latest), key))
            continue;
        *entry = found ? combine(*entry, &run->entries[at]) : run->entries[at];
        found = true;
    }
    return found;
}

void rkv_view_seek(const struct rkv_view *view, struct rkv_bytes key,
                   struct rkv_view_cursor *cursor)
{
    cursor->view = view;
    for (size_t i = 0; i < view->run_count; i++)
        cursor->next[i] = first_at_least(view->runs[i], key);
}

bool rkv_view_next(struct rkv_view_cursor *cursor, struct rkv_effect *entry)
{
    const struct rkv_view *view = cursor->view;
    const struct rkv_effect *least = NULL;
    uint64_t holding = 0; /* a bit for each run that is at the least key */
    for (size_t i = 0; i < view->run_count; i++) {
        if (cursor->next[i] == view->runs[i]->count)
            continue;
        const struct rkv_effect *head = &view->runs[i]->entries[cursor->next[i]];
        int order = least ? compare(head, least) : -1;
        if (order < 0) {
            least = head;
            holding = 0;
        }
        if (order <= 0)
            holding |= (uint64_t)1 << i;
    }
    if (!least)
        return false;
    *entry = *least;
    for (; holding; holding &= holding - 1) {
        int i = __builtin_ctzll(holding);
        const struct rkv_run *run = view->runs[i];
        const struct rkv_effect *head = &run->entries[cursor->next[i]++];
        if (head != least)
            *entry = combine(*entry, head);
        if (cursor->next[i] + PREFETCH_ENTRIES < run->count) {
            __builtin_prefetch(head[PREFETCH_ENTRIES].latest);
            __builtin_prefetch((const char *)head[PREFETCH_ENTRIES].latest + 64);
        }
    }
    return true;
}

struct rkv_appends rkv_appends_begin(const struct rkv_view *view, const struct rkv_effect *effect,
                                     uint64_t value_bytes)
{
    bool any =
        effect->latest && effect->latest != effect->put && value_bytes > RKV_INLINE_BYTES_MAX;
    return (struct rkv_appends){view, effect, any ? view->append_count : 0, SIZE_MAX, value_bytes};
}

static uint64_t position_in_view(const struct rkv_view *view, const struct rkv_logged *record)
{
    const struct rkv_memtable *newer = view->memtables[0];
    bool in_newer = (uintptr_t)record - (uintptr_t)newer->bytes < newer->capacity;
    return position_of(view->memtables[!in_newer], record);
}

bool rkv_appends_next(struct rkv_appends *appends, struct rkv_bytes *added)
{
    const struct rkv_view *view = appends->view;
    const struct rkv_logged *put = appends->effect->put;
    for (; appends->runs_left; appends->runs_left--, appends->next = SIZE_MAX) {
        const struct rkv_run *run = view->appends[appends->runs_left - 1];
        struct rkv_bytes key = rkv_logged_key(appends->effect->latest);
        if (appends->next == SIZE_MAX)
            appends->next = first_at_least(run, key);
        while (appends->next < run->count) {
            const struct rkv_logged *record = run->entries[appends->next++].latest;
            struct rkv_change change = rkv_logged_change(record);
            if (!rkv_bytes_equal(change.key, key))
                break;
            if (change.offset != appends->value_bytes ||
                change.offset + change.value.size > RKV_VALUE_BYTES_MAX ||
                (put && position_in_view(view, record) < position_in_view(view, put)))
                continue;
            *added = change.value;
            appends->value_bytes += added->size;
            return true;
        }
    }
    return false;
}
