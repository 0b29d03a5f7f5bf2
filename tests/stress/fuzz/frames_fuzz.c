/* The parser, on a stream of frames. What it accepts must encode to the same bytes, and a socket
 * link must find the same frames however the stream is cut up. */
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

#include "common/base/util.h"
#include "common/link/socket_link.h"
#include "tests/stress/fuzz/fuzz.h"

#define CUTS_MAX 64

static void check_encoding(const struct rkv_frame *frame, const uint8_t *original)
{
    uint8_t *copy = malloc(frame->header.bytes);
    RKV_ASSERT(copy);
    rkv_copy(rkv_frame_begin(copy, frame->header, frame->key, frame->data.size), frame->data);
    RKV_ASSERT(memcmp(copy, original, frame->header.bytes) == 0);
    free(copy);
}

/* Returns how many bytes the whole frames at the start of the stream take. */
static size_t parse_directly(const uint8_t *data, size_t size)
{
    struct rkv_frame frame;
    struct rkv_error error;
    size_t at = 0;
    while (rkv_frame_parse((struct rkv_bytes){data + at, size - at}, &frame, &error) == RKV_OK &&
           frame.header.bytes <= RKV_SOCKET_FRAME_BYTES_MAX) {
        RKV_ASSERT(frame.header.bytes >= sizeof frame.header && frame.header.bytes <= size - at);
        check_encoding(&frame, data + at);
        at += frame.header.bytes;
    }
    return at;
}

static size_t parse_by_link(const uint8_t *data, size_t size)
{
    int ends[2];
    struct rkv_link *link;
    struct rkv_error error;
    RKV_ASSERT(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends) == 0);
    RKV_ASSERT(rkv_socket_link_open(ends[0], &link, &error) == RKV_OK);

    size_t sent = 0, parsed = 0;
    enum rkv_status status = RKV_NOT_FOUND;
    for (size_t cut = 0; status == RKV_NOT_FOUND; cut++) {
        bool ended = sent == size;
        if (ended) {
            RKV_ASSERT(shutdown(ends[1], SHUT_WR) == 0);
        } else {
            /* The stream's last bytes choose where it is cut. */
            size_t piece = cut < CUTS_MAX ? 1U + data[size - 1 - cut] : size;
            ssize_t written = write(ends[1], data + sent, rkv_min(piece, size - sent));
            RKV_ASSERT(written > 0);
            sent += (size_t)written;
        }
        rkv_socket_link_readable(link, ended);
        struct rkv_frame frame;
        while ((status = link->ops->peek(link, &frame, &error)) == RKV_OK) {
            RKV_ASSERT(frame.header.bytes <= sent - parsed);
            check_encoding(&frame, data + parsed);
            parsed += frame.header.bytes;
            link->ops->consume(link);
        }
        RKV_ASSERT(!ended || status != RKV_NOT_FOUND);
        if (cut % 3 == 0)
            rkv_socket_link_trim(link);
    }
    rkv_socket_link_close(link);
    RKV_ASSERT(close(ends[1]) == 0);
    return parsed;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    RKV_ASSERT(parse_directly(data, size) == parse_by_link(data, size));
    return 0;
}
