/* The options of TLS, which every tool has. */
#ifndef RKV_TOOLS_TLS_H
#define RKV_TOOLS_TLS_H

#include "client/tools/shared/options.h"

#define RKV_TLS_OPTIONS 4

/* Rows of a tool's table, from `first` on. */
/* clang-format off */
#define RKV_TLS_OPTION_ROWS(first)                                                                 \
    [(first)] = {"--tls-ca-file", "FILE", "vouches for a tls:// server; default: the system's",    \
                 .kind = RKV_OPTION_TEXT},                                                         \
    {"--tls-cert-file", "FILE", "a certificate, for a server that asks for one",                   \
     .kind = RKV_OPTION_TEXT},                                                                     \
    {"--tls-key-file", "FILE", "its key, unless that is in the same file",                         \
     .kind = RKV_OPTION_TEXT},                                                                     \
    {"--tls-server-name", "NAME", "that the server must prove; default: its host",                 \
     .kind = RKV_OPTION_TEXT}
/* clang-format on */

/* `values` are those of the rows above. */
static inline void rkv_tls_options_take(const struct rkv_option_value *values,
                                        struct rkv_options *options)
{
    options->tls_ca_file = values[0].word.text;
    options->tls_cert_file = values[1].word.text;
    options->tls_key_file = values[2].word.text;
    options->tls_server_name = values[3].word.text;
}

#endif
