#include "client/connect/tls_options.h"

#include <stdlib.h>
#include <strings.h>

#include "common/base/util.h"

bool rkv_url_asks_for_tls(const char *url)
{
    return strncasecmp(url, "tls://", strlen("tls://")) == 0;
}

static const char *or_default(const char *given, const char *variable)
{
    const char *text = given ? given : secure_getenv(variable);
    return text ? text : "";
}

struct rkv_tls_files rkv_tls_files_of(const struct rkv_options *options)
{
    return (struct rkv_tls_files){
        .cert_file = or_default(options->tls_cert_file, "RDMAKV_TLS_CERT_FILE"),
        .key_file = or_default(options->tls_key_file, "RDMAKV_TLS_KEY_FILE"),
        .ca_file = or_default(options->tls_ca_file, "RDMAKV_TLS_CA_FILE"),
        .server_name = or_default(options->tls_server_name, "RDMAKV_TLS_SERVER_NAME"),
    };
}

enum rkv_status rkv_tls_check_options(const char *url, const struct rkv_options *options,
                                      struct rkv_error *error)
{
    const char *given[] = {options->tls_ca_file, options->tls_cert_file, options->tls_key_file,
                           options->tls_server_name};
    for (size_t i = 0; i < RKV_COUNT(given) && !rkv_url_asks_for_tls(url); i++)
        if (given[i] && *given[i])
            return rkv_fail(error, RKV_INVALID,
                            "address \"%.200s\" would not be encrypted, though an option of TLS is "
                            "given; use tls://HOST:PORT",
                            url);
    return RKV_OK;
}
