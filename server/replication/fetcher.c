#include "server/replication/fetcher.h"

#include <stdlib.h>

#define SPARES_KEPT_NS RKV_NS_PER_S

static struct rkv_fetched_value *value_at(struct rkv_fetcher *fetcher, unsigned place)
{
    return &fetcher->values[(fetcher->first + place) % RKV_WINDOW_VALUES];
}

/* ---- Memory */

static struct rkv_buffer take_spare(struct rkv_fetcher *fetcher)
{
    if (!fetcher->spare_count)
        return (struct rkv_buffer){0};
    struct rkv_buffer spare = fetcher->spares[--fetcher->spare_count];
    fetcher->spare_bytes -= spare.size;
    return spare;
}

static void give_back(struct rkv_fetcher *fetcher, struct rkv_buffer memory)
{
    if (!memory.data || fetcher->spare_count == RKV_COUNT(fetcher->spares) ||
        fetcher->spare_bytes + memory.size > RKV_WINDOW_BYTES) {
        free(memory.data);
        return;
    }
    fetcher->spares[fetcher->spare_count++] = memory;
    fetcher->spare_bytes += memory.size;
}

static void free_spares(struct rkv_fetcher *fetcher)
{
    while (fetcher->spare_count)
        free(take_spare(fetcher).data);
}

/* ---- One value */

enum rkv_status rkv_fetcher_ask(struct rkv_fetcher *fetcher, const struct rkv_logged *record,
                                struct rkv_error *error)
{
    struct rkv_primary_conn *conn = fetcher->conn;
    uint64_t bytes = rkv_reference_in(rkv_logged_value(record)).bytes;
    if (bytes <= RKV_INLINE_BYTES_MAX || bytes > RKV_VALUE_BYTES_MAX)
        return rkv_fail(error, RKV_PROTOCOL, "a long value has an impossible length");
    if (!rkv_window_admits(fetcher->count, conn->unstored_bytes, bytes))
        return RKV_BUSY;
    struct rkv_fetched_value *value = value_at(fetcher, fetcher->count);
    *value = (struct rkv_fetched_value){.key = rkv_logged_key(record),
                                        .bytes = bytes,
                                        .call = {.bytes_max = bytes, .has_digest = true}};
    struct rkv_frame request = {.header = {.type = RKV_FRAME_FETCH,
                                           .version = record->version,
                                           .size = conn->unstored_bytes + bytes},
                                .key = value->key,
                                .data = rkv_logged_value(record)};
    if (!rkv_primary_conn_send(conn, &request, &value->call))
        return RKV_BUSY;
    struct rkv_buffer spare = take_spare(fetcher);
    if (spare.size <= 2 * bytes)
        value->call.memory = spare;
    else
        free(spare.data);
    fetcher->count++;
    conn->unstored_bytes += bytes;
    return RKV_OK;
}

static enum rkv_status take_reply(struct rkv_fetched_value *value, struct rkv_error *error)
{
    value->status = rkv_primary_call_status(&value->call, error);
    if (value->status == RKV_NOT_FOUND || value->status == RKV_CORRUPT) {
        value->stage = RKV_VALUE_READY;
        return RKV_OK;
    }
    if (value->status == RKV_OK && value->call.bytes != value->bytes)
        return rkv_fail(error, RKV_PROTOCOL, "a long value is shorter than its record says");
    value->stage = RKV_VALUE_UNWRITTEN;
    return value->status;
}

static void start_write(struct rkv_repl_run *run, struct rkv_fetched_value *value)
{
    value->stage = RKV_VALUE_WRITING;
    value->piece = (struct iovec){value->call.memory.data, value->bytes};
    value->write.job = (struct rkv_disk_job){
        .kind = RKV_JOB_WRITE_BLOB, .key = value->key, .pieces = &value->piece, .piece_count = 1};
    rkv_repl_start_disk_job(run, &value->write);
}

static enum rkv_status end_write(struct rkv_repl_run *run, struct rkv_fetched_value *value,
                                 struct rkv_error *error)
{
    enum rkv_status status = rkv_repl_end_disk_job(run, &value->write, error);
    value->stage = status == RKV_OK ? RKV_VALUE_READY : RKV_VALUE_UNWRITTEN;
    value->retry_ns = rkv_now_ns() + RKV_NS_PER_MS;
    return status == RKV_BUSY ? RKV_OK : status;
}

/* ---- All of them */

enum rkv_status rkv_fetcher_advance(struct rkv_fetcher *fetcher, bool *is_held_up,
                                    struct rkv_error *error)
{
    if (!fetcher->count && !fetcher->spare_count)
        return RKV_OK;
    uint64_t now_ns = rkv_now_ns();
    if (fetcher->count)
        fetcher->used_ns = now_ns;
    else if (now_ns > fetcher->used_ns + SPARES_KEPT_NS)
        free_spares(fetcher);
    enum rkv_status status = RKV_OK;
    /* While the disk is short of room, later values must not take what an earlier one waits for. */
    bool refused = false;
    for (unsigned i = 0; i < fetcher->count && status == RKV_OK; i++) {
        struct rkv_fetched_value *value = value_at(fetcher, i);
        if (value->stage == RKV_VALUE_ARRIVING && !value->call.awaited)
            status = take_reply(value, error);
        else if (value->stage == RKV_VALUE_WRITING && value->write.ended)
            status = end_write(fetcher->conn->run, value, error);
        if (status == RKV_OK && value->stage == RKV_VALUE_UNWRITTEN && !refused &&
            now_ns >= value->retry_ns)
            start_write(fetcher->conn->run, value);
        refused |= value->retry_ns && value->stage != RKV_VALUE_READY;
    }
    *is_held_up |= refused;
    return status;
}

struct rkv_fetched_value *rkv_fetcher_first(struct rkv_fetcher *fetcher)
{
    struct rkv_fetched_value *value = value_at(fetcher, 0);
    return fetcher->count && value->stage == RKV_VALUE_READY ? value : NULL;
}

void rkv_fetcher_drop_first(struct rkv_fetcher *fetcher)
{
    struct rkv_fetched_value *value = value_at(fetcher, 0);
    rkv_blob_release(value->write.job.blob);
    give_back(fetcher, value->call.memory);
    fetcher->conn->unstored_bytes -= value->bytes;
    fetcher->first = (fetcher->first + 1) % RKV_WINDOW_VALUES;
    fetcher->count--;
}

void rkv_fetcher_close(struct rkv_fetcher *fetcher)
{
    while (fetcher->count) {
        struct rkv_fetched_value *value = value_at(fetcher, 0);
        if (value->stage == RKV_VALUE_WRITING)
            (void)rkv_repl_end_disk_job(fetcher->conn->run, &value->write, NULL);
        rkv_fetcher_drop_first(fetcher);
    }
    free_spares(fetcher);
}
