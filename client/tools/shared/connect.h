/* Connecting from a program that may have been started together with its server. */
#ifndef RKV_TOOLS_CONNECT_H
#define RKV_TOOLS_CONNECT_H

#include "common/base/error.h"

/* rkv_connect(), which is repeated for a few seconds, or for the options' timeout if that is less,
 * while the server is unavailable. */
enum rkv_status rkv_connect_patiently(const char *url, const struct rkv_options *options,
                                      struct rkv_client **client, struct rkv_error *error);

#endif
