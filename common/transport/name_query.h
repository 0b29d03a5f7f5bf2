/* One lookup of a host's name. It runs on a thread of its own, since the system's resolver takes no
 * deadline and cannot be interrupted. */
#ifndef RKV_COMMON_NAME_QUERY_H
#define RKV_COMMON_NAME_QUERY_H

#include <netdb.h>
#include <stdbool.h>

#include "common/base/error.h"

struct rkv_name_query;

enum rkv_status rkv_name_query_start(const char *host, uint16_t port, struct rkv_name_query **query,
                                     struct rkv_error *error);

bool rkv_name_query_done(const struct rkv_name_query *query);

/* When to ask that again: soon at first, since most answers come from a file or a cache. */
uint64_t rkv_name_query_wake_ns(const struct rkv_name_query *query);

/* Once it is done. The list lasts until the lookup is closed. */
enum rkv_status rkv_name_query_result(const struct rkv_name_query *query,
                                      const struct addrinfo **list, struct rkv_error *error);

/* Never waits: a thread that is still asking ends by itself. `inherited` means a forked child,
 * which has no such thread. Accepts NULL. */
void rkv_name_query_close(struct rkv_name_query *query, bool inherited);

#endif
