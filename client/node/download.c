#include "client/node/download.h"

#include <stdlib.h>

#define RING_CHUNKS_MAX 3 /* which leaves room for the longest record */

struct rail_read {
    struct rkv_download *download;
    struct rkv_chunk_read chunk;
    uint32_t number; /* of the chunk */
    size_t piece_count;
    struct rkv_buffer pieces[RKV_RAIL_READ_PIECES];
};

/* The chunks that one rail has in flight, and as many again that it has brought and that are yet to
 * be checked. They are counted as the rail counts them. */
struct rkv_rail_reads {
    uint32_t generation, posted, checked;
    struct rail_read reads[2 * RKV_RAIL_READS];
};

static struct rkv_download *download_of(struct rkv_list *link)
{
    return RKV_CONTAINER(link, struct rkv_download, link);
}

static struct rail_read *read_at(struct rkv_rail_reads *on_rail, uint32_t number)
{
    return &on_rail->reads[number % RKV_COUNT(on_rail->reads)];
}

void rkv_downloads_init(struct rkv_downloads *downloads, struct rkv_node *node, uint8_t *scratch)
{
    *downloads = (struct rkv_downloads){.node = node, .scratch = scratch};
    rkv_list_init(&downloads->waiting);
    rkv_list_init(&downloads->ended);
}

void rkv_downloads_close(struct rkv_downloads *downloads)
{
    free(downloads->on_rails);
}

/* ---- A download's course */

/* In order, except that it goes before those with far more left, which are put off only so long. */
static void queue(struct rkv_downloads *downloads, struct rkv_download *download)
{
    uint32_t left = download->walk.end - download->walk.next;
    struct rkv_list *later = &downloads->waiting;
    for (; later->previous != &downloads->waiting; later = later->previous) {
        struct rkv_download *other = download_of(later->previous);
        if ((other->walk.end - other->walk.next) / 4 <= left || other->overtaken > other->walk.end)
            break;
        other->overtaken += left;
    }
    rkv_list_append(later, &download->link);
}

void rkv_download_start(struct rkv_downloads *downloads, struct rkv_download *download,
                        struct rkv_record_view record, struct rkv_sink *sink, uint64_t deadline_ns)
{
    uint64_t now_ns = downloads->node->rails ? rkv_now_ns() : deadline_ns;
    uint64_t left_ns = deadline_ns - rkv_min(now_ns, deadline_ns);
    *download = (struct rkv_download){.sink = sink,
                                      .patient_until_ns = now_ns + left_ns / 4,
                                      .walk = rkv_chunk_walk(record, sink->offset, sink->bytes)};
    queue(downloads, download);
}

/* Nothing else may fill its buffers until the last READ into them has completed. */
static void review(struct rkv_downloads *downloads, struct rkv_download *download)
{
    if (download->trouble == RKV_CHUNKS_FINE && download->walk.next < download->walk.end)
        return;
    rkv_list_remove(&download->link);
    if (download->reads == 0)
        rkv_list_append(&downloads->ended, &download->link);
}

/* Describes the next chunk. False if it is out of bounds, which stops the download. */
static bool peek_chunk(struct rkv_downloads *downloads, struct rkv_download *download,
                       struct rkv_chunk_read *chunk)
{
    if (rkv_chunk_peek(&download->walk, &downloads->node->reader.geometry, chunk))
        return true;
    download->trouble = RKV_CHUNKS_OUT_OF_BOUNDS;
    review(downloads, download);
    return false;
}

static void pass_chunk(struct rkv_download *download)
{
    download->reads++;
    if (++download->walk.next == download->walk.end)
        rkv_list_remove(&download->link);
}

static void end_chunk(struct rkv_downloads *downloads, struct rkv_download *download, bool valid)
{
    download->reads--;
    if (download->trouble == RKV_CHUNKS_FINE && !valid)
        download->trouble = RKV_CHUNKS_CHANGED;
    review(downloads, download);
}

/* ---- By a copy */

/* Returns whether the chunk is valid. If `from` can change meanwhile, it needs `scratch`. */
static bool copy_chunk(const struct rkv_downloads *downloads, struct rkv_sink *sink,
                       const struct rkv_chunk_read *chunk, const uint8_t *from, uint8_t *scratch)
{
    uint64_t seed = downloads->node->reader.geometry.seal_seed;
    void *span =
        chunk->keep == chunk->bytes ? rkv_sink_span(sink, chunk->position, chunk->bytes) : NULL;
    void *to = span ? span : scratch;
    bool valid = rkv_chunk_matches(chunk, to ? rkv_checksum_copy(to, from, chunk->bytes, seed)
                                             : rkv_checksum(from, chunk->bytes, seed));
    if (valid && !span)
        rkv_sink_write(sink, chunk->position,
                       (struct rkv_bytes){(scratch ? scratch : from) + chunk->skip, chunk->keep});
    return valid;
}

void rkv_downloads_copy(struct rkv_downloads *downloads)
{
    struct rkv_download *download = download_of(downloads->waiting.next);
    struct rkv_chunk_read chunk;
    if (!peek_chunk(downloads, download, &chunk))
        return;
    pass_chunk(download);
    end_chunk(downloads, download,
              copy_chunk(downloads, download->sink, &chunk,
                         downloads->node->mapped + chunk.location, downloads->scratch));
}

void rkv_downloads_take(struct rkv_downloads *downloads, const struct rkv_posted_read *posted)
{
    struct rkv_download *download = posted->owner;
    downloads->ring_chunks--;
    if (download)
        end_chunk(downloads, download,
                  download->trouble == RKV_CHUNKS_FINE &&
                      copy_chunk(downloads, download->sink, &posted->chunk, posted->into, NULL));
}

/* RKV_BUSY while there is no room. Each has a doorbell, and so a completion, of its own: the next
 * are then on their way while it is copied. */
static enum rkv_status post_to_ring(struct rkv_downloads *downloads, struct rkv_download *download,
                                    const struct rkv_chunk_read *chunk, struct rkv_error *error)
{
    struct rkv_node *node = downloads->node;
    struct rkv_read read = {.location = chunk->location, .bytes = chunk->bytes};
    struct rkv_posted_read *posted = downloads->ring_chunks < RING_CHUNKS_MAX
                                         ? rkv_read_queue_post(node->remote, download, read)
                                         : NULL;
    if (!posted)
        return RKV_BUSY;
    posted->is_chunk = true;
    posted->chunk = *chunk;
    downloads->ring_chunks++;
    node->stats.rdma_reads++;
    return node->remote->transport->ops->ring(node->remote->transport, error);
}

/* ---- By the rails */

/* Whether all of the chunk goes to registered memory, in few enough pieces. */
static bool lands_directly(const struct rkv_node *node, struct rail_read *read)
{
    const struct rkv_chunk_read *chunk = &read->chunk;
    if (node->devices->region_count == 0 || chunk->keep < chunk->bytes)
        return false;
    read->piece_count = 0;
    for (size_t done = 0; done < chunk->bytes;) {
        struct rkv_buffer piece = rkv_sink_rest(read->download->sink, chunk->position + done);
        piece.size = rkv_min(piece.size, chunk->bytes - done);
        if (read->piece_count == RKV_RAIL_READ_PIECES ||
            rkv_devices_find(node->devices, (struct rkv_bytes){piece.data, piece.size}) ==
                RKV_REGIONS_MAX)
            return false;
        read->pieces[read->piece_count++] = piece;
        done += piece.size;
    }
    return true;
}

/* The chunks that a lost rail had are read again, and so are the later ones of their values. */
static void recall_lost(struct rkv_downloads *downloads)
{
    const struct rkv_rails *rails = downloads->node->rails;
    for (unsigned i = 0; downloads->on_rails && i < rails->count; i++) {
        struct rkv_rail_reads *on_rail = &downloads->on_rails[i];
        if (on_rail->generation == rails->slots[i].rail.generation)
            continue;
        while (on_rail->checked != on_rail->posted) {
            const struct rail_read *read = read_at(on_rail, on_rail->checked++);
            struct rkv_download *download = read->download;
            if (!download)
                continue;
            download->walk.next = (uint32_t)rkv_min(download->walk.next, read->number);
            if (rkv_list_empty(&download->link))
                rkv_list_append(downloads->waiting.next, &download->link);
            end_chunk(downloads, download, true);
        }
        on_rail->generation = rails->slots[i].rail.generation;
        on_rail->posted = on_rail->checked = 0;
    }
}

/* To the rail with the fewest in flight, so a faster one gets more. RKV_BUSY while all are full,
 * and RKV_NOT_FOUND if there is none. */
static enum rkv_status post_to_rail(struct rkv_downloads *downloads, const struct rail_read *read)
{
    struct rkv_node *node = downloads->node;
    struct rkv_rails *rails = node->rails;
    uint64_t now_ns = rkv_now_ns();
    rkv_rails_open_more(rails, now_ns);
    if (!downloads->on_rails) {
        if (!(downloads->on_rails = calloc(rails->count, sizeof *downloads->on_rails)))
            return RKV_NOT_FOUND;
        recall_lost(downloads); /* which notes their generations */
    }
    unsigned usable = rkv_rails_usable(rails), best = RKV_RAILS_MAX, fewest = RKV_RAIL_READS;
    for (unsigned i = 0; i < rails->count; i++) {
        const struct rkv_rail *rail = &rails->slots[i].rail;
        if (usable & 1U << i && rail->reads_posted - rail->reads_done < fewest) {
            fewest = rail->reads_posted - rail->reads_done;
            best = i;
        }
    }
    if (best == RKV_RAILS_MAX) {
        bool waits =
            now_ns < read->download->patient_until_ns && rkv_rails_are_coming(rails, now_ns);
        return usable || waits ? RKV_BUSY : RKV_NOT_FOUND;
    }
    if (rkv_rail_read(&rails->slots[best].rail, read->chunk.location, read->pieces,
                      read->piece_count, NULL) != RKV_OK) {
        rkv_rails_drop(rails, best, true);
        node->unfinished = true;
        return RKV_BUSY;
    }
    struct rkv_rail_reads *on_rail = &downloads->on_rails[best];
    *read_at(on_rail, on_rail->posted++) = *read;
    node->stats.rdma_reads += read->piece_count;
    return RKV_OK;
}

static void check_landed(struct rkv_downloads *downloads, unsigned index)
{
    struct rkv_node *node = downloads->node;
    struct rkv_rail_reads *on_rail = &downloads->on_rails[index];
    const struct rkv_rail *rail = &node->rails->slots[index].rail;
    while (on_rail->generation == rail->generation && on_rail->checked != rail->reads_done) {
        const struct rail_read *read = read_at(on_rail, on_rail->checked++);
        if (!read->download)
            continue;
        bool valid =
            read->download->trouble == RKV_CHUNKS_FINE &&
            rkv_chunk_matches(&read->chunk, rkv_checksum_pieces(read->pieces, read->piece_count,
                                                                node->reader.geometry.seal_seed));
        node->stats.direct_bytes += valid ? read->chunk.bytes : 0;
        end_chunk(downloads, read->download, valid);
    }
}

enum rkv_status rkv_downloads_step(struct rkv_downloads *downloads, struct rkv_error *error)
{
    struct rkv_node *node = downloads->node;
    recall_lost(downloads);
    /* The wire works on these while the earlier ones are checked. */
    while (!rkv_list_empty(&downloads->waiting)) {
        struct rail_read read;
        read.download = download_of(downloads->waiting.next);
        read.number = read.download->walk.next;
        if (!peek_chunk(downloads, read.download, &read.chunk))
            continue;
        enum rkv_status status =
            lands_directly(node, &read) ? post_to_rail(downloads, &read) : RKV_NOT_FOUND;
        if (status == RKV_NOT_FOUND)
            status = post_to_ring(downloads, read.download, &read.chunk, error);
        if (status == RKV_BUSY)
            break;
        if (status != RKV_OK)
            return status;
        pass_chunk(read.download);
        node->stats.doorbells++;
        node->moved = true;
    }
    for (unsigned i = 0; downloads->on_rails && i < node->rails->count; i++)
        check_landed(downloads, i);
    return RKV_OK;
}

void rkv_download_cancel(struct rkv_downloads *downloads, struct rkv_download *download)
{
    struct rkv_node *node = downloads->node;
    rkv_list_remove(&download->link);
    if (download->reads == 0)
        return;
    rkv_read_queue_forget(node->remote, download);
    for (unsigned i = 0; downloads->on_rails && i < node->rails->count; i++) {
        struct rkv_rail_reads *on_rail = &downloads->on_rails[i];
        bool has_some = false;
        for (uint32_t number = on_rail->checked; number != on_rail->posted; number++) {
            struct rail_read *read = read_at(on_rail, number);
            has_some |= read->download == download;
            if (read->download == download)
                read->download = NULL;
        }
        if (has_some && on_rail->generation == node->rails->slots[i].rail.generation)
            rkv_rails_drop(node->rails, i, false);
    }
}
