#include "server/storage/memtable.h"

#include <endian.h>
#include <errno.h>
#include <stdlib.h>
#include <sys/mman.h>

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
    while (memtable->run_count)
        release_run(memtable->runs[--memtable->run_count]);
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
    free(memtable);
}

void rkv_tally_record(struct rkv_record_tally *tally, const struct rkv_logged *record)
{
    uint64_t bytes = rkv_logged_bytes(record);
    tally->bytes += bytes;
    tally->records++;
    if (record->kind == RKV_CHANGE_PUT) {
        tally->tree_bytes += bytes * 9 / 4;
        tally->tree_items += 1U + (record->flags & RKV_LOGGED_LONG);
    } else if (record->kind == RKV_CHANGE_DELETE || record->kind == RKV_CHANGE_FLUSH) {
        tally->removals++;
    }
    if (record->expiry_ms) {
        tally->tree_bytes += (sizeof *record + record->key_bytes) * 9 / 4;
        tally->tree_items++;
    }
    if (record->flags & RKV_LOGGED_LONG)
        tally->blob_bytes += rkv_reference_in(rkv_logged_value(record)).bytes;
}

void rkv_tally_add(struct rkv_record_tally *tally, const struct rkv_record_tally *more)
{
    tally->bytes += more->bytes;
    tally->records += more->records;
    tally->removals += more->removals;
    tally->blob_bytes += more->blob_bytes;
    tally->tree_bytes += more->tree_bytes;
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
    return !entry->put && entry->latest->kind == RKV_CHANGE_EXPIRY;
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

static size_t merge(const struct rkv_effect *older, size_t older_count,
                    const struct rkv_effect *newer, size_t newer_count, struct rkv_effect *out)
{
    size_t i = 0;
    size_t j = 0;
    size_t count = 0;
    while (i < older_count && j < newer_count) {
        int order = compare(&older[i], &newer[j]);
        if (order < 0)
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

/* Sorts entries that are in the order of the log, and leaves one for each key. */
static size_t sort(struct rkv_effect *entries, size_t count, struct rkv_effect *spare)
{
    if (count < 2)
        return count;
    size_t half = count / 2;
    size_t older = sort(entries, half, spare);
    size_t newer = sort(entries + half, count - half, spare);
    memcpy(spare, entries, older * sizeof *entries);
    /* The output never overtakes what is unread of the newer half. */
    return merge(spare, older, entries + half, newer, entries);
}

static bool merge_runs(struct rkv_memtable *memtable)
{
    while (memtable->run_count >= 2) {
        struct rkv_run *older = memtable->runs[memtable->run_count - 2];
        struct rkv_run *newer = memtable->runs[memtable->run_count - 1];
        if (older->count > 2 * newer->count)
            break;
        struct rkv_run *both = make_run(older->count + newer->count);
        if (!both)
            return false;
        both->count =
            merge(older->entries, older->count, newer->entries, newer->count, both->entries);
        release_run(older);
        release_run(newer);
        memtable->runs[--memtable->run_count - 1] = both;
    }
    return true;
}

static bool add_run(struct rkv_memtable *memtable, uint64_t bytes, size_t count)
{
    struct rkv_run *run = make_run(count);
    struct rkv_effect *spare = malloc((count / 2 + 1) * sizeof *spare);
    bool made = run && spare && memtable->run_count < RKV_RUNS_MAX;
    while (made && memtable->indexed < bytes) {
        const struct rkv_logged *record = rkv_memtable_record(memtable, memtable->indexed);
        memtable->indexed += rkv_logged_bytes(record);
        if (record->kind == RKV_CHANGE_MARK)
            continue;
        struct rkv_effect *entry = &run->entries[run->count++];
        set_prefix(entry->prefix, rkv_logged_key(record));
        entry->latest = record;
        entry->put = record->kind == RKV_CHANGE_PUT ? record : NULL;
    }
    if (made) {
        RKV_ASSERT(memtable->indexed == bytes && run->count == count);
        run->count = sort(run->entries, count, spare);
        memtable->runs[memtable->run_count++] = run;
    } else {
        free(run);
    }
    free(spare);
    return made;
}

enum rkv_status rkv_memtable_index(struct rkv_memtable *memtable, uint64_t bytes,
                                   struct rkv_error *error)
{
    size_t count = 0;
    for (uint64_t at = memtable->indexed; at < bytes;) {
        const struct rkv_logged *record = rkv_memtable_record(memtable, at);
        at += rkv_logged_bytes(record);
        count += record->kind != RKV_CHANGE_MARK;
        if (record->kind == RKV_CHANGE_FLUSH) {
            drop_runs(memtable);
            memtable->flushed = true;
            memtable->indexed = at;
            count = 0;
        }
    }
    if (!count)
        memtable->indexed = rkv_max(memtable->indexed, bytes);
    if ((count && !add_run(memtable, bytes, count)) || !merge_runs(memtable))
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
    for (size_t i = memtable->run_count; i-- > 0;) {
        memtable->runs[i]->holders++;
        view->runs[view->run_count++] = memtable->runs[i];
        view->entries += memtable->runs[i]->count;
    }
}

void rkv_view_release(struct rkv_view *view)
{
    while (view->run_count)
        release_run(view->runs[--view->run_count]);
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
    cursor->passed = 0;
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
        cursor->passed++;
    }
    return true;
}
