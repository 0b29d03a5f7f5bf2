/* Brings the long values that a source's records refer to, and writes them to this server's disk.
 * Many are on their way at a time, and they are handed out in the order asked for. */
#ifndef RKV_SERVER_REPLICATION_FETCHER_H
#define RKV_SERVER_REPLICATION_FETCHER_H

#include "server/replication/primary_conn.h"

struct rkv_fetched_value {
    enum {
        RKV_VALUE_ARRIVING,
        RKV_VALUE_UNWRITTEN, /* it has arrived, and the disk is busy */
        RKV_VALUE_WRITING,
        RKV_VALUE_READY,
    } stage;
    /* Once it is ready: RKV_OK, and write.job.blob is for the caller to take; RKV_NOT_FOUND if a
     * later record has replaced it; or RKV_CORRUPT if the source has lost it. */
    enum rkv_status status;
    struct rkv_bytes key;
    uint64_t bytes, retry_ns;
    struct rkv_primary_call call;
    struct iovec piece;
    struct rkv_repl_disk_job write;
};

/* It starts as zeros, but for `conn`. */
struct rkv_fetcher {
    struct rkv_primary_conn *conn;
    unsigned first, count;
    struct rkv_fetched_value values[RKV_WINDOW_VALUES];
    /* Memory that earlier values have used. Fresh memory would cost a fault for each page. */
    struct rkv_buffer spares[RKV_WINDOW_VALUES];
    unsigned spare_count;
    uint64_t spare_bytes, used_ns;
};

/* Asks for the value of a record, which must last until that is dropped. RKV_BUSY, with no message,
 * while the window or the link is full. */
enum rkv_status rkv_fetcher_ask(struct rkv_fetcher *fetcher, const struct rkv_logged *record,
                                struct rkv_error *error);

/* Call it after every wait. Sets *is_held_up if it should be called again in a millisecond. */
enum rkv_status rkv_fetcher_advance(struct rkv_fetcher *fetcher, bool *is_held_up,
                                    struct rkv_error *error);

/* The oldest value, or NULL unless that is ready. The second drops it. */
struct rkv_fetched_value *rkv_fetcher_first(struct rkv_fetcher *fetcher);
void rkv_fetcher_drop_first(struct rkv_fetcher *fetcher);

/* After its connection is closed. It waits for the writes that have begun. */
void rkv_fetcher_close(struct rkv_fetcher *fetcher);

#endif
