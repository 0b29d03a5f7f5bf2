/* Certificates and keys, read from their files into an OpenSSL context. docs/reference/security.md
 * has the rules.
 */
#ifndef RKV_COMMON_TLS_FILES_H
#define RKV_COMMON_TLS_FILES_H

#include "common/base/error.h"

struct ssl_ctx_st;

/* None is NULL, and each may be empty. */
struct rkv_tls_files {
    const char *cert_file;   /* this side's certificate, with any intermediate ones */
    const char *key_file;    /* if empty, the key is in cert_file */
    const char *ca_file;     /* vouches for the peer; if empty, the system's authorities do */
    const char *server_name; /* that a server's certificate must have; if empty, its host */
};

enum rkv_tls_role {
    RKV_TLS_CLIENT,
    RKV_TLS_SERVER,
    RKV_TLS_SERVER_OF_CERTIFIED, /* which admits only clients that ca_file vouches for */
};

/* For SSL_CTX_free(). RKV_DENIED for a file that will not do. */
enum rkv_status rkv_tls_context_open(const struct rkv_tls_files *files, enum rkv_tls_role role,
                                     struct ssl_ctx_st **context, struct rkv_error *error);

/* The words for the first of this thread's errors in OpenSSL. It forgets them all. */
const char *rkv_tls_take_reason(void);

#endif
