/* Group commit. One group is being written at any time, and the next takes all that arrived in the
 * meantime. With `sync`, whichever worker polls plays the log writer, so no thread is woken for a
 * put. Without it, a thread of the disk's does. */
#ifndef RKV_SERVER_DISK_LOG_WRITER_H
#define RKV_SERVER_DISK_LOG_WRITER_H

#include "server/storage/parts.h"

enum rkv_status rkv_log_writer_open(struct rkv_disk *disk, struct rkv_error *error);

/* Without `sync`, it writes what is left first. */
void rkv_log_writer_stop(struct rkv_log_writer *writer);
void rkv_log_writer_close(struct rkv_log_writer *writer);

/* "io_uring" or "thread". */
const char *rkv_log_writer_name(const struct rkv_log_writer *writer);

/* The end of the last transaction that is durable and that the commit watermark has passed. */
uint64_t rkv_log_writer_committed(const struct rkv_log_writer *writer);

/* What a get that starts now must see. Without `sync`, that is all that has been appended. */
uint64_t rkv_log_writer_visible(const struct rkv_log_writer *writer);

/* Without `sync`, for an append that finds the log `idle` or not: the time after which the oldest
 * change that is not durable has waited too long, by CLOCK_MONOTONIC_COARSE. */
uint64_t rkv_log_writer_deadline_ns(struct rkv_log_writer *writer, bool idle);

#endif
