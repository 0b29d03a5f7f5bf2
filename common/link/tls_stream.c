#include "common/link/tls_stream.h"

#include <arpa/inet.h>
#include <errno.h>
#include <openssl/err.h>
#include <openssl/ssl.h>
#include <openssl/x509v3.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/socket.h>

#include "common/base/text.h"
#include "common/base/util.h"
#include "common/format/wire.h"

#define SEND_BYTES_MAX (128 * RKV_KIB) /* encrypted by one call */
#define RECORDS_BYTES_MAX (512 * RKV_KIB)
#define NAME_BYTES 256

struct rkv_tls_stream {
    SSL *ssl;
    int fd;
    enum rkv_protocol own; /* of a server's port */
    uint16_t iwarp_port;
    char name[NAME_BYTES]; /* that a client wants of its server */

    /* Records on their way to the socket, and how many of the caller's bytes they hold. */
    uint8_t *records;
    size_t start, end, capacity, held_bytes;
    int write_errno;

    bool has_read, established;
    bool drained;   /* the last read of the socket was short */
    bool has_given; /* this receive has bytes for its caller already */
    bool at_eof, ended;
    int read_errno;

    enum rkv_status failure;
    struct rkv_error why;
};

/* ---- A peer that does not speak TLS */

static void refuse_clear_client(struct rkv_tls_stream *self, struct rkv_bytes first)
{
    if (self->own == RKV_SPEAKS_NATIVE &&
        rkv_protocol_redirect_iwarp(self->fd, first, self->iwarp_port)) {
        self->failure = rkv_fail(&self->why, RKV_UNAVAILABLE,
                                 "it is an iWARP client, which needs another port");
        return;
    }
    self->failure = rkv_fail(&self->why, RKV_DENIED, "this port of kvserver needs TLS; %s",
                             self->own == RKV_SPEAKS_NATIVE
                                 ? "connect to tls://HOST:PORT"
                                 : "connect to rediss://HOST:PORT, or with redis-cli --tls");
    enum rkv_protocol spoken = rkv_protocol_of(first);
    struct rkv_protocol_refusal refusal;
    rkv_protocol_refuse(spoken == RKV_SPEAKS_UNKNOWN ? self->own : spoken, RKV_DENIED,
                        self->why.text, &refusal);
    (void)send(self->fd, refusal.bytes, refusal.size, MSG_NOSIGNAL); /* it may be gone */
}

/* A server that has no room for a client says so at once, in the clear. Anyone could have sent
 * that, so it only ever ends the connection. */
static void explain_clear_server(struct rkv_tls_stream *self, struct rkv_bytes first)
{
    struct rkv_frame frame;
    if (rkv_frame_parse(first, &frame, NULL) != RKV_OK || frame.header.type != RKV_FRAME_GOODBYE) {
        self->failure = rkv_fail(&self->why, RKV_PROTOCOL,
                                 "what listens there does not speak TLS, so it was sent no data; "
                                 "give kvserver a --tls-cert-file, or check the address");
        return;
    }
    char said[RKV_ERROR_BYTES];
    rkv_escape(said, sizeof said, frame.data);
    enum rkv_status status = frame.header.status;
    bool fits = status == RKV_BUSY || status == RKV_NO_RESOURCES || status == RKV_DENIED;
    self->failure =
        rkv_fail(&self->why, fits ? status : RKV_UNAVAILABLE, "refused before TLS began: %s", said);
}

/* ---- The socket, as OpenSSL sees it */

static int read_socket(BIO *bio, char *into, size_t room, size_t *bytes)
{
    struct rkv_tls_stream *self = BIO_get_data(bio);
    ssize_t got = -1;
    errno = EAGAIN; /* if the socket is known to be empty, a system call is saved */
    while (!(self->drained && self->has_given) && (got = recv(self->fd, into, room, 0)) < 0 &&
           errno == EINTR)
        continue;
    BIO_clear_retry_flags(bio);
    self->at_eof = got == 0;
    if (got < 0 && errno == EAGAIN)
        BIO_set_retry_read(bio);
    else if (got < 0)
        self->read_errno = errno;
    if (got <= 0)
        return 0;
    if (!self->has_read && *into != SSL3_RT_HANDSHAKE && *into != SSL3_RT_ALERT) {
        (SSL_is_server(self->ssl) ? refuse_clear_client : explain_clear_server)(
            self, (struct rkv_bytes){into, (size_t)got});
        self->write_errno = EPROTO; /* so that no alert follows the refusal */
        return 0;
    }
    self->has_read = true;
    self->drained = (size_t)got < room;
    *bytes = (size_t)got;
    return 1;
}

/* It takes every record, so OpenSSL never waits to write, and several go in one system call. */
static int queue_records(BIO *bio, const char *records, size_t size, size_t *bytes)
{
    struct rkv_tls_stream *self = BIO_get_data(bio);
    size_t needed = self->end + size;
    if (needed > self->capacity) {
        size_t capacity = rkv_max(needed, 2 * self->capacity);
        uint8_t *larger = needed <= RECORDS_BYTES_MAX ? realloc(self->records, capacity) : NULL;
        if (!larger) {
            self->write_errno = ENOMEM;
            return 0;
        }
        self->records = larger;
        self->capacity = capacity;
    }
    memcpy(self->records + self->end, records, size);
    self->end = needed;
    *bytes = size;
    return 1;
}

static long control_socket(BIO *bio, int command, long number, void *pointer)
{
    (void)number, (void)pointer;
    const struct rkv_tls_stream *self = BIO_get_data(bio);
    return command == BIO_CTRL_FLUSH || (command == BIO_CTRL_EOF && self->at_eof);
}

static BIO_METHOD *socket_method;

static void make_socket_method(void)
{
    BIO_METHOD *made = BIO_meth_new(BIO_TYPE_SOURCE_SINK, "rdmakv socket");
    if (made && BIO_meth_set_read_ex(made, read_socket) &&
        BIO_meth_set_write_ex(made, queue_records) && BIO_meth_set_ctrl(made, control_socket))
        socket_method = made;
    else
        BIO_meth_free(made);
}

/* Returns whether all have gone. */
static bool send_records(struct rkv_tls_stream *self)
{
    while (self->start < self->end && !self->write_errno) {
        ssize_t sent =
            send(self->fd, self->records + self->start, self->end - self->start, MSG_NOSIGNAL);
        if (sent >= 0)
            self->start += (size_t)sent;
        else if (errno == EAGAIN)
            return false;
        else if (errno != EINTR)
            self->write_errno = errno;
    }
    free(self->records);
    self->records = NULL;
    self->start = self->end = self->capacity = 0;
    return !self->write_errno;
}

/* ---- Failures */

static enum rkv_status explain_unverified(struct rkv_tls_stream *self, long code)
{
    const char *cause = X509_verify_cert_error_string(code);
    if (SSL_is_server(self->ssl))
        return rkv_fail(&self->why, RKV_DENIED, "its TLS certificate is refused: %s", cause);
    if (code == X509_V_ERR_HOSTNAME_MISMATCH || code == X509_V_ERR_IP_ADDRESS_MISMATCH)
        return rkv_fail(&self->why, RKV_DENIED,
                        "the server's TLS certificate is not for %s, so it was sent no data; "
                        "connect by a name that it has, or give that as --tls-server-name",
                        self->name);
    bool unknown = code == X509_V_ERR_UNABLE_TO_GET_ISSUER_CERT_LOCALLY ||
                   code == X509_V_ERR_DEPTH_ZERO_SELF_SIGNED_CERT ||
                   code == X509_V_ERR_SELF_SIGNED_CERT_IN_CHAIN ||
                   code == X509_V_ERR_UNABLE_TO_VERIFY_LEAF_SIGNATURE;
    return rkv_fail(&self->why, RKV_DENIED,
                    "the server's TLS certificate is not trusted (%s), so it was sent no data%s",
                    cause,
                    unknown ? "; give its authority as --tls-ca-file or $RDMAKV_TLS_CA_FILE" : "");
}

static enum rkv_status explain(struct rkv_tls_stream *self)
{
    int reason = ERR_GET_REASON(ERR_peek_error());
    const char *words = rkv_tls_take_reason();
    long verdict = SSL_get_verify_result(self->ssl);
    bool serves = SSL_is_server(self->ssl);
    if (verdict != X509_V_OK)
        return explain_unverified(self, verdict);
    switch (reason) {
    case SSL_R_PEER_DID_NOT_RETURN_A_CERTIFICATE:
        return rkv_fail(&self->why, RKV_DENIED, "it has no TLS certificate");
    case SSL_R_TLSV13_ALERT_CERTIFICATE_REQUIRED:
        return rkv_fail(&self->why, RKV_DENIED,
                        "the server admits only clients with a TLS certificate; give "
                        "--tls-cert-file and --tls-key-file, or $RDMAKV_TLS_CERT_FILE and "
                        "$RDMAKV_TLS_KEY_FILE");
    case SSL_R_TLSV1_ALERT_UNKNOWN_CA:
    case SSL_R_TLSV1_ALERT_DECRYPT_ERROR:
    case SSL_R_SSLV3_ALERT_BAD_CERTIFICATE:
    case SSL_R_SSLV3_ALERT_CERTIFICATE_EXPIRED:
    case SSL_R_SSLV3_ALERT_CERTIFICATE_UNKNOWN:
    case SSL_R_SSLV3_ALERT_UNSUPPORTED_CERTIFICATE:
        return rkv_fail(&self->why, RKV_DENIED, "%s TLS certificate (%s)",
                        serves ? "it refuses this server's" : "the server refuses this client's",
                        words);
    default:
        return rkv_fail(&self->why, RKV_PROTOCOL, "TLS failed: %s", words);
    }
}

/* After a call of OpenSSL's that gave no bytes. */
static void note_outcome(struct rkv_tls_stream *self)
{
    int outcome = SSL_get_error(self->ssl, 0);
    self->ended = outcome != SSL_ERROR_WANT_READ;
    if (outcome == SSL_ERROR_SSL && !self->failure && !self->read_errno && !self->at_eof)
        self->failure = explain(self);
    if (self->ended)
        ERR_clear_error(); /* the program may use OpenSSL too */
}

enum rkv_status rkv_tls_check(const struct rkv_tls_stream *stream, struct rkv_error *error)
{
    return stream->failure ? rkv_fail(error, stream->failure, "%s", stream->why.text) : RKV_OK;
}

/* ---- Bytes */

ssize_t rkv_tls_receive(struct rkv_tls_stream *stream, void *into, size_t room)
{
    size_t total = 0;
    stream->drained = false; /* more may have come since, and will not be announced again */
    ERR_clear_error();
    for (size_t got; !stream->ended && total < room; total += got) {
        stream->has_given = total > 0;
        if (SSL_read_ex(stream->ssl, (uint8_t *)into + total, room - total, &got) != 1) {
            note_outcome(stream);
            break;
        }
    }
    stream->has_given = false;
    stream->established |= SSL_is_init_finished(stream->ssl);
    if (stream->end && !stream->held_bytes)
        (void)send_records(stream); /* the handshake's, or an alert; a send will tell of failure */
    if (total > 0)
        return (ssize_t)total;
    errno = stream->failure ? EPROTO : stream->ended ? stream->read_errno : EAGAIN;
    return errno ? -1 : 0;
}

static void encrypt_pieces(struct rkv_tls_stream *self, const struct iovec *pieces, size_t count)
{
    ERR_clear_error();
    for (size_t i = 0; i < count && self->held_bytes < SEND_BYTES_MAX && !self->write_errno; i++) {
        size_t size = rkv_min(pieces[i].iov_len, SEND_BYTES_MAX - self->held_bytes), written;
        if (size == 0 || SSL_write_ex(self->ssl, pieces[i].iov_base, size, &written) == 1) {
            self->held_bytes += size;
        } else {
            /* Halfway through a message of the peer's, OpenSSL writes nothing until it is whole. */
            note_outcome(self);
            if (self->ended && !self->write_errno)
                self->write_errno = EPROTO;
            return;
        }
    }
}

ssize_t rkv_tls_send(struct rkv_tls_stream *stream, const struct iovec *pieces, size_t count)
{
    if (!stream->write_errno && (stream->failure || (stream->ended && !stream->established)))
        stream->write_errno = EPIPE;
    if (stream->established && !stream->held_bytes)
        encrypt_pieces(stream, pieces, count);
    if (send_records(stream) && (stream->held_bytes || count == 0)) {
        size_t sent = stream->held_bytes;
        stream->held_bytes = 0;
        return (ssize_t)sent;
    }
    /* A peer that refuses a certificate closes at once. Its alert says more than EPIPE does. */
    if (stream->write_errno && !stream->ended &&
        SSL_peek_ex(stream->ssl, &(char){0}, 1, &(size_t){0}) != 1)
        note_outcome(stream);
    errno = stream->write_errno ? stream->write_errno : EAGAIN;
    return -1;
}

void rkv_tls_finish(struct rkv_tls_stream *stream)
{
    if (!stream->established || stream->failure || stream->read_errno || stream->write_errno ||
        SSL_get_shutdown(stream->ssl) & SSL_SENT_SHUTDOWN)
        return;
    if (SSL_shutdown(stream->ssl) < 0)
        ERR_clear_error();
    (void)send_records(stream); /* without it, the peer still sees the socket end */
}

bool rkv_tls_is_established(const struct rkv_tls_stream *stream)
{
    return stream->established;
}

bool rkv_tls_has_ended(const struct rkv_tls_stream *stream)
{
    return stream->ended;
}

bool rkv_tls_is_backlogged(const struct rkv_tls_stream *stream)
{
    return stream->start < stream->end;
}

enum rkv_status rkv_tls_check_protocol(struct rkv_tls_stream *stream, struct rkv_bytes first,
                                       struct rkv_error *error)
{
    struct rkv_protocol_refusal refusal;
    enum rkv_status status = rkv_protocol_judge(stream->own, first, &refusal, error);
    if (status != RKV_OK) /* a courtesy, to a peer that may be gone */
        (void)rkv_tls_send(stream, &(struct iovec){refusal.bytes, refusal.size}, 1);
    return status;
}

/* ---- A stream's life */

/* NULL without memory. */
static struct rkv_tls_stream *open_stream(SSL_CTX *context, int fd)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    struct rkv_tls_stream *made = calloc(1, sizeof *made);
    SSL *ssl = SSL_new(context);
    BIO *bio = pthread_once(&once, make_socket_method) == 0 && socket_method
                   ? BIO_new(socket_method)
                   : NULL;
    if (!made || !ssl || !bio) {
        BIO_free(bio);
        SSL_free(ssl);
        free(made);
        ERR_clear_error();
        return NULL;
    }
    BIO_set_data(bio, made);
    BIO_set_init(bio, 1);
    SSL_set_bio(ssl, bio, bio);
    made->ssl = ssl;
    made->fd = fd;
    return made;
}

enum rkv_status rkv_tls_accept(struct ssl_ctx_st *context, int fd, enum rkv_protocol own,
                               uint16_t iwarp_port, struct rkv_tls_stream **stream,
                               struct rkv_error *error)
{
    struct rkv_tls_stream *made = open_stream(context, fd);
    if (!made)
        return rkv_fail(error, RKV_NO_RESOURCES, "no memory for a TLS connection");
    SSL_set_accept_state(made->ssl);
    made->own = own;
    made->iwarp_port = iwarp_port;
    *stream = made;
    return RKV_OK;
}

static bool demand_name(struct rkv_tls_stream *self, const char *name)
{
    /* Certificates have neither an address's zone nor a name's final dot. */
    size_t bytes = strchr(name, ':') ? strcspn(name, "%") : strlen(name);
    bytes -= bytes > 0 && name[bytes - 1] == '.';
    /* To OpenSSL, an empty name means any, and one that begins with a dot means any under it. */
    if (bytes == 0 || bytes >= sizeof self->name || *name == '.')
        return false;
    memcpy(self->name, name, bytes);
    struct in6_addr address;
    if (inet_pton(strchr(name, ':') ? AF_INET6 : AF_INET, self->name, &address) == 1)
        return X509_VERIFY_PARAM_set1_ip_asc(SSL_get0_param(self->ssl), self->name) == 1;
    SSL_set_hostflags(self->ssl, X509_CHECK_FLAG_NO_PARTIAL_WILDCARDS);
    return SSL_set1_host(self->ssl, self->name) == 1 &&
           SSL_set_tlsext_host_name(self->ssl, self->name) == 1;
}

enum rkv_status rkv_tls_connect(const struct rkv_tls_files *files, int fd, const char *host,
                                struct rkv_tls_stream **stream, struct rkv_error *error)
{
    SSL_CTX *context;
    enum rkv_status status = rkv_tls_context_open(files, RKV_TLS_CLIENT, &context, error);
    if (status != RKV_OK)
        return status;
    struct rkv_tls_stream *made = open_stream(context, fd);
    SSL_CTX_free(context);
    if (!made)
        return rkv_fail(error, RKV_NO_RESOURCES, "no memory for a TLS connection");
    SSL_set_connect_state(made->ssl);
    const char *name = *files->server_name ? files->server_name : host;
    if (!demand_name(made, name)) {
        ERR_clear_error();
        rkv_tls_close(made);
        return rkv_fail(error, RKV_DENIED, "no TLS certificate can be for \"%.300s\"", name);
    }
    *stream = made;
    return RKV_OK;
}

void rkv_tls_close(struct rkv_tls_stream *stream)
{
    if (!stream)
        return;
    SSL_free(stream->ssl);
    free(stream->records);
    free(stream);
}
