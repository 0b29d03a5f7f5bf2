/* The latest requests that took long, on either port. Any thread may use it. */
#ifndef RKV_SERVER_SLOWLOG_H
#define RKV_SERVER_SLOWLOG_H

#include "common/base/util.h"

/* Past either, an entry says how much it leaves out, as Redis's do. */
#define RKV_SLOW_WORDS_MAX 32
#define RKV_SLOW_WORD_BYTES_MAX 128
#define RKV_SLOW_PEER_BYTES 160

struct rkv_slow_request {
    uint64_t id, unix_ms; /* of its end; the log sets both */
    uint64_t duration_ns;
    const char *peer, *client_name;
    const struct rkv_bytes *words; /* the command, and its arguments */
    size_t count;
};

struct rkv_slowlog;

/* It keeps no entries until it is resized. NULL without memory. */
struct rkv_slowlog *rkv_slowlog_open(void);
void rkv_slowlog_close(struct rkv_slowlog *log);

/* Drops the oldest entries that no longer fit. */
void rkv_slowlog_resize(struct rkv_slowlog *log, size_t entries_max);
void rkv_slowlog_reset(struct rkv_slowlog *log);

/* Keeps a copy, unless there is no memory for one. It counts either way. */
void rkv_slowlog_add(struct rkv_slowlog *log, const struct rkv_slow_request *request);

/* Shows up to `count_max` entries to `visit`, newest first and under the log's lock. Returns how
 * many. With NULL it only counts. */
size_t rkv_slowlog_visit(struct rkv_slowlog *log, size_t count_max,
                         void (*visit)(void *context, const struct rkv_slow_request *entry),
                         void *context);

/* All that have been added since the start. */
uint64_t rkv_slowlog_total(const struct rkv_slowlog *log);

#endif
