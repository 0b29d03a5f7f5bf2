/* The options that go with tls://. */
#ifndef RKV_CLIENT_TLS_OPTIONS_H
#define RKV_CLIENT_TLS_OPTIONS_H

#include <stdbool.h>

#include "common/auth/tls_files.h"

bool rkv_url_asks_for_tls(const char *url);

/* Each as given, or else from the environment, or else empty. */
struct rkv_tls_files rkv_tls_files_of(const struct rkv_options *options);

/* Whoever gives one of them expects TLS, so it is refused with an address that has none. The
 * environment's are only defaults, and are not. */
enum rkv_status rkv_tls_check_options(const char *url, const struct rkv_options *options,
                                      struct rkv_error *error);

#endif
