#include "server/storage/packer.h"

#include <stdlib.h>

#include "server/storage/record.h"

/* A buffer is written once it holds this much. It has room for a record more. */
#define WRITE_BYTES (512 * RKV_KIB)
#define BUFFER_BYTES (WRITE_BYTES + 80 * RKV_KIB)
_Static_assert(BUFFER_BYTES > WRITE_BYTES + RKV_LOGGED_BYTES_MAX + RKV_LOG_BLOCK_BYTES, "room");

enum rkv_status rkv_packer_open(struct rkv_packer *packer, bool try_io_uring, uint64_t salt,
                                struct rkv_error *error)
{
    packer->salt = salt;
    bool made = (packer->io = rkv_io_open(try_io_uring));
    for (size_t i = 0; i < RKV_PACKER_BUFFERS && made; i++)
        made = (packer->writes[i].data = aligned_alloc(RKV_LOG_BLOCK_BYTES, BUFFER_BYTES));
    return made ? RKV_OK : rkv_fail(error, RKV_NO_RESOURCES, "no memory to write the disk");
}

void rkv_packer_close(struct rkv_packer *packer)
{
    rkv_io_close(packer->io);
    for (size_t i = 0; i < RKV_PACKER_BUFFERS; i++)
        free(packer->writes[i].data);
}

enum rkv_status rkv_packer_begin(struct rkv_packer *packer, struct rkv_segment *segment,
                                 uint64_t offset, struct rkv_error *error)
{
    packer->segment = segment;
    packer->offset = offset;
    packer->used = packer->current = 0;
    packer->code = 0;
    return rkv_segment_open_file(segment, false, error);
}

static char *end_of(const struct rkv_packer *packer)
{
    return packer->writes[packer->current].data + packer->used;
}

/* Returns whether a write had ended. */
static bool reap(struct rkv_packer *packer, bool wait)
{
    struct rkv_io_request *ended = wait ? rkv_io_wait(packer->io) : rkv_io_poll(packer->io);
    if (ended) {
        packer->busy[ended - packer->writes] = false;
        packer->code = packer->code ? packer->code : ended->code;
    }
    return ended;
}

/* Writes the buffer's whole blocks, and carries the rest over to the next. */
static void write_out(struct rkv_packer *packer)
{
    struct rkv_io_request *write = &packer->writes[packer->current];
    write->fd = packer->segment->fd;
    write->writes = true;
    write->offset = packer->offset;
    write->bytes = (uint32_t)(packer->used - packer->used % RKV_LOG_BLOCK_BYTES);
    if (write->bytes && !packer->code) {
        packer->busy[packer->current] = true;
        rkv_io_start(packer->io, write);
        reap(packer, false);
    }
    packer->current = (packer->current + 1) % RKV_PACKER_BUFFERS;
    while (packer->busy[packer->current])
        reap(packer, true);
    packer->offset += write->bytes;
    packer->used -= write->bytes;
    memcpy(packer->writes[packer->current].data, write->data + write->bytes, packer->used);
}

static void pad_to(struct rkv_packer *packer, uint64_t unit)
{
    uint64_t padding = rkv_round_up(packer->used, unit) - packer->used;
    memset(end_of(packer), 0, padding);
    packer->used += padding;
}

static void add_record(struct rkv_packer *packer, struct rkv_logged head, struct rkv_bytes key,
                       struct rkv_bytes value)
{
    if (packer->used >= WRITE_BYTES)
        write_out(packer);
    struct rkv_logged *record = (void *)end_of(packer);
    uint64_t seed = rkv_packed_seed(packer->salt, packer->segment->id, rkv_packer_position(packer));
    packer->used += rkv_logged_write(record, head, key, value, (struct rkv_bytes){0});
    record->head_sum = rkv_logged_head_sum(record, seed);
}

struct rkv_extent rkv_packer_add(struct rkv_packer *packer, struct rkv_bytes key,
                                 struct rkv_bytes value)
{
    uint64_t offset = rkv_packer_position(packer) + sizeof(struct rkv_logged) + key.size;
    add_record(packer, (struct rkv_logged){.kind = RKV_CHANGE_PUT}, key, value);
    return (struct rkv_extent){packer->segment->id, (uint32_t)offset, (uint32_t)value.size};
}

struct rkv_reference rkv_packer_begin_long(struct rkv_packer *packer, struct rkv_bytes key,
                                           uint64_t id, uint64_t bytes)
{
    uint64_t offset =
        rkv_packer_position(packer) + rkv_record_size(key.size, sizeof(struct rkv_reference));
    struct rkv_reference reference = {
        id, bytes, {packer->segment->id, (uint32_t)offset, (uint32_t)bytes}};
    add_record(packer, (struct rkv_logged){.kind = RKV_CHANGE_PUT, .flags = RKV_LOGGED_ELSEWHERE},
               key, (struct rkv_bytes){&reference, sizeof reference});
    packer->id = id;
    packer->bytes_left = bytes;
    packer->block_number = packer->block_bytes = 0;
    return reference;
}

void rkv_packer_add_part(struct rkv_packer *packer, struct rkv_bytes part)
{
    RKV_ASSERT(part.size <= packer->bytes_left);
    for (size_t done = 0; done < part.size;) {
        if (!packer->block_bytes && packer->used >= WRITE_BYTES)
            write_out(packer);
        size_t step = rkv_min(part.size - done, RKV_BLOCK_VALUE_BYTES - packer->block_bytes);
        if (part.data)
            memcpy(end_of(packer), (const char *)part.data + done, step);
        else
            memset(end_of(packer), 0, step);
        done += step;
        packer->used += step;
        packer->block_bytes += step;
        packer->bytes_left -= step;
        if (packer->bytes_left && packer->block_bytes < RKV_BLOCK_VALUE_BYTES)
            continue;
        struct rkv_bytes block = {end_of(packer) - packer->block_bytes, packer->block_bytes};
        uint64_t sum = rkv_block_sum(packer->id, packer->block_number++, block);
        memcpy(end_of(packer), &sum, sizeof sum);
        packer->used += sizeof sum;
        packer->block_bytes = 0;
    }
    if (!packer->bytes_left)
        pad_to(packer, 8);
}

enum rkv_status rkv_packer_end(struct rkv_packer *packer, bool sync, struct rkv_error *error)
{
    struct rkv_segment *segment = packer->segment;
    pad_to(packer, RKV_LOG_BLOCK_BYTES);
    write_out(packer);
    while (reap(packer, true))
        continue;
    enum rkv_status status = packer->code
                                 ? rkv_file_fail(error, packer->code, "write", segment->folder,
                                                 rkv_segment_name(segment).text)
                             : sync ? rkv_segment_sync(segment, error)
                                    : RKV_OK;
    rkv_segment_close_file(segment);
    return status;
}

/* ---- Spools */

struct filled {
    struct rkv_list node;
    struct rkv_segment *segment;
};

enum rkv_status rkv_spool_open(struct rkv_spool *spool, struct rkv_segment_set *set,
                               bool try_io_uring, uint64_t salt, struct rkv_error *error)
{
    spool->set = set;
    rkv_list_init(&spool->filled);
    return rkv_packer_open(&spool->packer, try_io_uring, salt, error);
}

void rkv_spool_close(struct rkv_spool *spool)
{
    if (!spool->set)
        return;
    /* Whoever needed what it holds has synced it already. */
    (void)rkv_spool_sync(spool, true, NULL);
    rkv_spool_hand_over(spool, 0);
    rkv_packer_close(&spool->packer);
}

enum rkv_status rkv_spool_sync(struct rkv_spool *spool, bool for_good, struct rkv_error *error)
{
    enum rkv_status status = RKV_OK;
    if (spool->begun) {
        status = rkv_packer_end(&spool->packer, true, error);
        spool->offset = rkv_packer_position(&spool->packer);
        spool->begun = false;
        spool->lost_writes |= status != RKV_OK;
    }
    if (!for_good || !spool->segment)
        return status;
    struct filled *filled = malloc(sizeof *filled);
    if (!filled)
        return rkv_fail(error, RKV_NO_RESOURCES, "no memory to write the disk");
    rkv_segment_shorten(spool->segment, spool->offset);
    filled->segment = spool->segment;
    rkv_list_append(&spool->filled, &filled->node);
    spool->segment = NULL;
    return status;
}

enum rkv_status rkv_spool_make_room(struct rkv_spool *spool, uint64_t cost, struct rkv_error *error)
{
    enum rkv_status status = RKV_OK;
    uint64_t position = spool->begun ? rkv_packer_position(&spool->packer) : spool->offset;
    if (spool->segment && position + cost > spool->segment->bytes)
        status = rkv_spool_sync(spool, true, error);
    if (status == RKV_OK && !spool->segment) {
        struct rkv_segment_wish wish = {.claim = RKV_CLAIM_LAST,
                                        .bytes = rkv_segment_figures(spool->set).usual_bytes,
                                        .bytes_min = rkv_max(cost, RKV_SEGMENT_BYTES_MIN),
                                        .drive = spool->drive++};
        status = rkv_segment_create(spool->set, wish, &spool->segment, error);
        spool->offset = 0;
    }
    if (status == RKV_OK && !spool->begun)
        status = rkv_packer_begin(&spool->packer, spool->segment, spool->offset, error);
    spool->begun |= status == RKV_OK;
    return status;
}

void rkv_spool_hand_over(struct rkv_spool *spool, uint64_t moves)
{
    for (struct rkv_list *node; (node = rkv_list_take(&spool->filled));) {
        struct filled *filled = RKV_CONTAINER(node, struct filled, node);
        rkv_segment_seal(filled->segment, 0, moves);
        free(filled);
    }
    if (spool->segment) {
        rkv_segment_share(spool->segment);
        rkv_segment_seal(spool->segment, 0, moves);
    }
}
