/* The transport of a client on the server's machine. */
#ifndef RKV_CLIENT_LOCAL_H
#define RKV_CLIENT_LOCAL_H

#include "common/transport/transport.h"

/* Starts connecting, and sets *transport only on success. */
enum rkv_status rkv_local_transport_open(const char *path, struct rkv_transport **transport,
                                         struct rkv_error *error);

#endif
