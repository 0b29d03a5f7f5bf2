/* Reads and checks the chunks of long values, whose records have been found. From a mapping they
 * are copied. Over RDMA they land in the caller's registered memory through the rails, and
 * otherwise in the connection's own ring, from which they are copied. */
#ifndef RKV_CLIENT_DOWNLOAD_H
#define RKV_CLIENT_DOWNLOAD_H

#include "client/node/read_queue.h"
#include "client/node/state.h"
#include "client/node/task.h"

enum rkv_download_trouble {
    RKV_CHUNKS_FINE,
    RKV_CHUNKS_CHANGED,
    RKV_CHUNKS_OUT_OF_BOUNDS,
};

struct rkv_download {
    struct rkv_list link; /* in one of the lists, unless it only waits for READs */
    struct rkv_sink *sink;
    struct rkv_chunk_walk walk;
    enum rkv_download_trouble trouble;
    uint64_t patient_until_ns; /* for a rail that is connecting, which needs the server's help */
    uint32_t reads;            /* posted, and not yet checked */
    uint32_t overtaken;        /* by this many chunks of shorter values */
};

struct rkv_downloads {
    struct rkv_node *node;
    struct rkv_list waiting;
    /* For the owner to take out. Nothing is on its way into their buffers any more. */
    struct rkv_list ended;
    uint8_t *scratch; /* the owner's, for a mapping; RKV_CHUNK_BYTES */
    unsigned ring_chunks;
    struct rkv_rail_reads *on_rails; /* one for each of the node's rails, once any is used */
};

void rkv_downloads_init(struct rkv_downloads *downloads, struct rkv_node *node, uint8_t *scratch);
void rkv_downloads_close(struct rkv_downloads *downloads);

/* `sink` is open for at least one byte. The record's bytes stay in place until the end. */
void rkv_download_start(struct rkv_downloads *downloads, struct rkv_download *download,
                        struct rkv_record_view record, struct rkv_sink *sink, uint64_t deadline_ns);

/* On return nothing touches its buffers, which may cost rails. */
void rkv_download_cancel(struct rkv_downloads *downloads, struct rkv_download *download);

/* From a mapping, while some are waiting: copies one chunk. */
void rkv_downloads_copy(struct rkv_downloads *downloads);

/* Over RDMA: takes in a chunk that has landed in the ring; and posts more READs, and then checks
 * the chunks that the rails have brought. A failure is the connection's. */
void rkv_downloads_take(struct rkv_downloads *downloads, const struct rkv_posted_read *posted);
enum rkv_status rkv_downloads_step(struct rkv_downloads *downloads, struct rkv_error *error);

#endif
