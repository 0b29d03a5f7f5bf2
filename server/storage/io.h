/* Many reads and writes at a time, for one thread: through io_uring, or else one by one. */
#ifndef RKV_SERVER_DISK_IO_H
#define RKV_SERVER_DISK_IO_H

#include "server/storage/disk.h"

#define RKV_IO_DEPTH 32

struct rkv_io;

struct rkv_io_request {
    struct rkv_list node; /* the queue's */
    int fd;
    bool writes;
    char *data;
    uint32_t bytes;
    uint64_t offset;
    int code; /* once it has ended: as from rkv_file_read() or rkv_file_write() */
};

/* NULL if there is no memory. */
struct rkv_io *rkv_io_open(bool try_io_uring);

/* Accepts NULL. No request may be outstanding. */
void rkv_io_close(struct rkv_io *io);

/* Whether requests overlap. */
bool rkv_io_has_ring(const struct rkv_io *io);

/* At most RKV_IO_DEPTH may be outstanding. It may not begin until one of the next two is called. */
void rkv_io_start(struct rkv_io *io, struct rkv_io_request *request);

/* Gives a request that has ended, or NULL. The second waits, unless none is outstanding. */
struct rkv_io_request *rkv_io_poll(struct rkv_io *io);
struct rkv_io_request *rkv_io_wait(struct rkv_io *io);

#endif
