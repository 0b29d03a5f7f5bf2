#include "server/storage/offline/mapped.h"

#include <errno.h>
#include <sys/mman.h>

#include "common/base/text.h"
#include "server/storage/guard.h"
#include "server/storage/stored.h"

#define PAGE_BYTES_MIN 4096
#define PAGE_BYTES_MAX 32768

enum rkv_status rkv_mapped_damaged(const struct rkv_mapped_file *file, uint64_t offset,
                                   const char *what, struct rkv_error *error)
{
    return rkv_file_damaged(error, file->folder, file->name, offset, what);
}

static bool get_from(const struct rkv_mapped_file *file, unsigned version, const char *database,
                     struct rkv_bytes name, struct rkv_buffer *data)
{
    struct rkv_btree btree;
    struct rkv_bytes found;
    if (!rkv_pages_btree(&file->pages, &file->versions[version].meta, database, &btree) ||
        !rkv_pages_get(&file->pages, &btree, name, &found) || found.size > data->size)
        return false;
    rkv_copy(data->data, found);
    data->size = found.size;
    return true;
}

/* The second meta page lies one page in, so either can tell a page's size. */
static uint64_t find_page_bytes(const struct rkv_mapped_file *file)
{
    uint64_t found = PAGE_BYTES_MIN;
    for (struct rkv_pages trial = {file->pages.map, PAGE_BYTES_MIN, 2};
         trial.page_bytes <= rkv_min(PAGE_BYTES_MAX, file->bytes / 2); trial.page_bytes *= 2) {
        struct rkv_meta second = rkv_pages_meta(&trial, 1);
        if (rkv_meta_is_lmdbs(&second))
            return trial.page_bytes;
        found = rkv_pages_meta(&trial, 0).free.page_bytes == trial.page_bytes ? trial.page_bytes
                                                                              : found;
    }
    return found;
}

static void read_versions(void *context)
{
    struct rkv_mapped_file *file = context;
    file->pages.page_bytes = find_page_bytes(file);
    file->pages.count = file->bytes / file->pages.page_bytes;
    file->newest = rkv_pages_newest_meta(&file->pages);
    for (unsigned i = 0; i < 2; i++) {
        uint64_t *state = file->versions[i].state;
        struct rkv_buffer data = {state, RKV_STATE_BYTES};
        file->versions[i].meta = rkv_pages_meta(&file->pages, i);
        file->versions[i].sound =
            get_from(file, i, "state", (struct rkv_bytes){"state", 5}, &data) &&
            state[0] == rkv_sum_of_rest(state, RKV_STATE_BYTES, 0);
    }
}

enum rkv_status rkv_mapped_open(struct rkv_mapped_file *file, const struct rkv_folder *folder,
                                const char *name, struct rkv_error *error)
{
    file->folder = folder;
    rkv_format(file->name, sizeof file->name, "%s", name);
    int fd = -1;
    int code = folder->fd < 0 ? ENOENT : rkv_file_open(folder, name, O_RDONLY | O_NONBLOCK, &fd);
    if (!code)
        code = rkv_file_size(fd, &file->bytes);
    if (!code && file->bytes >= 2 * (uint64_t)PAGE_BYTES_MIN) {
        void *map = mmap(NULL, file->bytes, PROT_READ, MAP_SHARED, fd, 0);
        code = map == MAP_FAILED ? errno : 0;
        file->pages.map = code ? NULL : map;
    }
    rkv_file_close(&fd);
    if (code && code != ENOENT)
        return rkv_file_fail(error, code, "read", folder, name);
    if (!file->pages.map)
        return rkv_mapped_damaged(file, 0, "it is missing or empty", error);
    rkv_guard_install();
    (void)rkv_guard(read_versions, file); /* a version that cannot be read stays unsound */
    file->chosen = file->versions[file->newest].sound ? file->newest : !file->newest;
    return file->versions[file->chosen].sound
               ? RKV_OK
               : rkv_mapped_damaged(file, 0, "neither meta page leads to a sound state record",
                                    error);
}

void rkv_mapped_close(struct rkv_mapped_file *file)
{
    if (file->pages.map)
        RKV_ASSERT(munmap((void *)file->pages.map, file->bytes) == 0);
}

struct item_lookup {
    const struct rkv_mapped_file *file;
    const char *database;
    struct rkv_bytes name;
    struct rkv_buffer *data;
    bool found;
};

static void look_up(void *context)
{
    struct item_lookup *lookup = context;
    lookup->found =
        get_from(lookup->file, lookup->file->chosen, lookup->database, lookup->name, lookup->data);
}

bool rkv_mapped_get(const struct rkv_mapped_file *file, const char *database, struct rkv_bytes name,
                    struct rkv_buffer *data)
{
    struct item_lookup lookup = {file, database, name, data, false};
    return rkv_guard(look_up, &lookup) && lookup.found;
}

/* ---- Walks */

static void report_damage(struct rkv_mapped_walk *walk, uint64_t offset, const char *what)
{
    void *guard = rkv_guard_suspend();
    walk->offset = offset;
    walk->damage(walk, what);
    rkv_guard_resume(guard);
}

static bool pass_damage(struct rkv_page_walk *pages)
{
    report_damage(RKV_CONTAINER(pages, struct rkv_mapped_walk, pages), pages->bad_offset,
                  "a page is malformed");
    return true;
}

static bool pass_item(struct rkv_page_walk *pages, struct rkv_bytes name, struct rkv_bytes data)
{
    struct rkv_mapped_walk *walk = RKV_CONTAINER(pages, struct rkv_mapped_walk, pages);
    walk->offset = (uint64_t)((const char *)name.data - pages->pages->map);
    walk->suspect = pages->within_damage;
    int order = rkv_bytes_compare(
        (struct rkv_bytes){name.data, rkv_min(name.size, walk->prefix.size)}, walk->prefix);
    if (order)
        return order < 0 || walk->suspect;
    if (walk->strict && walk->suspect &&
        (rkv_bytes_compare(name, pages->low) < 0 ||
         (pages->high.size && rkv_bytes_compare(name, pages->high) >= 0)))
        return true;
    if (name.size > RKV_NAME_BYTES_MAX || data.size > RKV_ITEM_BYTES_MAX) {
        report_damage(walk, walk->offset, "an item is too long");
        return true;
    }
    uint8_t copy[RKV_NAME_BYTES_MAX + RKV_ITEM_BYTES_MAX];
    rkv_copy(copy, name);
    rkv_copy(copy + name.size, data);
    void *guard = rkv_guard_suspend();
    walk->status = walk->item(walk, (struct rkv_bytes){copy, name.size},
                              (struct rkv_bytes){copy + name.size, data.size});
    rkv_guard_resume(guard);
    return walk->status == RKV_OK;
}

static void walk_database(void *context)
{
    struct rkv_mapped_walk *walk = context;
    const struct rkv_mapped_file *file = walk->file;
    struct rkv_btree btree;
    if (rkv_pages_btree(&file->pages, &file->versions[file->chosen].meta, walk->database, &btree))
        (void)rkv_pages_walk(&walk->pages, &btree);
    else
        report_damage(walk, 0, "a database is missing");
}

enum rkv_status rkv_mapped_walk(struct rkv_mapped_walk *walk)
{
    walk->status = RKV_OK;
    walk->pages = (struct rkv_page_walk){.pages = &walk->file->pages,
                                         .from = walk->prefix,
                                         .item = pass_item,
                                         .damage = pass_damage};
    if (!rkv_guard(walk_database, walk))
        report_damage(walk, walk->offset, "the drive cannot read a page that comes after this");
    return walk->status;
}
