/* Whether a client with no secret may give its data to a server on its own machine, where any user
 * can take a free port or a path under /tmp. Each call takes a transport that has been greeted, and
 * gives RKV_DENIED if not. docs/reference/security.md has the rules. */
#ifndef RKV_COMMON_TRUST_H
#define RKV_COMMON_TRUST_H

#include "common/transport/transport.h"

/* For TCP that rkv:// has made to a loopback address. */
enum rkv_status rkv_trust_loopback(struct rkv_transport *tcp, struct rkv_error *error);

/* For the Unix socket that the server at the end of `tcp` has named as its own. */
enum rkv_status rkv_trust_same_server(struct rkv_transport *local, struct rkv_transport *tcp,
                                      struct rkv_error *error);

/* For the Unix socket at a path that the caller gave. */
enum rkv_status rkv_trust_socket(struct rkv_transport *local, const char *path,
                                 struct rkv_error *error);

#endif
