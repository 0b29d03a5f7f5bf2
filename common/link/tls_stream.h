/* TLS on a non-blocking socket, behind calls that act like recv() and sendmsg(). One thread owns a
 * stream. It never closes the socket, and raises no SIGPIPE. */
#ifndef RKV_COMMON_TLS_STREAM_H
#define RKV_COMMON_TLS_STREAM_H

#include <sys/uio.h>

#include "common/auth/tls_files.h"
#include "common/link/protocols.h"

struct rkv_tls_stream;

/* The server's end. A client that speaks in the clear is refused in its own protocol, or else in
 * `own`; one of iWARP is sent to `iwarp_port`. The stream keeps a reference to the context. */
enum rkv_status rkv_tls_accept(struct ssl_ctx_st *context, int fd, enum rkv_protocol own,
                               uint16_t iwarp_port, struct rkv_tls_stream **stream,
                               struct rkv_error *error);

/* The client's end, for a server that must prove that it is `host`: a name or an IP address. It
 * reads the files now. */
enum rkv_status rkv_tls_connect(const struct rkv_tls_files *files, int fd, const char *host,
                                struct rkv_tls_stream **stream, struct rkv_error *error);

/* Sends nothing, so a forked child may call it. Accepts NULL. */
void rkv_tls_close(struct rkv_tls_stream *stream);

/* This alone moves the handshake on. If it gives fewer bytes than there is room for, the rest will
 * make the socket readable, unless rkv_tls_has_ended(). Its failures are EAGAIN, or final. */
ssize_t rkv_tls_receive(struct rkv_tls_stream *stream, void *into, size_t room);

/* Bytes count as sent once the socket has taken all of their records. So after EAGAIN, the next
 * call must begin with the same bytes. With no pieces, it sends what the handshake has left. */
ssize_t rkv_tls_send(struct rkv_tls_stream *stream, const struct iovec *pieces, size_t count);

/* Tells the peer that nothing more will come, if the socket has room for that. */
void rkv_tls_finish(struct rkv_tls_stream *stream);

bool rkv_tls_is_established(const struct rkv_tls_stream *stream);

/* Whether the next receive will give the end of the stream, or a failure. */
bool rkv_tls_has_ended(const struct rkv_tls_stream *stream);

/* Whether records wait for room in the socket. */
bool rkv_tls_is_backlogged(const struct rkv_tls_stream *stream);

/* RKV_OK unless TLS itself has failed, and not only the socket. RKV_DENIED is for a certificate. */
enum rkv_status rkv_tls_check(const struct rkv_tls_stream *stream, struct rkv_error *error);

/* rkv_protocol_check(), for the first bytes that came within TLS. */
enum rkv_status rkv_tls_check_protocol(struct rkv_tls_stream *stream, struct rkv_bytes first,
                                       struct rkv_error *error);

#endif
