/* The memory that clients read: memfds mapped end to end, and the life page. With it, the large
 * tables that describe it, which only servers see. All but the life page can outlive the process.
 */
#ifndef RKV_SERVER_ARENA_H
#define RKV_SERVER_ARENA_H

#include <pthread.h>

#include "common/base/error.h"
#include "common/format/layout.h"
#include "common/format/namespace.h"
#include "server/cache/huge_pages.h"
#include "server/cache/pager.h"
#include "server/runtime/image.h"

#define RKV_PAGE_BYTES ((uint32_t)1 << 20)
/* For a function that reads the arena with no lock, and whose caller allows for that. */
#define RKV_READS_UNLOCKED __attribute__((no_sanitize("thread")))

#define RKV_ARENA_BYTES_MIN ((uint64_t)4 * RKV_PAGE_BYTES)

#define RKV_ARENA_TABLES_MAX (8 + RKV_NAMESPACE_NUMBERS)
#define RKV_TABLE_NAME_BYTES 24
#define RKV_TABLE_ALIGNMENT ((uint64_t)64 << 10) /* the largest ordinary page */

struct rkv_arena {
    uint8_t *base;
    struct rkv_geometry geometry;
    pthread_mutex_t *life;
    int fds[RKV_SLICES_MAX + 1]; /* for clients: the life page's, then each slice's, read-only */
    unsigned fd_count;
    struct rkv_pager *pager; /* NULL without transparent huge pages */

    int writable_fds[RKV_SLICES_MAX + 1]; /* the tables' file, then each slice's */
    unsigned writable_count;
    struct rkv_arena_table {
        char name[RKV_TABLE_NAME_BYTES];
        void *memory;
        uint64_t place[2]; /* its offset in the file, and its length */
    } tables[RKV_ARENA_TABLES_MAX];
    unsigned table_count;
    /* Where it came from, or NULL. Its owner clears this once all has been loaded. */
    struct rkv_image *image;
};

/* `bytes` is rounded down to whole pages, huge ones with hugetlb; `slice_bytes` is a power of two.
 * The index sets its own part of the geometry. The calling thread holds the life mutex, so it must
 * be the one to close the arena, and live until then.
 *
 * With an `image`, it maps the last server's memory and changes none of it. */
enum rkv_status rkv_arena_open(struct rkv_arena *arena, uint64_t bytes, uint64_t slice_bytes,
                               enum rkv_huge_pages huge_pages, struct rkv_image *image,
                               struct rkv_error *error);

void rkv_arena_close(struct rkv_arena *arena);

/* A pointer-free table that is too large to copy at a take-over. It is as the last server left it,
 * or else zeroed, and costs nothing until it is touched. It lasts until the arena is closed. One
 * thread at a time. NULL on failure. */
void *rkv_arena_table(struct rkv_arena *arena, const char *name, uint64_t bytes);

/* Gives the memory to the image, and tells local clients that this server has ended. Nothing may
 * change it afterwards. */
void rkv_arena_save(struct rkv_arena *arena, struct rkv_image *image);

/* While this is set, local clients ask the server and do not read the arena. */
void rkv_arena_set_stale(struct rkv_arena *arena, bool stale);

/* A namespace's word in the life page; see layout.h. */
static inline _Atomic uint32_t *rkv_arena_naming_word(const struct rkv_arena *arena,
                                                      unsigned number)
{
    return (_Atomic uint32_t *)(void *)((char *)arena->life + RKV_NAMING_WORDS_OFFSET) + number;
}

/* Every write whose order matters to a reader goes through here, and is visible to other cores and
 * to adapters before any later one. It has a file of its own, so that a test can link in one that
 * lets readers run between the bytes. */
void rkv_arena_write(struct rkv_arena *arena, uint64_t location, const void *bytes, size_t count);

enum rkv_status rkv_random(void *bytes, size_t count, struct rkv_error *error);

/* Zeroed memory that costs nothing until it is touched. NULL on failure. */
void *rkv_map_zeros(size_t bytes);
void rkv_unmap(void *memory, size_t bytes);

#endif
