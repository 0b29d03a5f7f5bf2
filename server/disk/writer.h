/* Does one write at a time without making its caller wait: through io_uring, or on a thread.
 * One thread at a time may use it, though not always the same one. */
#ifndef RKV_SERVER_DISK_WRITER_H
#define RKV_SERVER_DISK_WRITER_H

#include "server/disk/disk.h"

struct rkv_writer;

struct rkv_write {
    int fd;
    const char *data;
    uint32_t bytes;
    uint64_t offset;
};

/* `signal_fd` is an eventfd to signal when a write may have ended, or -1. */
enum rkv_status rkv_writer_create(bool try_io_uring, int signal_fd, struct rkv_writer **writer,
                                  struct rkv_error *error);
void rkv_writer_destroy(struct rkv_writer *writer);

/* "io_uring" or "thread". */
const char *rkv_writer_name(const struct rkv_writer *writer);

void rkv_writer_start(struct rkv_writer *writer, struct rkv_write write);

/* Whether rkv_writer_finish() has anything to look at. For any thread, with no system call. */
bool rkv_writer_ready(const struct rkv_writer *writer);

/* Whether the write has ended; if so, *code is 0 or an errno value. */
bool rkv_writer_finish(struct rkv_writer *writer, int *code);

/* Waits for the write to end, and gives its code. */
int rkv_writer_wait(struct rkv_writer *writer);

#endif
