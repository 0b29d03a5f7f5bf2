#include "server/replication/purge.h"

#include <stdlib.h>

/* A page's deletes are one transaction, which may always take this much. */
#define PAGE_BYTES (RKV_INLINE_BYTES_MAX - 1024)
#define PAGE_KEYS_MAX 65536

struct purge {
    struct rkv_repl_disk_job scan;
    const bool *slots;
    size_t count, bytes, visited, cursor_bytes;
    bool more;
    struct rkv_change changes[PAGE_BYTES / sizeof(struct rkv_logged)];
    uint8_t keys[PAGE_BYTES + RKV_KEY_BYTES_MAX];
    uint8_t cursor[RKV_KEY_BYTES_MAX], start[RKV_KEY_BYTES_MAX];
};

static bool visit(struct rkv_disk_job *job, const struct rkv_disk_item *item)
{
    struct purge *purge = RKV_CONTAINER(job, struct purge, scan.job);
    if (purge->slots[rkv_slot_of(item->key)] && !rkv_is_catalog_key(item->key)) {
        uint8_t *key = purge->keys + purge->bytes;
        rkv_copy(key, item->key);
        purge->changes[purge->count++] =
            (struct rkv_change){.kind = RKV_CHANGE_DELETE, .key = {key, item->key.size}};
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
                                            .after_key = true,
                                            .with_expired = true,
                                            .visit = visit};
    uint64_t end;
    enum rkv_status status = rkv_repl_run_disk_job(run, &purge->scan, error);
    if (status != RKV_OK || !purge->count)
        return status;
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

enum rkv_status rkv_repl_purge(struct rkv_repl_run *run, struct rkv_error *error)
{
    rkv_engine_drop_slots(run->options.engine, run->job.slots);
    enum rkv_status status = rkv_repl_delete_slots(run, error);
    return status == RKV_OK ? rkv_repl_await_commit(run, error) : status;
}
