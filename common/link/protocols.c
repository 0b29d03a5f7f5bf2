#include "common/link/protocols.h"

#include <arpa/inet.h>
#include <sys/socket.h>

#include "common/base/text.h"
#include "common/base/util.h"
#include "common/link/rdma_terms.h"

#define TLS_HELLO_START "\x16\x03\x01"

static bool is_hello(struct rkv_bytes first)
{
    struct rkv_frame frame;
    uint32_t magic = RKV_PROTOCOL_MAGIC;
    return rkv_frame_parse(first, &frame, NULL) == RKV_OK && frame.header.type == RKV_FRAME_HELLO &&
           frame.data.size >= sizeof magic && memcmp(frame.data.data, &magic, sizeof magic) == 0;
}

enum rkv_protocol rkv_protocol_of(struct rkv_bytes first)
{
    /* No frame's length is four bytes of text. */
    if (first.size < sizeof(uint32_t))
        return RKV_SPEAKS_UNKNOWN;
    if (is_hello(first))
        return RKV_SPEAKS_NATIVE;
    if (memcmp(first.data, TLS_HELLO_START, strlen(TLS_HELLO_START)) == 0)
        return RKV_SPEAKS_TLS;
    const char *text = first.data, *end = memchr(text, '\r', first.size);
    if (!rkv_is_text((struct rkv_bytes){text, sizeof(uint32_t)}))
        return RKV_SPEAKS_UNKNOWN;
    /* Until its first line ends, text could be either. */
    size_t line_bytes = end ? (size_t)(end - text) : first.size;
    if (memcmp(text, "HTTP", 4) == 0 ||
        (memmem(text, line_bytes, " /", 2) && memmem(text, line_bytes, " HTTP/1.", 8)))
        return RKV_SPEAKS_HTTP;
    return memchr(text, '\n', first.size) ? RKV_SPEAKS_REDIS : RKV_SPEAKS_UNKNOWN;
}

const char *rkv_protocol_name(enum rkv_protocol protocol)
{
    static const char *const names[] = {
        [RKV_SPEAKS_UNKNOWN] = "an unknown protocol",
        [RKV_SPEAKS_NATIVE] = "rdmakv's native protocol",
        [RKV_SPEAKS_REDIS] = "the Redis protocol",
        [RKV_SPEAKS_HTTP] = "HTTP",
        [RKV_SPEAKS_TLS] = "TLS",
    };
    return names[protocol];
}

void rkv_protocol_refuse(enum rkv_protocol protocol, enum rkv_status status, const char *why,
                         struct rkv_protocol_refusal *refusal)
{
    char *reply = refusal->bytes;
    struct rkv_bytes text = {why, strnlen(why, RKV_ERROR_BYTES)};
    size_t bytes;
    if (protocol == RKV_SPEAKS_NATIVE) {
        struct rkv_frame_header header = {.type = RKV_FRAME_GOODBYE, .status = (uint8_t)status};
        rkv_copy(rkv_frame_begin(reply, header, (struct rkv_bytes){0}, text.size), text);
        bytes = sizeof header + text.size;
    } else if (protocol == RKV_SPEAKS_HTTP) {
        bytes = rkv_format(reply, sizeof refusal->bytes,
                           "HTTP/1.1 400 Bad Request\r\nConnection: close\r\n"
                           "Content-Length: %zu\r\n\r\n%s\n",
                           text.size + 1, why);
    } else {
        bytes = rkv_format(reply, sizeof refusal->bytes, "-ERR %s\r\n", why);
    }
    refusal->size = bytes;
}

/* How the frames begin that open a connection in MPA: RFC 5044, and 6581 for the enhanced form. */
struct mpa_header {
    char key[16];
    uint8_t flags, revision;
    uint16_t private_bytes;
};
#define MPA_REJECTED 0x20
#define MPA_ENHANCED 0x10 /* the private data begins with READ depths */
#define MPA_DEPTHS_BYTES 4

bool rkv_protocol_redirect_iwarp(int fd, struct rkv_bytes first, uint16_t port)
{
    struct mpa_header request;
    if (first.size < sizeof request)
        return false;
    memcpy(&request, first.data, sizeof request);
    if (memcmp(request.key, "MPA ID Req Frame", sizeof request.key) != 0)
        return false;
    struct rkv_rdma_refusal refusal =
        port ? rkv_rdma_redirect(port)
             : rkv_rdma_refuse(RKV_UNAVAILABLE, "it does not serve iWARP; see its log");
    size_t depths_bytes = request.flags & MPA_ENHANCED ? MPA_DEPTHS_BYTES : 0;
    struct mpa_header header = {"MPA ID Rep Frame", MPA_REJECTED | (request.flags & MPA_ENHANCED),
                                request.revision, htons((uint16_t)(depths_bytes + sizeof refusal))};
    uint8_t reply[sizeof header + MPA_DEPTHS_BYTES + sizeof refusal] = {0};
    memcpy(reply, &header, sizeof header);
    memcpy(reply + sizeof header + depths_bytes, &refusal, sizeof refusal);
    /* If this fails, so does the connect. */
    (void)send(fd, reply, sizeof header + depths_bytes + sizeof refusal, MSG_NOSIGNAL);
    return true;
}

enum rkv_status rkv_protocol_judge(enum rkv_protocol own, struct rkv_bytes first,
                                   struct rkv_protocol_refusal *refusal, struct rkv_error *error)
{
    static const char *const ports[] = {
        [RKV_SPEAKS_NATIVE] = "native port (--port)",
        [RKV_SPEAKS_REDIS] = "Redis port (--resp-port)",
        [RKV_SPEAKS_HTTP] = "metrics port (--metrics-port)",
    };
    static const char *const advice[] = {
        [RKV_SPEAKS_NATIVE] = "kvctl and the rdmakv libraries need its --port, 7477 by default",
        [RKV_SPEAKS_REDIS] = "Redis clients need its --resp-port, which is off by default",
        [RKV_SPEAKS_HTTP] = "HTTP clients need its --metrics-port, which is off by default",
        [RKV_SPEAKS_TLS] = "TLS is for its --port and --resp-port, once it has a --tls-cert-file",
    };
    enum rkv_protocol spoken = rkv_protocol_of(first);
    if (spoken == own || spoken == RKV_SPEAKS_UNKNOWN)
        return RKV_OK;
    struct rkv_error why;
    rkv_fail(&why, RKV_PROTOCOL, "this is kvserver's %s; %s", ports[own], advice[spoken]);
    rkv_protocol_refuse(spoken, RKV_PROTOCOL, why.text, refusal);
    return rkv_fail(error, RKV_PROTOCOL, "%s", why.text);
}

enum rkv_status rkv_protocol_check(int fd, enum rkv_protocol own, struct rkv_bytes first,
                                   struct rkv_error *error)
{
    struct rkv_protocol_refusal refusal = {.size = 0};
    enum rkv_status status = rkv_protocol_judge(own, first, &refusal, error);
    if (status != RKV_OK) /* a courtesy, to a peer that may be gone */
        (void)send(fd, refusal.bytes, refusal.size, MSG_NOSIGNAL);
    return status;
}
