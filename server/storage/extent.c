#include "server/storage/extent.h"

#include <errno.h>
#include <stdlib.h>

#define BLOCKS_PER_READ 16
#define BLOCK_READS_MAX 8

enum rkv_status rkv_range_reader_open(struct rkv_range_reader *reader, bool try_io_uring,
                                      struct rkv_error *error)
{
    reader->io = rkv_io_open(try_io_uring);
    return reader->io ? RKV_OK : rkv_fail(error, RKV_NO_RESOURCES, "no memory to read the disk");
}

void rkv_range_reader_close(struct rkv_range_reader *reader)
{
    rkv_io_close(reader->io);
    for (size_t i = 0; i < RKV_COUNT(reader->reads); i++)
        free(reader->reads[i].request.data);
}

enum rkv_status rkv_range_start(struct rkv_range_reader *reader, struct rkv_range_read *read,
                                struct rkv_segment *segment, uint64_t offset, uint64_t bytes,
                                struct rkv_error *error)
{
    struct rkv_io_request *request = &read->request;
    uint64_t capacity = rkv_round_up(bytes, RKV_LOG_BLOCK_BYTES) + RKV_LOG_BLOCK_BYTES;
    if (capacity > read->capacity) {
        free(request->data);
        request->data = aligned_alloc(RKV_LOG_BLOCK_BYTES, capacity);
        read->capacity = request->data ? capacity : 0;
    }
    if (!request->data)
        return rkv_fail(error, RKV_NO_RESOURCES, "no memory to read the disk");
    enum rkv_status status = rkv_segment_open_file(segment, reader->running, error);
    if (status != RKV_OK)
        return status;
    read->segment = segment;
    read->offset = offset;
    read->bytes = bytes;
    request->fd = segment->fd;
    request->offset = offset - offset % segment->alignment;
    request->bytes = (uint32_t)(rkv_round_up(offset + bytes, segment->alignment) - request->offset);
    rkv_io_start(reader->io, request);
    rkv_segment_note_read(segment, request->bytes);
    reader->running++;
    return RKV_OK;
}

struct rkv_range_read *rkv_range_next(struct rkv_range_reader *reader, bool wait)
{
    struct rkv_io_request *ended = wait ? rkv_io_wait(reader->io) : rkv_io_poll(reader->io);
    if (!ended)
        return NULL;
    struct rkv_range_read *read = RKV_CONTAINER(ended, struct rkv_range_read, request);
    rkv_segment_close_file(read->segment);
    reader->running--;
    return read;
}

static enum rkv_status damaged(const struct rkv_segment *segment, uint64_t offset, const char *what,
                               struct rkv_error *error)
{
    return rkv_file_damaged(error, segment->folder, rkv_segment_name(segment).text, offset, what);
}

enum rkv_status rkv_range_bytes(const struct rkv_range_read *read, struct rkv_bytes *bytes,
                                struct rkv_error *error)
{
    const struct rkv_io_request *request = &read->request;
    *bytes = (struct rkv_bytes){request->data + (read->offset - request->offset), read->bytes};
    if (request->code == ENODATA)
        return damaged(read->segment, read->offset, "the file is cut short", error);
    /* A bad sector is damage like any other, and must not stop a backup or a repair. */
    if (request->code == EIO || request->code == EBADMSG || request->code == EILSEQ)
        return damaged(read->segment, read->offset, "the drive cannot read it", error);
    if (request->code)
        return rkv_file_fail(error, request->code, "read", read->segment->folder,
                             rkv_segment_name(read->segment).text);
    return RKV_OK;
}

enum rkv_status rkv_range_value(const struct rkv_range_read *read, uint32_t sum,
                                struct rkv_bytes *value, struct rkv_error *error)
{
    enum rkv_status status = rkv_range_bytes(read, value, error);
    if (status == RKV_OK && rkv_value_sum(*value) != sum)
        return damaged(read->segment, read->offset, "the value there fails its checksum", error);
    return status;
}

enum rkv_status rkv_range_read_now(struct rkv_range_reader *reader, struct rkv_segment *segment,
                                   uint64_t offset, uint64_t size, struct rkv_bytes *bytes,
                                   struct rkv_error *error)
{
    enum rkv_status status = rkv_range_start(reader, reader->reads, segment, offset, size, error);
    if (status == RKV_OK)
        status = rkv_range_bytes(rkv_range_next(reader, true), bytes, error);
    reader->reads->segment = NULL;
    return status;
}

/* ---- Long values */

void rkv_scatter_put(struct rkv_scatter *to, struct rkv_bytes bytes)
{
    for (size_t done = 0; done < bytes.size;) {
        size_t step = rkv_min(bytes.size - done, to->piece->iov_len - to->offset);
        if (step && bytes.data)
            memcpy((char *)to->piece->iov_base + to->offset, (const char *)bytes.data + done, step);
        done += step;
        *to = step ? (struct rkv_scatter){to->piece, to->offset + step}
                   : (struct rkv_scatter){to->piece + 1, 0};
    }
}

uint64_t rkv_pieces_bytes(const struct iovec *pieces, size_t count)
{
    uint64_t bytes = 0;
    for (size_t i = 0; i < count; i++)
        bytes += pieces[i].iov_len;
    return bytes;
}

/* What one range read is for: these bytes of the value. */
struct block_run {
    struct rkv_block_read *whole;
    uint64_t from, until;
    struct rkv_scatter to;
};

static void end_part(struct rkv_block_read *whole)
{
    if (--whole->unfinished == 0 && whole->done)
        whole->done(whole);
}

static enum rkv_status unpack(const struct rkv_range_read *read, struct block_run *run,
                              struct rkv_error *error)
{
    struct rkv_bytes stored;
    enum rkv_status status = rkv_range_bytes(read, &stored, error);
    uint64_t number = run->from / RKV_BLOCK_VALUE_BYTES;
    for (uint64_t at = 0; status == RKV_OK && at < stored.size; at += RKV_BLOCK_BYTES, number++) {
        const char *data = (const char *)stored.data + at;
        uint64_t sum, size = rkv_min(RKV_BLOCK_BYTES, stored.size - at) - sizeof sum;
        memcpy(&sum, data + size, sizeof sum);
        if (sum != rkv_block_sum(run->whole->reference.id, number, (struct rkv_bytes){data, size}))
            return damaged(read->segment, read->offset + at, "a block fails its checksum", error);
        uint64_t start = number * RKV_BLOCK_VALUE_BYTES, skipped = rkv_minus(run->from, start);
        rkv_scatter_put(&run->to, (struct rkv_bytes){data + skipped,
                                                     rkv_min(size, run->until - start) - skipped});
    }
    return status;
}

static void end_run(struct rkv_range_reader *reader)
{
    struct rkv_range_read *read = rkv_range_next(reader, true);
    struct block_run *run = read->context;
    if (run->whole->status == RKV_OK)
        run->whole->status = unpack(read, run, &run->whole->error);
    read->segment = NULL;
    end_part(run->whole);
}

/* Starts the next run from `at`, if it can just now. Returns how many bytes that is for. */
static uint64_t start_run(struct rkv_range_reader *reader, struct block_run *runs,
                          struct rkv_block_read *whole, uint64_t at)
{
    const struct rkv_extent *extent = &whole->reference.extent;
    unsigned slot = 0;
    while (reader->reads[slot].segment)
        slot++;
    uint64_t first = at / RKV_BLOCK_VALUE_BYTES;
    uint64_t until =
        rkv_min(whole->offset + whole->bytes, (first + BLOCKS_PER_READ) * RKV_BLOCK_VALUE_BYTES);
    uint64_t end =
        rkv_blocks_bytes(rkv_min(rkv_round_up(until, RKV_BLOCK_VALUE_BYTES), extent->bytes));
    enum rkv_status status = rkv_range_start(reader, &reader->reads[slot], whole->segment,
                                             extent->offset + first * RKV_BLOCK_BYTES,
                                             end - first * RKV_BLOCK_BYTES, &whole->error);
    if (status != RKV_OK) {
        whole->status = status == RKV_BUSY ? RKV_OK : status;
        return 0;
    }
    runs[slot] = (struct block_run){whole, at, until, whole->to};
    reader->reads[slot].context = &runs[slot];
    rkv_scatter_put(&whole->to, (struct rkv_bytes){NULL, until - at});
    whole->unfinished++;
    return until - at;
}

void rkv_blocks_read(struct rkv_range_reader *reader, struct rkv_block_read *const *reads,
                     size_t count)
{
    struct block_run runs[BLOCK_READS_MAX];
    for (size_t i = 0; i < count; i++) {
        struct rkv_block_read *whole = reads[i];
        whole->status = RKV_OK;
        whole->unfinished = 1;
        for (uint64_t done = 0; done < whole->bytes && whole->status == RKV_OK;) {
            uint64_t started = reader->running < BLOCK_READS_MAX
                                   ? start_run(reader, runs, whole, whole->offset + done)
                                   : 0;
            done += started;
            if (!started && reader->running)
                end_run(reader);
        }
        end_part(whole);
    }
    while (reader->running)
        end_run(reader);
}
