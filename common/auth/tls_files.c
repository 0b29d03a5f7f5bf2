#include "common/auth/tls_files.h"

#include <errno.h>
#include <fcntl.h>
#include <openssl/err.h>
#include <openssl/ssl.h>
#include <openssl/store.h>
#include <openssl/ui.h>
#include <pthread.h>
#include <stdbool.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/base/text.h"
#include "common/base/util.h"

#define FILE_BYTES_MAX (4 * RKV_MIB)
#define READ_AHEAD_BYTES 65536
#define FORMS                                                                                      \
    "it must be DER, or PEM in ASCII or UTF-8, with lines that end in LF or CRLF and are not "     \
    "indented"

/* What one file holds. */
struct file_items {
    STACK_OF(X509) * certificates;
    EVP_PKEY *key; /* the first */
    bool encrypted;
    int announced_certificates; /* by the lines that begin and end them */
};

const char *rkv_tls_take_reason(void)
{
    const char *reason = ERR_reason_error_string(ERR_peek_error());
    ERR_clear_error();
    return reason ? reason : "OpenSSL gives no reason";
}

static enum rkv_status read_whole(const char *path, const char *kind, BIO *into,
                                  struct rkv_error *error)
{
    /* Opening a pipe would otherwise wait for its writer. */
    int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY);
    if (fd < 0)
        return rkv_fail_errno(error,
                              errno == EMFILE || errno == ENFILE ? RKV_NO_RESOURCES : RKV_DENIED,
                              errno, "cannot open the TLS %s file %.300s", kind, path);
    enum rkv_status status = RKV_OK;
    struct stat about;
    if (fstat(fd, &about) != 0 || !S_ISREG(about.st_mode))
        status =
            rkv_fail(error, RKV_DENIED, "the TLS %s file %s is not a regular file", kind, path);
    char block[4096];
    for (ssize_t got; status == RKV_OK && (got = read(fd, block, sizeof block)) != 0;) {
        if (got < 0 && errno != EINTR)
            status = rkv_fail_errno(error, RKV_DENIED, errno, "cannot read the TLS %s file %s",
                                    kind, path);
        else if (BIO_ctrl_pending(into) >= FILE_BYTES_MAX)
            status = rkv_fail(error, RKV_DENIED, "the TLS %s file %s is over %s long", kind, path,
                              rkv_size_text(FILE_BYTES_MAX).text);
        else if (got > 0 && BIO_write(into, block, (int)got) != got)
            status = rkv_fail(error, RKV_NO_RESOURCES, "no memory for %s", path);
    }
    OPENSSL_cleanse(block, sizeof block);
    close(fd);
    return status;
}

/* Without this, OpenSSL would ask for a passphrase on the terminal. */
// NOLINTNEXTLINE(readability-non-const-parameter): OpenSSL's type of callback
static int note_encryption(char *passphrase, int capacity, int writing, void *items)
{
    (void)passphrase, (void)capacity, (void)writing;
    ((struct file_items *)items)->encrypted = true;
    return -1;
}

static int count_marks(struct rkv_bytes text, const char *mark)
{
    int count = 0;
    const char *end = (const char *)text.data + text.size;
    for (const char *at = text.data; (at = memmem(at, (size_t)(end - at), mark, strlen(mark)));
         at++)
        count++;
    return count;
}

/* False if memory has run out. */
static bool decode(BIO *bytes, struct file_items *items)
{
    UI_METHOD *prompt = UI_UTIL_wrap_read_pem_callback(note_encryption, 0);
    OSSL_STORE_CTX *store =
        prompt ? OSSL_STORE_attach(bytes, "file", NULL, NULL, prompt, items, NULL, NULL, NULL)
               : NULL;
    bool enough = store;
    for (int at = -1; enough && !OSSL_STORE_eof(store) && BIO_tell(bytes) != at;) {
        at = BIO_tell(bytes);
        OSSL_STORE_INFO *item = OSSL_STORE_load(store);
        int type = item ? OSSL_STORE_INFO_get_type(item) : 0;
        if (type == OSSL_STORE_INFO_CERT)
            enough = X509_add_cert(items->certificates, OSSL_STORE_INFO_get0_CERT(item),
                                   X509_ADD_FLAG_UP_REF);
        if (type == OSSL_STORE_INFO_PKEY && !items->key)
            items->key = OSSL_STORE_INFO_get1_PKEY(item);
        if (item)
            at = -1; /* one read of a PKCS #12 file gives several items */
        OSSL_STORE_INFO_free(item);
    }
    (void)OSSL_STORE_close(store); /* it has only read */
    UI_destroy_method(prompt);
    ERR_clear_error();
    return enough;
}

static void free_items(struct file_items *items)
{
    sk_X509_pop_free(items->certificates, X509_free);
    EVP_PKEY_free(items->key);
}

/* The caller frees `items`, which start as zeros, after a failure too. */
static enum rkv_status read_items(const char *path, const char *kind, struct file_items *items,
                                  struct rkv_error *error)
{
    BIO *whole = BIO_new(BIO_s_secmem()), *view = NULL;
    items->certificates = sk_X509_new_null();
    enum rkv_status status = whole && items->certificates
                                 ? read_whole(path, kind, whole, error)
                                 : rkv_fail(error, RKV_NO_RESOURCES, "no memory for %s", path);
    char *data = NULL;
    long size = status == RKV_OK ? BIO_get_mem_data(whole, &data) : 0;
    if (status == RKV_OK && size <= 0)
        status = rkv_fail(error, RKV_DENIED, "the TLS %s file %s is empty", kind, path);
    if (status == RKV_OK) {
        struct rkv_bytes text = {data, (size_t)size};
        int begun = count_marks(text, "BEGIN CERTIFICATE-"),
            ended = count_marks(text, "END CERTIFICATE-");
        items->announced_certificates = begun > ended ? begun : ended;
        /* OpenSSL can seek only in memory that is read-only. */
        view = BIO_new_mem_buf(data, (int)size);
        if (!view || !decode(view, items))
            status = rkv_fail(error, RKV_NO_RESOURCES, "no memory for %s", path);
    }
    BIO_free(view);
    BIO_free(whole);
    return status;
}

static enum rkv_status read_certificates(const char *path, const char *kind,
                                         struct file_items *items, struct rkv_error *error)
{
    enum rkv_status status = read_items(path, kind, items, error);
    if (status != RKV_OK)
        return status;
    int count = sk_X509_num(items->certificates);
    /* OpenSSL passes over one that it cannot read, and only some peers would then fail. */
    if (count < items->announced_certificates)
        return rkv_fail(error, RKV_DENIED,
                        "only %d of the %d certificates in the TLS %s file %s can be read; " FORMS,
                        count, items->announced_certificates, kind, path);
    if (count > 0)
        return RKV_OK;
    return rkv_fail(error, RKV_DENIED, "the TLS %s file %s holds no certificate%s", kind, path,
                    items->key         ? ", only a private key"
                    : items->encrypted ? " that can be read without a passphrase"
                                       : "; " FORMS);
}

static enum rkv_status check_key(const struct rkv_tls_files *files, const struct file_items *items,
                                 struct rkv_error *error)
{
    const char *path = *files->key_file ? files->key_file : files->cert_file;
    if (items->key)
        return RKV_OK;
    if (items->encrypted)
        return rkv_fail(error, RKV_DENIED,
                        "the TLS key in %s needs a passphrase; save it without one, with "
                        "`openssl pkey -in FILE -out NEW`",
                        path);
    if (!*files->key_file)
        return rkv_fail(error, RKV_DENIED,
                        "the TLS certificate file %s holds no private key; give a key file too",
                        path);
    return rkv_fail(error, RKV_DENIED, "the TLS key file %s holds no private key%s", path,
                    sk_X509_num(items->certificates) > 0 ? ", only a certificate" : "; " FORMS);
}

/* The key's certificate need not come first. The others become its chain. */
static enum rkv_status use_pair(SSL_CTX *context, const struct rkv_tls_files *files,
                                STACK_OF(X509) * certificates, EVP_PKEY *key,
                                struct rkv_error *error)
{
    X509 *own = NULL;
    for (int i = 0; !own && i < sk_X509_num(certificates); i++)
        if (X509_check_private_key(sk_X509_value(certificates, i), key) == 1)
            own = sk_X509_delete(certificates, i);
    ERR_clear_error();
    if (!own)
        return rkv_fail(error, RKV_DENIED, "the TLS key in %s is not that of a certificate in %s",
                        *files->key_file ? files->key_file : files->cert_file, files->cert_file);
    bool used = SSL_CTX_use_cert_and_key(context, own, key, certificates, 1) == 1;
    X509_free(own);
    return used ? RKV_OK
                : rkv_fail(error, RKV_DENIED, "the TLS certificate in %s cannot be used: %s",
                           files->cert_file, rkv_tls_take_reason());
}

static enum rkv_status load_own(SSL_CTX *context, const struct rkv_tls_files *files,
                                struct rkv_error *error)
{
    if (!*files->cert_file)
        return *files->key_file
                   ? rkv_fail(error, RKV_DENIED, "the TLS key file %s needs a certificate file too",
                              files->key_file)
                   : RKV_OK;
    struct file_items chain = {0}, apart = {0}, *keyed = *files->key_file ? &apart : &chain;
    enum rkv_status status = read_certificates(files->cert_file, "certificate", &chain, error);
    if (status == RKV_OK && *files->key_file)
        status = read_items(files->key_file, "key", &apart, error);
    if (status == RKV_OK)
        status = check_key(files, keyed, error);
    if (status == RKV_OK)
        status = use_pair(context, files, chain.certificates, keyed->key, error);
    free_items(&apart);
    free_items(&chain);
    return status;
}

/* Read once, since there are over a hundred, and a client may dial as many shards. */
static X509_STORE *system_authorities;

static void read_system_authorities(void)
{
    X509_STORE *store = X509_STORE_new();
    if (store && X509_STORE_set_default_paths(store) == 1)
        system_authorities = store;
    else
        X509_STORE_free(store);
}

static enum rkv_status load_authorities(SSL_CTX *context, const char *path, struct rkv_error *error)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    if (!*path) {
        if (pthread_once(&once, read_system_authorities) != 0 || !system_authorities)
            return rkv_fail(error, RKV_NO_RESOURCES, "cannot read the system's TLS authorities");
        SSL_CTX_set1_cert_store(context, system_authorities);
        return RKV_OK;
    }
    struct file_items items = {0};
    enum rkv_status status = read_certificates(path, "CA", &items, error);
    for (int i = 0; status == RKV_OK && i < sk_X509_num(items.certificates); i++)
        if (X509_STORE_add_cert(SSL_CTX_get_cert_store(context),
                                sk_X509_value(items.certificates, i)) != 1)
            status = rkv_fail(error, RKV_DENIED, "the TLS CA file %s cannot be used: %s", path,
                              rkv_tls_take_reason());
    free_items(&items);
    return status;
}

static bool set_policy(SSL_CTX *context, enum rkv_tls_role role)
{
    /* Both protocols say where their messages end, so a stream that is cut short shows anyway. No
     * session is resumed, so each connection is judged by the files that are now in force. */
    (void)SSL_CTX_set_options(context, SSL_OP_NO_RENEGOTIATION | SSL_OP_IGNORE_UNEXPECTED_EOF |
                                           SSL_OP_NO_TICKET);
    (void)SSL_CTX_set_session_cache_mode(context, SSL_SESS_CACHE_OFF);
    (void)SSL_CTX_set_mode(context, SSL_MODE_RELEASE_BUFFERS | SSL_MODE_NO_AUTO_CHAIN);
    (void)SSL_CTX_set_read_ahead(context, 1);
    SSL_CTX_set_default_read_buffer_len(context, READ_AHEAD_BYTES);
    if (role != RKV_TLS_SERVER)
        SSL_CTX_set_verify(context, SSL_VERIFY_PEER | SSL_VERIFY_FAIL_IF_NO_PEER_CERT, NULL);
    /* Whatever the CA file holds is trusted, be it no root. The system may ask for over 1.2. */
    return X509_VERIFY_PARAM_set_flags(SSL_CTX_get0_param(context), X509_V_FLAG_PARTIAL_CHAIN) &&
           SSL_CTX_set_num_tickets(context, 0) &&
           (SSL_CTX_get_min_proto_version(context) >= TLS1_2_VERSION ||
            SSL_CTX_set_min_proto_version(context, TLS1_2_VERSION));
}

enum rkv_status rkv_tls_context_open(const struct rkv_tls_files *files, enum rkv_tls_role role,
                                     struct ssl_ctx_st **context, struct rkv_error *error)
{
    RKV_ASSERT(role != RKV_TLS_SERVER_OF_CERTIFIED || *files->ca_file);
    ERR_clear_error();
    SSL_CTX *made = SSL_CTX_new(role == RKV_TLS_CLIENT ? TLS_client_method() : TLS_server_method());
    enum rkv_status status =
        made && set_policy(made, role)
            ? load_own(made, files, error)
            : rkv_fail(error, RKV_NO_RESOURCES, "set up TLS: %s", rkv_tls_take_reason());
    if (status == RKV_OK && (role == RKV_TLS_CLIENT || *files->ca_file))
        status = load_authorities(made, files->ca_file, error);
    if (status == RKV_OK)
        *context = made;
    else
        SSL_CTX_free(made);
    return status;
}
