/* Puts a source's batches in this server's log, and acknowledges them once they are committed. */
#ifndef RKV_SERVER_REPLICATION_RECEIVER_H
#define RKV_SERVER_REPLICATION_RECEIVER_H

#include "server/replication/fetcher.h"

#define RKV_UNACKED_MAX 64
#define RKV_QUEUED_BATCHES_MAX 64

/* One that has arrived, and may have to wait for long values. */
struct rkv_queued_batch {
    char *data; /* struct rkv_batch, and then the records */
    size_t bytes;
    size_t asked, applied; /* up to there, the long values were asked for; the records applied */
};

/* It starts as zeros, but for the connection's job. It serves one connection. */
struct rkv_receiver {
    struct rkv_primary_conn conn;
    struct rkv_fetcher fetcher;
    struct rkv_primary_call next; /* for the next batch */
    bool asked_for_next;
    struct rkv_queued_batch queue[RKV_QUEUED_BATCHES_MAX];
    unsigned first, queued;
    size_t queued_bytes;
    bool started, whole;
    /* A snapshot replaces a whole copy page by page, so that it never drops a value that its source
     * has lost. Beyond the last page's last key are the old keys, as they were. */
    bool had_copy, has_old_keys;
    size_t paged_bytes;
    uint8_t paged[RKV_KEY_BYTES_MAX];
    uint64_t end; /* in this log, of the last change that came */
    struct rkv_change *changes;
    size_t count, capacity, bytes;
    unsigned unacked_count;
    struct {
        uint64_t end, position;
    } unacked[RKV_UNACKED_MAX];
};

/* Connects, and asks to follow. */
enum rkv_status rkv_receiver_open(struct rkv_receiver *receiver, struct rkv_error *error);

/* Takes batches until something fails, or the job is cancelled. */
enum rkv_status rkv_receiver_run(struct rkv_receiver *receiver, struct rkv_error *error);

void rkv_receiver_close(struct rkv_receiver *receiver);

#endif
