#include "server/replication/purge.h"

#include <stdlib.h>

/* A page's deletes are one transaction, which may always take this much. */
#define PAGE_BYTES (RKV_INLINE_BYTES_MAX - 1024)
#define PAGE_KEYS_MAX 65536

struct purge {
    struct rkv_repl_disk_job scan;
    const bool *slots;     /* whose keys go; or NULL, for those that `page` lacks */
    struct rkv_bytes page; /* the records that no key has yet passed */
    struct rkv_bytes before;
    const struct rkv_change *mark; /* or NULL */
    size_t count, bytes, visited, cursor_bytes;
    bool more;
    struct rkv_change changes[PAGE_BYTES / sizeof(struct rkv_logged)];
    uint8_t keys[PAGE_BYTES + RKV_KEY_BYTES_MAX];
    uint8_t cursor[RKV_KEY_BYTES_MAX], start[RKV_KEY_BYTES_MAX];
};

/* Keys come in order. */
static bool goes(struct purge *purge, struct rkv_bytes key)
{
    if (purge->slots)
        return purge->slots[rkv_slot_of(key)] && !rkv_is_catalog_key(key);
    while (purge->page.size) {
        const struct rkv_logged *record = purge->page.data;
        int order = rkv_bytes_compare(rkv_logged_key(record), key);
        if (order >= 0)
            return order > 0;
        purge->page.data = (const char *)record + rkv_logged_bytes(record);
        purge->page.size -= rkv_logged_bytes(record);
    }
    return true;
}

static bool visit(struct rkv_disk_job *job, const struct rkv_disk_item *item)
{
    struct purge *purge = RKV_CONTAINER(job, struct purge, scan.job);
    if (goes(purge, item->key)) {
        uint8_t *key = purge->keys + purge->bytes;
        rkv_copy(key, item->key);
        purge->changes[purge->count++] = (struct rkv_change){.kind = RKV_CHANGE_DELETE,
                                                             .key = {key, item->key.size},
                                                             .keeps_version = purge->mark != NULL};
        purge->bytes += rkv_round_up(sizeof(struct rkv_logged) + item->key.size, 8);
    }
    purge->more = purge->bytes >= PAGE_BYTES || ++purge->visited == PAGE_KEYS_MAX;
    if (purge->more) {
        rkv_copy(purge->cursor, item->key);
        purge->cursor_bytes = item->key.size;
    }
    return !purge->more;
}

static enum rkv_status delete_page(struct rkv_repl_run *run, struct purge *purge,
                                   struct rkv_error *error)
{
    purge->count = purge->bytes = purge->visited = 0;
    purge->more = false;
    memcpy(purge->start, purge->cursor, purge->cursor_bytes);
    purge->scan.job = (struct rkv_disk_job){.kind = RKV_JOB_SCAN,
                                            .key = {purge->start, purge->cursor_bytes},
                                            .before = purge->before,
                                            .after_key = true,
                                            .unaided = true,
                                            .with_expired = true,
                                            .visit = visit};
    uint64_t end;
    enum rkv_status status = rkv_repl_run_disk_job(run, &purge->scan, error);
    if (status != RKV_OK || !purge->count)
        return status;
    if (purge->mark)
        purge->changes[purge->count++] = *purge->mark;
    return rkv_repl_append(run, purge->changes, purge->count, &end, error);
}

enum rkv_status rkv_repl_delete_slots(struct rkv_repl_run *run, struct rkv_error *error)
{
    struct purge *purge = calloc(1, sizeof *purge);
    if (!purge)
        return rkv_fail(error, RKV_NO_RESOURCES, "no memory to delete the keys of slots");
    purge->slots = run->job.slots;
    /* A scan sees only what is committed. */
    enum rkv_status status = rkv_repl_await_commit(run, error);
    for (purge->more = true; status == RKV_OK && purge->more;)
        status = delete_page(run, purge, error);
    free(purge);
    return status;
}

struct rkv_bytes rkv_page_last_key(struct rkv_bytes page)
{
    struct rkv_bytes key = {0};
    for (size_t at = 0; at < page.size;) {
        const struct rkv_logged *record = (const void *)((const char *)page.data + at);
        key = rkv_logged_key(record);
        at += rkv_logged_bytes(record);
    }
    return key;
}

enum rkv_status rkv_repl_delete_unlisted(struct rkv_repl_run *run, struct rkv_bytes after,
                                         struct rkv_bytes page, bool to_end,
                                         const struct rkv_change *mark, struct rkv_error *error)
{
    struct purge *purge = calloc(1, sizeof *purge);
    if (!purge)
        return rkv_fail(error, RKV_NO_RESOURCES, "no memory to delete old keys");
    purge->page = page;
    purge->before = to_end ? (struct rkv_bytes){0} : rkv_page_last_key(page);
    purge->mark = mark;
    rkv_copy(purge->cursor, after);
    purge->cursor_bytes = after.size;
    enum rkv_status status = RKV_OK;
    for (purge->more = true; status == RKV_OK && purge->more;)
        status = delete_page(run, purge, error);
    free(purge);
    return status;
}

enum rkv_status rkv_repl_purge(struct rkv_repl_run *run, struct rkv_error *error)
{
    enum rkv_status status = rkv_repl_delete_slots(run, error);
    return status == RKV_OK ? rkv_repl_await_commit(run, error) : status;
}
