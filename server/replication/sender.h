/* Sends a primary's snapshot and log to one follower: a replica, or the target of a move. It
 * belongs to the worker that has the connection. */
#ifndef RKV_SERVER_REPLICATION_SENDER_H
#define RKV_SERVER_REPLICATION_SENDER_H

#include "server/replication/progress.h"
#include "server/storage/copies.h"

struct rkv_sender;

/* One FETCH. A sender has one for a batch at a time, and a window of them for long values. */
struct rkv_fetch {
    /* Set by the caller; the rest starts as zeros. */
    struct rkv_bytes key; /* of a long value, and valid to the end; empty for the next batch */
    struct rkv_reference reference;
    void (*notify)(struct rkv_fetch *fetch); /* from any thread: step it again */

    enum rkv_status status;
    char *memory; /* with RKV_OK: the answer, for the caller to free */
    size_t bytes;
    uint64_t digest; /* of a long value, with the seed 0 */
    struct rkv_error error;

    /* The disk's while `working`. */
    bool working;
    struct rkv_sender *sender;
    struct rkv_disk_job job;
    struct rkv_log_read log_read;
    struct iovec piece;
};

/* `request` is the data of a FOLLOW frame. */
enum rkv_status rkv_sender_open(struct rkv_replica_progress *progress, struct rkv_disk *disk,
                                struct rkv_bytes request, struct rkv_sender **sender,
                                struct rkv_error *error);

/* Before each fetch of a long value, whether the sender reads that or the caller has it in memory.
 * `count` earlier ones are still being sent, and have `bytes`. */
enum rkv_status rkv_sender_admit_value(struct rkv_sender *sender, const struct rkv_fetch *fetch,
                                       unsigned count, uint64_t bytes, struct rkv_error *error);

/* The follower has this much of long values still to store, and gets time for that. */
void rkv_sender_allow_for(struct rkv_sender *sender, uint64_t bytes);

/* Returns whether the fetch has ended. If not, its notify() will be called. */
bool rkv_sender_step(struct rkv_sender *sender, struct rkv_fetch *fetch);

/* RKV_PROTOCOL for more than it has been sent. */
enum rkv_status rkv_sender_acknowledge(struct rkv_sender *sender, uint64_t position,
                                       struct rkv_error *error);

/* RKV_PROTOCOL for a time that this server cannot have given it. */
enum rkv_status rkv_sender_take_promise(struct rkv_sender *sender, uint64_t since_ns,
                                        struct rkv_error *error);

/* Frames have moved on its connection. */
void rkv_sender_hear(struct rkv_sender *sender);

/* Its connection has ended. A fetch that waits is notified soon. */
void rkv_sender_hang_up(struct rkv_sender *sender);

/* After that, once no fetch waits. Accepts NULL. */
void rkv_sender_close(struct rkv_sender *sender);

#endif
