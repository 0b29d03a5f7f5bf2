#include <openssl/pem.h>
#include <openssl/ssl.h>
#include <poll.h>
#include <sys/mman.h>
#include <sys/socket.h>

#include "common/base/text.h"
#include "common/link/socket_link.h"
#include "tests/unit/link/pair.h"

#define NAME "server.test"

static int fds[2];
static struct rkv_link *ends[2];
static struct rkv_tls_stream *streams[2];

/* The path of a key and its self-signed certificate, which last as long as the process. */
static const char *certificate_file(void)
{
    static char path[64];
    if (*path)
        return path;
    EVP_PKEY *key = EVP_EC_gen("P-256");
    X509 *certificate = X509_new();
    int fd = memfd_create("certificate", 0);
    BIO *out = BIO_new_fd(fd, BIO_NOCLOSE);
    assert_true(key && certificate && fd >= 0 && out);
    X509_NAME *name = X509_get_subject_name(certificate);
    assert_true(
        X509_NAME_add_entry_by_txt(name, "CN", MBSTRING_ASC, (const uint8_t *)NAME, -1, -1, 0) &&
        X509_set_issuer_name(certificate, name) &&
        X509_gmtime_adj(X509_getm_notBefore(certificate), -3600) &&
        X509_gmtime_adj(X509_getm_notAfter(certificate), 3600) &&
        X509_set_pubkey(certificate, key) && X509_sign(certificate, key, EVP_sha256()) &&
        PEM_write_bio_X509(out, certificate) &&
        PEM_write_bio_PrivateKey(out, key, NULL, NULL, 0, NULL, NULL));
    BIO_free(out);
    X509_free(certificate);
    EVP_PKEY_free(key);
    rkv_format(path, sizeof path, "/proc/self/fd/%d", fd);
    return path;
}

void rkv_pair_open(struct rkv_link *links[2])
{
    struct rkv_tls_files server = {certificate_file(), "", "", ""};
    struct rkv_tls_files client = {"", "", certificate_file(), ""};
    SSL_CTX *context;
    assert_int_equal(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, fds), 0);
    assert_int_equal(rkv_tls_context_open(&server, RKV_TLS_SERVER, &context, NULL), RKV_OK);
    assert_int_equal(rkv_tls_connect(&client, fds[0], NAME, &streams[0], NULL), RKV_OK);
    assert_int_equal(rkv_tls_accept(context, fds[1], RKV_SPEAKS_NATIVE, 0, &streams[1], NULL),
                     RKV_OK);
    SSL_CTX_free(context);
    for (int i = 0; i < 2; i++) {
        assert_int_equal(rkv_socket_link_open(fds[i], &ends[i], NULL), RKV_OK);
        rkv_socket_link_encrypt(ends[i], streams[i]);
        links[i] = ends[i];
    }
    for (int turn = 0; turn < 4; turn++) {
        struct rkv_frame frame;
        rkv_pair_wake(turn % 2);
        assert_int_equal(ends[turn % 2]->ops->peek(ends[turn % 2], &frame, NULL), RKV_NOT_FOUND);
    }
    assert_true(rkv_tls_is_established(streams[0]) && rkv_tls_is_established(streams[1]));
}

void rkv_pair_wake(int end)
{
    struct pollfd watch = {.fd = fds[end], .events = POLLIN | POLLRDHUP};
    if (poll(&watch, 1, 0) == 1)
        rkv_socket_link_readable(ends[end], watch.revents & (POLLRDHUP | POLLHUP));
}

void rkv_pair_close(int end)
{
    rkv_socket_link_close(ends[end]);
    rkv_tls_close(streams[end]);
    ends[end] = NULL;
    streams[end] = NULL;
}
