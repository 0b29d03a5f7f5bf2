/* Reading values out of their segments, past the page cache and many at a time. */
#ifndef RKV_SERVER_DISK_EXTENT_H
#define RKV_SERVER_DISK_EXTENT_H

#include "server/storage/io.h"
#include "server/storage/segment.h"

/* One read. It starts as all zeros, and keeps its buffer for the next. */
struct rkv_range_read {
    struct rkv_io_request request;
    struct rkv_segment *segment; /* NULL when it is not in use */
    uint64_t offset, bytes, capacity;
    void *context; /* the caller's */
};

/* One thread's means of reading. */
struct rkv_range_reader {
    struct rkv_io *io;
    unsigned running;
    struct rkv_range_read reads[RKV_IO_DEPTH];
};

/* It starts as all zeros. Close it even after a failure. */
enum rkv_status rkv_range_reader_open(struct rkv_range_reader *reader, bool try_io_uring,
                                      struct rkv_error *error);
void rkv_range_reader_close(struct rkv_range_reader *reader);

/* Starts one of the reader's reads, of a segment that stays held until it has ended. RKV_BUSY means
 * that another must end first. */
enum rkv_status rkv_range_start(struct rkv_range_reader *reader, struct rkv_range_read *read,
                                struct rkv_segment *segment, uint64_t offset, uint64_t bytes,
                                struct rkv_error *error);

/* Gives a read that has ended; NULL if none has, which with `wait` means that none is running. */
struct rkv_range_read *rkv_range_next(struct rkv_range_reader *reader, bool wait);

/* The bytes of a read that has ended. The second verifies them as a short value. */
enum rkv_status rkv_range_bytes(const struct rkv_range_read *read, struct rkv_bytes *bytes,
                                struct rkv_error *error);
enum rkv_status rkv_range_value(const struct rkv_range_read *read, uint32_t sum,
                                struct rkv_bytes *value, struct rkv_error *error);

/* Reads one range with nothing else running. The bytes last until the reader's next read. */
enum rkv_status rkv_range_read_now(struct rkv_range_reader *reader, struct rkv_segment *segment,
                                   uint64_t offset, uint64_t size, struct rkv_bytes *bytes,
                                   struct rkv_error *error);

/* ---- Long values */

/* A place in some pieces of memory. */
struct rkv_scatter {
    const struct iovec *piece;
    size_t offset;
};

/* Copies to the place and moves it on. With NULL data it only moves. */
void rkv_scatter_put(struct rkv_scatter *to, struct rkv_bytes bytes);

uint64_t rkv_pieces_bytes(const struct iovec *pieces, size_t count);

/* Some of a long value that lies within its extent. */
struct rkv_block_read {
    struct rkv_segment *segment; /* held */
    struct rkv_reference reference;
    uint64_t offset, bytes;
    struct rkv_scatter to;
    void (*done)(struct rkv_block_read *read); /* may be NULL */

    enum rkv_status status;
    struct rkv_error error;
    unsigned unfinished;
};

/* Waits: reads and verifies them all. */
void rkv_blocks_read(struct rkv_range_reader *reader, struct rkv_block_read *const *reads,
                     size_t count);

#endif
