/* Does one write at a time without making its caller wait: through io_uring, or on a thread.
 * One thread at a time may use it, though not always the same one. */
#ifndef RKV_SERVER_DISK_LOG_IO_H
#define RKV_SERVER_DISK_LOG_IO_H

#include "server/storage/disk.h"

struct rkv_log_io;

struct rkv_log_write {
    int fd;
    const char *data;
    uint32_t bytes;
    uint64_t offset;
};

/* `signal_fd` is an eventfd to signal when a write may have ended, or -1. */
enum rkv_status rkv_log_io_create(bool try_io_uring, int signal_fd, struct rkv_log_io **io,
                                  struct rkv_error *error);
void rkv_log_io_destroy(struct rkv_log_io *io);

/* "io_uring" or "thread". */
const char *rkv_log_io_name(const struct rkv_log_io *io);

void rkv_log_io_start(struct rkv_log_io *io, struct rkv_log_write write);

/* Whether rkv_log_io_finish() has anything to look at. For any thread, with no system call. */
bool rkv_log_io_ready(const struct rkv_log_io *io);

/* Whether the write has ended; if so, *code is 0 or an errno value. */
bool rkv_log_io_finish(struct rkv_log_io *io, int *code);

/* Waits for the write to end, and gives its code. */
int rkv_log_io_wait(struct rkv_log_io *io);

#endif
